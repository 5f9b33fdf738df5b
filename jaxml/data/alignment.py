"""Checks that the pandas and xarray indexes of different arguments have the same order.

Rows are paired by position, which is wrong if only one of the arguments was sorted.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data.containers import get_indexes, is_data_array
from jaxml.data.labels import match_labels
from jaxml.runtime.arrays import Array


class AxisIndexes(NamedTuple):
    """The pandas indexes or xarray coordinates that came with one argument.

    Attributes:
        argument_name: The argument's name, for error messages.
        row_indexes: One pandas index for the rows, or one for each member; empty if there is none.
        member_labels: The pandas index of the member axis, or None.
        dimension_names: xarray's name for each axis, after a None if there is no member axis.
    """

    argument_name: str
    row_indexes: tuple[Any, ...] = ()
    member_labels: Any = None
    dimension_names: tuple[Hashable, ...] = ()


def get_axis_indexes(name: str, values: Any, has_member_axis: bool = False) -> AxisIndexes:
    """Return the indexes of `values`. With `has_member_axis`, a member axis precedes its rows."""
    if has_member_axis and isinstance(values, list | tuple):
        row_indexes = tuple(next(iter(get_indexes(member)), None) for member in values)
        return AxisIndexes(
            name, row_indexes if any(index is not None for index in row_indexes) else ()
        )
    indexes = get_indexes(values)
    if not indexes:
        return AxisIndexes(name)
    dimension_names = values.dims if is_data_array(values) else ()
    if not has_member_axis:
        indexes = (None, *indexes)
        dimension_names = dimension_names and (None, *dimension_names)
    row_indexes = tuple(index for index in indexes[1:2] if index is not None)
    return AxisIndexes(name, row_indexes, indexes[0], dimension_names)


def check_index_alignment(argument_indexes: Iterable[AxisIndexes]) -> None:
    """Raise ValueError if two arguments have the same labels in different orders.

    Indexes with different labels, as after a lag or `reset_index`, are accepted and pair by
    position. An xarray dimension must be on the same axis in every argument.
    """
    indexed_arguments = [
        axis_indexes
        for axis_indexes in argument_indexes
        if axis_indexes.row_indexes
        or axis_indexes.dimension_names
        or axis_indexes.member_labels is not None
    ]
    for first, second in itertools.combinations(indexed_arguments, 2):
        _check_dimensions(first, second)
        fewer_row_indexes, more_row_indexes = sorted(
            (first.row_indexes, second.row_indexes), key=len
        )
        index_pairs = [
            (first.member_labels, second.member_labels),
            *zip(itertools.cycle(fewer_row_indexes), more_row_indexes),
        ]
        if any(itertools.starmap(_is_reordered, index_pairs)):
            raise ValueError(
                f"{first.argument_name} and {second.argument_name} have the same index in "
                "different orders; align them, or pass arrays to pair rows by position"
            )


def check_row_alignment(**arguments: Any) -> None:
    """Apply `check_index_alignment` to keyword arguments that each have one entry per row."""
    check_index_alignment(itertools.starmap(get_axis_indexes, arguments.items()))


def check_not_indexed_by_member(
    name: str, values: Any, argument_indexes: Sequence[AxisIndexes]
) -> None:
    """Raise ValueError if `values`, which needs one entry per row, is indexed by member label."""
    indexes = get_indexes(values)
    if len(indexes) != 1:
        return
    if find_permutation(indexes[0], get_member_labels(argument_indexes)) is None:
        return
    data_row_indexes = (
        axis_indexes.row_indexes[0]
        for axis_indexes in argument_indexes
        if axis_indexes.row_indexes and axis_indexes.argument_name != name
    )
    if not is_default_index(indexes[0]) and not any(map(indexes[0].equals, data_row_indexes)):
        raise ValueError(
            f"{name} is indexed by the labels of the data sets, but must have one value per row; "
            "for values that differ by data set, pass the shape (data sets, rows)"
        )


def get_member_labels(argument_indexes: Iterable[AxisIndexes]) -> Any:
    """Return the pandas index of the member axis, or None if no argument has one."""
    candidates = (axis_indexes.member_labels for axis_indexes in argument_indexes)
    return next((labels for labels in candidates if labels is not None), None)


def has_member_dimension(values: Any) -> bool:
    """Return whether an argument with one value per row also has a leading member axis."""
    if isinstance(values, list | tuple):
        return bool(values) and hasattr(values[0], "__len__") and not np.isscalar(values[0])
    shape: tuple[int, ...] = getattr(values, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def is_default_index(labels: Any) -> bool:
    """Return whether `labels` are 0, 1, 2, ..., the index that pandas gives to unlabelled data."""
    return all(type(label) is int and label == index for index, label in enumerate(labels))


def match_axis_labels(labels: Any, known_labels: Any) -> Array:
    """Return the index of each axis label in `known_labels`, or -1.

    A label without an exact match is compared as text, because column names are stored as text.
    """
    indices = match_labels(labels, known_labels)
    if (indices >= 0).all():
        return indices
    text_indices = match_labels(list(map(str, labels)), list(map(str, known_labels)))
    return np.where(indices >= 0, indices, text_indices)


def find_permutation(labels: Any, expected_labels: Any) -> Array | None:
    """Return the permutation that reorders `labels` to `expected_labels`, or None if none does."""
    if labels is None or expected_labels is None or len(labels) != len(expected_labels):
        return None
    indices = match_axis_labels(expected_labels, labels)
    return indices if np.array_equal(np.sort(indices), np.arange(len(labels))) else None


def _check_dimensions(first: AxisIndexes, second: AxisIndexes) -> None:
    """Raise ValueError if an xarray dimension is the row or member axis of only one argument."""
    for axis, dimension in enumerate(first.dimension_names):
        if dimension is not None and dimension in second.dimension_names:
            other_axis = second.dimension_names.index(dimension)
            if axis != other_axis and min(axis, other_axis) < 2:
                raise ValueError(
                    f"{first.argument_name} and {second.argument_name} have the dimension "
                    f"{dimension!r} on different axes; transpose each to the order "
                    "(data sets, rows, columns)"
                )


def _is_reordered(index: Any, other_index: Any) -> bool:
    if (
        index is None
        or other_index is None
        or len(index) != len(other_index)
        or index.equals(other_index)
    ):
        return False
    return index.nlevels == other_index.nlevels and bool(index.isin(other_index).all())
