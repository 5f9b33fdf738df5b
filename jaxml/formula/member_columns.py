"""`responses=`, and the other arguments of `fit_formula` that have a column for each member."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks, containers
from jaxml.data.alignment import (
    check_index_alignment,
    find_permutation,
    get_axis_indexes,
    is_default_index,
    match_axis_labels,
)
from jaxml.data.columns import Column, Kind, convert_columns, convert_to_numeric
from jaxml.data.conversion import convert_to_array
from jaxml.data.labels import compute_missing_mask, format_label
from jaxml.formula.frames import Frame
from jaxml.formula.response import EncodedResponse
from jaxml.runtime.arrays import Array, Shape, is_sparse


@dataclasses.dataclass(frozen=True, eq=False)
class _DensifiedMembers:
    """A sparse matrix of shape (members, rows), of which only the indexed members become dense."""

    matrix: Array

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, tuple):
            return self[:][key]
        if isinstance(key, slice) or np.ndim(key):
            return self.matrix[key].toarray()
        return self.matrix[[key]].toarray()[0]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> Shape:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype


class MemberColumns(NamedTuple):
    """An argument with a row for each row of the frame and a column for each member.

    Attributes:
        values: A dense or sparse array of shape (frame rows, members).
        labels: The column names, or None if the argument has none.
        levels: The declared levels if the columns are categorical, or else None.
        has_ordered_levels: Whether those levels are ranked.
    """

    name: str
    values: Array
    labels: Array | None
    levels: list[Any] | None = None
    has_ordered_levels: bool = False

    def replace_labels(self, member_labels: Any) -> "MemberColumns":
        """Return a copy that is labelled by the user's `member_labels=`."""
        if isinstance(member_labels, list | tuple) and tuple in map(type, member_labels):
            labels = np.fromiter(member_labels, object)
        else:
            labels = np.array(convert_to_array("member_labels", member_labels))
        if labels.shape != self.values.shape[1:]:
            raise ValueError(
                f"member_labels must have one label for each of the {self.values.shape[1]:,} "
                f"columns of {self.name}, but has shape {labels.shape}"
            )
        return self._replace(labels=labels)

    def stack_members(self, row_indices: Array) -> Array:
        """Return the rows `row_indices` as (members, rows). A sparse array becomes a lazy one."""
        has_all_rows = len(row_indices) == self.values.shape[0]
        values = self.values if has_all_rows else self.values[row_indices]
        return _DensifiedMembers(values.T.tocsr()) if is_sparse(values) else values.T

    def encode_response(self, model_column: Column, row_indices: Array) -> EncodedResponse:
        """Return the stacked responses as `model_column` requires. Members share the classes."""
        kind = model_column.kind
        if kind is Kind.VECTOR or (kind is Kind.CLASS and is_sparse(self.values)):
            description = "a vector in each row" if kind is Kind.VECTOR else "dense class labels"
            raise ValueError(f"responses= does not suit the model, which takes {description}")
        values = self.stack_members(row_indices)
        if is_sparse(self.values):
            is_boolean = kind is Kind.BINARY and values.dtype == bool
            return EncodedResponse(values, np.array([False, True]) if is_boolean else None)
        if kind not in (Kind.BINARY, Kind.CLASS):
            if self.levels is not None:
                raise ValueError("responses must hold numbers, but its columns are categorical")
            return EncodedResponse(convert_to_numeric(self.name, values.T).T)
        column = model_column._replace(name=self.name)
        if self.levels is None:
            (codes,), classes = convert_columns([column], [values], [True])
            return EncodedResponse(codes, classes)
        pandas = checks.import_optional_dependency("pandas", "formula")
        labels = pandas.Categorical(values.ravel(), self.levels, ordered=self.has_ordered_levels)
        (codes,), classes = convert_columns([column], [labels])
        return EncodedResponse(codes.reshape(values.shape), classes)

    def find_observed_rows(self, row_indices: Array) -> Array:
        """Return those of `row_indices` in which some member has a value."""
        if is_sparse(self.values):
            return row_indices
        return row_indices[~compute_missing_mask(np.asarray(self.values[row_indices])).all(1)]

    def align_member_values(self, name: str, values: Any) -> Array:
        """Return one number for each member. A Series is aligned to `labels`."""
        array = np.asarray(convert_to_numeric(name, values), float)
        indexes = containers.get_indexes(values)
        if array.ndim == 1 and indexes and indexes[0] is not None and self.labels is not None:
            indices = match_axis_labels(self.labels, indexes[0])
            if (indices >= 0).all() and indexes[0].is_unique:
                return array[indices]
            if (indices < 0).any() and not is_default_index(indexes[0]):
                label = format_label(self.labels, int(indices.argmin()))
                raise ValueError(f"{name} has no value for the member {label}")
            if not indexes[0].is_unique and list(indexes[0]) != list(self.labels):
                raise ValueError(f"{name} repeats a label, so it must be in the order of responses")
        if array.shape != self.values.shape[1:]:
            raise ValueError(
                f"{name} must be one number, or one for each of the {self.values.shape[1]:,} "
                f"members, but has shape {array.shape}"
            )
        return array


