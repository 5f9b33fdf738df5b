"""Simulation studies, and comparisons with closed forms."""
