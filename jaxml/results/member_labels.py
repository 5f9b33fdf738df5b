"""Lookup of a batch's members by label or by mask. Labels come in any order, and may repeat."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxml.data import containers
from jaxml.data.alignment import find_permutation
from jaxml.data.conversion import convert_to_array
from jaxml.data.labels import format_label, is_missing, match_labels
from jaxml.runtime.arrays import Array, IntArray


def find_member_indices(labels: Any, member_labels: Any) -> IntArray:
    """Return the index of each of `labels` in `member_labels`, or -1 if it is absent.

    Raises:
        ValueError: If one of `labels` belongs to several members.
    """
    if isinstance(member_labels, range) and _is_integer_vector(labels):
        indices = np.asarray(labels, np.intp)
        return np.where((indices >= 0) & (indices < len(member_labels)), indices, -1)
    # Equal labels get the same code, which is the index of the last of them in `labels`.
    label_codes = match_labels(labels, labels)
    member_codes = match_labels(member_labels, labels)
    matched_indices = np.flatnonzero(member_codes >= 0)
    matched_codes = member_codes[matched_indices]
    match_counts = np.bincount(matched_codes, minlength=len(labels))
    if (match_counts > 1).any():
        code = int(np.argmax(match_counts > 1))
        raise ValueError(
            f"the label {format_label(labels, code)} is repeated: {match_counts[code]:,} members "
            "have it. Select by a Boolean mask with select_members, or give unique labels"
        )
    indices = np.full(len(labels) + 1, -1)
    indices[matched_codes] = matched_indices
    return indices[label_codes]


def find_member_index(label: Any, member_labels: Any) -> int:
    """Return the index of the one member that has `label`. `member_labels` may be None."""
    is_scalar = isinstance(label, Hashable) or np.ndim(label) == 0
    if is_scalar and member_labels is not None:
        member_index = int(find_member_indices([label], member_labels)[0])
        if member_index >= 0:
            return member_index
    raise ValueError(f"this fit has no member {label!r}")


def resolve_selection(selection: Any, member_labels: Any) -> IntArray:
    """Convert the argument of `Fit.select_members` to member indices."""
    values = _read_selection(selection)
    if not len(values):
        raise ValueError("selection is empty, but a batch needs at least one member")
    if _is_mask(values):
        return _resolve_mask(np.asarray(values), containers.get_indexes(selection), member_labels)
    member_indices = find_member_indices(values, member_labels)
    if (member_indices < 0).any():
        raise ValueError(
            f"this fit has no member {format_label(values, int(member_indices.argmin()))}; "
            "selection must be a Boolean mask, or have labels from groups"
        )
    return member_indices


def concatenate_labels(label_arrays: Sequence[Array]) -> Array:
    """Concatenate labels without converting them: NumPy would turn numbers beside text to text."""
    if len({labels.dtype.kind for labels in label_arrays}) == 1:
        return np.concatenate(label_arrays)
    # A cast to objects would turn nanosecond dates into integers.
    return np.concatenate(
        [
            np.fromiter(labels, object) if labels.dtype.kind in "mM" else labels.astype(object)
            for labels in label_arrays
        ]
    )


def _read_selection(selection: Any) -> Any:
    """Return `selection` as a list, or as an array with one axis."""
    if hasattr(selection, "__array__"):
        values = np.asarray(convert_to_array("selection", selection))
        if values.ndim != 1:
            raise ValueError(f"selection must have one axis, but has shape {values.shape}")
        return values
    if isinstance(selection, str | bytes) or not isinstance(selection, Iterable):
        raise ValueError(
            f"selection must be a Boolean mask or a list of labels, not {selection!r}; "
            "member(label) gives one member"
        )
    entries = list(selection)
    if not all(isinstance(entry, Hashable) or np.ndim(entry) == 0 for entry in entries):
        raise ValueError("selection must have one axis, but its entries are lists or arrays")
    return entries


def _is_mask(values: Any) -> bool:
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values.dtype == bool
    return all(isinstance(value, bool | np.bool) or is_missing(value) for value in values)


def _resolve_mask(mask: Array, indexes: Sequence[Any], member_labels: Any) -> IntArray:
    if len(mask) != len(member_labels):
        raise ValueError(
            f"selection is a Boolean mask of length {len(mask):,}, but the fit has "
            f"{len(member_labels):,} members"
        )
    if mask.dtype != bool and any(map(is_missing, mask)):
        raise ValueError("selection has a missing value, but a mask must be True or False")
    permutation = find_permutation(indexes[0], member_labels) if indexes else None
    if permutation is not None and (np.diff(permutation) < 0).any():
        raise ValueError(
            "selection and the fit have the same member labels in different orders; align them, "
            "or pass an array to pair members by position"
        )
    if not mask.any():
        raise ValueError("selection is False for every member, but a batch needs at least one")
    return np.flatnonzero(mask)


def _is_integer_vector(labels: Any) -> bool:
    if isinstance(labels, np.ndarray):
        return labels.dtype.kind == "i"
    return all(isinstance(label, int | np.int64) and abs(int(label)) < 2**62 for label in labels)
