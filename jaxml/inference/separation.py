"""The limits of linear predictors when a regression has no finite maximum.

The loadings of a predictor are its derivatives along the null directions of the information. The
loadings of each separated row form a ray along which its predictor must increase. Another predictor
increases on every path to the supremum if and only if its loadings lie in the cone of those rays.
"""

__lazy_modules__ = ["jaxml.diagnosis", "jaxml.inference.row_derivatives"]

import dataclasses
import math

import jax
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.diagnosis import cone
from jaxml.inference import identification, member_chunks
from jaxml.inference.fit_state import FitState
from jaxml.inference.identification import ORTHOGONALITY_RTOL
from jaxml.inference.row_derivatives import RowFunction
from jaxml.objectives.index_map import build_parameter_index_map
from jaxml.parameters.predictor import Predictor
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, is_sparse
from jaxml.solvers.tolerances import COLLINEARITY_TOLERANCE
from jaxml.status import Status

_SATURATING_PREDICTOR_SHIFT = 50.0
"""A change in a predictor that takes any link from one end of its range to the other."""

_IRREGULAR_STATUSES = Status.BOUNDARY, Status.SEPARATED, Status.NOT_IDENTIFIED


def compute_null_loadings(row_function: RowFunction, null_basis: Array) -> Array:
    """Return each predictor's derivative along `null_basis`, as (rows, predictors, directions)."""
    jacobian = _compute_predictor_jacobian(row_function) - build_first_cut_mask(row_function)
    linear_directions = null_basis * ~row_function.layout.link_scale_mask[:, None]
    return identification.compute_directional_derivatives(jacobian, linear_directions)


def build_first_cut_mask(row_function: RowFunction) -> Array:
    """Return the mask of the cut point that the function treats as part of the linear predictor.

    It is all False for the link, which does not depend on the cuts, and for a user's model.
    """
    uses_cut = row_function.is_builtin and row_function.function is not None
    return row_function.layout.build_first_cut_mask(row_function.predictors) & uses_cut


def count_identified_parameters(state: FitState) -> Array:
    """Return each member's number of free parameters minus its number of flat directions.

    A parameter that diverges is counted, but an aliased column in the same fit is not.
    """
    if state.row_summary is not None:
        return state.row_summary.parameter_counts.copy()
    counts = np.full(len(state.loglik), np.count_nonzero(~state.fixed_mask))
    for partition in state.partitions:
        member_indices = partition.member_indices
        counts[member_indices] -= count_flat_directions(
            state, partition.dataset, np.arange(len(member_indices)), state.solution, member_indices
        )
    return counts


def count_flat_directions(
    state: FitState,
    dataset: Dataset,
    local_indices: Array,
    solution: Solution,
    solution_indices: Array,
) -> Array:
    """Count the directions in which the likelihood is constant, at some entries of `solution`.

    Args:
        state: The fit, which supplies the model.
        dataset: The data of one of its partitions.
        local_indices: For each entry to count, the index of its member in `dataset`.
        solution: The solution of the fit, or of a refit with more coordinates fixed.
        solution_indices: For each entry to count, its index in `solution`.
    """
    counts = np.zeros(len(local_indices), int)
    indices = np.flatnonzero(np.isin(solution.status[solution_indices], _IRREGULAR_STATUSES))
    element_count = state.spec.layout.size * (solution.null_basis.shape[2] + 1)
    # The covariance factor is the largest array of a solution, and is not needed.
    solution = solution._replace(covariance_factor=solution.covariance_factor[..., :0])
    for chunk in member_chunks.iter_chunk_slices(len(indices), element_count):
        chunk_indices = indices[chunk]
        counts[chunk_indices] = _count_chunk_flat_directions(
            state,
            dataset,
            local_indices[chunk_indices],
            _take_column_major(solution, solution_indices[chunk_indices]),
        )
    return counts


def _take_column_major(solution: Solution, indices: Array) -> Solution:
    """Select members, and make their axis contiguous: NumPy is slow to reduce a short last axis."""
    return jax.tree.map(lambda array: np.asfortranarray(array.take(indices, 0)), solution)


