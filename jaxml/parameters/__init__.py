"""Constraints, parameter pytrees, and the layout of the unconstrained vector."""
