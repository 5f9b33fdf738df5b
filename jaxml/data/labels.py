"""Encoding of labels of any type as integer codes, for responses, groups, factors and metrics."""

import datetime
from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

import jax
import numpy as np

from jaxml.data.containers import has_numpy_dtype, is_instance
from jaxml.data.conversion import MAX_EXACT_INTEGER
from jaxml.runtime.arrays import Array

_TEXT_SAMPLE_SIZE = 1024


def encode_label_array(name: str, array: Array) -> tuple[Array, Array]:
    """Return the sorted unique labels, and each entry's index in them (-1 if it is missing)."""
    entries = array.ravel()
    # A StringDType array may hold a null, which NumPy does not sort.
    if entries.dtype.kind in "OT":
        labels, codes = _encode_objects(name, entries.tolist())
    elif _has_small_integer_range(entries):
        labels, codes = _encode_by_counting(entries)
    elif entries.dtype.kind in "US" and entries.size:
        labels, codes = _encode_text(entries)
    else:
        labels, codes = np.unique(entries, return_inverse=True)
    if (missing_mask := compute_missing_mask(labels)).any():
        labels = labels[~missing_mask]
        codes = np.where(missing_mask, -1, np.cumsum(~missing_mask) - 1)[codes]
    return labels, codes.reshape(array.shape)


def match_labels(labels: Array | Sequence[Any], known_labels: Array | Sequence[Any]) -> Array:
    """Return the index of each label in `known_labels`, or -1.

    Dates and durations match whatever their unit or library. Pass arrays as they are: `tolist`
    turns nanosecond dates into integers.
    """
    return _find_indices(normalise_labels(labels), normalise_labels(known_labels))


def normalise_labels(labels: Array | Sequence[Any]) -> list[Any]:
    """Return hashable labels that are equal exactly when they denote the same value."""
    if has_numpy_dtype(labels) and (array := np.asarray(labels)).dtype.kind != "O":
        return list(array) if array.dtype.kind in "mM" else array.tolist()
    return [label if type(label) in (str, int) else _normalise_label(label) for label in labels]


def format_label(labels: Array | Sequence[Any], index: int) -> str:
    """Return one label as an error message shows it."""
    (label,) = normalise_labels(labels[index : index + 1])
    return repr(str(label) if isinstance(label, np.datetime64 | np.timedelta64) else label)


def remap_label_codes(
    codes: Array, labels: Array | Sequence[Any], target_labels: Array | Sequence[Any]
) -> Array:
    """Convert `codes` from indices in `labels` to indices in `target_labels`.

    The result is -1 for a code of -1, and for a label that is not in `target_labels`.
    """
    return np.append(match_labels(labels, target_labels), -1)[codes]


def compute_missing_mask(array: Array) -> Array:
    """Return the mask of the entries for which `is_missing` holds."""
    if array.dtype.kind in "OT":
        return np.fromiter(map(is_missing, array.flat), bool, array.size).reshape(array.shape)
    if array.dtype.kind in "US":
        return np.strings.str_len(np.strings.strip(array)) == 0
    return array != array


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT, pandas' NA or blank text."""
    if isinstance(value, str | bytes):
        return not value.strip()
    if isinstance(value, np.ndarray):
        return False
    # For pandas' NA, both `==` and `!=` return NA, which has no truth value.
    return value is None or not ((value == value) is True or (value == value) is np.True_)


def _normalise_label(label: Any) -> Any:
    """Convert dates, durations and zero-dimensional arrays to NumPy scalars.

    NumPy's dates compare and hash equal across units. A date with a time zone is converted to UTC.
    """
    if isinstance(label, tuple):
        return tuple(map(_normalise_label, label))
    if isinstance(label, np.ndarray | jax.Array) and not label.ndim:
        return np.asarray(label)[()]
    if not isinstance(label, datetime.date | datetime.timedelta):
        return label
    if is_missing(label):
        return None
    if is_instance(label, "pandas", "Timestamp") or is_instance(label, "pandas", "Timedelta"):
        return cast(Any, label).to_numpy()
    if isinstance(label, datetime.timedelta):
        return np.timedelta64(label)
    if isinstance(label, datetime.datetime) and label.tzinfo is not None:
        label = label.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(label)


def _find_indices(labels: Sequence[Any], known_labels: Sequence[Any]) -> Array:
    index_by_label = {label: index for index, label in enumerate(known_labels)}
    return np.array([index_by_label.get(label, -1) for label in labels], np.intp)


def _has_small_integer_range(entries: Array) -> bool:
    """Return whether all entries are integers whose range is smaller than the number of entries."""
    if entries.dtype.kind not in "biuf" or not entries.size:
        return False
    low = float(entries.min())
    high = float(entries.max())
    if not (high - low < entries.size and max(-low, high) < MAX_EXACT_INTEGER):
        return False
    return entries.dtype.kind != "f" or bool((entries == np.trunc(entries)).all())


def _encode_by_counting(entries: Array) -> tuple[Array, Array]:
    low = int(entries.min())
    offsets = entries.astype(np.intp, copy=False) - low
    present_mask = np.bincount(offsets) > 0
    labels = (np.flatnonzero(present_mask) + low).astype(entries.dtype)
    return labels, offsets if present_mask.all() else (np.cumsum(present_mask) - 1)[offsets]


def _encode_text(entries: Array) -> tuple[Array, Array]:
    # A strided sample contains the common labels, so only entries with rare labels need sorting.
    common_labels = np.unique(entries[:: 1 + len(entries) // _TEXT_SAMPLE_SIZE])
    codes: Array = np.searchsorted(common_labels[:-1], entries)
    rare_indices = np.flatnonzero(common_labels[codes] != entries)
    rare_labels, rare_codes = np.unique(entries[rare_indices], return_inverse=True)
    codes[rare_indices] = len(common_labels) + rare_codes
    labels, ranks = np.unique(np.concatenate([common_labels, rare_labels]), return_inverse=True)
    return labels, ranks[codes]


def _encode_objects(name: str, entries: list[Any]) -> tuple[Array, Array]:
    try:
        labels = sorted(label for label in set(entries) if not is_missing(label))
    except TypeError as error:
        raise ValueError(f"{name} mixes kinds of label, such as numbers and text") from error
    return _to_label_array(labels), _find_indices(entries, labels)


def _to_label_array(labels: list[Any]) -> Array:
    """Use a NumPy dtype if it holds every label exactly; -1 with 2**63 would give float64."""
    if all(isinstance(label, str | bytes | Real | np.bool_) for label in labels):
        array = np.array(labels)
        if array.tolist() == [
            label.item() if isinstance(label, np.generic) else label for label in labels
        ]:
            return array
    return np.fromiter(labels, object)
