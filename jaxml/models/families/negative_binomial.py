"""Negative binomial: counts with mean mu and variance mu + mu^2 / size."""

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.families.count_samplers import draw_poisson_count
from jaxml.models.families.supports import COUNT_SUPPORT
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_initial_mean_count, compute_mean_and_sd
from jaxml.models.special.counts import compute_poisson_log_pmf_primal
from jaxml.models.special.elementary import compute_expm1mx_from_expm1
from jaxml.models.special.incomplete import compute_log_betainc_pair
from jaxml.models.special.rules import (
    SecondOrderExpansion,
    define_custom_derivatives,
    insert_fusion_barrier,
)
from jaxml.models.special.stirling import compute_stirling_expansion
from jaxml.models.tail_probabilities import (
    LogTailPair,
    build_count_tail_fields,
    compute_capped_log_parameter,
    extrapolate_log_tails,
)
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.parameters.logistic import compute_log_sigmoid_pair, compute_sigmoid_pair
from jaxml.runtime.arrays import Array, get_namespace


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    return _compute_log_pmf(log(params, "mu"), compute_capped_log_parameter(params, "size"), y)


@define_custom_derivatives
def _compute_log_pmf(log_mu: Array, log_size: Array, y: Array) -> SecondOrderExpansion:
    """Return the log of a Poisson probability times factors that tend to 1 as size grows."""
    size = jnp.exp(log_size)
    p, q = compute_sigmoid_pair(log_size - log_mu)
    inverse_total = 1 / (size + y)
    count_fraction = y * inverse_total
    size_fraction = size * inverse_total
    log_total_ratio = jnp.log1p(y / size)
    # The factor (size + y) / (size + mu) moves the Poisson mean from mu towards y.
    log_shrinkage = insert_fusion_barrier(
        log_total_ratio + compute_log_sigmoid_pair(log_size - log_mu)[0]
    )
    score = y * p - size * q
    posterior_mean = (size + y) * q
    size_half_deviance = size * compute_expm1mx_from_expm1(log_shrinkage, score / size)
    error_change, derivative_change, second_derivative_change = (
        jnp.where(y > 0, after - before, 0)
        for after, before in zip(
            compute_stirling_expansion(size + y), compute_stirling_expansion(size), strict=True
        )
    )
    value = (
        compute_poisson_log_pmf_primal(y, posterior_mean, log_mu + log_shrinkage)
        - size_half_deviance
        - log_total_ratio / 2
        + error_change
    )
    size_gradient = size * derivative_change - size_half_deviance
    size_hessian = (
        size_gradient
        + score * (score * inverse_total)
        - count_fraction * size_fraction / 2
        + size * (size * second_derivative_change)
    )
    gradient = [score, size_gradient + count_fraction / 2]
    hessian = [[-p * posterior_mean, q * score], [q * score, size_hessian]]
    return value, gradient, hessian


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    def compute_tails_at_size(log_size: Array) -> LogTailPair:
        return compute_log_betainc_pair(log_size, jnp.log1p(y), log_size - log(params, "mu"))

    return extrapolate_log_tails(
        compute_tails_at_size, compute_capped_log_parameter(params, "size"), 1 + y + params["mu"]
    )


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    mu = compute_initial_mean_count(weights, y)
    overdispersion = compute_mean_and_sd(weights, y)[1] ** 2 / mu - 1
    return {"mu": mu, "size": xp.maximum(mu / xp.maximum(overdispersion, 0.1), 0.05)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    gamma_key, poisson_key = jax.random.split(key)
    size = jnp.exp(compute_capped_log_parameter(params, "size"))
    return draw_poisson_count(
        poisson_key, params["mu"] * (jax.random.gamma(gamma_key, size) / size)
    )


negative_binomial = make_builtin_model(
    Model(
        _compute_log_prob,
        {"mu": positive(1.0), "size": positive(1.0)},
        name="negative_binomial",
        columns=(Column("y"),),
        support=COUNT_SUPPORT,
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=lambda params: params["mu"],
        discrete=True,
        regress_on="mu",
        **build_count_tail_fields(_compute_log_tails),
    )
)
"""The negative binomial family, with mean mu and variance mu + mu^2 / size.

- Data: `y`, of shape (rows,), with non-negative integers.
- Parameters: `mu` and `size`, both positive.
- Regression: `mu`, with the log link.
- Unavailable: `closed_form`.
"""
