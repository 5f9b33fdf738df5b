"""Building a `Problem`: the likelihood, and whether its data are in memory or streamed."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.models.model import Model
from jaxml.objectives.likelihood import Likelihood, build_likelihood
from jaxml.parameters.layout import Layout
from jaxml.penalties.base import BoundPrior, Penalty, add_penalty_and_priors
from jaxml.problems.problem import Problem
from jaxml.problems.row_problem import InMemoryProblem
from jaxml.problems.sampling import sample_rows
from jaxml.problems.streamed import StreamedProblem
from jaxml.problems.tiles import MAX_TILE_ROW_COUNT
from jaxml.runtime import compile_policy
from jaxml.runtime.arrays import (
    Array,
    FloatArray,
    IntArray,
    Shape,
    compute_padded_row_count,
    round_down_to_power_of_two,
    to_dense,
)
from jaxml.runtime.config import get_config
from jaxml.runtime.devices import DevicePlacement
from jaxml.solvers import tolerances

MAX_DENSE_PARAMETER_COUNT = 2000
"""With more parameters, solvers form no Hessian."""

_MAX_DENSE_RIDGE_PARAMETER_COUNT = 200
"""The same limit under `l2` if the Hessian is expensive, since no standard errors need it."""

_MAX_BLOCK_ELEMENT_COUNT = 1 << 22
_MAX_BLOCK_ROW_COUNT = 1 << 17
_TILE_ELEMENT_COUNT = 1 << 15
"""These three size the blocks and tiles of streamed rows on a CPU."""

_MIN_TILE_ROW_COUNT = 512

_TYPICAL_PASS_COUNT = 5

_MIN_ROW_ELEMENT_COUNT = 8
"""The size of a density's temporary values for one row, however few columns the data have."""


class ProblemSpec(NamedTuple):
    """Everything that defines a problem except its data.

    Attributes:
        is_restricted: Whether the fit integrates the coefficients out, as `reml=True` does without
            random effects. Its problems still hold the unrestricted likelihood.
    """

    model: Model
    layout: Layout
    penalty: Penalty | None
    prior: Callable[..., Array] | None
    dtype: np.dtype
    placement: DevicePlacement
    is_restricted: bool = False

    def bind_prior(self, arguments: Sequence[Any]) -> "ProblemSpec":
        """Return the spec of one member, whose prior takes no arguments but the parameters."""
        if self.prior is None or not arguments:
            return self
        return self._replace(prior=BoundPrior(self.prior, tuple(arguments)))

    @property
    def is_shrunk(self) -> bool:
        """Whether a penalty biases the estimates, so that standard errors do not apply."""
        return self.penalty is not None and self.penalty.has_shrinkage

    @property
    def has_l1(self) -> bool:
        return self.penalty is not None and not self.penalty.is_smooth

    @property
    def is_penalised(self) -> bool:
        """Whether a penalty or a prior is added to the log-likelihood of the rows."""
        return not (self.penalty is None and self.prior is None and self.model.prior is None)


def build_penalised_likelihood(spec: ProblemSpec, dataset: Dataset) -> tuple[Likelihood, Shape]:
    """Return the likelihood with its penalty and priors, and the shape of one member's terms."""
    dtypes = [column.dtype for column in dataset.columns]
    column_types = list(zip(dataset.member_shapes, dtypes, strict=True))
    likelihood, term_shape = build_likelihood(spec.model, spec.layout, column_types, spec.dtype)
    argument_types = [
        jax.ShapeDtypeStruct(
            array.shape[dataset.stacking is not None :],
            spec.dtype if array.dtype.kind == "f" else array.dtype,
        )
        for array in dataset.term_arguments.penalty
    ]
    likelihood = add_penalty_and_priors(
        likelihood, spec.model, spec.penalty, spec.prior, spec.dtype, argument_types
    )
    return likelihood, term_shape


