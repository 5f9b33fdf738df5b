"""The distribution of a count conditional on Y > 0, accurate even as P(Y > 0) tends to 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxml.models.combinators.composition import (
    compute_masked_log_prob,
    infer_row_dtype,
    insert_response,
    replace_response,
)
from jaxml.models.model import Model
from jaxml.models.special.elementary import compute_log_add_exp, compute_log_cloglog_pair
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.logistic import compute_sigmoid_pair
from jaxml.runtime.arrays import Array

_MIN_REJECTION_ACCEPTANCE = 0.2
_MAX_INVERSION_COUNT = 10_000_000
_ROUNDING_EPS_MULTIPLE = 4


class NonzeroMass(NamedTuple):
    """The probability mass that a model of counts puts above 0.

    Attributes:
        log_mass: log P(Y > 0), or NaN if it is lost to rounding.
        is_rare: Whether the mass above 2 is negligible, so that `log_mass` is log(P(1) + P(2)).
        log_odds_two_to_one: log(P(2) / P(1)), which is used if `is_rare`.
        is_point_mass_at_one: Whether P(Y > 0) is exactly 0 although 1 is in the support, as at a
            rate of 0. The conditional distribution is then a point mass at 1.
    """

    log_mass: Array
    is_rare: Array
    log_odds_two_to_one: Array
    is_point_mass_at_one: Array


def compute_nonzero_mass(
    model: Model, params: ParameterValues, row: Sequence[Array]
) -> NonzeroMass:
    """Compute P(Y > 0) at the covariates of `row`.

    As P(0) tends to 1, 1 - P(0) rounds to 0, while log(P(1) + P(2)) stays accurate. `model.log_sf`
    would too, but it evaluates an integral for every row, and some models have none.
    """
    dtype = infer_row_dtype(params, row)
    eps = jnp.finfo(dtype).eps
    rows = [replace_response(model, row, jnp.asarray(count, dtype)) for count in range(3)]
    log_zero, log_one, log_two = (
        compute_masked_log_prob(model, params, *count_row) for count_row in rows
    )
    prob_above_two = -jnp.expm1(log_zero) - jnp.exp(log_one) - jnp.exp(log_two)
    is_rare = (prob_above_two <= _ROUNDING_EPS_MULTIPLE * eps) & (
        log_two <= log_one + jnp.log(eps) / 2
    )
    hazard = jnp.where(is_rare, 1, jnp.where(log_zero < 0, -log_zero, jnp.nan))
    # Unlike `log1mexp`, this keeps the second derivative accurate as P(0) tends to 1.
    log_complement = compute_log_cloglog_pair(jnp.log(hazard))[0]
    is_possible = model.support is None or model.support.holds(*rows[1])
    return NonzeroMass(
        log_mass=jnp.where(is_rare, compute_log_add_exp(log_one, log_two), log_complement),
        is_rare=is_rare,
        log_odds_two_to_one=jnp.where(log_two == -jnp.inf, -jnp.inf, log_two - log_one),
        is_point_mass_at_one=is_rare & (log_one == -jnp.inf) & is_possible,
    )


def compute_zero_truncated_mean(nonzero: NonzeroMass, mean: Array) -> Array:
    """Return `mean` / P(Y > 0), using its limit where both tend to 0."""
    is_possible = nonzero.is_point_mass_at_one | (nonzero.log_mass > -jnp.inf)
    rare_mean = is_possible * (1 + compute_sigmoid_pair(nonzero.log_odds_two_to_one)[0])
    general_mean = mean * jnp.exp(-jnp.where(nonzero.is_rare, 0, nonzero.log_mass))
    return jnp.where(nonzero.is_rare, rare_mean, general_mean)


def draw_zero_truncated_count(
    model: Model, key: Array, params: ParameterValues, covariates: Sequence[Array]
) -> Array:
    """Draw a count above 0 by rejection, or by inverting the CDF if P(Y > 0) is small."""
    nonzero = compute_nonzero_mass(model, params, insert_response(model, covariates, 0))
    nonzero_prob = jnp.exp(nonzero.log_mass)
    sampler = model.require_function("sampler", "sampler")
    uses_rejection = nonzero_prob > _MIN_REJECTION_ACCEPTANCE
    uses_inversion = ~uses_rejection & (nonzero.log_mass > -jnp.inf)

    def draw_again(state: Any) -> Any:
        key, subkey = jax.random.split(state[0])
        return key, jnp.asarray(sampler(subkey, params, *covariates))

    def advance_count(state: Any) -> Any:
        count = state[0] + 1
        remaining_prob = state[1]
        log_prob = compute_masked_log_prob(
            model, params, *insert_response(model, covariates, count)
        )
        return count, remaining_prob - jnp.exp(log_prob - nonzero.log_mass)

    key, subkey = jax.random.split(key)
    _, rejection_draw = jax.lax.while_loop(
        lambda state: uses_rejection & (state[1] == 0), draw_again, draw_again((key,))
    )
    inversion_draw, _ = jax.lax.while_loop(
        lambda state: uses_inversion & (state[1] > 0) & (state[0] < _MAX_INVERSION_COUNT),
        advance_count,
        (jnp.zeros_like(nonzero_prob), 1 - jax.random.uniform(subkey, dtype=nonzero_prob.dtype)),
    )
    inversion_draw = (inversion_draw + nonzero.is_point_mass_at_one).astype(rejection_draw.dtype)
    return jnp.where(uses_rejection, rejection_draw, inversion_draw)
