"""The nonparametric (row) and parametric bootstrap of a single fit."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.inference import (
    constrained_scale,
    frequency_tables,
    identification,
    label_switching,
    simulation,
)
from jaxml.inference.fit_state import FitState
from jaxml.inference.quantity import DerivedQuantity
from jaxml.inference.robust import SamplingDesign
from jaxml.parameters.layout import Layout
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers.loop import SolverOptions
from jaxml.status import is_maximum_confirmed


def fit_bootstrap_replicates(
    state: FitState,
    refit_replicates: Callable[[bool, int, int, SamplingDesign], Iterator[Solution]],
    kind: str,
    reps: int,
    seed: int,
    sampling: SamplingDesign,
) -> tuple[Array, Array, Array]:
    """Refit the model to `reps` bootstrap data sets of `kind` "rows" or "parametric".

    `refit_replicates` draws and solves them, as `refit_row_replicates` does for `state`.

    Returns:
        The constrained estimates as (reps, entries), NaN for a replicate without a maximum; the
        status of each replicate; and two unconstrained maximisers of each, as (reps, 2, p).
    """
    _check_can_bootstrap(state, kind, sampling)
    layout = state.spec.layout
    chunks = [
        (
            constrained_scale.compute_constrained_estimates(layout, solution),
            solution.status,
            _compute_maximiser_pairs(solution),
        )
        for solution in refit_replicates(kind == "rows", reps, seed, sampling)
    ]
    estimates, status, maximisers = map(np.concatenate, zip(*chunks, strict=True))
    estimates[~is_maximum_confirmed(status)] = np.nan
    reference = constrained_scale.compute_constrained_values(layout, state.solution.position[0])
    relabelling = label_switching.match_components(
        state.spec, state.fixed_mask, estimates, reference
    )
    estimates = relabelling.apply_permutations(estimates)
    maximisers = relabelling.apply_permutations(maximisers.mT, is_unconstrained=True).mT
    # If an entry diverges and every replicate has the same limit, the replicates carry no
    # information about its uncertainty.
    original_estimates = constrained_scale.compute_constrained_estimates(layout, state.solution)[0]
    divergent_mask = constrained_scale.find_divergent_entries(layout, state.solution)[0]
    constant_mask = ((estimates == original_estimates) | np.isnan(estimates)).all(0)
    estimates[:, divergent_mask & constant_mask] = np.nan
    return estimates, status, maximisers


def _check_can_bootstrap(state: FitState, kind: str, sampling: SamplingDesign) -> None:
    model = state.spec.model
    state.check_not_restricted("a bootstrap")
    if not model.has_independent_rows:
        raise ValueError("a bootstrap needs independent rows: write the likelihood as a Model")
    # The prior of a built-in model is smoothing: part of the estimator, not a measurement.
    if state.spec.prior is not None or (model.prior is not None and not model.is_builtin):
        raise ValueError(
            "a bootstrap cannot resample a prior, so it would leave out the prior's uncertainty; "
            'use robust() or method="profile"'
        )
    if not state.has_maximum_mask.all():
        raise ValueError("a bootstrap needs a fit that converged")
    if kind != "rows" and (
        kind != "parametric" or sampling.cluster_codes or sampling.has_sampling_weights
    ):
        raise ValueError(
            f'kind must be "rows" or, without clusters or sampling weights, "parametric"; '
            f"not {kind!r}"
        )
    if len(sampling.cluster_codes) > 1:
        raise ValueError("a bootstrap resamples one way of clustering; name it with cluster=")
    if kind == "parametric":
        state.check_model_unchanged()


def refit_row_replicates(
    state: FitState, should_resample: bool, reps: int, seed: int, sampling: SamplingDesign
) -> Iterator[Solution]:
    """Fit resampled rows if `should_resample`, and otherwise simulated responses."""
    ((partition, _),) = state.iter_problems()
    dataset = partition.dataset
    row_count = dataset.row_count
    cluster_codes = sampling.cluster_codes[0] if sampling.cluster_codes else None
    if cluster_codes is not None and partition.source_row_indices is not None:
        cluster_codes = cluster_codes[partition.source_row_indices[0]]
    if cluster_codes is None and sampling.has_sampling_weights:
        # With one cluster per row, each row is drawn as a unit and keeps its sampling weight.
        cluster_codes = np.arange(row_count)
    if should_resample:
        sampler = simulation.create_bootstrap_sampler(dataset, cluster_codes, seed)
    else:
        sampler, row_count = _create_simulation_sampler(state, dataset, reps, seed)
    options = SolverOptions(state.restart_position[0], state.fixed_mask)
    return simulation.fit_replicates(state.spec, sampler, reps, row_count, options)


def _create_simulation_sampler(
    state: FitState, dataset: Dataset, reps: int, seed: int
) -> tuple[simulation.ReplicateSampler, int]:
    """Return a sampler of parametric replicates of `dataset`, and each replicate's row count."""
    model = state.spec.model
    params = state.spec.layout.unpack_params(state.solution.position[0])
    simulation.check_replicate_count(reps)
    simulation.get_checked_sampler(model)
    if table := frequency_tables.build_probability_table(model, params, dataset, reps):
        return frequency_tables.create_count_sampler(table, seed), len(table.probabilities)
    frequency_tables.check_bootstrap_draw_count(dataset.weights, reps)
    covariates, row_count = expand_covariate_rows(state, dataset)
    sampler = simulation.create_parametric_sampler(model, params, covariates, row_count, seed)
    return sampler, row_count


