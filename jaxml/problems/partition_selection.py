"""The partitions of some members of a fit, as views of the same data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxml.problems.partitions import DataPartition, GroupedRows
from jaxml.runtime.arrays import Array, IntArray, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class MemberView:
    """`array[member_indices]`, gathered lazily for each chunk. `array` may itself be lazy."""

    array: Array
    member_indices: IntArray

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, tuple):
            return self[:][key]
        indices = self.member_indices[key]
        return self.array[indices if indices.ndim else int(indices)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __len__(self) -> int:
        return len(self.member_indices)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle only the selected members of an array in memory."""
        if isinstance(self.array, np.ndarray):
            return np.asarray, (self[:],)
        return MemberView, (self.array, self.member_indices)

    @property
    def shape(self) -> Shape:
        return (len(self), *self.array.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


def select_partitions(
    partitions: Sequence[DataPartition], member_indices: IntArray
) -> list[DataPartition]:
    """Return the partitions of a fit whose members are `member_indices`, which may repeat."""
    sizes = [len(partition.member_indices) for partition in partitions]
    member_order = np.argsort(np.concatenate([part.member_indices for part in partitions]))
    positions = member_order[member_indices]
    starts = np.cumsum([0, *sizes])
    partition_codes = np.searchsorted(starts, positions, side="right") - 1
    # A stable sort keeps each partition's members ascending, as `merge_partition_results` assumes.
    order = np.argsort(partition_codes, kind="stable")
    used_codes, first_indices = np.unique(partition_codes[order], return_index=True)
    selected = []
    for code, new_indices in zip(used_codes, np.split(order, first_indices[1:]), strict=True):
        partition = partitions[int(code)]
        # A data set without a member axis is one member, so each repeat needs its own partition.
        is_single = partition.dataset.stacking is None and sizes[code] == 1
        for indices in new_indices[:, None] if is_single else [new_indices]:
            selected.append(_select_members(partition, positions[indices] - starts[code], indices))
    return _map_grouped_rows(selected, lambda rows: _select_groups(rows, member_indices))


def shift_partitions(partitions: Sequence[DataPartition], offset: int) -> list[DataPartition]:
    """Return the partitions as a part of a larger fit, in which `offset` members precede theirs."""
    shifted = [
        dataclasses.replace(partition, member_indices=partition.member_indices + offset)
        for partition in partitions
    ]
    return _map_grouped_rows(
        shifted, lambda rows: dataclasses.replace(rows, offsets=np.pad(rows.offsets, (offset, 0)))
    )


def _select_members(
    partition: DataPartition, local_indices: IntArray, new_indices: IntArray
) -> DataPartition:
    is_consecutive = bool(np.all(np.diff(local_indices) == 1))
    index = slice(local_indices[0], local_indices[-1] + 1) if is_consecutive else local_indices

    def create_view(column: Array) -> Array:
        if isinstance(column, MemberView):
            return MemberView(column.array, column.member_indices[index])
        if is_consecutive and isinstance(column, np.ndarray):
            return column[index]
        return MemberView(column, local_indices)

    def create_views(columns: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(columns, partition.dataset.stacked_flags, strict=True)
        return tuple(create_view(column) if is_stacked else column for column, is_stacked in pairs)

    dataset = partition.dataset
    weights: Array = dataset.weights
    if dataset.has_stacked_weights:
        # A problem sums and compares weights in memory as one array, so those are not made lazy.
        is_in_memory = isinstance(weights, np.ndarray | jax.Array)
        weights = weights[index] if is_in_memory else create_view(weights)
    row_indices = partition.source_row_indices
    return dataclasses.replace(
        partition,
        member_indices=new_indices,
        dataset=dataclasses.replace(
            dataset, columns=create_views(dataset.columns), weights=weights
        ),
        original_columns=partition.original_columns and create_views(partition.original_columns),
        source_row_indices=None if row_indices is None else row_indices[index],
        prior_args=tuple(array[index] for array in partition.prior_args),
        # A reader numbers the members as the original fit does. The lazy columns still use it.
        reader=None,
    )


def _map_grouped_rows(
    partitions: Sequence[DataPartition], function: Callable[[GroupedRows], GroupedRows]
) -> list[DataPartition]:
    """Apply `function` once to each distinct `all_rows`, which several partitions may share."""
    sources = {id(part.all_rows): part.all_rows for part in partitions}
    results = {key: rows and function(rows) for key, rows in sources.items()}
    return [dataclasses.replace(part, all_rows=results[id(part.all_rows)]) for part in partitions]


def _select_groups(rows: GroupedRows, group_indices: IntArray) -> GroupedRows:
    """Renumber the groups. An index beyond `rows` belongs to another fit, and has no rows."""
    starts = rows.offsets.take(group_indices, mode="clip")
    sizes = rows.offsets.take(group_indices + 1, mode="clip") - starts
    offsets = np.append(0, np.cumsum(sizes))
    positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)
    return GroupedRows(rows.dataset, rows.order[positions], offsets)
