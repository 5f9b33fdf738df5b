"""The preconditioner of conjugate gradients: the Hessian's diagonal, after centring each design.

A column that is mostly positive, as word counts are, is nearly collinear with the intercept.
Centring removes that correlation, and with it half to three quarters of the iterations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxml.objectives.index_map import LastAxisIndexer
from jaxml.objectives.interface import DiagonalEstimate
from jaxml.runtime.arrays import Array

_ROUNDING_FACTOR = 100
"""A column is not centred if that leaves less than this many epsilons of its curvature."""


class CoefficientBlock(NamedTuple):
    """The coefficients of one linear predictor.

    Attributes:
        indexer: Selects them with the shape (columns, outputs). An intercept is the first column.
        has_contrasts: Whether the outputs are differences from a reference class.
    """

    indexer: LastAxisIndexer
    has_intercept: bool
    has_contrasts: bool


class _CentredDiagonal(NamedTuple):
    """Each column's weighted mean, and its curvature after centring, as (..., columns, outputs)."""

    means: Array
    curvatures: Array

    def solve(self, residual: Array) -> Array:
        solution = self.means * residual[..., :1, :]
        np.subtract(residual, solution, out=solution)
        solution /= self.curvatures
        solution[..., 0, :] -= np.einsum("...jc,...jc->...c", self.means, solution)
        return solution


class Preconditioner:
    """A positive definite approximation of the inverse Hessian.

    Attributes:
        diagonal: The Hessian's diagonal, with 1 for fixed coordinates and in place of 0.
    """

    def __init__(
        self, estimate: DiagonalEstimate, blocks: Sequence[CoefficientBlock], fixed_mask: Array
    ) -> None:
        self.diagonal = np.where(fixed_mask | (estimate.diagonal == 0), 1, estimate.diagonal)
        self._blocks = []
        for block in blocks:
            centred = _centre_block(block, self.diagonal, estimate.intercept_couplings, fixed_mask)
            # The reference class has no coefficients, and is taken to be like the other classes.
            reference = _CentredDiagonal(*(array.mean(-1, keepdims=True) for array in centred))
            self._blocks.append((block, centred, reference))

    def apply(self, residual: Array) -> Array:
        solution = residual / self.diagonal
        for block, centred, reference in self._blocks:
            block_residual = block.indexer.gather_entries(residual)
            block_solution = centred.solve(block_residual)
            if block.has_contrasts:
                # Shifting all of a column's contrasts equally moves only the reference class.
                block_solution += reference.solve(block_residual.sum(-1, keepdims=True))
            solution[..., block.indexer.key] = block_solution.reshape(*solution.shape[:-1], -1)
        return solution


def _centre_block(
    block: CoefficientBlock, diagonal: Array, couplings: Array, fixed_mask: Array
) -> _CentredDiagonal:
    diagonal, couplings, fixed_mask = map(
        block.indexer.gather_entries, (diagonal, couplings, fixed_mask)
    )
    means = couplings / diagonal[..., :1, :]
    curvatures = diagonal - means * couplings
    centred_mask = block.has_intercept & ~fixed_mask & ~fixed_mask[..., :1, :]
    rounding_error = _ROUNDING_FACTOR * np.finfo(diagonal.dtype).eps * diagonal
    centred_mask = centred_mask & (curvatures > rounding_error)
    centred_mask[..., 0, :] = False
    return _CentredDiagonal(
        np.where(centred_mask, means, 0), np.where(centred_mask, curvatures, diagonal)
    )
