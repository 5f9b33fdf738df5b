"""Checks and conversions for operations in a term's code that pandas would silently get wrong.

Booleans are added as numbers, 64-bit integers do not overflow, strings are not compared with
numbers, and a permuted Series is never paired with the rows by position.
"""

import ast
import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from jaxml.data import checks
from jaxml.data.conversion import MAX_EXACT_INTEGER
from jaxml.formula.decimals import widen_to_decimals
from jaxml.runtime.arrays import Array

_OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
# The names of functions in `operator`, of NumPy's functions, and of Series methods.
_SUMS = frozenset(["add", "radd", "cumsum", "sum", "dot", "inner", "matmul", "convolve"])
_DIFFERENCES = frozenset(["sub", "rsub", "subtract", "diff", "neg", "negative"])
_PRODUCTS = frozenset(["mul", "rmul", "multiply", "cumprod", "prod"])
_POWERS = frozenset(["pow", "power", "square"])
_QUOTIENTS = frozenset(["truediv", "div", "floordiv", "mod"])
_INTEGER_OPERATORS = frozenset(["add", "sub", "mul", "floordiv", "mod"])
_EQUALITY_TESTS = frozenset(["eq", "ne", "equal", "not_equal", "isin"])
_ARRAY_ATTRIBUTES = frozenset(["array", "to_list", "to_numpy", "tolist", "values"])
_COMPARISONS = _EQUALITY_TESTS | frozenset(
    ["lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal", "between"]
)
_INFERRED_KINDS = {
    "string": "text",
    "integer": "number",
    "floating": "number",
    "date": "date",
    "datetime64": "datetime64",
}
# For each function, the positions and keywords of the arguments whose element order is significant,
# such as a lookup table. These arguments are not aligned with the rows.
_ORDERED_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    "digitize": (1, "bins"),
    "flip": (0,),
    "interp": (1, 2, "xp", "fp"),
    "partition": (0,),
    "searchsorted": (0,),
    "sort": (0,),
    "take": (0,),
    "unique": (0,),
}


def find_positional_nodes(tree: ast.AST) -> set[ast.AST]:
    """Return the nodes whose values are read by position, as in `x.sort_values().values[0]`."""
    nodes: set[ast.AST] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(slice=ast.Tuple() | ast.Slice(lower=None, upper=None, step=None)):
                pass
            case ast.Subscript(value=ast.Attribute(), slice=ast.Slice(step=None)):
                # In np.r_[0, x.values[:-1]] the slice is still paired with the rows.
                pass
            case ast.Subscript(value=value):
                nodes.add(value)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="np"), attr=name)):
                keywords = {keyword.arg: keyword.value for keyword in node.keywords}
                arguments = dict(enumerate(node.args)) | keywords
                keys = _ORDERED_ARGUMENTS.get(name, ())
                nodes.update(arguments[key] for key in keys if key in arguments)
    return nodes | {node.func for node in nodes if isinstance(node, ast.Call)}


class OperandGuardTransformer(ast.NodeTransformer):
    """A transformer that routes calls and operators through the `OperandGuard` named `_guard_`."""

    def __init__(self, positional_nodes: Collection[ast.AST]) -> None:
        self.positional_nodes = positional_nodes

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        match node:
            case ast.Call(func=ast.Name(id="_cache_aggregate_")):
                return node
            case ast.Call(func=function, args=args, keywords=keywords):
                method = "call_positional" if node in self.positional_nodes else "call_function"
                return _build_guard_call(method, [function, *args], keywords)
            case ast.Attribute(value=receiver, attr=name) if name in _ARRAY_ATTRIBUTES:
                if node not in self.positional_nodes:
                    node.value = _build_guard_call("check_row_order", [receiver])
            case ast.ListComp(generators=[loop, *_]) if node not in self.positional_nodes:
                loop.iter = _build_guard_call("check_row_order", [loop.iter])
            case ast.List(ctx=ast.Load()) | ast.Tuple(ctx=ast.Load()):
                # np.c_[a, b] and np.mean([a, b], axis=0) pair their elements by position.
                node.elts = list(map(_wrap_sequence_element, node.elts))
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in _OPERATOR_NAMES:
                return _build_guard_call(
                    "apply_operator", [ast.Constant(_OPERATOR_NAMES[type(op)]), left, right]
                )
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
                node.comparators = [_build_guard_call("check_container", [container])]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return _build_guard_call("apply_operator", [ast.Constant("neg"), operand])
        return node


