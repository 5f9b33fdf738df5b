"""Rows whose weights are too small for the tolerances on the loss.

The general rules call a direction divergent if the loss stays within a tolerance along it. A
*light* row, whose weight is near that tolerance, is invisible to them. Yet one misclassified row of
any positive weight makes a separated estimate finite. A member with light rows is therefore
diagnosed again with all its weights scaled up, which changes no estimate.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxml.problems.problem import Problem
from jaxml.problems.row_problem import RowProblem
from jaxml.problems.solution import Solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_MAX_LIGHT_WEIGHT = 1e-3
"""The weight, relative to `Problem.loss_scales`, below which a row is light."""

_MIN_RESOLVED_WEIGHT = 1e-12
"""In the same units. A lighter row changes the loss by little more than its rounding error."""

_MIN_TERM_DECREASE = 1.0
"""A row whose log-likelihood decreases by more along a divergent direction contradicts it."""

_LINK_STEP = 2.0
"""A step in a log or logit that decreases a contradicting row's term by more than that."""


def verify_divergence(
    diagnose: Callable[..., Solution],
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    fixed_mask: Array,
    solution: Solution,
) -> None:
    """Correct, in place, the members of `solution` whose divergent directions ignore light rows.

    `diagnose` takes the arguments of `diagnose_members`, and must not verify its result again. A
    member becomes `NOT_CONVERGED` if a row that is too light to resolve contradicts its diagnosis.
    """
    indices = np.flatnonzero(np.isin(solution.status, (Status.SEPARATED, Status.BOUNDARY)))
    if problem.dataset.weights is None or not isinstance(problem, RowProblem) or not len(indices):
        return
    min_weights = _find_min_weights(problem, member_indices[indices])
    loss_scales = problem.loss_scales[member_indices[indices]]
    light_mask = min_weights < _MAX_LIGHT_WEIGHT * loss_scales
    if not light_mask.any():
        return
    indices = indices[light_mask]
    factors = 1 / np.maximum(min_weights, _MIN_RESOLVED_WEIGHT * loss_scales)[light_mask]
    member_indices, initial_position, fixed_mask, result = take_leaves(
        (member_indices, initial_position, fixed_mask, solution), indices
    )
    # Scaling the weights would weaken a penalty.
    if not problem.likelihood.is_penalised:
        arrays = member_indices, initial_position, result.position, fixed_mask
        retry = _diagnose_with_scaled_weights(diagnose, problem, factors, *arrays)
        retry.step_count[:] += result.step_count
        # Rounding error in the scaled loss can imitate a null direction or a nonsmooth maximum.
        is_smooth_maximum = (retry.status == Status.CONVERGED) & ~retry.nonregular_mask.any(1)
        accepted_mask = is_smooth_maximum | (retry.status == result.status)
        assign_leaves(result, accepted_mask, take_leaves(retry, accepted_mask))
    contradicted_mask = _find_contradicted_members(
        problem, member_indices, initial_position, result
    )
    assign_leaves(solution, indices, result.reject_maxima(contradicted_mask))


def _find_min_weights(problem: RowProblem, member_indices: Array) -> Array:
    """Return each member's smallest positive weight."""
    weights: Array = problem.dataset.weights
    if problem.dataset.has_stacked_weights:
        weights = weights[member_indices]
    weights = np.asarray(weights, float)
    min_weights = weights.min(-1, initial=np.inf, where=weights > 0)
    return np.broadcast_to(min_weights, member_indices.shape)


def _diagnose_with_scaled_weights(
    diagnose: Callable[..., Solution],
    problem: RowProblem,
    factors: Array,
    member_indices: Array,
    initial_position: Array,
    position: Array,
    fixed_mask: Array,
) -> Solution:
    """Multiply each member's weights by its factor, and solve and diagnose from `position`."""
    dataset = problem.dataset.select_members(member_indices)
    weights = np.asarray(dataset.weights, float)
    weights = weights * (factors[:, None] if dataset.has_stacked_weights else factors[0])
    total_weights = problem.total_weights[member_indices] * factors
    # Without stacking, every index refers to the one data set.
    local_indices = np.arange(len(factors)) % dataset.member_count
    scaled_problem = problem.replace_scaled_dataset(
        dataclasses.replace(dataset, weights=weights), total_weights[: dataset.member_count]
    )
    refit = run_solver(scaled_problem, local_indices, SolverOptions(position, fixed_mask))
    solution = diagnose(scaled_problem, local_indices, initial_position, refit.position, fixed_mask)
    return solution._replace(
        loss=solution.loss / factors,
        covariance_factor=solution.covariance_factor * np.sqrt(factors)[:, None, None],
        step_count=solution.step_count + refit.step_count,
    )


def _find_contradicted_members(
    problem: RowProblem, member_indices: Array, initial_position: Array, solution: Solution
) -> Array:
    """Return whether a row's term decreases along a direction in which the loss seems constant."""
    # Continue the solver's path within the null space. A start near a limit leaves no such path.
    basis = np.nan_to_num(solution.null_basis)
    directions = np.matvec(basis @ np.linalg.pinv(basis), solution.position - initial_position)
    directions += _LINK_STEP * solution.divergence_signs * problem.likelihood.layout.link_scale_mask
    positions = solution.position, solution.position + directions
    near_loss, far_loss = (problem.compute_loss(member_indices, point) for point in positions)
    tolerance = tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices]

    def has_decreasing_row(chunk: Array) -> Array:
        decreasing_mask: Array = False
        for row_sum, weights in problem.iter_row_sums(member_indices[chunk]):
            near_terms, far_terms = (
                row_sum.compute_row_terms(row_sum.input_map.compute_inputs(point[chunk]))
                for point in positions
            )
            decreases = np.where(weights[..., 0, :] > 0, near_terms - far_terms, 0)
            decreasing_mask |= (decreases > _MIN_TERM_DECREASE).any(-1)
        return decreasing_mask

    decreasing_mask = problem.map_chunks(has_decreasing_row, len(member_indices))
    return decreasing_mask & (far_loss < near_loss + tolerance)
