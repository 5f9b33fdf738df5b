"""Solving a batch in rounds of `run_batched_loop`, so that slow members do not delay the others.

In each round, a vector of members stops once most of them are done. The unfinished members are then
packed into new vectors, and continue from their states.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxml.problems import chunk_data
from jaxml.problems.batched_loop import LoopControl, LoopShape, run_batched_loop
from jaxml.problems.chunk_data import InterleavedChunk, StackedChunk
from jaxml.problems.context import create_context
from jaxml.problems.problem import Problem
from jaxml.runtime import chunks, compilation
from jaxml.runtime.arrays import (
    FloatArray,
    IntArray,
    allocate_aligned,
    assign_leaves,
    repeat_entries,
    take_leaves,
)
from jaxml.solvers.loop import SolverOptions, SolverResult, StepRule, init_state

_MAX_UNFINISHED_FRACTION = 0.25

_ACCELERATOR_EXTRA_STEP_COUNT = 4
"""On an accelerator, these steps cost less than transferring the members that they finish."""

_MIN_ACCELERATOR_WIDTH = 4096
"""Fewer members leave most of an accelerator idle, so a narrower program would be no faster."""

_MAX_INTERLEAVED_PARAMETER_COUNT = 16
_MAX_INTERLEAVED_ROW_SIZE = 64
"""With more parameters, or more values in a row, each member's own matrix products are faster."""

_MAX_INTERLEAVED_ELEMENT_COUNT = 1 << 17
"""The size of one member at which each thread's vector takes 64 MiB."""

_MAX_UNROLLED_PARAMETER_COUNT = 8
"""With more parameters, the entries of a Hessian do not fit in a GPU's registers."""


def choose_loop_shape(problem: Problem, member_count: int) -> LoopShape | None:
    """Return the program for `member_count` members, or None if they cannot be vectorised."""
    if member_count >= chunks.MIN_VECTORISED_MEMBER_COUNT and _should_interleave(problem):
        width = chunk_data.INTERLEAVED_VECTOR_WIDTH
        return LoopShape(width, chunk_data.INTERLEAVED_VECTOR_CAPACITY, is_interleaved=True)
    width, capacity = problem.choose_batch_shape(member_count)
    is_small = problem.likelihood.layout.size <= _MAX_UNROLLED_PARAMETER_COUNT
    is_unrolled = is_small and not problem.placement.is_cpu
    return LoopShape(width, capacity, is_unrolled=is_unrolled) if width > 1 else None


def solve_in_rounds(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    step_rule: StepRule,
    shape: LoopShape,
    needs_factor: bool,
) -> SolverResult:
    """Solve the members to completion."""
    arguments = None, step_rule, shape, needs_factor
    if not (shape.is_interleaved and problem.dataset.has_stacked_weights):
        return _solve_remaining(problem, member_indices, options, *arguments)
    # A vector skips the padding rows that all of its members have, so groups go by size.
    order = np.argsort(problem.total_weights[member_indices], stable=True)
    member_indices, options = take_leaves((member_indices, options), order)
    result = _solve_remaining(problem, member_indices, options, *arguments)
    return take_leaves(result, np.argsort(order))


def _solve_remaining(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    states: FloatArray | None,
    step_rule: StepRule,
    shape: LoopShape,
    needs_factor: bool,
) -> SolverResult:
    """Run rounds until all members are done.

    A recursive closure would be a reference cycle, which keeps each block's data in memory.
    """
    result, states = _run_round(
        problem, member_indices, options, states, step_rule, shape, needs_factor
    )
    indices = np.flatnonzero(~result.is_done)
    if len(indices):
        # Members with similar decrements need similar numbers of steps.
        order = np.argsort(result.decrement[indices])
        member_indices, options = take_leaves((member_indices, options), indices[order])
        shape = _choose_next_shape(problem, shape, len(indices))
        remaining_result = _solve_remaining(
            problem, member_indices, options, states[order], step_rule, shape, needs_factor
        )
        assign_leaves(result, indices[order], remaining_result)
    return result


