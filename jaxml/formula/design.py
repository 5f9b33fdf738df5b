"""The design matrix of a formula's right side, and the state needed to build it for new rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.formula import library
from jaxml.formula.column import FrameColumn
from jaxml.formula.factors import BasisColumns, CategoricalFactor, ExpressionValue
from jaxml.formula.frames import RowSelection
from jaxml.formula.parsing import FormulaSide
from jaxml.formula.size import check_design_size
from jaxml.formula.terms import FittedExpression, fit_term_factor
from jaxml.runtime.arrays import Array

# formulaic makes several copies of its input, so it receives one block of rows at a time.
_BLOCK_ROW_COUNT = 1 << 16


class FormulaTerm(NamedTuple):
    """One term of a design, such as `x:C(arm)`.

    Attributes:
        factor_texts: The source text of each factor.
        variable_names: The frame columns that the factors read.
        column_indices: The term's columns in the design matrix.
    """

    factor_texts: tuple[str, ...]
    variable_names: frozenset[str]
    column_indices: Array


class FormulaDesign(NamedTuple):
    """A right side with the state from the fitted rows.

    Attributes:
        side: The parsed right side.
        column_names: The names of the matrix's columns. The intercept is a parameter of the model
            and has no column.
        fitted_expressions: Each expression with its state, keyed by its text.
        terms: The terms other than the intercept.
    """

    side: FormulaSide
    column_names: tuple[str, ...]
    fitted_expressions: dict[str, FittedExpression]
    terms: tuple[FormulaTerm, ...]

    def find_dependent_columns(self, variable_name: str) -> Array:
        """Return the indices of the matrix's columns that depend on `variable_name`."""
        column_indices = [
            column_index
            for term in self.terms
            if variable_name in term.variable_names
            for column_index in term.column_indices
        ]
        return np.array(column_indices, int)

    def evaluate_expressions(
        self, columns: Mapping[str, FrameColumn], row_indices: Array
    ) -> dict[str, ExpressionValue]:
        """Return the value of each expression, keyed by its text."""
        return {
            text: fitted_expression.evaluate_rows(columns, row_indices)
            for text, fitted_expression in self.fitted_expressions.items()
        }

    def build_matrix(self, columns: Mapping[str, FrameColumn], row_indices: Array) -> Array:
        """Return the design matrix of `columns`, which hold the frame's rows `row_indices`."""
        return self.encode_values(self.evaluate_expressions(columns, row_indices), len(row_indices))

    def encode_values(self, values: Mapping[str, ExpressionValue], row_count: int) -> Array:
        """Return the design matrix for `values`, a result of `evaluate_expressions`."""
        is_numeric = all(isinstance(value, FrameColumn) for value in values.values())
        if not is_numeric or library.has_multipliers(self.side.terms):
            return _encode_with_formulaic(self.side, values, row_count)[1]
        # Multiply numeric columns directly, since each call to formulaic takes a millisecond.
        arrays = {
            text: value.to_numeric()
            for text, value in values.items()
            if isinstance(value, FrameColumn)
        }
        matrix = np.empty((row_count, len(self.column_names)))
        for term in self.terms:
            matrix[:, term.column_indices[0]] = math.prod(
                (arrays[text] for text in term.factor_texts), start=1.0
            )
        return matrix


def fit_design(
    side: FormulaSide, selection: RowSelection, is_penalised: bool
) -> tuple[FormulaDesign, Array]:
    """Return the design of `side`, and its matrix for the rows of `selection`.

    With `is_penalised`, the matrix may have more columns than rows.
    """
    fitted_expressions = {}
    values = {}
    for expression in side.expressions:
        text = expression.text
        fitted_expressions[text], values[text] = fit_term_factor(expression, selection)
    _check_ambiguities(side, values)
    row_count = len(selection.row_indices)
    check_design_size(side.terms, values, row_count, is_penalised)
    design_columns, matrix = _encode_with_formulaic(side, values, row_count)
    intercept_count = int(side.has_intercept)
    terms = []
    for factor_texts, indices in design_columns.indices_by_term.items():
        if factor_texts:
            variable_names = frozenset(
                name for text in factor_texts for name in fitted_expressions[text].column_names
            )
            column_indices = np.array(indices, int) - intercept_count
            terms.append(FormulaTerm(factor_texts, variable_names, column_indices))
    column_names = tuple(design_columns.names[intercept_count:])
    return FormulaDesign(side, column_names, fitted_expressions, tuple(terms)), matrix


def _check_ambiguities(side: FormulaSide, values: Mapping[str, ExpressionValue]) -> None:
    for ambiguity in side.ambiguities:
        has_type = _is_boolean if ambiguity.is_for_booleans else _is_numeric
        if all(has_type(values[text]) for text in ambiguity.factor_texts):
            raise ValueError(ambiguity.message)


def _is_boolean(value: ExpressionValue) -> bool:
    return isinstance(value, FrameColumn) and value.values.dtype == bool


def _is_numeric(value: ExpressionValue) -> bool:
    return isinstance(value, BasisColumns) or (
        isinstance(value, FrameColumn) and value.values.dtype != bool
    )


def _encode_with_formulaic(
    side: FormulaSide, values: Mapping[str, ExpressionValue], row_count: int
) -> tuple[library.DesignColumns, Array]:
    """Return formulaic's columns, with the intercept, and the matrix, without the intercept."""
    converted_values = {
        text: value.to_numeric() if isinstance(value, FrameColumn) else value
        for text, value in values.items()
    }
    intercept_count = int(side.has_intercept)
    for start_index in range(0, row_count or 1, _BLOCK_ROW_COUNT):
        block = slice(start_index, min(start_index + _BLOCK_ROW_COUNT, row_count))
        block_values = {
            text: _convert_for_formulaic(value, block) for text, value in converted_values.items()
        }
        design_columns, block_matrix = library.build_model_matrix(
            side.terms, block_values, block.stop - start_index
        )
        if start_index == 0:
            matrix = np.empty((row_count, block_matrix.shape[1] - intercept_count))
        matrix[block] = block_matrix[:, intercept_count:]
    return design_columns, matrix


def _convert_for_formulaic(value: Array | CategoricalFactor | BasisColumns, block: slice) -> Any:
    if isinstance(value, CategoricalFactor):
        pandas = checks.import_optional_dependency("pandas", "formula")
        labels = pandas.Categorical.from_codes(value.data.values[block], value.data.levels)
        return library.get_transforms()["C"](
            labels, value.contrasts, spans_intercept=value.spans_intercept
        )
    if isinstance(value, BasisColumns):
        columns = {key: column[block] for key, column in value.columns.items()}
        return library.wrap_factor_values(columns, value.metadata)
    return np.asarray(value[block], float)
