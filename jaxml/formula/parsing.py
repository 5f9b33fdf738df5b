"""Parsing of a formula into terms, and of their factors into expressions that read columns."""

import ast
import builtins
import contextlib
import functools
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxml.formula import library
from jaxml.formula.code_analysis import find_nullable_names
from jaxml.formula.column import FrameColumn
from jaxml.formula.frames import Frame
from jaxml.formula.operators import OperatorAmbiguity, find_ambiguities

# Group 1 is a string literal, and group 2 is a name in backticks.
_QUOTED_PATTERN = re.compile(r"""("[^"]*"|'[^']*')|`([^`]*)`""")
# Matches an alias from `encode_as_identifier`.
_ALIAS_PATTERN = re.compile(r"_column_([0-9a-f]*)_")
_R_FUNCTION_HINTS = {
    "offset": 'pass offset= to fit_formula, as in offset="np.log(years)"',
    "Surv": 'put the time on the left, and pass censored="status == 0" with jaxml.censored(model)',
    "cbind": 'put the successes on the left, and pass trials="successes + failures"',
    "factor": "write C(...)",
    "ns": "write cr(x, df=3, constraints='center') for ns(x, 3)",
    "sqrt": "write np.sqrt(...)",
}


class Expression(NamedTuple):
    """One factor of a term: a column name, or Python code.

    Attributes:
        text: The source text, as labels and error messages show it.
        code: The code to evaluate, with quoted names replaced by `encode_as_identifier`; None for
            a column name.
        variable_names: The names that the code reads as values, which may be columns.
        function_names: The names that the code calls.
        nullable_names: The names whose missing values the code handles, as in `x.fillna(0)`.
    """

    text: str
    code: str | None
    variable_names: tuple[str, ...]
    function_names: tuple[str, ...] = ()
    nullable_names: frozenset[str] = frozenset()

    def resolve_column_names(self, frame: Frame) -> tuple[str, ...]:
        """Return the names to read from `frame`.

        A name that is neither a column nor built in is included, so that its lookup raises.

        Raises:
            ValueError: If the code calls a function that is not built in.
        """
        for name in self.function_names:
            if not _is_builtin(name):
                hint = _R_FUNCTION_HINTS.get(name, "compute it as a column first")
                raise ValueError(f"in {self.text}, a formula has no function {name!r}; {hint}")
        return tuple(
            name
            for name in self.variable_names
            if not self.code or frame.has_column(name) or not _is_builtin(name)
        )


class FormulaSide(NamedTuple):
    """One side of a formula.

    Attributes:
        terms: formulaic's terms, whose factors look up their values by `Expression.text`.
        expressions: The distinct factors of `terms`.
        ambiguities: Operations that are errors depending on the dtypes of their factors.
    """

    terms: Any
    expressions: tuple[Expression, ...]
    ambiguities: tuple[OperatorAmbiguity, ...] = ()

    @property
    def has_intercept(self) -> bool:
        return any(term == "1" for term in self.terms)


class DotColumns(NamedTuple):
    """The frame columns that `.` expands to, and those that it omits."""

    included: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()


def parse_left_side(formula: str) -> FormulaSide:
    """Parse the responses, which must be one factor or a sum of distinct factors."""
    _check_is_string(formula)
    text, _ = _split_sides(formula)
    if not text:
        raise ValueError(
            f'the formula needs a response, as in "y ~ x", or responses=; but is {formula!r}'
        )
    if not _is_sum_of_factors(text):
        raise ValueError(
            f"in {formula!r}, arithmetic on the response goes inside I(...): write "
            f"I({text.replace('^', '**')}). A name with spaces or signs is written `my name`"
        )
    with _report_syntax_errors(formula):
        terms, _ = library.parse_terms(_replace_quoted_names(f"{text} ~ 1"), ())
        return _build_side(terms)


@functools.lru_cache(maxsize=256)
def parse_right_side(formula: str, dot_columns: DotColumns) -> FormulaSide:
    """Parse the text after `~`, or all of `formula` if it has no `~`."""
    _, text = _split_sides(formula)
    aliased_text = _replace_quoted_names(text)
    included_names = list(map(encode_as_identifier, dot_columns.included))
    ambiguities = []
    with _report_syntax_errors(formula):
        tree = library.parse_tree(aliased_text, included_names)
        if tree.operator in ("|", "~"):
            raise ValueError(
                f"{formula!r} has parts split by {tree.operator}; use formulas= or by=, or put a "
                "random term in brackets"
            )
        excluded_names = set(map(encode_as_identifier, dot_columns.excluded))
        for ambiguity in find_ambiguities(tree, excluded_names):
            message = f"in {formula!r}, {_decode_aliases(ambiguity.message, '`')}"
            if not ambiguity.factor_texts:
                raise ValueError(message)
            ambiguities.append(ambiguity._replace(message=message))
        _, terms = library.parse_terms(aliased_text, included_names)
        return _build_side(terms, ambiguities)


def check_no_left_side(formula: str) -> None:
    """Raise `ValueError` if `formula`, which is to be fitted to `responses=`, has a response."""
    _check_is_string(formula)
    if _split_sides(formula)[0]:
        raise ValueError(
            f'with responses=, the formula has no left side, as in "~ x"; but is {formula!r}'
        )


