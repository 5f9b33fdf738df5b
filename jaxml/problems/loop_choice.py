"""Which of the three forms of the solver loop runs some members, from estimated costs."""

import enum
import math

import numpy as np

from jaxml.problems.batch_rounds import choose_loop_shape
from jaxml.problems.batched_loop import LoopShape
from jaxml.problems.problem import Problem
from jaxml.runtime import chunks
from jaxml.solvers.loop import SolverOptions, StepRule

_TYPICAL_STEP_COUNT = 5

_HOST_STEP_SECONDS = 2e-4
"""The host's overhead for one solver step, beyond its arithmetic."""

_BATCHED_SPEEDUP = 2.5
"""How many times faster than the host a batched loop steps one member."""

_MAX_SEQUENTIAL_MEMBER_COUNT = 4
"""Up to this many compiled solves in sequence are faster than one batched solve on the host."""


class Loop(enum.Enum):
    """The loops that have no `LoopShape`."""

    HOST = enum.auto()
    COMPILED = enum.auto()  # one member at a time


def choose_loop(
    problem: Problem, options: SolverOptions, step_rule: StepRule, is_initial: bool
) -> Loop | LoopShape:
    """Return the loop for the members in `options`. `is_initial` marks a fit's main solve."""
    placement = problem.placement
    if not (problem.is_vectorisable and problem.has_dense_hessian):
        return Loop.HOST
    if problem.dataset.has_sparse_column:
        return Loop.HOST
    member_count = len(options.initial_position)
    if placement.device_count > 1 and (shape := choose_loop_shape(problem, member_count)):
        return shape
    # A compiled loop cannot show progress or be interrupted, so it is for short solves only.
    if problem.element_count > 4 * placement.chunk_element_count:
        return Loop.HOST

    step_count = min(
        _TYPICAL_STEP_COUNT if step_rule.uses_hessian else np.inf, options.max_steps[0]
    )

    def should_compile(shape: LoopShape | None, member_count: int) -> bool:
        saved_seconds = step_count * _estimate_host_step_seconds(problem, member_count)
        task_key = step_rule, options.basis is None, shape
        return problem.should_compile(task_key, saved_seconds, may_recur=is_initial)

    # A batch's program also solves its unfinished members and its refits, so it is chosen for all.
    sharing_count = member_count
    if options.basis is None and placement.is_single_cpu:
        sharing_count = max(member_count, placement.batch_member_count)
    if shape := choose_loop_shape(problem, sharing_count):
        is_faster = not placement.is_cpu or _is_batched_loop_faster(problem, shape, member_count)
        return shape if is_faster and should_compile(shape, sharing_count) else Loop.HOST
    if _MAX_SEQUENTIAL_MEMBER_COUNT < member_count < chunks.MIN_VECTORISED_MEMBER_COUNT:
        return Loop.HOST
    return Loop.COMPILED if should_compile(None, member_count) else Loop.HOST


def _estimate_host_step_seconds(problem: Problem, member_count: int) -> float:
    return _HOST_STEP_SECONDS + member_count * problem.pass_seconds


def _is_batched_loop_faster(problem: Problem, shape: LoopShape, member_count: int) -> bool:
    """A few large members do not fill a vector, and step faster on the host."""
    padded_count = shape.vector_width * math.ceil(member_count / shape.vector_width)
    batched_seconds = padded_count * problem.pass_seconds / _BATCHED_SPEEDUP
    return batched_seconds < _estimate_host_step_seconds(problem, member_count)
