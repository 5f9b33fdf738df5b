"""The ellipsoid method, for a maximum at a nonsmooth point, where the Hessian is uninformative."""

from typing import Any, NamedTuple

import optax

from jaxml.objectives.interface import create_identity_like, matvec
from jaxml.runtime.arrays import Array, get_namespace
from jaxml.solvers.control_flow import select_tree
from jaxml.solvers.loop import StepRule
from jaxml.solvers.quadratic import Iterate, compute_dot_product


class EllipsoidState(NamedTuple):
    """The ellipsoid that contains the minimum: the last trial position plus `axes @ unit_ball`."""

    axes: Array
    inverse_axes: Array


def _init_state(position: Array) -> EllipsoidState:
    identity = get_namespace(position).asarray(create_identity_like(position))
    return EllipsoidState(identity, identity)


def _propose_step(
    gradient: Array, state: EllipsoidState, best_position: Array, *, trial: Iterate, **_: Any
) -> tuple[Array, EllipsoidState]:
    """Halve the ellipsoid with the subgradient at `trial`, and step to the new centre."""
    xp = get_namespace(best_position)
    dimension = max(best_position.shape[-1], 2)
    # The normal of the cutting plane, in coordinates in which the ellipsoid is the unit ball.
    # Outside the support there is no gradient, so use the direction away from `best_position`.
    scaled_gradient = matvec(state.axes.mT, trial.gradient)
    scaled_offset = matvec(state.inverse_axes, trial.position - best_position)
    has_gradient = xp.isfinite(trial.loss + scaled_gradient.sum(-1))
    normal = select_tree(has_gradient, scaled_gradient, scaled_offset)
    norm = compute_dot_product(normal)[..., None] ** 0.5
    normal = xp.where(norm > 0, normal / norm, 0)

    cut_axis = matvec(state.axes, normal)
    expansion = dimension / (dimension**2 - 1) ** 0.5
    contraction = dimension / (dimension + 1)
    axes_update = (contraction - expansion) * cut_axis[..., None] * normal[..., None, :]
    inverse_update = normal[..., None] * matvec(state.inverse_axes.mT, normal)[..., None, :]
    next_state = EllipsoidState(
        expansion * state.axes + axes_update,
        state.inverse_axes / expansion + (1 / contraction - 1 / expansion) * inverse_update,
    )
    centre = trial.position - cut_axis / (dimension + 1)
    return centre - best_position, next_state


ELLIPSOID_STEP_RULE = StepRule(
    optax.GradientTransformationExtraArgs(_init_state, _propose_step), uses_hessian=False
)