def evaluate_on_replicates(
    quantity: DerivedQuantity, layout: Layout, estimates: Array, maximisers: Array | None
) -> Array:
    """Evaluate `quantity` on each replicate, as (replicates, outputs).

    For a replicate with non-finite `estimates`, an output takes its value at the two `maximisers`
    if they agree, and otherwise its value at the limit. `function_limits` explains why this does
    not use `resolve_outputs`.
    """
    params = {
        name: estimates[:, slot.constrained_slice].reshape(-1, *slot.shape)
        for name, slot in layout.slots.items()
    }
    positions = layout.pack_position(params)
    boundary_mask = layout.link_scale_mask & np.isinf(positions)
    saturated_positions = np.copysign(identification.UNCONSTRAINED_SATURATION_VALUE, positions)
    values = quantity.evaluate_all_outputs(np.where(boundary_mask, saturated_positions, positions))
    nonfinite_indices = np.flatnonzero(~np.isfinite(positions).all(1))
    if maximisers is not None and len(nonfinite_indices):
        first_values = quantity.evaluate_all_outputs(maximisers[nonfinite_indices, 0])
        second_values = quantity.evaluate_all_outputs(maximisers[nonfinite_indices, 1])
        tolerance = 1e-6 * np.fmax(np.abs(first_values), quantity.se)
        equal_mask = np.abs(first_values - second_values) <= tolerance
        values[nonfinite_indices] = np.where(equal_mask, first_values, values[nonfinite_indices])
    return values


def _compute_maximiser_pairs(solution: Solution) -> Array:
    """Return each final position and that position plus a null direction, as (replicates, 2, p)."""
    position = np.where(is_maximum_confirmed(solution.status)[:, None], solution.position, np.nan)
    null_basis = identification.build_complete_null_basis(solution)
    direction = identification.compute_generic_direction(null_basis)
    return np.stack([position, position + direction], axis=1)


def expand_covariate_rows(state: FitState, dataset: Dataset) -> tuple[list[Array], int]:
    """Return the covariates with each row repeated by its weight, and the resulting row count."""
    covariates = [dataset.columns[index] for index in state.spec.model.covariate_indices]
    if dataset.weights is None:
        return covariates, dataset.row_count
    row_indices = frequency_tables.repeat_row_indices(dataset.weights)
    return take_leaves(covariates, row_indices), len(row_indices)


def compute_percentile_limits(estimates: Array, level: float) -> Array:
    """Return the percentile interval of each column of `estimates`, as (2, columns).

    The limits are order statistics, not interpolated, so they stay valid if some replicates are
    infinite. NaN replicates are ignored.
    """
    sorted_estimates = np.sort(estimates, axis=0)
    valid_counts = np.count_nonzero(~np.isnan(estimates), axis=0)
    lower_ranks = np.floor((valid_counts + 1) * (1 - level) / 2 + 1e-9).astype(int)
    lower_indices = np.maximum(lower_ranks - 1, 0)
    limit_indices = np.stack([lower_indices, valid_counts - 1 - lower_indices])
    return np.take_along_axis(sorted_estimates, limit_indices, axis=0)
