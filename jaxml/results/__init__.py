"""`Fit`: estimates by name, intervals, predictions, summaries and messages."""
