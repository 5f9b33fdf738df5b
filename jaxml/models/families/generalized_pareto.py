"""Generalised Pareto, for excesses over a threshold: P(Y > y) = (1 + shape y / sigma)^(-1 / shape).

A positive shape is heavy-tailed, 0 gives the exponential distribution, and a negative shape has an
upper bound.
"""

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.description import EffectScale, FamilyNesting, ModelDescription
from jaxml.models.families.extreme_values import SHAPE_REGULARITY_LIMIT, get_shape_advice
from jaxml.models.families.supports import NONNEGATIVE_SUPPORT
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_weighted_mean
from jaxml.models.special.elementary import compute_log_cloglog_pair
from jaxml.models.special.ratios import compute_expm1_ratio, compute_log1p_ratio
from jaxml.models.tail_probabilities import (
    LogTailPair,
    build_positive_tail_fields,
    saturate_log_tails,
)
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array, get_namespace


def _compute_hazard_factor(params: ParameterValues, y: Array) -> tuple[Array, Array]:
    """Return the cumulative hazard divided by y / sigma, and whether y is above the support."""
    scaled_y = params["shape"] * (jnp.where(jnp.isinf(y), 0, y) / params["sigma"])
    is_outside_support = (scaled_y <= -1) | jnp.isinf(y)
    return compute_log1p_ratio(jnp.where(is_outside_support, 0, scaled_y)), is_outside_support


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    hazard_factor, is_outside_support = _compute_hazard_factor(params, y)
    hazard = y / params["sigma"] * hazard_factor
    return jnp.where(
        is_outside_support, -jnp.inf, -(1 + params["shape"]) * hazard - log(params, "sigma")
    )


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    hazard_factor, is_outside_support = _compute_hazard_factor(params, y)
    y = jnp.where(is_outside_support, 1, y)
    hazard = y / params["sigma"] * hazard_factor
    log_hazard = jnp.log(y) - log(params, "sigma") + jnp.log(hazard_factor)
    return saturate_log_tails(
        False, is_outside_support, (compute_log_cloglog_pair(log_hazard)[0], -hazard)
    )


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    """Start at shape 0, which has no upper bound for any sigma that a regression produces."""
    xp = get_namespace(weights, y)
    mean = compute_weighted_mean(weights, y)
    return {"sigma": xp.where(mean > 0, mean, 1), "shape": xp.zeros_like(mean)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    hazard = jax.random.exponential(key)
    return params["sigma"] * hazard * compute_expm1_ratio(params["shape"] * hazard)


def _compute_mean(params: ParameterValues) -> Array:
    return jnp.divide(params["sigma"], jnp.maximum(1 - params["shape"], 0))


generalized_pareto = make_builtin_model(
    Model(
        _compute_log_prob,
        {"sigma": positive(1.0), "shape": 0.0},
        name="generalized_pareto",
        description=ModelDescription(
            scales={"shape": EffectScale.LINEAR},
            regularity_limits=(SHAPE_REGULARITY_LIMIT,),
            nestings=(
                FamilyNesting(
                    "exponential",
                    "generalized_pareto",
                    {"shape": 0.0},
                    outer_parameter_names={"mean": "sigma"},
                ),
            ),
        ),
        columns=(Column("y"),),
        support=NONNEGATIVE_SUPPORT,
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="sigma",
        advice=get_shape_advice,
        **build_positive_tail_fields(_compute_log_tails),
    )
)
"""The generalised Pareto family: P(Y > y) = (1 + shape y / sigma)^(-1 / shape).

- Data: `y`, of shape (rows,): non-negative excesses over a threshold, with 1 + shape y / sigma > 0.
- Parameters: `sigma`, positive; and `shape`. A positive shape is heavy-tailed, 0 gives the
  exponential distribution, and a negative shape has an upper bound.
- Regression: `sigma`, with the log link.
- Unavailable: `closed_form`.
"""
