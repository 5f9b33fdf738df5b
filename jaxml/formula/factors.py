"""Evaluation of a formula's expressions, and validation of their values before encoding."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.data.labels import remap_label_codes
from jaxml.formula import library
from jaxml.formula.column import FrameColumn, read_frame_column
from jaxml.formula.frames import quote_column_name
from jaxml.formula.operands import OperandGuard
from jaxml.formula.parsing import Expression, encode_as_identifier
from jaxml.formula.stateful_evaluation import ExpressionState
from jaxml.runtime.arrays import Array

# Matches digits with any separators, signs and symbols, but not labels such as "18-24" and "1st".
_NUMBER_PATTERN = re.compile(r"\W*\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)?\W*")
# Matches a leading digit, after optional symbols or a currency code.
_NUMERIC_PREFIX_PATTERN = re.compile(r"\W*(?:[A-Z]{3}\s)?\d")
_BOUND_PATTERN = re.compile(r"[<>\u2264\u2265]=?\s*\W?[\d.,]+\W?|\W?[\d.,]+\s*\+")
_RANGE_PATTERN = re.compile(r"\W?([\d.,]+)\s*(?:[-\u2013]|to)\s*\W?([\d.,]+)\W?")
_INTERVAL_PATTERN = re.compile(r"\[.+,.+[)\]]|\(.+,.+\]")
_HIGH_CARDINALITY_THRESHOLD = 20
_MAX_SAMPLED_LEVEL_COUNT = 1000
_MAX_DISPLAYED_LEVEL_COUNT = 8


class CategoricalFactor(NamedTuple):
    """The arguments of `C(...)`, stored so that the levels can be validated before encoding."""

    data: Any
    contrasts: Any = None
    levels: Sequence[Any] | None = None
    spans_intercept: bool = True


class BasisColumns(NamedTuple):
    """Several numeric columns from one expression, such as a spline, with formulaic's metadata."""

    columns: dict[Any, Array]
    metadata: Any


ExpressionValue = FrameColumn | CategoricalFactor | BasisColumns


def evaluate_expression(
    expression: Expression,
    columns: Mapping[str, FrameColumn],
    row_indices: Array,
    state: ExpressionState,
    selected_indices: Array | None = None,
    index: Any = None,
    comparison_null_masks: list[Array] | None = None,
) -> ExpressionValue:
    """Evaluate `expression`, and check that it gives a value for each row.

    Args:
        expression: A column name, or code.
        columns: The columns that the expression may read.
        row_indices: The index in the frame of each row of `columns`.
        state: The transform states and cached aggregates. The first evaluation fills it in.
        selected_indices: Indices into `row_indices` of the rows to check and return; default all.
        index: The pandas index of the Series that the code receives; default a `RangeIndex`.
        comparison_null_masks: If not None, the null mask of each compared Series is appended.
    """
    used_columns = {name: columns[name] for name in expression.variable_names if name in columns}
    for column in used_columns.values():
        selected_column = column if selected_indices is None else column.take_rows(selected_indices)
        selected_column.check_no_missing_markers()
    if not expression.code:
        return used_columns[expression.text]
    if index is None:
        index = checks.import_optional_dependency("pandas", "formula").RangeIndex(len(row_indices))
    if not state.has_run:
        state.has_float_columns = any(
            column.values.dtype.kind == "f" for column in used_columns.values()
        )
    guard = OperandGuard(index, state.has_float_columns, comparison_null_masks)
    value = _run_code(expression, used_columns, state, guard)
    read_result = functools.partial(_read_result, expression.text, row_indices, selected_indices)
    if isinstance(value, CategoricalFactor):
        return value._replace(data=read_result(value.data))
    unwrapped_value, metadata = library.unwrap_factor_values(value)
    if library.is_categorical_metadata(metadata):
        return CategoricalFactor(read_result(unwrapped_value))
    if not isinstance(value, dict) and np.ndim(value) < 2:
        return read_result(unwrapped_value)
    basis_columns = {
        key: read_result(values).to_numeric()
        for key, values in library.split_named_columns(value).items()
    }
    return BasisColumns(basis_columns, metadata)


def infer_factor_levels(text: str, value: ExpressionValue) -> ExpressionValue:
    """Convert labels to a `CategoricalFactor` with its final levels. Numbers are unchanged."""
    if isinstance(value, FrameColumn) and value.levels is not None:
        value = CategoricalFactor(value.encode_levels())
        _check_labels_are_not_numeric(text, value.data)
    elif isinstance(value, CategoricalFactor):
        value = value._replace(data=value.data.encode_levels())
    else:
        return value
    levels = value.data.levels if value.levels is None else list(value.levels)
    if len(levels) < 2:
        raise ValueError(f"{value.data.name} has the one level {levels[0]!r}; leave it out")
    return value._replace(data=recode_to_levels(value.data, levels))


