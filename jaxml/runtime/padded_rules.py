"""How each primitive without a nested program is evaluated on padded arrays.

A *row axis* has the symbolic length `n + offset`, where `n` is the row count. Its first
`row_count + offset` entries are *real*, and the others are padding.

Every rule keeps one invariant: each padding entry is a copy of the last real entry. Padding thus
repeats a computation that the unpadded function also does, so it cannot introduce a NaN or an
infinity into a value or a derivative.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend import source_info_util

from jaxml.runtime.arrays import Array, Shape
from jaxml.runtime.reversed_primitives import ELEMENTWISE_PRIMITIVES
from jaxml.runtime.symbolic_rows import UnsupportedPaddingError

_ROW_LOCAL_PRIMITIVES = ELEMENTWISE_PRIMITIVES | frozenset(
    """
    acos acosh asin asinh atanh bitcast_convert_type broadcast_in_dim complex conj igamma igammac
    imag log2 nextafter one_minus_square polynomial real regularized_incomplete_beta shift_left
    shift_right_arithmetic shift_right_logical squeeze stack tile transpose unstack zeta
    """.split()  # noqa: SIM905
)
"""Primitives that map copies of a row to copies of its result."""

_IDEMPOTENT_REDUCTIONS = "argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"
"""Reductions whose result does not change if the last entry is repeated."""

_IDENTITIES = {"reduce_sum": 0, "reduce_prod": 1, "cumsum": 0, "cumprod": 1}

_Mode = lax.GatherScatterMode


@dataclass(frozen=True)
class Padding:
    """The relation of a symbolic row count to padded arrays.

    Attributes:
        row_dimension: The symbolic row count `n`.
        min_row_count: The least value of `n`.
        padded_row_count: The value of `n` in the shapes of the padded arrays.
        row_count: The actual value of `n`, as a traced integer.
    """

    row_dimension: Any
    min_row_count: int
    padded_row_count: int
    row_count: Array

    def get_offset(self, dimension: Any) -> int:
        """Return `dimension - n`, and raise unless `dimension` is the length of a row axis."""
        offset = dimension - self.row_dimension
        if is_symbolic_dim(offset) or self.min_row_count + offset < 1:
            raise UnsupportedPaddingError(f"an axis has the length {dimension} for n rows")
        return int(offset)

    def get_real_length(self, dimension: Any) -> Array:
        return self.row_count + self.get_offset(dimension)

    def substitute_lengths(self, value: Any) -> Any:
        """Replace each symbolic length in a primitive's parameter with the padded one."""
        if type(value) is tuple:
            return tuple(map(self.substitute_lengths, value))
        return self.padded_row_count + self.get_offset(value) if is_symbolic_dim(value) else value

    def build_real_mask(self, shape: Shape, axis: int) -> Array:
        """Return the mask of the entries that are real on the row `axis` of a symbolic `shape`."""
        indices = lax.broadcasted_iota(self.row_count.dtype, self.substitute_lengths(shape), axis)
        return indices < self.get_real_length(shape[axis])

    def fill_padding(self, array: Array, shape: Shape, axes: Sequence[int], value: Any) -> Array:
        """Set the padding on those of `axes` that are row axes to `value`."""
        for axis in _find_row_axes(shape):
            if axis in axes:
                array = jnp.where(
                    self.build_real_mask(shape, axis), array, jnp.asarray(value, array.dtype)
                )
        return array

    def repeat_last_row(self, array: Array, shape: Shape) -> Array:
        """Restore the invariant for an array whose real entries are right."""
        for axis in _find_row_axes(shape):
            last_row = jnp.take(array, self.get_real_length(shape[axis]) - 1, axis, mode="clip")
            real_mask = self.build_real_mask(shape, axis)
            array = jnp.where(real_mask, array, jnp.expand_dims(last_row, axis))
        return array

    def bind_equation(self, equation: Any, *operands: Array, **changed_params: Any) -> Any:
        """Apply the equation's primitive with padded lengths in its parameters."""
        primitive = equation.primitive
        params = {name: self.substitute_lengths(value) for name, value in equation.params.items()}
        # `index_checks` reads the traceback of an equation.
        with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
            return primitive.bind(*operands, **primitive.get_bind_params(params | changed_params))


