"""The score statistic for the fixed parameters of a fit."""

from typing import NamedTuple

import numpy as np

from jaxml.inference import constrained_scale, member_chunks
from jaxml.inference.fit_state import FitState
from jaxml.inference.robust import SamplingDesign, compute_score_covariance_factor
from jaxml.parameters.layout import Layout, build_layout
from jaxml.problems.partitions import DataPartition, merge_partition_results
from jaxml.runtime.arrays import Array

_SINGULARITY_RTOL = 1e-12
"""An eigenvalue of the information, relative to its diagonal, below this is rounding error."""

_CLUSTER_RANK_RTOL = 1e-7


class ScoreNull(NamedTuple):
    """The restricted estimates, in the coordinates of the model without restrictions.

    Attributes:
        position: (members, coordinates). It is not finite for a value on a boundary.
        tested_mask: The coordinates that the null fixes.
    """

    layout: Layout
    position: Array
    tested_mask: Array


class ScoreStatistics(NamedTuple):
    """Each member's statistic, and the masks of the members for which it is invalid.

    Attributes:
        singular_mask: The efficient information is singular or not finite.
        indefinite_mask: The statistic uses the efficient information, which is not positive.
        rank_deficient_mask: The statistic uses the empirical variance, which is singular.
    """

    statistic: Array
    singular_mask: Array
    indefinite_mask: Array
    rank_deficient_mask: Array


def build_score_null(state: FitState) -> ScoreNull:
    """Express the estimates of `state` in a layout in which its fixed parameters can vary."""
    restricted_layout = state.spec.layout
    declared_params = state.spec.model.params
    slots = restricted_layout.slots.values()
    # These parameters are fixed by the layout itself, so they need their declared constraint back.
    restored_names = {
        slot.name for slot in slots if restricted_layout.fixed_mask[slot.unconstrained_slice].any()
    }
    slot_specs = []
    for slot in slots:
        declaration = declared_params[slot.name] if slot.name in restored_names else slot
        slot_specs.append((slot.name, declaration.constraint, slot.shape))
    layout = build_layout(tuple(slot_specs))
    entries = constrained_scale.compute_constrained_values(
        restricted_layout, state.solution.position
    )
    params = {
        slot.name: entries[:, slot.constrained_slice].reshape(len(entries), *slot.shape)
        for slot in slots
    }
    tested_mask = layout.build_mask(
        {
            slot.name: slot.name in restored_names or state.fixed_mask[slot.unconstrained_slice]
            for slot in slots
        }
    )
    return ScoreNull(layout, np.asarray(layout.pack_position(params)), tested_mask)


def compute_score_statistics(
    state: FitState, null: ScoreNull, member_mask: Array, sampling: SamplingDesign | None
) -> ScoreStatistics:
    """Return the score statistics. Those of members outside `member_mask` have no meaning.

    The efficient score is standardised by the observed information or, if `sampling` is given, by
    its empirical variance over the rows or clusters (Boos, 1992).
    """
    results = [
        _compute_partition_statistics(state, partition, null, member_mask, sampling)
        for partition, _ in state.iter_problems()
    ]
    return merge_partition_results(state.partitions, results)


def _compute_partition_statistics(
    state: FitState,
    partition: DataPartition,
    null: ScoreNull,
    member_mask: Array,
    sampling: SamplingDesign | None,
) -> ScoreStatistics:
    problem = partition.build_problem(state.spec._replace(layout=null.layout))
    member_count = len(partition.member_indices)
    size = null.layout.size
    restriction_count = int(null.tested_mask.sum())
    position = null.position[partition.member_indices]
    scores = np.zeros((member_count, restriction_count))
    eigenvalues = np.zeros((member_count, restriction_count))
    basis = np.zeros((member_count, size, 0 if sampling is None else size))
    local_indices = np.flatnonzero(member_mask[partition.member_indices])
    for chunk in member_chunks.iter_chunk_slices(len(local_indices), size):
        indices = local_indices[chunk]
        _, gradient, hessian = problem.compute_derivatives(indices, position[indices])
        nuisance_factor = state.covariance_factor[partition.member_indices[indices]]
        directions, eigenvalues[indices] = _compute_efficient_directions(
            hessian, nuisance_factor[:, ~state.fixed_mask], null.tested_mask
        )
        scores[indices] = np.einsum("mi,mij->mj", gradient, directions)
        if sampling is not None:
            basis[indices, :, :restriction_count] = directions
    indefinite_mask = (eigenvalues[:, 0] < 0) & (sampling is None)
    rank_deficient_mask = np.zeros(member_count, bool)
    if sampling is not None:
        with np.errstate(all="ignore"):
            factors = compute_score_covariance_factor(partition, problem, position, basis, sampling)
        scores, rank_deficient_mask = _whiten_scores(scores, factors[:, :restriction_count])
    return ScoreStatistics(
        statistic=np.einsum("mi,mi->m", scores, scores),
        singular_mask=(np.abs(eigenvalues) < _SINGULARITY_RTOL).any(1),
        indefinite_mask=indefinite_mask,
        rank_deficient_mask=rank_deficient_mask,
    )


def _compute_efficient_directions(
    hessian: Array, nuisance_factor: Array, tested_mask: Array
) -> tuple[Array, Array]:
    """Return directions that whiten the efficient information, and its ascending eigenvalues.

    The directions have shape (members, coordinates, restrictions). Along them, the coordinates that
    are not tested move as they would in a refit. `nuisance_factor` factorises their covariance.
    """
    tested_indices = np.flatnonzero(tested_mask)
    scale = np.sqrt(np.abs(hessian[:, tested_indices, tested_indices]))
    directions = np.zeros((*hessian.shape[:2], len(tested_indices)))
    directions[:, tested_mask] = np.eye(len(tested_indices))
    with np.errstate(all="ignore"):
        cross_information = hessian[:, :, tested_mask][:, ~tested_mask]
        directions[:, ~tested_mask] = -nuisance_factor @ (nuisance_factor.mT @ cross_information)
        directions /= np.where(scale > 0, scale, 1)[:, None]
        information = directions.mT @ (hessian @ directions)
    nonfinite_mask = ~np.isfinite(information).all((1, 2))
    information[nonfinite_mask] = 0
    directions[nonfinite_mask] = 0
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    norms = np.sqrt(np.maximum(np.abs(eigenvalues), _SINGULARITY_RTOL))
    return directions @ eigenvectors / norms[:, None], eigenvalues


def _whiten_scores(scores: Array, covariance_factor: Array) -> tuple[Array, Array]:
    """Return scores of unit covariance, and the mask of the members whose factor is singular."""
    finite_mask = np.isfinite(covariance_factor).all((1, 2), keepdims=True)
    left_vectors, singular_values, _ = np.linalg.svd(
        np.where(finite_mask, covariance_factor, 0), full_matrices=False
    )
    singular_mask = singular_values[:, -1] <= _CLUSTER_RANK_RTOL * singular_values[:, 0]
    rotated = np.einsum("mij,mi->mj", left_vectors, scores)
    return rotated / np.where(singular_mask[:, None], np.nan, singular_values), singular_mask
