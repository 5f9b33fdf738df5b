"""Adaptive Gauss-Hermite quadrature over the effects of one factor, or of nested factors.

The nodes are the mode plus R z, where R is upper triangular and R R' is the inverse of the
information H. An effect's node then depends only on its own z and its ancestors', so the sum over
nodes is taken one factor at a time, from the innermost outward (Pinheiro and Chao, 2006). The loss
is log det(H) / 2, which `objective.py` adds, plus the component computed here.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxml.mixed.marginal import kernels
from jaxml.mixed.marginal.blocks import MAX_ROW_BLOCK_SIZE
from jaxml.mixed.marginal.hierarchy import FactorHierarchy
from jaxml.mixed.marginal.information import NestedInformation
from jaxml.mixed.marginal.modes import ConditionalMode, add_input_shifts
from jaxml.mixed.marginal.sensitivity import LossComponent, ModeSensitivity, add_transpose
from jaxml.mixed.marginal.space import (
    compute_inner_products,
    multiply_matrices,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.runtime.arrays import Array

_MIN_NODE_PROBABILITY = 1e-18
"""The derivatives omit a node whose posterior probability is below this for every leaf."""


@functools.cache
def build_hermite_grid(node_count: int, width: int) -> tuple[Array, Array]:
    """Return the product grid with `node_count` nodes per axis, as (nodes, width), and log-weights.

    The weights are divided by exp(-|z|^2 / 2), so the integrand must include its normal prior.
    """
    points, weights = np.polynomial.hermite_e.hermegauss(node_count)
    grid_indices = np.array(list(itertools.product(range(node_count), repeat=width)))
    log_weights = np.log(weights / weights.sum()) + points**2 / 2
    return points[grid_indices], log_weights[grid_indices].sum(1)


class _PosteriorExpectations(NamedTuple):
    """Sums over a set of nodes, weighted by their posterior probabilities.

    Attributes:
        base_input_gradient: As in `LossComponent`.
        loading_gradient: As in `LossComponent`.
        hessian: The nodes' Hessians, minus the outer products of each leaf's gradients.
        effect_gradient: Each leaf's contribution to the gradient in its slots.
        covariance_factor_gradient: Each leaf's contribution to the gradient in R.
    """

    base_input_gradient: Array
    loading_gradient: Array
    hessian: Array
    effect_gradient: Array
    covariance_factor_gradient: Array


class AdaptiveQuadrature:
    """The quadrature sum around one conditional mode.

    Attributes:
        covariance_factor: R for each leaf, shaped (slots, slots, leaves).
        centre: The mode in each leaf's slots, shaped (slots, leaves).
        nodes: Every combination of the factors' nodes z, shaped (nodes, slots). The innermost
            factor's vary fastest.
        loss: The marginal loss without log det(H) / 2.
        posteriors: For each factor, the joint posterior probability of one of its nodes and a
            combination of its ancestors' nodes, shaped (combinations, factor nodes, levels).
        leaf_posteriors: `posteriors[0]`, shaped (nodes, leaves).
    """

    def __init__(self, mode: ConditionalMode, node_counts: Sequence[int]) -> None:
        """Integrate around `mode` with `node_counts[i]` nodes for each effect of factor i."""
        space = mode.mode_problem.row_block.effect_space
        self.mode_problem = mode.mode_problem
        self.leaf_levels = space.factors[0].levels
        self.hierarchy = FactorHierarchy(space)
        information = cast(NestedInformation, mode.information)
        self.covariance_factor = information.compute_covariance_factor()
        self.centre = self.hierarchy.leaf_space.gather_slots(mode.values)
        grids = list(
            map(build_hermite_grid, node_counts, (factor.width for factor in space.factors))
        )
        self.nodes = functools.reduce(_combine_nodes, (nodes for nodes, _ in grids))
        chunks = self._split_nodes(np.arange(len(self.nodes)))
        leaf_losses = np.vstack(list(map(self._compute_leaf_losses, chunks)))
        self.loss, self.posteriors = self._integrate_hierarchy(
            leaf_losses, [log_weights for _, log_weights in grids]
        )
        self.leaf_posteriors = self.posteriors[0].reshape(leaf_losses.shape)

    def compute_loss_component(self, sensitivity: ModeSensitivity) -> LossComponent:
        """Return `loss` with its derivatives along the directions of `sensitivity`.

        The Hessian is the posterior mean of the nodes' Hessians, minus the posterior covariance of
        their gradients.
        """
        covariance_factor = self.covariance_factor
        hierarchy = self.hierarchy
        # With H = L L' and R the inverse of L', the tangent of R is -R N', where the relative
        # tangent N is the lower triangle of R' dH R with its diagonal halved.
        leaf_information_tangents = self.leaf_levels.sum_by_level(sensitivity.information_tangents)
        whitened_tangents = multiply_matrices(
            transpose_matrices(covariance_factor),
            multiply_matrices(leaf_information_tangents, covariance_factor),
        )
        relative_tangents = _take_lower_half(hierarchy.sum_contributions(whitened_tangents))
        factor_tangents = -multiply_matrices(
            covariance_factor, transpose_matrices(relative_tangents)
        )
        expectations, gradient_sums = self._sum_over_nodes(sensitivity, factor_tangents)
        relative_gradient = hierarchy.sum_contributions(
            multiply_matrices(
                transpose_matrices(expectations.covariance_factor_gradient), covariance_factor
            )
        )
        lower_gradient = _take_lower_half(relative_gradient)
        # The terms from the second derivative of R. Every leaf repeats its ancestors' products, so
        # `leaf_fractions` counts each of them once.
        factor_terms = multiply_matrices(
            relative_gradient * hierarchy.leaf_fractions, transpose_matrices(relative_tangents)
        )
        factor_terms += multiply_matrices(
            transpose_matrices(lower_gradient), relative_tangents * hierarchy.leaf_fractions
        )
        hessian = expectations.hessian + add_transpose(
            compute_inner_products(factor_terms, relative_tangents)
        )
        right_product = multiply_matrices(
            lower_gradient + transpose_matrices(lower_gradient),
            transpose_matrices(covariance_factor),
        )
        information_gradient = -multiply_matrices(covariance_factor, right_product) / 2
        return LossComponent(
            loss=self.loss,
            base_input_gradient=expectations.base_input_gradient,
            loading_gradient=expectations.loading_gradient,
            hessian=hessian + self._compute_variance_correction(gradient_sums),
            mode_gradient=hierarchy.leaf_space.scatter_slots(expectations.effect_gradient),
            information_gradient=self.leaf_levels.broadcast_to_units(information_gradient),
        )

    def _integrate_hierarchy(
        self, leaf_losses: Array, factor_log_weights: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """Return `loss` and `posteriors`, by one upward and one downward pass over the tree."""
        parent_maps = self.hierarchy.parent_levels
        # A node outside the support has zero mass.
        log_masses = np.where(np.isnan(leaf_losses), -np.inf, -leaf_losses)
        posteriors = []
        for log_weights, parent_map in itertools.zip_longest(factor_log_weights, parent_maps):
            log_masses = (
                log_masses.reshape(-1, len(log_weights), log_masses.shape[-1])
                + log_weights[:, None]
            )
            max_log_masses = np.nan_to_num(log_masses.max(1, keepdims=True), neginf=0)
            masses = np.exp(log_masses - max_log_masses)
            total_masses = masses.sum(1, keepdims=True)
            posteriors.append(masses / np.where(total_masses > 0, total_masses, 1))
            log_masses = (max_log_masses + np.log(total_masses))[:, 0]
            if parent_map is not None:
                log_masses = parent_map.sum_by_level(log_masses)
        for index, parent_map in reversed(list(enumerate(parent_maps))):
            posteriors[index] *= parent_map.broadcast_to_units(
                posteriors[index + 1].reshape(-1, 1, parent_map.level_count)
            )
        return -log_masses.sum(), posteriors

    def _sum_over_nodes(
        self, sensitivity: ModeSensitivity, factor_tangents: Array
    ) -> tuple[_PosteriorExpectations, Array]:
        """Return the expectations over all nodes, and the leaves' probability-weighted gradients.

        The gradients are summed over the innermost factor's nodes, to the shape (directions,
        combinations of ancestors' nodes, leaves). `factor_tangents` are the tangents of R.
        """
        combination_count, leaf_node_count, leaf_count = self.posteriors[0].shape
        gradient_sums = np.zeros((len(factor_tangents), combination_count, leaf_count))
        total = _PosteriorExpectations(0, 0, 0, 0, 0)
        negligible_mask = self.leaf_posteriors.max(1) < _MIN_NODE_PROBABILITY
        for node_indices in self._split_nodes(np.flatnonzero(~negligible_mask)):
            expectations, gradients = self._sum_over_chunk(
                sensitivity, factor_tangents, node_indices
            )
            total = _PosteriorExpectations(*map(np.add, total, expectations))
            combination_indices, start_indices = np.unique(
                node_indices // leaf_node_count, return_index=True
            )
            gradient_sums[:, combination_indices] += np.add.reduceat(
                gradients, start_indices, axis=1
            )
        return total, gradient_sums

    def _compute_variance_correction(self, gradient_sums: Array) -> Array:
        """Return the rest of the Hessian, after subtracting the leaves' mean squared gradients.

        By the law of total variance, each factor contributes the variance of its levels' gradients
        conditional on their ancestors' nodes.
        """
        hessian = 0
        for index, posterior in enumerate(self.posteriors):
            probabilities = posterior.sum(1)
            means = gradient_sums / np.where(probabilities > 0, probabilities, 1)
            hessian += compute_inner_products(means, gradient_sums)
            if index < len(self.hierarchy.parent_levels):
                outer_posterior = self.posteriors[index + 1]
                gradients = self.hierarchy.parent_levels[index].sum_by_level(means)
                gradients = gradients.reshape(-1, *outer_posterior.shape)
                hessian -= compute_inner_products(gradients, gradients * outer_posterior)
                gradient_sums = (gradients * outer_posterior).sum(2)
        return hessian

    def _sum_over_chunk(
        self, sensitivity: ModeSensitivity, factor_tangents: Array, node_indices: Array
    ) -> tuple[_PosteriorExpectations, Array]:
        """Return the expectations over `node_indices`, and the probability-weighted gradients.

        The gradients are shaped (directions, nodes, leaves). In the subscripts, d is a direction,
        k a node, g a leaf and n a row.
        """
        levels = self.leaf_levels
        loadings = self.mode_problem.loadings
        nodes = self.nodes[node_indices]
        probabilities = self.leaf_posteriors[node_indices]
        row_probabilities = levels.broadcast_to_units(probabilities)[:, None]
        leaf_values = self._compute_node_effects(node_indices)
        row_values = levels.broadcast_to_units(leaf_values)
        _, input_gradients, curvatures = self._evaluate_row_derivatives(
            row_values, sensitivity.base_input_tangents.shape[1]
        )
        # At a node with zero probability, the derivatives may be NaN.
        if not row_probabilities.all():
            input_gradients = np.where(row_probabilities > 0, input_gradients, 0)
            curvatures = np.where(row_probabilities[:, None] > 0, curvatures, 0)
        weighted_gradients = input_gradients * row_probabilities
        shift_gradients = weighted_gradients[:, : len(loadings)]
        prior_gradients = leaf_values * self.hierarchy.leaf_fractions

        node_tangents = np.einsum("dijg,kj->dkig", factor_tangents, nodes)
        node_tangents += self.hierarchy.leaf_space.gather_slots(sensitivity.mode_tangents)[:, None]
        shift_tangents = multiply_matrix_vector(loadings, levels.broadcast_to_units(node_tangents))
        shift_tangents[sensitivity.loading_indices] += multiply_matrix_vector(
            sensitivity.loading_tangents[:, None], row_values
        )
        input_tangents = add_input_shifts(sensitivity.base_input_tangents[:, None], shift_tangents)
        gradients = levels.sum_by_level(np.einsum("dkin,kin->dkn", input_tangents, input_gradients))
        gradients += np.einsum("dkig,kig->dkg", node_tangents, prior_gradients)

        cross_terms = levels.sum_by_level(
            multiply_matrix_vector(
                transpose_matrices(sensitivity.loading_tangents)[:, None], shift_gradients
            )
        )
        hessian = compute_inner_products(
            input_tangents,
            multiply_matrix_vector(curvatures * row_probabilities[:, None], input_tangents),
        )
        hessian += compute_inner_products(
            node_tangents, node_tangents * (probabilities[:, None] * self.hierarchy.leaf_fractions)
        )
        hessian += sensitivity.build_cross_hessian(
            compute_inner_products(cross_terms, node_tangents)
        )
        effect_gradients = levels.sum_by_level(
            multiply_matrix_vector(transpose_matrices(loadings), shift_gradients)
        )
        effect_gradients += prior_gradients * probabilities[:, None]
        expectations = _PosteriorExpectations(
            base_input_gradient=weighted_gradients.sum(0),
            loading_gradient=np.einsum("kin,ksn->isn", shift_gradients, row_values),
            hessian=hessian - compute_inner_products(gradients, gradients * probabilities),
            effect_gradient=effect_gradients.sum(0),
            covariance_factor_gradient=np.einsum("kig,kj->ijg", effect_gradients, nodes),
        )
        return expectations, gradients * probabilities

    def _compute_leaf_losses(self, node_indices: Array) -> Array:
        """Return each leaf's row losses plus its fraction of the prior loss, as (nodes, leaves)."""
        leaf_values = self._compute_node_effects(node_indices)
        row_losses = self._evaluate_row_derivatives(
            self.leaf_levels.broadcast_to_units(leaf_values), len(self.mode_problem.loadings)
        )[0]
        return (
            self.leaf_levels.sum_by_level(row_losses)
            + (leaf_values**2 * self.hierarchy.leaf_fractions).sum(1) / 2
        )

    def _evaluate_row_derivatives(self, row_values: Array, input_count: int) -> list[Array]:
        inputs = self.mode_problem.compute_inputs_from_slots(row_values)
        return self.mode_problem.row_block.evaluate_kernel(
            kernels.evaluate_to_second_order, input_count, inputs
        )

    def _compute_node_effects(self, node_indices: Array) -> Array:
        """Return the mode plus R z, shaped (nodes, slots, leaves)."""
        return self.centre + np.einsum(
            "ijg,kj->kig", self.covariance_factor, self.nodes[node_indices]
        )

    def _split_nodes(self, node_indices: Array) -> Iterator[Array]:
        """Split `node_indices` into chunks of about `MAX_ROW_BLOCK_SIZE` row evaluations."""
        chunk_size = max(1, MAX_ROW_BLOCK_SIZE // len(self.leaf_levels.codes))
        return (
            node_indices[start_index : start_index + chunk_size]
            for start_index in range(0, len(node_indices), chunk_size)
        )


def _combine_nodes(inner_nodes: Array, outer_nodes: Array) -> Array:
    """Return the Cartesian product of two grids, with `inner_nodes` varying fastest."""
    tiled_nodes = np.tile(inner_nodes, (len(outer_nodes), 1))
    return np.hstack([tiled_nodes, outer_nodes.repeat(len(inner_nodes), axis=0)])


def _take_lower_half(matrices: Array) -> Array:
    """Return the lower triangles of `matrices` with their diagonals halved."""
    size = matrices.shape[-2]
    return matrices * (np.tri(size) - np.eye(size) / 2)[..., None]