def apply_rule(padding: Padding, equation: Any, operands: Sequence[Array]) -> Any:
    """Return the padded results of `equation`, or raise `UnsupportedPaddingError`."""
    name = equation.primitive.name
    if name in _ROW_LOCAL_PRIMITIVES or name in _IDEMPOTENT_REDUCTIONS:
        return padding.bind_equation(equation, *operands)
    require_support(equation, name in _RULES)
    return _RULES[name](padding, equation, *operands)


def require_support(equation: Any, is_supported: bool) -> None:
    if not is_supported:
        raise UnsupportedPaddingError(f"this use of {equation.primitive.name} has no padding rule")


def _find_row_axes(shape: Shape) -> list[int]:
    return [axis for axis, dimension in enumerate(shape) if is_symbolic_dim(dimension)]


def _get_shape(equation: Any, operand_index: int = 0) -> Shape:
    return equation.invars[operand_index].aval.shape


def _bind_and_repeat(padding: Padding, equation: Any, *operands: Array) -> Array:
    result = padding.bind_equation(equation, *operands)
    return padding.repeat_last_row(result, equation.outvars[0].aval.shape)


def _evaluate_dimension(padding: Padding, equation: Any) -> Array:
    """Return the actual value of an axis length, or of the size of an array with a row axis."""
    dimension = equation.params["dim"]
    factor, remainder = divmod(dimension, padding.row_dimension)
    if is_symbolic_dim(factor) or is_symbolic_dim(remainder):
        value = padding.get_real_length(dimension)
    else:
        value = factor * padding.row_count + remainder
    return value.astype(equation.outvars[0].aval.dtype)


def _evaluate_reduction(padding: Padding, equation: Any, array: Array) -> Array:
    identity = _IDENTITIES[equation.primitive.name]
    array = padding.fill_padding(array, _get_shape(equation), equation.params["axes"], identity)
    return padding.bind_equation(equation, array)


def _evaluate_cumulative(padding: Padding, equation: Any, array: Array) -> Array:
    name = equation.primitive.name
    axis = equation.params["axis"]
    if name in _IDENTITIES:
        array = padding.fill_padding(array, _get_shape(equation), [axis], _IDENTITIES[name])
    elif equation.params["reverse"]:
        require_support(equation, not is_symbolic_dim(_get_shape(equation)[axis]))
    return _bind_and_repeat(padding, equation, array)


def _evaluate_product(padding: Padding, equation: Any, left: Array, right: Array) -> Array:
    (left_axes, right_axes), _ = equation.params["dimension_numbers"]
    left = padding.fill_padding(left, _get_shape(equation, 0), left_axes, 0)
    right = padding.fill_padding(right, _get_shape(equation, 1), right_axes, 0)
    return padding.bind_equation(equation, left, right)


def _evaluate_reshape(padding: Padding, equation: Any, array: Array) -> Array:
    """A reshape is row-local if it merges and splits only the axes between row axes."""

    def describe_row_axes(shape: Shape) -> list[tuple[Any, Any]]:
        return [(math.prod(shape[:axis]), shape[axis]) for axis in _find_row_axes(shape)]

    result_shape = equation.outvars[0].aval.shape
    keeps_rows = describe_row_axes(_get_shape(equation)) == describe_row_axes(result_shape)
    require_support(equation, keeps_rows and equation.params["dimensions"] is None)
    return padding.bind_equation(equation, array)


def _evaluate_along_other_axis(padding: Padding, equation: Any, *operands: Array) -> Any:
    axis = equation.params["dimension" if equation.primitive.name == "sort" else "axis"]
    require_support(equation, not is_symbolic_dim(_get_shape(equation)[axis]))
    return padding.bind_equation(equation, *operands)


