"""Evidence on why a user's optimiser did not converge, for the status message."""

from typing import NamedTuple

import numpy as np

from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import BoolArray, IntArray
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_MAX_SMALL_MODEL_SIZE = 64
"""A model with more coordinates than this and no predictors is taken to be a neural network."""

_MAX_CURVATURE_RATIO = 100
"""The largest ratio among 1 and the curvatures of the mean loss that usual learning rates suit."""

_MAX_NEWTON_STEPS = 100
_LOSS_RTOL = 1e-5


class OptimiserReport(NamedTuple):
    """One entry for each member. They describe only those that are `NOT_CONVERGED`."""

    has_loss_increased: BoolArray
    is_ill_conditioned: BoolArray
    is_network: BoolArray


def create_optimiser_report(
    problem: Problem, fixed_mask: BoolArray, solution: Solution
) -> OptimiserReport:
    member_count = len(solution.status)
    is_small = len(fixed_mask) <= _MAX_SMALL_MODEL_SIZE
    report = OptimiserReport(
        has_loss_increased=np.zeros(member_count, bool),
        is_ill_conditioned=np.zeros(member_count, bool),
        is_network=np.full(member_count, not (is_small or problem.likelihood.predictors)),
    )
    indices = np.flatnonzero(solution.status == Status.NOT_CONVERGED)
    if not len(indices):
        return report
    initial_loss = problem.compute_loss(indices, solution.initial_position[indices])
    max_loss = initial_loss + 1 + _LOSS_RTOL * abs(initial_loss)
    report.has_loss_increased[indices] = solution.loss[indices] > max_loss
    if is_small:
        report.is_ill_conditioned[_find_ill_conditioned(problem, indices, fixed_mask, solution)] = (
            True
        )
    return report


def _find_ill_conditioned(
    problem: Problem, indices: IntArray, fixed_mask: BoolArray, solution: Solution
) -> IntArray:
    """Return those member `indices` whose mean loss has very unequal curvatures.

    The curvatures are 1, the Hessian's eigenvalues at the maximum that Newton's method finds, and
    its diagonal where the optimiser stopped. The eigenvalues there are not used, because away from
    the maximum one may just be passing through zero.
    """
    start = solution.initial_position[indices]
    options = SolverOptions(start, fixed_mask, max_steps=_MAX_NEWTON_STEPS)
    result = run_solver(problem, indices, options, needs_factor=True)
    indices = indices[result.is_certified]
    if not len(indices):
        return indices

    free_mask = ~fixed_mask
    factors = result.covariance_factor[result.is_certified][:, free_mask][:, :, free_mask]
    eigenvalues = np.linalg.svd(factors, compute_uv=False) ** -2
    hessians = problem.compute_derivatives(indices, solution.position[indices]).curvature
    diagonals = np.abs(hessians.diagonal(0, 1, 2)[:, free_mask])
    diagonals = np.where(solution.has_diverged[indices, None], eigenvalues, diagonals)
    curvatures = np.hstack([eigenvalues, diagonals]) / problem.total_weights[indices, None]
    max_curvatures = _MAX_CURVATURE_RATIO * curvatures.min(1, initial=1)
    return indices[curvatures.max(1, initial=1) > max_curvatures]
