"""Small tail probabilities from a log-density, for a distribution that has only a plain CDF.

`1 - cdf` has an absolute error of one machine epsilon, and so may `cdf` itself, which is often
computed as 1 minus the other tail. A small tail is therefore summed or integrated instead.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.models.branches import only_if
from jaxml.runtime.arrays import Array

# The exp-sinh rule for the positive half-line, which suits exponential and power-law decay alike.
_GRID_STEP = 1 / 16
_GRID = np.arange(-56, 65) * _GRID_STEP
_NODES = np.exp(math.pi / 2 * np.sinh(_GRID))
_LOG_WEIGHTS = np.log(_GRID_STEP * math.pi / 2 * np.cosh(_GRID) * _NODES)

# Each of these is a power of the machine epsilon, with its float64 value in the comment.
_INTEGRATION_THRESHOLD_POWER = 1 / 3  # 6e-6: a smaller tail is integrated
_ZERO_THRESHOLD_POWER = 0.6  # 4e-10: a smaller tail that cannot be integrated counts as 0
_COARSE_RULE_TOLERANCE_POWER = 1 / 3  # 6e-6: the full rule's error is about the square of this
_NEGLIGIBLE_TERM_POWER = 0.7  # 1e-11: the largest relative size of the last term


class Tail(NamedTuple):
    """One tail of a scalar distribution.

    Attributes:
        sign: 1 for P(Y > y), or -1 for P(Y <= y).
        is_discrete: Whether the distribution is on the integers.
        compute_probability: Maps `(params, y)` to the tail, with an absolute rounding error.
        compute_log_prob: Maps `(params, y)` to the log-density.
        compute_log_prob_value: The same function, for uses that need no derivative in `params`.
        compute_bound: Maps `(params)` to the end of the support on this side; it may be infinite.
    """

    sign: int
    is_discrete: bool
    compute_probability: Callable[[Any, Array], Array]
    compute_log_prob: Callable[[Any, Array], Array]
    compute_log_prob_value: Callable[[Any, Array], Array]
    compute_bound: Callable[[Any], Array]


def compute_log_tail(tail: Tail, params: Any, y: Array) -> Array:
    """Return the logarithm of `tail` at `y`, or -inf if it is too small to have correct digits."""
    epsilon = float(jnp.finfo(y.dtype).eps)
    constants = jax.lax.stop_gradient((params, y))
    probability = tail.compute_probability(*constants)
    scale = _estimate_decay_length(tail, *constants)
    points, log_weights = _build_nodes(tail, *constants, scale)
    log_terms = log_weights + jax.vmap(tail.compute_log_prob_value, (None, 0))(constants[0], points)
    # A density may overflow to NaN at the remotest nodes. `_is_sum_accurate` rejects the sum if the
    # terms before those are not negligible.
    log_total = jax.nn.logsumexp(jnp.where(jnp.isnan(log_terms), -jnp.inf, log_terms))
    is_integrated = (
        (probability < epsilon**_INTEGRATION_THRESHOLD_POWER)
        & (jnp.abs(jnp.exp(log_total) - probability) < epsilon**_ZERO_THRESHOLD_POWER)
        & _is_sum_accurate(jnp.exp(log_terms - log_total), tail.is_discrete)
    )
    is_direct = ~is_integrated & ~(probability < epsilon**_ZERO_THRESHOLD_POWER)
    log_direct = jnp.log(jnp.minimum(tail.compute_probability(*only_if(is_direct, (params, y))), 1))
    term_mask = is_integrated & (log_terms - log_total > 2 * math.log(epsilon))
    log_integral = _sum_terms(tail, params, y, scale, term_mask)
    return jnp.where(is_integrated, log_integral, jnp.where(is_direct, log_direct, -jnp.inf))


def _estimate_decay_length(tail: Tail, params: Any, y: Array) -> Array:
    """Return the distance over which the density changes by a factor of e, or that to the bound."""
    if tail.is_discrete:
        return jnp.ones_like(y)
    derivative = jax.grad(tail.compute_log_prob_value, 1)(params, y)
    return jnp.minimum(1 / jnp.abs(derivative), jnp.abs(tail.compute_bound(params) - y))


def _build_nodes(tail: Tail, params: Any, y: Array, scale: Array) -> tuple[Array, Array]:
    """Return the points of the tail in order of distance from `y`, and their log-weights."""
    if tail.is_discrete:
        offsets = tail.sign * jnp.arange(len(_NODES), dtype=y.dtype) + (tail.sign > 0)
        return y + offsets, jnp.zeros_like(offsets)
    distances = scale * jnp.asarray(_NODES, y.dtype)
    bound = tail.compute_bound(params)
    is_bounded = jnp.isfinite(bound)
    finite_bound = jnp.where(is_bounded, bound, y + tail.sign)
    # This maps the half-line onto the interval between `y` and a finite bound.
    stretch = 1 + jnp.where(is_bounded, distances / jnp.abs(finite_bound - y), 0)
    points = jnp.where(
        is_bounded, finite_bound + (y - finite_bound) / stretch, y + tail.sign * distances
    )
    return points, jnp.log(scale) + jnp.asarray(_LOG_WEIGHTS, y.dtype) - 2 * jnp.log(stretch)


def _is_sum_accurate(fractions: Array, is_discrete: bool) -> Array:
    """Return whether terms that are these `fractions` of their total have converged."""
    epsilon = float(jnp.finfo(fractions.dtype).eps)
    is_last_valid = ~jnp.isnan(fractions) & jnp.isnan(jnp.append(fractions[1:], jnp.nan))
    has_decayed = jnp.where(is_last_valid, fractions, 0).sum() < epsilon**_NEGLIGIBLE_TERM_POWER
    is_complete = has_decayed & ~jnp.isnan(fractions[0])
    if is_discrete:
        return is_complete
    coarse_error = jnp.abs(2 * jnp.nansum(fractions[::2]) - 1)
    return is_complete & (coarse_error < epsilon**_COARSE_RULE_TOLERANCE_POWER)


def _sum_terms(tail: Tail, params: Any, y: Array, scale: Array, term_mask: Array) -> Array:
    """Return the log of the sum of the terms in `term_mask`. The others add no NaN derivative."""
    params, y = only_if(term_mask.any(), (params, y))
    points, log_weights = _build_nodes(tail, params, y, scale)

    def compute_term(is_used: Array, point: Array, log_weight: Array) -> Array:
        log_prob = tail.compute_log_prob(*only_if(is_used, (params, point)))
        return jnp.where(is_used, log_weight + log_prob, jnp.finfo(y.dtype).min)

    return jax.nn.logsumexp(jax.vmap(compute_term)(term_mask, points, log_weights))
