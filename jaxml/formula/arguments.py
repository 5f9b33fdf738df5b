"""Per-row arguments given as strings, such as `censored="status == 0"` and `offset="log_years"`."""

from typing import Any

import numpy as np

from jaxml.data import containers
from jaxml.formula.column import FrameColumn
from jaxml.formula.factors import BasisColumns, CategoricalFactor, ExpressionValue
from jaxml.formula.frames import Frame, quote_column_name
from jaxml.formula.parsing import Expression, parse_code
from jaxml.runtime.arrays import Array


def parse_argument(argument_name: str, text: str, frame: Frame) -> Expression:
    """Parse `text` as the exact name of a column of `frame`, or else as code that reads columns.

    Raises:
        ValueError: If `text` is neither.
    """
    if frame.has_column(text) or text.strip().isidentifier():
        return Expression(text, code=None, variable_names=(text,))
    try:
        expression = parse_code(text)
        for name in expression.resolve_column_names(frame):
            frame.check_column(name)
    except (SyntaxError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(
            f"{argument_name}={text!r} is neither a column ({frame.suggest_column(text)}) nor an "
            f"expression of columns: {reason}"
        ) from None
    return expression


def check_precomputed_flags(
    argument_name: str, values: Any, flags: FrameColumn, frame: Frame, row_indices: Array
) -> None:
    """Reject a pandas comparison, such as `frame.status == 0`, that is False for a missing status.

    The source column is identified by name: such a Series keeps the name of the numeric column
    that it was computed from.

    Args:
        argument_name: The name of the argument, for the error message.
        values: The argument as the user passed it.
        flags: `values` restricted to `row_indices`.
        frame: The frame that is fitted.
        row_indices: The indices in `frame` of the rows to fit.
    """
    name = values.name if containers.is_instance(values, "pandas", "Series") else None
    if (
        flags.values.dtype != bool
        or not isinstance(name, str)
        or frame.column_names.count(name) != 1
    ):
        return
    source_column = frame.get_column(name).select_frame_rows(row_indices)
    defaulted_mask = source_column.missing_mask & ~flags.values
    is_notna = np.array_equal(flags.values, ~source_column.missing_mask)
    is_numeric = source_column.levels is None and source_column.values.dtype != bool
    if is_numeric and defaulted_mask.any() and not is_notna:
        raise ValueError(
            f"{argument_name} is False where column {name!r} is missing (first at row "
            f"{row_indices[np.argmax(defaulted_mask)]}), as any comparison is in pandas. Pass the "
            f'comparison as text, such as {argument_name}="{quote_column_name(name)} == 0"; or if '
            "False is intended, pass a NumPy array"
        )


def get_single_column(expression: Expression, value: ExpressionValue) -> FrameColumn:
    """Return the one column in `value`, or raise `ValueError` if it is a basis."""
    if isinstance(value, BasisColumns):
        raise ValueError(f"{expression.text} must be one column, but has {len(value.columns)}")
    return value.data if isinstance(value, CategoricalFactor) else value
