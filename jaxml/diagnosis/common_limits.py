"""The limits that real batches are full of, verified for all members at once by a few refits.

A member may have a null space of its design (`saturation.py`), and one link-scale coordinate whose
effect decays exponentially, as that of a background rate does towards 0. With these coordinates
fixed, three refits must show that they explain everything:

1. From the initial position, the solver certifies a maximum with the same loss as before.
2. Further towards the limit, no estimate or standard error changes.
3. With the link-scale coordinate back beyond its initial value, the profile loss is higher.

A member that fails is left to the general rules, which reach the same diagnosis more slowly.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxml.diagnosis.saturation import NullSpace
from jaxml.objectives.interface import matvec
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis, create_unconverged_solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_MIN_LINK_DISPLACEMENT = 5.0

_DECAY_RATE_RANGE = 0.4, 5.0
"""The rates k for which a loss of exp(-k * coordinate) counts as decaying exponentially."""

_NEGLIGIBLE_LOSS = 10 * tolerances.STATIONARY_DECREMENT

_ESTIMATE_RTOL = 1e-4
"""The largest change in an estimate or its standard error, relative to that standard error."""

_MAX_REFIT_STEPS = 30


class _Limit(NamedTuple):
    """The supposed limit of each member.

    Attributes:
        position: Where the solver stopped.
        fixed_mask: The user's fixed coordinates, the pivots and the link-scale coordinate.
        link_signs: +1 or -1 for that coordinate, and 0 for the others.
        null_displacement: The vector of the null space that moves the pivots as the solver did.
    """

    member_indices: Array
    initial_position: Array
    position: Array
    loss: Array
    fixed_mask: Array
    link_signs: Array
    null_displacement: Array


def diagnose_common_limits(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    final_position: Array,
    fixed_mask: Array,
    null_space: NullSpace,
) -> Solution:
    """Return each member's diagnosis apart from its `null_space`, or else `NOT_CONVERGED`."""
    likelihood = problem.likelihood
    member_count, size = fixed_mask.shape
    solution = create_unconverged_solution(
        final_position.copy(),
        np.zeros(member_count),
        np.zeros((member_count, size, size)),
        np.zeros(member_count, int),
    )
    solution = allocate_null_basis(solution)
    has_pivots = null_space.pivot_mask.any(1)
    if (likelihood.layout.build_predictor_mask(likelihood.predictors) | fixed_mask).all():
        # The unsaturated rows determine the other coefficients, and nothing else can be at a limit.
        indices = np.flatnonzero(has_pivots)
        if len(indices):
            fixed_mask = fixed_mask | null_space.pivot_mask
            options = SolverOptions(final_position[indices], fixed_mask[indices])
            assign_leaves(solution, indices, _refit(problem, member_indices[indices], options))
        return solution

    displacement = final_position - initial_position
    loss, link_signs = _find_link_limit(
        problem, member_indices, final_position, displacement * ~fixed_mask
    )
    indices = np.flatnonzero((has_pivots | link_signs.any(1)) & np.isfinite(loss))
    if len(indices):
        limit = _Limit(
            member_indices=member_indices,
            initial_position=initial_position,
            position=final_position,
            loss=loss,
            fixed_mask=fixed_mask | null_space.pivot_mask | (link_signs != 0),
            link_signs=link_signs,
            null_displacement=matvec(null_space.basis, displacement),
        )
        assign_leaves(solution, indices, _verify_limit(problem, take_leaves(limit, indices)))
    return solution


