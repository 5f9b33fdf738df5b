"""Maxima at which the likelihood is not differentiable.

Probes along the coordinates cannot confirm such a maximum. If the set of nonsmooth points is
oblique to the axes, the loss can increase along every coordinate and still decrease along that set.
This module therefore runs the ellipsoid method, which needs only subgradients, from random initial
positions around the best point. A maximum is confirmed when several runs reproduce its loss and
none improves on it.

The nonsmooth coordinates are then fixed and have no standard error. They are undetermined if the
runs reach equal losses at distinct positions, or if they lie in a null direction of the scores.
"""

import numpy as np

from jaxml.diagnosis import probes
from jaxml.diagnosis.information import DiagnosticPoint
from jaxml.diagnosis.rule_result import RuleAction, RuleResult, create_empty_rule_result
from jaxml.objectives.interface import matvec
from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.control_flow import select_tree
from jaxml.solvers.ellipsoid import ELLIPSOID_STEP_RULE
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

MAX_ELLIPSOID_PARAMETER_COUNT = 30
"""The cost of the ellipsoid method grows as the fourth power of the number of parameters."""

_MAX_ELLIPSOID_RUNS = 8
_REQUIRED_AGREEMENT_COUNT = 2

_EQUAL_LOSS_TOLERANCE = 1e-7
"""Two runs agree if their losses differ by less than this."""

_MIN_DISTINCT_DISTANCE = 3
"""Equal maxima are distinct if they are this many widths apart."""

_MIN_FLAT_LENGTH = 8
"""A coordinate is undetermined if the loss is constant over this many standard errors."""

_FLAT_LOSS_TOLERANCE = 1e-4
_MIN_FLAT_COMPONENT = 1e-2
"""These allow for the error of a direction that is extrapolated from two runs."""

_PROBE_DISTANCES = np.array([1e-4, 1e-3, 1e-2, 1e-1])
"""The distances from a nonsmooth point at which the loss is probed, in widths."""


def diagnose_nonsmooth_point(
    problem: Problem, point: DiagnosticPoint, initial_position: Array
) -> RuleResult:
    """Fix the nonsmooth coordinates of a confirmed maximum, or restart from a better position."""
    result = create_empty_rule_result(point)
    best_point = take_leaves(point, np.arange(len(point.loss)))
    loss_scales = problem.loss_scales[point.member_indices]
    loss_tolerance = _EQUAL_LOSS_TOLERANCE * loss_scales + 1e-13 * np.abs(point.loss)
    agreement_counts = np.zeros(len(loss_tolerance), int)
    nonunique_mask = np.zeros_like(point.fixed_mask)
    widths = probes.measure_coordinate_scales(problem, point)
    displacement = np.zeros_like(point.position)
    rng = np.random.default_rng(0)
    best_point, null_projection = _remove_null_displacement(
        problem, best_point, initial_position, widths, loss_tolerance
    )
    for _ in range(_MAX_ELLIPSOID_RUNS):
        indices = np.flatnonzero(agreement_counts < _REQUIRED_AGREEMENT_COUNT)
        if not len(indices):
            break
        current = take_leaves(best_point, indices)
        options = _create_ellipsoid_options(problem, current, widths[indices], rng)
        # Project out the null directions, along which no cut would shrink the ellipsoid.
        basis = options.basis - null_projection[indices] @ options.basis
        run = run_solver(
            problem, current.member_indices, options._replace(basis=basis), ELLIPSOID_STEP_RULE
        )
        result.solution.step_count[indices] += run.step_count

        loss_decrease = current.loss - run.loss
        equal_mask = np.abs(loss_decrease) <= loss_tolerance[indices]
        better_mask = loss_decrease > loss_tolerance[indices]
        distances = np.abs(run.position - current.position)
        distinct_mask = equal_mask[:, None] & (distances > _MIN_DISTINCT_DISTANCE * widths[indices])
        displacement[indices] += (run.position - current.position) * equal_mask[:, None]
        agreement_counts[indices] = np.where(better_mask, 0, agreement_counts[indices] + equal_mask)
        nonunique_mask[indices] = ~better_mask[:, None] & (nonunique_mask[indices] | distinct_mask)

        accepted_mask = loss_decrease > loss_tolerance[indices] * tolerances.LOSS_TOLERANCE
        best_point.position[indices[accepted_mask]] = run.position[accepted_mask]
        best_point.loss[indices[accepted_mask]] = run.loss[accepted_mask]
        widths[indices[better_mask]] = probes.measure_coordinate_scales(
            problem, take_leaves(best_point, indices[better_mask])
        )

    minimum_mask, nonsmooth_mask = _probe_coordinates(problem, best_point, widths, loss_tolerance)
    if problem.term_count:
        nonunique_mask |= _find_flat_coordinates(problem, best_point, displacement)
    confirmed_mask = (
        minimum_mask & (agreement_counts >= _REQUIRED_AGREEMENT_COUNT) & nonsmooth_mask.any(1)
    )
    improved_mask = best_point.loss < point.loss - tolerances.LOSS_TOLERANCE * loss_scales
    result.newly_fixed_mask[:] = nonsmooth_mask
    result.action[:] = np.select(
        [confirmed_mask, improved_mask],
        [RuleAction.FIX_COORDINATES, RuleAction.RESTART],
        RuleAction.NEXT_RULE,
    )
    solution = result.solution
    solution.position[:] = best_point.position
    solution.nonregular_mask[:] = nonsmooth_mask
    solution.undetermined_mask[:] = (nonunique_mask | null_projection.any(2)) & nonsmooth_mask
    indices = np.flatnonzero(solution.undetermined_mask.any(1))
    solution.status[indices] = Status.NOT_IDENTIFIED
    if problem.term_count and len(indices):
        undetermined_widths = widths[indices] * solution.undetermined_mask[indices]
        solution.null_basis[indices] = _compute_score_null_basis(
            problem, take_leaves(best_point, indices), undetermined_widths
        )
    return result


