"""The linear map from the unconstrained vector to a density's inputs, and its transpose."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxml.objectives.density import DensityInputs
from jaxml.objectives.index_map import ParameterIndexMap, build_parameter_index_map
from jaxml.parameters.layout import Layout
from jaxml.parameters.predictor import Predictor
from jaxml.runtime.arrays import Array, get_namespace


@dataclass(frozen=True)
class DensityInputMap:
    """The linear map from a position to `DensityInputs`.

    Attributes:
        index_map: The indices of each predictor's coefficients, and of the other parameters.
        operators: For each linear predictor, its design operator from `designs.py`.
    """

    index_map: ParameterIndexMap
    operators: Sequence[Any] = ()

    @functools.cached_property
    def elementwise_square(self) -> "DensityInputMap":
        """The same map with every entry of each design matrix squared."""
        return DensityInputMap(
            self.index_map, [design.compute_elementwise_square() for design in self.operators]
        )

    def compute_inputs(self, position: Array) -> DensityInputs:
        """Apply the map to `position`, of shape (..., size)."""
        predictors, other_params = self.compute_tangents(position[..., None, :])
        return DensityInputs(predictors[..., 0, :, :], other_params[..., 0, :])

    def compute_tangents(self, directions: Array) -> DensityInputs:
        """Apply the map to each row of `directions`, of shape (..., direction_count, size)."""
        *batch_shape, direction_count, _ = directions.shape
        blocks = []
        for design, indexer in zip(
            self.operators, self.index_map.coefficient_indexers, strict=True
        ):
            width, output_count = indexer.shape
            coefficients = indexer.gather_entries(directions).mT.reshape(
                *batch_shape, direction_count * output_count, width
            )
            product = design.matvec(coefficients)
            row_count = product.shape[-1]
            blocks.append(product.reshape(*batch_shape, direction_count, output_count, row_count))
        if blocks:
            predictors = concatenate_parts(blocks, -2)
        else:
            predictors = np.zeros((*batch_shape, direction_count, 0, 0), directions.dtype)
        other_params = self.index_map.other_params_indexer.gather_entries(directions)
        return DensityInputs(predictors, other_params)

    def compute_vjp(self, cotangent: DensityInputs) -> Array:
        """Apply the transpose of `compute_inputs`."""
        cotangents = DensityInputs(
            cotangent.predictors[..., None, :, :], cotangent.other_params[..., None, :]
        )
        return self.compute_batched_vjp(cotangents)[..., 0, :]

    def compute_batched_vjp(self, cotangents: DensityInputs) -> Array:
        """Apply the transpose of `compute_tangents`."""
        blocks = [
            flatten_matrices(product.mT)
            for product in self.iter_transposed_products(cotangents.predictors)
        ]
        if self.index_map.other_params_indexer.size:
            blocks.append(cotangents.other_params)
        return self.index_map.column_order_permutation.gather_entries(concatenate_parts(blocks))

    def iter_transposed_products(self, row_values: Array) -> Iterator[Array]:
        """Yield each design's transpose times its predictor's slice of `row_values`.

        `row_values` has shape (..., count, predictor_count, row_count), and each product
        (..., count, output_count, width).
        """
        for design, predictor_slice in zip(
            self.operators, self.index_map.predictor_slices, strict=True
        ):
            block = row_values[..., predictor_slice, :]
            *batch_shape, count, output_count, row_count = block.shape
            product = design.rmatvec(block.reshape(*batch_shape, count * output_count, row_count))
            yield product.reshape(*batch_shape, count, output_count, product.shape[-1])


def build_input_map(
    layout: Layout,
    predictors: tuple[Predictor, ...],
    columns: Sequence[Any],
    design_factory: Callable[[Any, bool], Any],
) -> DensityInputMap:
    """Build the map with `design_factory(matrix, has_intercept)` for each design in `columns`."""
    operators = [
        design_factory(columns[predictor.design_index], bool(predictor.intercept_name))
        for predictor in predictors
    ]
    return DensityInputMap(build_parameter_index_map(layout, predictors), operators)


def flatten_matrices(matrices: Array) -> Array:
    """Merge the last two axes."""
    return matrices.reshape(*matrices.shape[:-2], matrices.shape[-2] * matrices.shape[-1])


def concatenate_parts(parts: Sequence[Array], axis: int = -1) -> Array:
    """Concatenate `parts`, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else get_namespace(*parts).concatenate(parts, axis=axis)
