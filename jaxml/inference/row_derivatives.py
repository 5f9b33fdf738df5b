"""A model's function of one row, evaluated and differentiated at one position per row.

Only the function of the linear predictors and the few other parameters is compiled. NumPy computes
the products with the design matrices, so no compiled program depends on their number of columns.
Those products are the fit's own `DensityInputMap`. It is linear, so `RowFunction` applies the
constraints of the coefficients, and their derivatives, separately.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.inference.row_segments import RowSegments
from jaxml.models import row_functions
from jaxml.objectives.density import DensityInputs
from jaxml.objectives.designs import ZeroCopyDesign
from jaxml.objectives.index_map import build_parameter_index_map
from jaxml.objectives.inputs import DensityInputMap, build_input_map, concatenate_parts
from jaxml.parameters.constraints import Constraint
from jaxml.parameters.layout import Layout, Slot, build_layout
from jaxml.parameters.predictor import Predictor, drop_design_matrices, substitute_products
from jaxml.runtime.arrays import Array


@dataclasses.dataclass(frozen=True)
class _InnerCoordinateFunction:
    """`function`, or the first linear predictor if it is None, of one row's inner coordinates.

    If `should_differentiate`, the result has an extra last axis: the value, then its gradient.
    """

    function: Callable[..., Array] | None
    predictors: tuple[Predictor, ...]
    layout: Layout
    should_differentiate: bool

    def __call__(self, _: object, inner: Array, *row: Array) -> Array:
        def compute_value(point: Array) -> Array:
            params = self.layout.unpack_params(point)
            products = [params[predictor.coef_name] for predictor in self.predictors]
            function = self.function or self.predictors[0].evaluate_row
            return jnp.asarray(
                function(*substitute_products(self.predictors, params, row, products))
            )

        def compute_value_and_jacobian(jacobian_transform: Callable[..., Any]) -> Array:
            differentiate = jacobian_transform(
                lambda point: (compute_value(point),) * 2, has_aux=True
            )
            jacobian, value = differentiate(inner)
            return jnp.concatenate([value[..., None], jacobian], axis=-1)

        if not self.should_differentiate:
            return compute_value(inner)
        try:
            return compute_value_and_jacobian(jax.jacfwd if self.predictors else jax.jacrev)
        except (TypeError, ValueError, NotImplementedError):
            # A custom_vjp has no forward mode, and a while_loop no reverse mode.
            return compute_value_and_jacobian(jax.jacrev if self.predictors else jax.jacfwd)


class _PerRowDesign(NamedTuple):
    """A design operator that treats each row of `matrix` as a member with one row of data."""

    matrix: Array
    has_intercept: bool

    def matvec(self, coefficients: Array) -> Array:
        """Map (rows, ..., width) to (rows, ..., 1)."""
        slopes = coefficients[..., int(self.has_intercept) :]
        product = np.einsum("rj,r...j->r...", self.matrix, slopes)[..., None]
        if self.has_intercept:
            product += coefficients[..., :1]
        return product

    def rmatvec(self, row_values: Array) -> Array:
        """Map (rows, count, 1) to (rows, count, width)."""
        intercept_count = int(self.has_intercept)
        products = np.empty((*row_values.shape[:2], intercept_count + self.matrix.shape[1]))
        products[..., :intercept_count] = row_values
        np.multiply(row_values, self.matrix[:, None], out=products[..., intercept_count:])
        return products


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A function of one row, bound to the data of `row_count` rows.

    A row's inner coordinates are its linear predictors, followed by the unconstrained coordinates
    that are not coefficients. An argument `inner` has shape (rows, inner coordinates). A `position`
    has shape (rows, p), or (1, p) if all rows share it.

    Attributes:
        function: Called as `function(params, *row)`; None selects the first linear predictor.
        predictors: The linear predictors, whose `design_index` refers to `columns`.
        columns: Arrays with one entry per row. A design matrix may be sparse, except in
            `compute_row_vjps` and with one position per row.
    """

    function: Callable[..., Array] | None
    predictors: tuple[Predictor, ...]
    layout: Layout
    is_builtin: bool
    columns: Sequence[Array]
    row_count: int

    @property
    def predictor_slices(self) -> tuple[slice, ...]:
        """The slice of the inner coordinates that each linear predictor occupies."""
        return build_parameter_index_map(self.layout, self.predictors).predictor_slices

    def compute_inner_coordinates(self, position: Array) -> Array:
        values = position.copy()
        for slot in self._bounded_coefficient_slots:
            values[:, slot.unconstrained_slice] = slot.flat_constraint.to_constrained(
                position[:, slot.unconstrained_slice]
            )
        return self._compute_inner_tangents(values[:, None])[..., 0]

    def select_rows(self, row_indices: Array) -> "RowFunction":
        """Return a `RowFunction` of some rows, without the design matrices.

        It supports only the methods that take `inner`.
        """
        design_indices = {predictor.design_index for predictor in self.predictors}
        columns = [
            None if index in design_indices else column[row_indices]
            for index, column in enumerate(self.columns)
        ]
        return RowFunction(
            self.function, self.predictors, self.layout, self.is_builtin, columns, len(row_indices)
        )

    def compute_values(self, inner: Array) -> Array:
        return self._apply_to_rows(inner, should_differentiate=False)

    def compute_values_and_jacobian(self, inner: Array) -> tuple[Array, Array]:
        """Return the values, and their Jacobian as (rows, outputs, inner coordinates)."""
        packed = self._apply_to_rows(inner, should_differentiate=True)
        jacobian_shape = self.row_count, math.prod(packed.shape[1:-1]), packed.shape[-1] - 1
        return packed[..., 0], packed[..., 1:].reshape(jacobian_shape)

    def compute_inner_jacobian(self, inner: Array) -> Array:
        return self.compute_values_and_jacobian(inner)[1]

    def compute_position_jacobian(self, position: Array) -> Array:
        """Return the Jacobian with respect to `position`, as (rows, outputs, p)."""
        inner_jacobian = self.compute_inner_jacobian(self.compute_inner_coordinates(position))
        constraint_derivatives = self.compute_constraint_derivatives(position)
        return self.compute_row_vjps(inner_jacobian) * constraint_derivatives[:, None]

    def compute_inner_covariance(self, position: Array, covariance_factor: Array) -> Array:
        """Return the covariance of each row's inner coordinates, from a factor for `position`."""
        factor = covariance_factor * self.compute_constraint_derivatives(position)[..., None]
        inner_factor = self._compute_inner_tangents(factor.mT)
        return inner_factor @ inner_factor.mT

    def compute_standard_errors(
        self, inner_jacobian: Array, position: Array, covariance_factor: Array
    ) -> Array:
        """Return the standard errors of the outputs with `inner_jacobian`, as (rows, outputs)."""
        gradient = self.compute_row_vjps(inner_jacobian)
        factor = covariance_factor * self.compute_constraint_derivatives(position)[..., None]
        if len(factor) == 1:
            output_factor = np.tensordot(gradient, factor[0], 1)
        else:
            output_factor = gradient @ factor
        return np.sqrt(np.einsum("rik,rik->ri", output_factor, output_factor))

    def compute_row_vjps(self, cotangents: Array) -> Array:
        """Map (rows, outputs, inner coordinates) to (rows, outputs, p) through the designs.

        The result is with respect to the constrained coefficients. Multiply it by
        `compute_constraint_derivatives` for the gradient with respect to the position.
        """
        cotangents = np.broadcast_to(cotangents, (self.row_count, *cotangents.shape[1:]))
        predictors, other_params = self._split_inner_axis(cotangents)
        return self._per_row_input_map.compute_batched_vjp(
            DensityInputs(predictors[..., None], other_params)
        )

    def compute_summed_vjp(self, cotangents: Array) -> Array:
        """Return the sum of `compute_row_vjps` over the rows, without forming each row's term."""
        predictors, other_params = self._split_inner_axis(cotangents)
        return self._input_map.compute_batched_vjp(
            DensityInputs(predictors.transpose(1, 2, 0), other_params.sum(0))
        )

    def compute_member_vjps(self, cotangents: Array, segments: RowSegments) -> Array:
        """Return each member's sum of `compute_row_vjps`, as (members, outputs, p)."""
        if segments.member_count == 1:  # Its design may be large or sparse.
            return self.compute_summed_vjp(cotangents)[None]
        return segments.reduce_rows(np.add, self.compute_row_vjps(cotangents))

    def compute_constraint_derivatives(self, position: Array) -> Array:
        """Return d(constrained) / d(unconstrained) for coefficients; 1 for other coordinates."""
        derivatives = np.ones_like(position)
        for slot in self._bounded_coefficient_slots:
            derivatives[:, slot.unconstrained_slice] = slot.flat_constraint.compute_derivative(
                position[:, slot.unconstrained_slice]
            )
        return derivatives

    @functools.cached_property
    def _input_map(self) -> DensityInputMap:
        """The map from one position to the inputs of all rows."""
        return self._build_input_map(ZeroCopyDesign)

    @functools.cached_property
    def _per_row_input_map(self) -> DensityInputMap:
        """The map from one position per row to the inputs of that row."""
        return self._build_input_map(_PerRowDesign)

    @property
    def _bounded_coefficient_slots(self) -> list[Slot]:
        slots = (
            self.layout.slots[name]
            for predictor in self.predictors
            for name in predictor.parameter_names
        )
        return [slot for slot in slots if slot.constraint.is_bounded]

    def _apply_to_rows(self, inner: Array, should_differentiate: bool) -> Array:
        inner_layout = _build_inner_layout(self.layout, self.predictors)
        function = _InnerCoordinateFunction(
            self.function, self.predictors, inner_layout, should_differentiate
        )
        columns = drop_design_matrices(self.predictors, self.columns)
        return row_functions.apply_to_rows(function, {}, (inner, *columns), (), self.is_builtin)

    def _build_input_map(self, design_factory: Callable[[Any, bool], Any]) -> DensityInputMap:
        columns = [
            np.asarray(column) if isinstance(column, jax.Array) else column
            for column in self.columns
        ]
        return build_input_map(self.layout, self.predictors, columns, design_factory)

    def _split_inner_axis(self, array: Array) -> tuple[Array, Array]:
        """Split the last axis into the linear predictors and the other coordinates."""
        predictor_count = self.predictor_slices[-1].stop if self.predictors else 0
        return array[..., :predictor_count], array[..., predictor_count:]

    def _compute_inner_tangents(self, directions: Array) -> Array:
        """Map (rows or 1, k, p), with constrained coefficients, to (rows, inner coordinates, k)."""
        if len(directions) == 1:
            predictors, other_params = self._input_map.compute_tangents(directions[0])
            predictors = predictors.T
        else:
            # With k as a batch axis, the coefficients are not copied.
            predictors, other_params = self._per_row_input_map.compute_inputs(directions)
            predictors = predictors.reshape(predictors.shape[:-1]).mT
        parts = [predictors] if self.predictors else []
        if other_count := other_params.shape[-1]:
            other_shape = self.row_count, other_count, directions.shape[1]
            parts.append(np.broadcast_to(other_params.mT, other_shape))
        return concatenate_parts(parts, 1)


@functools.lru_cache(maxsize=256)
def _build_inner_layout(layout: Layout, predictors: tuple[Predictor, ...]) -> Layout:
    """Build the layout of the inner coordinates. Each predictor takes its coefficients' name."""
    slots = layout.slots
    coefficient_names = {name for predictor in predictors for name in predictor.parameter_names}
    predictor_specs = [
        (predictor.coef_name, Constraint(), slots[predictor.coef_name].shape[1:])
        for predictor in predictors
    ]
    other_specs = [
        (slot.name, slot.constraint, slot.shape)
        for slot in slots.values()
        if slot.name not in coefficient_names
    ]
    return build_layout((*predictor_specs, *other_specs))
