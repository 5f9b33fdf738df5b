"""Separation and aliasing in a regression, found from its design matrix.

The profiles in `stationary_points.py` take several refits for each unstable coefficient. For a
regression, linear algebra gives the same answer without them:

1. Classify the data rows. A row is *saturated* if its log-likelihood stays constant as its linear
   predictor tends to infinity, as that of a perfectly predicted outcome does.
2. Compute the null space of the design matrix of the other rows. They do not determine the
   coefficients in these directions.
3. If the null space changes no saturated row, the columns are aliased. If one of its directions
   moves all the saturated rows that it changes further into saturation, the data are separated, and
   `cone.py` gives the signs of the coefficients that diverge.

To cover softmax too, a predictor is read as logits against a reference class. A scalar predictor
then has two classes, and lowering the reference logit raises it. A row's *leading* class is the
first whose logit cannot be lowered without changing the row's log-likelihood. A *gap* is the logit
of the leading class minus that of another class.

Every array has the members on its first axis.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxml.diagnosis import cone
from jaxml.objectives.density import DensityInputs
from jaxml.objectives.inputs import DensityInputMap
from jaxml.objectives.row_sum import RowSumObjective
from jaxml.problems.problem import Problem
from jaxml.problems.row_problem import require_rows
from jaxml.runtime import chunks, tracing
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import linalg

MIN_COEFFICIENT_COUNT = 20
"""With this many coefficients, the profiles of the general rules are too slow."""

_ROW_TERM_TOLERANCE = 1e-8
"""The largest change in a row's log-likelihood that counts as zero."""

_ALIASING_TOLERANCE = 1e-11
"""A column is aliased if the other columns leave this fraction of its sum of squares."""

_NULL_COMPONENT_RTOL = 1e-9
"""A component of a null direction below this fraction of the largest is rounding error."""

_MAX_FITTED_RESIDUAL = 1e-4
"""The largest change in the unsaturated rows' predictors that a null direction may have caused."""

_PATH_FRACTIONS = 0.25, 0.5, 0.7, 0.85, 1.0
"""The fractions of the way back to a predictor of 0 at which a user's term is checked."""

_MAX_BATCH_ELEMENT_COUNT = 1 << 22
"""The largest number of gaps that is computed at once."""

_CHUNK_ELEMENT_COUNT = 1 << 19


class NullSpace(NamedTuple):
    """The directions that each member's unsaturated rows do not determine.

    It is zero for a member whose rows prove neither separation nor aliasing.

    Attributes:
        basis: (members, size, size). If coordinate j is a pivot, column j moves it and no other
            pivot. The other columns are zero.
        divergence_signs: (members, size). +1 or -1 for a coordinate that must diverge, and else 0.
        is_separated: Whether some direction in the space increases the likelihood.
        is_certain: Whether every saturated row has probability 1, and so cannot be fitted better.
    """

    basis: Array
    divergence_signs: Array
    is_separated: Array
    is_certain: Array

    @property
    def pivot_mask(self) -> Array:
        """The coordinates to fix so that the others are determined."""
        return self.basis.diagonal(0, 1, 2) != 0

    def clear_members(self, member_mask: Array) -> None:
        """Make the space of the selected members zero, in place."""
        for array in self:
            array[member_mask] = 0


