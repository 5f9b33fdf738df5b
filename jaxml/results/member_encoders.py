"""The encoders of a batch whose members were selected from, or joined from, other fits."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data.alignment import AxisIndexes
from jaxml.results.encoder import DataEncoder
from jaxml.runtime.arrays import IntArray


class MemberEncoders(NamedTuple):
    """The encoder of each member, which knows the rows that this member was fitted to.

    Attributes:
        encoders: The distinct encoders. Each has at least one member, and its per-member indexes
            are in the order of those members.
        codes: The index in `encoders` of each member's encoder.
    """

    encoders: tuple[DataEncoder, ...]
    codes: IntArray

    def get_encoder(self, member_index: int) -> DataEncoder:
        return self.encoders[self.codes[member_index]]

    def list_member_indices(self) -> list[IntArray]:
        """Return the indices of each encoder's members, in ascending order."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.codes))[:-1])

    def select_members(self, member_indices: IntArray) -> "MemberEncoders":
        local_indices = np.empty(len(self.codes), int)
        for indices in self.list_member_indices():
            local_indices[indices] = np.arange(len(indices))
        used_codes, codes = np.unique(self.codes[member_indices], return_inverse=True)
        selected = MemberEncoders(tuple(self.encoders[code] for code in used_codes), codes)
        pairs = zip(selected.encoders, selected.list_member_indices(), strict=True)
        encoders = tuple(
            _select_axis_labels(encoder, local_indices[member_indices[indices]])
            for encoder, indices in pairs
        )
        return MemberEncoders(encoders, codes)

    def build_batch_encoder(self) -> DataEncoder:
        """Return the encoder of the whole batch, which has rows only if all members share them."""
        first, *others = self.encoders
        if not others:
            return first
        if all(map(first.has_same_rows, others)):
            return dataclasses.replace(first, input_axis_labels=())
        dropped_row_count = sum(encoder.dropped_row_count for encoder in self.encoders)
        return dataclasses.replace(first.drop_rows(), dropped_row_count=dropped_row_count)


def concatenate_encoders(parts: Sequence[MemberEncoders]) -> MemberEncoders:
    """Join the members of `parts`. Fits to arrays with equal row counts get one encoder."""
    encoders: list[DataEncoder] = []
    codes = []
    for part in parts:
        codes.append(part.codes + len(encoders))
        encoders.extend(part.encoders)
    first = encoders[0]
    member_codes = np.concatenate(codes)
    # A subclass may read further columns of its own frame, such as those of `cluster=`.
    is_mergeable = type(first) is DataEncoder and len(encoders) == len(parts)
    if not (is_mergeable and all(map(first.has_same_rows, encoders))):
        return MemberEncoders(tuple(encoders), member_codes)
    axis_labels = _concatenate_axis_labels(encoders, [len(part.codes) for part in parts])
    merged = dataclasses.replace(first, input_axis_labels=axis_labels)
    return MemberEncoders((merged,), np.zeros_like(member_codes))


def _select_axis_labels(encoder: DataEncoder, member_indices: IntArray) -> DataEncoder:
    def select_indexes(indexes: AxisIndexes) -> AxisIndexes:
        if indexes.member_labels is not None:
            indexes = indexes._replace(member_labels=indexes.member_labels[member_indices])
        if len(indexes.row_indexes) > 1:
            row_indexes = tuple(indexes.row_indexes[index] for index in member_indices)
            indexes = indexes._replace(row_indexes=row_indexes)
        return indexes

    axis_labels = tuple(map(select_indexes, encoder.input_axis_labels))
    return dataclasses.replace(encoder, input_axis_labels=axis_labels)


def _concatenate_axis_labels(
    encoders: Sequence[DataEncoder], member_counts: Sequence[int]
) -> tuple[AxisIndexes, ...]:
    """Join the indexes of each argument. One that some fit lacks counts as having no index."""
    lookups = [
        {indexes.argument_name: indexes for indexes in encoder.input_axis_labels}
        for encoder in encoders
    ]
    joined = []
    for name in dict.fromkeys(name for lookup in lookups for name in lookup):
        parts = [lookup.get(name, AxisIndexes(name)) for lookup in lookups]
        labels = [part.member_labels for part in parts]
        has_labels = all(index is not None for index in labels)
        has_same_dimensions = len({part.dimension_names for part in parts}) == 1
        joined.append(
            AxisIndexes(
                argument_name=name,
                row_indexes=_concatenate_row_indexes(parts, member_counts),
                member_labels=labels[0].append(labels[1:]) if has_labels else None,
                dimension_names=parts[0].dimension_names if has_same_dimensions else (),
            )
        )
    return tuple(joined)


def _concatenate_row_indexes(
    parts: Sequence[AxisIndexes], member_counts: Sequence[int]
) -> tuple[Any, ...]:
    """Return no index, one index that all members share, or an index or None for each member."""
    if not any(part.row_indexes for part in parts):
        return ()
    first = parts[0].row_indexes
    if all(len(part.row_indexes) == 1 for part in parts) and all(
        first[0] is not None and first[0].equals(part.row_indexes[0]) for part in parts
    ):
        return first
    row_indexes: list[Any] = []
    for part, member_count in zip(parts, member_counts, strict=True):
        indexes = part.row_indexes or (None,)
        row_indexes.extend(indexes * member_count if len(indexes) == 1 else indexes)
    return tuple(row_indexes)
