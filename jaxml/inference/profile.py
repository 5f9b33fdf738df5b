"""The profile likelihood of one coordinate, which is fixed while the others are refitted.

Unlike those of `function_profile`, the refits run `maximise_likelihood` with its diagnosis, so they
may end at a non-smooth point or at a boundary.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.refit import select_best_position
from jaxml.inference.fit_state import FitState, merge_partition_results
from jaxml.inference.profile_search import ProfilePoints, find_upper_limits
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_MAX_LOG_SCALE_DISTANCE = 30.0
"""Beyond this distance along a log or a logit, the likelihood is assumed to be constant."""


class _CoordinatePath(NamedTuple):
    """The path of the refits, with one entry for each confidence limit.

    Distances are measured from the estimate along `unit_direction`.

    Attributes:
        member_indices: The index of each limit's member within its problem.
        unit_direction: Plus or minus the unit vector of the profiled coordinate.
        fixed_mask: The profiled coordinate, and those that the fit fixed.
        minimum_loss: The loss at the estimate.
        tangent: The predicted change of the position per unit of distance.
        start_distance: The largest distance known to be inside the interval. Refits start there,
            since other coordinates may have diverged at a point outside.
        start_position: The position on the profile at `start_distance`.
        first_distance: A guess of the distance to the limit.
        distance_tolerance: The accuracy of a limit at which the loss is discontinuous.
        max_distance: The distance from which the loss is assumed to be constant.
    """

    member_indices: Array
    unit_direction: Array
    fixed_mask: Array
    minimum_loss: Array
    tangent: Array
    start_distance: Array
    start_position: Array
    first_distance: Array
    distance_tolerance: Array
    max_distance: Array


@dataclasses.dataclass(frozen=True)
class _CoordinateProfile:
    """A `Profile` whose values are distances along `path`, which it updates in place."""

    problem: Problem
    path: _CoordinatePath
    z: float

    max_refit_count: ClassVar[int] = 150
    # The cap must persist for the steps to converge on a support boundary.
    step_cap_growth: ClassVar[float] = 2

    def find_points(self, limit_indices: Array, target_values: Array) -> ProfilePoints:
        path = take_leaves(self.path, limit_indices)
        distance = np.minimum(target_values, path.max_distance)
        loss, position = _refit_at_distance(self.problem, path, distance)
        _, derivative, _ = self.problem.compute_line_derivatives(
            path.member_indices, position, path.unit_direction
        )
        loss_increase = loss - path.minimum_loss
        inside_mask = loss_increase < self.z**2 / 2
        self.path.start_distance[limit_indices[inside_mask]] = distance[inside_mask]
        self.path.start_position[limit_indices[inside_mask]] = position[inside_mask]
        return ProfilePoints(
            value=distance,
            loss_increase=loss_increase,
            derivative=np.where(inside_mask & (distance == path.max_distance), 0, derivative),
            next_start_value=self.path.start_distance[limit_indices],
        )


def compute_profile_limits(state: FitState, coordinate_indices: Array, z: float) -> Array:
    """Return the values at which the profile log-likelihood falls by z^2 / 2.

    The result has shape (members, coordinates, 2), on the unconstrained scale. A limit is infinite
    if the log-likelihood never falls that far, and NaN if a refit fails.
    """
    state.check_supports_inference("a profile")
    state.check_not_restricted("a profile")
    solution = state.solution
    results = []
    for partition, problem in state.iter_problems():
        shape = len(partition.member_indices), len(coordinate_indices), 2
        local_indices, request_indices, side_indices = np.indices(shape).reshape(3, -1)
        member_indices = partition.member_indices[local_indices]
        profiled_indices = coordinate_indices[request_indices]
        sign = 2 * side_indices - 1
        supported_mask = state.has_maximum_mask[member_indices]
        supported_mask &= np.isfinite(solution.loss[member_indices])
        distance = np.where(
            state.fixed_mask[profiled_indices], 0, np.where(supported_mask, np.inf, np.nan)
        )
        divergence_signs = solution.divergence_signs[member_indices, profiled_indices]
        search_mask = np.isinf(distance) & (divergence_signs != sign)
        if search_mask.any():
            path = _init_path(
                state,
                problem,
                local_indices=local_indices[search_mask],
                member_indices=member_indices[search_mask],
                coordinate_indices=profiled_indices[search_mask],
                sign=sign[search_mask],
                z=z,
            )
            distance[search_mask] = find_upper_limits(
                _CoordinateProfile(problem, path, z),
                z,
                estimate=np.zeros(search_mask.sum()),
                first_step=path.first_distance,
                min_flat_distance=path.max_distance,
                value_tolerance=path.distance_tolerance,
            )
        limits = solution.position[member_indices, profiled_indices] + sign * distance
        results.append(limits.reshape(shape))
    return merge_partition_results(state.partitions, results)


def compute_profile_curve(state: FitState, coordinate_index: int, values: Array) -> Array:
    """Return the (penalised) profile log-likelihood of a single fit at unconstrained `values`."""
    state.check_supports_inference("a profile")
    state.check_not_restricted("a profile")
    ((_, problem),) = state.iter_problems()
    member_indices = np.zeros(1, int)
    path = _init_path(
        state,
        problem,
        local_indices=member_indices,
        member_indices=member_indices,
        coordinate_indices=np.array([coordinate_index]),
        sign=np.ones(1, int),
        z=1.0,
    )
    distance = values - path.start_position[0, coordinate_index]
    loss, _ = _refit_at_distance(problem, take_leaves(path, np.zeros(len(values), int)), distance)
    return -loss


def _init_path(
    state: FitState,
    problem: Problem,
    local_indices: Array,
    member_indices: Array,
    coordinate_indices: Array,
    sign: Array,
    z: float,
) -> _CoordinatePath:
    """Start each search at the Wald limit or, where there is none, at a rough scale.

    The arrays have one entry per limit. `local_indices` index the members of `problem`, and
    `member_indices` those of `state`. `sign` is -1 for a lower limit and 1 for an upper one.
    """
    solution = take_leaves(state.solution, member_indices)
    limit_count = len(member_indices)
    profiled_entries = np.arange(limit_count), coordinate_indices
    profiled_mask = np.arange(len(state.fixed_mask)) == coordinate_indices[:, None]
    unit_direction = sign[:, None] * profiled_mask.astype(float)
    irregular_mask = (
        solution.undetermined_mask
        | solution.nonregular_mask
        | (solution.divergence_signs != 0)
        | state.fixed_mask
    )
    factor = np.where(irregular_mask[..., None], 0, state.covariance_factor[member_indices])
    covariances = np.einsum("pij,pj->pi", factor, factor[profiled_entries])
    variance = covariances[profiled_entries]
    regular_mask = variance > 0
    tangent = sign[:, None] * covariances / np.where(regular_mask, variance, 1)[:, None]
    estimate = solution.position[profiled_entries]
    initial_value = solution.initial_position[profiled_entries]
    divergent_mask = solution.divergence_signs[profiled_entries] != 0
    divergence_distance = np.abs(estimate - initial_value) * divergent_mask
    distance = np.where(regular_mask, z * np.sqrt(variance), divergence_distance)
    if (unscaled_mask := ~regular_mask & (divergence_distance == 0)).any():
        distance[unscaled_mask] = _measure_widths(
            problem,
            local_indices[unscaled_mask],
            solution.position[unscaled_mask],
            coordinate_indices[unscaled_mask],
        )
    # Along a null direction the other coordinates move too, so rounding error grows with distance.
    max_distance = np.where(
        solution.undetermined_mask[profiled_entries],
        1e4 * (distance + np.abs(estimate)),
        1e7 * distance,
    )
    link_scale_mask = state.spec.layout.link_scale_mask[coordinate_indices]
    capped_mask = link_scale_mask & (divergence_distance == 0)
    restart_position = state.restart_position[member_indices]
    return _CoordinatePath(
        member_indices=local_indices,
        unit_direction=unit_direction,
        fixed_mask=state.fixed_mask | profiled_mask,
        minimum_loss=solution.loss,
        tangent=np.where(regular_mask[:, None], tangent, unit_direction),
        start_distance=np.zeros(limit_count),
        start_position=np.where(profiled_mask, solution.position, restart_position),
        first_distance=np.where(capped_mask, np.minimum(distance, 3), distance),
        distance_tolerance=1e-9 * distance,
        max_distance=np.where(
            link_scale_mask, divergence_distance + _MAX_LOG_SCALE_DISTANCE, max_distance
        ),
    )


def _measure_widths(
    problem: Problem, member_indices: Array, positions: Array, coordinate_indices: Array
) -> Array:
    """Return how far each coordinate moves alone before the loss rises by 0.5; 1 if it never does.

    The larger of the two sides is used, since the other may end at the support boundary.
    """
    directions = probes.build_signed_unit_vectors(coordinate_indices, positions.shape[1])
    max_loss = problem.compute_loss(member_indices, positions) + 0.5
    widths = probes.find_distance_to_loss(problem, member_indices, positions, directions, max_loss)
    widths = np.nan_to_num(widths, posinf=0).max(1)
    return np.where(widths > 0, widths, 1)


def _refit_at_distance(
    problem: Problem, path: _CoordinatePath, distance: Array
) -> tuple[Array, Array]:
    """Minimise the loss with the coordinate fixed at `distance`, and return it with its position.

    The loss is infinite outside the support, and NaN if the solver does not converge.
    """
    member_indices = path.member_indices
    shift = (distance - path.start_distance)[:, None]
    initial_positions = (
        path.start_position + shift * path.tangent,
        path.start_position + shift * path.unit_direction,
    )
    initial_position = select_best_position(problem, member_indices, initial_positions).position
    options = SolverOptions(initial_position, path.fixed_mask)
    solution = maximise_likelihood(problem, member_indices, options)
    loss = np.where(solution.status == Status.NOT_CONVERGED, np.nan, solution.loss)
    return loss, solution.position
