"""Weibull: P(Y > y) = exp(-(y / scale)^shape)."""

import math

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.description import FamilyNesting, ModelDescription
from jaxml.models.families.supports import POSITIVE_SUPPORT
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_mean_and_sd, compute_weighted_mean
from jaxml.models.special.elementary import compute_log_cloglog_pair
from jaxml.models.tail_probabilities import LogTailPair, build_positive_tail_fields
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_hazard(params: ParameterValues, y: Array) -> Array:
    return params["shape"] * (jnp.log(y) - log(params, "scale"))


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    log_hazard = _compute_log_hazard(params, y)
    return log(params, "shape") - jnp.log(y) + log_hazard - jnp.exp(log_hazard)


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    return compute_log_cloglog_pair(_compute_log_hazard(params, y))


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    log_y_mean, log_y_sd = compute_mean_and_sd(weights, xp.log(y))
    shape = math.pi / math.sqrt(6) / xp.where(log_y_sd > 1e-12, log_y_sd, 1)
    # The maximum-likelihood scale for that shape, at which no row's hazard can overflow.
    log_powers = xp.where(weights > 0, shape * (xp.log(y) - log_y_mean), -xp.inf)
    log_mean_power = log_powers.max() + xp.log(
        compute_weighted_mean(weights, xp.exp(log_powers - log_powers.max()))
    )
    return {"shape": shape, "scale": xp.exp(log_y_mean + log_mean_power / shape)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return params["scale"] * jax.random.exponential(key) ** (1 / params["shape"])


def _compute_mean(params: ParameterValues) -> Array:
    return params["scale"] * jnp.exp(jax.lax.lgamma(1 + 1 / params["shape"]))


weibull = make_builtin_model(
    Model(
        _compute_log_prob,
        {"shape": positive(1.0), "scale": positive(1.0)},
        name="weibull",
        description=ModelDescription(
            nestings=(
                FamilyNesting(
                    "exponential",
                    "weibull",
                    {"shape": 1.0},
                    outer_parameter_names={"mean": "scale"},
                ),
            )
        ),
        columns=(Column("y"),),
        support=POSITIVE_SUPPORT,
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="scale",
        **build_positive_tail_fields(_compute_log_tails),
    )
)
"""The Weibull family: P(Y > y) = exp(-(y / scale)^shape).

- Data: `y`, of shape (rows,), above 0.
- Parameters: `shape` and `scale`, both positive.
- Regression: `scale`, with the log link.
- Unavailable: `closed_form`.
"""
