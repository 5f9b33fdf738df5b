"""Explicit derivative rules, for functions whose automatic derivatives are slow to compile.

XLA emits a kernel for each quotient, logarithm or exponential whose result is used twice, and
duplicates all other arithmetic in every kernel that needs it. A kernel takes about 10 ms to
compile.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxml.runtime.arrays import Array

type SecondOrderExpansion = tuple[Array, list[Array], list[list[Array]]]
"""A value, its gradient and its Hessian."""


def define_custom_derivatives(
    expansion: Callable[..., SecondOrderExpansion],
) -> Callable[..., Array]:
    """Build an elementwise function from `expansion`, which returns a `SecondOrderExpansion`.

    Autodiff of the Hessian gives the higher derivatives. Arguments beyond the length of the
    gradient, such as counts, are not differentiated.
    """

    @jax.custom_jvp
    def compute_value(*arguments: Array) -> Array:
        return expansion(*arguments)[0]

    @jax.custom_jvp
    def compute_value_and_gradient(*arguments: Array) -> Any:
        return expansion(*arguments)[:2]

    @functools.partial(compute_value.defjvp, symbolic_zeros=True)
    def compute_value_jvp(primals: Any, tangents: Any) -> Any:
        result, gradient = compute_value_and_gradient(*primals)
        return result, _sum_tangent_products(gradient, tangents)

    @functools.partial(compute_value_and_gradient.defjvp, symbolic_zeros=True)
    def compute_gradient_jvp(primals: Any, tangents: Any) -> Any:
        result, gradient, hessian = expansion(*primals)
        gradient_tangents = [_sum_tangent_products(row, tangents) for row in hessian]
        return (result, gradient), (_sum_tangent_products(gradient, tangents), gradient_tangents)

    @functools.wraps(expansion)
    def evaluate_elementwise(*arguments: Array) -> Array:
        dtype = jnp.result_type(1.0, *arguments)
        return compute_value(*jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in arguments)))

    return evaluate_elementwise


def _sum_tangent_products(partials: Sequence[Array], tangents: Sequence[Array]) -> Array:
    pairs = zip(partials, tangents, strict=False)
    terms = [
        partial * tangent for partial, tangent in pairs if not isinstance(tangent, SymbolicZero)
    ]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(partials[0])


def insert_fusion_barrier(value: Array) -> Array:
    """Return `value`, and make XLA compute it once, in a single kernel.

    It is divided by a 1 that XLA cannot constant-fold. `lax.optimization_barrier` does not work,
    because XLA removes it too early.
    """
    return value / jnp.where(jnp.isnan(value), 2, 1).astype(value.dtype)
