"""`Dataset`: numeric data for one member or for a batch of members."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.runtime.arrays import (
    Array,
    IntArray,
    Shape,
    is_sparse,
    replace_zero_weight_rows,
    take_leaves,
)

type MemberSelection = IntArray | int
"""Member indices, or one index. One index selects arrays that have no member axis."""


class Stacking(NamedTuple):
    """Which arrays of a `Dataset` have a leading member axis. All members share the others."""

    columns: tuple[bool, ...]
    weights: bool = False


class TermArguments(NamedTuple):
    """The arrays that `Likelihood.penalty` and `correction` read, apart from any rows."""

    penalty: tuple[Array, ...] = ()
    correction: tuple[Array, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dataset:
    """Validated data arrays and their row weights, as a pytree.

    Attributes:
        columns: One array for each data argument of the model, with shape (rows, ...).
        weights: The weight of each row, or None if each row counts once.
        stacking: For a batch, which arrays have a member axis before their rows. None for one
            data set.
        term_arguments: In a batch, each of these has a member axis.
    """

    columns: tuple[Array, ...]
    weights: Array | None = None
    stacking: Stacking | None = dataclasses.field(default=None, metadata={"static": True})
    term_arguments: TermArguments = dataclasses.field(default_factory=TermArguments)

    @property
    def stacked_flags(self) -> tuple[bool, ...]:
        """Whether each column has a member axis."""
        return (False,) * len(self.columns) if self.stacking is None else self.stacking.columns

    @property
    def has_stacked_weights(self) -> bool:
        return self.stacking is not None and self.stacking.weights

    @property
    def member_shapes(self) -> list[Shape]:
        """The shape of each column in one member."""
        pairs = zip(self.columns, self.stacked_flags, strict=True)
        return [column.shape[int(is_stacked) :] for column, is_stacked in pairs]

    @property
    def row_count(self) -> int:
        """The number of rows in each member."""
        return self.columns[0].shape[int(self.stacked_flags[0])]

    @property
    def member_count(self) -> int:
        stacked_arrays = jax.tree.leaves(self.drop_shared_arrays())
        return stacked_arrays[0].shape[0] if stacked_arrays else 1

    @property
    def has_sparse_column(self) -> bool:
        return any(map(is_sparse, self.columns))

    def select_members(self, selection: MemberSelection) -> "Dataset":
        """Return the data of some members. Consecutive members are a view, not a copy."""
        if self.stacking is None:
            return self
        is_single = np.ndim(selection) == 0
        index: Any = selection
        if not is_single and np.all(np.diff(selection) == 1):
            index = slice(int(index[0]), int(index[-1]) + 1)
        selected = self.map_arrays(lambda array, is_stacked: array[index] if is_stacked else array)
        return selected.drop_stacking() if is_single else selected

    def select_rows(self, selection: Any) -> "Dataset":
        """Return the rows of one data set that a slice, a mask or an index array selects."""
        columns, weights = take_leaves((self.columns, self.weights), selection)
        return dataclasses.replace(self, columns=columns, weights=weights)

    def iter_blocks(self, block_row_count: int) -> Iterator["Dataset"]:
        """Yield consecutive blocks of one data set. The last may have fewer rows."""
        for start_index in range(0, self.row_count, block_row_count):
            yield self.select_rows(slice(start_index, start_index + block_row_count))

    def replace_zero_weight_rows(self) -> "Dataset":
        """Overwrite each row of weight 0, which may have no derivatives, with a valid row."""
        columns = replace_zero_weight_rows(self.columns, self.weights, self.stacked_flags)
        return dataclasses.replace(self, columns=columns)

    def map_arrays(self, function: Callable[[Array, bool], Any]) -> "Dataset":
        """Replace each array that is not None by `function(array, is_stacked)`."""

        def apply_function(array: Array | None, is_stacked: bool) -> Any:
            return None if array is None else function(array, is_stacked)

        columns = tuple(map(apply_function, self.columns, self.stacked_flags))
        weights = apply_function(self.weights, self.has_stacked_weights)
        arguments = self.term_arguments
        if any(arguments):
            is_batch = self.stacking is not None
            arguments = jax.tree.map(lambda array: function(array, is_batch), arguments)
        return Dataset(columns, weights, self.stacking, arguments)

    def drop_stacking(self) -> "Dataset":
        """Return the same arrays without `stacking`, for code that sees one member at a time."""
        return Dataset(self.columns, self.weights, None, self.term_arguments)

    def get_vmap_axes(self) -> "Dataset":
        """Return the `in_axes` that map `self.drop_stacking()` over its members."""
        return self.map_arrays(lambda _, is_stacked: 0 if is_stacked else None).drop_stacking()

    def drop_shared_arrays(self) -> "Dataset":
        """Return the stacked arrays, with None in place of each shared one."""
        stacked = self.map_arrays(lambda array, is_stacked: array if is_stacked else None)
        return stacked.drop_stacking()

    def restore_shared_arrays(self, member_arrays: "Dataset") -> "Dataset":
        """Return one member's data, given its slice of `drop_shared_arrays()`."""
        return jax.tree.map(
            lambda member_array, shared: shared if member_array is None else member_array,
            member_arrays,
            self.drop_stacking(),
            is_leaf=lambda array: array is None,
        )

    def broadcast_on_host(self, batch_shape: Shape) -> "Dataset":
        """Return NumPy arrays that all begin with `batch_shape`. Sparse arrays are unchanged."""

        def broadcast_array(array: Array, is_stacked: bool) -> Array:
            if is_sparse(array):
                return array
            array = np.asarray(array)
            if is_stacked or not batch_shape:
                return array
            return np.broadcast_to(array, batch_shape + array.shape)

        return self.map_arrays(broadcast_array).drop_stacking()


def normalise_weights(weights: Array) -> Array:
    """Scale the positive weights along the last axis to a mean of 1."""
    totals = weights.sum(-1, keepdims=True)
    return weights * (weights > 0).sum(-1, keepdims=True) / np.where(totals > 0, totals, 1)
