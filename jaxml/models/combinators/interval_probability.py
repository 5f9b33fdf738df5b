"""The log-probability of an interval, accurate for narrow intervals and far in the tails."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxml.models.branches import only_if
from jaxml.models.combinators.composition import infer_row_dtype, replace_response
from jaxml.models.model import Model
from jaxml.models.special.elementary import clip_log_probability, log1mexp
from jaxml.models.tail_probabilities import LogTailPair, saturate_log_tails
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array

# The three-point Gauss-Legendre rule on [0, 1].
_QUADRATURE_NODES = 0.5 - math.sqrt(0.15), 0.5, 0.5 + math.sqrt(0.15)
_QUADRATURE_WEIGHTS = 5 / 18, 8 / 18, 5 / 18


def compute_log_cdf_difference(lower_tails: LogTailPair, upper_tails: LogTailPair) -> Array:
    """Return log P(lower < Y <= upper), from the log-CDF and log-survival value at each bound."""
    smaller, larger = _select_smaller_tail(lower_tails, upper_tails)
    return larger + log1mexp(
        clip_log_probability(smaller - jnp.where(larger == -jnp.inf, 0, larger))
    )


def build_interval_log_prob(model: Model) -> Callable[..., Array]:
    """Return a function from `(params, row, lower, upper)` to log P(lower <= Y <= upper).

    It returns the log-density if the bounds are equal. Either bound may be infinite.
    """
    compute_log_tails = _build_tail_pair_function(model)

    def compute_log_prob(
        params: ParameterValues, row: Sequence[Array], lower: Array, upper: Array
    ) -> Array:
        def evaluate_at_points(
            function: Callable[..., Array], is_used: Array, points: Array
        ) -> Array:
            def evaluate_at_point(is_used: Array, y: Array) -> Array:
                return function(*only_if(is_used, (params, *replace_response(model, row, y))))

            return jax.vmap(evaluate_at_point)(jnp.broadcast_to(is_used, points.shape), points)

        bounds = jnp.array([lower - model.discrete, upper], infer_row_dtype(params, row))
        is_exact = lower == upper
        open_mask = _compute_open_mask(bounds, evaluate_at_points(compute_log_tails, False, bounds))
        is_below_support = open_mask & jnp.array([True, False])
        log_tails = evaluate_at_points(compute_log_tails, ~open_mask & ~is_exact, bounds)
        log_cdfs, log_sfs = saturate_log_tails(is_below_support, open_mask, log_tails)
        lower_tails, upper_tails = zip(log_cdfs, log_sfs, strict=True)
        log_prob_from_tails = compute_log_cdf_difference(lower_tails, upper_tails)
        if model.discrete:
            return jnp.where(
                is_exact,
                evaluate_at_points(model.log_prob, is_exact, bounds[1:])[0],
                log_prob_from_tails,
            )

        larger = _select_smaller_tail(lower_tails, upper_tails)[1]
        tail_fraction = jnp.exp(log_prob_from_tails - larger)
        eps = jnp.finfo(bounds.dtype).eps
        is_narrow = (tail_fraction < eps**0.2) & ~open_mask.any() & ~is_exact
        width = jnp.where(is_narrow, upper - lower, 0)
        nodes = lower + width * jnp.array(_QUADRATURE_NODES, bounds.dtype)
        log_densities = evaluate_at_points(model.log_prob, is_narrow | is_exact, nodes)
        density_ratios = jnp.exp(log_densities - log_densities[1])
        mean_density_ratio = jnp.array(_QUADRATURE_WEIGHTS, bounds.dtype) @ density_ratios
        log_prob_from_density = log_densities[1] + jnp.log(
            jnp.where(is_narrow, width * mean_density_ratio, 1)
        )
        # A small `tail_fraction` can also mean a wide gap between modes, or the interval can
        # contain a nonsmooth point. Quadrature is then inaccurate, so it is checked against the
        # tails.
        discrepancy = jnp.abs(jnp.exp(log_prob_from_density - larger) - tail_fraction)
        is_consistent = discrepancy < 1e3 * eps * (1 - larger)
        uses_density = is_exact | (is_narrow & is_consistent)
        log_prob_from_tails = compute_log_cdf_difference(
            *only_if(~uses_density, (lower_tails, upper_tails))
        )
        return jnp.where(uses_density, log_prob_from_density, log_prob_from_tails)

    return compute_log_prob


def _select_smaller_tail(lower_tails: LogTailPair, upper_tails: LogTailPair) -> LogTailPair:
    """Return the smaller and larger log-value of the smaller tail, which has full precision."""
    uses_cdf = lower_tails[0] < upper_tails[1]
    return jnp.where(uses_cdf, lower_tails[0], upper_tails[1]), jnp.where(
        uses_cdf, upper_tails[0], lower_tails[1]
    )


def _compute_open_mask(bounds: Array, log_tails: LogTailPair) -> Array:
    """Return a mask of the bounds with no mass beyond them, where derivatives may overflow."""
    log_mass_outside = jnp.stack([log_tails[0][0], log_tails[1][1]])
    return jnp.isinf(bounds) | (log_mass_outside < -(jnp.finfo(bounds.dtype).max ** (1 / 3)))


def _build_tail_pair_function(model: Model) -> Callable[..., LogTailPair]:
    """Return a function that computes both log-tails, using the complement for a missing one."""
    if log_cdf := model.log_cdf:
        log_sf = model.log_sf or (lambda *arguments: log1mexp(log_cdf(*arguments)))
        return lambda *arguments: (log_cdf(*arguments), log_sf(*arguments))
    log_sf = model.require_function("log_sf", "tails, which interval censoring needs")
    return lambda *arguments: (log1mexp(log_sf(*arguments)), log_sf(*arguments))
