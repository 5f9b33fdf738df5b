"""The negative weighted log-likelihood of a data set, as an `Objective`.

JAX differentiates the density in its linear predictors. Products with the design matrices complete
the chain rule, in NumPy on the host and in JAX inside compiled code.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.objectives.curvature import (
    ExplicitRowCurvature,
    ImplicitRowCurvature,
    RowCurvature,
    apply_row_jacobian,
)
from jaxml.objectives.density import (
    Density,
    DensityInputs,
    compute_density_derivatives,
    compute_density_scores,
)
from jaxml.objectives.designs import is_scipy_or_jax_sparse, select_design_columns
from jaxml.objectives.inputs import DensityInputMap, concatenate_parts, flatten_matrices
from jaxml.objectives.interface import Derivatives, DiagonalEstimate, Objective
from jaxml.runtime.arrays import Array, get_namespace

KernelEvaluator = Callable[[Callable[..., Any], DensityInputs, DensityInputs], Any]
"""Takes `(kernel, inputs, tangents)`, and calls that kernel of `density.py` on its data set."""

_MAX_EXPLICIT_INPUT_COUNT = 8
"""For repeated products, each row's Hessian is stored if it has at most this many inputs."""

_MAX_TANGENT_ELEMENT_COUNT = 1 << 22
"""The maximum number of elements in the predictor tangents of one batch of directions."""