class _RowBlock(NamedTuple):
    """The classified gaps of one linear predictor in one block of rows.

    Masks are (members, 1, classes - 1, rows). The reference class has no entry, and takes that of
    the leading class. A row in which the predictor has no effect is neither finite nor saturated.

    Attributes:
        input_map: The linear map from a position to the block's predictors.
        predictor_slice: The entries of this predictor among those of all the predictors.
        first_cut_mask: The ordinal cut that acts as minus the predictor's intercept, if any.
        leading_mask: Each row's leading class, unless that is the reference class.
        finite_mask: The gaps that must stay constant.
        saturated_mask: The gaps that may grow without bound.
        has_effect_on_all_rows: Whether the predictor affects every row of positive weight.
        is_certain: As in `NullSpace`.
    """

    input_map: DensityInputMap
    predictor_slice: slice
    first_cut_mask: Array
    leading_mask: Array
    finite_mask: Array
    saturated_mask: Array
    has_effect_on_all_rows: Array
    is_certain: Array

    def compute_logit_gaps(self, directions: Array) -> Array:
        """Return the change in each gap, as (members, directions, classes - 1, rows)."""
        logits = self.input_map.compute_tangents(directions).predictors[:, :, self.predictor_slice]
        if self.first_cut_mask.any():
            logits = logits - (directions @ self.first_cut_mask)[..., None, None]
        if logits.shape[2] == 1:
            return logits * (2.0 * self.leading_mask - 1)
        return (logits * self.leading_mask).sum(2, keepdims=True) - logits * ~self.leading_mask

    def multiply_by_gram(self, directions: Array) -> Array:
        """Return `directions @ E.T @ E`, where E maps a direction to the gaps in `finite_mask`."""
        index_map = self.input_map.index_map
        gaps = self.compute_logit_gaps(directions) * self.finite_mask
        *batch_shape, _, row_count = gaps.shape
        cotangents = np.zeros((*batch_shape, index_map.predictor_slices[-1].stop, row_count))
        cotangents[:, :, self.predictor_slice] = np.where(
            self.leading_mask, gaps.sum(2, keepdims=True), -gaps
        )
        other_cotangents = np.zeros((*batch_shape, index_map.other_params_indexer.size))
        products = self.input_map.compute_batched_vjp(DensityInputs(cotangents, other_cotangents))
        return products - cotangents.sum((2, 3))[..., None] * self.first_cut_mask


def create_empty_null_space(member_count: int, size: int) -> NullSpace:
    return NullSpace(
        basis=np.zeros((member_count, size, size)),
        divergence_signs=np.zeros((member_count, size)),
        is_separated=np.zeros(member_count, bool),
        is_certain=np.zeros(member_count, bool),
    )


def can_find_null_space(problem: Problem) -> bool:
    """Return whether `find_null_space` applies to `problem`."""
    likelihood = problem.likelihood
    if likelihood.is_penalised or not problem.term_count or not likelihood.predictors:
        return False
    shapes = zip(likelihood.predictors, likelihood.density.predictor_shapes, strict=True)
    return all(math.prod(shape) <= 1 or predictor.has_contrasts for predictor, shape in shapes)


def should_replace_profiles(problem: Problem) -> bool:
    """Return whether `find_null_space` is preferable to the profiles of the general rules."""
    if not can_find_null_space(problem):
        return False
    likelihood = problem.likelihood
    predictors = likelihood.predictors
    # Profiles miss that one class's logit may diverge at any rate below another's, and are slow to
    # follow cuts that diverge together with coefficients.
    has_cuts = likelihood.layout.build_first_cut_mask(predictors).any()
    if likelihood.density.predictor_count > len(predictors) or has_cuts:
        return True
    return likelihood.layout.build_predictor_mask(predictors).sum() >= MIN_COEFFICIENT_COUNT


