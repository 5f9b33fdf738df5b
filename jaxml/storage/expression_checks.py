"""The allow-list for the expressions of a stored formula, which predictions evaluate.

An allowed expression reads no attribute of a value, calls only the functions named here, and
computes each row's value from that row and from the stored state of its transforms.
"""

import ast
from collections.abc import Collection

import numpy as np

from jaxml.formula.parsing import Expression, encode_as_identifier

_TRANSFORMS = frozenset(["bs", "cc", "center", "cr", "cs", "poly", "scale", "standardize"])
_UNARY_FUNCTIONS = frozenset(["I", "abs", "exp", "exp10", "exp2", "log", "log10", "log2"])
_CONTRASTS = frozenset(["Diff", "Helmert", "Poly", "Sum", "Treatment"])
_CONTRAST_ATTRIBUTES = frozenset(["SAS", "custom", "diff", "helmert", "poly", "sum", "treatment"])
_NUMPY_CONSTANTS = frozenset(["e", "euler_gamma", "inf", "nan", "pi"])
_NUMPY_ARGUMENT_COUNTS = {"clip": (3,), "nan_to_num": (1,), "round": (1, 2), "where": (3,)}
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def check_expression(expression: Expression, column_names: Collection[str]) -> None:
    """Raise `ValueError` unless the code of `expression` is allowed. Nothing is evaluated."""
    if expression.code is None:
        return
    identifiers = set(map(encode_as_identifier, column_names))
    if not _is_elementwise(ast.parse(expression.code, mode="eval").body, identifiers):
        raise ValueError(
            f"the formula term {expression.text} is refused: a stored term may have only "
            "arithmetic, comparisons, NumPy's elementwise functions, C, I, Q and the transforms "
            f"{', '.join(sorted(_TRANSFORMS))}. Compute it as a column of the frame"
        )


def _is_elementwise(node: ast.expr, identifiers: Collection[str]) -> bool:
    def are_elementwise(*nodes: ast.expr) -> bool:
        return all(_is_elementwise(child, identifiers) for child in nodes)

    match node:
        case ast.Constant():
            return True
        case ast.Name(id=name):
            return name in identifiers
        case ast.Attribute(value=ast.Name(id="np"), attr=name):
            return name in _NUMPY_CONSTANTS
        case ast.UnaryOp(operand=operand):
            return are_elementwise(operand)
        case ast.BinOp(left=left, op=operator, right=right):
            return not isinstance(operator, ast.MatMult) and are_elementwise(left, right)
        case ast.Compare(left=left, ops=[operator], comparators=[right]):
            return isinstance(operator, _COMPARISONS) and are_elementwise(left, right)
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return encode_as_identifier(name) in identifiers
        case ast.Call(func=ast.Name(id=name), args=[data], keywords=[]) if name in _UNARY_FUNCTIONS:
            return are_elementwise(data)
        case ast.Call(func=ast.Name(id=name), args=[data, *settings], keywords=keywords):
            is_transform = name in _TRANSFORMS or name == "C"
            return is_transform and are_elementwise(data) and _are_settings(settings, keywords)
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np"), attr=name), keywords=[]):
            return len(node.args) in _get_argument_counts(name) and are_elementwise(*node.args)
    return False


def _get_argument_counts(name: str) -> tuple[int, ...]:
    """Return how many arguments NumPy's function may have. A further one would be its output."""
    function = vars(np).get(name)
    if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1:
        return (function.nin,)
    return _NUMPY_ARGUMENT_COUNTS.get(name, ())


def _are_settings(arguments: list[ast.expr], keywords: list[ast.keyword]) -> bool:
    has_public_names = all(keyword.arg and keyword.arg[0] != "_" for keyword in keywords)
    values = [*arguments, *(keyword.value for keyword in keywords)]
    return has_public_names and all(map(_is_setting, values))


def _is_setting(node: ast.expr) -> bool:
    """Return whether `node` is a constant, a list of constants, or contrasts."""
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return all(map(_is_setting, items))
        case ast.Call(func=function, args=arguments, keywords=keywords) if _is_contrasts(function):
            return _are_settings(arguments, keywords)
    return _is_contrasts(node) or _is_elementwise(node, ())


def _is_contrasts(node: ast.expr) -> bool:
    match node:
        case ast.Name(id=name):
            return name in _CONTRASTS
        case ast.Attribute(value=ast.Name(id="contr"), attr=name):
            return name in _CONTRAST_ATTRIBUTES
    return False
