"""The proximal Newton solver for a smooth loss plus an elastic net penalty.

Each step replaces the smooth loss by its quadratic model, minimises that model plus the exact `l1`
penalty with `solvers/active_set.py`, and runs a line search towards the minimiser. The steps use
the working set of `penalised_loss.py`, and the whole gradient is evaluated only to select that set
and to verify the result. While convergence is fast, the Hessian is reused with secant updates.

The status follows from the optimality conditions. The solver has converged when the decrement, the
decrease that the step predicts, is within tolerance. The maximum is unique if the Hessian is also
non-singular on the *active* coordinates: those that are non-zero, or whose gradient reaches their
`l1` weight.
"""

import dataclasses

import numpy as np

from jaxml.maximisation.lasso.coordinates import LassoCoordinates
from jaxml.maximisation.lasso.penalised_loss import (
    MIN_RELATIVE_STEP,
    ElasticNetLoss,
    LassoIterate,
    LocalApproximation,
    create_elastic_net_loss,
)
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, create_unconverged_solution
from jaxml.runtime import progress
from jaxml.runtime.arrays import Array
from jaxml.solvers import tolerances
from jaxml.solvers.active_set import DenseHessian, WorkingSetHessian
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_MIN_CONTRACTION_FACTOR = 30
"""While each step divides the decrement by this, the Hessian is reused. That rate also indicates a
finite maximum: along a divergent direction, a step divides the decrement only by e."""

_MAX_STALLED_STEPS = 25
_MAX_PROJECTION_COUNT = 40

_ACTIVE_GRADIENT_RTOL = 1e-6
"""A zero coordinate is active if its gradient is within this fraction of its `l1` weight."""

_NULL_COMPONENT_RTOL = 1e-3
"""The fraction of a random vector above which its projection on the null space is non-zero."""


@dataclasses.dataclass
class WarmStart:
    """The state that one fit on a regularisation path passes to the next.

    Attributes:
        position: The last maximum, in the problem's coordinates.
        unpenalised_iterate: The same point in lasso coordinates. Its loss and gradient exclude the
            penalty, which changes between fits.
        approximation: The last approximation, if its Hessian was dense.
    """

    position: Array | None = None
    unpenalised_iterate: LassoIterate | None = None
    approximation: LocalApproximation | None = None


def solve_proximal(
    problem: Problem, member_index: int, options: SolverOptions, warm_start: WarmStart
) -> Solution:
    """Minimise the penalised loss of one member, and update `warm_start` if that succeeds.

    The arrays in `options` have no member axis, and the solution has one of length 1. Its status is
    `CONVERGED` if no step decreases the loss and the maximum is unique.
    """
    initial_position = warm_start.position
    if initial_position is None:
        initial_position = options.initial_position
    objective = create_elastic_net_loss(problem, member_index, options.fixed_mask, initial_position)
    coordinates = objective.coordinates
    target_decrement = tolerances.compute_target_decrement(objective.total_weight, problem.dtype)
    min_decrease = tolerances.STATIONARY_DECREMENT * problem.loss_scales[member_index]
    min_step = max(MIN_RELATIVE_STEP, 10 * float(np.finfo(problem.dtype).eps))
    iterate, cached = _init_iterate(objective, warm_start, initial_position)
    stalled_step_count = 0
    last_decrement = np.nan
    history: list[LassoIterate] = []
    with progress.ProgressBar(None, "steps") as progress_bar:
        while (
            np.isfinite(iterate.loss)
            and len(history) < options.max_steps
            and stalled_step_count < _MAX_STALLED_STEPS
        ):
            if cached is None and iterate.is_screened:
                iterate = objective.evaluate_iterate(iterate.position)
            active_mask = objective.compute_active_mask(iterate, 1 - _ACTIVE_GRADIENT_RTOL)
            if cached is not None and _contains_active_set(cached.hessian, active_mask):
                approximation = cached
            else:
                approximation = objective.build_approximation(iterate)
            hessian = approximation.hessian
            is_hessian_reused = approximation is cached
            target, decrement = objective.solve_newton_subproblem(hessian, iterate)
            rounding_decrement = objective.compute_rounding_decrement(hessian, iterate)

            divergence_signs = objective.find_divergence_signs(history, iterate, rounding_decrement)
            if divergence_signs.any():
                divergence_signs = divergence_signs[: len(initial_position)]
                refit_options = options._replace(
                    initial_position=coordinates.to_position(iterate.position),
                    fixed_mask=options.fixed_mask | (divergence_signs != 0),
                )
                refit = solve_proximal(problem, member_index, refit_options, WarmStart())
                return _create_unbounded_solution(refit, len(history), divergence_signs)

            step_lengths = np.abs(target - iterate.position)
            is_step_zero = (step_lengths <= min_step * (1 + np.abs(target))).all()
            is_contracting = decrement < last_decrement / _MIN_CONTRACTION_FACTOR
            # A zero step proves nothing with a reused Hessian, which may be far too large.
            is_converged = decrement <= target_decrement + rounding_decrement and (
                is_contracting or (is_step_zero and not is_hessian_reused)
            )
            if is_converged and iterate.is_screened:
                # Check the optimality conditions of the other coordinates.
                iterate = objective.evaluate_iterate(iterate.position)
                continue
            if is_converged and _contains_active_set(hessian, active_mask):
                null_direction = _find_null_direction(hessian, active_mask)
                if null_direction is not None:
                    warm_start.position = coordinates.to_position(iterate.position)
                    warm_start.unpenalised_iterate = objective.add_signed_penalty(iterate, -1)
                    warm_start.approximation = (
                        approximation if isinstance(hessian, DenseHessian) else None
                    )
                final_iterate = LassoIterate(target, iterate.loss - decrement / 2, iterate.gradient)
                return _create_solution(coordinates, final_iterate, len(history), null_direction)
            if is_step_zero and is_hessian_reused:
                cached = None
                continue

            trial = objective.run_line_search(approximation, iterate, target, decrement)
            is_slow = decrement > last_decrement / _MIN_CONTRACTION_FACTOR
            cached = None if is_slow else _update_approximation(approximation, iterate, trial)
            has_decreased = trial.loss < iterate.loss - min_decrease
            stalled_step_count = 0 if has_decreased else stalled_step_count + 1
            history.append(iterate)
            iterate = trial
            last_decrement = decrement
            progress_bar.add_completed()
    return _create_solution(coordinates, iterate, len(history), null_direction=None)