def _find_flat_coordinates(problem: Problem, point: DiagnosticPoint, displacement: Array) -> Array:
    """Return a (members, size) mask of the coordinates that vary over a long segment of maxima.

    It is sought along each axis, and along `displacement`, which joins two equal maxima. A width
    may span the whole segment, so its length is measured in the standard errors of the scores.
    """
    member_indices = point.member_indices
    member_count, size = point.position.shape
    identity = np.broadcast_to(np.eye(size), (member_count, size, size))
    directions = np.hstack([identity, displacement[:, None]]) * ~point.fixed_mask[:, None]
    information = problem.compute_score_products(member_indices, point.position, directions.mT)
    loss_scales = problem.loss_scales[member_indices, None]
    lengths = np.sqrt(information.diagonal(0, 1, 2) / loss_scales)
    usable_mask = (lengths > 0) & np.isfinite(lengths)
    steps = directions / np.where(usable_mask, lengths, np.inf)[..., None]
    flat_counts = np.zeros(usable_mask.shape, int)
    for sign in probes.PROBE_SIGNS:
        flat_mask = usable_mask.copy()
        for distance in range(1, _MIN_FLAT_LENGTH + 1):
            trials = point.position[:, None] + sign * distance * steps
            changes = problem.compute_loss_grid(member_indices, trials) - point.loss[:, None]
            flat_mask &= np.abs(changes) <= _FLAT_LOSS_TOLERANCE * loss_scales
            flat_counts += flat_mask
            if not flat_mask.any():
                break
    varying_mask = np.abs(steps) * lengths[:, None, :size] > _MIN_FLAT_COMPONENT
    return (varying_mask & (flat_counts >= _MIN_FLAT_LENGTH)[..., None]).any(1)


def _remove_null_displacement(
    problem: Problem,
    point: DiagnosticPoint,
    initial_position: Array,
    widths: Array,
    loss_tolerance: Array,
) -> tuple[DiagnosticPoint, Array]:
    """Return `point` without its displacement along null directions, and the projection on them.

    The solver may drift far along a line of constant loss, where rounding error would determine the
    result of each ellipsoid run. The projection is (members, size, size).
    """
    member_indices = point.member_indices
    null_basis = np.zeros((*widths.shape, widths.shape[1]))
    if problem.term_count:
        null_basis = _compute_score_null_basis(problem, point, widths * ~point.fixed_mask)
    if not null_basis.any():
        return point, null_basis
    dual_basis = null_basis.mT / np.where(point.fixed_mask, 1, widths)[:, None] ** 2
    null_displacement = matvec(null_basis @ dual_basis, point.position - initial_position)
    projected_position = point.position - null_displacement
    projected_loss = problem.compute_loss(member_indices, projected_position)
    max_loss = point.loss + tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices]
    position, loss = select_tree(
        projected_loss < max_loss,
        (projected_position, projected_loss),
        (point.position, point.loss),
    )
    # Keep only the directions along which the loss is constant on both sides.
    for sign in probes.PROBE_SIGNS:
        trials = position[:, None] + _MIN_DISTINCT_DISTANCE * sign * null_basis.mT
        loss_changes = problem.compute_loss_grid(member_indices, trials) - loss[:, None]
        null_basis *= (np.abs(loss_changes) <= loss_tolerance[:, None])[:, None]
    return point._replace(position=position, loss=loss), null_basis @ dual_basis


