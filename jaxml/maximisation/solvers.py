"""`Solver`, and its implementations: Newton's method, a user's optax optimiser, and the lasso's."""

import dataclasses
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxml.diagnosis.diagnose import diagnose_in_chunks
from jaxml.maximisation.lasso.members import solve_lasso
from jaxml.maximisation.lasso.proximal import WarmStart
from jaxml.maximisation.sample_shortcut import solve_from_sample
from jaxml.maximisation.strategy import Strategy
from jaxml.maximisation.tie_check import resolve_possible_ties
from jaxml.maximisation.training import TrainingOptions, run_optimizer
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis, create_unconverged_solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import BoolArray, IntArray, assign_leaves, take_leaves
from jaxml.solvers import tolerances
from jaxml.solvers.loop import DEFAULT_MAX_STEPS, SolverOptions, SolverResult
from jaxml.solvers.monitor import SolverMonitor
from jaxml.status import Status

_MAX_DIAGNOSED_OPTAX_SIZE = 100
"""An uncertified optax fit with more parameters, such as a network, stays `NOT_CONVERGED`."""

_CERTIFICATION_STEP_COUNT = 3


class SolverOutcome(NamedTuple):
    """A solution before diagnosis, and the members whose status diagnosis should decide."""

    solution: Solution
    needs_diagnosis: BoolArray


class Solver(ABC):
    """Minimises each member's loss from one start. `create_solver` chooses the implementation."""

    @abstractmethod
    def solve(
        self, problem: Problem, member_indices: IntArray, options: SolverOptions
    ) -> SolverOutcome:
        """Start at `options.initial_position`, which has one row for each member."""

    def diagnose(
        self,
        problem: Problem,
        member_indices: IntArray,
        fixed_mask: BoolArray,
        outcome: SolverOutcome,
    ) -> Solution:
        """Return the final solution, given the outcome of `solve`."""
        return diagnose_outcome(problem, member_indices, fixed_mask, outcome)

    def supports_restarts(self, options: SolverOptions) -> bool:
        """Return whether a better maximum from another start may replace this solver's result."""
        return False


@dataclasses.dataclass(frozen=True)
class NewtonSolver(Solver):
    """Newton's method in a trust region.

    Attributes:
        is_refit: Whether the start comes from an earlier solve, rather than from the model.
    """

    monitor: SolverMonitor | None
    is_refit: bool

    def solve(
        self, problem: Problem, member_indices: IntArray, options: SolverOptions
    ) -> SolverOutcome:
        result = self._run_loop(problem, member_indices, options)
        if not self.is_refit:
            result = resolve_possible_ties(problem, member_indices, options, result)
        solution = create_unconverged_solution(
            result.position.astype(float, copy=False),
            result.loss.astype(float, copy=False),
            result.covariance_factor.astype(float, copy=False),
            result.step_count.astype(int, copy=False),
        )
        # Diagnosis takes further steps, so a solve that the user's `max_steps` interrupted is
        # diagnosed only if it was stationary already.
        max_decrement = tolerances.compute_target_decrement(np.inf, problem.dtype)
        is_stationary = result.decrement <= max_decrement
        is_interrupted = (result.step_count >= options.max_steps) & _has_step_limit(options)
        is_candidate = is_stationary | (result.is_done & ~is_interrupted)
        return _create_outcome(
            problem, member_indices, options, solution, result.is_certified, is_candidate
        )

    def supports_restarts(self, options: SolverOptions) -> bool:
        return not _has_step_limit(options)

    def _run_loop(
        self, problem: Problem, member_indices: IntArray, options: SolverOptions
    ) -> SolverResult:
        if self.monitor or self.is_refit:
            is_whole_batch = len(member_indices) == len(problem.total_weights) > 1
            return run_solver(
                problem,
                member_indices,
                options,
                needs_factor=True,
                monitor=self.monitor,
                is_initial=is_whole_batch,
            )
        problem = problem.prepare_for_initial_solve()
        return solve_from_sample(problem, options) or run_solver(
            problem, member_indices, options, needs_factor=True, is_initial=True
        )


