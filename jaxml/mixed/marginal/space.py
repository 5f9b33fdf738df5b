"""Index maps between rows and random effects, and products of per-row matrices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxml.objectives.inputs import flatten_matrices
from jaxml.runtime.arrays import Array


class LevelIndexMap:
    """A map from units, such as rows, to levels that are numbered from 0 with none unused.

    Attributes:
        codes: The level index of each unit.
        level_count: The number of levels.
        start_indices: The index of each level's first unit, once the units are sorted by level.
    """

    def __init__(self, codes: Array) -> None:
        self.codes = codes
        unit_counts = np.bincount(codes)
        self.level_count = len(unit_counts)
        self.start_indices = np.cumsum(unit_counts) - unit_counts

    @classmethod
    def create_renumbered(cls, codes: Array) -> "LevelIndexMap":
        """Create a map from `codes` that may skip some level indices."""
        return cls(((np.bincount(codes) > 0).cumsum() - 1)[codes])

    @functools.cached_property
    def sort_indices(self) -> Array | None:
        """The permutation that sorts the units by level, or None if they are already sorted."""
        is_sorted = (self.codes[1:] >= self.codes[:-1]).all()
        return None if is_sorted else np.argsort(self.compact_codes, kind="stable")

    @property
    def compact_codes(self) -> Array:
        """`codes` in the smallest dtype. NumPy sorts integers of up to 16 bits in linear time."""
        return self.codes.astype(np.min_scalar_type(self.level_count))

    def sum_by_level(self, unit_values: Array) -> Array:
        """Reduce (..., units) to (..., levels)."""
        sorted_values = (
            unit_values if self.sort_indices is None else unit_values.take(self.sort_indices, -1)
        )
        return np.add.reduceat(sorted_values, self.start_indices, -1)

    def broadcast_to_units(self, level_values: Array) -> Array:
        """Expand (..., levels) to (..., units)."""
        return level_values.take(self.codes, -1, mode="clip")  # The default mode checks bounds.

    def take_first_by_level(self, unit_values: Array) -> Array:
        """Return the entry of the vector `unit_values` for the first unit of each level."""
        return unit_values[
            self.start_indices
            if self.sort_indices is None
            else self.sort_indices[self.start_indices]
        ]

    def is_nested_in(self, other: "LevelIndexMap") -> bool:
        """Return whether the units of each level all have the same level in `other`."""
        return bool(
            (self.broadcast_to_units(self.take_first_by_level(other.codes)) == other.codes).all()
        )


class GroupingFactor(NamedTuple):
    """A grouping factor with `width` effects for each level."""

    width: int
    levels: LevelIndexMap

    @property
    def size(self) -> int:
        """The number of effects over all levels."""
        return self.width * self.levels.level_count


@dataclass(frozen=True)
class EffectSpace:
    """The layout of an effect vector: each factor's (width, levels) array, flattened and joined.

    A unit, such as a row, has a *slot* for each effect that it reads. Nested factors are ordered
    from the innermost outward, and crossed factors by decreasing size.
    """

    factors: Sequence[GroupingFactor]

    @property
    def width(self) -> int:
        """The number of slots of a unit."""
        return sum(factor.width for factor in self.factors)

    @property
    def size(self) -> int:
        """The length of an effect vector."""
        return sum(factor.size for factor in self.factors)

    @functools.cached_property
    def is_nested(self) -> bool:
        """Whether each factor is nested in the next."""
        pairs = zip(self.factors, self.factors[1:], strict=False)
        return all(inner.levels.is_nested_in(outer.levels) for inner, outer in pairs)

    @functools.cached_property
    def parent_space(self) -> "EffectSpace":
        """The outer factors of a nested space, with the levels of the innermost as the units."""
        innermost, *outer_factors = self.factors
        return EffectSpace(
            [
                GroupingFactor(
                    width, LevelIndexMap(innermost.levels.take_first_by_level(levels.codes))
                )
                for width, levels in outer_factors
            ]
        )

    def split_by_factor(self, vectors: Array) -> list[Array]:
        """Split (..., size) into one (..., width, levels) array per factor."""
        parts = []
        start_index = 0
        for factor in self.factors:
            part = vectors[..., start_index : start_index + factor.size]
            parts.append(part.reshape(*vectors.shape[:-1], factor.width, factor.levels.level_count))
            start_index += factor.size
        return parts

    def gather_slots(self, vectors: Array) -> Array:
        """Map effect vectors (..., size) to the values in each slot, (..., slots, units)."""
        pairs = zip(self.factors, self.split_by_factor(vectors), strict=True)
        parts = [factor.levels.broadcast_to_units(part) for factor, part in pairs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, -2)

    def scatter_slots(self, slot_values: Array) -> Array:
        """Sum (..., slots, units) into (..., size). This is the transpose of `gather_slots`."""
        parts = []
        first_slot = 0
        for width, levels in self.factors:
            level_sums = levels.sum_by_level(slot_values[..., first_slot : first_slot + width, :])
            parts.append(flatten_matrices(level_sums))
            first_slot += width
        return np.concatenate(parts, -1)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Multiply (..., i, j, units) by (..., j, k, units), with one small product per unit."""
    if left.shape[-2] == 1:  # Broadcasting is several times faster than `einsum`.
        return left * right
    return np.einsum("...ijn,...jkn->...ikn", left, right)


def multiply_matrix_vector(matrices: Array, vectors: Array) -> Array:
    """Multiply (..., i, j, units) by (..., j, units), with one small product per unit."""
    return multiply_matrices(matrices, vectors[..., None, :])[..., 0, :]


def transpose_matrices(matrices: Array) -> Array:
    """Transpose (..., i, j, units) to (..., j, i, units)."""
    return matrices.swapaxes(-2, -3)


def compute_inner_products(left: Array, right: Array) -> Array:
    """Return the matrix whose entry (i, j) is the sum of `left[i] * right[j]`."""
    size = math.prod(left.shape[1:])
    return left.reshape(len(left), size) @ right.reshape(len(right), size).T
