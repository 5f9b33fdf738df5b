"""Maxima of a piecewise linear log-likelihood, as in median or quantile regression.

Suppose that each row's loss is a *hinge* in some coordinates: two linear pieces that meet at a
breakpoint. The minimum of their sum is a *vertex*, where the breakpoints of several rows intersect.
Newton's method has no curvature to use there, so this module proceeds as follows:

1. Measure the two pieces of every row, from its tangents far to each side of the position.
2. Solve the linear programme that those pieces define.
3. Verify the solution, since the true loss may have more pieces than were measured. The slopes just
   to each side of it must prove that the loss increases in every direction.

A member that is not verified here is left to `nonsmooth_points.py`.
"""

from typing import NamedTuple

import numpy as np

from jaxml.diagnosis.probes import PROBE_SIGNS
from jaxml.objectives.inputs import concatenate_parts
from jaxml.objectives.row_sum import RowSumObjective
from jaxml.problems.problem import Problem
from jaxml.problems.row_problem import require_rows
from jaxml.problems.solution import Solution, allocate_null_basis, create_unconverged_solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array
from jaxml.solvers import hinges, tolerances
from jaxml.solvers.hinges import HingeSum
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_LONG_STEP_FACTOR = 1e3
"""A step of this many median hinge distances crosses all the breakpoints that matter."""

_SHORT_STEP_FACTOR = 1e-7
"""A step of this many median hinge distances crosses only the breakpoints at the position."""

_MAX_PROPOSAL_ROUNDS = 6
"""An outlier inflates the first estimate of that distance, which makes the first pieces inexact."""

_MIN_WEIGHT_MARGIN = 1e-6
"""How far from 0 and 1 each subgradient weight must be for the maximum to be unique."""

_ROUNDING_RTOL = 1e-14

_MAX_SLOPE_COUNT = 1 << 25
"""The largest number of row slopes that is kept in memory, for each side of the breakpoints."""


class _VertexProposal(NamedTuple):
    """A solution of the linear programme.

    Attributes:
        position: (size,).
        subgradient_weights: (rows,). The fraction of each row's change of slope that is part of the
            zero subgradient at `position`.
        median_hinge_distance: The median distance of a row from its breakpoint, in units of loss.
    """

    position: Array
    subgradient_weights: Array
    median_hinge_distance: float


def find_zero_curvature_mask(
    problem: Problem, member_indices: Array, position: Array, fixed_mask: Array
) -> Array:
    """Return a mask of the unfixed coordinates in which the loss has exactly zero curvature.

    It is all False if `diagnose_vertex` does not apply: the likelihood is known to be smooth, is
    penalised, has no separate term for each row, or has too many rows.
    """
    likelihood = problem.likelihood
    is_smooth = any(predictor.has_canonical_link for predictor in likelihood.predictors)
    slope_count = problem.term_count * fixed_mask.shape[1]
    if is_smooth or likelihood.is_penalised or not 0 < slope_count <= _MAX_SLOPE_COUNT:
        return np.zeros_like(fixed_mask)
    hessian = problem.compute_derivatives(member_indices, position).curvature
    return (hessian.diagonal(0, 1, 2) == 0) & ~fixed_mask


