"""REML: the coefficients of the first linear predictor are integrated out with the effects.

They follow the effects in the vector of integration variables, and enter a row through one extra
slot.
"""

from dataclasses import dataclass

import numpy as np

from jaxml.mixed.marginal.information import FactorisedInformation, join_symmetric_blocks
from jaxml.mixed.marginal.space import (
    EffectSpace,
    compute_inner_products,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg


@dataclass(frozen=True)
class RemlSpace:
    """An `EffectSpace` extended with the coefficients.

    Attributes:
        effect_space: The space of the random effects.
        coefficient_basis: An orthonormal basis of the design, shaped (coefficients, rows).
    """

    effect_space: EffectSpace
    coefficient_basis: Array

    @property
    def width(self) -> int:
        return self.effect_space.width + 1

    @property
    def size(self) -> int:
        return self.effect_space.size + len(self.coefficient_basis)

    def gather_slots(self, vectors: Array) -> Array:
        predictor = vectors[..., None, self.effect_space.size :] @ self.coefficient_basis
        return np.concatenate([self.effect_space.gather_slots(vectors), predictor], -2)

    def scatter_slots(self, slot_values: Array) -> Array:
        parts = (
            self.effect_space.scatter_slots(slot_values),
            slot_values[..., -1, :] @ self.coefficient_basis.T,
        )
        return np.concatenate(parts, -1)


def compute_orthonormal_basis(columns: Array) -> tuple[Array, float]:
    """Return an orthonormal basis of `columns` (columns, rows), and the log of their volume.

    A column in the span of the preceding ones is dropped. For the matrix X of the others, the
    log-volume is log det(X'X) / 2.
    """
    kept_columns = columns[np.linalg.norm(columns, axis=1) > 0]
    while True:
        basis, upper = np.linalg.qr(kept_columns.T)
        pivots = np.abs(upper.diagonal())
        aliased_mask = pivots < 1e-10 * np.linalg.norm(kept_columns[: len(pivots)], axis=1)
        if not aliased_mask.any():
            return basis.T.copy(), np.log(pivots).sum()
        kept_columns = np.delete(kept_columns, aliased_mask.argmax(), 0)


class BorderedInformation:
    """The `FactorisedInformation` of a `RemlSpace`, built on that of its effects.

    Attributes:
        elimination_matrix: Minus the derivative of the effects' mode in each coefficient, shaped
            (coefficients, effects).
        slot_tangents: The resulting total derivative of each row's slots, shaped (coefficients,
            slots, rows).
        covariance_factor: A factor of the inverse Schur complement for the coefficients.
        whitened_tangents: `slot_tangents` along the columns of `covariance_factor`.
    """

    def __init__(
        self,
        space: RemlSpace,
        effect_information: FactorisedInformation,
        loadings: Array,
        curvatures: Array,
    ) -> None:
        self.effect_space = space.effect_space
        self.effect_information = effect_information
        basis = space.coefficient_basis[:, None]
        coupling = multiply_matrix_vector(
            transpose_matrices(loadings[:, :-1]),
            multiply_matrix_vector(curvatures, loadings[:, -1]),
        )
        self.elimination_matrix = effect_information.solve_system(
            self.effect_space.scatter_slots(coupling * basis)
        )
        self.slot_tangents = np.concatenate(
            [-self.effect_space.gather_slots(self.elimination_matrix), basis], 1
        )
        # Effects with a large variance nearly cancel a coefficient. For accuracy, that cancellation
        # must happen in the tangents, before they are squared.
        input_tangents = multiply_matrix_vector(loadings, self.slot_tangents)
        schur_complement = (
            compute_inner_products(
                input_tangents, multiply_matrix_vector(curvatures, input_tangents)
            )
            + self.elimination_matrix @ self.elimination_matrix.T
        )
        self.covariance_factor, pivots = linalg.factorise_inverse(schur_complement, False)
        self.whitened_tangents = np.tensordot(self.covariance_factor.T, self.slot_tangents, 1)
        self.log_determinant = effect_information.log_determinant + np.log(pivots).sum()

    def solve_system(self, vectors: Array) -> Array:
        effect_vectors, coefficient_vectors = np.split(vectors, [self.effect_space.size], -1)
        coefficient_solution = (
            (coefficient_vectors - effect_vectors @ self.elimination_matrix.T)
            @ self.covariance_factor
            @ self.covariance_factor.T
        )
        effect_solution = (
            self.effect_information.solve_system(effect_vectors)
            - coefficient_solution @ self.elimination_matrix
        )
        return np.concatenate([effect_solution, coefficient_solution], -1)

    def compute_row_covariances(self) -> Array:
        covariances = self.effect_information.compute_row_covariances()
        padded = join_symmetric_blocks(covariances, 0 * covariances[:, :1], 0 * covariances[:1, :1])
        return padded + np.einsum("cin,cjn->ijn", self.whitened_tangents, self.whitened_tangents)

    def compute_traces(self, tangents: Array) -> Array:
        coupling_by_direction = []
        schur_by_direction = []
        for tangent in tangents:
            products = multiply_matrix_vector(tangent, self.whitened_tangents)
            coupling_by_direction.append(self.effect_space.scatter_slots(products))
            schur_by_direction.append(compute_inner_products(self.whitened_tangents, products))
        coupling_tangents = np.stack(coupling_by_direction)
        schur_tangents = np.stack(schur_by_direction)
        solved_tangents = self.effect_information.solve_system(
            coupling_tangents.reshape(-1, self.effect_space.size)
        ).reshape(coupling_tangents.shape)
        return (
            self.effect_information.compute_traces(tangents[:, :-1, :-1])
            + 2 * compute_inner_products(coupling_tangents, solved_tangents)
            + compute_inner_products(schur_tangents, schur_tangents)
        )
