"""The set of maximisers of a fit whose maximum is not unique or not finite."""

from typing import NamedTuple

import numpy as np

from jaxml.inference.fit_state import FitState
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status, is_maximum_confirmed

ORTHOGONALITY_RTOL = 1e-6
"""An inner product counts as zero below this fraction of the sum of its terms' absolute values."""

UNCONSTRAINED_SATURATION_VALUE = 1000.0
"""A log or a logit of this magnitude maps exactly to the boundary of its range."""


class MaximiserSet(NamedTuple):
    """The points and directions of each member's set of maximisers on which a function is tested.

    Attributes:
        position: The estimate, as (members, p).
        null_basis: The null space of the information at `position`, as (members, p, directions).
        second_position: Another point of the set. An undetermined function that happens to be
            stationary at `position` is not stationary here too.
        second_null_basis: The null space at `second_position`.
        limit_positions: Two positions with the divergent coordinates at their limits. They differ
            in the undetermined coordinates and, for members in `corner_mask`, the divergent ones.
        boundary_path_mask: The members whose maximisers only diverge to a boundary, along
            directions that were measured from the Hessian.
        tangents: Those directions, including the components of the coordinates that they drive to
            a finite limit.
        corner_mask: The members in which several parameters diverge to a boundary together.
        initial_position: Where the solver started.
    """

    position: Array
    null_basis: Array
    second_position: Array
    second_null_basis: Array
    limit_positions: tuple[Array, Array]
    boundary_path_mask: Array
    tangents: Array
    corner_mask: Array
    initial_position: Array


def is_regular_solution(solution: Solution) -> bool:
    """Return whether every member has a unique, finite estimate."""
    return not (
        solution.undetermined_mask.any()
        or solution.divergence_signs.any()
        or solution.null_basis.any()
    )


def build_complete_null_basis(solution: Solution) -> Array:
    """Extend `solution.null_basis` to the coordinates that were diagnosed without a Hessian."""
    uncovered_mask = ~solution.null_basis.any(2) & is_maximum_confirmed(solution.status)[:, None]
    undetermined_mask = solution.undetermined_mask & uncovered_mask
    divergent_direction = solution.divergence_signs * uncovered_mask
    undetermined_indices = np.flatnonzero(undetermined_mask.any(0))
    coordinate_indices = np.arange(undetermined_mask.shape[1])[:, None]
    unit_vectors = undetermined_mask[..., None] & (coordinate_indices == undetermined_indices)
    # A coordinate that a divergent direction drives to a finite limit has almost stopped moving.
    signed_basis = solution.null_basis * solution.divergence_signs[..., None]
    divergent_column_mask = signed_basis.any(1, keepdims=True)
    finite_limit_mask = solution.nonregular_mask[..., None] & divergent_column_mask
    measured_basis = solution.null_basis * ~finite_limit_mask
    null_basis = np.concatenate(
        [measured_basis, unit_vectors, divergent_direction[..., None]], axis=2, dtype=float
    )
    return null_basis[..., null_basis.any((0, 1))]


def build_maximiser_set(state: FitState) -> MaximiserSet | None:
    """Return the set of maximisers, or None if every member has a unique, finite estimate."""
    solution = state.solution
    if is_regular_solution(solution):
        return None
    link_scale_mask = state.spec.layout.link_scale_mask
    position = solution.position
    signs = solution.divergence_signs
    undetermined_mask = solution.undetermined_mask
    boundary_mask = solution.status == Status.BOUNDARY
    null_basis = build_complete_null_basis(solution)
    limit = position + np.where(
        link_scale_mask | (signs == 0),
        UNCONSTRAINED_SATURATION_VALUE * signs,
        np.copysign(np.inf, signs),
    )
    # Under separation an undetermined coordinate may be infinite too, so no value represents it.
    placeholder = np.where(boundary_mask[:, None], position, np.nan)
    shift_scales = np.where(link_scale_mask, 1, 1 + np.abs(position))
    shift = _generate_generic_coefficients(position.shape[1]) * shift_scales
    corner_mask = boundary_mask & (np.count_nonzero(signs, 1) > 1)
    shifted_limit = limit + shift * signs * corner_mask[:, None]
    unmeasured_mask = undetermined_mask | ((signs != 0) & ~solution.null_basis.any(2))
    second_position, second_null_basis = _find_second_maximiser(state, null_basis)
    return MaximiserSet(
        position=position,
        null_basis=null_basis,
        second_position=second_position,
        second_null_basis=second_null_basis,
        limit_positions=(
            np.where(undetermined_mask, placeholder, limit),
            np.where(undetermined_mask, placeholder + shift, shifted_limit),
        ),
        boundary_path_mask=boundary_mask & ~unmeasured_mask.any(1),
        tangents=solution.null_basis,
        corner_mask=corner_mask,
        initial_position=solution.initial_position,
    )


def compute_directional_derivatives(gradient: Array, directions: Array) -> Array:
    """Return `gradient @ directions`, with exact zeros where it is only rounding error."""
    product = gradient @ directions
    tolerance = ORTHOGONALITY_RTOL * (np.abs(gradient) @ np.abs(directions))
    return np.where(np.abs(product) <= tolerance, 0, product)


