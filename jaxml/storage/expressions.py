"""One expression of a formula, with its levels and the state of its transforms."""

from typing import Any

import numpy as np

from jaxml.formula.code_analysis import uses_level_order
from jaxml.formula.column import FrameColumn
from jaxml.formula.parsing import Expression, parse_code
from jaxml.formula.stateful_evaluation import ExpressionState, find_stateful_transforms
from jaxml.formula.terms import FittedExpression
from jaxml.storage.expression_checks import check_expression
from jaxml.storage.labels import decode_labels, encode_labels
from jaxml.storage.records import Record, check_known_state, get_value

_EXPRESSION_FIELDS = (
    "expression state column_names levels reference_level probe_columns probe_values column_digest "
    "fitted_value"
)
_SCALING_KEYS = {"center": "center", "scale": "scale", "ddof": "ddof"}
_SPLINE_KEYS = {"lower_bound": "lower_bound", "upper_bound": "upper_bound", "knots": "knots"}
_CUBIC_SPLINE_KEYS = _SPLINE_KEYS | {"constraints": "constraints", "cyclic": "cyclic"}
_STATE_KEYS = {
    "center": _SCALING_KEYS,
    "scale": _SCALING_KEYS,
    "standardize": _SCALING_KEYS,
    "poly": {"alpha": "alpha", "squared_norms": "norms2"},
    "bs": _SPLINE_KEYS,
    "cc": _CUBIC_SPLINE_KEYS,
    "cr": _CUBIC_SPLINE_KEYS,
    "cs": _CUBIC_SPLINE_KEYS,
}
"""For each transform, formulaic's key for each key of the format."""


def encode_expression(fitted: FittedExpression) -> Record:
    check_known_state(fitted, [FittedExpression], _EXPRESSION_FIELDS)
    expression = fitted.expression
    check_expression(expression, fitted.column_names)
    if fitted.fitted_value is not None:
        raise ValueError(f"{expression.text} depends on dropped rows; compute it as a column")
    code = expression.code
    return {
        "text": expression.text,
        "is_column": code is None,
        "levels": None if fitted.levels is None else encode_labels(fitted.levels),
        "inputs": [
            _encode_input(name, column, code or "") for name, column in fitted.probe_columns.items()
        ],
        "has_float_input": fitted.state.has_float_columns,
        "transforms": [
            _encode_transform(name, fitted.state.transform_states.get(node_id, {}), expression)
            for node_id, name in _find_transforms(expression).items()
        ],
    }


def decode_expression(record: Record) -> FittedExpression:
    text = get_value(record, "text", str)
    columns = {get_value(entry, "name", str): _decode_input(entry) for entry in record["inputs"]}
    is_column = get_value(record, "is_column", bool)
    expression = Expression(text, None, (text,)) if is_column else parse_code(text)
    check_expression(expression, columns)
    # The aggregates of an allowed expression are constants, so they need no cache.
    state = ExpressionState(
        has_run=True, has_float_columns=get_value(record, "has_float_input", bool)
    )
    transforms = _find_transforms(expression).items()
    for (node_id, name), transform in zip(transforms, record["transforms"], strict=True):
        state.transform_states[node_id] = _decode_transform(name, transform)
    return FittedExpression(
        expression=expression,
        state=state,
        column_names=(text,) if is_column else tuple(columns),
        levels=None if record["levels"] is None else decode_labels(record["levels"]),
        reference_level=None,
        probe_columns=columns,
        probe_values=np.zeros((0, 1)),
        column_digest=None,
        fitted_value=None,
    )


def _find_transforms(expression: Expression) -> dict[int, str]:
    names = find_stateful_transforms(expression.code) if expression.code else {}
    return {node_id: name for node_id, name in names.items() if name in _STATE_KEYS}


def _encode_input(name: str, column: FrameColumn, code: str) -> Record:
    levels = column.levels
    # Text may identify rows, and new rows bring their own. It is needed only for its order.
    is_text = levels is not None and all(isinstance(level, str) for level in levels)
    if is_text and not (column.is_categorical and uses_level_order(code)):
        levels = []
    return {
        "name": name,
        "levels": None if levels is None else encode_labels(levels),
        "categorical": bool(column.is_categorical),
    }


def _decode_input(record: Record) -> FrameColumn:
    return FrameColumn(
        name=record["name"],
        values=np.zeros(0, int),
        missing_mask=np.zeros(0, bool),
        row_indices=np.zeros(0, int),
        levels=None if record["levels"] is None else decode_labels(record["levels"]),
        is_categorical=get_value(record, "categorical", bool),
    )


def _encode_transform(name: str, state: dict[str, Any], expression: Expression) -> Record:
    keys = _STATE_KEYS[name]
    if name == "poly" and not state:
        return {"name": name, "raw": True}
    if set(state) != set(keys.values()):
        raise ValueError(
            f"in {expression.text}, the format has no record for the state {list(state)} of {name}"
        )
    record: Record = {"name": name}
    for key, state_key in keys.items():
        value = state[state_key]
        if isinstance(value, dict):
            value = [value[degree] for degree in range(len(value))]
        record[key] = None if value is None else np.asarray(value).tolist()
    return record


def _decode_transform(name: str, record: Record) -> dict[str, Any]:
    """Return formulaic's state. Every key is required, since it would refit a missing one."""
    if record["name"] != name:
        raise ValueError(f"the state of {record['name']!r} is stored for the transform {name}")
    if name == "poly" and record.get("raw"):
        return {}
    state = {}
    for key, state_key in _STATE_KEYS[name].items():
        value = record[key]
        if name == "poly":
            value = dict(enumerate(map(float, value)))
        elif isinstance(value, list):
            value = np.array(value, float)
        elif value is not None and type(value) not in (bool, int, float):
            raise ValueError(f"{key} of {name} must be numeric, not {value!r}")
        state[state_key] = value
    return state
