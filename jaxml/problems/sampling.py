"""A sample of a large data set, weighted to approximate the likelihood of all its rows."""

import math

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.runtime.arrays import Array, IntArray

_MAX_ROW_COUNT = 1 << 16
_MAX_ELEMENT_COUNT = 1 << 22
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def sample_rows(
    dataset: Dataset, total_weight: float, parameter_count: int, included_indices: IntArray
) -> Dataset:
    """Return a stratified sample, and the rows at `included_indices` with their own weights."""
    drawn_indices = _draw_indices(dataset, parameter_count)
    drawn_indices = drawn_indices[~np.isin(drawn_indices, included_indices)]
    indices = np.concatenate([drawn_indices, included_indices])
    weights = np.ones(len(indices))
    if dataset.weights is not None:
        weights[:] = dataset.weights[indices]
    drawn_weights, included_weights = np.split(weights, [len(drawn_indices)])
    drawn_weights *= (total_weight - included_weights.sum()) / drawn_weights.sum()
    return Dataset(tuple(_take_rows(column, indices) for column in dataset.columns), weights)


def _draw_indices(dataset: Dataset, parameter_count: int) -> IntArray:
    row_count = dataset.row_count
    row_size = sum(column[0].size for column in dataset.columns)
    sample_size = max(min(row_count // 16, _MAX_ROW_COUNT), 4096, 200 * parameter_count)
    sample_size = max(1, min(sample_size, row_count // 4, _MAX_ELEMENT_COUNT // row_size))
    # Each stratum gives one row, at an offset that coincides with no period in the data.
    strata = np.arange(sample_size)
    indices = ((strata + strata * _GOLDEN_RATIO % 1) * (row_count / sample_size)).astype(int)
    if dataset.weights is None:
        return indices
    return np.append(indices[dataset.weights[indices] > 0], dataset.weights.argmax())


def _take_rows(array: Array, indices: IntArray) -> Array:
    """Keep the memory order of `array`, so that the sample shares its compiled programs."""
    if isinstance(array, np.ndarray) and array.flags.fnc:
        return array.T[:, indices].copy().T
    return array[indices]
