"""Functions from models to models: regression, censoring, truncation, zeros and mixtures."""
