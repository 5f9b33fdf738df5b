"""Minimisation of a sum of hinge functions, by a primal-dual interior-point method.

This is the linear programme of quantile regression (Portnoy and Koenker, 1997), with Mehrotra's
predictor and corrector. Its cost is linear in the number of hinges. As in their preprocessing, it
first tries a smaller programme of the hinges whose breakpoints are nearest.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxml.runtime.arrays import Array

_MAX_STEPS = 100

_GAP_TOLERANCE = 1e-14
"""The mean product of multiplier and slack that is small enough to identify the active hinges."""

_FRACTION_TO_BOUNDARY = 0.9995

_NEAR_COUNT_FACTOR = 4
"""About sqrt(hinges * coordinates) hinges lie between the minimiser and a point that is one
standard error from it. The reduced programme keeps this multiple of that count."""

_MIN_REDUCED_EIGENVALUE = 1e-8


class HingeSum(NamedTuple):
    """The function `linear_coefficients @ x + maximum(0, x @ normals + offsets).sum()`."""

    linear_coefficients: Array
    normals: Array
    offsets: Array


def minimise_hinge_sum(hinges: HingeSum) -> tuple[Array, Array]:
    """Return the minimiser x and each hinge's multiplier. `hinges.normals` needs full row rank.

    The multipliers lie in [0, 1] and satisfy `linear_coefficients + normals @ multipliers = 0`. A
    multiplier is 0 or 1 unless x lies on that hinge's breakpoint. The rows of `hinges.normals`
    should be orthonormal.
    """
    linear_coefficients, normals, offsets = hinges
    near_count = _NEAR_COUNT_FACTOR * math.isqrt(normals.size)
    if 2 * near_count > len(offsets):
        return _run_interior_point(hinges)
    # The minimiser is usually near the origin or the least-squares solution.
    centres = np.stack([np.zeros(len(normals)), -normals @ offsets])
    centred_offsets = centres @ normals + offsets
    index = np.argmin(centres @ linear_coefficients + np.maximum(centred_offsets, 0).sum(1))
    solution = _minimise_near_hinges(hinges._replace(offsets=centred_offsets[index]), near_count)
    if solution is None:
        return _run_interior_point(hinges)
    return centres[index] + solution[0], solution[1]


def _minimise_near_hinges(hinges: HingeSum, near_count: int) -> tuple[Array, Array] | None:
    """Merge the far hinges on each side into one, and return None if that changes the minimum.

    The merged function is a lower bound, and is exact wherever no far hinge has changed sides.
    """
    linear_coefficients, normals, offsets = hinges
    distances = np.abs(offsets) / np.linalg.norm(normals, axis=0)
    near_mask = distances <= np.partition(distances, near_count)[near_count]
    near_normals = normals[:, near_mask]
    if np.linalg.eigvalsh(near_normals @ near_normals.T)[0] < _MIN_REDUCED_EIGENVALUE:
        return None
    side_masks = np.stack([offsets > 0, offsets < 0], axis=1) & ~near_mask[:, None]
    reduced_hinges = HingeSum(
        linear_coefficients,
        np.hstack([near_normals, normals @ side_masks]),
        np.append(offsets[near_mask], offsets @ side_masks),
    )
    x, reduced_multipliers = _run_interior_point(reduced_hinges)
    # A hinge that has moved most of the way to its breakpoint may be active at the minimiser.
    if not (near_mask | ((x @ normals + 0.9 * offsets) * offsets > 0)).all():
        return None
    multipliers = 1.0 * (offsets > 0)
    multipliers[near_mask] = reduced_multipliers[:-2]
    return x, multipliers


def _run_interior_point(hinges: HingeSum) -> tuple[Array, Array]:
    linear_coefficients, normals, offsets = hinges
    x = np.linalg.solve(normals @ normals.T, -normals @ offsets)
    # The two rows of `multipliers` are each multiplier and 1 minus it. Those of `slacks` are the
    # negative and positive parts of each residual.
    multipliers = np.full((2, len(offsets)), 0.5)
    row_signs = np.array([[-1.0], [1.0]])
    residuals = x @ normals + offsets
    slacks = np.maximum(row_signs * residuals, 0) + np.abs(residuals).mean() / 4 + _GAP_TOLERANCE

    for _ in range(_MAX_STEPS):
        gap = (multipliers * slacks).mean()
        if not gap > _GAP_TOLERANCE:
            break
        weights = 1 / (slacks / multipliers).sum(0)
        normal_matrix_inverse = _invert_symmetric((normals * weights) @ normals.T)
        residuals = x @ normals + offsets
        dual_residual = linear_coefficients + normals @ multipliers[0]
        target_products: Array = 0.0
        for is_corrector in (False, True):
            target_slacks = target_products / multipliers
            weighted_residuals = weights * (residuals + target_slacks[0] - target_slacks[1])
            x_step = -normal_matrix_inverse @ (dual_residual + normals @ weighted_residuals)
            multiplier_steps = -row_signs * (weighted_residuals + weights * (x_step @ normals))
            slack_steps = target_slacks - slacks * (1 + multiplier_steps / multipliers)
            dual_fraction = _compute_step_fraction(multipliers, multiplier_steps)
            primal_fraction = _compute_step_fraction(slacks, slack_steps)
            next_multipliers = multipliers + dual_fraction * multiplier_steps
            next_slacks = slacks + primal_fraction * slack_steps
            if not is_corrector:
                centring = ((next_multipliers * next_slacks).mean() / gap) ** 3
                target_products = centring * gap - multiplier_steps * slack_steps
        x = x + primal_fraction * x_step
        multipliers = next_multipliers
        slacks = next_slacks
    return x, multipliers[0]


def _invert_symmetric(matrix: Array) -> Array:
    """Return the pseudo-inverse. For a small matrix, `numpy.linalg.pinv` is five times slower."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors / np.where(eigenvalues == 0, np.inf, eigenvalues) @ eigenvectors.T


def _compute_step_fraction(values: Array, steps: Array) -> Array:
    """Return a fraction of `steps`, at most 1, that keeps all `values` positive."""
    return _FRACTION_TO_BOUNDARY / max(_FRACTION_TO_BOUNDARY, -(steps / values).min())
