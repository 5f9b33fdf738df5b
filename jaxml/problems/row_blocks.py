"""A block of rows from a large array, which compiled code sums over without copying it."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.objectives.density import STATIC_FIELD_METADATA
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems.tiles import MAX_TILE_ROW_COUNT
from jaxml.runtime.arrays import Array, Shape, pad_rows

_ALIGNMENT_BYTES = 64
"""XLA reads a CPU buffer in place only if its address is a multiple of this."""


class _Storage(enum.Enum):
    """How a `RowWindow` stores its rows."""

    ROWS = enum.auto()  # as given, in one tile
    COLUMNS = enum.auto()  # transposed, which is the memory order of a data frame
    FLAT = enum.auto()  # flattened, in a buffer that begins at an aligned address


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowWindow:
    """Consecutive rows of one array, in the storage that needs the least copying.

    Attributes:
        offset: For flat storage, the index in `values` at which the first row begins.
    """

    values: Array
    offset: Array
    storage: _Storage = field(metadata=STATIC_FIELD_METADATA)
    row_shape: Shape = field(metadata=STATIC_FIELD_METADATA)

    def get_tile(self, start_index: Array, row_count: int) -> Array:
        if self.storage is _Storage.COLUMNS:
            return jax.lax.dynamic_slice_in_dim(self.values, start_index, row_count, axis=1).T
        if self.storage is _Storage.ROWS:
            return self.values
        row_size = math.prod(self.row_shape)
        offset = self.offset + start_index * row_size
        flat_tile = jax.lax.dynamic_slice_in_dim(self.values, offset, row_count * row_size)
        return flat_tile.reshape(row_count, *self.row_shape)


class RowBlock(NamedTuple):
    """A `RowWindow` for each array of a data set. Rows from `row_count` onward are padding."""

    windows: Dataset
    row_count: Array


def create_window(array: Array, start_index: int, row_count: int, is_zero_copy: bool) -> RowWindow:
    """Return `row_count` rows from `start_index`, padded past the end of `array`.

    With `is_zero_copy`, which only a CPU supports, the window is a view where possible.
    """
    rows = array[start_index : start_index + row_count]
    row_shape = array.shape[1:]
    is_column_major = is_zero_copy and array.ndim == 2 and array.strides[0] < array.strides[1]
    if is_zero_copy and not is_column_major:
        return _create_flat_window(array, start_index, row_count)
    if len(rows) < row_count:
        rows = pad_rows(rows, row_count)
    if is_column_major:
        return RowWindow(rows.T, np.int32(0), _Storage.COLUMNS, row_shape)
    return RowWindow(rows, np.int32(0), _Storage.ROWS, row_shape)


def _create_flat_window(array: np.ndarray, start_index: int, row_count: int) -> RowWindow:
    rows = array[start_index : start_index + row_count]
    row_shape = array.shape[1:]
    row_size = rows[0].size
    offset = rows.ctypes.data % _ALIGNMENT_BYTES // array.itemsize
    buffer_start = start_index * row_size - offset
    buffer_size = row_count * row_size + _ALIGNMENT_BYTES // array.itemsize
    if array.flags.c_contiguous and 0 <= buffer_start <= array.size - buffer_size:
        view = array.reshape(-1)[buffer_start : buffer_start + buffer_size]
        return RowWindow(view, np.int32(offset), _Storage.FLAT, row_shape)

    buffer = _allocate_aligned(buffer_size, array.dtype)
    buffer_rows = buffer[: row_count * row_size].reshape(row_count, *row_shape)
    buffer_rows[: len(rows)] = rows
    # Only the last tile that holds real rows is evaluated, so only its padding must be valid.
    buffer_rows[len(rows) :][:MAX_TILE_ROW_COUNT] = rows[0]
    return RowWindow(buffer, np.int32(0), _Storage.FLAT, row_shape)


def _allocate_aligned(size: int, dtype: np.dtype) -> np.ndarray:
    byte_count = size * dtype.itemsize
    raw_bytes = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    return raw_bytes[-raw_bytes.ctypes.data % _ALIGNMENT_BYTES :][:byte_count].view(dtype)


def sum_over_tiles(
    function: Callable[..., Any],
    tile_row_count: int,
    block: RowBlock,
    likelihood: Likelihood,
    *arguments: Any,
) -> Any:
    """Sum `function(likelihood, tile, is_column_major, *arguments)` over the tiles of `block`.

    A tile stays in one core's cache. `arguments[0]` is the position, which gives the dtype.
    """
    dtype = arguments[0].dtype
    windows = block.windows
    is_column_major = any(
        window.storage is not _Storage.FLAT and window.row_shape for window in windows.columns
    )

    @jax.jit
    def evaluate_tile(start_index: Array) -> Any:
        columns = [window.get_tile(start_index, tile_row_count) for window in windows.columns]
        columns = [
            column.astype(likelihood.resolve_data_dtype(column.dtype, dtype)) for column in columns
        ]
        weights = start_index + jnp.arange(tile_row_count, dtype=np.int32) < block.row_count
        if windows.weights is not None:
            weights *= windows.weights.get_tile(start_index, tile_row_count)
        tile = Dataset(tuple(columns), weights.astype(dtype))
        return function(likelihood, tile, is_column_major, *arguments)

    def add_tile(tile_index: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, evaluate_tile(tile_index * tile_row_count))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_tile, jnp.int32(0)))
    tile_count = -(-block.row_count // tile_row_count)
    return jax.lax.fori_loop(jnp.int32(0), tile_count, add_tile, zeros)
