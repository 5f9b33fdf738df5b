"""`DataPartition`: the members of a fit whose data have one shape, and so form one problem."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxml.data.dataset import Dataset, Stacking, TermArguments, normalise_weights
from jaxml.data.readers import BatchReader
from jaxml.penalties.base import Penalty
from jaxml.problems import builders
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, IntArray, Shape, assign_leaves, take_leaves

_MAX_PADDED_GROUP_SIZE = 1 << 15
"""A group with more rows gets a partition of its own."""

_MAX_COPIED_ELEMENT_COUNT = 1 << 16


@dataclasses.dataclass(frozen=True)
class GroupedRows:
    """All rows of a fit by groups, including those of weight 0, which its partitions leave out.

    Attributes:
        order: The row indices, sorted by group.
        offsets: The index in `order` at which each group begins, then the length of `order`.
    """

    dataset: Dataset
    order: IntArray
    offsets: IntArray

    def get_row_indices(self, group_index: int) -> IntArray:
        return self.order[self.offsets[group_index] : self.offsets[group_index + 1]]


@dataclasses.dataclass(frozen=True)
class DataPartition:
    """Some members of a fit, with their data.

    Attributes:
        member_indices: The index of each member in the whole fit.
        source_row_indices: For groups, the user's row index of each row, as (members, rows).
        is_private: Whether only this object references the arrays, so that they cannot change.
        penalty: In a path, the penalty that replaces that of the `ProblemSpec`.
        all_rows: For groups, the user's rows if some have weight 0.
        prior_args: The further arguments of the prior, each with a leading axis of these members.
        reader: If given, `dataset` is its lazy view, and the fit reads blocks of members.
        has_valid_rows: Whether each row of weight 0 is known to hold valid data.
        original_columns: The user's values, if `dataset` has others in its rows of weight 0.
    """

    member_indices: IntArray
    dataset: Dataset
    source_row_indices: IntArray | None = None
    is_private: bool = False
    penalty: Penalty | None = None
    all_rows: GroupedRows | None = None
    prior_args: tuple[Array, ...] = ()
    reader: BatchReader | None = None
    has_valid_rows: bool = False
    original_columns: tuple[Array, ...] | None = None

    @property
    def original_dataset(self) -> Dataset:
        """`dataset` with the user's values in every row, for results that have one for each row."""
        columns = self.original_columns or self.dataset.columns
        return dataclasses.replace(self.dataset, columns=columns)

    def build_problem(self, spec: builders.ProblemSpec) -> Problem:
        if self.penalty is not None:
            spec = spec._replace(penalty=self.penalty)
        if self.dataset.stacking is None:
            return builders.build_single_problem(self.get_member_spec(spec, 0), self.dataset)
        return builders.build_batch_problem(spec, self.prepare_batch_dataset(spec))

    def prepare_batch_dataset(self, spec: builders.ProblemSpec) -> Dataset:
        """Return the data with valid rows only, and with the arguments of the prior."""
        dataset = dataclasses.replace(self.dataset, term_arguments=TermArguments(self.prior_args))
        # Groups are padded with valid rows already.
        if self.has_valid_rows or self.source_row_indices is not None:
            return dataset
        return dataset.replace_zero_weight_rows() if spec.model.has_independent_rows else dataset

    def get_member_spec(self, spec: builders.ProblemSpec, index: int) -> builders.ProblemSpec:
        """Return the spec of a single fit to the member at `index` in this partition."""
        spec = spec._replace(penalty=self.penalty or spec.penalty)
        return spec.bind_prior([array[index] for array in self.prior_args])

    def create_block(self, members: slice, dataset: Dataset) -> "DataPartition":
        """Return the partition of consecutive `members`, whose data `reader` gave as `dataset`."""
        prior_args = take_leaves(self.prior_args, members)
        return DataPartition(
            self.member_indices[members], dataset, prior_args=prior_args, has_valid_rows=True
        )

    def copy_small_arrays(self) -> Self:
        """Copy small arrays, since the user may overwrite them before inference reads them."""

        def is_small(array: Array) -> bool:
            return array.size <= _MAX_COPIED_ELEMENT_COUNT

        dataset = jax.tree.map(
            lambda array: array.copy() if is_small(array) else array, self.dataset
        )
        is_private = all(map(is_small, jax.tree.leaves(dataset)))
        return dataclasses.replace(self, dataset=dataset, is_private=is_private)

    def normalise_weights(self) -> Self:
        """Scale each member's positive weights to a mean of 1."""
        if self.reader is not None:
            reader = dataclasses.replace(self.reader, normalises_weights=True)
            return dataclasses.replace(self, dataset=reader.create_lazy_dataset(), reader=reader)
        weights = normalise_weights(np.asarray(self.dataset.weights, float))
        return dataclasses.replace(self, dataset=dataclasses.replace(self.dataset, weights=weights))

    def get_member_dataset(self, index: int) -> Dataset:
        """Return the data of the member at `index` in this partition, with any padding."""
        return self.dataset.select_members(index)

    def extract_member(self, index: int) -> "DataPartition":
        """Return the member at `index` as the partition of a single fit, without padding."""
        dataset = self.original_dataset.select_members(index)
        source_row_indices = None
        if self.all_rows is not None:
            source_row_indices = self.all_rows.get_row_indices(self.member_indices[index])[None]
            dataset = self.all_rows.dataset.select_rows(source_row_indices[0])
        elif self.source_row_indices is not None:
            real_rows = slice(None) if dataset.weights is None else dataset.weights != 0
            dataset = dataset.select_rows(real_rows)
            source_row_indices = self.source_row_indices[index, real_rows][None]
        if dataset.weights is not None:
            dataset = Dataset(dataset.columns, np.asarray(dataset.weights, float))
        return DataPartition(np.zeros(1, int), dataset, source_row_indices)


