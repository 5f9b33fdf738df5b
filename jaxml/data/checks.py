"""Input validation. Each error names the argument, the first invalid row and the expected value."""

import importlib
from collections.abc import Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jaxml.data.alignment import AxisIndexes, check_index_alignment, get_axis_indexes
from jaxml.data.columns import Column, Kind, convert_columns, format_location
from jaxml.runtime.arrays import Array, is_sparse

_SCAN_BLOCK_ROW_COUNT = 1 << 16


def check_parameter_names(
    argument_name: str, names: Iterable[str], known_names: Collection[str]
) -> None:
    """Raise ValueError if any of `names`, from the argument `argument_name`, is not a parameter."""
    if unknown_names := [name for name in names if name not in known_names]:
        raise ValueError(
            f"{argument_name} names {unknown_names[0]!r}, which is no parameter; "
            f"the parameters are {', '.join(known_names)}"
        )


def check_has_rows(row_count: int) -> None:
    """Raise ValueError if `row_count` is 0."""
    if row_count == 0:
        raise ValueError("the data are empty: there are no rows to fit")


def check_confidence_level(level: float) -> float:
    """Return `level`, or raise ValueError unless it is strictly between 0 and 1."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; not {level}")
    return level


def check_finite_columns(
    columns: Sequence[Column],
    arrays: Sequence[Array],
    column_names: Sequence[str] | None = None,
    row_numbers: Array | None = None,
) -> None:
    """Raise ValueError at the first NaN, or at the first infinity outside a `Kind.LIMIT` column.

    Args:
        columns: The declaration of each array.
        arrays: The data arrays, with the rows on axis 0.
        column_names: The user's names for axis 1 of the first array, for the message.
        row_numbers: The index of each row in the user's data, for the message.
    """
    for column_index, (column, array) in enumerate(zip(columns, arrays, strict=True)):
        is_limit = column.kind is Kind.LIMIT
        # Clipping makes an infinite limit finite, and preserves NaN.
        if index := _find_first_nonfinite(np.clip(array, 0, 1) if is_limit else array):
            value_text = "a missing value (NaN)" if np.isnan(array[index]) else f"{array[index]}"
            index = index if row_numbers is None else (row_numbers[index[0]], *index[1:])
            location = format_location(index, column_names if column_index == 0 else None)
            hint = "an open end is inf or -inf" if is_limit else "every value must be finite"
            raise ValueError(f"{column.name} has {value_text}{location}; {hint}")


def validate_weights(
    values: Any, row_count: int, argument_indexes: Iterable[AxisIndexes] = ()
) -> Array:
    """Return the frequency weights of one data set as a new float array of shape (row_count,).

    Args:
        values: The user's `weights=`.
        row_count: The number of rows in the data.
        argument_indexes: The indexes of the data arguments, whose order `values` must match.

    Raises:
        ValueError: If the weights are misaligned, of the wrong length, not finite, negative or all
            zero.
    """
    check_index_alignment([*argument_indexes, get_axis_indexes("weights", values)])
    columns = [Column("weights")]
    (weights,) = convert_columns(columns, [values]).arrays
    if len(weights) != row_count:
        raise ValueError(f"weights has {len(weights)} rows, but the data have {row_count}")
    weights = np.array(weights, float)
    check_finite_columns(columns, [weights])
    if (weights < 0).any():
        row_index = int(np.argmax(weights < 0))
        raise ValueError(
            f"weights has {weights[row_index]:g} at row {row_index}; none may be negative"
        )
    if not weights.any():
        raise ValueError("weights are all zero, so there are no rows to fit")
    return weights


def import_optional_dependency(module_name: str, extra_name: str) -> ModuleType:
    """Import a module that jaxml's extra `extra_name` provides, or say how to install it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, which comes with jaxml's `{extra_name}` extra: "
            f'run pip install ".[{extra_name}]" in your clone of jaxml',
            name=error.name,
        ) from error


def _find_first_nonfinite(array: Array) -> tuple[int, ...] | None:
    """Return the index of the first NaN or infinity in a dense or CSR array, or None."""
    if array.dtype.kind in "biu":
        return None
    if is_sparse(array):
        nonfinite_indices = np.flatnonzero(~np.isfinite(array.data))
        row_indices = np.searchsorted(array.indptr, nonfinite_indices, "right") - 1
        if not len(nonfinite_indices):
            return None
        return int(row_indices[0]), int(array.indices[nonfinite_indices[0]])
    for start_index in range(0, len(array), _SCAN_BLOCK_ROW_COUNT):
        finite_mask = np.isfinite(array[start_index : start_index + _SCAN_BLOCK_ROW_COUNT])
        if not finite_mask.all():
            row_offset, *trailing_indices = np.unravel_index(
                np.argmin(finite_mask), finite_mask.shape
            )
            return (start_index + int(row_offset), *map(int, trailing_indices))
    return None
