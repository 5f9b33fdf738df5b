"""A library-independent column: numbers or label codes, with a mask of missing values."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from jaxml.data import checks
from jaxml.data.containers import has_ordered_levels
from jaxml.data.conversion import MAX_EXACT_INTEGER
from jaxml.data.labels import encode_label_array, match_labels, remap_label_codes
from jaxml.formula.decimals import widen_to_decimals
from jaxml.formula.series import to_pandas_series
from jaxml.runtime.arrays import Array

_MISSING_MARKERS = frozenset(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])


@dataclasses.dataclass(frozen=True)
class FrameColumn:
    """One column of a frame, or the value of an expression or a per-row argument.

    Attributes:
        name: The name of the column in error messages.
        values: Numbers or Booleans; or, if `levels` is set, each row's index into `levels`.
        missing_mask: True where a value is missing.
        row_indices: The index in the user's frame of each value's row.
        levels: The distinct labels, or None for a numeric or Boolean column.
        is_categorical: Whether the user's column has a categorical dtype.
        is_unordered: Whether the user declared no order, so that `levels` is only sorted.
    """

    name: str
    values: Array
    missing_mask: Array
    row_indices: Array
    levels: list[Any] | None = None
    is_categorical: bool = False
    is_unordered: bool = False

    def select_frame_rows(self, row_indices: Array) -> Self:
        """Select increasing `row_indices` from a column that still has all rows of the frame."""
        return self if len(row_indices) == len(self.row_indices) else self.take_rows(row_indices)

    def take_rows(self, indices: Array) -> Self:
        """Select rows by `indices` into `values`, or by a Boolean mask."""
        return dataclasses.replace(
            self,
            values=self.values[indices],
            missing_mask=self.missing_mask[indices],
            row_indices=self.row_indices[indices],
        )

    def widen_floats(self) -> Self:
        """Convert float32 and float16 values to the float64 decimals that literals refer to."""
        if self.values.dtype not in (np.float16, np.float32):
            return self
        return dataclasses.replace(self, values=widen_to_decimals(self.values))

    def drop_unused_levels(self) -> Self:
        return self if self.levels is None else self.encode_levels()

    def cast_like(self, fitted_column: "FrameColumn") -> Self:
        """Cast to the type of `fitted_column`, so that code treats both columns identically.

        Levels that `fitted_column` lacks are appended to its levels.
        """
        if self.missing_mask.any():
            return self._map_non_missing(lambda column: column.cast_like(fitted_column))
        if fitted_column.levels is None:
            values = self.widen_floats().to_numeric(can_be_infinite=True)
            return dataclasses.replace(self, values=values, levels=None, is_categorical=False)
        encoded_column = self.encode_levels()
        labels = encoded_column.levels or []
        new_label_mask = match_labels(labels, fitted_column.levels) < 0
        levels = [*fitted_column.levels, *itertools.compress(labels, new_label_mask)]
        codes = remap_label_codes(encoded_column.values, labels, levels)
        return dataclasses.replace(
            self, values=codes, levels=levels, is_categorical=fitted_column.is_categorical
        )

    def concatenate_rows(self, fitted_column: "FrameColumn") -> Self:
        """Append the rows of `fitted_column` to a result of `cast_like(fitted_column)`."""
        values = np.concatenate([self.values, fitted_column.values])
        missing_mask = np.concatenate([self.missing_mask, fitted_column.missing_mask])
        return dataclasses.replace(
            self, values=values, missing_mask=missing_mask, row_indices=np.arange(len(values))
        )

    def encode_levels(self) -> Self:
        """Return the column as label codes, with only the levels that occur."""
        if self.missing_mask.any():
            return self._map_non_missing(type(self).encode_levels)
        distinct, codes = encode_label_array(self.name, self.values)
        if distinct.dtype in (np.float16, np.float32):
            distinct = widen_to_decimals(distinct)
        if self.levels is not None:
            levels = [self.levels[code] for code in distinct]
        elif (
            distinct.dtype.kind == "f" and np.isfinite(distinct).all() and not (distinct % 1).any()
        ):
            # pandas reads integers as floats if any is missing, which must not rename the levels.
            levels = list(map(int, distinct))
        else:
            levels = distinct.tolist()
        return dataclasses.replace(self, values=codes, levels=levels)

    def to_numeric(self, can_be_infinite: bool = False) -> Array:
        """Return the values as numbers. Labels are parsed, since the caller requires numbers.

        Raises:
            ValueError: If a value is not a number, or is infinite without `can_be_infinite`.
        """
        values = self.values
        if self.levels is not None:
            values = np.array([_parse_float_or_nan(level) for level in self.levels])[values]
        if values.dtype.kind == "f":
            values = values.astype(float, copy=False)
            invalid_mask = np.isnan(values) if can_be_infinite else ~np.isfinite(values)
            if invalid_mask.any():
                expected = "a number" if can_be_infinite else "a finite number"
                raise self.create_value_error(invalid_mask, f"every value must be {expected}")
        return values

    def to_series(self, is_factor: bool, index: Any) -> Any:
        """Return the pandas Series that a formula's code receives.

        Integers become floats, whose powers do not overflow. Integers that float64 would round
        are not converted, since they may be identifiers.

        Args:
            is_factor: Whether the code uses the values only as labels. If so, integers are not
                converted and labels get a categorical dtype.
            index: The pandas index of the result.
        """
        pandas = checks.import_optional_dependency("pandas", "formula")
        values = self.widen_floats().values
        if self.levels is not None:
            values = pandas.Categorical.from_codes(values, self.levels, ordered=True)
            values = values if is_factor or self.is_categorical else np.asarray(values)
        elif values.dtype.kind in "iu" and not is_factor and not _has_large_values(values):
            values = values.astype(float)
        if self.levels is None and self.missing_mask.any():
            if values.dtype.kind == "f":
                values = np.where(self.missing_mask, np.nan, values)
            else:
                values = pandas.array(values)
                values[self.missing_mask] = pandas.NA
        return pandas.Series(values, index, copy=False)

    def create_value_error(self, invalid_mask: Array, reason: str) -> ValueError:
        """Return an error that names the first value in `invalid_mask`, its row and `reason`."""
        index = np.argmax(invalid_mask)
        value = (
            self.values[index].item() if self.levels is None else self.levels[self.values[index]]
        )
        value_text = "a missing value" if self.missing_mask[index] else repr(value)
        return ValueError(
            f"{self.name} has {value_text} at row {self.row_indices[index]}; {reason}"
        )

    def check_no_missing_markers(self) -> None:
        """Reject labels such as "NA" unless the column is categorical.

        They are ambiguous: pandas reads "NA" as missing and polars as a string, and it may stand
        for North America.
        """
        if self.levels and not self.is_categorical and not _MISSING_MARKERS.isdisjoint(self.levels):
            marker_mask = np.array([level in _MISSING_MARKERS for level in self.levels])[
                self.values
            ]
            marker_mask &= ~self.missing_mask
            if marker_mask.any():
                raise self.create_value_error(
                    marker_mask,
                    "if that means missing, read it as null; if it is a label, make the column "
                    "categorical",
                )

    def _map_non_missing(self, function: Callable[[Self], Self]) -> Self:
        """Apply `function`, which requires a complete column, to the non-missing values."""
        result = function(self.take_rows(~self.missing_mask))
        fill_value = 0 if result.levels is None else -1
        values = np.full(len(self.row_indices), fill_value, result.values.dtype)
        values[~self.missing_mask] = result.values
        return dataclasses.replace(
            result, values=values, missing_mask=self.missing_mask, row_indices=self.row_indices
        )


def read_frame_column(name: str, values: Any, row_indices: Array) -> FrameColumn:
    """Convert a series, array or list, whose values are in the frame's rows `row_indices`."""
    series = to_pandas_series(name, values)
    if series.dtype == "category":
        levels = series.cat.categories.tolist()
        codes = series.cat.codes.to_numpy()
        column = _create_label_column(name, codes, levels, row_indices, is_categorical=True)
        return dataclasses.replace(column, is_unordered=not has_ordered_levels(series))
    if series.dtype.kind not in "biuf":
        try:
            codes, levels = series.factorize()
        except (TypeError, NotImplementedError):
            raise ValueError(f"{name} must hold numbers or labels, not nested values") from None
        return _create_label_column(name, codes, levels.tolist(), row_indices, is_categorical=False)
    dtype: Any = {"b": bool, "i": np.int64, "u": np.uint64, "f": np.float64}[series.dtype.kind]
    if dtype is np.float64:
        dtype = {2: np.float16, 4: np.float32}.get(getattr(series.dtype, "itemsize", 8), dtype)
    if isinstance(series.dtype, np.dtype):
        array = np.asarray(series.to_numpy(), dtype)
        return FrameColumn(name, array, array != array, row_indices)
    array = series.to_numpy(dtype, na_value=dtype(0))
    return FrameColumn(name, array, series.isna().to_numpy() | (array != array), row_indices)


