"""The engine's entry point: solve from each start, diagnose, and keep the highest maximum."""

import numpy as np

from jaxml.maximisation.restarts import run_restarts
from jaxml.maximisation.solvers import SolverOutcome, create_solver, diagnose_outcome
from jaxml.maximisation.starts import compute_starts, select_best_start
from jaxml.maximisation.strategy import DEFAULT_STRATEGY, Strategy
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import FloatArray, IntArray, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_PILOT_STEP_COUNT = 30
_RANKING_STEP_COUNT = 3

_MAX_START_ROW_COUNT = 2_000_000
"""With more rows, starts come from the sample alone: a mixture's hold several values per row."""


def maximise_likelihood(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    strategy: Strategy = DEFAULT_STRATEGY,
) -> Solution:
    """Return the maximum of each member's penalised likelihood, with its status."""
    starts = compute_starts(problem.pilot_problem, member_indices, options, strategy)
    if starts.shape[1] == 1:
        solution = _solve_from_start(problem, member_indices, starts[:, 0], options, strategy)
    else:
        if problem.pilot_problem is not problem and isinstance(strategy.starts, int | None):
            starts = _screen_starts(problem, member_indices, starts[:, 0], options, strategy)
        solution = _solve_from_best_start(problem, member_indices, starts, options, strategy)
    if create_solver(problem, strategy).supports_restarts(options) and problem.is_diagnosable:
        return run_restarts(problem, member_indices, options.fixed_mask, solution)
    return solution


def _solve_from_start(
    problem: Problem,
    member_indices: IntArray,
    start: FloatArray,
    options: SolverOptions,
    strategy: Strategy,
) -> Solution:
    solver = create_solver(problem, strategy)
    outcome = solver.solve(problem, member_indices, options._replace(initial_position=start))
    return solver.diagnose(problem, member_indices, options.fixed_mask, outcome)


def _solve_from_best_start(
    problem: Problem,
    member_indices: IntArray,
    starts: FloatArray,
    options: SolverOptions,
    strategy: Strategy,
) -> Solution:
    """Return each member's highest finite maximum, with the number of distinct maxima found."""
    member_count, start_count, _ = starts.shape
    outcome = _solve_each_start(problem, member_indices, starts, options, strategy)
    tolerance = tolerances.EQUAL_MAXIMA_TOLERANCE * problem.loss_scales[member_indices, None]
    confirmed_losses = outcome.solution.confirmed_loss.reshape(member_count, start_count)
    maximum_count = _count_distinct_losses(confirmed_losses, tolerance)
    all_losses = np.nan_to_num(outcome.solution.loss, nan=np.inf, neginf=-np.inf)
    losses = np.where(
        maximum_count[:, None] > 0, confirmed_losses, all_losses.reshape(member_count, start_count)
    )
    best_indices = np.arange(member_count) * start_count + select_best_start(losses, tolerance)
    outcome = take_leaves(outcome, best_indices)

    if strategy.monitor or strategy.training:
        # The trajectory and the status of a user's optimiser must describe one start.
        best_start = outcome.solution.initial_position
        solution = _solve_from_start(problem, member_indices, best_start, options, strategy)
    else:
        solution = diagnose_outcome(problem, member_indices, options.fixed_mask, outcome)
    return solution._replace(maximum_count=maximum_count)


def _solve_each_start(
    problem: Problem,
    member_indices: IntArray,
    starts: FloatArray,
    options: SolverOptions,
    strategy: Strategy,
) -> SolverOutcome:
    """Return one entry for each member and start. Only those that could be best are diagnosed."""
    member_count, start_count, size = starts.shape
    repeated_indices = member_indices.repeat(start_count)
    solver = create_solver(problem, Strategy(training=strategy.training))
    options = options._replace(initial_position=starts.reshape(-1, size))
    solution, needs_diagnosis = solver.solve(problem, repeated_indices, options)

    best_losses = solution.confirmed_loss.reshape(member_count, start_count).min(1)
    tolerance = tolerances.EQUAL_MAXIMA_TOLERANCE * problem.loss_scales[member_indices]
    could_be_best = solution.loss < (best_losses - tolerance).repeat(start_count)
    contenders = SolverOutcome(solution, needs_diagnosis & could_be_best)
    solution = diagnose_outcome(problem, repeated_indices, options.fixed_mask, contenders)
    return SolverOutcome(solution, needs_diagnosis & ~could_be_best)


def _count_distinct_losses(losses: FloatArray, tolerance: FloatArray) -> IntArray:
    sorted_losses = np.sort(losses)
    with np.errstate(invalid="ignore"):
        is_new = np.diff(sorted_losses, prepend=-np.inf) > tolerance
    return (is_new & np.isfinite(sorted_losses)).sum(1)


def _screen_starts(
    problem: Problem,
    member_indices: IntArray,
    first_start: FloatArray,
    options: SolverOptions,
    strategy: Strategy,
) -> FloatArray:
    """Return a few starts for one large data set, with shape (1, starts, coordinates).

    They are computed on a sample that includes the least likely rows, since a rare cluster may
    have a maximum of its own. Unless the user gave a count, each distinct maximum of the sample
    then replaces all the starts that led to it.
    """
    pilot_options = SolverOptions(
        first_start, options.fixed_mask, max_steps=_PILOT_STEP_COUNT, decrement_tolerance=1.0
    )
    pilot = run_solver(problem.pilot_problem, member_indices, pilot_options)
    sample = problem.sample_with_outliers(pilot.position[0])
    starts = compute_starts(sample, member_indices, options, strategy)
    if strategy.starts is not None:
        return starts
    solution = _solve_each_start(sample, member_indices, starts, options, strategy).solution
    if not solution.has_finite_maximum.any():
        return starts

    losses = solution.confirmed_loss
    tolerance = tolerances.EQUAL_MAXIMA_TOLERANCE * problem.loss_scales[0]
    is_duplicate = np.tril(np.isclose(losses[:, None], losses, 0, tolerance), -1).any(1)
    is_converged = solution.status == Status.CONVERGED
    positions = np.where(is_converged[:, None], solution.position, starts[0])
    candidates = positions[solution.has_finite_maximum & ~is_duplicate]
    if problem.term_count <= _MAX_START_ROW_COUNT:
        # A narrow peak may be too faint in the sample, yet show in a start from all rows.
        best_start = _find_best_full_start(problem, member_indices, options, strategy)
        candidates = np.vstack([candidates, best_start])
    return candidates[None]


def _find_best_full_start(
    problem: Problem, member_indices: IntArray, options: SolverOptions, strategy: Strategy
) -> FloatArray:
    """Rank the starts from all rows after a few steps, since their own losses say little."""
    (starts,) = compute_starts(problem, member_indices, options, strategy)
    ranking_options = SolverOptions(
        starts, options.fixed_mask, max_steps=_RANKING_STEP_COUNT, decrement_tolerance=1.0
    )
    losses = run_solver(problem, member_indices.repeat(len(starts)), ranking_options).loss
    return starts[np.nan_to_num(losses, nan=np.inf).argmin()]
