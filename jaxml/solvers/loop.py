"""The solver loop: it accepts or rejects steps, decides when to stop, and certifies the result.

A `StepRule` proposes the steps. Each iteration evaluates the objective once. The same code runs on
the host and under a JAX trace.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import optax

from jaxml.runtime.arrays import Array, get_namespace
from jaxml.solvers import linalg, tolerances
from jaxml.solvers.control_flow import select_tree
from jaxml.solvers.quadratic import DenseApproximation, Iterate, LinearApproximation

DEFAULT_MAX_STEPS = 1000

_MAX_STEPS_WITHIN_TOLERANCE = 3
"""If the curvature is still changing after this many consecutive steps within the decrement
tolerance, it will not stabilise. The solver stops uncertified, and the diagnosis decides."""

_SHORT_STEP_LENGTH = 0.1
"""In standard errors. A shorter step should barely change the curvature near a regular maximum."""


class SolverOptions(NamedTuple):
    """The initial position and stopping criteria. Each field is shared or has one entry per member.

    Attributes:
        initial_position: The unconstrained parameter vector to start from.
        fixed_mask: The coordinates that do not move.
        basis: If given, the solver moves from `initial_position` along its columns, and
            `fixed_mask` refers to those columns.
        max_steps: Stop after this many steps.
        max_stalled_steps: Stop after this many consecutive steps without progress.
        decrement_tolerance: The Newton decrement to reach, if it is larger than
            `tolerances.compute_target_decrement`.
        target_loss: Stop once the loss is below this.
        initial_radius: The radius of the first trust region; infinite to begin with a full Newton
            step.
        curvature_tolerance: The largest relative change in the curvature over the last step.
    """

    initial_position: Array
    fixed_mask: Array
    basis: Array | None = None
    max_steps: Any = DEFAULT_MAX_STEPS
    max_stalled_steps: Any = 25
    decrement_tolerance: Any = 0.0
    target_loss: Any = -math.inf
    initial_radius: Any = math.inf
    curvature_tolerance: Any = tolerances.CURVATURE_RTOL


class StepRule(NamedTuple):
    """An optax transformation that proposes steps. `jaxml.solvers` documents its contract."""

    transformation: optax.GradientTransformationExtraArgs
    uses_hessian: bool


class SolverContext(NamedTuple):
    """The values that are constant during one solver run. The step rule receives them too.

    Attributes:
        options: The initial position and stopping criteria.
        step_rule: Proposes each step.
        approximation: Evaluates the objective at each iterate. It is a `QuadraticApproximation` if
            `step_rule.uses_hessian`.
        total_weight: The sum of the row weights.
        log_scale: The change in a log or logit parameter per unit of each coordinate; 0 for the
            rest. Unlike other parameters, these have a scale that does not depend on the data.
    """

    options: SolverOptions
    step_rule: StepRule
    approximation: LinearApproximation
    total_weight: Array
    log_scale: Array


class SolverState(NamedTuple):
    """The state that the loop carries from one step to the next.

    Attributes:
        trial_position: The position to evaluate next.
        best_iterate: The last accepted iterate, from which the next step starts.
        step_rule_state: The state of the step rule's transformation.
        is_newton_step: Whether `trial_position` is a full Newton step from `best_iterate`.
        step_count: The number of steps evaluated; -1 before the initial position is evaluated.
        stalled_step_count: The number of steps since the loss last decreased.
        within_tolerance_count: The number of consecutive steps within the decrement tolerance.
        is_locally_quadratic: Whether the curvature was stable over every short step so far.
        has_stable_curvature: Whether it was stable over a full Newton step that ended within the
            decrement tolerance.
        is_done: Whether a stopping criterion is met.
    """

    trial_position: Array
    best_iterate: Iterate
    step_rule_state: Any
    is_newton_step: Array
    step_count: Array
    stalled_step_count: Array
    within_tolerance_count: Array
    is_locally_quadratic: Array
    has_stable_curvature: Array
    is_done: Array


class SolverResult(NamedTuple):
    """The final position of a solver run.

    Attributes:
        position: The full unconstrained parameter vector, even if the options have a `basis`.
        covariance_factor: As in `Iterate`, in the solver's coordinates.
        loss: The loss at `position`.
        decrement: The Newton decrement of the last accepted iterate.
        step_count: The number of steps evaluated.
        is_convex: Whether no pivot of the Hessian is negative.
        is_certified: Whether `position` is a regular maximum that needs no diagnosis.
        is_done: Whether a stopping criterion was met; False if the caller ended the loop early.
    """

    position: Array
    covariance_factor: Array
    loss: Array
    decrement: Array
    step_count: Array
    is_convex: Array
    is_certified: Array
    is_done: Array

    def drop_factor(self) -> "SolverResult":
        """Return the result with a `covariance_factor` of no columns, which is cheap to copy."""
        return self._replace(covariance_factor=self.covariance_factor[..., :0])


def init_state(context: SolverContext) -> SolverState:
    """Return the state before the first evaluation. Its `best_iterate` has an infinite loss."""
    initial_position = context.options.initial_position
    xp = get_namespace(initial_position)
    is_dense = isinstance(context.approximation, DenseApproximation)
    column_count = initial_position.shape[-1] if is_dense else 0
    zero_vector = xp.zeros_like(initial_position)
    zero_count = xp.zeros(initial_position.shape[:-1], int)[()]
    position = initial_position if context.options.basis is None else zero_vector
    all_false = zero_count > 0
    zero_matrix = xp.zeros((*position.shape, column_count), position.dtype)
    infinity = zero_vector[..., 0][()] + np.inf
    placeholder_iterate = Iterate(
        position=position,
        loss=infinity,
        gradient=zero_vector,
        hessian_diagonal=zero_vector,
        hessian=zero_matrix,
        covariance_factor=zero_matrix,
        pivots=zero_vector,
        newton_step=zero_vector,
        decrement=infinity,
    )
    return SolverState(
        trial_position=position,
        best_iterate=placeholder_iterate,
        step_rule_state=context.step_rule.transformation.init(position),
        is_newton_step=all_false,
        step_count=zero_count - 1,
        stalled_step_count=zero_count,
        within_tolerance_count=zero_count,
        is_locally_quadratic=~all_false,
        has_stable_curvature=all_false,
        is_done=all_false,
    )


def init_state_from_pilot(context: SolverContext, pilot: SolverResult) -> SolverState:
    """Return a state that continues from `pilot`, a run that used an approximate Hessian.

    If `pilot` is certified, a first Hessian that is close to its Hessian counts as stable.
    """
    state = init_state(context)
    best = state.best_iterate._replace(pivots=linalg.get_diagonal(pilot.covariance_factor) ** -2)
    return state._replace(
        trial_position=pilot.position, best_iterate=best, is_newton_step=pilot.is_certified
    )


def take_step(context: SolverContext, state: SolverState) -> SolverState:
    """Evaluate `state.trial_position`, accept or reject it, and propose the next position."""
    options = context.options
    approximation = context.approximation
    previous = state.best_iterate
    trial = approximation.evaluate_iterate(state.trial_position)
    xp = get_namespace(trial.loss)
    dtype = trial.loss.dtype
    loss_scale = tolerances.compute_loss_scale(context.total_weight)

    is_finite = xp.isfinite(trial.loss + (trial.gradient + trial.hessian_diagonal).sum(-1))
    rounding_decrement = tolerances.compute_rounding_decrement(
        approximation.mask_fixed_entries(trial.position), trial.hessian_diagonal
    )
    decrement_tolerance = xp.maximum(
        options.decrement_tolerance,
        tolerances.compute_target_decrement(context.total_weight, dtype),
    )
    is_within_tolerance = trial.decrement <= decrement_tolerance + 4 * rounding_decrement
    is_accepted = is_finite & _is_improvement(trial, previous, is_within_tolerance)
    best = select_tree(is_accepted, trial, previous)
    is_within_tolerance = is_within_tolerance & is_accepted

    curvature_change = abs(trial.pivots / previous.pivots - 1).max(-1)
    is_locally_quadratic = state.is_locally_quadratic & ~(
        is_accepted & _is_abrupt_curvature_change(curvature_change, previous.decrement / loss_scale)
    )
    is_curvature_unchanged = (curvature_change < options.curvature_tolerance) & (
        previous.pivots.min(-1) > linalg.get_min_pivot(dtype)
    )
    has_stable_curvature = (
        is_within_tolerance & state.is_newton_step & is_curvature_unchanged & is_locally_quadratic
    )

    # A small but growing decrement means that a parameter is moving away from one of its bounds.
    is_decrement_growing = trial.decrement > 2 * previous.decrement
    within_tolerance_count = (state.within_tolerance_count + 1) * (
        is_within_tolerance & ~is_decrement_growing
    )
    has_loss_decreased = best.loss < previous.loss - tolerances.STATIONARY_DECREMENT * loss_scale
    # Count a step as stalled if the Hessian is numerically singular, since steps are then tiny.
    # `diagnose_members` restarts the solver in a whitened basis.
    singular_inflation = 100 * tolerances.get_max_variance_inflation(dtype)
    is_singular = (best.hessian_diagonal >= singular_inflation * abs(best.pivots)).any(-1)
    stalled_step_count = (state.stalled_step_count + 1) * (is_singular | ~has_loss_decreased)
    step_count = state.step_count + 1
    link_magnitudes = context.log_scale * abs(approximation.mask_fixed_entries(best.position))
    is_done = (
        has_stable_curvature
        | (within_tolerance_count >= _MAX_STEPS_WITHIN_TOLERANCE)
        | (stalled_step_count >= options.max_stalled_steps)
        | (step_count >= options.max_steps)
        | (best.loss < options.target_loss)
        | (~is_finite & (step_count == 0))
        | (link_magnitudes.max(-1) > tolerances.get_max_link_magnitude(dtype))
    )

    step = best.newton_step
    step_rule_state = state.step_rule_state
    if xp is not np or not is_done.all():
        step, step_rule_state = context.step_rule.transformation.update(
            best.gradient,
            step_rule_state,
            best.position,
            best=best,
            trial=trial,
            is_accepted=is_accepted,
            context=context,
        )
    is_newton_step = (step == best.newton_step).all(-1)
    return SolverState(
        trial_position=best.position + step,
        best_iterate=best,
        step_rule_state=step_rule_state,
        is_newton_step=is_newton_step,
        step_count=step_count,
        stalled_step_count=stalled_step_count,
        within_tolerance_count=within_tolerance_count,
        is_locally_quadratic=is_locally_quadratic,
        has_stable_curvature=has_stable_curvature,
        is_done=is_done,
    )


def finalise_result(context: SolverContext, state: SolverState) -> SolverResult:
    """Try to certify the best iterate and, if so, add its Newton step, which costs no evaluation.

    Curvature that is stable over a full Newton step proves that a stationary point is near
    (Kantorovich). A small decrement alone does not: it is also small when the position diverges.
    """
    approximation = context.approximation
    best = state.best_iterate
    is_certified = state.has_stable_curvature
    if get_namespace(is_certified) is not np or is_certified.any():
        rounding_decrement = tolerances.compute_rounding_decrement(
            approximation.mask_fixed_entries(best.position), best.hessian_diagonal
        )
        is_resolvable = (
            rounding_decrement < tolerances.MAX_ROUNDING_DECREMENT_PER_ROW * context.total_weight
        )
        is_certified = is_certified & is_resolvable & approximation.is_well_posed(best)
    position, loss = select_tree(
        is_certified,
        (best.position + best.newton_step, best.loss - best.decrement / 2),
        (best.position, best.loss),
    )
    is_convex = best.pivots.min(-1) >= 0
    return SolverResult(
        position=approximation.to_full_position(position),
        covariance_factor=best.covariance_factor,
        loss=loss,
        decrement=best.decrement,
        step_count=state.step_count,
        is_convex=is_convex,
        is_certified=is_certified,
        is_done=state.is_done,
    )


def _is_abrupt_curvature_change(curvature_change: Array, decrement: Array) -> Array:
    """Return whether the curvature changed too much over a small fraction of a standard error.

    The state records this permanently. While the position diverges, the gradient may later round to
    zero, and the curvature looks stable over a step of length zero.
    """
    step_length = get_namespace(decrement).sqrt(decrement)
    noise = float(np.finfo(curvature_change.dtype).eps) ** (1 / 3)
    return (step_length < _SHORT_STEP_LENGTH) & (
        curvature_change > noise + tolerances.MAX_CURVATURE_CHANGE_RATE * step_length
    )


def _is_improvement(trial: Iterate, best: Iterate, is_within_tolerance: Array) -> Array:
    """Return whether `trial` should replace `best`.

    Near a minimum the loss changes by less than its rounding error, so the decrement decides.
    """
    noise = tolerances.estimate_loss_noise(best.loss, best.loss.dtype)
    is_closer = (best.decrement < noise) & (
        is_within_tolerance | (trial.decrement < best.decrement / 2)
    )
    return (trial.loss < best.loss) | (is_closer & (trial.loss < best.loss + noise))
