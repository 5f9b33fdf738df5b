"""Optimisers' iterates on a slice of the log-likelihood: which to keep in view, and their paths."""

from collections.abc import Sequence

import numpy as np

from jaxml.plot import inspection, slices
from jaxml.plot.canvas import Axes, LegendEntries
from jaxml.plot.fit_sets import FitSet, TracedFit
from jaxml.plot.slices import SliceParameter
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array

_CONVERGED_MAX_DISTANCE = 5.0
_UNCONVERGED_MAX_DISTANCE = 1.0
"""How far an iterate may widen an axis, in widths of the range of the starts and the maximum."""

_MAX_DRAWN_DISTANCE = 1e3
"""In widths of the axes. The renderer overflows on the coordinates of a diverged path."""

_PATH_MARKER_SPACING = 0.03
_CURVE_MARKER_SPACING = 0.1
"""The least length of path between two markers, in widths of the axes."""

_MAX_MARKER_COUNT = 60

_MARKERS = "o", "s", "^", "D", "v", "P", "<"


def select_values_in_view(fit_set: FitSet, parameter: SliceParameter) -> Array:
    """Return the values of `parameter` along the paths that the default limits should include.

    These are the starts, and the iterates that are near the starts or the maximum. Of an
    unconverged path, only those count that are at least as likely as its start.
    """
    fits = [traced_fit.fit for traced_fit in fit_set.traced_fits]
    paths = [inspection.get_iterates(fit, parameter.parameter_index) for fit in fits]
    if not paths:
        return np.empty(0)
    best_fit = fit_set.best_fit
    anchors = np.r_[[path[0] for path in paths], parameter.estimate]
    if not inspection.has_diverged(best_fit):
        final_values = inspection.flatten_parameter_values(best_fit, best_fit.point)
        anchors = np.r_[anchors, final_values[parameter.parameter_index]]
    anchors = np.r_[anchors, slices.compute_wald_limits(best_fit, parameter)]
    anchors = anchors[np.isfinite(anchors)]
    inlier_values = [
        _select_inlier_values(fit, path, anchors) for fit, path in zip(fits, paths, strict=True)
    ]
    return np.concatenate([anchors, *inlier_values])


def draw_paths(
    ax: Axes, traced_fits: Sequence[TracedFit], paths: Sequence[Array], is_on_curve: bool = False
) -> LegendEntries:
    """Draw each path of shape (iterates, 2), without changing the limits of `ax`.

    Args:
        ax: The axes, whose limits must be final.
        traced_fits: The label and style of each path.
        paths: The coordinates of each fit's iterates.
        is_on_curve: Whether all iterates lie on one curve, where thick lines would hide each other.

    Returns:
        The legend entry of each path.
    """
    lower_corner, upper_corner = np.transpose([ax.get_xlim(), ax.get_ylim()])
    size = upper_corner - lower_corner
    marker_spacing = _CURVE_MARKER_SPACING if is_on_curve else _PATH_MARKER_SPACING
    entries = {}
    for path_index, (traced_fit, path) in enumerate(zip(traced_fits, paths, strict=True)):
        points = _truncate_path(path, lower_corner, size)
        (line,) = ax.plot(
            *points.T,
            **traced_fit.style,
            lw=0.7 if is_on_curve else 1.3,
            marker=_MARKERS[path_index % len(_MARKERS)],
            markevery=_select_marker_indices((points - lower_corner) / size, marker_spacing),
            ms=6 if is_on_curve else 3.5,
            mfc="none" if is_on_curve else None,
            # Shorter paths go on top, so that a long or oscillating one hides no other.
            zorder=3 + 1 / (1 + len(path)),
            label=traced_fit.label,
            scalex=False,
            scaley=False,
        )
        entries[line] = traced_fit.label
    return entries


def _select_inlier_values(fit: Fit, values: Array, anchors: Array) -> Array:
    max_distance = _CONVERGED_MAX_DISTANCE
    if not fit.converged:
        max_distance = _UNCONVERGED_MAX_DISTANCE
        logliks = inspection.get_iterate_logliks(fit)
        values = values[logliks >= logliks[0]]
    margin = max_distance * np.ptp(anchors)
    return values[(values >= anchors.min() - margin) & (values <= anchors.max() + margin)]


def _truncate_path(path: Array, lower_corner: Array, size: Array) -> Array:
    """End `path` with the step that leaves the view for the last time, and bound its values."""
    visible_indices = np.flatnonzero(
        ((path >= lower_corner) & (path <= lower_corner + size)).all(1)
    )
    if len(visible_indices):
        path = path[: visible_indices[-1] + 2]
    with np.errstate(all="ignore"):
        offsets = path - lower_corner
        distances = np.abs(offsets / size).max(1, keepdims=True)
        # Scale both coordinates alike, so that a step keeps its direction.
        bounded_path = lower_corner + offsets * (_MAX_DRAWN_DISTANCE / distances)
    return np.where(distances > _MAX_DRAWN_DISTANCE, bounded_path, path)


def _select_marker_indices(points: Array, min_spacing: float) -> list[int]:
    """Return the first and last index, and others that are spaced along the visible path.

    `points` are in the coordinates of the axes, which run from 0 to 1.
    """
    step_lengths = np.linalg.norm(np.diff(points.clip(0, 1), axis=0), axis=1)
    path_lengths = np.nancumsum(np.r_[0, step_lengths])
    spacing = max(min_spacing, path_lengths[-1] / _MAX_MARKER_COUNT)
    first_indices = np.unique(path_lengths // spacing, return_index=True)[1]
    return np.union1d(first_indices, len(points) - 1).tolist()
