"""Solving again from other starts, in case a diagnosed maximum is not the highest."""

import numpy as np

from jaxml.diagnosis.diagnose import diagnose_in_chunks
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import BoolArray, FloatArray, IntArray, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions

_MAX_STEPS = 60
"""Enough to come within `EQUAL_MAXIMA_TOLERANCE` of a supremum at infinity."""

_MAX_DIAGNOSIS_COUNT = 3
"""The limit for each member. Its lowest losses may be rounding error, or have no lower bound."""


def run_restarts(
    problem: Problem, member_indices: IntArray, fixed_mask: BoolArray, solution: Solution
) -> Solution:
    """Replace each member of `solution` for which a restart reaches a higher finite maximum."""
    fixed_mask = np.broadcast_to(fixed_mask, solution.position.shape)
    indices, starts = problem.propose_restarts(member_indices, solution, fixed_mask)
    if not len(indices):
        return solution
    restart_members = member_indices[indices]
    restart_masks = fixed_mask[indices]
    options = SolverOptions(
        starts, restart_masks, max_steps=_MAX_STEPS, decrement_tolerance=tolerances.LOSS_TOLERANCE
    )
    results = run_solver(problem.pilot_problem, restart_members, options)
    losses = np.where(np.isnan(results.loss), np.inf, results.loss)
    if problem.pilot_problem is not problem:
        losses = problem.compute_loss(restart_members, results.position)
    tolerance = tolerances.EQUAL_MAXIMA_TOLERANCE * problem.loss_scales[restart_members]

    for _ in range(_MAX_DIAGNOSIS_COUNT):
        target_losses = solution.loss[indices] - tolerance
        best = _select_lowest_losses(indices, losses, losses < target_losses)
        if not len(best):
            break
        losses[best] = np.inf
        position = results.position[best].astype(float)
        retry = diagnose_in_chunks(
            problem, restart_members[best], starts[best], position, restart_masks[best]
        )
        earlier_steps = solution.step_count[indices[best]] + results.step_count[best]
        retry = retry._replace(
            initial_position=starts[best],
            step_count=earlier_steps + retry.step_count,
            maximum_count=solution.maximum_count[indices[best]],
        )
        is_better = retry.confirmed_loss < target_losses[best]
        solution = allocate_null_basis(solution)
        assign_leaves(solution, indices[best[is_better]], take_leaves(retry, is_better))
    return solution


def _select_lowest_losses(
    member_indices: IntArray, losses: FloatArray, is_candidate: BoolArray
) -> IntArray:
    """Return the index of each member's candidate with the lowest loss."""
    candidates = np.flatnonzero(is_candidate)
    candidates = candidates[np.argsort(losses[candidates], kind="stable")]
    return candidates[np.unique(member_indices[candidates], return_index=True)[1]]
