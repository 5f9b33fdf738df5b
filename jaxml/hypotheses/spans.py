"""Linear spans and covariate patterns, for a chunk of members.

Every array has a leading member axis, whose length is 1 if all members share the array.
"""

from collections.abc import Sequence

import numpy as np

from jaxml.runtime.arrays import Array

_SPAN_RTOL = 1e-6
"""The precision of float32 data."""

_RANK_RTOL = 1e-13
_POOLED_ROW_COUNT = 256


def stack_columns(blocks: Sequence[Array]) -> Array:
    """Join arrays of shape (members, rows, columns) or (members, rows) along the columns."""
    matrices = [np.atleast_3d(block) for block in blocks]
    member_count = max(map(len, matrices))
    matrices = [np.broadcast_to(matrix, (member_count, *matrix.shape[1:])) for matrix in matrices]
    return np.concatenate(matrices, axis=2, dtype=float)


def compute_column_norms(values: Array) -> Array:
    """Return the Euclidean norms over axis 1, the rows."""
    return np.sqrt(np.einsum("mr...,mr...->m...", values, values))


def find_spanned_members(basis: Array, targets: Array, min_scale: Array = 0.0) -> Array:
    """Return the mask of the members whose `basis` spans each column of their `targets`.

    The tolerance is relative to the norm of the target, or to `min_scale` if that is larger.
    """
    if not targets.any():
        return np.ones(1, bool)
    scale = np.maximum(compute_column_norms(targets), np.reshape(min_scale, (-1, 1)))
    residuals = targets - basis @ _solve_pooled_members(basis, targets)
    spanned_mask = (compute_column_norms(residuals) <= _SPAN_RTOL * scale).all(1)
    if len(residuals) == 1 or spanned_mask.all():
        return spanned_mask

    def take_remaining(array: Array) -> Array:
        return array if len(array) == 1 else array[~spanned_mask]

    residuals = _project_out(take_remaining(basis), take_remaining(targets))
    within_tolerance = compute_column_norms(residuals) <= _SPAN_RTOL * take_remaining(scale)
    spanned_mask[~spanned_mask] = within_tolerance.all(1)
    return spanned_mask


def encode_patterns(columns: Array) -> Array:
    """Number each member's distinct rows from 0, in sorted order. The shape is (members, rows)."""
    order = np.lexsort(np.moveaxis(columns, 2, 0)[::-1])
    sorted_rows = np.take_along_axis(columns, order[..., None], 1)
    sorted_codes = np.zeros(order.shape, int)
    sorted_codes[:, 1:] = (sorted_rows[:, 1:] != sorted_rows[:, :-1]).any(2).cumsum(1)
    codes = np.empty_like(sorted_codes)
    np.put_along_axis(codes, order, sorted_codes, 1)
    return codes


def _solve_pooled_members(basis: Array, targets: Array) -> Array:
    """Return the least-squares coefficients of the first few members' rows, pooled.

    Usually one formula relates the columns of all members. These coefficients then prove that they
    are spanned, without a factorisation for each member.
    """
    member_count = max(len(basis), len(targets))
    pooled_count = min(member_count, 1 + _POOLED_ROW_COUNT // basis.shape[1])
    basis, targets = (
        np.concatenate(np.broadcast_to(array[:pooled_count], (pooled_count, *array.shape[1:])))
        for array in (basis, targets)
    )
    norms = np.linalg.norm(basis, axis=0)
    norms[norms == 0] = 1
    return np.linalg.lstsq(basis / norms, targets, rcond=_RANK_RTOL)[0] / norms[:, None]


def _project_out(basis: Array, targets: Array) -> Array:
    """Return the residuals of each member's `targets` after projection onto its `basis`."""
    norms = compute_column_norms(basis)[:, None]
    axes, singular_values, _ = np.linalg.svd(
        basis / np.where(norms > 0, norms, 1), full_matrices=False
    )
    axes *= (singular_values > _RANK_RTOL * singular_values[:, :1])[:, None]
    return targets - axes @ (axes.mT @ targets)
