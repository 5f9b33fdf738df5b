"""Profile likelihoods of the unstable coordinates of a stationary point.

`stationary_points.py` classifies a coordinate by how the loss changes when the coordinate is fixed
at an offset and the others are refitted. This module computes those changes. It flattens all the
members, coordinates and offsets into one batch of refits. Each refit starts from the best of
several extrapolations, which along a linear null or divergent direction usually makes the solver
unnecessary.
"""

from typing import NamedTuple

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.information import DiagnosticPoint
from jaxml.diagnosis.refit import refit_with_fixed_coordinates
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import tolerances

_MAX_REFIT_STEPS = 100

NEWTON_EXTRAPOLATION_FACTORS = 300, 10_000
"""Multiples of the Newton step that move far along a divergent direction. One step adds about 1 to
a linear predictor, which is near 30 when the solver stops."""


class UnstableCoordinates(NamedTuple):
    """One entry for each unstable coordinate of each member.

    Attributes:
        point_indices: The index of the entry's member in the `DiagnosticPoint`.
        coordinate_indices: The index of its coordinate in the position.
        displacements: The coordinate's value minus its initial value.
        widths: (entries, 2). How far the coordinate alone can decrease and increase before the loss
            increases by 1/2.
    """

    point_indices: Array
    coordinate_indices: Array
    displacements: Array
    widths: Array


class CoordinateProfiles(NamedTuple):
    """The refit for each unstable coordinate and each offset at which it was fixed.

    Attributes:
        unstable_coordinates: The entries that were profiled.
        position: (entries, offsets, size). The best position that the refit found.
        scaled_loss_increase: (entries, offsets). Its loss minus the point's, in units of
            `compute_loss_tolerance`. Up to 1 counts as no increase. Where the loss is rounding
            error, it is NaN for an offset with the sign of the displacement, and else infinite.
        refitted_mask: (entries, offsets). Whether the solver ran; if not, an extrapolation is used.
    """

    unstable_coordinates: UnstableCoordinates
    position: Array
    scaled_loss_increase: Array
    refitted_mask: Array


def compute_loss_tolerance(problem: Problem, point: DiagnosticPoint) -> Array:
    """Return the largest increase in each member's loss that counts as none."""
    return (
        tolerances.LOSS_TOLERANCE * problem.loss_scales[point.member_indices]
        + 10 * point.rounding_decrement
    )


def collect_unstable_coordinates(
    problem: Problem, point: DiagnosticPoint, initial_position: Array, initially_flat_mask: Array
) -> UnstableCoordinates:
    """Return the entries of `point.unstable_curvature_mask`, with their displacements and widths.

    A link-scale coordinate has the natural width 1. That is too short to leave the plateau for the
    members in `initially_flat_mask`, which started on it, so their widths are all measured.
    """
    point_indices, coordinate_indices = np.nonzero(point.unstable_curvature_mask)
    widths = np.ones((len(point_indices), 2))
    link_mask = problem.likelihood.layout.link_scale_mask[coordinate_indices]
    measured_mask = ~link_mask | initially_flat_mask[point_indices]
    if measured_mask.any():
        widths[measured_mask] = probes.measure_coordinate_widths(
            problem, point, point_indices[measured_mask], coordinate_indices[measured_mask]
        )
    fallback_widths = np.where(link_mask[:, None], 1, widths[:, ::-1])
    return UnstableCoordinates(
        point_indices=point_indices,
        coordinate_indices=coordinate_indices,
        displacements=(point.position - initial_position)[point_indices, coordinate_indices],
        widths=np.nan_to_num(np.where(np.isinf(widths), fallback_widths, widths), posinf=1),
    )


def profile_unstable_coordinates(
    problem: Problem,
    point: DiagnosticPoint,
    initial_position: Array,
    unstable: UnstableCoordinates,
    offsets: Array,
    target_increase: float = 1.0,
) -> CoordinateProfiles:
    """Fix each unstable coordinate at each of its `offsets` from `point`, and refit the others.

    `offsets` is (entries, count). A refit stops once its `scaled_loss_increase` is below
    `target_increase`.
    """
    repeated = take_leaves(unstable, np.arange(len(offsets)).repeat(offsets.shape[1]))
    point_indices = repeated.point_indices
    offset = offsets.reshape(-1, 1)
    member_indices = point.member_indices[point_indices]
    position = point.position[point_indices]
    fixed_mask = point.fixed_mask[point_indices]
    initial_position = np.where(fixed_mask, position, initial_position[point_indices])
    profiled_mask = repeated.coordinate_indices[:, None] == np.arange(position.shape[1])

    # Extrapolate the other coordinates along the profile's tangent, and along the displacement.
    profile_directions = probes.compute_profile_directions(point.whitened_axes)
    tangent = profile_directions[point_indices, repeated.coordinate_indices]
    candidates = [
        position + np.nan_to_num(direction * offset / direction[profiled_mask][:, None])
        for direction in (tangent, position - initial_position)
    ]
    # Further along a divergent direction, the loss may not depend on the profiled coordinate.
    candidates += [
        position + factor * point.newton_step[point_indices]
        for factor in NEWTON_EXTRAPOLATION_FACTORS
    ]
    candidates += [position, initial_position]
    candidates = [np.where(profiled_mask, position + offset, candidate) for candidate in candidates]

    point_loss = point.loss[point_indices]
    loss_tolerance = compute_loss_tolerance(problem, point)[point_indices]
    refit = refit_with_fixed_coordinates(
        problem,
        member_indices,
        fixed_mask | profiled_mask,
        candidates,
        target_loss=point_loss + target_increase * loss_tolerance,
        max_steps=_MAX_REFIT_STEPS,
        decrement_tolerance=abs(target_increase) * loss_tolerance.min() / 100,
    )
    noisy_mask = probes.has_noisy_loss(
        problem, member_indices, refit.position, point.rounding_decrement[point_indices]
    )
    noisy_increase = np.where(offsets.ravel() * repeated.displacements > 0, np.nan, np.inf)
    increase = np.where(noisy_mask, noisy_increase, (refit.loss - point_loss) / loss_tolerance)
    return CoordinateProfiles(
        unstable_coordinates=unstable,
        position=refit.position.reshape(*offsets.shape, -1),
        scaled_loss_increase=increase.reshape(offsets.shape),
        refitted_mask=(refit.step_count > 0).reshape(offsets.shape),
    )