def _count_chunk_flat_directions(
    state: FitState, dataset: Dataset, local_indices: Array, solution: Solution
) -> Array:
    null_basis = np.asfortranarray(identification.build_complete_null_basis(solution))
    nonzero_mask = null_basis != 0
    nullity = nonzero_mask.any(1).sum(1)
    unidentified_mask = solution.status == Status.NOT_IDENTIFIED
    counts = np.where(unidentified_mask, nullity, 0)
    divergent_indices = np.flatnonzero(~unidentified_mask & (nullity > 1))
    if not len(divergent_indices):
        return counts
    predictors = state.spec.model.predictors
    if not predictors:
        # A flat direction has several non-zero coordinates, and none that diverges.
        flat_column_mask = nonzero_mask.sum(1) > 1
        flat_column_mask &= ~(nonzero_mask & (solution.divergence_signs != 0)[..., None]).any(1)
        counts[divergent_indices] = flat_column_mask.sum(1)[divergent_indices]
        return counts
    state.check_has_data()
    design_indices = {predictor.design_index for predictor in predictors}
    element_count = member_chunks.count_member_elements(dataset, design_indices)
    element_count += dataset.row_count * null_basis.shape[2]
    for chunk in member_chunks.iter_chunk_slices(len(divergent_indices), element_count):
        indices = divergent_indices[chunk]
        designs = member_chunks.read_member_columns(dataset, local_indices[indices], design_indices)
        ranks = _compute_effect_ranks(state, designs, np.ascontiguousarray(null_basis[indices]))
        counts[indices] = nullity[indices] - ranks
    return counts


def _compute_effect_ranks(state: FitState, designs: Dataset, null_basis: Array) -> Array:
    """Return the rank of the effects of `null_basis` on the predictors and the other parameters."""
    model = state.spec.model
    layout = state.spec.layout
    directions = null_basis[..., null_basis.any(0).any(0)].mT
    linear_directions = directions * ~layout.link_scale_mask
    first_cut_mask = layout.build_first_cut_mask(model.predictors) & model.is_builtin
    cut_shifts = linear_directions[..., first_cut_mask].sum(-1)[..., None, None]
    nonlinear_mask = ~layout.build_predictor_mask(model.predictors) | layout.link_scale_mask
    effects = [directions[..., nonlinear_mask]]
    indexers = build_parameter_index_map(layout, model.predictors).coefficient_indexers
    for predictor, indexer in zip(model.predictors, indexers, strict=True):
        design = designs.columns[predictor.design_index]
        design = design.toarray()[None] if is_sparse(design) else design
        if designs.weights is not None:
            design = np.where(designs.weights[..., None] > 0, design, np.nan)
        coefficients = indexer.gather_entries(linear_directions).mT
        loadings = _compute_loadings(predictor, design.astype(float), coefficients, cut_shifts)
        effects.append(loadings.reshape(*directions.shape[:2], -1))
    vectors = np.concatenate(effects, axis=2)
    scales = np.abs(vectors).max(2, keepdims=True)
    singular_values = np.linalg.svdvals((vectors / np.where(scales > 0, scales, 1)).mT)
    return (singular_values > COLLINEARITY_TOLERANCE * singular_values[:, :1]).sum(1)


def _compute_loadings(
    predictor: Predictor, design: Array, coefficients: Array, cut_shifts: Array
) -> Array:
    """Return loadings as (members, directions, outputs, rows), with 0 for a row that has a NaN.

    `coefficients` has shape (members, directions, outputs, width), with any intercept first.
    """
    intercept_count = int(predictor.intercept_name is not None)
    intercepts = coefficients[..., :intercept_count].sum(-1, keepdims=True)
    slopes = coefficients[..., intercept_count:]
    slopes = slopes.reshape(len(slopes), math.prod(slopes.shape[1:3]), slopes.shape[3])
    shape = (*coefficients.shape[:3], -1)
    loadings = (slopes @ design.mT).reshape(shape) + (intercepts - cut_shifts)
    magnitudes = (np.abs(slopes) @ np.abs(design).mT).reshape(shape)
    magnitudes += np.abs(intercepts) + np.abs(cut_shifts)
    return np.where(np.abs(loadings) > ORTHOGONALITY_RTOL * magnitudes, loadings, 0)


def compute_separation_rays(state: FitState, member_index: int, null_basis: Array) -> Array:
    """Return the loadings of the predictors that must increase for a member to reach its supremum.

    `null_basis` has shape (p, directions), and the result has shape (rays, directions).
    """
    if state.row_summary is not None:
        return state.row_summary.get_separation_rays(member_index, null_basis)
    row_function = build_log_prob_row_function(state, member_index)
    loadings = compute_null_loadings(row_function, null_basis)
    row_mask = loadings.any((1, 2))
    row_function = dataclasses.replace(
        row_function,
        columns=[column[row_mask] for column in row_function.columns],
        row_count=int(row_mask.sum()),
    )
    loadings = loadings[row_mask]
    inner = row_function.compute_inner_coordinates(state.solution.position[member_index][None])
    rays = []
    predictors = row_function.predictors
    for predictor, inner_slice in zip(predictors, row_function.predictor_slices, strict=True):
        if predictor.has_contrasts:
            top_classes = _insert_reference_class(inner[:, inner_slice]).argmax(1)
            pairwise_loadings = _compute_pairwise_loadings(loadings[:, inner_slice])
            top_loadings = pairwise_loadings[np.arange(row_function.row_count), top_classes]
            rays.extend(top_loadings.swapaxes(0, 1))
        else:
            for index in range(inner_slice.start, inner_slice.stop):
                signs = _find_ascent_signs(row_function, inner, index)
                rays.append(signs[:, None] * loadings[:, index])
    return np.concatenate(rays)


