"""One calling convention for optax's optimisers, whose `update` functions differ."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxml.runtime.arrays import Array

UPDATE_KEYWORD_SETS = (
    # Line searches, Polyak steps, `momo` and `reduce_on_plateau`
    ("value", "grad", "value_fn"),
    # `sophia`
    ("value", "grad", "value_fn", "obj_fn"),
    # `sam`
    ("grad_fn",),
)
"""The extra arguments of `update`, in the order in which they are tried. No set suits all:
line searches and `sam` reject keywords that they do not know, and `chain` hides its members."""


class _LookaheadState(NamedTuple):
    slow_params: Any
    inner_state: optax.OptState


def standardise_optimiser(
    optimizer: Any, keywords: Sequence[str]
) -> optax.GradientTransformationExtraArgs:
    """Adapt `optimizer` to the signature `update(gradient, state, params, *, value, value_fn)`.

    Args:
        optimizer: Any object with optax's `init` and `update`.
        keywords: The extra arguments to pass to `optimizer.update`: one of `UPDATE_KEYWORD_SETS`.
    """

    def init_state(params: Any) -> optax.OptState:
        if _needs_lookahead_params(optimizer, params):
            return _LookaheadState(params, optimizer.init(optax.LookaheadParams(params, params)))
        return optimizer.init(params)

    def compute_update(
        gradient: Any, state: Any, params: Any, *, value: Array, value_fn: Callable[[Any], Array]
    ) -> tuple[Any, optax.OptState]:
        available_args = {
            "value": value,
            "grad": gradient,
            "value_fn": value_fn,
            "obj_fn": value_fn,
            "grad_fn": lambda params, _: jax.grad(value_fn)(params),
        }
        extra_args = {
            name: available_args[name] for name in keywords if _supports_extra_args(optimizer)
        }
        if isinstance(state, _LookaheadState):
            # The gradient is that of the fast parameters, so they are the solver's position.
            lookahead_params = optax.LookaheadParams(fast=params, slow=state.slow_params)
            lookahead_steps, inner_state = optimizer.update(
                gradient, state.inner_state, lookahead_params, **extra_args
            )
            steps = lookahead_steps.fast
            slow_params = optax.apply_updates(state.slow_params, lookahead_steps.slow)
            state = _LookaheadState(slow_params, inner_state)
        else:
            steps, state = optimizer.update(gradient, state, params, **extra_args)
        return jax.tree.map(_reshape_step, steps, params), state

    return optax.GradientTransformationExtraArgs(init_state, compute_update)


def _supports_extra_args(optimizer: Any) -> bool:
    if isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return True
    # `MultiSteps` accepts extra arguments, though it is not a `GradientTransformationExtraArgs`.
    parameters = inspect.signature(optimizer.update).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _needs_lookahead_params(optimizer: Any, params: Any) -> bool:
    """Return whether `optimizer` contains `lookahead`. Inside `chain`, only the state shows it."""

    def is_lookahead_state(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    try:
        # Given plain parameters instead, `lookahead` would log a warning.
        state = optimizer.init(optax.LookaheadParams(params, params))
    except Exception:
        # `init` reads parameters by name, perhaps in user code, so it rejects `LookaheadParams`.
        return False
    return any(map(is_lookahead_state, jax.tree.leaves(state, is_lookahead_state)))


def _reshape_step(step: Array, param: Array) -> Array:
    """Reshape `step` like `param`, since some optimisers return shape (1,) for a scalar.

    A step of any other size is an error, because it would be broadcast silently.
    """
    if jnp.size(step) != param.size:
        raise ValueError(
            f"the optimiser returned an update of shape {jnp.shape(step)} for a parameter of "
            f"shape {param.shape}"
        )
    return jnp.reshape(step, param.shape)
