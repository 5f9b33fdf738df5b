"""The log-gamma function, expressed through the error of Stirling's formula.

The large terms of a density cancel analytically against those of Stirling's formula. Only the small
remainder is computed, so there is no cancellation in floating point for any shape or count.
"""

import math

import jax.numpy as jnp

from jaxml.models.special.elementary import (
    HALF_LOG_2PI,
    compute_expm1mx,
    compute_expm1mx_from_expm1,
    evaluate_polynomial,
)
from jaxml.models.special.rules import (
    SecondOrderExpansion,
    define_custom_derivatives,
    insert_fusion_barrier,
)
from jaxml.parameters.logistic import compute_log_sigmoid_pair, compute_sigmoid_pair
from jaxml.runtime.arrays import Array

# B(2k) / (2k (2k - 1)), the coefficient of x^(1 - 2k). The series is accurate to rounding error
# from x = 8. A smaller x is shifted up by the recurrence Gamma(x + 1) = x Gamma(x).
_STIRLING_SERIES = (
    1 / 12,
    -1 / 360,
    1 / 1260,
    -1 / 1680,
    1 / 1188,
    -691 / 360360,
    1 / 156,
    -3617 / 122400,
)
_DERIVATIVE_SERIES = [
    [
        (-1) ** order * math.perm(2 * k + order, order) * term
        for k, term in enumerate(_STIRLING_SERIES)
    ]
    for order in range(3)
]
_HALF_RATIO_DERIVATIVE_SERIES = [
    [(0.5 ** (2 * k + 1) - 2) * term for k, term in enumerate(series)]
    for series in _DERIVATIVE_SERIES
]
_RECURRENCE_SHIFT = 8
_SMALL_INTEGER_ERRORS = [
    math.lgamma(k) - (k - 0.5) * math.log(k) + k - HALF_LOG_2PI for k in range(1, _RECURRENCE_SHIFT)
]


def _evaluate_stirling_series(x: Array) -> Array:
    inverse = 1 / x
    return inverse * evaluate_polynomial(_STIRLING_SERIES, inverse**2)


def compute_stirling_expansion(x: Array) -> tuple[Array, Array, Array]:
    """Return `compute_stirling_error(x)` and its first and second derivatives."""
    uses_recurrence = x < _RECURRENCE_SHIFT
    recurrence_x = jnp.where(uses_recurrence, x, 1)
    inverse = 1 / jnp.where(uses_recurrence, x + _RECURRENCE_SHIFT, x)
    inverse_squared = inverse * inverse
    log_ratio = jnp.log((recurrence_x + _RECURRENCE_SHIFT) / recurrence_x)
    factors = [recurrence_x + k for k in range(1, _RECURRENCE_SHIFT)]
    corrections = (
        (recurrence_x + 0.5) * log_ratio
        - jnp.log(math.prod(factors) * inverse ** (_RECURRENCE_SHIFT - 1))
        - _RECURRENCE_SHIFT,
        log_ratio - inverse / 2 - 0.5 / recurrence_x - sum(1 / factor for factor in factors),
        inverse
        + inverse_squared / 2
        + (0.5 - recurrence_x) / recurrence_x**2
        + sum(1 / factor**2 for factor in factors),
    )
    error, derivative, second_derivative = (
        inverse ** (order + 1) * evaluate_polynomial(series, inverse_squared)
        + jnp.where(uses_recurrence, correction, 0)
        for order, (series, correction) in enumerate(
            zip(_DERIVATIVE_SERIES, corrections, strict=True)
        )
    )
    return (
        insert_fusion_barrier(error),
        insert_fusion_barrier(derivative),
        insert_fusion_barrier(second_derivative),
    )


@define_custom_derivatives
def compute_stirling_error(x: Array) -> SecondOrderExpansion:
    """Return log Gamma(x) - (x - 1/2) log x + x - log(2 pi) / 2."""
    error, derivative, second_derivative = compute_stirling_expansion(x)
    return error, [derivative], [[second_derivative]]


def compute_integer_stirling_error(count: Array) -> Array:
    """Return `compute_stirling_error(count)` for an integer `count` >= 1, without logarithms."""
    error = _evaluate_stirling_series(count)
    for k, tabulated_error in enumerate(_SMALL_INTEGER_ERRORS, 1):
        error = jnp.where(count == k, tabulated_error, error)
    return error


