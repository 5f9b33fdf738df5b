"""The gradient and Hessian at a point, measured accurately at any condition number.

The Hessian at an uncertified point is often so ill-conditioned that its small eigenvalues are
rounding error. `measure_point` therefore *whitens* it: it finds axes along which the Hessian is
the identity. If some eigenvalues were too small to resolve, it evaluates the derivatives again
along those axes, where the conditioning is much better, and repeats. Each round gains about
thirteen digits of conditioning, as in shifted Cholesky QR.

`refine_point` restarts the solver in the whitened basis, which finishes fits that stalled only
because of their conditioning or at a saddle point.
"""

from typing import NamedTuple

import numpy as np

from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import DEFAULT_MAX_STEPS, SolverOptions

_EPS = float(np.finfo(float).eps)
_MAX_REFINEMENT_ROUNDS = 6

_MIN_RESOLVED_CURVATURE_RATIO = 1e-13
"""The smallest fraction of the largest curvature that one eigendecomposition resolves."""

_MIN_ACCURATE_CURVATURE_RATIO = 1e-5
"""A curvature above this fraction of the largest is accurate enough without another round."""

_SENTINEL_EIGENVALUE = np.pi / 5
"""An arbitrary value that is unlikely to equal the curvature of any whitened axis."""

_SADDLE_STEP_LENGTHS = np.outer([1, -1], 4.0 ** np.arange(-12, 2)).ravel()
"""The signed steps that are tried from a saddle point, in standard errors."""


class DiagnosticPoint(NamedTuple):
    """A position for each of some members, and the local quadratic model of the loss there.

    Every field has the members on its first axis.

    Attributes:
        member_indices: The members of the problem.
        fixed_mask: (members, size). The coordinates that do not move.
        position: (members, size).
        loss: The loss at `position`.
        whitened_axes: (members, size, size). The columns are uncorrelated directions, each one
            standard error long. The rows of fixed coordinates, and of coordinates without
            curvature, are zero.
        axis_gradient: (members, size). The first derivative of the loss along each axis.
        axis_curvatures: (members, size). The second derivative along each axis that is not null:
            1, or -1 at a saddle point.
        null_axis_mask: (members, size). The axes with no curvature above the rounding of the data.
        abs_hessian_diagonal: (members, size). The magnitude of the curvature in each coordinate.
        decrement: The Newton decrement; infinite if the loss has a slope but no curvature in some
            direction.
        rounding_decrement: The Newton decrement that rounding error alone can cause.
        stationary_mask: The members whose decrement is within tolerance.
        precision_loss_mask: The members at the limit of floating point: the density is as narrow as
            can be represented, or the loss is about to overflow or is mostly rounding error.
        unstable_curvature_mask: (members, size). The coordinates in which a stationary point may
            not be a strict maximum. The caller sets it from `probes.find_unstable_coordinates`.
        step_count: The number of solver steps that `refine_point` took.
    """

    member_indices: Array
    fixed_mask: Array
    position: Array
    loss: Array
    whitened_axes: Array
    axis_gradient: Array
    axis_curvatures: Array
    null_axis_mask: Array
    abs_hessian_diagonal: Array
    decrement: Array
    rounding_decrement: Array
    stationary_mask: Array
    precision_loss_mask: Array
    unstable_curvature_mask: Array
    step_count: Array

    @property
    def step_limit_mask(self) -> Array:
        """The members for which `refine_point` used all its steps without stalling."""
        return self.step_count >= _MAX_REFINEMENT_ROUNDS * DEFAULT_MAX_STEPS

    @property
    def newton_step(self) -> Array:
        """The Newton step within the span of the axes that are not null, as (members, size)."""
        gradient = np.where(self.null_axis_mask, 0, self.axis_gradient)
        return -np.einsum("mij,mj->mi", self.whitened_axes, gradient)


