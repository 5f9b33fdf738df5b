"""`Model`, the built-in families, and the combinators that build models from models."""
