"""A plot of the regularisation path: coefficients against the strength of the penalty."""

import numpy as np

from jaxml.estimation.path import PathFit
from jaxml.plot import canvas
from jaxml.plot.canvas import Axes

_MAX_LEGEND_ENTRY_COUNT = 10


def path(fit: PathFit, ax: Axes | None = None) -> Axes:
    """Plot each penalised coefficient against the strength of the penalty.

    The strength decreases from left to right on a log scale, so a strength of 0 is omitted. The
    legend names the first ten coefficients to become non-zero, and the others are grey.

    Args:
        fit: The result of `fit_path`.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` is not the result of `fit_path`, or has no positive strength.
    """
    if not hasattr(fit, "strengths"):
        raise ValueError(f"fit must be the result of fit_path; got {type(fit).__name__}")
    member_indices = np.argsort(-fit.strengths)
    member_indices = member_indices[fit.strengths[member_indices] > 0]
    if not len(member_indices):
        raise ValueError("fit has no positive strength to draw on a log scale")
    strengths = fit.strengths[member_indices]
    ax = canvas.ensure_axes(ax)
    labels, coefficients = fit._get_coefficients()
    coefficients = coefficients[member_indices]

    nonzero_mask = np.nan_to_num(coefficients) != 0
    ever_nonzero_mask = nonzero_mask.any(0)
    first_nonzero_indices = np.where(ever_nonzero_mask, nonzero_mask.argmax(0), len(strengths))
    # Coefficients that become non-zero at the same strength are ranked by their final magnitude.
    final_magnitudes = np.abs(np.nan_to_num(coefficients[-1]))
    ranking = np.lexsort([-final_magnitudes, first_nonzero_indices])
    labelled_indices = ranking[: min(_MAX_LEGEND_ENTRY_COUNT, ever_nonzero_mask.sum())]

    ax.plot(strengths, np.delete(coefficients, labelled_indices, 1), color="0.75", linewidth=0.8)
    lines = ax.plot(strengths, coefficients[:, labelled_indices])
    ax.set_xscale("log")
    ax.xaxis.set_inverted(True)
    canvas.set_axis_labels(ax, x="strength", y="coefficient")
    legend_entries = {
        line: labels[index] for line, index in zip(lines, labelled_indices, strict=True)
    }
    canvas.add_legend(ax, legend_entries, fontsize="small")
    return ax
