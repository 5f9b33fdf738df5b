"""Validation of class labels of any type, and their encoding as class indices.

An argument `name` identifies the user's argument in error messages.
"""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import labels as data_labels
from jaxml.data.alignment import check_row_alignment
from jaxml.data.conversion import convert_to_array


class EncodedLabels(NamedTuple):
    """Labels as indices into a list of classes: the label of row i is `classes[codes[i]]`."""

    classes: list[Any]
    codes: np.ndarray


def validate_labels(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as a 1-D array, after checking that all are labels of one kind."""
    column = _convert_to_column(values, name)
    if column.dtype.kind in "biuUS":
        return column
    if column.dtype.kind == "f":
        integer_mask = np.isfinite(column) & (column == np.trunc(column))
        if not integer_mask.all():
            row_index = int(integer_mask.argmin())
            raise _create_label_error(name, row_index, column[row_index].item())
        return column
    if column.dtype != object or not set(map(type, column.tolist())) <= {str, int}:
        # Convert dates of any type to NumPy's, which compare equal across units.
        column = np.fromiter(data_labels.normalise_labels(column), object)
    _check_object_labels(column.tolist(), name)
    return column


def validate_label_pair(gold: ArrayLike, predicted: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return both as 1-D arrays, after checking that they can be compared row by row."""
    check_row_alignment(gold=gold, predicted=predicted)
    gold_labels = validate_labels(gold, "gold")
    predicted_labels = validate_labels(predicted, "predicted")
    if len(gold_labels) != len(predicted_labels):
        raise ValueError(
            f"gold has {len(gold_labels)} labels and predicted has {len(predicted_labels)}; "
            "they must have the same length"
        )
    if _get_label_kind(gold_labels.item(0)) != _get_label_kind(predicted_labels.item(0)):
        raise ValueError(
            f"gold and predicted hold different kinds of label, such as {gold_labels.item(0)!r} "
            f"and {predicted_labels.item(0)!r}, which can never match; convert one of them"
        )
    return gold_labels, predicted_labels


def encode_validated_labels(column: np.ndarray) -> EncodedLabels:
    """Encode the result of `validate_labels`, with its sorted distinct labels as the classes."""
    classes, codes = data_labels.encode_label_array("labels", column)
    if codes.min() < 0:
        # A fit treats a blank string as missing (a negative code), but metrics treat it as a label.
        classes, codes = np.unique(column, return_inverse=True)
    return EncodedLabels(classes.tolist(), codes)


def encode_label_pair(gold: ArrayLike, predicted: ArrayLike) -> tuple[EncodedLabels, EncodedLabels]:
    """Validate and encode both arguments, with the sorted union of their labels as the classes."""
    encoded_gold, encoded_predicted = map(
        encode_validated_labels, validate_label_pair(gold, predicted)
    )
    classes = sorted({*encoded_gold.classes, *encoded_predicted.classes})
    return _remap_codes(encoded_gold, classes), _remap_codes(encoded_predicted, classes)


def reorder_classes(encoded: EncodedLabels, labels: ArrayLike) -> EncodedLabels:
    """Re-encode `encoded` with the user's `labels` as the classes, in that order."""
    requested = encode_validated_labels(validate_labels(labels, "labels"))
    if len(requested.classes) != len(requested.codes):
        raise ValueError("labels names a class more than once")
    if omitted_classes := sorted(set(encoded.classes) - set(requested.classes)):
        raise ValueError(f"labels leaves out {omitted_classes[0]!r}, which occurs in the data")
    return _remap_codes(encoded, [requested.classes[code] for code in requested.codes])


def _remap_codes(encoded: EncodedLabels, classes: list[Any]) -> EncodedLabels:
    if classes == encoded.classes:
        return EncodedLabels(classes, encoded.codes)
    codes = data_labels.remap_label_codes(encoded.codes, encoded.classes, classes)
    return EncodedLabels(classes, codes)


def _convert_to_column(values: ArrayLike, name: str) -> np.ndarray:
    """Convert non-empty `values` of shape (rows,) or (rows, 1) to shape (rows,)."""
    column = np.asarray(convert_to_array(name, values))
    if column.size == 0:
        raise ValueError(f"{name} is empty")
    if column.ndim == 0:
        raise ValueError(f"{name} must be a sequence of labels, got one {type(values).__name__}")
    if column.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must hold one label per row, got shape {column.shape}; "
            "if its rows are probabilities or one-hot, take the argmax of each"
        )
    return column.reshape(-1)


def _check_object_labels(labels: list[Any], name: str) -> None:
    """Raise ValueError unless all of `labels` are valid and of one kind."""
    try:
        kinds = {_get_label_kind(label) for label in set(labels)}
    except TypeError:
        raise ValueError(f"{name} must hold one label per row, not a collection") from None
    if None in kinds:
        row_index = next(
            index for index, label in enumerate(labels) if _get_label_kind(label) is None
        )
        raise _create_label_error(name, row_index, labels[row_index])
    if len(kinds) > 1:
        first_kind = _get_label_kind(labels[0])
        row_index = next(
            index for index, label in enumerate(labels) if _get_label_kind(label) != first_kind
        )
        raise ValueError(
            f"{name} mixes kinds of label: {labels[0]!r} at row 0 and "
            f"{labels[row_index]!r} at row {row_index}"
        )


def _get_label_kind(label: Any) -> type | None:
    """Return the type that represents all labels that can equal `label`; None if it is invalid."""
    if isinstance(label, str):
        return str
    if isinstance(label, bytes):
        return bytes
    if isinstance(label, np.datetime64 | np.timedelta64):
        return None if np.isnat(label) else type(label)
    if isinstance(label, Real | np.bool_) and float(label).is_integer():
        return int
    return None


def _create_label_error(name: str, row_index: int, label: Any) -> ValueError:
    if data_labels.is_missing(label):
        return ValueError(
            f"{name} has a missing label ({label}) at row {row_index}; drop or fill it"
        )
    if isinstance(label, Real):
        return ValueError(
            f"{name} has {label} at row {row_index}, which is not a class label; "
            "convert probabilities or scores to labels first, as in p > 0.5"
        )
    return ValueError(
        f"{name} has {label!r} at row {row_index}; "
        "labels must be whole numbers, booleans, strings or dates"
    )
