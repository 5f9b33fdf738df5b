"""A plot of one measure of a simulation against a variable of its grid."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxml.plot import canvas
from jaxml.plot.canvas import Axes
from jaxml.runtime.arrays import Array
from jaxml.simulation.cells import create_label
from jaxml.simulation.measures import MEASURE_NAMES
from jaxml.simulation.results import Simulation
from jaxml.simulation.study import Study

type _Record = dict[str, Any]

_LINE_STYLES = "-", "--", ":", "-."
_MARKERS = "o", "s", "^", "D", "v", "P", "X"

_MCSE_MULTIPLIER = 1.96
_LOG_AXIS_RATIO = 20
"""Positive values whose extremes have at least this ratio are drawn on a logarithmic axis."""


def simulation(
    result: Simulation | Study,
    measure: str,
    x: str,
    *,
    at: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a measure against a grid variable, with a colour for each estimator.

    Error bars are 95% Monte Carlo intervals, for the measures that have a standard error. Each
    combination of the other variables and the parameters has its own line style and marker. A
    black line marks no bias, or the nominal coverage or size.

    Args:
        result: The result of `jaxml.run_simulation` or `jaxml.study`.
        measure: A column of `result.table()`, such as "bias" or "coverage".
        x: A variable of the grid, "parameter" or "estimator". A study has "n".
        at: The one value to show of some other variables, of "parameter" or of "estimator".
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `measure` or `x` is unknown, `at` matches no row, or no matching row has a
            finite value of `measure`.
    """
    table = result if isinstance(result, Simulation) else result._simulation
    key_names = list(table._rows[0].keys)
    if measure not in MEASURE_NAMES:
        raise ValueError(f"measure must be one of {', '.join(MEASURE_NAMES)}; not {measure!r}")
    for name in (x, *(at or {})):
        if name not in key_names:
            raise ValueError(f"x and the keys of at must be among {key_names}; not {name!r}")
    records = _select_records(table._records, at or {})
    if not _has_finite_value(records, measure):
        raise ValueError(f"none of these rows has a finite {measure}")

    ax = canvas.ensure_axes(ax)
    style_names = [
        name
        for name in key_names
        if name not in (x, "estimator") and len(_list_values(records, name)) > 1
    ]
    legend_entries = _draw_lines(ax, records, measure, x, style_names)
    _draw_reference_line(ax, measure, table.level)
    parameters = _list_values(records, "parameter")
    y_label = measure.replace("_", " ") + (f": {parameters[0]}" if len(parameters) == 1 else "")
    canvas.set_axis_labels(ax, x=x, y=y_label)
    if any(legend_entries.values()):
        canvas.add_legend(ax, legend_entries, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _draw_lines(
    ax: Axes, records: list[_Record], measure: str, x: str, style_names: list[str]
) -> dict[Any, str]:
    """Draw a line for each estimator and combination of `style_names`, and return their labels."""
    x_values = _list_values(records, x)
    x_positions = _set_x_axis(ax, x_values)
    line_styles = itertools.cycle(_LINE_STYLES if _is_numeric(x_values) else [""])
    styles = {
        key: {"ls": next(line_styles), "marker": _MARKERS[index % len(_MARKERS)]}
        for index, key in enumerate(_group_records(records, style_names))
    }
    groups = _group_records(records, [] if x == "estimator" else ["estimator"])
    labels = {}
    for index, (estimator_key, group) in enumerate(groups.items()):
        # A small shift in points keeps the error bars of equal values apart.
        transform = ax.transData + _create_shift(ax, 4 * (index - (len(groups) - 1) / 2))
        for style_key, series in _group_records(group, style_names).items():
            if not _has_finite_value(series, measure):
                continue
            positions = np.array([x_positions[record[x]] for record in series])
            options = styles[style_key] | {"color": f"C{index}"}
            artists = _draw_series(ax, positions, series, measure, options)
            for artist in artists:
                artist.set_transform(transform)
            parts = [*map(str, estimator_key), *map(_format_key, style_names, style_key)]
            labels[artists[0]] = ", ".join(parts)
    return labels


def _has_finite_value(records: list[_Record], measure: str) -> bool:
    return any(np.isfinite(record[measure]) for record in records)


def _select_records(records: list[_Record], at: Mapping[str, Any]) -> list[_Record]:
    for name, value in at.items():
        values = _list_values(records, name)
        label = create_label(name, value)
        records = [record for record in records if record[name] == label]
        if not records:
            raise ValueError(f"at[{name!r}] must be one of {values}, not {value!r}")
    return records


def _list_values(records: list[_Record], name: str) -> list[Any]:
    return list(dict.fromkeys(record[name] for record in records))


def _group_records(records: list[_Record], names: Sequence[str]) -> dict[Any, list[_Record]]:
    groups: dict[Any, list[_Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[name] for name in names), []).append(record)
    return groups


def _format_key(name: str, value: Any) -> str:
    return value if name == "parameter" else f"{name} = {value}"


def _is_numeric(values: list[Any]) -> bool:
    return all(type(value) in (int, float) and np.isfinite(value) for value in values)


def _set_x_axis(ax: Axes, values: list[Any]) -> dict[Any, float]:
    """Set the scale and the ticks, and return the position of each of `values`."""
    is_numeric = _is_numeric(values)
    positions = values if is_numeric else list(range(len(values)))
    if is_numeric and 0 < _LOG_AXIS_RATIO * min(values) <= max(values):
        ax.set_xscale("log")
    if not is_numeric:
        ax.set_xticks(positions, list(map(str, values)), **canvas.LITERAL_TEXT_OPTIONS)
        ax.set_xlim(-0.5, len(values) - 0.5)
    elif len(values) <= 8:
        ax.set_xticks(positions, [f"{value:g}" for value in values])
        ax.minorticks_off()
    return dict(zip(values, positions, strict=True))


def _create_shift(ax: Axes, point_count: float) -> Any:
    from matplotlib.transforms import ScaledTranslation

    return ScaledTranslation(point_count / 72, 0, ax.figure.dpi_scale_trans)


def _draw_series(
    ax: Axes, positions: Array, series: list[_Record], measure: str, options: canvas.ArtistOptions
) -> list[Any]:
    """Draw a line with its error bars, and return the line and then the other artists."""
    order = np.argsort(positions)
    values = np.array([record[measure] for record in series])[order]
    mcse = np.array([record.get(f"{measure}_mcse", np.nan) for record in series])[order]
    values = np.where(np.isfinite(values), values, np.nan)
    margins = _MCSE_MULTIPLIER * mcse if f"{measure}_mcse" in MEASURE_NAMES else None
    container = ax.errorbar(positions[order], values, margins, ms=4, lw=1.3, **options)
    return container.get_children()


def _draw_reference_line(ax: Axes, measure: str, level: float) -> None:
    references = {"bias": 0, "median_bias": 0, "coverage": level, "rejection_rate": 1 - level}
    if measure in references:
        ax.axhline(references[measure], color="black", lw=0.8, zorder=1)