def _init_iterate(
    objective: ElasticNetLoss, warm_start: WarmStart, initial_position: Array
) -> tuple[LassoIterate, LocalApproximation | None]:
    """Return the first iterate, and the approximation of `warm_start` if it has one."""
    if warm_start.unpenalised_iterate is not None:
        return objective.add_signed_penalty(
            warm_start.unpenalised_iterate, 1
        ), warm_start.approximation
    vector = objective.coordinates.to_coordinates(initial_position, ~objective.unfixed_mask)
    return objective.evaluate_iterate(vector), None


def _update_approximation(
    approximation: LocalApproximation, iterate: LassoIterate, trial: LassoIterate
) -> LocalApproximation | None:
    """Return the approximation for the step after `trial`, or None if it must be built again."""
    hessian = approximation.hessian.apply_secant_update(
        trial.position - iterate.position, trial.gradient - iterate.gradient
    )
    return None if hessian is None else approximation._replace(hessian=hessian)


def _contains_active_set(hessian: WorkingSetHessian, active_mask: Array) -> bool:
    return active_mask.sum() == active_mask[hessian.column_indices].sum()


def _create_unbounded_solution(
    refit: Solution, earlier_step_count: int, divergence_signs: Array
) -> Solution:
    """Mark `refit`, in which the divergent coordinate was fixed, as having an unbounded loss."""
    refit.status[:] = Status.BOUNDARY
    refit.loss[:] = -np.inf
    refit.divergence_signs[:] = divergence_signs
    return refit._replace(step_count=refit.step_count + earlier_step_count)


def _find_null_direction(hessian: WorkingSetHessian, active_mask: Array) -> Array | None:
    """Return a random null vector of `hessian` on the active set: zero if the maximum is unique.

    Return None at a saddle point.
    """
    working_indices = hessian.column_indices
    working_mask = active_mask[working_indices]
    null_direction = np.zeros(len(active_mask))
    scale = np.where(hessian.diagonal > 0, hessian.diagonal, 1) ** -0.5 * working_mask
    residual = scale * np.random.default_rng(0).uniform(1, 2, len(working_indices))
    # Subtract the component in the range of the Hessian. The solve is damped, so it leaves a part
    # of each direction with little curvature. Only a null direction survives repetition unchanged.
    for _ in range(_MAX_PROJECTION_COUNT):
        range_component = hessian.solve_active_system(working_mask, hessian.matvec(residual), 1e-7)
        if not hessian.is_convex:
            return None
        residual = residual - range_component
        if not (np.abs(residual) > _NULL_COMPONENT_RTOL * scale).any():
            return null_direction
        if (np.abs(range_component) <= _NULL_COMPONENT_RTOL**2 * scale).all():
            break
    significant_mask = np.abs(residual) > _NULL_COMPONENT_RTOL**2 * scale
    null_direction[working_indices] = residual * significant_mask
    return null_direction


def _create_solution(
    coordinates: LassoCoordinates,
    iterate: LassoIterate,
    step_count: int,
    null_direction: Array | None,
) -> Solution:
    """Return the solution at `iterate`. `null_direction` is None if no maximum was confirmed."""
    position = coordinates.to_position(iterate.position)
    empty_factor = np.zeros((1, len(position), 0))
    solution = create_unconverged_solution(
        position[None].copy(), iterate.loss[None].copy(), empty_factor, np.array([step_count])
    )
    if null_direction is None:
        if not np.isfinite(iterate.loss):
            solution.status[:] = Status.INVALID_DATA
            solution.undetermined_mask[:] = True
        return solution._replace(null_basis=np.zeros((*solution.position.shape, 1)))
    # Shifting all the classes of a column equally changes no contrast. Drop what cancels.
    magnitudes = np.abs(null_direction[: len(position)])
    direction = coordinates.to_position(null_direction)
    direction = direction * (np.abs(direction) > _NULL_COMPONENT_RTOL * magnitudes)
    solution.status[:] = Status.NOT_IDENTIFIED if direction.any() else Status.CONVERGED
    return solution._replace(
        null_basis=direction[None, :, None], undetermined_mask=direction[None] != 0
    )
