"""The whole solver loop for one member, as one compiled program or under the caller's trace."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems.context import create_context
from jaxml.problems.problem import Problem
from jaxml.runtime import compilation
from jaxml.runtime.arrays import compute_padded_row_count, pad_rows
from jaxml.runtime.packing import PackedTree, pack_tree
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


def run_compiled_loop(
    problem: Problem, member_index: int, options: SolverOptions, step_rule: StepRule
) -> SolverResult:
    """Solve one member in a single call, and return the result in NumPy."""
    placement = problem.placement
    dataset = problem.select_members(member_index)
    if problem.likelihood.density.is_row_wise:
        dataset = _pad_dataset(dataset, problem.dtype)
    total_weight = problem.total_weights[member_index].astype(problem.dtype)
    inputs = placement.put_on_local_device(pack_tree((options, total_weight), (), problem.dtype))
    packed_result = compilation.call_compiled(
        _run_single_loop,
        (step_rule,),
        problem.likelihood,
        dataset,
        inputs,
        compiler_options=compilation.SMALL_KERNEL_COMPILER_OPTIONS,
    )
    return jax.tree.map(placement.fetch_to_host, packed_result).unpack_tree()


def run_traced_loop[Record](
    context: SolverContext,
    record: Record,
    update_record: Callable[[Record, SolverState], Record],
) -> tuple[SolverResult, Record]:
    """Solve one member under a trace. `update_record` folds each state into the pytree `record`."""

    def take_recorded_step(carry: tuple[SolverState, Record]) -> tuple[SolverState, Record]:
        state = take_step(context, carry[0])
        return state, update_record(carry[1], state)

    state, record = jax.lax.while_loop(
        lambda carry: ~carry[0].is_done, take_recorded_step, (init_state(context), record)
    )
    return finalise_result(context, state), record


def solve_traced(context: SolverContext) -> SolverResult:
    """Solve one member under a trace."""
    return run_traced_loop(context, None, lambda *_: None)[0]


def _run_single_loop(
    step_rule: StepRule, likelihood: Likelihood, dataset: Dataset, inputs: PackedTree
) -> PackedTree:
    options, total_weight = inputs.unpack_tree()
    objective = likelihood.build_objective(dataset)
    result = solve_traced(create_context(likelihood, objective, options, total_weight, step_rule))
    return pack_tree(result, (), result.loss.dtype)


def _pad_dataset(dataset: Dataset, dtype: Any) -> Dataset:
    """Pad to one of a few row counts, so that data sets of similar size share a program."""
    weights = np.zeros(compute_padded_row_count(dataset.row_count), dtype)
    weights[: dataset.row_count] = 1 if dataset.weights is None else dataset.weights
    columns = tuple(pad_rows(column, len(weights)) for column in dataset.columns)
    return dataclasses.replace(dataset, columns=columns, weights=weights)
