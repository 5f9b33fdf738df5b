"""Fitting of one expression to the training rows, and its evaluation on new rows."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxml.formula import code_analysis, library
from jaxml.formula.column import FrameColumn
from jaxml.formula.factors import (
    BasisColumns,
    CategoricalFactor,
    ExpressionValue,
    apply_fitted_levels,
    evaluate_expression,
    infer_factor_levels,
)
from jaxml.formula.frames import RowSelection
from jaxml.formula.parsing import Expression
from jaxml.formula.stateful_evaluation import ExpressionState, has_row_selection
from jaxml.runtime.arrays import Array

_MAX_PROBE_ROW_COUNT = 256
_ROUNDING_RTOL = 1e-9


class RowDependenceError(ValueError):
    """An expression that reads other rows was evaluated on values that were not fitted."""


class FittedExpression(NamedTuple):
    """An expression with the state from the fitted rows.

    Attributes:
        expression: The parsed expression.
        state: Its transform states and cached aggregates.
        column_names: The frame columns that it reads.
        levels: Its levels if it is a categorical factor of a design, or else None.
        reference_level: The level that the other levels are compared with.
        probe_columns: A sample of the fitted rows of the columns that its code reads.
        probe_values: Its values in that sample, of shape (probe rows, outputs).
        column_digest: A hash of all fitted rows of those columns; None if the code is elementwise.
        fitted_value: Its value in the fitted rows if that depends on dropped rows, or else None.
    """

    expression: Expression
    state: ExpressionState
    column_names: tuple[str, ...]
    levels: list[Any] | None
    reference_level: Any
    probe_columns: dict[str, FrameColumn]
    probe_values: Array
    column_digest: bytes | None
    fitted_value: ExpressionValue | None

    @property
    def is_elementwise(self) -> bool:
        return self.column_digest is None

    def evaluate_rows(
        self, columns: Mapping[str, FrameColumn], row_indices: Array
    ) -> ExpressionValue:
        """Evaluate the expression on `columns`, which hold the frame's rows `row_indices`.

        Raises:
            RowDependenceError: If a row's value depends on other rows, and `columns` differ from
                the fitted columns.
        """
        cast_columns = {
            name: columns[name].cast_like(probe_column)
            for name, probe_column in self.probe_columns.items()
        }
        columns = {**columns, **cast_columns}
        row_count = len(row_indices)
        if self.is_elementwise or self.column_digest == _hash_columns(cast_columns, row_count):
            return self.fitted_value or self._evaluate_unchecked(columns, row_indices)
        if self.fitted_value is None:
            value = self._evaluate_unchecked(columns, row_indices)
            if self._is_rowwise(columns, value, row_count):
                return value
        raise RowDependenceError(
            f"{self.expression.text} depends on the other rows or their order, so it has no "
            "value for new ones; compute it as a column, for the fit and for these rows"
        )

    def is_piecewise_constant(self, name: str) -> bool:
        """Return whether the value varies across rows, but not under a small change of `name`."""
        if self.levels is not None or name not in self.probe_columns or self.fitted_value:
            return self.levels is not None
        columns = dict(self.probe_columns)
        values = columns[name].values
        columns[name] = dataclasses.replace(
            columns[name], values=values + 1e-6 * (values.mean() - values)
        )
        perturbed_value = self._evaluate_unchecked(columns, np.arange(len(values)))
        matrix = convert_value_to_matrix(perturbed_value)
        return bool((matrix != matrix[0]).any()) and np.array_equal(matrix, self.probe_values)

    def _evaluate_unchecked(
        self, columns: Mapping[str, FrameColumn], row_indices: Array
    ) -> ExpressionValue:
        value = evaluate_expression(self.expression, columns, row_indices, self.state)
        return apply_fitted_levels(value, self.levels)

    def _is_rowwise(
        self, columns: Mapping[str, FrameColumn], value: ExpressionValue, row_count: int
    ) -> bool:
        """Return whether `value` and `probe_values` are reproduced on the concatenated rows.

        The code is tested by evaluation, since no list of functions could cover all of Python.
        """
        concatenated_columns = {
            name: columns[name].concatenate_rows(probe_column)
            for name, probe_column in self.probe_columns.items()
        }
        row_indices = np.arange(row_count + len(self.probe_values))
        try:
            actual = convert_value_to_matrix(
                self._evaluate_unchecked(concatenated_columns, row_indices)
            )
        except ValueError:
            return False
        expected = np.concatenate([convert_value_to_matrix(value), self.probe_values])
        return _is_close(actual, expected)


def fit_term_factor(
    expression: Expression, selection: RowSelection
) -> tuple[FittedExpression, ExpressionValue]:
    """Apply `fit_expression` to a factor of a design's term, and fix the levels of labels."""
    fitted_expression, value = fit_expression(expression, selection)
    value = infer_factor_levels(expression.text, value)
    if not isinstance(value, CategoricalFactor):
        return fitted_expression, value
    levels = value.data.levels
    probe_indices = _choose_probe_rows(expression, len(selection.row_indices))
    fitted_expression = fitted_expression._replace(
        levels=levels,
        reference_level=library.get_reference_level(value.contrasts, levels),
        probe_values=convert_value_to_matrix(value, probe_indices),
        fitted_value=fitted_expression.fitted_value and value,
    )
    return fitted_expression, value


