"""Resampling a fit with random effects, whose independent units are groups and not rows."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.inference import frequency_tables
from jaxml.inference.fit_state import FitState
from jaxml.inference.robust import SamplingDesign
from jaxml.inference.simulation import check_replicate_count
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.mixed.problem import IntegrationSpec, MixedPartition
from jaxml.mixed.terms import GroupData, RandomTerm, compute_shifts, get_random_terms
from jaxml.parameters.linked_values import ParameterValues
from jaxml.problems.partitions import DataPartition
from jaxml.problems.solution import Solution
from jaxml.runtime import progress
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers.loop import SolverOptions

GroupedDataset = tuple[Dataset, Sequence[GroupData]]


def resolve_group_clusters(state: FitState, sampling: SamplingDesign) -> SamplingDesign:
    """Return a design with the clusters of `sampling`, or by default the outermost groups.

    Raises:
        ValueError: If a group spans more than one cluster.
    """
    terms = get_random_terms(state.spec.model)
    cluster_codes = sampling.cluster_codes
    groups = _get_integration_spec(state.partitions[0]).groups
    outermost_codes = min((group.codes for group in groups), key=np.max)
    for codes in cluster_codes or [outermost_codes]:
        for term, group in zip(terms, groups, strict=True):
            cluster_by_level = np.zeros(len(group.levels), int)
            cluster_by_level[group.codes] = codes
            if (cluster_by_level[group.codes] == codes).all():
                continue
            raise ValueError(
                f"each level of {term.group_name} must lie within one cluster"
                if cluster_codes
                else "the grouping factors are crossed, so there are no independent groups for "
                "robust standard errors or to resample; use a profile or "
                'bootstrap(kind="parametric")'
            )
    return SamplingDesign(cluster_codes or (outermost_codes,))


def draw_random_effects(
    terms: Sequence[RandomTerm],
    groups: Sequence[GroupData],
    params: ParameterValues,
    rng: np.random.Generator,
) -> list[Array]:
    """Draw new effects for each term, shaped (levels, effects)."""
    term_normals = (rng.normal(size=(group.design.shape[1], len(group.levels))) for group in groups)
    return [
        np.transpose(term.transform_normals(params, normals))
        for term, normals in zip(terms, term_normals, strict=True)
    ]


def refit_mixed_replicates(
    state: FitState, should_resample: bool, reps: int, seed: int, sampling: SamplingDesign
) -> Iterator[Solution]:
    """Yield the solution of each of `reps` bootstrap replicates.

    If `should_resample`, a replicate is whole clusters drawn with replacement. Otherwise it is
    simulated from the fitted model.
    """
    check_replicate_count(reps)
    ((partition, _),) = state.iter_problems()
    options = SolverOptions(state.restart_position[0], state.fixed_mask)
    integration = _get_integration_spec(partition)
    if should_resample:
        cluster_codes = resolve_group_clusters(state, sampling).cluster_codes[0]
    else:
        cluster_codes = None
        frequency_tables.check_bootstrap_draw_count(partition.dataset.weights, reps)
    for replicate_index in progress.iter_with_progress(range(reps), reps, "replicates"):
        rng = np.random.default_rng([seed, replicate_index])
        if cluster_codes is None:
            dataset, groups = _simulate_dataset(state, *expand_weighted_rows(partition), rng)
        else:
            dataset, groups = _resample_clusters(
                partition.dataset, integration.groups, cluster_codes, rng
            )
        replicate = MixedPartition(
            partition.member_indices, dataset, integration=integration._replace(groups=groups)
        )
        yield maximise_likelihood(replicate.build_problem(state.spec), np.zeros(1, int), options)


def expand_weighted_rows(partition: DataPartition) -> GroupedDataset:
    """Return the data set and group data of `partition` with each row repeated by its weight."""
    dataset = partition.dataset
    groups = _get_integration_spec(partition).groups
    if dataset.weights is None:
        return dataset, groups
    row_indices = frequency_tables.repeat_row_indices(dataset.weights)
    expanded_dataset = Dataset(take_leaves(dataset.columns, row_indices), None)
    return expanded_dataset, [group.take_rows(row_indices) for group in groups]


def _get_integration_spec(partition: DataPartition) -> IntegrationSpec:
    return cast(MixedPartition, partition).integration


def _simulate_dataset(
    state: FitState, dataset: Dataset, groups: Sequence[GroupData], rng: np.random.Generator
) -> GroupedDataset:
    """Return `dataset` with new effects and responses drawn from the fitted model."""
    model = state.spec.model
    params = state.spec.layout.unpack_params(state.solution.position[0])
    columns = list(dataset.columns)
    columns[-1] = compute_shifts(
        get_random_terms(model),
        groups,
        draw_random_effects(get_random_terms(model), groups, params, rng),
    )
    covariates = (columns[index] for index in model.covariate_indices)
    columns[model.response] = model.sample(int(rng.integers(1 << 62)), params, *covariates)
    return Dataset(tuple(columns), None), groups


def _resample_clusters(
    dataset: Dataset, groups: Sequence[GroupData], cluster_codes: Array, rng: np.random.Generator
) -> GroupedDataset:
    """Draw clusters with replacement. Each copy of a cluster gets distinct group levels."""
    active_row_indices = (
        np.arange(len(cluster_codes))
        if dataset.weights is None
        else np.flatnonzero(dataset.weights)
    )
    sorted_row_indices = active_row_indices[np.argsort(cluster_codes[active_row_indices])]
    cluster_sizes = np.unique(cluster_codes[active_row_indices], return_counts=True)[1]
    drawn_clusters = rng.integers(len(cluster_sizes), size=len(cluster_sizes))
    drawn_sizes = cluster_sizes[drawn_clusters]
    # The index of the draw that each output row comes from.
    draw_indices = np.repeat(np.arange(len(drawn_clusters)), drawn_sizes)
    # For each draw, its offset in `sorted_row_indices` minus its offset in the output.
    draw_offsets = np.cumsum(cluster_sizes)[drawn_clusters] - np.cumsum(drawn_sizes)
    row_indices = sorted_row_indices[np.arange(len(draw_indices)) + draw_offsets[draw_indices]]

    def relabel_levels(group: GroupData) -> GroupData:
        keys = draw_indices * len(group.levels) + group.codes[row_indices]
        levels, codes = np.unique(keys, return_inverse=True)
        return GroupData(levels, codes, group.design[row_indices])

    return take_leaves(dataset, row_indices), list(map(relabel_levels, groups))
