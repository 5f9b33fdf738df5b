"""Quadrature rules: the node count of each factor, and whether factors are integrated jointly."""

import math
from typing import NamedTuple, cast

import numpy as np

from jaxml.mixed.marginal.block_correction import (
    EffectBlock,
    compute_block_component,
    restrict_mode,
    split_into_effect_blocks,
)
from jaxml.mixed.marginal.information import NestedInformation
from jaxml.mixed.marginal.modes import (
    ALTERNATIVE_INITIAL_EFFECTS,
    ConditionalMode,
    find_conditional_mode,
)
from jaxml.mixed.marginal.quadrature import AdaptiveQuadrature, build_hermite_grid
from jaxml.mixed.marginal.sensitivity import (
    LossComponent,
    ModeSensitivity,
    compute_row_outer_products,
)
from jaxml.mixed.marginal.space import (
    EffectSpace,
    compute_inner_products,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.runtime.arrays import Array

MAX_NODES_PER_ROW = 4500


class QuadratureRule(NamedTuple):
    """A rule for integrating out the effects around their mode.

    Attributes:
        node_counts: For each factor, the number of nodes per effect. If all are 1, the rule is
            Laplace's approximation.
        max_joint_width: The maximum number of effects per row that are integrated jointly. With
            more, or with crossed factors, the effects are integrated in blocks.
    """

    node_counts: tuple[int, ...]
    max_joint_width: int

    @property
    def is_laplace(self) -> bool:
        return max(self.node_counts) == 1

    def to_laplace(self) -> "QuadratureRule":
        return self._replace(node_counts=(1,) * len(self.node_counts))

    def is_joint(self, space: EffectSpace) -> bool:
        return space.is_nested and space.width <= self.max_joint_width

    def list_effect_blocks(self, space: EffectSpace) -> list[EffectBlock]:
        return split_into_effect_blocks(space, self.max_joint_width)

    def count_nodes(self, space: EffectSpace) -> int:
        """Return the number of nodes at which each row is evaluated."""
        if self.is_joint(space):
            widths = (factor.width for factor in space.factors)
            return math.prod(map(pow, self.node_counts, widths))
        return sum(
            node_count**block.factor.width
            for block, node_count in self._list_corrected_blocks(space)
        )

    def compute_loss(self, mode: ConditionalMode) -> Array:
        """Return the marginal loss without its term log det(H) / 2."""
        space = mode.mode_problem.row_block.effect_space
        if self.is_laplace or np.isnan(mode.loss):
            return mode.loss
        if self.is_joint(space):
            return AdaptiveQuadrature(mode, self.node_counts).loss
        loss = mode.loss
        for block, node_count in self._list_corrected_blocks(space):
            block_mode = restrict_mode(mode, block)
            loss += AdaptiveQuadrature(block_mode, [node_count]).loss - block_mode.loss
        return loss

    def compute_loss_component(
        self, mode: ConditionalMode, sensitivity: ModeSensitivity
    ) -> LossComponent:
        """Return the result of `compute_loss` with its derivatives."""
        space = mode.mode_problem.row_block.effect_space
        if not self.is_laplace and self.is_joint(space):
            return AdaptiveQuadrature(mode, self.node_counts).compute_loss_component(sensitivity)
        laplace_component = _compute_laplace_component(mode, sensitivity)
        total = laplace_component
        for block, node_count in self._list_corrected_blocks(space):
            block_component = compute_block_component(mode, sensitivity, block, node_count)
            correction = map(np.subtract, block_component, laplace_component)
            total = LossComponent(*map(np.add, total, correction))
        return total

    def estimate_missed_mass(self, mode: ConditionalMode) -> float:
        """Estimate the log-likelihood that modes outside the range of the nodes would add.

        Refinement cannot detect this: if `mode` is narrow, every node count gives the same loss.
        """
        space = mode.mode_problem.row_block.effect_space
        return sum(
            _estimate_missed_mass(restrict_mode(mode, block), self.node_counts[block.factor_index])
            for block in split_into_effect_blocks(space, space.width)
        )

    def _list_corrected_blocks(self, space: EffectSpace) -> list[tuple[EffectBlock, int]]:
        """Return the blocks that have more than one node, with their node counts."""
        pairs = (
            (block, self.node_counts[block.factor_index])
            for block in self.list_effect_blocks(space)
        )
        return [(block, node_count) for block, node_count in pairs if node_count > 1]


def _compute_laplace_component(
    mode: ConditionalMode, sensitivity: ModeSensitivity
) -> LossComponent:
    """Return the sum of the row losses and the effects' prior loss at `mode`, with derivatives."""
    gradients, curvatures, *_ = sensitivity.row_derivatives
    space = mode.mode_problem.row_block.space
    shift_gradients = gradients[: len(mode.mode_problem.loadings)]
    input_tangents = sensitivity.input_tangents
    mode_tangents = sensitivity.mode_tangents
    hessian = (
        compute_inner_products(input_tangents, multiply_matrix_vector(curvatures, input_tangents))
        + mode_tangents @ mode_tangents.T
    )
    cross_terms = multiply_matrix_vector(
        transpose_matrices(sensitivity.loading_tangents), shift_gradients
    )
    hessian += sensitivity.build_cross_hessian(space.scatter_slots(cross_terms) @ mode_tangents.T)
    loading_gradient = compute_row_outer_products(shift_gradients, space.gather_slots(mode.values))
    return LossComponent(
        loss=mode.loss,
        base_input_gradient=gradients,
        loading_gradient=loading_gradient,
        hessian=hessian,
    )


def _estimate_missed_mass(mode: ConditionalMode, node_count: int) -> float:
    """Estimate the missed log-likelihood for a `mode` whose space has a single factor."""
    mode_problem = mode.mode_problem
    ((width, levels),) = mode_problem.row_block.effect_space.factors
    information = cast(NestedInformation, mode.information)
    covariance_factor = np.moveaxis(information.compute_covariance_factor(), -1, 0)
    node_radius = build_hermite_grid(node_count + 2, 1)[0].max()

    def compute_level_losses(values: Array) -> Array:
        prior_losses = (values.reshape(width, -1) ** 2).sum(0) / 2
        return levels.sum_by_level(mode_problem.evaluate_row_derivatives(values)[0]) + prior_losses

    mode_losses = compute_level_losses(mode.values)
    missed_masses = np.zeros(levels.level_count)
    for initial_value in ALTERNATIVE_INITIAL_EFFECTS:
        values = find_conditional_mode(mode_problem, initial_value).values
        whitened_offsets = np.linalg.solve(
            covariance_factor, (values - mode.values).reshape(width, -1).T[..., None]
        )
        beyond_nodes_mask = np.abs(whitened_offsets).max((1, 2)) > node_radius
        log_gains = np.logaddexp(0, mode_losses - compute_level_losses(values))
        missed_masses = np.fmax(missed_masses, np.where(beyond_nodes_mask, log_gains, 0))
    return float(missed_masses.sum())
