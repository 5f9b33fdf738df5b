"""The record of a whole fit, assembled from the sections that the other modules encode."""

# Formulas and random effects are slow to import, and most fits have neither.
__lazy_modules__ = [
    "jaxml.formula.fit_encoder",
    "jaxml.mixed.new_rows",
    "jaxml.mixed.result",
    "jaxml.storage.formulas",
    "jaxml.storage.random_effects",
]

from typing import Any

import numpy as np

from jaxml.data.alignment import AxisIndexes, get_member_labels
from jaxml.data.dataset import Dataset
from jaxml.estimation.path import PathFit
from jaxml.formula.fit_encoder import FormulaEncoder, encode_grouped_frame
from jaxml.mixed.new_rows import encode_grouped_arrays
from jaxml.mixed.result import MixedFit
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.results.encoder import DataEncoder
from jaxml.results.fit import Fit
from jaxml.storage.formulas import decode_formula, encode_formula
from jaxml.storage.labels import decode_label_array, encode_label_array
from jaxml.storage.models import ModelMismatchError, decode_model, encode_model
from jaxml.storage.parameters import decode_layout, encode_layout
from jaxml.storage.random_effects import decode_random_effects, encode_random_effects
from jaxml.storage.records import (
    Record,
    check_known_state,
    get_array,
    get_items,
    get_shape,
    get_value,
)
from jaxml.storage.row_summaries import decode_row_summary, encode_row_summary, summarise_rows
from jaxml.storage.states import (
    decode_sampling,
    decode_state,
    decode_status,
    encode_sampling,
    encode_state,
)

_FIT_FIELDS = (
    "_state _encoder _is_batched groups _robust_covariance_factor _sampling_design strengths "
    "_random_effects _encode_grouped_rows _member_encoders"
)
_ENCODER_FIELDS = (
    "model layout row_count classes column_names dropped_row_count input_axis_labels frame_encoder "
    "fitted_rows has_block_design"
)


def encode_fit(fit: Fit) -> Record:
    encoder: Any = fit._encoder
    is_formula = type(encoder) is not DataEncoder
    check_known_state(fit, [MixedFit] if fit.model.is_marginal else [Fit, PathFit], _FIT_FIELDS)
    check_known_state(encoder, [FormulaEncoder if is_formula else DataEncoder], _ENCODER_FIELDS)
    random_effects = getattr(fit, "_random_effects", None)
    return {
        "model": encode_model(fit.model),
        "parameters": encode_layout(encoder.layout),
        "formula": encode_formula(encoder.frame_encoder) if is_formula else None,
        "data": _encode_data_description(fit),
        "batch": _encode_batch(fit) if fit._is_batched else None,
        "restricted": bool(fit._integrates_coefficients),
        **encode_state(fit._state),
        "robust": encode_sampling(fit._sampling_design, fit._robust_covariance_factor),
        "random_effects": random_effects and encode_random_effects(random_effects),
        "row_summary": encode_row_summary(summarise_rows(fit), fit.model, encoder.layout),
    }


def decode_fit(record: Record, supplied_model: Any) -> Fit:
    """Build the fit of `record`. `supplied_model` is the `model` argument of `load_fit`."""
    status = decode_status(record["solution"])
    position = get_array(record["solution"], "position", "f", len(status), None)
    layout = decode_layout(record["parameters"], position.shape[1])
    is_formula = record["formula"] is not None
    model = decode_model(record["model"], layout, supplied_model, is_formula)
    encoder, empty_dataset = _decode_data_description(record["data"], model, layout)
    if is_formula:
        encoder = decode_formula(record["formula"], encoder)
    row_summary = decode_row_summary(record["row_summary"], model, layout, status)
    state = decode_state(record, model, layout, empty_dataset, row_summary)
    sampling, robust_factor = decode_sampling(record["robust"], state.solution)
    fields: dict[str, Any] = {
        "_state": state,
        "_encoder": encoder,
        "_robust_covariance_factor": robust_factor,
        "_sampling_design": sampling,
    }
    is_restricted = get_value(record, "restricted", bool)
    if record["batch"] is not None:
        fit = _decode_batch(record["batch"], fields, len(status))
    elif len(status) > 1:
        raise ValueError(f"a single fit has {len(status)} members")
    elif model.is_marginal:
        fit = MixedFit(
            **fields,
            _random_effects=decode_random_effects(record["random_effects"], model, is_restricted),
            _encode_grouped_rows=encode_grouped_frame if is_formula else encode_grouped_arrays,
        )
    else:
        fit = Fit(**fields)
    return fit


def _encode_batch(fit: Fit) -> Record:
    partitions = fit._state.partitions
    return {
        "labels": encode_label_array(fit.groups),
        "grouped": all(partition.source_row_indices is not None for partition in partitions),
        "strengths": fit.strengths if isinstance(fit, PathFit) else None,
    }


def _decode_batch(record: Record, fields: dict[str, Any], member_count: int) -> Fit:
    labels = decode_label_array(record["labels"], member_count)
    if record["strengths"] is None:
        return Fit(**fields, _is_batched=True, groups=labels)
    strengths = get_array(record, "strengths", "f", member_count)
    return PathFit(**fields, _is_batched=True, groups=labels, strengths=strengths)


def _encode_data_description(fit: Fit) -> Record:
    encoder = fit._encoder
    columns = fit._state.partitions[0].get_member_dataset(0).columns
    return {
        "rows": int(encoder.row_count),
        "dropped_rows": int(encoder.dropped_row_count),
        "classes": encode_label_array(encoder.classes),
        "arguments": [{"row_shape": list(map(int, column.shape[1:]))} for column in columns],
        "frames": [
            None if names is None else {"columns": list(names)} for names in encoder.column_names
        ],
        "member_index": encode_label_array(get_member_labels(encoder.input_axis_labels)),
        "block_design": encoder.has_block_design,
    }


def _decode_data_description(
    record: Record, model: Model, layout: Layout
) -> tuple[DataEncoder, Dataset]:
    """Return the encoder of a fit to arrays, and columns of the fitted shapes without rows."""
    classes = decode_label_array(record["classes"])
    row_shapes = tuple(get_shape(argument, "row_shape") for argument in record["arguments"])
    expected_shapes = {name: np.shape(parameter.start) for name, parameter in model.params.items()}
    if model.shapes:
        expected_shapes |= model.shapes(row_shapes, 0 if classes is None else len(classes))
    expected_shapes = {name: tuple(shape) for name, shape in expected_shapes.items()}
    stored_shapes = {name: slot.shape for name, slot in layout.slots.items()}
    if expected_shapes != stored_shapes:
        error_type = ValueError if model.is_builtin else ModelMismatchError
        raise error_type(
            f"the model has parameters of the shapes {expected_shapes}, but the fit has "
            f"{stored_shapes}"
        )
    member_labels = decode_label_array(record["member_index"])
    encoder = DataEncoder(
        model=model,
        layout=layout,
        row_count=get_value(record, "rows", int),
        classes=classes,
        column_names=tuple(
            frame and get_items(frame, "columns", str) for frame in record["frames"]
        ),
        dropped_row_count=get_value(record, "dropped_rows", int),
        input_axis_labels=(AxisIndexes("the fit", member_labels=member_labels),),
        has_block_design=bool(record.get("block_design")),
    )
    return encoder, Dataset(tuple(np.zeros((0, *shape)) for shape in row_shapes))
