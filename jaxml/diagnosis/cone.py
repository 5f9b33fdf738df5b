"""The cone of separating directions of a regression: all d with `rays @ d > 0`.

Each row of `rays` is a linear function of the coefficients that must increase for one separated
data row to be fitted better. Any d in the cone leads to the supremum of the likelihood. A
coefficient or a prediction therefore has a definite infinite limit only if it has the same sign
for every such d.

By Farkas' lemma, `target @ d` is positive for every d if and only if `target` is a non-negative
combination of the rays. Non-negative least squares tests that, in a basis in which the rays are
whitened so that one tolerance suits all data. For a batch, `simplex.py` first decides the
well-conditioned cones together.
"""

import numpy as np

from jaxml.diagnosis import simplex
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg
from jaxml.solvers.tolerances import COLLINEARITY_TOLERANCE

_MEMBERSHIP_TOLERANCE = 1e-7
"""The largest distance from a cone at which a unit vector counts as inside it."""

_MAX_BATCHED_DIMENSION = 16
_MIN_BATCHED_PIVOT = 1e-6
"""The smallest fraction of a coordinate's sum of squares that the others may leave unexplained."""


def find_batch_cone_signs(rays: Array, targets: Array, candidates: Array) -> tuple[Array, Array]:
    """Return `has_interior` and `find_cone_signs` for each member.

    Args:
        rays: (members, dimension, rays). Zero rays and dimensions are padding.
        targets: (members, targets, dimension).
        candidates: (members, count, dimension). Directions that may be inside the cone.
    """
    nonzero_mask = rays.any(1)
    margins = candidates @ rays - _MEMBERSHIP_TOLERANCE * (abs(candidates) @ abs(rays))
    inside_mask = ((margins > 0) | ~nonzero_mask[:, None]).all(2)
    has_rays = nonzero_mask.any(1)
    is_open = has_rays & inside_mask.any(1)
    signs = np.zeros(targets.shape[:2])
    is_decided = ~has_rays
    indices = np.flatnonzero(is_open & (rays.shape[1] <= _MAX_BATCHED_DIMENSION))
    if len(indices):
        direction = candidates[indices, inside_mask[indices].argmax(1)]
        signs[indices], is_decided[indices] = _decide_signs(
            rays[indices], targets[indices], direction
        )
    for index in np.flatnonzero(~is_decided):
        member_rays = rays[index][:, nonzero_mask[index]].T
        is_open[index] = is_open[index] or has_interior(member_rays)
        if is_open[index]:
            target_mask = targets[index].any(1)
            signs[index, target_mask] = find_cone_signs(member_rays, targets[index, target_mask])
    return is_open, signs


def _decide_signs(rays: Array, targets: Array, direction: Array) -> tuple[Array, Array]:
    """Return each member's signs, and whether all are proved. `direction` is inside its cone."""
    signs = np.where(np.vecdot(targets, direction[:, None]) < 0, -1, 1)
    padding_mask = ~targets.any(1)
    gram = rays @ rays.mT + padding_mask[..., None] * np.eye(rays.shape[1])
    factor, pivots = linalg.factorise_inverse(gram, False)
    is_well_conditioned = (pivots > _MIN_BATCHED_PIVOT * linalg.get_diagonal(gram)).all(1)
    margins = (direction[:, None] @ rays)[:, 0]
    rays = factor.mT @ rays
    lengths = np.sqrt(np.einsum("mdr,mdr->mr", rays, rays))
    rays /= np.where(lengths > 0, lengths, 1)[:, None]
    target_mask = targets.any(2)
    targets = np.nan_to_num(_normalise_vectors(signs[..., None] * targets @ factor), copy=False)
    # The faces of the cone are nearly always among the rays that are closest to `direction`.
    nearest_count = min(rays.shape[2], 4 * rays.shape[1] + 4)
    nearest_indices = np.argpartition(margins / lengths, nearest_count - 1)[:, None, :nearest_count]
    nearest_rays = np.take_along_axis(rays, nearest_indices, 2)
    inside_mask, outside_mask = simplex.decide_membership(rays, targets, nearest_rays)
    indices = np.flatnonzero(~(inside_mask | outside_mask).all(1))
    if len(indices) and nearest_count < rays.shape[2]:
        masks = simplex.decide_membership(rays[indices], targets[indices], rays[indices])
        inside_mask[indices], outside_mask[indices] = masks
    is_decided = is_well_conditioned & (inside_mask | outside_mask).all(1)
    return signs * inside_mask * target_mask, is_decided


def compute_scaled_span(vectors: Array) -> tuple[Array, Array, Array]:
    """Return `scales`, and the non-negligible singular values and axes of `vectors / scales`.

    `scales` is the largest magnitude in each column. The rows of the axes are an orthonormal basis
    of the span of the scaled vectors.
    """
    scales = np.abs(vectors).max(0, initial=0)
    scales[scales == 0] = 1
    _, singular_values, axes = np.linalg.svd(vectors / scales, full_matrices=False)
    kept_mask = singular_values > COLLINEARITY_TOLERANCE * singular_values.max(initial=0)
    return scales, singular_values[kept_mask], axes[kept_mask]


