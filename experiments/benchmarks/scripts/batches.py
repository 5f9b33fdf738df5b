"""The simulated data for `batches_jaxml.py` and `batches_numpy.py`."""

from collections.abc import Iterator

import numpy as np


def iter_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `(X, y)` for four batches of 12,000 logistic regressions, 200 rows x 5 coefficients."""
    rng = np.random.default_rng(0)
    for _ in range(4):
        X = rng.normal(size=(12_000, 200, 4))
        logits = X @ rng.normal(0, 0.5, 4) - 0.3
        yield X, 1.0 * (rng.logistic(size=logits.shape) < logits)
