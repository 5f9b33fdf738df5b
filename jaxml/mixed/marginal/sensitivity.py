"""Directional derivatives (tangents) of the quantities at a mode, with respect to the parameters.

In the formulas, a row's inputs are a = a0 + A u, where u is its slot values and A its loadings. Its
loss has the gradient g and the Hessian W in the shifted inputs, so it adds A' W A to the
information H. The first axis of every array of tangents indexes the directions.
"""

from typing import NamedTuple

import numpy as np

from jaxml.mixed.marginal import kernels
from jaxml.mixed.marginal.modes import ConditionalMode
from jaxml.mixed.marginal.space import multiply_matrices, multiply_matrix_vector, transpose_matrices
from jaxml.runtime.arrays import Array


class ModeSensitivity(NamedTuple):
    """The tangents at a conditional mode.

    Attributes:
        row_derivatives: The first to fourth derivatives of the row losses in their inputs.
        base_input_tangents: Of a0, shaped (directions, inputs, rows).
        loading_indices: The directions that change A. A coefficient's does not.
        loading_tangents: Of A along those, shaped (indices, shifted inputs, slots, rows).
        mode_tangents: Of the mode, shaped (directions, size).
        input_tangents: Of a, shaped (directions, inputs, rows).
        information_tangents: Of each row's A' W A, shaped (directions, slots, slots, rows).
    """

    row_derivatives: list[Array]
    base_input_tangents: Array
    loading_indices: Array
    loading_tangents: Array
    mode_tangents: Array
    input_tangents: Array
    information_tangents: Array

    def build_cross_hessian(self, products: Array) -> Array:
        """Return the symmetric matrix of `products`, which pair `loading_indices` with all."""
        hessian = np.zeros((products.shape[1],) * 2)
        hessian[self.loading_indices] = products
        return add_transpose(hessian)


class LossComponent(NamedTuple):
    """An additive part of the loss, with the partial derivatives that the chain rule needs.

    Attributes:
        loss: The value of this part.
        base_input_gradient: Its gradient in a0, by row.
        loading_gradient: Its gradient in A, by row.
        hessian: Its Hessian along the directions, as if A, the mode and H were linear in them.
        mode_gradient: Its gradient in the mode, which multiplies the mode's second derivative.
        information_gradient: Its gradient in H, which multiplies the second derivative of H.
    """

    loss: Array
    base_input_gradient: Array
    loading_gradient: Array
    hessian: Array
    mode_gradient: Array = 0.0
    information_gradient: Array = 0.0


def compute_mode_sensitivity(
    mode: ConditionalMode,
    base_input_tangents: Array,
    loading_indices: Array,
    loading_tangents: Array,
) -> ModeSensitivity:
    """Propagate the tangents of a0 and A through `mode`, by the implicit function theorem."""
    mode_problem = mode.mode_problem
    space = mode_problem.row_block.space
    loadings = mode_problem.loadings
    shift_count = loading_tangents.shape[1]
    inputs = mode_problem.compute_inputs(mode.values)
    gradients, hessians, third_derivatives, fourth_derivatives = (
        mode_problem.row_block.evaluate_kernel(
            kernels.evaluate_to_fourth_order, shift_count, inputs
        )
    )
    # Correct the gradients for the remaining Newton step. If the effects are far larger than the
    # residual noise, rounding error in the inputs would otherwise dominate them.
    remaining_shifts = multiply_matrix_vector(loadings, space.gather_slots(mode.remaining_step))
    gradients = gradients + multiply_matrix_vector(hessians[:, :shift_count], remaining_shifts)
    # The tangents of the inputs, and then of the gradient in the effects, at constant effects.
    input_tangents = base_input_tangents.copy()
    input_tangents[loading_indices, :shift_count] += multiply_matrix_vector(
        loading_tangents, space.gather_slots(mode.values)
    )
    loaded_hessians = multiply_matrices(transpose_matrices(loadings), hessians[:shift_count])
    slot_gradient_tangents = multiply_matrix_vector(loaded_hessians, input_tangents)
    slot_gradient_tangents[loading_indices] += multiply_matrix_vector(
        transpose_matrices(loading_tangents), gradients[:shift_count]
    )
    mode_tangents = -mode.information.solve_system(space.scatter_slots(slot_gradient_tangents))
    input_tangents[:, :shift_count] += multiply_matrix_vector(
        loadings, space.gather_slots(mode_tangents)
    )
    # The tangent of A' W A is A' dW A, plus A' W dA and its transpose.
    curvature_jacobian = np.moveaxis(third_derivatives[:, :shift_count], 2, 0)
    information_jacobian = multiply_matrices(
        transpose_matrices(loadings), multiply_matrices(curvature_jacobian, loadings)
    )
    information_tangents = np.einsum("kstn,dkn->dstn", information_jacobian, input_tangents)
    loading_terms = multiply_matrices(loaded_hessians[:, :shift_count], loading_tangents)
    information_tangents[loading_indices] += loading_terms + transpose_matrices(loading_terms)
    return ModeSensitivity(
        row_derivatives=[gradients, hessians, third_derivatives, fourth_derivatives],
        base_input_tangents=base_input_tangents,
        loading_indices=loading_indices,
        loading_tangents=loading_tangents,
        mode_tangents=mode_tangents,
        input_tangents=input_tangents,
        information_tangents=information_tangents,
    )


def compute_row_outer_products(left: Array, right: Array) -> Array:
    """Multiply (..., i, rows) by (..., j, rows) to give (..., i, j, rows)."""
    return left[..., :, None, :] * right[..., None, :, :]


def add_transpose(matrix: Array) -> Array:
    return matrix + matrix.T
