"""Log-logistic: P(Y > y) = 1 / (1 + (y / scale)^shape)."""

import math

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.families.supports import POSITIVE_SUPPORT
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_mean_and_sd
from jaxml.models.tail_probabilities import LogTailPair, build_positive_tail_fields
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.parameters.logistic import compute_log_sigmoid_pair
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    return compute_log_sigmoid_pair(params["shape"] * (jnp.log(y) - log(params, "scale")))


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    log_cdf, log_sf = _compute_log_tails(params, y)
    return log(params, "shape") - jnp.log(y) + log_cdf + log_sf


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    log_y_mean, log_y_sd = compute_mean_and_sd(weights, xp.log(y))
    shape = math.pi / math.sqrt(3) / xp.where(log_y_sd > 1e-12, log_y_sd, 1)
    return {"shape": shape, "scale": xp.exp(log_y_mean)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return params["scale"] * jnp.exp(jax.random.logistic(key) / params["shape"])


def _compute_mean(params: ParameterValues) -> Array:
    return jnp.where(params["shape"] <= 1, jnp.inf, params["scale"] / jnp.sinc(1 / params["shape"]))


loglogistic = make_builtin_model(
    Model(
        _compute_log_prob,
        {"shape": positive(1.0), "scale": positive(1.0)},
        name="loglogistic",
        columns=(Column("y"),),
        support=POSITIVE_SUPPORT,
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="scale",
        **build_positive_tail_fields(_compute_log_tails),
    )
)
"""The log-logistic family: P(Y > y) = 1 / (1 + (y / scale)^shape).

- Data: `y`, of shape (rows,), above 0.
- Parameters: `shape` and `scale`, both positive. The mean is infinite for shape <= 1.
- Regression: `scale`, with the log link.
- Unavailable: `closed_form`.
"""
