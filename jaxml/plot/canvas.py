"""Helpers that create axes and draw text that is never parsed as mathtext or TeX."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxml.data import checks

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.axis

# The aliases are evaluated lazily, so Matplotlib is imported only when a plot is drawn.
type Axes = matplotlib.axes.Axes
type Axis = matplotlib.axis.Axis

type Axes3D = Any
"""`mpl_toolkits.mplot3d.Axes3D`, which has no type annotations."""

type ArtistOptions = dict[str, Any]
"""Keyword arguments for a Matplotlib artist."""

type LegendEntries = dict[Any, str]
"""The label of each artist."""

_LEGEND_OFFSET_FONT_SIZES = 3.3
"""The height of the tick labels and the label of an x axis."""

_MAX_LEGEND_COLUMN_COUNT = 4

_MAX_LEGEND_WIDTH_RATIO = 1.25
"""Relative to the axes. A legend may extend under the y axis's labels and a colour bar."""

LITERAL_TEXT_OPTIONS: ArtistOptions = {"parse_math": False, "usetex": False}


def ensure_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    """Return `ax` after checking its `projection`, or the axes of a new figure if it is None."""
    if ax is None:
        pyplot = checks.import_optional_dependency("matplotlib.pyplot", "plot")
        figure = pyplot.figure(layout="constrained")
        return figure.add_subplot(projection=projection)
    if projection and ax.name != projection:
        raise ValueError(f'ax must be created with projection="{projection}"; not "{ax.name}"')
    return ax


def set_axis_labels(ax: Axes, **labels: str) -> None:
    """Set the label of each axis that is passed as a keyword: `x`, `y` or `z`."""
    for axis_name, label in labels.items():
        getattr(ax, f"set_{axis_name}label")(label, **LITERAL_TEXT_OPTIONS)


def get_legend_entries(ax: Axes) -> LegendEntries:
    """Return the labelled artists of `ax`, except those whose label starts with "_"."""
    return dict(zip(*ax.get_legend_handles_labels(), strict=True))


def add_legend(ax: Axes, entries: Mapping[Any, str] | None = None, **options: Any) -> None:
    """Add a legend, unless it would be empty.

    Args:
        ax: The axes.
        entries: The label of each artist. Defaults to every labelled artist of `ax`.
        **options: Keyword arguments for `Axes.legend`.
    """
    entries = entries or get_legend_entries(ax)
    if not entries:
        return
    # Set the labels afterwards, because `Axes.legend` may drop a label that starts with "_".
    legend = ax.legend(list(entries), [""] * len(entries), **{"frameon": False} | options)
    for text, label in zip(legend.get_texts(), entries.values(), strict=True):
        text.set(text=label, **LITERAL_TEXT_OPTIONS)


def add_legend_below(ax: Axes, entries: LegendEntries) -> None:
    """Add a legend under the x axis, where it covers no data, in as many columns as fit."""
    transforms = checks.import_optional_dependency("matplotlib.transforms", "plot")
    offset_points = _LEGEND_OFFSET_FONT_SIZES * float(ax.xaxis.label.get_fontsize())
    offset = transforms.ScaledTranslation(0, -offset_points / 72, ax.figure.dpi_scale_trans)
    for column_count in range(_MAX_LEGEND_COLUMN_COUNT, 0, -1):
        add_legend(
            ax,
            entries,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=ax.transAxes + offset,
            ncols=column_count,
            fontsize="small",
            columnspacing=1.2,
            borderaxespad=0,
        )
        if (legend := ax.get_legend()) is None:
            return
        extent = legend.get_window_extent()
        if extent.width <= _MAX_LEGEND_WIDTH_RATIO * ax.bbox.width:
            break
    _reserve_space_below(ax, extent.height)


def _reserve_space_below(ax: Axes, height_pixels: float) -> None:
    """Raise the bottom of `ax`, unless a layout engine will. The axes keep half their height."""
    figure = ax.get_figure(root=True)
    if figure is None or figure.get_layout_engine() is not None:
        return
    left, bottom, width, height = ax.get_position().bounds
    reserved_height = height * min(height_pixels / ax.bbox.height, 0.5)
    ax.set_position((left, bottom + reserved_height, width, height - reserved_height))
    # `set_position` excludes the axes from any later `tight_layout`.
    ax.set_in_layout(True)


def set_integer_ticks(axis: Axis) -> None:
    ticker = checks.import_optional_dependency("matplotlib.ticker", "plot")
    axis.set_major_locator(ticker.MaxNLocator(integer=True))