def apply_fitted_levels(value: ExpressionValue, levels: list[Any] | None) -> ExpressionValue:
    """Recode new data to the fitted `levels`, which are None if the fitted data were numeric."""
    if levels is None:
        return value
    factor = value if isinstance(value, CategoricalFactor) else CategoricalFactor(value)
    return factor._replace(data=recode_to_levels(factor.data, levels))


def _run_code(
    expression: Expression,
    columns: Mapping[str, FrameColumn],
    state: ExpressionState,
    guard: OperandGuard,
) -> Any:
    is_factor = (
        expression.text.startswith("C(") and len(columns) == 1 and not expression.nullable_names
    )
    series = {name: column.to_series(is_factor, guard.index) for name, column in columns.items()}
    scope = library.get_transforms() | {
        "C": CategoricalFactor,
        "Q": lambda name, _state=None: series[name],
    }
    scope |= {encode_as_identifier(name): values for name, values in series.items()}
    try:
        # Non-finite values are reported later, with their row.
        with np.errstate(all="ignore"):
            value = state.run_code(expression.code or "", scope, guard)
        if isinstance(value, CategoricalFactor):
            return value._replace(data=guard.align_result(value.data))
        return guard.align_result(value)
    except Exception as error:
        hints = [
            f"; {column.name} does not hold numbers"
            for column in columns.values()
            if column.levels is not None
        ]
        if "^" in expression.text:
            hints.append("; a power is written **")
        raise ValueError(f"cannot evaluate {expression.text}: {error}{''.join(hints)}") from error


def _read_result(
    text: str, row_indices: Array, selected_indices: Array | None, values: Any
) -> FrameColumn:
    """Convert `values`, the result of the code `text`, to a column without missing values."""
    if np.shape(values) != row_indices.shape:
        raise ValueError(f"{text} must give one value per row, but has shape {np.shape(values)}")
    column = read_frame_column(text, values, row_indices)
    if selected_indices is not None:
        column = column.take_rows(selected_indices).drop_unused_levels()
    if column.missing_mask.any():
        row_index = column.row_indices[np.argmax(column.missing_mask)]
        raise ValueError(
            f"{text} is undefined (NaN) at row {row_index}; to drop such rows, compute it as a "
            'column and pass missing="drop"'
        )
    return column


def recode_to_levels(column: FrameColumn, levels: Sequence[Any]) -> FrameColumn:
    """Return `column` as codes into `levels`, or raise `ValueError` if it has another label."""
    column = column if column.levels is not None else column.encode_levels()
    levels = list(levels)
    if column.levels == levels:
        return column
    codes = remap_label_codes(column.values, column.levels or (), levels)
    if (codes < 0).any():
        levels_text = ", ".join(map(repr, levels[:_MAX_DISPLAYED_LEVEL_COUNT]))
        if len(levels) > _MAX_DISPLAYED_LEVEL_COUNT:
            levels_text += ", ..."
        raise column.create_value_error(
            codes < 0, f"that is not among its levels in the fit: {levels_text}"
        )
    return dataclasses.replace(column, values=codes, levels=levels)


def _check_labels_are_not_numeric(text: str, column: FrameColumn) -> None:
    """Reject an implicit factor whose labels could be either measurements or category codes."""
    levels = column.levels or []
    factor_text = text if "(" in text else quote_column_name(text)
    hint = f"or write C({factor_text}) for a level per value"
    if not isinstance(levels[0], str):
        if not column.is_categorical:
            type_name = type(levels[0]).__name__
            raise ValueError(f"{column.name} holds {type_name} values; make them numbers, {hint}")
        return
    has_many_levels = len(levels) > _HIGH_CARDINALITY_THRESHOLD
    if column.is_categorical and not has_many_levels:
        return
    match_number = _NUMERIC_PREFIX_PATTERN.match if has_many_levels else _NUMBER_PATTERN.fullmatch
    sample = levels[:: len(levels) // _MAX_SAMPLED_LEVEL_COUNT + 1]
    numeric_labels = [label for label in sample if match_number(label) and not _is_range(label)]
    numeric_count = len(numeric_labels)
    if 2 * numeric_count >= len(sample) and numeric_count > sum(map(_is_range, sample)):
        non_numeric_labels = itertools.filterfalse(match_number, levels)
        examples = [numeric_labels[0], *itertools.islice(non_numeric_labels, 2)]
        raise ValueError(
            f"{column.name} holds numbers as text ({', '.join(map(repr, examples))}); "
            f"convert it to numbers, {hint}"
        )


def _is_range(label: str) -> bool:
    """Return whether `label` names a numeric range, as "<25", "25-29", "65+" and "(0, 5]" do."""
    if match := _RANGE_PATTERN.fullmatch(label):
        try:
            # Requiring increasing bounds excludes a year and month, such as "2020-01".
            return float(match[1].replace(",", "")) < float(match[2].replace(",", ""))
        except ValueError:
            return False
    return bool(_BOUND_PATTERN.fullmatch(label) or _INTERVAL_PATTERN.fullmatch(label))
