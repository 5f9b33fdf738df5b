"""The lasso fit of each member of a problem, one member at a time.

Each fit has three layers, from the outside in:

1. `_solve_with_dispersion` alternates between the dispersion parameter, if the model has one, and
   all the other parameters.
2. `_solve_with_limits` handles unpenalised parameters that diverge, using `jaxml.diagnosis`.
3. `solve_proximal` minimises the penalised loss.
"""

import dataclasses

import numpy as np

from jaxml.diagnosis.diagnose import diagnose_members
from jaxml.maximisation.lasso.coordinates import build_lasso_coordinates
from jaxml.maximisation.lasso.proximal import WarmStart, solve_proximal
from jaxml.objectives.l1 import L1Term
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import DEFAULT_MAX_STEPS, SolverOptions
from jaxml.status import Status, is_maximum_confirmed

_MAX_ITERATIONS = 100
"""The limit on the rounds of alternation, and on the Newton steps for the dispersion in each."""

_MAX_LOG_STEP = 10.0
"""The longest Newton step in the log of the dispersion."""

_MAX_ACCELERATION = 20.0
"""The largest factor by which the secant method lengthens one round's change of the dispersion."""


def solve_lasso(
    problem: Problem, member_indices: Array, options: SolverOptions, warm_start: WarmStart | None
) -> Solution:
    """Return the lasso solution of each member.

    `options.initial_position` is (members, size). Along a regularisation path, `warm_start` carries
    the state from one fit to the next, and is updated in place.
    """
    fixed_mask = np.broadcast_to(options.fixed_mask, options.initial_position.shape)

    def solve_member(index: int) -> Solution:
        member_options = options._replace(
            initial_position=options.initial_position[index].astype(float),
            fixed_mask=fixed_mask[index],
        )
        member_solution = _solve_with_dispersion(
            problem, int(member_indices[index]), member_options, warm_start or WarmStart()
        )
        return take_leaves(member_solution, 0)

    solution = problem.map_chunks(solve_member, len(member_indices), 1)
    solution.initial_position[:] = options.initial_position
    solution.status[problem.total_weights[member_indices] <= 0] = Status.INVALID_DATA
    return solution


def compute_max_strength(problem: Problem, position: Array, fixed_mask: Array) -> float:
    """Return the multiple of the `l1` weights below which the first coefficient becomes non-zero.

    `position` is the fit of member 0 with all the penalised coefficients at zero.
    """
    l1_term = problem.l1_term
    assert l1_term is not None
    coordinates = build_lasso_coordinates(problem, l1_term, 0, fixed_mask)
    derivatives = problem.create_objective(0).evaluate_gradient(position.astype(problem.dtype))
    abs_gradient = np.abs(coordinates.transform_gradients(derivatives.gradient.astype(float)))
    l1_weights = l1_term.compute_scale(position) * l1_term.l1_weights[coordinates.source_indices]
    penalised_mask = (l1_weights > 0) & ~coordinates.extend_mask(fixed_mask)
    return (abs_gradient[penalised_mask] / l1_weights[penalised_mask]).max(initial=0)


def to_lasso_solution(solution: Solution) -> Solution:
    """Convert `solution` to the lasso's shapes: no covariance, and one random null direction."""
    null_weights = np.random.default_rng(0).uniform(1, 2, (solution.null_basis.shape[2], 1))
    return solution._replace(
        covariance_factor=solution.covariance_factor[..., :0],
        null_basis=solution.null_basis @ null_weights,
    )


def _solve_with_dispersion(
    problem: Problem, member_index: int, options: SolverOptions, warm_start: WarmStart
) -> Solution:
    """Alternate between solving for the other parameters and solving for the dispersion.

    The penalty is divided by the dispersion, as the deviance is. The coefficients of a plain
    Gaussian or gamma model then do not depend on it, and one round is enough. With censoring,
    random effects or heavy tails they do, and the secant method finds the fixed point.
    """
    l1_term = problem.l1_term
    assert l1_term is not None
    dispersion_index = l1_term.dispersion_index
    if dispersion_index is None or options.fixed_mask[dispersion_index]:
        return _solve_with_limits(problem, member_index, options, warm_start)
    dispersion_mask = np.arange(len(options.fixed_mask)) == dispersion_index
    options = options._replace(fixed_mask=options.fixed_mask | dispersion_mask)
    step_count = 0
    last_log_dispersion = np.nan
    last_change = np.nan
    for _ in range(_MAX_ITERATIONS):
        solution = _solve_with_limits(problem, member_index, options, warm_start)
        step_count += solution.step_count[0]
        solution.step_count[:] = step_count
        if not solution.has_finite_maximum[0]:
            return solution
        log_dispersion = solution.position[0, dispersion_index]
        is_still_optimal = _fit_dispersion(problem, l1_term, member_index, solution)
        change = solution.position[0, dispersion_index] - log_dispersion
        is_converged = is_still_optimal or abs(change) < _get_relative_tolerance(problem)
        if is_converged or not solution.has_finite_maximum[0]:
            return solution

        secant_factor = (log_dispersion - last_log_dispersion) / (last_change - change)
        acceleration = np.clip(np.nan_to_num(secant_factor, nan=1), 1, _MAX_ACCELERATION)
        divergent_mask = solution.divergence_signs[0] != 0
        next_position = np.where(divergent_mask, options.initial_position, solution.position[0])
        next_position[dispersion_index] = log_dispersion + change * acceleration
        options = options._replace(initial_position=next_position)
        warm_start = WarmStart()
        last_log_dispersion = log_dispersion
        last_change = change
    solution.status[:] = Status.NOT_CONVERGED
    return solution


