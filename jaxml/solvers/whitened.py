"""A wrapper that runs any optax optimiser in whitened coordinates, so that raw data work."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxml.runtime.arrays import Array
from jaxml.solvers import quadratic
from jaxml.solvers.optax_protocol import standardise_optimiser

if TYPE_CHECKING:
    from jaxml.solvers.optax_steps import TrainingTask

_MAX_SCALE_RATIO = 4.0
"""The stored basis is replaced when one of its scales is off by more than this factor."""

_MAX_LOG_STEP = 4.0
"""The largest change in a log or logit parameter per unit of a whitened coordinate."""


class WhitenedOptimiser(optax.GradientTransformationExtraArgs):
    """The result of `whitened`. Its parameters are the unconstrained vector.

    `update` takes two extra keyword arguments: `task`, whose Hessian it evaluates, and `keywords`,
    the names of the extra arguments to pass to the inner optimiser.
    """


class _WhiteningState(NamedTuple):
    """The inner optimiser minimises `mean_loss(basis @ coordinates) / loss_scale`."""

    basis: Array
    loss_scale: Array
    inner_state: optax.OptState


def whitened(optimizer: optax.GradientTransformation) -> WhitenedOptimiser:
    """Wrap `optimizer` to run in coordinates of unit curvature, so that usual rates suit raw data.

    Near the maximum, `optimizer` sees the mean loss as a function of one vector, with the identity
    as its Hessian. The coordinates are recomputed whenever their scale is off by a factor of 4, as
    happens after a poor start. That resets the optimiser's state, including its schedules. Each
    step evaluates one Hessian.

    Args:
        optimizer: An optax optimiser. It cannot use masks or labels by parameter name.

    Returns:
        An optimiser that is valid only as jaxml's `optimizer=` argument. It must be outermost, as
        in `whitened(optax.chain(...))`. An optimiser that is already whitened is returned as is.

    Raises:
        ValueError: If `optimizer` has no `update` attribute.
    """
    if not hasattr(optimizer, "update"):
        raise ValueError(f"whitened takes an optax optimiser, not {optimizer!r}")
    if isinstance(optimizer, WhitenedOptimiser):
        return optimizer

    def init_state(params: Array) -> _WhiteningState:
        if not isinstance(params, jax.Array):
            raise ValueError("whitened must be outermost, as in whitened(optax.chain(...))")
        zeros = jnp.zeros_like(params)
        return _WhiteningState(
            basis=jnp.diag(zeros),
            loss_scale=zeros.sum(),
            inner_state=standardise_optimiser(optimizer, ()).init(zeros),
        )

    def compute_update(
        gradient: Array,
        state: _WhiteningState,
        params: Array,
        *,
        task: "TrainingTask",
        keywords: Sequence[str],
        value: Array,
        value_fn: Callable[[Array], Array],
    ) -> tuple[Array, _WhiteningState]:
        inner_optimiser = standardise_optimiser(optimizer, keywords)
        new_basis, new_loss_scale = _compute_whitening_basis(task, params)
        scale_ratios = jnp.append(
            jnp.diagonal(state.basis) / jnp.diagonal(new_basis), state.loss_scale / new_loss_scale
        )
        is_stale = jnp.any(
            (scale_ratios > _MAX_SCALE_RATIO) | (scale_ratios < 1 / _MAX_SCALE_RATIO)
        )
        basis = jnp.where(is_stale, new_basis, state.basis)
        loss_scale = jnp.where(is_stale, new_loss_scale, state.loss_scale)
        # The origin does not move, so that weight decay still shrinks the parameters towards 0.
        coordinates = jax.scipy.linalg.solve_triangular(basis, params)
        # Some optimisers, such as `lookahead`, store the parameters that `init` receives.
        inner_state = jax.tree.map(
            functools.partial(jnp.where, is_stale),
            inner_optimiser.init(coordinates),
            state.inner_state,
        )

        def compute_scaled_loss(trial_coordinates: Array) -> Array:
            return value_fn(params + basis @ (trial_coordinates - coordinates)) / loss_scale

        step, inner_state = inner_optimiser.update(
            gradient @ basis / loss_scale,
            inner_state,
            coordinates,
            value=value / loss_scale,
            value_fn=compute_scaled_loss,
        )
        return basis @ step, _WhiteningState(basis, loss_scale, inner_state)

    return WhitenedOptimiser(init_state, compute_update)


def _compute_whitening_basis(task: "TrainingTask", position: Array) -> tuple[Array, Array]:
    """Return the `basis` and `loss_scale` at `position`.

    Basis vectors are shortened along directions in which the loss is nearly linear, because
    whitening would make them huge.
    """
    likelihood = task.likelihood
    layout = likelihood.layout
    fixed_masks = {
        name: task.fixed_masks.get(name, jnp.zeros(slot.unconstrained_shape, bool))
        for name, slot in layout.slots.items()
    }
    approximation = quadratic.DenseApproximation(
        fixed_mask=layout.join_unconstrained(fixed_masks),
        objective=likelihood.build_objective(task.dataset),
        origin=position,
        basis=None,
        should_decouple=bool(likelihood.predictors),
    )
    iterate = approximation.evaluate_iterate(position)
    gradient_magnitudes = jnp.abs(iterate.gradient @ iterate.covariance_factor)
    max_magnitude = jnp.sqrt(task.total_weight + jnp.abs(iterate.loss))
    tiny = jnp.finfo(gradient_magnitudes.dtype).tiny
    shrink_factors = jnp.minimum(1, max_magnitude / (gradient_magnitudes + tiny))
    summed_loss_scale = task.total_weight + jnp.sum((shrink_factors * gradient_magnitudes) ** 2)
    basis = iterate.covariance_factor * shrink_factors * jnp.sqrt(summed_loss_scale)
    log_steps = (jnp.abs(basis) * layout.link_scale_mask[:, None]).max(0)
    return basis / jnp.maximum(1, log_steps / _MAX_LOG_STEP), summed_loss_scale / task.total_weight