def _create_label_column(
    name: str, codes: Array, labels: Sequence[Any], row_indices: Array, is_categorical: bool
) -> FrameColumn:
    """Build a column from `codes` into the distinct `labels`, where -1 marks a missing value.

    Each distinct label is normalised once, not once per row. Labels that are all numbers give a
    numeric column unless `is_categorical`.
    """
    labels = [normalise_label(label) for label in labels]
    if any(isinstance(label, str) for label in labels):
        labels = [None if label is None else str(label) for label in labels]
    levels = [label for label in dict.fromkeys(labels) if label is not None]
    levels = levels if is_categorical else sorted(levels)
    codes = remap_label_codes(codes, labels, levels)
    dtype = None if is_categorical else _choose_numeric_dtype(levels)
    if dtype is None:
        return FrameColumn(
            name,
            values=codes,
            missing_mask=codes < 0,
            row_indices=row_indices,
            levels=levels,
            is_categorical=is_categorical,
            is_unordered=not is_categorical,
        )
    # The code -1 selects the appended 0.
    return FrameColumn(name, np.array([*levels, 0], dtype)[codes], codes < 0, row_indices)


def _choose_numeric_dtype(levels: Sequence[Any]) -> Any:
    """Return a dtype in which the sorted `levels` stay distinct numbers, or None if none exists."""
    if not all(isinstance(level, Real | Decimal | np.bool_) for level in levels):
        return None
    if all(isinstance(level, bool | np.bool_) for level in levels):
        return bool
    if all(isinstance(level, np.float32) for level in levels):
        return np.float32
    exact_mask = [isinstance(level, Integral | Decimal) for level in levels]
    magnitude = max(map(abs, map(float, itertools.compress(levels, exact_mask))), default=0)
    is_large = MAX_EXACT_INTEGER <= magnitude < np.inf
    if not is_large or not all(
        np.isfinite(float(level)) and level == int(level) for level in levels
    ):
        return float
    if levels[0] >= -(2**63) and levels[-1] < 2**63:
        return np.int64
    return np.uint64 if levels[0] >= 0 and levels[-1] < 2**64 else None


def _has_large_values(integers: Array) -> bool:
    return max(-int(integers.min(initial=0)), int(integers.max(initial=0))) >= MAX_EXACT_INTEGER


def normalise_label(label: Any) -> Any:
    """Collapse the whitespace of a string and convert it to NFC. A blank string becomes None."""
    if not isinstance(label, str):
        return label
    return unicodedata.normalize("NFC", " ".join(label.split())) or None


def _parse_float_or_nan(label: Any) -> float:
    try:
        return float(label)
    except (TypeError, ValueError):
        return np.nan
