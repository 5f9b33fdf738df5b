"""`RowProblem`: a problem whose loss is a sum over rows, and `InMemoryProblem`."""

import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxml.data.dataset import Dataset, MemberSelection
from jaxml.objectives import designs
from jaxml.objectives.interface import Objective, sum_objectives
from jaxml.objectives.likelihood import KernelEvaluatorFactory, Likelihood
from jaxml.objectives.row_sum import RowSumObjective
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.problems.tiles import TileEvaluator
from jaxml.runtime import chunks, compilation, tracing
from jaxml.runtime.arrays import Array, BoolArray, FloatArray, IntArray, is_sparse
from jaxml.status import Status

_RESTART_COUNT = 16

_RESTART_RADIUS = 5.0
"""The largest distance of a restart from the first start, in units of a log or a logit."""

_MIN_THREAD_ELEMENT_COUNT = 1 << 19
"""A smaller product does not repay the overhead of a worker thread."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
    """A problem whose rows can be evaluated separately, a block at a time."""

    @abstractmethod
    def iter_blocks(self) -> Iterator[Dataset]:
        """Yield all rows, in blocks that fit in memory."""

    def replace_scaled_dataset(self, dataset: Dataset, total_weights: FloatArray) -> Self:
        """Return the problem for members whose weights were scaled to a mean of at least 1."""
        return dataclasses.replace(
            self,
            dataset=dataset,
            total_weights=total_weights,
            loss_scales=np.ones_like(total_weights),
        )

    def iter_row_sums(
        self, selection: MemberSelection
    ) -> Iterator[tuple[RowSumObjective, FloatArray]]:
        """Yield each block's unpenalised objective, and its weights as (..., 1, rows or 1)."""
        for block in self.iter_blocks():
            dataset, create_evaluator = self._prepare_host_evaluation(selection, block)
            weights = np.ones(1) if dataset.weights is None else dataset.weights
            yield self.likelihood.build_row_sum(dataset, create_evaluator), weights[..., None, :]

    def iter_scores(
        self, selection: MemberSelection, position: FloatArray, basis: FloatArray
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        position = np.asarray(position, self.dtype)
        basis = np.asarray(basis, self.dtype)
        for row_sum, weights in self.iter_row_sums(selection):
            yield row_sum.compute_terms_and_scores(position, basis)[1], weights

    def compute_initial_positions(
        self, member_indices: IntArray, declared_position: FloatArray, data_start_mask: BoolArray
    ) -> FloatArray:
        likelihood = self.likelihood
        count = len(member_indices)
        declared = np.full((count, declared_position.shape[-1]), declared_position, self.dtype)
        if likelihood.initialiser is None or not data_start_mask.any():
            return declared[:, None]
        all_data = likelihood.drop_design_columns(self.dataset)

        def initialise_on_host(index: int) -> FloatArray:
            dataset = self.cast_dataset(all_data.select_members(member_indices[index]))
            return likelihood.compute_initial_positions(
                declared[index], data_start_mask, dataset.broadcast_on_host(())
            )

        def initialise_compiled(chunk: MemberSelection) -> FloatArray:
            dataset = self.cast_dataset(all_data.select_members(member_indices[chunk]))
            axes = dataset.get_vmap_axes() if np.ndim(chunk) else None
            position = self.placement.put_on_local_device(declared.take(chunk, 0))
            arguments = likelihood, position, data_start_mask, dataset.drop_stacking()
            return np.asarray(compilation.call_compiled(_initialise_members, (axes,), *arguments))

        if self._should_initialise_on_host(count):
            return self.map_chunks(initialise_on_host, count, 1)
        # An initialiser reads no design, so more members fit in a call than in a solver's.
        pairs = zip(all_data.columns, self.dataset.member_shapes, strict=True)
        element_count = self.likelihood.layout.size + sum(
            math.prod(shape) for column, shape in pairs if column is not None
        )
        chunk_size = 1
        if self.is_vectorisable:
            chunk_size = chunks.choose_batch_shape(
                self.placement, count, 4 * element_count
            ).chunk_size
        return self.map_padded_chunks(initialise_compiled, count, chunk_size)

    def propose_restarts(
        self, member_indices: IntArray, solution: Solution, fixed_mask: BoolArray
    ) -> tuple[IntArray, FloatArray]:
        """Spread restarts evenly around the first start, in the logs and logits.

        Where a likelihood becomes flat, as it does towards the limit of a range, rounding decides
        which plateau a solver reaches. The starts of a built-in family avoid that, so only users'
        models are restarted.
        """
        perturbed_mask = self.likelihood.layout.link_scale_mask & ~fixed_mask
        is_builtin = isinstance(self.likelihood.density.log_prob, tracing.BuiltinFunction)
        indices = np.flatnonzero((solution.status != Status.CONVERGED) & (not is_builtin))
        if len(indices):
            indices = indices[solution.has_finite_maximum[indices] & perturbed_mask[indices].any(1)]
        if not len(indices):
            return indices, solution.initial_position[:0]
        coordinate_count = fixed_mask.shape[1]
        points = _build_latin_hypercube(_RESTART_COUNT, coordinate_count)
        # Runs from the same offset take similar numbers of steps, so they are adjacent.
        offsets = _RESTART_RADIUS * points[:, None] * perturbed_mask[indices]
        positions = solution.initial_position[indices] + offsets
        return np.tile(indices, _RESTART_COUNT), positions.reshape(-1, coordinate_count)

    def _should_initialise_on_host(self, member_count: int) -> bool:
        """A built-in initialiser also runs in NumPy, one member at a time."""
        if not isinstance(self.likelihood.initialiser, tracing.BuiltinFunction):
            return False
        if member_count >= 4 * chunks.MIN_VECTORISED_MEMBER_COUNT:
            return False
        if member_count * self.element_count <= self.placement.chunk_element_count / 4:
            return True
        return not self.should_compile(_initialise_members, member_count * self.pass_seconds)

    def _prepare_host_evaluation(
        self, selection: MemberSelection, block: Dataset
    ) -> tuple[Dataset, KernelEvaluatorFactory]:
        """Return the members' rows of `block` in NumPy, and the evaluator of their density."""
        batch_shape = np.shape(selection)
        dataset = self.cast_dataset(block.select_members(selection)).broadcast_on_host(batch_shape)
        if dataset.weights is None and self.likelihood.density.is_row_wise:
            weights = np.ones((*batch_shape, block.row_count), self.dtype)
            dataset = dataclasses.replace(dataset, weights=weights)
        return dataset, functools.partial(TileEvaluator, self.placement, batch_shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InMemoryProblem(RowProblem):
    """One or more members whose rows are all evaluated at once."""

    @property
    def is_vectorisable(self) -> bool:
        return True

    def iter_blocks(self) -> Iterator[Dataset]:
        yield self.dataset

    def create_objective(self, selection: MemberSelection, compensated: bool = False) -> Objective:
        create_design = (
            designs.create_compensated_design if compensated else designs.create_design_operator
        )
        dataset, create_evaluator = self._prepare_host_evaluation(selection, self.dataset)
        row_sums = [
            self.likelihood.build_row_sum(block, create_evaluator, create_design)
            for block in self._split_sparse_rows(dataset)
        ]
        return sum_objectives(
            sum_objectives(*row_sums, map_function=self.placement.map_in_threads),
            *self.likelihood.build_penalty_objectives(dataset, create_evaluator),
        )

    def _split_sparse_rows(self, dataset: Dataset) -> list[Dataset]:
        """Give each core a block of a large sparse design, since SciPy multiplies on only one."""
        stored_count = sum(column.nnz for column in dataset.columns if is_sparse(column))
        element_count = stored_count * self.likelihood.density.predictor_count
        weights = dataset.weights
        if element_count < 2 * _MIN_THREAD_ELEMENT_COUNT or weights is None or weights.ndim > 1:
            return [dataset]
        block_count = min(
            element_count // _MIN_THREAD_ELEMENT_COUNT, self.placement.thread_count, len(weights)
        )
        bounds = np.linspace(0, len(weights), block_count + 1, dtype=int)
        return [dataset.select_rows(slice(*pair)) for pair in itertools.pairwise(bounds)]


def require_rows(problem: Problem) -> RowProblem:
    """Narrow the type of a problem whose `term_count` is positive."""
    assert isinstance(problem, RowProblem)
    return problem


def _build_latin_hypercube(point_count: int, dimension: int) -> FloatArray:
    """Return fixed points in [-1, 1], with shape (point_count, dimension)."""
    levels = np.tile(np.linspace(-1, 1, point_count), (dimension, 1))
    return np.random.default_rng(0).permuted(levels, axis=1).T


def _initialise_members(
    data_axes: Dataset | None, likelihood: Likelihood, *arguments: Any
) -> Array:
    """Compute initial positions, mapped over members if `data_axes` is not None."""
    if data_axes is None:
        return likelihood.compute_initial_positions(*arguments)
    return jax.vmap(likelihood.compute_initial_positions, (0, None, data_axes))(*arguments)
