"""Comparison of the data of two fits, member by member. Rows of weight 0 are ignored.

Arrays have a leading member axis, whose length is 1 if the members of a chunk share the array.
"""

from collections.abc import Iterator

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.inference import member_chunks
from jaxml.models.model import Model
from jaxml.results.estimates import Estimates
from jaxml.results.observations import Observations, extract_observations, normalise_entry_times
from jaxml.runtime.arrays import Array, is_sparse

_RESPONSE_NAME = "the response, or in the side or the rows of its censoring"


def check_same_outcomes(first: Estimates, second: Estimates, member_mask: Array) -> None:
    """Raise a `ValueError` unless the members in `member_mask` have the same observations.

    Covariates may differ between comparable fits. So may truncation limits, since each fit is then
    still a normalised density of the same observations.
    """
    for difference, member_indices in _iter_differences(first, second, member_mask):
        if not len(member_indices):
            continue
        index = int(member_indices[0])
        first_count, second_count = (np.ravel(fit.nobs)[index] for fit in (first, second))
        member_text = ""
        if first._is_batched:
            (label,) = np.asarray(first._member_labels[index : index + 1]).tolist()
            member_text = f" in member {label!r}"
        raise ValueError(
            f"the fits are to different data{member_text} ({first_count} and {second_count} rows): "
            f"{difference}"
        )


def has_same_designs(first: Estimates, second: Estimates, member_mask: Array) -> bool:
    """Return whether the members in `member_mask` have the same design matrices in both fits."""
    fits = first, second
    intercept_flags = [
        [predictor.intercept_name is not None for predictor in fit.model.predictors] for fit in fits
    ]
    if intercept_flags[0] != intercept_flags[1]:
        return False
    indices = [[predictor.design_index for predictor in fit.model.predictors] for fit in fits]
    chunks = member_chunks.iter_aligned_chunks([fit._state for fit in fits], indices, member_mask)
    for _, (first_data, second_data) in chunks:
        for first_index, second_index in zip(*indices, strict=True):
            first_design, second_design = (
                design.toarray()[None] if is_sparse(design) else design
                for design in (first_data.columns[first_index], second_data.columns[second_index])
            )
            if _find_mismatches(first_design, second_design, first_data, second_data).any():
                return False
    return True


def find_point_mass_members(fit: Estimates, member_mask: Array) -> Array:
    """Return the mask of the members in which a model with added zeros has a row that is 0."""
    model = fit.model
    descriptions = [
        model.description,
        *(component.description for component in model.description.components),
    ]
    point_mass_mask = np.zeros(len(member_mask), bool)
    if not any(description.observation.zeros for description in descriptions):
        return point_mass_mask
    chunks = member_chunks.iter_aligned_chunks(
        [fit._state], [_list_outcome_columns(model)], member_mask
    )
    for member_indices, (dataset,) in chunks:
        observations = extract_observations(model, dataset.columns)
        zero_mask = observations.exact_mask & (observations.low == 0)
        if dataset.weights is not None:
            zero_mask = zero_mask & (dataset.weights != 0)
        point_mass_mask[member_indices] = zero_mask.any(1)
    return point_mass_mask


def _iter_differences(
    first: Estimates, second: Estimates, member_mask: Array
) -> Iterator[tuple[str, Array]]:
    """Yield each way in which the outcomes may differ, with the members in which they do."""
    fits = first, second
    # The count is NaN for a function that returns only its total. Summation order rounds it.
    first_nobs, second_nobs = (fit._state.nobs for fit in fits)
    count_mask = np.abs(first_nobs - second_nobs) > 1e-9 * first_nobs
    yield "they differ in the number of rows", np.flatnonzero(count_mask & member_mask)
    chunks = member_chunks.iter_aligned_chunks(
        [fit._state for fit in fits],
        [_list_outcome_columns(fit.model) for fit in fits],
        member_mask,
    )
    for member_indices, (first_data, second_data) in chunks:
        for difference, mask in _compare_chunks(first.model, first_data, second.model, second_data):
            yield difference, member_indices[np.broadcast_to(mask, member_indices.shape)]


