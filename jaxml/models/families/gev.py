"""Generalised extreme value: P(Y <= y) = exp(-(1 + shape (y - mu) / sigma)^(-1 / shape)).

A positive shape is heavy-tailed, 0 gives the Gumbel distribution, and a negative shape has an upper
bound.
"""

import math

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.description import EffectScale, ModelDescription
from jaxml.models.families.extreme_values import SHAPE_REGULARITY_LIMIT, get_shape_advice
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import (
    compute_initial_scale,
    compute_mean_and_sd,
    compute_weighted_quantile,
)
from jaxml.models.special.elementary import compute_log_cloglog_pair
from jaxml.models.special.ratios import (
    compute_expm1_ratio,
    compute_lgamma1m_ratio,
    compute_log1p_ratio,
)
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields, saturate_log_tails
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array, get_namespace

_GUMBEL_MEDIAN = -math.log(math.log(2))
_MAX_PLAUSIBLE_SHAPE = 3.0
"""A solver that fails above it is approaching a singularity of the likelihood at the smallest y."""


def _convert_to_gumbel(params: ParameterValues, y: Array) -> tuple[Array, Array]:
    """Return the standard Gumbel variate that matches y, and whether y is outside the support."""
    z = (y - params["mu"]) / params["sigma"]
    is_outside_support = (params["shape"] * z <= -1) | jnp.isinf(y)
    z = (jnp.where(is_outside_support, params["mu"], y) - params["mu"]) / params["sigma"]
    return z * compute_log1p_ratio(params["shape"] * z), is_outside_support


def _convert_from_gumbel(params: ParameterValues, gumbel_variate: Array) -> Array:
    return params["mu"] + params["sigma"] * gumbel_variate * compute_expm1_ratio(
        params["shape"] * gumbel_variate
    )


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    gumbel_variate, is_outside_support = _convert_to_gumbel(params, y)
    log_density = (
        -(1 + params["shape"]) * gumbel_variate - jnp.exp(-gumbel_variate) - log(params, "sigma")
    )
    return jnp.where(is_outside_support, -jnp.inf, log_density)


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    gumbel_variate, is_outside_support = _convert_to_gumbel(params, y)
    log_sf, log_cdf = compute_log_cloglog_pair(-gumbel_variate)
    return saturate_log_tails(
        is_outside_support & (y < params["mu"]), is_outside_support, (log_cdf, log_sf)
    )


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    """Start at shape 0, whose support is the real line for any mu that a regression produces."""
    xp = get_namespace(weights, y)
    median = compute_weighted_quantile(weights, y, 0.5)
    sd = compute_mean_and_sd(weights, y)[1]
    lower_range = median - xp.where(weights > 0, y, xp.inf).min()
    # Clip sigma: a heavy upper tail inflates `sd`, and the density of a y far below the median
    # would underflow.
    sigma = xp.clip(sd * math.sqrt(6) / math.pi, lower_range / 10, lower_range / 2)
    sigma = compute_initial_scale(median, xp.where(lower_range > 0, sigma, sd))
    return {"mu": median - _GUMBEL_MEDIAN * sigma, "sigma": sigma, "shape": xp.zeros_like(sigma)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return _convert_from_gumbel(params, jax.random.gumbel(key))


def _compute_mean(params: ParameterValues) -> Array:
    mean = _convert_from_gumbel(params, compute_lgamma1m_ratio(params["shape"]))
    return jnp.where(params["shape"] >= 1, jnp.inf, mean)


def _get_advice(params: ParameterValues) -> str | None:
    if not params.get("shape", 0) > _MAX_PLAUSIBLE_SHAPE:
        return get_shape_advice(params)
    return (
        "As the shape rises, the likelihood grows without limit where the lower end of the range "
        "nears the least value. Use more rows with fewer ties, or fix shape with fixed=."
    )


gev = make_builtin_model(
    Model(
        _compute_log_prob,
        {"mu": 0.0, "sigma": positive(1.0), "shape": 0.0},
        name="gev",
        description=ModelDescription(
            scales={"mu": EffectScale.RESPONSE, "shape": EffectScale.LINEAR},
            regularity_limits=(SHAPE_REGULARITY_LIMIT,),
        ),
        columns=(Column("y"),),
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="mu",
        advice=_get_advice,
        **build_tail_fields(_compute_log_tails),
    )
)
"""The generalised extreme-value family: P(Y <= y) = exp(-(1 + shape z)^(-1 / shape)).

- Data: `y`, of shape (rows,), with 1 + shape z > 0, where z = (y - mu) / sigma.
- Parameters: `mu`; `sigma`, positive; and `shape`. A positive shape is heavy-tailed, 0 gives the
  Gumbel distribution, and a negative shape has an upper bound.
- Regression: `mu`, with the identity link.
- Unavailable: `closed_form`.
"""
