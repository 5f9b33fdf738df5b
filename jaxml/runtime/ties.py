"""Correct derivatives at the points where a piecewise formula changes branch.

JAX differentiates each `max`, `min`, `abs`, `sign` and comparison by its own convention when the
operands are equal. A smooth function that combines several, such as
`max(x, 0) + log1p(exp(-abs(x)))`, then gets derivatives that belong to neither of its pieces.

Here every tie takes the branch that it would take after an infinitesimal step in one direction, so
the derivatives are those of a single piece. Forward-mode autodiff carries the step. A finite step
would change the value, could leave a parameter's range, and would be lost to rounding in a sum.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime import jaxprs
from jaxml.runtime.arrays import Array
from jaxml.runtime.jaxprs import Replacement, bind_equation

_BRANCH_SELECTORS: Mapping[str, Callable[..., Array]] = {
    "max": lambda side, first, second: jnp.where(side > 0, first, second),
    "min": lambda side, first, second: jnp.where(side < 0, first, second),
    "abs": lambda side, value: side * value,
    "sign": lambda side, value: side,
    "gt": lambda side, first, second: side > 0,
    "ge": lambda side, first, second: side > 0,
    "lt": lambda side, first, second: side < 0,
    "le": lambda side, first, second: side < 0,
}
"""The result of each primitive at a tie, given the sign of `first - second` after the step."""

_PARTLY_DIFFERENTIABLE_PRIMITIVES = frozenset(["igamma", "igammac", "regularized_incomplete_beta"])
"""JAX raises an exception for the first or second derivative of these in a shape parameter."""


def evaluate_with_resolved_ties(function: Callable[[Any], Array], arguments: Any) -> Array:
    """Return `function(arguments)`, with the derivatives of one adjacent piece at any tie.

    Where the function is discontinuous, as at the end of a support, its value and JAX's
    derivatives are kept. Equality tests and reductions such as `x.max()` are not changed.

    Args:
        function: Maps `arguments` to a floating-point scalar.
        arguments: A pytree of floating-point arrays.
    """
    leaves, treedef = jax.tree.flatten(arguments)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    jaxpr = jax.make_jaxpr(lambda *values: function(jax.tree.unflatten(treedef, values)))(*leaves)
    evaluate_original = functools.partial(_evaluate_scalar, jaxpr, jaxpr.consts)
    if not any(map(_contains_tie, jaxprs.list_connecting_equations(jaxpr))):
        return evaluate_original(*leaves)
    rewritten_jaxpr = jaxprs.rewrite_jaxpr(jaxpr, _rewrite_equation, _is_opaque)
    evaluate_rewritten = functools.partial(_evaluate_scalar, rewritten_jaxpr, jaxpr.consts)
    direction = _create_generic_direction(leaves)
    constants = jax.lax.stop_gradient(leaves)
    exact_value = evaluate_original(*constants)
    one_sided_limit, _ = jax.jvp(evaluate_rewritten, constants, direction)
    is_continuous = are_equal_to_rounding(one_sided_limit, exact_value)
    direction = [jnp.where(is_continuous, tangent, 0) for tangent in direction]
    return jax.jvp(evaluate_rewritten, leaves, direction)[0]


def are_equal_to_rounding(first: Array, second: Array) -> Array:
    """Return whether two log-densities agree in at least half of their digits."""
    tolerance = float(jnp.finfo(first.dtype).eps) ** 0.5
    return jnp.isclose(first, second, rtol=tolerance, atol=tolerance)


def _evaluate_scalar(jaxpr: Any, constants: list[Array], *arguments: Array) -> Array:
    return jaxprs.evaluate_jaxpr(jaxpr, *constants, *arguments)[0]


def _create_generic_direction(leaves: list[Array]) -> list[Array]:
    """Return a constant tangent for each leaf, such that no simple relation holds among entries."""
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.uniform(1, 2, leaf.shape), leaf.dtype) for leaf in leaves]


def _can_tie(equation: Any) -> bool:
    return equation.primitive.name in _BRANCH_SELECTORS and _is_real(equation.invars[0].aval)


def _contains_tie(equation: Any) -> bool:
    if _is_opaque(equation):
        return False
    return _can_tie(equation) or any(
        _contains_tie(nested_equation)
        for jaxpr in jaxprs.find_nested_jaxprs(equation)
        for nested_equation in jaxpr.eqns
    )


def _is_opaque(equation: Any) -> bool:
    """Return whether the equation calls a function whose branches must be left as they are.

    Those of a function with a custom rule do not affect its derivatives. A special function of JAX
    that reads bit patterns, as `betaln` does from JAX 0.12, has branches that no step can follow.
    """
    if jaxprs.has_custom_derivative(equation):
        return True
    return jaxprs.is_library_call(equation) and any(
        nested_equation.primitive.name == "bitcast_convert_type"
        for nested_equation in jaxprs.iter_equations(equation.params["jaxpr"])
    )


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _rewrite_equation(equation: Any, definitions: Mapping[Any, Any]) -> Replacement | None:
    if _can_tie(equation):
        return Replacement(functools.partial(_apply_with_resolved_tie, equation))
    if equation.primitive.name in _PARTLY_DIFFERENTIABLE_PRIMITIVES:
        return Replacement(_isolate_from_step(equation, has_tangent=False))
    if _is_opaque(equation):
        has_tangent = not jaxprs.is_equation_reverse_only(equation)
        return Replacement(_isolate_from_step(equation, has_tangent))
    return None


def _apply_with_resolved_tie(equation: Any, *operands: Array) -> Array:
    first = operands[0]
    second = operands[1] if len(operands) > 1 else jnp.zeros_like(first)
    side = _compute_tie_side(*jnp.broadcast_arrays(first, second))
    result_at_tie = _BRANCH_SELECTORS[equation.primitive.name](side, *operands)
    return jnp.where(side == 0, bind_equation(equation, *operands), result_at_tie)


@jax.custom_jvp
def _compute_tie_side(first: Array, second: Array) -> Array:
    """Return the sign of `first - second` after the step where they are equal, and otherwise 0.

    Only the derivative rule receives the step, so only it can return a non-zero value.
    """
    return jnp.zeros_like(first)


@_compute_tie_side.defjvp
def _compute_tie_side_from_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
    is_tied = (primals[0] == primals[1]) & jnp.isfinite(primals[0])
    is_above = is_tied & (tangents[0] > tangents[1])
    is_below = is_tied & (tangents[0] < tangents[1])
    side = is_above.astype(primals[0].dtype) - is_below.astype(primals[0].dtype)
    return side, jnp.zeros_like(side)


def _isolate_from_step(equation: Any, has_tangent: bool) -> Callable[..., Any]:
    """Return a function that applies `equation`, and leaves it intact under one `jax.jvp`.

    That `jvp` would otherwise inline the equation's custom rule, so that later derivatives could
    bypass it. Unless `has_tangent`, the step does not propagate to the results.
    """
    apply_equation = functools.partial(_apply_equation, equation)

    def compute_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        results = apply_equation(*primals)
        if has_tangent:
            return results, jax.jvp(apply_equation, *jax.lax.stop_gradient((primals, tangents)))[1]
        return results, jax.tree.map(_create_zero_tangent, results)

    isolated_function = jax.custom_jvp(lambda *operands: apply_equation(*operands))
    isolated_function.defjvp(compute_jvp)
    return lambda *operands: isolated_function(*operands)


def _apply_equation(equation: Any, *operands: Array) -> Any:
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


def _create_zero_tangent(array: Array) -> Array:
    return jnp.zeros_like(array) if _is_real(array) else np.zeros(array.shape, jax.dtypes.float0)