def _evaluate_matrix_function(padding: Padding, equation: Any, *operands: Array) -> Any:
    require_support(equation, not _find_row_axes(_get_shape(equation)[-2:]))
    return padding.bind_equation(equation, *operands)


def _evaluate_reverse(padding: Padding, equation: Any, array: Array) -> Array:
    shape = _get_shape(equation)
    for axis in equation.params["dimensions"]:
        if is_symbolic_dim(shape[axis]):
            indices = padding.get_real_length(shape[axis]) - 1 - jnp.arange(array.shape[axis])
            array = jnp.take(array, jnp.maximum(indices, 0), axis, mode="clip")
        else:
            array = lax.rev(array, (axis,))
    return array


def _evaluate_concatenate(padding: Padding, equation: Any, *operands: Array) -> Array:
    axis = equation.params["dimension"]
    result = padding.bind_equation(equation, *operands)
    lengths = [atom.aval.shape[axis] for atom in equation.invars]
    if not any(map(is_symbolic_dim, lengths)):
        return result
    # The result has a row axis, so exactly one operand has. Those after it follow its real rows.
    (row_operand_index,) = _find_row_axes(tuple(lengths))
    if suffix := operands[row_operand_index + 1 :]:
        start_index = padding.get_real_length(sum(lengths[: row_operand_index + 1]))
        result = lax.dynamic_update_slice_in_dim(
            result, lax.concatenate(suffix, axis), start_index, axis
        )
        return padding.repeat_last_row(result, equation.outvars[0].aval.shape)
    return result


def _evaluate_pad(padding: Padding, equation: Any, array: Array, value: Array) -> Array:
    shape = _get_shape(equation)
    widths = equation.params["padding_config"]
    require_support(equation, not any(map(is_symbolic_dim, jax.tree.leaves(widths))))
    require_support(equation, not any(widths[axis][2] for axis in _find_row_axes(shape)))
    array = padding.fill_padding(array, shape, range(len(shape)), value)
    return _bind_and_repeat(padding, equation, array, value)


def _evaluate_slice(padding: Padding, equation: Any, array: Array) -> Array:
    start_indices = equation.params["start_indices"]
    # A slice from `n + offset` has a fixed size, so move the last real rows to the end.
    for axis in _find_row_axes(start_indices):
        shift = padding.padded_row_count - padding.row_count
        array = jnp.take(array, jnp.arange(array.shape[axis]) - shift, axis, mode="clip")
    return _bind_and_repeat(padding, equation, array)


def _convert_start_index(
    padding: Padding, index: Array, dimension: Any, window_size: Any, should_clamp: bool
) -> Array:
    """Return the start of a window on the padded axis, for its start on the unpadded one.

    Unless it is clamped, an index that is out of range stays so, which lets the primitive's mode
    and `index_checks` apply. A window whose size is `n + offset` has the same range on both axes.
    """
    if not is_symbolic_dim(dimension) or is_symbolic_dim(window_size):
        return index
    padded_length = padding.substitute_lengths(dimension)
    if padded_length > np.iinfo(index.dtype).max:
        raise UnsupportedPaddingError(f"an index of dtype {index.dtype} cannot address the padding")
    max_index = (padding.get_real_length(dimension) - window_size).astype(index.dtype)
    if should_clamp and window_size > 1:
        return jnp.minimum(index, max_index)
    return jnp.where(index > max_index, padded_length, index)


def _convert_index_vectors(
    padding: Padding, equation: Any, indices: Array, axes: Sequence[int], window_shape: Shape
) -> Array:
    """Apply `_convert_start_index` to the indices of a gather or a scatter."""
    shape = _get_shape(equation)
    if not any(is_symbolic_dim(shape[axis]) for axis in axes):
        return indices
    should_clamp = equation.params["mode"] == _Mode.CLIP
    components = [
        _convert_start_index(padding, component, shape[axis], window_shape[axis], should_clamp)
        for component, axis in zip(jnp.unstack(indices, axis=-1), axes, strict=True)
    ]
    return jnp.stack(components, -1)