def create_single_partition(dataset: Dataset) -> DataPartition:
    """Return the partition of a fit to one data set."""
    return DataPartition(np.zeros(1, int), dataset).copy_small_arrays()


def merge_partition_results[Result](
    partitions: Sequence[DataPartition], results: Sequence[Result]
) -> Result:
    """Merge one pytree for each partition into one pytree in the order of the whole fit."""
    if len(partitions) == 1:
        return results[0]
    member_count = sum(len(partition.member_indices) for partition in partitions)
    merged = take_leaves(results[0], np.zeros(member_count, int))
    for partition, result in zip(partitions, results, strict=True):
        assign_leaves(merged, partition.member_indices, result)
    return merged


@dataclasses.dataclass(frozen=True)
class _GatheredArray:
    """`array[row_indices]`, gathered lazily for each chunk by the thread that needs it."""

    array: Array
    row_indices: IntArray

    def __getitem__(self, selection: Any) -> Array:
        return self.array.take(self.row_indices[selection], axis=0)

    @property
    def shape(self) -> Shape:
        return (*self.row_indices.shape, *self.array.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


def partition_groups(
    dataset: Dataset, group_codes: IntArray, group_count: int
) -> Iterator[DataPartition]:
    """Pad each group to a power of two, so that the cost is proportional to the total row count."""
    weights = dataset.weights
    # NumPy sorts small integers by radix, which is many times faster.
    order = np.argsort(group_codes.astype(np.min_scalar_type(group_count)), kind="stable")
    all_rows = None
    if weights is not None and not weights.all():
        offsets = np.append(0, np.cumsum(np.bincount(group_codes, minlength=group_count)))
        all_rows = GroupedRows(dataset, order, offsets)
        order = order[weights[order] != 0]
        group_codes = group_codes[order]
    group_sizes = np.bincount(group_codes, minlength=group_count)
    group_starts = np.minimum(np.cumsum(group_sizes) - group_sizes, len(order) - 1)

    for group_index in np.flatnonzero(group_sizes > _MAX_PADDED_GROUP_SIZE):
        row_indices = order[group_starts[group_index] :][: group_sizes[group_index]]
        group_dataset = dataset.select_rows(row_indices)
        member_indices = np.array([group_index])
        yield DataPartition(member_indices, group_dataset, row_indices[None], all_rows=all_rows)

    stacking = Stacking((True,) * len(dataset.columns), weights=True)
    for padded_size, member_indices in _iter_size_classes(group_sizes):
        real_mask = np.arange(padded_size) < group_sizes[member_indices, None]
        row_indices = order[group_starts[member_indices, None] + np.arange(padded_size) * real_mask]
        columns = tuple(_GatheredArray(column, row_indices) for column in dataset.columns)
        padded_weights = (
            real_mask if weights is None else np.where(real_mask, weights[row_indices], 0)
        )
        padded_dataset = Dataset(columns, padded_weights, stacking)
        yield DataPartition(member_indices, padded_dataset, row_indices, all_rows=all_rows)


def _iter_size_classes(group_sizes: IntArray) -> Iterator[tuple[int, IntArray]]:
    """Yield each padded size with its groups.

    Each class is compiled separately, so it joins the next class if that adds few padding rows.
    """
    padded_sizes = 2 ** np.ceil(np.log2(np.maximum(group_sizes, 8)))
    padded_sizes[group_sizes > _MAX_PADDED_GROUP_SIZE] = 0
    class_sizes = np.unique(padded_sizes[padded_sizes > 0]).astype(int).tolist()
    max_extra_row_count = max(20_000, group_sizes.sum() // 50)
    for size, next_size in zip(class_sizes, [*class_sizes[1:], None], strict=False):
        group_indices = np.flatnonzero(padded_sizes == size)
        if next_size and len(group_indices) * (next_size - size) < max_extra_row_count:
            padded_sizes[group_indices] = next_size
        else:
            yield size, group_indices
