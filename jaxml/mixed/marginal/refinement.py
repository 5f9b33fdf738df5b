"""Increasing the node counts of a quadrature rule until the loss converges."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxml.mixed.marginal.rule import QuadratureRule
from jaxml.mixed.marginal.space import EffectSpace
from jaxml.runtime.arrays import Array

CANDIDATE_NODE_COUNTS = 1, 3, 5, 7, 11, 15, 21, 31, 45, 65, 95, 141, 201
"""The numbers of nodes per effect that refinement tries, in order."""


class RuleRefinement(NamedTuple):
    """The result of `refine_rule`.

    Attributes:
        rule: The refined rule.
        comparison_rule: An adjacent rule whose difference from `rule` estimates the remaining
            error. It is `rule` itself if the loss has converged.
        loss_differences: The loss of `comparison_rule` minus that of `rule` at each test position.
    """

    rule: QuadratureRule
    comparison_rule: QuadratureRule
    loss_differences: Array


def refine_rule(
    rule: QuadratureRule,
    space: EffectSpace,
    compute_losses: Callable[[QuadratureRule], Array],
    tolerance: float,
    max_node_count: float,
) -> RuleRefinement:
    """Repeatedly increase the node count of the factor that changes the losses most.

    Args:
        rule: The initial rule.
        space: The factors that the rule integrates over.
        compute_losses: Returns a rule's loss at each test position.
        tolerance: Refinement stops when no increase changes a loss by this much.
        max_node_count: The limit on `QuadratureRule.count_nodes`.
    """
    compute_losses = functools.cache(compute_losses)

    def compute_differences(other_rule: QuadratureRule) -> Array:
        losses = compute_losses(rule)
        other_losses = compute_losses(other_rule)
        return np.where(np.isfinite(losses) | np.isfinite(other_losses), other_losses - losses, 0)

    def measure_difference(other_rule: QuadratureRule) -> float:
        return np.abs(compute_differences(other_rule)).max()

    while True:
        finer_rules = [
            _adjust_node_count(rule, space, index, 1) for index in range(len(space.factors))
        ]
        feasible_mask = [
            finer_rule != rule and finer_rule.count_nodes(space) <= max_node_count
            for finer_rule in finer_rules
        ]
        candidates = itertools.compress(finer_rules, feasible_mask)
        best_rule = max(candidates, key=measure_difference, default=rule)
        if measure_difference(best_rule) < tolerance:
            break
        rule = best_rule
    # For a factor that cannot be refined further, an adjacent rule estimates the error.
    adjacent_rules = [
        finer_rules[index] if rule.is_laplace else _adjust_node_count(rule, space, index, -1)
        for index in np.flatnonzero(np.logical_not(feasible_mask)).tolist()
    ]
    comparison_rule = max(adjacent_rules, key=measure_difference, default=rule)
    if measure_difference(comparison_rule) < tolerance:
        comparison_rule = rule
    return RuleRefinement(rule, comparison_rule, compute_differences(comparison_rule))


def _adjust_node_count(
    rule: QuadratureRule, space: EffectSpace, factor_index: int, direction: int
) -> QuadratureRule:
    """Return `rule` with the next (`direction` 1) or previous (-1) count for one factor, if any."""
    node_counts = list(rule.node_counts)
    index = CANDIDATE_NODE_COUNTS.index(node_counts[factor_index]) + direction
    node_counts[factor_index] = CANDIDATE_NODE_COUNTS[
        np.clip(index, 0, len(CANDIDATE_NODE_COUNTS) - 1)
    ]
    # With one node, an outer factor would keep Laplace's error in its curvature, and therefore in
    # the gradient of the likelihood at a variance of zero.
    if direction > 0 and rule.is_joint(space):
        node_counts = [max(node_count, CANDIDATE_NODE_COUNTS[1]) for node_count in node_counts]
    return rule._replace(node_counts=tuple(node_counts))
