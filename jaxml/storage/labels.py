"""Labels of members, classes and factor levels, which may be any of several Python types."""

import datetime
import decimal
import zoneinfo
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxml.data import checks
from jaxml.data.containers import is_instance
from jaxml.runtime.arrays import Array
from jaxml.storage.records import encode_number


def encode_label_array(labels: Any) -> Any:
    """Return an array if NumPy has a fixed-size dtype for `labels`, and otherwise a list."""
    if labels is None:
        return None
    array = np.asarray(labels)
    return encode_labels(array) if array.dtype.kind in "OT" else array


def decode_label_array(stored: Any, expected_count: int | None = None) -> Array | None:
    if stored is None:
        return None
    labels = (
        stored if isinstance(stored, np.ndarray) else np.fromiter(decode_labels(stored), object)
    )
    if labels.ndim != 1 or expected_count not in (None, len(labels)):
        raise ValueError(f"labels have the shape {labels.shape}, not ({expected_count},)")
    return labels


def encode_labels(labels: Iterable[Any]) -> list[Any]:
    return list(map(_encode_label, labels))


def decode_labels(stored: list[Any]) -> list[Any]:
    return list(map(_decode_label, stored))


def _encode_label(label: Any) -> Any:
    if isinstance(label, np.generic) and label.dtype.kind not in "Mm":
        label = label.item()
    if label is None or type(label) in (str, int, bool):
        return label
    type_name, *arguments = _split_label(label)
    stored = {"type": type_name, "value": arguments}
    decoded = _decode_label(stored)
    if decoded != label and str(decoded) != str(label):
        raise ValueError(f"the label {label!r} would be read as {decoded!r}; convert it to text")
    return stored


def _split_label(label: Any) -> tuple[Any, ...]:
    """Return the name of the label's type, and the arguments of its entry in `_DECODERS`."""
    if is_instance(label, "pandas", "Timestamp"):
        return "timestamp", label.isoformat(), getattr(label.tzinfo, "key", None), label.unit
    if is_instance(label, "pandas", "Timedelta"):
        return "duration", int(label.asm8.astype(np.int64)), label.unit
    if is_instance(label, "pandas", "Interval"):
        return "interval", _encode_label(label.left), _encode_label(label.right), label.closed
    if is_instance(label, "pandas", "Period"):
        return "period", int(label.ordinal), label.freqstr
    match label:
        case float():
            return "float", encode_number(label)
        case tuple():
            return "tuple", *encode_labels(label)
        case bytes():
            return "bytes", label.hex()
        case decimal.Decimal():
            return "decimal", str(label)
        case np.datetime64() | np.timedelta64():
            unit, multiple = np.datetime_data(label.dtype)
            return type(label).__name__, int(label.astype(np.int64)) * multiple, unit
        case datetime.datetime():
            return "datetime", label.isoformat(), getattr(label.tzinfo, "key", None)
        case datetime.date():
            return "date", label.isoformat()
        case datetime.time():
            return "time", label.isoformat()
        case datetime.timedelta():
            return "timedelta", label.days, label.seconds, label.microseconds
    raise ValueError(
        f"the format has no label of type {type(label).__name__}, as {label!r} is; convert the "
        "labels to text"
    )


def _decode_label(stored: Any) -> Any:
    if stored is None or type(stored) in (str, int, bool):
        return stored
    return _DECODERS[stored["type"]](*stored["value"])


def _import_pandas() -> Any:
    return checks.import_optional_dependency("pandas", "formula")


def _convert_time_zone(value: Any, zone_name: str | None) -> Any:
    return value if zone_name is None else value.astimezone(zoneinfo.ZoneInfo(zone_name))


_DECODERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "tuple": lambda *items: tuple(map(_decode_label, items)),
    "bytes": bytes.fromhex,
    "decimal": decimal.Decimal,
    "datetime64": np.datetime64,
    "timedelta64": np.timedelta64,
    "datetime": lambda text, zone: _convert_time_zone(datetime.datetime.fromisoformat(text), zone),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "timestamp": lambda text, zone, unit: _convert_time_zone(
        _import_pandas().Timestamp(text).as_unit(unit), zone
    ),
    "duration": lambda count, unit: _import_pandas().Timedelta(np.timedelta64(count, unit)),
    "interval": lambda left, right, closed: _import_pandas().Interval(
        _decode_label(left), _decode_label(right), closed
    ),
    "period": lambda ordinal, frequency: _import_pandas().Period(ordinal=ordinal, freq=frequency),
}
