"""Conditionals and loops that work on the host, for any number of members, and under a trace."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime.arrays import Array


def select_tree[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Return each member's part of `on_true` if its `condition` holds, and else of `on_false`."""
    if isinstance(condition, (np.bool_, bool)):
        return on_true if condition else on_false
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda *leaves: jnp.where(condition, *leaves), on_true, on_false)

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        rank = max(np.ndim(true_leaf), np.ndim(false_leaf), 1)
        return np.where(condition.reshape(-1, *[1] * (rank - 1)), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def run_while_loop[Tree](
    should_continue: Callable[[Tree], Array], update_state: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """Apply `update_state` to each member's `state` while `should_continue` holds for it."""
    active_mask = should_continue(state)
    if isinstance(active_mask, jax.Array):
        return jax.lax.while_loop(should_continue, update_state, state)
    while active_mask.any():
        state = select_tree(active_mask, update_state(state), state)
        active_mask = should_continue(state)
    return state


def map_first_entries[Tree](function: Callable[[Array], Tree], count: Array, capacity: int) -> Tree:
    """Stack `function(index)` for indices below a traced `count`, and zeros to `capacity`."""
    # `jit` lets the shapes and the loop share one trace.
    jitted_function = jax.jit(function)

    def store_entry(index: Array, outputs: Tree) -> Tree:
        return jax.tree.map(
            lambda old, new: old.at[index].set(new), outputs, jitted_function(index)
        )

    first_index = jnp.zeros_like(count)
    outputs = jax.tree.map(
        lambda array: jnp.zeros((capacity, *array.shape), array.dtype),
        jitted_function.eval_shape(first_index),
    )
    return jax.lax.fori_loop(first_index, count, store_entry, outputs)
