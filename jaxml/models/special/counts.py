"""Poisson and binomial log-probabilities that stay accurate at large counts.

`count * log(mean) - mean - log(count!)` has cheap, exact derivatives, but its value suffers from
cancellation. The value is therefore computed from Stirling's form, and the derivatives from the
direct expression.
"""

import jax
import jax.numpy as jnp

from jaxml.models.special.elementary import (
    HALF_LOG_2PI,
    compute_expm1mx,
    compute_expm1mx_from_expm1,
)
from jaxml.models.special.stirling import compute_integer_stirling_error
from jaxml.runtime.arrays import Array


def compute_poisson_log_pmf(count: Array, mean: Array, log_mean: Array) -> Array:
    """Return log P(Y = `count`), differentiable in `mean` and `log_mean`."""
    value = compute_poisson_log_pmf_primal(*jax.lax.stop_gradient((count, mean, log_mean)))
    return _attach_kernel_derivatives(value, _multiply_log(count, log_mean) - mean)


def compute_poisson_log_pmf_primal(count: Array, mean: Array, log_mean: Array) -> Array:
    """Return log P(Y = `count`) from Stirling's form, for callers that supply the derivatives."""
    safe_count = jnp.maximum(count, 1)
    log_count = jnp.log(safe_count)
    half_deviance = safe_count * compute_expm1mx_from_expm1(
        log_mean - log_count, mean / safe_count - 1
    )
    stirling_error = compute_integer_stirling_error(safe_count)
    log_pmf = -half_deviance - stirling_error - log_count / 2 - HALF_LOG_2PI
    return jnp.where(count > 0, log_pmf, -mean)


def compute_binomial_log_pmf(
    successes: Array, failures: Array, log_p: Array, log_q: Array
) -> Array:
    """Return the binomial log-probability, where `log_q` is log(1 - p)."""
    kernel = _multiply_log(successes, log_p) + _multiply_log(failures, log_q)
    a = jnp.maximum(successes, 1)
    b = jnp.maximum(failures, 1)
    log_a_fraction = -jnp.log1p(b / a)
    log_b_fraction = -jnp.log1p(a / b)
    log_p, log_q = jax.lax.stop_gradient((log_p, log_q))
    half_deviance = a * compute_expm1mx(log_p - log_a_fraction) + b * compute_expm1mx(
        log_q - log_b_fraction
    )
    stirling_errors = (
        compute_integer_stirling_error(a + b)
        - compute_integer_stirling_error(a)
        - compute_integer_stirling_error(b)
    )
    value = stirling_errors - half_deviance - (jnp.log(a) + log_b_fraction) / 2 - HALF_LOG_2PI
    return _attach_kernel_derivatives(
        jnp.where((successes > 0) & (failures > 0), value, kernel), kernel
    )


def _multiply_log(count: Array, logarithm: Array) -> Array:
    """Return `count * logarithm`, with 0 * log(0) defined as 0."""
    return count * jnp.where(count > 0, logarithm, 0)


@jax.custom_jvp
def _attach_kernel_derivatives(value: Array, kernel: Array) -> Array:
    """Return `value` with the derivatives of `kernel`, from which it differs by a constant."""
    return value


_attach_kernel_derivatives.defjvps(None, lambda tangent, *_: tangent)
