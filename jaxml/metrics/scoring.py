"""Metrics that compare predicted probabilities or scores with gold (true) labels."""

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data.alignment import check_row_alignment, find_permutation, is_default_index
from jaxml.data.columns import get_label_dtype_source
from jaxml.data.containers import get_axis_labels, get_declared_levels
from jaxml.metrics.arrays import check_entries, to_float_array
from jaxml.metrics.labels import (
    EncodedLabels,
    encode_validated_labels,
    reorder_classes,
    validate_labels,
)
from jaxml.runtime.arrays import BoolArray, FloatArray

# Large enough to accept probabilities that were rounded to three decimals.
_ROW_SUM_TOLERANCE = 0.005


def log_loss(
    gold: ArrayLike, probabilities: ArrayLike, *, labels: ArrayLike | None = None
) -> float:
    """Compute the mean of -log P(gold label) over the rows.

    >>> round(log_loss(["no", "yes"], [0.5, 0.5]), 4)
    0.6931

    Args:
        gold: The true label of each row.
        probabilities: Shape (rows, classes), with the classes in sorted order. For two classes it
            may be a vector of the probabilities of the second. A frame whose columns are named
            after the classes is matched by name.
        labels: The class of each column. It is required if the columns are not in sorted order, if
            `gold` lacks a class (unless the classes are 0 and 1), or if `gold` is a categorical
            whose declared order is not sorted.

    Returns:
        The loss in nats. Probabilities are not clipped, so it is infinite if a gold label has
        probability 0.

    Raises:
        ValueError: If `gold` has an invalid label; if `probabilities` does not have one row per
            label and one column per class; or if a probability is missing or outside [0, 1], or a
            row does not sum to 1 within 0.005.
    """
    encoded_gold, array = _validate_scores(gold, probabilities, "probabilities", labels)
    check_entries((array >= 0) & (array <= 1), array, "probabilities must lie between 0 and 1")
    with np.errstate(divide="ignore"):
        if array.ndim == 1:
            # Use log1p, because 1 - p rounds to 1 for a tiny p and would give a loss of 0.
            log_probabilities = np.where(encoded_gold.codes == 1, np.log(array), np.log1p(-array))
        else:
            row_sums = np.einsum("ij->i", array)
            normalised_mask = np.abs(row_sums - 1) <= _ROW_SUM_TOLERANCE
            check_entries(normalised_mask, row_sums, "each row of probabilities must sum to 1")
            log_probabilities = np.log(array[np.arange(len(array)), encoded_gold.codes])
    return abs(float(log_probabilities.mean()))


def roc_auc(gold: ArrayLike, scores: ArrayLike, *, labels: ArrayLike | None = None) -> float:
    """Compute the area under the ROC curve.

    It is the probability that a row of the second class has a higher score than a row of the first
    class, with ties counted as one half.

    >>> roc_auc([0, 0, 1, 1], [0.1, 0.6, 0.5, 0.9])
    0.75

    Args:
        gold: The true label of each row.
        scores: Any real numbers, in the layout of `probabilities` in `log_loss`.
        labels: The class of each column, as for `log_loss`.

    Returns:
        The area. For more than two classes, the unweighted mean of the one-versus-rest areas.

    Raises:
        ValueError: If `gold` has an invalid label or lacks a class, or if `scores` has a missing
            value or does not have one row per label and one column per class.
    """
    encoded_gold, array = _validate_scores(gold, scores, "scores", labels)
    rows_per_class = np.bincount(encoded_gold.codes, minlength=len(encoded_gold.classes))
    if not rows_per_class.all():
        absent_class = encoded_gold.classes[rows_per_class.argmin()]
        raise ValueError(
            f"roc_auc needs rows of every class, and gold has none of {absent_class!r}"
        )
    if len(encoded_gold.classes) == 2:
        positive_class_scores = array if array.ndim == 1 else array[:, 1]
        return _compute_binary_auc(encoded_gold.codes == 1, positive_class_scores)
    class_areas = [
        _compute_binary_auc(encoded_gold.codes == class_index, class_scores)
        for class_index, class_scores in enumerate(array.T)
    ]
    return float(np.mean(class_areas))


def _compute_binary_auc(positive_mask: BoolArray, scores: FloatArray) -> float:
    # Two calls of `sort` are much faster than the one `argsort` that computing ranks would need.
    positive_scores = np.sort(scores.compress(positive_mask))
    negative_scores = np.sort(scores.compress(~positive_mask))
    # Count the pairs in which the negative row's score is less than, or at most, the positive's.
    less_count = np.searchsorted(negative_scores, positive_scores, side="left").sum()
    less_equal_count = np.searchsorted(negative_scores, positive_scores, side="right").sum()
    return int(less_count + less_equal_count) / (2 * len(positive_scores) * len(negative_scores))


def _get_declared_class_order(gold: ArrayLike, encoded_gold: EncodedLabels) -> list[object]:
    """Return the classes that occur, in the order that a categorical `gold` declares, if any."""
    order = get_declared_levels(get_label_dtype_source(gold)) or encoded_gold.classes
    return [label for label in order if label in encoded_gold.classes]


def _find_class_columns(values: ArrayLike, classes: list[object]) -> np.ndarray | None:
    """Return the column index of each class, if the columns are labelled with the classes."""
    axes = get_axis_labels(values)
    if len(axes) != 2 or axes[1] is None or len(classes) < 2 or is_default_index(axes[1]):
        return None
    return find_permutation(axes[1], classes)


def _validate_scores(
    gold: ArrayLike, values: ArrayLike, name: str, labels: ArrayLike | None
) -> tuple[EncodedLabels, FloatArray]:
    """Return the encoded gold labels, and `values` as a vector or a matrix.

    The codes of the labels index the columns of the matrix. `name` identifies `values` in errors.
    """
    check_row_alignment(gold=gold, **{name: values})
    encoded_gold = encode_validated_labels(validate_labels(gold, "gold"))
    array = to_float_array(values, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, classes), got {array.shape}")
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if len(array) != len(encoded_gold.codes):
        raise ValueError(
            f"gold has {len(encoded_gold.codes)} labels and {name} has {len(array)} rows; "
            "they must have the same length"
        )
    check_entries(~np.isnan(array), array, f"{name} must have no missing values")
    class_count = 2 if array.ndim == 1 else array.shape[1]
    if labels is not None:
        encoded_gold = reorder_classes(encoded_gold, labels)
    if (column_indices := _find_class_columns(values, encoded_gold.classes)) is not None:
        return encoded_gold, array[:, column_indices]
    if labels is None:
        declared_order = _get_declared_class_order(gold, encoded_gold)
        if declared_order != encoded_gold.classes:
            raise ValueError(
                f"gold declares the order {declared_order}, which a Fit's columns follow, but "
                f"scikit-learn's are sorted; specify the order of {name} with labels=fit.classes "
                "or labels=model.classes_"
            )
        if class_count == 2 and encoded_gold.classes in ([0], [1]):
            encoded_gold = reorder_classes(encoded_gold, [0, 1])
    if len(encoded_gold.classes) != class_count:
        raise ValueError(
            f"{name} of shape {array.shape} describes {class_count} classes, but "
            f"{'gold' if labels is None else 'labels'} has {len(encoded_gold.classes)}; "
            "pass one column per class, and name the columns with labels= if gold lacks a class"
        )
    return encoded_gold, array
