"""Tests and model comparisons, computed from one or two fits."""