@dataclasses.dataclass(frozen=True)
class OptaxSolver(Solver):
    """A user's optimiser. The estimates are its last iterate, which Newton steps only certify."""

    training: TrainingOptions
    monitor: SolverMonitor | None

    def solve(
        self, problem: Problem, member_indices: IntArray, options: SolverOptions
    ) -> SolverOutcome:
        state = run_optimizer(problem, member_indices, options, self.training, self.monitor)
        member_count, size = state.position.shape
        column_count = size if problem.has_dense_hessian and state.is_stationary.any() else 0
        solution = create_unconverged_solution(
            state.position.astype(float),
            state.loss.astype(float),
            np.zeros((member_count, size, column_count)),
            state.step_count,
        )
        solution.has_diverged[:] = state.has_diverged

        is_certified = np.zeros(member_count, bool)
        is_candidate = state.is_stationary & (size <= _MAX_DIAGNOSED_OPTAX_SIZE)
        indices = np.flatnonzero(state.is_stationary)
        if len(indices):
            check_options = SolverOptions(
                state.position[indices], options.fixed_mask, max_steps=_CERTIFICATION_STEP_COUNT
            )
            result = run_solver(problem, member_indices[indices], check_options, needs_factor=True)
            resolved = resolve_possible_ties(problem, member_indices[indices], options, result)
            loss_tolerance = (
                tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices[indices]]
            )
            is_maximum = resolved.loss >= result.loss - loss_tolerance
            is_certified[indices] = resolved.is_certified & is_maximum
            is_candidate[indices] &= is_maximum
            solution.covariance_factor[indices] = resolved.covariance_factor
        return _create_outcome(
            problem, member_indices, options, solution, is_certified, is_candidate
        )

    def diagnose(
        self,
        problem: Problem,
        member_indices: IntArray,
        fixed_mask: BoolArray,
        outcome: SolverOutcome,
    ) -> Solution:
        """The status describes the optimiser's last iterate, so diagnosis may not improve it."""
        position = outcome.solution.position.copy()
        loss = outcome.solution.loss.copy()
        step_count = outcome.solution.step_count.copy()
        solution = diagnose_outcome(problem, member_indices, fixed_mask, outcome)
        is_improved = np.isfinite(solution.loss) & (
            solution.loss < loss - tolerances.EQUAL_MAXIMA_TOLERANCE
        )
        is_rejected = is_improved | (solution.status == Status.NOT_CONVERGED)
        return solution.reject_maxima(is_rejected)._replace(
            position=position,
            loss=np.where(np.isinf(solution.loss), solution.loss, loss),
            step_count=step_count,
        )


@dataclasses.dataclass(frozen=True)
class ProximalNewtonSolver(Solver):
    """The solver for an `l1` term. Its optimality conditions decide the status."""

    warm_start: WarmStart | None

    def solve(
        self, problem: Problem, member_indices: IntArray, options: SolverOptions
    ) -> SolverOutcome:
        solution = solve_lasso(problem, member_indices, options, self.warm_start)
        return SolverOutcome(solution, np.zeros(len(member_indices), bool))


def create_solver(problem: Problem, strategy: Strategy) -> Solver:
    if problem.l1_term is not None:
        return ProximalNewtonSolver(strategy.warm_start)
    if strategy.training is not None:
        return OptaxSolver(strategy.training, strategy.monitor)
    return NewtonSolver(strategy.monitor, is_refit=strategy.data_start_mask is None)


def diagnose_outcome(
    problem: Problem, member_indices: IntArray, fixed_mask: BoolArray, outcome: SolverOutcome
) -> Solution:
    """Apply the rules of `jaxml.diagnosis` to the members that need them, in place."""
    solution, mask = outcome
    if not (mask.any() and problem.is_diagnosable):
        return solution
    solution = allocate_null_basis(solution)
    initial_position, position, step_count = take_leaves(
        (solution.initial_position, solution.position, solution.step_count), mask
    )
    fixed_mask = np.broadcast_to(fixed_mask, solution.position.shape)[mask]
    diagnosed = diagnose_in_chunks(
        problem, member_indices[mask], initial_position, position, fixed_mask
    )
    diagnosed = diagnosed._replace(
        initial_position=initial_position, step_count=step_count + diagnosed.step_count
    )
    assign_leaves(solution, mask, diagnosed)
    return solution


def _has_step_limit(options: SolverOptions) -> bool:
    return options.max_steps < DEFAULT_MAX_STEPS


def _create_outcome(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    solution: Solution,
    is_certified: BoolArray,
    is_candidate: BoolArray,
) -> SolverOutcome:
    """Set the statuses that need no diagnosis. The other candidates are to be diagnosed."""
    is_valid = np.isfinite(solution.loss) & (problem.total_weights[member_indices] > 0)
    solution.initial_position[:] = options.initial_position
    solution.status[is_certified] = Status.CONVERGED
    solution.status[~is_valid] = Status.INVALID_DATA
    solution.undetermined_mask[~is_valid] = True
    return SolverOutcome(solution, is_candidate & is_valid & ~is_certified)