@define_custom_derivatives
def compute_log_gamma_half_ratio(log_x: Array) -> SecondOrderExpansion:
    """Return log(Gamma(x + 1/2) / (Gamma(x) sqrt(x))), which increases to 0 as x grows."""
    x = jnp.exp(log_x)
    uses_recurrence = x < _RECURRENCE_SHIFT
    recurrence_x = jnp.where(uses_recurrence, x, 1)
    shifted_x = jnp.where(uses_recurrence, x + _RECURRENCE_SHIFT, x)
    inverse = 1 / shifted_x
    value, derivative, second_derivative = (
        inverse * evaluate_polynomial(series, inverse * inverse)
        for series in _HALF_RATIO_DERIVATIVE_SERIES
    )
    # Each recurrence step down from `shifted_x` divides the ratio by 1 + 1 / (2 (x + k)).
    factor_pairs = [(recurrence_x + k, recurrence_x + (k + 0.5)) for k in range(_RECURRENCE_SHIFT)]
    x_ratio = x * inverse
    low_product, high_product = (math.prod(factors) for factors in zip(*factor_pairs, strict=True))
    first_order_sum = recurrence_x * sum(0.5 / (low * high) for low, high in factor_pairs)
    second_order_sum = recurrence_x**2 * sum(
        (low + 0.25) / (low * high) ** 2 for low, high in factor_pairs
    )
    corrections = (
        jnp.log(low_product / high_product * jnp.sqrt(shifted_x / recurrence_x)),
        first_order_sum + (x_ratio - 1) / 2,
        first_order_sum - second_order_sum + x_ratio * (1 - x_ratio) / 2,
    )
    series_terms = (
        value,
        x_ratio * derivative,
        x_ratio * (derivative + x_ratio * second_derivative),
    )
    value, derivative, second_derivative = (
        insert_fusion_barrier(term + jnp.where(uses_recurrence, correction, 0))
        for term, correction in zip(series_terms, corrections, strict=True)
    )
    return value, [derivative], [[second_derivative]]


def compute_log_gamma_kernel(log_a: Array, log_ratio: Array) -> Array:
    """Return log(x^a exp(-x) / Gamma(a)), where `log_ratio` is log(x / a)."""
    a = jnp.exp(log_a)
    return log_a / 2 - HALF_LOG_2PI - compute_stirling_error(a) - a * compute_expm1mx(log_ratio)


def compute_log_beta_kernel(
    log_a: Array, log_b: Array, log_x: Array, log_one_minus_x: Array
) -> Array:
    """Return log(x^a (1 - x)^b / B(a, b))."""
    return _compute_log_beta_kernel(log_a, log_b, log_a - log_b, log_x, log_one_minus_x)


@define_custom_derivatives
def _compute_log_beta_kernel(
    log_a: Array, log_b: Array, logit: Array, log_x: Array, log_one_minus_x: Array
) -> SecondOrderExpansion:
    """Expand `compute_log_beta_kernel`, where `logit` is that of the mean p = a / (a + b).

    `logit` is a separate argument so that no large terms cancel in the derivatives as a and b grow
    together. `mean_a` is (a + b) x, and `mean_b` is (a + b) (1 - x).
    """
    a = jnp.exp(log_a)
    b = jnp.exp(log_b)
    p, q = compute_sigmoid_pair(logit)
    log_p, log_q = compute_log_sigmoid_pair(logit)
    log_ratio_a = insert_fusion_barrier(log_x - log_p)
    log_ratio_b = insert_fusion_barrier(log_one_minus_x - log_q)
    expm1_a = jnp.expm1(log_ratio_a)
    expm1_b = jnp.expm1(log_ratio_b)
    half_deviance_a = a * compute_expm1mx_from_expm1(log_ratio_a, expm1_a)
    half_deviance_b = b * compute_expm1mx_from_expm1(log_ratio_b, expm1_b)
    residual_a = a * expm1_a
    residual_b = b * expm1_b
    mean_a = jnp.exp(log_a + log_ratio_a)
    mean_b = jnp.exp(log_b + log_ratio_b)
    sum_error, sum_derivative, sum_second_derivative = compute_stirling_expansion(a + b)
    a_error, a_derivative, a_second_derivative = compute_stirling_expansion(a)
    b_error, b_derivative, b_second_derivative = compute_stirling_expansion(b)
    maximum = (log_a + log_q) / 2 - HALF_LOG_2PI + (sum_error - a_error - b_error)
    gradient_a = a * (sum_derivative - a_derivative) - half_deviance_a
    gradient_b = b * (sum_derivative - b_derivative) - half_deviance_b
    hessian_aa = gradient_a + a * (a * (sum_second_derivative - a_second_derivative))
    hessian_bb = gradient_b + b * (b * (sum_second_derivative - b_second_derivative))
    hessian_ab = a * (b * sum_second_derivative)
    hessian_logit = -p * q * (0.5 + residual_a + residual_b) - q * q * mean_a - p * p * mean_b
    return (
        maximum - half_deviance_a - half_deviance_b,
        [
            gradient_a + 0.5,
            gradient_b,
            q * residual_a - p * residual_b - p / 2,
            -residual_a,
            -residual_b,
        ],
        [
            [hessian_aa, hessian_ab, q * residual_a, -residual_a, 0],
            [hessian_ab, hessian_bb, -p * residual_b, 0, -residual_b],
            [q * residual_a, -p * residual_b, hessian_logit, q * mean_a, -p * mean_b],
            [-residual_a, 0, q * mean_a, -mean_a, 0],
            [0, -residual_b, -p * mean_b, 0, -mean_b],
        ],
    )
