"""Local measurements of the loss that only evaluate it, and never run the solver.

There are three groups:

- Curvature stability. At a strict maximum, a step of a ten-thousandth of a standard error leaves
  the curvature unchanged. Along a null or divergent direction the computed standard error is so
  large that the same step reaches a very different curvature.
- Noise. A perturbation of the position's last digits changes only the rounding error, so the
  resulting differences measure that error.
- Widths. Bisection finds how far a coordinate can move before the loss reaches a limit. This gives
  it a scale without any derivative.
"""

import numpy as np

from jaxml.diagnosis.information import DiagnosticPoint
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import tolerances

PROBE_SIGNS = np.array([-1.0, 1.0])
"""The two sides of a point, in the order that every axis of length 2 in this package uses."""

_HESSIAN_PROBE_STEP = 1e-6
"""A step, in standard errors, over which even a nearly separated fit keeps its Hessian."""

_ROUNDING_PERTURBATIONS = 1e-13 * np.arange(-2, 3)
"""Relative changes of the position that affect only the rounding error."""

_MAX_DISTANCE_EXPONENT = 256
"""`find_distance_to_loss` searches distances between 2 ** -256 and 2 ** 256."""


def find_unstable_coordinates(problem: Problem, point: DiagnosticPoint) -> Array:
    """Return a mask of the coordinates whose curvature changes within 1e-4 standard errors."""
    unstable_mask = np.zeros_like(point.fixed_mask)
    point_indices, coordinate_indices = np.nonzero(~point.fixed_mask)
    if len(point_indices):
        all_directions = compute_profile_directions(point.whitened_axes)
        directions = all_directions[point_indices, coordinate_indices]
        stable_mask = is_curvature_stable(problem, point, point_indices, directions)
        unstable_mask[point_indices, coordinate_indices] = ~stable_mask
    # A Hessian that consists of rounding error can hide a null direction, but is not reproduced at
    # a neighbouring position.
    point_indices = np.flatnonzero(~unstable_mask.any(1) & ~point.fixed_mask.all(1))
    if len(point_indices):
        stable_point = take_leaves(point, point_indices)
        axes = stable_point.whitened_axes
        expected_hessian = np.eye(axes.shape[1]) * ~stable_point.null_axis_mask[:, None]
        for sign in PROBE_SIGNS:
            position = stable_point.position + sign * _HESSIAN_PROBE_STEP * axes.sum(2)
            derivatives = problem.compute_derivatives(stable_point.member_indices, position, axes)
            max_error = np.abs(derivatives.curvature - expected_hessian).max((1, 2))
            changed_mask = ~(max_error < tolerances.CURVATURE_RTOL)
            unstable_mask[point_indices] |= ~stable_point.fixed_mask & changed_mask[:, None]
    return unstable_mask


def compute_profile_directions(whitened_axes: Array) -> Array:
    """Return the tangents of the profile likelihoods, as (members, size, size).

    Row j moves coordinate j by one standard error, and keeps the others at their optimum.
    """
    standard_errors = np.linalg.norm(whitened_axes, axis=2, keepdims=True)
    return whitened_axes / np.where(standard_errors > 0, standard_errors, 1) @ whitened_axes.mT


def is_curvature_stable(
    problem: Problem,
    point: DiagnosticPoint,
    point_indices: Array,
    directions: Array,
    min_squared_distance: Array | float = tolerances.STATIONARY_DECREMENT,
) -> Array:
    """Return whether the curvature along each direction is still 1 on both sides of the point.

    Args:
        problem: The problem that `point` belongs to.
        point: The centres of the probes.
        point_indices: For each direction, the entry of `point` to probe.
        directions: (directions, size). Each has unit curvature at the point.
        min_squared_distance: The squared length of a probe in standard errors, shared or for each
            entry of `point`. A probe is also at least four Newton steps long.
    """
    loss_scales = problem.loss_scales[point.member_indices]
    squared_distance = np.maximum(min_squared_distance * loss_scales, 16 * point.decrement)
    squared_distance = squared_distance[point_indices]
    distance = np.sqrt(squared_distance)[:, None]
    steps = np.concatenate([sign * distance * directions for sign in PROBE_SIGNS])
    tiled_indices = np.tile(point_indices, 2)
    _, slopes, curvatures = problem.compute_line_derivatives(
        point.member_indices[tiled_indices], point.position[tiled_indices] + steps, steps
    )
    # The slopes give the mean curvature between the probes, unless they are rounding error.
    resolved_mask = squared_distance > 100 * point.rounding_decrement[point_indices]
    secant_curvature = np.where(resolved_mask, slopes.reshape(2, -1).mean(0), squared_distance)
    ratios = np.vstack([curvatures.reshape(2, -1), secant_curvature]) / squared_distance
    return (np.abs(ratios - 1) < tolerances.LOOSE_CURVATURE_RTOL).all(0)


