"""`Solution`: the maximum of each member, and its status."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxml.runtime.arrays import BoolArray, FloatArray, IntArray
from jaxml.status import Status, is_maximum_confirmed


class Solution(NamedTuple):
    """Arrays with a leading member axis, in unconstrained coordinates.

    Attributes:
        position: The last iterate. It is finite for valid data, even where the estimate is not.
        loss: The loss at `position`, or minus infinity if the loss has no lower bound.
        covariance_factor: `F` such that `F @ F.T` is the covariance of any function that is
            constant along `null_basis`. It has no columns if the solver formed no Hessian.
        null_basis: Its non-zero columns are the directions in which the data determine no finite
            value. It has no columns if no member has such a direction.
        divergence_signs: +1 or -1 for a coordinate whose estimate is infinite, otherwise 0.
        undetermined_mask: The coordinates that the data do not determine.
        nonregular_mask: The coordinates that have an estimate but no standard error, as at a
            non-smooth maximum.
        maximum_count: The number of distinct maxima found from several starts; 0 for one start.
        has_diverged: Whether the user's optimiser reached a loss that is not finite.
    """

    position: FloatArray
    loss: FloatArray
    covariance_factor: FloatArray
    null_basis: FloatArray
    status: IntArray
    step_count: IntArray
    divergence_signs: IntArray
    undetermined_mask: BoolArray
    nonregular_mask: BoolArray
    initial_position: FloatArray
    maximum_count: IntArray
    has_diverged: BoolArray

    @property
    def has_finite_maximum(self) -> BoolArray:
        """Whether the loss has a confirmed finite infimum, attained or not."""
        return is_maximum_confirmed(self.status) & np.isfinite(self.loss)

    @property
    def confirmed_loss(self) -> FloatArray:
        """The loss where `has_finite_maximum` holds, and infinity elsewhere."""
        return np.where(self.has_finite_maximum, self.loss, np.inf)

    def reject_maxima(self, member_mask: BoolArray) -> "Solution":
        """Return a copy in which the selected members are `NOT_CONVERGED`, with no diagnosis."""
        is_kept = ~member_mask[:, None]
        return self._replace(
            status=np.where(member_mask, np.int8(Status.NOT_CONVERGED), self.status),
            divergence_signs=self.divergence_signs * is_kept,
            undetermined_mask=self.undetermined_mask & is_kept,
            nonregular_mask=self.nonregular_mask & is_kept,
        )


def create_unconverged_solution(
    position: FloatArray, loss: FloatArray, covariance_factor: FloatArray, step_count: IntArray
) -> Solution:
    """Return a solution with the status `NOT_CONVERGED`, for the caller to fill in."""
    member_count = len(loss)
    return Solution(
        position=position,
        loss=loss,
        covariance_factor=covariance_factor,
        null_basis=np.zeros((*position.shape, 0)),
        status=np.full(member_count, Status.NOT_CONVERGED, np.int8),
        step_count=step_count,
        divergence_signs=np.zeros(position.shape, np.int8),
        undetermined_mask=np.zeros(position.shape, bool),
        nonregular_mask=np.zeros(position.shape, bool),
        initial_position=position.copy(),
        maximum_count=np.zeros(member_count, int),
        has_diverged=np.zeros(member_count, bool),
    )


def allocate_null_basis(solution: Solution) -> Solution:
    """Return `solution` with a `null_basis` of zeros if it had no columns."""
    if solution.null_basis.size:
        return solution
    return solution._replace(null_basis=np.zeros_like(solution.covariance_factor))


def align_solution_shapes(solutions: Sequence[Solution]) -> list[Solution]:
    """Give every solution a `null_basis` if any has one, so that they can be concatenated."""
    if any(solution.null_basis.size for solution in solutions):
        return list(map(allocate_null_basis, solutions))
    return list(solutions)
