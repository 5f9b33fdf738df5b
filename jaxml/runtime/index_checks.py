"""A jaxpr rewrite under which an out-of-range index gives NaN.

JAX clamps such an index, or drops its update, which would turn invalid data into a plausible fit.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.runtime import jaxprs
from jaxml.runtime.arrays import Array
from jaxml.runtime.jaxprs import Replacement, bind_equation

_Mode = jax.lax.GatherScatterMode


def add_index_checks(jaxpr: Any) -> Any:
    """Return `jaxpr` with NaN for each result of an out-of-range index.

    An integer result becomes the minimum of its dtype, which is not a valid index either. If no
    equation needs a check, the same object is returned.
    """
    return jaxprs.rewrite_jaxpr(jaxpr, _check_equation)


def _check_equation(equation: Any, definitions: Mapping[Any, Any]) -> Replacement | None:
    if jaxprs.get_high_primitive(equation) is not None:
        return _check_high_primitive(equation)
    match equation.primitive.name:
        case "gather":
            return _check_gather(equation)
        case "dynamic_slice":
            return _check_dynamic_slice(equation)
        case "scatter-add":
            return _check_scatter_add(equation)
        case "cond" | "select_n":
            return _check_switch(equation, definitions)
    return None


def _check_gather(equation: Any) -> Replacement | None:
    fill_value = _get_fill_value(equation.outvars[0].aval.dtype)
    if fill_value is None or not _is_clamped_implicitly(equation.params):
        return None
    return Replacement(
        functools.partial(bind_equation, equation, mode=_Mode.FILL_OR_DROP, fill_value=fill_value)
    )


def _is_clamped_implicitly(gather_params: Mapping[str, Any]) -> bool:
    """Return whether a gather clamps its indices although the user did not request that.

    Under `vmap`, `x[i]` becomes a gather in CLIP mode. Unlike one from an explicit `mode="clip"`,
    it does not collapse the indexed axes.
    """
    dimension_numbers = gather_params["dimension_numbers"]
    mode = gather_params["mode"]
    slice_sizes = gather_params["slice_sizes"]
    is_single_entry = all(slice_sizes[axis] == 1 for axis in dimension_numbers.start_index_map[:1])
    is_vmapped_index = (
        mode == _Mode.CLIP and is_single_entry and not dimension_numbers.collapsed_slice_dims
    )
    return is_vmapped_index or mode == _Mode.PROMISE_IN_BOUNDS


def _check_dynamic_slice(equation: Any) -> Replacement | None:
    if _get_fill_value(equation.outvars[0].aval.dtype) is None:
        return None

    def slice_with_check(array: Array, *start_indices: Array) -> Array:
        axes = zip(start_indices, array.shape, equation.params["slice_sizes"], strict=True)
        out_of_range_flags = [
            (start < 0) | (start >= length) for start, length, size in axes if size == 1
        ]
        is_out_of_range = jnp.array(out_of_range_flags).any()
        return _fill_if_invalid(is_out_of_range, bind_equation(equation, array, *start_indices))

    return Replacement(slice_with_check)


def _check_scatter_add(equation: Any) -> Replacement | None:
    """Check for an index that is too large, whose update `segment_sum` would drop.

    A negative index is an explicit request to drop the update, so it is accepted.
    """
    is_inexact = jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
    if not is_inexact or equation.params["mode"] != _Mode.FILL_OR_DROP:
        return None

    def add_with_check(array: Array, indices: Array, updates: Array) -> Array:
        indexed_axes = equation.params["dimension_numbers"].scatter_dims_to_operand_dims
        is_out_of_range = (indices >= np.take(array.shape, np.array(indexed_axes, int))).any()
        return _fill_if_invalid(is_out_of_range, bind_equation(equation, array, indices, updates))

    return Replacement(add_with_check)


def _check_switch(equation: Any, definitions: Mapping[Any, Any]) -> Replacement | None:
    """Check the branch index of a `lax.switch`, which traces to a `clamp` and then a `cond`.

    Under `vmap` the `cond` becomes a `select_n`, whose index may have been broadcast.
    """

    def find_definition(atom: Any, primitive_name: str) -> Any:
        definition = definitions.get(atom) if isinstance(atom, jaxprs.Var) else None
        return definition if definition and definition.primitive.name == primitive_name else None

    broadcast = find_definition(equation.invars[0], "broadcast_in_dim")
    clamp = find_definition((broadcast or equation).invars[0], "clamp")
    if clamp is None or not _is_called_by_switch(clamp):
        return None
    # The conversion to int32 wraps around, so the index is compared before it.
    conversion = find_definition(clamp.invars[1], "convert_element_type")
    is_narrowed = conversion and jnp.issubdtype(conversion.invars[0].aval.dtype, jnp.integer)
    unclamped_index = conversion.invars[0] if is_narrowed else clamp.invars[1]

    def select_with_check(*operands_and_index: Array) -> Any:
        *operands, index = operands_and_index
        if broadcast:
            index = bind_equation(broadcast, index)
        results = bind_equation(equation, *operands)
        return jax.tree.map(functools.partial(_fill_if_invalid, index != operands[0]), results)

    return Replacement(select_with_check, [unclamped_index])


def _is_called_by_switch(clamp: Any) -> bool:
    """Inspect the traceback, which alone distinguishes this equation from a user's `lax.clamp`."""
    traceback = clamp.source_info.traceback
    names = [frame.function_name for frame in traceback.frames] if traceback else []
    return ("clamp", "switch") in itertools.pairwise(names)


def _check_high_primitive(equation: Any) -> Replacement | None:
    """Check the indices in a high primitive, and keep the primitive for its derivative rules.

    Its index-checked expansion is evaluated as well, and overrides each result that differs.
    """
    # Without a nested program it is an operation such as `searchsorted`, which takes no index.
    # An effect, such as a write to a reference, must not happen twice.
    if not jaxprs.has_nested_code(equation) or equation.effects:
        return None
    expansion = jaxprs.expand_high_primitive(equation)
    checked_expansion = add_index_checks(expansion)
    if checked_expansion is expansion:
        return None

    def merge_results(result: Array, checked_result: Array) -> Array:
        is_inexact = jnp.issubdtype(result.dtype, jnp.inexact)
        return _fill_if_invalid(jnp.isnan(checked_result), result) if is_inexact else checked_result

    def evaluate_with_check(*operands: Array) -> list[Array]:
        constants = jax.lax.stop_gradient(operands)
        checked_results = jaxprs.evaluate_jaxpr(checked_expansion, *expansion.consts, *constants)
        return list(map(merge_results, bind_equation(equation, *operands), checked_results))

    return Replacement(evaluate_with_check)


def _fill_if_invalid(is_invalid: Array, array: Array) -> Array:
    fill_value = _get_fill_value(array.dtype)
    return array if fill_value is None else jnp.where(is_invalid, fill_value, array)


def _get_fill_value(dtype: Any) -> float | None:
    """Return the value that marks an invalid result. Booleans and random keys have none."""
    if not jnp.issubdtype(dtype, jnp.number):
        return None
    return np.nan if jnp.issubdtype(dtype, jnp.inexact) else np.iinfo(dtype).min
