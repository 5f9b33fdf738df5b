"""Column declarations, and conversion of users' data to numeric arrays.

Data that are already numeric are not copied. Missing values become NaN here and are reported later,
so that one invalid member of a batch does not prevent fitting the others.
"""

import contextlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.data.alignment import AxisIndexes, check_index_alignment, get_axis_indexes
from jaxml.data.containers import (
    get_column,
    get_column_names,
    get_declared_levels,
    has_ordered_levels,
    is_categorical,
    is_frame,
)
from jaxml.data.conversion import convert_to_array
from jaxml.data.labels import compute_missing_mask, encode_label_array, match_labels
from jaxml.runtime.arrays import Array, is_sparse, is_traced

_NON_REAL_SCALARS = (np.datetime64, np.timedelta64, np.complexfloating)
"""`float` accepts some of these, and drops the unit or the imaginary part."""

_IN_AXES_HINT = ". If all members share an argument, its entry of in_axes must be None"


class Kind(Enum):
    """The type of value that one row of a `Column` holds.

    Attributes:
        ANY: Numbers of any shape.
        NUMBER: One number.
        VECTOR: A vector of numbers, such as a row of a design matrix.
        BINARY: 0 or 1, or one of two labels. The density receives 0 or 1.
        CLASS: One of two or more labels. The density receives the label's index, from 0.
        FLAG: A boolean that qualifies the response, such as a censoring indicator.
        LIMIT: A number that the response lies above or below. It may be infinite.
    """

    ANY = auto()
    NUMBER = auto()
    VECTOR = auto()
    BINARY = auto()
    CLASS = auto()
    FLAG = auto()
    LIMIT = auto()

    @property
    def is_response_qualifier(self) -> bool:
        """Whether the column describes how the response was observed. Predictions ignore it."""
        return self in (Kind.FLAG, Kind.LIMIT)


class Column(NamedTuple):
    """The declaration of one data argument of a `Model`.

    Attributes:
        name: The argument's name, as error messages show it.
        kind: The type of value in each row, which determines conversion and shape checks.
        default: The value for every row if a prediction omits this argument. With None, the
            argument is required.
        ordered: Whether the classes are ranked. They must then be numbers, or a categorical with
            a declared order.
    """

    name: str
    kind: Kind = Kind.NUMBER
    default: float | None = None
    ordered: bool = False


class ConvertedColumns(NamedTuple):
    """The result of `convert_columns`.

    Attributes:
        arrays: One numeric array for each column.
        classes: The response's labels, in their declared order or else sorted; None if it has none.
    """

    arrays: tuple[Array, ...]
    classes: Array | None


def convert_columns(
    columns: Sequence[Column], data: Sequence[Any], has_member_axis: Sequence[bool] | None = None
) -> ConvertedColumns:
    """Convert each data argument to a numeric array of the shape that its column declares.

    Args:
        columns: The declaration of each argument.
        data: The user's arguments.
        has_member_axis: For each argument, whether a member axis precedes its rows. By default
            none has one.

    Raises:
        ValueError: If an argument has the wrong type or shape, or the arguments differ in their
            row counts or in the order of their indexes.
    """
    check_index_alignment(list_axis_indexes(columns, data, has_member_axis))
    arrays = []
    classes = None
    row_counts = {}
    row_axes = map(int, has_member_axis or [False] * len(data))
    for column, values, row_axis in zip(columns, data, row_axes, strict=True):
        if column.kind in (Kind.BINARY, Kind.CLASS):
            array, classes = _encode_response(column, values)
        elif column.kind is Kind.FLAG:
            array = _convert_flags(column.name, values)
        else:
            array = convert_to_numeric(column.name, values)
        arrays.append(_reshape_column(column, array, row_axis))
        row_counts[column.name] = arrays[-1].shape[row_axis]
    if len(set(row_counts.values())) > 1:
        counts_text = ", ".join(f"{name} has {count}" for name, count in row_counts.items())
        hint = _IN_AXES_HINT if any(has_member_axis or ()) else ""
        raise ValueError(f"the data differ in their number of rows: {counts_text}{hint}")
    return ConvertedColumns(tuple(arrays), classes)


def list_axis_indexes(
    columns: Sequence[Column], data: Sequence[Any], has_member_axis: Sequence[bool] | None = None
) -> tuple[AxisIndexes, ...]:
    """Return the indexes of each data argument. The arguments are those of `convert_columns`."""
    names = [column.name for column in columns]
    return tuple(map(get_axis_indexes, names, data, has_member_axis or [False] * len(data)))


def convert_to_numeric(name: str, values: Any) -> Array:
    """Convert `values` to an array of real numbers or booleans, with NaN for missing values.

    Numeric text is parsed. Any other value raises a ValueError that names the argument `name`.
    """
    array = convert_to_array(name, values, preserve_large_integers=False)
    if array.dtype.kind in "biuf" or jax.numpy.issubdtype(array.dtype, np.floating):
        return array
    if array.dtype.kind not in "OUST":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    array = np.where(compute_missing_mask(array), np.nan, array.astype(object))
    entry_types = set(map(type, array.flat))
    if not any(issubclass(entry_type, _NON_REAL_SCALARS) for entry_type in entry_types):
        with contextlib.suppress(TypeError, ValueError):
            return array.astype(float)
    index = next(
        index for index, value in np.ndenumerate(array) if not _can_convert_to_float(value)
    )
    column_names = get_column_names(values) if array.ndim == 2 else None
    location = format_location(index, column_names)
    raise ValueError(f"{name} must hold numbers, but has {array[index]!r}{location}")


def encode_labels(name: str, values: Any) -> tuple[Array, Array]:
    """Return the sorted unique labels, and each entry's index in them (-1 if it is missing)."""
    return encode_label_array(name, np.asarray(convert_to_array(name, values)))


