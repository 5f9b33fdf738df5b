"""Selection and concatenation of the members of `FitState`s and of their sampling designs."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxml.inference.fit_state import FitState
from jaxml.inference.robust import SamplingDesign
from jaxml.penalties.base import BoundPrior
from jaxml.runtime.arrays import Array, IntArray, take_leaves
from jaxml.solvers.monitor import SolverTrajectory


def select_state_members(state: FitState, member_indices: IntArray) -> FitState:
    """Return the state of a batch whose members are `member_indices`, which may repeat."""
    trajectory = state.trajectory
    if trajectory is not None:
        trajectory = trajectory._replace(
            loss=trajectory.loss[member_indices],
            grad_norm=trajectory.grad_norm[member_indices],
            position=trajectory.position[member_indices],
        )
    return dataclasses.replace(
        state,
        **state.select_row_fields(member_indices),
        problems=None,
        solution=take_leaves(state.stored_solution, member_indices),
        loglik=state.loglik[member_indices],
        nobs=state.nobs[member_indices],
        optimiser_report=take_leaves(state.optimiser_report, member_indices),
        trajectory=trajectory,
        stored_violation_mask=take_leaves(state.stored_violation_mask, np.s_[:, member_indices]),
    )


def unbind_prior(state: FitState) -> FitState:
    """Move a single fit's `prior_args` from its prior to its partition, where a batch has them."""
    prior = state.spec.prior
    if not isinstance(prior, BoundPrior):
        return state
    prior_args = tuple(np.asarray(argument)[None] for argument in prior.arguments)
    return dataclasses.replace(
        state,
        spec=state.spec._replace(prior=prior.function),
        partitions=[dataclasses.replace(state.partitions[0], prior_args=prior_args)],
        solution=state.stored_solution,
    )


def concatenate_states(states: Sequence[FitState]) -> FitState:
    """Join states that have the same specification. The result has data only if all of them do."""
    has_data = all(state.has_data for state in states)
    solutions = [state.stored_solution for state in states]
    if len({state.has_covariance_factor for state in states}) > 1:
        # A factor without columns stands for one that is not yet computed, so it cannot be padded.
        solutions = [
            state.solution._replace(covariance_factor=state.covariance_factor) for state in states
        ]
    violation_mask = None
    if not has_data and states[0].row_summary is None:
        violation_mask = np.hstack([state.limit_violation_mask for state in states])
        states = [state.drop_data() if state.has_data else state for state in states]
    return dataclasses.replace(
        states[0],
        **states[0].concatenate_row_fields(states),
        problems=None,
        solution=concatenate_leaves(solutions),
        loglik=np.concatenate([state.loglik for state in states]),
        nobs=np.concatenate([state.nobs for state in states]),
        optimiser_report=concatenate_leaves([state.optimiser_report for state in states]),
        trajectory=_concatenate_trajectories(
            [state.trajectory for state in states if state.trajectory is not None]
        ),
        stored_violation_mask=violation_mask,
    )


def concatenate_leaves[Tree](trees: Sequence[Tree], fill_value: float = 0) -> Tree:
    """Concatenate each leaf along the member axis, and pad its other axes with `fill_value`.

    Columns of zeros change neither a covariance factor nor a null basis.
    """

    def concatenate_arrays(*arrays: Array) -> Array:
        shape = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
        member_count = sum(map(len, arrays))
        result = np.full((member_count, *shape), fill_value, np.result_type(*arrays))
        offsets = itertools.accumulate(map(len, arrays), initial=0)
        for array, offset in zip(arrays, offsets, strict=False):
            result[offset : offset + len(array), *map(slice, array.shape[1:])] = array
        return result

    return jax.tree.map(concatenate_arrays, *trees)


def _concatenate_trajectories(trajectories: Sequence[SolverTrajectory]) -> SolverTrajectory | None:
    if not trajectories:
        return None
    step_indices = max((trajectory.step_indices for trajectory in trajectories), key=len)
    for trajectory in trajectories:
        if not np.array_equal(
            trajectory.step_indices, step_indices[: len(trajectory.step_indices)]
        ):
            raise ValueError(
                "concatenate_fits: the traces recorded the parameters at different steps; fit "
                "without trace=True"
            )
    loss, grad_norm, position = concatenate_leaves(
        [(part.loss, part.grad_norm, part.position) for part in trajectories], np.nan
    )
    return SolverTrajectory(loss, grad_norm, position, step_indices)


@dataclasses.dataclass(frozen=True, eq=False)
class _RaggedCodes:
    """Cluster codes as (members, rows), for members that may differ in their row counts.

    Attributes:
        vectors: The distinct vectors of codes.
        vector_indices: The index in `vectors` of each member's codes.
    """

    vectors: Sequence[Array]
    vector_indices: IntArray
    ndim = 2

    def __getitem__(self, selection: Any) -> Any:
        indices = self.vector_indices[selection]
        return _RaggedCodes(self.vectors, indices) if indices.ndim else self.vectors[indices]

    def max(self, axis: int | None = None) -> Any:
        """Return the largest code, or with `axis=-1` that of each member."""
        maxima = np.array([vector.max() for vector in self.vectors])[self.vector_indices]
        return maxima.max() if axis is None else maxima


def select_design_members(design: SamplingDesign, member_indices: IntArray) -> SamplingDesign:
    """Return the sampling design of a batch whose members are `member_indices`."""
    cluster_codes = tuple(
        codes if codes.ndim == 1 else codes[member_indices] for codes in design.cluster_codes
    )
    return dataclasses.replace(design, cluster_codes=cluster_codes)


def concatenate_designs(
    designs: Sequence[SamplingDesign], member_counts: Sequence[int]
) -> SamplingDesign:
    """Join sampling designs that have the same number of clustering variables."""
    cluster_codes = tuple(
        _concatenate_codes(code_arrays, member_counts)
        for code_arrays in zip(*(design.cluster_codes for design in designs), strict=True)
    )
    return dataclasses.replace(designs[0], cluster_codes=cluster_codes)


def _concatenate_codes(code_arrays: Sequence[Array], member_counts: Sequence[int]) -> Array:
    if all(codes.ndim == 1 and np.array_equal(codes, code_arrays[0]) for codes in code_arrays):
        return code_arrays[0]
    vectors: list[Array] = []
    vector_indices = []
    for codes, member_count in zip(code_arrays, member_counts, strict=True):
        if codes.ndim == 1:
            codes = _RaggedCodes([codes], np.zeros(member_count, int))
        elif not isinstance(codes, _RaggedCodes):
            codes = _RaggedCodes(list(codes), np.arange(member_count))
        vector_indices.append(codes.vector_indices + len(vectors))
        vectors.extend(codes.vectors)
    return _RaggedCodes(vectors, np.concatenate(vector_indices))
