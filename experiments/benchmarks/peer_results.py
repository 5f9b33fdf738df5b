"""The result type and helpers that the peers of both environments use. Only NumPy is required."""

import numpy as np

FitResult = tuple[np.ndarray, np.ndarray | None]
"""Point estimates, and their standard errors or None."""

_BLOCK_ROW_COUNT = 2048


def add_intercept(X: np.ndarray) -> np.ndarray:
    """Return `X` with a column of ones before its first column."""
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def compute_logistic_se(X: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Return the standard errors of a logistic regression, by the fastest NumPy method.

    This is for peers that compute no standard errors, or compute them more slowly. `coef` starts
    with the intercept, for which `X` has no column.
    """
    information = 0.0
    for start_index in range(0, len(X), _BLOCK_ROW_COUNT):
        block = add_intercept(X[start_index : start_index + _BLOCK_ROW_COUNT])
        # 0.5 / cosh(logit / 2) equals sqrt(p * (1 - p)).
        block *= 0.5 / np.cosh(block @ coef / 2)[:, None]
        information += block.T @ block
    return np.sqrt(np.diag(np.linalg.inv(information)))
