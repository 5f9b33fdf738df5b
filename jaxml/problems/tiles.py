"""Evaluating a density from the host, on tiles of rows.

Every member's rows are split into tiles of one length, so a built-in family needs one compiled
program for any number of rows, columns and members. Programs that do more in one call are compiled
only once `compile_policy.should_compile` expects them to repay it.

The loops here do not use `map_rows`. They run in every step of a small fit, where its pytree
handling and copies would add tens of microseconds, and each array has its own tile axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.objectives.density import Density, DensityInputs
from jaxml.runtime import compilation, compile_policy, tracing
from jaxml.runtime.arrays import (
    Array,
    Shape,
    compute_padded_row_count,
    round_down_to_power_of_two,
    take_leaves,
)
from jaxml.runtime.devices import DevicePlacement
from jaxml.solvers.control_flow import map_first_entries

_DEFAULT_TILE_ROW_COUNT = 32
_DEFAULT_TILE_COUNT = 32
"""The size of a built-in family's default program, whose work about equals the call overhead."""

MAX_TILE_ROW_COUNT = 4096
"""The most rows that stay in one core's cache while they are differentiated."""

_MAX_FULL_HESSIAN_INPUT_COUNT = 64
"""With at most this many density inputs, one call computes their whole Hessian."""

_MAX_PADDED_INPUT_COUNT = 16
"""With more inputs, a row's Hessian is too expensive to pad a call to `_DEFAULT_TILE_COUNT`."""

_MAX_SEQUENTIAL_TILE_COUNT = 256

_BATCH_EVALUATION_COUNT = 25
"""The typical number of evaluations of one size when the host solves or diagnoses a batch."""


class _CallSize(NamedTuple):
    tile_count: int
    tangent_count: int


class _TileResults(NamedTuple):
    """The outputs of the compiled program. Products are those of the Hessian with each tangent."""

    loss: Array
    other_gradient: Array
    other_products: Array
    predictor_gradient: Array
    predictor_products: Array


_TILE_AXES = _TileResults(0, 0, 0, 1, 2)
"""The axis of each output that indexes the tiles."""


