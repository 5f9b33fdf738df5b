"""The value that a diagnosis rule returns to the loop in `rules.py`.

A rule may explain only some coordinates, such as those on a support boundary. The loop then fixes
them, diagnoses the others, and merges the two partial solutions.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxml.diagnosis.information import DiagnosticPoint
from jaxml.problems.solution import Solution, allocate_null_basis, create_unconverged_solution
from jaxml.runtime.arrays import Array
from jaxml.status import Status


class RuleAction(IntEnum):
    """What the loop does next with one member."""

    NEXT_RULE = 0  # The rule does not explain the point.
    FINALISE = 1  # The solution is the complete diagnosis.
    FIX_COORDINATES = 2  # The solution explains `newly_fixed_mask`. Diagnose the other coordinates.
    RESTART = 3  # The solution's position is better. Run the solver again from there.


class RuleResult(NamedTuple):
    """The outcome of one rule, with the members on the first axis of every array.

    Attributes:
        action: A `RuleAction` for each member.
        solution: The complete or partial diagnosis, or the position to restart from.
        newly_fixed_mask: (members, size). The coordinates that `FIX_COORDINATES` fixes.
    """

    action: Array
    solution: Solution
    newly_fixed_mask: Array


def create_empty_rule_result(point: DiagnosticPoint) -> RuleResult:
    """Return a result to fill in: `NEXT_RULE`, `CONVERGED`, and a covariance factor of NaN."""
    covariance_factor = np.full_like(point.whitened_axes, np.nan)
    step_count = np.zeros_like(point.step_count)
    solution = create_unconverged_solution(
        point.position.copy(), point.loss.copy(), covariance_factor, step_count
    )
    solution = allocate_null_basis(solution)
    solution.status[:] = Status.CONVERGED
    return RuleResult(
        action=np.full(len(step_count), RuleAction.NEXT_RULE),
        solution=solution,
        newly_fixed_mask=np.zeros_like(point.fixed_mask),
    )


def merge_partial_solutions(earlier: Solution, later: Solution) -> Solution:
    """Merge the diagnosis of the coordinates fixed `earlier` with the `later` one of the others."""
    converged_mask = later.status == Status.CONVERGED
    earlier_status_mask = converged_mask | (earlier.status == Status.BOUNDARY)
    earlier_factor_mask = converged_mask & ~np.isnan(earlier.covariance_factor).any((1, 2))
    return later._replace(
        status=np.where(earlier_status_mask, earlier.status, later.status),
        covariance_factor=np.where(
            earlier_factor_mask[:, None, None], earlier.covariance_factor, later.covariance_factor
        ),
        null_basis=earlier.null_basis + later.null_basis,
        divergence_signs=earlier.divergence_signs + later.divergence_signs,
        undetermined_mask=earlier.undetermined_mask | later.undetermined_mask,
        nonregular_mask=earlier.nonregular_mask | later.nonregular_mask,
    )
