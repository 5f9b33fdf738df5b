"""Row-wise predictions as a `DerivedQuantity`, with standard errors and intervals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxml.inference.predictions import PredictionEvaluator
from jaxml.inference.quantity import DerivedQuantity
from jaxml.runtime.arrays import Array, is_sparse
from jaxml.runtime.devices import DevicePlacement
from jaxml.runtime.row_mapping import map_rows

_BLOCK_ROW_COUNT = 1 << 14


class RowPredictionQuantity(DerivedQuantity):
    """One output for each pair of a row and a point, such as a time. Points vary fastest.

    `member_indices` gives the member of each row of `covariates`. The point is passed to the
    function of `evaluator` as its last column.
    """

    def __init__(
        self,
        evaluator: PredictionEvaluator,
        covariance_factor: Array,
        member_indices: Array,
        covariates: Sequence[Array],
        points: Array,
        is_smooth: bool = True,
    ) -> None:
        self._evaluator = evaluator
        self._parameter_covariance_factor = covariance_factor
        self.is_smooth = is_smooth
        self._covariates = covariates
        self._points = points
        self.member_indices = member_indices.repeat(len(points))
        self.estimate, se = self._map_outputs(evaluator.compute_values_and_se, covariance_factor)
        self.se = se if is_smooth else se * np.nan

    def compute_wald_limits(self, z: float) -> Array:
        return self._map_outputs(
            self._evaluator.compute_wald_limits, self._parameter_covariance_factor, z
        )

    def evaluate_with_gradients(
        self, output_indices: Array, positions: Array
    ) -> tuple[Array, Array]:
        columns = self._gather_columns(output_indices)
        row_function = self._evaluator.build_row_function(columns, len(output_indices))
        inner = row_function.compute_inner_coordinates(positions)
        values, jacobian = row_function.compute_values_and_jacobian(inner)
        gradients = row_function.compute_row_vjps(jacobian)[:, 0]
        return values, gradients * row_function.compute_constraint_derivatives(positions)

    def evaluate_all_outputs(self, positions: Array) -> Array:
        output_count = len(self.member_indices)

        def evaluate_block(flat_indices: Array) -> Array:
            position_indices, output_indices = np.divmod(flat_indices, output_count)
            columns = self._gather_columns(output_indices)
            row_function = self._evaluator.build_row_function(columns, len(output_indices))
            inner = row_function.compute_inner_coordinates(positions[position_indices])
            return row_function.compute_values(inner)

        block_size = max(1, 64 * _BLOCK_ROW_COUNT // max(positions.shape[1], 64))
        values = map_rows(evaluate_block, np.arange(len(positions) * output_count), block_size)
        return values.astype(float, copy=False).reshape(len(positions), output_count)

    def _map_outputs(self, function: Callable[..., Array], *arguments: Any) -> Array:
        """Return `function(member_indices, columns, *arguments)`, as (2, outputs), in blocks."""

        def evaluate_block(output_indices: Array) -> Array:
            columns = self._gather_columns(output_indices)
            return function(self.member_indices[output_indices], columns, *arguments)

        output_indices = np.arange(len(self.member_indices))
        return map_rows(
            evaluate_block,
            output_indices,
            _BLOCK_ROW_COUNT,
            output_axis=1,
            map_function=DevicePlacement().map_in_threads,
        )

    def _gather_columns(self, output_indices: Array) -> list[Array]:
        """Return the covariates of each output, followed by its point."""
        row_indices, point_indices = np.divmod(output_indices, len(self._points))
        covariates = [
            array[row_indices] if is_sparse(array) else array.take(row_indices, 0)
            for array in self._covariates
        ]
        return [*covariates, self._points[point_indices]]
