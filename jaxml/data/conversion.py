"""The single point at which users' data are converted to NumPy, SciPy or JAX arrays.

Native NumPy arrays are not copied. A null or masked entry becomes NaN, or NaT among dates. Integers
that float64 would round, such as 64-bit IDs with a null, become Python objects instead.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np

from jaxml.data import containers
from jaxml.runtime.arrays import Array, is_sparse, is_traced

MAX_EXACT_INTEGER = 2**53
"""float64 holds every integer below this magnitude."""


def convert_to_array(name: str, values: Any, preserve_large_integers: bool = True) -> Array:
    """Convert an array, list, series or frame. Data on an accelerator stay there.

    Args:
        name: The argument's name, for error messages.
        values: The data. Frames in a list are matched to the first by column name.
        preserve_large_integers: Whether integers that float64 would round stay distinct when they
            are mixed with floats, as labels must.

    Raises:
        ValueError: For a lazy frame, rows of unequal length, or frames with different columns.
    """
    return _to_native_dtype(_convert_by_type(name, values, preserve_large_integers))


def split_nulls(series: Any) -> tuple[Array, Array]:
    """Return the non-null values of a series, in their own dtype, and the mask of its nulls."""
    wrapped = containers.wrap_series(series)
    if not wrapped.null_count():
        return _read_complete_series(wrapped), np.zeros(len(wrapped), bool)
    return _read_complete_series(wrapped.drop_nulls()), wrapped.is_null().to_numpy()


def replace_masked_with_nan(values: Any) -> Any:
    """Return `values` with NaN for each masked entry.

    Lists of masked arrays are processed recursively, because `np.asarray` drops their masks.
    """
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        null_mask = np.ma.getmaskarray(values)
        return _insert_nulls(values.data[~null_mask], null_mask)
    if isinstance(values, list | tuple) and _contains_masked_array(values):
        return list(map(replace_masked_with_nan, values))
    return values


def match_columns(
    name: str, values: Any, expected_names: Sequence[str], source_description: str
) -> Any:
    """Select the columns `expected_names` of a frame or `DataArray`, in that order.

    `source_description` says where `expected_names` come from, for the error message.
    """
    actual_names = list(map(str, containers.get_axis_labels(values)[-1]))
    if actual_names == list(expected_names):
        return values
    column_indices = {column: index for index, column in enumerate(actual_names)}
    if absent_names := [column for column in expected_names if column not in column_indices]:
        raise ValueError(
            f"{name} lacks the columns {absent_names}, which {source_description} used"
        )
    expected_set = set(expected_names)
    used_count = sum(column in expected_set for column in actual_names)
    if not used_count == len(expected_set) == len(expected_names):
        raise ValueError(
            f"{name} repeats a column name, so its columns must come in the order of "
            f"{source_description}"
        )
    return containers.select_columns(values, [column_indices[column] for column in expected_names])


def _convert_by_type(name: str, values: Any, preserve_large_integers: bool) -> Array:
    if isinstance(values, np.ndarray):
        return np.asarray(replace_masked_with_nan(values))
    if isinstance(values, jax.Array):
        return values if is_traced(values) or _is_on_accelerator(values) else np.asarray(values)
    if isinstance(values, list | tuple):
        return _convert_sequence(name, values, preserve_large_integers)
    if containers.is_instance(values, "pandas", "DataFrame") and _is_homogeneous(values):
        return values.to_numpy()
    if containers.is_frame(values):
        columns = [_convert_series(series) for series in containers.get_columns(values)]
        if not columns:
            return np.empty(values.shape)
        return np.moveaxis(_stack_arrays(name, columns, preserve_large_integers), 0, 1)
    if containers.is_series(values):
        return _convert_series(values)
    if containers.is_lazy_frame(values):
        raise ValueError(
            f"{name} is a lazy frame ({type(values).__name__}), whose row order is not fixed; "
            "collect it first, as with .collect()"
        )
    if containers.is_instance(values, "jax.experimental.sparse", "JAXSparse"):
        return _convert_jax_sparse(values)
    if is_sparse(values):
        from scipy import sparse

        # For SciPy's older matrix classes, * is the matrix product.
        return sparse.csr_array(values)
    return np.asarray(values)


def _to_native_dtype(array: Array) -> Array:
    """Convert big-endian and extended-precision arrays, whose dtypes JAX does not support."""
    dtype = array.dtype
    if dtype.type is np.longdouble:
        # An overflow is reported later, as an infinite value.
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _is_homogeneous(frame: Any) -> bool:
    """Return whether a pandas frame has one NumPy dtype, so that it may convert without a copy."""
    dtypes = set(frame.dtypes)
    return len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)


def _convert_series(series: Any) -> Array:
    if containers.has_numpy_dtype(series):
        return np.asarray(series)
    non_null_values, null_mask = split_nulls(series)
    if not null_mask.any():
        return non_null_values
    if non_null_values.dtype == bool:
        # Store booleans as objects, not floats, because a `Kind.FLAG` column rejects numbers.
        non_null_values = non_null_values.astype(object)
    return _insert_nulls(non_null_values, null_mask)


def _read_complete_series(series: Any) -> Array:
    narwhals = containers.import_narwhals()
    if isinstance(series.dtype, narwhals.Int128 | narwhals.UInt128):
        return np.array(series.to_list(), object)
    # Unlike narwhals' to_numpy, this keeps the time zone of pandas timestamps.
    return np.asarray(series.to_native())


def _insert_nulls(non_null_values: Array, null_mask: Array) -> Array:
    """Return an array with NaN or NaT where `null_mask` is True, and the values elsewhere."""
    shape = (*null_mask.shape, *non_null_values.shape[1:])
    kind = non_null_values.dtype.kind
    if kind in "mM":
        array = np.full(shape, "NaT", non_null_values.dtype)
    elif kind in "bf" or (kind in "iu" and not _has_large_values(non_null_values)):
        array = np.full(shape, np.nan)
    else:
        array = np.full(shape, np.nan, object)
    array[~null_mask] = non_null_values
    return array


def _has_large_values(array: Array) -> bool:
    return bool(((array >= MAX_EXACT_INTEGER) | (array <= -MAX_EXACT_INTEGER)).any())


def _convert_sequence(name: str, values: Sequence[Any], preserve_large_integers: bool) -> Array:
    if set(map(type, values)) <= {float, int, bool, str}:
        return _build_numpy_array(name, values, preserve_large_integers)
    example_by_type = dict(zip(map(type, values), values, strict=True))
    if not any(map(containers.is_container, example_by_type.values())):
        return _build_numpy_array(name, replace_masked_with_nan(values), preserve_large_integers)
    members = [
        convert_to_array(name, member, preserve_large_integers)
        for member in _match_member_columns(name, values)
    ]
    return _stack_arrays(name, members, preserve_large_integers)


def _match_member_columns(name: str, members: Sequence[Any]) -> list[Any]:
    """Put the columns of each frame in the order of the first frame's."""
    member_column_names = list(map(containers.get_column_names, members))
    expected_names = next(filter(None, member_column_names), ())
    matched_members = list(members)
    for index, actual_names in enumerate(member_column_names):
        # A single column needs no reordering, and its name may be the member's label.
        if (
            actual_names is None
            or actual_names == expected_names
            or len(actual_names) == len(expected_names) == 1
        ):
            continue
        if sorted(actual_names) != sorted(expected_names):
            raise ValueError(
                f"{name}[{index}] has the columns {list(actual_names)}, but the first frame has "
                f"{list(expected_names)}; rename them, or pass arrays to pair columns by position"
            )
        matched_members[index] = match_columns(
            f"{name}[{index}]", members[index], expected_names, "the first"
        )
    return matched_members


