"""Access to a user's frame: column lookup, per-row arguments and selection of complete rows."""

import copy
import difflib
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks, containers
from jaxml.data.alignment import check_index_alignment, get_axis_indexes
from jaxml.data.conversion import convert_to_array
from jaxml.data.labels import compute_missing_mask, encode_label_array, remap_label_codes
from jaxml.formula.column import FrameColumn, read_frame_column
from jaxml.formula.series import to_pandas_series
from jaxml.runtime.arrays import Array

_MAX_DISPLAYED_NAME_COUNT = 12


class Frame:
    """An eager frame of any library, or a dict of columns. Columns are converted on demand."""

    def __init__(self, frame: Any) -> None:
        if isinstance(frame, Mapping):
            frame = _create_pandas_frame(frame)
        if not containers.is_frame(frame):
            if containers.is_lazy_frame(frame):
                raise ValueError(
                    f"the frame is lazy ({type(frame).__name__}), so its row order is not fixed; "
                    "collect it first, as with .collect()"
                )
            raise ValueError(
                "a formula needs a pandas, polars or pyarrow frame, or a dict of columns; "
                f"not {type(frame).__name__}"
            )
        # Copy the frame: `cluster=` columns are read after the fit, when it may have been mutated.
        self.native_frame = copy.copy(frame) if hasattr(frame, "__copy__") else frame
        self.index, labels = containers.get_axis_labels(frame)
        self.column_names = tuple(map(str, labels))
        self.row_count = len(frame)

    def has_column(self, name: str) -> bool:
        return bool(self._find_column_indices(name))

    def list_columns_except(self, excluded_names: Iterable[str]) -> tuple[str, ...]:
        excluded_indices = {
            index for name in excluded_names for index in self._find_column_indices(name)
        }
        return tuple(
            name.strip()
            for index, name in enumerate(self.column_names)
            if index not in excluded_indices
        )

    def check_column(self, name: str) -> None:
        """Raise `ValueError` unless exactly one column matches `name`."""
        match_count = len(self._find_column_indices(name))
        if match_count > 1:
            raise ValueError(f"the frame has {match_count} columns named {name!r}")
        if not match_count:
            raise ValueError(f"the frame has no column {name!r}; {self.suggest_column(name)}")

    def get_column(self, name: str) -> FrameColumn:
        self.check_column(name)
        series = containers.get_column(self.native_frame, self._find_column_indices(name)[0])
        return read_frame_column(f"column {name!r}", series, np.arange(self.row_count))

    def read_row_argument(self, argument_name: str, values: Any) -> FrameColumn:
        """Read `values`: a column name, one value per row, or one number for all rows."""
        if isinstance(values, str):
            return self.get_column(values)
        frame_indexes = get_axis_indexes("the frame", self.native_frame)
        check_index_alignment([frame_indexes, get_axis_indexes(argument_name, values)])
        return read_row_values(argument_name, values, self.row_count)

    def get_key_names(self, keys: Any) -> tuple[str, ...]:
        return get_key_names(keys, self.row_count, self.has_column)

    def read_keys(self, argument_name: str, keys: Any) -> list[FrameColumn]:
        """Read `keys`: one or more column names, or one label per row."""
        return [
            self.read_row_argument(argument_name, key) for key in self.get_key_names(keys) or [keys]
        ]

    def select_complete_rows(
        self,
        required_columns: Sequence[FrameColumn],
        missing_policy: str,
        find_observed_rows: Callable[[Array], Array] | None = None,
    ) -> tuple[Array, int]:
        """Return the indices of the complete rows, and the number of non-blank rows dropped.

        `find_observed_rows` selects, from row indices, those that have data outside the frame and
        so are not blank.

        Raises:
            ValueError: If no row is complete, or if `missing_policy` is "raise" and a non-blank
                row has a missing value in `required_columns`.
        """
        missing_mask = np.logical_or.reduce(
            [np.zeros(self.row_count, bool), *(column.missing_mask for column in required_columns)]
        )
        missing_indices = np.flatnonzero(missing_mask)
        blank_indices = self._find_blank_rows(missing_indices)
        if find_observed_rows is not None:
            blank_indices = np.setdiff1d(blank_indices, find_observed_rows(blank_indices))
        incomplete_indices = np.setdiff1d(missing_indices, blank_indices, assume_unique=True)
        if missing_policy == "raise":
            hint = 'fill them in, or pass missing="drop"'
            check_no_missing_values(required_columns, incomplete_indices, hint)
        elif len(incomplete_indices) and missing_mask.all():
            check_no_missing_values(required_columns, incomplete_indices, "no row is complete")
        complete_indices = np.flatnonzero(~missing_mask)
        checks.check_has_rows(len(complete_indices))
        return complete_indices, len(incomplete_indices)

    def suggest_column(self, name: str) -> str:
        """Return a hint that names the column closest to `name`, or else lists the columns."""
        prefix = name.casefold()
        prefix_matches = [
            column_name
            for column_name in self.column_names
            if normalise_name(column_name).casefold().startswith(prefix)
        ]
        if matches := prefix_matches or difflib.get_close_matches(name, self.column_names, 1):
            return f"did you mean {quote_column_name(matches[0])}?"
        names_text = ", ".join(map(repr, self.column_names[:_MAX_DISPLAYED_NAME_COUNT]))
        ellipsis = ", ..." if len(self.column_names) > _MAX_DISPLAYED_NAME_COUNT else ""
        return f"it has {names_text}{ellipsis}"

    def _find_blank_rows(self, row_indices: Array) -> Array:
        """Return the subset of `row_indices` in which every column is missing."""
        for index, name in enumerate(self.column_names):
            if len(row_indices):
                series = containers.wrap_series(containers.get_column(self.native_frame, index))
                values = convert_to_array(name, series[row_indices].to_native())
                missing_mask = compute_missing_mask(values).reshape(len(row_indices), -1)
                row_indices = row_indices[missing_mask.all(axis=1)]
        return row_indices

    def _find_column_indices(self, name: str) -> list[int]:
        """Return the columns that match `name` exactly, or else those that match if normalised."""
        exact_indices = [
            index for index, column_name in enumerate(self.column_names) if column_name == name
        ]
        normalised_name = normalise_name(name)
        return exact_indices or [
            index
            for index, column_name in enumerate(self.column_names)
            if normalise_name(column_name) == normalised_name
        ]


