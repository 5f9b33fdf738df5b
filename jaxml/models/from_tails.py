"""Quantiles and means of any distribution, from its log-CDF and log-survival function alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime.arrays import Array
from jaxml.runtime.floats import compute_bitwise_midpoint

_PANEL_INTERVAL_COUNT = 16
_MAX_TERM_COUNT = 10_000_000


class UnivariateDistribution(NamedTuple):
    """A distribution on [`low`, `high`], whose tail functions are valid on the whole real line."""

    log_cdf: Callable[[Array], Array]
    log_sf: Callable[[Array], Array]
    low: float
    high: float
    is_discrete: bool


def compute_quantile_from_tails(distribution: UnivariateDistribution, probability: Array) -> Array:
    """Return the smallest y with P(Y <= y) >= `probability`, by bisection on the bit pattern."""

    def bisect_bracket(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        y = compute_bitwise_midpoint(low, high)
        log_cdf = distribution.log_cdf(y)
        # A NaN means that y overflowed, or is below the support of a positive distribution.
        is_above_quantile = jnp.where(jnp.isnan(log_cdf), y > 0, log_cdf >= jnp.log(probability))
        return jnp.where(is_above_quantile, low, y), jnp.where(is_above_quantile, y, high)

    initial_bracket = (
        np.array(distribution.low, probability.dtype),
        np.array(distribution.high, probability.dtype),
    )
    y = jax.lax.fori_loop(0, jnp.finfo(probability.dtype).bits, bisect_bracket, initial_bracket)[1]
    return jnp.round(y) if distribution.is_discrete else y


def compute_mean_from_tails(distribution: UnivariateDistribution, dtype: Any) -> Array:
    """Return the median, plus the area under the upper tail, minus the area under the lower tail.

    The result is NaN if a tail is too heavy for its sum or integral to converge.
    """
    quartiles = jax.vmap(functools.partial(compute_quantile_from_tails, distribution))(
        jnp.array([0.25, 0.5, 0.75], dtype)
    )
    lower, median, upper = jax.lax.stop_gradient(quartiles)
    if distribution.is_discrete:
        upper_area = _sum_tail(lambda distance: distribution.log_sf(median + distance), dtype)
        lower_area = _sum_tail(lambda distance: distribution.log_cdf(median - 1 - distance), dtype)
        return median + upper_area - lower_area
    resolution = jnp.finfo(dtype).eps * jnp.abs(median)
    integrate_tail = functools.partial(
        _integrate_tail, scale=upper - lower + resolution, resolution=resolution
    )
    upper_area = integrate_tail(
        lambda distance: distribution.log_sf(median + distance), distribution.high - median
    )
    lower_area = integrate_tail(
        lambda distance: distribution.log_cdf(median - distance), median - distribution.low
    )
    return median + upper_area - lower_area


def _sum_tail(log_tail: Callable[[Array], Array], dtype: Any) -> Array:
    """Sum the decreasing `exp(log_tail(k))` over k = 0, 1, 2, ...; NaN if it does not converge."""

    def add_panel(state: Any) -> Any:
        term_count, total, _ = state
        terms = jnp.exp(
            jax.vmap(log_tail)(term_count + jnp.arange(_PANEL_INTERVAL_COUNT, dtype=dtype))
        )
        is_unconverged = terms[-1] > jnp.finfo(dtype).eps * total
        return term_count + _PANEL_INTERVAL_COUNT, total + terms.sum(), is_unconverged

    zero = jnp.zeros((), dtype)
    _, total, is_unconverged = jax.lax.while_loop(
        lambda state: state[2] & (state[0] < _MAX_TERM_COUNT), add_panel, (zero, zero, True)
    )
    return jnp.where(is_unconverged, jnp.nan, total)


def _integrate_tail(
    log_tail: Callable[[Array], Array], end: Array, scale: Array, resolution: Array
) -> Array:
    """Integrate the decreasing `exp(log_tail(x))` from 0 to `end`; NaN if it does not converge.

    `scale` is the width of the first panel, and `resolution` is the rounding error of x. A panel is
    accepted if the fine and coarse rules agree on it, and the next is then twice as wide; otherwise
    it is halved.
    """
    float_info = jnp.finfo(scale.dtype)
    nodes, fine_weights = (
        array.astype(scale.dtype) for array in _build_clenshaw_curtis_rule(_PANEL_INTERVAL_COUNT)
    )
    coarse_weights = _build_clenshaw_curtis_rule(_PANEL_INTERVAL_COUNT // 2)[1].astype(scale.dtype)
    tolerance = float_info.eps ** (2 / 3)
    max_scaled_distance = float_info.max ** (1 / 3)

    def try_panel(state: Any) -> Any:
        panel_start, width, total, _ = state
        width = jnp.minimum(width, end - panel_start)
        tail_values = jnp.exp(jax.vmap(log_tail)(panel_start + width * nodes))
        panel_area = width * (fine_weights @ tail_values)
        error_bound = tolerance * (scale + total) + resolution
        is_accepted = (
            jnp.abs(panel_area - width * (coarse_weights @ tail_values[::2])) <= error_bound
        )
        is_converged = is_accepted & (
            (width == end - panel_start)
            | (tail_values[-1] * (panel_start + width) < error_bound / 100)
        )
        panel_start = jnp.where(is_accepted, panel_start + width, panel_start)
        total = total + jnp.where(is_accepted, panel_area, 0)
        return panel_start, jnp.where(is_accepted, 2 * width, width / 2), total, is_converged

    def should_continue(state: Any) -> Array:
        panel_start, width, _, is_converged = state
        return (
            ~is_converged
            & (panel_start < max_scaled_distance * scale)
            & (width > float_info.eps * (scale + panel_start))
        )

    zero = jnp.zeros_like(scale)
    _, _, total, is_converged = jax.lax.while_loop(
        should_continue, try_panel, (zero, scale, zero, end <= 0)
    )
    return jnp.where(is_converged, total, jnp.nan)


def _build_clenshaw_curtis_rule(interval_count: int) -> tuple[Array, Array]:
    """Return nodes on [0, 1], and weights that are exact up to degree `interval_count`."""
    degrees = np.arange(interval_count + 1)
    angles = np.pi * degrees / interval_count
    integrals = [0 if degree % 2 else 1 / (1 - degree**2) for degree in degrees]
    weights = np.linalg.solve(np.cos(np.outer(degrees, angles)), integrals)
    return (1 - np.cos(angles)) / 2, weights
