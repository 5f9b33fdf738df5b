"""Both tails of the regularised incomplete gamma and beta functions, on the log scale.

Each density is log-concave in log x or logit x. The tail that excludes the mode is the density at x
times a well-conditioned integral. Unlike that of a series or continued fraction, the cost of this
integral does not grow with the shape parameters. The other tail is the complement.
"""

import math

import jax
import jax.numpy as jnp

from jaxml.models.special.elementary import log1mexp, swap_pair_where
from jaxml.models.special.quadrature import integrate_half_line
from jaxml.models.special.stirling import compute_log_beta_kernel, compute_log_gamma_kernel
from jaxml.parameters.logistic import compute_log_sigmoid_pair, compute_sigmoid_pair
from jaxml.runtime.arrays import Array

# Beyond this shift in the logit, the beta log-density is linear to within rounding error.
_LINEAR_LOGIT_SHIFT = 40.0

_MIN_SHAPE_EPS_POWER = 0.48
"""For a first shape below `eps` to this power, the log of the lower tail is proportional to that
shape, to within less than the error of computing it directly."""


@jax.jit
def compute_log_gammainc_pair(log_a: Array, log_ratio: Array) -> tuple[Array, Array]:
    """Return log P(a, x) and log Q(a, x) for scalars, where `log_ratio` is log(x / a)."""
    x = jnp.exp(log_a + log_ratio)
    is_upper_tail = x > jnp.exp(log_a) + 1
    log_shape_shift = _compute_log_shape_shift(is_upper_tail, log_a)
    log_a = log_a + log_shape_shift
    log_ratio = log_ratio - log_shape_shift
    a = jnp.exp(log_a)
    step = _compute_step(is_upper_tail, gradient=x - a, curvature=x)
    integral = jnp.abs(step) * integrate_half_line(_evaluate_gamma_integrand, step, a, x)
    log_tail = compute_log_gamma_kernel(log_a, log_ratio) + jnp.log(integral)
    return _build_tail_pair(is_upper_tail, log_tail * jnp.exp(-log_shape_shift))


@jax.jit
def compute_log_betainc_pair(log_a: Array, log_b: Array, logit: Array) -> tuple[Array, Array]:
    """Return log I_x(a, b) and log(1 - I_x(a, b)) for scalars, where `logit` is logit(x)."""
    # Putting the smaller shape first minimises the magnitude of the integrand's terms.
    is_mirrored = log_a > log_b
    log_a, log_b = swap_pair_where(is_mirrored, log_a, log_b)
    logit = jnp.where(is_mirrored, -logit, logit)
    b = jnp.exp(log_b)
    x, one_minus_x = compute_sigmoid_pair(logit)
    is_upper_tail = x * (b + 1) > one_minus_x * (jnp.exp(log_a) + 1)
    # If both shapes are tiny, neither tail is, so the shift depends on a / b for b < 1.
    log_shape_shift = _compute_log_shape_shift(is_upper_tail, log_a - jnp.minimum(log_b, 0))
    log_a = log_a + log_shape_shift
    a = jnp.exp(log_a)
    step = _compute_step(
        is_upper_tail, gradient=x * b - one_minus_x * a, curvature=(a + b) * x * one_minus_x
    )
    integral = jnp.abs(step) * integrate_half_line(_evaluate_beta_integrand, step, a, b, x)
    log_kernel = compute_log_beta_kernel(log_a, log_b, *compute_log_sigmoid_pair(logit))
    return _build_tail_pair(
        is_upper_tail ^ is_mirrored, (log_kernel + jnp.log(integral)) * jnp.exp(-log_shape_shift)
    )


def _compute_log_shape_shift(is_upper_tail: Array, log_shape: Array) -> Array:
    """Return the amount to add to the log of a tiny shape, whose lower tail would round to 1."""
    min_log_shape = _MIN_SHAPE_EPS_POWER * math.log(jnp.finfo(log_shape.dtype).eps)
    return jnp.where(is_upper_tail | (log_shape > min_log_shape), 0, min_log_shape - log_shape)


def _compute_step(is_upper_tail: Array, gradient: Array, curvature: Array) -> Array:
    """Return a signed distance over which the log-density changes by about 1."""
    return jax.lax.stop_gradient(
        jnp.where(is_upper_tail, 1, -1) / (1 + jnp.abs(gradient) + jnp.sqrt(curvature))
    )


def _evaluate_gamma_integrand(scaled_shift: Array, step: Array, a: Array, x: Array) -> Array:
    shift = scaled_shift * step
    return jnp.exp(a * shift - x * jnp.expm1(shift))


def _evaluate_beta_integrand(
    scaled_shift: Array, step: Array, a: Array, b: Array, x: Array
) -> Array:
    shift = scaled_shift * step
    capped_shift = jnp.minimum(shift, _LINEAR_LOGIT_SHIFT)
    return jnp.exp(
        a * capped_shift
        - (a + b) * jnp.log1p(x * jnp.expm1(capped_shift))
        - b * (shift - capped_shift)
    )


def _build_tail_pair(is_upper_tail: Array, log_tail: Array) -> tuple[Array, Array]:
    log_tail = jnp.minimum(log_tail, -jnp.finfo(log_tail.dtype).tiny)
    return swap_pair_where(is_upper_tail, log_tail, log1mexp(log_tail))