def fit_expression(
    expression: Expression, selection: RowSelection
) -> tuple[FittedExpression, ExpressionValue]:
    """Evaluate `expression` on the fitted rows, and return its state for new rows and its value."""
    code = expression.code
    column_names = tuple(
        dict.fromkeys(name for name in expression.variable_names if name in selection.columns)
    )
    is_elementwise = code is None or code_analysis.is_elementwise(code)
    state = ExpressionState()
    value: ExpressionValue | None
    if is_elementwise:
        value = evaluate_expression(expression, selection.columns, selection.row_indices, state)
    else:
        _check_index_is_unused(expression, selection)
        _check_compared_values(expression, column_names, selection)
        value = _evaluate_without_dropped_rows(expression, column_names, selection, state)
    fitted_value = None
    if value is None:
        value = _evaluate_with_dropped_rows(expression, selection)
        fitted_value = value
        state = ExpressionState()
    columns = {
        name: _prepare_column(code, selection.columns[name]) for name in column_names if code
    }
    row_count = len(selection.row_indices)
    probe_indices = _choose_probe_rows(expression, row_count)
    fitted_expression = FittedExpression(
        expression=expression,
        state=state,
        column_names=column_names,
        levels=None,
        reference_level=None,
        probe_columns={name: column.take_rows(probe_indices) for name, column in columns.items()},
        probe_values=convert_value_to_matrix(value, probe_indices),
        column_digest=None if is_elementwise else _hash_columns(columns, row_count),
        fitted_value=fitted_value,
    )
    return fitted_expression, value


def convert_value_to_matrix(
    value: ExpressionValue, row_indices: Array | slice = slice(None)
) -> Array:
    """Return `row_indices` of `value` as numbers or labels, of shape (rows, outputs)."""
    if isinstance(value, BasisColumns):
        return np.column_stack([column[row_indices] for column in value.columns.values()])
    column = value.data if isinstance(value, CategoricalFactor) else value
    values = column.values[row_indices, None]
    return values if column.levels is None else np.fromiter(column.levels, object)[values]


def _evaluate_without_dropped_rows(
    expression: Expression,
    column_names: tuple[str, ...],
    selection: RowSelection,
    state: ExpressionState,
) -> ExpressionValue | None:
    """Return the value from the fitted rows alone, or None if the dropped rows would change it.

    The evaluation on the fitted rows comes first and caches the aggregates in `state`, so
    `x - x.mean()` uses the mean of the fitted rows in both evaluations.
    """
    row_indices = selection.row_indices
    if len(row_indices) == selection.frame_row_count:
        return evaluate_expression(expression, selection.columns, row_indices, state)
    state.cached_aggregates |= _evaluate_row_selections(expression, selection)
    try:
        value = evaluate_expression(expression, selection.columns, row_indices, state)
        try:
            frame_value = _evaluate_on_frame(expression, selection.frame_columns, selection, state)
        except ValueError:
            # Rowwise code may reject a dropped row's values, so substitute those of fitted rows.
            filled_columns = _fill_dropped_rows(column_names, selection)
            frame_value = _evaluate_on_frame(expression, filled_columns, selection, state)
    except ValueError:
        return None
    is_unchanged = _is_close(convert_value_to_matrix(frame_value), convert_value_to_matrix(value))
    return value if is_unchanged else None


def _evaluate_on_frame(
    expression: Expression,
    columns: Mapping[str, FrameColumn],
    selection: RowSelection,
    state: ExpressionState,
    index: Any = None,
    comparison_null_masks: list[Array] | None = None,
) -> ExpressionValue:
    """Evaluate `expression` on `columns` of the frame's length, and return the fitted rows."""
    return evaluate_expression(
        expression,
        columns,
        np.arange(selection.frame_row_count),
        state,
        selected_indices=selection.row_indices,
        index=index,
        comparison_null_masks=comparison_null_masks,
    )


def _evaluate_row_selections(expression: Expression, selection: RowSelection) -> dict[int, Any]:
    """Return the aggregates such as `x.iloc[0]`, whose indices count the dropped rows too."""
    code = expression.code or ""
    if not has_row_selection(code):
        return {}
    state = ExpressionState()
    # Any error is reported by the evaluation that computes the term's value.
    with contextlib.suppress(ValueError):
        _evaluate_on_frame(expression, selection.frame_columns, selection, state)
    return state.get_row_selection_values(code)


