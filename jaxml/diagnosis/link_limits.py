"""Link-scale coordinates that diverge until the loss is rounding error, as log(sigma) -> -inf does.

No derivative at the solver's final position is reliable, so the diagnosis has two stages:

1. `diagnose_link_limit` fixes the coordinate part of the way back to its initial value, where the
   arithmetic is still accurate. The other rules then diagnose the remaining coordinates.
2. `extrapolate_link_limit` measures the *trend*, the change in the loss and in the other estimates
   per unit of the fixed coordinate, at that position and one unit further. A trend that decays
   exponentially has a finite limit, which is extrapolated. A trend that persists means that the
   loss is unbounded, or that the other estimate diverges too.
"""

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.information import DiagnosticPoint, measure_point
from jaxml.diagnosis.refit import refit_with_fixed_coordinates
from jaxml.diagnosis.rule_result import RuleAction, RuleResult, create_empty_rule_result
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import tolerances
from jaxml.status import Status

_MIN_DISPLACEMENT = 12.0
_MIN_DISPLACEMENT_WITH_PRECISION_LOSS = 5.0
"""The displacement on the link scale above which a coordinate is treated as divergent."""

_MAX_FIXED_DISPLACEMENTS = 20.0, 5.0
"""The largest displacement at which the coordinate is fixed. The second is used if the first has
too much rounding error."""

_MIN_PERSISTENCE_RATIO = 0.6
"""A trend persists if it keeps this fraction over one more unit. A decaying one keeps 37%."""

_MIN_UNBOUNDED_SLOPE = 0.01
"""The smallest decrease per unit of a loss that has no lower bound."""

_MIN_DRIFT_IN_SE = 0.05
"""The smallest change per unit, in standard errors, of an estimate that diverges too."""

_MAX_VANISHING_SE_RATIO = 0.8
"""The largest fraction that remains after one unit of a standard error that tends to 0."""

_MIN_LOG_DRIFT = 0.02
_MIN_LOG_DRIFT_RATIO = 0.9
"""A link-scale coordinate also diverges, whatever its standard error, if it moves this far per unit
and keeps this fraction of that rate. A Weibull shape decreases as 1 / log(scale), so its logarithm
moves by only 1 / 20 at the displacement where the scale is fixed."""


