"""Lognormal: log y is Gaussian, with mean mu and standard deviation sigma."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.description import Dispersion, EffectScale, ModelDescription
from jaxml.models.families.supports import POSITIVE_SUPPORT
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_initial_scale, compute_mean_and_sd
from jaxml.models.special.elementary import HALF_LOG_2PI
from jaxml.models.special.normal import log_ndtr_pair
from jaxml.models.tail_probabilities import LogTailPair, build_positive_tail_fields
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array, get_namespace


def _standardise_response(params: ParameterValues, y: Array) -> Array:
    return (jnp.log(y) - params["mu"]) / params["sigma"]


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    return (
        -0.5 * _standardise_response(params, y) ** 2
        - log(params, "sigma")
        - jnp.log(y)
        - HALF_LOG_2PI
    )


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    return log_ndtr_pair(_standardise_response(params, y))


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    mean, sd = compute_mean_and_sd(weights, get_namespace(y).log(y))
    return {"mu": mean, "sigma": compute_initial_scale(mean, sd)}


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    mean, sd = compute_mean_and_sd(weights, np.log(y))
    return {"mu": mean, "sigma": sd}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    return jnp.exp(params["mu"] + params["sigma"] * jax.random.normal(key))


lognormal = make_builtin_model(
    Model(
        _compute_log_prob,
        {"mu": 0.0, "sigma": positive(1.0)},
        name="lognormal",
        description=ModelDescription(
            scales={"mu": EffectScale.LOG}, dispersion=Dispersion("sigma", 2)
        ),
        columns=(Column("y"),),
        support=POSITIVE_SUPPORT,
        start=_compute_initial_values,
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=lambda params: jnp.exp(params["mu"] + params["sigma"] ** 2 / 2),
        regress_on="mu",
        **build_positive_tail_fields(_compute_log_tails),
    )
)
"""The lognormal family: log y is normal, with mean mu and standard deviation sigma.

- Data: `y`, of shape (rows,), above 0.
- Parameters: `mu`; and `sigma`, positive.
- Regression: `mu`, with the identity link.
"""