def read_member_columns(name: str, values: Any, frame: Frame) -> MemberColumns:
    """Read the argument `name`, whose rows must pair with those of `frame`."""
    if isinstance(values, str | Mapping):
        raise ValueError(f"{name} must be a frame or a 2-D array, not a {type(values).__name__}")
    array = _convert_matrix(name, values)
    if array.ndim != 2 or array.shape[0] != frame.row_count or not array.shape[1]:
        hint = "; transpose it" if array.shape[1:] == (frame.row_count,) else ""
        raise ValueError(
            f"{name} must have a row for each of the frame's {frame.row_count:,} rows and a column "
            f"for each member, but has shape {array.shape}{hint}"
        )
    check_index_alignment(
        [get_axis_indexes("the frame", frame.native_frame), get_axis_indexes(name, values)]
    )
    axis_labels = containers.get_axis_labels(values)
    labels = np.array(axis_labels[1]) if axis_labels and axis_labels[1] is not None else None
    if labels is not None and frame.index is not None and _is_transposed(axis_labels, frame.index):
        raise ValueError(f"the columns of {name} are the rows of the frame; transpose it")
    first_column = containers.get_column(values, 0) if containers.is_frame(values) else None
    levels = containers.get_declared_levels(first_column)
    if levels is None:
        return MemberColumns(name, array, labels)
    columns = containers.get_columns(values)
    if any(containers.get_declared_levels(column) != levels for column in columns):
        raise ValueError(f"the categorical columns of {name} must all have the same levels")
    return MemberColumns(name, array, labels, levels, containers.has_ordered_levels(first_column))


def read_member_arguments(
    arguments: Mapping[str, Any], responses: MemberColumns, frame: Frame
) -> dict[str, MemberColumns]:
    """Return the per-row `arguments` that have several columns, which must match `responses`."""
    member_arguments = {}
    for name, values in arguments.items():
        shape = values.shape if hasattr(values, "shape") else np.shape(values)
        if len(shape) != 2 or (shape[1] == 1 and not is_sparse(values)):
            continue
        if shape != responses.values.shape:
            raise ValueError(
                f"{name} must have one value for each row, or the shape of responses, "
                f"{responses.values.shape}; but has shape {shape}"
            )
        columns = read_member_columns(name, values, frame)
        permutation = find_permutation(columns.labels, responses.labels)
        if permutation is not None and (np.diff(permutation) < 0).any():
            raise ValueError(
                f"{name} and responses have the same columns in different orders; align them, or "
                "pass arrays to pair members by position"
            )
        member_arguments[name] = columns
    return member_arguments


def _convert_matrix(name: str, values: Any) -> Array:
    if containers.is_instance(values, "pandas", "DataFrame") and values.shape[1]:
        fill_values = [getattr(dtype, "fill_value", None) for dtype in set(values.dtypes)]
        if all(fill_value == 0 for fill_value in fill_values):
            values = values.sparse.to_coo()
    return convert_to_array(name, values, preserve_large_integers=False)


def _is_transposed(axis_labels: tuple[Any, ...], frame_index: Any) -> bool:
    """Detect a square argument whose columns, and not its rows, have the labels of the frame."""
    row_labels, column_labels = axis_labels
    return (
        not is_default_index(frame_index)
        and find_permutation(column_labels, frame_index) is not None
        and find_permutation(row_labels, frame_index) is None
    )
