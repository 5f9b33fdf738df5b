"""Sandwich covariances, which are valid under misspecification or correlation within clusters.

The "bread" is the inverse information and the "meat" is the covariance of the total score.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from jaxml.inference.fit_state import FitState, merge_partition_results
from jaxml.problems.partitions import DataPartition
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array

_EIGENVALUE_RTOL = 1e-12
"""An eigenvalue of the meat below this fraction of the largest counts as zero."""


@dataclasses.dataclass(frozen=True, eq=False)
class SamplingDesign:
    """How the rows were sampled.

    Attributes:
        cluster_codes: For each clustering variable, the code of each row's cluster, as (rows,) or,
            in a batch, as (members, rows).
        has_sampling_weights: Whether the weights are sampling weights, rather than frequencies.
    """

    cluster_codes: tuple[Array, ...] = ()
    has_sampling_weights: bool = False

    def select_member(self, member_index: int) -> "SamplingDesign":
        member_codes = tuple(
            codes if codes.ndim == 1 else codes[member_index] for codes in self.cluster_codes
        )
        return SamplingDesign(member_codes, self.has_sampling_weights)


def compute_sandwich_factor(state: FitState, sampling: SamplingDesign) -> Array:
    """Return a factor of the HC0 covariance, which for G clusters is multiplied by G / (G - 1).

    Scores are taken along the columns of the model-based covariance factor. The bread is then the
    identity, so no ill-conditioned matrix is inverted.
    """
    state.check_supports_inference("a robust standard error")
    state.check_not_restricted("a robust standard error")
    spec = state.spec
    factors = []
    coefficient_mask = spec.layout.build_predictor_mask(spec.model.predictors) & ~state.fixed_mask
    for partition, problem in state.iter_problems():
        position = state.solution.position[partition.member_indices]
        basis = np.nan_to_num(state.covariance_factor[partition.member_indices])
        basis = basis * ~state.fixed_mask[:, None]
        leading_count = 0
        if len(sampling.cluster_codes) > 1:
            # Rotate the basis so that the coefficients depend on its leading columns only.
            basis = basis @ np.linalg.qr(basis[:, coefficient_mask].mT, "complete")[0]
            leading_count = coefficient_mask.sum()
        elif sampling.has_sampling_weights:
            # A direction that only rows of tiny weight determine is one column of a triangular
            # basis, so the meat keeps its digits.
            basis = np.linalg.qr(basis.mT, "r").mT
        meat_factor = compute_score_covariance_factor(
            partition, problem, position, basis, sampling, leading_count
        )
        factors.append(basis @ meat_factor)
    return merge_partition_results(state.partitions, factors)


def compute_score_covariance_factor(
    partition: DataPartition,
    problem: Problem,
    position: Array,
    basis: Array,
    sampling: SamplingDesign,
    leading_count: int = 0,
) -> Array:
    """Return, for each member, a factor of the covariance of the total score along `basis`.

    A prior counts as one more independent measurement, whose score has its information as variance.
    With multiway clustering, negative variances are repaired in the first `leading_count` columns
    of `basis` before the others; 0 treats all columns together.
    """
    data_factor = _compute_data_score_factor(
        partition, problem, position, basis, sampling, leading_count
    )
    problem = problem.remove_correction()
    if problem.likelihood.penalty is None:
        return data_factor
    total_hessian, data_hessian = (
        variant.compute_derivatives(problem.member_indices, position, basis).curvature
        for variant in (problem, problem.remove_penalties())
    )
    prior_factor = _factorise_semidefinite(total_hessian - data_hessian)
    return _factorise_semidefinite(data_factor @ data_factor.mT + prior_factor @ prior_factor.mT)


def _compute_data_score_factor(
    partition: DataPartition,
    problem: Problem,
    position: Array,
    basis: Array,
    sampling: SamplingDesign,
    leading_count: int,
) -> Array:
    """Return a factor of the covariance of the rows' total score, excluding any prior."""
    if not (problem.term_count or problem.likelihood.density.is_row_wise):
        raise ValueError("robust standard errors need a function that returns one term per row")
    if sampling.cluster_codes:
        row_indices = partition.source_row_indices
        is_function = not problem.likelihood.density.is_row_wise
        if is_function and row_indices is not None and row_indices.shape[1] != problem.term_count:
            raise ValueError("with groups, cluster= needs a function that returns one term per row")
        factors = []
        for index in problem.member_indices:
            cluster_codes = _select_cluster_codes(partition, index, sampling)
            factors.append(
                _compute_clustered_factor(
                    problem, index, position[index], basis[index], cluster_codes, leading_count
                )
            )
        return np.stack(factors)
    weights = partition.dataset.weights
    if (
        weights is not None
        and not sampling.has_sampling_weights
        and np.any(np.asarray(weights, float) % 1 > 0)
    ):
        raise ValueError(
            "weights= counts how often each row occurred, but some are fractions, so their meaning "
            "for robust standard errors is ambiguous. For survey, inverse-probability or precision "
            "weights, fit with sampling_weights="
        )
    weight_power = 2 if sampling.has_sampling_weights else 1
    meat = problem.compute_score_products(problem.member_indices, position, basis, weight_power)
    return _factorise_score_products(meat)