def encode_row_labels(name: str, values: Any, row_count: int) -> tuple[Array, Array]:
    """Apply `encode_labels`, and raise ValueError unless each row has one non-missing label."""
    labels, codes = encode_labels(name, values)
    codes = codes[:, 0] if codes.shape == (row_count, 1) else codes
    if codes.shape != (row_count,):
        raise ValueError(
            f"{name} must have one label for each of {row_count} rows, not {codes.shape}"
        )
    if row_count and codes.min() < 0:
        raise ValueError(f"{name} has a missing label at row {np.argmin(codes)}")
    return labels, codes


def get_label_dtype_source(values: Any) -> Any:
    """Return the object whose dtype may declare the levels of a response.

    That is the first member of a list of categoricals, the only column of a frame, or `values`.
    """
    if isinstance(values, list | tuple) and values and is_categorical(values[0]):
        return values[0]
    return get_column(values, 0) if is_frame(values) and values.shape[1] == 1 else values


def format_location(index: Sequence[int], column_names: Sequence[str] | None = None) -> str:
    """Format an array index as a suffix of an error message, such as " at row 3, column 1"."""
    if not len(index):
        return ""
    if len(index) == 2:
        column_label = repr(column_names[index[1]]) if column_names else index[1]
        return f" at row {index[0]}, column {column_label}"
    return f" at row {index[0]}" if len(index) == 1 else f" at {tuple(map(int, index))}"


def create_unordered_labels_error(name: str, labels: Sequence[Any]) -> ValueError:
    """Return the error for an ordered response whose `labels` have no declared order."""
    return ValueError(
        f"{name} must have an order, but its labels {list(labels[:5])} have none. Give numbers, or "
        "list the levels from low to high: pandas.Categorical(y, levels, ordered=True)"
    )


def _can_convert_to_float(value: Any) -> bool:
    if isinstance(value, _NON_REAL_SCALARS):
        return False
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _encode_response(column: Column, values: Any) -> tuple[Array, Array | None]:
    """Return the class index of each entry of a BINARY or CLASS column, and the class labels.

    A missing label has the index NaN. Traced values, and numeric BINARY values that are not
    categorical, are returned unchanged, with None for the labels unless they are booleans.
    """
    array = convert_to_array(column.name, values)
    values = get_label_dtype_source(values)
    has_categorical_dtype = is_categorical(values)
    if is_traced(array) or (
        column.kind is Kind.BINARY and array.dtype.kind in "biuf" and not has_categorical_dtype
    ):
        return array, np.array([False, True]) if array.dtype == bool else None
    labels, codes = encode_labels(column.name, array)
    if declared_levels := get_declared_levels(values):
        permutation = np.argsort(match_labels(labels, declared_levels))
        labels = labels[permutation]
        codes = np.append(np.argsort(permutation), -1)[codes]
    if column.ordered and labels.dtype.kind not in "biuf" and not has_ordered_levels(values):
        raise create_unordered_labels_error(column.name, labels.tolist())
    if column.kind is Kind.CLASS:
        if not column.ordered and labels.dtype.kind == "f" and np.any(labels != np.round(labels)):
            raise ValueError(f"{column.name} must hold class labels, but has non-integer values")
        if len(labels) < 2 and codes.size:
            raise ValueError(f"{column.name} must have two or more classes, not {labels.tolist()}")
    elif (labels.dtype.kind in "biuf" and not has_categorical_dtype) or (
        labels.dtype.kind == "b" and len(labels) < 2
    ):
        return convert_to_numeric(column.name, array), None
    elif len(labels) != 2 and codes.size:
        hint = "pass booleans, with True for the event" if len(labels) < 2 else "see softmax"
        raise ValueError(
            f"{column.name} must have two labels, but has {len(labels)}: "
            f"{labels[:5].tolist()}; {hint}"
        )
    return np.where(codes < 0, np.nan, codes), labels


def _convert_flags(name: str, values: Any) -> Array:
    array = convert_to_array(name, values)
    if array.dtype == bool or array.size == 0:
        return array
    if array.dtype == object and encode_labels(name, array)[0].dtype == bool:
        return convert_to_numeric(name, array)
    raise ValueError(
        f"{name} must be boolean, True where the value is {name}. Numbers are rejected because "
        "R's 0/1 status means the opposite: pass status == 0"
    )


def _reshape_column(column: Column, array: Array, row_axis: int) -> Array:
    """Add or remove a trailing axis of length 1, so that each row has the rank of `column.kind`.

    `row_axis` is 1 if a member axis precedes the rows, and 0 otherwise.
    """
    row_rank = array.ndim - row_axis - 1
    if row_rank < 0:
        expected_axes = (
            "an axis of data sets, then one of rows" if row_axis else "one entry per row"
        )
        hint = _IN_AXES_HINT if row_axis else ""
        raise ValueError(
            f"{column.name} must have {expected_axes}, but has shape {array.shape}{hint}"
        )
    if is_sparse(array) and (column.kind not in (Kind.VECTOR, Kind.ANY) or row_axis):
        raise ValueError(f"{column.name} cannot be sparse")
    expected_rank = 1 if column.kind is Kind.VECTOR else 0
    if column.kind is Kind.ANY or row_rank == expected_rank:
        return array
    if row_rank == 0:
        return array[..., None]
    if row_rank == 1 and array.shape[-1] == 1:
        return array[..., 0]
    expected_row = "a vector" if column.kind is Kind.VECTOR else "one value"
    hint = "" if row_axis else "; to fit many data sets use fit_batch"
    raise ValueError(
        f"{column.name} must have {expected_row} per row, but has shape {array.shape}{hint}"
    )
