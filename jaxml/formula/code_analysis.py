"""Static analysis of an expression's syntax tree, for the rows and values that it reads."""

import ast
import functools
from collections.abc import Iterator

import numpy as np

from jaxml.formula import library

_ELEMENTWISE_FUNCTIONS = frozenset(["C", "I", "Q", "abs"])
_ELEMENTWISE_NUMPY_FUNCTIONS = frozenset(["clip", "where"])
_ELEMENTWISE_NODES = (
    ast.Expression,
    ast.Name,
    ast.Constant,
    ast.Load,
    ast.BinOp,
    ast.UnaryOp,
    ast.Compare,
    ast.operator,
    ast.unaryop,
    ast.cmpop,
    ast.keyword,
)
_MISSING_VALUE_METHODS = frozenset(
    ["bfill", "ffill", "fillna", "interpolate", "isna", "isnull", "notna", "notnull"]
)
_MISSING_VALUE_FUNCTIONS = frozenset(["isnan", "isnat", "nan_to_num"])


@functools.lru_cache(maxsize=256)
def is_elementwise(code: str) -> bool:
    """Return whether each row's value provably depends on no other row, given transform states.

    False is inconclusive: `FittedExpression` tests such code by evaluating it.
    """
    return all(map(_is_elementwise_node, ast.walk(ast.parse(code, mode="eval"))))


def uses_level_order(code: str) -> bool:
    """Return whether `code` may depend on a column's declared categories, including unused ones."""
    return any(
        isinstance(node, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        or (isinstance(node, ast.Attribute) and node.attr == "cat")
        for node in ast.walk(ast.parse(code, mode="eval"))
    )


def uses_pandas_index(code: str) -> bool:
    """Return whether `code` refers to the index, as `x.index` and `groupby(level=0)` do."""
    for node in ast.walk(ast.parse(code, mode="eval")):
        match node:
            case ast.Attribute(attr="index"):
                return True
            case ast.Call(func=ast.Attribute(attr="groupby"), keywords=keywords):
                if any(keyword.arg == "level" for keyword in keywords):
                    return True
    return False


def find_nullable_names(code: str) -> Iterator[str]:
    """Yield the names whose missing values `code` handles, as `x.fillna(0)` does."""
    for node in ast.walk(ast.parse(code, mode="eval")):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=attribute), args=args):
                if attribute in _MISSING_VALUE_METHODS:
                    yield name
                elif name == "np" and attribute in _MISSING_VALUE_FUNCTIONS:
                    yield from (arg.id for arg in args[:1] if isinstance(arg, ast.Name))


def _is_elementwise_node(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            is_ufunc = isinstance(library.get_transforms().get(name), np.ufunc)
            return name in _ELEMENTWISE_FUNCTIONS or is_ufunc or library.is_stateful_transform(name)
        case ast.Call(func=ast.Attribute()):
            # `ast.walk` visits the attribute separately.
            return True
        case ast.Attribute(value=ast.Name(id="np"), attr=name):
            value = getattr(np, name, None)
            is_ufunc = isinstance(value, np.ufunc) and value.signature is None
            return is_ufunc or isinstance(value, float) or name in _ELEMENTWISE_NUMPY_FUNCTIONS
    return isinstance(node, _ELEMENTWISE_NODES) and not isinstance(node, ast.MatMult)