class TileEvaluator:
    """A `KernelEvaluator` for a data set whose arrays begin with `batch_shape`."""

    def __init__(
        self, placement: DevicePlacement, batch_shape: Shape, density: Density, dataset: Dataset
    ) -> None:
        self.placement = placement
        self.batch_shape = batch_shape
        self.density = density
        self.member_count = math.prod(batch_shape)
        self.input_count = density.predictor_count + density.layout.size
        columns = jax.tree.leaves(dataset.columns)
        self.row_count = columns[0].shape[len(batch_shape)] if density.is_row_wise else 0

        is_builtin = isinstance(density.log_prob, tracing.BuiltinFunction)
        uses_default_tiles = is_builtin and self.input_count <= _MAX_FULL_HESSIAN_INPUT_COUNT
        if uses_default_tiles:
            self.tile_row_count = _DEFAULT_TILE_ROW_COUNT
        elif density.is_row_wise:
            # A user's density may be expensive, as one that solves an ODE is, so it is padded less.
            self.tile_row_count = min(compute_padded_row_count(self.row_count), MAX_TILE_ROW_COUNT)
        else:
            self.tile_row_count = 0
        self.tiles_per_member = -(-self.row_count // self.tile_row_count) if self.row_count else 1
        is_cheap = (
            uses_default_tiles
            and self.input_count <= _MAX_PADDED_INPUT_COUNT
            and columns[0].ndim <= len(batch_shape) + 1
        )
        self.min_tile_count = _DEFAULT_TILE_COUNT if is_cheap else 1

        self.tiled_dataset = self._split_into_tiles(dataset)
        data_size = sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(self.tiled_dataset))
        predictor_size = self.tile_row_count * density.predictor_count
        self.tile_element_count = data_size + predictor_size + self.input_count

    @property
    def tile_count(self) -> int:
        return self.member_count * self.tiles_per_member

    def __call__(
        self, kernel: Callable[..., Any], inputs: DensityInputs, tangents: DensityInputs
    ) -> tuple[Array, DensityInputs, DensityInputs]:
        """Return the loss, its gradient in `inputs`, and the Hessian's products with `tangents`."""
        tangent_count = tangents.other_params.shape[-2]
        call_size = self._choose_call_size(kernel, tangent_count)
        if tangent_count <= call_size.tangent_count:
            return self._evaluate_tangents(kernel, call_size, inputs, tangents)
        product_batches = []
        for start_index in range(0, tangent_count, call_size.tangent_count):
            batch_slice = slice(start_index, start_index + call_size.tangent_count)
            batch = DensityInputs(
                tangents.predictors[..., batch_slice, :, :],
                tangents.other_params[..., batch_slice, :],
            )
            loss, gradient, products = self._evaluate_tangents(kernel, call_size, inputs, batch)
            product_batches.append(products)
        predictor_batches, other_batches = zip(*product_batches, strict=True)
        products = DensityInputs(
            np.concatenate(predictor_batches, -3), np.concatenate(other_batches, -2)
        )
        return loss, gradient, products

    def _choose_call_size(self, kernel: Callable[..., Any], tangent_count: int) -> _CallSize:
        has_few_inputs = self.input_count <= _MAX_FULL_HESSIAN_INPUT_COUNT
        default_tangent_count = self.input_count if has_few_inputs else min(tangent_count, 1)
        default_size = _CallSize(self.min_tile_count, default_tangent_count)
        is_batch = self.placement.batch_member_count > 1
        if is_batch and not self.density.is_row_wise:
            # Such a program loops over as many tiles as it is given, so one size serves every call.
            capacity = self.placement.chunk_element_count // self.tile_element_count
            tile_count = min(round_down_to_power_of_two(capacity), _MAX_SEQUENTIAL_TILE_COUNT)
            return _CallSize(tile_count, default_tangent_count if tangent_count else 0)
        best_size, saved_seconds = _find_fastest_call_size(
            default_size,
            _CallSize(self.tile_count, tangent_count),
            self.tile_element_count,
            16 * self.placement.chunk_element_count,
            # A batch's diagnosis makes calls of many sizes, and should compile few of them.
            16 if is_batch else 4,
        )
        if best_size == default_size:
            return default_size
        if is_batch:
            is_compiled = compile_policy.should_compile(_BATCH_EVALUATION_COUNT * saved_seconds)
        else:
            key = kernel, jax.tree.structure(self.density), self.tile_element_count, best_size
            is_compiled = compile_policy.should_compile(saved_seconds, compile_policy.FitLoop(key))
        return best_size if is_compiled else default_size

    def _choose_compiler_options(self, call_size: _CallSize) -> compilation.CompilerOptions:
        if self.min_tile_count != _DEFAULT_TILE_COUNT:
            return compilation.DEFAULT_COMPILER_OPTIONS
        if call_size.tile_count == _DEFAULT_TILE_COUNT:
            return compilation.UNOPTIMISED_COMPILER_OPTIONS
        return compilation.SMALL_KERNEL_COMPILER_OPTIONS

    def _evaluate_tangents(
        self,
        kernel: Callable[..., Any],
        call_size: _CallSize,
        inputs: DensityInputs,
        tangents: DensityInputs,
    ) -> tuple[Array, DensityInputs, DensityInputs]:
        tile_count = self.tile_count
        predictors, other_params = self._stack_tile_inputs(
            inputs, tangents, call_size.tangent_count
        )
        compiler_options = self._choose_compiler_options(call_size)

        def evaluate_tiles(start_index: int) -> _TileResults:
            stop_index = start_index + call_size.tile_count
            selection: Any = slice(start_index, stop_index)
            if stop_index > tile_count:
                selection = np.arange(start_index, stop_index) % tile_count
            dataset = self.tiled_dataset
            if tile_count != call_size.tile_count:
                dataset = dataset.select_rows(selection)
            arrays = predictors[:, :, selection], other_params[selection]
            return compilation.call_compiled(
                _map_tiles,
                (kernel,),
                self.density,
                dataset,
                *self.placement.put_on_local_device(arrays),
                np.int32(min(stop_index, tile_count) - start_index),
                compiler_options=compiler_options,
            )

        calls = list(map(evaluate_tiles, range(0, tile_count, call_size.tile_count)))
        results = _TileResults._make(
            np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, axis)
            for parts, axis in zip(zip(*calls, strict=True), _TILE_AXES, strict=True)
        )
        tangent_count = tangents.other_params.shape[-2]
        gradient = DensityInputs(
            self._join_tiles(results.predictor_gradient), self._sum_tiles(results.other_gradient)
        )
        products = DensityInputs(
            self._join_tiles(results.predictor_products[:tangent_count]),
            self._sum_tiles(results.other_products[:, :tangent_count]),
        )
        return self._sum_tiles(results.loss), gradient, products

    def _stack_tile_inputs(
        self, inputs: DensityInputs, tangents: DensityInputs, padded_tangent_count: int
    ) -> tuple[Array, Array]:
        """Stack `inputs` before `tangents`, which are padded with zeros.

        Returns:
            The predictors as (1 + tangents, predictors, tiles, tile rows), and the other
            parameters as (tiles, 1 + tangents, parameters).
        """
        dtype = inputs.other_params.dtype
        stack_size = 1 + padded_tangent_count
        tangent_slice = slice(1, 1 + tangents.other_params.shape[-2])
        padded_row_count = self.tiles_per_member * self.tile_row_count
        leading_shape = stack_size, self.density.predictor_count
        predictors = np.zeros((*leading_shape, self.member_count, padded_row_count), dtype)
        if predictors.size:
            real_rows = predictors[..., : self.row_count].transpose(2, 0, 1, 3)
            real_rows[:, 0] = inputs.predictors
            real_rows[:, tangent_slice] = tangents.predictors
            # Padding copies the first row, which is known to be in the support.
            predictors[0, ..., self.row_count :] = predictors[0, ..., :1]

        other_count = inputs.other_params.shape[-1]
        other_params = np.zeros((self.member_count, stack_size, other_count), dtype)
        other_params[:, 0] = inputs.other_params
        other_params[:, tangent_slice] = tangents.other_params
        return (
            predictors.reshape(*leading_shape, self.tile_count, self.tile_row_count),
            other_params.repeat(self.tiles_per_member, axis=0),
        )

    def _sum_tiles(self, values: Array) -> Array:
        """Reduce (tiles, ...) to (*batch_shape, ...)."""
        shape = (*self.batch_shape, self.tiles_per_member, *values.shape[1:])
        return values[: self.tile_count].reshape(shape).sum(len(self.batch_shape))

    def _join_tiles(self, values: Array) -> Array:
        """Reshape (..., tiles, tile rows) to (*batch_shape, ..., rows)."""
        *leading_shape, _, tile_row_count = values.shape
        shape = (*leading_shape, *self.batch_shape, self.tiles_per_member * tile_row_count)
        joined = values[..., : self.tile_count, :].reshape(shape)[..., : self.row_count or None]
        return np.moveaxis(joined, -2, 0) if self.batch_shape else joined

    def _split_into_tiles(self, dataset: Dataset) -> Dataset:
        """Return arrays of shape (tiles, tile rows, ...). Padding rows have weight 0."""
        batch_ndim = len(self.batch_shape)
        if not self.density.is_row_wise:
            return jax.tree.map(
                lambda array: array.reshape(self.member_count, *array.shape[batch_ndim:]), dataset
            )

        def split_array(array: Array, fill_value: float | None = None) -> Array:
            row_shape = array.shape[batch_ndim + 1 :]
            array = array.reshape(self.member_count, self.row_count, *row_shape)
            padded_row_count = self.tiles_per_member * self.tile_row_count
            padded = np.empty((self.member_count, padded_row_count, *row_shape), array.dtype)
            padded[:, : self.row_count] = array
            padded[:, self.row_count :] = array[:, :1] if fill_value is None else fill_value
            return padded.reshape(self.tile_count, self.tile_row_count, *row_shape)

        return Dataset(jax.tree.map(split_array, dataset.columns), split_array(dataset.weights, 0))


