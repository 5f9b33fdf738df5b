"""`fit_groups` for a plain function: one series of rows for each group."""

__lazy_modules__ = ["jaxml.models.padded_function"]

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxml.data import checks
from jaxml.data.columns import encode_row_labels
from jaxml.data.dataset import Dataset, Stacking
from jaxml.estimation.labelled_options import LabelledAxis, align_options, drop_member_axis
from jaxml.estimation.member_priors import distribute_prior_args
from jaxml.estimation.options import FitOptions
from jaxml.estimation.pipeline import BatchProcedure, FitRequest, create_array_encoder, run_fit
from jaxml.estimation.validation import ModelOrFunction, ValidatedData, validate_data
from jaxml.models import padded_function
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.problems import builders
from jaxml.problems.partitions import DataPartition
from jaxml.problems.problem import Problem
from jaxml.results.encoder import DataEncoder
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array, IntArray, Shape

_MIN_PADDED_LENGTHS = 2, 16
"""The thresholds to try for the shortest padded series. A function with lags needs the second."""

_MAX_EXTRA_ROW_COUNT = 500_000
"""Solving with this many more padding rows takes about as long as one more compilation."""


@dataclasses.dataclass(frozen=True)
class SeriesPartition(DataPartition):
    """Series that are padded to one length, if they differ, with copies of their last rows.

    `source_row_indices` repeats the last index likewise. If the function returns terms and there is
    padding, the weights have an entry for each padded term. They are Boolean unless the user gave
    weights. The problem's data have one more column than `dataset`, with the row counts.
    """

    @property
    def row_counts(self) -> IntArray:
        assert self.source_row_indices is not None
        # The row indices of a series increase, and `argmax` returns the first maximum.
        return self.source_row_indices.argmax(1) + 1

    def build_problem(self, spec: builders.ProblemSpec) -> Problem:
        dataset = self.prepare_batch_dataset(spec)
        row_counts = self.row_counts
        if row_counts.min() == dataset.row_count:
            return builders.build_batch_problem(spec, dataset)
        model = padded_function.build_padded_model(spec.model, int(row_counts.min()))
        stacking = Stacking((*dataset.stacked_flags, True), dataset.has_stacked_weights)
        dataset = dataclasses.replace(
            dataset, columns=(*dataset.columns, row_counts), stacking=stacking
        )
        problem = builders.build_batch_problem(spec._replace(model=model), dataset)
        if dataset.weights is not None:
            return problem
        # The solver's tolerances are relative to the number of real rows.
        return dataclasses.replace(problem, total_weights=row_counts.astype(float))

    def extract_member(self, index: int) -> DataPartition:
        """Rows of weight 0 stay, since later terms may depend on them."""
        assert self.source_row_indices is not None
        dataset = self.get_member_dataset(index)
        row_count = self.source_row_indices[index].argmax() + 1
        columns = tuple(column[:row_count] for column in dataset.columns)
        weights = dataset.weights
        weights = None if weights is None or weights.dtype == bool else weights[:row_count]
        source_row_indices = self.source_row_indices[index, None, :row_count]
        return DataPartition(np.zeros(1, int), Dataset(columns, weights), source_row_indices)


def fit_series_without_warning(
    function: ModelOrFunction,
    data: Sequence[Any],
    groups: Any,
    weights: Any,
    options: FitOptions,
    has_sampling_weights: bool,
) -> Fit:
    """Fit a function of whole arrays to the rows of each group, in their given order."""
    validated_data = validate_data(
        function, data, options.get("init"), weights=weights, groups=groups
    )
    row_count = _count_rows(validated_data)
    if weights is not None:
        weights = checks.validate_weights(weights, row_count, validated_data.row_orders)
        weights = np.asarray(weights, float)
    labels, codes = encode_row_labels("groups", groups, row_count)
    member_axis = LabelledAxis(labels, is_member_axis=True)
    options = align_options(options, validated_data, member_axis)
    if len(labels) == 1:
        options = drop_member_axis(options, validated_data)
    dataset = Dataset(tuple(map(np.asarray, validated_data.arrays)), weights)
    partitions = distribute_prior_args(
        options, list(_partition_series(validated_data.model, dataset, codes)), member_axis
    )

    def create_encoder(validated_data: ValidatedData, layout: Layout) -> DataEncoder:
        encoder = create_array_encoder(validated_data, layout)
        return dataclasses.replace(encoder, row_count=row_count)

    request = FitRequest(validated_data, partitions, options, has_sampling_weights, create_encoder)
    return run_fit(request, BatchProcedure(labels))


