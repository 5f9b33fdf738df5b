"""Poisson: P(y) = rate^y exp(-rate) / y!."""

import math

import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.branches import only_if
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.description import FamilyNesting, ModelDescription
from jaxml.models.families.count_samplers import draw_poisson_count
from jaxml.models.families.supports import COUNT_SUPPORT
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_initial_mean_count, compute_weighted_mean
from jaxml.models.special.counts import compute_poisson_log_pmf
from jaxml.models.special.incomplete import compute_log_gammainc_pair
from jaxml.models.tail_probabilities import LogTailPair, build_count_tail_fields
from jaxml.parameters.constraints import Positive, positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    return compute_poisson_log_pmf(y, params["rate"], log(only_if(y > 0, params), "rate"))


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    log_y_plus_one = jnp.log1p(y)
    log_sf, log_cdf = compute_log_gammainc_pair(
        log_y_plus_one, log(params, "rate") - log_y_plus_one
    )
    return log_cdf, log_sf


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    return {"rate": compute_initial_mean_count(weights, y)}


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    return {"rate": compute_weighted_mean(weights, y)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return draw_poisson_count(key, params["rate"])


poisson = make_builtin_model(
    Model(
        _compute_log_prob,
        {"rate": positive(1.0)},
        name="poisson",
        description=ModelDescription(
            nestings=(
                FamilyNesting(
                    "poisson",
                    "negative_binomial",
                    {"size": math.inf},
                    outer_parameter_names={"rate": "mu"},
                ),
            )
        ),
        columns=(Column("y"),),
        support=COUNT_SUPPORT,
        start=_compute_initial_values,
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=lambda params: params["rate"],
        discrete=True,
        regress_on="rate",
        canonical_link=Positive(),
        **build_count_tail_fields(_compute_log_tails),
    )
)
"""The Poisson family: P(y) = rate^y exp(-rate) / y!.

- Data: `y`, of shape (rows,), with non-negative integers.
- Parameters: `rate`, positive.
- Regression: `rate`, with the log link.
"""
