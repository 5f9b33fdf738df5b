"""A plot of the sampling distribution of an estimator over the replicates of a study."""

import numpy as np

from jaxml.plot import canvas, inspection
from jaxml.plot.canvas import Axes
from jaxml.runtime.arrays import Array
from jaxml.simulation.study import Study

_MAX_BIN_COUNT = 60
_OUTLIER_IQR_MULTIPLIER = 5
"""A histogram omits estimates more than this many interquartile ranges beyond the quartiles."""


def sampling_distribution(
    study: Study, name: str, *, n: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the distribution of the estimates of one parameter, and mark its true value.

    An estimator with discrete values, such as a sample proportion, is drawn as a stem plot, and any
    other as a histogram. The legend gives the percentage of replicates that are not shown because
    their estimates are outliers or are not finite.

    Args:
        study: The result of `jaxml.study`.
        name: A scalar parameter, or the label of one entry.
        n: One of the sample sizes of `study`. By default all are drawn on the same axes.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `name` is not one entry, `n` is not a sample size of `study`, or a plotted
            sample size has no finite estimate.
    """
    parameter_index = inspection.get_parameter_index(study, name)
    sample_sizes = np.atleast_1d(study.n).tolist()
    if n is not None and n not in sample_sizes:
        raise ValueError(f"n must be one of the study's sample sizes, {sample_sizes}; not {n}")
    batch_shape = (len(sample_sizes), study.reps)
    flat_estimates = inspection.flatten_parameter_values(study, study.estimates, batch_shape)
    entry_estimates = flat_estimates[..., parameter_index]
    estimates_by_size = {
        sample_size: estimates[np.isfinite(estimates)]
        for sample_size, estimates in zip(sample_sizes, entry_estimates, strict=True)
        if n in (None, sample_size)
    }
    if not all(map(len, estimates_by_size.values())):
        raise ValueError(f"no replicate has a finite estimate of {name}")
    is_discrete = all(map(_is_discrete, estimates_by_size.values()))
    draw_distribution = _draw_stems if is_discrete else _draw_histogram
    ax = canvas.ensure_axes(ax)
    legend_entries = {}
    for colour_index, (sample_size, estimates) in enumerate(estimates_by_size.items()):
        artist, drawn_count = draw_distribution(ax, estimates, study.reps, f"C{colour_index}")
        omitted_percentage = 100 * (1 - drawn_count / study.reps)
        label = f"n = {sample_size:,}"
        if omitted_percentage:
            label += f" ({omitted_percentage:.3g}% not shown)"
        legend_entries[artist] = label
    true_value = inspection.flatten_parameter_values(study, study.truth)[parameter_index]
    truth_line = ax.axvline(true_value, color="black", ls="--", lw=1, zorder=1)
    legend_entries[truth_line] = "truth"
    ax.set_ylim(bottom=0)
    y_label = "probability" if is_discrete else "density"
    canvas.set_axis_labels(ax, x=f"estimate of {name}", y=y_label)
    canvas.add_legend(ax, legend_entries)
    return ax


def _group_ties(estimates: Array) -> tuple[Array, Array, Array]:
    """Return the minimum, maximum and size of each run of sorted estimates that are tied."""
    sorted_estimates = np.sort(estimates)
    gaps = np.diff(sorted_estimates, prepend=-np.inf)
    start_indices = np.flatnonzero(gaps > _compute_tie_tolerance(sorted_estimates))
    counts = np.diff(start_indices, append=len(sorted_estimates))
    return sorted_estimates[start_indices], sorted_estimates[start_indices + counts - 1], counts


def _compute_tie_tolerance(estimates: Array) -> float:
    """Return the difference below which two estimates are equal to the precision of a fit."""
    low, median, high = np.quantile(estimates, [0.01, 0.5, 0.99])
    return 1e-5 * (high - low) + 1e-9 * abs(median)


def _is_discrete(estimates: Array) -> bool:
    """Return whether over 90% of the estimates are tied, and every group of ties is narrow.

    The second condition excludes a continuous sample so large that its gaps are within tolerance.
    """
    minima, maxima, counts = _group_ties(estimates)
    is_mostly_tied = np.count_nonzero(counts == 1) < 0.1 * len(estimates)
    return bool(is_mostly_tied and np.max(maxima - minima) <= 3 * _compute_tie_tolerance(estimates))


def _draw_stems(
    ax: Axes, estimates: Array, replicate_count: int, colour: str
) -> tuple[object, int]:
    """Draw a stem plot, and return its legend artist and the number of estimates that it shows."""
    values, _, counts = _group_ties(estimates)
    ax.vlines(values, 0, counts / replicate_count, color=colour, lw=1.5)
    marker_size = 4 if len(values) < 50 else 2
    (markers,) = ax.plot(values, counts / replicate_count, "o", color=colour, ms=marker_size)
    return markers, len(estimates)


def _draw_histogram(
    ax: Axes, estimates: Array, replicate_count: int, colour: str
) -> tuple[object, int]:
    """Draw a histogram, and return its legend artist and the number of estimates that it shows."""
    lower_quartile, upper_quartile = np.quantile(estimates, [0.25, 0.75])
    outlier_distance = _OUTLIER_IQR_MULTIPLIER * (upper_quartile - lower_quartile) or np.inf
    low = max(estimates.min(), lower_quartile - outlier_distance)
    high = min(estimates.max(), upper_quartile + outlier_distance)
    bin_count = min(_MAX_BIN_COUNT, int(len(estimates) ** 0.5) + 1)
    counts, bin_edges = np.histogram(estimates, bin_count, (low, high))
    densities = counts / replicate_count / np.diff(bin_edges)
    return ax.stairs(densities, bin_edges, fill=True, alpha=0.55, color=colour), int(counts.sum())
