"""The profile likelihood of a function of the parameters.

The solver minimises the loss plus a quadratic penalty on the distance of the function from a target
(an augmented Lagrangian). Each minimiser is exactly a point of the profile, and the derivative of
the penalty there gives the derivative of the profile.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxml.inference import boundary_directions, identification
from jaxml.inference.fit_state import FitState
from jaxml.inference.profile_search import LOSS_DECREASE_TOLERANCE, ProfilePoints, find_upper_limits
from jaxml.inference.quantity import DerivedQuantity
from jaxml.objectives.interface import Derivatives, Objective, matvec
from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions

_MAX_SOLVER_STEPS = 200
_PENALTY_SCALE_IN_SE = 0.2
"""The scale of the penalty. A smaller one makes the objective ill-conditioned along a curve."""

_DIFFERENCE_STEP_IN_SE = 1e-6
"""The finite-difference step over which the function's gradient gives its curvature."""

_MIN_FLAT_DISTANCE_IN_SE = 1e3
"""Closer to the estimate than this, a flat profile is not extrapolated to an infinite limit."""

_MAX_DRIFT = 10.0
"""Beyond this displacement of a log or a logit the gradient may vanish, so the solver restarts."""

_CHUNK_ELEMENT_COUNT = 1 << 20


@dataclasses.dataclass(frozen=True)
class _QuadraticPenalty(Objective):
    """Half the square of (output - `target`) / `scale`.

    Hessian products assume that each direction is about one standard error long.
    """

    quantity: DerivedQuantity
    output_indices: Array
    target: Array
    scale: Array

    def select_members(self, indices: Any) -> "_QuadraticPenalty":
        return _QuadraticPenalty(
            self.quantity, *take_leaves((self.output_indices, self.target, self.scale), indices)
        )

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        centre = position[..., None, :]
        shifted_points = centre + _DIFFERENCE_STEP_IN_SE * directions
        points = np.concatenate([centre, shifted_points], axis=-2, dtype=float)
        output_indices = np.repeat(self.output_indices, points.shape[-2])
        values, gradients = self.quantity.evaluate_with_gradients(
            output_indices, points.reshape(len(output_indices), -1)
        )
        residual = (values.reshape(points.shape[:-1])[..., 0] - self.target) / self.scale
        gradients = gradients.reshape(points.shape) / np.asarray(self.scale)[..., None, None]
        gradient = gradients[..., :1, :]
        second_derivatives = (gradients[..., 1:, :] - gradient) / _DIFFERENCE_STEP_IN_SE
        gauss_newton_products = directions @ gradient.mT * gradient
        products = gauss_newton_products + residual[..., None, None] * second_derivatives
        return Derivatives(residual**2 / 2, residual[..., None] * gradient[..., 0, :], products)


class _FunctionPath(NamedTuple):
    """The path of the refits, with one entry for each confidence limit.

    A signed value is the output times `sign`, so the limit is always above the estimate.

    Attributes:
        member_indices: The index of each output's member within its problem.
        signed_estimate: The signed value at the estimate.
        se: The standard error of the estimate.
        minimum_loss: The loss at the estimate.
        basis: The directions in which the parameters move.
        fixed_mask: The redundant columns of `basis`.
        drift_scales: The unit of `_MAX_DRIFT` for each coordinate; infinite where it is unlimited.
        initial_position: The estimate, moved inside the range of every parameter.
        position: The last point found on the profile.
        signed_value: The signed value at `position`.
        profile_derivative: The derivative of the profile loss in the signed value, at `position`.
        local_se: The standard error that the output would have if `position` were the estimate.
    """

    output_indices: Array
    member_indices: Array
    sign: Array
    signed_estimate: Array
    se: Array
    minimum_loss: Array
    basis: Array
    fixed_mask: Array
    drift_scales: Array
    initial_position: Array
    position: Array
    signed_value: Array
    profile_derivative: Array
    local_se: Array


@dataclasses.dataclass(frozen=True)
class _FunctionProfile:
    """A `Profile` whose values are the signed values of `path`, which it updates in place."""

    problem: Problem
    quantity: DerivedQuantity
    path: _FunctionPath
    z: float

    max_refit_count: ClassVar[int] = 100
    # Near a pole the steps must grow faster than a persistent cap would allow.
    step_cap_growth: ClassVar[float] = np.inf

    def find_points(self, limit_indices: Array, target_values: Array) -> ProfilePoints:
        path = take_leaves(self.path, limit_indices)
        step_size = target_values - path.signed_value
        trial, loss_increase, converged_mask = _refit_near_value(
            self.problem, self.quantity, path, target_values
        )
        accepted_mask = converged_mask & (loss_increase < (2 * self.z + 1) ** 2 / 2)
        assign_leaves(self.path, limit_indices[accepted_mask], take_leaves(trial, accepted_mask))
        # A step far below the scale of the penalty poses the same problem if it is shortened.
        retry_mask = np.abs(step_size) > 1e-3 * _compute_penalty_scale(path)
        retry_mask &= ~(loss_increase < -LOSS_DECREASE_TOLERANCE)
        return ProfilePoints(
            value=trial.signed_value,
            loss_increase=np.select([accepted_mask, retry_mask], [loss_increase, np.inf], np.nan),
            derivative=trial.profile_derivative,
            next_start_value=self.path.signed_value[limit_indices],
            range_end=_detect_range_end(path, trial, step_size),
        )


