"""The conditional modes of the effects, by Newton's method.

Unless the mode is known to be unique, the iteration starts from zero, so that the likelihood
depends only on the parameters and not on earlier evaluations.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxml.mixed.marginal import kernels
from jaxml.mixed.marginal.blocks import RowBlock
from jaxml.mixed.marginal.information import FactorisedInformation
from jaxml.mixed.marginal.kernels import RowInputs
from jaxml.mixed.marginal.space import multiply_matrix_vector, transpose_matrices
from jaxml.runtime.arrays import Array

_MAX_EVALUATION_COUNT = 200

ALTERNATIVE_INITIAL_EFFECTS = 1.0, -1.0, 3.0, -3.0
"""Initial values to try other than zero, in standard deviations of the effects."""

_DECREMENT_TOLERANCE = 1e-22
"""The Newton decrement below which the iteration has converged."""

_FULL_STEP_DECREMENT = 1e-7
"""The Newton decrement below which a full step must decrease the loss, up to rounding error."""

_MIN_STEP_SIZE = 1e-13
"""The smallest step that is taken, in standard deviations of the effects."""

_MAX_EXTRAPOLATED_INPUT_CHANGE = 3.0
"""The change in a row's inputs above which an extrapolated mode may be a worse start than zero."""


class ModeProblem(NamedTuple):
    """A row block at fixed parameters, whose loss is a function of the integration variables.

    Attributes:
        row_block: The rows and their effect space.
        base_inputs: The rows' inputs with every effect at 0.
        loadings: The derivative of each shifted input with respect to each slot, shaped (inputs,
            slots, rows). The shifted inputs are the leading ones.
    """

    row_block: RowBlock
    base_inputs: RowInputs
    loadings: Array

    def compute_inputs(self, values: Array) -> RowInputs:
        """Return the inputs at the integration variables `values`, (size,) or (nodes, size)."""
        return self.compute_inputs_from_slots(self.row_block.space.gather_slots(values))

    def compute_inputs_from_slots(self, slot_values: Array) -> RowInputs:
        """Return the inputs at `slot_values`, shaped (..., slots, rows)."""
        return self.base_inputs._replace(
            per_row=add_input_shifts(
                self.base_inputs.per_row, multiply_matrix_vector(self.loadings, slot_values)
            )
        )

    def compute_vjp(self, input_gradients: Array) -> Array:
        """Map gradients in the inputs, (..., inputs, rows), to gradients in the variables."""
        shift_gradients = input_gradients[..., : len(self.loadings), :]
        return self.row_block.space.scatter_slots(
            multiply_matrix_vector(transpose_matrices(self.loadings), shift_gradients)
        )

    def evaluate_row_derivatives(self, values: Array) -> list[Array]:
        """Return the row losses, and their gradients and Hessians in the shifted inputs."""
        return self.row_block.evaluate_kernel(
            kernels.evaluate_to_second_order, len(self.loadings), self.compute_inputs(values)
        )


class ConditionalMode(NamedTuple):
    """The solution of a `ModeProblem`.

    Attributes:
        mode_problem: The problem that was solved.
        values: The integration variables at the mode.
        loss: The row losses plus the effects' prior loss at `values`; NaN if no mode was found.
        information: H at `values`.
        remaining_step: The next Newton step, which is too small to change the loss.
        row_curvatures: The Hessian of each row's loss in the shifted inputs.
    """

    mode_problem: ModeProblem
    values: Array
    loss: float
    information: FactorisedInformation
    remaining_step: Array
    row_curvatures: Array


@dataclass
class ModeContinuation:
    """A warm start that extrapolates linearly from the last recorded mode, if modes are unique."""

    last_linearisation: tuple[Array, ...] = ()

    def record_mode(self, position: Array, mode: ConditionalMode, mode_jacobian: Array) -> None:
        """Record `mode` and its derivative in `position`, shaped (coordinates, size)."""
        if mode.mode_problem.row_block.conditional_model.is_convex:
            self.last_linearisation = (
                position.copy(),
                mode.values,
                mode_jacobian,
                mode.mode_problem.compute_inputs(mode.values).per_row,
            )

    def extrapolate_mode(self, mode_problem: ModeProblem, position: Array) -> Array:
        """Return the predicted mode at `position`, or 0 if there is no reliable prediction."""
        if not self.last_linearisation:
            return 0.0
        last_position, last_values, mode_jacobian, last_inputs = self.last_linearisation
        values = last_values + (position - last_position) @ mode_jacobian
        input_change = np.abs(mode_problem.compute_inputs(values).per_row - last_inputs).max()
        return values if input_change < _MAX_EXTRAPOLATED_INPUT_CHANGE else 0.0