@functools.lru_cache(maxsize=1024)
def _find_fastest_call_size(
    default_size: _CallSize,
    total_size: _CallSize,
    tile_element_count: int,
    max_element_count: int,
    size_ratio: int,
) -> tuple[_CallSize, float]:
    """Return the fastest of a few call sizes, and the seconds that it saves over the default."""

    def estimate_seconds(size: _CallSize) -> float:
        tile_call_count = -(-total_size.tile_count // size.tile_count)
        tangent_call_count = max(1, -(-total_size.tangent_count // max(size.tangent_count, 1)))
        element_count = size.tile_count * tile_element_count * (1 + size.tangent_count)
        seconds = (
            compile_policy.CALL_OVERHEAD_SECONDS
            + compile_policy.SECONDS_PER_ELEMENT * element_count
        )
        return tile_call_count * tangent_call_count * seconds

    tangent_counts = {default_size.tangent_count, min(total_size.tangent_count, 1)}
    if default_size.tangent_count < total_size.tangent_count:
        tangent_counts.add(16)
    candidates = [
        _CallSize(default_size.tile_count * size_ratio**power, tangent_count)
        for power in range(7)
        for tangent_count in sorted(tangent_counts)
    ]
    candidates = [
        size
        for size in candidates
        if size.tile_count * tile_element_count * size.tangent_count <= max_element_count
    ]
    best_size = min([default_size, *candidates], key=estimate_seconds)
    # A small gain does not justify another program.
    if estimate_seconds(default_size) <= 1.2 * estimate_seconds(best_size):
        return default_size, 0
    return best_size, estimate_seconds(default_size) - estimate_seconds(best_size)


def _map_tiles(
    kernel: Callable[..., Any],
    density: Density,
    dataset: Dataset,
    predictors: Array,
    other_params: Array,
    valid_count: Array,
) -> _TileResults:
    """Apply `kernel` to each tile under a trace, given the arrays of `_stack_tile_inputs`.

    The tiles from `valid_count` on are padding, and their results are arbitrary.
    """

    def evaluate_tile(tile: Dataset, predictors: Array, other_params: Array) -> _TileResults:
        inputs = DensityInputs(predictors[0], other_params[0])
        tangents = DensityInputs(predictors[1:], other_params[1:])
        loss, gradient, products = kernel(density, tile, inputs, tangents)
        return _TileResults(
            loss=loss,
            other_gradient=gradient.other_params,
            other_products=products.other_params,
            predictor_gradient=gradient.predictors,
            predictor_products=products.predictors,
        )

    tile_count = len(other_params)
    if density.is_row_wise and predictors.shape[-1] < MAX_TILE_ROW_COUNT and tile_count > 1:
        return jax.vmap(evaluate_tile, (0, 2, 0), _TILE_AXES)(dataset, predictors, other_params)

    # In sequence, long tiles stay in the cache, and a user's `lax.cond` stays a branch.
    tiles = dataset, jnp.moveaxis(predictors, 2, 0), other_params
    if tile_count > 1:
        results = map_first_entries(
            lambda index: evaluate_tile(*take_leaves(tiles, index)), valid_count, tile_count
        )
    else:
        result = evaluate_tile(*jax.tree.map(lambda array: array[0], tiles))
        results = jax.tree.map(lambda array: array[None], result)
    return jax.tree.map(lambda array, axis: jnp.moveaxis(array, 0, axis), results, _TILE_AXES)
