"""The observation of each fitted row: the interval that holds its response, and its entry time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxml.inference.fit_state import FitState
from jaxml.models.description import EffectScale, Truncation
from jaxml.models.model import Model
from jaxml.runtime.arrays import Array

_MAX_CHUNK_ROW_COUNT = 1 << 16


class Observations(NamedTuple):
    """For each row, `low <= response <= high`. `entry_times` is None without delayed entry."""

    low: Array
    high: Array
    entry_times: Array | None

    @property
    def exact_mask(self) -> Array:
        """The rows that are not censored. A row of weight 0 may be NaN, and counts as such."""
        return ~(self.low < self.high)

    @property
    def is_fully_observed(self) -> bool:
        """Whether every row is a draw from the model's distribution: no censoring, and no entry."""
        return bool(self.exact_mask.all()) and self.entry_times is None


def is_censored(model: Model) -> bool:
    return bool(model.description.observation.censoring)


def extract_observations(model: Model, data: Sequence[Array]) -> Observations:
    """Read the observations from `data`, one array per model column. No design matrix is read."""
    scheme = model.description.observation
    data_by_name = {column.name: values for column, values in zip(model.columns, data, strict=True)}
    low = np.asarray(data[model.response], float)
    high = low
    for side, name in scheme.censoring:
        if side == "interval":
            high = np.asarray(data_by_name[name], float)
        elif side == "right":
            high = np.where(data_by_name[name], np.inf, high)
        else:
            low = np.where(data_by_name[name], -np.inf, low)
    entry_times = (
        np.asarray(data_by_name[scheme.entry_column], float) if scheme.entry_column else None
    )
    return Observations(low, high, entry_times)


def count_events(state: FitState, has_sampling_weights: bool) -> Array:
    """Return the weighted numbers of exact, censored and interval-censored rows: (members, 3)."""
    if state.row_summary is not None and state.row_summary.event_counts is not None:
        return state.row_summary.event_counts
    counts = np.zeros((len(state.nobs), 3))
    for partition in state.partitions:
        member_count = len(partition.member_indices)
        chunk_size = _MAX_CHUNK_ROW_COUNT // partition.dataset.row_count + 1
        for start_index in range(0, member_count, chunk_size):
            chunk = np.arange(start_index, min(start_index + chunk_size, member_count))
            dataset = partition.dataset.select_members(chunk).broadcast_on_host(chunk.shape)
            observations = extract_observations(state.spec.model, dataset.columns)
            frequencies = 1.0 if dataset.weights is None else np.asarray(dataset.weights, float)
            if has_sampling_weights:
                frequencies = np.sign(frequencies)
            censored_mask = ~observations.exact_mask
            with np.errstate(invalid="ignore"):
                interval_mask = censored_mask & np.isfinite(observations.high - observations.low)
                masks = np.reshape(
                    [~censored_mask, censored_mask, interval_mask], (3, len(chunk), -1)
                )
                counts[partition.member_indices[chunk]] = (masks * frequencies).sum(2).T
    return counts


def normalise_entry_times(model: Model, entry_times: Array | None) -> Array | None:
    """Replace the entry times that exclude no response by -inf. Return None if all are such."""
    if entry_times is None:
        return None
    # A user-defined model with entry times is assumed to be one of non-negative lifetimes.
    if not _is_location_family(model):
        ineffective_mask = entry_times < 0 if model.discrete else entry_times <= 0
        entry_times = np.where(ineffective_mask, -np.inf, entry_times)
    return None if np.all(entry_times == -np.inf) else entry_times


def get_truncation(model: Model) -> Truncation:
    """Return the family's truncation limits, with -inf for a `low` that excludes no response."""
    scheme = model.description.observation
    limits = scheme.truncation.compute_intersection(
        scheme.zeros.truncation if scheme.zeros else Truncation()
    )
    if limits.low <= 0 and model.is_builtin and not _is_location_family(model):
        return limits._replace(low=-math.inf)
    return limits


def _is_location_family(model: Model) -> bool:
    """Return whether `model` has a location. No other built-in family has negative responses."""
    return EffectScale.RESPONSE in model.description.scales.values()
