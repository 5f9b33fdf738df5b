"""Chi-squared p-values and their adjustment for multiple tests, on the log scale."""

import math
from typing import Literal, get_args

import numpy as np

from jaxml.runtime.arrays import Array

type AdjustmentMethod = Literal["bh", "holm", "bonferroni"]

_ASYMPTOTIC_THRESHOLD = 600.0
"""`erfc(sqrt(x))` underflows at x = 705. From here its series is accurate to rounding."""

_ASYMPTOTIC_TERM_COUNT = 7


def compute_log_pvalues(statistic: Array, df: Array) -> Array:
    """Return the log of the chi-squared survival function, or NaN where `df` is below 1."""
    statistic = np.asarray(statistic, float)
    log_pvalues = np.full(statistic.shape, np.nan)
    for df_value in np.unique(df).tolist():
        if df_value >= 1:
            mask = (df == df_value) & ~np.isnan(statistic)
            log_pvalues[mask] = _compute_log_survival(statistic[mask], df_value)
    return log_pvalues[()]


def adjust_log_pvalues(log_pvalues: Array, method: AdjustmentMethod) -> Array:
    """Return the logs of the adjusted p-values. A NaN stays NaN, and does not count as a test."""
    if method not in get_args(AdjustmentMethod.__value__):
        raise ValueError(f'method must be "bh", "holm" or "bonferroni", not {method!r}')
    adjusted = np.array(log_pvalues, float).ravel()
    indices = np.flatnonzero(~np.isnan(adjusted))
    test_count = len(indices)
    if method == "bonferroni":
        adjusted += math.log(max(test_count, 1))
    else:
        indices = indices[np.argsort(adjusted[indices])]
        ranks = np.arange(1, test_count + 1)
        if method == "holm":
            adjusted[indices] = np.maximum.accumulate(adjusted[indices] + np.log(ranks[::-1]))
        else:
            scaled = adjusted[indices] + np.log(test_count / ranks)
            adjusted[indices] = np.minimum.accumulate(scaled[::-1])[::-1]
    return np.minimum(adjusted, 0).reshape(np.shape(log_pvalues))[()]


def _compute_log_survival(statistic: Array, df: int) -> Array:
    """For an integer `df` the survival function is a finite sum, which avoids SciPy's import."""
    half_statistic = np.clip(statistic / 2, 0, np.finfo(float).max)
    log_half_statistic = np.log(np.maximum(half_statistic, np.finfo(float).tiny))
    # The common factor exp(-statistic / 2) is left out of the sum, so that no term absorbs another.
    log_sum = _compute_log_scaled_erfc(half_statistic) if df % 2 else np.zeros_like(statistic)
    for power in np.arange(df / 2 - 1, 0.25, -1):
        log_sum = np.logaddexp(log_sum, power * log_half_statistic - math.lgamma(power + 1))
    return np.where(statistic == np.inf, -np.inf, np.minimum(log_sum - half_statistic, 0))


def _compute_log_scaled_erfc(x: Array) -> Array:
    """Return `log(exp(x) * erfc(sqrt(x)))`."""
    tail_mask = x > _ASYMPTOTIC_THRESHOLD
    roots = np.sqrt(np.minimum(x, _ASYMPTOTIC_THRESHOLD))
    result = np.log(np.fromiter(map(math.erfc, roots.tolist()), float, len(x))) + x
    tail = x[tail_mask]
    series = np.ones_like(tail)
    for order in range(_ASYMPTOTIC_TERM_COUNT, 0, -1):
        series = 1 - (order - 0.5) / tail * series
    result[tail_mask] = np.log(series) - (math.log(math.pi) + np.log(tail)) / 2
    return result
