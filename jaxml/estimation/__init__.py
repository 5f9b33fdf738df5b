"""From a user's arguments to a `Fit`. `pipeline.run_fit` is the only pipeline."""
