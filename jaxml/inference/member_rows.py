"""The fitted rows of a fit's members, read a chunk of members at a time.

A chunk concatenates its members' rows without padding, so that one computation serves a single
fit, a batch and groups of unequal size.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset
from jaxml.inference.fit_state import FitState
from jaxml.inference.row_segments import RowSegments
from jaxml.models.model import Model
from jaxml.problems.partitions import DataPartition
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, is_sparse

_CHUNK_ELEMENT_COUNT = 1 << 21
_MAX_CHUNK_ROW_COUNT = 1 << 16


@dataclasses.dataclass(frozen=True, eq=False)
class MemberRows:
    """The concatenated rows of some members, on the host.

    Attributes:
        member_indices: The index of each member in the fit.
        segments: The rows that belong to each member.
        dataset: The rows. A column is sparse only if there is one member.
        row_indices: The index of each row in its member's data, including rows of weight 0.
        source_row_indices: For groups, the index of each row among the rows of all groups.
    """

    member_indices: Array
    segments: RowSegments
    dataset: Dataset
    row_indices: Array
    source_row_indices: Array | None = None

    @property
    def row_member_indices(self) -> Array:
        """The index in the fit of each row's member."""
        return self.segments.repeat_for_rows(self.member_indices)

    def get_covariates(self, model: Model) -> list[Array]:
        return [self.dataset.columns[index] for index in model.covariate_indices]

    def select_rows(self, row_mask: Array) -> "MemberRows":
        """Return the rows in `row_mask`. A member that has none of them is omitted."""
        if row_mask.all():
            return self
        row_counts = self.segments.reduce_rows(np.add, row_mask.astype(int))
        source_indices = self.source_row_indices
        return MemberRows(
            member_indices=self.member_indices[row_counts > 0],
            segments=RowSegments(row_counts[row_counts > 0]),
            dataset=self.dataset.select_rows(row_mask),
            row_indices=self.row_indices[row_mask],
            source_row_indices=None if source_indices is None else source_indices[row_mask],
        )

    def drop_missing_rows(self, model: Model, column_indices: Iterable[int]) -> "MemberRows":
        """Omit the rows of weight 0 that are not finite in one of the model's `column_indices`."""
        weights = self.dataset.weights
        if weights is None or weights.all():
            return self
        finite_mask = np.ones(len(weights), bool)
        for index in column_indices:
            column = self.dataset.columns[index]
            if is_sparse(column):
                column = column @ np.zeros(column.shape[1])
            is_limit = model.columns[index].kind is Kind.LIMIT
            entry_mask = ~np.isnan(column) if is_limit else np.isfinite(column)
            finite_mask &= entry_mask.all(tuple(range(1, column.ndim)))
        return self.select_rows(finite_mask | (weights != 0))


def create_single_member_rows(dataset: Dataset, member_index: int = 0) -> MemberRows:
    """Treat `dataset`, which has no member axis, as the rows of one member."""
    segments = RowSegments(np.array([dataset.row_count]))
    return MemberRows(np.array([member_index]), segments, dataset, np.arange(dataset.row_count))


def find_irregular_members(solution: Solution) -> Array:
    """Return the mask of the members whose estimate is not unique or not finite."""
    return (
        solution.undetermined_mask.any(1)
        | solution.divergence_signs.any(1)
        | solution.null_basis.any((1, 2))
    )