def measure_point(
    problem: Problem, member_indices: Array, position: Array, fixed_mask: Array
) -> DiagnosticPoint:
    """Return the whitened derivatives of the loss at `position`, in the unfixed coordinates."""
    loss, gradient, hessian = problem.compute_derivatives(member_indices, position)
    gradient = np.where(fixed_mask, 0, gradient)
    hessian = np.where(fixed_mask[:, None] | fixed_mask[..., None], 0, hessian)
    diagonal = np.abs(hessian.diagonal(0, 1, 2))
    curved_mask = np.asarray(hessian.any(-1))

    # `axes` is expressed in coordinates that `scale` has equilibrated to a unit Hessian diagonal.
    scale = np.where(diagonal > 0, diagonal, 1) ** -0.5 * curved_mask
    axes = curved_mask[:, :, None] * np.eye(fixed_mask.shape[1])
    axis_gradient = scale * gradient
    hessian = scale[:, :, None] * hessian * scale[:, None, :]
    axis_curvatures = np.zeros_like(axis_gradient)
    pending_indices = np.arange(len(member_indices))
    for is_last_round in (False, False, True):
        whitened, accurate_axis_counts = _whiten_axes(
            axes[pending_indices], axis_gradient[pending_indices], hessian, problem.data_precision
        )
        assign_leaves((axes, axis_gradient, axis_curvatures), pending_indices, whitened)
        inaccurate_mask = accurate_axis_counts < curved_mask[pending_indices].sum(1)
        pending_indices = pending_indices[inaccurate_mask]
        if is_last_round or not len(pending_indices):
            break
        basis = scale[pending_indices, :, None] * axes[pending_indices]
        _, axis_gradient[pending_indices], hessian = problem.compute_derivatives(
            member_indices[pending_indices], position[pending_indices], basis
        )

    null_axis_mask = np.abs(axis_curvatures) < 0.5
    # A slope in a direction without curvature means that the quadratic model has no lower bound.
    unbounded_mask = (~curved_mask & (gradient != 0)).any(1)
    unbounded_mask |= (null_axis_mask & (np.abs(axis_gradient) > 5)).any(1)
    decrement = np.where(null_axis_mask, 0, axis_gradient**2).sum(1)
    decrement = np.where(unbounded_mask, np.inf, decrement)

    unfixed_position = np.where(fixed_mask, 0, position)
    position_rounding = tolerances.compute_rounding_decrement(unfixed_position, diagonal)
    gradient_rounding = 100 * _EPS**2 * np.where(null_axis_mask, 0, (axes**2).sum(1)).sum(1)
    rounding_decrement = 4 * position_rounding + gradient_rounding
    max_decrement = _compute_max_decrement(problem, member_indices, rounding_decrement)

    total_weights = problem.total_weights[member_indices]
    unresolved_mask = position_rounding > tolerances.MAX_ROUNDING_DECREMENT_PER_ROW * total_weights
    link_magnitudes = np.abs(unfixed_position) * problem.likelihood.layout.link_scale_mask
    overflow_mask = link_magnitudes.max(1) > tolerances.get_max_link_magnitude(float)
    return DiagnosticPoint(
        member_indices=member_indices.copy(),
        fixed_mask=fixed_mask.copy(),
        position=position.copy(),
        loss=loss,
        whitened_axes=scale[:, :, None] * axes,
        axis_gradient=axis_gradient,
        axis_curvatures=axis_curvatures,
        null_axis_mask=null_axis_mask,
        abs_hessian_diagonal=diagonal,
        decrement=decrement,
        rounding_decrement=rounding_decrement,
        stationary_mask=np.isfinite(loss) & (decrement <= max_decrement),
        precision_loss_mask=unresolved_mask | overflow_mask,
        unstable_curvature_mask=np.zeros_like(fixed_mask),
        step_count=np.zeros(len(member_indices), int),
    )


def refine_point(
    problem: Problem, member_indices: Array, position: Array, fixed_mask: Array
) -> DiagnosticPoint:
    """Return the measured point after minimising further from `position`.

    Each round steps off any saddle point, runs the solver along the whitened axes and measures
    again. A member stops when a round no longer decreases its loss.
    """
    point = measure_point(problem, member_indices, position, fixed_mask)
    active_indices = np.arange(len(member_indices))
    total_weights = problem.total_weights[member_indices]
    target_decrement = tolerances.compute_target_decrement(total_weights, float)
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        current = take_leaves(point, active_indices)
        initial_position = _escape_saddle(problem, current)
        escaped_mask = (initial_position != current.position).any(1)
        unconverged_mask = (current.decrement > target_decrement[active_indices]) | escaped_mask
        active_mask = unconverged_mask & ~current.precision_loss_mask & np.isfinite(current.loss)
        if not active_mask.any():
            break
        current = take_leaves(current, active_mask)
        active_indices = active_indices[active_mask]
        options = SolverOptions(
            initial_position=initial_position[active_mask],
            fixed_mask=current.null_axis_mask,
            basis=current.whitened_axes,
        )
        result = run_solver(problem, current.member_indices, options)
        refined = measure_point(
            problem, current.member_indices, result.position, current.fixed_mask
        )
        step_count = current.step_count + result.step_count
        assign_leaves(point, active_indices, refined._replace(step_count=step_count))
        min_decrease = _compute_max_decrement(
            problem, current.member_indices, refined.rounding_decrement
        )
        active_indices = active_indices[current.loss - refined.loss > min_decrease]
    return point


