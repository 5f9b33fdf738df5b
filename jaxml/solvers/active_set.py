"""An active-set minimiser for a quadratic plus a weighted l1 norm. Its zeros are exact.

With the signs fixed, the problem is a linear system. A coordinate enters the active set when its
absolute gradient exceeds its l1 weight, and leaves when it reaches zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg

_CHOLESKY_DAMPING = 1e-11
_CONJUGATE_GRADIENT_DAMPING = 1e-9
"""Multiples of the diagonal that are added to it, only so that a singular system is solvable."""

_MAX_SECANT_CURVATURE_RATIO = 4
"""A secant curvature that differs from the matrix's by a larger factor is ignored: the cause is
rounding error, or a step that is too long."""


class WorkingSetHessian(Protocol):
    """The Hessian, restricted to the coordinates in `column_indices`.

    Attributes:
        column_indices: The working set, as indices into the full position.
        diagonal: The absolute value of the diagonal.
        is_convex: Whether the last system that was solved was positive definite.
        max_iterations: The maximum number of active-set iterations to run with this Hessian.
    """

    column_indices: Array
    diagonal: Array
    is_convex: bool
    max_iterations: int

    def matvec(self, vector: Array) -> Array: ...

    def apply_secant_update(
        self, step: Array, gradient_change: Array
    ) -> "WorkingSetHessian | None":
        """Return a Hessian to use after `step`, or None if it must be evaluated again."""

    def solve_active_system(self, active_mask: Array, rhs: Array, tolerance: float) -> Array:
        """Solve `hessian @ x = rhs` in the coordinates of `active_mask`; x is 0 in the others."""


class DenseHessian:
    """A `WorkingSetHessian` stored as a matrix. It caches its last Cholesky factorisation."""

    max_iterations = 200

    def __init__(self, column_indices: Array, matrix: Array) -> None:
        self.column_indices = column_indices
        self.matrix = matrix
        self.diagonal = abs(matrix.diagonal())
        self.is_convex = True
        self._active_mask = np.zeros(0, bool)
        self._cholesky_factor: Any = None

    def matvec(self, vector: Array) -> Array:
        return self.matrix @ vector

    def apply_secant_update(self, step: Array, gradient_change: Array) -> "DenseHessian | None":
        """Apply self-scaling BFGS: along a lasso path, all curvatures tend to shrink together."""
        step = step[self.column_indices]
        gradient_change = gradient_change[self.column_indices]
        predicted_change = self.matrix @ step
        actual_curvature = step @ gradient_change
        predicted_curvature = step @ predicted_change
        min_curvature = predicted_curvature / _MAX_SECANT_CURVATURE_RATIO
        max_curvature = predicted_curvature * _MAX_SECANT_CURVATURE_RATIO
        if not self.is_convex:
            return None
        if not 0 < min_curvature < actual_curvature < max_curvature:
            return self
        update_vectors = np.stack([gradient_change, predicted_change])
        scale = actual_curvature / predicted_curvature
        update_weights = np.array([1 / scale / actual_curvature, -1 / predicted_curvature])
        # A second temporary matrix would take longer to allocate than this takes to compute.
        matrix = update_vectors.T * update_weights @ update_vectors
        matrix += self.matrix
        matrix *= scale
        return DenseHessian(self.column_indices, matrix)

    def make_convex(self) -> "DenseHessian":
        """Return a copy in which negative eigenvalues are replaced by their absolute values."""
        scales = np.where(self.diagonal > 0, self.diagonal, 1) ** 0.5
        eigenvalues, eigenvectors = np.linalg.eigh(self.matrix / np.outer(scales, scales))
        factor = scales[:, None] * eigenvectors * np.abs(eigenvalues) ** 0.5
        return DenseHessian(self.column_indices, factor @ factor.T)

    def solve_active_system(self, active_mask: Array, rhs: Array, tolerance: float) -> Array:
        """Solve by Cholesky. If the factorisation fails, clear `is_convex` and return zeros."""
        from scipy.linalg import lapack

        if not np.array_equal(active_mask, self._active_mask):
            active_indices = np.flatnonzero(active_mask)
            block = self.matrix.take(active_indices, 0).take(active_indices, 1)
            diagonal = self.diagonal[active_indices]
            damping = _CHOLESKY_DAMPING * np.where(diagonal > 0, diagonal, 1)
            block[np.diag_indices_from(block)] += damping
            try:
                # SciPy's Cholesky would be ten times slower: its threads contend with NumPy's.
                self._cholesky_factor = np.linalg.cholesky(block).T
                self._active_mask = active_mask
            except np.linalg.LinAlgError:
                self.is_convex = False
        solution = np.zeros_like(rhs)
        if active_mask.any() and self.is_convex:
            solution[active_mask] = lapack.dpotrs(self._cholesky_factor, rhs[active_mask])[0]
        return solution


@dataclass
class MatrixFreeHessian:
    """A `WorkingSetHessian` that solves by conjugate gradients.

    Those solves are inexact, so a new Newton step gains as much as another active-set iteration,
    and `max_iterations` is small.
    """

    column_indices: Array
    diagonal: Array
    matvec: Callable[[Array], Array]
    is_convex: bool = True
    max_iterations: int = 3

    def apply_secant_update(self, step: Array, gradient_change: Array) -> None:
        return None

    def solve_active_system(self, active_mask: Array, rhs: Array, tolerance: float) -> Array:
        diagonal = np.where(self.diagonal > 0, self.diagonal, 1)

        def multiply_by_damped_hessian(direction: Array) -> Array:
            # With damping, a system whose signs are inconsistent has a long but finite solution.
            damping_term = _CONJUGATE_GRADIENT_DAMPING * diagonal * direction
            return active_mask * (self.matvec(direction) + damping_term)

        solution, is_solved = linalg.solve_conjugate_gradient(
            multiply_by_damped_hessian,
            active_mask * rhs,
            lambda residual: residual / diagonal,
            np.float64(tolerance),
        )
        self.is_convex = bool(is_solved)
        return solution


def minimise_l1_quadratic(
    hessian: WorkingSetHessian,
    initial_gradient: Array,
    initial_position: Array,
    l1_weights: Array,
    movable_mask: Array,
) -> Array:
    """Return the x that minimises a quadratic plus `l1_weights @ abs(x)`.

    Every iteration decreases that sum, so the result is useful even at `hessian.max_iterations`.

    Args:
        hessian: The Hessian of the quadratic.
        initial_gradient: The gradient of the quadratic at `initial_position`.
        initial_position: The x to start from.
        l1_weights: The l1 weight of each coordinate.
        movable_mask: The coordinates that may change.
    """
    position = initial_position
    gradient = initial_gradient
    is_full_step = False
    for _ in range(hessian.max_iterations):
        entering_mask = (
            movable_mask & (position == 0) & (np.abs(gradient) > l1_weights) & (l1_weights > 0)
        )
        if is_full_step and not entering_mask.any():
            break
        step, signs = _compute_fixed_sign_step(
            hessian, gradient, position, l1_weights, movable_mask, entering_mask
        )
        if not step.any():
            break
        crossing_mask = (l1_weights > 0) & (signs * (position + step) < 0)
        is_full_step = not crossing_mask.any()
        if is_full_step:
            next_position = position + step
        else:
            next_position = _backtrack_projected_step(
                hessian, gradient, position, l1_weights, step, crossing_mask
            )
        gradient = gradient + hessian.matvec(next_position - position)
        position = next_position
    return position


def _compute_fixed_sign_step(
    hessian: WorkingSetHessian,
    gradient: Array,
    position: Array,
    l1_weights: Array,
    movable_mask: Array,
    entering_mask: Array,
) -> tuple[Array, Array]:
    """Return the Newton step for fixed signs, and those signs.

    An entering coordinate that the step moves against its sign is dropped, and the solve repeated.
    """
    while True:
        signs = np.where(entering_mask, -np.sign(gradient), np.sign(position))
        active_mask = movable_mask & ((signs != 0) | (l1_weights == 0))
        step = -hessian.solve_active_system(active_mask, gradient + l1_weights * signs, 0.03)
        wrong_sign_mask = entering_mask & (signs * step < 0)
        if not wrong_sign_mask.any():
            return step, signs
        entering_mask = entering_mask & ~wrong_sign_mask


def _backtrack_projected_step(
    hessian: WorkingSetHessian,
    gradient: Array,
    position: Array,
    l1_weights: Array,
    step: Array,
    crossing_mask: Array,
) -> Array:
    """Return the position after a fraction of `step`, with crossing coordinates stopped at zero.

    The fraction is the first of 1, 1/4, 1/16, ... that decreases the objective. It is never below
    the fraction at the first zero crossing, up to which the objective always decreases.
    """
    crossing_fractions = np.where(
        crossing_mask, -position / np.where(crossing_mask, step, 1), np.inf
    )
    min_fraction = crossing_fractions.min()
    step_fraction = 1.0
    while True:
        step_fraction = max(step_fraction, min_fraction)
        trial = np.where(crossing_fractions <= step_fraction, 0, position + step_fraction * step)
        if step_fraction == min_fraction:
            return trial
        displacement = trial - position
        quadratic_change = displacement @ (gradient + hessian.matvec(displacement) / 2)
        if quadratic_change + l1_weights @ (np.abs(trial) - np.abs(position)) < 0:
            return trial
        step_fraction /= 4