def has_large_link_displacement(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> Array:
    """Return whether some link-scale coordinate of each member may be diverging."""
    link_mask = problem.likelihood.layout.link_scale_mask & ~point.fixed_mask
    distances = np.abs(point.position - initial_position)
    return (link_mask & (distances > _MIN_DISPLACEMENT_WITH_PRECISION_LOSS)).any(1)


def diagnose_link_limit(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> RuleResult:
    """Fix the most displaced link-scale coordinate at an intermediate value, as divergent.

    If the loss at that value increases in the supposed divergent direction, the solver overshot a
    maximum, and the action is `RESTART`.
    """
    result = create_empty_rule_result(point)
    displacements = _find_large_displacements(problem, point, initial_position)
    largest_mask = np.arange(displacements.shape[1]) == np.abs(displacements).argmax(1)[:, None]
    divergent_direction = np.sign(displacements) * largest_mask
    pending_indices = np.flatnonzero(displacements.any(1))
    result.newly_fixed_mask[:] = divergent_direction != 0
    result.solution.divergence_signs[:] = divergent_direction
    result.solution.status[:] = Status.BOUNDARY
    for max_displacement in _MAX_FIXED_DISPLACEMENTS:
        if not len(pending_indices):
            break
        current = take_leaves(point, pending_indices)
        member_indices = current.member_indices
        origin = initial_position[pending_indices]
        displacement = displacements[pending_indices]
        intermediate = origin + np.clip(displacement / 2, -max_displacement, max_displacement)
        # The coordinates without a large displacement start at their final or initial values.
        candidates = [
            np.where(displacement != 0, intermediate, position)
            for position in (
                current.position,
                np.where(current.fixed_mask, current.position, origin),
            )
        ]
        fixed_mask = current.fixed_mask | result.newly_fixed_mask[pending_indices]
        refit = refit_with_fixed_coordinates(problem, member_indices, fixed_mask, candidates)
        _, slope, _ = problem.compute_line_derivatives(
            member_indices, refit.position, divergent_direction[pending_indices]
        )
        overshot_mask = slope >= tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices]
        result.action[pending_indices] = np.where(
            overshot_mask, RuleAction.RESTART, RuleAction.FIX_COORDINATES
        )
        result.solution.position[pending_indices] = refit.position
        result.solution.step_count[pending_indices] += refit.step_count
        refit_point = measure_point(problem, member_indices, refit.position, fixed_mask)
        noisy_mask = probes.has_noisy_loss(
            problem, member_indices, refit.position, refit_point.rounding_decrement
        )
        pending_indices = pending_indices[noisy_mask | ~refit_point.stationary_mask]
    return result


def extrapolate_link_limit(
    problem: Problem, best_point: DiagnosticPoint, solution: Solution, divergence_signs: Array
) -> Solution:
    """Return `solution` extrapolated to the limit of its divergent coordinates.

    Args:
        problem: The problem being diagnosed.
        best_point: The point of lowest loss that was reached, furthest along the divergence.
        solution: The diagnosis with the divergent coordinates fixed at intermediate values.
        divergence_signs: (members, size). +1 or -1 for those coordinates, and 0 for the others.
    """
    member_indices = best_point.member_indices
    direction = divergence_signs.astype(float)
    fixed_mask = (
        best_point.fixed_mask
        | solution.undetermined_mask
        | solution.nonregular_mask
        | (solution.divergence_signs != 0)
    )

    # Measure the trend at the solution, and again one unit further.
    factor = np.nan_to_num(solution.covariance_factor) * ~fixed_mask[..., None]
    standard_errors = np.linalg.norm(factor, axis=2)
    slope, drift = _measure_trend(problem, member_indices, solution.position, factor, direction)
    refit = refit_with_fixed_coordinates(
        problem, member_indices, fixed_mask, [solution.position + direction + drift]
    )
    next_point = measure_point(problem, member_indices, refit.position, fixed_mask)
    next_slope, next_drift = _measure_trend(
        problem, member_indices, next_point.position, next_point.whitened_axes, direction
    )

    steep_mask = slope < -_MIN_UNBOUNDED_SLOPE * problem.loss_scales[member_indices]
    persistent_mask = steep_mask & (next_slope < _MIN_PERSISTENCE_RATIO * slope)
    unbounded_mask = persistent_mask & _has_unbounded_decrease(
        best_point, solution, direction, slope
    )
    drift_ratio = next_drift / drift
    drifting_mask = np.abs(drift) > _MIN_DRIFT_IN_SE * standard_errors
    codivergent_mask = drifting_mask & (drift_ratio > _MIN_PERSISTENCE_RATIO)
    codivergent_mask |= (
        problem.likelihood.layout.link_scale_mask
        & (np.abs(drift) > _MIN_LOG_DRIFT)
        & (drift_ratio > _MIN_LOG_DRIFT_RATIO)
    )

    # A fit that stalled for another reason may have as large a displacement, but its loss does not
    # decrease beyond `best_point`.
    beyond_position = best_point.position + direction + drift * codivergent_mask
    confirmed_mask = problem.compute_loss(member_indices, beyond_position) < best_point.loss
    indices = np.flatnonzero(unbounded_mask & ~confirmed_mask & best_point.precision_loss_mask)
    if len(indices):
        confirmed_mask[indices] = _has_unreliable_loss(problem, take_leaves(best_point, indices))

    # A standard error that shrinks with a vanishing scale parameter is not reported.
    next_standard_errors = np.linalg.norm(next_point.whitened_axes, axis=2)
    shrinking_mask = next_standard_errors < _MAX_VANISHING_SE_RATIO * standard_errors
    vanishing_se_mask = unbounded_mask[:, None] & shrinking_mask

    # The remaining change of an exponentially decaying trend is its rate times `decay_length`.
    decay_length = np.clip(np.nan_to_num(1 / np.log(slope / next_slope), nan=1), 0, 2)
    se_change_per_unit = np.nan_to_num(next_standard_errors / standard_errors - 1)
    se_change = se_change_per_unit / -np.expm1(-1 / decay_length[:, None])
    se_change = np.where(unbounded_mask[:, None] | (abs(se_change) > 0.5), 0, se_change)
    # The loss decreases towards its infimum, so a positive slope is rounding error.
    loss_change = np.minimum(slope, 0) * decay_length
    extrapolated_mask = ~(unbounded_mask[:, None] | codivergent_mask)
    return solution._replace(
        covariance_factor=solution.covariance_factor * (1 + se_change)[..., None],
        status=np.where(~unbounded_mask | confirmed_mask, Status.BOUNDARY, Status.NOT_CONVERGED),
        divergence_signs=np.where(codivergent_mask, np.sign(drift), solution.divergence_signs),
        nonregular_mask=solution.nonregular_mask | (vanishing_se_mask & ~codivergent_mask),
        position=solution.position + decay_length[:, None] * drift * extrapolated_mask,
        loss=np.select(
            [unbounded_mask, persistent_mask],
            [-np.inf, best_point.loss],
            solution.loss + loss_change,
        ),
    )


def _has_unbounded_decrease(
    best_point: DiagnosticPoint, solution: Solution, direction: Array, slope: Array
) -> Array:
    """Return whether the loss decreases from `solution` to `best_point` as an unbounded one would.

    The slowest unbounded decrease has a slope that is inversely proportional to the displacement.
    """
    distance = np.abs((best_point.position - solution.position) * direction).max(1)
    fixed_displacement = _MAX_FIXED_DISPLACEMENTS[0]
    min_decrease = -slope * fixed_displacement * np.log1p(distance / fixed_displacement)
    return solution.loss - best_point.loss >= _MIN_PERSISTENCE_RATIO * min_decrease


def _has_unreliable_loss(problem: Problem, point: DiagnosticPoint) -> Array:
    """Return whether the loss itself is rounding error, and not only its derivatives.

    If only the derivatives are, an increase in the loss beyond `point` is real.
    """
    member_indices = point.member_indices
    position = point.position
    noisy_mask = probes.has_noisy_loss(problem, member_indices, position, point.rounding_decrement)
    remeasured = measure_point(problem, member_indices, position, point.fixed_mask)
    return noisy_mask | remeasured.precision_loss_mask


def _find_large_displacements(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> Array:
    """Return the displacement of each link-scale coordinate where it is large, and 0 elsewhere."""
    displacements = (point.position - initial_position) * ~point.fixed_mask
    threshold = np.where(
        point.precision_loss_mask, _MIN_DISPLACEMENT_WITH_PRECISION_LOSS, _MIN_DISPLACEMENT
    )
    large_mask = np.abs(displacements) > threshold[:, None]
    declared_mask = large_mask & problem.likelihood.layout.link_scale_mask
    # A user's model may take the log of a scale as an unconstrained parameter. When that scale
    # vanishes, its log is the only coordinate whose curvature stays moderate.
    moderate_mask = (
        point.abs_hessian_diagonal < 1e3 * problem.total_weights[point.member_indices, None]
    )
    inferred_mask = large_mask & point.precision_loss_mask[:, None] & moderate_mask
    has_declared = declared_mask.any(1, keepdims=True)
    return displacements * np.where(has_declared, declared_mask, inferred_mask)


def _measure_trend(
    problem: Problem,
    member_indices: Array,
    position: Array,
    covariance_factor: Array,
    direction: Array,
) -> tuple[Array, Array]:
    """Return the derivatives of the profile loss and of the other estimates along `direction`."""
    _, gradient, hessian = problem.compute_derivatives(member_indices, position)
    gradient_change = np.nan_to_num(np.vecdot(hessian, direction[:, None]))
    whitened_change = np.einsum("mkj,mk->mj", covariance_factor, gradient_change)
    drift = -np.einsum("mij,mj->mi", covariance_factor, whitened_change)
    return np.vecdot(gradient, direction + drift), drift
