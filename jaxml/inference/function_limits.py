"""The estimate of a function of the parameters, if the maximum is not unique or not finite.

`resolve_outputs` decides for derived quantities, predictions and marginal effects whether each
output is determined, has a limit or is NaN, and whether it has a standard error.

The bootstrap has a separate, derivative-free rule in `bootstrap.evaluate_on_replicates`. A
`MaximiserSet` needs the fitted data, which a replicate discards, and a Jacobian for each replicate
would multiply the cost by the number of parameters.

Outputs and their masks have shape (members, outputs), gradients (members, outputs, p) and positions
(members, p). For predictions the first axis is the rows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxml.inference.identification import MaximiserSet, compute_directional_derivatives
from jaxml.runtime.arrays import Array

_MAX_REMAINING_DISTANCE_FRACTION = 0.05
"""An output approaches a limit if at most this fraction of its initial distance remains."""


class OutputLimits(NamedTuple):
    """The limits of the outputs over the set of maximisers.

    Attributes:
        values: The limits; NaN where a limit is not unique.
        conclusive_mask: The outputs whose limit was derived from the linear predictors. It takes
            precedence over a zero directional derivative, which may be an underflow.
    """

    values: Array
    conclusive_mask: Array = np.False_


def resolve_outputs(
    maximisers: MaximiserSet | None,
    values: Array,
    gradient: Array,
    irregular_mask: Array,
    evaluate_gradient: Callable[[Array], Array],
    evaluate_limits: Callable[[MaximiserSet, Array], OutputLimits],
) -> tuple[Array, Array]:
    """Return the estimate of each output, and the mask of the outputs with no standard error.

    An output that is constant over the set of maximisers keeps its value. Any other is replaced by
    its limit, which may be infinite or NaN, and has no standard error.

    Args:
        maximisers: The set of maximisers; None if every estimate is unique and finite.
        values: The outputs at the solver's final position.
        gradient: Their gradient at that position.
        irregular_mask: The coordinates with no standard error, as (members, p).
        evaluate_gradient: Maps a position to the gradient of the outputs.
        evaluate_limits: Maps `maximisers`, and the mask of the outputs that have a non-zero
            derivative along that set, to the limits. It may return `values` outside the mask.
    """
    no_se_mask = ((gradient != 0) & irregular_mask[:, None]).any(2)
    if maximisers is None:
        return values, no_se_mask | np.isnan(values)
    second_gradient = np.nan_to_num(evaluate_gradient(maximisers.second_position))
    nonstationary_mask = _find_nonstationary_outputs(gradient, maximisers.null_basis)
    cancelling_mask = _find_cancelling_outputs(maximisers, gradient)
    varying_mask = ~cancelling_mask & (
        nonstationary_mask
        | _find_nonstationary_outputs(second_gradient, maximisers.second_null_basis)
    )
    limits, conclusive_mask = evaluate_limits(maximisers, varying_mask)
    no_limit_mask = np.isnan(limits)
    # The gradient of a saturated output may have underflowed to 0 at both positions.
    varying_mask |= conclusive_mask & (limits != values) & ~cancelling_mask
    varying_mask |= no_limit_mask & ~gradient.any(2)
    # An output that is stationary along the path to the boundary has converged, even if it
    # evaluates to inf / inf at the limit position.
    converged_mask = maximisers.boundary_path_mask[:, None] & ~nonstationary_mask & ~conclusive_mask
    estimates = np.where(varying_mask & ~(converged_mask & no_limit_mask), limits, values)
    return estimates, no_se_mask | varying_mask | np.isnan(estimates)


def compute_common_limit(
    maximisers: MaximiserSet,
    values: Array,
    limit_values: Sequence[Array],
    evaluate_values: Callable[[Array], Array],
) -> Array:
    """Return each output's limit, or NaN if it is not unique.

    At a corner the limit may depend on the path, as that of (t / scale) ** shape does when the
    scale diverges and the shape vanishes. There it is accepted only if the output approached it
    between `maximisers.initial_position` and the estimate.

    Args:
        maximisers: The set of maximisers.
        values: The outputs at `maximisers.position`.
        limit_values: The outputs at each of `maximisers.limit_positions`.
        evaluate_values: Maps a position to the outputs.
    """
    limit = np.where(limit_values[0] == limit_values[1], limit_values[0], np.nan)
    if not maximisers.corner_mask.any():
        return limit
    initial_values = evaluate_values(maximisers.initial_position)
    max_distance = _MAX_REMAINING_DISTANCE_FRACTION * np.abs(initial_values - limit)
    approaching_mask = np.where(
        np.isinf(limit),
        np.sign(limit) * (values - initial_values) > 0,
        np.abs(values - limit) <= max_distance,
    )
    accepted_mask = approaching_mask | (values == limit) | ~maximisers.corner_mask[:, None]
    return np.where(accepted_mask, limit, np.nan)


def _find_nonstationary_outputs(gradient: Array, directions: Array) -> Array:
    return compute_directional_derivatives(gradient, directions).any(2)


def _find_cancelling_outputs(maximisers: MaximiserSet, gradient: Array) -> Array:
    """Return the mask of outputs that depend on divergent coordinates whose effects cancel.

    The limit of such an output is its current value, not its value at the coordinates' limits.
    """
    dependent_mask = (np.abs(gradient) @ np.abs(maximisers.tangents) > 0).any(2)
    nonstationary_mask = _find_nonstationary_outputs(gradient, maximisers.tangents)
    return maximisers.boundary_path_mask[:, None] & dependent_mask & ~nonstationary_mask
