"""Solving a batch one block of members at a time, so that memory does not grow with its data."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxml.data.readers import BatchReader
from jaxml.estimation.checkpoint import Checkpoint
from jaxml.estimation.member_results import MemberResults, align_result_shapes
from jaxml.estimation.options import FitPlan
from jaxml.problems.partitions import DataPartition
from jaxml.problems.solution import allocate_null_basis
from jaxml.runtime import progress
from jaxml.runtime.arrays import Array, take_leaves

type BlockSolver = Callable[[FitPlan, DataPartition], MemberResults]

_BLOCK_ELEMENT_COUNT = 1 << 24
_MAX_BLOCK_MEMBER_COUNT = 1 << 17

_BLOCK_GRANULARITY = 256
"""A block of a multiple of this many members fills the vectors of a few threads."""


def solve_in_blocks(
    plan: FitPlan, partition: DataPartition, solve_block: BlockSolver
) -> MemberResults:
    """Read and solve each block of a partition that has a reader.

    If the plan's devices belong to several processes, each solves its own range of the members on
    its own devices, and all of them get every result.
    """
    member_count = len(partition.member_indices)
    placement = plan.spec.placement
    local_devices = tuple(
        device for device in placement.devices if device.process_index == jax.process_index()
    )
    if local_devices == placement.devices:
        return _solve_range(plan, partition, solve_block, range(member_count))
    if len({device.process_index for device in placement.devices}) < jax.process_count():
        raise ValueError("devices must belong to one process or to all of them")
    if plan.should_record_trajectory:
        raise ValueError("trace=True does not apply to lazy arrays across processes")

    range_size = math.ceil(member_count / jax.process_count())
    # A process without members of its own solves the last one, so that it has a result's shape.
    start_index = min(range_size * jax.process_index(), member_count - 1)
    members = range(start_index, min(start_index + range_size, member_count))
    local_plan = plan.replace_placement(dataclasses.replace(placement, devices=local_devices))
    results = _solve_range(local_plan, partition, solve_block, members)
    return take_leaves(_gather_results(results, range_size), slice(member_count))


def _solve_range(
    plan: FitPlan, partition: DataPartition, solve_block: BlockSolver, members: range
) -> MemberResults:
    reader = partition.reader
    assert reader is not None
    block_size = _choose_block_size(reader)
    checkpoint = None
    if plan.checkpoint_directory is not None:
        checkpoint = Checkpoint.open(plan.checkpoint_directory, plan, partition, block_size)
        block_size = checkpoint.block_size

    def solve_members(start_index: int) -> MemberResults:
        selection = slice(start_index, min(start_index + block_size, members.stop))
        stacked_values = reader.read_sources(selection)
        block = partition.create_block(selection, reader.build_dataset(stacked_values))
        if checkpoint is None:
            return solve_block(plan, block)
        return checkpoint.load_or_solve(block, stacked_values, lambda: solve_block(plan, block))

    start_indices = members[::block_size]
    results = map(solve_members, start_indices)
    return _concatenate_results(
        list(progress.iter_with_progress(results, len(start_indices), "blocks"))
    )


def _choose_block_size(reader: BatchReader) -> int:
    element_count = sum(
        math.prod(source.values.shape[1:]) for source in reader.sources if source.is_stacked
    )
    if reader.drops_missing:
        # Each member then has weights of its own.
        element_count += reader.create_lazy_dataset().row_count
    size = min(max(1, _BLOCK_ELEMENT_COUNT // max(1, element_count)), _MAX_BLOCK_MEMBER_COUNT)
    return (
        size if size < _BLOCK_GRANULARITY else _BLOCK_GRANULARITY * round(size / _BLOCK_GRANULARITY)
    )


def _concatenate_results(results: Sequence[MemberResults]) -> MemberResults:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *align_result_shapes(results))


def _gather_results(results: MemberResults, range_size: int) -> MemberResults:
    """Return the results of all processes in order, each padded to `range_size` members."""
    from jax.experimental import multihost_utils

    def pad_members(array: Array) -> Array:
        return array[np.arange(range_size) % len(array)]

    results = results._replace(solution=allocate_null_basis(results.solution))
    gathered = multihost_utils.process_allgather(jax.tree.map(pad_members, results), tiled=True)
    return jax.tree.map(np.array, gathered)
