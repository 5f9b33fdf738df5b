"""`RowSegments`: reductions over each member's rows, in arrays that concatenate several members."""

import dataclasses
import functools

import numpy as np

from jaxml.runtime.arrays import Array, is_sparse, to_dense


@dataclasses.dataclass(frozen=True, eq=False)
class RowSegments:
    """Consecutive runs of rows, one for each member. No run is empty.

    Attributes:
        row_counts: The number of rows of each member.
    """

    row_counts: Array

    @property
    def member_count(self) -> int:
        return len(self.row_counts)

    @functools.cached_property
    def row_count(self) -> int:
        """The number of rows of all members together."""
        return int(self.row_counts.sum())

    @functools.cached_property
    def start_indices(self) -> Array:
        """The index of each member's first row."""
        return np.cumsum(self.row_counts) - self.row_counts

    @property
    def local_row_indices(self) -> Array:
        """The index of each row within its member."""
        return np.arange(self.row_count) - self.broadcast_to_rows(self.start_indices)

    def repeat_for_rows(self, member_values: Array) -> Array:
        """Map (members, ...) to (rows, ...)."""
        return np.repeat(member_values, self.row_counts, axis=0)

    def broadcast_to_rows(self, member_values: Array) -> Array:
        """Like `repeat_for_rows`, but one member keeps an axis of length 1, which broadcasts."""
        return member_values if self.member_count == 1 else self.repeat_for_rows(member_values)

    def reduce_rows(self, operation: np.ufunc, values: Array) -> Array:
        """Map (rows, ...) to (members, ...) with a binary `operation`, such as `np.add`."""
        if self.member_count == 1:
            return operation.reduce(values, axis=0, keepdims=True)
        return operation.reduceat(values, self.start_indices, axis=0)

    def compute_means(self, values: Array) -> Array:
        """Map (rows, ...) to the mean of each member, as (members, ...)."""
        return (self.reduce_rows(np.add, values).T / self.row_counts).T

    def sum_outer_products(self, left: Array, right: Array) -> Array:
        """Map (rows, i) and (rows, j) to each member's `left.T @ right`, as (members, i, j)."""
        if self.member_count == 1 and is_sparse(left):
            return (left.T @ right)[None]
        return self.pad_rows(to_dense(left), 0).mT @ self.pad_rows(right, 0)

    def multiply_rows(self, rows: Array, matrices: Array) -> Array:
        """Multiply (rows, i) by the matrix of each row's member, (members, i, j)."""
        if self.member_count == 1:
            return rows.dot(matrices[0])
        return np.einsum("ri,rij->rj", to_dense(rows), self.repeat_for_rows(matrices))

    def pad_rows(self, values: Array, fill_value: float) -> Array:
        """Map (rows, ...) to (members, largest row count, ...). It may be a view of `values`."""
        shape = self.member_count, self.row_counts.max(initial=1), *values.shape[1:]
        if shape[0] * shape[1] == self.row_count:
            return values.reshape(shape)
        padded = np.full(shape, fill_value, float)
        padded[np.arange(shape[1]) < self.row_counts[:, None]] = values
        return padded

    def sample_rows(self, values: Array, max_row_count: int) -> Array:
        """Return evenly spaced `values` of each member, as (members, samples), padded with NaN."""
        strides = 1 + self.row_counts[:, None] // max_row_count
        local_indices = strides * np.arange(min(max_row_count, self.row_counts.max(initial=1)))
        valid_mask = local_indices < self.row_counts[:, None]
        sample = values[self.start_indices[:, None] + local_indices * valid_mask]
        return np.where(valid_mask, sample, np.nan)


def compute_nan_quantiles(values: Array, probability: float) -> Array:
    """Return `np.nanquantile(values, probability, axis=1)`, which itself loops over axis 0."""
    if not values.shape[1]:
        return np.full(len(values), np.nan)
    sorted_values = np.sort(values, axis=1)
    ranks = probability * np.maximum(np.count_nonzero(~np.isnan(values), axis=1) - 1, 0)
    member_indices = np.arange(len(values))
    lower_values = sorted_values[member_indices, np.floor(ranks).astype(int)]
    upper_values = sorted_values[member_indices, np.ceil(ranks).astype(int)]
    return lower_values + ranks % 1 * (upper_values - lower_values)
