"""Exclusion of the unselected branch of `jnp.where` from derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def only_if(used: ArrayLike, arguments: Any) -> Any:
    """Return `arguments` unchanged, with zero derivatives where `used` is false.

    `jnp.where` propagates a zero cotangent into its unselected branch, where 0 * inf gives NaN.
    Passing that branch's inputs through this function discards the NaN.

    Args:
        used: A Boolean that broadcasts against each leaf: whether the branch is selected.
        arguments: A pytree of arrays.

    Returns:
        A pytree of JAX arrays with the same structure and values.
    """
    return jax.tree.map(lambda x: jnp.where(used, x, jax.lax.stop_gradient(x)), arguments)
