"""Metrics that compare predicted labels with gold (true) labels.

The classes are the sorted labels that occur in `gold` or `predicted`. A ratio of 0/0 counts as 0.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxml.metrics.labels import encode_label_pair, reorder_classes, validate_label_pair
from jaxml.runtime.arrays import FloatArray, IntArray

Average = Literal["macro", "micro", "weighted"]


class _ClassCounts(NamedTuple):
    """The number of rows in each class: TP, TP + FN and TP + FP."""

    classes: list[Any]
    true_positive_counts: np.ndarray
    gold_counts: np.ndarray
    predicted_counts: np.ndarray


# Each metric returns its numerators and denominators, so that a micro average can pool each.
_RatioFunction = Callable[[_ClassCounts], tuple[np.ndarray, np.ndarray]]
_RATIO_FUNCTIONS: dict[str, _RatioFunction] = {
    "precision": lambda counts: (counts.true_positive_counts, counts.predicted_counts),
    "recall": lambda counts: (counts.true_positive_counts, counts.gold_counts),
    "f1": lambda counts: (
        2 * counts.true_positive_counts,
        counts.gold_counts + counts.predicted_counts,
    ),
}


def class_labels(gold: ArrayLike, predicted: ArrayLike) -> list[Any]:
    """Return the classes, in the order of every per-class result.

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.

    Returns:
        The sorted distinct labels that occur in either argument.

    Raises:
        ValueError: If the labels are invalid, as for `accuracy`.
    """
    return encode_label_pair(gold, predicted)[0].classes


def accuracy(gold: ArrayLike, predicted: ArrayLike) -> float:
    """Compute the proportion of rows whose predicted label equals the gold label.

    >>> accuracy(["cat", "dog"], ["cat", "cat"])
    0.5

    Args:
        gold: The true label of each row: integers, Booleans, strings or dates, with shape (rows,)
            or (rows, 1).
        predicted: The predicted label of each row.

    Returns:
        A number from 0 to 1.

    Raises:
        ValueError: If an argument is empty or has a missing or invalid label; if the labels are of
            different kinds, such as numbers and strings; or if the arguments have different
            lengths, or the same index in different orders.
    """
    gold_labels, predicted_labels = validate_label_pair(gold, predicted)
    return int(np.count_nonzero(gold_labels == predicted_labels)) / len(gold_labels)


def confusion_matrix(
    gold: ArrayLike, predicted: ArrayLike, *, labels: ArrayLike | None = None
) -> IntArray:
    """Count the rows with each combination of gold class and predicted class.

    >>> confusion_matrix(["cat", "dog"], ["cat", "cat"]).tolist()
    [[1, 0], [1, 0]]

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.
        labels: The order of the classes, which may include classes that do not occur. Defaults to
            `class_labels(gold, predicted)`.

    Returns:
        Counts of shape (classes, classes), with gold classes in rows and predicted ones in columns.

    Raises:
        ValueError: If the labels are invalid, as for `accuracy`, or `labels` repeats a class or
            omits one that occurs.
    """
    encoded_gold, encoded_predicted = encode_label_pair(gold, predicted)
    if labels is not None:
        encoded_gold = reorder_classes(encoded_gold, labels)
        encoded_predicted = reorder_classes(encoded_predicted, labels)
    class_count = len(encoded_gold.classes)
    flat_indices = encoded_gold.codes * class_count + encoded_predicted.codes
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def precision(
    gold: ArrayLike, predicted: ArrayLike, average: Average | None = "macro"
) -> float | FloatArray:
    """Compute the precision, TP / (TP + FP), which is 0 for a class that is never predicted.

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.
        average: "macro" is the unweighted mean over classes. "micro" pools the counts of all
            classes first. "weighted" weights each class by its number of gold rows. None does not
            average.

    Returns:
        The average, or an array in the order of `class_labels` if `average` is None.

    Raises:
        ValueError: If the labels are invalid, as for `accuracy`, or `average` is unknown.
    """
    return _compute_metric("precision", _count_by_class(gold, predicted), average)


def recall(
    gold: ArrayLike, predicted: ArrayLike, average: Average | None = "macro"
) -> float | FloatArray:
    """Compute the recall, TP / (TP + FN), which is 0 for a class that is absent from `gold`.

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.
        average: "macro", "micro", "weighted" or None, as for `precision`.

    Returns:
        The average, or an array in the order of `class_labels` if `average` is None.

    Raises:
        ValueError: If the labels are invalid, as for `accuracy`, or `average` is unknown.
    """
    return _compute_metric("recall", _count_by_class(gold, predicted), average)


def f1(
    gold: ArrayLike, predicted: ArrayLike, average: Average | None = "macro"
) -> float | FloatArray:
    """Compute F1, 2 TP / (2 TP + FP + FN): the harmonic mean of a class's precision and recall.

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.
        average: "macro", "micro", "weighted" or None, as for `precision`. "macro" is the mean of
            the per-class F1 scores.

    Returns:
        The average, or an array in the order of `class_labels` if `average` is None.

    Raises:
        ValueError: If the labels are invalid, as for `accuracy`, or `average` is unknown.
    """
    return _compute_metric("f1", _count_by_class(gold, predicted), average)


def report(gold: ArrayLike, predicted: ArrayLike, *, digits: int = 3) -> str:
    """Format a table of the precision, recall and F1 of each class.

    Args:
        gold: The true label of each row.
        predicted: The predicted label of each row.
        digits: The number of decimal places.

    Returns:
        The table, followed by the three averages, the accuracy and any classes with a ratio of 0/0.

    Raises:
        ValueError: If the labels are invalid, as for `accuracy`.
    """
    counts = _count_by_class(gold, predicted)
    row_count = counts.gold_counts.sum()

    def compute_scores(average: Average | None) -> list[float | FloatArray]:
        return [_compute_metric(metric, counts, average) for metric in _RATIO_FUNCTIONS]

    def format_row(title: Any, scores: Iterable[Any], support: int) -> list[str]:
        return [str(title), *(f"{score:.{digits}f}" for score in scores), str(support)]

    class_scores = np.column_stack(compute_scores(None))
    class_rows = map(format_row, counts.classes, class_scores, counts.gold_counts)
    averages: tuple[Average, ...] = ("macro", "micro", "weighted")
    average_rows = [
        format_row(f"{average} average", compute_scores(average), row_count) for average in averages
    ]
    header, *lines = _align_columns(
        [["class", *_RATIO_FUNCTIONS, "support"], *class_rows, *average_rows]
    )
    class_lines = lines[: len(counts.classes)]
    average_lines = lines[len(counts.classes) :]
    correct_count = counts.true_positive_counts.sum()
    summary = f"accuracy {correct_count / row_count:.{digits}f} ({correct_count} of {row_count})"
    notes = _describe_undefined_ratios(counts)
    return "\n".join([header, *class_lines, "", *average_lines, "", summary, *notes])


def _count_by_class(gold: ArrayLike, predicted: ArrayLike) -> _ClassCounts:
    encoded_gold, encoded_predicted = encode_label_pair(gold, predicted)
    class_count = len(encoded_gold.classes)
    # Count (gold class, is correct) pairs, because the confusion matrix has class_count**2 entries.
    flat_indices = 2 * encoded_gold.codes + (encoded_gold.codes == encoded_predicted.codes)
    outcome_counts = np.bincount(flat_indices, minlength=2 * class_count).reshape(class_count, 2)
    false_negative_counts, true_positive_counts = outcome_counts.T
    return _ClassCounts(
        classes=encoded_gold.classes,
        true_positive_counts=true_positive_counts,
        gold_counts=true_positive_counts + false_negative_counts,
        predicted_counts=np.bincount(encoded_predicted.codes, minlength=class_count),
    )


def _compute_metric(
    metric: str, counts: _ClassCounts, average: Average | None
) -> float | FloatArray:
    numerators, denominators = _RATIO_FUNCTIONS[metric](counts)
    class_scores = numerators / np.maximum(denominators, 1)
    match average:
        case None:
            return class_scores
        case "macro":
            return float(class_scores.mean())
        case "micro":
            return float(numerators.sum() / denominators.sum())
        case "weighted":
            return float(np.average(class_scores, weights=counts.gold_counts))
    raise ValueError(f"average must be 'macro', 'micro', 'weighted' or None, got {average!r}")


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Return one line per row, with the first column left-aligned and the others right-aligned."""
    title_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([title.ljust(title_width), *map(str.rjust, entries, widths)])
        for title, *entries in rows
    ]


def _describe_undefined_ratios(counts: _ClassCounts) -> list[str]:
    """Return one line for each metric whose denominator is 0 for some classes."""
    denominators_by_cause = {
        "never predicted, so precision": counts.predicted_counts,
        "absent from gold, so recall": counts.gold_counts,
    }
    return [
        f"{cause} is 0/0, counted as 0: "
        + ", ".join(str(counts.classes[index]) for index in np.flatnonzero(denominators == 0))
        for cause, denominators in denominators_by_cause.items()
        if not denominators.all()
    ]
