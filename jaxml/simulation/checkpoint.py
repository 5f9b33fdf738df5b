"""`run_simulation(checkpoint_directory=)`: a file for each chunk of each cell and estimator.

`docs/simulation.md` documents the format.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxml.estimation.checkpoint import hash_arrays, read_arrays
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.runtime.atomic_write import write_atomically
from jaxml.simulation.cells import Cell
from jaxml.simulation.estimator_results import EstimatorResult
from jaxml.simulation.measures import Replicates

_FORMAT_VERSION = 1
_PROBED_REPLICATE_COUNT = 8

_PROBE_TOLERANCE = 1e-3
"""The fraction of the estimates' spread by which a replicate's result may depend on its batch."""

_FLOAT32_RTOL = 2 * float(np.finfo(np.float32).eps)


def get_chunk_path(directory: Path, cell: Cell, estimator_name: str, indices: Array) -> Path:
    """The user's names are hashed, since they need not be valid in a file name."""
    digest = hashlib.sha256(cell.digest + estimator_name.encode()).hexdigest()[:24]
    return directory / f"replicates-{digest}-{indices[0]}-{indices[-1]}.npz"


def load_or_estimate(
    path: Path, data: tuple[Any, ...], estimate: Callable[[tuple[Any, ...]], EstimatorResult]
) -> EstimatorResult:
    """Return the result at `path`, or else `estimate(data)` after storing it there.

    Raises:
        ValueError: If the stored result is of other data or of another estimator.
    """
    data_hash = hash_arrays(jax.tree.leaves(data))
    stored = read_arrays(path)
    if stored is None:
        result = estimate(data)
        arrays = _encode_result(result)
        arrays |= {"version": _FORMAT_VERSION, "data_hash": data_hash}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lambda file: np.savez(file, **arrays))
        return result
    if stored["version"] > _FORMAT_VERSION:
        raise ValueError(f"{path} has the newer format version {stored['version']}; upgrade jaxml")
    if stored["data_hash"] != data_hash:
        raise _create_mismatch_error(path, "seed or generate gives other data")
    result = _decode_result(stored)
    indices = _choose_probed_replicates(result)
    if not _has_same_results(result, indices, estimate(take_leaves(data, indices))):
        raise _create_mismatch_error(path, "the estimator, truth or level gives other results")
    return result


def _encode_result(result: EstimatorResult) -> dict[str, Any]:
    arrays = {
        f"{name}_{index}": values
        for index, entry in enumerate(result.entries.values())
        for name, values in entry._asdict().items()
        if values is not None
    }
    return arrays | {"labels": list(result.entries), "names": result.names}


def _decode_result(stored: dict[str, Any]) -> EstimatorResult:
    entries = {
        label: Replicates(
            float(stored[f"truth_{index}"]),
            *(stored.get(f"{name}_{index}") for name in Replicates._fields[1:]),
        )
        for index, label in enumerate(stored["labels"].tolist())
    }
    return EstimatorResult(entries, stored["names"].tolist())


def _choose_probed_replicates(result: EstimatorResult) -> Array:
    """Return the first replicates, and the extreme ones, which may have special rules."""
    estimates = np.array([entry.estimate for entry in result.entries.values()])
    extreme_indices = np.argsort(estimates)[:, [0, -1]].ravel()[: 2 * _PROBED_REPLICATE_COUNT]
    return np.union1d(np.arange(estimates.shape[1])[:_PROBED_REPLICATE_COUNT], extreme_indices)


def _has_same_results(stored: EstimatorResult, indices: Array, probe: EstimatorResult) -> bool:
    if _encode_result(stored).keys() != _encode_result(probe).keys():
        return False
    if stored.entries.keys() != probe.entries.keys():
        return False
    return all(
        _has_same_values(entry, indices, probe.entries[label])
        for label, entry in stored.entries.items()
    )


def _has_same_values(stored: Replicates, indices: Array, probe: Replicates) -> bool:
    finite_estimates = stored.estimate[np.isfinite(stored.estimate)]
    quartiles = np.quantile(finite_estimates, [0.25, 0.75]) if len(finite_estimates) else [0]
    # An extreme estimate is less precise, in proportion to its distance from the others.
    distances = np.abs(np.nan_to_num(stored.estimate[indices] - quartiles[0], posinf=0, neginf=0))
    tolerances = _PROBE_TOLERANCE * (np.ptp(quartiles) + distances)
    expected = np.array(jax.tree.leaves(stored[1:]))[:, indices]
    actual = np.array(jax.tree.leaves(probe[1:]))
    is_close = np.allclose(actual, expected, _FLOAT32_RTOL, tolerances, equal_nan=True)
    return is_close and stored.truth == probe.truth


def _create_mismatch_error(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"checkpoint_directory {str(path.parent)!r} belongs to another simulation: {cause}. Use "
        "another directory, or give a changed estimator a new name"
    )
