"""Array types and helpers for code that runs both in NumPy on the host and under a JAX trace."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

type Array = Any
"""A NumPy array, a JAX array or a tracer, in code that runs both on the host and under a trace."""

type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]
type BoolArray = NDArray[np.bool]

type Shape = tuple[int, ...]

_HOST_TYPES = np.ndarray, np.generic, float

_ALIGNMENT_BYTES = 64


def get_namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any argument is a JAX array or tracer, and `numpy` otherwise.

    NumPy is preferred because eager JAX compiles every operation for every shape.

    Args:
        *arrays: NumPy arrays, JAX arrays, tracers or numbers.

    Returns:
        The module `jax.numpy` or `numpy`.
    """
    for array in arrays:
        if not isinstance(array, _HOST_TYPES) and isinstance(array, jax.Array):
            return jnp
    return np


def is_sparse(array: Any) -> bool:
    """Return whether `array` is a SciPy sparse array or matrix, without importing SciPy."""
    return hasattr(array, "tocsr")


def is_random_key(array: Array) -> bool:
    """Return whether `array` is a typed `jax.random.key`, which NumPy cannot represent."""
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_traced(tree: Any) -> bool:
    """Return whether any leaf of the pytree is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def compute_padded_row_count(row_count: int) -> int:
    """Round `row_count` up to one of a few sizes, so that similar data share compiled code.

    The sizes are the powers of two from 16, and three quarters of each power above 256.
    """
    power = max(16, 1 << (row_count - 1).bit_length())
    return power * 3 // 4 if power > 256 and row_count <= power * 3 // 4 else power


def round_down_to_power_of_two(limit: int) -> int:
    """Return the largest power of two that is not above `limit`, and at least 1."""
    return 1 << (max(1, limit).bit_length() - 1)


def slice_axis(array: Array, start_index: int, stop_index: int, axis: int) -> Array:
    """Return the slice `start_index:stop_index` of `array` on `axis`."""
    return array[(slice(None),) * (axis % array.ndim) + (slice(start_index, stop_index),)]


def pad_rows(array: Array, row_count: int, axis: int = 0) -> Array:
    """Extend `axis` to `row_count` with copies of row 0, so that padding is valid data.

    An array without rows is padded with ones.
    """
    valid_count = array.shape[axis]
    first_row = slice_axis(array, 0, 1, axis) if valid_count else 1
    if isinstance(array, jax.Array) and valid_count:
        return jnp.concatenate([array, jnp.repeat(first_row, row_count - valid_count, axis)], axis)
    shape = list(array.shape)
    shape[axis] = row_count
    padded = np.empty(shape, array.dtype)
    slice_axis(padded, 0, valid_count, axis)[...] = array
    slice_axis(padded, valid_count, row_count, axis)[...] = first_row
    return padded


def allocate_aligned(shape: Shape, dtype: np.dtype) -> Array:
    """Return an uninitialised array that a CPU executable reads without copying it."""
    byte_count = math.prod(shape) * dtype.itemsize
    memory = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[offset : offset + byte_count].view(dtype).reshape(shape)


def repeat_entries(array: Array, count: int, capacity: int) -> Array:
    """Return `capacity` entries, of which `count` repeat `array` and the rest are uninitialised."""
    if len(array) == capacity:
        return array
    buffer = allocate_aligned((capacity, *array.shape[1:]), array.dtype)
    buffer[:count] = array if len(array) == count else np.resize(array, (count, *array.shape[1:]))
    return buffer


def take_leaves[Tree](tree: Tree, index: Any) -> Tree:
    """Return the pytree with `leaf[index]` in place of each leaf."""
    return jax.tree.map(lambda array: array[index], tree)


def assign_leaves[Tree](tree: Tree, index: Any, values: Tree) -> None:
    """Set `leaf[index]` in place, for each NumPy leaf of `tree`, to that leaf of `values`."""
    for array, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        array[index] = value


def to_dense(array: Array) -> Array:
    """Return a SciPy sparse `array` in NumPy, and any other as it is."""
    return array.toarray() if is_sparse(array) else array


def replace_zero_weight_rows(
    columns: Sequence[Array], weights: Array | None, has_member_axis: Sequence[bool] = ()
) -> tuple[Array, ...]:
    """Replace each row of zero weight with the row of largest weight.

    The density may have no finite derivatives at a row of zero weight, and 0 * NaN is NaN.

    Args:
        columns: The data arrays.
        weights: Shape (rows,) or (members, rows), or None for unit weights.
        has_member_axis: For each column, whether a member axis precedes its rows. By default none
            has one. A column without one is returned unchanged if `weights` has one.
    """
    if weights is None or (not is_traced(weights) and weights.all()):
        return tuple(columns)
    xp = get_namespace(weights, *columns)
    row_indices = xp.where(
        weights == 0, weights.argmax(-1)[..., None], xp.arange(weights.shape[-1])
    )

    def gather_rows(array: Array, is_stacked: bool) -> Array:
        if is_stacked:
            return array[xp.arange(len(array))[:, None], row_indices]
        return array[row_indices] if row_indices.ndim == 1 else array

    return tuple(map(gather_rows, columns, has_member_axis or [False] * len(columns)))
