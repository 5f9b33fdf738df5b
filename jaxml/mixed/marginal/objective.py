"""The negative marginal log-likelihood of one row block, with exact derivatives.

The loss is a component at the mode, or at nodes around it, plus log det(H) / 2. The second
derivative of the mode is never formed: it enters through an adjoint vector. `sensitivity.py`
defines the notation.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from jaxml.mixed.marginal.blocks import RowBlock
from jaxml.mixed.marginal.modes import (
    ConditionalMode,
    ModeContinuation,
    build_mode_problem,
    find_conditional_mode,
)
from jaxml.mixed.marginal.rule import QuadratureRule
from jaxml.mixed.marginal.sensitivity import (
    LossComponent,
    ModeSensitivity,
    add_transpose,
    compute_mode_sensitivity,
    compute_row_outer_products,
)
from jaxml.mixed.marginal.space import (
    compute_inner_products,
    multiply_matrices,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.objectives.interface import Derivatives, Objective
from jaxml.runtime.arrays import Array


@dataclass(frozen=True)
class MarginalObjective(Objective):
    """The loss of `row_block` with its effects integrated out by `rule`.

    Attributes:
        row_block: The rows and their effect space.
        rule: The quadrature rule.
        reml_block: For REML, `row_block` with the coefficients integrated out too. H is then
            evaluated at the joint mode. The coefficients also remain parameters, and converge to
            that mode.
        loss_offset: A constant that is added to the loss.
        continuation: The warm start of the mode search, which evaluations update in place.
    """

    row_block: RowBlock
    rule: QuadratureRule
    reml_block: RowBlock | None = None
    loss_offset: float = 0.0
    continuation: ModeContinuation = field(default_factory=ModeContinuation)

    def copy_with_continuation(self) -> "MarginalObjective":
        """Return a copy with a separate warm start, so results do not depend on thread order."""
        return replace(self, continuation=replace(self.continuation))

    def transform_effect_basis(self, basis: Array) -> "MarginalObjective":
        """Return the objective whose effects are the coefficients of the columns of `basis`."""
        multipliers = np.einsum("isn,sq->iqn", self.row_block.multipliers, basis)
        reml_block = self.reml_block and replace(self.reml_block, multipliers=multipliers)
        row_block = replace(self.row_block, multipliers=multipliers)
        return MarginalObjective(row_block, self.rule, reml_block, self.loss_offset)

    def find_mode(self, position: Array, scales: Array) -> ConditionalMode:
        mode_problem = build_mode_problem(self.row_block, position, scales)
        return find_conditional_mode(
            mode_problem, self.continuation.extrapolate_mode(mode_problem, position)
        )

    def compute_loss(self, position: Array) -> Array:
        mode, joint_mode = self._find_modes(position, self.row_block.compute_scales(position)[0])
        return self._assemble_loss(self.rule.compute_loss(mode), joint_mode)

    def evaluate_hessian_products(self, position: Array, directions: Array) -> Derivatives:
        loss, gradient, hessian = self.evaluate_derivatives(position)
        return Derivatives(loss, gradient, directions @ hessian)

    def evaluate_derivatives(self, position: Array, basis: Array | None = None) -> Derivatives:
        loss, row_gradients, hessian = self.evaluate_derivatives_by_row(position, basis)
        return Derivatives(loss, row_gradients.sum(1), add_transpose(hessian) / 2)

    def evaluate_derivatives_by_row(self, position: Array, basis: Array | None) -> Derivatives:
        """Return derivatives whose gradient is split by row, shaped (directions, rows).

        Only sums of those contributions over whole groups are meaningful.
        """
        directions = np.eye(len(position)) if basis is None else basis.T
        scales, scale_jacobian, scale_hessian = self.row_block.compute_scales(position)
        direction_count = len(directions)
        mode, joint_mode = self._find_modes(position, scales)
        if np.isnan(mode.loss + joint_mode.loss):
            return Derivatives(
                np.float64("nan"),
                np.full((direction_count, 1), np.nan),
                np.eye(direction_count) * np.nan,
            )
        base_input_tangents, term_tangents = self.row_block.compute_tangents(directions)
        loading_indices = np.flatnonzero(term_tangents.any(1))
        scale_tangents = np.tensordot(term_tangents[loading_indices], scale_jacobian, 1)

        def compute_sensitivity(mode: ConditionalMode) -> ModeSensitivity:
            loading_tangents = mode.mode_problem.row_block.compute_loadings(scale_tangents, 0)
            return compute_mode_sensitivity(
                mode, base_input_tangents, loading_indices, loading_tangents
            )

        sensitivity = compute_sensitivity(mode)
        if basis is None:
            self.continuation.record_mode(position, mode, sensitivity.mode_tangents)
        rule_component = self.rule.compute_loss_component(mode, sensitivity)
        information_component = _compute_information_component(
            joint_mode,
            sensitivity if joint_mode is mode else compute_sensitivity(joint_mode),
            rule_component,
        )
        base_input_gradient = (
            rule_component.base_input_gradient + information_component.base_input_gradient
        )
        input_count, slot_count, _ = rule_component.loading_gradient.shape
        loading_gradient = (
            rule_component.loading_gradient
            + information_component.loading_gradient[:input_count, :slot_count]
        )
        row_gradients = np.einsum("dkn,kn->dn", base_input_tangents, base_input_gradient)
        row_gradients[loading_indices] += np.einsum(
            "disn,isn->dn", sensitivity.loading_tangents, loading_gradient
        )
        scale_gradient = np.einsum("isn,iqn->sq", self.row_block.multipliers, loading_gradient)
        hessian = (
            rule_component.hessian
            + information_component.hessian
            + term_tangents @ np.tensordot(scale_hessian, scale_gradient) @ term_tangents.T
        )
        loss = self._assemble_loss(rule_component.loss, joint_mode)
        return Derivatives(loss, row_gradients, hessian)

    def _find_modes(
        self, position: Array, scales: Array
    ) -> tuple[ConditionalMode, ConditionalMode]:
        """Return the mode of the effects, and the mode at which H is evaluated."""
        mode = self.find_mode(position, scales)
        if self.reml_block is None:
            return mode, mode
        return mode, find_conditional_mode(build_mode_problem(self.reml_block, position, scales))

    def _assemble_loss(self, rule_loss: Array, joint_mode: ConditionalMode) -> Array:
        # At an extreme variance a pivot may round to 0, which must not give a loss of -inf.
        half_log_determinant = joint_mode.information.log_determinant / 2
        is_finite = np.isfinite(joint_mode.loss + half_log_determinant)
        return np.float64(
            rule_loss + half_log_determinant + self.loss_offset if is_finite else np.nan
        )


def _compute_information_component(
    mode: ConditionalMode, sensitivity: ModeSensitivity, rule_component: LossComponent
) -> LossComponent:
    """Return log det(H) / 2, with the derivative terms that `rule_component` omits.

    Those are the terms from the second derivatives of H and of the mode. Both parts reduce to the
    derivatives of the sum over rows of C : A' W A + v' A' g, with C and v constant. C is the
    gradient of the loss in H, and v is the adjoint of the mode.
    """
    input_gradients, hessians, third_derivatives, fourth_derivatives = sensitivity.row_derivatives
    information = mode.information
    space = mode.mode_problem.row_block.space
    loadings = mode.mode_problem.loadings
    shift_count = len(third_derivatives)
    # Each cotangent is the gradient of the sum above in H, W, a or g.
    information_cotangent = (
        information.compute_row_covariances() / 2 + rule_component.information_gradient
    )
    loaded_cotangent = multiply_matrices(loadings, information_cotangent)
    curvature_cotangent = multiply_matrices(loaded_cotangent, transpose_matrices(loadings))
    input_cotangent = np.einsum(
        "ijn,ijkn->kn", curvature_cotangent, third_derivatives[:, :shift_count]
    )
    mode_gradient = mode.mode_problem.compute_vjp(input_cotangent) + rule_component.mode_gradient
    adjoint = space.gather_slots(-information.solve_system(mode_gradient))
    gradient_cotangent = multiply_matrix_vector(loadings, adjoint)
    curvatures = hessians[:shift_count, :shift_count]
    input_cotangent += np.einsum("in,ikn->kn", gradient_cotangent, hessians[:shift_count])

    input_hessians = np.einsum("ijn,ijkln->kln", curvature_cotangent, fourth_derivatives)
    input_hessians += np.einsum("in,ikln->kln", gradient_cotangent, third_derivatives)
    hessian = compute_inner_products(
        sensitivity.input_tangents,
        multiply_matrix_vector(input_hessians, sensitivity.input_tangents),
    )
    # The terms with a tangent of A. It is contracted first, since few directions have one.
    loading_tangents = sensitivity.loading_tangents
    mode_cotangents = space.scatter_slots(
        multiply_matrix_vector(transpose_matrices(loading_tangents), input_cotangent[:shift_count])
    )
    input_cotangents = multiply_matrix_vector(
        hessians[:, :shift_count], multiply_matrix_vector(loading_tangents, adjoint)
    )
    input_cotangents += 2 * np.einsum(
        "dijn,ijkn->dkn",
        multiply_matrices(loading_tangents, transpose_matrices(loaded_cotangent)),
        third_derivatives[:, :shift_count],
    )
    cross_products = mode_cotangents @ sensitivity.mode_tangents.T
    cross_products += compute_inner_products(input_cotangents, sensitivity.input_tangents)
    cross_products[:, sensitivity.loading_indices] += compute_inner_products(
        multiply_matrices(curvatures, loading_tangents),
        multiply_matrices(loading_tangents, information_cotangent),
    )
    hessian += sensitivity.build_cross_hessian(cross_products)
    # Skip directions that do not change H, such as the coefficients of a Gaussian response.
    information_tangents = sensitivity.information_tangents
    direction_mask = information_tangents.any((1, 2, 3))
    if not direction_mask.all():
        information_tangents = information_tangents[direction_mask]
    if direction_mask.any():
        traces = information.compute_traces(information_tangents)
        hessian[np.ix_(direction_mask, direction_mask)] -= traces / 2
    loading_gradient = compute_row_outer_products(
        input_cotangent[:shift_count], space.gather_slots(mode.values)
    )
    adjoint_term = compute_row_outer_products(input_gradients[:shift_count], adjoint)
    loading_gradient += adjoint_term + 2 * multiply_matrices(curvatures, loaded_cotangent)
    return LossComponent(
        loss=information.log_determinant / 2,
        base_input_gradient=input_cotangent,
        loading_gradient=loading_gradient,
        hessian=hessian,
    )
