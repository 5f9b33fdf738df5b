"""A pytree of small arrays as one array, since each device transfer has a fixed cost."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxml.runtime.arrays import Array, Shape, get_namespace

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """The leaves of a pytree, concatenated along the last axis of `values`.

    Attributes:
        values: Any leading axes are batch axes, which every leaf shares.
        treedef: The structure of the pytree.
        leaf_types: The shape of each leaf without the batch axes, and its dtype.
    """

    values: Array
    treedef: Any = dataclasses.field(metadata=_STATIC)
    leaf_types: tuple[tuple[Shape, np.dtype], ...] = dataclasses.field(metadata=_STATIC)

    def unpack_tree(self) -> Any:
        batch_shape = self.values.shape[:-1]
        leaves = []
        offset = 0
        for shape, dtype in self.leaf_types:
            size = math.prod(shape)
            leaf = self.values[..., offset : offset + size].reshape(batch_shape + shape)
            leaves.append(leaf if leaf.dtype == dtype else leaf.astype(dtype))
            offset += size
        return jax.tree.unflatten(self.treedef, leaves)


def pack_tree(tree: Any, batch_shape: Shape, dtype: np.dtype) -> PackedTree:
    """Pack leaves that begin with `batch_shape`. Their values must be exact in `dtype`."""
    leaves, treedef = jax.tree.flatten(tree)
    leaf_types = tuple([(leaf.shape[len(batch_shape) :], leaf.dtype) for leaf in leaves])
    flat_leaves = [leaf.reshape(*batch_shape, -1) for leaf in leaves]
    values = get_namespace(leaves[0]).concatenate(flat_leaves, axis=-1, dtype=dtype)
    return PackedTree(values, treedef, leaf_types)
