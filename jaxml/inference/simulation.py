"""Fitting many simulated or resampled data sets, in chunks so that memory use is bounded."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jaxml.data.dataset import Dataset, Stacking
from jaxml.inference.empty_classes import resolve_empty_classes
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.maximisation.strategy import DEFAULT_STRATEGY, Strategy
from jaxml.models import row_functions
from jaxml.models.model import Model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.problems import builders
from jaxml.problems.solution import Solution
from jaxml.runtime import compilation, jax_settings, progress
from jaxml.runtime.arrays import (
    Array,
    replace_zero_weight_rows,
    round_down_to_power_of_two,
    take_leaves,
)
from jaxml.runtime.devices import DevicePlacement, run_with_memory_retries
from jaxml.solvers.loop import SolverOptions

_CHUNK_ELEMENT_COUNT = 1 << 21
_MAX_CHUNK_SIZE = 1 << 17
"""The largest number of replicates in one chunk."""

_MAX_BATCHED_ROW_COUNT = 1 << 16
"""On a single CPU, replicates with more rows than this are fitted one at a time."""

_KEY_BIT_COUNT = 62

ReplicateSampler = Callable[[DevicePlacement, Array], Dataset]
"""Maps a placement and replicate indices to the data of those replicates, as the members of a
batch. On an accelerator the data are drawn on the device and stay there."""


@jax_settings.wrap_in_supported_settings()
def fit_replicates(
    spec: builders.ProblemSpec,
    sampler: ReplicateSampler,
    reps: int,
    row_count: int,
    options: SolverOptions,
    strategy: Strategy = DEFAULT_STRATEGY,
) -> Iterator[Solution]:
    """Fit `reps` replicates of `row_count` rows from `sampler`; yield each chunk's solution."""
    check_replicate_count(reps)
    if spec.is_restricted:
        raise ValueError("a study does not support reml=True; draw the data and use fit_batch")
    placement = spec.placement
    element_count = _CHUNK_ELEMENT_COUNT * (1 if placement.is_cpu else 32)
    elements_per_replicate = max(row_count, spec.layout.size**2)
    chunk_size = min(
        reps, _MAX_CHUNK_SIZE, round_down_to_power_of_two(element_count // elements_per_replicate)
    )
    if row_count > _MAX_BATCHED_ROW_COUNT and placement.is_single_cpu:
        chunk_size = 1

    def fit_chunk(start_index: int, placement: DevicePlacement) -> Solution:
        # The last chunk is drawn at full size too, so that it reuses the compiled code.
        dataset = sampler(placement, np.arange(start_index, start_index + chunk_size))
        unique_indices, inverse_indices = _deduplicate_replicates(
            dataset.drop_shared_arrays(), min(chunk_size, reps - start_index)
        )
        chunk_spec = spec._replace(placement=placement)
        if chunk_size == 1:
            problem = builders.build_single_problem(chunk_spec, dataset.select_members(0))
        else:
            problem = builders.build_batch_problem(chunk_spec, dataset)
        solution = maximise_likelihood(problem, unique_indices, options, strategy)
        if strategy.training is None:
            solution = resolve_empty_classes(
                chunk_spec,
                problem,
                unique_indices,
                options.fixed_mask,
                solution,
                dataset.select_members,
            )
        return take_leaves(solution, inverse_indices)

    start_indices = range(0, reps, chunk_size)
    for start_index in progress.iter_with_progress(start_indices, len(start_indices), "blocks"):
        yield run_with_memory_retries(functools.partial(fit_chunk, start_index), placement)


def check_replicate_count(reps: int) -> None:
    if not isinstance(reps, int | np.integer) or reps < 2:
        raise ValueError(f"reps must be a whole number, 2 or more; not {reps!r}")


def get_checked_sampler(model: Model) -> Callable[..., Array]:
    """Return `model.sampler`; raise if it is missing or the model has columns it cannot draw."""
    sampler = model.require_function("sampler", "sampler")
    if len(model.covariate_indices) + 1 != len(model.columns):
        raise ValueError(
            f"{model.name} cannot simulate its flags: a sampler draws only the response column"
        )
    return sampler


def _deduplicate_replicates(stacked_dataset: Dataset, replicate_count: int) -> tuple[Array, Array]:
    """Find the distinct replicates among the first `replicate_count` of `stacked_dataset`.

    A short vector of small counts has few possible values, so most such replicates are duplicates.

    Returns:
        The indices of the replicates to fit, and for each replicate its index among those.
    """
    (draws,) = jax.tree.leaves(stacked_dataset)
    all_indices = np.arange(replicate_count)
    if draws.ndim != 2 or draws.dtype.kind not in "bi" or draws.shape[1] >= _KEY_BIT_COUNT:
        return all_indices, all_indices
    draws = np.asarray(draws[:replicate_count])
    base = int(draws.max()) + 1
    if draws.min() < 0 or base ** draws.shape[1] > 2**_KEY_BIT_COUNT:
        return all_indices, all_indices
    keys = draws @ base ** np.arange(draws.shape[1])
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


@jax_settings.wrap_in_supported_settings()
def create_parametric_sampler(
    model: Model, params: ParameterValues, covariates: Sequence[Array], row_count: int, seed: int
) -> ReplicateSampler:
    """Create a sampler of responses from `model`. Replicate r depends only on `seed` and r."""
    draw_responses = row_functions.build_replicate_sampler(
        get_checked_sampler(model),
        jax.random.key(seed),
        params,
        covariates,
        row_count,
        *model.get_covariate_call_options(),
    )
    response_index = model.response
    stacked_flags = tuple(index == response_index for index in range(len(covariates) + 1))
    stacking = Stacking(stacked_flags, False)

    def draw_replicates(placement: DevicePlacement, replicate_indices: Array) -> Dataset:
        responses = draw_responses(placement.put_on_local_device(replicate_indices))
        responses = np.asarray(responses) if placement.is_cpu else responses
        columns = (*covariates[:response_index], responses, *covariates[response_index:])
        return Dataset(columns, None, stacking)

    return draw_replicates


def create_bootstrap_sampler(
    dataset: Dataset, cluster_codes: Array | None, seed: int
) -> ReplicateSampler:
    """Create a sampler that draws rows, or clusters if given, with replacement.

    The replicates share their columns, and differ only in their weights.
    """
    row_count = dataset.row_count
    weights = np.ones(row_count) if dataset.weights is None else dataset.weights
    columns = replace_zero_weight_rows(dataset.columns, dataset.weights)
    if cluster_codes is None:
        unit_count = row_count
        total_weight = convert_weights_to_counts(weights).sum()
    else:
        used_codes = np.where(weights > 0, cluster_codes, cluster_codes[weights.argmax()])
        unique_codes, cluster_codes = np.unique(used_codes, return_inverse=True)
        unit_count = len(unique_codes)
    uses_frequencies = cluster_codes is None and dataset.weights is not None

    def draw_counts_on_host(replicate_index: int) -> Array:
        generator = np.random.default_rng([seed, replicate_index])
        if uses_frequencies:
            return generator.multinomial(total_weight, weights / total_weight)
        return np.bincount(generator.integers(unit_count, size=unit_count), minlength=unit_count)

    def draw_replicates(placement: DevicePlacement, replicate_indices: Array) -> Dataset:
        if placement.is_cpu or uses_frequencies:
            counts = np.stack(list(map(draw_counts_on_host, replicate_indices)))
        else:
            counts = compilation.call_compiled(
                _draw_counts_on_device,
                (unit_count,),
                jax.random.key(seed),
                placement.put_on_local_device(replicate_indices),
            )
        replicate_weights = counts if cluster_codes is None else counts[:, cluster_codes] * weights
        return Dataset(columns, replicate_weights, Stacking((False,) * len(columns), weights=True))

    return draw_replicates


def _draw_counts_on_device(unit_count: int, key: Array, replicate_indices: Array) -> Array:
    """Return how often each unit occurs in `unit_count` draws, as (replicates, units)."""

    def draw_counts(replicate_index: Array) -> Array:
        replicate_key = jax.random.fold_in(key, replicate_index)
        unit_indices = jax.random.randint(replicate_key, (unit_count,), 0, unit_count)
        return jax.numpy.bincount(unit_indices, length=unit_count)

    return jax.vmap(draw_counts)(replicate_indices)


def convert_weights_to_counts(weights: Array) -> Array:
    if np.any(weights % 1):
        raise ValueError("resampling needs whole-number weights, since they are counts of rows")
    return weights.astype(int)
