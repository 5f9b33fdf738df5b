"""The information matrix of the random effects: H = I + the sum of one small matrix per row."""

from typing import Protocol

import numpy as np

from jaxml.mixed.marginal.space import (
    EffectSpace,
    GroupingFactor,
    compute_inner_products,
    multiply_matrices,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.objectives.inputs import flatten_matrices
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg


class FactorisedInformation(Protocol):
    """A factorisation of H. If H is indefinite, `solve_system` still gives a descent direction.

    Attributes:
        log_determinant: log det(H), or NaN unless H is positive definite.
    """

    log_determinant: float

    def solve_system(self, vectors: Array) -> Array:
        """Return H⁻¹ times each of `vectors`, shaped (..., size)."""

    def compute_row_covariances(self) -> Array:
        """Return the entries of H⁻¹ for each row's slots, shaped (slots, slots, rows)."""

    def compute_traces(self, tangents: Array) -> Array:
        """Return tr(H⁻¹ dH_i H⁻¹ dH_j), minus the second derivative of log det(H), for all i, j.

        `tangents` gives each dH as per-row matrices, shaped (directions, slots, slots, rows).
        """


class DiagonalBlocks:
    """The inverted diagonal blocks of H for one factor, each shaped (width, width, levels).

    Attributes:
        covariance_factor: The triangular R of each block, such that R R' is `inverse`.
        inverse: The inverse of the identity plus `level_sums`.
        log_determinant: The sum of the blocks' log-determinants.
    """

    def __init__(self, factor: GroupingFactor, level_sums: Array) -> None:
        covariance_factor, pivots = linalg.factorise_inverse(
            np.moveaxis(level_sums, -1, 0) + np.eye(factor.width), False
        )
        self.covariance_factor = np.ascontiguousarray(np.moveaxis(covariance_factor, 0, -1))
        self.inverse = multiply_matrices(
            self.covariance_factor, transpose_matrices(self.covariance_factor)
        )
        # NaN tells the caller that a block is indefinite, as it may be away from the mode.
        with np.errstate(invalid="ignore", divide="ignore"):
            self.log_determinant = np.log(pivots).sum()

    def compute_traces(self, tangents: Array) -> Array:
        """Return `FactorisedInformation.compute_traces` for `tangents` that are summed by level."""
        relative_tangents = multiply_matrices(self.inverse, tangents)
        return compute_inner_products(relative_tangents, transpose_matrices(relative_tangents))


class NestedInformation:
    """The `FactorisedInformation` of one factor, or of nested factors.

    Factors are eliminated from the innermost outward, in time linear in the number of levels. With
    H = [[A, B], [B', D]] and A for the innermost factor, `diagonal_blocks` inverts A,
    `elimination_matrix` is A⁻¹B, and `schur_information` factorises D - B'A⁻¹B.
    """

    def __init__(self, space: EffectSpace, row_matrices: Array) -> None:
        self.space = space
        self.first_factor = space.factors[0]
        diagonal, coupling, trailing = self._assemble_blocks(row_matrices)
        self.diagonal_blocks = DiagonalBlocks(self.first_factor, diagonal)
        self.elimination_matrix = multiply_matrices(self.diagonal_blocks.inverse, coupling)
        self.schur_information = None
        self.log_determinant = self.diagonal_blocks.log_determinant
        if trailing.size:
            self.schur_information = NestedInformation(
                space.parent_space,
                trailing - multiply_matrices(transpose_matrices(coupling), self.elimination_matrix),
            )
            self.log_determinant += self.schur_information.log_determinant

    def solve_system(self, vectors: Array) -> Array:
        inner_vectors = self.space.split_by_factor(vectors)[0]
        inner_solution = multiply_matrix_vector(self.diagonal_blocks.inverse, inner_vectors)
        if self.schur_information is None:
            return flatten_matrices(inner_solution)
        eliminated_vectors = self.space.parent_space.scatter_slots(
            multiply_matrix_vector(transpose_matrices(self.elimination_matrix), inner_vectors)
        )
        outer_solution = self.schur_information.solve_system(
            vectors[..., self.first_factor.size :] - eliminated_vectors
        )
        inner_solution -= multiply_matrix_vector(
            self.elimination_matrix, self.space.parent_space.gather_slots(outer_solution)
        )
        return np.concatenate([flatten_matrices(inner_solution), outer_solution], -1)

    def compute_row_covariances(self) -> Array:
        covariances = self.diagonal_blocks.inverse
        if self.schur_information is not None:
            outer_covariances = self.schur_information.compute_row_covariances()
            cross_covariances = -multiply_matrices(self.elimination_matrix, outer_covariances)
            inner_covariances = covariances - multiply_matrices(
                cross_covariances, transpose_matrices(self.elimination_matrix)
            )
            covariances = join_symmetric_blocks(
                inner_covariances, cross_covariances, outer_covariances
            )
        return self.first_factor.levels.broadcast_to_units(covariances)

    def compute_covariance_factor(self) -> Array:
        """Return the upper triangular R with R R' = H⁻¹, for each level of the first factor."""
        if self.schur_information is None:
            return self.diagonal_blocks.covariance_factor
        outer_block = self.schur_information.first_factor.levels.broadcast_to_units(
            self.schur_information.compute_covariance_factor()
        )
        cross_block = -multiply_matrices(self.elimination_matrix, outer_block)
        block_rows = (
            [self.diagonal_blocks.covariance_factor, cross_block],
            [np.zeros_like(transpose_matrices(cross_block)), outer_block],
        )
        return np.concatenate([np.concatenate(blocks, -2) for blocks in block_rows], -3)

    def compute_traces(self, tangents: Array) -> Array:
        diagonal, coupling, trailing = self._assemble_blocks(tangents)
        traces = self.diagonal_blocks.compute_traces(diagonal)
        if self.schur_information is None:
            return traces
        reduced_coupling = coupling - multiply_matrices(diagonal, self.elimination_matrix)
        traces += 2 * compute_inner_products(
            multiply_matrices(self.diagonal_blocks.inverse, reduced_coupling),
            multiply_matrices(reduced_coupling, self.schur_information.compute_row_covariances()),
        )
        schur_tangents = (
            trailing
            - multiply_matrices(transpose_matrices(coupling), self.elimination_matrix)
            - multiply_matrices(transpose_matrices(self.elimination_matrix), reduced_coupling)
        )
        return traces + self.schur_information.compute_traces(schur_tangents)

    def _assemble_blocks(self, row_matrices: Array) -> tuple[Array, Array, Array]:
        """Sum `row_matrices` by level of the first factor, and split them into A, B and D."""
        level_sums = self.first_factor.levels.sum_by_level(row_matrices)
        width = self.first_factor.width
        top = level_sums[..., :width, :, :]
        bottom = level_sums[..., width:, :, :]
        return top[..., :width, :], top[..., width:, :], bottom[..., width:, :]


def join_symmetric_blocks(top_left: Array, top_right: Array, bottom_right: Array) -> Array:
    """Assemble symmetric matrices, shaped (..., i, j, units), from their upper blocks."""
    block_rows = [top_left, top_right], [transpose_matrices(top_right), bottom_right]
    return np.concatenate([np.concatenate(blocks, -2) for blocks in block_rows], -3)
