"""The general diagnosis rules, and the loop that applies them.

Each round refines and measures the current point, and applies the first rule that explains it. That
rule finalises the diagnosis, fixes the coordinates that it explains so that the next round can
diagnose the others, or restarts the solver from a better position.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml.diagnosis import (
    link_limits,
    nonsmooth_points,
    probes,
    stationary_points,
    support_boundary,
)
from jaxml.diagnosis.information import DiagnosticPoint, refine_point
from jaxml.diagnosis.refit import refit_with_fixed_coordinates
from jaxml.diagnosis.rule_result import (
    RuleAction,
    RuleResult,
    create_empty_rule_result,
    merge_partial_solutions,
)
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis, create_unconverged_solution
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.status import Status

_MAX_RULE_ROUNDS = 8


class DiagnosisRule(NamedTuple):
    """One possible explanation of where the solver stopped.

    Attributes:
        precondition: Returns a mask of the members of a point to which the rule applies.
        handler: Takes the problem, the point of those members, and their initial positions.
    """

    precondition: Callable[[DiagnosticPoint], Array]
    handler: Callable[[Problem, DiagnosticPoint, Array], RuleResult]


DIAGNOSIS_RULES = (
    DiagnosisRule(
        precondition=lambda point: (
            point.stationary_mask
            & ~point.precision_loss_mask
            & ~point.unstable_curvature_mask.any(1)
        ),
        handler=stationary_points.diagnose_strict_maximum,
    ),
    DiagnosisRule(
        precondition=lambda point: point.unstable_curvature_mask.any(1),
        handler=stationary_points.diagnose_unstable_curvature,
    ),
    DiagnosisRule(
        precondition=lambda point: ~point.stationary_mask & ~point.precision_loss_mask,
        handler=support_boundary.diagnose_support_boundary,
    ),
    DiagnosisRule(
        precondition=lambda point: (
            ~point.precision_loss_mask
            & ~point.step_limit_mask
            & (point.fixed_mask.shape[1] <= nonsmooth_points.MAX_ELLIPSOID_PARAMETER_COUNT)
        ),
        handler=nonsmooth_points.diagnose_nonsmooth_point,
    ),
    DiagnosisRule(
        precondition=lambda point: np.isfinite(point.loss),
        handler=link_limits.diagnose_link_limit,
    ),
)


def run_rule_loop(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
) -> Solution:
    """Apply the rules, fixing coordinates and restarting as they direct, until one finalises.

    A member that no rule finalises is `NOT_CONVERGED`, at the best position that was reached.
    """
    point = _refine_and_probe(problem, member_indices, initial_position, final_position, fixed_mask)
    best_point = take_leaves(point, np.arange(len(member_indices)))
    active_indices = np.arange(len(member_indices))
    solution = create_empty_rule_result(point).solution
    solution.status[:] = Status.NOT_CONVERGED
    # `partial_solution` is the diagnosis of the coordinates in `rule_fixed_mask`.
    _, partial_solution, rule_fixed_mask = create_empty_rule_result(point)
    step_count = point.step_count.copy()
    for _ in range(_MAX_RULE_ROUNDS):
        result = _apply_first_matching_rule(problem, point, initial_position[active_indices])
        step_count[active_indices] += result.solution.step_count
        merged = merge_partial_solutions(
            take_leaves(partial_solution, active_indices), result.solution
        )
        finalise_mask = result.action == RuleAction.FINALISE
        fix_mask = result.action == RuleAction.FIX_COORDINATES
        restart_mask = result.action == RuleAction.RESTART
        assign_leaves(solution, active_indices[finalise_mask], take_leaves(merged, finalise_mask))
        assign_leaves(partial_solution, active_indices[fix_mask], take_leaves(merged, fix_mask))
        rule_fixed_mask[active_indices] |= result.newly_fixed_mask & fix_mask[:, None]
        _release_coordinates(partial_solution, rule_fixed_mask, active_indices[restart_mask])

        active_indices, position = take_leaves(
            (active_indices, merged.position), fix_mask | restart_mask
        )
        if not len(active_indices):
            break
        active_member_indices = member_indices[active_indices]
        active_fixed_mask = fixed_mask[active_indices] | rule_fixed_mask[active_indices]
        refit = refit_with_fixed_coordinates(
            problem, active_member_indices, active_fixed_mask, [position]
        )
        point = _refine_and_probe(
            problem,
            active_member_indices,
            initial_position[active_indices],
            refit.position,
            active_fixed_mask,
        )
        step_count[active_indices] += refit.step_count + point.step_count
        improved_mask = point.loss < best_point.loss[active_indices]
        assign_leaves(best_point, active_indices[improved_mask], take_leaves(point, improved_mask))

    # Extrapolate the coordinates that `diagnose_link_limit` fixed at an intermediate value.
    indices = np.flatnonzero(
        partial_solution.divergence_signs.any(1) & (solution.status != Status.NOT_CONVERGED)
    )
    if len(indices):
        limit_solution = link_limits.extrapolate_link_limit(
            problem,
            take_leaves(best_point._replace(fixed_mask=fixed_mask), indices),
            take_leaves(solution, indices),
            partial_solution.divergence_signs[indices],
        )
        assign_leaves(solution, indices, limit_solution)

    failed_mask = solution.status == Status.NOT_CONVERGED
    fallback = create_unconverged_solution(
        best_point.position, best_point.loss, best_point.whitened_axes, step_count
    )
    assign_leaves(solution, failed_mask, take_leaves(allocate_null_basis(fallback), failed_mask))
    return solution._replace(step_count=step_count)


def _refine_and_probe(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    position: Array,
    fixed_mask: Array,
) -> DiagnosticPoint:
    """Return the refined point, with the masks that the rules' preconditions read."""
    point = refine_point(problem, member_indices, position, fixed_mask)
    point.precision_loss_mask[:] |= probes.has_noisy_loss(
        problem, member_indices, point.position, point.rounding_decrement
    )
    # Rounding error dominates the derivatives long before it dominates the loss.
    displaced_mask = link_limits.has_large_link_displacement(problem, point, initial_position)
    indices = np.flatnonzero(displaced_mask & ~point.precision_loss_mask)
    if len(indices):
        point.precision_loss_mask[indices] = probes.has_noisy_hessian(
            problem, take_leaves(point, indices)
        )
    # A slowly diverging solver may stall just before it meets the stationarity tolerance.
    max_decrement = tolerances.LOSS_TOLERANCE / 10 * problem.loss_scales[member_indices]
    nearly_stationary_mask = point.stationary_mask | (point.decrement < max_decrement)
    indices = np.flatnonzero(nearly_stationary_mask & ~point.precision_loss_mask)
    if len(indices):
        point.unstable_curvature_mask[indices] = probes.find_unstable_coordinates(
            problem, take_leaves(point, indices)
        )
    return point


