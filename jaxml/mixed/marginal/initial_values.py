"""Initial values for the standard deviations and correlations of the effects.

They are estimated in an orthonormal basis of each term's design columns, so they depend on neither
the origin nor the unit of a covariate.
"""

from collections.abc import Sequence

import numpy as np

from jaxml.mixed.marginal.blocks import RowBlock
from jaxml.mixed.marginal.kernels import ConditionalModel
from jaxml.mixed.marginal.modes import build_mode_problem
from jaxml.mixed.marginal.space import multiply_matrices
from jaxml.mixed.terms import GroupData, RandomTerm
from jaxml.parameters.layout import Layout
from jaxml.runtime.arrays import Array

_MIN_RELATIVE_RESIDUAL = 1e-12
"""The fraction of a column's norm that counts as orthogonal to the others, even if collinear."""

_COLLINEAR_COSINE_THRESHOLD = 0.95
_NEGLIGIBLE_SCALE_RATIO = 0.03
_MAX_CORRELATION_LOGIT = 2.0


def build_whitening_matrix(model: ConditionalModel, groups: Sequence[GroupData]) -> Array:
    """Return the (slots, slots) matrix that makes each term's design columns orthonormal."""
    whitening = np.eye(sum(map(len, model.term_slots)))
    for term, slots, group in zip(model.terms, model.term_slots, groups, strict=True):
        whitening[np.ix_(slots, slots)] = compute_term_whitening(term, group.design)
    return whitening


def compute_term_whitening(term: RandomTerm, design: Array) -> Array:
    """Return the whitening matrix of one term. It never mixes effects on different targets."""
    whitening = np.zeros((design.shape[1],) * 2)
    for target in set(term.targets):
        effect_indices = np.flatnonzero(np.array(term.targets) == target)
        columns = design[:, effect_indices] / np.sqrt(len(design))
        regulariser = np.diag(
            _MIN_RELATIVE_RESIDUAL * np.linalg.norm(columns, axis=0) + np.finfo(float).tiny ** 0.5
        )
        upper = np.linalg.qr(np.vstack([columns, regulariser]), "r")
        whitening[np.ix_(effect_indices, effect_indices)] = np.linalg.inv(
            upper * np.sign(upper.diagonal())[:, None]
        )
    return whitening


def is_nearly_collinear(whitening: Array) -> bool:
    """Return whether design columns are nearly collinear, as a year is with the intercept."""
    normalised = whitening / np.linalg.norm(whitening, axis=1, keepdims=True)
    return bool(np.abs(np.triu(normalised @ normalised.T, 1)).max() > _COLLINEAR_COSINE_THRESHOLD)


def assign_scale_parameters(
    layout: Layout, model: ConditionalModel, position: Array, scales: Array
) -> Array:
    """Return `position` with the terms' parameters set for the covariance `scales @ scales.T`."""
    new_position = position.copy()
    for term, slots in zip(model.terms, map(list, model.term_slots), strict=True):
        for name, unconstrained in term.compute_unconstrained(scales[slots]).items():
            if layout.link_scale_mask[layout.slots[name].unconstrained_slice].all():
                new_position[layout.slots[name].unconstrained_slice] = unconstrained
    return np.where(np.isfinite(new_position), new_position, position)


def estimate_initial_scales(row_blocks: Sequence[RowBlock], position: Array) -> Array:
    """Return a diagonal scale matrix with the typical size of a Newton step for a single level."""
    squared_steps, curvatures = np.sum(
        [_sum_squared_steps(row_block, position) for row_block in row_blocks], 0
    )
    model = row_blocks[0].conditional_model
    sds = np.ones_like(squared_steps)
    for term, slots in zip(model.terms, map(list, model.term_slots), strict=True):
        same_target_mask = _build_same_target_mask(term)
        sds[slots] = np.sqrt(
            same_target_mask @ squared_steps[slots] / (same_target_mask @ curvatures[slots])
        )
    return np.diag(np.where(np.isfinite(sds) & (sds > 0), sds, 1))


def clip_correlations(layout: Layout, model: ConditionalModel, position: Array) -> Array:
    """Return `position` with its correlations clipped away from ±1.

    Diagnosis detects a boundary only if the solver moves towards it from the initial position.
    """
    correlation_mask = layout.build_mask(
        {term.correlation_name: True for term in model.terms if term.correlation_labels}
    )
    clipped_position = position.clip(-_MAX_CORRELATION_LOGIT, _MAX_CORRELATION_LOGIT)
    return np.where(correlation_mask, clipped_position, position)


def reset_negligible_scales(
    model: ConditionalModel, pilot_scales: Array, initial_scales: Array
) -> Array:
    """Return `pilot_scales`, with `initial_scales` for each term that has shrunk to nearly zero.

    As in `clip_correlations`, diagnosis needs an initial position away from the boundary.
    """
    scales = pilot_scales.copy()
    for slots in map(list, model.term_slots):
        threshold = _NEGLIGIBLE_SCALE_RATIO * np.abs(initial_scales[slots]).max()
        if not np.abs(pilot_scales[slots]).max() > threshold:
            scales[slots] = initial_scales[slots]
    return scales


def _build_same_target_mask(term: RandomTerm) -> Array:
    """Return an (effects, effects) mask of the pairs that shift the same target."""
    return np.array(term.targets)[:, None] == np.array(term.targets)


def _sum_squared_steps(row_block: RowBlock, position: Array) -> Array:
    """Return the sums over levels of curvature × squared step and of curvature, as (2, slots)."""
    mode_problem = build_mode_problem(row_block, position, np.eye(row_block.space.width))
    loadings = mode_problem.loadings
    _, input_gradients, row_curvatures = mode_problem.evaluate_row_derivatives(
        np.zeros(row_block.space.size)
    )
    slot_curvatures = (loadings * multiply_matrices(row_curvatures, loadings)).sum(0)
    gradient = mode_problem.compute_vjp(input_gradients)
    curvatures = abs(row_block.space.scatter_slots(slot_curvatures))
    summands = np.nan_to_num(np.stack([gradient**2 / curvatures, curvatures]), posinf=0)
    return np.hstack([part.sum(-1) for part in row_block.effect_space.split_by_factor(summands)])
