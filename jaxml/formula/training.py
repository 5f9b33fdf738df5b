"""Encoding of the training frame, which also creates the `FrameEncoder` for new rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxml.data.alignment import check_row_alignment
from jaxml.formula.arguments import check_precomputed_flags, get_single_column, parse_argument
from jaxml.formula.column import FrameColumn
from jaxml.formula.design import fit_design
from jaxml.formula.encoder import FrameEncoder
from jaxml.formula.entries import build_parameter_entries
from jaxml.formula.fitted_rows import FittedRows
from jaxml.formula.frames import Frame, RowSelection
from jaxml.formula.member_columns import MemberColumns
from jaxml.formula.parsing import (
    DotColumns,
    Expression,
    FormulaSide,
    check_no_left_side,
    list_required_columns,
    parse_left_side,
    parse_one_sided_formula,
    parse_right_side,
)
from jaxml.formula.random_term_parsing import RandomTermSpec, split_random_terms
from jaxml.formula.random_terms import encode_random_terms
from jaxml.formula.regressions import build_formula_regression
from jaxml.formula.response import (
    encode_auxiliary_column,
    encode_response,
    encode_weights,
    list_component_names,
)
from jaxml.formula.terms import fit_expression
from jaxml.mixed.terms import GroupData
from jaxml.models.combinators.regression import RegressionBuilder
from jaxml.models.model import Model
from jaxml.runtime.arrays import Array


class FormulaSpecification(NamedTuple):
    """The arguments of `fit_formula` that determine the model and its data.

    Attributes:
        regression: The parameter and link of the main formula, and whether it has an offset.
        arguments: The per-row arguments by name, each as a string or as values.
        is_penalised: Whether a design may have more columns than rows.
        responses: The responses of a batch, in place of the formula's left side.
    """

    model: Model
    regression: RegressionBuilder
    formula: str
    formulas: Mapping[str, str]
    arguments: Mapping[str, Any]
    by: Any
    missing: str
    is_penalised: bool
    responses: MemberColumns | None = None


class TrainingData(NamedTuple):
    """The arguments of the array API, and the state that the fit keeps to interpret its results.

    Attributes:
        model: The regression, with its random terms if it has any.
        arrays: One array for each of `model.columns`. With `responses=`, the response has a
            leading member axis.
        groups: The groups of each random term.
        by_keys: The fitted rows of each `by` column.
    """

    frame_encoder: FrameEncoder
    fitted_rows: FittedRows
    model: Model
    arrays: list[Array]
    weights: Array | None
    groups: list[GroupData]
    by_keys: list[FrameColumn]


class _ParsedFormulas(NamedTuple):
    """The parsed formulas and string arguments.

    `predictor_sides` and `random_term_specs` have one entry per linear predictor, keyed by the
    prefix of its flat names: "" for the main formula and, for example, "sigma:" for another.
    """

    response_side: FormulaSide
    predictor_sides: dict[str, FormulaSide]
    random_term_specs: dict[str, list[RandomTermSpec]]
    argument_expressions: dict[str, Expression]

    @property
    def expressions(self) -> list[Expression]:
        random_sides = [
            spec.side_with_group_keys for specs in self.random_term_specs.values() for spec in specs
        ]
        sides = [self.response_side, *self.predictor_sides.values(), *random_sides]
        return [
            *(expression for side in sides for expression in side.expressions),
            *self.argument_expressions.values(),
        ]


def encode_training_data(specification: FormulaSpecification, frame: Frame) -> TrainingData:
    """Build the regression that `specification` describes, and its arrays from `frame`."""
    parsed = _parse_formulas(specification, frame)
    main_side, *other_sides = parsed.predictor_sides.values()
    model = build_formula_regression(
        specification.model,
        specification.regression,
        main_side,
        dict(zip(specification.formulas, other_sides, strict=True)),
    )
    _check_arguments(model, specification.arguments)
    selection, arguments, by_keys, dropped_count = _select_rows(specification, parsed, frame)
    argument_expressions = {}
    for name, expression in parsed.argument_expressions.items():
        argument_expressions[name], value = fit_expression(expression, selection)
        arguments[name] = get_single_column(expression, value)
    argument_expressions.pop("weights", None)

    response_column = model.columns[model.response]
    responses = specification.responses
    if responses is None:
        response = encode_response(parsed.response_side, response_column, selection)
    else:
        response = responses.encode_response(response_column, selection.row_indices)
    formula_arrays = {model.response: response.values}
    designs = {}
    for predictor, (prefix, side) in zip(
        model.predictors, parsed.predictor_sides.items(), strict=True
    ):
        designs[prefix], formula_arrays[predictor.design_index] = fit_design(
            side, selection, specification.is_penalised
        )
    arrays = [
        formula_arrays[index]
        if index in formula_arrays
        else encode_auxiliary_column(column, arguments[column.name])
        for index, column in enumerate(model.columns)
    ]
    weights = encode_weights(arguments["weights"]) if "weights" in arguments else None

    class_count = 0 if response.classes is None else len(response.classes)
    row_shapes = [array.shape[1:] for array in arrays]
    if responses is not None:
        row_shapes[model.response] = ()
    parameters = model.resolve_parameters(tuple(row_shapes), class_count)
    component_names = list_component_names(parsed.response_side, response)
    column_names = {prefix: design.column_names for prefix, design in designs.items()}
    entries = build_parameter_entries(model, parameters, column_names, component_names)
    random_terms = encode_random_terms(
        model, parameters, parsed.random_term_specs, component_names, selection
    )
    response_text = " + ".join(expression.text for expression in parsed.response_side.expressions)
    frame_encoder = FrameEncoder(
        model=model,
        formula=_format_formulas(specification),
        response_text=response_text if responses is None else responses.name,
        classes=response.classes,
        parameter_entries={**entries, **random_terms.parameter_entries},
        designs=tuple(designs.values()),
        argument_expressions=argument_expressions,
        random_term_encoders=random_terms.encoders,
        by_names=frame.get_key_names(specification.by),
    )
    fitted_rows = FittedRows(
        row_indices=selection.row_indices,
        frame_row_count=frame.row_count,
        dropped_count=dropped_count,
        used_column_names=(*selection.columns, *frame_encoder.by_names),
        frame=frame,
    )
    return TrainingData(
        frame_encoder=frame_encoder,
        fitted_rows=fitted_rows,
        model=random_terms.model,
        arrays=arrays,
        weights=weights,
        groups=random_terms.groups,
        by_keys=by_keys,
    )


def _parse_formulas(specification: FormulaSpecification, frame: Frame) -> _ParsedFormulas:
    main_text, main_specs = split_random_terms(specification.formula)
    other_texts = {}
    specs_by_prefix = {"": main_specs}
    for name, formula in specification.formulas.items():
        prefix = f"{name}:"
        other_texts[prefix], specs_by_prefix[prefix] = split_random_terms(formula)
    if specification.responses is None:
        response_side = parse_left_side(main_text)
    else:
        check_no_left_side(specification.formula)
        if any(specs_by_prefix.values()):
            raise ValueError("responses= does not apply with random effects; fit each in a loop")
        response_side = FormulaSide(terms=(), expressions=())
    argument_expressions = {
        name: parse_argument(name, text, frame)
        for name, text in specification.arguments.items()
        if isinstance(text, str)
    }
    # `.` expands to the columns that have no other role.
    reserved_names = [
        *_list_column_names([*response_side.expressions, *argument_expressions.values()], frame),
        *frame.get_key_names(specification.by),
        *(
            key.text
            for specs in specs_by_prefix.values()
            for spec in specs
            for key in spec.group_keys
        ),
    ]
    included = frame.list_columns_except(reserved_names)
    excluded = tuple(sorted(set(map(str.strip, frame.column_names)).difference(included)))
    dot_columns = DotColumns(included, excluded)
    predictor_sides = {"": parse_right_side(main_text, dot_columns)}
    predictor_sides |= {
        prefix: parse_one_sided_formula(text, dot_columns) for prefix, text in other_texts.items()
    }
    return _ParsedFormulas(response_side, predictor_sides, specs_by_prefix, argument_expressions)


def _select_rows(
    specification: FormulaSpecification, parsed: _ParsedFormulas, frame: Frame
) -> tuple[RowSelection, dict[str, FrameColumn], list[FrameColumn], int]:
    """Select the complete rows of `frame`.

    Returns:
        The selection, the selected rows of the non-string arguments, the selected rows of the
        `by` keys, and the number of dropped rows.
    """
    by = specification.by
    check_row_alignment(**specification.arguments, by=by)
    expressions = parsed.expressions
    columns = {name: frame.get_column(name) for name in _list_column_names(expressions, frame)}
    arguments = {
        name: frame.read_row_argument(name, values)
        for name, values in specification.arguments.items()
        if name not in parsed.argument_expressions
    }
    by_keys = [] if by is None else frame.read_keys("by", by)
    required_columns = [*list_required_columns(expressions, columns), *arguments.values(), *by_keys]
    responses = specification.responses
    row_indices, dropped_count = frame.select_complete_rows(
        required_columns, specification.missing, responses and responses.find_observed_rows
    )
    arguments = {name: column.select_frame_rows(row_indices) for name, column in arguments.items()}
    for name in arguments.keys() - {"weights"}:
        check_precomputed_flags(
            name, specification.arguments[name], arguments[name], frame, row_indices
        )
    return (
        RowSelection.create_from_frame(frame, columns, row_indices),
        arguments,
        [key.select_frame_rows(row_indices) for key in by_keys],
        dropped_count,
    )


def _format_formulas(specification: FormulaSpecification) -> str:
    other_formulas = (
        f"{name} ~ {formula.strip().removeprefix('~').strip()}"
        for name, formula in specification.formulas.items()
    )
    return ", ".join([specification.formula, *other_formulas])


def _list_column_names(expressions: Iterable[Expression], frame: Frame) -> Sequence[str]:
    names = (name for expression in expressions for name in expression.resolve_column_names(frame))
    return list(dict.fromkeys(names))


def _check_arguments(model: Model, arguments: Mapping[str, Any]) -> None:
    """Check that `arguments` has exactly the columns of `model` that no formula supplies."""
    formula_indices = {model.response, *(predictor.design_index for predictor in model.predictors)}
    required_names = [
        column.name for index, column in enumerate(model.columns) if index not in formula_indices
    ]
    for name in arguments.keys() - {"weights", *required_names}:
        if name not in ("trials", "censored"):
            raise TypeError(f"unknown option {name!r}; see help(jaxml.fit_formula)")
        supporting_model = "jaxml.binomial" if name == "trials" else "jaxml.censored(model)"
        raise ValueError(f"{model.name} takes no {name}=; that is for {supporting_model}")
    if missing_names := [name for name in required_names if name not in arguments]:
        raise ValueError(
            f"{model.name} needs {missing_names[0]}=, as a column's name, an expression or an array"
        )
