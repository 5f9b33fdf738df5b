"""The default step rule: Newton's method in a trust region (Nocedal and Wright, chapter 4)."""

from typing import Any, NamedTuple

import optax

from jaxml.runtime.arrays import Array, get_namespace
from jaxml.solvers import tolerances
from jaxml.solvers.control_flow import select_tree
from jaxml.solvers.loop import SolverContext, StepRule
from jaxml.solvers.quadratic import (
    MAX_STEP_TO_RADIUS_RATIO,
    Iterate,
    QuadraticApproximation,
    compute_metric_norm,
)


class TrustRegionState(NamedTuple):
    """The trust region, and the last proposed step.

    Attributes:
        radius: The length of the longest step for which the quadratic model is trusted.
        step_cap: Scales the length limit that applies when the Newton step is implausibly long. It
            doubles after each successful capped step, and is reset to 1 after any other.
        loss: The loss before the step; NaN until a step has been proposed.
        step_length: The length of the step.
        predicted_decrease: The decrease in the loss that the quadratic model predicts for the step.
        is_capped: Whether `step_cap` applied to the step.
    """

    radius: Array
    step_cap: Array
    loss: Array
    step_length: Array
    predicted_decrease: Array
    is_capped: Array


def _init_state(position: Array) -> TrustRegionState:
    one = get_namespace(position).ones_like(position[..., 0])[()]
    return TrustRegionState(
        radius=one,
        step_cap=one,
        loss=one * float("nan"),
        step_length=one,
        predicted_decrease=one,
        is_capped=one < 0,
    )


def _propose_step(
    gradient: Array,
    state: TrustRegionState,
    position: Array,
    *,
    best: Iterate,
    is_accepted: Array,
    context: SolverContext,
    **_: Any,
) -> tuple[Array, TrustRegionState]:
    """Propose full Newton steps until one fails; then damp the step towards the negative gradient.

    Lengths are weighted by the curvature along each coordinate, so they do not depend on units.
    """
    xp = get_namespace(gradient)
    approximation = context.approximation
    assert isinstance(approximation, QuadraticApproximation)
    log_scale = context.log_scale
    loss_magnitude = context.total_weight + abs(best.loss)
    # The two lower bounds keep the metric positive for coordinates in which the loss is linear.
    metric = xp.maximum(best.hessian_diagonal, gradient**2 / loss_magnitude[..., None])
    metric = xp.maximum(metric, loss_magnitude[..., None] * (log_scale / 2) ** 2)
    radius, step_cap = _update_trust_region(state, best.loss, is_accepted, context, loss_magnitude)
    # A Newton step is implausible if it predicts a decrease of several times the whole loss, or
    # changes a log or logit parameter by more than 2.
    is_capped = ~(best.decrement < 4 * step_cap * loss_magnitude)
    is_capped |= (log_scale * abs(best.newton_step)).max(-1) > 2 * step_cap
    max_length = select_tree(
        is_capped, xp.minimum(radius, step_cap * xp.sqrt(loss_magnitude)), radius
    )
    step = approximation.compute_trust_region_step(best, metric, max_length)
    step_length = compute_metric_norm(step, metric)
    step, step_length = select_tree(
        step_length > MAX_STEP_TO_RADIUS_RATIO * max_length,
        (step * (max_length / step_length)[..., None], max_length),
        (step, step_length),
    )
    return step, TrustRegionState(
        radius=radius,
        step_cap=step_cap,
        loss=best.loss,
        step_length=step_length,
        predicted_decrease=approximation.predict_loss_decrease(best, step),
        is_capped=is_capped,
    )


def _update_trust_region(
    state: TrustRegionState,
    loss: Array,
    is_accepted: Array,
    context: SolverContext,
    loss_magnitude: Array,
) -> tuple[Array, Array]:
    """Return the next `radius` and `step_cap`, from the last actual and predicted decrease."""
    xp = get_namespace(loss)
    decrease_ratio = (state.loss - loss) / state.predicted_decrease
    # Very near a minimum the actual decrease is rounding error, so the ratio is ignored.
    loss_scale = tolerances.compute_loss_scale(context.total_weight)
    is_measurable = state.predicted_decrease > 100 * tolerances.STATIONARY_DECREMENT * loss_scale
    should_shrink = ~is_accepted | (is_measurable & (decrease_ratio < 0.25))
    should_expand = ~should_shrink & (~is_measurable | (decrease_ratio > 0.75))
    expanded_radius = xp.maximum(state.radius, 2 * state.step_length)
    radius = select_tree(should_expand, expanded_radius, state.radius)
    radius = select_tree(should_shrink, state.step_length / 4, radius)
    is_first_step = xp.isnan(state.loss)
    initial_radius = context.options.initial_radius * xp.sqrt(loss_magnitude)
    radius = select_tree(is_first_step, initial_radius, radius)
    step_cap = select_tree(
        state.is_capped & should_expand, 2 * state.step_cap, xp.ones_like(loss)[()]
    )
    return radius, step_cap


NEWTON_STEP_RULE = StepRule(
    optax.GradientTransformationExtraArgs(_init_state, _propose_step), uses_hessian=True
)
