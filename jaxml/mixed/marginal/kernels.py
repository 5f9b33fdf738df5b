"""The JAX kernels: derivatives of each row's loss in its *inputs*, and of the effects' scales.

A row's inputs are the targets that effects shift, its other linear predictors, and the parameters
that all rows share. Their number does not grow with the number of coefficients or of effects.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.mixed.terms import (
    RandomTerm,
    get_random_terms,
    list_predictor_targets,
    list_shift_targets,
)
from jaxml.models.model import Model
from jaxml.objectives.density import STATIC_FIELD_METADATA, Density, compute_support_mask
from jaxml.objectives.likelihood import Likelihood
from jaxml.runtime.arrays import Array


class RowData(NamedTuple):
    """The model's columns without the shifts, and the weights, with rows on the last axis."""

    columns: tuple[Any, ...]
    weights: Array


class RowInputs(NamedTuple):
    """The inputs of the row losses.

    Attributes:
        per_row: The shift targets and then the other linear predictors, shaped (inputs, rows).
        shared: The unconstrained parameters that are the same in all rows.
    """

    per_row: Array
    shared: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConditionalModel:
    """The density of a row conditional on the effects.

    Attributes:
        density: The model's density.
        terms: The model's random terms.
        term_slots: The slot indices of each of `terms`.
        predictor_input_indices: The input index of each entry of the linear predictors. The input
            of a predictor that is a target includes its shift.
        is_convex: Whether a row's loss is known to be convex in the targets, as it is under a
            canonical link.
    """

    density: Density
    terms: tuple[RandomTerm, ...] = field(metadata=STATIC_FIELD_METADATA)
    term_slots: tuple[tuple[int, ...], ...] = field(metadata=STATIC_FIELD_METADATA)
    predictor_input_indices: tuple[int, ...] = field(metadata=STATIC_FIELD_METADATA)
    is_convex: bool = field(metadata=STATIC_FIELD_METADATA)

    @property
    def target_count(self) -> int:
        return len(list_shift_targets(self.terms))

    @property
    def per_row_input_count(self) -> int:
        return max([self.target_count - 1, *self.predictor_input_indices]) + 1

    @property
    def shared_input_count(self) -> int:
        """The number of the density's coordinates before those of `terms`, which no row reads."""
        return self.density.layout.slots[self.terms[0].sd_names[0]].unconstrained_offset

    def compute_row_loss(
        self, per_row: Sequence[Array], shared: Array, row: RowData, should_check: bool = False
    ) -> Array:
        """Return the weighted loss of one row.

        `should_check` selects the density's `exact_zeros_layout` and `index_checked` variants.
        """
        density = self.density
        input_indices = iter(self.predictor_input_indices)
        layout = density.layout.exact_zeros_layout if should_check else density.layout
        params = layout.unpack_params(
            jnp.concatenate([shared, np.zeros(layout.size - len(shared))])
        )
        predictors = []
        for shape in density.predictor_shapes:
            entry_indices = itertools.islice(input_indices, math.prod(shape))
            predictors.append(jnp.stack([per_row[index] for index in entry_indices]).reshape(shape))
        shifts = [
            0.0 if index in self.predictor_input_indices else per_row[index]
            for index in range(self.target_count)
        ]
        log_prob = density.log_prob.index_checked if should_check else density.log_prob
        return -row.weights * log_prob(params, [*row.columns, jnp.array(shifts)], predictors)

    def compute_row_gradients(self, data: RowData, inputs: RowInputs) -> Array:
        """Return each row's gradient in its per-row and then shared inputs, as (inputs, rows)."""
        compute_gradients = jax.vmap(jax.grad(self.compute_row_loss, (0, 1)), (0, None, -1), -1)
        per_row, shared = compute_gradients(list(inputs.per_row), inputs.shared, data)
        return jnp.concatenate([jnp.stack(per_row), shared])


