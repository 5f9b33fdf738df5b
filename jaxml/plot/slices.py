"""Slices of the log-likelihood: one or two entries vary, and the others equal their estimates."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.plot import inspection
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array

type AxisLimits = tuple[float, float]

_AXIS_CONFIDENCE_LEVEL = 0.9999
_AXIS_MARGIN_FRACTION = 0.08


class SliceParameter(NamedTuple):
    """An entry of a parameter that varies along one axis of a plot.

    Attributes:
        name: The parameter name or entry label that the user passed.
        parameter_index: Its index in `Fit.labels`.
        estimate: Its estimate, or NaN if the fit has no maximum.
        bounds: The lower and upper bound of its constraint, which may be infinite.
        truth: Its true value, or NaN if the user passed none.
    """

    name: str
    parameter_index: int
    estimate: float
    bounds: Array
    truth: float


def build_slice_parameter(fit: Fit, name: str, truth: Mapping[str, Any] | None) -> SliceParameter:
    """Return the entry `name` of `fit`, after checking the keys of `truth`."""
    parameter_index, estimate, bounds = inspection.get_scalar_parameter(fit, name)
    flatten_tree = fit.model.structure.flatten_tree
    checks.check_parameter_names(
        "truth", flatten_tree(truth), dict.fromkeys([*flatten_tree(fit.params), *fit.labels])
    )
    return SliceParameter(
        name=name,
        parameter_index=parameter_index,
        estimate=estimate,
        bounds=bounds,
        truth=inspection.flatten_parameter_values(fit, truth or {})[parameter_index],
    )


def build_parameter_grid(
    fit: Fit,
    parameter: SliceParameter,
    limits: AxisLimits | None,
    point_count: int,
    included_values: Array = (),
) -> Array:
    """Return `point_count` evenly spaced values of `parameter` between `limits`.

    The default limits span a wide Wald interval, the true value and `included_values`.
    """
    lower_bound, upper_bound = parameter.bounds
    if limits is None:
        limits = _compute_default_limits(fit, parameter, included_values)
    low, high = limits
    if not (lower_bound <= low < high <= upper_bound and np.isfinite([low, high]).all()):
        raise ValueError(
            f"the limits of {parameter.name} must be finite, rising, and within "
            f"({lower_bound:g}, {upper_bound:g}); not ({low:g}, {high:g})"
        )
    # A bound is infinite on the unconstrained scale, where the loss is evaluated, so exclude it.
    inset = 1e-9 * (high - low)
    return np.linspace(
        low + inset * (low == lower_bound), high - inset * (high == upper_bound), point_count
    )


def evaluate_loglik_slice(
    fit: Fit, parameters: Sequence[SliceParameter], values: Sequence[Array]
) -> Array:
    """Return the penalised log-likelihood at `values`, with NaN where it is not finite.

    `values` has one array for each of `parameters`, all of the same shape as the result.
    """
    parameter_indices = [parameter.parameter_index for parameter in parameters]
    return inspection.evaluate_loglik_at_indices(fit, parameter_indices, values)


def compute_wald_limits(fit: Fit, parameter: SliceParameter) -> Array:
    """Return the limits of a wide Wald interval, which are NaN without a standard error."""
    return inspection.compute_curvature_limits(fit, parameter.name, _AXIS_CONFIDENCE_LEVEL)


def _compute_default_limits(
    fit: Fit, parameter: SliceParameter, included_values: Array
) -> AxisLimits:
    lower_bound, upper_bound = parameter.bounds
    wald_limits = compute_wald_limits(fit, parameter)
    is_bounded = np.isfinite(parameter.bounds).all()
    has_path_scale = not is_bounded and len(np.unique(included_values)) > 1
    if np.isfinite(wald_limits).all() or has_path_scale:
        points = np.r_[wald_limits, parameter.truth, included_values]
        low = points[np.isfinite(points)].min()
        high = points[np.isfinite(points)].max()
        margin = _AXIS_MARGIN_FRACTION * (high - low)
        # The log-likelihood often decreases steeply near a bound, so limit each margin to a quarter
        # of the distance to the bound.
        return (
            low - min(margin, (low - lower_bound) / 4),
            high + min(margin, (upper_bound - high) / 4),
        )
    if is_bounded:
        return lower_bound, upper_bound
    raise ValueError(
        f"{parameter.name} has no standard error to scale its axis; "
        "give its limits in xlim= or ylim="
    )
