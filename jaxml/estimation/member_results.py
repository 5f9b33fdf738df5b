"""`MemberResults`: what a fit keeps of some solved members, and the `FitState` of all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxml.diagnosis.information import measure_point
from jaxml.diagnosis.optimiser_report import OptimiserReport, create_optimiser_report
from jaxml.estimation.options import FitPlan
from jaxml.inference.fit_state import FitState
from jaxml.problems.partitions import DataPartition, merge_partition_results
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, align_solution_shapes
from jaxml.runtime.arrays import BoolArray, FloatArray
from jaxml.solvers.monitor import SolverMonitor, SolverTrajectory
from jaxml.status import Status


class MemberResults(NamedTuple):
    """The fields of `FitState` that have an entry for each member."""

    solution: Solution
    loglik: FloatArray
    nobs: FloatArray
    optimiser_report: OptimiserReport | None = None


def summarise_solution(plan: FitPlan, problem: Problem, solution: Solution) -> MemberResults:
    """Compute everything that needs `problem`, so that its data can then be released."""
    fixed_mask = plan.solver_options.fixed_mask
    report = None
    if plan.strategy.training is not None:
        report = create_optimiser_report(problem, fixed_mask, solution)
    return MemberResults(
        solution=_remove_correction_from_covariance(problem, fixed_mask, solution),
        loglik=_compute_log_likelihood(problem, solution),
        nobs=_count_observations(problem),
        optimiser_report=report,
    )


def align_result_shapes(results: Sequence[MemberResults]) -> list[MemberResults]:
    """Apply `align_solution_shapes`, so that the results can be merged."""
    solutions = align_solution_shapes([result.solution for result in results])
    pairs = zip(results, solutions, strict=True)
    return [result._replace(solution=solution) for result, solution in pairs]


def create_fit_state(
    plan: FitPlan,
    partitions: Sequence[DataPartition],
    problems: Sequence[Problem] | None,
    results: Sequence[MemberResults],
    monitor: SolverMonitor | None = None,
) -> FitState:
    """Return the state of the whole fit, given the results of each partition."""
    merged = merge_partition_results(partitions, align_result_shapes(results))
    uses_custom_optimiser = plan.strategy.training is not None
    return FitState(
        spec=plan.spec,
        partitions=partitions,
        problems=problems,
        fixed_mask=plan.solver_options.fixed_mask,
        solution=merged.solution,
        loglik=merged.loglik,
        nobs=merged.nobs,
        optimiser_report=merged.optimiser_report,
        trajectory=_build_trajectory(monitor, merged.solution, uses_custom_optimiser),
    )


def _compute_log_likelihood(problem: Problem, solution: Solution) -> FloatArray:
    """Return each member's log-likelihood without penalties and priors."""
    loglik = -solution.loss
    if problem.likelihood.is_penalised:
        loss = problem.remove_penalties().compute_loss(problem.member_indices, solution.position)
        loglik = np.where(np.isfinite(loglik), -loss, loglik)
    elif problem.l1_term is not None:
        loglik = loglik + problem.l1_term.compute_penalty(solution.position)
    return np.where(solution.status == Status.INVALID_DATA, np.nan, loglik)


def _count_observations(problem: Problem) -> FloatArray:
    if problem.term_count or problem.likelihood.density.is_row_wise:
        return problem.total_weights
    return np.full(len(problem.total_weights), np.nan)


def _remove_correction_from_covariance(
    problem: Problem, fixed_mask: BoolArray, solution: Solution
) -> Solution:
    """A data-dependent penalty, such as Firth's, moves the estimate but adds no information."""
    if problem.likelihood.correction is None or not problem.has_dense_hessian:
        return solution
    indices = np.flatnonzero(np.isin(solution.status, (Status.CONVERGED, Status.NOT_IDENTIFIED)))
    if not len(indices):
        return solution
    if solution.null_basis.size:
        fixed_mask = fixed_mask | solution.null_basis[indices].any(1)
    position = solution.position[indices]
    fixed_mask = np.broadcast_to(fixed_mask, position.shape)
    information = measure_point(problem.remove_correction(), indices, position, fixed_mask)
    covariance_factor = solution.covariance_factor.copy()
    covariance_factor[indices] = information.whitened_axes
    return solution._replace(covariance_factor=covariance_factor)


def _build_trajectory(
    monitor: SolverMonitor | None, solution: Solution, uses_custom_optimiser: bool
) -> SolverTrajectory | None:
    if monitor is None or not monitor.should_record_trajectory:
        return None
    member_count = len(solution.loss)
    trajectory = monitor.build_trajectory(member_count)
    has_every_position = trajectory.loss.shape == trajectory.position.shape[:2]
    if has_every_position and not uses_custom_optimiser:
        # The last Newton step is taken without an evaluation, so the monitor did not record it.
        last_steps = np.maximum(np.isfinite(trajectory.loss).sum(1) - 1, 0)
        trajectory.loss[np.arange(member_count), last_steps] = solution.loss
        trajectory.position[np.arange(member_count), last_steps] = solution.position
    return trajectory
