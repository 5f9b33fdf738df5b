"""Laplace: f(y) = exp(-|y - mu| / scale) / (2 scale)."""

import math

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.description import Dispersion, EffectScale, ModelDescription
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import (
    compute_initial_scale,
    compute_weighted_mean,
    compute_weighted_median,
)
from jaxml.models.special.elementary import swap_pair_where
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array


def _standardise_response(params: ParameterValues, y: Array) -> Array:
    return (y - params["mu"]) / params["scale"]


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    z = _standardise_response(params, y)
    # Unlike `abs`, this has derivative 0 at z = 0, so a row equal to mu adds no gradient in mu.
    return -jnp.sign(z) * z - log(params, "scale") - math.log(2)


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    z = _standardise_response(params, y)
    log_tail = jnp.where(z > 0, -z, z) - math.log(2)
    return swap_pair_where(z > 0, log_tail, jnp.log1p(-jnp.exp(log_tail)))


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    median = compute_weighted_median(weights, y)
    return {"mu": median, "scale": compute_weighted_mean(weights, abs(y - median[..., None]))}


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    estimates = _estimate_params(weights, y)
    return {
        "mu": estimates["mu"],
        "scale": compute_initial_scale(estimates["mu"], estimates["scale"]),
    }


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return params["mu"] + params["scale"] * jax.random.laplace(key)


laplace = make_builtin_model(
    Model(
        _compute_log_prob,
        {"mu": 0.0, "scale": positive(1.0)},
        name="laplace",
        description=ModelDescription(
            scales={"mu": EffectScale.RESPONSE}, dispersion=Dispersion("scale", 1)
        ),
        columns=(Column("y"),),
        start=_compute_initial_values,
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=lambda params: params["mu"],
        regress_on="mu",
        **build_tail_fields(_compute_log_tails),
    )
)
"""The Laplace family: f(y) = exp(-abs(y - mu) / scale) / (2 scale).

- Data: `y`, of shape (rows,).
- Parameters: `mu`; and `scale`, positive.
- Regression: `mu`, with the identity link.
"""
