"""The logistic function, with accurate first and second derivatives in both tails and at zero.

Each function returns a probability together with its complement, so that neither is computed by
subtracting the other from 1.
"""

import jax
import jax.numpy as jnp

from jaxml.runtime.arrays import Array, get_namespace


def compute_sigmoid_pair(logit: Array) -> tuple[Array, Array]:
    """Return p and 1 - p, where p is the sigmoid of `logit`, in the namespace of `logit`."""
    if isinstance(logit, jax.Array):
        return _compute_sigmoid_pair(logit)
    return _compute_sigmoid_pair.fun(logit)


@jax.custom_jvp
def _compute_sigmoid_pair(logit: Array) -> tuple[Array, Array]:
    xp = get_namespace(logit)
    odds = xp.exp(-xp.abs(logit))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    is_positive = logit > 0
    return xp.where(is_positive, larger, smaller), xp.where(is_positive, smaller, larger)


@_compute_sigmoid_pair.defjvp
def _compute_sigmoid_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    p, q = _compute_sigmoid_pair(*primals)
    p_tangent = p * q * tangents[0]
    return (p, q), (p_tangent, -p_tangent)


@jax.custom_jvp
def compute_log_sigmoid_pair(logit: Array) -> tuple[Array, Array]:
    """Return log p and log(1 - p), where p is the sigmoid of `logit`."""
    log_normaliser = _compute_log1p_on_unit_interval(jnp.exp(-jnp.abs(logit)))
    return jnp.minimum(logit, 0) - log_normaliser, -jnp.maximum(logit, 0) - log_normaliser


@compute_log_sigmoid_pair.defjvp
def _compute_log_sigmoid_pair_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    p, q = _compute_sigmoid_pair(*primals)
    return compute_log_sigmoid_pair(*primals), (q * tangents[0], -p * tangents[0])


def _compute_log1p_on_unit_interval(x: Array) -> Array:
    """Return log(1 + x) for x in [0, 1], to machine precision, as 2 atanh(x / (2 + x)).

    On a CPU, this series is faster than XLA's `log1p`.
    """
    ratio = x / (2 + x)
    square = ratio * ratio
    series = 2 / 33
    for power in range(31, 1, -2):
        series = series * square + 2 / power
    # The first term, 2 * ratio, equals x - ratio * x, whose larger part is exact.
    return x - ratio * (x - square * series)
