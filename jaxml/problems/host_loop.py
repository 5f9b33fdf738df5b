"""The solver loop in NumPy, which calls compiled code only for the density's derivatives."""

from collections.abc import Callable

import jax
import numpy as np

from jaxml.data.dataset import MemberSelection
from jaxml.runtime import progress
from jaxml.runtime.arrays import assign_leaves, take_leaves
from jaxml.solvers.control_flow import select_tree
from jaxml.solvers.loop import (
    SolverContext,
    SolverResult,
    SolverState,
    finalise_result,
    init_state,
    take_step,
)


def run_host_loop(
    create_context: Callable[[MemberSelection], SolverContext],
    selection: MemberSelection,
    observe_state: Callable[[MemberSelection, SolverState], bool] | None = None,
    state: SolverState | None = None,
) -> SolverResult:
    """Step some members until all are done.

    Args:
        create_context: Returns the context for `selection`, or for a subset of it.
        selection: Indices that identify the members to both callbacks.
        observe_state: Called after each step. It returns True to stop the loop.
        state: The state to resume from, in place of the initial state.
    """
    context = create_context(selection)
    state = state or init_state(context)
    with progress.ProgressBar(None, "steps") as progress_bar:
        while True:
            done_mask = state.is_done
            next_state = take_step(context, state)
            state = select_tree(done_mask, state, next_state) if done_mask.any() else next_state
            progress_bar.add_completed()
            if (observe_state and observe_state(selection, state)) or state.is_done.all():
                return finalise_result(context, state)
            if 2 * state.is_done.sum() >= state.is_done.size:
                break

    # Half of the members are done, so the others continue in a smaller batch.
    result = jax.tree.map(np.array, finalise_result(context, state))
    active_indices = np.flatnonzero(~state.is_done)
    active_selection = np.asarray(selection)[active_indices]
    active_state = take_leaves(state, active_indices)
    active_result = run_host_loop(create_context, active_selection, observe_state, active_state)
    assign_leaves(result, active_indices, active_result)
    return result
