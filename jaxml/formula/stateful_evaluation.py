"""Evaluation of a term's code with state from the fitted rows, which new rows reuse.

The state is that of transforms such as `center`, and the values of aggregates such as `x.mean()`.
"""

import ast
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from jaxml.formula import library
from jaxml.formula.column import normalise_label
from jaxml.formula.operands import OperandGuard, OperandGuardTransformer, find_positional_nodes
from jaxml.formula.parsing import iter_bound_names

# Their arguments are not cached: in `np.ones(len(x))`, `len(x)` must count the current rows.
_LENGTH_FUNCTIONS = frozenset(["arange", "full", "ones", "repeat", "zeros"])


@dataclasses.dataclass
class ExpressionState:
    """The state that one expression records in its first evaluation.

    Attributes:
        transform_states: The `_state` dict of each stateful transform, keyed by node ID.
        cached_aggregates: The value of each subexpression that is not per-row, keyed by node ID.
        has_run: Whether the first evaluation has completed.
        has_float_columns: Whether any column had a float dtype in the first evaluation.
    """

    transform_states: dict[int, dict[str, Any]] = dataclasses.field(
        default_factory=lambda: defaultdict(dict)
    )
    cached_aggregates: dict[int, Any] = dataclasses.field(default_factory=dict)
    has_run: bool = False
    has_float_columns: bool = False

    def run_code(self, code: str, scope: Mapping[str, Any], guard: OperandGuard) -> Any:
        """Evaluate `code` with the names in `scope`, routing its operations through `guard`."""

        def cache_aggregate(node_id: int, value: Any) -> Any:
            if not self.has_run and _is_aggregate(value, len(guard.index)):
                self.cached_aggregates[node_id] = value
            return value

        internal_scope = {
            "_states_": self.transform_states,
            "_aggregates_": self.cached_aggregates,
            "_cache_aggregate_": cache_aggregate,
            "_guard_": guard,
        }
        value = eval(_compile_expression(code).bytecode, {**scope, **internal_scope})
        self.has_run = True
        return value

    def get_row_selection_values(self, code: str) -> dict[int, Any]:
        """Return the cached aggregates that select one row, such as `x.iloc[0]`."""
        node_ids = _compile_expression(code).row_selection_ids
        return {
            node_id: value
            for node_id, value in self.cached_aggregates.items()
            if node_id in node_ids
        }


class _CompiledExpression(NamedTuple):
    """Rewritten code, with the IDs of its row selections and of its stateful transforms."""

    bytecode: CodeType
    row_selection_ids: frozenset[int]
    transform_names: Mapping[int, str]


def find_stateful_transforms(code: str) -> Mapping[int, str]:
    """Return the name of each stateful transform in `code` by node ID, in order of evaluation."""
    return _compile_expression(code).transform_names


def has_row_selection(code: str) -> bool:
    """Return whether `code` reads a column at a literal index, as `x / x.iloc[0]` does."""
    return bool(_compile_expression(code).row_selection_ids)


def _is_row_selection(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(
            value=ast.Name() | ast.Attribute(value=ast.Name()),
            slice=ast.Constant(value=int()) | ast.UnaryOp(operand=ast.Constant(value=int())),
        ):
            return getattr(node.value, "attr", "iloc") in ("at", "iat", "iloc", "loc", "values")
    return False


def _is_aggregate(value: Any, row_count: int) -> bool:
    """Return whether `value` is a scalar, array or sequence with no axis of length `row_count`."""
    if isinstance(value, list | tuple):
        return len(value) != row_count and all(_is_aggregate(entry, row_count) for entry in value)
    if hasattr(type(value), "__array__"):
        return row_count not in np.shape(value)
    # Dates, times and durations have the attribute `resolution`.
    return np.isscalar(value) or hasattr(type(value), "resolution")


@functools.lru_cache(maxsize=256)
def _compile_expression(code: str) -> _CompiledExpression:
    tree = ast.parse(code, mode="eval")
    _normalise_compared_labels(tree)
    positional_nodes = find_positional_nodes(tree)
    memoiser = _MemoisingTransformer(set(iter_bound_names(ast.walk(tree))))
    tree = memoiser.visit(tree)
    tree = OperandGuardTransformer(positional_nodes).visit(tree)
    bytecode = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
    return _CompiledExpression(
        bytecode, frozenset(memoiser.row_selection_ids), memoiser.transform_names
    )


def _normalise_compared_labels(tree: ast.AST) -> None:
    """Apply `normalise_label` to literals that are compared with a column, as to its labels."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Compare(left=ast.Name(), ops=[ast.Eq() | ast.NotEq()], comparators=literals)
                | ast.Call(
                    func=ast.Attribute(value=ast.Name(), attr="isin"),
                    args=[ast.List(elts=literals) | ast.Tuple(elts=literals)],
                )
            ):
                for literal in literals:
                    if isinstance(literal, ast.Constant):
                        literal.value = normalise_label(literal.value) or literal.value


class _MemoisingTransformer(ast.NodeTransformer):
    """A transformer that memoises subexpressions and passes `_state` to stateful transforms.

    The node with ID `n` becomes
    `_aggregates_[n] if n in _aggregates_ else _cache_aggregate_(n, node)`.
    """

    def __init__(self, local_names: set[str]) -> None:
        self.local_names = local_names
        self.node_count = 0
        self.row_selection_ids: set[int] = set()
        self.transform_names: dict[int, str] = {}

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Call | ast.Attribute | ast.Subscript | ast.BinOp):
            return self.generic_visit(node)
        referenced_names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        function = getattr(node, "func", None)
        is_row_selection = _is_row_selection(node)
        if getattr(function, "attr", None) not in _LENGTH_FUNCTIONS:
            self.generic_visit(node)
        # A node that reads a lambda or comprehension variable changes with each iteration.
        if referenced_names & self.local_names:
            return node
        self.node_count += 1
        node_id = self.node_count
        if is_row_selection:
            self.row_selection_ids.add(node_id)
        function_name = getattr(function, "id", "")
        if isinstance(node, ast.Call) and library.is_stateful_transform(function_name):
            self.transform_names[node_id] = function_name
            node.keywords.append(ast.keyword("_state", _parse_node(f"_states_[{node_id}]")))
        memoised_node = _parse_node(
            f"_aggregates_[{node_id}] if {node_id} in _aggregates_ "
            f"else _cache_aggregate_({node_id})"
        )
        memoised_node.orelse.args.append(node)
        return memoised_node


def _parse_node(code: str) -> Any:
    return ast.parse(code, mode="eval").body
