"""The two forms in which the batched loop receives the data of a chunk of members.

A chunk is a sequence of *vectors*, and the members of one vector step together.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.block_design import split_block_designs
from jaxml.data.dataset import Dataset, TermArguments
from jaxml.objectives.designs import create_column_design, create_design_operator
from jaxml.objectives.inputs import concatenate_parts
from jaxml.objectives.interface import CompositeObjective, Objective, sum_objectives
from jaxml.objectives.likelihood import Likelihood
from jaxml.objectives.row_sum import create_inline_evaluator
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, IntArray, allocate_aligned, repeat_entries

INTERLEAVED_VECTOR_WIDTH = 64
INTERLEAVED_VECTOR_CAPACITY = 32

INTERLEAVED_ROW_CAPACITIES = 4096, 16384
"""The lengths of the row axis of an `InterleavedChunk`, which all of its vectors share."""

_TILE_ROW_COUNT = 8
"""With this many rows of a vector, a density's temporary arrays stay in the first-level cache."""

_COPY_BLOCK_ROW_COUNT = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedChunk:
    """Arrays as the user stacked them. It suits any density, but each shape needs a program.

    Attributes:
        splits_designs: Whether each design matrix becomes a `ColumnDesign`.
    """

    dataset: Dataset
    splits_designs: bool = dataclasses.field(metadata={"static": True})

    def get_member_arrays(self, vector_index: Array, width: int) -> Dataset:
        """Return the stacked arrays of one vector, with the members on their first axis."""
        return slice_vector(self.dataset.drop_shared_arrays(), vector_index, width)

    def build_objective(
        self, likelihood: Likelihood, member_arrays: Dataset, vector_index: Array
    ) -> Objective:
        """Return the loss of one member, given its slice of `get_member_arrays`."""
        dataset = self.dataset.restore_shared_arrays(member_arrays)
        factory = create_column_design if self.splits_designs else create_design_operator
        return likelihood.build_objective(dataset, factory)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InterleavedChunk:
    """Rows in buffers of a fixed shape, so that one program serves all row and member counts.

    Attributes:
        dataset: A stacked array has shape (..., row capacity, vector width), with its vectors one
            after another along the rows. A shared array has shape (row capacity, ...).
        term_arguments: Those of the members, which `dataset` leaves out.
        tile_stride: The number of tiles that each vector occupies. Padding rows have weight 0.
        tile_counts: For each vector, the number of tiles up to its last row of non-zero weight.
        block_counts: For each of the model's columns, the number of arrays in `dataset` that a
            tile joins. It is 1 unless the column is a `BlockDesign`.
    """

    dataset: Dataset
    term_arguments: TermArguments
    tile_stride: Array
    tile_counts: Array
    block_counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def get_member_arrays(self, vector_index: Array, width: int) -> Dataset:
        arrays = jax.tree.map(jnp.transpose, self.dataset.drop_shared_arrays())
        arguments = slice_vector(self.term_arguments, vector_index, width)
        return dataclasses.replace(arrays, term_arguments=arguments)

    def build_objective(
        self, likelihood: Likelihood, member_arrays: Dataset, vector_index: Array
    ) -> Objective:
        rows = Dataset(member_arrays.columns, member_arrays.weights)
        dataset = self.dataset.restore_shared_arrays(rows)
        dataset = dataclasses.replace(dataset, stacking=self.dataset.stacking)
        first_tile_index = vector_index * self.tile_stride
        return sum_objectives(
            _TileSum(
                likelihood,
                dataset,
                first_tile_index,
                self.tile_counts[vector_index],
                self.block_counts,
            ),
            *likelihood.build_penalty_objectives(member_arrays, create_inline_evaluator),
        )


@dataclasses.dataclass(frozen=True)
class _TileSum(CompositeObjective):
    """One member's loss as a loop over tiles. Its stacked arrays begin at `first_tile_index`."""

    likelihood: Likelihood
    dataset: Dataset
    first_tile_index: Array
    tile_count: Array
    block_counts: tuple[int, ...]

    def map_components[Result](
        self, function: Callable[..., Result], *arguments: Any
    ) -> Iterable[Result]:
        @jax.jit
        def evaluate_tile(index: Array) -> Result:
            tile = self.dataset.map_arrays(
                lambda array, is_stacked: slice_vector(
                    array, index + is_stacked * self.first_tile_index, _TILE_ROW_COUNT
                )
            )
            blocks = iter(tile.columns)
            columns = [
                concatenate_parts(list(itertools.islice(blocks, count)))
                for count in self.block_counts
            ]
            row_sum = self.likelihood.build_row_sum(Dataset(tuple(columns), tile.weights))
            return function(row_sum, *arguments)

        def add_tile(index: Array, total: Result) -> Result:
            return jax.tree.map(jnp.add, total, evaluate_tile(index))

        first_index = jnp.zeros_like(self.tile_count)
        zeros = jax.tree.map(jnp.zeros_like, evaluate_tile.eval_shape(first_index))
        return [jax.lax.fori_loop(first_index, self.tile_count, add_tile, zeros)]


