"""Checks on the objects that are encoded, and on the records that are decoded."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxml.runtime.arrays import Array, Shape

type Record = dict[str, Any]


def check_known_state(value: Any, known_types: Collection[type], known_fields: str) -> None:
    """Raise if a dataclass or named tuple has state that the format would silently lose.

    That is a type outside `known_types`, or a field outside the space-separated `known_fields`
    whose value is not its default.
    """
    value_type = type(value)
    if value_type not in known_types:
        raise ValueError(f"the format has no record for the type {value_type.__name__}")
    if dataclasses.is_dataclass(value):
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
    else:
        defaults = dict.fromkeys(value._fields, dataclasses.MISSING) | value._field_defaults
    for name in defaults.keys() - known_fields.split():
        field_value = getattr(value, name)
        if type(field_value) is not type(defaults[name]) or field_value != defaults[name]:
            raise ValueError(f"the format has no record for {value_type.__name__}.{name}")


def get_value[Value](record: Record, key: str, value_type: type[Value]) -> Value:
    """Return `record[key]`, which must have exactly the type `value_type`."""
    if type(record[key]) is not value_type:
        raise ValueError(f"{key} must be a {value_type.__name__}, not {type(record[key]).__name__}")
    return record[key]


def get_items[Item](record: Record, key: str, item_type: type[Item]) -> tuple[Item, ...]:
    """Return the list `record[key]`, whose items must have exactly the type `item_type`."""
    items = tuple(get_value(record, key, list))
    if any(type(item) is not item_type for item in items):
        raise ValueError(f"{key} must be a list of {item_type.__name__}")
    return items


def get_shape(record: Record, key: str) -> Shape:
    shape = get_items(record, key, int)
    if min(shape, default=0) < 0:
        raise ValueError(f"{key} has a negative size: {shape}")
    return shape


def get_array(record: Record, key: str, kinds: str, *shape: int | range | None) -> Array:
    """Return the array `record[key]`, whose dtype must be of one of NumPy's `kinds`.

    Each entry of `shape` is the size of an axis, a range of sizes, or None for any size.
    """
    array = get_value(record, key, np.ndarray)
    has_expected_shape = array.ndim == len(shape) and all(
        expected is None or size in (expected if isinstance(expected, range) else [expected])
        for size, expected in zip(array.shape, shape, strict=True)
    )
    if array.dtype.kind not in kinds or not has_expected_shape:
        raise ValueError(
            f"{key} has the shape {array.shape} and dtype {array.dtype}, but must have the shape "
            f"{shape} and a dtype of kind {kinds!r}"
        )
    return array


def encode_number(value: Any) -> float | str:
    """Return a float, or "inf", "-inf" or "nan", which JSON lacks. `float` inverts this."""
    return float(value) if math.isfinite(value) else str(float(value))
