"""The estimated random effects of a fit."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxml.data.dataset import Dataset
from jaxml.data.labels import format_label, match_labels
from jaxml.inference.fit_state import FitState
from jaxml.mixed.method import IntegrationMethod
from jaxml.mixed.terms import GroupData, RandomTerm, compute_shifts
from jaxml.runtime.arrays import Array


class RandomEffects(NamedTuple):
    """The random terms of a fit and their estimated effects.

    Attributes:
        terms: The model's random terms.
        groups: For each term, the group data of the fitted rows.
        modes: For each term, the conditional modes of its effects, shaped (levels, effects).
        conditional_sds: The conditional standard deviations, shaped like `modes`.
        method: How the effects were integrated out.
    """

    terms: Sequence[RandomTerm]
    groups: Sequence[GroupData]
    modes: Sequence[Array]
    conditional_sds: Sequence[Array]
    method: IntegrationMethod

    def insert_shifts(self, state: FitState) -> FitState:
        """Return `state` with its shift column set from `modes`, for predictions and residuals."""
        (partition,) = state.partitions
        shifts = compute_shifts(self.terms, self.groups, self.modes)
        dataset = Dataset((*partition.dataset.columns[:-1], shifts), partition.dataset.weights)
        partition = dataclasses.replace(partition, dataset=dataset)
        return dataclasses.replace(state, partitions=[partition])

    def predict_shifts(self, new_groups: Sequence[GroupData]) -> Array:
        """Return the shifts of new rows at `modes`. Every level must have been in the fit."""
        new_modes = []
        for term, new_group, fitted_group, modes in zip(
            self.terms, new_groups, self.groups, self.modes, strict=True
        ):
            level_indices = match_labels(new_group.levels, fitted_group.levels)
            if (level_indices < 0).any():
                unseen_label = format_label(new_group.levels, int(level_indices.argmin()))
                raise ValueError(
                    f"{term.group_name} has the level {unseen_label}, which "
                    "was not in the fit; pass random=False to predict for a typical group"
                )
            new_modes.append(modes[level_indices])
        return compute_shifts(self.terms, new_groups, new_modes)
