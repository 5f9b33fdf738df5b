"""`run_simulation`: several estimators on the same random data, in each cell of a grid."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxml.data import checks
from jaxml.inference.simulation import check_replicate_count
from jaxml.runtime import compilation
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.runtime.progress import ProgressBar
from jaxml.simulation import checkpoint
from jaxml.simulation.cells import Cell, Grid, create_cell_sampler, list_cells
from jaxml.simulation.estimator_results import (
    EstimatorResult,
    flatten_mapping,
    read_estimator_result,
)
from jaxml.simulation.measures import ReplicatesByLabel, concatenate_replicates, warn_about_failures
from jaxml.simulation.results import COLUMN_NAMES, Simulation, SimulationRow
from jaxml.status import FitWarning

_CHUNK_ELEMENT_COUNT = 1 << 21
_MAX_CHUNK_SIZE = 1 << 15

_ACCELERATOR_CHUNK_FACTOR = 32
"""Both limits are this many times larger on an accelerator."""

type Truth = Callable[..., Mapping[str, Any]] | Mapping[str, Any]


def run_simulation(
    generate: Callable[..., Any],
    estimators: Mapping[str, Callable[..., Any]],
    *,
    truth: Truth,
    grid: Grid | None = None,
    reps: int = 1000,
    seed: int = 0,
    level: float = 0.95,
    checkpoint_directory: str | os.PathLike[str] | None = None,
) -> Simulation:
    """Draw `reps` data sets in each cell of `grid`, and apply every estimator to the same draws.

    Replicates are drawn and estimated in chunks on the default device, so only their results use
    memory in proportion to `reps`. A replicate depends only on `seed`, its cell and its index.

    >>> import jax, jaxml
    >>> result = jaxml.run_simulation(
    ...     lambda key, n: jax.random.normal(key, (n,)),
    ...     {"mle": lambda y: {"variance": y.var(axis=1)}},
    ...     truth={"variance": 1.0},
    ...     grid={"n": [2, 5]},
    ...     reps=20_000,
    ... )
    >>> result.table().bias.round(1).tolist()
    [-0.5, -0.2]

    Args:
        generate: `generate(key, **cell)` returns one data set, as an array or a tuple of arrays.
            It is written in JAX, takes all its randomness from `key`, and is vmapped.
        estimators: Functions by name. Each takes the arrays of `generate` with a leading axis of
            replicates, and returns a batch `Fit` or a dict by parameter name. A value of that dict
            is an array of estimates; a `Derived`; or a dict with "estimate", and optionally "se",
            or "low" and "high", or all of them.
        truth: The target values by parameter name or entry label, such as "coef" or "coef[0]", or
            a function `truth(**cell)` that returns them. Only these parameters are reported.
        grid: A list of values for each name, of which every combination is a cell; or a list with
            a dict for each cell. By default there is one cell, without values.
        reps: Number of replicates in each cell; at least 2.
        seed: Seed of the random number generator; a non-negative integer.
        level: Confidence level of the intervals. Tests have the size `1 - level`.
        checkpoint_directory: Where to store each finished chunk. A later call computes only the
            chunks that are absent.

    Returns:
        A `Simulation`, whose `table()` has the bias, coverage and other measures.

    Raises:
        RuntimeError: If `generate`, `truth` or an estimator raises, or an estimator's result is
            invalid. The message names the cell, and `__cause__` is the original exception.
        ValueError: If `grid`, `reps`, `seed` or `level` is invalid; if no estimator has one of the
            names in `truth`; or if `checkpoint_directory` belongs to another simulation.
        TypeError: If `estimators` or `grid` has another type than described here.
    """
    check_replicate_count(reps)
    checks.check_confidence_level(level)
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, not {seed!r}")
    if not (isinstance(estimators, Mapping) and estimators):
        raise TypeError('estimators must be a dict of functions by name, such as {"mle": fit_mle}')
    cells = list_cells(grid, COLUMN_NAMES)
    directory = None if checkpoint_directory is None else Path(checkpoint_directory)
    with ProgressBar(len(cells) * reps, "replicates") as bar:
        runner = _Runner(generate, estimators, truth, reps, int(seed), level, directory, bar)
        results = [runner.run_cell(cell) for cell in cells]
    warn_about_failures([entries for result in results for entries in result.values()])
    rows = [
        SimulationRow(cell.labels | {"estimator": name, "parameter": label}, replicates)
        for cell, result in zip(cells, results, strict=True)
        for name, entries in result.items()
        for label, replicates in entries.items()
    ]
    return Simulation(reps, level, rows)


@dataclasses.dataclass(frozen=True)
class _Runner:
    """The arguments of `run_simulation` that all cells share."""

    generate: Callable[..., Any]
    estimators: Mapping[str, Callable[..., Any]]
    truth: Truth
    reps: int
    seed: int
    level: float
    checkpoint_directory: Path | None
    progress_bar: ProgressBar

    def run_cell(self, cell: Cell) -> dict[str, ReplicatesByLabel]:
        """Return each estimator's results for all replicates of `cell`."""
        with _report_cell("truth", cell):
            truth = self.truth(**cell.values) if callable(self.truth) else self.truth
            truth = dict(flatten_mapping(truth))
        with _report_cell("generate", cell):
            sampler = create_cell_sampler(self.generate, cell, self.seed)
        chunk_size = _choose_chunk_size(self.reps, sampler.element_count)
        chunks = []
        for start_index in range(0, self.reps, chunk_size):
            # The last chunk is drawn at full size too, so that it reuses the compiled code.
            indices = np.arange(start_index, start_index + chunk_size)
            data = sampler.draw_replicates(indices)
            indices, data = take_leaves((indices, data), slice(self.reps - start_index))
            results = {
                name: self._get_result(name, cell, truth, indices, data) for name in self.estimators
            }
            names = dict.fromkeys(name for result in results.values() for name in result.names)
            checks.check_parameter_names("truth", truth, names)
            chunks.append(results)
            self.progress_bar.add_completed(len(indices))
        return {
            name: concatenate_replicates([results[name].entries for results in chunks])
            for name in self.estimators
        }

    def _get_result(
        self, name: str, cell: Cell, truth: dict[str, Any], indices: Array, data: tuple[Any, ...]
    ) -> EstimatorResult:
        estimate = functools.partial(self._run_estimator, name, cell, truth)
        if self.checkpoint_directory is None:
            return estimate(data)
        path = checkpoint.get_chunk_path(self.checkpoint_directory, cell, str(name), indices)
        return checkpoint.load_or_estimate(path, data, estimate)

    def _run_estimator(
        self, name: str, cell: Cell, truth: dict[str, Any], data: tuple[Any, ...]
    ) -> EstimatorResult:
        replicate_count = len(jax.tree.leaves(data)[0])
        # The table counts the failures, so each chunk need not warn about its own.
        with (
            _report_cell(f"estimator {name!r}", cell),
            warnings.catch_warnings(action="ignore", category=FitWarning),
        ):
            output = self.estimators[name](*data)
            result = read_estimator_result(output, truth, replicate_count, self.level)
        if not result.entries:
            raise ValueError(
                f"estimator {name!r} has none of the names in truth, {list(truth)}; its parameters "
                f"are {', '.join(result.names)}"
            )
        return result


@contextlib.contextmanager
def _report_cell(subject: str, cell: Cell) -> Iterator[None]:
    """Raise a RuntimeError that names `subject` and `cell` from any exception in this context."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"{subject} failed in the cell {cell}: {type(error).__name__}: {error}"
        ) from error


def _choose_chunk_size(reps: int, element_count: int) -> int:
    """Chunks have about equal sizes, so that an estimator's compiled code suits all of them."""
    factor = 1 if compilation.get_default_platform() == "cpu" else _ACCELERATOR_CHUNK_FACTOR
    max_size = min(factor * _CHUNK_ELEMENT_COUNT // max(1, element_count), factor * _MAX_CHUNK_SIZE)
    chunk_count = math.ceil(reps / max(1, max_size))
    return math.ceil(reps / chunk_count)