def build_single_problem(spec: ProblemSpec, dataset: Dataset) -> Problem:
    """Return the problem of one data set, which is streamed if it is large or sharded."""
    is_sharded = spec.placement.device_count > 1
    if not spec.model.has_independent_rows or dataset.has_sparse_column:
        if is_sharded:
            raise ValueError("only a Model with dense data can be sharded by rows; name one device")
        return build_batch_problem(spec, dataset)

    row_element_count = _count_row_elements(spec, dataset.columns)
    max_element_count = get_config().streaming_element_count
    if dataset.row_count <= 100 * spec.layout.size:
        # With few rows for each parameter, streaming is slower, and only saves memory.
        max_element_count *= 16
    is_large = dataset.row_count * row_element_count > max_element_count
    needs_all_rows = spec.penalty is not None and spec.penalty.is_data_dependent
    if (is_large or is_sharded) and not needs_all_rows:
        return _build_streamed_problem(spec, dataset, row_element_count)
    return build_batch_problem(spec, dataset.replace_zero_weight_rows())


def build_batch_problem(spec: ProblemSpec, dataset: Dataset) -> InMemoryProblem:
    """Return the in-memory problem of all members of `dataset`."""
    model = spec.model
    penalty = spec.penalty
    _check_designs_not_empty(model, dataset)
    likelihood, term_shape = build_penalised_likelihood(spec, dataset)
    total_weights, loss_scales = _sum_weights(model, dataset, term_shape)

    has_convex_penalty = penalty is not None and penalty.is_strictly_convex
    has_contrasts = any(predictor.has_contrasts for predictor in model.predictors)
    max_dense_count = MAX_DENSE_PARAMETER_COUNT
    if has_convex_penalty and (dataset.has_sparse_column or has_contrasts):
        max_dense_count = _MAX_DENSE_RIDGE_PARAMETER_COUNT
    if likelihood.correction is not None:
        dataset = dataset.map_arrays(lambda array, _: to_dense(array))
    # A bootstrap builds a batch from a single fit's spec, and a batch's member does the reverse.
    member_count = max(spec.placement.batch_member_count, dataset.member_count)
    placement = dataclasses.replace(
        spec.placement, batch_member_count=1 if dataset.stacking is None else member_count
    )
    return InMemoryProblem(
        likelihood=likelihood,
        dataset=dataset,
        total_weights=total_weights,
        loss_scales=loss_scales,
        term_count=sum(term_shape),
        dtype=spec.dtype,
        data_precision=_get_data_precision(dataset.columns),
        placement=placement,
        has_dense_hessian=spec.layout.size <= max_dense_count,
        has_convex_penalty=has_convex_penalty,
        l1_term=None if penalty is None else penalty.create_l1_term(model, spec.layout),
    )


def _build_streamed_problem(
    spec: ProblemSpec, dataset: Dataset, row_element_count: int
) -> StreamedProblem:
    placement = spec.placement
    problem = build_batch_problem(spec, dataset)
    sample = sample_rows(dataset, problem.total_weights[0], spec.layout.size, np.zeros(0, int))
    subsample: Problem = build_batch_problem(spec, sample)

    if placement.is_single_cpu and all(isinstance(array, np.ndarray) for array in dataset.columns):
        tile_row_count, window_row_count = _choose_cpu_row_counts(row_element_count)
        element_count = _TYPICAL_PASS_COUNT * dataset.row_count * row_element_count
        is_compiled = not spec.model.is_builtin or problem.should_compile(
            StreamedProblem, element_count * compile_policy.SECONDS_PER_ELEMENT
        )
    else:
        window_row_count = _choose_device_row_count(placement, dataset.row_count, row_element_count)
        tile_row_count = window_row_count
        is_compiled = True

    def convert_to_streamed(source: Problem, subsample: Problem | None) -> StreamedProblem:
        block_row_count = _balance_blocks(
            source.dataset.row_count, window_row_count, tile_row_count, placement.thread_count
        )
        return StreamedProblem(
            **source.get_base_fields(),
            subsample=subsample,
            block_row_count=block_row_count,
            window_row_count=window_row_count,
            tile_row_count=tile_row_count,
            is_compiled=is_compiled and source.has_dense_hessian,
        )

    if is_compiled and tile_row_count < window_row_count:
        # A streamed sample reuses the programs that are compiled for all rows.
        subsample = convert_to_streamed(subsample, None)
    return convert_to_streamed(problem, subsample)


