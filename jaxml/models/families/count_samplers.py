"""Samplers of counts."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxml.models.special.counts import compute_poisson_log_pmf
from jaxml.runtime.arrays import Array

# `jax.random.poisson` tests its proposals in float32, which biases its draws at large rates.
_LARGE_RATE = 100.0


def draw_poisson_count(key: Array, rate: Array) -> Array:
    large_rate_draw = _draw_by_transformed_rejection(key, jnp.fmax(rate, _LARGE_RATE))
    small_rate_draw = jax.random.poisson(key, jnp.minimum(rate, _LARGE_RATE))
    return jnp.where(rate > _LARGE_RATE, large_rate_draw.astype(int), small_rate_draw)


def _draw_by_transformed_rejection(key: Array, rate: Array) -> Array:
    """Draw a Poisson count by Hörmann's PTRS method, for `rate` >= 10."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    envelope_scale = 1.1239 + 1.1328 / (b - 3.4)

    def draw_proposal(state: Any) -> Any:
        key, subkey = jax.random.split(state[0])
        u, v = jax.random.uniform(subkey, (2,), rate.dtype)
        margin = 0.5 - jnp.abs(u - 0.5)
        count = jnp.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
        log_threshold = jnp.log(v * envelope_scale / (a / margin**2 + b))
        is_rejected = (count < 0) | (
            log_threshold > compute_poisson_log_pmf(count, rate, jnp.log(rate))
        )
        return key, count, is_rejected

    return jax.lax.while_loop(lambda state: state[2], draw_proposal, (key, rate, True))[1]