def _compute_max_decrement(
    problem: Problem, member_indices: Array, rounding_decrement: Array
) -> Array:
    """Return the largest Newton decrement, or decrease in the loss, that counts as zero."""
    loss_scales = problem.loss_scales[member_indices]
    return tolerances.STATIONARY_DECREMENT * loss_scales + rounding_decrement


def _whiten_axes(
    axes: Array, gradient: Array, hessian: Array, data_precision: float
) -> tuple[tuple[Array, Array, Array], Array]:
    """Rotate and scale the columns of `axes` to unit curvature.

    `gradient` and `hessian` are the derivatives along `axes`.

    Returns:
        The new `(axes, gradient, curvatures)`, and each member's number of axes whose curvature
        was well above the rounding error.
    """
    # A distinct eigenvalue keeps the zero axes of fixed coordinates from mixing with null axes.
    sentinels = _SENTINEL_EIGENVALUE * ~axes.any(1, keepdims=True) * np.eye(axes.shape[1])
    curvatures, rotation = np.linalg.eigh(np.nan_to_num(hessian / 2 + hessian.mT / 2) + sentinels)
    axes = axes @ rotation
    gradient = np.einsum("mi,mij->mj", gradient, rotation)
    magnitudes = np.abs(curvatures)
    squared_lengths = (axes**2).sum(1)
    max_magnitude = np.maximum(magnitudes.max(1, keepdims=True), 1)
    noise_floor = np.maximum(
        _MIN_RESOLVED_CURVATURE_RATIO * max_magnitude, data_precision**2 * squared_lengths
    )
    # The axes of fixed coordinates are zero up to rounding error, which must not be scaled up.
    nonzero_mask = squared_lengths > 10 * _MIN_RESOLVED_CURVATURE_RATIO
    scales = np.maximum(magnitudes, noise_floor) ** -0.5 * nonzero_mask
    whitened = axes * scales[:, None, :], gradient * scales, curvatures * scales**2
    accurate_mask = (magnitudes > _MIN_ACCURATE_CURVATURE_RATIO * max_magnitude) & (scales > 0)
    return whitened, accurate_mask.sum(1)


def _escape_saddle(problem: Problem, point: DiagnosticPoint) -> Array:
    """Return the best position on a line of negative curvature, or else `point.position`.

    Coordinates without any curvature move too, since the loss may still decrease at a higher
    order, as a * b * c does from 0.
    """
    position = point.position.copy()
    concave_axis_mask = point.axis_curvatures < -0.5
    zero_curvature_mask = ~point.fixed_mask & ~point.whitened_axes.any(2)
    saddle_mask = concave_axis_mask.any(1) | (zero_curvature_mask.sum(1) > 1)
    saddle_indices = np.flatnonzero(saddle_mask & ~point.precision_loss_mask)
    if len(saddle_indices):
        saddle = take_leaves(point, saddle_indices)
        zero_curvature_mask = zero_curvature_mask[saddle_indices]
        axis_weights = 1.0 * concave_axis_mask[saddle_indices]
        direction = np.einsum("mij,mj->mi", saddle.whitened_axes, axis_weights)
        direction = direction + zero_curvature_mask
        trials = saddle.position[:, None] + _SADDLE_STEP_LENGTHS[:, None] * direction[:, None]
        if zero_curvature_mask.any():
            # Reflect one coordinate, so that a product of an even number takes both signs.
            first_mask = zero_curvature_mask & (zero_curvature_mask.cumsum(1) == 1)
            reflected = np.where(first_mask[:, None], 2 * saddle.position[:, None] - trials, trials)
            trials = np.hstack([trials, reflected])
        losses = problem.compute_loss_grid(saddle.member_indices, trials)
        min_decrease = _compute_max_decrement(
            problem, saddle.member_indices, saddle.rounding_decrement
        )
        improved_mask = losses.min(1) < saddle.loss - min_decrease
        best_indices = losses[improved_mask].argmin(1)
        position[saddle_indices[improved_mask]] = trials[improved_mask, best_indices]
    return position
