"""The search for the limits of a profile-likelihood interval.

It solves sqrt(deviance) = z, which is nearly linear, by Newton's method within a bracket, for many
limits at once. A `Profile` supplies the points: `profile` has one for a coordinate, and
`function_profile` one for a function of the parameters. Each orients its values so that the limit
is above the estimate.

`solvers.root_finding` does not apply, because a point here is a warm-started refit. It may miss the
requested value, and a rejected one calls for a shorter step but does not bound the root.
"""

from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from jaxml.runtime.arrays import Array, assign_leaves, take_leaves

LOSS_DECREASE_TOLERANCE = 0.01
"""A loss this far below that of the estimate invalidates the reference value of the deviance."""

_LOG_FLOAT_RANGE = 700
"""The logarithm of the largest float, roughly."""


class ProfilePoints(NamedTuple):
    """Points on a profile, with one entry for each requested value.

    Attributes:
        value: The value that the refit reached.
        loss_increase: The profile loss minus the loss at the estimate. Infinity rejects the step,
            so that a shorter one is tried. NaN ends the search with a NaN limit.
        derivative: The derivative of the profile loss in the value.
        next_start_value: The value of the point from which the next refit will start.
        range_end: The largest attainable value if the point has reached it, and NaN otherwise.
    """

    value: Array
    loss_increase: Array
    derivative: Array
    next_start_value: Array
    range_end: Array | float = np.nan


class Profile(Protocol):
    """A profile likelihood for each of several limits, with the warm starts of its refits."""

    max_refit_count: ClassVar[int]
    """A limit that is not found within this many refits is NaN."""

    step_cap_growth: ClassVar[float]
    """The factor by which each accepted step relaxes the cap that a rejected step imposed."""

    def find_points(self, limit_indices: Array, target_values: Array) -> ProfilePoints:
        """Find a point near each of `target_values`, and update the warm starts."""


class _Bracket(NamedTuple):
    """The state of the search, with one entry for each limit.

    Attributes:
        inner_bound: The highest value known to be inside the interval.
        outer_bound: The lowest value known to be outside the interval.
        start_value: The value from which the next refit starts.
        target_value: The value to request next.
        max_step_size: The cap on steps after one was rejected. Such a step does not bound the
            limit, since the other parameters might have followed a shorter one.
    """

    inner_bound: Array
    outer_bound: Array
    start_value: Array
    target_value: Array
    max_step_size: Array


@np.errstate(all="ignore")
def find_upper_limits(
    profile: Profile,
    z: float,
    *,
    estimate: Array,
    first_step: Array,
    min_flat_distance: Array,
    value_tolerance: Array,
) -> Array:
    """Return the value above each estimate at which the profile loss has increased by z^2 / 2.

    A limit is infinite if the loss never increases that much, and NaN if the search fails.

    Args:
        profile: The source of the points.
        z: The critical value of the square root of the deviance.
        estimate: The value at the minimum of the loss. Like the rest, it has one entry per limit.
        first_step: The distance from `estimate` of the first value to request.
        min_flat_distance: From this distance on, a limit is infinite if the loss increases too
            slowly in the logarithm of the distance to reach z^2 / 2 within the range of a float.
        value_tolerance: The bracket width or step cap below which the last value is the limit, as
            at a jump of the loss or at a support boundary.
    """
    limits = np.full(len(estimate), np.nan)
    active_indices = np.arange(len(estimate))
    bracket = _Bracket(
        inner_bound=estimate.copy(),
        outer_bound=np.full(len(estimate), np.inf),
        start_value=estimate.copy(),
        target_value=estimate + first_step,
        max_step_size=np.full(len(estimate), np.inf),
    )
    for _ in range(profile.max_refit_count):
        if not len(active_indices):
            break
        current = take_leaves(bracket, active_indices)
        points = profile.find_points(active_indices, current.target_value)
        value = points.value
        distance = value - estimate[active_indices]
        root_deviance = np.sqrt(2 * np.maximum(points.loss_increase, 0))
        inside_mask = root_deviance < z
        newton_value = value + (z - root_deviance) * root_deviance / points.derivative
        updated, newton_mask = _update_bracket(
            current, points, inside_mask, newton_value, distance, profile.step_cap_growth
        )
        assign_leaves(bracket, active_indices, updated)

        failed_mask = ~(points.loss_increase >= -LOSS_DECREASE_TOLERANCE)
        residual = np.abs(root_deviance - z)
        solved_mask = residual < np.where(newton_mask | (newton_value == value), 1e-4, 1e-7)
        width = np.minimum(np.abs(updated.outer_bound - updated.inner_bound), updated.max_step_size)
        solved_mask |= width < value_tolerance[active_indices]
        max_increase = points.loss_increase + _LOG_FLOAT_RANGE * points.derivative * distance
        flat_mask = inside_mask & (distance >= min_flat_distance[active_indices])
        flat_mask &= max_increase < z**2 / 2
        range_end_mask = inside_mask & ~np.isnan(points.range_end)
        stop_masks = [failed_mask, solved_mask, flat_mask, range_end_mask]
        best_value = np.where(newton_mask, newton_value, value)
        limits[active_indices] = np.select(
            stop_masks, [np.nan, best_value, np.inf, points.range_end], np.nan
        )
        active_indices = active_indices[~np.any(stop_masks, axis=0)]
    return limits


def _update_bracket(
    bracket: _Bracket,
    points: ProfilePoints,
    inside_mask: Array,
    newton_value: Array,
    distance: Array,
    step_cap_growth: float,
) -> tuple[_Bracket, Array]:
    """Return the bracket after `points`, and the mask of the entries of `newton_value` within it.

    Elsewhere the next target is the midpoint, or four times `distance` if there is no outer bound.
    """
    value = points.value
    rejected_mask = points.loss_increase == np.inf
    inner_bound = np.maximum(bracket.inner_bound, np.where(inside_mask, value, -np.inf))
    outer_bound = np.minimum(
        bracket.outer_bound, np.where(inside_mask | rejected_mask, np.inf, value)
    )
    max_value = value + 3 * distance
    newton_mask = (inner_bound < newton_value) & (newton_value < np.minimum(outer_bound, max_value))
    target_value = np.select(
        [rejected_mask, newton_mask, np.isinf(outer_bound)],
        [bracket.target_value, newton_value, max_value],
        (inner_bound + outer_bound) / 2,
    )
    step_size = np.abs(bracket.target_value - bracket.start_value)
    max_step_size = np.where(rejected_mask, step_size / 4, step_cap_growth * bracket.max_step_size)
    start_value = points.next_start_value
    target_value = np.clip(target_value, start_value - max_step_size, start_value + max_step_size)
    return _Bracket(inner_bound, outer_bound, start_value, target_value, max_step_size), newton_mask