def _verify_limit(problem: Problem, limit: _Limit) -> Solution:
    """Run the three refits, each for the members that passed the one before."""
    link_mask = limit.link_signs != 0
    loss_scales = problem.loss_scales[limit.member_indices]

    def refit_members(indices: Array, start: Array, **solver_limits: Any) -> Solution:
        options = SolverOptions(
            start[indices], limit.fixed_mask[indices], max_steps=_MAX_REFIT_STEPS, **solver_limits
        )
        return _refit(problem, limit.member_indices[indices], options)

    # A run from the final position would be too short to show that its curvature is stable.
    start = limit.initial_position + limit.null_displacement
    solution = refit_members(
        np.arange(len(start)), np.where(limit.fixed_mask, limit.position, start)
    )
    is_verified = abs(solution.confirmed_loss - limit.loss) < _NEGLIGIBLE_LOSS * loss_scales

    indices = np.flatnonzero(is_verified)
    if len(indices):
        step = limit.link_signs + limit.null_displacement / 16
        refit = refit_members(indices, solution.position + step)
        is_verified[indices] = _is_unchanged(take_leaves(solution, indices), refit, step[indices])

    indices = np.flatnonzero(is_verified & link_mask.any(1))
    if len(indices):
        step = 1.1 * (limit.initial_position - limit.position) * link_mask
        min_increase = tolerances.LOSS_TOLERANCE * loss_scales[indices]
        max_loss = solution.loss[indices] + min_increase
        refit = refit_members(
            indices,
            solution.position + step,
            target_loss=max_loss,
            decrement_tolerance=min_increase / 100,
        )
        is_verified[indices] = refit.loss > max_loss

    solution.status[link_mask.any(1)] = Status.BOUNDARY
    solution.status[~is_verified] = Status.NOT_CONVERGED
    solution.divergence_signs[:] = limit.link_signs
    solution.null_basis[:] = link_mask[:, None] & np.eye(link_mask.shape[1], dtype=bool)
    return solution


def _find_link_limit(
    problem: Problem, member_indices: Array, position: Array, displacement: Array
) -> tuple[Array, Array]:
    """Return the loss, and the sign of a member's only coordinate whose effect is decaying."""
    candidate_mask = problem.likelihood.layout.link_scale_mask & (
        abs(displacement) > _MIN_LINK_DISPLACEMENT
    )
    # Refits of a marginal or streamed likelihood cost more than the general rules do.
    if not (candidate_mask.any() and problem.is_vectorisable):
        return problem.compute_loss(member_indices, position), np.zeros(position.shape)
    loss, gradient, hessian = problem.compute_derivatives(member_indices, position)
    signs = np.sign(displacement)
    descent_rates = -signs * gradient
    decay_rates = hessian.diagonal(0, 1, 2) / descent_rates
    limit_mask = (
        candidate_mask
        & (descent_rates > 0)
        & (descent_rates < _NEGLIGIBLE_LOSS * problem.loss_scales[member_indices, None])
        & (decay_rates > _DECAY_RATE_RANGE[0])
        & (decay_rates < _DECAY_RATE_RANGE[1])
    )
    return loss, signs * limit_mask * (limit_mask.sum(1, keepdims=True) == 1)


def _refit(problem: Problem, member_indices: Array, options: SolverOptions) -> Solution:
    """Return the maximum in the unfixed coordinates, which is `CONVERGED` if it is certified."""
    result = run_solver(problem, member_indices, options, needs_factor=True)
    covariance_factor = result.covariance_factor * ~options.fixed_mask[..., None]
    solution = create_unconverged_solution(
        result.position, result.loss, covariance_factor, result.step_count
    )
    solution.status[result.is_certified] = Status.CONVERGED
    return allocate_null_basis(solution)


def _is_unchanged(solution: Solution, refit: Solution, step: Array) -> Array:
    """Return whether the unfixed estimates moved only by `step`, and kept their errors."""
    errors, refit_errors = (
        np.sqrt(np.vecdot(factor, factor))
        for factor in (solution.covariance_factor, refit.covariance_factor)
    )
    changes = abs(refit.position - solution.position - step) + abs(refit_errors - errors)
    is_close = (changes <= _ESTIMATE_RTOL * errors) | (errors == 0)
    return is_close.all(1) & (refit.status == Status.CONVERGED)
