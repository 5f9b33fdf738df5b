"""Maxima on the boundary of the region where the log-likelihood is finite.

Examples are the upper end of a uniform distribution, and a log-binomial fit with a row at p = 1.
The solver stalls at such a boundary with a non-zero gradient, and the model does not declare the
constraint. This module discovers it numerically:

1. Bisection finds the distance to an infinite loss along each coordinate. These distances define a
   plane that approximates the boundary.
2. A logarithmic barrier keeps the solver inside the known planes while it moves along them
   (Nocedal and Wright, chapter 19). A plane is added when the solver stalls again, and removed
   when it no longer matches a curved boundary.
3. The barrier is weakened in stages. The coordinates of the planes that are active at the end are
   fixed, and have no standard error.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.information import DiagnosticPoint
from jaxml.diagnosis.rule_result import RuleAction, RuleResult, create_empty_rule_result
from jaxml.objectives.density import ZERO_LOG_PROB_TOLERANCE
from jaxml.objectives.interface import Derivatives, Objective, matvec
from jaxml.problems.problem import Problem
from jaxml.problems.row_problem import require_rows
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions, SolverResult
from jaxml.status import Status

_MEASUREMENT_DISTANCE = 1e-7
"""The distance from a boundary, in widths, at which its plane is measured."""

_MAX_ACTIVE_DISTANCE = 1e-5
"""The largest distance, in widths, at which a maximum counts as on the boundary."""

_MAX_DETECTION_DISTANCE = 1e-2
"""The largest distance, in widths, at which a boundary may have stalled the solver."""

_BARRIER_STRENGTHS = 10.0 ** -np.arange(1, 9, 2)
"""The strength at each stage. The last is about the resulting error in the log-likelihood."""


@dataclass(frozen=True)
class _LogBarrier(Objective):
    """A term of the loss that enforces `normals @ (position - origin) < offsets`.

    Attributes:
        origin: (members, size).
        normals: (members, planes, size), scaled so that slacks are in widths. A plane that a member
            does not use has a zero normal and an offset of 1.
        offsets: (members, planes).
        strength: (members,). The multiplier of the term.
    """

    origin: Array
    normals: Array
    offsets: Array
    strength: Array

    def select_members(self, point_indices: Any) -> "_LogBarrier":
        return _LogBarrier(*take_leaves(tuple(vars(self).values()), point_indices))

    def compute_slacks(self, position: Array) -> Array:
        return self.offsets - matvec(self.normals, position - self.origin)

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        slacks = self.compute_slacks(position)
        strength = np.asarray(self.strength)[..., None]
        plane_gradients = self.normals / slacks[..., None]
        return Derivatives(
            loss=-(strength * np.log(slacks)).sum(-1),
            gradient=strength * plane_gradients.sum(-2),
            curvature=strength[..., None] * directions @ plane_gradients.mT @ plane_gradients,
        )


def diagnose_support_boundary(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> RuleResult:
    """Maximise along any boundary near `point`, and fix the coordinates that it constrains."""
    result = create_empty_rule_result(point)
    widths = probes.measure_coordinate_scales(problem, point)
    near_mask = _is_near_boundary(
        problem, point.member_indices, point.position, widths * _MAX_DETECTION_DISTANCE
    )
    near_indices = np.flatnonzero(near_mask)
    if not len(near_indices):
        return result
    point = take_leaves(point, near_indices)
    widths = widths[near_indices]
    run, barrier, finished_mask = _run_barrier_method(problem, point, widths)
    if not barrier.offsets.size:
        return result

    slacks = barrier.compute_slacks(run.position)
    active_plane_mask = (slacks < _MAX_ACTIVE_DISTANCE) & barrier.normals.any(2)
    constrained_mask = (active_plane_mask[..., None] & (barrier.normals != 0)).any(1)
    stationary_mask = run.decrement <= tolerances.STATIONARY_DECREMENT
    confirmed_mask = stationary_mask & active_plane_mask.any(1) & finished_mask
    for index in np.flatnonzero(confirmed_mask & (problem.term_count > 0)):
        displacement = run.position[index] - initial_position[near_indices[index]]
        confirmed_mask[index] = not _is_rounding_artefact(
            problem, point.member_indices[index], run.position[index], displacement
        )
    loss = problem.compute_loss(point.member_indices, run.position)
    improved_mask = loss < point.loss - tolerances.STATIONARY_DECREMENT
    action = np.select(
        [confirmed_mask, improved_mask],
        [RuleAction.FIX_COORDINATES, RuleAction.RESTART],
        RuleAction.NEXT_RULE,
    )

    solution = take_leaves(result.solution, near_indices)
    solution.position[:] = run.position
    solution.step_count[:] = run.step_count
    solution.status[:] = Status.BOUNDARY
    standard_errors = np.linalg.norm(run.covariance_factor, axis=2)
    determined_mask = standard_errors < widths / _MAX_ACTIVE_DISTANCE
    solution.undetermined_mask[:] = constrained_mask & ~determined_mask
    solution.nonregular_mask[:] = constrained_mask & determined_mask
    # The constrained coordinates can still vary along an oblique boundary, which adds to the other
    # standard errors. The covariance with the barrier includes that.
    oblique_mask = (
        (constrained_mask.sum(1) > active_plane_mask.sum(1))
        & run.is_convex
        & ~solution.undetermined_mask.any(1)
    )
    solution.covariance_factor[oblique_mask] = (
        run.covariance_factor[oblique_mask] * ~point.fixed_mask[oblique_mask, :, None]
    )
    assign_leaves(result, near_indices, RuleResult(action, solution, constrained_mask))
    return result


def _is_rounding_artefact(
    problem: Problem, member_index: int, position: Array, displacement: Array
) -> bool:
    """Return whether the boundary is only where a row's probability rounds to 1.

    A formula such as `(1 - y) * log(1 - p)` is NaN there. Unlike at a true boundary, the row's
    log-probability is already 0 some distance before it.
    """
    for row_sum, _ in require_rows(problem).iter_row_sums(member_index):
        inner_terms, outer_terms = (
            row_sum.compute_row_terms(
                row_sum.input_map.compute_inputs(
                    position + sign * _MAX_DETECTION_DISTANCE * displacement
                )
            )
            for sign in probes.PROBE_SIGNS
        )
        if (np.isnan(outer_terms) & (np.abs(inner_terms) < ZERO_LOG_PROB_TOLERANCE)).any():
            return True
    return False


def _run_barrier_method(
    problem: Problem, point: DiagnosticPoint, widths: Array
) -> tuple[SolverResult, _LogBarrier, Array]:
    """Minimise the loss plus a barrier at each of `_BARRIER_STRENGTHS` in turn.

    A member repeats a stage if a plane was added or removed for it.

    Returns:
        The last solver result, the last barrier, and a mask of the members that finished all
        stages.
    """
    member_indices = point.member_indices
    member_count, size = widths.shape
    barrier = _LogBarrier(
        origin=point.position,
        normals=np.zeros((member_count, 0, size)),
        offsets=np.zeros((member_count, 0)),
        strength=np.zeros(member_count),
    )
    stage_indices = np.zeros(member_count, int)
    step_count = 0
    stalled_mask = np.ones(member_count, bool)
    position, barrier, _ = _add_nearest_plane(
        problem, member_indices, point.position, widths, barrier, stalled_mask
    )
    for _ in range(len(_BARRIER_STRENGTHS) * (2 + size)):
        strength = _BARRIER_STRENGTHS.take(stage_indices, mode="clip")
        barrier = replace(barrier, strength=strength * problem.loss_scales[member_indices])
        result = run_solver(
            problem,
            member_indices,
            SolverOptions(position, point.fixed_mask),
            needs_factor=True,
            create_extra_term=barrier.select_members,
        )
        step_count = step_count + result.step_count
        stalled_mask = ~(result.decrement <= tolerances.STATIONARY_DECREMENT)
        stale_mask = _find_stale_planes(problem, member_indices, result.position, widths, barrier)
        removed_mask = stale_mask & ~stalled_mask[:, None]
        barrier = replace(
            barrier,
            normals=barrier.normals * ~removed_mask[..., None],
            offsets=np.where(removed_mask, 1, barrier.offsets),
        )
        position, barrier, added_mask = _add_nearest_plane(
            problem, member_indices, result.position, widths, barrier, stalled_mask
        )
        stage_indices += ~(added_mask | removed_mask.any(1))
        if (stage_indices >= len(_BARRIER_STRENGTHS)).all():
            break
    finished_mask = stage_indices >= len(_BARRIER_STRENGTHS)
    return result._replace(step_count=step_count), barrier, finished_mask


def _is_near_boundary(
    problem: Problem, member_indices: Array, position: Array, distances: Array
) -> Array:
    trials = position[:, None] + _build_coordinate_steps(distances)
    return np.isinf(problem.compute_loss_grid(member_indices, trials)).any(1)


def _find_stale_planes(
    problem: Problem, member_indices: Array, position: Array, widths: Array, barrier: _LogBarrier
) -> Array:
    """Return a mask of the planes near `position` just beyond which the loss is still finite.

    That happens when the solver has moved along a plane that is tangent to a curved boundary.
    """
    slacks = barrier.compute_slacks(position)
    near_mask = (slacks < _MAX_DETECTION_DISTANCE) & barrier.normals.any(2)
    if not near_mask.any():
        return near_mask
    # Each direction crosses one plane and is parallel to the others.
    normals = barrier.normals * widths[:, None] * near_mask[..., None]
    directions = np.linalg.pinv(normals, rtol=1e-3).mT * widths[:, None]
    trials = position[:, None] + 4 * (slacks + _MEASUREMENT_DISTANCE)[..., None] * directions
    return near_mask & np.isfinite(problem.compute_loss_grid(member_indices, trials))


def _add_nearest_plane(
    problem: Problem,
    member_indices: Array,
    position: Array,
    widths: Array,
    barrier: _LogBarrier,
    candidate_mask: Array,
) -> tuple[Array, _LogBarrier, Array]:
    """Move the members in `candidate_mask` to the nearest boundary that `barrier` lacks; add it.

    Returns:
        The new position, the new barrier, and a mask of the members that gained a plane.
    """
    indices = np.flatnonzero(candidate_mask)
    position = position.copy()

    def measure_distances(indices: Array) -> Array:
        """Return the distance in widths along each step to a new boundary; infinite if none."""
        member_barrier = barrier.select_members(indices)
        steps = _build_coordinate_steps(widths[indices])
        max_loss = np.full(len(indices), np.finfo(float).max)
        distances = probes.find_distance_to_loss(
            problem, member_indices[indices], position[indices], steps, max_loss, precision_bits=24
        )
        slacks = member_barrier.compute_slacks(position[indices])
        # The reciprocal of the distance along each step to the first plane that is already known.
        approach_rates = (steps @ member_barrier.normals.mT / slacks[:, None]).max(2, initial=0)
        new_mask = (distances < _MAX_DETECTION_DISTANCE) & (distances * approach_rates < 0.9)
        return np.where(new_mask, distances, np.inf)

    if len(indices):
        distances = measure_distances(indices)
        indices, distances = take_leaves((indices, distances), distances.min(1) < np.inf)
    if not len(indices):
        return position, barrier, np.zeros_like(candidate_mask)
    steps = _build_coordinate_steps(widths[indices])
    nearest_step = steps[np.arange(len(indices)), distances.argmin(1)]
    position[indices] += nearest_step * (distances.min(1, keepdims=True) - _MEASUREMENT_DISTANCE)

    # The reciprocals of a plane's signed intercepts on the axes are a normal of the plane.
    reciprocals = (1 / measure_distances(indices)).reshape(len(indices), -1, 2) @ probes.PROBE_SIGNS
    norms = np.linalg.norm(reciprocals, axis=1)
    normal = np.zeros_like(widths)
    normal[indices] = np.nan_to_num(reciprocals / norms[:, None] / widths[indices])
    slack = np.nan_to_num(1 / norms, posinf=1)
    offset = np.ones(len(widths))
    offset[indices] = slack + np.vecdot(normal, position - barrier.origin)[indices]
    extended_barrier = replace(
        barrier,
        normals=np.hstack([barrier.normals, normal[:, None]]),
        offsets=np.column_stack([barrier.offsets, offset]),
    )
    return position, extended_barrier, normal.any(1)


def _build_coordinate_steps(distances: Array) -> Array:
    """Return a negative and a positive step in each coordinate, as (members, 2 * size, size)."""
    size = distances.shape[1]
    unit_vectors = probes.build_signed_unit_vectors(np.arange(size), size).reshape(-1, size)
    return unit_vectors * distances[:, None]