def _compare_chunks(
    first_model: Model, first: Dataset, second_model: Model, second: Dataset
) -> Iterator[tuple[str, Array]]:
    def find_mismatches(first_values: Array, second_values: Array) -> Array:
        return _find_mismatches(first_values, second_values, first, second)

    first_observations = extract_observations(first_model, first.columns)
    second_observations = extract_observations(second_model, second.columns)
    response_mask = find_mismatches(first_observations.low, second_observations.low)
    if any(model.description.observation.censoring for model in (first_model, second_model)):
        response_mask = response_mask | find_mismatches(
            first_observations.high, second_observations.high
        )
    yield f"they differ in {_RESPONSE_NAME}", response_mask
    first_flags = _list_other_flags(first_model, first)
    second_flags = _list_other_flags(second_model, second)
    for index in range(max(len(first_flags), len(second_flags))):
        first_values, second_values = (
            flags[index] if index < len(flags) else None for flags in (first_flags, second_flags)
        )
        yield "they differ in their censoring flags", find_mismatches(first_values, second_values)
    entry_mask = find_mismatches(
        _get_entry_times(first_model, first_observations, second_observations),
        _get_entry_times(second_model, second_observations, first_observations),
    )
    yield "they differ in the entry times", entry_mask
    yield "they differ in the weights", _find_weight_mismatches(first.weights, second.weights)
    for first_index, second_index in zip(
        _list_trial_columns(first_model), _list_trial_columns(second_model), strict=False
    ):
        trial_mask = find_mismatches(first.columns[first_index], second.columns[second_index])
        yield "the trials must be the same", trial_mask


def _find_mismatches(
    first: Array | None, second: Array | None, first_data: Dataset, second_data: Dataset
) -> Array:
    """Return the mask of the members in which two arrays differ. None stands for zeros."""
    if first is None or second is None:
        values = second if first is None else first
        if values is None:
            return np.zeros(1, bool)
        first = np.nan_to_num(values)
        second = np.zeros((1, *first.shape[1:]))
    first, second = (
        values.reshape(len(values), -1, 1) if values.ndim < 3 else values
        for values in (first, second)
    )
    row_count = min(first.shape[1], second.shape[1])
    weights = second_data.weights if first_data.weights is None else first_data.weights
    has_row_weights = weights is not None and weights.shape[1] in (first.shape[1], second.shape[1])
    if has_row_weights:
        # Fits may pad differently. The weights show whether the further rows are only padding.
        first = first[:, :row_count]
        second = second[:, :row_count]
    if first[0].size != second[0].size:
        return np.ones(1, bool)
    second = second.reshape(len(second), *first.shape[1:])
    mismatch_mask = first != second
    if not mismatch_mask.any():
        return np.zeros(1, bool)
    mismatch_mask &= ~(np.isnan(first) & np.isnan(second))
    row_mask = mismatch_mask.reshape(*mismatch_mask.shape[:2], -1).any(2)
    if weights is not None and has_row_weights:
        row_mask = row_mask & (weights[:, :row_count] != 0)
    return row_mask.any(1)


def _find_weight_mismatches(first: Array | None, second: Array | None) -> Array:
    """Compare weights whose totals are equal, apart from the trailing zeros that pad a group."""
    if first is None or second is None:
        weights = second if first is None else first
        if weights is None:
            return np.zeros(1, bool)
        # Any zero before the last row would drop a row that the other fit has.
        return ((weights != 0) & (weights != 1)).any(1) | (weights[:, 1:] > weights[:, :-1]).any(1)
    row_count = min(first.shape[1], second.shape[1])
    return (first[:, :row_count] != second[:, :row_count]).any(1)


def _get_entry_times(model: Model, observations: Observations, other: Observations) -> Array | None:
    """Return the entry times, with -inf for none; None if neither fit has delayed entry."""
    if observations.entry_times is None and other.entry_times is None:
        return None
    entry_times = normalise_entry_times(model, observations.entry_times)
    return np.full(observations.low.shape[:2], -np.inf) if entry_times is None else entry_times


def _list_outcome_columns(model: Model) -> list[int]:
    """List the indices of the response, the columns that qualify it, and the trials."""
    scheme_names = _get_scheme_column_names(model)
    return [
        index
        for index, column in enumerate(model.columns)
        if index == model.response
        or column.kind.is_response_qualifier
        or column.name in scheme_names
        or column.name == "trials"
    ]


def _list_trial_columns(model: Model) -> list[int]:
    return [index for index, column in enumerate(model.columns) if column.name == "trials"]


def _list_other_flags(model: Model, dataset: Dataset) -> list[Array]:
    """List the response's qualifiers that are not all 0 and that `Observations` does not hold."""
    scheme_names = _get_scheme_column_names(model)
    return [
        values
        for index, (column, values) in enumerate(zip(model.columns, dataset.columns, strict=True))
        if column.kind.is_response_qualifier
        and index != model.response
        and column.name not in scheme_names
        and np.nan_to_num(values).any()
    ]


def _get_scheme_column_names(model: Model) -> set[str | None]:
    scheme = model.description.observation
    return {scheme.entry_column, *(column.name for column in scheme.censoring)}
