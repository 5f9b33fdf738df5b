"""A heat map of a classifier's confusion matrix."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxml import metrics
from jaxml.plot import canvas
from jaxml.plot.canvas import ArtistOptions, Axes

_MAX_ANNOTATED_CLASS_COUNT = 15


def confusion_matrix(
    gold: ArrayLike,
    predicted: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    normalise: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the confusion matrix, with gold classes in rows and predicted classes in columns.

    Each entry is annotated with its value. Above 15 classes a colour bar replaces the annotations.

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.
        labels: The order of the classes, as for `metrics.confusion_matrix`.
        normalise: Whether to divide each row by its sum, so that the diagonal is the recall.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `metrics.confusion_matrix` rejects `gold`, `predicted` or `labels`.
    """
    counts = metrics.confusion_matrix(gold, predicted, labels=labels)
    classes: Any = metrics.class_labels(gold, predicted) if labels is None else labels
    class_names = list(map(str, classes))
    class_count = len(counts)
    matrix = counts / np.maximum(counts.sum(1, keepdims=True), 1) if normalise else counts
    max_value = 1 if normalise else int(counts.max())
    ax = canvas.ensure_axes(ax)
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=max_value)
    tick_options = dict(canvas.LITERAL_TEXT_OPTIONS)
    if class_count <= _MAX_ANNOTATED_CLASS_COUNT:
        for (row, column), value in np.ndenumerate(matrix):
            text = f"{value:.2f}" if normalise else f"{value:,}"
            colour = "white" if value > 0.6 * max_value else "black"
            font_size = "medium" if class_count <= 8 else "x-small"
            ax.text(column, row, text, ha="center", va="center", color=colour, size=font_size)
    else:
        ax.figure.colorbar(image, ax=ax, label="share of the gold class" if normalise else "rows")
        # Limit the font size to 70% of the height of a matrix row, at 72 points per inch.
        tick_options["size"] = min(8, 0.7 * 72 * ax.bbox.height / ax.figure.dpi / class_count)
    should_rotate = class_count * max(map(len, class_names)) > 36
    rotation_options: ArtistOptions = {"rotation": 90} if should_rotate else {}
    ax.set_xticks(range(class_count), class_names, **tick_options, **rotation_options)
    ax.set_yticks(range(class_count), class_names, **tick_options)
    ax.tick_params(length=0)
    canvas.set_axis_labels(ax, x="predicted", y="gold")
    return ax