def _fill_dropped_rows(
    column_names: tuple[str, ...], selection: RowSelection
) -> dict[str, FrameColumn]:
    """Return columns of the frame's length, with values of fitted rows in the dropped rows."""
    row_count = len(selection.row_indices)
    source_indices = np.arange(selection.frame_row_count) % row_count
    source_indices[selection.row_indices] = np.arange(row_count)
    return {name: selection.columns[name].take_rows(source_indices) for name in column_names}


def _check_compared_values(
    expression: Expression, column_names: tuple[str, ...], selection: RowSelection
) -> None:
    """Reject a comparison whose operand is a missing value from another row.

    pandas evaluates `x.shift(1) > 0` as False after a missing `x`, although it is unknown there.
    An operand that is also missing in a complete frame, as in the first row, is allowed.
    """
    required_names = set(column_names) - expression.nullable_names
    if not any(selection.frame_columns[name].missing_mask.any() for name in required_names):
        return
    null_counts = _count_null_comparisons(expression, selection.frame_columns, selection)
    if not null_counts.any():
        return
    filled_columns = _fill_dropped_rows(column_names, selection)
    unknown_mask = null_counts > _count_null_comparisons(expression, filled_columns, selection)
    if unknown_mask.any():
        raise ValueError(
            f"{expression.text} compares a missing value of another row at row "
            f"{selection.row_indices[unknown_mask.argmax()]}; compute the compared value as a "
            'column, so that missing="drop" drops such rows'
        )


def _count_null_comparisons(
    expression: Expression, columns: Mapping[str, FrameColumn], selection: RowSelection
) -> Array:
    """Return the number of missing operands in the code's comparisons, for each fitted row."""
    null_masks = [np.zeros(selection.frame_row_count, bool)]
    # Any error is reported by the evaluation that computes the term's value.
    with contextlib.suppress(ValueError):
        _evaluate_on_frame(
            expression, columns, selection, ExpressionState(), comparison_null_masks=null_masks
        )
    return np.sum(null_masks, axis=0)[selection.row_indices]


def _evaluate_with_dropped_rows(expression: Expression, selection: RowSelection) -> ExpressionValue:
    """Return the fitted rows of the value that `expression` has on the whole frame."""
    return _evaluate_on_frame(expression, selection.frame_columns, selection, ExpressionState())


def _check_index_is_unused(expression: Expression, selection: RowSelection) -> None:
    """Reject code whose value under the frame's index differs from that under a `RangeIndex`."""
    if selection.frame_index is None:
        return
    # Each result is a matrix, or the exception that the code raised.
    results: list[Any] = []
    for index in (None, selection.frame_index):
        try:
            value = _evaluate_on_frame(
                expression, selection.frame_columns, selection, ExpressionState(), index
            )
            results.append(convert_value_to_matrix(value))
        except ValueError as error:
            results.append(error.__cause__)
    positional_result, labelled_result = results
    has_positional_value = isinstance(positional_result, np.ndarray)
    if isinstance(labelled_result, np.ndarray):
        is_index_used = not has_positional_value or not _is_close(
            positional_result, labelled_result
        )
    else:
        # Errors other than KeyError come from aligning duplicate labels, which a RangeIndex lacks.
        is_label_absent = isinstance(labelled_result, KeyError) and has_positional_value
        is_index_used = is_label_absent or code_analysis.uses_pandas_index(expression.code or "")
    if is_index_used:
        raise ValueError(
            f"{expression.text} depends on the frame's index, which a formula does not see; make "
            "the index a column with reset_index(), or compute the term as a column"
        )


def _prepare_column(code: str, column: FrameColumn) -> FrameColumn:
    """Drop unused levels, so that no pickle stores them, unless `code` may use the level order."""
    if not column.is_categorical:
        return column.drop_unused_levels().widen_floats()
    can_use_ranks = not column.is_unordered and not code_analysis.is_elementwise(code)
    is_order_used = can_use_ranks or code_analysis.uses_level_order(code)
    return column if is_order_used else column.drop_unused_levels()


def _choose_probe_rows(expression: Expression, row_count: int) -> Array:
    """Return evenly spaced indices in reverse order, which exposes any dependence on row order."""
    if not expression.code:
        return np.arange(0)
    return np.arange(row_count - 1, -1, -1 - row_count // _MAX_PROBE_ROW_COUNT)


def _hash_columns(columns: Mapping[str, FrameColumn], row_count: int) -> bytes:
    digest = hashlib.sha256(str(row_count).encode())
    for column in columns.values():
        digest.update(np.where(column.missing_mask, np.nan, column.values).tobytes())
    return digest.digest()


def _is_close(actual: Array, expected: Array) -> bool:
    """Compare floats up to rounding, relative to each column's scale, and other dtypes exactly."""
    if actual.shape != expected.shape:
        return False
    if actual.dtype.kind != "f" or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    scale = np.abs(np.where(np.isfinite(expected), expected, 0)).mean(0)
    return np.allclose(actual, expected, rtol=_ROUNDING_RTOL, atol=_ROUNDING_RTOL * scale)
