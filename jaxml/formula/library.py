"""All calls into formulaic, including its undocumented API. It is imported on first use."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxml.data import checks
from jaxml.runtime.arrays import Array


class DesignColumns(NamedTuple):
    """A design's column names, and each term's column indices keyed by its factor texts."""

    names: Sequence[str]
    indices_by_term: dict[tuple[str, ...], list[int]]


class FormulaNode(NamedTuple):
    """A node of formulaic's syntax tree, with the context in which it expands to terms."""

    formulaic_node: Any
    context: Mapping[str, Any]

    @property
    def operator(self) -> str:
        """The operator's symbol, which is empty for a factor or a literal."""
        return (
            self.formulaic_node.operator.symbol if hasattr(self.formulaic_node, "operator") else ""
        )

    @property
    def precedence(self) -> float:
        return self.formulaic_node.operator.precedence

    @property
    def operands(self) -> list["FormulaNode"]:
        return [
            FormulaNode(operand, self.context)
            for operand in getattr(self.formulaic_node, "args", ())
        ]

    @property
    def text(self) -> str:
        """The text of a factor or a literal, or else the operator's symbol."""
        return self.operator or self.formulaic_node.token

    @property
    def is_literal(self) -> bool:
        return not self.operator and self.formulaic_node.kind.value == "value"

    def expand_terms(self) -> set[frozenset[str]]:
        """Return each term as the set of its factors and multipliers; empty for the intercept."""
        with _translate_errors():
            terms = self.formulaic_node.to_terms(context=self.context)
        return {frozenset(factor.expr for factor in term.factors) - {"1"} for term in terms}


def _import_formulaic(submodule_suffix: str = "") -> Any:
    return checks.import_optional_dependency(f"formulaic{submodule_suffix}", "formula")


def parse_terms(formula: str, dot_names: Sequence[str]) -> tuple[Any, Any]:
    """Return the left terms (None without a left side) and the right terms.

    A `.` in `formula` expands to `dot_names`.

    Raises:
        SyntaxError: If `formula` is invalid.
    """
    with _translate_errors():
        parsed = _import_formulaic().Formula(formula, _context=_create_context(dot_names))
    return getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)


def parse_tree(formula: str, dot_names: Sequence[str]) -> FormulaNode:
    """Return the syntax tree, in which the intercept is explicit and `0` is written as `- 1`.

    Raises:
        SyntaxError: If `formula` is invalid.
    """
    with _translate_errors():
        tree = _import_formulaic(".parser").DefaultFormulaParser().get_ast(formula)
    return FormulaNode(tree, _create_context(dot_names))


def _create_context(dot_names: Sequence[str]) -> dict[str, Any]:
    return {
        "__formulaic_variables_available__": list(dot_names),
        "__formulaic_variables_used_lhs__": [],
    }


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except _import_formulaic().errors.FormulaicError as error:
        raise SyntaxError(str(error)) from None


def collect_factors(terms: Iterable[Any]) -> dict[str, bool]:
    """Map the text of each non-literal factor to True if it is code, or False if it is a name."""
    return {
        factor.expr: factor.eval_method.value == "python"
        for term in terms
        for factor in term.factors
        if factor.eval_method.value != "literal"
    }


def has_multipliers(terms: Iterable[Any]) -> bool:
    """Return whether any term is scaled by a literal, as in `2:x`."""
    return any(0 < len(collect_factors([term])) < len(term.factors) for term in terms)


def convert_to_lookup_terms(terms: Any, keys: Mapping[str, str]) -> Any:
    """Return `terms` with each factor looked up under `keys[factor.expr]` instead of evaluated."""
    types = _import_formulaic(".parser.types")

    def convert_factor(factor: Any) -> Any:
        key = keys.get(factor.expr)
        return factor if key is None else types.Factor(key, eval_method="lookup")

    return type(terms)([types.Term(map(convert_factor, term.factors)) for term in terms])


def split_term_factors(terms: Iterable[Any]) -> list[tuple[list[str], list[str]]]:
    """Return the texts of each term's factors, and of its literals. The intercept is `1`."""
    return [
        (
            list(collect_factors([term])),
            [factor.expr for factor in term.factors if factor.eval_method.value == "literal"],
        )
        for term in terms
    ]


def build_lookup_terms(term_factors: Iterable[tuple[Sequence[str], Sequence[str]]]) -> Any:
    """Invert `split_term_factors`, with factors that are looked up instead of evaluated."""
    types = _import_formulaic(".parser.types")
    terms = [
        types.Term(
            [types.Factor(text, eval_method="literal") for text in literals]
            + [types.Factor(text, eval_method="lookup") for text in texts]
        )
        for texts, literals in term_factors
    ]
    return _import_formulaic().SimpleFormula(terms)


def get_transforms() -> dict[str, Any]:
    """Return the names other than columns that a formula's code can use, with their values."""
    return _import_formulaic(".transforms").TRANSFORMS


def is_stateful_transform(name: str) -> bool:
    """Return whether the transform `name` stores its state in a dict argument `_state`."""
    return hasattr(get_transforms().get(name), "__is_stateful_transform__")


def unwrap_factor_values(value: Any) -> tuple[Any, Any]:
    """Return the raw result of a transform, and its encoding metadata or None."""
    return getattr(value, "__wrapped__", value), getattr(value, "__formulaic_metadata__", None)


def is_categorical_metadata(metadata: Any) -> bool:
    return metadata is not None and metadata.kind.value == "categorical"


def split_named_columns(value: Any) -> dict[Any, Any]:
    """Return the named columns of `value`, a matrix or a dict that a transform returned."""
    columns = _import_formulaic(".utils.cast").as_columns(value)
    return {key: column for key, column in columns.items() if not str(key).startswith("__")}


def wrap_factor_values(columns: Mapping[Any, Array], metadata: Any) -> Any:
    return (
        columns
        if metadata is None
        else _import_formulaic().FactorValues(columns, metadata=metadata)
    )


def build_model_matrix(
    terms: Any, values: Mapping[str, Any], row_count: int
) -> tuple[DesignColumns, Array]:
    """Return the columns and the design matrix of `terms` from `convert_to_lookup_terms`."""
    spec = _import_formulaic().ModelSpec(
        terms, output="numpy", na_action="ignore", materializer="pandas"
    )
    pandas = checks.import_optional_dependency("pandas", "formula")
    frame = pandas.DataFrame(index=range(row_count))
    matrix = spec.get_model_matrix(frame, context=values)
    spec = matrix.model_spec
    indices_by_term = {
        tuple(collect_factors([term])): indices for term, indices in spec.term_indices.items()
    }
    return DesignColumns(spec.column_names, indices_by_term), matrix


def get_reference_level(contrasts: Any, levels: Sequence[Any]) -> Any:
    """Return the base level of treatment `contrasts`, or else the first level."""
    base = getattr(contrasts, "base", None)
    return base if base in levels else levels[0]
