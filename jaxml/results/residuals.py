"""A `Fit`'s quantile, response, Pearson and deviance residuals."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset
from jaxml.inference import tails
from jaxml.inference.fit_state import FitState
from jaxml.inference.member_rows import MemberRows, create_single_member_rows, map_fitted_rows
from jaxml.inference.residuals import ResidualEvaluator
from jaxml.models.model import Model
from jaxml.results import prediction
from jaxml.results.estimates import Estimates, check_finite_maximum
from jaxml.results.observations import Observations, extract_observations
from jaxml.runtime.arrays import Array

_RESIDUAL_KINDS = "quantile", "response", "pearson", "deviance"


def compute_residuals(fit: Estimates, kind: str, seed: int) -> Array:
    """Implement `Fit.residuals`."""
    if kind not in _RESIDUAL_KINDS:
        raise ValueError(f"kind must be one of {', '.join(_RESIDUAL_KINDS)}; not {kind!r}")
    if not fit._is_batched:
        check_finite_maximum(fit, "residuals()")
    model = fit.model
    state = fit._state
    if not model.has_independent_rows:
        raise ValueError("residuals need independent rows: write the likelihood as a Model")
    state.check_model_unchanged()
    create_predictor = functools.cache(lambda: prediction.create_row_predictor(fit, "mean"))

    def compute_row_residuals(rows: MemberRows) -> Array:
        data = rows.dataset.columns
        if kind == "quantile":
            return _draw_quantile_residuals(state, rows, seed)
        if kind != "deviance" and not extract_observations(model, data).is_fully_observed:
            raise ValueError(
                f"{kind} residuals are not defined for censored rows or delayed entry; "
                'use kind="quantile"'
            )
        if kind == "response":
            return _compute_response_residuals(model, rows, create_predictor())
        _check_scalar_response(model, data, kind)
        with np.errstate(all="ignore"):
            evaluator = ResidualEvaluator(state, rows)
            if kind == "pearson":
                return evaluator.compute_pearson_residuals()
            return evaluator.compute_deviance_residuals()

    member_mask = state.has_maximum_mask & np.isfinite(state.loglik)
    return map_fitted_rows(
        state, compute_row_residuals, member_mask, range(len(model.columns)), fit._is_batched
    )


def compute_quantile_residuals(fit: Estimates, data: Sequence[Array], seed: int) -> Array:
    """Return the quantile residuals of a single fit on `data`, one array per model column."""
    fit._state.check_model_unchanged()
    rows = create_single_member_rows(Dataset(tuple(data)))
    return _draw_quantile_residuals(fit._state, rows, seed)


def _draw_quantile_residuals(state: FitState, rows: MemberRows, seed: int) -> Array:
    """Return the normal quantile of the fitted CDF at each of `rows`.

    If a row allows a range of CDF values, one is drawn uniformly. Each residual is computed from
    its smaller tail probability, so that an outlier's does not round to infinity.
    """
    from scipy.special import ndtri_exp

    model = state.spec.model
    data = rows.dataset.columns
    _check_scalar_response(model, data, "quantile")
    observations = extract_observations(model, data)
    # Each member gets the draws of its single fit, whatever else is in the batch.
    draw_count = rows.row_indices.max(initial=0) + 1
    fractions = np.random.default_rng(seed).random(draw_count)[rows.row_indices]
    with np.errstate(all="ignore"):
        evaluator = ResidualEvaluator(state, rows)
        low, high = _compute_log_odds_bounds(model, evaluator, observations)
        log_cdf = _interpolate_log_probability(low, high, fractions)
        log_sf = _interpolate_log_probability(-low, -high, fractions)
        if observations.entry_times is not None:
            entry_log_odds = evaluator.compute_cdf_log_odds(observations.entry_times.ravel())
            log_sf += np.logaddexp(0, entry_log_odds)
            log_cdf = np.log(-np.expm1(np.minimum(log_sf, 0)))
        return np.where(log_cdf < log_sf, ndtri_exp(log_cdf), -ndtri_exp(log_sf))


def _compute_log_odds_bounds(
    model: Model, evaluator: ResidualEvaluator, observations: Observations
) -> tuple[Array, Array]:
    """Return the log-odds of the CDF just below `observations.low`, and at `observations.high`."""
    low = observations.low.ravel()
    high = observations.high.ravel()
    if model.columns[model.response].kind is Kind.BINARY:
        log_odds = evaluator.compute_log_prob(0 * low) - evaluator.compute_log_prob(0 * low + 1)
        return np.where(low == 0, -np.inf, log_odds), np.where(low == 0, log_odds, np.inf)
    upper_bound = evaluator.compute_cdf_log_odds(high)
    if model.discrete:
        return evaluator.compute_cdf_log_odds(low - 1), upper_bound
    # A two-part model has a point mass at 0, so evaluate the CDF just below 0. A subnormal number
    # would be flushed to 0.
    zero_mask = (low == 0) & (high == 0)
    if observations.exact_mask.all() and not zero_mask.any():
        return upper_bound, upper_bound
    lower_bound = evaluator.compute_cdf_log_odds(
        np.where(zero_mask, -tails.get_smallest_normal_float(), low)
    )
    # A user-defined `log_cdf` or `log_sf` may be NaN below the support.
    return np.where(zero_mask & np.isnan(lower_bound), -np.inf, lower_bound), upper_bound


def _interpolate_log_probability(
    start_log_odds: Array, end_log_odds: Array, fractions: Array
) -> Array:
    """Return `log((1 - fractions) * p + fractions * q)`, where p and q have these log-odds."""
    log_start = -np.logaddexp(0, -start_log_odds)
    log_end = -np.logaddexp(0, -end_log_odds)
    return np.logaddexp(np.log1p(-fractions) + log_start, np.log(fractions) + log_end)


def _compute_response_residuals(
    model: Model, rows: MemberRows, predict_means: Callable[[MemberRows], Array]
) -> Array:
    """Return y minus its mean; for classes, each class's indicator minus its probability."""
    y = rows.dataset.columns[model.response]
    mean = predict_means(rows)
    if model.columns[model.response].kind is Kind.CLASS:
        y = y[:, None] == np.arange(mean.shape[-1])
    if mean.size == y.size:
        mean = mean.reshape(y.shape)
    elif mean.shape == y.shape[:1]:
        # One mean for all entries of a row must not broadcast along the last axis.
        mean = mean.reshape(-1, *[1] * (y.ndim - 1))
    return np.subtract(y, mean, dtype=float)


def _check_scalar_response(model: Model, data: Sequence[Array], kind: str) -> None:
    column = model.columns[model.response]
    is_nominal = column.kind is Kind.CLASS and not (column.ordered and kind == "quantile")
    if is_nominal or np.prod(data[model.response].shape[1:]) != 1:
        raise ValueError(f'{kind} residuals need one number per row; try kind="response"')
