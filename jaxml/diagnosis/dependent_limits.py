"""Finite estimates that a divergent coordinate forces to a limit.

Take interval-censored data in two adjacent intervals. As sigma tends to 0, the mean must tend to
their common endpoint. The likelihood is numerically constant long before that, so the solver stops
with an inaccurate mean.

This module moves the divergent link-scale coordinate further, one unit at a time, and refits the
unstable coordinates after each step. A coordinate whose standard error vanishes in the process is
*dependent*: it is reported at its limit, with no standard error.
"""

import numpy as np

from jaxml.diagnosis.information import DiagnosticPoint, measure_point
from jaxml.diagnosis.refit import refit_with_fixed_coordinates
from jaxml.diagnosis.unstable_coordinates import compute_loss_tolerance
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.status import Status

_MAX_UNIT_STEPS = 16
"""How far the divergent coordinate is moved. A dependent one then has five to eight digits."""

_MAX_STEP_SE_RATIO = 0.8
"""Stepping continues while each step shrinks some standard error below this fraction."""

_MAX_TOTAL_SE_RATIO = 0.01
"""A coordinate is dependent if all the steps shrink its standard error below this fraction."""


def update_dependent_limits(problem: Problem, point: DiagnosticPoint, solution: Solution) -> None:
    """Move the dependent coordinates of `solution` to their limits and mark them, in place."""
    link_signs = solution.divergence_signs * problem.likelihood.layout.link_scale_mask
    # Only the first divergent link-scale coordinate of each member is moved.
    divergent_direction = link_signs * ((link_signs != 0).cumsum(1) == 1)
    fixed_mask = point.fixed_mask | ~point.unstable_curvature_mask | (divergent_direction != 0)
    indices = np.flatnonzero(
        (solution.status == Status.BOUNDARY) & link_signs.any(1) & ~fixed_mask.all(1)
    )
    if not len(indices):
        return
    initial_point = measure_point(
        problem, point.member_indices[indices], point.position[indices], fixed_mask[indices]
    )
    max_loss = point.loss + compute_loss_tolerance(problem, point)
    final_point = _advance_divergent_coordinate(
        problem, initial_point, divergent_direction[indices], max_loss[indices]
    )
    initial_se = _compute_standard_errors(initial_point)
    dependent_mask = _compute_standard_errors(final_point) < _MAX_TOTAL_SE_RATIO * initial_se
    indices, final_point, dependent_mask = take_leaves(
        (indices, final_point, dependent_mask), dependent_mask.any(1)
    )
    if len(indices):
        solution.position[indices] = final_point.position
        solution.null_basis[indices] = _add_profile_adjustment(
            problem, final_point, solution.null_basis[indices] * ~dependent_mask[..., None]
        )
        solution.covariance_factor[indices] *= ~dependent_mask[..., None]
        finite_mask = solution.divergence_signs[indices] == 0
        solution.nonregular_mask[indices] |= dependent_mask & finite_mask
        solution.undetermined_mask[indices] &= ~dependent_mask


def _advance_divergent_coordinate(
    problem: Problem, initial_point: DiagnosticPoint, divergent_direction: Array, max_loss: Array
) -> DiagnosticPoint:
    """Return the last point that unit steps along `divergent_direction` reach.

    A member stops when its loss would exceed `max_loss`, no standard error shrinks, or the refit
    is not stationary.
    """
    final_point = take_leaves(initial_point, np.arange(len(max_loss)))
    active_indices = np.arange(len(max_loss))
    for _ in range(_MAX_UNIT_STEPS):
        current = take_leaves(final_point, active_indices)
        step = divergent_direction[active_indices]
        adjusted_step = _add_profile_adjustment(problem, current, step[..., None])[..., 0]
        candidates = [current.position + step, current.position + adjusted_step]
        refit = refit_with_fixed_coordinates(
            problem, current.member_indices, current.fixed_mask, candidates
        )
        trial = measure_point(problem, current.member_indices, refit.position, current.fixed_mask)
        max_se = _MAX_STEP_SE_RATIO * _compute_standard_errors(current)
        shrinking_mask = (_compute_standard_errors(trial) < max_se).any(1)
        accepted_mask = (
            shrinking_mask & trial.stationary_mask & (trial.loss < max_loss[active_indices])
        )
        active_indices = active_indices[accepted_mask]
        assign_leaves(final_point, active_indices, take_leaves(trial, accepted_mask))
        if not len(active_indices):
            break
    return final_point


def _add_profile_adjustment(problem: Problem, point: DiagnosticPoint, directions: Array) -> Array:
    """Adjust each column of `directions` so that the unfixed coordinates stay at their optimum."""
    factor = point.whitened_axes * ~point.null_axis_mask[:, None]
    hessian = problem.compute_derivatives(point.member_indices, point.position).curvature
    return directions - factor @ (factor.mT @ np.nan_to_num(hessian) @ directions)


def _compute_standard_errors(point: DiagnosticPoint) -> Array:
    """Return the standard errors, with NaN for a coordinate that is fixed or has no curvature."""
    standard_errors = np.linalg.norm(point.whitened_axes, axis=2)
    return np.where(standard_errors > 0, standard_errors, np.nan)
