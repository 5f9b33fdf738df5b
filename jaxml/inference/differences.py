"""Finite differences with one step size per row, since no single step suits every magnitude."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml.runtime.arrays import Array

_STEP_RATIO = 16
_RTOL = 1e-6
_LOOSE_RTOL = 1e-3
"""The relative error that is accepted where rounding prevents a smaller one."""

_MIN_STEP_FRACTION_AT_ZERO = 1e-18
_MIN_STEP_ULPS = 8


class FiniteDifferences(NamedTuple):
    """The most accurate difference quotients of each row.

    Attributes:
        quotients: (rows, outputs).
        step_sizes: The step that gave each row's quotients.
        converged_mask: False for a row at which the function is discontinuous or has an infinite
            derivative.
    """

    quotients: Array
    step_sizes: Array
    converged_mask: Array


def refine_differences(
    compute_quotients: Callable[[Array, Array], Array],
    points: Array,
    step_sizes: Array,
    min_scale: Array | float,
) -> FiniteDifferences:
    """Shrink each row's step until two successive difference quotients agree.

    Args:
        compute_quotients: Maps row indices and their step sizes to quotients, (rows, outputs).
        points: The value of the variable in each row.
        step_sizes: The initial step size of each row.
        min_scale: The derivative below which errors are absolute, not relative, for each output
            or as (rows, outputs).
    """
    min_step_sizes = np.where(
        points == 0,
        _MIN_STEP_FRACTION_AT_ZERO * step_sizes,
        _MIN_STEP_ULPS * np.spacing(np.abs(points)),
    )
    active_indices = np.arange(len(points))
    previous = compute_quotients(active_indices, step_sizes)
    min_scales = np.broadcast_to(min_scale, previous.shape)
    best_quotients = previous.copy()
    best_step_sizes = step_sizes.copy()
    best_errors = np.full(len(points), np.inf)
    while len(active_indices):
        current = compute_quotients(active_indices, step_sizes / _STEP_RATIO)
        with np.errstate(all="ignore"):
            scale = np.abs(current) + np.abs(previous) + min_scales[active_indices]
            errors = np.where(current == previous, 0, np.abs(current - previous) / scale).max(1)
        improved_mask = errors < best_errors[active_indices]
        improved_indices = active_indices[improved_mask]
        best_errors[improved_indices] = errors[improved_mask]
        best_quotients[improved_indices] = previous[improved_mask]
        best_step_sizes[improved_indices] = step_sizes[improved_mask]
        step_sizes = step_sizes / _STEP_RATIO
        # An error that grows again is due to rounding, which smaller steps only amplify.
        tolerances = np.where(improved_mask, _RTOL, _LOOSE_RTOL)
        continue_mask = best_errors[active_indices] > tolerances
        continue_mask &= step_sizes / _STEP_RATIO >= min_step_sizes[active_indices]
        active_indices = active_indices[continue_mask]
        step_sizes = step_sizes[continue_mask]
        previous = current[continue_mask]
    return FiniteDifferences(best_quotients, best_step_sizes, best_errors <= _LOOSE_RTOL)