class RowSelection(NamedTuple):
    """The columns in use, both restricted to the rows to fit and for the whole frame.

    Attributes:
        columns: The columns in the rows to fit.
        row_indices: The indices in the frame of the rows to fit.
        frame_columns: The same columns in all rows of the frame.
        frame_row_count: The number of rows in the frame.
        frame_index: The frame's pandas index, or None if it has none or it equals the row numbers.
    """

    columns: Mapping[str, FrameColumn]
    row_indices: Array
    frame_columns: Mapping[str, FrameColumn]
    frame_row_count: int
    frame_index: Any

    @classmethod
    def create_from_frame(
        cls, frame: Frame, columns: Mapping[str, FrameColumn], row_indices: Array
    ) -> "RowSelection":
        selected_columns = {
            name: column.select_frame_rows(row_indices) for name, column in columns.items()
        }
        pandas = checks.import_optional_dependency("pandas", "formula")
        range_index = pandas.RangeIndex(frame.row_count)
        has_labels = frame.index is not None and not frame.index.equals(range_index)
        return cls(
            columns=selected_columns,
            row_indices=row_indices,
            frame_columns=columns,
            frame_row_count=frame.row_count,
            frame_index=frame.index if has_labels else None,
        )


def read_row_values(argument_name: str, values: Any, row_count: int) -> FrameColumn:
    """Read `values`: one value per row, or one number for all rows."""
    if containers.is_frame(values) and len(containers.get_columns(values)) == 1:
        values = containers.get_column(values, 0)
    if containers.is_series(values):
        shape: tuple[int, ...] = (len(values),)
    else:
        values = np.asarray(convert_to_array(argument_name, values))
        if values.shape in ((), (row_count, 1)):
            values = np.broadcast_to(values.ravel(), row_count).copy()
        shape = values.shape
    if shape != (row_count,):
        raise ValueError(
            f"{argument_name} must be a column's name or have one value for each of the frame's "
            f"{row_count} rows, but has shape {shape}"
        )
    return read_frame_column(argument_name, values, np.arange(row_count))