@dataclasses.dataclass(frozen=True)
class OperandGuard:
    """The checked implementations of the operations in one evaluation.

    Attributes:
        index: The pandas index of the columns.
        has_float_columns: Whether any fitted column had a float dtype, before integer columns
            were converted to floats.
        comparison_null_masks: If not None, the null mask of each compared Series is appended.
    """

    index: Any
    has_float_columns: bool
    comparison_null_masks: list[Array] | None

    def apply_operator(self, operator_name: str, *operands: Any) -> Any:
        """Apply `operator.<operator_name>`, exactly in int64 if an operand has large integers."""
        function = getattr(operator, operator_name)
        if operator_name in _INTEGER_OPERATORS and any(map(_has_large_integers, operands)):
            aligned_operands = list(map(self.restore_row_order, operands))
            if (exact_result := _apply_to_integers(function, aligned_operands)) is not None:
                return exact_result
        return self.call_function(function, *operands)

    def call_function(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Call `function`, and restore the row order of a result that has no index."""
        result, order = self._call_aligned(function, args, keywords)
        if order is None:
            return result
        if function is list or function is tuple:
            return [result[index] for index in order]
        is_unindexed = isinstance(result, np.ndarray) and self._has_rows(result)
        return result[order] if is_unindexed else result

    def call_positional(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Call `function` without reordering its result, which the code reads by position."""
        return self._call_aligned(function, args, keywords)[0]

    def _call_aligned(
        self, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Any, Array | None]:
        """Return the result, and each row's index in the operands if they remained permuted."""
        receiver = getattr(function, "__self__", None)
        # Fast path for scalars: a lambda that is mapped over a column runs once per row.
        if not hasattr(receiver, "iloc") and all(type(arg) in (float, int, str) for arg in args):
            return function(*args, **keywords), None
        name = getattr(function, "__name__", "")
        is_method = _is_pandas(receiver) and hasattr(type(receiver), name)
        if is_method:
            if name == "reset_index" and not args and "level" not in keywords:
                self.check_row_order(receiver)
            function = getattr(type(receiver), name)
            args = (receiver, *args)
        self._check_operands(name, args)
        if not self.has_float_columns and _is_float_to_string_conversion(name, args):
            # The columns held integers before `to_series`, so format 1 as "1" and not "1.0".
            return function(*args, **keywords).str.removesuffix(".0"), None
        operands: dict[Any, Any] = {
            index: _promote_operand(function, name, arg) for index, arg in enumerate(args)
        }
        operands |= keywords
        row_keys = [
            key
            for key, value in operands.items()
            if self._has_rows(value) and key not in _ORDERED_ARGUMENTS.get(name, ())
        ]
        orders = [self._find_row_order(operands[key]) for key in row_keys]
        order = None
        if _is_common_permutation(orders) and not hasattr(function, "__is_stateful_transform__"):
            # Keep the operands' common order, as in np.cumsum(x.sort_values()).
            order = orders[0]
        elif any(operand_order is not None for operand_order in orders):
            operands |= {key: self.restore_row_order(operands[key]) for key in row_keys}
            if is_method and row_keys[0] == 0 and orders[0] is not None:
                # x.sort_values().groupby(g).cumsum() must run in the order of its receiver.
                order = orders[0]
                inverse_order = np.argsort(order)
                operands |= {key: operands[key].take(inverse_order, axis=0) for key in row_keys}
        positional_args = [operands.pop(index) for index in range(len(args))]
        return function(*positional_args, **operands), order

    def _check_operands(self, name: str, args: Sequence[Any]) -> None:
        if name in _EQUALITY_TESTS and len(args) == 2:
            _check_comparable(name, *args)
        if name in ("and_", "or_"):
            _check_precedence(*args)
        if name in _COMPARISONS and self.comparison_null_masks is not None:
            columns = (arg for arg in args if _is_pandas(arg) and arg.shape == self.index.shape)
            self.comparison_null_masks.extend(
                self.restore_row_order(column).isna().to_numpy() for column in columns
            )

    def align_result(self, value: Any) -> Any:
        """Reorder a Series or a DataFrame to match `self.index`.

        Raises:
            ValueError: If `value` has one entry per row, but its index does not identify the rows.
        """
        aligned = self.restore_row_order(value)
        if _is_pandas(aligned) and self._has_rows(aligned) and not aligned.index.equals(self.index):
            raise ValueError(
                "the index of its result does not identify the rows; compute it as a column"
            )
        return aligned

    def check_row_order(self, value: Any) -> Any:
        """Return `value`, whose index is about to be discarded; raise if it is permuted."""
        if self._find_row_order(value) is not None:
            raise ValueError(
                "it discards the index of a Series that is in another order than the rows; keep "
                "the index, or compute it as a column"
            )
        return value

    def check_container(self, value: Any) -> Any:
        """Return `value`, the right operand of `in`; raise if `in` would search its index."""
        if _is_pandas(value) and value.ndim == 1 and value.index.equals(self.index):
            raise ValueError(
                "`in` searches a column's index, not its values; use .isin(...) or "
                ".str.contains(...)"
            )
        return value

    def _has_rows(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray) or _is_pandas(value)
        return is_array and value.shape[:1] == self.index.shape

    def _find_row_order(self, value: Any) -> Array | None:
        """Return each row's index in a permuted pandas object, or None for any other value."""
        if not _is_pandas(value) or not self._has_rows(value) or value.index.equals(self.index):
            return None
        labels = value.index
        if labels.nlevels > self.index.nlevels:
            # groupby(...).rolling(...) prepends the group keys to the index levels.
            labels = labels.droplevel(list(range(labels.nlevels - self.index.nlevels)))
        if labels.equals(self.index):
            return None
        if not self.index.is_unique:
            raise ValueError("rows cannot be aligned on an index with repeated labels")
        if not labels.is_unique:
            return None
        order = labels.get_indexer(self.index)
        return None if (order < 0).any() else order

    def restore_row_order(self, value: Any) -> Any:
        """Reorder a permuted pandas object to match `self.index`; return other values as is."""
        if (order := self._find_row_order(value)) is not None:
            return value.iloc[order].set_axis(self.index)
        is_grouped = _is_pandas(value) and value.index.nlevels > self.index.nlevels
        if is_grouped and value.index.get_level_values(-1).equals(self.index):
            return value.set_axis(self.index)
        return value


def _build_guard_call(
    method: str, args: Sequence[ast.expr], keywords: Sequence[ast.keyword] = ()
) -> ast.Call:
    function = ast.Attribute(ast.Name("_guard_", ast.Load()), method, ast.Load())
    return ast.Call(function, list(args), list(keywords))


def _wrap_sequence_element(node: ast.expr) -> ast.expr:
    is_unchanged = isinstance(node, ast.Constant | ast.Slice | ast.Starred)
    return node if is_unchanged else _build_guard_call("restore_row_order", [node])


def _is_pandas(value: Any) -> bool:
    pandas = checks.import_optional_dependency("pandas", "formula")
    return isinstance(value, pandas.Series | pandas.DataFrame)


def _is_common_permutation(orders: Sequence[Array | None]) -> bool:
    first_order = orders[0] if orders else None
    return first_order is not None and all(
        order is not None and np.array_equal(order, first_order) for order in orders
    )


def _get_dtype_kind(value: Any) -> str:
    return getattr(getattr(value, "dtype", None), "kind", "O")


def _promote_operand(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Convert `value` to float64 if `function`, named `name`, would mishandle its dtype."""
    kind = _get_dtype_kind(value)
    if kind == "b":
        # NumPy evaluates exp, log and the like of Booleans in float16.
        is_inexact = isinstance(function, np.ufunc) and function.types[0] == "e->e"
        should_convert = name in _SUMS | _DIFFERENCES | _POWERS | _QUOTIENTS or is_inexact
    elif kind in "iu":
        can_overflow = name in _SUMS | _PRODUCTS | _POWERS or (kind == "u" and name in _DIFFERENCES)
        should_convert = can_overflow and _has_large_integers(value)
    elif kind == "f" and name in _COMPARISONS and value.dtype in (np.float16, np.float32):
        # Columns are widened in the same way, so np.float32(0.2) equals a float32 column's 0.2.
        widened = widen_to_decimals(np.asarray(value))
        return type(value)(widened, value.index) if _is_pandas(value) else widened[()]
    else:
        return value
    return value.astype(float) if should_convert else value


def _has_large_integers(value: Any) -> bool:
    return _get_dtype_kind(value) in "iu" and bool(
        np.any(abs(value.astype(float)) >= MAX_EXACT_INTEGER)
    )


def _apply_to_integers(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Return the exact int64 result, or None if an operand or the result is not an int64.

    Exact arithmetic keeps identifiers such as `id * 10 + visit` distinct.
    """
    if not all(
        type(value) in (int, float) or _get_dtype_kind(value) in "biuf" for value in operands
    ):
        return None
    float_operands = [value * 1.0 for value in operands]
    for value in (*float_operands, function(*float_operands)):
        array = np.asarray(value, float)
        # The margin below 2**63 covers the rounding error of the estimate.
        if not np.all((abs(array) < 9.2e18) & (array % 1 == 0)):
            return None
    integer_operands = [
        value.astype(np.int64) if hasattr(value, "astype") else int(value) for value in operands
    ]
    return function(*integer_operands)


def _is_float_to_string_conversion(name: str, args: Sequence[Any]) -> bool:
    if name not in ("astype", "map", "apply") or len(args) != 2 or _get_dtype_kind(args[0]) != "f":
        return False
    return args[1] is str or (isinstance(args[1], str) and args[1] in ("str", "string"))


def _check_precedence(left: Any, right: Any) -> None:
    """Reject `2 & flag`, which results from Python parsing `x > 2 & flag` as `x > (2 & flag)`."""
    if type(left) is int and _get_dtype_kind(right) == "b":
        raise ValueError(
            "& and | bind tighter than a comparison; write it in parentheses, as in (x > 2) & flag"
        )


def _check_comparable(name: str, left: Any, right: Any) -> None:
    """Reject an equality test between types that are never equal, such as strings and numbers."""
    kinds = {_classify_operand(left), _classify_operand(right)}
    if kinds == {"text", "number"}:
        raise ValueError("it compares text with numbers, which are never equal")
    # pandas parses a string as a date only for == and != on a datetime64 column.
    if kinds == {"text", "date"} or (kinds == {"text", "datetime64"} and name == "isin"):
        raise ValueError(
            "it compares text with dates, which are never equal; convert them with .astype(str)"
        )


def _classify_operand(value: Any) -> str | None:
    """Return "number", "text", "date", "datetime64", or None for any other type."""
    value = getattr(getattr(value, "dtype", None), "categories", value)
    if isinstance(value, Real) or _get_dtype_kind(value) in "biuf":
        return "number"
    if isinstance(value, str):
        return "text"
    infer_dtype = checks.import_optional_dependency("pandas", "formula").api.types.infer_dtype
    if isinstance(value, list | tuple) or np.ndim(value) == 1:
        return _INFERRED_KINDS.get(infer_dtype(value))
    return None