def _fit_dispersion(
    problem: Problem, l1_term: L1Term, member_index: int, solution: Solution
) -> bool:
    """Maximise the likelihood over the dispersion alone, and update `solution` in place.

    Return whether that only rescaled the gradient in the other coordinates, which are then still
    at their optimum.
    """
    objective = problem.create_objective(member_index)
    position = solution.position[0]
    dispersion_index = l1_term.dispersion_index
    power = l1_term.dispersion_power
    dispersion_mask = np.arange(len(position)) == dispersion_index
    direction = dispersion_mask[None].astype(problem.dtype)
    total_weight = problem.total_weights[member_index]
    target_decrement = tolerances.compute_target_decrement(total_weight, problem.dtype)
    max_displacement = -np.log(np.finfo(problem.dtype).eps) * 2
    initial_log_dispersion = position[dispersion_index]
    scaled_gradients = []
    for _ in range(_MAX_ITERATIONS):
        loss, gradient, hessian_products = objective.evaluate_hessian_products(
            position.astype(problem.dtype), direction
        )
        scaled_gradients.append(gradient[~dispersion_mask] / l1_term.compute_scale(position))
        slope = gradient[dispersion_index]
        curvature = hessian_products[0, dispersion_index]
        if slope**2 <= target_decrement * curvature:
            solution.loss[:] = loss + l1_term.compute_penalty(position)
            change = np.abs(scaled_gradients[-1] - scaled_gradients[0]).max()
            return change <= _get_relative_tolerance(problem) * np.abs(scaled_gradients[0]).max()
        if not abs(position[dispersion_index] - initial_log_dispersion) < max_displacement:
            break
        # This step is exact for a loss that is exponential plus linear in the log of the
        # dispersion, as the Gaussian loss is.
        step = -np.log1p(power * slope / curvature) / power
        step = step if curvature > 0 and np.isfinite(step) else -np.sign(slope)
        position[dispersion_index] += np.clip(step, -_MAX_LOG_STEP, _MAX_LOG_STEP)
    # Only an exact fit moves the dispersion this far towards zero.
    if power * (position[dispersion_index] - initial_log_dispersion) < -_MAX_LOG_STEP:
        solution.status[:] = Status.BOUNDARY
        solution.divergence_signs[0, dispersion_index] = -np.sign(power)
        solution.loss[:] = -np.inf
    else:
        solution.status[:] = Status.NOT_CONVERGED
    return False


def _get_relative_tolerance(problem: Problem) -> float:
    return max(1e-9, 100 * float(np.finfo(problem.dtype).eps))


def _solve_with_limits(
    problem: Problem, member_index: int, options: SolverOptions, warm_start: WarmStart
) -> Solution:
    """Run `solve_proximal`, and if it does not converge, diagnose the unpenalised parameters.

    If some of them diverge, the lasso is solved again with those fixed near their limits.
    """
    solution = solve_proximal(problem, member_index, options, warm_start)
    needs_diagnosis = solution.status[0] == Status.NOT_CONVERGED and np.isfinite(solution.loss[0])
    if not (needs_diagnosis and problem.is_diagnosable and options.max_steps >= DEFAULT_MAX_STEPS):
        return solution
    assert problem.l1_term is not None
    penalised_mask = problem.l1_term.l1_weights + problem.l1_term.l2_weights > 0
    diagnosis = diagnose_members(
        dataclasses.replace(problem, l1_term=None),
        member_indices=np.array([member_index]),
        initial_position=options.initial_position[None],
        final_position=solution.position,
        fixed_mask=(options.fixed_mask | penalised_mask)[None],
    )
    if not diagnosis.divergence_signs.any():
        return solution
    limit_mask = (diagnosis.divergence_signs[0] != 0) | diagnosis.undetermined_mask[0]
    options = options._replace(
        initial_position=diagnosis.position[0], fixed_mask=options.fixed_mask | limit_mask
    )
    refit = solve_proximal(problem, member_index, options, WarmStart())
    if not is_maximum_confirmed(refit.status[0]) and np.isfinite(diagnosis.loss[0]):
        return solution
    return to_lasso_solution(diagnosis)._replace(
        position=refit.position,
        loss=np.where(np.isinf(diagnosis.loss), diagnosis.loss, refit.loss),
        step_count=solution.step_count + diagnosis.step_count + refit.step_count,
        undetermined_mask=diagnosis.undetermined_mask | refit.undetermined_mask,
    )
