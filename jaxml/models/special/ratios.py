"""Ratios that are 0 / 0 at x = 0, with accurate derivatives of any order there."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.models.special.elementary import evaluate_polynomial
from jaxml.models.special.rules import (
    SecondOrderExpansion,
    define_custom_derivatives,
    insert_fusion_barrier,
)
from jaxml.runtime.arrays import Array

# Riemann's zeta function at 2, 3, and so on.
_ZETA = (
    *(1.6449340668482264, 1.2020569031595942, 1.0823232337111381, 1.03692775514337),
    *(1.0173430619844492, 1.008349277381923, 1.0040773561979444, 1.0020083928260821),
)

_LOG1P_SERIES_RADIUS = 0.2
_LOG1P_DERIVATIVE_SERIES = [
    [(-1) ** k * math.perm(k, order) / (k + 1) for k in range(order, order + 28)]
    for order in range(3)
]


@define_custom_derivatives
def compute_log1p_ratio(x: Array) -> SecondOrderExpansion:
    """Return log(1 + x) / x."""
    uses_series = jnp.abs(x) < _LOG1P_SERIES_RADIUS
    series_x = jnp.where(uses_series, x, 0)
    safe_x = jnp.where(uses_series, _LOG1P_SERIES_RADIUS, x)
    inverse = 1 / (1 + safe_x)
    ratio = jnp.log1p(safe_x) / safe_x
    slope = (inverse - ratio) / safe_x
    curvature = -(inverse**2 + 2 * slope) / safe_x
    value, derivative, second_derivative = (
        insert_fusion_barrier(jnp.where(uses_series, evaluate_polynomial(series, series_x), direct))
        for series, direct in zip(_LOG1P_DERIVATIVE_SERIES, (ratio, slope, curvature), strict=True)
    )
    return value, [derivative], [[second_derivative]]


def compute_expm1_ratio(x: Array) -> Array:
    """Return (exp(x) - 1) / x."""
    coefficients = [1 / math.factorial(k) for k in range(1, 15)]
    return _evaluate_ratio(jnp.expm1, lambda x: evaluate_polynomial(coefficients, x), 0.25, x)


def compute_lgamma1m_ratio(x: Array) -> Array:
    """Return log(Gamma(1 - x)) / x."""
    coefficients = [np.euler_gamma, *(zeta / k for k, zeta in enumerate(_ZETA, 2))]
    return _evaluate_ratio(
        lambda x: jax.lax.lgamma(1 - x), lambda x: evaluate_polynomial(coefficients, x), 0.02, x
    )


def _evaluate_ratio(
    numerator: Callable[[Array], Array], series: Callable[[Array], Array], radius: float, x: Array
) -> Array:
    """Return `series(x)` where |x| < `radius`, and `numerator(x) / x` elsewhere."""
    uses_series = jnp.abs(x) < radius
    safe_x = jnp.where(uses_series, radius, x)
    return jnp.where(uses_series, series(jnp.where(uses_series, x, 0)), numerator(safe_x) / safe_x)
