"""A second solve for a maximum at which autodiff may have been wrong.

A smooth function that is written with branches, as `max(z, 0) + log1p(exp(-abs(z)))` is, has wrong
derivatives exactly where the branches meet. Newton steps stay on such a set only if they begin on
it, and the curvature then looks stable because every iterate has the same error.
"""

import numpy as np

from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import BoolArray, FloatArray, IntArray, assign_leaves
from jaxml.solvers.loop import SolverOptions, SolverResult

_DISPLACEMENT = 1e-3
"""In standard errors: far beyond rounding, and within the region where Newton's method is exact."""

_TIE_TOLERANCE = 1e-9
"""In standard errors. Closer values count as equal."""


def resolve_possible_ties(
    problem: Problem, member_indices: IntArray, options: SolverOptions, result: SolverResult
) -> SolverResult:
    """Solve again from a nearby start for each certified member that may have ended at a tie."""
    if not (problem.likelihood.density.log_prob.has_branches and problem.has_dense_hessian):
        return result
    tie_mask = result.is_certified & _find_possible_ties(options, result)
    indices = np.flatnonzero(tie_mask)
    if not len(indices):
        return result
    factor = result.covariance_factor[indices]
    direction = np.random.default_rng(0).uniform(1, 2, factor.shape[-1])
    fixed_mask = np.broadcast_to(options.fixed_mask, result.position.shape)[indices]
    start = result.position[indices] + _DISPLACEMENT * (factor @ direction) * ~fixed_mask
    second_options = SolverOptions(start, fixed_mask)
    second = run_solver(problem, member_indices[indices], second_options, needs_factor=True)
    merged = SolverResult(*map(np.array, result))
    assign_leaves(merged, indices, second._replace(step_count=result.step_count[indices]))
    return merged


def _find_possible_ties(options: SolverOptions, result: SolverResult) -> BoolArray:
    """Return the members in which a free coordinate did not move, or two have equal magnitudes."""
    factor = result.covariance_factor
    tolerances = _TIE_TOLERANCE * np.sqrt(np.vecdot(factor, factor))
    position: FloatArray = np.where(options.fixed_mask, np.nan, result.position)
    with np.errstate(invalid="ignore"):
        is_unmoved = np.abs(position - options.initial_position) <= tolerances
        gaps = np.diff(np.sort(np.abs(position)))
    return is_unmoved.any(1) | (gaps <= tolerances.max(1, keepdims=True)).any(1)
