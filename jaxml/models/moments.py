"""Weighted statistics of a column, for initial values and closed-form estimators.

The mean, the standard deviation and the median also take NumPy arrays with a leading member axis,
for which `weights` has shape (members, rows).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime.arrays import Array, get_namespace


def compute_weighted_mean(weights: Array, values: Array) -> Array:
    """Return the weighted mean of `values` over the rows."""
    if weights.ndim == 1:
        return weights @ values / weights.sum()
    sums = weights[:, None] @ values.reshape(*weights.shape, math.prod(values.shape[2:]))
    return (sums[:, 0] / weights.sum(1, keepdims=True)).reshape(len(values), *values.shape[2:])


def compute_mean_and_sd(weights: Array, values: Array) -> tuple[Array, Array]:
    """Return the weighted mean and standard deviation of `values` over the rows.

    The values are centred on one of them first, so a large offset loses no precision and constant
    data have a standard deviation of exactly 0.
    """
    is_batch = weights.ndim == 2
    origin = values[(np.arange(len(values)), weights.argmax(1)) if is_batch else weights.argmax()]
    row_origin = origin[:, None] if is_batch else origin
    shift = compute_weighted_mean(weights, values - row_origin)
    row_shift = shift[:, None] if is_batch else shift
    variance = compute_weighted_mean(weights, (values - row_origin - row_shift) ** 2)
    return origin + shift, get_namespace(variance).sqrt(variance)


def compute_initial_scale(centre: Array, scale: Array) -> Array:
    """Return `scale` as an initial value, or `abs(centre)` or 1 if `scale` is negligible.

    The result is well above 0 even for constant data, so that diagnosis can detect its decrease.
    """
    xp = get_namespace(centre, scale)
    magnitude = xp.abs(centre)
    return xp.where(scale > 1e-12 * magnitude, scale, xp.where(magnitude > 0, magnitude, 1))


def compute_initial_mean_count(weights: Array, counts: Array) -> Array:
    """Return the weighted mean of `counts`, with a pseudo-count of 0.5 if all are 0."""
    total = weights @ counts
    return get_namespace(total).where(total > 0, total / weights.sum(), 0.5 / (weights.sum() + 1))


def compute_weighted_median(weights: Array, values: Array) -> Array:
    """Return the weighted median, or the midpoint if a whole interval of values is a median."""
    return (
        compute_weighted_quantile(weights, values, 0.5) / 2
        - compute_weighted_quantile(weights, -values, 0.5) / 2
    )


def compute_weighted_quantile(weights: Array, values: Array, probability: Array) -> Array:
    """Return the smallest value with at least `probability` of the total weight at or below it."""
    if get_namespace(weights, values, probability) is np:
        if weights.min() == weights.max() > 0:
            row_count = values.shape[-1]
            rank = np.clip(np.ceil(probability * row_count).astype(int) - 1, 0, row_count - 1)
            return np.partition(values, rank)[..., rank][()]
        return _find_sorted_quantile(weights, values, probability)
    return _bisect_quantile(*jax.lax.stop_gradient((weights, values, probability)))


def _find_sorted_quantile(weights: Array, values: Array, probability: Array) -> Array:
    """Find the quantile along the last axis by sorting."""
    order = np.argsort(values)
    # Sums of equal weights such as 0.1 must not be rounded, or a tie would depend on the rounding.
    equal_mask = (weights == weights[..., :1]).all(-1, keepdims=True) & (weights > 0)
    cumulative_weights = np.take_along_axis(np.where(equal_mask, 1, weights), order, -1).cumsum(-1)
    if weights.ndim == 1:
        rank = np.searchsorted(cumulative_weights, probability * cumulative_weights[-1])
        return values[order[rank]]
    ranks = np.count_nonzero(cumulative_weights < probability * cumulative_weights[:, -1:], axis=1)
    member_indices = np.arange(len(values))
    return values[member_indices, order[member_indices, ranks]]


@jax.jit
def _bisect_quantile(weights: Array, values: Array, probability: Array) -> Array:
    """Find the quantile by bisection, whose few dozen passes cost far less than XLA's sort."""
    target_weight = probability * weights.sum()

    def find_range(mask: Array) -> tuple[Array, Array]:
        mask &= weights > 0
        return jnp.where(mask, values, jnp.inf).min(), jnp.where(mask, values, -jnp.inf).max()

    def bisect_bracket(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low / 2 + high / 2
        below_mask = values <= jnp.where((low <= middle) & (middle < high), middle, low)
        is_in_lower_half = jnp.where(below_mask, weights, 0).sum() >= target_weight
        return find_range((below_mask == is_in_lower_half) & (low <= values) & (values <= high))

    initial_bracket = find_range(weights > 0)
    return jax.lax.while_loop(
        lambda bracket: bracket[0] < bracket[1], bisect_bracket, initial_bracket
    )[0]
