"""A volcano plot and a Q-Q plot of the p-values of a batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import checks
from jaxml.hypotheses.statistics import ChiSquared, wald_test
from jaxml.plot import canvas, inspection
from jaxml.plot.canvas import ArtistOptions, Axes
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array

_MAX_VECTOR_POINT_COUNT = 5000
"""More points are rasterised, so that a PDF or SVG file stays small."""

_BAND_POINT_COUNT = 200
_MARGIN_FRACTION = 0.05
_LEGEND_LINE_FRACTION = 0.06

_MAX_LINEAR_HEIGHT = 50
_LINEAR_THRESHOLD = 10
"""If any -log10 p exceeds `_MAX_LINEAR_HEIGHT`, the axis is logarithmic above this value."""

_LABEL_OFFSET_POINTS = 4


def volcano(
    fits: Fit,
    name: str,
    test: ChiSquared | None = None,
    alpha: float = 0.05,
    label_count: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot each member's p-value, as -log10, against its estimate of one entry.

    A member whose estimate is infinite is drawn as a triangle at the edge. The legend counts the
    members that are not shown, because their estimate or their p-value is NaN. If any p-value is
    below 1e-50, the vertical axis is logarithmic above 10.

    Args:
        fits: A batch, or a fit by groups.
        name: The name of a scalar parameter, or the label of one entry, such as "coef[0]".
        test: A test of the same members. Defaults to `wald_test(fits, name)`.
        alpha: Members whose adjusted p-value is below this are coloured. Unless `test` is adjusted
            already, the adjustment is Benjamini-Hochberg's.
        label_count: The number of coloured members to label with `fits.groups`, from the
            smallest p-value up. A label that would overlap another is skipped.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `fits` is a single fit, `name` is not one entry, `test` has other members,
            `alpha` is not between 0 and 1, or `label_count` is negative.
    """
    estimates = inspection.get_member_estimates(fits, name)
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be strictly between 0 and 1, not {alpha!r}")
    if not isinstance(label_count, int | np.integer) or label_count < 0:
        raise ValueError(f"label_count must be an integer from 0 up, not {label_count!r}")
    test = wald_test(fits, name) if test is None else test
    _check_same_members(fits, len(estimates), test)
    adjusted = test if test.adjustment else test.adjust_pvalues("bh")
    heights = -test.log_pvalue / math.log(10)
    shown_mask = ~(np.isnan(estimates) | np.isnan(heights))
    significant_mask = shown_mask & (adjusted.log_pvalue < math.log(alpha))
    x = _clip_infinite_values(np.where(shown_mask, estimates, np.nan))
    y = _clip_infinite_values(np.where(shown_mask, heights, np.nan))

    ax = canvas.ensure_axes(ax)
    marker_masks = {
        "o": np.isfinite(estimates) & np.isfinite(heights),
        "^": np.isfinite(estimates) & np.isinf(heights),
        "<": estimates == -np.inf,
        ">": estimates == np.inf,
    }
    for color, color_mask in ("0.6", shown_mask & ~significant_mask), ("C3", significant_mask):
        for marker, marker_mask in marker_masks.items():
            if (mask := color_mask & marker_mask).any():
                style = _choose_point_style(len(x))
                if marker != "o":
                    style["markersize"] = 6
                ax.plot(x[mask], y[mask], marker, color=color, **style)
    entries = {
        _create_legend_handle(ax, "o", "C3"): (
            f"{adjusted.adjustment}-adjusted p < {alpha:g} ({significant_mask.sum():,})"
        )
    }
    if infinite_count := np.count_nonzero(shown_mask & np.isinf(estimates)):
        entries[_create_legend_handle(ax, ">", "0.6")] = f"infinite estimate ({infinite_count:,})"
    if hidden_count := np.count_nonzero(~shown_mask):
        entries[_create_legend_handle(ax, "", "none")] = f"not shown: NaN ({hidden_count:,})"
    _choose_height_scale(ax, heights[shown_mask])
    _extend_top_limit(ax, _LEGEND_LINE_FRACTION * len(entries))
    # A fixed location spares Matplotlib a search among all the points.
    canvas.add_legend(ax, entries, loc="upper center", fontsize="small")
    canvas.set_axis_labels(ax, x=name, y="-log10 adjusted p" if test.adjustment else "-log10 p")
    if fits.groups is not None and label_count:
        indices = np.flatnonzero(significant_mask)
        indices = indices[np.argsort(-heights[indices])[:label_count]]
        _add_point_labels(ax, fits.groups[indices], x[indices], y[indices])
    return ax