def _evaluate_dynamic_slice(padding: Padding, equation: Any, array: Array, *starts: Array) -> Array:
    axes = zip(starts, _get_shape(equation), equation.params["slice_sizes"], strict=True)
    converted_starts = [
        _convert_start_index(padding, jnp.asarray(start), dimension, size, should_clamp=True)
        for start, dimension, size in axes
    ]
    return _bind_and_repeat(padding, equation, array, *converted_starts)


def _evaluate_gather(padding: Padding, equation: Any, array: Array, indices: Array) -> Array:
    window_shape = equation.params["slice_sizes"]
    axes = equation.params["dimension_numbers"].start_index_map
    indices = _convert_index_vectors(padding, equation, indices, axes, window_shape)
    # Padding repeats an index.
    result = padding.bind_equation(equation, array, indices, unique_indices=False)
    if not _find_row_axes(window_shape):
        return result
    return padding.repeat_last_row(result, equation.outvars[0].aval.shape)


def _evaluate_scatter(
    padding: Padding, equation: Any, array: Array, indices: Array, updates: Array
) -> Array:
    """Evaluate `array.at[indices].add(updates)` or `.set(updates)` with the real updates only."""
    shape = _get_shape(equation)
    updates_shape = _get_shape(equation, 2)
    numbers = equation.params["dimension_numbers"]
    require_support(equation, equation.params["mode"] == _Mode.FILL_OR_DROP)
    window_sizes = (updates_shape[axis] for axis in numbers.update_window_dims)
    unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_shape = tuple(
        1 if axis in unit_axes else next(window_sizes) for axis in range(len(shape))
    )
    axes = numbers.scatter_dims_to_operand_dims
    indices = _convert_index_vectors(padding, equation, indices, axes, window_shape)
    update_axes = range(len(updates_shape))
    if equation.primitive.name == "scatter-add":
        updates = padding.fill_padding(updates, updates_shape, update_axes, 0)
        result = padding.bind_equation(equation, array, indices, updates, unique_indices=False)
        return padding.repeat_last_row(result, shape)
    # With several windows, the padding of one could overwrite the real entries of another.
    require_support(equation, indices.ndim == 1 or not _find_row_axes(updates_shape))
    real_mask = padding.fill_padding(jnp.ones(updates.shape, bool), updates_shape, update_axes, 0)
    updated_mask = padding.bind_equation(equation, jnp.zeros(array.shape, bool), indices, real_mask)
    result = padding.bind_equation(equation, array, indices, updates)
    return padding.repeat_last_row(jnp.where(updated_mask, result, array), shape)


_RULES: dict[str, Callable[..., Any]] = {
    "cholesky": _evaluate_matrix_function,
    "concatenate": _evaluate_concatenate,
    "cumlogsumexp": _evaluate_cumulative,
    "cummax": _evaluate_cumulative,
    "cummin": _evaluate_cumulative,
    "cumprod": _evaluate_cumulative,
    "cumsum": _evaluate_cumulative,
    "dim_as_value": _evaluate_dimension,
    "dot_general": _evaluate_product,
    "dynamic_slice": _evaluate_dynamic_slice,
    "gather": _evaluate_gather,
    "iota": _bind_and_repeat,
    "pad": _evaluate_pad,
    "reduce_prod": _evaluate_reduction,
    "reduce_sum": _evaluate_reduction,
    "reshape": _evaluate_reshape,
    "rev": _evaluate_reverse,
    "scatter": _evaluate_scatter,
    "scatter-add": _evaluate_scatter,
    "slice": _evaluate_slice,
    "sort": _evaluate_along_other_axis,
    "split": _evaluate_along_other_axis,
    "triangular_solve": _evaluate_matrix_function,
}
