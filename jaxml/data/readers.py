"""Data of a batch that are converted only when some of their members are read.

That suits arrays on disk, and designs whose stacked form would be many times larger than its parts.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.data.block_design import join_blocks
from jaxml.data.columns import convert_to_numeric
from jaxml.data.containers import is_container
from jaxml.data.dataset import Dataset, Stacking, normalise_weights
from jaxml.data.labels import match_labels
from jaxml.runtime.arrays import Array, IntArray, Shape, is_sparse, replace_zero_weight_rows

_CONVERSION_MEMBER_COUNT = 256


def is_lazy_array(values: Any) -> bool:
    """Return whether `values` is an array that may not fit in memory, as a memmap or zarr's is."""
    if isinstance(values, np.ndarray):
        return isinstance(values, np.memmap)
    if isinstance(values, jax.Array | np.generic) or is_sparse(values) or is_container(values):
        return False
    has_slices = hasattr(values, "shape") and hasattr(values, "__getitem__")
    return has_slices and isinstance(getattr(values, "dtype", None), np.dtype)


class ArraySource(NamedTuple):
    """One of the user's arrays: a whole data argument, or a block of a design's columns.

    Attributes:
        values: An array of numbers if it is shared. A stacked one may be lazy, or hold labels.
        row_shape: The shape of one row after conversion.
        classes: The labels that `values` holds, or None if it holds numbers.
    """

    name: str
    values: Any
    is_stacked: bool
    row_shape: Shape = ()
    classes: Array | None = None

    @property
    def dtype(self) -> np.dtype:
        """The dtype after conversion, if no value is missing."""
        is_numeric = self.values.dtype.kind in "biuf" and self.classes is None
        return np.dtype(self.values.dtype.type if is_numeric else float)

    def read_members(self, selection: slice | IntArray) -> Array:
        """Return the unconverted values of some members, with only slices as indices."""
        if isinstance(selection, slice) or isinstance(self.values, np.ndarray):
            return np.asanyarray(self.values[selection])
        indices, inverse = np.unique(selection, return_inverse=True)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        return np.concatenate([self.read_members(slice(run[0], run[-1] + 1)) for run in runs])[
            inverse
        ]

    def convert_members(self, values: Array) -> Array:
        """Return numbers with NaN for each missing entry, as (members, rows, *row_shape)."""
        if self.classes is None:
            array = convert_to_numeric(self.name, values)
        else:
            labels, inverse = np.unique(np.ma.getdata(values), return_inverse=True)
            codes = match_labels(labels, self.classes)[inverse]
            array = np.where((codes < 0) | np.ma.getmaskarray(values), np.nan, codes)
        return array.reshape(*array.shape[:2], *self.row_shape)


