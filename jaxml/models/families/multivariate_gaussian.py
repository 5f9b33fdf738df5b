"""Multivariate Gaussian: each row is a vector with this mean and covariance."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column, Kind
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.description import EffectScale, ModelDescription
from jaxml.models.model import Model, make_builtin_model
from jaxml.models.moments import compute_initial_scale, compute_mean_and_sd
from jaxml.models.special.elementary import HALF_LOG_2PI
from jaxml.parameters.constraints import Covariance, covariance
from jaxml.parameters.linked_values import ParameterValues, get_link_value
from jaxml.runtime.arrays import Array, get_namespace


def _compute_cholesky_factor(params: ParameterValues) -> Array:
    link, unconstrained = get_link_value(params, "cov")
    if isinstance(link, Covariance):
        return link.compute_cholesky_factor(jnp.asarray(unconstrained))
    return jnp.linalg.cholesky(params["cov"])


def _compute_log_prob(params: ParameterValues, y: Array) -> Array:
    factor = _compute_cholesky_factor(params)
    if y.shape != factor.shape[:1]:
        raise ValueError(f"y has {len(y)} columns, but cov has shape {factor.shape}")
    # Under `vmap`, the inverse is computed once, which leaves one matrix product for all rows.
    identity = jnp.eye(len(y), dtype=factor.dtype)
    inverse_factor = jax.lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    z = inverse_factor @ (y - params["mean"])
    return -0.5 * z @ z - jnp.log(jnp.diagonal(factor)).sum() - len(y) * HALF_LOG_2PI


def _estimate_params(weights: Array, y: Array) -> ParameterValues:
    mean = compute_mean_and_sd(weights, y)[0]
    deviations = y - mean[..., None, :]
    cov = (weights[..., None] * deviations).mT @ deviations / weights.sum(-1)[..., None, None]
    return {"mean": mean, "cov": (cov + cov.mT) / 2}


def _compute_initial_values(weights: Array, y: Array) -> ParameterValues:
    estimates = _estimate_params(weights, y)
    xp = get_namespace(weights, y)
    scales = compute_initial_scale(estimates["mean"], xp.sqrt(xp.diagonal(estimates["cov"])))
    residual_sd_ratios = _compute_cholesky_diagonal(estimates["cov"]) / scales
    is_nonsingular = (residual_sd_ratios**2 > 1000 * xp.finfo(scales.dtype).eps).all()
    return {
        "mean": estimates["mean"],
        "cov": xp.where(is_nonsingular, estimates["cov"], xp.diag(scales**2)),
    }


def _compute_cholesky_diagonal(matrix: Array) -> Array:
    """Return the Cholesky diagonal, or NaN unless `matrix` is positive definite, as JAX does."""
    xp = get_namespace(matrix)
    try:
        return xp.diagonal(xp.linalg.cholesky(matrix))
    except np.linalg.LinAlgError:
        return np.full_like(matrix[0], np.nan)


def _draw_response(key: Array, params: ParameterValues) -> Array:
    factor = _compute_cholesky_factor(params)
    return params["mean"] + factor @ jax.random.normal(key, factor.shape[:1])


multivariate_gaussian = make_builtin_model(
    Model(
        _compute_log_prob,
        {"mean": np.zeros(1), "cov": covariance(np.eye(1))},
        name="multivariate_gaussian",
        description=ModelDescription(scales={"mean": EffectScale.RESPONSE}),
        columns=(Column("y", Kind.VECTOR),),
        start=_compute_initial_values,
        estimator=VectorisedEstimator(_estimate_params),
        sampler=_draw_response,
        mean=lambda params: params["mean"],
        shapes=lambda row_shapes, class_count: {
            "mean": row_shapes[0],
            "cov": (*row_shapes[0], *row_shapes[0]),
        },
    )
)
"""The multivariate normal family.

- Data: `y`, of shape (rows, size).
- Parameters: `mean`, of shape (size,); and `cov`, positive definite, of shape (size, size).
- Regression: `mean`, with the identity link. It requires `on="mean"`.
- Unavailable: `log_cdf`, `log_sf`.
"""
