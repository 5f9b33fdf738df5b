"""Explanations of why a member's likelihood is not finite at its initial position.

The data are scanned for bad values only after the likelihood has failed, which saves a pass over
valid data.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxml.data import checks
from jaxml.data.dataset import Dataset
from jaxml.inference.fit_state import FitState
from jaxml.models import range_checks
from jaxml.models.model import Model
from jaxml.objectives.density import Density
from jaxml.objectives.likelihood import build_likelihood
from jaxml.parameters.constraints import Fixed
from jaxml.parameters.layout import build_layout
from jaxml.parameters.linked_values import ParameterValues
from jaxml.results.encoder import DataEncoder
from jaxml.runtime import compilation
from jaxml.runtime.arrays import Array, replace_zero_weight_rows


def explain_invalid_start(state: FitState, encoder: DataEncoder, member_index: int) -> str:
    """Return the cause of a member's `INVALID_DATA` status, and a remedy."""
    if state.row_summary is not None:
        return state.row_summary.invalid_data_causes.get(
            member_index, "The data are invalid; the cause needs the fitted rows, so fit them again"
        )
    if not state.has_data:
        return "the data or the initial values were invalid; fit this member again for the cause"
    partition, index_in_partition = state.locate_member(member_index)
    if not encoder.model.has_independent_rows:
        # A function of whole arrays must not see the padding of a series.
        partition = partition.extract_member(index_in_partition)
        index_in_partition = 0
    row_indices = (
        None
        if partition.source_row_indices is None
        else partition.source_row_indices[index_in_partition]
    )
    source_row_indices = encoder.get_source_row_indices(row_indices)
    params = encoder.layout.unpack_params(state.solution.initial_position[member_index])
    try:
        data = _validate_dataset(
            encoder, partition.get_member_dataset(index_in_partition), source_row_indices
        )
    except ValueError as error:
        return str(error)
    for name, value in params.items():
        if np.isnan(value).any():
            return (
                f"starts=, init= or fixed= gives {name} a value that is missing, or is not "
                f"{encoder.model.params[name].constraint}"
            )
    terms, index_checked_terms = _compute_likelihood_terms(encoder.model, params, data)
    if (out_of_range_mask := np.isnan(index_checked_terms) & ~np.isnan(terms)).any():
        row_index = int(np.argmax(out_of_range_mask))
        location = _format_row_location(row_index, terms, source_row_indices)
        return (
            f"{encoder.model.name} uses an index that is out of range{location}. "
            "Indices count from 0, so codes 1 to k must have 1 taken off"
        )
    initial_values = encoder.unflatten_to_dict(np.concatenate(list(params.values()), axis=None))
    start_text = ", ".join(
        f"{name} = {np.array2string(np.asarray(value), precision=4, threshold=6)}"
        for name, value in list(initial_values.items())[:8]
    )
    if np.isfinite(terms).all():
        return (
            f"the log-likelihood is finite at the start ({start_text}), but its derivatives or the "
            "penalty are not. Look for sqrt, log or a power of zero, even in a branch that "
            "jnp.where discards; or give another init"
        )
    row_index = int(np.argmin(np.isfinite(terms)))
    location = _format_row_location(row_index, terms, source_row_indices)
    remedy = (
        "check that the model allows that row, give an init nearer the data, and constrain "
        "parameters with positive, unit or interval"
    )
    if any(predictor.offset_index is not None for predictor in encoder.model.predictors):
        remedy = "check that the offset is on the link scale, as log(exposure) is"
    return (
        f"the log-likelihood is {terms[row_index]}{location} at the start ({start_text}), and must "
        f"be finite: {remedy}"
    )


def _validate_dataset(
    encoder: DataEncoder, dataset: Dataset, source_row_indices: Array | None
) -> tuple[Array, ...]:
    """Return the columns of `dataset`, with the rows of zero weight replaced by valid ones.

    Raises:
        ValueError: If a weight is invalid, or a value is not finite or is outside the support.
    """
    model = encoder.model
    data = dataset.columns
    if dataset.weights is not None:
        weights = checks.validate_weights(dataset.weights, len(dataset.weights))
        if model.has_independent_rows:
            data = replace_zero_weight_rows(data, weights)
    columns = [
        column._replace(name=name)
        for column, name in zip(model.columns, encoder.get_data_names(), strict=True)
    ]
    column_names = encoder.column_names[0] if encoder.column_names else None
    arrays = [array if array.ndim else array[None] for array in data]
    checks.check_finite_columns(columns, arrays, column_names, source_row_indices)
    range_checks.check_rows_in_support(
        model.support, columns, data, model.is_builtin, source_row_indices
    )
    return data


def _compute_likelihood_terms(
    model: Model, params: ParameterValues, data: Sequence[Array]
) -> Array:
    """Return the log-likelihood terms without and with index checks, shaped (2, terms).

    With the checks, a term that uses an out-of-range index is NaN.
    """
    layout = build_layout(tuple((name, Fixed(), np.shape(value)) for name, value in params.items()))
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
    shapes_and_dtypes = [(array.shape, array.dtype) for array in data]
    likelihood, _ = build_likelihood(model, layout, shapes_and_dtypes, dtype)
    products = [
        predictor.compute_product(params, data[predictor.design_index])
        for predictor in likelihood.predictors
    ]
    arrays = likelihood.drop_design_columns(Dataset(tuple(data), None)).columns
    arrays = jax.tree.map(
        lambda array: np.asarray(array, likelihood.resolve_data_dtype(array.dtype, dtype)), arrays
    )
    other_params = {
        name: np.asarray(params[name], dtype) for name in likelihood.density.layout.slots
    }
    terms = compilation.call_compiled(
        _evaluate_unchecked_and_checked, (), likelihood.density, other_params, arrays, products
    )
    return np.reshape(terms, (2, -1))


def _evaluate_unchecked_and_checked(
    density: Density, other_params: ParameterValues, data: Any, products: Any
) -> Array:
    params = density.layout.constrain_values(other_params)
    return jax.numpy.stack(
        [density.evaluate_terms(params, data, products, is_checked) for is_checked in (False, True)]
    )


def _format_row_location(row_index: int, terms: Array, source_row_indices: Array | None) -> str:
    """Return " for row N" in the user's numbering, or "" if the likelihood is a single term."""
    if len(terms) <= 1:
        return ""
    return f" for row {row_index if source_row_indices is None else source_row_indices[row_index]}"
