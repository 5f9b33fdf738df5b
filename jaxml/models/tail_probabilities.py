"""Shared code for the log-CDFs and log-survival functions of the families.

A family computes both in one function, as a `LogTailPair`. They must be valid on the whole real
line, because a truncation limit or another mixture component may lie outside the support.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array

type LogTailPair = tuple[Array, Array]


def build_tail_fields(compute_log_tails: Callable[..., LogTailPair]) -> dict[str, Any]:
    """Return the `log_cdf` and `log_sf` arguments of `Model`."""
    return {
        "log_cdf": lambda *row: compute_log_tails(*row)[0],
        "log_sf": lambda *row: compute_log_tails(*row)[1],
    }


def build_positive_tail_fields(
    compute_log_tails: Callable[[ParameterValues, Array], LogTailPair],
) -> dict[str, Any]:
    """Return `build_tail_fields` for a `compute_log_tails` that is valid only for finite y > 0."""

    def compute_extended_tails(params: ParameterValues, y: Array) -> LogTailPair:
        is_below = y <= 0
        is_above = y == math.inf
        safe_y = jnp.where(is_below | is_above, 1, y)
        return saturate_log_tails(is_below, is_above, compute_log_tails(params, safe_y))

    return build_tail_fields(compute_extended_tails)


def build_count_tail_fields(
    compute_log_tails: Callable[[ParameterValues, Array], LogTailPair],
) -> dict[str, Any]:
    """Return `build_tail_fields` for a `compute_log_tails` valid only for integer y >= 0."""

    def compute_extended_tails(params: ParameterValues, y: Array) -> LogTailPair:
        is_below = y < 0
        is_above = y == math.inf
        safe_y = jnp.floor(jnp.where(is_below | is_above, 0, y))
        return saturate_log_tails(is_below, is_above, compute_log_tails(params, safe_y))

    return build_tail_fields(compute_extended_tails)


def saturate_log_tails(is_below: Array, is_above: Array, log_tails: LogTailPair) -> LogTailPair:
    """Return `log_tails`, with a CDF of 0 where `is_below`, and otherwise of 1 where `is_above`."""
    log_cdf, log_sf = log_tails
    return (
        jnp.where(is_below, -jnp.inf, jnp.where(is_above, 0, log_cdf)),
        jnp.where(is_below, 0, jnp.where(is_above, -jnp.inf, log_sf)),
    )


def compute_capped_log_parameter(params: ParameterValues, name: str) -> Array:
    """Return the log of a parameter such as df, capped so that a huge value replaces infinity."""
    value = log(params, name)
    return jnp.minimum(value, math.log(jnp.finfo(value.dtype).max) / 2)


def extrapolate_log_tails(
    compute_log_tails: Callable[[Array], LogTailPair], log_size: Array, scale: Array
) -> LogTailPair:
    """Return `compute_log_tails(log_size)`, extrapolated where size is far above `scale`.

    The tails must approach a limit at the rate 1 / size. For a large size, their distance to the
    limit is below rounding error, which would dominate the derivatives with respect to size. They
    are then extrapolated linearly in 1 / size from two sizes at which that distance is resolved.
    """
    # At this margin, the truncation error of the line and the rounding error of its slope are each
    # about 1e-7 of the distance to the limit.
    log_margin = -0.45 * math.log(jnp.finfo(log_size.dtype).eps)
    max_log_size = jax.lax.stop_gradient(jnp.log(scale)) + log_margin
    is_extrapolated = log_size > max_log_size
    first_log_size = jnp.where(is_extrapolated, max_log_size, log_size)
    anchor_log_sizes = jnp.stack([first_log_size, max_log_size + math.log(2)])
    anchor_tails = jax.vmap(compute_log_tails)(anchor_log_sizes)
    remaining_fraction = jnp.exp(jnp.where(is_extrapolated, max_log_size - log_size, 0))

    def extrapolate_tail(anchors: Array) -> Array:
        distance_to_limit = 2 * (anchors[1] - anchors[0])
        return jnp.where(
            is_extrapolated,
            anchors[0] + distance_to_limit - distance_to_limit * remaining_fraction,
            anchors[0],
        )

    return extrapolate_tail(anchor_tails[0]), extrapolate_tail(anchor_tails[1])
