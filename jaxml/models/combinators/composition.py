"""Checks and transformations that the combinators apply to their base models."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.branches import only_if
from jaxml.models.description import ModelDescription
from jaxml.models.model import Model, Support
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array, get_namespace


def check_is_model(combinator_name: str, model: Any) -> None:
    """Raise `ValueError` unless `model` is a `Model` without random effects."""
    if not isinstance(model, Model):
        raise ValueError(
            f"{combinator_name} needs a Model: wrap a function of one row in jaxml.Model"
        )
    if model.is_marginal:
        raise ValueError(
            f"{combinator_name} takes no model with random effects: apply varying last"
        )


def replace_response(model: Model, row: Sequence[Array], y: Array) -> tuple[Array, ...]:
    return (*row[: model.response], y, *row[model.response + 1 :])


def insert_response(model: Model, covariates: Sequence[Array], y: Array) -> tuple[Array, ...]:
    """Build a full row of a model that has neither censoring nor delayed entry."""
    return (*covariates[: model.response], y, *covariates[model.response :])


def infer_row_dtype(params: ParameterValues, row: Sequence[Array]) -> jnp.dtype:
    return jnp.result_type(1.0, *jax.tree.leaves((params, row)))


def build_noncanonical_fields(model: Model) -> dict[str, Any]:
    """Return the `Model` fields to reset once a family's likelihood has been altered."""
    return {
        "estimator": None,
        "canonical_link": None,
        "predictors": tuple(
            predictor._replace(has_canonical_link=False) for predictor in model.predictors
        ),
    }


def replace_observation_fields(model: Model, **changes: Any) -> ModelDescription:
    """Return the description of `model`, with `changes` applied to its `ObservationScheme`."""
    description = model.description
    return dataclasses.replace(description, observation=description.observation._replace(**changes))


def append_observation_column(model: Model, column: Column, **changes: Any) -> Model:
    """Return `model` with `column` appended, which describes how each response was observed.

    `changes` overrides fields of the model. Only the functions in it read the new column.
    """

    def ignore_last_argument(function: Callable[..., Any] | None) -> Any:
        return function and (lambda *arguments: function(*arguments[:-1]))

    support = model.support
    shapes = model.shapes
    fields = {
        "columns": (*model.columns, column),
        "support": support and Support(ignore_last_argument(support.holds), support.expected),
        "start": ignore_last_argument(model.start),
        "shapes": shapes and (lambda row_shapes, class_count: shapes(row_shapes[:-1], class_count)),
        "sampler": None,
        "log_cdf": ignore_last_argument(model.log_cdf),
        "log_sf": ignore_last_argument(model.log_sf),
    }
    return dataclasses.replace(model, **(fields | build_noncanonical_fields(model) | changes))


def add_support_condition(model: Model, condition: Callable[..., Array], expected: str) -> Model:
    """Return `model` with its support restricted to `condition`, which `expected` describes."""
    base_support = model.support
    if base_support is None:
        return dataclasses.replace(model, support=Support(condition, expected))
    combined_support = Support(
        lambda *row: condition(*row) & base_support.holds(*row),
        f"{expected}, and {base_support.expected}",
    )
    return dataclasses.replace(model, support=combined_support)


def compute_masked_log_prob(model: Model, params: ParameterValues, *row: Array) -> Array:
    """Return the log-density, which outside the support is -inf with zero derivatives."""
    if model.support is None:
        return model.log_prob(params, *row)
    is_in_support = model.support.holds(*row)
    return jnp.where(
        is_in_support, model.log_prob(*only_if(is_in_support, (params, *row))), -jnp.inf
    )


def compute_support_mask(model: Model, data: Sequence[Array]) -> Array:
    """Return a mask of the rows that have a finite response and are in the support."""
    xp = get_namespace(*data)
    finite_mask = xp.isfinite(data[model.response]).reshape(len(data[model.response]), -1).all(1)
    if model.support is None:
        return finite_mask
    # A built-in support condition on scalars is elementwise, so whole columns need no `vmap`.
    is_elementwise = model.is_builtin and all(column is None or column.ndim == 1 for column in data)
    condition = model.support.holds if is_elementwise else jax.vmap(model.support.holds)
    return finite_mask & xp.asarray(condition(*data))


def restrict_to_support(
    model: Model, weights: Array, component_weights: Array, data: Sequence[Array]
) -> tuple[Array, tuple[Array, ...]]:
    """Return the weights and data to pass to `model.start`, restricted to its support.

    The weights are `component_weights` on the rows in the support, or `weights` on those rows if
    `component_weights` is 0 on all of them. `component_weights` may have leading axes.
    """
    xp = get_namespace(weights, *data)
    support_mask = compute_support_mask(model, data)
    has_weight = (component_weights * support_mask).any(-1, keepdims=True)
    component_weights = xp.where(has_weight, component_weights, weights) * support_mask
    # Replace each row outside the support by one inside: even at weight 0, it would add NaN to a
    # sum.
    row_indices = xp.where(support_mask, xp.arange(len(support_mask)), support_mask.argmax())
    return component_weights, jax.tree.map(
        lambda column: xp.asarray(column)[row_indices], tuple(data)
    )
