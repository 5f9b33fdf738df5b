"""Nested grouping factors as a tree, whose leaves are the levels of the innermost factor.

A leaf has a slot for each of its effects and for each effect of its ancestors. A quantity of an
ancestor is stored either as a total that every leaf below it repeats, or as contributions that sum
to the total over those leaves.
"""

import itertools

import numpy as np

from jaxml.mixed.marginal.space import EffectSpace, GroupingFactor, LevelIndexMap
from jaxml.runtime.arrays import Array


class FactorHierarchy:
    """The tree of a nested `EffectSpace`.

    Attributes:
        leaf_space: The same factors, with the leaves as their units.
        parent_levels: For each factor but the last, the map from its levels to the next factor's.
        leaf_fractions: One over the number of leaves that share each slot, shaped (slots, leaves).
    """

    def __init__(self, space: EffectSpace) -> None:
        leaf_levels = space.factors[0].levels
        factors = [
            GroupingFactor(width, LevelIndexMap(leaf_levels.take_first_by_level(levels.codes)))
            for width, levels in space.factors
        ]
        self.leaf_space = EffectSpace(factors)
        self.parent_levels = [
            LevelIndexMap(inner.levels.take_first_by_level(outer.levels.codes))
            for inner, outer in itertools.pairwise(factors)
        ]
        leaf_counts = self.leaf_space.scatter_slots(np.ones((space.width, leaf_levels.level_count)))
        self.leaf_fractions = 1 / self.leaf_space.gather_slots(leaf_counts)

    def sum_contributions(self, matrices: Array) -> Array:
        """Sum each entry of (..., slots, slots, leaves) over the leaves that share both slots."""
        totals = matrices.copy()
        first_slot = 0
        for inner, outer in itertools.pairwise(self.leaf_space.factors):
            first_slot += inner.width
            trailing_block = np.s_[..., first_slot:, first_slot:, :]
            totals[trailing_block] = outer.levels.broadcast_to_units(
                outer.levels.sum_by_level(matrices[trailing_block])
            )
        return totals
