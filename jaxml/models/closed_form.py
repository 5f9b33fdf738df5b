"""Closed-form estimates of a batch, from a model's `estimator`."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxml.data import checks
from jaxml.data.alignment import (
    AxisIndexes,
    check_index_alignment,
    check_not_indexed_by_member,
    get_axis_indexes,
    has_member_dimension,
)
from jaxml.data.columns import Column, Kind, convert_to_numeric
from jaxml.data.dataset import Dataset, Stacking
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array, Shape, is_sparse, replace_zero_weight_rows

_CHUNK_ELEMENT_COUNT = 1 << 20


@dataclasses.dataclass(frozen=True)
class VectorisedEstimator:
    """An `estimator` that is computed for many members at once.

    Attributes:
        estimate_members: Maps `(weights, *data)`, each with a leading member axis, to estimates
            with that axis. They are NaN for a member without a unique solution.
        undefined_message: The error that one data set without a unique solution raises.
    """

    estimate_members: Callable[..., ParameterValues]
    undefined_message: str | None = None

    def __call__(self, weights: Array, *data: Array) -> ParameterValues:
        """Estimate from one data set, as any `estimator` does."""
        if any(map(is_sparse, data)):
            raise ValueError("the closed form needs a dense X; use fit for a sparse one")
        estimates = self.estimate_members(weights[None], *(array[None] for array in data))
        if self.undefined_message and any(np.isnan(value).any() for value in estimates.values()):
            raise ValueError(self.undefined_message)
        return {name: value[0] for name, value in estimates.items()}


def parse_in_axes(in_axes: int | Sequence[int | None], argument_count: int) -> tuple[bool, ...]:
    """Return whether each data argument has a member axis."""
    axes = [in_axes] * argument_count if isinstance(in_axes, int) else list(in_axes)
    if len(axes) != argument_count or not all(axis in (0, None) for axis in axes):
        raise ValueError(
            f"in_axes must be 0 or None for each of the {argument_count} data arguments"
        )
    return tuple(axis == 0 for axis in axes)


def build_batch_dataset(
    arrays: Sequence[Array],
    stacked_flags: tuple[bool, ...],
    weights: Any,
    axis_indexes: Sequence[AxisIndexes],
) -> Dataset:
    """Check the shapes and labels of a batch, and return it with explicit weights."""
    if any(map(is_sparse, arrays)):
        raise ValueError("closed_form with in_axes= needs dense data, but an argument is sparse")
    row_count = arrays[0].shape[stacked_flags[0]]
    checks.check_has_rows(row_count)
    check_not_indexed_by_member("weights", weights, axis_indexes)
    weight_indexes = get_axis_indexes("weights", weights, has_member_dimension(weights))
    check_index_alignment([*axis_indexes, weight_indexes])
    weights = np.ones(row_count) if weights is None else convert_to_numeric("weights", weights)
    if weights.ndim == 1:
        weights = checks.validate_weights(weights, row_count)
    elif weights.shape[1:] != (row_count,):
        raise ValueError(
            f"weights must have shape ({row_count},) or (members, {row_count}), not {weights.shape}"
        )
    dataset = Dataset(tuple(arrays), weights, Stacking(stacked_flags, weights.ndim == 2))
    stacked = dataset.drop_shared_arrays()
    counts = {array.shape[0] for array in (*stacked.columns, stacked.weights) if array is not None}
    if len(counts) != 1:
        raise ValueError(f"the data must agree on one number of data sets, not {sorted(counts)}")
    checks.check_has_rows(counts.pop())
    return dataset


def estimate_batch(
    estimator: Callable[..., ParameterValues],
    columns: Sequence[Column],
    dataset: Dataset,
    class_count: int,
    find_supported_rows: Callable[[Sequence[Array]], Array],
    parameter_shapes: Mapping[str, Shape],
) -> ParameterValues:
    """Return each member's estimates; NaN if its data are invalid or have no unique solution.

    `parameter_shapes` gives the shapes of the result if no member is valid.
    """
    member_count = dataset.member_count
    results: dict[str, Array] = {}
    errors: list[ValueError] = []
    for member_indices, chunk in _iter_valid_chunks(columns, dataset, find_supported_rows):
        chunk = _append_last_class(columns, chunk, class_count)
        for selection, estimates in _iter_estimates(estimator, chunk, errors):
            for name, values in estimates.items():
                if name not in results:
                    results[name] = np.full((member_count, *np.shape(values)[1:]), np.nan)
                results[name][member_indices[selection]] = values
    # An error in every member is more likely a defect of the estimator than of the data.
    if errors and not results:
        raise errors[0]
    return results or {
        name: np.full((member_count, *shape), np.nan) for name, shape in parameter_shapes.items()
    }


def _iter_estimates(
    estimator: Callable[..., ParameterValues], chunk: Dataset, errors: list[ValueError]
) -> Iterator[tuple[slice, ParameterValues]]:
    """Yield slices of the members with their estimates. Record the first error in `errors`."""
    if isinstance(estimator, VectorisedEstimator):
        yield slice(None), estimator.estimate_members(chunk.weights, *chunk.columns)
        return
    # Any other estimator is NumPy code for one data set, which no transformation can vectorise.
    for index, arguments in enumerate(zip(np.asarray(chunk.weights), *chunk.columns, strict=True)):
        try:
            estimates = estimator(*arguments)
        except ValueError as error:
            errors[:] = errors or [error]
            continue
        yield (
            slice(index, index + 1),
            {name: np.asarray(value)[None] for name, value in estimates.items()},
        )


def _iter_valid_chunks(
    columns: Sequence[Column],
    dataset: Dataset,
    find_supported_rows: Callable[[Sequence[Array]], Array],
) -> Iterator[tuple[Array, Dataset]]:
    """Yield the indices of some valid members, and their data as floats with a member axis."""
    chunk_size = max(1, _CHUNK_ELEMENT_COUNT // max(1, sum(map(math.prod, dataset.member_shapes))))
    for start_index in range(0, dataset.member_count, chunk_size):
        indices = np.arange(start_index, min(start_index + chunk_size, dataset.member_count))
        chunk = dataset.select_members(indices).broadcast_on_host(indices.shape)
        weights = np.array(chunk.weights, float)
        arrays = [array.astype(float) for array in chunk.columns]
        # As in `fit_batch`, a row of weight 0 may hold any value.
        arrays = list(replace_zero_weight_rows(arrays, weights, [True] * len(arrays)))
        valid_mask = (np.isfinite(weights) & (weights >= 0)).all(1) & weights.any(1)
        for column, array in zip(columns, arrays, strict=True):
            entry_mask = ~np.isnan(array) if column.kind is Kind.LIMIT else np.isfinite(array)
            valid_mask &= entry_mask.all(tuple(range(1, array.ndim)))
        rows = [array.reshape(weights.size, *array.shape[2:]) for array in arrays]
        valid_mask &= find_supported_rows(rows).reshape(weights.shape).all(1)
        if valid_mask.any():
            selection = slice(None) if valid_mask.all() else valid_mask
            valid_arrays = tuple(array[selection] for array in arrays)
            yield indices[selection], Dataset(valid_arrays, weights[selection])


def _append_last_class(columns: Sequence[Column], chunk: Dataset, class_count: int) -> Dataset:
    """Append a row of weight 0 in the last class, so that all members' estimates have one shape."""
    if not any(column.kind is Kind.CLASS for column in columns):
        return chunk
    arrays = tuple(np.concatenate([array, array[:, :1]], axis=1) for array in chunk.columns)
    for column, array in zip(columns, arrays, strict=True):
        if column.kind is Kind.CLASS:
            array[:, -1] = class_count - 1
    return Dataset(arrays, np.pad(np.asarray(chunk.weights), ((0, 0), (0, 1))))
