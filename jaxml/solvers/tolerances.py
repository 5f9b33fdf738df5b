"""The convergence tolerances. None depends on the units of the data."""

from typing import Any

import numpy as np

from jaxml.runtime.arrays import Array, get_namespace

STATIONARY_DECREMENT = 1e-8
"""The largest Newton decrement of a stationary point: a step of 1e-4 standard errors."""

LOSS_TOLERANCE = 1e-4
"""A smaller difference in log-likelihood does not count as a decrease."""

EQUAL_MAXIMA_TOLERANCE = 1e-3
"""Two maxima whose log-likelihoods differ by less are treated as the same maximum."""

CURVATURE_RTOL = 0.02
"""The largest relative change in the curvature over the last Newton step. Towards a supremum at
infinity, the curvature decreases by 63% at every step."""

LOOSE_CURVATURE_RTOL = 0.25
"""The largest relative difference in the curvature between a subsample and all the rows, or between
a position and its probes."""

MAX_CURVATURE_CHANGE_RATE = 20.0
"""The largest relative change in the curvature per standard error that needs no diagnosis. It is
about 1 at a regular maximum."""

MAX_ROUNDING_DECREMENT_PER_ROW = 1e-3
"""The value of `compute_rounding_decrement`, per row, at which a density is too narrow for floating
point to resolve: a width of about 30 units in the last place."""

COLLINEARITY_TOLERANCE = 1e-12
"""Columns in float64 that agree this closely are treated as equal."""


def compute_loss_scale(total_weight: Array) -> Array:
    """Return the factor on the solver's loss tolerances, since tiny weights scale the loss down.

    The diagnosis knows the row count, and uses the stricter `Problem.loss_scales`.
    """
    return get_namespace(total_weight).minimum(total_weight, 1)


def compute_target_decrement(total_weight: Array, dtype: Any) -> Array:
    """Return the Newton decrement at which the solver stops.

    The per-row limit makes the standard errors accurate to about seven digits.
    """
    if _is_single_precision(dtype):
        decrement_per_row = 1e-9
        max_decrement = 1e-4
    else:
        decrement_per_row = 1e-14
        max_decrement = STATIONARY_DECREMENT
    return get_namespace(total_weight).minimum(decrement_per_row * total_weight, max_decrement)


def get_max_variance_inflation(dtype: Any) -> float:
    """Return the variance inflation up to which an unwhitened Hessian has an accurate inverse."""
    return 1e4 if _is_single_precision(dtype) else 1e10


def get_max_link_magnitude(dtype: Any) -> float:
    """Return the magnitude of a log or logit above which the curvature would overflow."""
    return 40.0 if _is_single_precision(dtype) else 150.0


def compute_rounding_decrement(position: Array, hessian_diagonal: Array) -> Array:
    """Return the Newton decrement that rounding `position` to floating point can cause."""
    return (hessian_diagonal * position**2).sum(-1) * float(np.finfo(position.dtype).eps) ** 2


def estimate_loss_noise(loss: Array, dtype: Any) -> Array:
    """Return the change in `loss` below which it cannot show whether a step is an improvement."""
    return EQUAL_MAXIMA_TOLERANCE + 100 * float(np.finfo(dtype).eps) * abs(loss)


def _is_single_precision(dtype: Any) -> bool:
    return np.dtype(dtype).itemsize < 8
