"""Beta: f(y) = y^(a - 1) (1 - y)^(b - 1) / B(a, b)."""

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.model import Model, Reparametrisation, Support, make_builtin_model
from jaxml.models.moments import compute_mean_and_sd, compute_weighted_mean
from jaxml.models.special.incomplete import compute_log_betainc_pair
from jaxml.models.special.stirling import compute_log_beta_kernel
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields, saturate_log_tails
from jaxml.parameters.constraints import Positive, positive, unit
from jaxml.parameters.linked_values import (
    ParameterValues,
    log,
    log_pair,
    replace_unconstrained_value,
)
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    log_y = jnp.log(y)
    log_one_minus_y = jnp.log1p(-y)
    log_kernel = compute_log_beta_kernel(log(params, "a"), log(params, "b"), log_y, log_one_minus_y)
    return log_kernel - log_y - log_one_minus_y


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    safe_y = jnp.where(_is_in_support(y), y, 0.5)
    logit = jnp.log(safe_y) - jnp.log1p(-safe_y)
    return saturate_log_tails(
        y <= 0, y >= 1, compute_log_betainc_pair(log(params, "a"), log(params, "b"), logit)
    )


def _is_in_support(y: Array) -> Array:
    return (y > 0) & (y < 1)


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    mean, sd = compute_mean_and_sd(weights, y)
    one_minus_mean = compute_weighted_mean(weights, 1 - y)
    has_variance = sd > 1e-12 * mean
    sd = xp.where(has_variance, sd, 1)
    moment_precision = xp.maximum((mean / sd) * (one_minus_mean / sd) - 1, 0.1)
    precision = xp.where(has_variance, moment_precision, 1 / xp.minimum(mean, one_minus_mean))
    return {"a": mean * precision, "b": one_minus_mean * precision}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    draw = jax.random.beta(key, params["a"], params["b"])
    # With small shapes, a draw can round to 0 or 1, which are outside the support.
    float_info = jnp.finfo(draw.dtype)
    return jnp.clip(draw, float_info.tiny, 1 - float_info.epsneg)


def _compute_mean(params: ParameterValues) -> Array:
    return params["a"] / (params["a"] + params["b"])


def _convert_from_mean_form(params: ParameterValues) -> ParameterValues:
    log_mean, log_one_minus_mean = log_pair(params, "mean")
    log_precision = log(params, "precision")
    params_with_a = replace_unconstrained_value({}, "a", Positive(), log_precision + log_mean)
    return replace_unconstrained_value(
        params_with_a, "b", Positive(), log_precision + log_one_minus_mean
    )


def _convert_to_mean_form(params: ParameterValues) -> ParameterValues:
    return {"mean": _compute_mean(params), "precision": params["a"] + params["b"]}


beta = make_builtin_model(
    Model(
        _compute_log_prob,
        {"a": positive(1.0), "b": positive(1.0)},
        name="beta",
        columns=(Column("y"),),
        support=Support(_is_in_support, "y must be strictly between 0 and 1"),
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="mean",
        regress_as=Reparametrisation(
            {"mean": unit(0.5), "precision": positive(2.0)},
            _convert_from_mean_form,
            _convert_to_mean_form,
        ),
        **build_tail_fields(_compute_log_tails),
    )
)
"""The beta family: f(y) = y^(a - 1) (1 - y)^(b - 1) / B(a, b).

- Data: `y`, of shape (rows,), strictly between 0 and 1.
- Parameters: `a` and `b`, both positive.
- Regression: `mean` = a / (a + b), with the logit link. The other parameter is `precision` = a + b.
- Unavailable: `closed_form`.
"""