def pvalue_qq(test: ChiSquared | ArrayLike, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Plot sorted p-values against the quantiles of the uniform distribution, both as -log10.

    If every null is true, the points follow the diagonal. The band holds each single point with
    probability `level` if the tests are also independent. A NaN is left out, and a p-value of
    exactly 0 is drawn as a triangle at the top. The vertical axis is scaled as in `volcano`.

    Args:
        test: The result of a test on a batch, before `adjust_pvalues`; or an array of p-values.
        level: The probability of the pointwise band.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If the p-values are adjusted, are all NaN or are outside [0, 1]; or if `level`
            is not between 0 and 1.
    """
    level = checks.check_confidence_level(level)
    log_pvalues = _read_log_pvalues(test)
    observed = -np.sort(log_pvalues[~np.isnan(log_pvalues)]) / math.log(10)
    test_count = len(observed)
    if not test_count:
        raise ValueError("pvalue_qq needs at least one p-value that is not NaN")
    expected = np.log10((test_count + 1) / np.arange(1, test_count + 1))
    ranks = np.unique(np.geomspace(1, test_count, _BAND_POINT_COUNT).round().astype(int))
    low, high = _compute_order_statistic_limits(ranks, test_count, level)

    ax = canvas.ensure_axes(ax)
    band = ax.fill_between(expected[ranks - 1], low, high, color="0.88", linewidth=0)
    ax.plot([0, expected[0]], [0, expected[0]], color="0.4", linewidth=1)
    finite_mask = np.isfinite(observed)
    style = _choose_point_style(test_count)
    style["markersize"] = 4
    ax.plot(expected[finite_mask], observed[finite_mask], "o", color="C0", **style)
    test_text = f"{test_count:,} tests"
    if hidden_count := len(log_pvalues) - test_count:
        test_text += f", without {hidden_count:,} NaN"
    entries = {
        _create_legend_handle(ax, "o", "C0"): test_text,
        band: f"{100 * level:g}% pointwise band",
    }
    if not finite_mask.all():
        tops = _clip_infinite_values(np.append(observed, high[0]))[:-1]
        ax.plot(expected[~finite_mask], tops[~finite_mask], "^", color="C0", **style)
        entries[_create_legend_handle(ax, "^", "C0")] = "p = 0"
    _choose_height_scale(ax, observed)
    canvas.add_legend(ax, entries, loc="upper left")
    canvas.set_axis_labels(ax, x="expected -log10 p", y="observed -log10 p")
    return ax


def _check_same_members(fits: Fit, member_count: int, test: ChiSquared) -> None:
    if not isinstance(test, ChiSquared):
        raise ValueError(
            "test must be the result of lr_test, score_test or wald_test, not "
            f"{type(test).__name__}"
        )
    if np.shape(test.statistic) != (member_count,):
        raise ValueError(
            f"test must have the {member_count:,} members of fits, not {np.size(test.statistic):,}"
        )
    if not (fits.groups is None or test.groups is None or np.array_equal(fits.groups, test.groups)):
        raise ValueError("test must have the members of fits, but their labels in groups differ")


def _read_log_pvalues(test: ChiSquared | ArrayLike) -> Array:
    if isinstance(test, ChiSquared):
        if test.adjustment is not None:
            raise ValueError(
                "adjusted p-values are not uniform under the null; pass the test before "
                "adjust_pvalues"
            )
        return np.ravel(test.log_pvalue)
    pvalues = np.ravel(np.ma.filled(np.ma.asarray(test, float), np.nan))
    if len(invalid_values := pvalues[(pvalues < 0) | (pvalues > 1)]):
        raise ValueError(f"p-values must be between 0 and 1, not {invalid_values[0]:g}")
    with np.errstate(divide="ignore"):
        return np.log(pvalues)


def _compute_order_statistic_limits(ranks: Array, test_count: int, level: float) -> Array:
    """Return the limits of -log10 of uniform order statistics, which have beta distributions."""
    special = checks.import_optional_dependency("scipy.special", "plot")
    probabilities = np.array([[1 + level], [1 - level]]) / 2
    return -np.log10(special.betaincinv(ranks, test_count + 1 - ranks, probabilities))


def _clip_infinite_values(values: Array) -> Array:
    """Move each infinite value to just outside the range of 0 and the finite values."""
    finite_values = values[np.isfinite(values)]
    low = finite_values.min(initial=0)
    high = finite_values.max(initial=0)
    margin = _MARGIN_FRACTION * (high - low) or 1
    return np.clip(values, low - margin, high + margin)


def _choose_height_scale(ax: Axes, heights: Array) -> None:
    """Keep a few extreme p-values from compressing all the others into the bottom of the axes."""
    if np.max(heights, initial=0, where=np.isfinite(heights)) <= _MAX_LINEAR_HEIGHT:
        return
    ticker = checks.import_optional_dependency("matplotlib.ticker", "plot")
    ax.set_yscale("symlog", linthresh=_LINEAR_THRESHOLD)
    ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    # Minor ticks at 1 to 9 times each power of ten show where the scale changes.
    minor_ticks = np.outer(10.0 ** np.arange(10), np.arange(1, 10)).ravel()
    ax.yaxis.set_minor_locator(ticker.FixedLocator(minor_ticks))
    ax.autoscale_view()


def _extend_top_limit(ax: Axes, fraction: float) -> None:
    """Raise the upper limit of the y axis by `fraction` of its length on the screen."""
    transform = ax.yaxis.get_transform()
    low, high = transform.transform(np.array(ax.get_ylim()))
    limits = transform.inverted().transform(np.array([low, high + fraction * (high - low)]))
    ax.set_ylim(*limits)


def _choose_point_style(point_count: int) -> ArtistOptions:
    is_large = point_count > _MAX_VECTOR_POINT_COUNT
    return {"markersize": 2.5 if is_large else 4, "markeredgewidth": 0, "rasterized": is_large}


def _create_legend_handle(ax: Axes, marker: str, color: str) -> Any:
    """Return an empty line, so that the legend's marker is legible however small the points are."""
    return ax.plot([], [], linestyle="none", marker=marker, color=color, markersize=5)[0]


def _add_point_labels(ax: Axes, labels: Sequence[Any], x: Array, y: Array) -> None:
    """Label each point on a side where the text is inside the axes and overlaps no other label."""
    centre = np.mean(ax.get_xlim())
    boxes: list[Any] = []
    for label, point in zip(labels, zip(x, y, strict=True), strict=True):
        outward_sign = 1 if point[0] > centre else -1
        for sign in outward_sign, -outward_sign:
            text = ax.annotate(
                str(label),
                point,
                (sign * _LABEL_OFFSET_POINTS, 0),
                textcoords="offset points",
                horizontalalignment="left" if sign > 0 else "right",
                verticalalignment="center",
                fontsize="small",
                in_layout=False,
                **canvas.LITERAL_TEXT_OPTIONS,
            )
            box = text.get_window_extent()
            if ax.bbox.x0 <= box.x0 and box.x1 <= ax.bbox.x1 and not box.count_overlaps(boxes):
                boxes.append(box)
                break
            text.remove()