def mask_covariance_factor(state: FitState, covariance_factor: Array) -> tuple[Array, Array]:
    """Zero the rows of `covariance_factor` for coordinates that are fixed or have no variance.

    Returns:
        The masked factor, and the mask, as (members, p), of the coordinates that are not fixed and
        have no standard error.
    """
    solution = state.solution
    unidentified_mask = solution.undetermined_mask | (solution.divergence_signs != 0)
    irregular_mask = solution.nonregular_mask | (unidentified_mask & ~solution.null_basis.any(2))
    # A standard error that vanishes because a scale parameter tends to 0 is undefined, not 0.
    irregular_mask |= np.isinf(solution.loss)[:, None] & ~covariance_factor.any(2)
    irregular_mask |= (
        ~state.has_maximum_mask[:, None] | np.isnan(covariance_factor).any(2) | state.is_shrunk
    )
    masked_factor = np.where((irregular_mask | state.fixed_mask)[..., None], 0, covariance_factor)
    return masked_factor, irregular_mask & ~state.fixed_mask


def project_displacement_to_start(solution: Solution, null_basis: Array) -> Array:
    """Project `solution.initial_position - solution.position` onto the span of `null_basis`."""
    directions = _normalise_columns_by_max(null_basis)
    displacement = (solution.initial_position - solution.position).astype(float)
    return (directions @ (np.linalg.pinv(directions) @ displacement[..., None]))[..., 0]


def compute_generic_direction(basis: Array) -> Array:
    """Return a deterministic combination of all columns of `basis`, as (members, p)."""
    return _normalise_columns_by_max(basis) @ _generate_generic_coefficients(basis.shape[2])


def _normalise_columns_by_max(basis: Array) -> Array:
    """Scale each column of `basis`, (members, p, columns), to a maximum absolute value of 1."""
    return basis / np.maximum(np.abs(basis).max(1, keepdims=True), np.finfo(float).tiny)


def _find_second_maximiser(state: FitState, null_basis: Array) -> tuple[Array, Array]:
    """Return another point of each member's set of maximisers, and the null basis there."""
    solution = state.solution
    layout = state.spec.layout
    position = solution.position.astype(float)
    direction = compute_generic_direction(null_basis)
    unidentified_mask = solution.status == Status.NOT_IDENTIFIED
    # A gradient may underflow at a divergent estimate, so that moves 90% back towards its start.
    backward_step = 0.9 * project_displacement_to_start(solution, null_basis)
    second_position = position + np.where(unidentified_mask[:, None], direction, backward_step)
    linear_mask = layout.build_predictor_mask(state.spec.model.predictors) & ~layout.link_scale_mask
    # If a null direction involves other coordinates, the set may be curved and needs a refit.
    curved_mask = unidentified_mask & null_basis[:, ~linear_mask].any((1, 2))
    if not curved_mask.any():
        return second_position, null_basis
    second_position[curved_mask] = position[curved_mask]
    second_null_basis = np.zeros((*position.shape, position.shape[1]))
    second_null_basis[..., : null_basis.shape[2]] = null_basis
    if state.row_summary is not None:
        for index in np.flatnonzero(curved_mask).tolist():
            second_position[index], tangents = state.row_summary.second_maximisers[index]
            second_null_basis[index] = 0
            second_null_basis[index, :, : tangents.shape[1]] = tangents
        return second_position, second_null_basis[..., second_null_basis.any((0, 1))]
    for partition, problem in state.iter_problems():
        if len(local_indices := np.flatnonzero(curved_mask[partition.member_indices])):
            member_indices = partition.member_indices[local_indices]
            loss = solution.loss[member_indices]
            initial_position = _take_tangent_step(
                problem, local_indices, position[member_indices], direction[member_indices], loss
            )
            options = SolverOptions(initial_position, state.fixed_mask)
            refit = maximise_likelihood(problem, local_indices, options)
            accepted_mask = np.isclose(refit.loss, loss, rtol=1e-9, atol=1e-4)
            accepted_mask &= refit.status == Status.NOT_IDENTIFIED
            accepted_indices = member_indices[accepted_mask]
            tangents = build_complete_null_basis(refit)[accepted_mask]
            second_position[accepted_indices] = refit.position[accepted_mask]
            second_null_basis[accepted_indices] = 0
            second_null_basis[accepted_indices, :, : tangents.shape[2]] = tangents
    return second_position, second_null_basis[..., second_null_basis.any((0, 1))]


def _take_tangent_step(
    problem: Problem, member_indices: Array, position: Array, direction: Array, loss: Array
) -> Array:
    """Take the longest of 16 geometric steps along `direction` that adds under 1 to `loss`."""
    scale = np.max(np.abs(position) * (direction != 0), axis=1, initial=1.0, keepdims=True)
    points = position + 0.3 ** np.arange(1, 17)[:, None, None] * scale * direction
    losses = problem.compute_loss(np.tile(member_indices, len(points)), np.concatenate(points))
    step_indices = np.argmax(losses.reshape(len(points), -1) < loss + 1, axis=0)
    return points[step_indices, np.arange(len(member_indices))]


def _generate_generic_coefficients(count: int) -> Array:
    """Return `count` deterministic numbers in [0.5, 1) that have no simple ratio to each other."""
    return 0.5 + np.sqrt(2 + np.pi * np.arange(count)) % 0.5
