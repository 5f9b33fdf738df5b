"""The limit of an ordinal fit in which some classes have no rows.

Cut points are stored as the first cut and the logarithms of the gaps. If the lowest class is empty,
the first cut diverges while the next gap compensates, along a curve that the general diagnosis
cannot follow. The data show which classes are empty, so their limits are set directly.
"""

from collections.abc import Callable

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.parameters.constraints import Ordered
from jaxml.parameters.layout import Slot
from jaxml.problems.builders import ProblemSpec
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis
from jaxml.runtime.arrays import Array, assign_leaves, take_leaves
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status, is_maximum_confirmed

_INFINITE_GAP = 100.0
_LOG_ZERO_GAP = -40.0
_LOSS_TOLERANCE = 0.01


def resolve_empty_classes(
    spec: ProblemSpec,
    problem: Problem,
    member_indices: Array,
    fixed_mask: Array,
    solution: Solution,
    get_dataset: Callable[[int], Dataset],
) -> Solution:
    """Return `solution` with each member that lacks a class refitted at the limit of its cuts.

    `solution` has an entry for each of `member_indices`. `get_dataset` maps one of those indices
    to that member's data.
    """
    slot = _find_cut_slot(spec)
    if slot is None or fixed_mask[slot.unconstrained_slice].any() or problem.l1_term is not None:
        return solution
    cut_slice = slot.unconstrained_slice
    irregular_mask = (solution.status != Status.CONVERGED) & is_maximum_confirmed(solution.status)
    occupied_mask = np.ones((len(member_indices), slot.shape[0] + 1), bool)
    for index in np.flatnonzero(irregular_mask).tolist():
        dataset = get_dataset(int(member_indices[index]))
        occupied_mask[index] = _find_occupied_classes(dataset, spec.model.response, slot)
    refit_indices = np.flatnonzero(~occupied_mask.all(1) & (occupied_mask.sum(1) > 1))
    if not len(refit_indices):
        return solution

    gap_signs = np.array([_compute_gap_signs(mask) for mask in occupied_mask[refit_indices]])
    initial_position = np.where(
        solution.divergence_signs != 0, solution.initial_position, solution.position
    )[refit_indices]
    initial_position[:, cut_slice] = _move_gaps_to_limits(
        slot.extract_unconstrained(solution.position[refit_indices]),
        occupied_mask[refit_indices],
        gap_signs,
    )
    refit_fixed_mask = np.tile(fixed_mask, (len(refit_indices), 1))
    refit_fixed_mask[:, cut_slice] = gap_signs != 0
    options = SolverOptions(initial_position, refit_fixed_mask)
    refit = maximise_likelihood(problem, member_indices[refit_indices], options)
    refit = allocate_null_basis(refit)
    accepted_mask = np.abs(refit.loss - solution.loss[refit_indices]) < _LOSS_TOLERANCE
    accepted_mask &= is_maximum_confirmed(refit.status)
    accepted_mask &= ~refit.null_basis[:, cut_slice].any((1, 2))
    for index in np.flatnonzero(accepted_mask).tolist():
        lowest_class = int(occupied_mask[refit_indices[index]].argmax())
        _record_divergent_cuts(refit, index, slot, gap_signs[index], lowest_class)
    refit = refit._replace(
        initial_position=solution.initial_position[refit_indices],
        step_count=refit.step_count + solution.step_count[refit_indices],
    )
    result = take_leaves(allocate_null_basis(solution), np.arange(len(member_indices)))
    assign_leaves(result, refit_indices[accepted_mask], take_leaves(refit, accepted_mask))
    return result


def find_cut_only_irregular_members(spec: ProblemSpec, solution: Solution) -> Array:
    """Return the mask of the members of an ordinal fit whose only irregular coordinates are cuts.

    Their class probabilities are determined, and equal their limits at `solution.position`.
    """
    slot = _find_cut_slot(spec)
    model = spec.model
    if slot is None or not model.columns[model.response].ordered:
        return np.zeros(len(solution.status), bool)
    irregular_mask = solution.undetermined_mask | (solution.divergence_signs != 0)
    irregular_mask[:, slot.unconstrained_slice] = False
    return ~irregular_mask.any(1) & np.isin(solution.status, (Status.BOUNDARY, Status.SEPARATED))


def _find_cut_slot(spec: ProblemSpec) -> Slot | None:
    """Return the only ordered vector of a model with independent rows and no random effects."""
    model = spec.model
    slots = [slot for slot in spec.layout.slots.values() if slot.constraint == Ordered()]
    if (
        len(slots) != 1
        or len(slots[0].shape) != 1
        or model.is_marginal
        or not model.has_independent_rows
    ):
        return None
    return slots[0]


def _find_occupied_classes(dataset: Dataset, response_index: int, slot: Slot) -> Array:
    """Return the mask of classes that have rows; all True if the response is not a class index."""
    response = np.asarray(dataset.columns[response_index])
    if dataset.weights is not None:
        response = response[np.asarray(dataset.weights) > 0]
    classes = np.arange(slot.shape[0] + 1)
    return np.isin(classes, response) | ~np.isin(response, classes).all()


def _compute_gap_signs(occupied_mask: Array) -> Array:
    """Return, for each coordinate of the cuts, 1 if its gap is infinite, -1 if zero, or else 0.

    Coordinate k > 0 is the logarithm of the width of class k.
    """
    classes = np.arange(len(occupied_mask) - 1)
    lowest_class, highest_class = np.flatnonzero(occupied_mask)[[0, -1]]
    infinite_mask = (classes <= lowest_class) | (classes >= highest_class)
    gap_signs = np.where(infinite_mask, 1, -1 * ~occupied_mask[:-1])
    gap_signs[0] = 0
    return gap_signs


def _move_gaps_to_limits(unconstrained: Array, occupied_mask: Array, gap_signs: Array) -> Array:
    """Return unconstrained cuts with the gaps at their limits and the first finite cut kept."""
    lowest_classes = occupied_mask.argmax(1)
    cuts = Ordered().to_constrained(unconstrained)
    first_finite_cuts = cuts[np.arange(len(unconstrained)), lowest_classes]
    result = np.select(
        [gap_signs > 0, gap_signs < 0], [np.log(_INFINITE_GAP), _LOG_ZERO_GAP], unconstrained
    )
    result[:, 0] = first_finite_cuts - _INFINITE_GAP * lowest_classes
    return result


def _record_divergent_cuts(
    solution: Solution, index: int, slot: Slot, gap_signs: Array, lowest_class: int
) -> None:
    """Record in `solution`, in place, the directions in which the cuts of entry `index` diverge."""
    directions = np.eye(len(gap_signs))
    # The first cut decreases as a gap below the first finite cut grows.
    directions[0, 1 : lowest_class + 1] = -_INFINITE_GAP
    directions = directions[:, gap_signs != 0]
    unused_columns = np.flatnonzero(~solution.null_basis[index].any(0))[: directions.shape[1]]
    solution.null_basis[index, slot.unconstrained_slice][:, unused_columns] = directions
    solution.covariance_factor[index, slot.unconstrained_slice][gap_signs != 0] = 0
    solution.divergence_signs[index, slot.unconstrained_slice] = gap_signs
    if lowest_class:
        solution.divergence_signs[index, slot.unconstrained_offset] = -1
    if solution.status[index] != Status.SEPARATED:
        solution.status[index] = Status.BOUNDARY
