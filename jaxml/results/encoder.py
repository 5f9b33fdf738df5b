"""`DataEncoder`: labels a fit's parameters, and converts new data to the fitted columns."""

__lazy_modules__ = ["jaxml.results.variables"]

import bisect
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.data.alignment import (
    AxisIndexes,
    check_index_alignment,
    get_axis_indexes,
    has_member_dimension,
)
from jaxml.data.containers import get_axis_labels, get_column_names
from jaxml.data.conversion import match_columns
from jaxml.models.model import Model
from jaxml.parameters.constraints import Constraint
from jaxml.parameters.layout import Layout, Slot
from jaxml.results.variables import EffectVariables, build_array_variables
from jaxml.runtime.arrays import Array, Shape


class RegressionTerm(NamedTuple):
    """A group of columns of a design matrix that are tested together.

    Attributes:
        coef_name: The name of the parameter that multiplies the design matrix.
        column_indices: The term's columns in the design matrix.
        factors: The names of the term's factors. An interaction has more than one.
    """

    coef_name: str
    column_indices: Array
    factors: frozenset[str]


@dataclasses.dataclass(frozen=True)
class DataEncoder:
    """The names and labels of a fit to arrays or frames. Formula and mixed fits use subclasses.

    Attributes:
        model: The fitted model.
        layout: The location of each parameter in the flat vector.
        row_count: The number of rows that were passed to the fit.
        classes: The labels of the response, if it has labels.
        column_names: For each data argument, its column names if it was a frame.
        dropped_row_count: The number of rows that were dropped for missing values.
        input_axis_labels: The pandas indexes of the data arguments.
        has_block_design: Whether a design was a tuple of blocks of columns.
    """

    model: Model
    layout: Layout
    row_count: int = 0
    classes: Array | None = None
    column_names: tuple[tuple[str, ...] | None, ...] = ()
    dropped_row_count: int = 0
    input_axis_labels: tuple[AxisIndexes, ...] = ()
    has_block_design: bool = False

    def get_parameter_indices(self) -> dict[str, Array]:
        """Return, for each key of `params`, the indices of its entries in the flat vector."""
        indices_by_name = {}
        for name, slot in self.layout.slots.items():
            indices = np.arange(slot.constrained_slice.start, slot.constrained_slice.stop)
            indices_by_name[name] = indices.reshape(slot.shape)
        return indices_by_name

    def get_parameter_labels(self, parameter_indices: Iterable[int] | None = None) -> list[str]:
        """Return a label, such as "coef[age]", for each of these entries of the flat vector.

        The default is all entries. Pass only those needed, because there may be a million.
        """
        slots = list(self.layout.slots.values())
        if parameter_indices is None:
            return [
                label
                for slot in slots
                for label in self._format_slot_labels(slot, np.ndindex(slot.shape))
            ]
        slot_stops = [slot.constrained_slice.stop for slot in slots]
        labels = []
        for parameter_index in parameter_indices:
            slot = slots[bisect.bisect(slot_stops, parameter_index)]
            index_in_slot = np.unravel_index(parameter_index - slot.constrained_offset, slot.shape)
            labels += self._format_slot_labels(slot, [index_in_slot])
        return labels

    def encode_new_data(self, *data: Any, **named_data: Any) -> tuple[Any, ...]:
        """Convert new data to the model's covariates. A frame's columns are matched by name."""
        if named_data:
            raise TypeError(f"unexpected argument {next(iter(named_data))!r}")
        if self.has_block_design and any(isinstance(values, tuple) for values in data):
            raise ValueError(
                "a tuple of new data is ambiguous without in_axes: it could hold rows or blocks of "
                "columns. Pass one array of (rows, columns) or (members, rows, columns), such as "
                "np.column_stack(blocks), or pass nothing for the fitted rows"
            )
        expected_names = [
            self.column_names[index] if index < len(self.column_names) else None
            for index in self.model.covariate_indices
        ]
        return (*map(_select_fitted_columns, data, expected_names), *data[len(expected_names) :])

    def get_regression_terms(self) -> dict[str, RegressionTerm]:
        """Return the regression terms by name. Without a formula, each column is one term."""
        terms = {}
        for predictor in self.model.predictors:
            design_names = self.column_names[predictor.design_index] if self.column_names else None
            column_count = self.layout.slots[predictor.coef_name].shape[0]
            for column_index in range(column_count):
                column_label = design_names[column_index] if design_names else column_index
                name = f"{predictor.coef_name}[{column_label}]"
                terms[name] = RegressionTerm(
                    predictor.coef_name, np.array([column_index]), frozenset([name])
                )
        return terms

    def build_effect_variables(
        self, covariates: Sequence[Array], overrides: Mapping[str, Any], row_indices: Array | None
    ) -> EffectVariables:
        """Build the covariates and contrasts from which `Fit.effects` is computed.

        Args:
            covariates: The fitted rows of each covariate.
            overrides: The user's `at=`: the value that some variables take in every row.
            row_indices: For one member of a fit by groups, the indices of its rows among all the
                fitted rows. Otherwise None.
        """
        return build_array_variables(self.model, self.column_names, covariates, overrides)

    def read_member_labels(self, *data: Any) -> Any:
        """Return the group label of each new row, or None if `data` has no group labels."""
        return None

    def get_key_names(self, keys: Any) -> tuple[str, ...]:
        """Return the frame's columns that `keys` names, or () if `keys` holds the labels itself."""
        return ()

    def has_different_rows(self, other: "DataEncoder") -> bool:
        """Return whether the row labels show that two fits kept different rows of one table.

        The labels 0, 1, 2, ... are no evidence, because the index may have been reset.
        """
        row_labels = self.get_row_labels()
        other_row_labels = other.get_row_labels()
        if row_labels is None or other_row_labels is None:
            return False
        has_default_index = any(
            np.array_equal(index, range(len(index))) for index in (row_labels, other_row_labels)
        )
        return not has_default_index and 0 < row_labels.isin(other_row_labels).mean() < 1

    def has_same_rows(self, other: "DataEncoder") -> bool:
        """Return whether one encoder can describe the fitted rows of both fits."""
        return self.row_count == other.row_count

    def drop_rows(self) -> "DataEncoder":
        """Return the encoder of a batch whose members were fitted to different sets of rows."""
        return dataclasses.replace(self, row_count=0, input_axis_labels=())

    def get_encoding(self) -> Any:
        """Return the fitted state on which the conversion of new data depends, for comparison."""
        return None

    def get_row_labels(self) -> Any:
        """Return the pandas index of the fitted rows, or None if they had none."""
        return next(
            (axes.row_indexes[0] for axes in self.input_axis_labels if axes.row_indexes), None
        )

    def align_cluster_labels(self, values: Any) -> Any:
        """Convert cluster labels for the user's rows to labels for the fitted rows."""
        cluster_indexes = get_axis_indexes("cluster", values, has_member_dimension(values))
        check_index_alignment([*self.input_axis_labels, cluster_indexes])
        return values

    def get_data_names(self) -> list[str]:
        """Return the user's name for each of `model.columns`."""
        return [column.name for column in self.model.columns]

    def get_source_row_indices(self, row_indices: Array | None) -> Array | None:
        """Map indices of fitted rows to indices in the user's data. None means all, in order."""
        return row_indices

    def get_summary_header(self) -> list[tuple[str, str]]:
        """Return the first lines of the printed summary, as (title, value) pairs."""
        return [("Model", self.model.name)]

    def unflatten_params(self, flat_values: Array) -> Any:
        """Convert flat vectors, along the last axis, to the structure of the user's parameters."""
        return self.model.structure.build_tree(self.unflatten_to_dict(flat_values))

    def unflatten_to_dict(self, flat_values: Array) -> dict[str, Any]:
        """Convert flat vectors, along the last axis, to a dict by name that is never nested."""
        batch_shape = flat_values.shape[:-1]
        values_by_name = {}
        for name, slot in self.layout.slots.items():
            values = flat_values[..., slot.constrained_slice].reshape((*batch_shape, *slot.shape))
            values_by_name[name] = values.copy()[()]
        return values_by_name

    def resolve_parameter_names(self, names: Iterable[str] | str | None) -> dict[str, Array]:
        """Return the indices in the flat vector for each of `names`, or for all parameters.

        A name is that of a parameter, as "coef", or the label of a single entry, as "coef[0]".
        """
        indices_by_parameter = self.get_parameter_indices()
        if names is None:
            return indices_by_parameter
        names = [names] if isinstance(names, str) else list(names)
        indices_by_name = dict(indices_by_parameter)
        entry_labels = [str(name) for name in names if name not in indices_by_parameter]
        for parameter, indices in indices_by_parameter.items():
            if any(label.startswith(f"{parameter}[") for label in entry_labels):
                indices_by_name |= zip(
                    self.get_parameter_labels(indices.flat),
                    map(np.array, indices.flat),
                    strict=True,
                )
        unknown_names = [name for name in names if name not in indices_by_name]
        checks.check_parameter_names("this call", unknown_names, indices_by_parameter)
        return {name: indices_by_name[name] for name in names}

    def _format_slot_labels(self, slot: Slot, indices: Iterable[tuple[Any, ...]]) -> list[str]:
        """Return a label for each of `indices`, which are index tuples into `slot.shape`."""
        axis_labels = get_parameter_axis_labels(
            self.model, slot.name, slot.shape, slot.constraint, self.column_names, self.classes
        )
        axes = [
            range(size) if labels is None else labels
            for size, labels in zip(slot.shape, axis_labels, strict=True)
        ]
        return [
            f"{slot.name}[{', '.join(str(axis[i]) for axis, i in zip(axes, index, strict=True))}]"
            if index
            else slot.name
            for index in indices
        ]


def get_parameter_axis_labels(
    model: Model,
    name: str,
    shape: Shape,
    constraint: Constraint,
    column_names: Sequence[tuple[str, ...] | None],
    classes: Array | None,
) -> list[Any]:
    """Return the column names or classes along each axis of a parameter, or None for neither."""
    axes: list[Any] = [None] * len(shape)
    for predictor in model.predictors:
        if name == predictor.coef_name and column_names and column_names[predictor.design_index]:
            axes[0] = column_names[predictor.design_index]
        if name in predictor.parameter_names and predictor.has_contrasts and classes is not None:
            axes[-1] = classes[1:]
    if classes is not None and not constraint.is_elementwise and shape[0] == len(classes):
        axes[0] = classes
    return axes


def _select_fitted_columns(values: Any, expected_names: Sequence[str] | None) -> Any:
    """Select the fitted columns of a frame, a `DataArray`, or a list with one for each member."""
    if expected_names is None:
        return values
    if isinstance(values, list | tuple) and any(map(get_column_names, values)):
        return [_select_fitted_columns(member, expected_names) for member in values]
    labels = get_axis_labels(values)
    if len(labels) < 2 or labels[-1] is None:
        return values
    return match_columns("X", values, expected_names, "the fit")