def _count_rows(validated_data: ValidatedData) -> int:
    """Return the common length of the arrays, and raise ValueError if there is none."""
    shapes = [array.shape for array in validated_data.arrays]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        names = [column.name for column in validated_data.model.columns]
        raise ValueError(
            "fit_groups splits every array by groups=, so each needs one entry per row, but the "
            f"shapes are {dict(zip(names, shapes, strict=False))}. Bind an array that all groups "
            "share with functools.partial"
        )
    return shapes[0][0]


def _partition_series(
    model: Model, dataset: Dataset, group_codes: IntArray
) -> Iterator[SeriesPartition]:
    """Yield a few padded partitions if the function allows it, and else one for each length."""
    order = np.argsort(group_codes, kind="stable")
    lengths = np.bincount(group_codes)
    start_indices = np.cumsum(lengths) - lengths

    def create_partition(member_indices: IntArray, term_offsets: Shape | None) -> SeriesPartition:
        member_lengths = lengths[member_indices, None]
        offsets = np.minimum(np.arange(member_lengths.max()), member_lengths - 1)
        row_indices = order[start_indices[member_indices, None] + offsets]
        weights = _build_weights(dataset.weights, row_indices, member_lengths, term_offsets)
        stacking = Stacking((True,) * len(dataset.columns), weights is not None)
        columns = tuple(column[row_indices] for column in dataset.columns)
        return SeriesPartition(member_indices, Dataset(columns, weights, stacking), row_indices)

    padded_mask, term_offsets = _select_padded_series(model, dataset, lengths)
    for length in np.unique(lengths[~padded_mask]):
        yield create_partition(np.flatnonzero(lengths == length), None)
    for member_indices in _iter_length_classes(lengths, padded_mask):
        yield create_partition(member_indices, term_offsets)


def _select_padded_series(
    model: Model, dataset: Dataset, lengths: IntArray
) -> tuple[Array, Shape | None]:
    """Return the mask of the series to pad, and the result of `find_term_offsets` for them."""
    tried_count = 0
    for min_length in _MIN_PADDED_LENGTHS:
        padded_mask = lengths >= min_length
        candidates = np.unique(lengths[padded_mask])
        if len(candidates) < 2 or len(candidates) == tried_count:
            break
        tried_count = len(candidates)
        term_offsets = padded_function.find_term_offsets(model, dataset.columns, int(candidates[0]))
        if term_offsets is not None:
            return padded_mask, term_offsets
    return np.zeros(len(lengths), bool), None


def _iter_length_classes(lengths: IntArray, selected_mask: Array) -> Iterator[IntArray]:
    """Yield the indices of selected series that are padded to the longest of them."""
    remaining_indices = np.flatnonzero(selected_mask)
    while len(remaining_indices):
        remaining_lengths = lengths[remaining_indices]
        padded_length = remaining_lengths.max()
        deferred_mask = remaining_lengths <= padded_length // 2
        if (padded_length - remaining_lengths[deferred_mask]).sum() <= _MAX_EXTRA_ROW_COUNT:
            deferred_mask[:] = False
        yield remaining_indices[~deferred_mask]
        remaining_indices = remaining_indices[deferred_mask]


def _build_weights(
    weights: Array | None, row_indices: IntArray, lengths: IntArray, term_offsets: Shape | None
) -> Array | None:
    """Return the weights of the terms of some series, with 0 for padding. `lengths` is a column."""
    padded_length = row_indices.shape[1]
    if weights is not None:
        if term_offsets not in (None, (0,)):
            raise ValueError("with groups, weights need a function that returns one term per row")
        return np.where(np.arange(padded_length) < lengths, weights[row_indices], 0)
    if not term_offsets:
        return None
    (term_offset,) = term_offsets
    return np.arange(padded_length + term_offset) < lengths + term_offset