def slice_vector[Tree](tree: Tree, index: Array, width: int) -> Tree:
    """Return the entries `index * width` to `(index + 1) * width` of each leaf, under a trace."""

    def slice_array(array: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(
            array, index * width, width, allow_negative_indices=False
        )

    return jax.tree.map(slice_array, tree)


def count_interleaved_rows(row_count: int) -> int:
    """Return the number of rows that one vector occupies in an `InterleavedChunk`."""
    return _TILE_ROW_COUNT * max(1, math.ceil(row_count / _TILE_ROW_COUNT))


def choose_row_capacity(row_count: int) -> int:
    """Return the shortest row axis that holds one vector."""
    return next(capacity for capacity in INTERLEAVED_ROW_CAPACITIES if capacity >= row_count)


def interleave_members(problem: Problem, member_indices: IntArray) -> InterleavedChunk:
    """Return the data of `member_indices`, whose length is a multiple of the vector width."""
    dataset, block_counts = split_block_designs(problem.dataset)
    dataset = problem.cast_dataset(dataset.select_members(member_indices))
    row_count = dataset.row_count
    padded_row_count = count_interleaved_rows(row_count)
    row_capacity = choose_row_capacity(row_count)
    width = INTERLEAVED_VECTOR_WIDTH
    vector_count = len(member_indices) // width

    def fill_buffer(array: Array, is_stacked: bool, fill_value: float | None = None) -> Array:
        row_shape = array.shape[1 + is_stacked :]
        if is_stacked:
            shape = (*row_shape[::-1], row_capacity, width)
            buffer = allocate_aligned(shape, array.dtype)
            rows = buffer.T[:, : vector_count * padded_row_count]
            rows = rows.reshape(width, vector_count, padded_row_count, *row_shape, copy=False)
            rows = rows.swapaxes(0, 1)
        else:
            buffer = allocate_aligned((row_capacity, *row_shape), array.dtype)
            rows = buffer[None, None, :padded_row_count]
        source = np.asarray(array).reshape(*rows.shape[:2], row_count, *row_shape)
        _copy_in_blocks(source, rows[:, :, :row_count])
        # Padding copies the first row, which is known to be in the support.
        rows[:, :, row_count:] = rows[:, :, :1] if fill_value is None else fill_value
        return buffer

    weights = np.ones(row_count, problem.dtype) if dataset.weights is None else dataset.weights
    weights = np.asarray(weights)
    buffers = Dataset(
        tuple(map(fill_buffer, dataset.columns, dataset.stacked_flags)),
        fill_buffer(weights, dataset.has_stacked_weights, 0),
        dataset.stacking,
    )
    weighted_mask = np.reshape(weights != 0, (-1, width if weights.ndim > 1 else 1, row_count)).any(
        1
    )
    last_row_indices = row_count - 1 - weighted_mask[:, ::-1].argmax(1)
    tile_counts = np.resize(last_row_indices // _TILE_ROW_COUNT + 1, INTERLEAVED_VECTOR_CAPACITY)
    tile_stride = padded_row_count // _TILE_ROW_COUNT
    capacity = INTERLEAVED_VECTOR_CAPACITY * width
    arguments = jax.tree.map(
        lambda array: repeat_entries(array, len(array), capacity), dataset.term_arguments
    )
    return InterleavedChunk(
        buffers, arguments, np.int32(tile_stride), tile_counts.astype(np.int32), block_counts
    )


def _copy_in_blocks(source: Array, target: Array) -> None:
    """Copy (vectors, members, rows, ...) to a `target` whose members are adjacent in memory.

    Each block passes through a cached buffer with one spare row. A direct copy is twice as slow if
    a member is large, or if its size is a power of two, which maps all members to one cache set.
    """
    vector_count, _, row_count, *_ = source.shape
    block_vector_count = max(1, _COPY_BLOCK_ROW_COUNT // row_count)
    for vector_index in range(0, vector_count, block_vector_count):
        vectors = slice(vector_index, vector_index + block_vector_count)
        for row_index in range(0, row_count, _COPY_BLOCK_ROW_COUNT):
            key = vectors, slice(None), slice(row_index, row_index + _COPY_BLOCK_ROW_COUNT)
            block = source[key]
            padded_shape = (*block.shape[:2], block.shape[2] + 1, *block.shape[3:])
            buffer = np.empty(padded_shape, block.dtype)[:, :, :-1]
            buffer[...] = block
            target[key] = buffer