def compute_quantity_profile_limits(state: FitState, quantity: DerivedQuantity, z: float) -> Array:
    """Return the values at which the profile log-likelihood falls by z^2 / 2, as (2, outputs).

    A limit is infinite if the log-likelihood never falls that far, and NaN if the search fails.
    """
    state.check_supports_inference("a profile")
    state.check_not_restricted("a profile")
    limits = np.full((2, len(quantity.se)), np.nan)
    if (zero_se_mask := quantity.se == 0).any():
        constant_mask = zero_se_mask & (np.ptp(quantity.compute_wald_limits(z), axis=0) == 0)
        limits[:, constant_mask] = quantity.estimate[constant_mask]
    interior_position, scales = boundary_directions.find_interior_point(state, min(z**2, 1) / 4)
    basis, redundant_mask, supported_mask = _build_search_basis(state, scales)
    default_drift_scales = np.where(state.spec.layout.link_scale_mask, 1, np.inf)
    drift_scales = np.where(scales > 0, scales, default_drift_scales)
    # A profile needs no standard error, only a scale for its first step.
    irregular_member_mask = scales.any(1) | state.nonregular_mask
    substitute_se_mask = irregular_member_mask[quantity.member_indices] & np.isnan(quantity.se)
    search_mask = ((quantity.se > 0) | substitute_se_mask) & ~np.isnan(quantity.estimate)
    for partition, problem in state.iter_problems():
        local_indices = np.full(len(supported_mask), -1)
        local_indices[partition.member_indices] = problem.member_indices
        member_mask = supported_mask & (local_indices >= 0)
        pending_indices = np.flatnonzero(search_mask & member_mask[quantity.member_indices])
        chunk_size = max(1, _CHUNK_ELEMENT_COUNT // basis[0].size)
        for start_index in range(0, len(pending_indices), chunk_size):
            output_indices = np.repeat(pending_indices[start_index : start_index + chunk_size], 2)
            member_indices = quantity.member_indices[output_indices]
            side_indices = np.arange(len(output_indices)) % 2
            sign = 2 * side_indices - 1
            signed_estimate, se = _compute_initial_values_and_se(
                quantity, output_indices, interior_position[member_indices], basis[member_indices]
            )
            signed_estimate *= sign
            path = _FunctionPath(
                output_indices=output_indices,
                member_indices=local_indices[member_indices],
                sign=sign,
                signed_estimate=signed_estimate,
                se=se,
                minimum_loss=state.solution.loss[member_indices],
                basis=basis[member_indices],
                fixed_mask=redundant_mask[member_indices],
                drift_scales=drift_scales[member_indices],
                initial_position=interior_position[member_indices],
                position=interior_position[member_indices],
                signed_value=signed_estimate,
                profile_derivative=np.zeros(len(output_indices)),
                local_se=se,
            )
            limits[side_indices, output_indices] = sign * _find_signed_limits(
                problem, quantity, path, z
            )
    # Beyond a pole the function returns from the opposite infinity, as a ratio does.
    if np.isinf(limits).any():
        pole_mask = np.isinf(limits).any(0) & np.isinf(quantity.compute_wald_limits(z)).all(0)
        limits[:, pole_mask] = [[-np.inf], [np.inf]]
    return limits


def _build_search_basis(state: FitState, coordinate_scales: Array) -> tuple[Array, Array, Array]:
    """Build, for each member, a basis whose columns are about one standard error long.

    It includes the directions of `coordinate_scales`, so a parameter may leave its boundary.

    Returns:
        The basis as (members, p, p); the mask of its redundant columns; and the mask of members
        with a finite loss whose basis spans every coordinate that has no standard error.
    """
    factor, irregular_mask = identification.mask_covariance_factor(state, state.covariance_factor)
    axis_directions = coordinate_scales[..., None] * np.eye(coordinate_scales.shape[1])
    directions = np.concatenate([factor, axis_directions], axis=2)
    row_norms = np.linalg.norm(directions, axis=2, keepdims=True)
    normalised_directions = directions / np.where(row_norms > 0, row_norms, 1)
    singular_vectors, singular_values, _ = np.linalg.svd(normalised_directions, full_matrices=False)
    basis = row_norms * singular_vectors * singular_values[:, None]
    unspanned_mask = irregular_mask & (coordinate_scales == 0)
    supported_mask = ~unspanned_mask.any(1) & np.isfinite(state.solution.loss)
    return basis, singular_values < 1e-11, supported_mask


def _compute_initial_values_and_se(
    quantity: DerivedQuantity, output_indices: Array, interior_position: Array, basis: Array
) -> tuple[Array, Array]:
    """Return the estimates and standard errors of the outputs.

    An estimate that is infinite, or a standard error that is NaN, because of a boundary is replaced
    by its value at `interior_position`.
    """
    values = quantity.estimate[output_indices]
    se = quantity.se[output_indices]
    if len(indices := np.flatnonzero(np.isnan(se))):
        interior_values, gradient = quantity.evaluate_with_gradients(
            output_indices[indices], interior_position[indices]
        )
        se[indices] = np.linalg.norm(matvec(basis[indices].mT, gradient), axis=1)
        values[indices] = np.where(np.isinf(values[indices]), interior_values, values[indices])
    return values, se


def _find_signed_limits(
    problem: Problem, quantity: DerivedQuantity, path: _FunctionPath, z: float
) -> Array:
    """Return the signed limits, which are infinite where the signed estimate is."""
    infinite_mask = path.sign * quantity.estimate[path.output_indices] == np.inf
    limits = np.where(infinite_mask, np.inf, np.nan)
    search_mask = ~infinite_mask & (path.se > 0)
    # Indexing copies the fields, so the updates in place reach no shared array.
    path = take_leaves(path, search_mask)
    limits[search_mask] = find_upper_limits(
        _FunctionProfile(problem, quantity, path, z),
        z,
        estimate=path.signed_estimate,
        first_step=z * path.se,
        min_flat_distance=_MIN_FLAT_DISTANCE_IN_SE * path.se,
        # A limit can be many orders of magnitude below `se`, so no bracket width is negligible.
        value_tolerance=np.zeros_like(path.se),
    )
    return limits


def _detect_range_end(path: _FunctionPath, trial: _FunctionPath, step_size: Array) -> Array:
    """Return the signed value where it cannot increase, as for a square at 0, and NaN elsewhere."""
    value = trial.signed_value
    stalled_mask = np.abs(value - path.signed_value) < 1e-5 * step_size
    stalled_mask &= trial.local_se < 1e-3 * path.se
    stationary_mask = trial.local_se < 1e-10 * np.abs(value)
    end_value = np.where(value - path.signed_estimate < 1e-6 * path.se, path.signed_estimate, value)
    return np.where(stalled_mask | stationary_mask, end_value, np.nan)


def _refit_near_value(
    problem: Problem, quantity: DerivedQuantity, path: _FunctionPath, signed_value: Array
) -> tuple[_FunctionPath, Array, Array]:
    """Find a point of the profile near `signed_value`, starting from `path.position`.

    Returns:
        The path at that point, its loss minus `minimum_loss`, and whether the solver converged.
    """
    scale = _compute_penalty_scale(path)
    target = signed_value + path.profile_derivative * scale**2
    penalty = _QuadraticPenalty(quantity, path.output_indices, path.sign * target, scale)
    drift = np.abs(path.position - path.initial_position)
    restart_mask = (drift > _MAX_DRIFT * path.drift_scales).any(1)
    options = SolverOptions(
        np.where(restart_mask[:, None], path.initial_position, path.position),
        path.fixed_mask,
        basis=path.basis,
        max_steps=_MAX_SOLVER_STEPS,
    )
    result = run_solver(
        problem, path.member_indices, options, create_extra_term=penalty.select_members
    )
    value, gradient = quantity.evaluate_with_gradients(
        path.output_indices, result.position.astype(float)
    )
    reached_value = path.sign * value
    residual = (target - reached_value) / scale
    trial = path._replace(
        position=result.position,
        signed_value=reached_value,
        profile_derivative=residual / scale,
        local_se=np.linalg.norm(matvec(path.basis.mT, gradient), axis=1),
    )
    converged_mask = result.is_convex & (result.decrement <= tolerances.STATIONARY_DECREMENT)
    return trial, result.loss - residual**2 / 2 - path.minimum_loss, converged_mask


def _compute_penalty_scale(path: _FunctionPath) -> Array:
    """Return the scale of the penalty: a fraction of `local_se`, capped by the distance covered.

    Near a pole `local_se` grows faster than the distance from the estimate, and a penalty with that
    scale would be too weak to move the solution.
    """
    distance = path.signed_value - path.signed_estimate
    return _PENALTY_SCALE_IN_SE * np.minimum(path.local_se, 3 * np.maximum(distance, path.se))