def find_null_space(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    position: Array,
    fixed_mask: Array,
) -> NullSpace:
    """Return each member's null space at the solver's final `position`."""
    member_arrays = member_indices, initial_position, position, fixed_mask
    chunk_size = 1
    if problem.is_vectorisable:
        chunk_size = max(1, _CHUNK_ELEMENT_COUNT // problem.element_count)
    return chunks.concatenate_chunks(
        problem.placement,
        lambda chunk: _find_chunk_null_space(problem, *take_leaves(member_arrays, chunk)),
        len(member_indices),
        chunk_size,
    )


def _find_chunk_null_space(
    problem: Problem,
    member_indices: Array,
    initial_position: Array,
    position: Array,
    fixed_mask: Array,
) -> NullSpace:
    likelihood = problem.likelihood
    is_builtin = isinstance(likelihood.density.log_prob, tracing.BuiltinFunction)
    cut_mask = likelihood.layout.build_first_cut_mask(likelihood.predictors) & is_builtin
    blocks = [
        _classify_rows(row_sum, weights, predictor_slice, cut_mask, position, is_builtin)
        for row_sum, weights in require_rows(problem).iter_row_sums(member_indices)
        for predictor_slice in row_sum.input_map.index_map.predictor_slices
    ]
    predictor_mask = likelihood.layout.build_predictor_mask(likelihood.predictors)
    coefficient_mask = (predictor_mask | cut_mask) & ~fixed_mask
    pivot_vectors, directions, column_norms = _solve_for_null_directions(blocks, coefficient_mask)
    if not directions.size:
        return create_empty_null_space(*position.shape)

    # Nearly collinear columns also give pivots. Require a residual within the data's precision.
    direction_norms = np.linalg.norm(directions * column_norms[:, None], axis=2)
    squared_residuals = sum(_sum_squared_gaps(block, directions) for block in blocks)
    residual_norms = np.sqrt(squared_residuals)
    is_exact = (residual_norms <= 10 * problem.data_precision * direction_norms).all(1)
    # A solver that went far along such a direction has fitted the rounding error of the data.
    paths = np.stack([position - initial_position, position], axis=1) @ pivot_vectors.mT
    is_exact &= np.vecdot(residual_norms, abs(paths[:, 0])) < _MAX_FITTED_RESIDUAL

    block_rays = [_compute_rays(block, directions, problem.data_precision) for block in blocks]
    rays = np.concatenate(block_rays, axis=2) * is_exact[:, None, None]
    is_separated, signs = cone.find_batch_cone_signs(rays, directions.mT, paths)
    # Without rays the columns are aliased, unless another parameter's limit cancels the predictor.
    has_effect = np.all([block.has_effect_on_all_rows for block in blocks], axis=0)
    is_aliased = is_exact & has_effect & ~rays.any((1, 2))
    null_space = NullSpace(
        basis=directions.mT @ pivot_vectors,
        divergence_signs=signs,
        is_separated=is_separated,
        is_certain=np.all([block.is_certain for block in blocks], axis=0),
    )
    null_space.clear_members(~(is_separated | is_aliased))
    return null_space


def _classify_rows(
    row_sum: RowSumObjective,
    weights: Array,
    predictor_slice: slice,
    cut_mask: Array,
    position: Array,
    is_builtin: bool,
) -> _RowBlock:
    """Lower each class's logit by a moderate and a large amount, and record which rows change."""
    inputs = row_sum.input_map.compute_inputs(position)
    row_terms = row_sum.compute_row_terms(inputs)
    unit_vectors = np.eye(inputs.predictors.shape[1])[predictor_slice, :, None]
    logits = inputs.predictors[:, predictor_slice] - (position @ cut_mask)[:, None, None]
    max_logit = np.abs(logits).max((1, 2), keepdims=True)

    def compute_shifted_terms(shift: Array) -> Array:
        return row_sum.compute_row_terms(inputs._replace(predictors=inputs.predictors + shift))

    # Raising all the other logits lowers that of the reference class.
    shifted_terms = [
        [
            compute_shifted_terms(direction * size)
            for size in (1 + max_logit / 10, 1 + 3 * max_logit)
        ]
        for direction in (unit_vectors.sum(0), *-unit_vectors)
    ]
    constant_masks = [
        (np.abs(near_terms - row_terms) < _ROW_TERM_TOLERANCE)
        & (np.abs(far_terms - row_terms) < _ROW_TERM_TOLERANCE)
        for near_terms, far_terms in shifted_terms
    ]
    constant_mask = np.stack(constant_masks, axis=1)
    weighted_mask = weights > 0
    informative_mask = weighted_mask & ~constant_mask.all(1, keepdims=True)
    leading_mask = np.stack(list(itertools.accumulate(constant_masks[:-1], np.logical_and)), axis=1)
    leading_mask &= ~constant_mask[:, 1:]
    constant_gap_mask = constant_mask[:, 1:] | leading_mask
    certain_mask = np.abs(row_terms) < _ROW_TERM_TOLERANCE
    if not is_builtin:
        # A user's term need not be a log-probability, so a plateau at 0 may be below its maximum.
        path_terms = [
            compute_shifted_terms(-fraction * inputs.predictors) for fraction in _PATH_FRACTIONS
        ]
        probe_terms = np.array([*itertools.chain(*shifted_terms), *path_terms])
        certain_mask &= ~(probe_terms > _ROW_TERM_TOLERANCE).any(0) & ~(probe_terms > -1).all(0)
    uncertain_mask = constant_mask.any(1) & ~certain_mask
    return _RowBlock(
        input_map=row_sum.input_map,
        predictor_slice=predictor_slice,
        first_cut_mask=cut_mask,
        leading_mask=leading_mask[:, None],
        finite_mask=(~constant_gap_mask & informative_mask)[:, None],
        saturated_mask=(constant_gap_mask & informative_mask)[:, None],
        has_effect_on_all_rows=(informative_mask == weighted_mask).all((1, 2)),
        is_certain=~(uncertain_mask & weighted_mask[:, 0]).any(1),
    )


def _solve_for_null_directions(
    blocks: Sequence[_RowBlock], coefficient_mask: Array
) -> tuple[Array, Array, Array]:
    """Find the directions within `coefficient_mask` that change no finite gap.

    A rank-revealing Cholesky factorisation of the Gram matrix selects independent columns. Each
    remaining column is a pivot, and its regression on the independent ones gives a direction.

    Returns:
        The unit vectors of the pivots and the directions, both (members, pivots, size) and padded
        with zeros, and the norms of the columns.
    """
    member_count, size = coefficient_mask.shape
    finite_blocks = [block for block in blocks if block.finite_mask.any()]

    def multiply_by_gram(directions: Array) -> Array:
        products = (
            np.hstack([block.multiply_by_gram(batch) for batch in _iter_batches(directions, block)])
            for block in finite_blocks
        )
        return sum(products, np.zeros_like(directions))

    identity = np.broadcast_to(np.eye(size), (member_count, size, size))
    gram = multiply_by_gram(identity) * coefficient_mask[:, None] * coefficient_mask[..., None]
    column_lengths = np.sqrt(linalg.get_diagonal(gram))
    column_norms = np.where(column_lengths > 0, column_lengths, 1)
    scaled_gram = gram / column_norms[:, None] / column_norms[..., None]
    independent_mask = linalg.find_independent_columns(scaled_gram, _ALIASING_TOLERANCE)
    pivot_mask = coefficient_mask & ~independent_mask
    pivot_indices = np.argsort(~pivot_mask, stable=True)[:, : pivot_mask.sum(1).max()]
    pivot_vectors = 1.0 * (pivot_indices[..., None] == np.arange(size)) * pivot_mask[:, None]
    if not (pivot_mask.any() and independent_mask.any()):
        return pivot_vectors, pivot_vectors, column_norms

    independent_block_mask = independent_mask[:, None] & independent_mask[..., None]
    independent_gram = np.where(independent_block_mask, scaled_gram, identity)
    scales = (independent_mask / column_norms)[:, None]

    def solve_for_correction(residuals: Array) -> Array:
        return np.linalg.solve(independent_gram, (residuals * scales).mT).mT * scales

    directions = pivot_vectors - solve_for_correction(pivot_vectors @ gram)
    # A second iteration recovers the digits that forming the Gram matrix lost.
    directions -= solve_for_correction(multiply_by_gram(directions))
    magnitudes = np.abs(directions) * column_lengths[:, None]
    negligible_mask = magnitudes < _NULL_COMPONENT_RTOL * magnitudes.max(2, keepdims=True)
    return pivot_vectors, np.where(negligible_mask, pivot_vectors, directions), column_norms


def _sum_squared_gaps(block: _RowBlock, directions: Array) -> Array:
    """Return, for each member and direction, the sum of the squared changes in the finite gaps."""
    if not block.finite_mask.any():
        return np.zeros(directions.shape[:2])
    batch_gaps = (
        block.compute_logit_gaps(batch) * block.finite_mask
        for batch in _iter_batches(directions, block)
    )
    return np.hstack([np.vecdot(gaps, gaps).sum(2) for gaps in batch_gaps])


def _compute_rays(block: _RowBlock, directions: Array, data_precision: float) -> Array:
    """Return the changes in the saturated gaps, as (members, directions, gaps), padded with zeros.

    A change is 0 where its terms cancel.
    """
    rtol = max(_NULL_COMPONENT_RTOL, 10 * data_precision)
    saturated_mask = block.saturated_mask.reshape(len(directions), 1, -1)
    gap_indices = np.argsort(~saturated_mask, stable=True)[..., : saturated_mask.sum(2).max()]
    rays = []
    for batch in _iter_batches(directions, block):
        gaps = block.compute_logit_gaps(batch)
        squared_terms = block.input_map.elementwise_square.compute_tangents(batch**2).predictors
        squared_norms = squared_terms[:, :, block.predictor_slice].sum(2, keepdims=True)
        gaps *= block.saturated_mask & (gaps**2 > rtol**2 * squared_norms)
        gaps = gaps.reshape(*batch.shape[:2], -1)
        is_compact = gap_indices.shape[2] == gaps.shape[2]
        rays.append(gaps if is_compact else np.take_along_axis(gaps, gap_indices, 2))
    return np.hstack(rays)


def _iter_batches(directions: Array, block: _RowBlock) -> Iterator[Array]:
    batch_size = max(1, _MAX_BATCH_ELEMENT_COUNT // block.finite_mask.size)
    for start_index in range(0, directions.shape[1], batch_size):
        yield directions[:, start_index : start_index + batch_size]
