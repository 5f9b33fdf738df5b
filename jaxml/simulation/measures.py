"""Performance measures of an estimator over replicates, with their Monte Carlo standard errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxml.inference.constrained_scale import compute_critical_z
from jaxml.runtime.arrays import Array
from jaxml.status import warn_about_fit

MEASURE_NAMES = (
    "bias",
    "bias_mcse",
    "median_bias",
    "variance",
    "variance_mcse",
    "mse",
    "mse_mcse",
    "mean_se",
    "coverage",
    "coverage_mcse",
    "rejection_rate",
    "rejection_rate_mcse",
    "finite_fraction",
    "failure_count",
)


class Replicates(NamedTuple):
    """One estimator's results for one parameter entry. Each array has a value for each replicate.

    An array is None if the estimator does not report it, and NaN where one replicate lacks it.
    """

    truth: float
    estimate: Array
    se: Array | None = None
    low: Array | None = None
    high: Array | None = None


type ReplicatesByLabel = dict[str, Replicates]


def concatenate_replicates(chunks: Sequence[ReplicatesByLabel]) -> ReplicatesByLabel:
    """Join consecutive chunks of replicates, which must report the same arrays."""

    def concatenate_entry(label: str) -> Replicates:
        truths, *fields = zip(*(chunk[label] for chunk in chunks), strict=True)
        arrays = [None if parts[0] is None else np.concatenate(parts) for parts in fields]
        return Replicates(truths[0], *arrays)

    return {label: concatenate_entry(label) for label in chunks[0]}


def compute_measures(replicates: Replicates, level: float) -> dict[str, float]:
    """Return the value of each of `MEASURE_NAMES`, which is NaN if it is undefined."""
    estimation_errors = replicates.estimate - replicates.truth
    finite_mask = np.isfinite(replicates.estimate)
    failed_mask = np.isnan(replicates.estimate)
    finite_errors = estimation_errors[finite_mask]
    with np.errstate(all="ignore"):
        bias, _ = _compute_mean_and_mcse(finite_errors)
        bessel_correction = np.divide(len(finite_errors), len(finite_errors) - 1)
        # Each of these measures is a mean over replicates, which gives its standard error.
        terms_by_name = {
            "bias": finite_errors,
            "variance": (finite_errors - bias) ** 2 * bessel_correction,
            "mse": finite_errors**2,
            "coverage": _find_covering_intervals(replicates),
            "rejection_rate": _find_rejections(replicates, level),
        }
        se = np.empty(0) if replicates.se is None else replicates.se[finite_mask]
        measures = {
            "median_bias": np.nan
            if failed_mask.all()
            else np.median(estimation_errors[~failed_mask]),
            "mean_se": _compute_mean_and_mcse(se[np.isfinite(se)])[0],
            "finite_fraction": finite_mask.mean(),
            "failure_count": np.count_nonzero(failed_mask),
        }
        for name, terms in terms_by_name.items():
            measures[name], measures[f"{name}_mcse"] = _compute_mean_and_mcse(terms)
    return {name: measures[name] for name in MEASURE_NAMES}


def _compute_mean_and_mcse(terms: Array) -> tuple[float, float]:
    """Both are NaN if there are no terms."""
    count = len(terms)
    mean = terms.sum(dtype=float) / count
    return mean, np.sqrt(np.sum((terms - mean) ** 2) / (count * (count - 1)))


def _find_covering_intervals(replicates: Replicates) -> Array:
    if replicates.low is None or replicates.high is None:
        return np.empty(0)
    return (replicates.low <= replicates.truth) & (replicates.truth <= replicates.high)


def _find_rejections(replicates: Replicates, level: float) -> Array:
    """Test the value 0 by Wald's z, or by the interval if there are no standard errors."""
    if replicates.se is not None:
        is_significant = np.abs(replicates.estimate) > compute_critical_z(level) * replicates.se
        # A fixed parameter has a standard error of 0, and no test.
        return is_significant & np.isfinite(replicates.estimate) & (replicates.se > 0)
    if replicates.low is None or replicates.high is None:
        return np.empty(0)
    return (replicates.low > 0) | (replicates.high < 0)


def warn_about_failures(results: Sequence[ReplicatesByLabel]) -> None:
    """Emit one `FitWarning` if some replicate of `results` has an estimate that is NaN."""
    failure_count = sum(
        np.isnan([entry.estimate for entry in result.values()]).any(0).sum() for result in results
    )
    if failure_count:
        warn_about_fit(
            f"{failure_count:,} replicates lack some estimate. They are left out of its moments, "
            "count as misses, and are listed under failure_count in table()"
        )
