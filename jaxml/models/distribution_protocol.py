"""Accessors for another library's distribution object, of which only `log_prob` is required.

The optional attributes have the names that NumPyro and distrax use.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxml.runtime.arrays import Array, Shape


def get_row_shape(distribution: Any) -> Shape | None:
    """Return the shape of one draw, or None if the distribution does not declare it."""
    if not hasattr(distribution, "event_shape"):
        return None
    return (*getattr(distribution, "batch_shape", ()), *distribution.event_shape)


def get_support(distribution: Any) -> Any:
    """Return the distribution's `support`, a predicate, or None if it has none."""
    try:
        support = getattr(distribution, "support", None)
    except NotImplementedError:
        return None
    return support if _is_checkable(support) else None


def get_support_bounds(distribution: Any) -> tuple[Array, Array]:
    """Return the lower and upper bounds of a scalar support. An undeclared bound is infinite."""
    support = get_support(distribution)
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def is_in_support(distribution: Any, y: Array) -> Array:
    """Return whether every entry of `y` is in the distribution's `support`, if it has one."""
    support = get_support(distribution)
    return jnp.all(True if support is None else support(jnp.asarray(y)))


def has_valid_arguments(distribution: Any) -> Array:
    """Return whether the distribution and those that it contains meet their `arg_constraints`."""
    # An argument that is absent from the instance's dict is a lazy function of the others.
    flags = [
        jnp.all(constraint(jnp.asarray(vars(component)[name])))
        for component in _iter_distributions(distribution, set())
        for name, constraint in getattr(component, "arg_constraints", {}).items()
        if vars(component).get(name) is not None and _is_checkable(constraint)
    ]
    return jnp.array(flags, bool).all()


def remove_probability_clipping(distribution: Any, log_prob: Array) -> Array:
    """Return `log_prob`, with -inf for an outcome that is impossible because `probs` is 0 or 1.

    NumPyro clips `probs` to the open interval. That gives such an outcome a finite log-probability
    with a derivative of 0, so a regression could converge by ignoring its row.
    """
    if "probs" not in getattr(distribution, "arg_constraints", {}):
        return log_prob
    probs = jnp.asarray(distribution.probs, float)
    float_info = jnp.finfo(probs.dtype)
    is_one = probs > 1 - float_info.eps
    has_class_axis = probs.ndim > jnp.ndim(log_prob)
    is_degenerate = is_one.any(-1) if has_class_axis else is_one | (probs < float_info.tiny)
    return jnp.where(is_degenerate & (log_prob < math.log(float_info.eps) / 2), -jnp.inf, log_prob)


def draw_sample(distribution: Any, key: Array) -> Array:
    """Return one draw. distrax takes `key` as the keyword `seed`, and NumPyro by position."""
    if "seed" in inspect.signature(distribution.sample).parameters:
        return jnp.asarray(distribution.sample(seed=key))
    return jnp.asarray(distribution.sample(key))


def compute_mean(distribution: Any) -> Array:
    """Return the mean, which is a method in distrax and a property in NumPyro."""
    mean = distribution.mean
    return jnp.asarray(mean() if callable(mean) else mean, float)


def _is_checkable(constraint: Any) -> bool:
    """Return False for None, and for NumPyro's placeholder `dependent`, which raises if called."""
    return callable(constraint) and type(constraint).__name__ != "_Dependent"


def _iter_distributions(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield `value` if it is a distribution, and the distributions among its attributes."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_distributions(item, visited_ids)
    elif hasattr(value, "log_prob") and hasattr(value, "__dict__") and id(value) not in visited_ids:
        visited_ids.add(id(value))
        yield value
        yield from _iter_distributions(list(vars(value).values()), visited_ids)