def _apply_first_matching_rule(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> RuleResult:
    """Return each member's first rule result whose action is not `NEXT_RULE`, if it has one."""
    result = create_empty_rule_result(point)
    for rule in DIAGNOSIS_RULES:
        pending_mask = (result.action == RuleAction.NEXT_RULE) & np.isfinite(point.loss)
        indices = np.flatnonzero(pending_mask & rule.precondition(point))
        if len(indices):
            rule_result = rule.handler(
                problem, take_leaves(point, indices), initial_position[indices]
            )
            rule_result.solution.step_count[:] += result.solution.step_count[indices]
            assign_leaves(result, indices, rule_result)
    return result


def _release_coordinates(
    partial_solution: Solution, rule_fixed_mask: Array, restart_indices: Array
) -> None:
    """Unfix all but the divergent coordinates of the members that restart, in place.

    A nonsmooth point or support boundary says nothing about the better position of the restart.
    """
    rule_fixed_mask[restart_indices] &= partial_solution.divergence_signs[restart_indices] != 0
    partial_solution.undetermined_mask[restart_indices] = False
    partial_solution.nonregular_mask[restart_indices] = False
    partial_solution.status[restart_indices] = np.where(
        rule_fixed_mask[restart_indices].any(1), Status.BOUNDARY, Status.CONVERGED
    )
    partial_solution.covariance_factor[restart_indices] = np.nan
    partial_solution.null_basis[restart_indices] = 0
