"""An interior point near an estimate that is on the boundary of its range, or infinite.

At such an estimate the gradient and the curvature of the likelihood vanish. A profile therefore
takes its initial position and its scales from an interior point, whose loss is low enough that it
lies well within every confidence interval.
"""

from typing import NamedTuple

import numpy as np

from jaxml.diagnosis import probes
from jaxml.inference import identification
from jaxml.inference.fit_state import FitState
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array
from jaxml.status import Status

_BISECTION_COUNT = 10


class InteriorPoint(NamedTuple):
    """An interior position of each member, with its scales. Both are (members, coordinates).

    Attributes:
        position: Equal to the estimate if that is finite and not on a boundary.
        coordinate_scales: A substitute for the standard error of each coordinate that diverges,
            or that has no effect while another diverges. It is 0 for the other coordinates.
    """

    position: Array
    coordinate_scales: Array


def find_interior_point(state: FitState, max_loss_increase: float) -> InteriorPoint:
    """Return a point whose loss is at most `max_loss_increase` above the minimum."""
    solution = state.solution
    link_scale_mask = state.spec.layout.link_scale_mask
    coordinate_count = len(link_scale_mask)
    divergent_member_mask = np.isin(solution.status, (Status.BOUNDARY, Status.SEPARATED))
    divergent_member_mask &= np.isfinite(solution.loss)
    irregular_mask = (solution.divergence_signs != 0) | solution.undetermined_mask
    irregular_mask &= divergent_member_mask[:, None]
    point = InteriorPoint(solution.position.astype(float), np.zeros(irregular_mask.shape))
    if not irregular_mask.any():
        return point
    joint_displacement = identification.project_displacement_to_start(
        solution, identification.build_complete_null_basis(solution)
    )
    for partition, problem in state.iter_problems():
        local_indices = np.flatnonzero(irregular_mask[partition.member_indices].any(1))
        if not len(local_indices):
            continue
        member_indices = partition.member_indices[local_indices]
        coordinate_indices = np.flatnonzero(irregular_mask[member_indices].any(0))
        minimum_loss = solution.loss[member_indices]
        # One step moves all coordinates jointly, and then one step moves each coordinate alone.
        increase_per_step = max_loss_increase / (len(coordinate_indices) + 1)
        position = _advance_within_loss(
            problem,
            local_indices,
            point.position[member_indices],
            joint_displacement[member_indices],
            max_loss=minimum_loss + increase_per_step,
        )
        for step_count, index in enumerate(coordinate_indices, 2):
            step_mask = irregular_mask[member_indices] & (np.arange(coordinate_count) == index)
            displacement = (solution.initial_position[member_indices] - position) * step_mask
            max_loss = minimum_loss + step_count * increase_per_step
            position = _advance_within_loss(
                problem, local_indices, position, displacement, max_loss
            )
        for index in coordinate_indices:
            scales = np.ones(len(member_indices))
            if not link_scale_mask[index]:
                directions = probes.build_signed_unit_vectors(
                    np.full(len(member_indices), index), coordinate_count
                )
                target_loss = minimum_loss + max_loss_increase + 0.5
                distances = probes.find_distance_to_loss(
                    problem, local_indices, position, directions, target_loss
                )
                scales = np.nan_to_num(distances.min(1), posinf=1)
            point.coordinate_scales[member_indices, index] = (
                scales * irregular_mask[member_indices, index]
            )
        point.position[member_indices] = position
    return point


def _advance_within_loss(
    problem: Problem, member_indices: Array, position: Array, displacement: Array, max_loss: Array
) -> Array:
    """Add the largest fraction of `displacement` that keeps the loss at or below `max_loss`."""
    for step_fraction in 0.5 ** np.arange(1, _BISECTION_COUNT + 1):
        trial_position = position + step_fraction * displacement
        accepted_mask = problem.compute_loss(member_indices, trial_position) <= max_loss
        position = np.where(accepted_mask[:, None], trial_position, position)
    return position
