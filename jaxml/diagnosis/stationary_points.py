"""Stationary points: strict maxima, null directions, and suprema at infinity.

The gradient vanishes in all three cases, and the profile likelihood distinguishes them. Fix an
unstable coordinate at a large offset on each side, and refit the other coordinates:

| Profile loss | Conclusion |
|---|---|
| increases on both sides | the coordinate has a strict maximum |
| constant on both sides | it is not identified |
| constant on one side, increases gradually on the other | it diverges towards the first side |
| constant on one side, increases abruptly on the other | it is not identified |
| decreases anywhere | the point was not the maximum: restart |

The fourth case is a *null segment*, a set of equal maxima that ends. A breakpoint below all the
data is an example. The loss is exactly constant up to the end of a null segment, whereas it only
approaches its infimum along a divergent direction.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.aliasing import compute_factor_and_null_basis
from jaxml.diagnosis.dependent_limits import update_dependent_limits
from jaxml.diagnosis.information import DiagnosticPoint, measure_point
from jaxml.diagnosis.rule_result import RuleAction, RuleResult, create_empty_rule_result
from jaxml.diagnosis.unstable_coordinates import (
    NEWTON_EXTRAPOLATION_FACTORS,
    CoordinateProfiles,
    UnstableCoordinates,
    collect_unstable_coordinates,
    compute_loss_tolerance,
    profile_unstable_coordinates,
)
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.status import Status

_LARGE_OFFSET = 3.0
"""An offset, in widths, at which the profile loss of any strict maximum has increased."""

_SMALL_OFFSET = 1 / 8
"""An offset, in widths, that stays within even a short null segment."""

_EARLY_PATH_FRACTIONS = np.array([0.001, 0.01, 0.1, 0.3, 0.6, 0.8])
"""Fractions of the displacement. At one of them, a diverging loss is just above its infimum."""

_LATE_PATH_FRACTIONS = np.array([0.9, 0.95])
"""The same for slow divergence. One of these may be at the end of a null segment, but not both."""

_LOSS_INCREASE_THRESHOLDS = np.array([tolerances.LOSS_TOLERANCE, 1, 1 / tolerances.LOSS_TOLERANCE])
"""A tiny, a just significant and a large increase, in units of `compute_loss_tolerance`."""

_REFIT_ERROR = 1e-5
"""An increase, in the same units, that is only the error of the refit."""


def diagnose_strict_maximum(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> RuleResult:
    """Finalise `point` as `CONVERGED`, after one more Newton step."""
    result = create_empty_rule_result(point)
    result.action[:] = RuleAction.FINALISE
    result.solution.covariance_factor[:] = point.whitened_axes * ~point.null_axis_mask[:, None]
    result.solution.position[:] += point.newton_step
    return result


def diagnose_unstable_curvature(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> RuleResult:
    """Classify each unstable coordinate from its profile, and finalise or restart accordingly."""
    layout = problem.likelihood.layout
    result = create_empty_rule_result(point)
    solution = result.solution
    unstable_mask = point.unstable_curvature_mask
    predictor_mask = layout.build_predictor_mask(problem.likelihood.predictors)
    max_loss = point.loss + compute_loss_tolerance(problem, point)

    # If the solver started on the plateau, the displacement says nothing. Measure that of a
    # regression coefficient from 0 instead.
    reset_position: Array = np.where(unstable_mask, initial_position, point.position)
    initially_flat_mask = problem.compute_loss(point.member_indices, reset_position) < max_loss
    initial_position = np.where(
        initially_flat_mask[:, None] & unstable_mask & predictor_mask, 0, initial_position
    )
    all_profiles: list[CoordinateProfiles] = []

    def compute_profiles(
        entries: UnstableCoordinates, offsets: Array, target_increase: float = 1.0
    ) -> CoordinateProfiles:
        profiles = profile_unstable_coordinates(
            problem, point, initial_position, entries, offsets, target_increase
        )
        all_profiles.append(profiles)
        return profiles

    # The arrays in this part have one element for each entry of `unstable`.
    unstable = collect_unstable_coordinates(problem, point, initial_position, initially_flat_mask)
    entry_indices = unstable.point_indices, unstable.coordinate_indices
    link_mask = layout.link_scale_mask[unstable.coordinate_indices]
    large_profiles = compute_profiles(unstable, _compute_large_offsets(unstable, link_mask))
    constant_side_mask = ~(large_profiles.scaled_loss_increase > 1)
    nonlinear_mask = ~predictor_mask[unstable.coordinate_indices]
    # A coefficient with no curvature even at the initial position lies between nonsmooth points.
    if (point.abs_hessian_diagonal[entry_indices] == 0).any():
        hessian = problem.compute_derivatives(point.member_indices, initial_position).curvature
        nonlinear_mask |= hessian.diagonal(0, 1, 2)[entry_indices] == 0
    signs = 1 * constant_side_mask[:, 1] - constant_side_mask[:, 0]
    maximum_mask = ~constant_side_mask.any(1)

    # A one-sided profile may be a null segment. That is impossible for a regression coefficient,
    # and for a link-scale coordinate that no longer has any effect.
    no_effect_mask = link_mask & ~(large_profiles.refitted_mask & constant_side_mask).any(1)
    one_sided_mask = (signs != 0) & nonlinear_mask & ~no_effect_mask
    if one_sided_mask.any():
        signs[one_sided_mask] *= _confirm_divergence(
            compute_profiles,
            take_leaves(unstable, one_sided_mask),
            signs[one_sided_mask],
            layout.link_scale_mask,
        )

    # A parameter that has no effect at the limit of another may have one in the interior, as the
    # von Mises direction does once kappa > 0. Search the path for a better position to restart at.
    nondivergent_member_mask = _reduce_any_by_member(unstable, signs == 0)
    search_mask = (signs != 0) & nonlinear_mask & nondivergent_member_mask[unstable.point_indices]
    if search_mask.any():
        offsets = unstable.displacements[search_mask, None] * (_EARLY_PATH_FRACTIONS - 1)
        compute_profiles(take_leaves(unstable, search_mask), offsets, -1)

    strict_mask = _is_sharp_maximum(problem, point, ~_reduce_any_by_member(unstable, ~maximum_mask))
    # A null segment may be too short for the large offsets.
    two_sided_mask = maximum_mask & nonlinear_mask & ~strict_mask[unstable.point_indices]
    if two_sided_mask.any():
        two_sided = take_leaves(unstable, two_sided_mask)
        min_widths = _SMALL_OFFSET * np.abs(two_sided.displacements)[:, None]
        distances = _SMALL_OFFSET * np.maximum(two_sided.widths, min_widths)
        small_profiles = compute_profiles(two_sided, probes.PROBE_SIGNS * distances, 0.01)
        maximum_mask[two_sided_mask] = (small_profiles.scaled_loss_increase > 0.01).all(1)

    # Build the solution. The masks from here on are (members, size).
    solution.divergence_signs[entry_indices] = signs
    # Rounding error in the loss may have stalled the solver just before the stable coordinates
    # converged.
    solution.position[:] += np.where(
        unstable_mask | point.stationary_mask[:, None], 0, point.newton_step
    )
    joint_divergence_mask = _find_joint_divergence(
        problem, point, initial_position, solution.divergence_signs, max_loss
    )
    flat_mask = np.zeros_like(unstable_mask)
    flat_mask[entry_indices] = ~maximum_mask
    solution.covariance_factor[:], solution.null_basis[:] = compute_factor_and_null_basis(
        problem, point, initial_position, flat_mask
    )
    # A coordinate with a maximum but no standard error is at a limit that a divergent coordinate
    # forces on it, or is coupled to a nonsmooth point. Otherwise it is undetermined.
    missing_se_mask = unstable_mask & ~flat_mask & ~solution.covariance_factor.any(2)
    divergent_mask = solution.divergence_signs != 0
    zero_curvature_mask = unstable_mask & (point.abs_hessian_diagonal == 0)
    is_nonregular = (divergent_mask | zero_curvature_mask).any(1)
    solution.nonregular_mask[:] = missing_se_mask & is_nonregular[:, None]
    solution.undetermined_mask[:] = (
        (flat_mask | missing_se_mask) & ~divergent_mask & ~solution.nonregular_mask
    )
    solution.status[:] = _select_status(problem, divergent_mask | joint_divergence_mask)
    result.action[flat_mask.any(1)] = RuleAction.FINALISE
    if strict_mask.any():
        strict_result = diagnose_strict_maximum(
            problem, take_leaves(point, strict_mask), initial_position[strict_mask]
        )
        assign_leaves(result, strict_mask, strict_result)
    _verify_stable_coordinates(problem, point, result, all_profiles)
    update_dependent_limits(problem, point, solution)
    _set_restart_actions(result, all_profiles)
    return result


def _compute_large_offsets(unstable: UnstableCoordinates, link_mask: Array) -> Array:
    """Return (entries, 2) offsets: back past the initial value, and equally far forward."""
    displacements = unstable.displacements[:, None]
    min_distances = np.where(link_mask, 1, _LARGE_OFFSET)[:, None] * unstable.widths
    offsets = probes.PROBE_SIGNS * np.maximum(1.1 * np.abs(displacements), 1.5 * min_distances)
    # Move a link-scale coordinate only one unit forward. Beyond that, a user's formula is likely to
    # be rounding error.
    return np.where(link_mask[:, None] & (offsets * displacements > 0), np.sign(offsets), offsets)


def _confirm_divergence(
    compute_profiles: Callable[..., CoordinateProfiles],
    unstable: UnstableCoordinates,
    signs: Array,
    link_scale_mask: Array,
) -> Array:
    """Return whether each entry diverges towards its sign, rather than lying on a null segment.

    The profile loss must decrease gradually along the displacement, and stay low much further on.
    """
    fractions = np.append(_EARLY_PATH_FRACTIONS, _LATE_PATH_FRACTIONS)
    offsets = unstable.displacements[:, None] * (fractions - 1)
    increases = compute_profiles(unstable, offsets, _REFIT_ERROR).scaled_loss_increase
    slight_mask = (increases > _REFIT_ERROR) & (increases < 1)
    early_mask, late_mask = np.split(slight_mask, [len(_EARLY_PATH_FRACTIONS)], axis=1)
    divergent_mask = (early_mask.any(1) | late_mask.all(1)) & (signs * unstable.displacements > 0)
    unscaled_indices = np.flatnonzero(~link_scale_mask[unstable.coordinate_indices])
    if len(unscaled_indices):
        unscaled = take_leaves(unstable, unscaled_indices)
        min_distances = _LARGE_OFFSET * unscaled.widths.max(1)
        distances = np.maximum(np.abs(unscaled.displacements), min_distances)
        forward_offsets = signs[unscaled_indices] * distances
        forward_profiles = compute_profiles(unscaled, _LARGE_OFFSET**2 * forward_offsets[:, None])
        # One long step along a linear divergent direction may have skipped the gradual part.
        skipped_mask = ~divergent_mask[unscaled_indices] & ~forward_profiles.refitted_mask[:, 0]
        if skipped_mask.any():
            divergent_mask[unscaled_indices[skipped_mask]] = _has_gradual_profile(
                compute_profiles,
                take_leaves(unscaled, skipped_mask),
                -2 * forward_offsets[skipped_mask],
            )
        divergent_mask[unscaled_indices] &= ~(forward_profiles.scaled_loss_increase[:, 0] > 10)
    return divergent_mask


def _has_gradual_profile(
    compute_profiles: Callable[..., CoordinateProfiles],
    unstable: UnstableCoordinates,
    max_offsets: Array,
) -> Array:
    """Return whether each profile loss increases gradually between offsets 0 and `max_offsets`."""
    fractions = np.full((len(max_offsets), len(_LOSS_INCREASE_THRESHOLDS)), 0.5)
    for stride in 0.5 ** np.arange(2, 24):
        profiles = compute_profiles(unstable, max_offsets[:, None] * fractions, _REFIT_ERROR)
        exceeded_mask = profiles.scaled_loss_increase > _LOSS_INCREASE_THRESHOLDS
        fractions += np.where(exceeded_mask, -stride, stride)
    return _is_increase_gradual(fractions)


def _has_gradual_loss(problem: Problem, point: DiagnosticPoint, direction: Array) -> Array:
    """Return whether the loss increases gradually along `direction`, without any refit."""
    increases = np.outer(_LOSS_INCREASE_THRESHOLDS, compute_loss_tolerance(problem, point))
    tiled_indices = np.tile(np.arange(len(direction)), len(increases))
    distances = probes.find_distance_to_loss(
        problem,
        point.member_indices[tiled_indices],
        point.position[tiled_indices],
        direction[tiled_indices, None],
        point.loss[tiled_indices] + increases.ravel(),
        precision_bits=14,
    ).reshape(increases.shape)
    return np.isinf(distances[-1]) | _is_increase_gradual(distances.T)


def _is_increase_gradual(distances: Array) -> Array:
    """Classify the (count, 3) `distances` at which a loss reaches `_LOSS_INCREASE_THRESHOLDS`.

    Past the end of a null segment, the first two distances nearly coincide.
    """
    first_interval, second_interval = np.diff(distances).T
    # The ratio is 0.01 where a null segment ends in a parabola, and at least 0.2 in the tail of a
    # link function.
    return first_interval > second_interval / 8


def _is_sharp_maximum(problem: Problem, point: DiagnosticPoint, candidate_mask: Array) -> Array:
    """Return which members of `candidate_mask` have stable curvature over a few Newton steps.

    The steps may be arbitrarily short. With one huge covariate value, the curvature of a strict
    maximum changes within the usual probe distance.
    """
    convex_mask = (point.axis_curvatures > 0.5).sum(1) == (~point.fixed_mask).sum(1)
    sharp_mask = candidate_mask & point.stationary_mask & convex_mask
    point_indices, coordinate_indices = np.nonzero(sharp_mask[:, None] & ~point.fixed_mask)
    if len(point_indices):
        all_directions = probes.compute_profile_directions(point.whitened_axes)
        directions = all_directions[point_indices, coordinate_indices]
        min_squared_distance = tolerances.STATIONARY_DECREMENT**2 + 1e4 * point.rounding_decrement
        stable_mask = probes.is_curvature_stable(
            problem, point, point_indices, directions, min_squared_distance
        )
        sharp_mask[point_indices[~stable_mask]] = False
    return sharp_mask


def _find_joint_divergence(
    problem: Problem,
    point: DiagnosticPoint,
    initial_position: Array,
    divergence_signs: Array,
    max_loss: Array,
) -> Array:
    """Return a mask of coordinates of which some must diverge, although no particular one must.

    Several limits may each reach the supremum, as a mean of 0 and a size of 0 do for counts that
    are all 0. If the most displaced link-scale coordinate alone keeps the loss below `max_loss`,
    it is instead marked in `divergence_signs`, in place.
    """
    layout = problem.likelihood.layout
    link_mask = layout.link_scale_mask
    unstable_mask = point.unstable_curvature_mask
    displacements = (point.position - initial_position) * unstable_mask
    # If some contrasts are finite, the displacement is no divergent direction, but the Newton step
    # is.
    extrapolated_step = NEWTON_EXTRAPOLATION_FACTORS[0] * point.newton_step * unstable_mask
    directions = np.stack([displacements, extrapolated_step], axis=1)
    backward_losses, forward_losses = (
        problem.compute_loss_grid(point.member_indices, point.position[:, None] + sign * directions)
        for sign in probes.PROBE_SIGNS
    )
    margins = np.outer(problem.loss_scales[point.member_indices], [0, 1])
    one_sided_mask = (
        (forward_losses < max_loss[:, None])
        & (backward_losses > max_loss[:, None] + margins)
        & ~divergence_signs.any(1, keepdims=True)
    )

    # The null directions of a regression are unbounded, but another model may have a null segment,
    # which is one-sided too.
    predictor_mask = layout.build_predictor_mask(problem.likelihood.predictors)
    nonlinear_mask = (unstable_mask & ~predictor_mask).any(1, keepdims=True)
    indices, direction_indices = np.nonzero(one_sided_mask & nonlinear_mask)
    if len(indices):
        one_sided_mask[indices, direction_indices] = _has_gradual_loss(
            problem, take_leaves(point, indices), -directions[indices, direction_indices]
        )

    joint_mask = one_sided_mask.any(1)
    indices = np.flatnonzero(joint_mask & (displacements * link_mask).any(1))
    if len(indices):
        largest_indices = np.abs(displacements[indices] * link_mask).argmax(1)
        other_mask = np.arange(len(link_mask)) != largest_indices[:, None]
        reset_position = point.position[indices] - displacements[indices] * other_mask
        reset_loss = problem.compute_loss(point.member_indices[indices], reset_position)
        signs = np.sign(displacements[indices, largest_indices])
        divergence_signs[indices, largest_indices] = signs * (reset_loss < max_loss[indices])
    return (joint_mask & ~divergence_signs.any(1))[:, None] & unstable_mask & ~link_mask


def _select_status(problem: Problem, divergent_mask: Array) -> Array:
    """Return `SEPARATED` or `BOUNDARY` where something diverges, and else `NOT_IDENTIFIED`.

    Separation needs covariates. Without them, an infinite estimate is the boundary of its range.
    """
    likelihood = problem.likelihood
    link_mask = likelihood.layout.link_scale_mask
    first_intercept_mask, other_intercept_mask = (
        likelihood.layout.build_mask(
            {predictor.intercept_name: True for predictor in predictors if predictor.intercept_name}
        )
        for predictors in (likelihood.predictors[:1], likelihood.predictors[1:])
    )
    # The intercept of a later predictor takes its parameter to the boundary in every row. So does
    # that of the first if it diverges with a link-scale parameter, as a mean may with a size of 0.
    has_divergent_link = (divergent_mask & link_mask).any(1, keepdims=True)
    boundary_mask = link_mask | other_intercept_mask | (first_intercept_mask & has_divergent_link)
    separated_mask = (divergent_mask & ~boundary_mask).any(1) & likelihood.has_covariates
    return np.select(
        [separated_mask, divergent_mask.any(1)],
        [Status.SEPARATED, Status.BOUNDARY],
        Status.NOT_IDENTIFIED,
    )


def _verify_stable_coordinates(
    problem: Problem,
    point: DiagnosticPoint,
    result: RuleResult,
    all_profiles: Sequence[CoordinateProfiles],
) -> None:
    """Compare the stable coordinates with another point of a curved set of equal maxima.

    If an estimate differs there, `point` is a turning point of the set, as b = 0 is for a + b ** 2,
    and `result` is changed to restart from the other point. If only a standard error differs, it is
    meaningless, and the coordinate is marked as nonregular.
    """
    likelihood = problem.likelihood
    solution = result.solution
    predictor_mask = likelihood.layout.build_predictor_mask(likelihood.predictors)
    stable_mask = ~point.unstable_curvature_mask & ~point.fixed_mask
    candidate_mask = (
        (point.unstable_curvature_mask & ~predictor_mask).any(1)
        & (result.action == RuleAction.FINALISE)
        & (solution.status == Status.NOT_IDENTIFIED)
        & stable_mask.any(1)
    )
    standard_errors = np.linalg.norm(solution.covariance_factor, axis=2)
    other_position = point.position.copy()
    for profiles in all_profiles:
        point_indices = profiles.unstable_coordinates.point_indices
        entry_indices, offset_indices = np.nonzero(
            (profiles.scaled_loss_increase < 1) & candidate_mask[point_indices, None]
        )
        indices = point_indices[entry_indices]
        position = profiles.position[entry_indices, offset_indices]
        distances = abs(position - point.position[indices])
        moved_mask = (stable_mask[indices] & (distances > standard_errors[indices])).any(1)
        result.action[indices[moved_mask]] = RuleAction.RESTART
        solution.position[indices[moved_mask]] = position[moved_mask]
        other_position[indices] = position

    indices = np.flatnonzero(
        (other_position != point.position).any(1) & (result.action == RuleAction.FINALISE)
    )
    if len(indices):
        fixed_mask = point.fixed_mask[indices] | solution.null_basis[indices].any(1)
        other_point = measure_point(
            problem, point.member_indices[indices], other_position[indices], fixed_mask
        )
        other_factor = other_point.whitened_axes * ~other_point.null_axis_mask[:, None]
        se_ratios = np.linalg.norm(other_factor, axis=2) / standard_errors[indices]
        changed_mask = abs(se_ratios - 1) > tolerances.CURVATURE_RTOL
        solution.nonregular_mask[indices] |= stable_mask[indices] & changed_mask


def _set_restart_actions(result: RuleResult, all_profiles: Sequence[CoordinateProfiles]) -> None:
    """Change `result` to `RESTART` for the members for which some profile found a lower loss."""
    for profiles in all_profiles:
        increases = profiles.scaled_loss_increase
        improved_indices = np.nonzero(increases < -0.1)
        # Sort by decreasing loss, so that each member's best position is assigned last.
        entry_indices, offset_indices = take_leaves(
            improved_indices, np.argsort(-increases[improved_indices])
        )
        point_indices = profiles.unstable_coordinates.point_indices[entry_indices]
        result.action[point_indices] = RuleAction.RESTART
        result.solution.position[point_indices] = profiles.position[entry_indices, offset_indices]


def _reduce_any_by_member(unstable: UnstableCoordinates, entry_mask: Array) -> Array:
    """Return whether `entry_mask` selects any entry of each member."""
    return np.bincount(unstable.point_indices, entry_mask) > 0
