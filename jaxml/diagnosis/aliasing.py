"""The covariance and the null space at a point where the information matrix is singular.

Least squares handles aliased columns by dropping one at a time until the design has full rank.
This module does the same for a general likelihood. It finds a direction without reliable
curvature, chooses one coordinate of it as the *pivot*, and eliminates the pivot from all other
directions, as in Gaussian elimination. The eliminated directions form a basis of the null space.
The remaining ones form a covariance factor for whatever the data determine.
"""

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.information import DiagnosticPoint
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array

_NULL_COMPONENT_RTOL = 1e-7
"""A component of a null direction below this fraction of the largest is rounding error."""


def compute_factor_and_null_basis(
    problem: Problem, point: DiagnosticPoint, initial_position: Array, flat_mask: Array
) -> tuple[Array, Array]:
    """Return a factor of a generalised inverse of the information, and a basis of its null space.

    Both are (members, size, size). `flat_mask` selects the coordinates whose profile likelihood has
    no strict maximum, and the basis is zero in all others. If coordinate j is a pivot, column j of
    the basis moves it and no other pivot.
    """
    covariance_factor = point.whitened_axes * ~point.null_axis_mask[:, None]
    null_axes = point.whitened_axes * point.null_axis_mask[:, None]
    identity = np.eye(flat_mask.shape[1], dtype=bool)
    zero_curvature_mask = flat_mask & ~point.whitened_axes.any(2)
    null_basis = 1.0 * (zero_curvature_mask[:, None] & identity)

    def eliminate_pivots(point_indices: Array, pivot_indices: Array, directions: Array) -> None:
        directions = directions / directions[np.arange(len(point_indices)), pivot_indices, None]
        pivot_entries = point_indices, pivot_indices, None
        for matrix in (covariance_factor, null_axes, null_basis):
            matrix[point_indices] -= directions[:, :, None] * matrix[pivot_entries]
        null_basis[point_indices, :, pivot_indices] = directions * flat_mask[pivot_entries]

    # Eliminate the axes with no measurable curvature, pivoting on the largest scaled component.
    for axis_index in np.flatnonzero(null_axes.any((0, 1))):
        null_axis = null_axes[..., axis_index]
        magnitudes = np.abs(null_axis) * np.sqrt(point.abs_hessian_diagonal) * flat_mask
        point_indices = np.flatnonzero(magnitudes.any(1))
        eliminate_pivots(
            point_indices,
            magnitudes[point_indices].argmax(1),
            null_axis[point_indices] * flat_mask[point_indices],
        )

    # Eliminate each coordinate whose curvature is still unstable with the earlier pivots fixed.
    for candidate_indices in _sort_pivot_candidates(problem, point, covariance_factor, flat_mask).T:
        entries = np.arange(len(flat_mask)), candidate_indices
        point_indices = np.flatnonzero(
            point.unstable_curvature_mask[entries] & covariance_factor[entries].any(1)
        )
        if len(point_indices):
            pivot_indices = candidate_indices[point_indices]
            loadings = covariance_factor[point_indices, pivot_indices]
            loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
            directions = np.einsum("mij,mj->mi", covariance_factor[point_indices], loadings)
            aliased_mask = ~probes.is_curvature_stable(problem, point, point_indices, directions)
            eliminate_pivots(
                point_indices[aliased_mask], pivot_indices[aliased_mask], directions[aliased_mask]
            )

    # The curvature at `initial_position` scales the coordinates whose curvature has since vanished.
    initial_hessian = problem.compute_derivatives(point.member_indices, initial_position).curvature
    initial_diagonal = np.abs(initial_hessian.diagonal(0, 1, 2))
    scales = flat_mask * np.sqrt(np.fmax(initial_diagonal, point.abs_hessian_diagonal))
    magnitudes = np.abs(null_basis) * scales[..., None]
    significant_mask = magnitudes >= _NULL_COMPONENT_RTOL * magnitudes.max(1)[:, None]
    return covariance_factor, null_basis * (flat_mask[..., None] & (identity | significant_mask))


def _sort_pivot_candidates(
    problem: Problem, point: DiagnosticPoint, covariance_factor: Array, flat_mask: Array
) -> Array:
    """Return each member's unstable coordinate indices, the least determined first.

    This order minimises the number of pivots. Coordinates that are unstable even with all others
    fixed come first, then those with the largest variance inflation.
    """
    unstable_alone_mask = np.zeros_like(flat_mask)
    point_indices, coordinate_indices = np.nonzero(flat_mask & (point.abs_hessian_diagonal > 0))
    if len(point_indices):
        unit_vectors = probes.build_signed_unit_vectors(coordinate_indices, flat_mask.shape[1])
        curvatures = point.abs_hessian_diagonal[point_indices, coordinate_indices, None]
        directions = unit_vectors[:, 1] / np.sqrt(curvatures)
        stable_mask = probes.is_curvature_stable(problem, point, point_indices, directions)
        unstable_alone_mask[point_indices, coordinate_indices] = ~stable_mask
    variance_inflation = point.abs_hessian_diagonal * (covariance_factor**2).sum(2)
    order = np.lexsort(
        [-variance_inflation, ~unstable_alone_mask, ~flat_mask, ~point.unstable_curvature_mask]
    )
    return order[:, : point.unstable_curvature_mask.sum(1).max()]
