"""The closed-form estimator of linear regression."""

import numpy as np

from jaxml.models.moments import compute_mean_and_sd, compute_weighted_mean
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array

COLLINEAR_MESSAGE = "the columns of X are collinear, so least squares has no unique answer"

_RANK_RTOL = 1e-13


def estimate_linear_regression(
    weights: Array, X: Array, y: Array, has_intercept: bool
) -> ParameterValues:
    """Solve each member's weighted least squares by QR on centred columns.

    Unlike the normal equations, QR does not square the condition number of `X`. Every array has a
    leading member axis, and a member with collinear columns gets NaN.
    """
    member_count, row_count, column_count = X.shape
    x_centre = np.zeros((member_count, column_count))
    y_centre = np.zeros(member_count)
    if has_intercept:
        x_centre = compute_mean_and_sd(weights, X)[0]
        y_centre = compute_weighted_mean(weights, y)
    # Rows of zeros make the triangle square even if there are fewer rows than columns.
    augmented = np.zeros((member_count, max(row_count, column_count + 1), column_count + 1))
    np.subtract(X, x_centre[:, None], out=augmented[:, :row_count, :-1])
    augmented[:, :row_count, -1] = y - y_centre[:, None]
    augmented[:, :row_count] *= np.sqrt(weights)[..., None]
    # The last column of the triangle is Q.T @ y and then the residual norm, so Q is never formed.
    triangle = np.linalg.qr(augmented, mode="r")
    coef = _solve_full_rank(triangle[:, :-1, :-1], triangle[:, :-1, -1])
    sigma = np.abs(triangle[:, -1, -1]) / np.sqrt(weights.sum(1))
    sigma[np.isnan(coef).any(1)] = np.nan
    intercept = {"intercept": y_centre - np.vecdot(x_centre, coef)} if has_intercept else {}
    return {**intercept, "coef": coef, "sigma": sigma}


def _solve_full_rank(matrices: Array, vectors: Array) -> Array:
    """Solve each member's square system; NaN if it is singular once its columns are scaled."""
    column_norms = np.linalg.norm(matrices, axis=1)
    column_norms[column_norms == 0] = 1
    scaled = np.nan_to_num(matrices / column_norms[:, None])
    singular_values = np.linalg.svdvals(scaled)
    full_rank_mask = (singular_values > _RANK_RTOL * singular_values[:, :1]).all(1)
    scaled[~full_rank_mask] = np.eye(scaled.shape[1])
    solution = np.linalg.solve(scaled, vectors[..., None])[..., 0] / column_norms
    return np.where(full_rank_mask[:, None], solution, np.nan)