def diagnose_vertex(
    problem: Problem,
    member_index: int,
    position: Array,
    fixed_mask: Array,
    zero_curvature_mask: Array,
) -> Solution | None:
    """Return one member's solution if its maximum in `zero_curvature_mask` is a verified vertex.

    `position` and both masks are (size,). Return None if no vertex is verified.
    """
    basis = np.eye(len(position))[:, zero_curvature_mask]
    losses, slopes, weights = _evaluate_rows(problem, member_index, position, basis)
    # The coordinate that affects most rows, usually an intercept, moves each across its breakpoint.
    crossing_index = np.count_nonzero(slopes, axis=1).argmax()
    crossing_slopes = np.abs(slopes[crossing_index][slopes[crossing_index] != 0])
    if not len(crossing_slopes):
        return None
    crossing_direction = basis[:, crossing_index]

    proposal = _VertexProposal(position, weights, float(np.ptp(losses)) + 1)
    for _ in range(_MAX_PROPOSAL_ROUNDS):
        last_distance = proposal.median_hinge_distance
        long_step = _LONG_STEP_FACTOR * last_distance / crossing_slopes.min() * crossing_direction
        # If an outlier has inflated a scale parameter, the other rows' losses are equal to within
        # rounding. Their breakpoints must then be located from the slopes.
        required_resolution = _SHORT_STEP_FACTOR * last_distance / _LONG_STEP_FACTOR
        should_bisect = _ROUNDING_RTOL * np.median(np.abs(losses)) > required_resolution
        should_bisect &= problem.likelihood.density.predictor_count == 1
        next_proposal = _solve_hinge_programme(
            problem, member_index, proposal, basis, long_step, should_bisect
        )
        if next_proposal is None:
            return None
        magnitudes = np.abs(next_proposal.position @ basis) @ np.abs(slopes)
        magnitudes = magnitudes + np.abs(losses) * ~should_bisect
        rounding_error = _ROUNDING_RTOL * np.median(magnitudes)
        distance = max(
            next_proposal.median_hinge_distance, rounding_error, _ROUNDING_RTOL * last_distance
        )
        proposal = next_proposal._replace(median_hinge_distance=distance)
        if distance > last_distance / _LONG_STEP_FACTOR:
            break
    short_distance = max(_SHORT_STEP_FACTOR * proposal.median_hinge_distance, rounding_error)
    short_step = short_distance / crossing_slopes.mean() * crossing_direction

    # Try `position` first if its loss is as low, since a model's initial values may be exact.
    candidates = [proposal.position]
    current_loss, proposal_loss = problem.compute_loss(
        np.full(2, member_index), np.stack([position, proposal.position])
    )
    if current_loss <= proposal_loss + _ROUNDING_RTOL * np.abs(losses) @ weights:
        candidates.insert(0, position)
    for candidate in candidates:
        options = SolverOptions(candidate, fixed_mask | zero_curvature_mask)
        result = run_solver(problem, np.array([member_index]), options, needs_factor=True)
        if result.is_certified[0] and _verify_vertex(
            problem, member_index, result.position[0], basis, short_step, proposal
        ):
            smooth_mask = ~options.fixed_mask
            covariance_factor = result.covariance_factor * np.outer(smooth_mask, smooth_mask)
            solution = create_unconverged_solution(
                result.position, result.loss, covariance_factor, result.step_count
            )
            solution = allocate_null_basis(solution)
            solution.status[:] = Status.CONVERGED
            solution.nonregular_mask[:] = zero_curvature_mask
            return solution
    return None


def _evaluate_rows(
    problem: Problem, member_index: int, position: Array, basis: Array
) -> tuple[Array, Array, Array]:
    """Return the losses, slopes and weights of the rows of positive weight.

    The slopes are along the columns of `basis`, as (columns, rows).
    """
    blocks = []
    for row_sum, weights in require_rows(problem).iter_row_sums(member_index):
        terms, scores = row_sum.compute_terms_and_scores(position, basis)
        blocks.append((-terms[0], -scores, np.broadcast_to(weights, terms.shape)[0]))
    losses, slopes, weights = map(concatenate_parts, zip(*blocks, strict=True))
    selection = slice(None) if weights.all() else weights > 0
    return losses[selection], slopes[:, selection], weights[selection]


def _solve_hinge_programme(
    problem: Problem,
    member_index: int,
    last_proposal: _VertexProposal,
    basis: Array,
    long_step: Array,
    should_bisect: bool,
) -> _VertexProposal | None:
    """Minimise the loss with each row replaced by the maximum of two of its tangents.

    The tangents are taken at `long_step` to each side of `last_proposal.position`. With
    `should_bisect`, their intersections are found by bisection instead of from the losses. Return
    None if the pieces are not finite, or do not determine every column of `basis`.
    """
    position = last_proposal.position
    (left_losses, left_slopes, weights), (right_losses, right_slopes, _) = (
        _evaluate_rows(problem, member_index, position + sign * long_step, basis)
        for sign in PROBE_SIGNS
    )
    slope_jumps = right_slopes - left_slopes
    # Each row's right tangent minus its left tangent, at `position`.
    offsets = right_losses - left_losses - long_step @ basis @ (left_slopes + right_slopes)
    if should_bisect:
        step_fractions = _bisect_breakpoints(problem, member_index, position, long_step)
        offsets = -step_fractions * (long_step @ basis @ slope_jumps)
    hinge_mask = _has_slope_jump(left_slopes, right_slopes)
    if not (np.isfinite(slope_jumps.sum() + offsets.sum()) and hinge_mask.any()):
        return None
    normals = slope_jumps[:, hinge_mask] * weights[hinge_mask]
    scale = weights.mean() * last_proposal.median_hinge_distance
    whitening = _compute_whitening_matrix(normals, problem.data_precision)
    if not whitening.size:
        return None
    programme = HingeSum(
        linear_coefficients=whitening.T @ left_slopes @ weights,
        normals=whitening.T @ normals,
        offsets=(offsets * weights)[hinge_mask] / scale,
    )
    whitened_step, hinge_weights = hinges.minimise_hinge_sum(programme)
    subgradient_weights = np.zeros_like(weights)
    subgradient_weights[hinge_mask] = hinge_weights
    step = whitening @ whitened_step * scale
    return _VertexProposal(
        position=position + basis @ step,
        subgradient_weights=subgradient_weights,
        median_hinge_distance=float(np.median(np.abs(offsets + step @ slope_jumps)[hinge_mask])),
    )


