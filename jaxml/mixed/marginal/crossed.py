"""H for crossed factors: the largest factor is eliminated, leaving a dense Schur complement.

H = [[A, B], [B', D]], where A is block diagonal for the first factor and B is sparse.
"""

from typing import Any

import numpy as np

from jaxml.mixed.marginal.information import DiagonalBlocks, join_symmetric_blocks
from jaxml.mixed.marginal.space import (
    EffectSpace,
    LevelIndexMap,
    compute_inner_products,
    multiply_matrix_vector,
    transpose_matrices,
)
from jaxml.objectives.inputs import flatten_matrices
from jaxml.runtime.arrays import Array

MAX_SCHUR_SIZE = 6000
"""The maximum number of effects outside the largest factor. Each dense matrix then takes 0.3 GB."""

_DENSE_FILL_THRESHOLD = 0.1
_WORKSPACE_ELEMENT_COUNT = 1 << 21


class SparsityPattern:
    """The structure of B, with an *entry* where a first-factor level and another effect share rows.

    A matrix with this pattern is stored as values shaped (width of the first factor, entries).

    Attributes:
        first_factor: The factor that is eliminated.
        schur_size: The number of effects of the other factors.
        effect_indices: The index among those effects of each of their slots, shaped (slots, rows).
        nonzero_entries: The map from the flattened `effect_indices` to the entries.
        entry_levels: The map from the entries to the levels of the first factor.
        column_indices: The column of B of each entry.
        pair_indices: The flat index in D of each pair of slots, shaped (slots, slots, rows).
    """

    def __init__(self, space: EffectSpace) -> None:
        self.first_factor = space.factors[0]
        schur_space = EffectSpace(space.factors[1:])
        self.schur_size = schur_space.size
        self.effect_indices = schur_space.gather_slots(np.arange(schur_space.size))
        keys = self.first_factor.levels.codes * self.schur_size + self.effect_indices
        entry_keys, entry_indices = np.unique(keys.ravel(), return_inverse=True)
        self.nonzero_entries = LevelIndexMap(entry_indices)
        self.entry_levels = LevelIndexMap(entry_keys // self.schur_size)
        self.column_indices = entry_keys % self.schur_size
        self.pair_indices = self.effect_indices[:, None] * self.schur_size + self.effect_indices

    def assemble_blocks(self, row_matrices: Array) -> tuple[Array, Array, Array]:
        """Sum `row_matrices` (slots, slots, rows) into A by level, B by entry, and a dense D."""
        width = self.first_factor.width
        trailing = np.bincount(
            self.pair_indices.ravel(), row_matrices[width:, width:].ravel(), self.schur_size**2
        )
        return (
            self.first_factor.levels.sum_by_level(row_matrices[:width, :width]),
            self.nonzero_entries.sum_by_level(flatten_matrices(row_matrices[:width, width:])),
            trailing.reshape(self.schur_size, self.schur_size),
        )

    def build_matrix(self, values: Array) -> Any:
        """Convert `values` (width, entries) to a matrix like B: CSR, or dense at high fill."""
        from scipy import sparse

        row_start_indices = (
            self.entry_levels.start_indices
            + self.nonzero_entries.level_count * np.arange(len(values))[:, None]
        )
        csr_arrays = (
            values.ravel(),
            np.tile(self.column_indices, len(values)),
            np.append(row_start_indices, values.size),
        )
        matrix = sparse.csr_array(csr_arrays, (self.first_factor.size, self.schur_size))
        is_dense = values.size > _DENSE_FILL_THRESHOLD * self.first_factor.size * self.schur_size
        return matrix.toarray() if is_dense else matrix

    def compute_gram_matrix(self, left: Array, right: Array) -> Array:
        """Return the dense product L'R of two matrices that are stored by entry."""
        gram = self.build_matrix(left).T @ self.build_matrix(right)
        return gram if isinstance(gram, np.ndarray) else gram.toarray()

    def multiply_at_nonzeros(self, values: Array, dense_matrix: Array) -> Array:
        """Return `build_matrix(values) @ dense_matrix` at the entries only, computed in slices."""
        matrix = self.build_matrix(values)
        products = []
        slice_size = max(1, _WORKSPACE_ELEMENT_COUNT // self.schur_size)
        row_indices = (
            self.entry_levels.codes
            + self.entry_levels.level_count * np.arange(len(values))[:, None]
        ).ravel()
        flat_indices = row_indices * self.schur_size + np.tile(self.column_indices, len(values))
        for start_row in range(0, self.first_factor.size, slice_size):
            stop_row = start_row + slice_size
            entry_slice = slice(*np.searchsorted(row_indices, [start_row, stop_row]))
            local_indices = flat_indices[entry_slice] - start_row * self.schur_size
            products.append((matrix[start_row:stop_row] @ dense_matrix).take(local_indices))
        return np.concatenate(products).reshape(values.shape)


class CrossedInformation:
    """The `FactorisedInformation` of crossed factors.

    `diagonal_blocks` inverts A, `elimination_matrix` is A⁻¹B stored by entry, and `schur_inverse`
    is the inverse of D - B'A⁻¹B.
    """

    def __init__(self, pattern: SparsityPattern, row_matrices: Array) -> None:
        self.sparsity_pattern = pattern
        diagonal, coupling, trailing = pattern.assemble_blocks(row_matrices)
        self.diagonal_blocks = DiagonalBlocks(pattern.first_factor, diagonal)
        self.elimination_matrix = self._multiply_by_level_blocks(
            self.diagonal_blocks.inverse, coupling
        )
        schur_complement = (
            trailing
            + np.eye(pattern.schur_size)
            - pattern.compute_gram_matrix(coupling, self.elimination_matrix)
        )
        self.schur_inverse, schur_log_determinant = invert_with_log_determinant(schur_complement)
        self.log_determinant = self.diagonal_blocks.log_determinant + schur_log_determinant

    def solve_system(self, vectors: Array) -> Array:
        first_factor = self.sparsity_pattern.first_factor
        elimination = self.sparsity_pattern.build_matrix(self.elimination_matrix)
        first_vectors, schur_vectors = np.split(np.atleast_2d(vectors), [first_factor.size], -1)
        schur_solution = (schur_vectors - first_vectors @ elimination) @ self.schur_inverse
        level_vectors = first_vectors.reshape(len(first_vectors), first_factor.width, -1)
        diagonal_solution = flatten_matrices(
            multiply_matrix_vector(self.diagonal_blocks.inverse, level_vectors)
        )
        first_solution = diagonal_solution - schur_solution @ elimination.T
        return np.hstack([first_solution, schur_solution]).reshape(vectors.shape)

    def compute_row_covariances(self) -> Array:
        pattern = self.sparsity_pattern
        entry_covariances = -pattern.multiply_at_nonzeros(
            self.elimination_matrix, self.schur_inverse
        )
        level_covariances = self.diagonal_blocks.inverse - pattern.entry_levels.sum_by_level(
            self.elimination_matrix[:, None] * entry_covariances
        )
        cross_covariances = pattern.nonzero_entries.broadcast_to_units(entry_covariances).reshape(
            len(entry_covariances), *pattern.effect_indices.shape
        )
        return join_symmetric_blocks(
            pattern.first_factor.levels.broadcast_to_units(level_covariances),
            cross_covariances,
            self.schur_inverse.take(pattern.pair_indices),
        )

    def compute_traces(self, tangents: Array) -> Array:
        pattern = self.sparsity_pattern
        diagonal_tangents = []
        left_products = []
        right_products = []
        relative_schur_tangents = []
        for diagonal, coupling, trailing in map(pattern.assemble_blocks, tangents):
            eliminated = self._multiply_by_level_blocks(diagonal, self.elimination_matrix)
            half_update = pattern.compute_gram_matrix(
                self.elimination_matrix, coupling - eliminated / 2
            )
            reduced_coupling = coupling - eliminated
            diagonal_tangents.append(diagonal)
            left_products.append(
                self._multiply_by_level_blocks(self.diagonal_blocks.inverse, reduced_coupling)
            )
            right_products.append(
                pattern.multiply_at_nonzeros(reduced_coupling, self.schur_inverse)
            )
            relative_schur_tangents.append(
                self.schur_inverse @ (trailing - half_update - half_update.T)
            )
        schur_traces = [
            [np.einsum("ij,ji", left, right) for left in relative_schur_tangents]
            for right in relative_schur_tangents
        ]
        cross_traces = compute_inner_products(np.stack(left_products), np.stack(right_products))
        diagonal_traces = self.diagonal_blocks.compute_traces(np.stack(diagonal_tangents))
        return diagonal_traces + 2 * cross_traces + schur_traces

    def _multiply_by_level_blocks(self, level_blocks: Array, values: Array) -> Array:
        """Multiply symmetric blocks, (width, width, levels), into a matrix stored by entry."""
        return multiply_matrix_vector(
            self.sparsity_pattern.entry_levels.broadcast_to_units(transpose_matrices(level_blocks)),
            values,
        )


def invert_with_log_determinant(matrix: Array) -> tuple[Array, float]:
    """Return the inverse and the log-determinant of a symmetric `matrix`.

    If it is not positive definite, return the inverse with absolute eigenvalues, and NaN.
    """
    from scipy.linalg import lapack

    cholesky, error_code = lapack.dpotrf(matrix)
    if error_code:
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix))
        magnitudes = np.maximum(np.abs(eigenvalues), 1e-8 * np.abs(eigenvalues).max())
        return eigenvectors / magnitudes @ eigenvectors.T, np.nan
    upper_inverse = lapack.dpotri(cholesky)[0]
    inverse = np.ascontiguousarray(upper_inverse + np.triu(upper_inverse, 1).T)
    return inverse, 2 * np.log(cholesky.diagonal()).sum()
