"""Conversion between the user's parameter pytree and the flat dict of arrays that jaxml uses.

A leaf's flat name is its path, as in `location.mu` or `layers[0].weight`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxml.parameters.constraints import Parameter
from jaxml.parameters.linked_values import LinkedParams
from jaxml.runtime.arrays import is_traced

FlatValues = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class ParameterStructure:
    """The pytree structure in which a user declared parameters. The default is a flat dict.

    Attributes:
        treedef: The structure of the user's tree, or None for a flat dict.
        leaf_names: The flat name of every leaf, in JAX's flattening order.
        constants: The leaves that are not parameters, such as a network's activation function.
    """

    treedef: Any = None
    leaf_names: tuple[str, ...] = ()
    constants: FlatValues = field(default_factory=dict)

    @property
    def is_flat(self) -> bool:
        return self.treedef is None

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.leaf_names if name not in self.constants)

    def build_tree(self, flat_values: FlatValues) -> Any:
        """Return the user's tree, built from `flat_values` and the constants."""
        if self.is_flat:
            return flat_values
        values = {**flat_values, **self.constants}
        return self.treedef.unflatten([values[name] for name in self.leaf_names])

    def build_array_tree(self, flat_values: FlatValues) -> Any:
        """Return the user's tree with None for each constant, so that every leaf is an array."""
        if self.is_flat:
            return dict(flat_values)
        return self.treedef.unflatten([flat_values.get(name) for name in self.leaf_names])

    def flatten_tree(self, tree: Any) -> dict[str, Any]:
        """Return the values of a full or partial `tree` by flat name. Its keys may be flat names.

        None leaves and constants are omitted. An unknown leaf is kept, for the caller to report.
        """
        if tree is None:
            return {}
        if self.is_flat:
            if not isinstance(tree, Mapping):
                raise ValueError(
                    f"parameters must be a dict of values by name, not {type(tree).__name__}"
                )
            return dict(tree)
        known_names = set(self.leaf_names)
        tree = dict(tree) if isinstance(tree, LinkedParams) else tree

        def is_leaf(path: Sequence[Any], node: Any) -> bool:
            return _format_path(path) in known_names and not isinstance(node, Mapping)

        path_leaf_pairs, _ = jax.tree_util.tree_flatten_with_path(
            tree, is_leaf, is_leaf_takes_path=True
        )
        named_leaves = (
            (_format_path(path), leaf) for path, leaf in path_leaf_pairs if leaf is not None
        )
        return {name: leaf for name, leaf in named_leaves if name not in self.constants}

    def check_constants(self, argument_name: str, tree: Any) -> None:
        """Raise ValueError if `tree` changes a numeric constant, which `flatten_tree` omits."""
        if not self.constants:
            return
        for path, leaf in jax.tree.leaves_with_path(tree, _is_single_leaf):
            constant: Any = self.constants.get(_format_path(path))
            is_changed = (
                leaf is not constant
                and all(map(_is_concrete_number, (leaf, constant)))
                and not np.array_equal(leaf, constant)
            )
            if is_changed:
                raise ValueError(
                    f"{argument_name} changes {_format_path(path)}, which is a constant and not a "
                    "parameter; change it in the model, or declare it as a float array"
                )

    def wrap_with_flat_input(self, function: Any, argument_index: int = 0) -> Any:
        """Adapt a function that takes the user's tree at `argument_index` to take a flat dict."""
        if self.is_flat or not callable(function):
            return function
        return _TreeAdapter(unwrap_user_function(function), self, argument_index)

    def wrap_with_flat_output(self, function: Any) -> Any:
        """Adapt a function that returns a part of the user's tree to return a flat dict."""
        if self.is_flat or not callable(function):
            return function
        return _TreeAdapter(unwrap_user_function(function), self, None)


@dataclass(frozen=True)
class _TreeAdapter:
    """A user's function of parameter trees, adapted to flat dicts.

    The argument at `argument_index` is converted to a tree. If that is None, the result is
    flattened instead.
    """

    function: Callable[..., Any]
    structure: ParameterStructure
    argument_index: int | None

    def __call__(self, *arguments: Any) -> Any:
        if self.argument_index is None:
            return self.structure.flatten_tree(self.function(*arguments))
        leading_arguments = arguments[: self.argument_index]
        params, *trailing_arguments = arguments[self.argument_index :]
        # A user who calls `model.log_cdf` passes the tree itself.
        tree = self.structure.build_tree(self.structure.flatten_tree(params))
        return self.function(*leading_arguments, tree, *trailing_arguments)

    def __str__(self) -> str:
        return getattr(self.function, "__name__", str(self.function))


