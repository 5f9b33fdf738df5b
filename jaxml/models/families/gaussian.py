"""Gaussian: f(y) = exp(-(y - mu)^2 / (2 sigma^2)) / (sigma sqrt(2 pi))."""

import math

import jax

from jaxml.data.columns import Column
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.description import Dispersion, EffectScale, FamilyNesting, ModelDescription
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_initial_scale, compute_mean_and_sd
from jaxml.models.special.elementary import HALF_LOG_2PI
from jaxml.models.special.normal import log_ndtr_pair
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array


def _standardise_response(params: ParameterValues, y: Array) -> Array:
    return (y - params["mu"]) / params["sigma"]


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    return -0.5 * _standardise_response(params, y) ** 2 - log(params, "sigma") - HALF_LOG_2PI


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    return log_ndtr_pair(_standardise_response(params, y))


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    mean, sd = compute_mean_and_sd(weights, y)
    return {"mu": mean, "sigma": compute_initial_scale(mean, sd)}


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    mean, sd = compute_mean_and_sd(weights, y)
    return {"mu": mean, "sigma": sd}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return params["mu"] + params["sigma"] * jax.random.normal(key)


gaussian = make_builtin_model(
    Model(
        _compute_log_prob,
        {"mu": 0.0, "sigma": positive(1.0)},
        name="gaussian",
        description=ModelDescription(
            scales={"mu": EffectScale.RESPONSE},
            dispersion=Dispersion("sigma", 2),
            nestings=(FamilyNesting("gaussian", "student_t", {"df": math.inf}),),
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
"""The normal family, with mean mu and standard deviation sigma.

- Data: `y`, of shape (rows,).
- Parameters: `mu`; and `sigma`, positive.
- Regression: `mu`, with the identity link.
"""