def _bisect_breakpoints(
    problem: Problem, member_index: int, position: Array, long_step: Array
) -> Array:
    """Return the fraction of `long_step` at which each row's slope in its predictor jumps."""

    def bisect_block(row_sum: RowSumObjective, weights: Array) -> Array:
        inputs = row_sum.input_map.compute_inputs(position)
        predictor_step = row_sum.input_map.compute_inputs(long_step).predictors

        def compute_slopes(fractions: Array) -> Array:
            predictors = inputs.predictors + fractions * predictor_step
            return row_sum.compute_predictor_gradients(inputs._replace(predictors=predictors))

        left_slopes = compute_slopes(-1)
        right_slopes = compute_slopes(1)
        fractions = np.zeros_like(predictor_step)
        for stride in 0.5 ** np.arange(1, 54):
            slopes = compute_slopes(fractions)
            left_mask = np.abs(slopes - left_slopes) < np.abs(slopes - right_slopes)
            fractions += np.where(left_mask, stride, -stride)
        return fractions[np.broadcast_to(weights, fractions.shape) > 0]

    return np.concatenate(
        [bisect_block(*block) for block in require_rows(problem).iter_row_sums(member_index)]
    )


def _verify_vertex(
    problem: Problem,
    member_index: int,
    position: Array,
    basis: Array,
    short_step: Array,
    proposal: _VertexProposal,
) -> bool:
    """Return whether the slopes at `short_step` to each side prove that `position` is a minimum."""

    def evaluate_slopes(step: Array) -> tuple[Array, Array]:
        """Return the rows' weighted slopes at `position + step`, and the information there."""
        _, slopes, weights = _evaluate_rows(problem, member_index, position + step, basis)
        return slopes * weights, (slopes**2 * weights).sum()

    left_slopes, information = evaluate_slopes(-short_step)
    right_slopes, _ = evaluate_slopes(short_step)
    active_mask = _has_slope_jump(left_slopes, right_slopes)
    # Every active breakpoint must be convex.
    if not (short_step @ basis @ (right_slopes - left_slopes)[:, active_mask] > 0).all():
        return False
    if _is_unique_minimum(
        left_slopes, right_slopes, active_mask, proposal.subgradient_weights, problem.data_precision
    ):
        return True

    # The loss is constant between the two middle values of a median. For a single coordinate,
    # accept such an interval if it ends within one standard error on each side.
    if len(left_slopes) > 1 or not left_slopes.all():
        return False
    tolerance = tolerances.COLLINEARITY_TOLERANCE * np.abs(left_slopes).sum()
    se_step = basis[:, 0] / np.sqrt(information)
    is_minimum = left_slopes.sum() < tolerance and right_slopes.sum() > -tolerance
    return is_minimum and all(
        sign * evaluate_slopes(sign * se_step)[0].sum() > tolerance for sign in PROBE_SIGNS
    )


def _is_unique_minimum(
    left_slopes: Array,
    right_slopes: Array,
    active_mask: Array,
    subgradient_weights: Array,
    data_precision: float,
) -> bool:
    """Return whether zero is in the interior of the subdifferential.

    The breakpoints of the rows in `active_mask` must constrain every direction, and the total slope
    must vanish for some strictly convex combination of each such row's two slopes.
    `subgradient_weights` is an estimate of that combination.
    """
    slope_jumps = (right_slopes - left_slopes)[:, active_mask]
    weights = subgradient_weights[active_mask]
    whitening = _compute_whitening_matrix(slope_jumps, data_precision)
    if not whitening.size:
        return False
    normals = whitening.T @ slope_jumps
    subgradient = whitening.T @ left_slopes.sum(1) + normals @ weights
    weights = weights - subgradient @ normals
    return bool(np.abs(weights - 0.5).max() < 0.5 - _MIN_WEIGHT_MARGIN)


def _has_slope_jump(left_slopes: Array, right_slopes: Array) -> Array:
    tolerance = tolerances.LOSS_TOLERANCE * np.abs(left_slopes + right_slopes)
    return (np.abs(right_slopes - left_slopes) > tolerance).any(0)


def _compute_whitening_matrix(normals: Array, data_precision: float) -> Array:
    """Return W such that `W.T @ normals` has orthonormal rows.

    It is empty if the rows of `normals` are linearly dependent to within `data_precision`.
    """
    norms = np.linalg.norm(normals, axis=1)
    if not (norms > 0).all() or len(normals.T) < len(normals):
        return np.zeros(0)
    triangular_factor: Array = np.linalg.qr(normals.T / norms, "r")
    min_singular_value = np.linalg.svd(triangular_factor, compute_uv=False)[-1]
    if not min_singular_value > max(tolerances.STATIONARY_DECREMENT, 10 * data_precision):
        return np.zeros(0)
    return np.linalg.inv(triangular_factor) / norms[:, None]
