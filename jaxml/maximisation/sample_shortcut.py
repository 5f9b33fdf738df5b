"""A faster path for streamed data: solve a sample first, and finish on all rows.

The last steps, the certification and the covariance always use all rows.
"""

import dataclasses

import jax
import numpy as np

from jaxml.objectives.interface import Derivatives, Objective
from jaxml.problems.context import broadcast_options, create_host_context
from jaxml.problems.host_loop import run_host_loop
from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, FloatArray, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import (
    DEFAULT_MAX_STEPS,
    SolverContext,
    SolverOptions,
    SolverResult,
    init_state_from_pilot,
)
from jaxml.solvers.newton import NEWTON_STEP_RULE

_MAX_GRADIENT_STEPS = 8

_MAX_CHEAP_HESSIAN_SIZE = 3
"""With at most this many parameters, a Hessian costs little more than a gradient."""

_MIN_ROWS_PER_PARAMETER = 25
"""With fewer rows, the sample's Hessian approximates that of all rows too poorly."""


def solve_from_sample(problem: Problem, options: SolverOptions) -> SolverResult | None:
    """Return the result for the problem's one member, or None if the shortcut does not apply."""
    if not _is_applicable(problem, options):
        return None
    options = options._replace(
        initial_position=options.initial_position[0],
        curvature_tolerance=tolerances.LOOSE_CURVATURE_RTOL,
    )
    # The sample's estimates are many standard errors from the answer, so a loose solve will do.
    pilot_options = options._replace(max_steps=100, decrement_tolerance=30)
    pilot = run_solver(
        problem.pilot_problem, problem.member_indices, pilot_options, needs_factor=True
    )
    pilot = take_leaves(pilot, 0)
    if not pilot.is_certified:
        return None

    with np.errstate(all="ignore"):
        if len(pilot.position) > _MAX_CHEAP_HESSIAN_SIZE:
            pilot = _refine_with_gradients(problem, options, pilot)
        context = _create_newton_context(problem, problem.create_objective(0), options)
        result = run_host_loop(lambda _: context, 0, state=init_state_from_pilot(context, pilot))
    if not np.isfinite(result.loss) or _has_left_basin(problem, options.initial_position, result):
        return None
    result = result._replace(step_count=pilot.step_count + result.step_count + 1)
    return jax.tree.map(lambda array: np.array(array)[None], result)


def _is_applicable(problem: Problem, options: SolverOptions) -> bool:
    sample = problem.pilot_problem
    if sample is problem or options.max_steps != DEFAULT_MAX_STEPS or not problem.has_dense_hessian:
        return False
    likelihood = problem.likelihood
    size = likelihood.layout.size
    # The start of a small family is as accurate as a fit to the sample.
    if likelihood.initialiser and not likelihood.predictors and size <= _MAX_CHEAP_HESSIAN_SIZE:
        return False
    return sample.dataset.row_count >= _MIN_ROWS_PER_PARAMETER * size


def _has_left_basin(problem: Problem, initial_position: FloatArray, result: SolverResult) -> bool:
    """Return whether the sample, which may lack a maximum, led to a loss above the initial one."""
    if any(predictor.has_canonical_link for predictor in problem.likelihood.predictors):
        return False
    initial_loss = problem.compute_loss(problem.member_indices, initial_position[None])[0]
    return bool(initial_loss < result.loss - tolerances.EQUAL_MAXIMA_TOLERANCE)


def _refine_with_gradients(
    problem: Problem, options: SolverOptions, pilot: SolverResult
) -> SolverResult:
    """Continue from `pilot` with its Hessian, so that each pass over the rows is a gradient."""
    inverse_factor = np.linalg.inv(pilot.covariance_factor)
    hessian = inverse_factor.T @ inverse_factor
    # Each pass divides the decrement by about 1,000, and the last step needs no evaluation.
    target = tolerances.compute_target_decrement(problem.total_weights[0], problem.dtype)
    options = options._replace(
        initial_position=pilot.position,
        max_steps=_MAX_GRADIENT_STEPS,
        decrement_tolerance=500 * target,
    )
    objective = _FixedHessianObjective(problem.create_objective(0), hessian)
    context = _create_newton_context(problem, objective, options)
    result = run_host_loop(lambda _: context, 0)
    return result._replace(step_count=pilot.step_count + result.step_count)


def _create_newton_context(
    problem: Problem, objective: Objective, options: SolverOptions
) -> SolverContext:
    options = broadcast_options(options, (), problem.dtype)
    return create_host_context(problem, 0, objective, options, NEWTON_STEP_RULE)


@dataclasses.dataclass(frozen=True)
class _FixedHessianObjective(Objective):
    """An objective with a constant matrix in place of its Hessian."""

    objective: Objective
    hessian: FloatArray

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        derivatives = self.objective.evaluate_gradient(position)
        return derivatives._replace(curvature=directions @ self.hessian)