def compute_predictor_limits(rays: Array, values: Array, loadings: Array) -> Array:
    """Return the limits of the predictor `values`, whose `loadings` have one more axis.

    A predictor with zero loadings is unchanged. Any other is infinite, or NaN if `rays` do not
    determine its sign.
    """
    flat_loadings = loadings.reshape(-1, loadings.shape[-1])
    limits = values.astype(float).ravel()
    varying_mask = flat_loadings.any(1)
    signs = cone.find_cone_signs(rays, flat_loadings[varying_mask])
    limits[varying_mask] = np.where(signs == 0, np.nan, np.copysign(np.inf, signs))
    return limits.reshape(values.shape)


def compute_class_logit_limits(rays: Array, values: Array, loadings: Array) -> Array:
    """Return finite log-odds that give the limiting class probabilities; NaN if undetermined."""
    logits = _insert_reference_class(values)
    pairwise_loadings = _compute_pairwise_loadings(loadings)
    pairwise_limits = compute_predictor_limits(
        rays, np.zeros(pairwise_loadings.shape[:-1]), pairwise_loadings
    )
    dominated_mask = (pairwise_limits == -np.inf).any(2)
    irrelevant_mask = dominated_mask[:, :, None] | dominated_mask[:, None]
    determined_mask = ((pairwise_limits == 0) | irrelevant_mask).all((1, 2))
    zero_probability_logit = (
        np.min(logits, axis=1, keepdims=True) - 20 * _SATURATING_PREDICTOR_SHIFT
    )
    logits = np.where(dominated_mask, zero_probability_logit, logits)
    return np.where(determined_mask[:, None], logits[:, 1:] - logits[:, :1], np.nan)


def _compute_predictor_jacobian(row_function: RowFunction) -> Array:
    """Return each linear predictor's gradient in the coefficients, as (rows, predictors, p)."""
    predictor_count = row_function.predictor_slices[-1].stop
    coefficient_mask = row_function.layout.build_predictor_mask(row_function.predictors)
    inner_count = predictor_count + np.count_nonzero(~coefficient_mask)
    return row_function.compute_row_vjps(np.eye(predictor_count, inner_count)[None])


def build_log_prob_row_function(state: FitState, member_index: int) -> RowFunction:
    """Build the `RowFunction` of the log-density on a member's rows of positive weight."""
    model = state.spec.model
    dataset = state.get_member_dataset(member_index)
    row_selector = slice(None) if dataset.weights is None else np.asarray(dataset.weights) > 0
    columns = [
        (column.toarray() if is_sparse(column) else np.asarray(column))[row_selector]
        for column in dataset.columns
    ]
    return RowFunction(
        function=model.log_prob,
        predictors=model.predictors,
        layout=state.spec.layout,
        is_builtin=model.is_builtin,
        columns=columns,
        row_count=len(columns[0]),
    )


def _find_ascent_signs(row_function: RowFunction, inner: Array, inner_index: int) -> Array:
    """Return the sign with which a predictor can diverge without lowering each row's likelihood.

    It is 0 if that holds for both signs, or for neither.
    """
    step_mask = np.arange(inner.shape[1]) == inner_index
    step = (2 * np.abs(inner) + _SATURATING_PREDICTOR_SHIFT) * step_mask
    loglik, loglik_above, loglik_below = (
        row_function.compute_values(inner + sign * step).ravel() for sign in (0, 1, -1)
    )
    threshold = loglik - ORTHOGONALITY_RTOL
    return 1 * (loglik_above >= threshold) - (loglik_below >= threshold)


def _insert_reference_class(contrasts: Array) -> Array:
    return np.concatenate([np.zeros_like(contrasts[:, :1]), contrasts], axis=1)


def _compute_pairwise_loadings(loadings: Array) -> Array:
    """Return the loadings of the log-odds of class i against j, as (rows, i, j, directions)."""
    class_loadings = _insert_reference_class(loadings)
    numerator = class_loadings[:, :, None]
    denominator = class_loadings[:, None]
    differences = numerator - denominator
    tolerance = ORTHOGONALITY_RTOL * (np.abs(numerator) + np.abs(denominator))
    return np.where(np.abs(differences) > tolerance, differences, 0)
