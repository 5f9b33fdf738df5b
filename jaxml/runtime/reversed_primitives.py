"""How to apply a JAX primitive to operands whose axes are in reverse order.

Each rule takes an equation and its reversed operands, and returns the reversed results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxml.runtime.arrays import Array, Shape
from jaxml.runtime.jaxprs import bind_equation

ELEMENTWISE_PRIMITIVES = frozenset(
    """
    abs add add_any and atan atan2 bessel_i0e bessel_i1e cbrt ceil clamp convert_element_type copy
    cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le
    lgamma log log1p logistic lt max min mul ne neg not or polygamma pow rem round rsqrt select_n
    sign sin sinh sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)

_REDUCTION_PRIMITIVES = "argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"

_MAX_EXPANDED_CONTRACTION_SIZE = 32
"""A product with a shared matrix over more terms is left to the matrix multiplication library."""


def reverse_axes(array: Array) -> Array:
    return array if jnp.ndim(array) < 2 else lax.transpose(array, range(array.ndim)[::-1])


def find_rule(equation: Any) -> Callable[..., Any] | None:
    """Return the rule for `equation`, or None if it needs its operands in the original order."""
    name = equation.primitive.name
    if name == "dot_general" and not _is_small_product(equation):
        return None
    if name == "reshape" and equation.params["dimensions"] is not None:
        return None
    return _RULES.get(name)


def _reverse_indices(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(rank - 1 - int(axis) for axis in reversed(axes))


def _get_result_shape(equation: Any) -> Shape:
    return equation.outvars[0].aval.shape[::-1]


def _apply_reduction(equation: Any, array: Array) -> Array:
    axes = _reverse_indices(equation.params["axes"], jnp.ndim(array))
    return bind_equation(equation, array, axes=axes)


def _apply_broadcast(equation: Any, array: Array) -> Array:
    shape = _get_result_shape(equation)
    axes = _reverse_indices(equation.params["broadcast_dimensions"], len(shape))
    return lax.broadcast_in_dim(array, shape, axes)


def _apply_reshape(equation: Any, array: Array) -> Array:
    """A first axis that the reshape keeps, such as the members', stays last throughout."""
    old_shape = equation.invars[0].aval.shape
    new_shape = equation.outvars[0].aval.shape
    if [size for size in old_shape if size != 1] == [size for size in new_shape if size != 1]:
        return lax.reshape(array, new_shape[::-1])
    if old_shape[0] != new_shape[0]:
        return reverse_axes(lax.reshape(reverse_axes(array), new_shape))
    rotated = jnp.moveaxis(reverse_axes(array), 0, -1).reshape(*new_shape[1:], new_shape[0])
    return reverse_axes(jnp.moveaxis(rotated, -1, 0))


def _apply_squeeze(equation: Any, array: Array) -> Array:
    return lax.reshape(array, _get_result_shape(equation))


def _apply_transpose(equation: Any, array: Array) -> Array:
    return lax.transpose(array, _reverse_indices(equation.params["permutation"], array.ndim))


def _apply_slice(equation: Any, array: Array) -> Array:
    params = equation.params
    strides = params["strides"] and params["strides"][::-1]
    return lax.slice(array, params["start_indices"][::-1], params["limit_indices"][::-1], strides)


def _apply_dynamic_slice(equation: Any, array: Array, *start_indices: Array) -> Array:
    sizes = _get_result_shape(equation)
    return bind_equation(equation, array, *start_indices[::-1], slice_sizes=sizes)


def _apply_pad(equation: Any, array: Array, fill_value: Array) -> Array:
    return lax.pad(array, fill_value, equation.params["padding_config"][::-1])


def _apply_iota(equation: Any) -> Array:
    shape = _get_result_shape(equation)
    axis = len(shape) - 1 - equation.params["dimension"]
    return lax.broadcasted_iota(equation.params["dtype"], shape, axis)


def _apply_along_axis(equation: Any, *arrays: Array) -> Any:
    """Apply a primitive that joins, splits or accumulates along one axis."""
    name = "axis" if "axis" in equation.params else "dimension"
    rank = max(atom.aval.ndim for atom in [*equation.invars, *equation.outvars])
    return bind_equation(equation, *arrays, **{name: rank - 1 - equation.params[name]})


def _is_small_product(equation: Any) -> bool:
    (contracted_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    shape = equation.invars[0].aval.shape
    is_short = all(shape[axis] <= _MAX_EXPANDED_CONTRACTION_SIZE for axis in contracted_axes)
    return is_short or bool(batch_axes)


def _apply_product(equation: Any, left: Array, right: Array) -> Array:
    """Write `dot_general` as a product and a sum, which XLA fuses with their neighbours."""
    contracted_axes, batch_axes = equation.params["dimension_numbers"]
    result_type = equation.outvars[0].aval
    factors = []
    for side, array in enumerate([left, right]):
        shared_axes = [*batch_axes[side], *contracted_axes[side]]
        own_axes = [axis for axis in range(jnp.ndim(array)) if axis not in shared_axes]
        order = [*batch_axes[side], *own_axes, *contracted_axes[side]]
        array = lax.transpose(array, _reverse_indices(order, len(order)))
        # The result has the batch axes, then the other axes of `left`, then those of `right`.
        absent_count = result_type.ndim - len(batch_axes[side]) - len(own_axes)
        start_axis = len(contracted_axes[side]) + side * len(own_axes)
        array = lax.expand_dims(array, range(start_axis, start_axis + absent_count))
        factors.append(array.astype(result_type.dtype))
    summed_axes = tuple(range(len(contracted_axes[0])))
    return (factors[0] * factors[1]).sum(summed_axes, result_type.dtype)


_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _apply_broadcast,
    "dot_general": _apply_product,
    "dynamic_slice": _apply_dynamic_slice,
    "iota": _apply_iota,
    "pad": _apply_pad,
    "reshape": _apply_reshape,
    "slice": _apply_slice,
    "squeeze": _apply_squeeze,
    "transpose": _apply_transpose,
    **dict.fromkeys(ELEMENTWISE_PRIMITIVES, bind_equation),
    **dict.fromkeys([*_REDUCTION_PRIMITIVES, "reduce_prod", "reduce_sum"], _apply_reduction),
    **dict.fromkeys(["concatenate", "cumsum", "split", "stack", "unstack"], _apply_along_axis),
}
