"""The two tails of the standard normal, on the log scale."""

import math

import jax
import jax.numpy as jnp

from jaxml.models.special.elementary import HALF_LOG_2PI, swap_pair_where
from jaxml.models.special.rules import insert_fusion_barrier
from jaxml.runtime.arrays import Array

# Above this |z|, the continued fraction converges to rounding error within its term count.
_CONTINUED_FRACTION_THRESHOLD = 7.0
_CONTINUED_FRACTION_TERM_COUNT = 18


def compute_log_ndtr(z: Array) -> Array:
    """Return log P(Z <= z) for a standard normal Z."""
    return log_ndtr_pair(z)[0]


@jax.custom_jvp
def log_ndtr_pair(z: Array) -> tuple[Array, Array]:
    """Compute the logs of both tails of the standard normal, with accurate derivatives.

    Args:
        z: A floating-point scalar or array.

    Returns:
        log P(Z <= z) and log P(Z > z), each with the shape of `z`.
    """
    x, tail, hazard, _ = _compute_smaller_tail(z)
    log_tail = jnp.where(x > _CONTINUED_FRACTION_THRESHOLD, -x * x / 2 - HALF_LOG_2PI, 0)
    log_tail += jnp.log(jnp.where(x > _CONTINUED_FRACTION_THRESHOLD, 1 / hazard, tail))
    return swap_pair_where(z > 0, log_tail, jnp.log1p(-tail))


@log_ndtr_pair.defjvp
def _compute_log_ndtr_pair_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    lower_hazard, upper_hazard = _compute_hazards(*primals)
    return log_ndtr_pair(*primals), (lower_hazard * tangents[0], -upper_hazard * tangents[0])


@jax.custom_jvp
def _compute_hazards(z: Array) -> tuple[Array, Array]:
    """Return the density at `z` divided by the lower tail, and divided by the upper tail."""
    x, tail, hazard, _ = _compute_smaller_tail(z)
    return swap_pair_where(z > 0, hazard, _compute_density(x) / (1 - tail))


@_compute_hazards.defjvp
def _compute_hazards_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,) = primals
    (tangent,) = tangents
    lower_hazard, upper_hazard = _compute_hazards(z)
    excess = _compute_smaller_tail(z)[3]
    lower_excess = jnp.where(z > 0, lower_hazard + z, excess)
    upper_excess = jnp.where(z > 0, excess, upper_hazard - z)
    return (lower_hazard, upper_hazard), (
        -lower_hazard * lower_excess * tangent,
        upper_hazard * upper_excess * tangent,
    )


def _compute_density(x: Array) -> Array:
    return jnp.exp(-x * x / 2 - HALF_LOG_2PI)


@jax.jit
def _compute_smaller_tail(z: Array) -> tuple[Array, Array, Array, Array]:
    """Return x = |z|, P(Z > x), the hazard at x, and hazard - x without cancellation."""
    x = jnp.where(z > 0, z, -z)
    uses_fraction = x > _CONTINUED_FRACTION_THRESHOLD
    tail = insert_fusion_barrier(jax.lax.erfc(x / math.sqrt(2)) / 2)
    fraction_x = jnp.where(uses_fraction, x, _CONTINUED_FRACTION_THRESHOLD)
    excess = jnp.zeros_like(x)
    for k in range(_CONTINUED_FRACTION_TERM_COUNT, 0, -1):
        excess = k / (fraction_x + excess)
    hazard = jnp.where(
        uses_fraction, x + excess, _compute_density(x) / jnp.where(uses_fraction, 1, tail)
    )
    return x, tail, hazard, jnp.where(uses_fraction, excess, hazard - x)
