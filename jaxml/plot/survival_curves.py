"""A plot of the fitted survival curve and the Kaplan-Meier estimate."""

from typing import Any, Literal

import numpy as np

from jaxml.data import checks
from jaxml.plot import canvas, inspection
from jaxml.plot.canvas import Axes
from jaxml.results.fit import Fit
from jaxml.results.observations import Observations, extract_observations
from jaxml.runtime.arrays import Array, take_leaves

_CURVE_POINT_COUNT = 100
_MAX_CURVE_COUNT = 10

_Population = tuple[tuple[Array, ...], Array]
"""The covariate columns and the weights of the rows over which one curve is averaged."""


def survival(
    fit: Fit, *data: Any, level: float = 0.95, ax: Axes | None = None, **named: Any
) -> Axes:
    """Plot the fitted survival curve and its pointwise band over the Kaplan-Meier estimate.

    For a regression the default curve is the weighted mean of the curves of the fitted rows, which
    is what Kaplan-Meier estimates. With delayed entry, every curve is conditional on survival to
    the earliest entry time. The Kaplan-Meier estimate is omitted if any row is left-censored or
    interval-censored, because it is then undefined.

    Args:
        fit: A single fit with a finite maximum.
        *data: New covariates, as for `Fit.survival`. Each of up to ten rows has a separate curve.
        level: The confidence level of the band.
        ax: The axes to draw on. Defaults to a new figure.
        **named: New covariates by name, as for `Fit.survival`.

    Returns:
        The axes.

    Raises:
        ValueError: If `level` is not between 0 and 1; if `fit` is a batch, has no finite maximum or
            has no survival function; or if the new covariates are invalid, or the number of their
            rows with an identified curve is not from 1 to 10.
    """
    checks.check_confidence_level(level)
    _, columns, weights = inspection.get_fitted_rows(fit, "a survival plot")
    observations = extract_observations(fit.model, columns)
    is_discrete = fit.model.discrete
    times, entry_time = _build_time_grid(observations, is_discrete)
    if data or named:
        populations = _build_row_populations(fit, times, *data, **named)
    else:
        covariates = tuple(columns[index] for index in fit.model.covariate_indices)
        populations = {"fitted": (covariates, weights if covariates else np.ones(1))}
    bands = {
        label: inspection.compute_mean_survival_band(fit, *population, times, entry_time, level)
        for label, population in populations.items()
    }
    ax = canvas.ensure_axes(ax)
    step: Literal["post"] | None = "post" if is_discrete else None
    draw_style = "steps-post" if is_discrete else None
    if np.all(observations.exact_mask | (observations.high == np.inf)):
        event_times, probabilities = _compute_kaplan_meier(observations, weights, is_discrete)
        step_times = np.r_[times[0], event_times, times[-1]]
        step_values = np.pad(np.r_[1, probabilities], (0, 1), "edge")
        ax.step(step_times, step_values, where="post", color="0.3", lw=1, label="Kaplan-Meier")
    for label, (curve, lower, upper) in bands.items():
        (line,) = ax.plot(times, curve, lw=2, label=label, drawstyle=draw_style)
        ax.fill_between(times, lower, upper, step=step, color=line.get_color(), alpha=0.2, lw=0)
    ax.set_ylim(0, 1.02)
    y_label = f"survival from {entry_time:g}" if entry_time else "survival"
    canvas.set_axis_labels(ax, x=inspection.get_response_name(fit), y=y_label)
    canvas.add_legend(ax)
    return ax


def _build_time_grid(observations: Observations, is_discrete: bool) -> tuple[Array, float | None]:
    """Return the times at which to evaluate the curves, and the earliest entry time.

    The entry time is None unless every row has a finite one.
    """
    endpoints = np.concatenate([observations.low, observations.high], axis=None)
    endpoints = endpoints[np.isfinite(endpoints)]
    entry_time = None
    if observations.entry_times is not None and not np.isinf(observations.entry_times.min()):
        entry_time = float(observations.entry_times.min())
    start_time = min(0, endpoints.min()) if entry_time is None else entry_time
    times = np.linspace(start_time, endpoints.max(), _CURVE_POINT_COUNT)
    if is_discrete:
        times = np.unique(np.floor(times))
    return times, entry_time


def _build_row_populations(
    fit: Fit, times: Array, /, *data: Any, **named: Any
) -> dict[str, _Population]:
    """Return a one-row population, by legend label, for each new row whose curve is identified."""
    probabilities = fit.survival(np.median(times), *data, **named).estimate
    row_indices = np.flatnonzero(~np.isnan(probabilities))
    if not 0 < len(row_indices) <= _MAX_CURVE_COUNT:
        raise ValueError(
            f"the new data must have from 1 to {_MAX_CURVE_COUNT} rows whose survival curves are "
            f"identified; got {len(row_indices)}"
        )
    covariates = inspection.encode_new_covariates(fit, *data, **named)
    return {f"row {index}": (take_leaves(covariates, [index]), np.ones(1)) for index in row_indices}


def _compute_kaplan_meier(
    observations: Observations, weights: Array, is_discrete: bool
) -> tuple[Array, Array]:
    """Return the distinct event times, and the estimated probability of survival beyond each.

    A row is at risk in the interval (entry time, exit time].
    """
    event_mask = observations.exact_mask.ravel()
    # A discrete response that is right-censored at y is known only to exceed y - 1.
    exit_times = observations.low.ravel() - (is_discrete & ~event_mask)
    if observations.entry_times is None:
        entry_times = np.full(len(exit_times), -np.inf)
    else:
        entry_times = observations.entry_times.ravel()
    event_mask = event_mask & (entry_times < exit_times)
    event_times, event_time_indices = np.unique(exit_times[event_mask], return_inverse=True)

    def sum_weights_at_or_after(row_times: Array) -> Array:
        """Return, for each event time t, the total weight of the rows with `row_times >= t`."""
        order = np.argsort(row_times)
        suffix_sums = np.append(weights[order][::-1].cumsum()[::-1], 0)
        return suffix_sums[np.searchsorted(row_times[order], event_times)]

    event_weights = np.bincount(event_time_indices, weights[event_mask])
    weights_at_risk = sum_weights_at_or_after(exit_times) - sum_weights_at_or_after(entry_times)
    hazards = event_weights / weights_at_risk
    return event_times, np.cumprod(np.maximum(1 - hazards, 0))
