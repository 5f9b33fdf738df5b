"""`run_solver`: the solver loop for some members of a problem, on the host or compiled."""

from collections.abc import Callable

import numpy as np

from jaxml.data.dataset import MemberSelection
from jaxml.objectives.interface import Objective, sum_objectives
from jaxml.problems import compiled_loop
from jaxml.problems.batch_rounds import solve_in_rounds
from jaxml.problems.context import broadcast_options, create_host_context
from jaxml.problems.host_loop import run_host_loop
from jaxml.problems.loop_choice import Loop, choose_loop
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import IntArray, take_leaves
from jaxml.solvers.loop import SolverContext, SolverOptions, SolverResult, SolverState, StepRule
from jaxml.solvers.monitor import SolverMonitor
from jaxml.solvers.newton import NEWTON_STEP_RULE


def run_solver(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    step_rule: StepRule = NEWTON_STEP_RULE,
    *,
    needs_factor: bool = False,
    monitor: SolverMonitor | None = None,
    create_extra_term: Callable[[MemberSelection], Objective] | None = None,
    is_initial: bool = False,
) -> SolverResult:
    """Minimise the smooth loss of each member. The execution path does not change the result.

    Args:
        needs_factor: Whether the result needs its `covariance_factor`, which is otherwise empty.
        monitor: Receives every step.
        create_extra_term: Returns a term to add to the loss, given indices into `member_indices`.
        is_initial: Whether this is a fit's main solve, rather than one for diagnosis or inference.
    """
    if needs_factor and not step_rule.uses_hessian:
        raise ValueError("needs_factor=True requires a step rule that uses the Hessian")
    if options.basis is not None and not problem.has_dense_hessian:
        raise ValueError("options.basis requires a problem with a dense Hessian")
    count = len(member_indices)
    options = broadcast_options(options, (count,), problem.dtype)

    def trim_result(result: SolverResult) -> SolverResult:
        return result if needs_factor else result.drop_factor()

    def create_chunk_context(chunk: MemberSelection) -> SolverContext:
        selection = member_indices[chunk]
        objective = problem.create_objective(selection)
        if create_extra_term:
            objective = sum_objectives(objective, create_extra_term(chunk))
        chunk_options = take_leaves(options, chunk)
        return create_host_context(problem, selection, objective, chunk_options, step_rule)

    def observe_state(chunk: MemberSelection, state: SolverState) -> bool:
        return monitor is not None and _notify_monitor(
            monitor, problem, member_indices[chunk], state
        )

    def solve_on_host(chunk: MemberSelection) -> SolverResult:
        return trim_result(run_host_loop(create_chunk_context, chunk, observe_state))

    def solve_compiled(index: int) -> SolverResult:
        member_options = take_leaves(options, index)
        return trim_result(
            compiled_loop.run_compiled_loop(
                problem, member_indices[index], member_options, step_rule
            )
        )

    if monitor is not None or create_extra_term is not None:
        return problem.map_chunks(solve_on_host, count)
    loop = choose_loop(problem, options, step_rule, is_initial)
    if loop is Loop.HOST:
        return problem.map_chunks(solve_on_host, count)
    if loop is Loop.COMPILED:
        return problem.map_chunks(solve_compiled, count, 1)
    return solve_in_rounds(problem, member_indices, options, step_rule, loop, needs_factor)


def _notify_monitor(
    monitor: SolverMonitor, problem: Problem, selection: MemberSelection, state: SolverState
) -> bool:
    """Record the best iterate, and return whether the user's callback asks to stop."""
    iterate = state.best_iterate
    gradient_norm = np.linalg.norm(iterate.gradient, axis=-1) / problem.total_weights[selection]
    return monitor.record_and_run_callback(
        selection, state.step_count, iterate.loss, gradient_norm, iterate.position
    )
