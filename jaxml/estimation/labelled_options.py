"""Series, frames and `DataArray`s in `init=`, `fixed=` and `starts=`, aligned by their labels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.data.alignment import (
    find_permutation,
    get_member_labels,
    is_default_index,
    match_axis_labels,
)
from jaxml.data.columns import convert_to_numeric
from jaxml.data.containers import get_axis_labels, is_container
from jaxml.data.labels import format_label
from jaxml.estimation.options import FitOptions
from jaxml.estimation.validation import ValidatedData
from jaxml.parameters.constraints import Parameter
from jaxml.parameters.labelled_values import find_candidate_permutation
from jaxml.parameters.limits import Limits
from jaxml.results.encoder import get_parameter_axis_labels
from jaxml.runtime.arrays import Array

_ARGUMENTS = ("init", "fixed", "starts")


class LabelledAxis(NamedTuple):
    """The labels that one axis of a value is aligned to.

    Attributes:
        labels: The axis's labels, or None if the fit does not know them.
        candidate_labels: In that case, orderings that apply to a value with the same set of labels.
        is_member_axis: Whether the labels are members. A value may have extra members but may
            not omit one. It may omit entries of a parameter but may not have extra ones.
    """

    labels: Any = None
    candidate_labels: Sequence[Any] = ()
    is_member_axis: bool = False


def has_labelled_values(options: FitOptions) -> bool:
    values = [value for argument in _ARGUMENTS if (value := options.get(argument)) is not None]
    values = [dict(value) if isinstance(value, Mapping) else value for value in values]
    return bool(values) and any(map(is_container, jax.tree.leaves(values)))


def align_options(
    options: FitOptions, validated_data: ValidatedData, member_axis: LabelledAxis | None = None
) -> FitOptions:
    """Return `options` with each labelled value as an array in the order of the fit.

    Args:
        options: The options as the user gave them.
        validated_data: The data, whose column names and classes label the parameters' entries.
        member_axis: The labels of the members or groups, if this is a batch.

    Raises:
        ValueError: If a value's labels contradict those of the fit.
    """
    model = validated_data.model
    model.structure.check_constants("fixed", options.get("fixed"))
    if not has_labelled_values(options):
        return options
    declared = model.resolve_parameters(validated_data.row_shapes, validated_data.class_count)
    aligned: Any = dict(options)
    for argument in _ARGUMENTS:
        if aligned.get(argument) is None or np.isscalar(aligned[argument]):
            continue
        leading_axes = [LabelledAxis()] if member_axis is None else [member_axis]
        if argument == "starts" and member_axis is not None:
            leading_axes.append(LabelledAxis())
        values = model.structure.flatten_tree(aligned[argument])
        for name in values.keys() & declared.keys():
            axes = [*leading_axes, *_get_parameter_axes(validated_data, name, declared[name])]
            values[name] = _align_value(f"{argument}[{name!r}]", values[name], axes)
        aligned[argument] = values
    return aligned


def drop_member_axis(options: FitOptions, validated_data: ValidatedData) -> FitOptions:
    """For a batch of one member, return `options` with its own values as shared ones."""
    declared = validated_data.model.resolve_parameters(
        validated_data.row_shapes, validated_data.class_count
    )
    shared: Any = dict(options)
    for argument in _ARGUMENTS:
        if shared.get(argument) is None or np.isscalar(shared[argument]):
            continue
        values = validated_data.model.structure.flatten_tree(shared.get(argument))
        for name in values.keys() & declared.keys():
            value = values[name]
            if isinstance(value, Parameter):
                continue
            start_axis = np.shape(value)[1:2] if argument == "starts" else ()
            shape = (1, *start_axis, *np.shape(declared[name].start))
            if np.shape(value) == shape and (start_axis or argument != "starts"):
                values[name] = value[0]
        shared[argument] = values
    return shared


def get_member_axis(validated_data: ValidatedData, data: Sequence[Any]) -> LabelledAxis:
    """The members of a batch are labelled by an index, or else by the names of listed series."""
    series_names = [
        [getattr(member, "name", None) for member in values]
        for values in data
        if isinstance(values, list | tuple) and all(map(is_container, values))
    ]
    return LabelledAxis(
        get_member_labels(validated_data.row_orders), series_names, is_member_axis=True
    )


def align_member_values(description: str, values: Any, member_axis: LabelledAxis) -> Any:
    """Return a series or frame with its first axis in the order of the members."""
    if not is_container(values):
        return values
    return _align_value(
        description, values, [member_axis, *[LabelledAxis()] * (np.ndim(values) - 1)]
    )


def _get_parameter_axes(
    validated_data: ValidatedData, name: str, parameter: Parameter
) -> list[LabelledAxis]:
    """A user's density may pair any axis with the columns of a frame, or with the classes."""
    shape = np.shape(parameter.start)
    known_labels = get_parameter_axis_labels(
        validated_data.model,
        name,
        shape,
        parameter.constraint,
        validated_data.column_names,
        validated_data.classes,
    )
    data_labels = [
        labels
        for labels in (*validated_data.column_names, validated_data.classes)
        if labels is not None
    ]
    start_labels = [labels for labels in get_axis_labels(parameter.start) if labels is not None]
    # The order of the data takes precedence over that of a labelled start.
    start_labels = [
        labels
        for labels in start_labels
        if all(find_permutation(labels, other_labels) is None for other_labels in data_labels)
    ]
    return [LabelledAxis(labels, data_labels + start_labels) for labels in known_labels]


