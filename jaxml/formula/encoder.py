"""`FrameEncoder`, which converts a frame to the model's arrays. It stores no frame."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxml.data.alignment import check_row_alignment
from jaxml.data.columns import Column
from jaxml.formula.arguments import get_single_column, parse_argument
from jaxml.formula.column import FrameColumn
from jaxml.formula.design import FormulaDesign
from jaxml.formula.entries import ParameterEntries
from jaxml.formula.frames import Frame, RowSelection, check_no_missing_values, encode_group_keys
from jaxml.formula.parsing import Expression, list_required_columns
from jaxml.formula.random_terms import RandomTermEncoder
from jaxml.formula.response import encode_auxiliary_column
from jaxml.formula.terms import FittedExpression, fit_expression
from jaxml.mixed.terms import GroupData
from jaxml.models.model import Model
from jaxml.runtime.arrays import Array

_MISSING_VALUE_HINT = "fill or drop those rows first"


@dataclasses.dataclass(frozen=True)
class FrameEncoder:
    """The state from `encode_training_data`, which encodes new rows and labels the parameters.

    Attributes:
        model: The regression, without its random terms.
        formula: All the formulas, as the summary shows them.
        response_text: The left side of the formula.
        classes: The labels of the response, if it has labels.
        parameter_entries: The location of each flat name among the model's parameters.
        designs: One design for each of `model.predictors`.
        argument_expressions: The expression of each model column that was passed as a string.
        random_term_encoders: One encoder for each grouping factor of each random term.
        by_names: The frame columns that `by=` names.
    """

    model: Model
    formula: str
    response_text: str
    classes: Array | None
    parameter_entries: ParameterEntries
    designs: tuple[FormulaDesign, ...]
    argument_expressions: Mapping[str, FittedExpression]
    random_term_encoders: tuple[RandomTermEncoder, ...]
    by_names: tuple[str, ...]

    @property
    def design_variable_names(self) -> tuple[str, ...]:
        """The frame columns that the designs read."""
        return _list_column_names(self._design_expressions)

    def get_parameter_indices(self, model_indices: Mapping[str, Array]) -> dict[str, Array]:
        """Convert indices into the flat vector from the model's parameter names to flat names."""
        return {
            name: np.array(model_indices[entry.parameter_name][entry.element_index])
            for name, entry in self.parameter_entries.items()
        }

    def get_parameter_labels(self, model_indices: Mapping[str, Array]) -> dict[int, str]:
        """Return the flat names that refer to scalars, keyed by index into the flat vector."""
        indices_by_name = self.get_parameter_indices(model_indices)
        return {int(index): name for name, index in indices_by_name.items() if not index.ndim}

    def encode_new_data(self, frame: Frame, keywords: Mapping[str, Any]) -> tuple[Array, ...]:
        """Return the model's covariates for the rows of `frame`.

        Offsets and trials come from `keywords`, or else from the same expressions as in the fit.
        """
        model = self.model
        designs = {
            predictor.design_index: design
            for predictor, design in zip(model.predictors, self.designs, strict=True)
        }
        auxiliary_columns = {
            index: model.columns[index] for index in model.covariate_indices if index not in designs
        }
        if unknown_names := keywords.keys() - {
            column.name for column in auxiliary_columns.values()
        }:
            raise TypeError(f"unexpected argument {unknown_names.pop()!r}")
        check_row_alignment(**keywords)
        columns = _read_complete_columns(frame, self._design_expressions, _MISSING_VALUE_HINT)
        row_indices = np.arange(frame.row_count)
        covariates = []
        for index in model.covariate_indices:
            if index in designs:
                covariates.append(designs[index].build_matrix(columns, row_indices))
            else:
                column = self._encode_argument(frame, auxiliary_columns[index], keywords)
                covariates.append(encode_auxiliary_column(auxiliary_columns[index], column))
        return tuple(covariates)

    def encode_new_groups(self, frame: Frame) -> list[GroupData]:
        """Return the groups and the design matrix of each random term for the rows of `frame`."""
        groups = []
        row_indices = np.arange(frame.row_count)
        for encoder in self.random_term_encoders:
            expressions = [*encoder.design.fitted_expressions.values(), *encoder.group_keys]
            column_names = _list_column_names(expressions)
            if missing_names := [name for name in column_names if not frame.has_column(name)]:
                raise ValueError(
                    f"the new rows have no column {missing_names[0]!r}; pass random=False to "
                    "predict for a typical group"
                )
            hint = "fill or drop those rows, or pass random=False"
            columns = _read_complete_columns(frame, expressions, hint)
            keys = [key.evaluate_rows(columns, row_indices) for key in encoder.group_keys]
            groups += encoder.create_groups(keys, encoder.design.build_matrix(columns, row_indices))
        return groups

    def encode_new_members(self, frame: Frame) -> Array | None:
        """Return the `by` label of each row, or None if `frame` has none of `by_names`."""
        if not any(map(frame.has_column, self.by_names)):
            return None
        keys = frame.read_keys("by", self.by_names)
        check_no_missing_values(keys, np.arange(frame.row_count), "every row needs its group")
        labels, codes = encode_group_keys(keys)
        return labels[codes]

    @property
    def _design_expressions(self) -> list[FittedExpression]:
        return [
            fitted_expression
            for design in self.designs
            for fitted_expression in design.fitted_expressions.values()
        ]

    def _encode_argument(
        self, frame: Frame, model_column: Column, keywords: Mapping[str, Any]
    ) -> FrameColumn:
        """Read `model_column` from `keywords`, else its fitted expression, else its default."""
        name = model_column.name
        values = keywords.get(name)
        if isinstance(values, str):
            return _evaluate_argument(parse_argument(name, values, frame), frame)
        fitted_expression = self.argument_expressions.get(name)
        source_names = fitted_expression.column_names if fitted_expression else ()
        if values is None and fitted_expression and any(map(frame.has_column, source_names)):
            columns = _read_complete_columns(frame, [fitted_expression], _MISSING_VALUE_HINT)
            value = fitted_expression.evaluate_rows(columns, np.arange(frame.row_count))
            return get_single_column(fitted_expression.expression, value)
        if values is None and model_column.default is None:
            quoted_names = " and ".join(map(repr, source_names))
            hint = f", or a column {quoted_names}" if quoted_names else ""
            raise ValueError(f"the new rows need {name}={hint}, as the fit had")
        column = frame.read_row_argument(name, model_column.default if values is None else values)
        check_no_missing_values([column], column.row_indices, _MISSING_VALUE_HINT)
        return column


def _list_column_names(expressions: Iterable[FittedExpression]) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(name for expression in expressions for name in expression.column_names)
    )


def _read_complete_columns(
    frame: Frame, fitted_expressions: list[FittedExpression], hint: str
) -> dict[str, FrameColumn]:
    """Read the columns of `fitted_expressions`. A missing required value raises, with `hint`."""
    columns = {name: frame.get_column(name) for name in _list_column_names(fitted_expressions)}
    expressions = [fitted_expression.expression for fitted_expression in fitted_expressions]
    required_columns = list_required_columns(expressions, columns)
    check_no_missing_values(required_columns, np.arange(frame.row_count), hint)
    return columns


def _evaluate_argument(expression: Expression, frame: Frame) -> FrameColumn:
    row_indices = np.arange(frame.row_count)
    columns = {name: frame.get_column(name) for name in expression.resolve_column_names(frame)}
    required_columns = list_required_columns([expression], columns)
    check_no_missing_values(required_columns, row_indices, _MISSING_VALUE_HINT)
    selection = RowSelection.create_from_frame(frame, columns, row_indices)
    _, value = fit_expression(expression, selection)
    return get_single_column(expression, value)
