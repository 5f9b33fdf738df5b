"""Formulas and data frames, as a layer over the array API. formulaic is imported on first use."""
