"""Linear solves with a Hessian that need not be positive definite."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.objectives.interface import create_identity_like
from jaxml.runtime.arrays import Array, get_namespace
from jaxml.solvers.control_flow import run_while_loop

_MAX_ELIMINATION_SIZE = 96
"""Up to this matrix size elimination is fast, and unlike LAPACK it vectorises across members."""

_MAX_CG_STEPS = 2000


def get_min_pivot(dtype: Any) -> float:
    """Return the smallest curvature that is safe from underflow in `dtype`."""
    return float(np.finfo(dtype).tiny) ** 0.9


def get_diagonal(matrix: Array) -> Array:
    if isinstance(matrix, np.ndarray):
        return matrix.diagonal(0, -2, -1)
    # JAX's `diagonal` is a gather, which XLA does not vectorise over members.
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-1)


def factorise_inverse(
    matrix: Array, should_decouple: bool, should_unroll: bool = False
) -> tuple[Array, Array]:
    """Return a factor F such that `F @ F.T` is the inverse of `matrix`, and the pivots.

    This is a modified Cholesky factorisation. In F, a negative pivot is replaced by its absolute
    value and one below rounding error is raised, so that a Newton step is always a descent
    direction. The returned pivots are not modified.

    Args:
        matrix: Symmetric, with shape (..., size, size).
        should_decouple: Whether to also drop the off-diagonal entries of a coordinate with a
            negative pivot, so that the other coordinates take their Newton step without it.
        should_unroll: Whether a trace repeats the code for each column, rather than loop over them.
    """
    xp = get_namespace(matrix)
    size = matrix.shape[-1]
    rounding_errors = 100 * float(np.finfo(matrix.dtype).eps) * abs(get_diagonal(matrix))
    min_pivots = xp.maximum(rounding_errors, get_min_pivot(matrix.dtype))
    if xp is np and (matrix.ndim == 2 or size > 8):
        with contextlib.suppress(np.linalg.LinAlgError):
            upper = np.linalg.cholesky(matrix).mT
            pivots = get_diagonal(upper) ** 2
            if (pivots > min_pivots).all():
                return np.linalg.inv(upper), pivots
    if size > _MAX_ELIMINATION_SIZE:
        return _factorise_with_diagonal_shift(matrix, min_pivots)
    return _factorise_by_elimination(matrix, min_pivots, should_decouple, should_unroll)


def _factorise_by_elimination(
    matrix: Array, min_pivots: Array, should_decouple: bool, should_unroll: bool
) -> tuple[Array, Array]:
    xp = get_namespace(matrix)
    size = matrix.shape[-1]
    identity = create_identity_like(min_pivots)

    def take_index(array: Array, index: Any, axis: int = -1) -> Array:
        if xp is np:
            return array.take(index, axis)
        if isinstance(index, int):
            return jax.lax.index_in_dim(array, index, axis % array.ndim, False)
        return jax.lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)

    def eliminate_column(augmented: Array, index: Any) -> Array:
        pivot_row = take_index(augmented, index, -2)
        min_pivot = take_index(min_pivots, index)[..., None]
        below_mask = np.arange(size) > index
        pivot = take_index(pivot_row, index)[..., None]
        coupled_mask = below_mask & (pivot > -min_pivot) if should_decouple else below_mask
        coupled_entries = xp.where(coupled_mask, pivot_row[..., :size], 0)
        multipliers = coupled_entries / xp.maximum(abs(pivot), min_pivot)
        return augmented - multipliers[..., None] * pivot_row[..., None, :]

    augmented = xp.concatenate([matrix, identity], axis=-1)
    if xp is np or should_unroll:
        augmented = functools.reduce(eliminate_column, range(size - 1), augmented)
    else:
        augmented = jax.lax.fori_loop(
            0, size - 1, lambda index, carry: eliminate_column(carry, index), augmented
        )
    pivots = get_diagonal(augmented[..., :size])
    decoupled_mask = (pivots <= -min_pivots) & should_decouple
    unscaled_factor = xp.where(decoupled_mask[..., None, :], identity, augmented[..., size:].mT)
    modified_pivots = xp.maximum(
        abs(pivots), xp.where(decoupled_mask, abs(get_diagonal(matrix)), min_pivots)
    )
    return unscaled_factor / xp.sqrt(modified_pivots)[..., None, :], pivots


def _factorise_with_diagonal_shift(matrix: Array, min_pivots: Array) -> tuple[Array, Array]:
    """Add a growing multiple of `min_pivots` to the diagonal until Cholesky succeeds.

    If any shift was needed, all the returned pivots are negated.
    """
    xp = get_namespace(matrix)
    if matrix.ndim > 2:
        factors, pivots = zip(*map(_factorise_with_diagonal_shift, matrix, min_pivots), strict=True)
        return np.stack(factors), np.stack(pivots)

    def try_cholesky(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shift, _ = state
        try:
            lower = xp.linalg.cholesky(matrix + xp.diag(shift * min_pivots))
        except np.linalg.LinAlgError:
            lower = matrix * np.nan
        return xp.maximum(100 * shift, 1), lower

    def should_retry(state: tuple[Array, Array]) -> Array:
        next_shift, lower = state
        return xp.isnan(lower[-1, -1]) & (next_shift < 1e20)

    initial_state = (xp.zeros_like(min_pivots[0]), matrix * np.nan)
    next_shift, lower = run_while_loop(should_retry, try_cholesky, initial_state)
    factor = np.linalg.inv(lower.T) if xp is np else jnp.linalg.inv(lower.T)
    return factor, xp.where(next_shift > 1, -1, 1).astype(lower.dtype) * get_diagonal(lower) ** 2


def find_independent_columns(gram: Array, min_pivot: float) -> Array:
    """Return a mask of the columns that a pivoted Cholesky factorisation of each matrix selects.

    `gram` is (members, size, size). It stops at pivots below `min_pivot`, as LAPACK's `dpstrf`
    does for one matrix.
    """
    member_count, size, _ = gram.shape
    member_indices = np.arange(member_count)
    factor_rows = np.zeros_like(gram)
    residuals = get_diagonal(gram).copy()
    independent_mask = np.zeros((member_count, size), bool)
    for rank in range(size):
        key = member_indices, np.where(independent_mask, -np.inf, residuals).argmax(1)
        is_independent = residuals[key] > min_pivot
        if not is_independent.any():
            break
        independent_mask[key] = is_independent
        known_rows = factor_rows[:, :rank]
        row = gram[key] - (known_rows.mT[key][:, None] @ known_rows)[:, 0]
        factor_rows[:, rank] = (
            row / np.sqrt(np.where(is_independent, residuals[key], np.inf))[:, None]
        )
        residuals -= factor_rows[:, rank] ** 2
    return independent_mask


class _ConjugateGradientState(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    squared_residual_norm: Array
    step_count: Array
    is_convex: Array


def solve_conjugate_gradient(
    matvec: Callable[[Array], Array],
    rhs: Array,
    apply_preconditioner: Callable[[Array], Array],
    tolerance: Array,
) -> tuple[Array, Array]:
    """Solve `matvec(x) = rhs`, and return x and whether the relative `tolerance` was reached.

    Unlike SciPy's `cg`, it stops at a direction of negative curvature and reports failure
    (Steihaug).
    """
    preconditioned_rhs = apply_preconditioner(rhs)
    squared_rhs_norm = _compute_inner_product(rhs, preconditioned_rhs)
    target_squared_norm = tolerance**2 * squared_rhs_norm

    def take_step(state: _ConjugateGradientState) -> _ConjugateGradientState:
        product = matvec(state.direction)
        curvature = _compute_inner_product(state.direction, product)
        # Under negative curvature the step size is 1 for the first step, and 0 for any later one.
        step_size = np.where(
            curvature > 0, state.squared_residual_norm / curvature, state.step_count == 0
        )[..., None]
        residual = state.residual - step_size * product
        preconditioned_residual = apply_preconditioner(residual)
        squared_norm = _compute_inner_product(residual, preconditioned_residual)
        norm_ratio = (squared_norm / state.squared_residual_norm)[..., None]
        return _ConjugateGradientState(
            solution=state.solution + step_size * state.direction,
            residual=residual,
            direction=preconditioned_residual + norm_ratio * state.direction,
            squared_residual_norm=squared_norm,
            step_count=state.step_count + 1,
            is_convex=curvature > 0,
        )

    def should_continue(state: _ConjugateGradientState) -> Array:
        return (
            state.is_convex
            & (state.squared_residual_norm > target_squared_norm)
            & (state.step_count < _MAX_CG_STEPS)
        )

    initial_state = _ConjugateGradientState(
        solution=np.zeros_like(rhs),
        residual=rhs,
        direction=preconditioned_rhs,
        squared_residual_norm=squared_rhs_norm,
        step_count=0,
        is_convex=squared_rhs_norm >= 0,
    )
    state = run_while_loop(should_continue, take_step, initial_state)
    return state.solution, state.is_convex & (state.squared_residual_norm <= target_squared_norm)


def _compute_inner_product(left: Array, right: Array) -> Array:
    # Avoid BLAS: its threads keep spinning on the cores that the next matrix product needs.
    return np.einsum("...i,...i->...", left, right)