def get_key_names(keys: Any, row_count: int, has_column: Callable[[str], bool]) -> tuple[str, ...]:
    """Return the column names in `keys`, a value of `by=` or `cluster=`; `()` if it is labels."""
    if isinstance(keys, str):
        return (keys,)
    is_string_list = isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)
    if is_string_list and (len(keys) != row_count or all(map(has_column, keys))):
        return tuple(keys)
    return ()


def quote_column_name(name: str) -> str:
    """Return `name` as a formula must write it: in backticks unless it is an identifier."""
    return name if name.isidentifier() else f"`{name}`"


def check_no_missing_values(columns: Iterable[FrameColumn], row_indices: Array, hint: str) -> None:
    """Raise if a value in `row_indices` is missing, with the count per column and then `hint`."""
    missing_indices_by_name = {
        column.name: row_indices[column.missing_mask[row_indices]] for column in columns
    }
    descriptions = [
        f"{len(indices):,} in {name} (first at row {indices[0]})"
        for name, indices in missing_indices_by_name.items()
        if len(indices)
    ]
    if descriptions:
        raise ValueError(f"values are missing: {', '.join(descriptions)}; {hint}")


def encode_group_keys(keys: Sequence[FrameColumn]) -> tuple[Array, Array]:
    """Return the sorted labels and each row's index into them. Several keys give tuple labels."""
    labels: list[tuple[Any, ...]] = [()]
    codes = np.zeros(len(keys[0].row_indices), np.intp)
    for key in keys:
        key.check_no_missing_markers()
        key = key.encode_levels()
        levels = sorted(key.levels or ())
        key_codes = remap_label_codes(key.values, key.levels or (), levels)
        pair_codes, codes = encode_label_array(key.name, codes * len(levels) + key_codes)
        labels = [(*labels[code // len(levels)], levels[code % len(levels)]) for code in pair_codes]
    if len(keys) == 1:
        # Use dtype object, since np.array converts integers on both sides of 2**63 to floats.
        scalar_labels = np.fromiter((label for (label,) in labels), object)
        return encode_label_array(keys[0].name, scalar_labels)[0], codes
    return np.fromiter(labels, object), codes


def _create_pandas_frame(columns: Mapping[Any, Any]) -> Any:
    # pandas would sort Series whose indexes differ, which misaligns them with array columns.
    check_index_alignment(
        get_axis_indexes(f"column {name!r}", values) for name, values in columns.items()
    )
    converted_columns = {name: _convert_column(name, values) for name, values in columns.items()}
    return checks.import_optional_dependency("pandas", "formula").DataFrame(converted_columns)


def _convert_column(name: Any, values: Any) -> Any:
    """Convert a dict's column losslessly: pandas rounds a list of large integers with a None."""
    is_sequence = isinstance(values, list | tuple) or hasattr(values, "__array__")
    if containers.is_instance(values, "pandas", "Series") or not is_sequence:
        return values
    if getattr(values, "ndim", None) == 0:
        return np.asarray(values)[()]
    return to_pandas_series(f"column {name!r}", values).array


def normalise_name(name: str) -> str:
    """Strip `name` and convert it to NFKC, the form to which Python normalises identifiers."""
    return unicodedata.normalize("NFKC", name).strip()