def unwrap_user_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the user's original function, without the adapter from `wrap_with_flat_*`."""
    return function.function if isinstance(function, _TreeAdapter) else function


def infer_parameter_structure(tree: Any) -> tuple[ParameterStructure, dict[str, Any]]:
    """Return the structure of a parameter tree, and each parameter's declaration by flat name."""
    if isinstance(tree, Mapping) and all(
        isinstance(name, str) and (_is_single_leaf(value) or _is_array(value))
        for name, value in tree.items()
    ):
        for name, value in tree.items():
            check_not_complex(name, value)
        return ParameterStructure(), dict(tree)
    path_leaf_pairs, treedef = jax.tree_util.tree_flatten_with_path(tree, _is_single_leaf)
    leaves = {_format_path(path): leaf for path, leaf in path_leaf_pairs}
    if len(leaves) < len(path_leaf_pairs):
        names = [_format_path(path) for path, _ in path_leaf_pairs]
        raise ValueError(f"two parameters have the name {max(names, key=names.count)!r}")
    for path, leaf in path_leaf_pairs:
        # A Python number in a module is a hyperparameter, so it may be complex.
        if not (type(leaf) is complex and _is_in_module(tree, path)):
            check_not_complex(_format_path(path), leaf)
    constants = {
        _format_path(path): leaf
        for path, leaf in path_leaf_pairs
        if not _is_parameter(tree, path, leaf)
    }
    declarations = {name: leaf for name, leaf in leaves.items() if name not in constants}
    return ParameterStructure(treedef, tuple(leaves), constants), declarations


def check_not_complex(name: str, value: Any) -> None:
    """Raise ValueError if `value` is complex: conversion to float would drop its imaginary part."""
    for leaf in jax.tree.leaves(value):
        dtype = getattr(leaf, "dtype", None)
        if isinstance(leaf, complex) or (isinstance(dtype, np.dtype) and dtype.kind == "c"):
            raise ValueError(
                f"{name} is complex, but parameters must be real. Declare two, as in "
                '{"real": z.real, "imag": z.imag}, and compute '
                'params["real"] + 1j * params["imag"] in the log-likelihood'
            )


def _format_path(path: Sequence[Any]) -> str:
    parts = (
        f".{key.key}" if isinstance(getattr(key, "key", None), str) else str(key) for key in path
    )
    return "".join(parts).removeprefix(".") or "params"


def _is_array(value: Any) -> bool:
    """Return whether `value` is an array leaf. A module with `shape` or `dtype` is not one."""
    return hasattr(value, "__array__") and jax.tree_util.all_leaves([value])


def _is_numeric_literal(value: Any) -> bool:
    """Return whether `value` is a real number, or a non-empty nested list or tuple of them."""
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_numeric_literal, value))
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _is_concrete_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return not is_traced(value) and jax.dtypes.issubdtype(value.dtype, np.number)
    return _is_numeric_literal(value)


def _is_single_leaf(value: Any) -> bool:
    return isinstance(value, Parameter) or _is_numeric_literal(value)


def _is_parameter(tree: Any, path: Sequence[Any], leaf: Any) -> bool:
    """Return whether the `leaf` at `path` is a parameter rather than a constant.

    In a module, a Python number is a hyperparameter, such as a dropout rate, and so a constant.
    """
    if _is_array(leaf) and not isinstance(leaf, np.integer):
        dtype = leaf.dtype if isinstance(leaf, jax.Array) else np.asarray(leaf).dtype
        return jax.dtypes.issubdtype(dtype, np.floating) or (
            isinstance(dtype, np.dtypes.ObjectDType)
            and _is_numeric_literal(np.asarray(leaf).tolist())
        )
    return isinstance(leaf, Parameter) or (
        _is_numeric_literal(leaf) and not _is_in_module(tree, path)
    )


def _is_in_module(node: Any, path: Sequence[Any]) -> bool:
    """Return whether `path` passes through a node other than a mapping, list or tuple."""
    for key in path:
        if isinstance(node, Mapping):
            node = node[key.key]
        elif isinstance(node, list | tuple):
            node = node[key.idx] if hasattr(key, "idx") else getattr(node, key.name)
        else:
            return True
    return False
