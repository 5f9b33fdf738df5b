"""The entry point of diagnosis: from the solver's final position to a `Solution` with a status.

`diagnose_members` tries four methods in turn, each on the members that are still `NOT_CONVERGED`:

1. `vertices`, for a loss that is piecewise linear in some coordinates.
2. `saturation` and `common_limits`, for separation, aliasing and a parameter at its bound.
3. The general rules of `rules.py`.
4. The rules again, with the rows whose probability rounds to 1 frozen.

`light_rows` then verifies the result against any rows of very small weight.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxml.diagnosis import common_limits, duplicates, light_rows, saturation, vertices
from jaxml.diagnosis.information import measure_point
from jaxml.diagnosis.rules import run_rule_loop
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis, create_unconverged_solution
from jaxml.problems.solving import run_solver
from jaxml.runtime import progress, tracing
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status, is_maximum_confirmed

_MAX_FROZEN_PARAMETER_COUNT = 200
"""Freezing rows copies the parameters outside the linear predictors once for each row."""

_CHUNK_ELEMENT_COUNT = 1 << 19
"""The approximate total number of Hessian entries of the members that are diagnosed together."""

_RETRY_RADII = 0.1, 0.001
"""Initial trust radii for retrying a fit whose long first step may have reached a plateau."""


def diagnose_in_chunks(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
) -> Solution:
    """Run `diagnose_members` in float64, on chunks of members that bound the memory use."""
    float64_problem = dataclasses.replace(problem, dtype=np.dtype(float))
    hessian_element_count = fixed_mask.size * fixed_mask.shape[1]
    chunk_count = min(len(member_indices), -(-hessian_element_count // _CHUNK_ELEMENT_COUNT))
    chunks = np.array_split(np.arange(len(member_indices)), chunk_count)
    if problem.dtype != float64_problem.dtype:
        # A divergent run stops too early in float32 for its rows to count as saturated.
        options = SolverOptions(final_position, fixed_mask)
        final_position = run_solver(float64_problem, member_indices, options).position
    member_arrays = member_indices, initial_position, final_position, fixed_mask
    with np.errstate(all="ignore"):
        solutions = [
            diagnose_members(float64_problem, *take_leaves(member_arrays, chunk))
            for chunk in progress.iter_with_progress(chunks, len(chunks), "diagnoses")
        ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *solutions)


def diagnose_members(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
) -> Solution:
    """Return the diagnosed solution of each member.

    Args:
        problem: The problem that the solver ran on.
        member_indices: The members to diagnose.
        initial_position: (members, size). Where the solver started.
        final_position: (members, size). Where it stopped.
        fixed_mask: (members, size). The coordinates that stay at `final_position`.
    """
    initial_position = np.where(fixed_mask, final_position, initial_position)
    solution = _apply_methods(problem, member_indices, initial_position, final_position, fixed_mask)
    light_rows.verify_divergence(
        _apply_methods, problem, member_indices, initial_position, fixed_mask, solution
    )
    return solution


def _apply_methods(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
) -> Solution:
    member_count, size = final_position.shape
    member_arrays = member_indices, initial_position, final_position, fixed_mask
    solution = create_unconverged_solution(
        final_position.copy(),
        np.zeros(member_count),
        np.zeros((member_count, size, size)),
        np.zeros(member_count, int),
    )
    solution = allocate_null_basis(solution)

    zero_curvature_mask = vertices.find_zero_curvature_mask(
        problem, member_indices, final_position, fixed_mask
    )
    for index in np.flatnonzero(zero_curvature_mask.any(1)):
        member_solution = vertices.diagnose_vertex(
            problem,
            int(member_indices[index]),
            final_position[index],
            fixed_mask[index],
            zero_curvature_mask[index],
        )
        if member_solution is not None:
            assign_leaves(solution, [index], member_solution)

    _update_unconverged(solution, functools.partial(_diagnose_limits, problem), member_arrays)
    _update_unconverged(solution, functools.partial(_diagnose_distinct, problem), member_arrays)
    return solution


def _update_unconverged(
    solution: Solution, diagnose: Callable[..., Solution], member_arrays: tuple[Array, ...]
) -> None:
    """Replace the `NOT_CONVERGED` members of `solution` by `diagnose` of their arrays, in place."""
    indices = np.flatnonzero(solution.status == Status.NOT_CONVERGED)
    if len(indices):
        assign_leaves(solution, indices, diagnose(*take_leaves(member_arrays, indices)))


def _diagnose_limits(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
) -> Solution:
    """Diagnose the members whose design has a null space, or that are at a common limit."""
    member_arrays = member_indices, initial_position, final_position, fixed_mask
    replaces_profiles = saturation.should_replace_profiles(problem)
    if replaces_profiles or (
        saturation.can_find_null_space(problem) and len(problem.likelihood.predictors) == 1
    ):
        null_space = saturation.find_null_space(problem, *member_arrays)
    else:
        null_space = saturation.create_empty_null_space(*fixed_mask.shape)
    if not replaces_profiles:
        # Profiles may find a higher maximum away from a plateau on which rows are not certain.
        null_space.clear_members(~null_space.is_certain)
    solution = common_limits.diagnose_common_limits(problem, *member_arrays, null_space)

    has_pivots = null_space.pivot_mask.any(1)
    indices = np.flatnonzero((solution.status == Status.NOT_CONVERGED) & has_pivots)
    if replaces_profiles and len(indices):
        fixed_mask = fixed_mask | null_space.pivot_mask
        initial_position = np.where(fixed_mask, final_position, initial_position)
        arrays = member_indices, initial_position, final_position, fixed_mask
        assign_leaves(solution, indices, _diagnose_by_rules(problem, *take_leaves(arrays, indices)))
    _add_null_space(solution, null_space)
    return solution


def _add_null_space(solution: Solution, null_space: saturation.NullSpace) -> None:
    """Complete, in place, a diagnosis that was made with the pivots of `null_space` fixed."""
    null_coordinate_mask = null_space.basis.any(2)
    is_diagnosed = solution.status != Status.NOT_CONVERGED
    is_aliased = null_coordinate_mask.any(1) & (solution.status == Status.CONVERGED)
    is_separated = null_space.is_separated & is_diagnosed & np.isfinite(solution.loss)
    solution.status[is_aliased] = Status.NOT_IDENTIFIED
    solution.status[is_separated] = Status.SEPARATED
    signs = null_space.divergence_signs[null_coordinate_mask]
    solution.null_basis[:] += null_space.basis
    solution.divergence_signs[null_coordinate_mask] = signs
    solution.undetermined_mask[null_coordinate_mask] = signs == 0


def _diagnose_distinct(problem: Problem, member_indices: Array, *arrays: Array) -> Solution:
    """Apply the general rules, once for each set of identical members."""
    representatives = duplicates.find_representatives(problem, member_indices, *arrays)
    indices, inverse = np.unique(representatives, return_inverse=True)
    member_arrays = take_leaves((member_indices, *arrays), indices)
    member_indices, initial_position, _, fixed_mask = member_arrays
    solution = _diagnose_by_rules(problem, *member_arrays)
    _clear_unforced_signs(problem, member_indices, initial_position, fixed_mask, solution)
    _update_unconverged(
        solution,
        functools.partial(_retry_with_frozen_rows, problem),
        (member_indices, initial_position, fixed_mask, solution),
    )
    return take_leaves(solution, inverse)


def _clear_unforced_signs(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    fixed_mask: Array,
    solution: Solution,
) -> None:
    """Mark as undetermined, in place, each coefficient that can also diverge with the other sign.

    If several coefficients diverge, a profile may miss a narrow part of the cone of separating
    directions. The cone test is exact.
    """
    if not saturation.can_find_null_space(problem):
        return
    predictor_mask = problem.likelihood.layout.build_predictor_mask(problem.likelihood.predictors)
    signed_mask = (solution.divergence_signs != 0) & predictor_mask
    flat_counts = (signed_mask | (solution.undetermined_mask & predictor_mask)).sum(1)
    is_separated = solution.status == Status.SEPARATED
    indices = np.flatnonzero(is_separated & signed_mask.any(1) & (flat_counts > 1))
    if not len(indices):
        return
    member_arrays = member_indices, initial_position, solution.position, fixed_mask
    null_space = saturation.find_null_space(problem, *take_leaves(member_arrays, indices))
    unforced_mask = null_space.basis.any(2) & (null_space.divergence_signs == 0)
    unforced_mask &= signed_mask[indices] & null_space.is_separated[:, None]
    solution.divergence_signs[indices] *= ~unforced_mask
    solution.undetermined_mask[indices] |= unforced_mask


def _retry_with_frozen_rows(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    fixed_mask: Array,
    solution: Solution,
) -> Solution:
    """Refit the members that stalled at a NaN gradient, and return `solution` updated in place.

    A user's formula may have NaN derivatives where a row's probability rounds to 1. The refit uses
    a density that does not differentiate such rows.
    """
    density = problem.likelihood.density
    is_builtin = isinstance(density.log_prob, tracing.BuiltinFunction)
    if is_builtin or not density.is_row_wise or density.layout.size > _MAX_FROZEN_PARAMETER_COUNT:
        return solution
    extrapolated_position = solution.position + (solution.position - initial_position) / 10
    loss, gradient, _ = problem.compute_derivatives(member_indices, extrapolated_position)
    indices = np.flatnonzero(np.isfinite(loss) & np.isnan(gradient).any(1))
    if not len(indices):
        return solution
    density = dataclasses.replace(density, should_freeze_certain_rows=True)
    likelihood = dataclasses.replace(problem.likelihood, density=density)
    frozen_problem = dataclasses.replace(problem, likelihood=likelihood)
    options = SolverOptions(initial_position[indices], fixed_mask[indices])
    result = run_solver(frozen_problem, member_indices[indices], options)
    retry = run_rule_loop(
        frozen_problem,
        member_indices[indices],
        initial_position[indices],
        result.position,
        fixed_mask[indices],
    )
    retry.step_count[:] += solution.step_count[indices] + result.step_count
    accepted_mask = retry.has_finite_maximum
    assign_leaves(solution, indices[accepted_mask], take_leaves(retry, accepted_mask))
    return solution


def _diagnose_by_rules(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
) -> Solution:
    """Run the rule loop, and retry with smaller initial trust radii where that may do better."""
    if problem.data_precision > tolerances.COLLINEARITY_TOLERANCE:
        # The solver cannot distinguish the rounding of a float32 column from signal, so it may have
        # fitted it. From `initial_position`, `refine_point` detects those axes and fixes them.
        point = measure_point(problem, member_indices, final_position, fixed_mask)
        singular_mask = point.null_axis_mask.sum(1) > fixed_mask.sum(1)
        final_position = np.where(singular_mask[:, None], initial_position, final_position)
    solution = run_rule_loop(problem, member_indices, initial_position, final_position, fixed_mask)

    layout = problem.likelihood.layout
    predictor_mask = layout.build_predictor_mask(problem.likelihood.predictors)
    unscaled_mask = ~layout.link_scale_mask & ~predictor_mask
    for radius in _RETRY_RADII:
        flat_mask = solution.undetermined_mask | (solution.divergence_signs != 0)
        plateau_mask = (unscaled_mask & flat_mask).any(1)
        indices = np.flatnonzero(plateau_mask | (solution.status == Status.NOT_CONVERGED))
        if not len(indices):
            break
        options = SolverOptions(
            initial_position[indices], fixed_mask[indices], initial_radius=radius
        )
        result = run_solver(problem, member_indices[indices], options)
        solution.step_count[indices] += result.step_count
        min_decrease = tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices[indices]]
        improved_mask = result.loss < solution.loss[indices] - min_decrease
        indices = indices[improved_mask]
        if len(indices):
            retry = run_rule_loop(
                problem,
                member_indices[indices],
                initial_position[indices],
                result.position[improved_mask],
                fixed_mask[indices],
            )
            retry.step_count[:] += solution.step_count[indices]
            # The loss of an unconverged retry may be rounding error, so it never replaces a
            # confirmed maximum.
            same_status_mask = solution.status[indices] == retry.status
            accepted_mask = is_maximum_confirmed(retry.status) | same_status_mask
            assign_leaves(solution, indices[accepted_mask], take_leaves(retry, accepted_mask))
    return solution
