"""The coordinates in which the lasso is solved, and the linear map from them to a position.

They are the coordinates of the position, with two changes:

- A softmax gains a coefficient for the reference class in each design column, appended after the
  position's coordinates. The penalty is then a sum over coordinates.
- A design column that lies far from zero is centred, by shifting the intercept. The two would
  otherwise be collinear to within rounding error.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxml.objectives.l1 import L1Term
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, to_dense

_SAMPLE_ROW_COUNT = 32
"""The largest number of rows from which the centre and range of a column are estimated."""

_MIN_OFFSET_TO_RANGE_RATIO = 100.0
"""A column is centred if its distance from zero exceeds this multiple of its range."""


@dataclass(frozen=True)
class LassoCoordinates:
    """A linear map from vectors in lasso coordinates to positions.

    Attributes:
        l1_term: The penalty.
        source_indices: For each lasso coordinate, the position coordinate whose penalty weights it
            takes.
        correction_matrix: A SciPy sparse matrix of shape (position size, lasso size), such that
            `position = vector[:size] + correction_matrix @ vector`. None if it would be zero.
        centred_indices: The lasso coordinates of the centred columns.
    """

    l1_term: L1Term
    source_indices: Array
    correction_matrix: Any
    centred_indices: tuple[int, ...] = ()

    def to_position(self, vectors: Array) -> Array:
        """Convert the last axis of `vectors` from lasso coordinates to a position."""
        if self.correction_matrix is None:
            return vectors
        return vectors[..., : self.correction_matrix.shape[0]] + vectors @ self.correction_matrix.T

    def transform_gradients(self, gradients: Array) -> Array:
        """Convert `gradients` to lasso coordinates, by the transpose of `to_position`."""
        if self.correction_matrix is None:
            return gradients
        transformed = gradients @ self.correction_matrix
        transformed[..., : gradients.shape[-1]] += gradients
        return transformed

    def to_coordinates(self, position: Array, fixed_mask: Array) -> Array:
        """Convert `position` to lasso coordinates. `fixed_mask` is the result of `extend_mask`."""
        if self.correction_matrix is None:
            return position
        references = self.l1_term.compute_references(position) * ~fixed_mask[len(position) :]
        vector = np.concatenate([position, references])
        # The contrasts are exact after one iteration, and the intercepts after the second.
        for _ in range(2):
            vector[: len(position)] = position - self.correction_matrix @ vector
        return vector

    def extend_mask(self, fixed_mask: Array) -> Array:
        """Extend a position's `fixed_mask` to lasso coordinates.

        The reference coefficient of a column with a fixed contrast is fixed at zero.
        """
        reference_masks = [fixed_mask[indices].any(1) for indices in self.l1_term.contrast_indices]
        return np.concatenate([fixed_mask, *reference_masks])


def build_lasso_coordinates(
    problem: Problem, l1_term: L1Term, member_index: int, fixed_mask: Array
) -> LassoCoordinates:
    """Return the lasso coordinates of one member, whose `fixed_mask` is (size,)."""
    size = len(fixed_mask)
    source_indices = np.concatenate(
        [np.arange(size), *(indices[:, 0] for indices in l1_term.contrast_indices)]
    )
    centring_entries = list(_iter_centring_entries(problem, member_index, fixed_mask))
    if not (centring_entries or l1_term.contrast_indices):
        return LassoCoordinates(l1_term, source_indices, correction_matrix=None)
    from scipy import sparse

    # A contrast is a class's coefficient minus that of the reference class.
    contrast_matrix = sparse.eye_array(size, len(source_indices), format="lil")
    start_index = size
    for indices in l1_term.contrast_indices:
        contrast_matrix[indices, start_index + np.arange(len(indices))[:, None]] = -1
        start_index += len(indices)
    centring_matrix = sparse.eye_array(size, format="lil")
    for intercept_indices, coefficient_indices, centres in centring_entries:
        centring_matrix[intercept_indices, coefficient_indices] = -centres[:, None]
    position_matrix = centring_matrix.tocsr() @ contrast_matrix.tocsr()
    centred_source_indices = np.concatenate(
        [np.zeros(0, int), *(indices for _, indices, _ in centring_entries)], axis=None
    )
    return LassoCoordinates(
        l1_term=l1_term,
        source_indices=source_indices,
        correction_matrix=position_matrix - sparse.eye_array(size, len(source_indices)),
        centred_indices=tuple(np.flatnonzero(np.isin(source_indices, centred_source_indices))),
    )


def _iter_centring_entries(
    problem: Problem, member_index: int, fixed_mask: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield a tuple for each predictor that has an unfixed intercept and columns to centre.

    It holds the intercept indices as (1, outputs), the coefficient indices of those columns as
    (columns, outputs), and the centres of the columns.
    """
    layout = problem.likelihood.layout
    dataset = problem.dataset.select_members(member_index)
    for predictor in problem.likelihood.predictors:
        if not predictor.intercept_name:
            continue
        intercept_indices = layout.get_parameter_indices(predictor.intercept_name)
        if fixed_mask[intercept_indices].any():
            continue
        design = dataset.columns[predictor.design_index]
        if dataset.weights is None:
            row_indices = np.arange(design.shape[0])
        else:
            row_indices = np.flatnonzero(dataset.weights)
        if not len(row_indices):
            continue
        sample = design[row_indices[:: 1 + len(row_indices) // _SAMPLE_ROW_COUNT]]
        sample = np.asarray(to_dense(sample), float)
        ranges = np.ptp(sample, axis=0)
        min_offsets = _MIN_OFFSET_TO_RANGE_RATIO * np.where(ranges > 0, ranges, 1)
        offset_mask = np.abs(sample[0]) > min_offsets
        if offset_mask.any():
            coefficient_indices = layout.get_parameter_indices(predictor.coef_name)[offset_mask]
            yield (
                intercept_indices.reshape(1, -1),
                coefficient_indices.reshape(offset_mask.sum(), -1),
                sample[:, offset_mask].mean(0),
            )