def _compute_score_null_basis(problem: Problem, point: DiagnosticPoint, widths: Array) -> Array:
    """Return, as columns, the directions along which no data row's log-likelihood changes.

    A nonsmooth point has no Hessian, so this uses the outer products of the rows' scores. Only the
    coordinates with positive `widths` are considered, and only their columns can be non-zero.
    """
    basis = widths[:, None] * np.eye(widths.shape[1])
    score_products = np.nan_to_num(
        problem.compute_score_products(point.member_indices, point.position, basis)
    )
    null_basis = np.zeros_like(basis)
    for point_index, coordinate_mask in enumerate(widths > 0):
        submatrix = np.ix_(coordinate_mask, coordinate_mask)
        eigenvalues, eigenvectors = np.linalg.eigh(score_products[point_index][submatrix])
        null_mask = eigenvalues < tolerances.COLLINEARITY_TOLERANCE * eigenvalues.max()
        significant_mask = abs(eigenvectors) > tolerances.STATIONARY_DECREMENT
        null_axes = eigenvectors * null_mask * significant_mask
        null_basis[point_index][submatrix] = widths[point_index, coordinate_mask, None] * null_axes
    return null_basis


def _create_ellipsoid_options(
    problem: Problem, point: DiagnosticPoint, widths: Array, rng: np.random.Generator
) -> SolverOptions:
    """Return options that start at a random corner of a small box around `point`.

    The initial ellipsoid is large enough to contain every plausible maximum.
    """
    size = widths.shape[1]
    max_radii = np.where(problem.likelihood.layout.link_scale_mask, 2, np.inf)
    radii = np.minimum(100 * np.sqrt(size) * widths, max_radii)
    offsets = radii * rng.choice(probes.PROBE_SIGNS, size) / (8 * np.sqrt(size))
    position = point.position + offsets
    # Negate the offset of each coordinate that would leave the support.
    indices = np.flatnonzero(np.isinf(problem.compute_loss(point.member_indices, position)))
    if len(indices):
        position[indices] = point.position[indices]
        for step in np.moveaxis(offsets[indices, :, None] * np.eye(size), 1, 0):
            loss = problem.compute_loss(point.member_indices[indices], position[indices] + step)
            position[indices] += np.where(np.isfinite(loss)[:, None], step, -step)
    # Every 2 * size ** 2 steps shrink the ellipsoid by a factor of e.
    return SolverOptions(
        initial_position=position,
        fixed_mask=point.fixed_mask,
        basis=radii[:, :, None] * np.eye(size),
        max_steps=50 * size**2 + 50,
        max_stalled_steps=np.inf,
    )


def _probe_coordinates(
    problem: Problem, point: DiagnosticPoint, widths: Array, loss_tolerance: Array
) -> tuple[Array, Array]:
    """Probe both sides of each unfixed coordinate.

    Rounding error also makes the slope discontinuous. Unlike at a true nonsmooth point, the loss
    then does not increase by the integral of its slopes.

    Returns:
        A mask of the members whose loss increases consistently with its slopes in every probe, and
        a (members, size) mask of the coordinates whose change of slope the curvature does not
        explain.
    """
    size = widths.shape[1]
    point_indices, coordinate_indices = np.nonzero(~point.fixed_mask)
    unit_vectors = probes.build_signed_unit_vectors(coordinate_indices, size)
    steps = unit_vectors * widths[point_indices, coordinate_indices, None, None]
    steps = np.multiply.outer(_PROBE_DISTANCES, steps).reshape(-1, size)
    tiled_indices = np.tile(point_indices.repeat(2), len(_PROBE_DISTANCES))
    line_derivatives = problem.compute_line_derivatives(
        point.member_indices[tiled_indices], point.position[tiled_indices] + steps, steps
    )
    # Each array is (distances, coordinates, sides), and the derivatives are per whole step.
    losses, slopes, curvatures = line_derivatives.reshape(3, len(_PROBE_DISTANCES), -1, 2)

    # Between two probes, the slopes at the ends bound the increase of a convex loss.
    centre_loss = np.broadcast_to(point.loss[point_indices, None], losses[:1].shape)
    loss_increases = np.diff(losses, axis=0, prepend=centre_loss)
    min_increases = np.concatenate([np.zeros_like(slopes[:1]), slopes[:-1]]) / 2
    tolerance = loss_tolerance[point_indices, None]
    convex_mask = (
        (slopes > -_EQUAL_LOSS_TOLERANCE / 10)
        & (loss_increases > min_increases - tolerance)
        & (loss_increases < 2 * slopes + tolerance)
    )
    increasing_mask = np.ones_like(point.fixed_mask)
    increasing_mask[point_indices, coordinate_indices] = convex_mask.all((0, 2))

    slope_change = slopes[0].sum(1)
    expected_change = curvatures[0].sum(1)
    smooth_mask = np.abs(slope_change - expected_change) < expected_change / 2
    nonsmooth_mask = np.zeros_like(point.fixed_mask)
    nonsmooth_mask[point_indices, coordinate_indices] = ~smooth_mask
    return increasing_mask.all(1), nonsmooth_mask
