"""Delayed entry, or left truncation: a row is observed only if its response exceeds its entry."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column, Kind
from jaxml.models.branches import only_if
from jaxml.models.combinators.composition import (
    add_support_condition,
    append_observation_column,
    check_is_model,
    replace_observation_fields,
    replace_response,
)
from jaxml.models.model import Model, build_derived_model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array

ENTRY_COLUMN = Column("entry", Kind.LIMIT)


def delayed_entry(model: Model) -> Model:
    """Return `model` with a last column `entry`, so that each row is conditional on y > entry.

    A row that was observed from the time origin has an entry of 0, or of -inf if y can be negative.

    Args:
        model: A `Model` with `log_sf`. It may be right-censored or interval-censored.

    Returns:
        A `Model` whose predictions and tails are those of the unconditional response. It has no
        sampler.

    Raises:
        ValueError: If `model` is not a `Model`, lacks `log_sf`, is left-censored, or already has
            delayed entry or random effects.
    """
    check_is_model("delayed_entry", model)
    return build_derived_model(DelayedEntryBuilder(), model)


@dataclasses.dataclass(frozen=True)
class DelayedEntryBuilder:
    """The `ModelOrigin.builder` of `delayed_entry`."""

    def __call__(self, model: Model) -> Model:
        if ENTRY_COLUMN in model.columns:
            raise ValueError(f"{model.name} has delayed entry already")
        if any(column.side == "left" for column in model.description.observation.censoring):
            raise ValueError(
                "with delayed entry, a row censored on the left lies between its entry and its "
                'time: give those as the ends for side="interval"'
            )
        return _build_delayed_entry(model)


def _build_delayed_entry(model: Model) -> Model:
    log_sf = model.require_function("log_sf", "log-survival function, which delayed entry needs")

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        entry = row[-1]
        row = row[:-1]
        entry_arguments = params, *replace_response(model, row, entry)
        # Where the survival probability is 1, a user's `log_sf` may have no finite derivatives.
        is_survival_certain = (entry == -jnp.inf) | (
            log_sf(*jax.lax.stop_gradient(entry_arguments)) == 0
        )
        log_entry_prob = jnp.where(
            is_survival_certain, 0, log_sf(*only_if(~is_survival_certain, entry_arguments))
        )
        return model.log_prob(params, *row) - log_entry_prob

    def is_after_entry(*row: Array) -> Array:
        y = row[model.response]
        entry = row[-1]
        return (entry < y) | (entry == -jnp.inf) if model.discrete else entry <= y

    requirement = "must be below" if model.discrete else "must not be after"
    delayed_model = append_observation_column(
        model,
        ENTRY_COLUMN,
        log_prob=compute_log_prob,
        name=f"delayed-entry {model.name}",
        description=replace_observation_fields(model, entry_column=ENTRY_COLUMN.name),
    )
    return add_support_condition(
        delayed_model, is_after_entry, f"entry {requirement} {model.columns[model.response].name}"
    )
