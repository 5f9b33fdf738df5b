"""A plot of the convergence rates of optimisers."""

from collections.abc import Sequence

import numpy as np

from jaxml.plot import canvas, inspection
from jaxml.plot.canvas import Axes
from jaxml.plot.fit_sets import Fits, FitSet, build_fit_set
from jaxml.runtime.arrays import FloatArray
from jaxml.simulation.reference import Reference

_MAX_SHORT_TRACE_LENGTH = 40
"""A longer trace is drawn without markers, and makes the step axis logarithmic."""

_MAX_GAP_GROWTH = 1e3
"""An unconverged trace leaves the axes where its gap is this many times the largest initial gap."""

_REFERENCE_RTOL = 1e-6
"""A fit that exceeds the reference's log-likelihood by more has found a higher maximum."""


def convergence(fits: Fits, *, ax: Axes | None = None) -> Axes:
    """Plot how far each step's log-likelihood is below the maximum, on a log scale.

    The maximum is the reference of a comparison. If there is none, or a fit exceeds it, it is the
    highest log-likelihood that any fit reached. With `batch_size`, the log-likelihood of all rows
    is evaluated at a few hundred of the iterates.

    Args:
        fits: The result of `compare_optimizers`; a fit made with `trace=True`; or a dict from
            legend labels to such fits, all with the same model, data, penalty and prior.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes. The legend shows divergence, and every other status than `CONVERGED`.

    Raises:
        ValueError: If `fits` has another type or is empty, a fit is a batch or has no trace, or
            the fits have different likelihoods.
    """
    fit_set = build_fit_set(fits)
    traces = [inspection.compute_loglik_trace(traced.fit) for traced in fit_set.traced_fits]
    all_logliks = np.concatenate([logliks for _, logliks in traces])
    best_loglik = float(all_logliks[np.isfinite(all_logliks)].max())
    reference = _select_reference(fit_set, best_loglik)
    max_loglik = reference.loglik if reference else best_loglik
    # Gaps below this are rounding error.
    min_gap = 8 * np.finfo(float).eps * max(abs(max_loglik), 1)
    gaps = [np.maximum(max_loglik - logliks, min_gap) for _, logliks in traces]
    max_gap = _compute_max_gap(fit_set, gaps)

    ax = canvas.ensure_axes(ax)
    legend_entries = {}
    for traced_fit, (steps, _), fit_gaps in zip(fit_set.traced_fits, traces, gaps, strict=True):
        marker = "o" if len(steps) <= _MAX_SHORT_TRACE_LENGTH else ""
        # The ticks of a log scale overflow on the gaps of a diverged trace.
        bounded_gaps = np.minimum(fit_gaps, max_gap * 1e30)
        (line,) = ax.plot(steps, bounded_gaps, **traced_fit.style, marker=marker, ms=3, lw=1.3)
        if traced_fit.label:
            legend_entries[line] = traced_fit.label
    ax.set_yscale("log")
    _format_step_axis(ax, max(steps[-1] for steps, _ in traces))
    if reference:
        line = ax.axhline(min_gap, color="black", ls=":", lw=1, zorder=1)
        legend_entries[line] = f"{reference.name}, to rounding"
    if any((fit_gaps > max_gap).any() for fit_gaps in gaps):
        lowest_gap = min_gap if reference else np.nanmin(np.concatenate(gaps))
        ax.set_ylim(lowest_gap / 10, max_gap)
    y_label = "log-likelihood gap" if reference else "best log-likelihood minus current"
    canvas.set_axis_labels(ax, x="step", y=y_label)
    canvas.add_legend_below(ax, legend_entries)
    return ax


def _select_reference(fit_set: FitSet, best_loglik: float) -> Reference | None:
    """Return the reference, unless its log-likelihood is NaN or below `best_loglik`."""
    reference = fit_set.reference
    tolerance = _REFERENCE_RTOL * max(abs(best_loglik), 1)
    return reference if reference and reference.loglik >= best_loglik - tolerance else None


def _compute_max_gap(fit_set: FitSet, gaps: Sequence[FloatArray]) -> float:
    """Return the largest gap to show: all of a converged trace, and the rise of any other."""
    max_gaps = [
        np.nanmax(fit_gaps) if traced_fit.fit.converged else _MAX_GAP_GROWTH * max(fit_gaps[0], 1)
        for traced_fit, fit_gaps in zip(fit_set.traced_fits, gaps, strict=True)
    ]
    return float(np.max(max_gaps))


def _format_step_axis(ax: Axes, last_step: int) -> None:
    if last_step >= _MAX_SHORT_TRACE_LENGTH:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:,.0f}")
    else:
        canvas.set_integer_ticks(ax.xaxis)
    ax.set_xlim(left=0)