def _choose_cpu_row_counts(row_element_count: int) -> tuple[int, int]:
    """Return the number of rows in a tile and in a block's window."""
    tile_row_count = max(_TILE_ELEMENT_COUNT // row_element_count, _MIN_TILE_ROW_COUNT)
    tile_row_count = min(round_down_to_power_of_two(tile_row_count), MAX_TILE_ROW_COUNT)
    block_row_count = round_down_to_power_of_two(_MAX_BLOCK_ELEMENT_COUNT // row_element_count)
    return tile_row_count, max(2 * tile_row_count, min(block_row_count, _MAX_BLOCK_ROW_COUNT))


def _balance_blocks(
    row_count: int, window_row_count: int, tile_row_count: int, thread_count: int
) -> int:
    """Return the rows in a block of whole tiles, such that all threads have about equal work."""
    block_count = thread_count * math.ceil(row_count / (thread_count * window_row_count))
    return tile_row_count * math.ceil(row_count / (block_count * tile_row_count))


def _choose_device_row_count(
    placement: DevicePlacement, row_count: int, row_element_count: int
) -> int:
    """Return the number of rows in a block that the devices share equally."""
    device_count = placement.device_count
    capacity = placement.chunk_element_count // device_count // row_element_count
    max_row_count = round_down_to_power_of_two(max(capacity, _MIN_TILE_ROW_COUNT))
    rows_per_device = compute_padded_row_count(-(-row_count // device_count))
    return min(max_row_count, rows_per_device) * device_count


def _check_designs_not_empty(model: Model, dataset: Dataset) -> None:
    for predictor in model.predictors:
        column_count = dataset.member_shapes[predictor.design_index][1]
        if not (column_count or predictor.intercept_name or model.has_cut_points):
            raise ValueError(
                "a regression needs an intercept or a column; try fixed={'intercept': 0}"
            )


def _sum_weights(
    model: Model, dataset: Dataset, term_shape: Shape
) -> tuple[FloatArray, FloatArray]:
    """Return `Problem.total_weights` and `Problem.loss_scales`."""
    member_count = dataset.member_count
    weights = dataset.weights
    if weights is None:
        # A function that returns a total has about as many rows as its longest argument.
        lengths = term_shape[:1] or [1, *(shape[0] for shape in dataset.member_shapes if shape)]
        return np.full(member_count, float(max(lengths))), np.ones(member_count)
    if weights.shape[int(dataset.has_stacked_weights) :] != term_shape:
        expected = (
            f"one for each of the {term_shape[0]} terms" if term_shape else "one term per row"
        )
        raise ValueError(
            f"weights of shape {weights.shape} do not suit {model.name}: need {expected}"
        )
    totals, row_counts = summarise_weights(dataset)
    total_weights = np.broadcast_to(totals, member_count)
    mean_weights = total_weights / np.maximum(1, row_counts)
    return total_weights, np.minimum(1, mean_weights)


def summarise_weights(dataset: Dataset) -> tuple[FloatArray, IntArray]:
    """Return the sum of the weights and the number of positive ones, for each member if stacked."""

    def summarise_block(weights: Array) -> tuple[FloatArray, IntArray]:
        return np.asarray(weights.sum(-1), float), np.asarray((weights > 0).sum(-1))

    weights: Array = dataset.weights
    if isinstance(weights, np.ndarray | jax.Array):
        return summarise_block(weights)
    block_size = max(1, _MAX_BLOCK_ELEMENT_COUNT // sum(map(math.prod, dataset.member_shapes)))
    starts = range(0, dataset.member_count, block_size)
    blocks = [summarise_block(weights[start : start + block_size]) for start in starts]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


def _count_row_elements(spec: ProblemSpec, columns: Sequence[Array]) -> int:
    """Estimate the working memory for one row's Hessian, which pairs all classes of a softmax."""
    predictors = spec.model.predictors
    predictor_count = sum(
        math.prod(spec.layout.slots[predictor.coef_name].shape[1:]) for predictor in predictors
    )
    other_count = min(spec.layout.drop_predictor_parameters(predictors).size, 16)
    hessian_size = (predictor_count + other_count) * max(predictor_count, 1)
    row_size = sum(math.prod(column.shape[1:]) for column in columns)
    return max(row_size, hessian_size, _MIN_ROW_ELEMENT_COUNT)


def _get_data_precision(columns: Sequence[Array]) -> float:
    """Return the relative difference below which two design columns count as equal."""
    dtypes = [array.dtype for array in columns if len(array.shape) > 1 and array.dtype.kind == "f"]
    precisions = [2 * float(np.finfo(dtype).eps) for dtype in dtypes]
    return max([tolerances.COLLINEARITY_TOLERANCE, *precisions])