def _align_value(description: str, value: Any, axes: Sequence[LabelledAxis]) -> Any:
    """Align the axes of `value` to the last of `axes`: the leading one is optional."""
    if isinstance(value, Parameter):
        _check_limits_keep_order(description, value, axes)
        return value._replace(start=_align_value(description, value.start, axes))
    if isinstance(value, list | tuple) and any(map(is_container, value)):
        return [_align_value(description, entry, axes[1:]) for entry in value]
    if not is_container(value):
        return value
    array = convert_to_numeric(description, value)
    if array.ndim > len(axes):
        return array
    pairs = zip(get_axis_labels(value), axes[len(axes) - array.ndim :], strict=False)
    for axis_index, (labels, axis) in enumerate(pairs):
        indices = None if labels is None else _find_indices(description, labels, axis)
        if indices is not None:
            array = _take_with_none_fill(array, indices, axis_index)
    return array


def _check_limits_keep_order(
    description: str, parameter: Parameter, axes: Sequence[LabelledAxis]
) -> None:
    """Array limits are paired with the start by position, so alignment must not reorder it."""
    if not (isinstance(parameter.constraint, Limits) and parameter.constraint.shape):
        return
    pairs = zip(reversed(get_axis_labels(parameter.start)), reversed(axes[1:]), strict=False)
    for labels, axis in pairs:
        if labels is not None and _find_indices(description, labels, axis) is not None:
            raise ValueError(
                f"{description} has array limits, so its labels must be in the order of the data"
            )


def _find_indices(description: str, labels: Any, axis: LabelledAxis) -> Array | None:
    """Return the index in `labels` of each entry of the axis or -1; None pairs them by position."""
    if axis.labels is None:
        return find_candidate_permutation(description, labels, axis.candidate_labels)
    indices = match_axis_labels(axis.labels, labels)
    if np.array_equal(indices, np.arange(len(labels))):
        return None
    if len(labels) == len(axis.labels) and is_default_index(labels) and (indices < 0).any():
        return None
    reverse_indices = match_axis_labels(labels, axis.labels)
    # The same labels in the same order, some of them repeated.
    if np.array_equal(reverse_indices, match_axis_labels(axis.labels, axis.labels)):
        return None
    remedy = "correct the labels, or pass an array to pair values by position"
    repeated_mask = match_axis_labels(labels, labels) != np.arange(len(labels))
    if repeated_mask.any():
        label = format_label(labels, int(repeated_mask.argmax()))
        raise ValueError(f"{description} repeats the label {label}; {remedy}")
    if axis.is_member_axis and (indices < 0).any():
        label = format_label(axis.labels, int(indices.argmin()))
        raise ValueError(f"{description} has no value for the member label {label}; {remedy}")
    if not axis.is_member_axis and (reverse_indices < 0).any():
        label = format_label(labels, int(reverse_indices.argmin()))
        known_labels = ", ".join(map(str, axis.labels[:8]))
        raise ValueError(
            f"{description} has the label {label}, which is not among the column names or classes "
            f"of that axis ({known_labels}); {remedy}"
        )
    return indices


def _take_with_none_fill(array: Array, indices: Array, axis: int) -> Array:
    """An index of -1 gives None, which leaves that entry free or at its default start."""
    if (indices >= 0).all():
        return array.take(indices, axis)
    padding = np.full_like(array.take([0], axis), None, object)
    return np.concatenate([array.astype(object), padding], axis).take(indices, axis)