def _run_round(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    states: FloatArray | None,
    step_rule: StepRule,
    shape: LoopShape,
    needs_factor: bool,
) -> tuple[SolverResult, FloatArray]:
    """Return each member's result so far, and the states of the unfinished members in order."""
    placement = problem.placement
    likelihood = placement.put_on_devices(problem.likelihood, False)
    compiler_options = _choose_compiler_options(problem, shape)
    last_round_size = shape.vector_width if placement.is_cpu else _MIN_ACCELERATOR_WIDTH
    is_last_round = len(member_indices) <= last_round_size
    max_unfinished_count = 0 if is_last_round else _MAX_UNFINISHED_FRACTION * shape.vector_width
    unused_states = None
    if states is None and placement.is_cpu:
        # With an argument of the same shape, the later rounds use the same program.
        state_size = _count_state_values(problem, take_leaves(options, 0), step_rule)
        unused_states = allocate_aligned((shape.member_capacity, state_size), problem.dtype)
    unfinished_states = {}

    def solve_chunk(chunk: slice) -> SolverResult:
        indices = member_indices[chunk]
        vector_count = math.ceil(len(indices) / shape.vector_width)

        def pad_members(array: FloatArray) -> FloatArray:
            return repeat_entries(array, vector_count * shape.vector_width, shape.member_capacity)

        total_weights = problem.total_weights[indices].astype(problem.dtype, copy=False)
        inputs = jax.tree.map(pad_members, (take_leaves(options, chunk), total_weights))
        chunk_states = unused_states if states is None else pad_members(states[chunk])
        result, next_states = placement.call_compiled(
            run_batched_loop,
            (step_rule, shape),
            likelihood,
            _load_chunk(problem, indices, shape, step_rule),
            *placement.put_on_devices((*inputs, chunk_states), True),
            LoopControl(
                vector_count=np.int32(vector_count),
                max_unfinished_count=np.int32(max_unfinished_count),
                extra_step_count=np.int32(0 if placement.is_cpu else _ACCELERATOR_EXTRA_STEP_COUNT),
                is_resumed=np.bool(states is not None),
            ),
            compiler_options=compiler_options,
        )
        result = take_leaves(jax.tree.map(placement.fetch_to_host, result), slice(len(indices)))
        if len(unfinished_indices := np.flatnonzero(~result.is_done)):
            unfinished_states[chunk.start] = placement.fetch_to_host(next_states)[
                unfinished_indices
            ]
        return result if needs_factor else result.drop_factor()

    chunk_size = _choose_chunk_size(problem, shape, len(member_indices))
    result = chunks.concatenate_chunks(placement, solve_chunk, len(member_indices), chunk_size)
    ordered_states = [unfinished_states[start] for start in sorted(unfinished_states)]
    return result, np.concatenate(ordered_states or [np.empty(0)])


def _choose_compiler_options(problem: Problem, shape: LoopShape) -> compilation.CompilerOptions:
    if not shape.is_interleaved:
        return compilation.SERIAL_COMPILER_OPTIONS
    if problem.likelihood.predictors:
        return compilation.SMALL_KERNEL_COMPILER_OPTIONS
    # The long expressions in a curve's Hessian run up to 15% faster with less optimisation.
    return (*compilation.SMALL_KERNEL_COMPILER_OPTIONS, ("xla_backend_optimization_level", 1))


def _count_state_values(problem: Problem, options: SolverOptions, step_rule: StepRule) -> int:
    """Return the size of one member's packed state, which does not depend on its objective."""
    no_objective: Any = None
    context = create_context(problem.likelihood, no_objective, options, 1.0, step_rule)
    return sum(map(np.size, jax.tree.leaves(init_state(context))))


def _choose_next_shape(problem: Problem, shape: LoopShape, member_count: int) -> LoopShape:
    """One CPU runs only the vectors that are in use. Other devices need a narrower program."""
    if problem.placement.is_single_cpu:
        return shape
    narrow_shape = choose_loop_shape(problem, max(member_count, _MIN_ACCELERATOR_WIDTH))
    return min(shape, narrow_shape or shape)


def _choose_chunk_size(problem: Problem, shape: LoopShape, member_count: int) -> int:
    """Return a whole number of vectors, with which the threads get about equal work."""
    max_vector_count = shape.vector_capacity
    if shape.is_interleaved:
        row_count = chunk_data.count_interleaved_rows(problem.dataset.row_count)
        max_vector_count = min(
            max_vector_count, chunk_data.choose_row_capacity(row_count) // row_count
        )
    vector_count = math.ceil(member_count / shape.vector_width)
    thread_count = problem.placement.thread_count
    chunk_count = thread_count * math.ceil(vector_count / max_vector_count / thread_count)
    return shape.vector_width * math.ceil(vector_count / chunk_count)


def _load_chunk(
    problem: Problem, member_indices: IntArray, shape: LoopShape, step_rule: StepRule
) -> StackedChunk | InterleavedChunk:
    """Return the members' data, padded with repeats of themselves."""
    placement = problem.placement
    if shape.is_interleaved:
        vector_count = math.ceil(len(member_indices) / shape.vector_width)
        padded_indices = np.resize(member_indices, vector_count * shape.vector_width)
        chunk = chunk_data.interleave_members(problem, padded_indices)
        return placement.put_on_devices(chunk, False)
    dataset = problem.select_members(np.resize(member_indices, shape.member_capacity))
    predictors = problem.likelihood.predictors
    has_columns = all(dataset.member_shapes[predictor.design_index][1] for predictor in predictors)
    splits_designs = shape.is_unrolled and step_rule.uses_hessian and has_columns
    return StackedChunk(dataset.map_arrays(placement.put_on_devices), splits_designs)


def _should_interleave(problem: Problem) -> bool:
    likelihood = problem.likelihood
    row_count = problem.dataset.row_count
    row_size = sum(math.prod(shape[1:]) for shape in problem.dataset.member_shapes)
    return (
        problem.placement.is_single_cpu
        and likelihood.density.is_row_wise
        and likelihood.correction is None
        and likelihood.layout.size <= _MAX_INTERLEAVED_PARAMETER_COUNT
        and row_size <= _MAX_INTERLEAVED_ROW_SIZE
        and 0 < row_count <= chunk_data.INTERLEAVED_ROW_CAPACITIES[-1]
        and row_count * row_size <= _MAX_INTERLEAVED_ELEMENT_COUNT
    )
