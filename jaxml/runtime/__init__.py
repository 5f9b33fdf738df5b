"""Arrays, compilation, tracing, devices and progress. This package has no statistical code."""
