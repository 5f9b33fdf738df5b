"""Gamma: f(y) = rate^shape y^(shape - 1) exp(-rate y) / Gamma(shape)."""

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.description import Dispersion, FamilyNesting, ModelDescription
from jaxml.models.families.supports import POSITIVE_SUPPORT
from jaxml.models.model import Model, Reparametrisation, make_builtin_model
from jaxml.models.moments import compute_mean_and_sd, compute_weighted_mean
from jaxml.models.special.incomplete import compute_log_gammainc_pair
from jaxml.models.special.stirling import compute_log_gamma_kernel
from jaxml.models.tail_probabilities import LogTailPair, build_positive_tail_fields
from jaxml.parameters.constraints import Positive, positive
from jaxml.parameters.linked_values import ParameterValues, log, replace_unconstrained_value
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_ratio_to_mean(params: ParameterValues, y: Array) -> Array:
    return jnp.log(y) + (log(params, "rate") - log(params, "shape"))


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    return compute_log_gamma_kernel(
        log(params, "shape"), _compute_log_ratio_to_mean(params, y)
    ) - jnp.log(y)


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    return compute_log_gammainc_pair(log(params, "shape"), _compute_log_ratio_to_mean(params, y))


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    mean = compute_weighted_mean(weights, y)
    log_y = xp.log(y)
    # The MLE solves log(shape) - digamma(shape) = log_mean_gap. `approximate_shape` is within 2% of
    # it.
    log_ratio = log_y - xp.log(mean)
    log_mean_gap = compute_weighted_mean(weights, xp.expm1(log_ratio) - log_ratio)
    has_variance = (compute_mean_and_sd(weights, log_y)[1] > 1e-12) & (log_mean_gap > 0)
    log_mean_gap = xp.where(has_variance, log_mean_gap, 1)
    approximate_shape = (
        3 - log_mean_gap + xp.sqrt((log_mean_gap - 3) ** 2 + 24 * log_mean_gap)
    ) / (12 * log_mean_gap)
    shape = xp.where(has_variance, approximate_shape, 1)
    return {"shape": shape, "rate": shape / mean}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    draw = jax.random.gamma(key, params["shape"]) / params["rate"]
    # With a small shape, a draw can underflow to 0, which is outside the support.
    return jnp.maximum(draw, jnp.finfo(draw.dtype).tiny)


def _compute_mean(params: ParameterValues) -> Array:
    return get_namespace(params["shape"], params["rate"]).divide(params["shape"], params["rate"])


def _convert_from_mean_form(params: ParameterValues) -> ParameterValues:
    log_shape = log(params, "shape")
    params_with_shape = replace_unconstrained_value({}, "shape", Positive(), log_shape)
    return replace_unconstrained_value(
        params_with_shape, "rate", Positive(), log_shape - log(params, "mean")
    )


gamma = make_builtin_model(
    Model(
        _compute_log_prob,
        {"shape": positive(1.0), "rate": positive(1.0)},
        name="gamma",
        description=ModelDescription(
            dispersion=Dispersion("shape", -1),
            nestings=(FamilyNesting("exponential", "gamma", {"shape": 1.0}),),
        ),
        columns=(Column("y"),),
        support=POSITIVE_SUPPORT,
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=_compute_mean,
        regress_on="mean",
        regress_as=Reparametrisation(
            {"mean": positive(1.0), "shape": positive(1.0)},
            to_original=_convert_from_mean_form,
            from_original=lambda params: {"mean": _compute_mean(params), "shape": params["shape"]},
        ),
        **build_positive_tail_fields(_compute_log_tails),
    )
)
"""The gamma family: f(y) = rate^shape y^(shape - 1) exp(-rate y) / Gamma(shape).

- Data: `y`, of shape (rows,), above 0.
- Parameters: `shape` and `rate`, both positive.
- Regression: `mean` = shape / rate, with the log link. The other parameter is `shape`.
- Unavailable: `closed_form`.
"""
