"""Local approximations of the loss at a position, and the steps that minimise them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxml.objectives.interface import Objective, create_identity_like, matvec
from jaxml.runtime.arrays import Array, get_namespace
from jaxml.solvers import linalg, tolerances
from jaxml.solvers.control_flow import run_while_loop
from jaxml.solvers.preconditioner import CoefficientBlock, Preconditioner

_MAX_HIDDEN_DECREMENT = 1e-4
"""The most that an inexact solve near the minimum may miss of the Newton decrement."""

MAX_STEP_TO_RADIUS_RATIO = 1.2
"""The factor by which a step may exceed the trust radius. Matching it exactly gains nothing."""

_MAX_DAMPING_ITERATIONS = 12
"""Moré's iteration seldom needs more than 3. After this many, the step rule truncates the step."""


class Iterate(NamedTuple):
    """The loss and its derivatives at one position.

    Attributes:
        position: In the solver's coordinates; see `LinearApproximation.to_full_position`.
        loss: The loss at `position`.
        gradient: The gradient, with 0 in fixed coordinates.
        hessian_diagonal: The absolute value of the Hessian's diagonal.
        hessian: The Hessian. It has 0 columns, like `covariance_factor`, if it is not formed.
        covariance_factor: A matrix F such that `F @ F.T` is the inverse Hessian.
        pivots: The curvature in each coordinate after eliminating the coordinates before it. All
            are positive at a strict minimum.
        newton_step: The full Newton step.
        decrement: The Newton decrement: the squared length of `newton_step` in standard errors.
    """

    position: Array
    loss: Array
    gradient: Array
    hessian_diagonal: Array
    hessian: Array
    covariance_factor: Array
    pivots: Array
    newton_step: Array
    decrement: Array


@dataclass(frozen=True)
class LinearApproximation:
    """Evaluates the loss and gradient only. It is also the base of the other approximations.

    Attributes:
        objective: The loss.
        fixed_mask: The solver's coordinates that do not move.
        origin: The full position at which the solver's coordinates are 0, if there is a `basis`.
        basis: If given, `objective` is evaluated at `origin + basis @ position`.
    """

    objective: Objective
    fixed_mask: Array
    origin: Array
    basis: Array | None

    def evaluate_iterate(self, position: Array) -> Iterate:
        loss, gradient, _ = self.objective.evaluate_gradient(self.to_full_position(position))
        if self.basis is not None:
            gradient = matvec(self.basis.mT, gradient)
        gradient = self.mask_fixed_entries(gradient)
        zeros = get_namespace(position).zeros_like(position)
        empty_matrix = zeros[..., None][..., :0]
        return Iterate(
            position=position,
            loss=loss,
            gradient=gradient,
            hessian_diagonal=zeros,
            hessian=empty_matrix,
            covariance_factor=empty_matrix,
            pivots=zeros,
            newton_step=zeros,
            decrement=loss + np.inf,
        )

    def is_well_posed(self, iterate: Iterate) -> Array:
        """Return False for each member: an iterate cannot be certified without its curvature."""
        return get_namespace(iterate.loss).zeros_like(iterate.loss, bool)

    def to_full_position(self, position: Array) -> Array:
        """Convert from the solver's coordinates to the unconstrained parameter vector."""
        return position if self.basis is None else self.origin + matvec(self.basis, position)

    def mask_fixed_entries(self, vector: Array) -> Array:
        """Return `vector` with 0 in the coordinates of `fixed_mask`."""
        xp = get_namespace(vector)
        if xp is np and not self.fixed_mask.any():
            return vector
        return xp.where(self.fixed_mask, 0, vector)


class QuadraticApproximation(LinearApproximation, ABC):
    """An approximation whose iterates have curvature, as a trust-region step rule requires."""

    @abstractmethod
    def compute_trust_region_step(self, iterate: Iterate, metric: Array, radius: Array) -> Array:
        """Return a step from `iterate` for a trust region of `radius` in the diagonal `metric`.

        The step may be longer than `radius`, in which case the caller truncates it.
        """

    @abstractmethod
    def predict_loss_decrease(self, iterate: Iterate, step: Array) -> Array:
        """Return the decrease in the loss that the quadratic model predicts for `step`."""


