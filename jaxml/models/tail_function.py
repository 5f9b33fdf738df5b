"""A wrapper that broadcasts a model's single-row log-CDF or log-survival function over rows."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml.data.columns import Column, Kind, convert_to_numeric
from jaxml.data.containers import get_column_names
from jaxml.models import row_functions
from jaxml.runtime.arrays import Array, get_namespace, is_traced
from jaxml.runtime.fingerprint import Fingerprinted

if TYPE_CHECKING:
    from jaxml.models.model import Model


class BroadcastingTailFunction(Fingerprinted):
    """A function of `(params, *data)` that broadcasts `data` over rows.

    The model's flag and limit columns may be omitted from `data`.
    """

    def __init__(self, row_function: Callable[..., Array], model: "Model") -> None:
        self.row_function = row_function
        self.model = model

    def get_fingerprint_parts(self) -> Any:
        return self.row_function, self.model

    def __call__(self, params: Any, *data: Any) -> Array:
        model = self.model
        columns = self._fill_omitted_columns(data)
        if self._is_single_row(columns):
            return self.row_function(params, *columns)
        arrays = [
            convert_to_numeric(column.name, values)
            for column, values in zip(model.columns, columns, strict=True)
        ]
        if self._has_per_row_params(params):
            return self.row_function(params, *arrays)
        values = model.validate_params(params, tuple(map(get_column_names, columns)))
        for predictor in model.predictors:
            design = arrays[predictor.design_index]
            if design.ndim == 1 and design.size > np.size(values[predictor.coef_name]) == 1:
                arrays[predictor.design_index] = design[:, None]
        row_ndims = list(map(_get_row_ndim, model.columns, arrays))
        row_ndims[model.response] = 0
        batch_shapes = [
            array.shape[: array.ndim - row_ndim]
            for array, row_ndim in zip(arrays, row_ndims, strict=True)
        ]
        broadcast_shape = np.broadcast_shapes(*batch_shapes)
        rows = [
            _broadcast_to_rows(array, batch_shape, broadcast_shape)
            for array, batch_shape in zip(arrays, batch_shapes, strict=True)
        ]
        log_tails = row_functions.apply_to_rows(
            self.row_function, values, rows, model.predictors, model.is_builtin
        )
        return log_tails.reshape((*broadcast_shape, *log_tails.shape[1:]))

    def _fill_omitted_columns(self, data: Sequence[Any]) -> Sequence[Any]:
        model = self.model
        required_indices = sorted({model.response, *model.covariate_indices})
        if len(data) == len(model.columns):
            return data
        if len(data) != len(required_indices):
            names = ", ".join(model.columns[index].name for index in required_indices)
            raise ValueError(
                f"log_cdf and log_sf of {model.name} take ({names}), but got {len(data)} arrays"
            )
        values_by_index = dict(zip(required_indices, data, strict=True))
        return [values_by_index.get(index, 0.0) for index in range(len(model.columns))]

    def _is_single_row(self, data: Sequence[Any]) -> bool:
        """Return whether `data` is a single row.

        A `Kind.ANY` column is assumed to be one row's, unless it is an untraced response.
        """
        is_data_traced = is_traced(data)
        return all(
            np.ndim(values) <= (is_data_traced and column.kind is Kind.VECTOR)
            for index, (column, values) in enumerate(zip(self.model.columns, data, strict=True))
            if column.kind is not Kind.ANY or (index == self.model.response and not is_data_traced)
        )

    def _has_per_row_params(self, params: Any) -> bool:
        """Return whether a parameter has extra axes, which `row_function` must broadcast itself."""
        model = self.model
        predictor_names = {
            name for predictor in model.predictors for name in predictor.parameter_names
        }
        return any(
            np.ndim(value) > np.ndim(model.params[name].start)
            for name, value in model.structure.flatten_tree(params).items()
            if name in model.params.keys() - predictor_names
        )


def _get_row_ndim(column: Column, array: Array) -> int:
    """Return the number of axes in one row of `array`."""
    return max(array.ndim - 1, 0) if column.kind is Kind.ANY else int(column.kind is Kind.VECTOR)


def _broadcast_to_rows(
    array: Array, batch_shape: tuple[int, ...], broadcast_shape: tuple[int, ...]
) -> Array:
    if batch_shape == broadcast_shape and len(broadcast_shape) == 1:
        return array
    row_shape = array.shape[len(batch_shape) :]
    return (
        get_namespace(array)
        .broadcast_to(array, (*broadcast_shape, *row_shape))
        .reshape(math.prod(broadcast_shape), *row_shape)
    )
