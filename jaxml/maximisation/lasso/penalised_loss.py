"""A smooth loss plus an elastic net penalty, and its quadratic model on a working set.

The *working set* holds the non-zero coordinates, and the zero ones whose gradient is close to their
`l1` weight. The Hessian is formed only there, and steps read only those columns of a dense design.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxml.maximisation.lasso.coordinates import LassoCoordinates, build_lasso_coordinates
from jaxml.objectives.interface import Objective
from jaxml.objectives.l1 import sum_elastic_net
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, is_sparse
from jaxml.solvers import active_set, tolerances
from jaxml.solvers.active_set import DenseHessian, MatrixFreeHessian, WorkingSetHessian

_MAX_FULL_HESSIAN_SIZE = 64
"""Up to this many coordinates, the working set contains all of them."""

_MAX_DENSE_HESSIAN_SIZE = 2000
"""The largest working set whose Hessian is formed. A larger one uses Hessian-vector products."""

_CANDIDATE_GRADIENT_FRACTION = 0.5
"""A zero coordinate may enter a working set if its gradient is this fraction of its `l1` weight.
Along a path, such a set lasts for several strengths."""

_MIN_ENTERING_COUNT = 32
"""This many zero coordinates may enter a working set, or as many as are non-zero if that's more."""

_MIN_DIVERGENT_DISPLACEMENT = 12.0
"""The displacement on the link scale above which a coordinate may be diverging."""

_DIVERGENCE_WINDOW = 3.0
"""The loss must still have decreased over this last part of that displacement."""

MIN_RELATIVE_STEP = 1e-10
"""A smaller step counts as zero. No contraction of the decrement can be observed after it."""


class LassoIterate(NamedTuple):
    """A point in lasso coordinates. `loss` includes the whole penalty, `gradient` only its `l2`.

    If `is_screened`, the gradient was not computed outside a working set, and is 0 there.
    """

    position: Array
    loss: Array
    gradient: Array
    is_screened: bool = False


class LocalApproximation(NamedTuple):
    """The smooth loss on a working set.

    Attributes:
        hessian: Its Hessian, with that of the `l2` penalty.
        screened_objective: An objective that reads only the working set's design columns, if any.
    """

    hessian: WorkingSetHessian
    screened_objective: Objective | None = None