@dataclass(frozen=True)
class DenseApproximation(QuadraticApproximation):
    """Forms and factorises the Hessian.

    Attributes:
        should_decouple: Passed to `linalg.factorise_inverse`. Far from its maximum, a regression's
            loss is convex in the coefficients but not jointly with a scale parameter, so it is best
            to decouple the two. A nonlinear curve fit does better without decoupling.
        should_unroll: Passed to `linalg.factorise_inverse`.
    """

    should_decouple: bool
    should_unroll: bool = False

    def evaluate_iterate(self, position: Array) -> Iterate:
        xp = get_namespace(position)
        fixed_mask = self.fixed_mask
        loss, gradient, hessian = self.objective.evaluate_derivatives(
            self.to_full_position(position), self.basis
        )
        if xp is not np or fixed_mask.any():
            gradient = self.mask_fixed_entries(gradient)
            fixed_entry_mask = fixed_mask[..., None] | fixed_mask[..., None, :]
            hessian = xp.where(fixed_entry_mask, create_identity_like(position), hessian)
        covariance_factor, pivots = self._factorise_inverse(hessian)
        whitened_gradient = matvec(covariance_factor.mT, gradient)
        return Iterate(
            position=position,
            loss=loss,
            gradient=gradient,
            hessian_diagonal=abs(linalg.get_diagonal(hessian)),
            hessian=hessian,
            covariance_factor=covariance_factor,
            pivots=pivots,
            newton_step=-matvec(covariance_factor, whitened_gradient),
            decrement=compute_dot_product(whitened_gradient),
        )

    def compute_trust_region_step(self, iterate: Iterate, metric: Array, radius: Array) -> Array:
        """Damp the Hessian by a multiple of `metric` until the step's length is about `radius`."""
        xp = get_namespace(metric)

        def solve_damped_system(state: tuple[Array, ...]) -> tuple[Array, ...]:
            damping, _, iteration_count = state
            shift = (damping[..., None] * metric)[..., None] * create_identity_like(metric)
            factor, _ = self._factorise_inverse(iterate.hessian + shift)
            step = -matvec(factor, matvec(factor.mT, iterate.gradient))
            length = compute_metric_norm(step, metric)
            # Newton's method on 1 / length, which is nearly linear in the damping (Moré, 1978).
            damping_increase = (length / radius - 1) / compute_dot_product(
                matvec(factor.mT, metric * step / length[..., None])
            )
            return damping + xp.fmax(damping_increase, damping), step, iteration_count + 1

        def needs_more_damping(state: tuple[Array, ...]) -> Array:
            _, step, iteration_count = state
            is_short_enough = compute_metric_norm(step, metric) <= MAX_STEP_TO_RADIUS_RATIO * radius
            return ~is_short_enough & (iteration_count < _MAX_DAMPING_ITERATIONS)

        min_damping = 100 * float(np.finfo(metric.dtype).eps) + xp.zeros_like(radius)
        initial_state = (min_damping, iterate.newton_step, 0)
        return run_while_loop(needs_more_damping, solve_damped_system, initial_state)[1]

    def predict_loss_decrease(self, iterate: Iterate, step: Array) -> Array:
        return -compute_dot_product(step, iterate.gradient + matvec(iterate.hessian, step) / 2)

    def is_well_posed(self, iterate: Iterate) -> Array:
        """Return whether the Hessian's conditioning allows accurate variances and estimates."""
        inflation = compute_variance_inflation(iterate)
        eps = float(np.finfo(iterate.loss.dtype).eps)
        # The gradient's rounding error is amplified too. That is significant for an estimate that
        # is much smaller than its standard error.
        inaccurate_mask = (inflation > 1e4) & (
            eps * inflation**2 > 100 * iterate.hessian_diagonal * iterate.position**2
        )
        max_inflation = tolerances.get_max_variance_inflation(iterate.loss.dtype)
        return ((inflation < max_inflation) & ~inaccurate_mask).all(-1)

    def _factorise_inverse(self, matrix: Array) -> tuple[Array, Array]:
        return linalg.factorise_inverse(matrix, self.should_decouple, self.should_unroll)


