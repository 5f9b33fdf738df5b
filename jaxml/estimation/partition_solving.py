"""Solving each partition of a fit, and merging the solutions into one `FitState`."""

__lazy_modules__ = ["jaxml.estimation.blocks", "jaxml.estimation.restricted"]

from collections.abc import Sequence

from jaxml.estimation.blocks import solve_in_blocks
from jaxml.estimation.member_results import MemberResults, create_fit_state, summarise_solution
from jaxml.estimation.options import FitPlan
from jaxml.estimation.restricted import restrict_results
from jaxml.inference.empty_classes import resolve_empty_classes
from jaxml.inference.fit_state import FitState
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.problems.partitions import DataPartition
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.solvers.monitor import SolverMonitor


def solve_partitions(plan: FitPlan, partitions: Sequence[DataPartition]) -> FitState:
    """Build each partition's problem, maximise it, and merge the results."""
    monitor = plan.create_monitor()

    def solve_problem(plan: FitPlan, partition: DataPartition, problem: Problem) -> MemberResults:
        solution = _solve_partition(plan, partition, problem, monitor)
        results = summarise_solution(plan, problem, solution)
        if plan.spec.is_restricted:
            return restrict_results(plan, partition, problem, results)
        return results

    def solve_block(plan: FitPlan, block: DataPartition) -> MemberResults:
        return solve_problem(plan, block, block.build_problem(plan.spec))

    if partitions[0].reader is not None:
        results = [solve_in_blocks(plan, partition, solve_block) for partition in partitions]
        return create_fit_state(plan, partitions, None, results, monitor)
    problems = [partition.build_problem(plan.spec) for partition in partitions]
    results = [solve_problem(plan, *pair) for pair in zip(partitions, problems, strict=True)]
    return create_fit_state(plan, partitions, problems, results, monitor)


def merge_solutions(
    plan: FitPlan,
    partitions: Sequence[DataPartition],
    problems: Sequence[Problem],
    solutions: Sequence[Solution],
    monitor: SolverMonitor | None = None,
) -> FitState:
    """Return the state of the whole fit, given one problem and one solution for each partition."""
    results = [summarise_solution(plan, *pair) for pair in zip(problems, solutions, strict=True)]
    return create_fit_state(plan, partitions, problems, results, monitor)


def _solve_partition(
    plan: FitPlan, partition: DataPartition, problem: Problem, monitor: SolverMonitor | None
) -> Solution:
    options = plan.solver_options
    if options.initial_position.ndim > 1:
        position = options.initial_position[partition.member_indices]
        options = options._replace(initial_position=position)
    if monitor is not None:
        monitor.set_partition(partition.member_indices)
    strategy = plan.strategy.select_members(partition.member_indices)._replace(monitor=monitor)
    solution = maximise_likelihood(problem, problem.member_indices, options, strategy)
    if strategy.training is not None:
        return solution
    return resolve_empty_classes(
        plan.spec,
        problem,
        problem.member_indices,
        options.fixed_mask,
        solution,
        partition.get_member_dataset,
    )
