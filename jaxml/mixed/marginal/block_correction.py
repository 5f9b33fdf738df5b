"""Quadrature over one block of effects at a time, with the other effects fixed at their mode.

Crossed factors, and levels with many effects, have too many combinations of nodes for a joint grid.
Laplace's approximation is then corrected by the change that quadrature makes for each block. That
omits only the interaction between the blocks' departures from a normal density.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxml.mixed.marginal.modes import ConditionalMode, ModeProblem, add_input_shifts
from jaxml.mixed.marginal.quadrature import AdaptiveQuadrature
from jaxml.mixed.marginal.sensitivity import (
    LossComponent,
    ModeSensitivity,
    compute_row_outer_products,
)
from jaxml.mixed.marginal.space import (
    EffectSpace,
    GroupingFactor,
    multiply_matrices,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.runtime.arrays import Array


class EffectBlock(NamedTuple):
    """Consecutive effects of one factor.

    Attributes:
        factor: The factor's levels, with the block's width.
        factor_index: The index of the whole factor in its space.
        slot_slice: The block's slice of a row's slots.
        effect_slice: The block's slice of the vector of all effects.
    """

    factor: GroupingFactor
    factor_index: int
    slot_slice: slice
    effect_slice: slice


def split_into_effect_blocks(space: EffectSpace, max_width: int) -> list[EffectBlock]:
    """Return one block per factor, or one per effect for a factor wider than `max_width`."""
    blocks = []
    first_slot = 0
    first_effect = 0
    for factor_index, (width, levels) in enumerate(space.factors):
        factor = GroupingFactor(width if width <= max_width else 1, levels)
        for _ in range(width // factor.width):
            slot_slice = slice(first_slot, first_slot + factor.width)
            effect_slice = slice(first_effect, first_effect + factor.size)
            blocks.append(EffectBlock(factor, factor_index, slot_slice, effect_slice))
            first_slot = slot_slice.stop
            first_effect = effect_slice.stop
    return blocks


def restrict_mode(mode: ConditionalMode, block: EffectBlock) -> ConditionalMode:
    """Return the mode of `block` given the other effects. Its loss omits their prior loss."""
    mode_problem = mode.mode_problem
    other_values = _mask_block(mode.values, block)
    row_block = dataclasses.replace(mode_problem.row_block, space=EffectSpace([block.factor]))
    loadings = mode_problem.loadings[:, block.slot_slice]
    return ConditionalMode(
        mode_problem=ModeProblem(row_block, mode_problem.compute_inputs(other_values), loadings),
        values=mode.values[block.effect_slice],
        loss=mode.loss - other_values @ other_values / 2,
        information=row_block.factorise_information(loadings, mode.row_curvatures),
        remaining_step=mode.remaining_step[block.effect_slice],
        row_curvatures=mode.row_curvatures,
    )


def compute_block_component(
    mode: ConditionalMode, sensitivity: ModeSensitivity, block: EffectBlock, node_count: int
) -> LossComponent:
    """Return the loss of `AdaptiveQuadrature` over `block`, with derivatives in all the effects."""
    mode_problem = mode.mode_problem
    space = mode_problem.row_block.space
    slot_slice = block.slot_slice
    other_values = _mask_block(mode.values, block)
    other_tangents = _mask_block(sensitivity.mode_tangents, block)
    shift_tangents = multiply_matrix_vector(
        mode_problem.loadings, space.gather_slots(other_tangents)
    )
    shift_tangents[sensitivity.loading_indices] += multiply_matrix_vector(
        sensitivity.loading_tangents, space.gather_slots(other_values)
    )
    block_sensitivity = sensitivity._replace(
        base_input_tangents=add_input_shifts(sensitivity.base_input_tangents, shift_tangents),
        loading_tangents=sensitivity.loading_tangents[:, :, slot_slice],
        mode_tangents=sensitivity.mode_tangents[:, block.effect_slice],
        information_tangents=sensitivity.information_tangents[:, slot_slice, slot_slice],
    )
    quadrature = AdaptiveQuadrature(restrict_mode(mode, block), [node_count])
    component = quadrature.compute_loss_component(block_sensitivity)

    shift_gradients = component.base_input_gradient[: len(mode_problem.loadings)]
    cross_terms = multiply_matrix_vector(
        transpose_matrices(sensitivity.loading_tangents), shift_gradients
    )
    hessian = component.hessian + other_tangents @ other_tangents.T
    hessian += sensitivity.build_cross_hessian(space.scatter_slots(cross_terms) @ other_tangents.T)
    loading_gradient = compute_row_outer_products(shift_gradients, space.gather_slots(other_values))
    loading_gradient[:, slot_slice] = component.loading_gradient
    mode_gradient = mode_problem.compute_vjp(shift_gradients) + other_values
    mode_gradient[block.effect_slice] = component.mode_gradient
    information_gradient = np.zeros_like(sensitivity.information_tangents[0])
    information_gradient[slot_slice, slot_slice] = component.information_gradient
    return LossComponent(
        loss=component.loss + other_values @ other_values / 2,
        base_input_gradient=component.base_input_gradient,
        loading_gradient=loading_gradient,
        hessian=hessian,
        mode_gradient=mode_gradient,
        information_gradient=information_gradient,
    )


def measure_block_interaction(mode: ConditionalMode, blocks: list[EffectBlock]) -> Array:
    """Return the size of Laplace's error for all effects jointly, and its sum over `blocks`.

    The leading term of the error is proportional to each row's curvature times the squared
    posterior variance of its predictor. Only the ratio of the two results is meaningful.
    """

    def measure_error(mode: ConditionalMode) -> Array:
        loadings = mode.mode_problem.loadings
        input_covariances = multiply_matrices(
            multiply_matrices(loadings, mode.information.compute_row_covariances()),
            transpose_matrices(loadings),
        )
        leverages = np.abs((mode.row_curvatures * input_covariances).sum((0, 1)))
        return leverages @ np.trace(input_covariances)

    block_errors = (measure_error(restrict_mode(mode, block)) for block in blocks)
    return np.array([measure_error(mode), sum(block_errors)])


def _mask_block(vectors: Array, block: EffectBlock) -> Array:
    """Return a copy of the effect `vectors` with the entries of `block` set to 0."""
    masked_vectors = vectors.copy()
    masked_vectors[..., block.effect_slice] = 0
    return masked_vectors
