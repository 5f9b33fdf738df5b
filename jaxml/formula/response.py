"""Encoding of a formula's left side, and of the other per-row data that a model takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.data.columns import Column, Kind, convert_columns, create_unordered_labels_error
from jaxml.formula.column import FrameColumn
from jaxml.formula.factors import BasisColumns, CategoricalFactor, recode_to_levels
from jaxml.formula.frames import RowSelection, quote_column_name
from jaxml.formula.parsing import Expression, FormulaSide
from jaxml.formula.terms import fit_expression
from jaxml.runtime.arrays import Array


class EncodedResponse(NamedTuple):
    """The response array, and the labels that its values index if it is categorical."""

    values: Array
    classes: Array | None = None


def encode_response(
    side: FormulaSide, model_column: Column, selection: RowSelection
) -> EncodedResponse:
    """Evaluate `side` on the rows of `selection`, and encode it as `model_column` requires."""
    kind = model_column.kind
    columns = [_evaluate_response_column(expression, selection) for expression in side.expressions]
    if kind is Kind.VECTOR or (kind is Kind.ANY and len(columns) > 1):
        return EncodedResponse(np.column_stack([column.to_numeric() for column in columns]))
    if len(columns) > 1:
        sum_text = " + ".join(
            expression.text if expression.code else quote_column_name(expression.text)
            for expression in side.expressions
        )
        raise ValueError(
            f"the model takes one response, but the formula has {len(columns)}; "
            f"write a sum as I({sum_text}), and give a binomial its trials="
        )
    (column,) = columns
    if kind is Kind.CLASS or (kind is Kind.BINARY and column.levels is not None):
        return _encode_classes(column.encode_levels(), model_column)
    is_boolean = kind is Kind.BINARY and column.values.dtype == bool
    return EncodedResponse(
        values=column.to_numeric(can_be_infinite=kind is Kind.LIMIT),
        classes=np.array([False, True]) if is_boolean else None,
    )


def encode_auxiliary_column(model_column: Column, column: FrameColumn) -> Array:
    """Convert `column` to the array for `model_column`, such as trials or censoring flags."""
    if model_column.kind is not Kind.FLAG:
        return column.to_numeric(can_be_infinite=model_column.kind is Kind.LIMIT)
    if column.values.dtype != bool:
        raise ValueError(
            f"{column.name} must be boolean, True where the value is censored. Numbers and text "
            f"are rejected because R's 0/1 status means the opposite: pass {model_column.name}="
            '"status == 0"'
        )
    return column.values


def encode_weights(column: FrameColumn) -> Array:
    weights = column.to_numeric()
    if (weights < 0).any():
        raise column.create_value_error(weights < 0, "weights cannot be negative")
    return weights


def list_component_names(side: FormulaSide, response: EncodedResponse) -> Sequence[str]:
    """Return names for the components of a vector predictor: non-reference classes or responses."""
    if response.classes is not None:
        return list(map(str, response.classes[1:]))
    return [expression.text for expression in side.expressions]


def _evaluate_response_column(expression: Expression, selection: RowSelection) -> FrameColumn:
    """Evaluate one response, and set `is_unordered` unless the user ordered its levels."""
    _, value = fit_expression(expression, selection)
    columns = selection.columns
    if isinstance(value, BasisColumns):
        raise ValueError(f"the response {expression.text} must be one column")
    unordered_columns = [
        columns[name]
        for name in expression.variable_names
        if name in columns and columns[name].is_unordered
    ]
    if not isinstance(value, CategoricalFactor):
        # Code receives every categorical as ordered, so the order of its result is explicit only
        # if the levels differ from those of the unordered inputs.
        has_input_levels = any(column.levels == value.levels for column in unordered_columns)
        return replace(value, is_unordered=has_input_levels or value.is_unordered)
    if value.levels is None:
        is_unordered = bool(unordered_columns) or value.data.is_unordered
        return replace(value.data.encode_levels(), is_unordered=is_unordered)
    return replace(recode_to_levels(value.data, value.levels), is_unordered=False)


def _encode_classes(column: FrameColumn, model_column: Column) -> EncodedResponse:
    """Apply the array API's label conversion to the distinct levels only, and map the rows."""
    if (
        model_column.ordered
        and column.is_unordered
        and any(isinstance(level, str) for level in column.levels or ())
    ):
        raise create_unordered_labels_error(column.name, column.levels or ())
    pandas = checks.import_optional_dependency("pandas", "formula")
    labels = pandas.Categorical(column.levels, column.levels, ordered=True)
    (codes,), classes = convert_columns([model_column._replace(name=column.name)], [labels])
    return EncodedResponse(codes[column.values], classes)