def build_conditional_model(
    likelihood: Likelihood, model: Model, term_slots: tuple[tuple[int, ...], ...]
) -> ConditionalModel:
    """Assign an input to each linear predictor, and determine whether the row loss is convex."""
    targets = list_shift_targets(get_random_terms(model))
    unused_indices = itertools.count(len(targets))
    base_predictors = model.origin.base_models[0].predictors if model.origin else ()
    input_indices: list[int] = []
    noncanonical_targets = set(targets)
    for predictor, shape in zip(
        likelihood.predictors, likelihood.density.predictor_shapes, strict=True
    ):
        names = list_predictor_targets(predictor.coef_name, shape)
        input_indices += [
            targets.index(name) if name in targets else next(unused_indices) for name in names
        ]
        if any(
            base_predictor.has_canonical_link and base_predictor.coef_name == predictor.coef_name
            for base_predictor in base_predictors
        ):
            noncanonical_targets -= {*names, predictor.intercept_name}
    return ConditionalModel(
        density=likelihood.density,
        terms=get_random_terms(model),
        term_slots=term_slots,
        predictor_input_indices=tuple(input_indices),
        is_convex=not noncanonical_targets,
    )


def evaluate_to_second_order(
    input_count: int, model: ConditionalModel, data: RowData, inputs: RowInputs
) -> tuple[Array, ...]:
    """Return the row losses, and their gradients and Hessians in the first `input_count` inputs.

    The loss of a row outside the support is NaN.
    """
    compute_loss = functools.partial(model.compute_row_loss, should_check=True)
    losses = jax.vmap(compute_loss, (0, None, -1))(list(inputs.per_row), inputs.shared, data)
    # The weights are a placeholder for the shift column, which no support function reads.
    columns = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), (*data.columns, data.weights))
    losses = jnp.where(compute_support_mask(model.density, Dataset(columns, None)), losses, jnp.nan)
    evaluate_derivatives = _make_value_and_jacobian(
        lambda inputs: model.compute_row_gradients(data, inputs)[:input_count], input_count
    )
    return losses, *evaluate_derivatives(inputs)


def evaluate_to_fourth_order(
    input_count: int, model: ConditionalModel, data: RowData, inputs: RowInputs
) -> tuple[Array, ...]:
    """Return the first four derivatives of the row losses.

    The gradients and Hessians are in all inputs. The third and fourth derivatives differentiate the
    Hessians in the first `input_count` inputs only, on their leading axes.
    """
    to_second_order = _make_value_and_jacobian(
        functools.partial(model.compute_row_gradients, data), None
    )
    to_third_order = _make_value_and_jacobian(to_second_order, input_count)
    to_fourth_order = _make_value_and_jacobian(to_third_order, input_count)
    lower_derivatives, (_, (_, fourth_derivatives)) = to_fourth_order(inputs)
    (gradients, hessians), (_, third_derivatives) = lower_derivatives
    return gradients, hessians, third_derivatives, fourth_derivatives


def evaluate_scale_derivatives(
    model: ConditionalModel, density_position: Array
) -> tuple[Array, Array, Array]:
    """Return the scale matrix, and its first two derivatives in the terms' parameters.

    The matrix, (slots, slots), maps standard normals to effects. The parameters are the leading
    axes of the derivatives. `density_position` has the shared inputs and then those parameters.
    """

    def build_scale_matrix(term_position: Array) -> Array:
        params = model.density.layout.unpack_params(
            density_position.at[model.shared_input_count :].set(term_position)
        )
        identity = np.eye(sum(map(len, model.term_slots)))
        pairs = zip(model.terms, model.term_slots, strict=True)
        blocks = [term.transform_normals(params, identity[list(slots)]) for term, slots in pairs]
        return jnp.concatenate(blocks)[np.argsort(np.concatenate(model.term_slots))]

    term_position = density_position[model.shared_input_count :]
    jacobian = jax.jacfwd(build_scale_matrix)(term_position)
    hessian = jax.jacfwd(jax.jacfwd(build_scale_matrix))(term_position)
    scales = build_scale_matrix(term_position)
    return scales, jacobian.transpose(2, 0, 1), hessian.transpose(2, 3, 0, 1)


def _make_value_and_jacobian(
    function: Callable[[RowInputs], Any], input_count: int | None
) -> Callable[[RowInputs], Any]:
    """Transform a row-wise `function` to also return its forward-mode derivatives.

    They are in the first `input_count` inputs, or in all if it is None, on a new leading axis.
    """

    def evaluate_with_jacobian(inputs: RowInputs) -> Any:
        per_row_count, row_count = inputs.per_row.shape
        basis = jnp.eye(per_row_count + len(inputs.shared))[:input_count]
        tangents = RowInputs(
            jnp.repeat(basis[:, :per_row_count, None], row_count, axis=2), basis[:, per_row_count:]
        )
        return jax.vmap(
            lambda tangent: jax.jvp(function, (inputs,), (tangent,)), out_axes=(None, 0)
        )(tangents)

    return evaluate_with_jacobian
