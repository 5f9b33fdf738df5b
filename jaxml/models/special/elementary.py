"""Combinations of exponentials and logarithms whose direct formulas suffer from cancellation."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxml.models.special.rules import SecondOrderExpansion, define_custom_derivatives
from jaxml.parameters.logistic import compute_log_sigmoid_pair
from jaxml.runtime.arrays import Array

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# The coefficient of h^(2k) in log((1 - exp(-h)) / h).
_CLOGLOG_SERIES = ((1, 1 / 24), (2, -1 / 2880), (3, 1 / 181440))


def evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule. `coefficients` starts with the constant term."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def compute_expm1mx_from_expm1(x: Array, expm1: Array) -> Array:
    """Return exp(x) - 1 - x, given `expm1` = exp(x) - 1, which is not read for `x` near 0."""
    uses_series = jnp.abs(x) < 0.05
    series_x = jnp.where(uses_series, x, 0)
    series = series_x**2 * evaluate_polynomial(
        [1 / math.factorial(k) for k in range(2, 10)], series_x
    )
    return jnp.where(uses_series, series, expm1 - x)


@define_custom_derivatives
def compute_expm1mx(x: Array) -> SecondOrderExpansion:
    """Return exp(x) - 1 - x."""
    expm1 = jnp.expm1(x)
    return compute_expm1mx_from_expm1(x, expm1), [expm1], [[jnp.exp(x)]]


@jax.custom_jvp
def log1mexp(x: Array) -> Array:
    """Compute log(1 - exp(x)), the log of a probability's complement, without cancellation.

    Args:
        x: Log-probabilities, at most 0.

    Returns:
        An array of the same shape, which is -inf where `x` is 0 and NaN where it is positive.
    """
    return jnp.where(x > -math.log(2), jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(x)))


log1mexp.defjvps(lambda tangent, value, x: -jnp.exp(x - value) * tangent)


def clip_log_probability(log_probability: Array) -> Array:
    """Clip a log-probability that rounding has raised above 0.

    Unlike `jnp.minimum`, this has a derivative of 1, not 1/2, at exactly 0.
    """
    return jnp.where(log_probability > 0, 0, log_probability)


def compute_log_add_exp(first: Array, second: Array) -> Array:
    """Return log(exp(first) + exp(second)), with accurate second derivatives in a tiny term."""
    larger, smaller = swap_pair_where(first < second, first, second)
    return larger - compute_log_sigmoid_pair(jnp.where(larger == -jnp.inf, 0, larger - smaller))[0]


def compute_log_sum_exp(terms: Array) -> Array:
    """Return log-sum-exp over the first axis: -inf with zero derivatives if all terms are -inf."""
    maximum = jax.lax.stop_gradient(terms.max(0))
    is_empty = maximum == -jnp.inf
    total = jnp.exp(terms - jnp.where(is_empty, 0, maximum)).sum(0)
    return maximum + jnp.log(jnp.where(is_empty, 1, total))


def compute_log_cloglog_pair(log_hazard: Array) -> tuple[Array, Array]:
    """Return log(1 - exp(-h)) and log(exp(-h)), for the cumulative hazard h = exp(`log_hazard`)."""
    return _compute_log_cloglog_cdf(log_hazard), -jnp.exp(log_hazard)


@define_custom_derivatives
def _compute_log_cloglog_cdf(log_hazard: Array) -> SecondOrderExpansion:
    uses_series = log_hazard < -3
    hazard = jnp.exp(jnp.minimum(log_hazard, 7))
    # exp(-h) underflows to 0 by h = e^7, and the cap prevents 0 * inf in the derivatives.
    survival = jnp.exp(-jnp.where(uses_series, 1, hazard))
    derivative = hazard * survival / (1 - survival)
    series_value, series_derivative, series_second_derivative = (
        evaluate_polynomial(
            [0, *(coefficient * (2 * k) ** order for k, coefficient in _CLOGLOG_SERIES)], hazard**2
        )
        - hazard / 2
        for order in range(3)
    )
    return (
        jnp.where(uses_series, log_hazard + series_value, jnp.log1p(-survival)),
        [jnp.where(uses_series, 1 + series_derivative, derivative)],
        [
            [
                jnp.where(
                    uses_series, series_second_derivative, derivative * (1 - hazard - derivative)
                )
            ]
        ],
    )


def swap_pair_where(should_swap: Array, first: Array, second: Array) -> tuple[Array, Array]:
    return jnp.where(should_swap, second, first), jnp.where(should_swap, first, second)
