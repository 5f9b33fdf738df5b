"""Series, frames and labelled arrays of other libraries: their columns, types and axis labels.

narwhals recognises and reads them. It is imported at the first argument that could be one, so a
program that passes only NumPy arrays never loads it. pandas frames are read by position, since
narwhals rejects repeated column names.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

_BUILTIN_TYPES = (np.ndarray, list, tuple, type(None), float, int, str, np.generic, dict, jax.Array)


@functools.cache
def import_narwhals() -> Any:
    return importlib.import_module("narwhals")


def is_instance(values: Any, module_name: str, class_name: str) -> bool:
    """Apply `isinstance` without importing `module_name`: an unimported class has no instances."""
    return isinstance(values, getattr(sys.modules.get(module_name), class_name, ()))


def is_frame(values: Any) -> bool:
    """Return whether `values` is an eager data frame of any library."""
    if isinstance(values, _BUILTIN_TYPES):
        return False
    return (
        is_instance(values, "pandas", "DataFrame")
        or is_instance(values, "pyarrow", "RecordBatch")
        or import_narwhals().dependencies.is_into_dataframe(values)
    )


def is_lazy_frame(values: Any) -> bool:
    if isinstance(values, _BUILTIN_TYPES):
        return False
    return import_narwhals().dependencies.is_into_lazyframe(values)


def is_series(values: Any) -> bool:
    """Return whether `values` is one column of any library, with or without an index."""
    if isinstance(values, _BUILTIN_TYPES):
        return False
    return (
        is_instance(values, "pandas", "Series")
        or _is_pandas_array(values)
        or is_instance(values, "pyarrow", "Array")
        or import_narwhals().dependencies.is_into_series(values)
    )


def is_data_array(values: Any) -> bool:
    return is_instance(values, "xarray", "DataArray")


def is_container(values: Any) -> bool:
    """Return whether `values` is a series, an eager frame or an xarray `DataArray`."""
    return is_data_array(values) or is_series(values) or is_frame(values)


def has_numpy_dtype(series: Any) -> bool:
    """Return whether a series is a view of a NumPy array, with no null mask or categories."""
    return isinstance(getattr(series, "dtype", None), np.dtype)


def wrap_series(series: Any) -> Any:
    """Return the narwhals series of anything for which `is_series` holds."""
    if _is_pandas_array(series):
        series = sys.modules["pandas"].Series(series, copy=False)
    elif is_instance(series, "pyarrow", "Array"):
        series = sys.modules["pyarrow"].chunked_array([series])
    return import_narwhals().from_native(series, series_only=True)


def get_column(frame: Any, column_index: int) -> Any:
    """Return one column of a frame as a series of the same library."""
    if is_instance(frame, "pandas", "DataFrame"):
        return frame.iloc[:, column_index]
    return _wrap_frame(frame)[:, column_index].to_native()


def get_columns(frame: Any) -> list[Any]:
    """Return each column of a frame as a series of the same library."""
    if is_instance(frame, "pandas", "DataFrame"):
        return [series for _, series in frame.items()]
    return [series.to_native() for series in _wrap_frame(frame).iter_columns()]


def select_columns(values: Any, column_indices: Sequence[int]) -> Any:
    """Index the last axis of a frame or `DataArray`, and keep its other labels."""
    if is_data_array(values):
        return values[..., list(column_indices)]
    if is_instance(values, "pandas", "DataFrame"):
        return values.iloc[:, list(column_indices)]
    return _wrap_frame(values)[:, list(column_indices)].to_native()


def get_indexes(values: Any) -> tuple[Any, ...]:
    """Return the pandas index of each axis, or () for a type that has no indexes.

    An xarray dimension without a coordinate has None.
    """
    if isinstance(values, _BUILTIN_TYPES):
        return ()
    if is_data_array(values):
        return tuple(values.indexes.get(dimension) for dimension in values.dims)
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "DataFrame"):
        return tuple(values.axes)
    return ()


def get_axis_labels(values: Any) -> tuple[Any, ...]:
    """Return `get_indexes(values)`, or `(None, column names)` for a frame that has no index."""
    indexes = get_indexes(values)
    if not indexes and is_frame(values):
        return None, _wrap_frame(values).columns
    return indexes


def get_column_names(values: Any, has_member_axis: bool = False) -> tuple[str, ...] | None:
    """Return the labels of the axis after the rows, as text, or None if there are none.

    Args:
        values: A frame, a `DataArray`, or anything else.
        has_member_axis: Whether a member axis precedes the rows. For a list of members, the names
            are those of the first.
    """
    if has_member_axis and isinstance(values, list | tuple):
        return get_column_names(values[0]) if values else None
    labels = get_axis_labels(values)
    expected_rank = 3 if has_member_axis else 2
    if len(labels) != expected_rank or labels[-1] is None:
        return None
    return tuple(map(str, labels[-1]))


def is_categorical(values: Any) -> bool:
    """Return whether `values` is a series with a categorical or enum dtype."""
    if has_numpy_dtype(values) or not is_series(values):
        return False
    narwhals = import_narwhals()
    return isinstance(wrap_series(values).dtype, narwhals.Categorical | narwhals.Enum)


def get_declared_levels(values: Any) -> list[Any] | None:
    """Return the levels of a pandas categorical, a polars Enum or an ordered Arrow dictionary.

    Any other type gives None. Other dictionary types list their levels in order of first
    appearance, which is not a declared order.
    """
    if not is_categorical(values):
        return None
    series = wrap_series(values)
    native = series.to_native()
    if _has_pandas_categories(native):
        return list(native.dtype.categories)
    if series.implementation.is_polars():
        return list(series.dtype.categories) if series.dtype == import_narwhals().Enum else None
    arrow_array = sys.modules["pyarrow"].chunked_array(native)
    if not arrow_array.type.ordered:
        return None
    levels = (level for chunk in arrow_array.chunks for level in chunk.dictionary.to_pylist())
    return list(dict.fromkeys(levels))


def has_ordered_levels(values: Any) -> bool:
    """Return whether the declared levels are ranked. pandas also declares unranked levels."""
    if _has_pandas_categories(values):
        return bool(values.dtype.ordered)
    return get_declared_levels(values) is not None


def _has_pandas_categories(values: Any) -> bool:
    return is_instance(getattr(values, "dtype", None), "pandas", "CategoricalDtype")


def _is_pandas_array(values: Any) -> bool:
    return is_instance(values, "pandas", "Index") or is_instance(
        values, "pandas.api.extensions", "ExtensionArray"
    )


def _wrap_frame(frame: Any) -> Any:
    if is_instance(frame, "pyarrow", "RecordBatch"):
        frame = sys.modules["pyarrow"].Table.from_batches([frame])
    return import_narwhals().from_native(frame, eager_only=True)