def iter_member_rows(state: FitState, member_mask: Array) -> Iterator[MemberRows]:
    """Yield the rows of the members in `member_mask`, or one chunk without rows if there are none.

    Irregular members have chunks of their own, so that the others do not pay for their limits.
    """
    if not member_mask.any():
        state.check_has_data()
        rows = read_member_rows(state.partitions[0], np.zeros(1, int))
        yield rows.select_rows(np.zeros(rows.segments.row_count, bool))
        return
    irregular_mask = find_irregular_members(state.solution)
    max_row_count = min(_CHUNK_ELEMENT_COUNT // state.spec.layout.size, _MAX_CHUNK_ROW_COUNT)
    masks = member_mask & ~irregular_mask, member_mask & irregular_mask
    for (partition, _), mask in itertools.product(state.iter_problems(), masks):
        local_indices = np.flatnonzero(mask[partition.member_indices])
        chunk_size = max(1, max_row_count // _get_max_row_count(partition))
        for start_index in range(0, len(local_indices), chunk_size):
            yield read_member_rows(partition, local_indices[start_index:][:chunk_size])


def read_member_rows(partition: DataPartition, local_indices: Array) -> MemberRows:
    """Return the rows of the members at `local_indices` in `partition`."""
    member_indices = partition.member_indices[local_indices]
    source_indices = None
    if partition.source_row_indices is None:
        segments = RowSegments(np.full(len(local_indices), partition.dataset.row_count))
    else:
        segments, source_indices = _find_source_rows(partition, local_indices)
    if partition.all_rows is not None:
        dataset = jax.device_get(partition.all_rows.dataset.select_rows(source_indices))
    else:
        dataset = _concatenate_members(partition.original_dataset, local_indices)
        if dataset.row_count > segments.row_count:
            dataset = dataset.select_rows(dataset.weights != 0)
    return MemberRows(member_indices, segments, dataset, segments.local_row_indices, source_indices)


def map_fitted_rows(
    state: FitState,
    function: Callable[[MemberRows], Array],
    member_mask: Array,
    column_indices: Sequence[int],
    is_batched: bool,
) -> Array:
    """Evaluate `function`, which returns (rows, ...), on the fitted rows.

    The result is NaN for members outside `member_mask`, and for rows that are missing in one of
    `column_indices`.

    Returns:
        (members, rows, ...) for a batch. For a single fit or a fit by groups, (rows, ...) in the
        order in which the rows were passed.
    """
    state.check_has_data()
    output_indices = _rank_source_rows(state.partitions) if is_batched else None
    if output_indices is None:
        shape: tuple[int, ...] = len(member_mask), _get_common_row_count(state.partitions)
    else:
        shape = (output_indices[-1] + 1,)
    result = None
    for all_rows in iter_member_rows(state, member_mask):
        rows = all_rows.drop_missing_rows(state.spec.model, column_indices)
        values = function(rows)
        if not is_batched and rows is all_rows:
            return values
        if result is None:
            result = np.full((*shape, *values.shape[1:]), np.nan)
        if output_indices is None:
            result[rows.row_member_indices, rows.row_indices] = values
        else:
            result[output_indices[rows.source_row_indices]] = values
    return np.asarray(result) if is_batched else np.asarray(result)[0]


def _get_max_row_count(partition: DataPartition) -> int:
    if partition.all_rows is None:
        return partition.dataset.row_count
    offsets = partition.all_rows.offsets
    return int(np.max(offsets[partition.member_indices + 1] - offsets[partition.member_indices]))


def _get_common_row_count(partitions: Sequence[DataPartition]) -> int:
    row_counts = {partition.dataset.row_count for partition in partitions}
    if len(row_counts) > 1:
        raise ValueError(
            f"the members have different row counts, {sorted(row_counts)}, so their fitted rows "
            "form no array; take one member()"
        )
    return row_counts.pop()


def _find_source_rows(partition: DataPartition, local_indices: Array) -> tuple[RowSegments, Array]:
    """Return the segments of some groups, and the user's index of each of their rows."""
    if (all_rows := partition.all_rows) is not None:
        member_indices = partition.member_indices[local_indices]
        start_indices = all_rows.offsets[member_indices]
        segments = RowSegments(all_rows.offsets[member_indices + 1] - start_indices)
        sorted_indices = segments.broadcast_to_rows(start_indices) + segments.local_row_indices
        return segments, all_rows.order[sorted_indices]
    source_indices = np.asarray(partition.source_row_indices)[local_indices]
    real_mask = np.ones(source_indices.shape, bool)
    if partition.dataset.has_stacked_weights:
        real_mask = np.asarray(partition.dataset.weights)[local_indices] != 0
    return RowSegments(real_mask.sum(1)), source_indices[real_mask]


def _rank_source_rows(partitions: Sequence[DataPartition]) -> Array | None:
    """Map the user's row indices to indices among these groups' rows; None without groups."""
    group_partitions = [
        partition for partition in partitions if partition.source_row_indices is not None
    ]
    if not group_partitions:
        return None
    source_indices = [
        _find_source_rows(partition, np.arange(len(partition.member_indices)))[1]
        for partition in group_partitions
    ]
    occurrence_counts = np.bincount(np.concatenate(source_indices))
    if len(group_partitions) < len(partitions) or occurrence_counts.max() > 1:
        raise ValueError(
            "the groups are not disjoint rows of one data set, so their fitted rows have no "
            "order; take one member()"
        )
    return np.cumsum(occurrence_counts) - 1


def _concatenate_members(dataset: Dataset, local_indices: Array) -> Dataset:
    """Merge the member and row axes of some members. A shared array is repeated for each."""
    member_count = len(local_indices)

    def concatenate_array(array: Array, is_stacked: bool) -> Array:
        if is_sparse(array) and not is_stacked and member_count == 1:
            return array
        array = array.toarray() if is_sparse(array) else np.asarray(array)
        if not is_stacked:
            array = np.broadcast_to(array, (member_count, *array.shape))
        return array.reshape(member_count * array.shape[1], *array.shape[2:])

    return dataset.select_members(local_indices).map_arrays(concatenate_array).drop_stacking()
