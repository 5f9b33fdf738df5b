"""Cosine similarity of dense or sparse vectors."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from jaxml.data.alignment import find_permutation
from jaxml.data.containers import get_axis_labels
from jaxml.metrics.arrays import check_entries, to_float_array
from jaxml.runtime.arrays import FloatArray, Shape

type _Vectors = ArrayLike | sparse.sparray | sparse.spmatrix


def cosine_similarity(a: _Vectors, b: _Vectors | None = None) -> float | FloatArray:
    """Compute `a @ b / (norm(a) * norm(b))`, which is defined as 0 if either vector is zero.

    Series and frames whose entries have the same labels are matched by label.

    >>> cosine_similarity([3, 4], [1, 0])
    0.6

    Args:
        a: A vector, or a matrix with one vector per row. It may be dense or `scipy.sparse`.
        b: A vector or matrix of the same form. Defaults to `a`.

    Returns:
        A float for two vectors, one value per row for a matrix and a vector, and a dense array of
        shape (rows of a, rows of b) for two matrices.

    Raises:
        ValueError: If an argument is not a non-empty vector or matrix of finite real numbers, or
            the vectors of `a` and `b` have different lengths.
    """
    unit_a, a_shape = _normalise_vectors(a, "a")
    unit_b, b_shape = (unit_a, a_shape) if b is None else _normalise_vectors(b, "b")
    if a_shape[-1] != b_shape[-1]:
        raise ValueError(
            f"a and b must hold vectors of the same length, got shapes {a_shape} and {b_shape}"
        )
    if (column_indices := _find_entry_order(a, b)) is not None:
        unit_b = unit_b[:, column_indices]
    products = unit_a @ unit_b.T
    cosines = products.toarray() if sparse.issparse(products) else products
    # Rounding can give a magnitude above 1, whose arccos would be NaN.
    np.clip(cosines, -1, 1, out=cosines)
    result_shape = a_shape[:-1] + b_shape[:-1]
    return cosines.reshape(result_shape) if result_shape else cosines.item()


def _find_entry_order(a: Any, b: Any) -> np.ndarray | None:
    """Return the indices that put the entries of `b` in the order of `a`, if labels give one."""
    a_labels = get_axis_labels(a)
    b_labels = get_axis_labels(b)
    return find_permutation(b_labels[-1], a_labels[-1]) if a_labels and b_labels else None


def _normalise_vectors(vectors: Any, name: str) -> tuple[Any, Shape]:
    """Return a new matrix whose rows have norm 1 or 0, and the shape of `vectors`."""
    is_sparse = sparse.issparse(vectors)
    array = vectors if is_sparse else to_float_array(vectors, name)
    if array.ndim not in (1, 2) or 0 in array.shape:
        raise ValueError(f"{name} must be a non-empty vector or matrix, got shape {array.shape}")
    matrix = array.reshape(1, -1) if array.ndim == 1 else array
    normalise_rows = _normalise_sparse_rows if is_sparse else _normalise_dense_rows
    return normalise_rows(matrix, name), array.shape


def _normalise_dense_rows(matrix: FloatArray, name: str) -> FloatArray:
    scaled = matrix / _compute_row_scales(np.abs(matrix).max(axis=1), name)[:, None]
    scaled /= _compute_scaled_norms(np.einsum("ij,ij->i", scaled, scaled))[:, None]
    return scaled


def _normalise_sparse_rows(matrix: Any, name: str) -> sparse.csr_array:
    scaled = sparse.csr_array(matrix, copy=True)
    scaled.data = to_float_array(scaled.data, name)
    scaled.sum_duplicates()
    entries_per_row = np.diff(scaled.indptr)
    max_magnitudes = abs(scaled).max(axis=1).toarray().ravel()
    scaled.data /= np.repeat(_compute_row_scales(max_magnitudes, name), entries_per_row)
    scaled.data /= np.repeat(_compute_scaled_norms(scaled.power(2).sum(axis=1)), entries_per_row)
    return scaled


def _compute_row_scales(max_magnitudes: FloatArray, name: str) -> FloatArray:
    """Return the divisor of each row that prevents overflow and underflow in its sum of squares."""
    check_entries(np.isfinite(max_magnitudes), max_magnitudes, f"{name} must be finite")
    return np.where(max_magnitudes > 0, max_magnitudes, 1)


def _compute_scaled_norms(sums_of_squares: FloatArray) -> FloatArray:
    """Return the norm of each scaled row, or 1 for a zero row.

    Every other scaled row has an entry of magnitude 1, so the lower bound does not affect it.
    """
    return np.sqrt(np.maximum(sums_of_squares, 1))