@dataclasses.dataclass(frozen=True)
class ElasticNetLoss:
    """One member's `smooth_objective` plus the elastic net, as a function of lasso coordinates.

    The weights and masks have one entry for each lasso coordinate. `link_scale_mask` selects the
    logs and logits of constrained parameters.
    """

    problem: Problem
    smooth_objective: Objective
    coordinates: LassoCoordinates
    l1_weights: Array
    l2_weights: Array
    unfixed_mask: Array
    link_scale_mask: Array
    total_weight: float

    def evaluate_iterate(self, vector: Array) -> LassoIterate:
        """Return the iterate at `vector`. Its loss is NaN if the gradient is not finite."""
        return self._evaluate_objective(self.smooth_objective, vector)

    def _evaluate_on_working_set(
        self, approximation: LocalApproximation, vector: Array
    ) -> LassoIterate:
        if approximation.screened_objective is None:
            return self.evaluate_iterate(vector)
        iterate = self._evaluate_objective(approximation.screened_objective, vector)
        working_indices = approximation.hessian.column_indices
        gradient = np.zeros_like(iterate.gradient)
        gradient[working_indices] = iterate.gradient[working_indices]
        return iterate._replace(gradient=gradient, is_screened=True)

    def _evaluate_objective(self, objective: Objective, vector: Array) -> LassoIterate:
        loss, gradient, _ = objective.evaluate_gradient(self._to_position(vector))
        loss = np.float64(loss if np.isfinite(gradient.sum()) else np.nan)
        gradient = self.coordinates.transform_gradients(gradient.astype(float))
        return self.add_signed_penalty(LassoIterate(vector, loss, gradient), 1)

    def add_signed_penalty(self, iterate: LassoIterate, sign: int) -> LassoIterate:
        """Add (`sign=1`) or subtract (`sign=-1`) the penalty, without a pass over the data."""
        penalty = sum_elastic_net(iterate.position, self.l1_weights, self.l2_weights)
        gradient = iterate.gradient + sign * self.l2_weights * iterate.position
        return LassoIterate(iterate.position, iterate.loss + sign * penalty, gradient)

    def compute_active_mask(self, iterate: LassoIterate, weight_fraction: float) -> Array:
        """Return the unfixed coordinates that are non-zero or have a large gradient.

        A gradient is large if it is at least `weight_fraction` of the coordinate's `l1` weight.
        """
        large_gradient_mask = np.abs(iterate.gradient) >= weight_fraction * self.l1_weights
        return self.unfixed_mask & ((iterate.position != 0) | large_gradient_mask)

    def build_approximation(self, iterate: LassoIterate) -> LocalApproximation:
        """Select a working set from the whole gradient, and evaluate the Hessian on it."""
        position = self._to_position(iterate.position)
        working_indices = self._select_working_set(iterate)
        size = len(self.l1_weights)
        has_sparse_data = any(map(is_sparse, self.problem.dataset.columns))
        if has_sparse_data or len(working_indices) > _MAX_DENSE_HESSIAN_SIZE:
            return LocalApproximation(self._create_hessian_operator(position))
        affordable_size = min(2 * len(working_indices), _MAX_DENSE_HESSIAN_SIZE)
        if size <= max(_MAX_FULL_HESSIAN_SIZE, affordable_size):
            working_indices = np.arange(size)
        screened_objective = None
        if len(working_indices) < size:
            coordinate_mask = position != 0
            coordinate_mask[self.coordinates.source_indices[working_indices]] = True
            screened_objective = self.smooth_objective.restrict_to_coordinates(coordinate_mask)
        if len(working_indices) == size and not self.coordinates.centred_indices:
            hessian = self.smooth_objective.evaluate_derivatives(position).curvature.astype(float)
            products = self.coordinates.transform_gradients(hessian).T
        else:
            directions = self._to_position(1.0 * (working_indices[:, None] == np.arange(size)))
            objective = screened_objective or self.smooth_objective
            derivatives = objective.evaluate_hessian_products(position, directions)
            products = derivatives.curvature.astype(float)
        matrix = self.coordinates.transform_gradients(products)[:, working_indices]
        matrix = (matrix + matrix.T) / 2 + np.diag(self.l2_weights[working_indices])
        return LocalApproximation(DenseHessian(working_indices, matrix), screened_objective)

    def _select_working_set(self, iterate: LassoIterate) -> Array:
        """Return the indices of the non-zero coordinates, and of the zeros with most gradient."""
        zero_mask = (iterate.position == 0) & (self.l1_weights > 0)
        candidate_mask = self.compute_active_mask(iterate, _CANDIDATE_GRADIENT_FRACTION)
        nonzero_indices = np.flatnonzero(candidate_mask & ~zero_mask)
        zero_indices = np.flatnonzero(candidate_mask & zero_mask)
        abs_gradient = np.abs(iterate.gradient[zero_indices])
        l1_weights = self.l1_weights[zero_indices]
        order = np.argsort(-abs_gradient / l1_weights)
        tied_count = np.count_nonzero(np.isclose(abs_gradient, l1_weights))
        entering_count = max(_MIN_ENTERING_COUNT, len(nonzero_indices)) + tied_count
        return np.union1d(nonzero_indices, zero_indices[order[:entering_count]])

    def _create_hessian_operator(self, position: Array) -> MatrixFreeHessian:
        smooth_matvec = self.smooth_objective.create_hessian_matvec(position)

        def multiply_with_penalty(vector: Array) -> Array:
            product = smooth_matvec(self._to_position(vector)).astype(float)
            return self.coordinates.transform_gradients(product) + self.l2_weights * vector

        smooth_diagonal = self.smooth_objective.estimate_hessian_diagonal(position).diagonal
        diagonal = smooth_diagonal[self.coordinates.source_indices] + self.l2_weights
        for index in self.coordinates.centred_indices:
            unit_vector = 1.0 * (np.arange(len(diagonal)) == index)
            diagonal[index] = multiply_with_penalty(unit_vector)[index]
        return MatrixFreeHessian(np.arange(len(diagonal)), diagonal, multiply_with_penalty)

    def _to_position(self, vectors: Array) -> Array:
        return self.coordinates.to_position(vectors).astype(self.problem.dtype)

    def compute_rounding_decrement(
        self, hessian: WorkingSetHessian, iterate: LassoIterate
    ) -> Array:
        """Return the decrement that rounding error alone can cause."""
        # A centred intercept is rounded at the magnitude that it has in the position.
        magnitudes = np.abs(iterate.position)
        position = self._to_position(iterate.position)
        magnitudes[: len(position)] = np.maximum(magnitudes[: len(position)], np.abs(position))
        working_magnitudes = magnitudes[hessian.column_indices].astype(self.problem.dtype)
        return 4 * tolerances.compute_rounding_decrement(working_magnitudes, hessian.diagonal)

    def solve_newton_subproblem(
        self, hessian: WorkingSetHessian, iterate: LassoIterate
    ) -> tuple[Array, float]:
        """Return the minimiser of the quadratic model plus the `l1` penalty, and the decrement."""
        working_indices = hessian.column_indices
        position = iterate.position
        target = position.copy()
        subproblem = [
            array[working_indices]
            for array in (iterate.gradient, position, self.l1_weights, self.unfixed_mask)
        ]
        target[working_indices] = active_set.minimise_l1_quadratic(hessian, *subproblem)
        if isinstance(hessian, DenseHessian) and not hessian.is_convex:
            convex_hessian = hessian.make_convex()
            target[working_indices] = active_set.minimise_l1_quadratic(convex_hessian, *subproblem)
        penalty_decrease = self.l1_weights * (np.abs(position) - np.abs(target))
        return target, float((iterate.gradient * (position - target) + penalty_decrease).sum())

    def find_divergence_signs(
        self, history: list[LassoIterate], iterate: LassoIterate, rounding_decrement: Array
    ) -> Array:
        """Return the sign of a link-scale coordinate along which the loss is unbounded; else 0.

        Its displacement must be large, and either the density is as narrow as floating point can
        represent, or there are enough non-zero coefficients to fit every row. Further steps would
        only let rounding error activate zero coefficients.
        """
        initial_iterate = history[0] if history else iterate
        displacements = (iterate.position - initial_iterate.position) * self.link_scale_mask
        nonzero_count = np.count_nonzero(iterate.position * self.unfixed_mask)
        can_interpolate = nonzero_count > self.problem.term_count > 0
        max_rounding = 4 * tolerances.MAX_ROUNDING_DECREMENT_PER_ROW * self.total_weight
        is_degenerate = can_interpolate or rounding_decrement > max_rounding
        index = np.abs(displacements).argmax()
        if abs(displacements[index]) < _MIN_DIVERGENT_DISPLACEMENT or not is_degenerate:
            return np.zeros_like(displacements)
        *_, window_start = (
            earlier
            for earlier in history
            if abs(earlier.position[index] - iterate.position[index]) > _DIVERGENCE_WINDOW
        )
        is_decreasing = window_start.loss > iterate.loss + 1
        return np.sign(displacements) * (np.arange(len(displacements)) == index) * is_decreasing

    def run_line_search(
        self,
        approximation: LocalApproximation,
        iterate: LassoIterate,
        target: Array,
        decrement: float,
    ) -> LassoIterate:
        """Backtrack from `target` until the loss decreases enough, or else return `iterate`.

        The first trial changes no link-scale coordinate by more than 2.
        """
        step = target - iterate.position
        step_fraction = 2 / max(2, np.abs(step * self.link_scale_mask).max())
        # Near the minimum, the change in the loss is smaller than its rounding error.
        noise = tolerances.estimate_loss_noise(iterate.loss, self.problem.dtype)
        slack = noise * (decrement < noise)
        while step_fraction > MIN_RELATIVE_STEP:
            vector = target if step_fraction == 1 else iterate.position + step_fraction * step
            trial = self._evaluate_on_working_set(approximation, vector)
            if trial.loss <= iterate.loss - 1e-4 * step_fraction * decrement + slack:
                return trial
            step_fraction /= 4
        return iterate


def create_elastic_net_loss(
    problem: Problem, member_index: int, fixed_mask: Array, initial_position: Array
) -> ElasticNetLoss:
    l1_term = problem.l1_term
    assert l1_term is not None
    coordinates = build_lasso_coordinates(problem, l1_term, member_index, fixed_mask)
    penalty_scale = l1_term.compute_scale(initial_position)
    return ElasticNetLoss(
        problem=problem,
        smooth_objective=problem.create_objective(member_index),
        coordinates=coordinates,
        l1_weights=penalty_scale * l1_term.l1_weights[coordinates.source_indices],
        l2_weights=penalty_scale * l1_term.l2_weights[coordinates.source_indices],
        unfixed_mask=~coordinates.extend_mask(fixed_mask),
        link_scale_mask=problem.likelihood.layout.link_scale_mask[coordinates.source_indices],
        total_weight=problem.total_weights[member_index],
    )
