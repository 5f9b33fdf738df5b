"""Integrals over (0, inf) that can be differentiated to any order, in either mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxml.runtime.arrays import Array

_FIRST_NODE = -3.6
_NODE_SPACING = 0.1
_MAX_NODE_COUNT = 1000


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def integrate_half_line(integrand: Callable[..., Any], *arguments: Array) -> Any:
    """Integrate `integrand(x, *arguments)` over x > 0, for scalar `arguments` of one dtype.

    The integrand must be smooth, positive and unimodal, vary on no scale much below 1, and decay at
    least exponentially. This is the trapezium rule after the substitution x = exp(u - exp(-u)).
    Derivatives are computed as further integrals in the same loop, so no iteration is stored.
    """
    zero = jnp.zeros((), jnp.result_type(*arguments))
    relative_tolerance = jnp.finfo(zero.dtype).eps / 100

    def add_node(state: Any) -> Any:
        node_index, _, totals = state
        u = _FIRST_NODE + _NODE_SPACING * node_index
        exp_minus_u = jnp.exp(-u)
        x = jnp.exp(u - exp_minus_u)
        weight = _NODE_SPACING * x * (1 + exp_minus_u)
        values = integrand(x, *arguments)
        totals = jax.tree.map(lambda total, value: total + weight * value, totals, values)
        is_significant = (
            weight * jax.tree.leaves(values)[0] > relative_tolerance * jax.tree.leaves(totals)[0]
        )
        return node_index + 1, is_significant & (node_index < _MAX_NODE_COUNT), totals

    totals = jax.tree.map(lambda _: zero, jax.eval_shape(integrand, zero, *arguments))
    return jax.lax.while_loop(lambda state: state[1], add_node, (zero, True, totals))[2]


def _compute_integral_jvp(integrand: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    active_indices = [
        index for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)
    ]

    def evaluate_with_partials(x: Array, *arguments: Array) -> Any:
        def compute_partial(index: int) -> Any:
            def evaluate_in_argument(value: Array) -> Any:
                return integrand(x, *arguments[:index], value, *arguments[index + 1 :])

            return jax.jvp(
                evaluate_in_argument, (arguments[index],), (jnp.ones_like(arguments[index]),)
            )[1]

        return integrand(x, *arguments), [compute_partial(index) for index in active_indices]

    def compute_output_tangent(*partials: Array) -> Array:
        return sum(
            partial * tangents[index]
            for index, partial in zip(active_indices, partials, strict=True)
        )

    value, partials = integrate_half_line(evaluate_with_partials, *primals)
    return value, jax.tree.map(compute_output_tangent, *partials)


integrate_half_line.defjvp(_compute_integral_jvp, symbolic_zeros=True)
