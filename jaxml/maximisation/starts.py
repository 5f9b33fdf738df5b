"""The initial positions of a fit: the model's, the user's, and random ones."""

import numpy as np

from jaxml.diagnosis import probes
from jaxml.maximisation.strategy import Strategy
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, BoolArray, FloatArray, IntArray, get_namespace
from jaxml.solvers.loop import SolverOptions


def compute_starts(
    problem: Problem, member_indices: IntArray, options: SolverOptions, strategy: Strategy
) -> FloatArray:
    """Return initial positions with shape (members, starts, coordinates)."""
    data_start_mask = strategy.data_start_mask
    if data_start_mask is None:
        data_start_mask = np.zeros((), bool)
    starts = problem.compute_initial_positions(
        member_indices, options.initial_position, data_start_mask
    )
    start_count = starts.shape[1]
    if np.any(options.fixed_mask) and data_start_mask.any() and start_count == 1:
        starts = _move_into_support(problem, member_indices, starts[:, 0], data_start_mask)[:, None]

    requested = strategy.starts
    if requested is None:
        return starts
    if not isinstance(requested, int):
        requested = requested[member_indices] if requested.ndim == 3 else requested
        starts = np.where(np.isnan(requested) | options.fixed_mask, starts[:, :1], requested)
        # NaN gives a member whose requested start is out of range the status `INVALID_DATA`.
        return np.where(np.isinf(requested), np.nan, starts)
    if requested <= start_count:
        return starts[:, :requested]
    offsets = _draw_offsets(problem, member_indices, starts[:, 0], requested - start_count)
    return np.hstack([starts, starts[:, :1] + offsets * ~options.fixed_mask])


def select_best_start(losses: Array, tolerance: Array) -> Array:
    """Return the index of the first loss within `tolerance` of the minimum along the last axis.

    Taking the first of equal maxima keeps a mixture's components in their initial order.
    """
    return get_namespace(losses).argmax(losses <= losses.min(-1, keepdims=True) + tolerance, -1)


def _draw_offsets(
    problem: Problem, member_indices: IntArray, position: FloatArray, count: int
) -> FloatArray:
    """Return random offsets of up to 30 times the distance that changes a row's loss by 1/2."""
    member_count, size = position.shape
    directions = probes.build_signed_unit_vectors(np.arange(size), size).reshape(-1, size)
    directions = np.broadcast_to(directions, (member_count, 2 * size, size))
    loss = problem.compute_loss(member_indices, position)
    target_loss = loss + problem.total_weights[member_indices] / 2
    distances = probes.find_distance_to_loss(
        problem, member_indices, position, directions, target_loss
    )
    distances = np.nan_to_num(distances.reshape(-1, size, 2).min(2), posinf=1)
    scales = distances[:, None] * np.geomspace(0.5, 30, count)[:, None]
    scales = np.where(problem.likelihood.layout.link_scale_mask, 1, scales)
    return np.random.default_rng(0).normal(size=(count, size)) * scales


def _move_into_support(
    problem: Problem, member_indices: IntArray, position: FloatArray, data_start_mask: BoolArray
) -> FloatArray:
    """Change one coordinate of each start that has an infinite loss, in place.

    A model's start ignores fixed parameters, which may move the support away from the data.
    """
    indices = np.flatnonzero(np.isinf(problem.compute_loss(member_indices, position)))
    if not len(indices):
        return position
    layout = problem.likelihood.layout
    coefficient_mask = layout.build_mask(
        {predictor.coef_name: True for predictor in problem.likelihood.predictors}
    )
    movable_indices = np.flatnonzero(data_start_mask & ~coefficient_mask)
    unit_vectors = movable_indices[:, None] == np.arange(layout.size)
    step_sizes = np.append(0, np.outer([1, -1], 2.0 ** np.arange(-8, 32)))
    offsets = np.concatenate([step_size * unit_vectors for step_size in step_sizes])
    trials = position[indices, None] + offsets
    if trials.size:
        best_indices = problem.compute_loss_grid(member_indices[indices], trials).argmin(1)
        position[indices] = trials[np.arange(len(indices)), best_indices]
    return position