@dataclass(frozen=True)
class RowSumObjective(Objective):
    """The loss of a density, summed over the rows of a data set.

    Attributes:
        evaluate_kernel: Calls a kernel with the density and the data set.
        input_map: Maps a position to the density's inputs.
        curvature_factory: Maps those inputs to the rows' curvature, if that has a closed form.
    """

    evaluate_kernel: KernelEvaluator
    input_map: DensityInputMap
    curvature_factory: Callable[[DensityInputs], RowCurvature] | None = None

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        input_map = self.input_map
        inputs = input_map.compute_inputs(position)
        if input_map.operators and directions.shape[-2] > _count_inputs(inputs):
            loss, input_gradient, input_hessian = self.evaluate_kernel(
                compute_density_derivatives, inputs, _create_unit_tangents(inputs)
            )
            tangent_batches = self._iter_tangent_batches(inputs, directions)
            product_batches = list(map(ExplicitRowCurvature(input_hessian).matvec, tangent_batches))
        else:
            loss, input_gradient, input_products = self.evaluate_kernel(
                compute_density_derivatives, inputs, input_map.compute_tangents(directions)
            )
            product_batches = [input_products]
        products = concatenate_parts(list(map(input_map.compute_batched_vjp, product_batches)), -2)
        return Derivatives(loss, input_map.compute_vjp(input_gradient), products)

    def evaluate_derivatives(self, position: Array, basis: Array | None = None) -> Derivatives:
        """Form the Hessian as `X.T @ W @ X`, where W is each row's curvature in its predictors."""
        input_map = self.input_map
        index_map = input_map.index_map
        designs = input_map.operators
        if (
            basis is not None
            or not designs
            or any(is_scipy_or_jax_sparse(design[0]) for design in designs)
        ):
            return super().evaluate_derivatives(position, basis)
        inputs = input_map.compute_inputs(position)
        loss, input_gradient, (predictor_block, other_block) = self.evaluate_kernel(
            compute_density_derivatives, inputs, _create_unit_tangents(inputs)
        )
        designs_and_slices = list(zip(designs, index_map.predictor_slices, strict=True))

        def compute_block_row(left_design: Any, predictor_index: int) -> Array:
            blocks = [
                left_design.compute_gram_matrix(
                    predictor_block[..., predictor_index, right_slice, :], right_design
                )
                for right_design, right_slice in designs_and_slices
            ]
            return concatenate_parts(blocks)

        block_rows = [
            compute_block_row(design, predictor_index)
            for design, predictor_slice in designs_and_slices
            for predictor_index in range(predictor_slice.start, predictor_slice.stop)
        ]
        hessian = concatenate_parts(block_rows, -2)
        predictor_count = inputs.predictors.shape[-2]
        if index_map.other_params_indexer.size:
            cross_products = input_map.iter_transposed_products(
                predictor_block[..., predictor_count:, :, :]
            )
            cross_block = concatenate_parts(list(map(flatten_matrices, cross_products)))
            bottom_rows = concatenate_parts([cross_block, other_block[..., predictor_count:, :]])
            top_rows = concatenate_parts([hessian, cross_block.mT])
            hessian = concatenate_parts([top_rows, bottom_rows], -2)
        permute_columns = index_map.class_order_permutation.gather_entries
        hessian = permute_columns(permute_columns(hessian).mT)
        return Derivatives(loss, input_map.compute_vjp(input_gradient), hessian)

    def create_hessian_matvec(self, position: Array) -> Callable[[Array], Array]:
        input_map = self.input_map
        row_curvature = self._build_row_curvature(position)

        def multiply_by_hessian(direction: Array) -> Array:
            tangents = input_map.compute_tangents(direction[..., None, :])
            return input_map.compute_batched_vjp(row_curvature.matvec(tangents))[..., 0, :]

        return multiply_by_hessian

    def restrict_to_coordinates(self, coordinate_mask: Array) -> Objective | None:
        input_map = self.input_map
        pairs = zip(input_map.operators, input_map.index_map.coefficient_indexers, strict=True)
        subsets = [
            select_design_columns(design, indexer.gather_entries(coordinate_mask).any(1))
            for design, indexer in pairs
        ]
        if all(map(operator.is_, subsets, input_map.operators)):
            return None
        return replace(self, input_map=DensityInputMap(input_map.index_map, subsets))

    def estimate_hessian_diagonal(self, position: Array) -> DiagonalEstimate:
        row_diagonals = self._build_row_curvature(position).compute_diagonal()
        return DiagonalEstimate(
            abs(self.input_map.elementwise_square.compute_vjp(row_diagonals)),
            self.input_map.compute_vjp(row_diagonals),
        )

    def compute_terms_and_scores(self, position: Array, basis: Array) -> tuple[Array, Array]:
        """Return each row's unweighted log-likelihood and its derivatives along `basis`.

        Their shapes are (..., 1, row_count) and (..., number of columns of `basis`, row_count).
        """
        input_map = self.input_map
        inputs = input_map.compute_inputs(position)
        if input_map.operators:
            tangents = _create_unit_tangents(inputs)
        else:
            tangents = input_map.compute_tangents(basis.mT)
        _, (terms, _), (scores, _) = self.evaluate_kernel(compute_density_scores, inputs, tangents)
        if input_map.operators:
            score_batches = [
                apply_row_jacobian(scores, batch)
                for batch in self._iter_tangent_batches(inputs, basis.mT)
            ]
            scores = concatenate_parts(score_batches, -3)
        return terms, scores[..., 0, :]

    def compute_row_terms(self, inputs: DensityInputs) -> Array:
        """Return each row's unweighted log-likelihood."""
        tangents = _create_empty_tangents(inputs)
        _, (terms, _), _ = self.evaluate_kernel(compute_density_scores, inputs, tangents)
        return terms[..., 0, :]

    def compute_predictor_gradients(self, inputs: DensityInputs) -> Array:
        """Return the gradient of the loss in each row's linear predictors, for one member."""
        tangents = _create_empty_tangents(inputs)
        return self.evaluate_kernel(compute_density_derivatives, inputs, tangents)[1].predictors

    def _build_row_curvature(self, position: Array) -> RowCurvature:
        inputs = self.input_map.compute_inputs(position)

        def multiply_by_hessian(tangents: DensityInputs) -> DensityInputs:
            return self.evaluate_kernel(compute_density_derivatives, inputs, tangents)[2]

        if self.curvature_factory:
            return self.curvature_factory(inputs)
        if self.input_map.operators and _count_inputs(inputs) <= _MAX_EXPLICIT_INPUT_COUNT:
            return ExplicitRowCurvature(multiply_by_hessian(_create_unit_tangents(inputs)))
        return ImplicitRowCurvature(multiply_by_hessian, inputs)

    def _iter_tangent_batches(
        self, inputs: DensityInputs, directions: Array
    ) -> Iterator[DensityInputs]:
        """Yield the tangents of `directions` in batches, to limit memory use."""
        batch_size = max(1, _MAX_TANGENT_ELEMENT_COUNT // inputs.predictors.size)
        for start_index in range(0, directions.shape[-2], batch_size):
            batch = directions[..., start_index : start_index + batch_size, :]
            yield self.input_map.compute_tangents(batch)


def create_inline_evaluator(density: Density, dataset: Dataset) -> KernelEvaluator:
    """Return an evaluator that calls kernels directly, so that they join the caller's trace."""

    def evaluate_kernel(
        kernel: Callable[..., Any], inputs: DensityInputs, tangents: DensityInputs
    ) -> Any:
        inputs, tangents = jax.tree.map(jax.numpy.asarray, (inputs, tangents))
        return kernel(density, dataset, inputs, tangents)

    return evaluate_kernel


def _count_inputs(inputs: DensityInputs) -> int:
    """Return the number of scalar inputs of one row's density."""
    return inputs.predictors.shape[-2] + inputs.other_params.shape[-1]


def _create_unit_tangents(inputs: DensityInputs) -> DensityInputs:
    """Return a unit tangent for each predictor, then for each other parameter."""
    *batch_shape, predictor_count, row_count = inputs.predictors.shape
    input_count = _count_inputs(inputs)
    xp = get_namespace(inputs.predictors)
    identity = np.eye(input_count, dtype=inputs.other_params.dtype)
    predictors_shape = (*batch_shape, input_count, predictor_count, row_count)
    other_params_shape = (*batch_shape, input_count, input_count - predictor_count)
    return DensityInputs(
        xp.broadcast_to(identity[:, :predictor_count, None], predictors_shape),
        xp.broadcast_to(identity[:, predictor_count:], other_params_shape),
    )


def _create_empty_tangents(inputs: DensityInputs) -> DensityInputs:
    predictors, other_params = _create_unit_tangents(inputs)
    return DensityInputs(predictors[..., :0, :, :], other_params[..., :0, :])
