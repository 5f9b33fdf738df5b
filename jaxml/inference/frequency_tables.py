"""Simulation for rows with frequency weights, whose total may be far above the number of rows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset, Stacking
from jaxml.inference.simulation import ReplicateSampler, convert_weights_to_counts
from jaxml.models.model import Model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.predictor import drop_design_matrices
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.runtime.devices import DevicePlacement

_MIN_TABULATED_TOTAL = 1000
"""Below this total weight, repeating the rows is as fast as tabulating them."""

_MAX_TABLE_SIZE = 1 << 22
_MASS_TOLERANCE = 1e-10
_NEGLIGIBLE_PROBABILITY = 1e-17
_INITIAL_RADIUS = 16

_MIN_COMPRESSION_RATIO = 10
"""Below this mean weight, repeated rows cost about as much as the data, so no limit applies."""

_MAX_REPEATED_ROW_COUNT = 5_000_000
_MAX_REFITTED_DRAW_COUNT = 100_000_000
_SAMPLE_SIZE = 100_000
_MAX_HYPERGEOMETRIC_TOTAL = 10**9


class ProbabilityTable(NamedTuple):
    """The probability of each cell: a pair of a data row and one of its possible responses.

    Attributes:
        columns: The model's columns, with a row for each cell.
        probabilities: One for each cell.
        cell_mask: The cells with non-negligible probability in the grid of (rows, responses).
        row_weights: The weight of each row of that grid.
    """

    columns: tuple[Array, ...]
    probabilities: Array
    cell_mask: Array
    row_weights: Array


def build_probability_table(
    model: Model, params: ParameterValues, dataset: Dataset, reps: int
) -> ProbabilityTable | None:
    """Tabulate a discrete response, or return None if the cells would exceed the total weight."""
    response = np.asarray(dataset.columns[model.response])
    if dataset.weights is None or not model.discrete or response.ndim > 1:
        return None
    row_weights = convert_weights_to_counts(np.asarray(dataset.weights))
    if row_weights.sum() < _MIN_TABULATED_TOTAL:
        return None
    row_indices = np.flatnonzero(row_weights)
    if model.covariate_indices:
        row_weights = row_weights[row_indices]
    else:
        row_indices = row_indices[[row_weights[row_indices].argmax()]]
        row_weights = row_weights.sum(keepdims=True)
    covariates = [
        take_leaves(dataset.columns[index], row_indices) for index in model.covariate_indices
    ]
    affordable_size = max(_MAX_REFITTED_DRAW_COUNT // reps, 4 * _INITIAL_RADIUS * len(row_weights))
    max_size = min(_MAX_TABLE_SIZE, row_weights.sum(), affordable_size)
    for responses in _iter_response_grids(model, params, covariates, response[row_indices]):
        if responses.size > max_size:
            break
        cell_row_indices = np.indices(responses.shape)[0].ravel()
        columns = take_leaves(covariates, cell_row_indices)
        columns.insert(model.response, responses.ravel())
        probabilities = _compute_probabilities(model, params, columns).reshape(responses.shape)
        if np.all(np.abs(probabilities.sum(1) - 1) < _MASS_TOLERANCE):
            probabilities /= probabilities.sum(1, keepdims=True)
            cell_mask = probabilities > _NEGLIGIBLE_PROBABILITY
            return ProbabilityTable(
                columns=tuple(take_leaves(columns, np.flatnonzero(cell_mask))),
                probabilities=probabilities[cell_mask],
                cell_mask=cell_mask,
                row_weights=row_weights,
            )
    return None


def create_count_sampler(table: ProbabilityTable, seed: int) -> ReplicateSampler:
    """Create a sampler of replicates whose weights count the draws in each cell of `table`.

    Replicate r depends only on `seed` and r.
    """
    grid = np.zeros(table.cell_mask.shape)
    grid[table.cell_mask] = table.probabilities
    # NumPy assigns the rounding remainder to the last category, so it must be the most probable.
    sort_indices = np.argsort(grid, axis=1)
    sorted_grid = np.take_along_axis(grid, sort_indices, axis=1)

    def draw_counts(replicate_index: int) -> Array:
        counts = np.empty(grid.shape, int)
        generator = np.random.default_rng([seed, replicate_index])
        draws = generator.multinomial(table.row_weights, sorted_grid)
        np.put_along_axis(counts, sort_indices, draws, axis=1)
        return counts[table.cell_mask]

    def draw_replicates(placement: DevicePlacement, replicate_indices: Array) -> Dataset:
        counts = np.stack([draw_counts(index) for index in replicate_indices])
        return Dataset(table.columns, counts, Stacking((False,) * len(table.columns), weights=True))

    return draw_replicates


def repeat_row_indices(weights: Array) -> Array:
    """Return the row indices, each repeated as many times as its entry of `weights`."""
    counts = convert_weights_to_counts(np.asarray(weights))
    if _exceeds_limit(counts, _MAX_REPEATED_ROW_COUNT):
        raise ValueError(
            f"the weights of {len(counts):,} rows stand for {counts.sum():,} observations, and at "
            f"most {_MAX_REPEATED_ROW_COUNT:,} are simulated by default. Pass simulate() the rows "
            'or the n to draw for, or use bootstrap(kind="rows")'
        )
    return np.repeat(np.arange(len(counts)), counts)


def check_bootstrap_draw_count(weights: Array | None, reps: int) -> None:
    """Raise if a parametric bootstrap would expand a small table into minutes of refits."""
    if weights is not None and _exceeds_limit(weights, _MAX_REFITTED_DRAW_COUNT / reps):
        raise ValueError(
            f"the weights of {len(weights):,} rows stand for {weights.sum():,.0f} observations, "
            f"so a parametric bootstrap with reps={reps} would draw and refit more than "
            f'{_MAX_REFITTED_DRAW_COUNT:,} values. Use kind="rows", fewer reps, or fit the '
            "repeated rows without weights"
        )


def sample_row_indices(weights: Array, seed: int) -> Array:
    """Return `repeat_row_indices(weights)`, or a simple random sample of it if it is large."""
    counts = convert_weights_to_counts(weights)
    sample_size = max(_SAMPLE_SIZE, len(counts))
    if _exceeds_limit(counts, sample_size):
        # Use a random stream independent of that of the residuals, which use `seed` itself.
        generator = np.random.default_rng([seed, 1])
        if counts.sum() < _MAX_HYPERGEOMETRIC_TOTAL:
            counts = generator.multivariate_hypergeometric(counts, sample_size)
        else:
            counts = generator.multinomial(sample_size, counts / counts.sum())
    return np.repeat(np.arange(len(counts)), counts)


def _exceeds_limit(weights: Array, max_total: float) -> bool:
    return bool(weights.sum() > max(max_total, _MIN_COMPRESSION_RATIO * len(weights)))


def _iter_response_grids(
    model: Model, params: ParameterValues, covariates: list[Array], observed_responses: Array
) -> Iterator[Array]:
    """Yield increasingly wide candidates for the support of each row, as (rows, responses)."""
    kind = model.columns[model.response].kind
    if kind is Kind.BINARY:
        yield np.tile([0.0, 1.0], (len(observed_responses), 1))
    elif kind is Kind.CLASS:
        if model.mean:
            class_count = model.predict(params, *take_leaves(covariates, [0])).shape[-1]
            yield np.tile(np.arange(class_count, dtype=float), (len(observed_responses), 1))
    else:
        for exponent in itertools.count():
            radius = _INITIAL_RADIUS << exponent
            lower_bounds = observed_responses - radius
            # Built-in counts are never negative, and a user's formula may be invalid below 0.
            lower_bounds = np.where(
                observed_responses.min() < 0, lower_bounds, np.maximum(lower_bounds, 0)
            )
            yield lower_bounds[:, None] + np.arange(2.0 * radius)


def _compute_probabilities(model: Model, params: ParameterValues, columns: list[Array]) -> Array:
    with np.errstate(over="ignore"):
        log_probs = model.compute_row_logliks(params, columns).astype(float)
        probabilities = np.nan_to_num(np.exp(log_probs).ravel())
    if model.support is None:
        return probabilities
    support_mask = jax.vmap(model.support.holds)(*drop_design_matrices(model.predictors, columns))
    return np.where(support_mask, probabilities, 0)