def _stack_arrays(name: str, arrays: Sequence[Array], preserve_large_integers: bool) -> Array:
    """Stack `arrays` along a new first axis.

    Dates that are mixed with other dtypes become objects, since NumPy would make them integers.
    """
    if len({array.dtype.kind for array in arrays}) > 1:
        arrays = [
            np.fromiter(array.flat, object).reshape(array.shape)
            if array.dtype.kind in "mM"
            else array
            for array in arrays
        ]
    return _build_numpy_array(name, arrays, preserve_large_integers)


def _build_numpy_array(name: str, values: Sequence[Any], preserve_large_integers: bool) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of unequal length; for unequal data sets use fit_groups"
        ) from error
    # NumPy turns a NaN among text into "nan", and rounds large integers if there is a NaN.
    may_be_rounded = (
        preserve_large_integers and array.dtype == np.float64 and _has_large_values(array)
    )
    return np.array(values, object) if array.dtype.kind == "U" or may_be_rounded else array


def _convert_jax_sparse(matrix: Any) -> Array:
    """Return a SciPy CSR array, or a dense array for what SciPy cannot represent."""
    from jax.experimental.sparse import BCOO, BCSR
    from scipy import sparse

    matrix = matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix
    if not isinstance(matrix, BCOO) or is_traced(matrix) or not matrix.n_sparse == matrix.ndim == 2:
        return _convert_by_type("", matrix.todense(), preserve_large_integers=False)
    indices = np.asarray(matrix.indices)
    # BCOO pads its storage with indices that are out of range.
    stored_mask = (indices < matrix.shape).all(axis=1)
    entries = np.asarray(matrix.data)[stored_mask]
    return sparse.csr_array((entries, tuple(indices[stored_mask].T)), shape=matrix.shape)


def _is_on_accelerator(array: jax.Array) -> bool:
    return any(device.platform != "cpu" for device in array.devices())


def _contains_masked_array(values: Sequence[Any]) -> bool:
    while True:
        entry_types = set(map(type, values))
        if any(issubclass(entry_type, np.ma.MaskedArray) for entry_type in entry_types):
            return True
        if not any(issubclass(entry_type, list | tuple) for entry_type in entry_types):
            return False
        values = list(
            chain.from_iterable(entry for entry in values if isinstance(entry, list | tuple))
        )
