"""Conversion of columns of any library to pandas Series, on which a formula's code operates."""

from typing import Any

import numpy as np

from jaxml.data import checks, containers
from jaxml.data.conversion import convert_to_array, split_nulls
from jaxml.runtime.arrays import Array


def to_pandas_series(name: str, values: Any) -> Any:
    """Convert a series, array or list, preserving categories and integers mixed with nulls.

    Raises:
        ValueError: If `values` is not one-dimensional.
    """
    pandas = checks.import_optional_dependency("pandas", "formula")
    if not containers.is_series(values):
        return _wrap_array(name, np.asarray(convert_to_array(name, values)))
    is_categorical = containers.is_categorical(values)
    if isinstance(values, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        series = pandas.Series(values, copy=False)
        if not is_categorical or isinstance(series.dtype, pandas.CategoricalDtype):
            return series
    non_null_values, null_mask = split_nulls(values)
    narwhals_series = containers.wrap_series(values)
    if (
        narwhals_series.implementation.is_pyarrow()
        and narwhals_series.dtype == containers.import_narwhals().Date
    ):
        # Use `datetime.date`, as pyarrow does, so that level names have no time of day.
        non_null_values = non_null_values.astype(object)
    series = _wrap_array(name, non_null_values)
    if is_categorical:
        # Without a declared order, the categories are sorted regardless of the row order.
        levels = containers.get_declared_levels(values)
        series = series.astype(pandas.CategoricalDtype(levels, ordered=levels is not None))
    elif time_zone := getattr(narwhals_series.dtype, "time_zone", None):
        series = pandas.to_datetime(series, utc=True).dt.tz_convert(time_zone)
    return _insert_nulls(series, null_mask) if null_mask.any() else series


def _wrap_array(name: str, array: Array) -> Any:
    if array.ndim != 1:
        raise ValueError(f"{name} must have one value per row, but has shape {array.shape}")
    # pandas supports neither StringDType nor arithmetic on fixed-width bytes.
    array = array.astype(object) if array.dtype.kind in "ST" else array
    return checks.import_optional_dependency("pandas", "formula").Series(array, copy=False)


def _insert_nulls(series: Any, null_mask: Array) -> Any:
    """Expand `series`, which has the non-null values, to the length of `null_mask`."""
    pandas = checks.import_optional_dependency("pandas", "formula")
    # Use pandas' nullable dtypes, since NumPy integers would become floats.
    array = pandas.array(series.to_numpy()) if series.dtype.kind in "biu" else series.array
    indices = np.where(null_mask, -1, np.cumsum(~null_mask) - 1)
    return pandas.Series(array.take(indices, allow_fill=True), copy=False)