def has_interior(rays: Array) -> bool:
    """Return whether some d satisfies `rays @ d > 0`."""
    scales, singular_values, axes = compute_scaled_span(rays)
    rays = _drop_duplicates(_normalise_vectors(rays / scales @ axes.T / singular_values))
    return len(rays) == len(axes) or _solve_inequalities(rays, np.ones(len(rays))) is not None


def find_cone_signs(rays: Array, targets: Array) -> Array:
    """Return the sign of each entry of `targets @ d` if all d in the cone agree on it, else 0."""
    rays = rays[rays.any(1)]
    signs = np.zeros(len(targets))
    if not len(rays):
        return signs
    scales, singular_values, axes = compute_scaled_span(rays)
    targets = _normalise_vectors(targets / scales)
    span_distances = np.linalg.norm(targets - targets @ axes.T @ axes, axis=1)
    spanned_mask = span_distances < _MEMBERSHIP_TOLERANCE
    targets = _normalise_vectors(targets[spanned_mask] @ axes.T / singular_values)
    rays = _drop_duplicates(_normalise_vectors(rays / scales @ axes.T / singular_values))
    # The most common targets are the fitted rows. They equal a ray, and need no projection.
    candidates = np.vstack([targets, -targets])
    _, first_indices, inverse_indices = np.unique(
        _round_vectors(np.vstack([rays, candidates])),
        return_index=True,
        return_inverse=True,
        axis=0,
    )
    inside_mask = first_indices[inverse_indices.ravel()[len(rays) :]] < len(rays)
    pending_mask = ~np.tile(inside_mask.reshape(2, -1).any(0), 2)
    inside_mask[pending_mask] = _test_membership(rays, candidates[pending_mask])
    signs[spanned_mask] = [1, -1] @ inside_mask.reshape(2, -1)
    return signs


def _test_membership(rays: Array, targets: Array) -> Array:
    """Return whether each of `targets` is a non-negative combination of `rays`.

    The face or separating plane that is found for one target is applied to all pending targets,
    which often resolves many of them.
    """
    inside_mask = _is_on_face(rays, targets)
    if len(rays) == rays.shape[1]:
        return inside_mask
    pending_indices = np.flatnonzero(~inside_mask)
    while len(pending_indices):
        face, plane_normal = _find_face_or_separating_plane(rays, targets[pending_indices[0]])
        if plane_normal is None:
            resolved_mask = _is_on_face(face, targets[pending_indices])
        else:
            resolved_mask = targets[pending_indices] @ plane_normal < -_MEMBERSHIP_TOLERANCE
        resolved_mask[0] = True
        inside_mask[pending_indices[resolved_mask]] = plane_normal is None
        pending_indices = pending_indices[~resolved_mask]
    return inside_mask


def _find_face_or_separating_plane(rays: Array, target: Array) -> tuple[Array, Array | None]:
    """Return `(face, normal)`, a certificate of whether `target` is a combination of `rays`.

    If it is, `normal` is None and `target` is a non-negative combination of the rows of `face`.
    Otherwise `normal` is a unit vector with `target @ normal < 0` and `rays @ normal >= 0`.
    """
    from scipy.optimize import nnls

    weights, _ = nnls(rays.T, target, maxiter=100 * sum(rays.shape))
    residual = weights @ rays - target
    if np.linalg.norm(residual) <= _MEMBERSHIP_TOLERANCE:
        return rays[weights > 0], None
    normal = _normalise_vectors(residual)
    # With linearly dependent rays, SciPy 1.18's `nnls` may stop before it reaches the projection.
    excludes_ray = (rays @ normal).min() < -_MEMBERSHIP_TOLERANCE / 100
    if excludes_ray or target @ normal > -_MEMBERSHIP_TOLERANCE:
        normal = _solve_inequalities(np.vstack([rays, -target]), np.append(np.zeros(len(rays)), 1))
    return target[None], None if normal is None else _normalise_vectors(normal)


def _is_on_face(face: Array, targets: Array) -> Array:
    weights = np.maximum(targets @ np.linalg.pinv(face), 0)
    return np.linalg.norm(weights @ face - targets, axis=1) <= _MEMBERSHIP_TOLERANCE


def _solve_inequalities(matrix: Array, lower_bounds: Array) -> Array | None:
    """Return some d with `matrix @ d >= lower_bounds`, or None if that is infeasible."""
    from scipy.optimize import linprog

    return linprog(np.zeros(matrix.shape[1]), -matrix, -lower_bounds, bounds=(None, None)).x


def _normalise_vectors(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _round_vectors(vectors: Array) -> Array:
    # Adding zero converts -0.0 to 0.0.
    return vectors.round(9) + 0.0


def _drop_duplicates(rays: Array) -> Array:
    return rays[np.unique(_round_vectors(rays), return_index=True, axis=0)[1]]
