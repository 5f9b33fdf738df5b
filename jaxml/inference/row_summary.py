"""`RowSummary`: what a fit without rows keeps of the results that are computed from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.runtime.arrays import Array


class RowSummary(NamedTuple):
    """Arrays have a leading member axis. Mappings are keyed by member index, and may omit members.

    Attributes:
        parameter_counts: The number of identified parameters.
        limit_violation_mask: (members, limits), for the model's `regularity_limits`.
        event_counts: (members, 3), the result of `count_events`; None without censoring.
        log_ratio_mask: The entries that may be log ratios in a user's model, for all members.
        invalid_data_causes: The cause of an `INVALID_DATA` status.
        second_maximisers: For a maximum that is not unique, another position that attains it, and
            the null basis there.
        cone_edges: (edges, directions), the extreme rays of the cone of separation rays, along the
            member's non-zero null directions.
    """

    parameter_counts: Array
    limit_violation_mask: Array
    event_counts: Array | None
    log_ratio_mask: Array | None
    invalid_data_causes: Mapping[int, str]
    second_maximisers: Mapping[int, tuple[Array, Array]]
    cone_edges: Mapping[int, Array]

    def select_members(self, member_indices: Array) -> "RowSummary":
        """Return the summary of `member_indices`, which are renumbered from 0."""

        def renumber_members[Value](values: Mapping[int, Value]) -> dict[int, Value]:
            pairs = enumerate(member_indices.tolist())
            return {new_index: values[index] for new_index, index in pairs if index in values}

        return self._replace(
            parameter_counts=self.parameter_counts[member_indices],
            limit_violation_mask=self.limit_violation_mask[member_indices],
            event_counts=None if self.event_counts is None else self.event_counts[member_indices],
            invalid_data_causes=renumber_members(self.invalid_data_causes),
            second_maximisers=renumber_members(self.second_maximisers),
            cone_edges=renumber_members(self.cone_edges),
        )

    @classmethod
    def concatenate(cls, summaries: Sequence["RowSummary"]) -> "RowSummary":
        """Return the summary of the members of all `summaries`, which are for the same model."""
        offsets = np.cumsum([0, *(len(part.parameter_counts) for part in summaries)]).tolist()
        fields: dict[str, Any] = {}
        for name, values in zip(cls._fields, zip(*summaries, strict=True), strict=True):
            if isinstance(values[0], Mapping):
                pairs = zip(values, offsets, strict=False)
                fields[name] = {i + offset: part[i] for part, offset in pairs for i in part}
            elif name != "log_ratio_mask" and values[0] is not None:
                fields[name] = np.concatenate(values)
        return summaries[0]._replace(**fields)

    def get_separation_rays(self, member_index: int, null_basis: Array) -> Array:
        """Return `cone_edges` along all columns of the member's `null_basis`, (p, directions)."""
        if member_index not in self.cone_edges:
            raise ValueError(
                "the limit of this prediction needs the fitted rows, which a stored fit leaves "
                f"out: those that separate the member at index {member_index}. Fit the model "
                "again, with penalty=jaxml.firth() or jaxml.l2(...) for finite estimates"
            )
        edges = self.cone_edges[member_index]
        column_indices = np.flatnonzero(null_basis.any(0))
        rays = np.zeros((len(edges), null_basis.shape[1]))
        rays[:, column_indices] = edges[:, : len(column_indices)]
        return rays
