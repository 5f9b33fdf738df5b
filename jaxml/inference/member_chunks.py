"""Reading the data of many members on the host, one chunk of members at a time."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.inference.fit_state import FitState
from jaxml.runtime.arrays import Array, IntArray, is_sparse

_CHUNK_ELEMENT_COUNT = 1 << 18
"""The arrays of a chunk of this size stay in a core's cache, and amortise NumPy's call overhead."""


def iter_chunk_slices(member_count: int, element_count: int) -> Iterator[slice]:
    """Divide `member_count` members of `element_count` array elements each into chunks."""
    chunk_size = max(1, _CHUNK_ELEMENT_COUNT // max(1, element_count))
    for start_index in range(0, member_count, chunk_size):
        yield slice(start_index, start_index + chunk_size)


def count_member_elements(dataset: Dataset, column_indices: Collection[int]) -> int:
    """Count the elements that one member has in some columns and in the weights."""
    shapes = [dataset.member_shapes[index] for index in column_indices]
    weight_count = dataset.weights.shape[-1] if shapes and dataset.weights is not None else 0
    return sum(map(math.prod, shapes)) + weight_count


def read_member_columns(
    dataset: Dataset, local_indices: IntArray, column_indices: Collection[int]
) -> Dataset:
    """Return some columns and the weights of some members, with None for the other columns.

    Each array has a leading member axis, of length 1 if the members share it. A sparse array is
    always shared, and has no such axis. Without any column, the weights are not read either.
    """
    columns = tuple(
        column if index in column_indices else None for index, column in enumerate(dataset.columns)
    )
    if not column_indices:
        return Dataset(columns)

    def add_member_axis(array: Array, is_stacked: bool) -> Array:
        if is_sparse(array):
            return array
        return np.asarray(array) if is_stacked else np.asarray(array)[None]

    selected = dataclasses.replace(dataset, columns=columns).select_members(local_indices)
    return selected.map_arrays(add_member_axis).drop_stacking()


def iter_aligned_chunks(
    states: Sequence[FitState], column_indices: Sequence[Collection[int]], member_mask: Array
) -> Iterator[tuple[IntArray, list[Dataset]]]:
    """Yield the indices of a chunk of members, and their `read_member_columns` in each state.

    The states have the same members, but may divide them into different partitions.

    Args:
        states: The fits to read.
        column_indices: For each state, the columns to read.
        member_mask: The members to read.
    """
    locations = np.array([_locate_members(state) for state in states])
    member_indices = np.flatnonzero(member_mask)
    if not len(member_indices):
        return
    member_indices = member_indices[np.lexsort(locations[:, 0, member_indices])]
    boundaries = np.flatnonzero(np.diff(locations[:, 0, member_indices]).any(0)) + 1
    for indices in np.split(member_indices, boundaries):
        sources = [
            (state.partitions[partition_indices[indices[0]]].dataset, local_indices, columns)
            for state, (partition_indices, local_indices), columns in zip(
                states, locations, column_indices, strict=True
            )
        ]
        element_count = sum(count_member_elements(data, columns) for data, _, columns in sources)
        element_count += sum(state.spec.layout.size for state in states)
        for chunk in iter_chunk_slices(len(indices), element_count):
            datasets = [
                read_member_columns(dataset, local_indices[indices[chunk]], columns)
                for dataset, local_indices, columns in sources
            ]
            yield indices[chunk], datasets


def _locate_members(state: FitState) -> IntArray:
    """Return the index of each member's partition and its index within that, as (2, members)."""
    state.check_has_data()
    locations = np.zeros((2, len(state.loglik)), int)
    for partition_index, partition in enumerate(state.partitions):
        locations[0, partition.member_indices] = partition_index
        locations[1, partition.member_indices] = np.arange(len(partition.member_indices))
    return locations