def has_noisy_loss(
    problem: Problem, member_indices: Array, position: Array, rounding_decrement: Array
) -> Array:
    """Return whether cancellation leaves too much rounding error in each loss to compare it."""
    unfixed_position = np.where(problem.likelihood.layout.fixed_mask, 0, position)
    perturbations = unfixed_position[:, None] * _ROUNDING_PERTURBATIONS[:, None]
    losses = problem.compute_loss_grid(member_indices, position[:, None] + perturbations)
    # Allow for the rounding of the position itself, which is not an error of the loss formula.
    position_noise = (
        100 * np.sqrt(rounding_decrement * problem.total_weights[member_indices])
        + 1e7 * rounding_decrement
    )
    tolerance = (
        tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices]
        + 1e-12 * np.abs(losses[:, 0])
        + position_noise
    )
    return np.isfinite(losses).all(1) & (np.abs(np.diff(losses, 2)).max(1) > tolerance)


def has_noisy_hessian(problem: Problem, point: DiagnosticPoint) -> Array:
    """Return whether some Hessian entry has a large rounding error relative to the diagonal."""
    unfixed_position = point.position * ~point.fixed_mask
    lower_hessian, upper_hessian = (
        problem.compute_derivatives(
            point.member_indices, point.position + perturbation * unfixed_position
        ).curvature
        for perturbation in _ROUNDING_PERTURBATIONS[[0, -1]]
    )
    # Skip link-scale coordinates with negligible curvature. Along a null direction that curvature
    # is entirely rounding error, which is harmless.
    min_curvature = tolerances.LOSS_TOLERANCE * problem.likelihood.layout.link_scale_mask
    diagonal = np.where(point.abs_hessian_diagonal > min_curvature, point.abs_hessian_diagonal, 0)
    scale = np.sqrt(diagonal[:, None] * diagonal[..., None])
    rtol = tolerances.LOSS_TOLERANCE + 1e4 * np.sqrt(point.rounding_decrement)
    noisy_mask = np.abs(lower_hessian - upper_hessian) > rtol[:, None, None] * scale
    return ((scale > 0) & noisy_mask).any((1, 2))


def build_signed_unit_vectors(coordinate_indices: Array, size: int) -> Array:
    """Return each coordinate's negative and positive unit vector, as (coordinates, 2, size)."""
    return PROBE_SIGNS[:, None] * (coordinate_indices[:, None, None] == np.arange(size))


def find_distance_to_loss(
    problem: Problem,
    member_indices: Array,
    position: Array,
    directions: Array,
    loss_limit: Array,
    precision_bits: int = 0,
) -> Array:
    """Return the multiple of each direction at which the loss exceeds `loss_limit`.

    `directions` is (members, count, size), and the result is (members, count). The exponent is
    bisected, so the result is accurate to a factor of 2, plus `precision_bits` binary digits. It
    is infinite where the loss never exceeds the limit.
    """
    exponents = np.zeros(directions.shape[:2])
    for stride in _MAX_DISTANCE_EXPONENT / 2.0 ** np.arange(1, 10 + precision_bits):
        trials = position[:, None] + 2 ** exponents[..., None] * directions
        losses = problem.compute_loss_grid(member_indices, trials)
        exponents += np.where(losses > loss_limit[:, None], -stride, stride)
    return np.where(exponents > _MAX_DISTANCE_EXPONENT - 1, np.inf, 2**exponents)


def measure_coordinate_widths(
    problem: Problem, point: DiagnosticPoint, point_indices: Array, coordinate_indices: Array
) -> Array:
    """Return how far each coordinate can decrease and increase before the loss increases by 1/2.

    The index arrays are paired, and the result is (pairs, 2). No other coordinate moves.
    """
    member_indices = point.member_indices[point_indices]
    directions = build_signed_unit_vectors(coordinate_indices, point.fixed_mask.shape[1])
    loss_limit = point.loss[point_indices] + problem.loss_scales[member_indices] / 2
    position = point.position[point_indices]
    return find_distance_to_loss(problem, member_indices, position, directions, loss_limit)


def measure_coordinate_scales(problem: Problem, point: DiagnosticPoint) -> Array:
    """Return each coordinate's larger finite width: 1 if it has none, and 0 if it is fixed."""
    scales = np.zeros(point.position.shape)
    point_indices, coordinate_indices = np.nonzero(~point.fixed_mask)
    if len(point_indices):
        widths = measure_coordinate_widths(problem, point, point_indices, coordinate_indices)
        max_widths = np.nan_to_num(widths, posinf=0).max(1)
        scales[point_indices, coordinate_indices] = np.where(max_widths > 0, max_widths, 1)
    return scales
