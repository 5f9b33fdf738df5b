"""Recording of a solver's trajectory, and calls to the user's callback."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxml.runtime.arrays import Array, take_leaves

_MAX_TRAJECTORY_ELEMENT_COUNT = 1 << 23
"""The maximum number of position entries stored per member. Above it, the stride doubles."""


class SolverTrajectory(NamedTuple):
    """The recorded steps of each member, with NaN after a member's last step.

    Attributes:
        loss: The loss, with shape (member_count, step_count + 1).
        grad_norm: The norm of the mean loss's gradient, with the same shape.
        position: The position, with shape (member_count, len(step_indices), size).
        step_indices: The steps at which `position` was stored.
    """

    loss: Array
    grad_norm: Array
    position: Array
    step_indices: Array

    def select_member(self, member_index: int) -> "SolverTrajectory":
        """Return one member's trajectory, with a member axis of length 1."""
        loss, grad_norm, position = take_leaves(
            (self.loss, self.grad_norm, self.position), slice(member_index, member_index + 1)
        )
        return SolverTrajectory(loss, grad_norm, position, self.step_indices)


class SolverMonitor:
    """Records steps and calls `callback(step, loss, position)`, which returns True to stop."""

    def __init__(
        self, should_record_trajectory: bool, callback: Callable[[int, float, Array], bool] | None
    ):
        self.should_record_trajectory = should_record_trajectory
        self.callback = callback
        self.stride = 1
        self.partition_member_indices: Array = None
        self.scalar_records: list[tuple[Array, ...]] = []
        self.position_records: list[tuple[Array, ...]] = []

    def set_partition(self, member_indices: Array) -> Self:
        """Start a data partition, whose members have `member_indices` in the whole fit."""
        self.partition_member_indices = member_indices
        return self

    def record_and_run_callback(
        self,
        member_indices: Array,
        step_indices: Array,
        loss: Array,
        grad_norm: Array,
        position: Array,
    ) -> bool:
        """Record the steps, and return whether the callback asks to stop."""
        self.record_steps(member_indices, step_indices, loss, grad_norm, position)
        return self.run_callback(step_indices, loss, position)

    def run_callback(self, step_index: Array, loss: Array, position: Array) -> bool:
        """Return whether there is a callback and it asks to stop."""
        return bool(self.callback and self.callback(int(step_index), float(loss), position))

    def record_steps(
        self,
        member_indices: Array,
        step_indices: Array,
        loss: Array,
        grad_norm: Array,
        position: Array,
    ) -> None:
        """Record steps of the current partition's members.

        The first four arguments broadcast to the shape of `position` without its last axis.
        """
        if not self.should_record_trajectory:
            return
        fields = np.broadcast_arrays(
            self.partition_member_indices[member_indices], step_indices, loss, grad_norm
        )
        member_indices, step_indices, loss, grad_norm = map(np.ravel, fields)
        self.scalar_records.append((member_indices, step_indices, loss, grad_norm))
        positions = position.reshape(len(step_indices), -1)
        self.position_records.append(
            self._filter_by_stride(member_indices, step_indices, positions)
        )
        size = position.shape[-1]
        while step_indices.max() // self.stride * size > _MAX_TRAJECTORY_ELEMENT_COUNT:
            self.stride *= 2
            self.position_records = [
                self._filter_by_stride(*record) for record in self.position_records
            ]

    def build_trajectory(self, member_count: int) -> SolverTrajectory:
        member_indices, step_indices, losses, grad_norms = map(
            np.concatenate, zip(*self.scalar_records, strict=True)
        )
        last_step_index = step_indices.max()
        scalars = np.full((2, member_count, last_step_index + 1), np.nan)
        scalars[:, member_indices, step_indices] = [losses, grad_norms]
        member_indices, step_indices, positions = map(
            np.concatenate, zip(*self.position_records, strict=True)
        )
        stored_step_indices = np.arange(0, last_step_index + 1, self.stride)
        position = np.full((member_count, len(stored_step_indices), positions.shape[1]), np.nan)
        position[member_indices, step_indices // self.stride] = positions
        return SolverTrajectory(scalars[0], scalars[1], position, stored_step_indices)

    def _filter_by_stride(
        self, member_indices: Array, step_indices: Array, positions: Array
    ) -> tuple[Array, ...]:
        stored_mask = step_indices % self.stride == 0
        return member_indices[stored_mask], step_indices[stored_mask], positions[stored_mask]
