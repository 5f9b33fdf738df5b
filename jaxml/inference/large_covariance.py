"""Standard errors for a fit with so many parameters that its solver formed no Hessian."""

import functools

import jax
import numpy as np

from jaxml.objectives.interface import Objective
from jaxml.parameters.layout import Layout
from jaxml.problems.context import create_matrix_free_approximation
from jaxml.problems.problem import Problem
from jaxml.runtime import jax_settings, progress
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg
from jaxml.solvers.loop import SolverOptions

MAX_HESSIAN_PARAMETER_COUNT = 10_000
"""The most parameters whose Hessian is formed on request. At this size that takes about 4 GB."""

_HESSIAN_BLOCK_SIZE = 128
_CONJUGATE_GRADIENT_TOLERANCE = 1e-6


def compute_large_covariance_factors(
    problem: Problem, position: Array, fixed_mask: Array, member_mask: Array
) -> Array:
    """Return covariance factors as (members, p, p), NaN for members outside `member_mask`."""
    parameter_count = len(fixed_mask)
    factors = np.full((*position.shape, parameter_count), np.nan)
    for member_index in np.flatnonzero(member_mask):
        objective = problem.create_objective(int(member_index))
        hessian = factors[member_index]
        fill_block = functools.partial(
            _fill_hessian_block, hessian, objective, position[member_index].astype(problem.dtype)
        )
        start_indices = range(0, parameter_count, _HESSIAN_BLOCK_SIZE)
        tasks = problem.placement.map_in_threads(fill_block, start_indices)
        list(progress.iter_with_progress(tasks, len(start_indices), "blocks"))
        hessian[fixed_mask] = 0
        hessian[:, fixed_mask] = 0
        hessian[fixed_mask, fixed_mask] = 1
        factors[member_index], pivots = linalg.factorise_inverse(hessian, False)
        if not (pivots > 0).all():
            raise ValueError(
                "the observed information is singular, so there are no standard errors"
            )
    return factors


def compute_se_by_conjugate_gradient(
    problem: Problem, member_index: int, position: Array, fixed_mask: Array, entry_indices: Array
) -> Array:
    """Return the standard errors of one member's `entry_indices`, with one linear solve each."""
    position = position.astype(problem.dtype)
    objective = problem.create_objective(member_index)
    options = SolverOptions(position, fixed_mask)
    total_weight = problem.total_weights[member_index].astype(problem.dtype)
    approximation = create_matrix_free_approximation(problem, objective, options, total_weight)
    preconditioner = approximation.create_preconditioner(position)
    layout = problem.likelihood.layout
    entry_count = len(entry_indices)
    standard_errors = np.zeros(entry_count)
    for index in progress.iter_with_progress(range(entry_count), entry_count, "entries"):
        gradient = _compute_entry_gradient(layout, position, entry_indices[index]) * ~fixed_mask
        if scale := np.abs(gradient).max():
            solution, has_converged = approximation.solve_hessian_system(
                position, gradient / scale, preconditioner, _CONJUGATE_GRADIENT_TOLERANCE
            )
            if not has_converged:
                raise ValueError(
                    "the observed information is too ill-conditioned for a standard error"
                )
            standard_errors[index] = np.sqrt(scale * (solution @ gradient))
    return standard_errors


@jax_settings.wrap_in_supported_settings()
def _compute_entry_gradient(layout: Layout, position: Array, entry_index: int) -> Array:
    """Return the gradient of one constrained entry with respect to `position`."""
    slot = next(slot for slot in layout.slots.values() if entry_index < slot.constrained_slice.stop)
    index_in_slot = entry_index - slot.constrained_offset
    gradient = np.zeros_like(position)
    if slot.constraint.is_elementwise:
        coordinate_index = slot.unconstrained_offset + index_in_slot
        constraint = slot.get_entry_constraint(entry_index)
        gradient[coordinate_index] = constraint.compute_derivative(position[coordinate_index])
    else:

        def compute_entry(unconstrained: Array) -> Array:
            return slot.constraint.to_constrained(unconstrained).ravel()[index_in_slot]

        slot_gradient = jax.jit(jax.grad(compute_entry))(slot.extract_unconstrained(position))
        gradient[slot.unconstrained_slice] = np.ravel(slot_gradient)
    return gradient


def _fill_hessian_block(
    hessian: Array, objective: Objective, position: Array, start_index: int
) -> None:
    """Write up to `_HESSIAN_BLOCK_SIZE` rows of `hessian`, beginning at `start_index`."""
    block_size = min(_HESSIAN_BLOCK_SIZE, len(position) - start_index)
    unit_vectors = np.eye(block_size, len(position), start_index, position.dtype)
    derivatives = objective.evaluate_hessian_products(position, unit_vectors)
    hessian[start_index : start_index + block_size] = derivatives.curvature
