"""`checkpoint_directory=`: one file for each solved block of a batch, from which a rerun resumes.

`docs/batches.md` documents the format.
"""

__lazy_modules__ = ["zipfile"]

import dataclasses
import json
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxml.estimation.member_results import MemberResults
from jaxml.estimation.options import FitPlan
from jaxml.problems.partitions import DataPartition
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, is_sparse
from jaxml.runtime.atomic_write import write_atomically
from jaxml.status import Status

_FORMAT_NAME = "jaxml checkpoint"
_FORMAT_VERSION = 1

_SOLUTION_KEYS = (
    "position",
    "loss",
    "covariance_factor",
    "null_basis",
    "status",
    "step_count",
    "divergence_signs",
    "undetermined_mask",
    "nonregular_mask",
    "initial_position",
    "maximum_count",
    "has_diverged",
)
"""The stored name of each field of `Solution`, in order. Renaming a field must not change them."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The directory of one batch, with its data, model and options."""

    directory: Path
    plan: FitPlan
    block_size: int

    @classmethod
    def open(
        cls, directory: Path, plan: FitPlan, partition: DataPartition, block_size: int
    ) -> Self:
        """Create the directory, or check that it belongs to this batch and adopt its block size."""
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / "checkpoint.json"
        identity = _describe_batch(plan, partition)
        if not path.exists():
            header = {"format": _FORMAT_NAME, "version": _FORMAT_VERSION, "block_size": block_size}
            write_atomically(path, lambda file: file.write(json.dumps(header | identity).encode()))
        manifest = _read_manifest(path)
        for key, value in identity.items():
            if manifest.get(key) != value:
                raise _create_mismatch_error(directory, f"its {key.replace('_', ' ')} differs")
        return cls(directory, plan, manifest["block_size"])

    def load_or_solve(
        self,
        block: DataPartition,
        stacked_values: Sequence[Array],
        solve: Callable[[], MemberResults],
    ) -> MemberResults:
        """Return the stored results of `block`, or else those of `solve`, after storing them."""
        first_index, last_index = block.member_indices[[0, -1]]
        path = self.directory / f"members-{first_index}-{last_index}.npz"
        data_hash = hash_arrays([*stacked_values, *block.prior_args])
        stored = read_arrays(path)
        if stored is None:
            results = solve()
            self._store_results(path, block, data_hash, results)
            return results

        if stored["data_hash"] != data_hash:
            cause = f"the data of members {first_index} to {last_index} differ"
            raise _create_mismatch_error(self.directory, cause)
        solution = Solution._make(stored[key] for key in _SOLUTION_KEYS)
        losses = self._probe_losses(block, solution, np.arange(len(solution.loss)))
        if not self._is_close(losses, stored["probe_losses"]):
            # The solver's loss has more rounding error in an ill-conditioned member.
            refit = solve().solution
            if not (
                self._is_close(refit.position, solution.position)
                and self._is_close(refit.loss, solution.loss)
            ):
                cause = "its model, prior or penalty gives other values"
                raise _create_mismatch_error(self.directory, cause)
        return MemberResults(solution, stored["loglik"], stored["nobs"])

    def _is_close(self, values: Array, expected: Array) -> bool:
        tolerance = np.finfo(self.plan.spec.dtype).eps ** 0.6
        return np.allclose(values, expected, tolerance, tolerance, equal_nan=True)

    def _store_results(
        self, path: Path, block: DataPartition, data_hash: str, results: MemberResults
    ) -> None:
        solution = results.solution
        # The solver has evaluated the same loss, except at a limit or under `reml=True`.
        losses = solution.loss.copy()
        indices = np.flatnonzero(
            (solution.status != Status.CONVERGED) | self.plan.spec.is_restricted
        )
        if len(indices):
            losses[indices] = self._probe_losses(block, solution, indices)
        arrays: dict[str, Any] = dict(zip(_SOLUTION_KEYS, solution, strict=True))
        arrays |= {
            "loglik": results.loglik,
            "nobs": results.nobs,
            "data_hash": data_hash,
            "probe_losses": losses,
        }
        write_atomically(path, lambda file: np.savez(file, **arrays))

    def _probe_losses(self, block: DataPartition, solution: Solution, indices: Array) -> Array:
        """Evaluate the losses of the members at `indices`, each at its estimate.

        That identifies a user's function by its values, which include the effect of its closure.
        """
        problem = block.build_problem(self.plan.spec)
        return problem.compute_loss(indices, solution.position[indices])


def _describe_batch(plan: FitPlan, partition: DataPartition) -> dict[str, Any]:
    """Return what all blocks of a batch have in common, as JSON values."""
    spec = plan.spec
    options = plan.solver_options
    reader = partition.reader
    assert reader is not None
    starts = plan.strategy.starts
    option_arrays = [options.initial_position, options.fixed_mask, plan.strategy.data_start_mask]
    return {
        "member_count": reader.member_count,
        "list_of_parameters": [[name, *slot.shape] for name, slot in spec.layout.slots.items()],
        "set_of_options": {
            "starts": hash_arrays(jax.tree.leaves([option_arrays, starts])),
            "max_steps": int(options.max_steps),
            "dtype": spec.dtype.name,
            "reml": spec.is_restricted,
            "drops_missing": reader.drops_missing,
        },
        "shared_input": hash_arrays(
            source.values for source in reader.sources if not source.is_stacked
        ),
    }


def hash_arrays(arrays: Iterable[Any]) -> str:
    """Return a digest of the arrays' shapes, dtypes, values and masks."""
    import xxhash

    digest = xxhash.xxh3_128()
    for array in arrays:
        if is_sparse(array):
            parts = [array.data, array.indices.astype(np.int64), array.indptr.astype(np.int64)]
        elif np.ma.is_masked(array):
            parts = [array.filled(np.zeros((), array.dtype)), array.mask]
        else:
            parts = [np.asarray(array)]
        for part in parts:
            if part.dtype.kind in "OT":
                part = np.array(part.tolist(), str)
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def read_arrays(path: Path) -> dict[str, Array] | None:
    """Return the arrays of an npz file, or None if it is absent or damaged."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: archive[key] for key in archive}
    except (FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError):
        # A crash of the machine may leave a damaged file, which costs only a refit.
        return None


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
        is_checkpoint = manifest["format"] == _FORMAT_NAME
        version = int(manifest["version"])
    except (ValueError, KeyError, TypeError):
        is_checkpoint = False
    if not is_checkpoint:
        raise ValueError(f"{path} is damaged or is not jaxml's; use another checkpoint_directory")
    if version > _FORMAT_VERSION:
        raise ValueError(f"{path} has the newer format version {version}; upgrade jaxml")
    return manifest


def _create_mismatch_error(directory: Path, cause: str) -> ValueError:
    return ValueError(
        f"checkpoint_directory {str(directory)!r} belongs to another batch: {cause}. Use another "
        "directory, or delete this one"
    )
