"""Student's t: f(y) is proportional to (1 + z^2 / df)^(-(df + 1) / 2), z = (y - mu) / sigma."""

import math

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column
from jaxml.models.description import Dispersion, EffectScale, ModelDescription
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_initial_scale, compute_weighted_quantile
from jaxml.models.special.elementary import (
    HALF_LOG_2PI,
    compute_expm1mx_from_expm1,
    swap_pair_where,
)
from jaxml.models.special.incomplete import compute_log_betainc_pair
from jaxml.models.special.rules import SecondOrderExpansion, define_custom_derivatives
from jaxml.models.special.stirling import compute_log_gamma_half_ratio
from jaxml.models.tail_probabilities import (
    LogTailPair,
    build_tail_fields,
    compute_capped_log_parameter,
    extrapolate_log_tails,
)
from jaxml.parameters.constraints import positive
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime.arrays import Array, get_namespace

_INITIAL_DF = 5.0
_UPPER_QUARTILE_AT_INITIAL_DF = 0.727


def _standardise_response(params: ParameterValues, y: Array) -> Array:
    return (y - params["mu"]) / params["sigma"]


def _compute_log_density_at_mode(log_df: Array) -> Array:
    return compute_log_gamma_half_ratio(log_df - math.log(2)) - HALF_LOG_2PI


@define_custom_derivatives
def _compute_log_kernel(log_df: Array, z: Array) -> SecondOrderExpansion:
    """Return -(df + 1) log(1 + z^2 / df) / 2, with no cancellation in derivatives at large df."""
    df = jnp.exp(log_df)
    inverse_df = jnp.exp(-log_df)
    ratio = z * z * inverse_df
    log1p_ratio = jnp.log1p(ratio)
    weight = 1 / (1 + ratio)
    weighted_ratio = ratio * weight
    weighted_z = z * weight
    df_term = df * compute_expm1mx_from_expm1(-log1p_ratio, -weighted_ratio)
    mixed_derivative = weighted_z * (inverse_df * weight - weighted_ratio)
    return (
        -(df + 1) * log1p_ratio / 2,
        [(weighted_ratio - df_term) / 2, -(1 + inverse_df) * weighted_z],
        [
            [(weighted_ratio * (z * weighted_z - weight) - df_term) / 2, mixed_derivative],
            [mixed_derivative, (1 + inverse_df) * weight * (weighted_ratio - weight)],
        ],
    )


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    log_df = compute_capped_log_parameter(params, "df")
    return (
        _compute_log_density_at_mode(log_df)
        - log(params, "sigma")
        + _compute_log_kernel(log_df, _standardise_response(params, y))
    )


def _compute_log_tails(params: ParameterValues, y: Array) -> LogTailPair:
    log_df = compute_capped_log_parameter(params, "df")
    z = _standardise_response(params, y)
    # The incomplete beta takes log z^2, so a short series supplies the derivatives near z = 0.
    series_term = z**2 * (1 + jnp.exp(-log_df))
    uses_series = series_term < math.sqrt(jnp.finfo(series_term.dtype).eps)
    signed_central_mass = (
        2
        * jnp.exp(_compute_log_density_at_mode(log_df))
        * jnp.where(uses_series, z * (1 - series_term / 6), 0)
    )
    log_z_squared = 2 * jnp.log(jnp.abs(jnp.where(uses_series, 1, z)))

    def compute_two_sided_tails(log_df: Array) -> LogTailPair:
        log_half = jnp.full_like(log_df, -math.log(2))
        return compute_log_betainc_pair(log_df + log_half, log_half, log_df - log_z_squared)

    log_tail = extrapolate_log_tails(compute_two_sided_tails, log_df, 1 + z**2)[0] - math.log(2)
    log_cdf, log_sf = swap_pair_where(z > 0, log_tail, jnp.log1p(-jnp.exp(log_tail)))
    return (
        jnp.where(uses_series, jnp.log1p(signed_central_mass) - math.log(2), log_cdf),
        jnp.where(uses_series, jnp.log1p(-signed_central_mass) - math.log(2), log_sf),
    )


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    xp = get_namespace(weights, y)
    median = compute_weighted_quantile(weights, y, 0.5)
    distance = xp.abs(y - median)
    # Rows equal to the median are excluded, because more than half of the rows may be.
    untied_weights = xp.where(distance > 0, weights, 0)
    scale = xp.where(
        untied_weights.any(),
        compute_weighted_quantile(untied_weights, distance, 0.5) / _UPPER_QUARTILE_AT_INITIAL_DF,
        0,
    )
    df = xp.full_like(median, _INITIAL_DF)
    return {"df": df, "mu": median, "sigma": compute_initial_scale(median, scale)}


def _draw_response(key: Array, params: ParameterValues) -> Array:
    df = jnp.exp(compute_capped_log_parameter(params, "df"))
    return params["mu"] + params["sigma"] * jax.random.t(key, df)


student_t = make_builtin_model(
    Model(
        _compute_log_prob,
        {"df": positive(_INITIAL_DF), "mu": 0.0, "sigma": positive(1.0)},
        name="student_t",
        description=ModelDescription(
            scales={"mu": EffectScale.RESPONSE}, dispersion=Dispersion("sigma", 2)
        ),
        columns=(Column("y"),),
        start=_compute_initial_values,
        sampler=_draw_response,
        mean=lambda params: jnp.where(params["df"] > 1, params["mu"], jnp.nan),
        regress_on="mu",
        **build_tail_fields(_compute_log_tails),
    )
)
"""Student's t family, with df degrees of freedom, location mu and scale sigma.

- Data: `y`, of shape (rows,).
- Parameters: `df`, positive; `mu`; and `sigma`, positive. The mean is NaN for df <= 1.
- Regression: `mu`, with the identity link.
- Unavailable: `closed_form`.
"""
