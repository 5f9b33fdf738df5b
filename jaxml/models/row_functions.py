"""Evaluation of a single-row function on every row of a data set, outside a fit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxml.parameters.linked_values import rename_params
from jaxml.parameters.predictor import Predictor, drop_design_matrices, substitute_products
from jaxml.runtime import compilation, jax_settings, tracing
from jaxml.runtime.arrays import Array, compute_padded_row_count, is_traced
from jaxml.runtime.row_mapping import map_rows

# Built-in functions are compiled for the small block, and for the large one if that saves time.
_SMALL_BLOCK_ROW_COUNT = 1 << 10
_LARGE_BLOCK_ROW_COUNT = 1 << 14


@dataclass(frozen=True)
class _PredictorRowFunction:
    """Calls `function(*leading_arguments, params, *row)`, with `x @ coef` precomputed."""

    function: Callable[..., Array]
    predictors: tuple[Predictor, ...]

    def __call__(self, params: Any, leading_arguments: Any, row: Any, products: Any) -> Array:
        return self.function(
            *leading_arguments, *substitute_products(self.predictors, params, row, products)
        )


@jax_settings.wrap_in_supported_settings(keep_mesh=True)
def apply_to_rows(
    function: Callable[..., Array],
    params: Mapping[str, Any],
    data: Sequence[Array],
    predictors: tuple[Predictor, ...],
    is_builtin: bool,
) -> Array:
    """Return `function(params, *row)` for every row, or `function(params)` if `data` is empty.

    Unless `is_builtin`, `function` is traced on every call, and the result is NaN in rows where it
    uses an out-of-range index.
    """
    if not data:
        value = function(params)
        return value if is_traced(value) else np.asarray(value)[()]
    row_function, params, rows = _prepare_call(function, params, data, predictors, is_builtin)
    evaluate_block = functools.partial(_call_kernel, _evaluate_rows, (), row_function, params)
    return _map_blocks(evaluate_block, rows, data[0].shape[0], row_function)


@jax_settings.wrap_in_supported_settings(keep_mesh=True)
def draw_row_responses(
    sampler: Callable[..., Array],
    key: Array,
    params: Mapping[str, Any],
    covariates: Sequence[Array],
    row_count: int,
    predictors: tuple[Predictor, ...],
    is_builtin: bool,
) -> Array:
    """Return `sampler(row_key, params, *row)` for every row, with its index folded into `key`."""
    row_function, params, rows = _prepare_call(
        sampler, params, covariates, predictors, is_builtin, key
    )
    draw_block = functools.partial(_call_kernel, _draw_indexed_rows, (), row_function, params, key)
    return _map_blocks(draw_block, (np.arange(row_count), rows), row_count, row_function)


def build_replicate_sampler(
    sampler: Callable[..., Array],
    key: Array,
    params: Mapping[str, Any],
    covariates: Sequence[Array],
    row_count: int,
    predictors: tuple[Predictor, ...],
    is_builtin: bool,
) -> Callable[[Array], Array]:
    """Return a function from replicate indices to draws of shape `(replicates, row_count, ...)`."""
    row_function, params, rows = _prepare_call(
        sampler, params, covariates, predictors, is_builtin, key
    )
    return functools.partial(
        _call_kernel, _draw_replicates, (row_count,), row_function, params, key, rows
    )


def _prepare_call(
    function: Callable[..., Array],
    params: Mapping[str, Any],
    data: Sequence[Array],
    predictors: tuple[Predictor, ...],
    is_builtin: bool,
    *leading_arguments: Array,
) -> tuple[Any, Any, Any]:
    """Return `function` as a pytree, the parameters that it still reads, and its per-row inputs.

    The design matrices are multiplied by their coefficients here, so that compiled code does not
    depend on the number of coefficients.
    """
    for predictor in predictors:
        column_count = data[predictor.design_index].shape[1]
        coef = params[predictor.coef_name]
        if np.shape(coef)[:1] != (column_count,):
            raise ValueError(
                f"X has {column_count} columns, but {predictor.coef_name} has shape "
                f"{np.shape(coef)}"
            )
    products = [
        predictor.compute_product(params, data[predictor.design_index]) for predictor in predictors
    ]
    predictor_names = {name for predictor in predictors for name in predictor.parameter_names}
    params = rename_params(params, {name: name for name in params if name not in predictor_names})
    params = jax.tree.map(
        lambda value: value if hasattr(value, "dtype") else np.asarray(value), params
    )
    row_function = _PredictorRowFunction(function, predictors)
    rows = (drop_design_matrices(predictors, data), products)
    float_rows = jax.tree.map(
        lambda array: array.astype(float, copy=False) if isinstance(array, np.ndarray) else array,
        rows,
    )
    if is_builtin:
        return tracing.BuiltinFunction(row_function), params, float_rows

    def trace_on_rows(rows: Any) -> tuple[Any, Any, Any]:
        abstract_row = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), rows
        )
        abstract_arguments = tracing.get_abstract_shapes((params, leading_arguments))
        traced_function = tracing.trace_function(row_function, *abstract_arguments, *abstract_row)[
            0
        ]
        return traced_function, params, rows

    try:
        return trace_on_rows(float_rows)
    except tracing.FLOAT_INDEX_ERRORS:
        return trace_on_rows(rows)


def _call_kernel(
    kernel: Callable[..., Array], static_arguments: tuple[Any, ...], *arguments: Any
) -> Array:
    """Call `kernel` directly under a trace, and through the compilation cache otherwise."""
    if is_traced(arguments):
        with compilation.retrace_derivative_rules(arguments):
            return kernel(*static_arguments, *arguments)
    return compilation.call_compiled(kernel, static_arguments, *arguments)


def _evaluate_rows(row_function: Any, params: Any, rows: Any) -> Array:
    return jax.vmap(lambda row: row_function.index_checked(params, (), *row))(rows)


def _draw_rows(row_function: Any, params: Any, keys: Array, rows: Any) -> Array:
    return jax.vmap(lambda key, row: row_function.index_checked(params, (key,), *row))(keys, rows)


def _draw_indexed_rows(row_function: Any, params: Any, key: Array, indexed_rows: Any) -> Array:
    row_indices, rows = indexed_rows
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, row_indices.astype("uint32"))
    return _draw_rows(row_function, params, keys, rows)


def _draw_replicates(
    row_count: int, row_function: Any, params: Any, key: Array, rows: Any, replicate_indices: Array
) -> Array:
    def draw_replicate(replicate_index: Array) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, replicate_index), row_count)
        return _draw_rows(row_function, params, keys, rows)

    return jax.vmap(draw_replicate)(replicate_indices)


def _map_blocks(block_function: Any, rows: Any, row_count: int, row_function: Any) -> Array:
    """Apply `block_function`, a `functools.partial`, to padded blocks of `rows`.

    Only a few block sizes are used, so a new row count seldom triggers compilation.
    """
    if is_traced((block_function.args, rows)):
        return block_function(rows)
    block_size = min(compute_padded_row_count(row_count), _LARGE_BLOCK_ROW_COUNT)
    if isinstance(row_function, tracing.BuiltinFunction) and all(
        array.size <= 16 * row_count for array in jax.tree.leaves(rows)
    ):
        is_large = row_count > _LARGE_BLOCK_ROW_COUNT / 4
        block_size = _LARGE_BLOCK_ROW_COUNT if is_large else _SMALL_BLOCK_ROW_COUNT
    return map_rows(block_function, rows, block_size, should_pad=True)
