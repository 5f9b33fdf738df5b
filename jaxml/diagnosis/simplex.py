"""Cone membership for many small cones at once, by the first phase of the simplex method.

Each answer is verified from its certificate, so a degenerate or inaccurate run is only undecided.
"""

from typing import NamedTuple

import numpy as np

from jaxml.runtime.arrays import Array, assign_leaves

_ZERO_TOLERANCE = 1e-10
"""The rounding error that is allowed in a certificate, for rays and targets of unit length."""

_MIN_SEPARATION = 1e-5
"""A target closer than this to its separating plane is undecided."""

_MIN_PIVOT = 1e-7


class _Basis(NamedTuple):
    """For each target, vectors of which it is a non-negative combination.

    They are rays or *artificial* unit vectors, and the method exchanges the latter for rays. The
    targets of all members are on the last axis, so that NumPy's inner loops are long.

    Attributes:
        vectors: (dimension, dimension, targets). One vector in each row.
        inverse: The inverse of the transpose of `vectors`.
        artificial_mask: (dimension, targets). The vectors that are not rays.
    """

    vectors: Array
    inverse: Array
    artificial_mask: Array

    def compute_normals(self) -> Array:
        """Return the linear functions that sum the weights of the artificial vectors."""
        return (self.artificial_mask[:, None] * self.inverse).sum(0)

    def compute_weights(self, targets: Array) -> Array:
        return np.einsum("ijn,jn->in", self.inverse, targets)


def decide_membership(rays: Array, targets: Array, tried_rays: Array) -> tuple[Array, Array]:
    """Return masks of the targets that are proved to be inside, and outside, the cone of `rays`.

    `rays` is (members, dimension, rays) and `targets` is (members, targets, dimension). Each vector
    has length 1 or 0. Only `tried_rays`, a subset of `rays`, may enter a basis.
    """
    member_count, target_count, dimension = targets.shape
    flat_targets = targets.reshape(-1, dimension).T.copy()
    vectors = np.where(flat_targets < 0, -1.0, 1.0) * np.eye(dimension)[..., None]
    basis = _Basis(vectors, vectors.copy(), np.ones(flat_targets.shape, bool))
    normals = basis.compute_normals().T.copy()
    indices = np.arange(member_count * target_count)
    for _ in range(4 * dimension + 8):
        member_indices, local_indices = np.unique(indices // target_count, return_inverse=True)
        gains = normals.reshape(targets.shape)[member_indices] @ tried_rays[member_indices]
        ray_indices = gains.argmax(-1)[local_indices, indices % target_count]
        entering_rays = tried_rays[indices // target_count, :, ray_indices]
        improved_mask = np.vecdot(entering_rays, normals[indices]) > _ZERO_TOLERANCE / 10
        indices = indices[improved_mask]
        if not len(indices):
            break
        next_basis = _exchange_vector(
            _Basis(*(array.take(indices, -1) for array in basis)),
            entering_rays[improved_mask].T.copy(),
            flat_targets.take(indices, -1),
        )
        assign_leaves(basis, (..., indices), next_basis)
        normals[indices] = next_basis.compute_normals().T

    ray_weights = np.maximum(basis.compute_weights(flat_targets), 0) * ~basis.artificial_mask
    residuals = np.einsum("in,ijn->jn", ray_weights, basis.vectors) - flat_targets
    inside_mask = (residuals**2).sum(0).reshape(member_count, -1) < _ZERO_TOLERANCE**2
    normals = (normals / np.sqrt(np.vecdot(normals, normals))[:, None]).reshape(targets.shape)
    excludes_no_ray = (normals @ rays < _ZERO_TOLERANCE).all(-1)
    return inside_mask, excludes_no_ray & (np.vecdot(normals, targets) > _MIN_SEPARATION)


def _exchange_vector(basis: _Basis, entering_rays: Array, targets: Array) -> _Basis:
    """Replace the vector whose weight first reaches 0 as that of the entering ray grows."""
    column = basis.compute_weights(entering_rays)
    ratios = np.where(column > _MIN_PIVOT, basis.compute_weights(targets) / column, np.inf)
    leaving_mask = np.arange(len(column))[:, None] == ratios.argmin(0)
    pivot_row = (leaving_mask[:, None] * basis.inverse).sum(0) / (leaving_mask * column).sum(0)
    return _Basis(
        vectors=np.where(leaving_mask[:, None], entering_rays, basis.vectors),
        inverse=basis.inverse - (column - leaving_mask)[:, None] * pivot_row,
        artificial_mask=basis.artificial_mask & ~leaving_mask,
    )
