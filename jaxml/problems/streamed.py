"""`StreamedProblem`: one large data set, read in blocks of rows.

Memory use stays at a few blocks, so the data may be a `numpy.memmap` of any size.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.dataset import Dataset, MemberSelection
from jaxml.objectives import designs
from jaxml.objectives.interface import CompositeObjective, Objective, sum_objectives
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems.problem import Problem, sum_outer_products
from jaxml.problems.row_blocks import RowBlock, create_window, sum_over_tiles
from jaxml.problems.row_problem import InMemoryProblem, RowProblem
from jaxml.problems.sampling import sample_rows
from jaxml.runtime import compilation, progress
from jaxml.runtime.arrays import Array, FloatArray, IntArray, take_leaves

_OUTLIER_COUNT = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamedProblem(RowProblem):
    """A problem with one member, whose objective is a sum over blocks.

    Attributes:
        subsample: A sample of the rows, weighted to approximate all of them.
        block_row_count: The rows of each block but the last.
        window_row_count: The size to which compiled code pads a block.
        tile_row_count: The rows of a block that compiled code evaluates at once.
        is_compiled: Whether products with the design run in compiled code, rather than in NumPy.
        resident_blocks: The blocks that stay on the devices between passes, by start index.
    """

    subsample: Problem | None
    block_row_count: int
    window_row_count: int
    tile_row_count: int
    is_compiled: bool
    resident_blocks: dict[int, RowBlock] = dataclasses.field(default_factory=dict)

    @property
    def block_starts(self) -> range:
        return range(0, self.dataset.row_count, self.block_row_count)

    @property
    def pilot_problem(self) -> Problem:
        return self.subsample or self

    def sample_with_outliers(self, position: FloatArray) -> Problem:
        losses = np.zeros(0)
        row_indices = np.zeros(0, int)
        position = position.astype(self.dtype)
        row_sums = self.iter_row_sums(0)
        for start_index, (row_sum, weights) in zip(self.block_starts, row_sums, strict=True):
            terms, _ = row_sum.compute_terms_and_scores(position, np.eye(len(position), 1))
            weighted_indices = np.flatnonzero(weights)
            losses = np.append(losses, -terms[0, weighted_indices])
            row_indices = np.append(row_indices, start_index + weighted_indices)
            worst_indices = np.argsort(losses)[-_OUTLIER_COUNT:]
            losses = losses[worst_indices]
            row_indices = row_indices[worst_indices]
        sample = sample_rows(self.dataset, self.total_weights[0], len(position), row_indices)
        problem = InMemoryProblem(**self.get_base_fields())
        return dataclasses.replace(problem, dataset=sample, term_count=sample.row_count)

    def replace_scaled_dataset(self, dataset: Dataset, total_weights: FloatArray) -> Self:
        problem = super().replace_scaled_dataset(dataset, total_weights)
        return dataclasses.replace(problem, subsample=None, resident_blocks={})

    def prepare_for_reuse(self) -> Self:
        if self.is_compiled or not self.has_dense_hessian:
            return self
        is_compiled = self.should_compile(_BlockSum, self.pass_seconds)
        return dataclasses.replace(self, is_compiled=is_compiled)

    def create_objective(self, selection: MemberSelection, compensated: bool = False) -> Objective:
        needs_host = compensated and self.placement.is_single_cpu
        block_sum = _BlockSum(self, is_compiled=self.is_compiled and not needs_host)
        return sum_objectives(block_sum, *self.create_penalty_objectives())

    def compute_score_products(
        self, member_indices: IntArray, position: FloatArray, basis: FloatArray, power: int = 1
    ) -> FloatArray:
        if not self.is_compiled:
            return super().compute_score_products(member_indices, position, basis, power)
        arguments = [np.asarray(array, self.dtype) for array in (position[0], basis[0], power)]
        block_products = list(self.map_compiled_blocks(_compute_score_products, *arguments))
        return np.sum(block_products, axis=0)[None]

    def iter_blocks(self) -> Iterator[Dataset]:
        return map(self._replace_zero_weight_rows, self.dataset.iter_blocks(self.block_row_count))

    def map_compiled_blocks(self, function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        """Yield `sum_over_tiles` of `function` for each block, computed on the devices."""
        resident_arguments = self.placement.put_resident((self.likelihood, *arguments), False)

        def sum_block(start_index: int) -> Any:
            block = self._get_device_block(start_index)
            static = function, self.tile_row_count
            total = self.placement.call_compiled(
                sum_over_tiles,
                static,
                block,
                *resident_arguments,
                compiler_options=compilation.SMALL_KERNEL_COMPILER_OPTIONS,
            )
            return jax.tree.map(self.placement.fetch_to_host, total)

        return self.placement.map_in_threads(sum_block, self.block_starts)

    def _get_device_block(self, start_index: int) -> RowBlock:
        """Return a block for compiled code. It stays on the devices if all blocks fit there."""
        if start_index in self.resident_blocks:
            return self.resident_blocks[start_index]
        block = self._create_block(start_index)
        data_bytes = sum(column.nbytes for column in self.dataset.columns)
        budget_bytes = self.placement.device_count * self.placement.memory_budget_bytes
        # A window at either end cannot be read in place, so it is kept to copy it once.
        is_interior = 0 < start_index < self.dataset.row_count - self.window_row_count
        if not is_interior or data_bytes < budget_bytes:
            resident_block = self.placement.put_resident(block, True)
            return self.resident_blocks.setdefault(start_index, resident_block)
        return self.placement.put_on_devices(block, True)

    def _create_block(self, start_index: int) -> RowBlock:
        source = self.dataset
        row_count = min(self.block_row_count, source.row_count - start_index)
        block_slice = slice(start_index, start_index + row_count)
        if source.weights is not None and not source.weights[block_slice].all():
            source = self._replace_zero_weight_rows(source.select_rows(block_slice))
            start_index = 0
        is_zero_copy = self.tile_row_count < self.window_row_count
        windows = jax.tree.map(
            lambda array: create_window(array, start_index, self.window_row_count, is_zero_copy),
            source,
        )
        return RowBlock(windows, np.int32(row_count))

    def _replace_zero_weight_rows(self, block: Dataset) -> Dataset:
        """A block without any positive weight takes its valid row from the whole data set."""
        if block.weights is not None and not block.weights.any():
            valid_index = np.argmax(np.asarray(self.dataset.weights))
            columns = take_leaves(self.dataset.columns, np.full(block.row_count, valid_index))
            block = Dataset(columns, block.weights)
        return block.replace_zero_weight_rows()


@dataclasses.dataclass(frozen=True)
class _BlockSum(CompositeObjective):
    """The negative log-likelihood of a streamed problem."""

    problem: StreamedProblem
    is_compiled: bool

    def map_components(self, function: Callable[..., Any], *arguments: Any) -> Iterable[Any]:
        if self.is_compiled:
            results = self.problem.map_compiled_blocks(_wrap_for_tiles(function), *arguments)
        else:
            # The blocks run in sequence, since BLAS uses every core for each.
            row_sums = self.problem.iter_row_sums(0)
            results = (function(row_sum, *arguments) for row_sum, _ in row_sums)
        return progress.iter_with_progress(results, len(self.problem.block_starts), "blocks")


@functools.cache
def _wrap_for_tiles(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a function of an objective to `sum_over_tiles`. Programs are cached by the result."""

    def evaluate_tile(
        likelihood: Likelihood, tile: Dataset, is_column_major: bool, *arguments: Any
    ) -> Any:
        directions = arguments[-1]
        is_gradient_only = directions is not None and not directions.size
        # Without a Hessian to form, a transposed copy of the design costs more than it saves.
        if is_gradient_only and not is_column_major:
            row_sum = likelihood.build_row_sum(tile, design_factory=designs.ZeroCopyDesign)
        else:
            row_sum = likelihood.build_row_sum(
                tile, design_factory=designs.create_transposed_design
            )
        return function(row_sum, *arguments)

    return evaluate_tile


def _compute_score_products(
    likelihood: Likelihood, tile: Dataset, _: bool, position: Array, basis: Array, power: Array
) -> Array:
    weights: Array = tile.weights
    _, scores = likelihood.build_row_sum(tile).compute_terms_and_scores(position, basis)
    return sum_outer_products(scores, weights * jnp.where(power > 1, weights, 1))
