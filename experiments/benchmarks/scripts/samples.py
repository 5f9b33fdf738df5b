"""The simulated data for `models_jaxml.py` and `models_optimistix.py`."""

import numpy as np

rng = np.random.default_rng(0)
flips = 1.0 * (rng.uniform(size=200) < 0.6)
heights = rng.normal(1.7, 0.1, 300)
X = rng.normal(size=(500, 3))
labels = 1.0 * (rng.logistic(size=500) < X[:, 0])
lifetimes = 3 * rng.weibull(1.5, 400)