@dataclasses.dataclass(frozen=True, eq=False)
class BatchReader:
    """Builds the `Dataset` of some members from the user's arrays.

    Attributes:
        columns: For each of the model's columns, its sources. Several are joined on the last axis.
        replaces_unused_rows: Whether a row of weight 0 gets a valid row's values, as the solver
            needs. That requires independent rows.
        drops_missing: Whether a row with a missing value gets the weight 0.
        normalises_weights: Whether the positive weights of each member are scaled to a mean of 1.
    """

    columns: tuple[tuple[ArraySource, ...], ...]
    weights: ArraySource | None
    member_count: int
    replaces_unused_rows: bool
    drops_missing: bool
    normalises_weights: bool = False

    @property
    def sources(self) -> list[ArraySource]:
        return [*itertools.chain(*self.columns), *([self.weights] if self.weights else [])]

    def read_sources(self, selection: slice | IntArray) -> list[Array]:
        """Return the unconverted values of each stacked source."""
        return [source.read_members(selection) for source in self.sources if source.is_stacked]

    def build_dataset(self, stacked_values: Sequence[Array]) -> Dataset:
        """Convert the result of `read_sources`."""
        stacked_sources = [source for source in self.sources if source.is_stacked]
        masks: list[Array] = [
            np.ma.getmask(values) for values in stacked_values if np.ma.is_masked(values)
        ]
        if self.drops_missing and self.replaces_unused_rows:
            # Masked rows are replaced below. Making them NaN first would turn integers into floats.
            stacked_values = list(map(np.ma.getdata, stacked_values))
        arrays = list(map(ArraySource.convert_members, stacked_sources, stacked_values))
        masks += [
            np.isnan(array) for array in arrays if self.drops_missing and array.dtype.kind == "f"
        ]
        weights: Array = self._shared_weights
        if self.weights and self.weights.is_stacked:
            own_weights = arrays.pop()
            weights = own_weights if weights is None else own_weights * weights
        if self.drops_missing:
            weights = np.full((len(stacked_values[0]), weights.shape[-1]), weights, float)
            for mask in masks:
                weights[np.any(mask, tuple(range(2, mask.ndim)))] = 0
        if self.normalises_weights:
            weights = normalise_weights(weights)
        if self.replaces_unused_rows and weights is not None:
            arrays = [_replace_unused_rows(array, weights) for array in arrays]
        return Dataset(self._join_columns(iter(arrays)), weights, self._stacking)

    def create_lazy_dataset(self) -> Dataset:
        """Return all members' data, in which each stacked array is read when it is indexed."""
        templates = [
            np.zeros((1, source.values.shape[1], *source.row_shape), source.dtype)
            for source in self.sources
            if source.is_stacked
        ]
        columns = list(self._join_columns(iter(templates)))
        for index, column in enumerate(columns):
            if self._stacking.columns[index]:
                shape = (self.member_count, *column.shape[1:])
                columns[index] = _LazyArray(self, index, shape, column.dtype)
        weights: Array = self._shared_weights
        if self._stacking.weights:
            row_count = (self.weights.values if self.weights else weights).shape[-1]
            weights = _LazyArray(self, None, (self.member_count, row_count), np.dtype(float))
        elif self.normalises_weights:
            weights = normalise_weights(weights)
        return Dataset(tuple(columns), weights, self._stacking)

    def create_original_columns(self) -> tuple[Array, ...]:
        """Return lazy columns with the user's values in every row, and NaN for missing ones."""
        return dataclasses.replace(self, replaces_unused_rows=False).create_lazy_dataset().columns

    def _join_columns(self, stacked_arrays: Iterator[Array]) -> tuple[Array, ...]:
        shared_arrays = iter(self._shared_arrays)
        return tuple(
            join_blocks(
                [next(stacked_arrays if source.is_stacked else shared_arrays) for source in sources]
            )
            for sources in self.columns
        )

    @functools.cached_property
    def _shared_weights(self) -> Array | None:
        """The weights that all members share, with 0 for the rows that they all drop."""
        has_shared_weights = self.weights is not None and not self.weights.is_stacked
        weights = self.weights.values if self.weights and has_shared_weights else None
        if not self.drops_missing:
            return weights
        first_source = self.columns[0][0]
        complete_mask = np.ones(first_source.values.shape[int(first_source.is_stacked)], bool)
        for source in self.sources:
            if not source.is_stacked:
                complete_mask &= ~_find_missing_rows(source.values)
        return np.where(complete_mask, 1.0 if weights is None else weights, 0)

    @functools.cached_property
    def _shared_arrays(self) -> list[Array]:
        sources = itertools.chain(*self.columns)
        arrays = [source.values for source in sources if not source.is_stacked]
        if not self.replaces_unused_rows:
            return arrays
        return list(replace_zero_weight_rows(arrays, self._shared_weights))

    @property
    def _stacking(self) -> Stacking:
        flags = tuple(any(source.is_stacked for source in sources) for sources in self.columns)
        return Stacking(flags, self.drops_missing or bool(self.weights and self.weights.is_stacked))


@dataclasses.dataclass(frozen=True)
class _LazyArray:
    """A stacked column of a reader, or its weights if `column_index` is None."""

    reader: BatchReader
    column_index: int | None
    shape: Shape
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        starts = range(0, self.shape[0], _CONVERSION_MEMBER_COUNT)
        blocks = [self[start : start + _CONVERSION_MEMBER_COUNT] for start in starts]
        return np.concatenate(blocks, dtype=dtype)

    def __getitem__(self, selection: Any) -> Array:
        is_single = not isinstance(selection, slice) and np.ndim(selection) == 0
        members = slice(selection, selection + 1) if is_single else selection
        dataset = self.reader.build_dataset(self.reader.read_sources(members))
        array = dataset.weights if self.column_index is None else dataset.columns[self.column_index]
        assert array is not None
        return array[0] if is_single else array[:]


def _find_missing_rows(array: Array) -> Array:
    if is_sparse(array):
        return np.isnan(abs(array).sum(1))
    return np.isnan(array).any(tuple(range(1, array.ndim)))


def _replace_unused_rows(array: Array, weights: Array) -> Array:
    """Return stacked `array` with each row of weight 0 set to its member's heaviest row."""
    weights = np.broadcast_to(weights, array.shape[:2])
    member_indices, row_indices = np.nonzero(weights == 0)
    if not len(row_indices):
        return array
    array = np.array(array)
    array[member_indices, row_indices] = array[member_indices, weights.argmax(1)[member_indices]]
    return array
