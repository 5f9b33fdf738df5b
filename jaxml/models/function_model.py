"""An adapter from a log-likelihood function of the whole data set to the `Model` interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.alignment import check_index_alignment
from jaxml.data.columns import Column, ConvertedColumns, Kind, convert_to_numeric, list_axis_indexes
from jaxml.data.containers import is_lazy_frame
from jaxml.models.model import Model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.pytrees import infer_parameter_structure
from jaxml.runtime.arrays import Array, is_sparse


class FunctionModel(Model):
    """A model whose `log_prob` takes whole arrays, which are never split, padded or reordered."""

    has_independent_rows = False

    def convert_data(
        self, data: Sequence[Any], batched: Sequence[bool] | None = None
    ) -> ConvertedColumns:
        check_index_alignment(list_axis_indexes(self.columns, data, batched))
        return ConvertedColumns(
            tuple(map(convert_to_numeric, (column.name for column in self.columns), data)), None
        )

    def compute_row_logliks(self, params: ParameterValues, arrays: Sequence[Array]) -> Array:
        return self.log_prob(*jax.tree.map(jnp.asarray, (params, *arrays)))


@dataclass(frozen=True)
class _FlatArgumentAdapter:
    """Calls `function` with its arguments rebuilt from the arrays and `static_leaves`."""

    function: Callable[..., Array]
    treedef: Any
    static_leaves: dict[int, Any]

    def __call__(self, params: ParameterValues, *arrays: Array) -> Array:
        array_iterator = iter(arrays)
        leaf_count = self.treedef.num_leaves
        leaves = [
            self.static_leaves[index] if index in self.static_leaves else next(array_iterator)
            for index in range(leaf_count)
        ]
        terms = self.function(params, *jax.tree.unflatten(self.treedef, leaves))
        return _concatenate_terms(terms) if isinstance(terms, tuple | list) else terms


def build_function_model(
    function: Callable[..., Array], data: Sequence[Any], init: Any, stacked_flags: Sequence[bool]
) -> tuple[FunctionModel, tuple[Any, ...], list[int]]:
    """Return the model, the arrays in `data`, and the index in `data` of each array's argument.

    Dicts and tuples keep their structure. Python numbers, strings and None are passed unchanged. In
    an argument whose entry of `stacked_flags` is true, a list has one entry per batch member.
    """
    if not callable(function):
        raise ValueError(f"the first argument must be a Model or a function, not {function!r}")
    if not infer_parameter_structure(init)[1]:
        raise ValueError(
            "a plain function needs init={name: start, ...} to name its parameters; "
            "if it builds a model, call it first"
        )
    data = tuple(
        _move_member_lists_to_leaves(values) if is_stacked else values
        for values, is_stacked in zip(data, stacked_flags, strict=True)
    )

    def is_leaf(path: Sequence[Any], node: Any) -> bool:
        return isinstance(node, list) and (stacked_flags[path[0].idx] or _is_list_of_numbers(node))

    leaves, treedef = jax.tree.flatten_with_path(data, is_leaf, is_leaf_takes_path=True)
    static_leaves = {}
    arrays = []
    columns = []
    argument_indices = []
    for leaf_index, (path, leaf) in enumerate(leaves):
        name = f"data{jax.tree_util.keystr(path)}" if len(leaves) > 1 else "data"
        if is_sparse(leaf):
            raise ValueError(f"{name} is sparse; a sparse X needs a regression")
        if np.isscalar(leaf) or not (hasattr(leaf, "__len__") or is_lazy_frame(leaf)):
            static_leaves[leaf_index] = leaf
        else:
            arrays.append(leaf)
            columns.append(Column(name, Kind.ANY))
            argument_indices.append(path[0].idx)
    name = getattr(function, "__name__", "function").strip("<>")
    model = FunctionModel(
        _FlatArgumentAdapter(function, treedef, static_leaves),
        init,
        name=name,
        columns=tuple(columns),
    )
    return model, tuple(arrays), argument_indices


def _concatenate_terms(parts: Sequence[Array]) -> Array:
    """Concatenate the per-row terms of several data sets, or sum them if any part is a total."""
    shapes = [jnp.shape(part) for part in parts]
    if not shapes or any(size != 1 for shape in shapes for size in shape[1:]):
        raise ValueError(
            "each part of a log-likelihood must be a total or have one term per row, but their "
            f"shapes are {shapes}. Check whether an (n, 1) array is broadcast against an (n,) one"
        )
    terms = jnp.concatenate([jnp.ravel(part) for part in parts])
    return terms if all(shapes) else terms.sum()


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_list_of_numbers(values: list[Any]) -> bool:
    """Return whether `values` is numeric data rather than a list of arrays.

    None is skipped: it is a missing value in the first case, and an absent argument in the second.
    """
    first_present = next((value for value in values if value is not None), None)
    return not values or np.isscalar(first_present) or isinstance(first_present, list | tuple)


def _move_member_lists_to_leaves(tree: Any) -> Any:
    """Convert each list of members that are dicts or tuples to one dict or tuple of lists."""

    def transpose_members(node: Any) -> Any:
        if not (_is_list(node) and node) or _is_list(node[0]) or _is_array_like(node[0]):
            return node
        return jax.tree.map(lambda *members: list(members), *node, is_leaf=_is_list)

    return jax.tree.map(transpose_members, tree, is_leaf=_is_list)


def _is_array_like(member: Any) -> bool:
    """Return whether `member` is an array, a number, None or a plain tuple of numbers."""
    if type(member) is tuple:
        return _is_list_of_numbers(list(member))
    return member is None or jax.tree_util.all_leaves([member])
