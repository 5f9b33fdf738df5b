"""The cells of a simulation's grid, and the random data of their replicates."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxml.models.model import Model
from jaxml.runtime import compilation, tracing
from jaxml.runtime.arrays import Array

type Grid = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Cell:
    """One combination of the grid's values.

    Attributes:
        values: The keyword arguments of the user's functions.
        labels: The same values as scalars, strings and tuples, for tables.
    """

    values: dict[str, Any]
    labels: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(f"{name}={label!r}" for name, label in self.labels.items()) or "(no grid)"

    @property
    def digest(self) -> bytes:
        """Identifies the cell in any process, whatever the grid's order and its other cells."""
        items = [(name, _normalise_numbers(label)) for name, label in sorted(self.labels.items())]
        return hashlib.sha256(repr(items).encode()).digest()


def list_cells(grid: Grid | None, reserved_names: Collection[str]) -> list[Cell]:
    """Return every combination of a mapping's values, or a cell for each mapping in a list."""
    if grid is None or isinstance(grid, Mapping):
        axes = {name: _list_axis_values(name, values) for name, values in (grid or {}).items()}
        grid = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    if not isinstance(grid, Sequence) or not all(isinstance(cell, Mapping) for cell in grid):
        raise TypeError("grid must be a dict of lists of values, or a list with a dict per cell")
    if not grid:
        raise ValueError("grid has no cells: one of its lists is empty")
    if any(cell.keys() != grid[0].keys() for cell in grid):
        raise ValueError("every cell of grid must have the same keys")
    if names := [name for name in grid[0] if name in reserved_names]:
        raise ValueError(f"grid's key {names[0]!r} is also a column of the results; rename it")
    cells_by_digest: dict[bytes, Cell] = {}
    for values in grid:
        cell = _create_cell(values)
        if cells_by_digest.setdefault(cell.digest, cell) is not cell:
            raise ValueError(f"grid has the cell {cell} twice; give its values distinct names")
    return list(cells_by_digest.values())


def _list_axis_values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not np.iterable(values):
        raise TypeError(f"grid[{name!r}] must be a list of values, not {values!r}")
    return list(values)


def _create_cell(values: Mapping[str, Any]) -> Cell:
    # A shape needs a Python integer, which an entry of a JAX array is not.
    values = {
        name: value.item() if getattr(value, "shape", None) == () else value
        for name, value in values.items()
    }
    return Cell(values, {name: create_label(name, value) for name, value in values.items()})


def create_label(name: str, value: Any) -> Any:
    """Return the grid value `value` of the variable `name` as a table shows it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return tuple(create_label(name, entry) for entry in value)
    if isinstance(value, Model):
        return value.name
    if hasattr(value, "__name__"):
        return value.__name__
    raise TypeError(
        f"grid[{name!r}] has a {type(value).__name__}, which a table cannot label; pass a string, "
        "and look the object up in generate"
    )


def _normalise_numbers(label: Any) -> Any:
    """Give equal numbers, such as 1 and 1.0, one representation."""
    if isinstance(label, tuple):
        return tuple(map(_normalise_numbers, label))
    return int(label) if isinstance(label, float) and label.is_integer() else label


@dataclasses.dataclass(frozen=True)
class CellSampler:
    """Draws the replicates of one cell.

    Attributes:
        generate: The trace of the user's function, which takes a key and `float_values`.
        key_data: The seed and the cell's digest, from which each replicate's key is derived.
        element_count: The number of values in one data set.
    """

    generate: tracing.TracedFunction
    float_values: dict[str, Array]
    key_data: Array
    element_count: int

    def draw_replicates(self, indices: Array) -> tuple[Any, ...]:
        """Return stacked arrays: read-only NumPy arrays on a CPU, and else on the device."""
        arguments = self.generate, self.float_values, self.key_data, indices.astype(np.uint32)
        data = compilation.call_compiled(_draw_replicates, (), *arguments, may_use_host=False)
        return jax.device_get(data) if compilation.get_default_platform() == "cpu" else data


def create_cell_sampler(generate: Callable[..., Any], cell: Cell, seed: int) -> CellSampler:
    """Trace `generate` for `cell`. Cells that differ only in floats share a compiled program."""

    def generate_tuple(key: Array, float_values: dict[str, Array]) -> tuple[Any, ...]:
        data = generate(key, **cell.values | float_values)
        return tuple(data) if isinstance(data, tuple | list) else (data,)

    def trace_generator(float_values: dict[str, Array]) -> CellSampler:
        # A weak type promotes as the Python float does.
        float_shapes = dict.fromkeys(float_values, jax.ShapeDtypeStruct((), float, weak_type=True))
        key_shape = jax.eval_shape(_wrap_key_data, key_data)
        trace = functools.partial(tracing.trace_function, generate_tuple, key_shape, float_shapes)
        traced, shapes = trace()
        if not traced.is_equivalent_to(trace()[0]):
            raise ValueError(
                "two calls with one key differ, so all replicates would share some random draws; "
                "take all randomness from key, with jax.random and not numpy.random"
            )
        element_count = sum(math.prod(shape.shape) for shape in jax.tree.leaves(shapes))
        return CellSampler(traced, float_values, key_data, element_count)

    entropy = [seed, int.from_bytes(cell.digest)]
    key_data = np.random.SeedSequence(entropy).generate_state(2)
    # As arguments, floats are not compiled in even if a `scan` or a `jit` of the user reads them.
    floats = {name: np.array(value) for name, value in cell.values.items() if type(value) is float}
    try:
        return trace_generator(floats)
    except TypeError:
        # `generate` needs a float's value, as in `int(n * fraction)` or a call of NumPy.
        return trace_generator({})


def _wrap_key_data(key_data: Array) -> Array:
    """Under `vmap`, only this generator's draws from one key are independent of the other keys."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def _draw_replicates(
    generate: tracing.TracedFunction, float_values: Any, key_data: Array, indices: Array
) -> tuple[Any, ...]:
    def draw_replicate(index: Array) -> tuple[Any, ...]:
        return generate(jax.random.fold_in(_wrap_key_data(key_data), index), float_values)

    return jax.vmap(draw_replicate)(indices)