def parse_one_sided_formula(formula: str, dot_columns: DotColumns) -> FormulaSide:
    """Parse a formula that must have no response, such as "~ x" or "x"."""
    _check_is_string(formula)
    if _split_sides(formula)[0]:
        raise ValueError(f'formulas= takes no response, as in "~ x"; but has {formula!r}')
    return parse_right_side(formula, dot_columns)


def parse_code(text: str) -> Expression:
    """Parse Python code in which backticks may quote a column name.

    Raises:
        SyntaxError: If `text` is not an expression.
    """
    code = _replace_quoted_names(text).strip()
    return _parse_expression(code, is_code=True)._replace(text=text)


def list_required_columns(
    expressions: Iterable[Expression], columns: Mapping[str, FrameColumn]
) -> list[FrameColumn]:
    """Return the `columns` in which a missing value makes a row incomplete."""
    required_names = {
        name
        for expression in expressions
        for name in expression.variable_names
        if name not in expression.nullable_names
    }
    return [column for name, column in columns.items() if name in required_names]


def mask_quotes(text: str) -> str:
    """Return `text` with each character of a string literal or a quoted name replaced by `_`."""
    return _QUOTED_PATTERN.sub(lambda match: "_" * len(match[0]), text)


def encode_as_identifier(name: str) -> str:
    """Return `name` if it is a valid identifier, or else a reversible alias.

    formulaic's aliases fail for names such as `class`, `m²` and `dose (µg)`.
    """
    if name.isidentifier() and not keyword.iskeyword(name):
        return name
    return f"_column_{name.encode().hex()}_"


def _decode_aliases(text: str, quote: str = "") -> str:
    """Replace each alias in `text` by its original name, enclosed in `quote`."""
    return _ALIAS_PATTERN.sub(lambda match: quote + bytes.fromhex(match[1]).decode() + quote, text)


def _check_is_string(formula: Any) -> None:
    if not isinstance(formula, str):
        raise ValueError(f'a formula is text, such as "y ~ x"; not {type(formula).__name__}')


def _replace_quoted_names(text: str) -> str:
    return _QUOTED_PATTERN.sub(
        lambda match: match[1] or f" {encode_as_identifier(match[2])} ", text
    )


def _split_sides(formula: str) -> tuple[str, str]:
    """Split at the first `~` outside brackets. Without one, the left side is empty."""
    depth = 0
    for index, character in enumerate(mask_quotes(formula)):
        depth += (character in "([{") - (character in ")]}")
        if character == "~" and not depth:
            return formula[:index].strip(), formula[index + 1 :]
    return "", formula


@functools.lru_cache(maxsize=256)
def _is_sum_of_factors(text: str) -> bool:
    factors = []
    try:
        stack = library.parse_tree(_replace_quoted_names(f"{text} ~ 1"), ()).operands[:1]
    except SyntaxError:
        return False
    while stack:
        node = stack.pop()
        if node.operator == "+":
            stack += node.operands
        elif node.operator or node.is_literal:
            return False
        else:
            factors.append(node.text)
    return 0 < len(factors) == len(set(factors))


@contextlib.contextmanager
def _report_syntax_errors(formula: str) -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        reason = _decode_aliases(str(error).splitlines()[0])
        raise ValueError(
            f"cannot read the formula {formula!r}: {reason} (write arithmetic and comparisons "
            "inside I(...), and a name with spaces or signs as `my name`)"
        ) from None


def _build_side(terms: Any, ambiguities: Iterable[OperatorAmbiguity] = ()) -> FormulaSide:
    """Build a side from formulaic's `terms`, with factors keyed by their text without aliases."""
    expressions = {
        code: _parse_expression(code, is_code)
        for code, is_code in library.collect_factors(terms).items()
    }
    texts_by_code = {code: expression.text for code, expression in expressions.items()}
    decoded_ambiguities = tuple(
        ambiguity._replace(
            factor_texts=frozenset(texts_by_code[code] for code in ambiguity.factor_texts)
        )
        for ambiguity in ambiguities
        if ambiguity.factor_texts <= texts_by_code.keys()
    )
    return FormulaSide(
        terms=library.convert_to_lookup_terms(terms, texts_by_code),
        expressions=tuple(expressions.values()),
        ambiguities=decoded_ambiguities,
    )


def _parse_expression(code: str, is_code: bool) -> Expression:
    if not is_code:
        name = _decode_aliases(code)
        return Expression(name, code=None, variable_names=(name,))
    # formulaic's list of variables omits `x` in `x.abs()`, and a column named `scale`.
    nodes = list(ast.walk(ast.parse(code, mode="eval")))
    function_names_by_node = {
        node.func: node.func.id
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    local_names = set(iter_bound_names(nodes))
    variable_names = [
        _decode_aliases(node.id)
        for node in nodes
        if isinstance(node, ast.Name)
        and node not in function_names_by_node
        and node.id not in local_names
    ]
    return Expression(
        text=_decode_aliases(code, "`"),
        code=code,
        variable_names=(*variable_names, *_iter_q_arguments(nodes)),
        function_names=tuple(function_names_by_node.values()),
        nullable_names=frozenset(map(_decode_aliases, find_nullable_names(code))),
    )


def iter_bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that `nodes` bind, such as lambda parameters and comprehension variables."""
    for node in nodes:
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _iter_q_arguments(nodes: list[ast.AST]) -> Iterator[str]:
    """Yield the column name in each call of the form `Q("name")`."""
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                yield name


def _is_builtin(name: str) -> bool:
    return name in library.get_transforms() or hasattr(builtins, name)
