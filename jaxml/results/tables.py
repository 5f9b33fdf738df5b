"""Conversion of a `Fit` to table columns, a pandas frame or plain Python values."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml.data import checks
from jaxml.inference import constrained_scale, large_covariance
from jaxml.results.estimates import Estimates
from jaxml.results.ratios import select_coefficients, select_log_ratios
from jaxml.runtime.arrays import Array
from jaxml.status import Status, warn_about_fit

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_SCALAR_ERFC_COUNT = 10_000
_LARGE_COVARIANCE_HINT = "with so many parameters, ask for single entries by confint(names=...)"


def compute_table_columns(
    fit: Estimates, level: float, entry_count: int | None = None
) -> dict[str, Array]:
    """Return the estimates, standard errors, Wald tests and Wald limits by column name.

    Each column has shape (members, entries), for the first `entry_count` entries or for all. Only
    coefficients are tested; `z` and `p` are NaN for other entries.
    """
    layout = fit._encoder.layout
    estimates = fit._flat_params
    se = fit._flat_se
    tested_mask = select_coefficients(fit) & (se > 0)
    limits = constrained_scale.compute_wald_limits(layout, estimates, se, level)
    estimates, se, tested_mask, low, high = (
        array[:, :entry_count] for array in (estimates, se, tested_mask, *limits)
    )
    z = np.divide(estimates, se, out=np.full_like(estimates, np.nan), where=tested_mask)
    p = _compute_erfc(np.abs(z) / math.sqrt(2))
    return {"estimate": estimates, "se": se, "z": z, "p": p, "low": low, "high": high}


def _compute_erfc(values: Array) -> Array:
    """Importing SciPy takes longer than a small fit, so only a large table uses it."""
    if values.size <= _MAX_SCALAR_ERFC_COUNT:
        return np.vectorize(math.erfc, otypes=[float])(values)
    from scipy import special

    return special.erfc(values, dtype=float)


def build_member_column(fit: Estimates, repeat_count: int) -> dict[str, Any]:
    """Return the table column that has each member's label `repeat_count` times, if any."""
    if not fit._is_batched:
        return {}
    pandas = checks.import_optional_dependency("pandas", "formula")
    labels = np.arange(len(fit._state.loglik)) if fit.groups is None else fit.groups
    # pandas converts each string separately, so the labels are repeated after their conversion.
    return {fit._member_column_name: pandas.Series(labels).array.repeat(repeat_count)}


def build_estimate_table(fit: Estimates, level: float, exp: bool = False) -> "DataFrame":
    """Implement `Fit.table`."""
    pandas = checks.import_optional_dependency("pandas", "formula")
    member_count, entry_count = fit._flat_params.shape
    shown_indices = np.flatnonzero(select_log_ratios(fit)) if exp else np.arange(entry_count)
    shown_count = len(shown_indices)
    if is_covariance_too_large(fit):
        warn_about_fit(f"the table's standard errors are NaN: {_LARGE_COVARIANCE_HINT}")
    columns = compute_table_columns(fit, level)
    if exp:
        columns = _convert_to_ratios(columns)
    status_codes = fit._state.solution.status.repeat(shown_count)
    labels = pandas.Index(fit.labels)
    return pandas.DataFrame(
        build_member_column(fit, shown_count)
        | {"parameter": labels.array.take(np.tile(shown_indices, member_count))}
        | {name: values[:, shown_indices].ravel() for name, values in columns.items()}
        | {
            "status": pandas.Categorical.from_codes(status_codes, dtype=_get_status_dtype(pandas)),
            "nobs": np.repeat(fit.nobs, shown_count),
            "loglik": np.repeat(fit.loglik, shown_count),
        },
        copy=False,
    )


@functools.cache
def _get_status_dtype(pandas: Any) -> Any:
    return pandas.CategoricalDtype(list(map(str, Status)))


def _convert_to_ratios(columns: dict[str, Array]) -> dict[str, Array]:
    """Exponentiate the estimates and limits. `z` and `p` are unchanged, and test a ratio of 1."""
    with np.errstate(all="ignore"):
        ratios = {name: np.exp(columns[name]) for name in ("estimate", "low", "high")}
        return columns | ratios | {"se": ratios["estimate"] * columns["se"]}


def convert_fit_to_dict(fit: Estimates) -> dict[str, Any]:
    """Implement `Fit.to_dict`."""

    def convert_value(value: Any) -> Any:
        return None if value is None else _to_python(np.asarray(value))

    def convert_parameters(flat_values: Array) -> dict[str, Any]:
        values_by_name = fit._encoder.unflatten_to_dict(fit._squeeze_member_axis(flat_values))
        return {name: convert_value(value) for name, value in values_by_name.items()}

    status_names = np.array(list(map(str, Status)))
    attribute_names = "loglik", "nobs", "aic", "bic", "n_steps", "classes", "groups"
    return {
        "model": fit.model.name,
        "params": convert_parameters(fit._flat_params),
        "se": None if is_covariance_too_large(fit) else convert_parameters(fit._flat_se),
        "errors": describe_standard_errors(fit),
        "status": convert_value(status_names[fit.status]),
        "message": fit.message,
    } | {name: convert_value(getattr(fit, name)) for name in attribute_names}


def _to_python(array: Array) -> Any:
    """Return `array.tolist()`, without turning nanosecond dates and durations into integers.

    Python's `datetime` and `timedelta` hold microseconds, so finer values become strings.
    """
    if array.dtype.kind not in "Mm" or np.datetime_data(array.dtype)[0] != "ns":
        return array.tolist()
    microseconds = array.astype(f"{array.dtype.kind}8[us]")
    return (microseconds if (microseconds == array).all() else array.astype(str)).tolist()


def is_covariance_deferred(fit: Estimates) -> bool:
    """Return whether standard errors exist, but need a Hessian that has not been formed."""
    state = fit._state
    if (
        fit._robust_covariance_factor is not None
        or state.is_shrunk
        or not state.has_maximum_mask.any()
    ):
        return False
    return not state.has_covariance_factor


def is_covariance_too_large(fit: Estimates) -> bool:
    """Return whether standard errors exist, but need a Hessian that is too large to form."""
    return (
        is_covariance_deferred(fit)
        and len(fit._state.fixed_mask) > large_covariance.MAX_HESSIAN_PARAMETER_COUNT
    )


def describe_standard_errors(fit: Estimates) -> str:
    """Return the kind of standard errors that `fit` has, or the reason that it has none."""
    if fit._state.is_shrunk:
        return "none under a penalty"
    if is_covariance_too_large(fit):
        return _LARGE_COVARIANCE_HINT
    if is_covariance_deferred(fit):
        return "not yet computed: ask for se, confint() or table()"
    if not fit._state.has_maximum_mask.any():
        return "none without a maximum"
    if fit._state.nonregular_mask[fit._state.has_maximum_mask].all():
        return "none at a non-regular maximum"
    if fit._robust_covariance_factor is None:
        return "observed information"
    sampling = fit._sampling_design
    cluster_counts = " and ".join(f"{codes.max() + 1:,}" for codes in sampling.cluster_codes)
    description = f"robust, {cluster_counts} clusters" if cluster_counts else "robust (HC0)"
    return f"{description}, with sampling weights" if sampling.has_sampling_weights else description
