"""Detection of formula operators that resemble arithmetic, such as `x**2`, `x / z` and `x - z`.

These operators select terms, so formulaic would fit a different model than the formula appears to
describe. Standard idioms, such as `(a + b)**2`, `a * b - a:b` and `g / x`, are accepted.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxml.formula.library import FormulaNode

_INTERCEPT: frozenset[str] = frozenset()
_ARITHMETIC_SYMBOLS = {"^": "**", ":": "*"}


class OperatorAmbiguity(NamedTuple):
    """An operation that is an error if all of `factor_texts` are numeric, or if that set is empty.

    With `is_for_booleans`, it is an error if they are all Boolean instead.
    """

    message: str
    factor_texts: frozenset[str] = frozenset()
    is_for_booleans: bool = False


def find_ambiguities(
    right_side: FormulaNode, excluded_names: Collection[str]
) -> Iterator[OperatorAmbiguity]:
    """Yield the ambiguous operations of a right side, outermost first.

    Args:
        right_side: The syntax tree.
        excluded_names: The columns that `.` omits. Subtracting one from `.` is redundant but valid.
    """
    # Use a stack instead of recursion, since a sum of n terms is a tree of depth n.
    stack = [(right_side, True)]
    while stack:
        node, is_top_level = stack.pop()
        if node.operator == "-":
            yield from _find_removal_ambiguities(node, is_top_level, excluded_names)
        elif node.operator in ("**", "^"):
            yield from _find_power_ambiguities(node)
        elif node.operator in ("*", ":"):
            yield from _find_product_ambiguities(node)
        elif node.operator == "/":
            yield from _find_nesting_ambiguities(node)
        for index, operand in enumerate(node.operands):
            stack.append((operand, is_top_level and index == 0 and node.operator in ("+", "-")))


def _find_removal_ambiguities(
    node: FormulaNode, is_top_level: bool, excluded_names: Collection[str]
) -> Iterator[OperatorAmbiguity]:
    *left, right = node.operands
    unmatched_terms = right.expand_terms() - (left[0].expand_terms() if left else set())
    if is_top_level:
        unmatched_terms.discard(_INTERCEPT)
    if unmatched_terms and left and _contains_dot(left[0]):
        unmatched_terms = {
            term
            for term in unmatched_terms
            if not term or not all(factor in excluded_names for factor in term)
        }
    if unmatched_terms == {_INTERCEPT}:
        hint = f"; for arithmetic, write I({_format_difference(node)})" if left else ""
        yield OperatorAmbiguity(f"0 and - 1 remove the intercept only outside parentheses{hint}")
    elif unmatched_terms:
        yield OperatorAmbiguity(
            f"- removes a term, but {_format_arithmetic(right)} is not among the terms before it; "
            f"for arithmetic, write I({_format_difference(node)})"
        )


def _find_power_ambiguities(node: FormulaNode) -> Iterator[OperatorAmbiguity]:
    base, exponent = node.operands
    arithmetic = _format_arithmetic(node)
    message = f"{node.operator} crosses terms and is not a power; write I({arithmetic})"
    if not exponent.text.isdecimal() or int(exponent.text) < 1:
        yield OperatorAmbiguity(message)
    elif int(exponent.text) > 1 and not _contains_dot(base):
        terms = base.expand_terms()
        if all(first | second in terms for first in terms for second in terms):
            yield OperatorAmbiguity(message, frozenset().union(*terms))


def _find_product_ambiguities(node: FormulaNode) -> Iterator[OperatorAmbiguity]:
    left_terms, right_terms = (operand.expand_terms() - {_INTERCEPT} for operand in node.operands)
    # Accept `(a + b) * (a + b)`, which equals `(a + b)**2`, and `a * .`, which crosses `a` with
    # the other columns.
    if min(len(left_terms), len(right_terms)) > 1 or _contains_dot(node):
        return
    for factor in sorted(frozenset().union(*left_terms) & frozenset().union(*right_terms)):
        yield OperatorAmbiguity(
            f"{node.operator} does not multiply {factor} by itself; write "
            f"I({_format_arithmetic(node)}), or add I({factor}**2) as a term",
            frozenset([factor]),
        )


def _find_nesting_ambiguities(node: FormulaNode) -> Iterator[OperatorAmbiguity]:
    terms = (term for operand in node.operands for term in operand.expand_terms())
    is_divided_by_literal = node.operands[-1].is_literal
    factors = frozenset() if is_divided_by_literal else frozenset().union(*terms)
    yield OperatorAmbiguity(
        f"/ nests terms and does not divide; write I({_format_arithmetic(node)}) for a ratio, or "
        "C(...) around a column of group codes",
        factors,
    )
    # A Boolean is encoded as one 0/1 column, so only its True rows would get the nested term.
    for factor in sorted(frozenset().union(*node.operands[0].expand_terms())):
        yield OperatorAmbiguity(
            f"/ nests terms in the levels of a factor, but {factor} is Boolean; write C({factor}) "
            f"for a term in each level, or I({_format_arithmetic(node)}) for a ratio",
            frozenset([factor]),
            is_for_booleans=True,
        )


def _contains_dot(node: FormulaNode) -> bool:
    stack = [node]
    while stack:
        node = stack.pop()
        if node.operator == ".":
            return True
        stack += node.operands
    return False


def _format_difference(node: FormulaNode) -> str:
    """Format a subtraction with only the last term on its left, and no implicit intercept."""
    *left, right = node.operands
    subtrahend = _format_operand(right, node.precedence + 1)
    while left and left[0].operator in ("+", "-"):
        left = left[0].operands[-1:]
    if not left or left[0].text in ("1", "."):
        return f"-{subtrahend}"
    return f"{_format_arithmetic(left[0])} - {subtrahend}"


def _format_arithmetic(node: FormulaNode) -> str:
    """Return the Python arithmetic that `node` resembles."""
    if not node.operands:
        return node.text
    symbol = _ARITHMETIC_SYMBOLS.get(node.operator, node.operator)
    *left, right = node.operands
    right_text = _format_operand(right, node.precedence + 1)
    if not left:
        return symbol + right_text
    separator = symbol if symbol == "**" else f" {symbol} "
    return _format_operand(left[0], node.precedence) + separator + right_text


def _format_operand(node: FormulaNode, min_precedence: float) -> str:
    needs_parentheses = node.operands and node.precedence < min_precedence
    return f"({_format_arithmetic(node)})" if needs_parentheses else _format_arithmetic(node)
