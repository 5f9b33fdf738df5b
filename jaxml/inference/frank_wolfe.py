"""The minima and maxima of functions over a ball, by the Frank-Wolfe method."""

from collections.abc import Callable

import numpy as np

from jaxml.runtime.arrays import Array

ValueAndGradientFunction = Callable[[Array], tuple[Array, Array]]
"""Maps one point per function, (..., dimension), to the values (...) and the gradients."""

_MAX_STEPS = 200
_MIN_STEP_SIZE = 2.0**-40
_DUALITY_GAP_RTOL = 1e-10
_INITIAL_RADIUS_FRACTIONS = np.array([-1, -0.5, 0.25, 0.5, 0.75, 1])
_POLE_MARGIN_RATIO = 1e6
"""Near a pole, a value this many linear margins from the centre's is on an unbounded branch."""


def find_extrema_over_ball(
    evaluate_functions: ValueAndGradientFunction, shape: tuple[int, ...], radius: float
) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each function within `radius` of the origin.

    `shape` is that of the points which `evaluate_functions` takes. An extremum is infinite if the
    ball contains a pole.
    """

    def evaluate_negated(points: Array) -> tuple[Array, Array]:
        value, gradient = evaluate_functions(points)
        return -value, -gradient

    with np.errstate(all="ignore"):
        maximum, lowest_visited = _maximise_over_ball(evaluate_functions, shape, radius)
        negated_minimum, negated_highest = _maximise_over_ball(evaluate_negated, shape, radius)
    return np.fmin(-negated_minimum, lowest_visited), np.fmax(maximum, -negated_highest)


def _maximise_over_ball(
    evaluate_functions: ValueAndGradientFunction, shape: tuple[int, ...], radius: float
) -> tuple[Array, Array]:
    """Return the maximum of each function, and the lowest value among the points evaluated."""
    point: Array = np.zeros(shape)
    value, gradient = evaluate_functions(point)
    centre_value = value
    lowest_value = value
    linear_margin = radius * np.linalg.norm(gradient, axis=-1)

    def try_point(trial_point: Array) -> Array:
        """Move to `trial_point` where it increases the value, and return the mask of those."""
        nonlocal point, value, gradient, lowest_value
        trial_value, trial_gradient = evaluate_functions(trial_point)
        improved_mask = trial_value > value
        point = np.where(improved_mask[..., None], trial_point, point)
        gradient = np.where(improved_mask[..., None], trial_gradient, gradient)
        value = np.where(improved_mask, trial_value, value)
        lowest_value = np.fmin(lowest_value, trial_value)
        return improved_mask

    # Sample a diameter first: a function may be stationary at the centre, or have several extrema.
    generic_direction = np.arange(shape[-1]) + np.pi
    initial_direction = np.where(linear_margin[..., None] > 0, gradient, generic_direction)
    surface_point = radius * _normalise_vectors(initial_direction)
    for fraction in _INITIAL_RADIUS_FRACTIONS:
        try_point(fraction * surface_point)
    step_size = np.ones(shape[:-1])
    for _ in range(_MAX_STEPS):
        direction = radius * _normalise_vectors(gradient) - point
        duality_gap = np.vecdot(gradient, direction)
        active_mask = duality_gap > _DUALITY_GAP_RTOL * (value - centre_value)
        active_mask &= step_size > _MIN_STEP_SIZE
        if not active_mask.any():
            break
        step = np.where(active_mask[..., None], step_size[..., None] * direction, 0)
        improved_mask = try_point(point + step)
        next_step_size = np.where(improved_mask, np.minimum(2 * step_size, 1), step_size / 2)
        step_size = np.where(active_mask, next_step_size, step_size)
    # Only near a pole is the predicted increase still significant at the minimum step size.
    pole_mask = (step_size <= _MIN_STEP_SIZE) & (value > centre_value)
    pole_mask &= step_size * duality_gap > 0.003 * (value - centre_value)
    two_sided_mask = pole_mask & (centre_value - lowest_value > _POLE_MARGIN_RATIO * linear_margin)
    return np.where(pole_mask, np.inf, value), np.where(two_sided_mask, -np.inf, lowest_value)


def _normalise_vectors(vectors: Array) -> Array:
    return np.nan_to_num(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
