"""The state with which a formula fit names its parameters and encodes new rows."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxml.formula import library
from jaxml.formula.design import FormulaDesign, FormulaTerm
from jaxml.formula.encoder import FrameEncoder
from jaxml.formula.entries import ParameterEntry
from jaxml.formula.fit_encoder import FormulaEncoder
from jaxml.formula.fitted_rows import FittedRows
from jaxml.formula.parsing import FormulaSide
from jaxml.formula.random_term_parsing import RandomTermSpec
from jaxml.formula.random_terms import RandomTermEncoder
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.results.encoder import DataEncoder
from jaxml.storage.expressions import decode_expression, encode_expression
from jaxml.storage.placeholders import raise_missing_rows
from jaxml.storage.records import Record, check_known_state, get_items, get_shape, get_value

_FRAME_ENCODER_FIELDS = (
    "model formula response_text classes parameter_entries designs argument_expressions "
    "random_term_encoders by_names"
)
_MULTIPLIER_PATTERN = re.compile(r"[0-9.]+")


class _MissingRows(FittedRows):
    """Replaces the frame of a loaded fit."""

    get_column = raise_missing_rows
    get_key_names = raise_missing_rows
    read_keys = raise_missing_rows


def encode_formula(encoder: FrameEncoder) -> Record:
    check_known_state(encoder, [FrameEncoder], _FRAME_ENCODER_FIELDS)
    model = encoder.model
    # New rows have no response and no censoring, so those expressions are never evaluated again.
    covariate_names = {model.columns[index].name for index in model.covariate_indices}
    return {
        "text": encoder.formula,
        "response": encoder.response_text,
        "by": list(encoder.by_names),
        "names": [
            {"name": name, "parameter": entry.parameter_name, "index": list(entry.element_index)}
            for name, entry in encoder.parameter_entries.items()
        ],
        "designs": list(map(_encode_design, encoder.designs)),
        "arguments": [
            {"name": name, "expression": encode_expression(expression)}
            for name, expression in encoder.argument_expressions.items()
            if name in covariate_names
        ],
        "random_terms": list(map(_encode_random_term, encoder.random_term_encoders)),
    }


def decode_formula(record: Record, encoder: DataEncoder) -> FormulaEncoder:
    """Return `encoder`, which is that of a fit to arrays, extended by the formula of `record`."""
    origin: Any = encoder.model.origin
    model: Model = origin.base_models[0] if encoder.model.is_marginal else encoder.model
    designs = tuple(map(_decode_design, record["designs"]))
    for predictor, design in zip(model.predictors, designs, strict=True):
        shape = encoder.layout.slots[predictor.coef_name].shape
        if len(design.column_names) != shape[0]:
            raise ValueError(
                f"a design has {len(design.column_names)} columns, but {predictor.coef_name} has "
                f"the shape {shape}"
            )
    frame_encoder = FrameEncoder(
        model=model,
        formula=get_value(record, "text", str),
        response_text=get_value(record, "response", str),
        classes=encoder.classes,
        parameter_entries={
            get_value(entry, "name", str): _decode_entry(entry, encoder.layout)
            for entry in record["names"]
        },
        designs=designs,
        argument_expressions={
            get_value(entry, "name", str): decode_expression(entry["expression"])
            for entry in record["arguments"]
        },
        random_term_encoders=tuple(map(_decode_random_term, record["random_terms"])),
        by_names=get_items(record, "by", str),
    )
    return FormulaEncoder(
        **{field.name: getattr(encoder, field.name) for field in dataclasses.fields(encoder)},
        frame_encoder=frame_encoder,
        fitted_rows=_MissingRows(np.zeros(0, int), 0, encoder.dropped_row_count, (), frame=None),
    )


def _decode_entry(record: Record, layout: Layout) -> ParameterEntry:
    slot = layout.slots[record["parameter"]]
    element_index = get_shape(record, "index")
    if element_index:
        np.ravel_multi_index(element_index, slot.shape)  # Raises if the index is out of range.
    return ParameterEntry(slot.name, element_index, slot.shape)


def _encode_design(design: FormulaDesign) -> Record:
    check_known_state(design, [FormulaDesign], "side column_names fitted_expressions terms")
    indices_by_factors = {term.factor_texts: term.column_indices.tolist() for term in design.terms}
    return {
        "columns": list(design.column_names),
        "expressions": list(map(encode_expression, design.fitted_expressions.values())),
        "terms": [
            {
                "factors": texts,
                "multipliers": multipliers,
                "columns": indices_by_factors.get(tuple(texts), []),
            }
            for texts, multipliers in library.split_term_factors(design.side.terms)
        ],
    }


def _decode_design(record: Record) -> FormulaDesign:
    column_names = get_items(record, "columns", str)
    expressions = {entry["text"]: decode_expression(entry) for entry in record["expressions"]}
    term_factors = []
    terms = []
    for term in record["terms"]:
        texts = get_items(term, "factors", str)
        multipliers = get_items(term, "multipliers", str)
        if not all(map(_MULTIPLIER_PATTERN.fullmatch, multipliers)):
            raise ValueError(f"the multipliers of a term must be numbers, not {multipliers}")
        term_factors.append((texts, multipliers))
        if texts:
            names = frozenset(name for text in texts for name in expressions[text].column_names)
            terms.append(FormulaTerm(texts, names, np.array(get_shape(term, "columns"), int)))
    column_indices = sorted(index for term in terms for index in term.column_indices)
    if column_indices != list(range(len(column_names))):
        raise ValueError(f"the terms of a design must cover its {len(column_names)} columns once")
    side = FormulaSide(
        library.build_lookup_terms(term_factors),
        tuple(fitted.expression for fitted in expressions.values()),
    )
    return FormulaDesign(side, column_names, expressions, tuple(terms))


def _encode_random_term(encoder: RandomTermEncoder) -> Record:
    check_known_state(encoder, [RandomTermEncoder], "spec design group_keys targets_by_prefix")
    return {
        "design": _encode_design(encoder.design),
        "groups": list(map(encode_expression, encoder.group_keys)),
        "correlated": encoder.spec.is_correlated,
        "prefixes": list(encoder.targets_by_prefix),
        "targets": list(encoder.targets_by_prefix.values()),
    }


def _decode_random_term(record: Record) -> RandomTermEncoder:
    design = _decode_design(record["design"])
    keys = tuple(map(decode_expression, record["groups"]))
    spec = RandomTermSpec(
        design.side, tuple(key.expression for key in keys), get_value(record, "correlated", bool)
    )
    targets = zip(
        get_items(record, "prefixes", str), get_items(record, "targets", str), strict=True
    )
    return RandomTermEncoder(spec, design, keys, dict(targets))