def build_mode_problem(row_block: RowBlock, position: Array, scales: Array) -> ModeProblem:
    """Build the problem at `position`. `scales` maps standard normals to effects."""
    return ModeProblem(
        row_block, row_block.compute_base_inputs(position), row_block.compute_loadings(scales, 1)
    )


def find_conditional_mode(
    mode_problem: ModeProblem, initial_values: Array = 0.0
) -> ConditionalMode:
    """Run Newton's method, with separate backtracking for each independent component."""
    row_block = mode_problem.row_block
    loadings = mode_problem.loadings
    row_components, value_components = row_block.independent_components
    # The coefficients that REML appends to the effects have a flat prior.
    prior_mask = np.arange(row_block.space.size) < row_block.effect_space.size

    def evaluate_components(values: Array) -> tuple[Array, Array, Array]:
        row_losses, input_gradients, curvatures = mode_problem.evaluate_row_derivatives(values)
        losses = (
            row_components.sum_by_level(row_losses)
            + value_components.sum_by_level(prior_mask * values**2) / 2
        )
        return losses, mode_problem.compute_vjp(input_gradients) + prior_mask * values, curvatures

    values = np.full(row_block.space.size, initial_values)
    losses, gradient, curvatures = evaluate_components(values)
    # If the support depends on the effects, a component may need a different initial value.
    for alternative in ALTERNATIVE_INITIAL_EFFECTS:
        if not (infeasible_mask := ~np.isfinite(losses)).any():
            break
        values = np.where(value_components.broadcast_to_units(infeasible_mask), alternative, values)
        losses, gradient, curvatures = evaluate_components(values)
    previous_decrement = np.inf
    evaluation_count = 0
    factorised_curvatures = np.zeros(0)
    while True:
        # With a Gaussian response the curvatures are constant, so H is factorised only once.
        if not np.array_equal(curvatures, factorised_curvatures):
            information = row_block.factorise_information(loadings, curvatures)
            factorised_curvatures = curvatures
        step = -information.solve_system(gradient)
        decrements = -value_components.sum_by_level(step * gradient)
        max_decrement = decrements.max()
        is_stalled = previous_decrement / 4 < max_decrement < _FULL_STEP_DECREMENT
        if (
            max_decrement < _DECREMENT_TOLERANCE
            or is_stalled
            or np.abs(step).max() < _MIN_STEP_SIZE
        ):
            return ConditionalMode(
                mode_problem, values, losses.sum(), information, step, factorised_curvatures
            )
        if (
            not np.isfinite(max_decrement + losses.sum())
            or evaluation_count > _MAX_EVALUATION_COUNT
        ):
            return ConditionalMode(
                mode_problem, values, np.nan, information, step, factorised_curvatures
            )
        step_fractions = np.ones_like(losses)
        previous_losses = losses
        previous_decrement = max_decrement
        while (evaluation_count := evaluation_count + 1) <= _MAX_EVALUATION_COUNT:
            losses, gradient, curvatures = evaluate_components(
                values + value_components.broadcast_to_units(step_fractions) * step
            )
            accepted_mask = (losses < previous_losses) | (
                (decrements < _FULL_STEP_DECREMENT) & np.isfinite(losses)
            )
            if accepted_mask.all():
                break
            if step_fractions.min() * np.abs(step).max() < _MIN_STEP_SIZE:
                return ConditionalMode(
                    mode_problem, values, np.nan, information, step, factorised_curvatures
                )
            step_fractions /= np.where(accepted_mask, 1, 3)
        values = values + value_components.broadcast_to_units(step_fractions) * step


def add_input_shifts(inputs: Array, shifts: Array) -> Array:
    """Add `shifts` to the leading entries of `inputs` on axis -2, broadcasting the other axes."""
    shifted = np.empty(np.broadcast_shapes(inputs.shape, shifts[..., :1, :].shape))
    shifted[:] = inputs
    shifted[..., : shifts.shape[-2], :] += shifts
    return shifted
