"""Censoring: for some rows, the response is known only to lie in a range."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from jaxml.data.columns import Column, Kind
from jaxml.models.branches import only_if
from jaxml.models.combinators.composition import (
    add_support_condition,
    append_observation_column,
    check_is_model,
    compute_support_mask,
    replace_observation_fields,
    replace_response,
    restrict_to_support,
)
from jaxml.models.combinators.delayed_entry import ENTRY_COLUMN
from jaxml.models.combinators.interval_probability import build_interval_log_prob
from jaxml.models.description import CensoringColumn, ModelDescription
from jaxml.models.model import Model, Support, build_derived_model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array, get_namespace

type CensoringSide = Literal["right", "left", "interval"]

_LOWER_COLUMN = Column("lower", Kind.LIMIT)
_UPPER_COLUMN = Column("upper", Kind.LIMIT)


def censored(model: Model, side: CensoringSide = "right") -> Model:
    """Return `model` with a last column that describes how each response is censored.

    For right or left censoring, that column is Boolean. It is True where the row's likelihood is
    P(Y >= y) or P(Y <= y), so a censored count of 5 means "5 or more" or "5 or fewer".

    For interval censoring, the response is `lower`, the last column is `upper`, and a row's
    likelihood is P(lower <= Y <= upper). Equal bounds are an exact observation. A bound may be
    infinite or on the boundary of the support.

    Args:
        model: A `Model` with `log_sf` for the right side, `log_cdf` for the left, or either for
            intervals.
        side: "right", "left" or "interval". For both sides, apply `censored` twice, which adds two
            columns of flags.

    Returns:
        A `Model` whose predictions and tails are those of the uncensored response. It has no
        sampler, because it does not specify which rows are censored.

    Raises:
        ValueError: If `side` is unknown; if `model` is not a `Model`, lacks the required tail, or
            has random effects or delayed entry; or if interval censoring is combined with other
            censoring.
    """
    check_is_model("censored", model)
    if side not in ("right", "left", "interval"):
        raise ValueError(f'side must be "right", "left" or "interval", not {side!r}')
    return build_derived_model(CensoringBuilder(side), model)


@dataclasses.dataclass(frozen=True)
class CensoringBuilder:
    """The `ModelOrigin.builder` of `censored`."""

    side: CensoringSide

    def __call__(self, model: Model) -> Model:
        has_flag_column = any(column.kind is Kind.FLAG for column in model.columns)
        if _UPPER_COLUMN in model.columns or (has_flag_column and self.side == "interval"):
            raise ValueError(
                f"{model.name} is censored already; intervals with infinite ends cover both sides"
            )
        if ENTRY_COLUMN in model.columns:
            raise ValueError("censor first, then add the entry: delayed_entry(censored(model))")
        if self.side == "interval":
            return _build_interval_censored(model)
        return _build_one_sided_censored(model, self.side)


def unwrap_censored_model(model: Model) -> tuple[Model, CensoringSide] | None:
    """Return the arguments of the `censored` call that produced `model`, or None."""
    if model.origin and isinstance(model.origin.builder, CensoringBuilder):
        return model.origin.base_models[0], model.origin.builder.side
    return None


def _describe_censoring(model: Model, side: CensoringSide, column: Column) -> ModelDescription:
    existing_columns = model.description.observation.censoring
    return replace_observation_fields(
        model, censoring=(*existing_columns, CensoringColumn(side, column.name))
    )


def _build_one_sided_censored(model: Model, side: CensoringSide) -> Model:
    if side == "right":
        log_tail = model.require_function(
            "log_sf", "log-survival function, which right censoring needs"
        )
    else:
        log_tail = model.require_function("log_cdf", "log-CDF, which left censoring needs")

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        is_censored = jnp.not_equal(row[-1], 0)
        row = row[:-1]
        tail_row = row
        if model.discrete and side == "right":
            tail_row = replace_response(model, row, row[model.response] - 1)
        log_tail_prob = log_tail(*only_if(is_censored, (params, *tail_row)))
        return jnp.where(
            is_censored, log_tail_prob, model.log_prob(*only_if(~is_censored, (params, *row)))
        )

    def has_at_most_one_flag(*row: Array) -> Array:
        return jnp.logical_not(jnp.logical_and(row[-1], row[-2]))

    is_name_taken = any(column.name == "censored" for column in model.columns)
    flag_column = Column(f"{side}_censored" if is_name_taken else "censored", Kind.FLAG)
    censored_model = append_observation_column(
        model,
        flag_column,
        log_prob=compute_log_prob,
        name=f"{side}-censored {model.name}",
        description=_describe_censoring(model, side, flag_column),
    )
    if unwrap_censored_model(model):
        return add_support_condition(
            censored_model, has_at_most_one_flag, "no row may be censored on both sides"
        )
    return censored_model


def _build_interval_censored(model: Model) -> Model:
    interval_log_prob = build_interval_log_prob(model)
    response_index = model.response

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        return interval_log_prob(params, row[:-1], row[response_index], row[-1])

    def compute_initial_values(weights: Array, *data: Array) -> ParameterValues:
        """Treat each row as exact: at `lower` if that is in the support, and else at `upper`."""
        upper = data[-1]
        data = data[:-1]
        y = get_namespace(weights, *data).where(
            compute_support_mask(model, data), data[response_index], upper
        )
        weights, data = restrict_to_support(
            model, weights, weights, replace_response(model, data, y)
        )
        return model.require_function("start", "start")(weights, *data)

    return append_observation_column(
        model,
        _UPPER_COLUMN,
        log_prob=compute_log_prob,
        name=f"interval-censored {model.name}",
        description=_describe_censoring(model, "interval", _UPPER_COLUMN),
        columns=(*replace_response(model, model.columns, _LOWER_COLUMN), _UPPER_COLUMN),
        support=_build_interval_support(model),
        start=model.start and compute_initial_values,
    )


def _build_interval_support(model: Model) -> Support:
    base_support = model.support

    def is_in_support(*row: Array) -> Array:
        xp = get_namespace(*row)
        lower = row[model.response]
        upper = row[-1]
        row = row[:-1]

        def is_valid_bound(bound: Array, inward_sign: int) -> Array:
            """Return whether `bound` is in the support or, if the bounds differ, adjacent to it."""
            if base_support is None:
                return xp.isfinite(bound) | (bound == -inward_sign * xp.inf)
            float_info = xp.finfo(xp.result_type(bound, 1.0))
            finite_bound = xp.where(xp.isinf(bound), 0, bound)
            step = (float_info.tiny + float_info.eps * xp.abs(finite_bound)) * (lower < upper)
            bound_row = replace_response(model, row, finite_bound)
            adjacent_row = replace_response(model, row, finite_bound + inward_sign * step)
            is_possible = base_support.holds(*bound_row) | (
                base_support.holds(*adjacent_row) & (not model.discrete)
            )
            return xp.where(xp.isinf(bound), bound == -inward_sign * xp.inf, is_possible)

        return (lower <= upper) & is_valid_bound(lower, 1) & is_valid_bound(upper, -1)

    expected = "lower must not be above upper"
    if base_support:
        expected += (
            f", and each must be a possible y, an edge or infinite, where {base_support.expected}"
        )
    return Support(is_in_support, expected)