def _select_cluster_codes(
    partition: DataPartition, member_index: int, sampling: SamplingDesign
) -> list[Array]:
    """Return one member's codes for each clustering variable, with -1 for rows of weight 0."""
    cluster_codes = sampling.select_member(partition.member_indices[member_index]).cluster_codes
    if partition.source_row_indices is not None:
        row_indices = partition.source_row_indices[member_index]
        cluster_codes = tuple(codes[row_indices] for codes in cluster_codes)
    weights = partition.get_member_dataset(member_index).weights
    used_mask = True if weights is None else np.asarray(weights) > 0
    return [np.where(used_mask, codes.astype(int), -1) for codes in cluster_codes]


def _combine_cluster_codes(first_codes: Array, second_codes: Array) -> Array:
    """Return the codes of the intersections of two clusterings, keeping -1."""
    pair_keys = first_codes * (second_codes.max() + 1) + second_codes
    codes = np.unique(pair_keys, return_inverse=True)[1]
    return np.where(first_codes < 0, -1, codes)


def _compute_clustered_factor(
    problem: Problem,
    member_index: int,
    position: Array,
    basis: Array,
    cluster_codes: list[Array],
    leading_count: int,
) -> Array:
    """Return a factor of one member's meat, or NaN if there are fewer than two clusters.

    Clustering variables are combined by inclusion-exclusion (Cameron, Gelbach and Miller, 2011).
    """
    variable_count = len(cluster_codes)
    column_count = basis.shape[1]
    subsets = [
        subset
        for size in range(1, variable_count + 1)
        for subset in itertools.combinations(cluster_codes, size)
    ]
    subset_codes = [functools.reduce(_combine_cluster_codes, subset) for subset in subsets]
    cluster_counts = [len(np.unique(codes[codes >= 0])) for codes in subset_codes]
    if min(cluster_counts) < 2:
        return np.full((column_count, column_count), np.nan)
    # The last row of each array, at index -1, accumulates the rows of weight 0.
    cluster_sums = [np.zeros((codes.max() + 2, column_count)) for codes in subset_codes]
    start_index = 0
    for scores_by_column, weights in problem.iter_scores(int(member_index), position, basis):
        scores = (scores_by_column * weights).T
        for sums, codes in zip(cluster_sums, subset_codes, strict=True):
            block_codes = codes[start_index : start_index + len(scores)]
            np.add.at(sums, block_codes, scores[: len(block_codes)])
        start_index += len(scores)
    meats = [
        sums[:-1].T @ sums[:-1] * count / (count - 1)
        for sums, count in zip(cluster_sums, cluster_counts, strict=True)
    ]
    meat = sum(
        (-1) ** (len(subset) + 1) * term for subset, term in zip(subsets, meats, strict=True)
    )
    if variable_count == 1 or np.isnan(meat).any():
        return _factorise_score_products(meat)
    return _factorise_multiway_meat(meat, meats[:variable_count], leading_count or column_count)


def _factorise_multiway_meat(
    meat: Array, one_way_meats: Sequence[Array], leading_count: int
) -> Array:
    """Return a factor of `meat`, which is a difference and so may have negative eigenvalues.

    Each such direction gets its largest one-way variance, since zero would imply certainty. The
    first `leading_count` columns are factorised first, so that a negative variance of a nuisance
    parameter does not affect the coefficients.
    """

    def factorise_block(block: Array, block_slice: slice) -> Array:
        eigenvalues, eigenvectors = np.linalg.eigh(block)
        one_way_variances = [
            np.diag(eigenvectors.T @ one_way_meat[block_slice, block_slice] @ eigenvectors)
            for one_way_meat in one_way_meats
        ]
        negative_mask = eigenvalues < -_EIGENVALUE_RTOL * np.abs(meat).max()
        variances = np.where(negative_mask, np.max(one_way_variances, axis=0), eigenvalues)
        return _factorise_semidefinite((eigenvectors * variances) @ eigenvectors.T)

    head = slice(leading_count)
    tail = slice(leading_count, None)
    factor = np.zeros_like(meat)
    factor[head, head] = factorise_block(meat[head, head], head)
    factor[tail, head] = meat[tail, head] @ np.linalg.pinv(factor[head, head]).T
    schur_complement = meat[tail, tail] - factor[tail, head] @ factor[tail, head].T
    factor[tail, tail] = factorise_block(schur_complement, tail)
    return factor


def _factorise_score_products(meat: Array) -> Array:
    """Return a factor of each `meat`, which is a sum of outer products.

    It is scaled first, since a direction that only rows of tiny sampling weight determine has a
    tiny entry, which is not rounding error.
    """
    variances = meat.diagonal(0, -2, -1)
    min_variances = _EIGENVALUE_RTOL * variances.max(-1, keepdims=True, initial=0)
    scales = np.sqrt(np.maximum(variances, min_variances))[..., None]
    scales = np.where(scales > 0, scales, 1)
    return scales * _factorise_semidefinite(meat / scales / scales.mT)


def _factorise_semidefinite(matrix: Array) -> Array:
    """Return a factor of each symmetric `matrix`, with small and negative eigenvalues set to 0.

    The factor is NaN if the matrix contains NaN.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix))
    threshold = _EIGENVALUE_RTOL * eigenvalues.max(-1, keepdims=True, initial=0)
    eigenvalues[eigenvalues < threshold] = 0
    factor = eigenvectors * np.sqrt(eigenvalues)[..., None, :]
    return np.where(np.isnan(matrix).any((-2, -1), keepdims=True), np.nan, factor)
