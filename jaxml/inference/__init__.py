"""Standard errors, intervals, predictions and residuals, computed from a `Solution`."""
