"""A caterpillar plot of the random effects of a fit."""

import numpy as np

from jaxml.data import checks
from jaxml.mixed.result import MixedFit
from jaxml.plot import canvas
from jaxml.plot.canvas import Axes
from jaxml.plot.inspection import compute_critical_z

_MAX_TICK_LABEL_COUNT = 50


def caterpillar(
    fit: MixedFit,
    group: str | None = None,
    effect: str | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the sorted conditional modes of one random effect, with normal intervals.

    The intervals use the conditional standard deviations in `fit.random_sd`. The levels of the
    grouping factor are labelled if there are at most 50.

    Args:
        fit: A fit with random effects.
        group: A grouping factor: a key of `fit.random`. Defaults to the first.
        effect: A column of `fit.random[group]`. Defaults to the first.
        level: The probability of each interval.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` has no random effects, `group` or `effect` is unknown, or `level` is
            not between 0 and 1.
    """
    if not isinstance(fit, MixedFit):
        raise ValueError(f"{fit.model.name} has no random effects")
    group = next(iter(fit.random)) if group is None else group
    checks.check_parameter_names("group", [group], fit.random)
    effect = fit.random[group].columns[0] if effect is None else effect
    checks.check_parameter_names("effect", [effect], list(fit.random[group].columns))
    modes = fit.random[group][effect]
    standard_deviations = fit.random_sd[group][effect]
    order = np.argsort(modes.to_numpy())
    ranks = np.arange(len(modes))
    ax = canvas.ensure_axes(ax)
    sorted_modes = modes.to_numpy()[order]
    margins = compute_critical_z(level) * standard_deviations.to_numpy()[order]
    ax.axvline(0, color="0.7", linewidth=1)
    ax.hlines(ranks, sorted_modes - margins, sorted_modes + margins, color="C0", alpha=0.5)
    ax.plot(sorted_modes, ranks, ".", color="C0")
    tick_count = len(ranks) if len(ranks) <= _MAX_TICK_LABEL_COUNT else 0
    tick_labels = list(map(str, modes.index[order[:tick_count]]))
    ax.set_yticks(ranks[:tick_count], tick_labels, **canvas.LITERAL_TEXT_OPTIONS)
    canvas.set_axis_labels(ax, x=effect, y=group)
    return ax