@dataclass(frozen=True)
class MatrixFreeApproximation(QuadraticApproximation):
    """Uses conjugate gradients on Hessian-vector products, for many parameters. Host only.

    Attributes:
        total_weight: The sum of the row weights.
        is_positive_definite: Whether a ridge penalty guarantees that the Hessian is not singular.
        coefficient_blocks: The coefficients of each linear predictor.
    """

    total_weight: Array
    is_positive_definite: bool
    coefficient_blocks: tuple[CoefficientBlock, ...]

    def evaluate_iterate(self, position: Array) -> Iterate:
        iterate = super().evaluate_iterate(position)
        gradient = iterate.gradient
        preconditioner = self.create_preconditioner(position)
        diagonal = preconditioner.diagonal
        estimated_decrement = compute_dot_product(gradient, preconditioner.apply(gradient))
        # The forcing sequence of inexact Newton: solve more accurately closer to the minimum.
        forcing_tolerance = np.maximum((estimated_decrement / self.total_weight) ** 0.25, 0.02)
        # But no more accurately than is needed to reach the target decrement.
        target_decrement = tolerances.compute_target_decrement(self.total_weight, position.dtype)
        sufficient_tolerance = (target_decrement / estimated_decrement) ** 0.5 / 10
        tolerance = np.fmin(np.maximum(forcing_tolerance, sufficient_tolerance), 0.3)
        # A residual that is small to the preconditioner may hide a decrease up to the condition
        # number times larger, as nearly collinear columns of a large scale do.
        condition_number = diagonal.max(-1) / np.minimum(diagonal.min(-1), 1)
        safe_tolerance = (_MAX_HIDDEN_DECREMENT / (condition_number * estimated_decrement)) ** 0.5
        is_near_minimum = estimated_decrement < _MAX_HIDDEN_DECREMENT
        tolerance = np.where(is_near_minimum, np.fmin(tolerance, safe_tolerance), tolerance)
        step, is_solved = self.solve_hessian_system(position, -gradient, preconditioner, tolerance)
        return iterate._replace(
            hessian_diagonal=diagonal,
            pivots=np.where(is_solved[..., None], 1, -1) * diagonal,
            newton_step=step,
            decrement=-compute_dot_product(gradient, step),
        )

    def compute_trust_region_step(self, iterate: Iterate, metric: Array, radius: Array) -> Array:
        return iterate.newton_step

    def predict_loss_decrease(self, iterate: Iterate, step: Array) -> Array:
        """Return the predicted decrease for a `step` that is a multiple of the Newton step."""
        linear_decrease = -compute_dot_product(iterate.gradient, step)
        return linear_decrease * (1 - linear_decrease / iterate.decrement / 2)

    def is_well_posed(self, iterate: Iterate) -> Array:
        """Return whether a system with a random right-hand side has a moderate solution.

        That vector has a component in every direction, so any null direction makes the solve fail.
        """
        if self.is_positive_definite:
            return np.isfinite(iterate.loss)
        diagonal = iterate.hessian_diagonal
        dtype = iterate.loss.dtype
        noise = np.random.default_rng(0).normal(size=iterate.position.shape[-1])
        rhs = self.mask_fixed_entries(noise * np.sqrt(diagonal)).astype(dtype)
        preconditioner = self.create_preconditioner(iterate.position)
        solution, is_solved = self.solve_hessian_system(iterate.position, rhs, preconditioner, 1e-6)
        # Rounding error hides a null direction sooner in these products than in a factorisation.
        max_norm = tolerances.get_max_variance_inflation(dtype) ** 0.7
        return is_solved & (compute_metric_norm(solution, diagonal) < max_norm)

    def create_preconditioner(self, position: Array) -> Preconditioner:
        estimate = self.objective.estimate_hessian_diagonal(position)
        return Preconditioner(estimate, self.coefficient_blocks, self.fixed_mask)

    def solve_hessian_system(
        self, position: Array, rhs: Array, preconditioner: Preconditioner, tolerance: Array
    ) -> tuple[Array, Array]:
        """Solve `hessian @ x = rhs` at `position`.

        Returns:
            `x`, and whether the relative `tolerance` was reached.
        """
        hessian_matvec = self.objective.create_hessian_matvec(position)
        return linalg.solve_conjugate_gradient(
            lambda direction: self.mask_fixed_entries(hessian_matvec(direction)),
            rhs,
            lambda residual: self.mask_fixed_entries(preconditioner.apply(residual)),
            tolerance,
        )


def compute_variance_inflation(iterate: Iterate) -> Array:
    """Return the factor by which correlation with the others raises each coordinate's variance."""
    return iterate.hessian_diagonal * compute_dot_product(iterate.covariance_factor)


def compute_dot_product(left: Array, right: Array | None = None) -> Array:
    """Return the dot product over the last axis. `right` defaults to `left`."""
    right = left if right is None else right
    return np.vecdot(left, right) if get_namespace(left, right) is np else (left * right).sum(-1)


def compute_metric_norm(step: Array, metric: Array) -> Array:
    """Return `sqrt(sum(metric * step**2))` over the last axis."""
    return get_namespace(step, metric).sqrt(compute_dot_product(metric * step, step))
