"""Exponential: f(y) = rate exp(-rate y)."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.families.supports import NONNEGATIVE_SUPPORT
from jaxml.models.model import Model, Reparametrisation, make_builtin_model
from jaxml.models.moments import compute_weighted_mean
from jaxml.models.special.elementary import compute_log_cloglog_pair
from jaxml.models.tail_probabilities import LogTailPair, build_positive_tail_fields
from jaxml.parameters.constraints import Positive, positive
from jaxml.parameters.linked_values import ParameterValues, log, replace_unconstrained_value
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    return log(params, "rate") - params["rate"] * y


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    return compute_log_cloglog_pair(log(params, "rate") + jnp.log(y))[0], -params["rate"] * y


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    mean = compute_weighted_mean(weights, y)
    return {"rate": 1 / xp.where(mean > 0, mean, 1)}


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    mean = compute_weighted_mean(weights, y)
    with np.errstate(divide="ignore"):
        return {"rate": 1 / np.abs(mean)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return jax.random.exponential(key) / params["rate"]


def _compute_mean(params: ParameterValues) -> Array:
    return get_namespace(params["rate"]).divide(1, params["rate"])


exponential = make_builtin_model(
    Model(
        _compute_log_prob,
        {"rate": positive(1.0)},
        name="exponential",
        columns=(Column("y"),),
        support=NONNEGATIVE_SUPPORT,
        start=_compute_initial_values,
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="mean",
        regress_as=Reparametrisation(
            {"mean": positive(1.0)},
            to_original=lambda params: replace_unconstrained_value(
                {}, "rate", Positive(), -log(params, "mean")
            ),
            from_original=lambda params: {"mean": _compute_mean(params)},
        ),
        **build_positive_tail_fields(_compute_log_tails),
    )
)
"""The exponential distribution: f(y) = rate exp(-rate y).

- Data: `y`, of shape (rows,), non-negative.
- Parameters: `rate`, positive.
- Regression: `mean` = 1 / rate, with the log link.
"""
