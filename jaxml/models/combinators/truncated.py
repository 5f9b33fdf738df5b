"""Truncation: rows whose response lies outside a range are never observed."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxml.models import from_tails
from jaxml.models.branches import only_if
from jaxml.models.combinators.censored import censored, unwrap_censored_model
from jaxml.models.combinators.composition import (
    add_support_condition,
    build_noncanonical_fields,
    check_is_model,
    infer_row_dtype,
    insert_response,
    replace_observation_fields,
    replace_response,
)
from jaxml.models.combinators.interval_probability import compute_log_cdf_difference
from jaxml.models.combinators.nonzero import compute_nonzero_mass, compute_zero_truncated_mean
from jaxml.models.description import Truncation
from jaxml.models.model import Model, cache_combinator
from jaxml.models.special.elementary import clip_log_probability, log1mexp
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields, saturate_log_tails
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array


def truncated(model: Model, low: float = -math.inf, high: float = math.inf) -> Model:
    """Return `model` conditional on `low` <= y <= `high`.

    Args:
        model: A `Model` with `log_sf` if `low` is finite, and with `log_cdf` if `high` is finite.
        low: The smallest observable value; 1 for counts that are never 0.
        high: The largest observable value.

    Returns:
        A `Model` whose samples and predictions are of the truncated response, or `model` itself if
        both limits are infinite.

    Raises:
        ValueError: If the limits are not scalars with `low < high`, or contain no value of a
            discrete model; or if `model` is not a `Model`, lacks a required tail, or has random
            effects, delayed entry, or censoring inside another combinator.
    """
    check_is_model("truncated", model)
    if jnp.ndim(low) or jnp.ndim(high):
        raise ValueError("low and high must each be one number, shared by all rows")
    if not low < high:
        raise ValueError(f"truncated needs low < high, not {low} and {high}")
    if censoring_arguments := unwrap_censored_model(model):
        # A censored value also lies within the limits, so truncation is applied before censoring.
        base_model, side = censoring_arguments
        return censored(truncated(base_model, low, high), side)
    if len(model.covariate_indices) + 1 < len(model.columns):
        raise ValueError(f"{model.name} is censored or delayed within: truncate first, then censor")
    if (low, high) == (-math.inf, math.inf):
        return model
    return _build_truncated(model, float(low), float(high))


@cache_combinator
def _build_truncated(model: Model, low: float, high: float) -> Model:
    # Express the range as lower < y <= upper, to match the definitions of the tails.
    lower = math.ceil(low) - 1.0 if model.discrete and low > -math.inf else low
    upper = float(math.floor(high)) if model.discrete and high < math.inf else high
    if lower >= upper:
        raise ValueError(f"there is no whole number from {low:g} to {high:g}")
    compute_log_mass = _build_log_mass_function(model, low > -math.inf, high < math.inf)

    # A user-defined discrete model may have negative values, but no built-in model does.
    is_zero_truncated = (lower, upper) == (0, math.inf) and model.discrete and model.is_builtin

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        if is_zero_truncated:
            return model.log_prob(params, *row) - compute_nonzero_mass(model, params, row).log_mass
        return model.log_prob(params, *row) - compute_log_mass(params, row, lower, upper)

    def compute_log_tails(params: ParameterValues, *row: Array) -> LogTailPair:
        y = jnp.floor(row[model.response]) if model.discrete else row[model.response]
        log_total = compute_log_mass(params, row, lower, upper)
        is_inside = (lower < y) & (y < upper)
        params, row, y, log_total = only_if(is_inside, (params, row, y, log_total))

        def compute_log_fraction(start: Array, end: Array) -> Array:
            return clip_log_probability(compute_log_mass(params, row, start, end) - log_total)

        log_cdf = (
            compute_log_fraction(lower, y)
            if upper < math.inf
            else log1mexp(compute_log_fraction(y, upper))
        )
        log_sf = (
            compute_log_fraction(y, upper)
            if lower > -math.inf
            else log1mexp(compute_log_fraction(lower, y))
        )
        return saturate_log_tails(y <= lower, y >= upper, (log_cdf, log_sf))

    def build_distribution(
        params: ParameterValues, covariates: Sequence[Array]
    ) -> from_tails.UnivariateDistribution:
        def compute_tails_at(y: Array) -> LogTailPair:
            return compute_log_tails(params, *insert_response(model, covariates, y))

        return from_tails.UnivariateDistribution(
            lambda y: compute_tails_at(y)[0],
            lambda y: compute_tails_at(y)[1],
            lower,
            upper,
            model.discrete,
        )

    def draw_response(key: Array, params: ParameterValues, *covariates: Array) -> Array:
        dtype = infer_row_dtype(params, covariates)
        probability = jax.random.uniform(key, (), dtype, jnp.finfo(dtype).eps)
        draw = from_tails.compute_quantile_from_tails(
            build_distribution(params, covariates), probability
        )
        return draw.astype(int) if model.discrete else draw

    def compute_mean(params: ParameterValues, *covariates: Array) -> Array:
        if is_zero_truncated and model.mean:
            nonzero = compute_nonzero_mass(model, params, insert_response(model, covariates, 0))
            return compute_zero_truncated_mean(nonzero, model.mean(params, *covariates))
        return from_tails.compute_mean_from_tails(
            build_distribution(params, covariates), infer_row_dtype(params, covariates)
        )

    def is_within_limits(*row: Array) -> Array:
        return (low <= row[model.response]) & (row[model.response] <= high)

    expected = f"{model.columns[model.response].name} must be from {low:g} to {high:g}"
    limits = Truncation(lower + 1, upper) if model.discrete else Truncation(low, high)
    limits = limits.compute_intersection(model.description.observation.truncation)
    return dataclasses.replace(
        add_support_condition(model, is_within_limits, expected),
        log_prob=compute_log_prob,
        name=f"{model.name} truncated to [{low:g}, {high:g}]",
        description=replace_observation_fields(model, truncation=limits),
        sampler=draw_response,
        mean=compute_mean,
        **build_tail_fields(compute_log_tails),
        **build_noncanonical_fields(model),
    )


def _build_log_mass_function(model: Model, has_low: bool, has_high: bool) -> Callable[..., Array]:
    """Return a function from `(params, row, start, end)` to log P(start < Y <= end).

    It reads `start` only if `has_low`, and `end` only if `has_high`.
    """

    def build_tail_function(name: str, purpose: str) -> Callable[..., Array]:
        function = model.require_function(name, purpose)
        return lambda params, row, y: function(
            params, *replace_response(model, row, jnp.asarray(y, infer_row_dtype(params, row)))
        )

    if has_low:
        log_sf = build_tail_function("log_sf", "log-survival function, which a lower limit needs")
    if has_high:
        log_cdf = build_tail_function("log_cdf", "log-CDF, which an upper limit needs")
    if not has_high:
        return lambda params, row, start, end: log_sf(params, row, start)
    if not has_low:
        return lambda params, row, start, end: log_cdf(params, row, end)

    def compute_log_mass(
        params: ParameterValues, row: Sequence[Array], start: Array, end: Array
    ) -> Array:
        bounds = jnp.array([start, end], infer_row_dtype(params, row))
        log_cdfs, log_sfs = (
            jax.vmap(function, (None, None, 0))(params, row, bounds)
            for function in (log_cdf, log_sf)
        )
        return compute_log_cdf_difference(*zip(log_cdfs, log_sfs, strict=True))

    return compute_log_mass
