"""Points of the profile likelihood: fix some coordinates, and minimise the loss over the others.

The caller supplies several candidate positions. The solver starts from the best one, and is skipped
if that already reaches the caller's target loss.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.diagnosis.information import refine_point
from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, assign_leaves
from jaxml.solvers.loop import SolverOptions


class RefitResult(NamedTuple):
    """The position of lowest loss for each member. `step_count` is 0 if the solver did not run."""

    position: Array
    loss: Array
    step_count: Array


def select_best_position(
    problem: Problem, member_indices: Array, candidates: Sequence[Array]
) -> RefitResult:
    """Return each member's position of lowest loss among `candidates`, each (members, size)."""
    positions = np.stack(candidates, axis=1)
    losses = problem.compute_loss_grid(member_indices, positions)
    return RefitResult(
        position=positions[np.arange(len(member_indices)), losses.argmin(1)],
        loss=losses.min(1),
        step_count=np.zeros(len(member_indices), int),
    )


def refit_with_fixed_coordinates(
    problem: Problem,
    member_indices: Array,
    fixed_mask: Array,
    candidates: Sequence[Array],
    target_loss: Array | float = -np.inf,
    **solver_limits: Any,
) -> RefitResult:
    """Minimise the loss over the unfixed coordinates, from the best of `candidates`.

    Args:
        problem: The problem to solve.
        member_indices: The members to refit.
        fixed_mask: (members, size). The coordinates that do not move.
        candidates: Initial positions, each (members, size), that agree in the fixed coordinates.
        target_loss: A member stops once its loss is at most this.
        **solver_limits: Further fields of `SolverOptions`.
    """
    best = select_best_position(problem, member_indices, candidates)
    target_losses = target_loss + np.zeros(len(member_indices))
    indices = np.flatnonzero(
        np.isfinite(best.loss) & (best.loss > target_losses) & ~fixed_mask.all(1)
    )
    if not len(indices):
        return best
    options = SolverOptions(
        initial_position=best.position[indices],
        fixed_mask=fixed_mask[indices],
        target_loss=target_losses[indices],
        **solver_limits,
    )
    result = run_solver(problem, member_indices[indices], options)
    step_count = np.maximum(result.step_count, 1)
    assign_leaves(best, indices, RefitResult(result.position, result.loss, step_count))
    # Symmetry can keep the solver at a saddle point.
    indices = indices[~result.is_convex & (result.loss > target_losses[indices])]
    if len(indices):
        point = refine_point(
            problem, member_indices[indices], best.position[indices], fixed_mask[indices]
        )
        step_count = best.step_count[indices] + point.step_count
        assign_leaves(best, indices, RefitResult(point.position, point.loss, step_count))
    return best
