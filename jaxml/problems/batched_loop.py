"""The solver loop for a chunk of members, as one program to compile."""

import dataclasses
from typing import NamedTuple

import jax

from jaxml.data.dataset import Dataset
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems.chunk_data import InterleavedChunk, StackedChunk, slice_vector
from jaxml.problems.context import create_context
from jaxml.runtime.arrays import Array
from jaxml.runtime.column_major import evaluate_column_major
from jaxml.runtime.packing import pack_tree
from jaxml.solvers.control_flow import map_first_entries, select_tree
from jaxml.solvers.loop import (
    SolverContext,
    SolverOptions,
    SolverResult,
    SolverState,
    StepRule,
    finalise_result,
    init_state,
    take_step,
)

_MEMBER_AXIS = "members"


class LoopShape(NamedTuple):
    """The form of a batched program.

    Attributes:
        vector_width: The number of members that step together.
        vector_capacity: The largest number of vectors that one call solves in sequence.
        is_interleaved: Whether the data are an `InterleavedChunk`, and every array is column-major.
        is_unrolled: Whether loops over the parameters are written out, so that a GPU fuses them.
    """

    vector_width: int
    vector_capacity: int
    is_interleaved: bool = False
    is_unrolled: bool = False

    @property
    def member_capacity(self) -> int:
        return self.vector_width * self.vector_capacity


class LoopControl(NamedTuple):
    """The scalar arguments of one call.

    Attributes:
        vector_count: The number of vectors to solve. The others are padding.
        max_unfinished_count: A vector stops once at most this many of its members are unfinished,
        extra_step_count: and it has taken this many further steps.
        is_resumed: Whether the members continue from the given states.
    """

    vector_count: Array
    max_unfinished_count: Array
    extra_step_count: Array
    is_resumed: Array


def run_batched_loop(
    step_rule: StepRule,
    shape: LoopShape,
    likelihood: Likelihood,
    chunk: StackedChunk | InterleavedChunk,
    options: SolverOptions,
    total_weights: Array,
    states: Array | None,
    control: LoopControl,
) -> tuple[SolverResult, Array]:
    """Return each member's result, and its packed `SolverState` for a later call's `states`."""
    width = shape.vector_width

    def solve_vector(index: Array) -> tuple[SolverResult, Array]:
        def solve_member(
            member_arrays: Dataset,
            options: SolverOptions,
            total_weight: Array,
            state_values: Array | None,
        ) -> tuple[SolverResult, Array]:
            objective = chunk.build_objective(likelihood, member_arrays, index)
            context = create_context(
                likelihood, objective, options, total_weight, step_rule, shape.is_unrolled
            )
            return _solve_member(context, state_values, control)

        def solve_members() -> tuple[SolverResult, Array]:
            return jax.vmap(solve_member, axis_name=_MEMBER_AXIS)(*arguments)

        member_arrays = chunk.get_member_arrays(index, width)
        arguments = member_arrays, *slice_vector((options, total_weights, states), index, width)
        if shape.is_interleaved:
            return evaluate_column_major(solve_members, width)
        return solve_members()

    if shape.vector_capacity == 1:
        return solve_vector(0)
    outputs = map_first_entries(solve_vector, control.vector_count, shape.vector_capacity)
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), outputs)


def _solve_member(
    context: SolverContext, state_values: Array | None, control: LoopControl
) -> tuple[SolverResult, Array]:
    """Step one member under `vmap`, until few of its vector's members are unfinished."""
    dtype = context.total_weight.dtype
    state = init_state(context)
    if state_values is not None:
        stored_state = dataclasses.replace(pack_tree(state, (), dtype), values=state_values)
        state = select_tree(control.is_resumed, stored_state.unpack_tree(), state)

    def count_unfinished(state: SolverState) -> Array:
        return jax.lax.psum(1 * ~state.is_done, _MEMBER_AXIS)

    def should_continue(carry: tuple[SolverState, Array]) -> Array:
        state, extra_step_count = carry
        return (count_unfinished(state) > 0) & (extra_step_count >= 0)

    def take_masked_step(carry: tuple[SolverState, Array]) -> tuple[SolverState, Array]:
        state, extra_step_count = carry
        state = select_tree(state.is_done, state, take_step(context, state))
        return state, extra_step_count - (count_unfinished(state) <= control.max_unfinished_count)

    initial_carry = state, control.extra_step_count
    state, _ = jax.lax.while_loop(should_continue, take_masked_step, initial_carry)
    return finalise_result(context, state), pack_tree(state, (), dtype).values
