"""The Wald statistic of each member, from its estimates and a factor of their covariance."""

import numpy as np

from jaxml.hypotheses.validity import MemberValidity
from jaxml.inference import member_chunks
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg

_MIN_SINGULAR_VALUE = 1e-12

_MAX_INVERSE_TRACE = 1e4
"""Up to this trace of the inverse correlation matrix, forming that matrix loses few digits."""

_SINGULAR_MESSAGE = (
    "the covariance of the tested restrictions is singular. Remove restrictions that repeat each "
    "other or concern a fixed parameter; with cluster=, use fewer restrictions than clusters"
)


def compute_wald_statistics(deviations: Array, covariance_factor: Array, is_batched: bool) -> Array:
    """Return each member's Wald statistic, or NaN if its covariance is singular or not finite.

    Args:
        deviations: The estimates minus their null values, with shape (members, restrictions).
        covariance_factor: F such that `F @ F.mT` is the covariance of `deviations`, with shape
            (members, restrictions, coordinates).
        is_batched: Whether the members are those of a batch.

    Raises:
        ValueError: If every finite covariance is singular.
    """
    member_count, restriction_count, coordinate_count = covariance_factor.shape
    if restriction_count > coordinate_count:
        # Zero columns give the decomposition one singular value for each restriction.
        padding = (0, 0), (0, 0), (0, restriction_count - coordinate_count)
        covariance_factor = np.pad(covariance_factor, padding)
    standard_errors = np.sqrt(np.einsum("mij,mij->mi", covariance_factor, covariance_factor))
    validity = MemberValidity(np.isfinite(standard_errors).all(1), is_batched)
    statistic = np.full(member_count, np.nan)
    singular_mask = (standard_errors == 0).any(1)
    member_indices = np.flatnonzero(validity.mask & ~singular_mask)
    for chunk in member_chunks.iter_chunk_slices(len(member_indices), covariance_factor[0].size):
        indices = member_indices[chunk]
        scales = standard_errors[indices]
        with np.errstate(all="ignore"):
            statistic[indices], singular_mask[indices] = _compute_quadratic_forms(
                deviations[indices] / scales, covariance_factor[indices] / scales[..., None]
            )
    validity.reject_hypothesis({_SINGULAR_MESSAGE: singular_mask})
    return np.where(validity.mask, statistic, np.nan)


def _compute_quadratic_forms(z_scores: Array, correlation_factor: Array) -> tuple[Array, Array]:
    """Return each `z @ inverse(correlation) @ z`, and the mask of the singular correlations.

    Elimination is vectorised across members and the SVD is not, so only the ill-conditioned
    members use the SVD.
    """
    correlation = correlation_factor @ correlation_factor.mT
    inverse_factor, pivots = linalg.factorise_inverse(correlation, should_decouple=False)
    whitened = np.einsum("mij,mi->mj", inverse_factor, z_scores)
    inverse_traces = np.einsum("mij,mij->m", inverse_factor, inverse_factor)
    indices = np.flatnonzero(~((inverse_traces < _MAX_INVERSE_TRACE) & (pivots > 0).all(1)))
    left_vectors, singular_values, _ = np.linalg.svd(
        correlation_factor[indices], full_matrices=False
    )
    whitened[indices] = np.einsum("mij,mi->mj", left_vectors, z_scores[indices]) / singular_values
    singular_mask = np.zeros(len(z_scores), bool)
    singular_mask[indices] = singular_values[:, -1] < _MIN_SINGULAR_VALUE
    return np.einsum("mi,mi->m", whitened, whitened), singular_mask
