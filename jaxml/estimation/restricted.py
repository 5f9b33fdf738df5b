"""`reml=True` without random effects: the coefficients are integrated out by Laplace's method.

Let b(t) maximise the likelihood over the coefficients, given the other parameters t. The restricted
loss is `loss(b(t), t) + logdet(H(b(t), t)) / 2`, where H is the Hessian in the coefficients. It
gives RSS / (n - p) for a linear model, and Cox and Reid's (1987) dispersion for others.

Each round replaces b(t) inside H by one Newton step from the last round's coefficients. The added
term then depends on t alone, so an ordinary fit finds both b and t. Once the coefficients no longer
change, that term and its derivative are exact.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.estimation.member_results import MemberResults
from jaxml.estimation.options import FitPlan
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.models.model import Model
from jaxml.objectives.density import PenaltyTerm
from jaxml.objectives.interface import create_identity_like, matvec
from jaxml.objectives.likelihood import Likelihood
from jaxml.parameters.linked_values import ParameterValues, get_link_value
from jaxml.penalties.base import LogTermFunction, Penalty
from jaxml.problems import builders
from jaxml.problems.partitions import DataPartition
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution, allocate_null_basis
from jaxml.runtime.arrays import Array, BoolArray, FloatArray, IntArray, assign_leaves, take_leaves
from jaxml.solvers import linalg
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status

_MAX_ROUND_COUNT = 20

_COEFFICIENT_TOLERANCE = 1e-6
"""The largest change in a coefficient in the last round, in its standard errors."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _DeterminantTerm(PenaltyTerm):
    """The logarithm of the volume of the coefficients' Gaussian approximation."""

    likelihood: Likelihood

    def __call__(self, params: ParameterValues, arrays: Sequence[Array]) -> Array:
        """`arrays` ends with the last round's position, and the mask of integrated coefficients."""
        *columns, weights, last_position, integrated_mask = arrays
        layout = self.likelihood.layout
        objective = self.likelihood.build_row_sum(Dataset(tuple(columns), weights))
        unconstrained = {name: get_link_value(params, name)[1] for name in layout.slots}
        start = jnp.where(integrated_mask, last_position, layout.join_unconstrained(unconstrained))

        def take_newton_step(position: Array, _: None) -> tuple[Array, Array]:
            _, gradient, hessian = objective.evaluate_derivatives(position)
            block_mask = integrated_mask & integrated_mask[:, None]
            hessian = jnp.where(block_mask, hessian, create_identity_like(position))
            factor, pivots = linalg.factorise_inverse(hessian, should_decouple=False)
            gradient = jnp.where(integrated_mask, gradient, 0)
            return position - matvec(factor, matvec(factor.mT, gradient)), pivots

        # Only the pivots of the second step are needed. As a loop, the step is compiled once.
        _, (_, pivots) = jax.lax.scan(take_newton_step, start, length=2)
        return jnp.where(integrated_mask, jnp.log(2 * math.pi / pivots), 0).sum() / 2


class _DeterminantPenalty(Penalty):
    is_data_dependent = True

    def create_term(self, likelihood: Likelihood, model: Model, dtype: Any) -> LogTermFunction:
        return _DeterminantTerm(likelihood)


def restrict_results(
    plan: FitPlan, partition: DataPartition, problem: Problem, results: MemberResults
) -> MemberResults:
    """Return the restricted maximum of each member, given its unrestricted `results`.

    A member without a finite maximum, or with no coefficient to integrate, is unchanged. The loss
    of the solution remains that of `problem`, and `loglik` becomes the restricted one.
    """
    layout = plan.spec.layout
    initial = allocate_null_basis(results.solution)
    coefficient_mask = layout.build_predictor_mask(plan.spec.model.predictors[:1])
    pivot_mask = initial.null_basis.diagonal(0, 1, 2).astype(bool) & coefficient_mask
    fixed_mask = plan.solver_options.fixed_mask | pivot_mask
    integrated_mask = coefficient_mask & ~fixed_mask
    indices = np.flatnonzero(initial.has_finite_maximum & integrated_mask.any(1))
    if not len(indices):
        return results

    spec = plan.spec._replace(penalty=_DeterminantPenalty())
    if partition.dataset.stacking is None:
        spec = partition.get_member_spec(spec, 0)
        dataset = partition.dataset.replace_zero_weight_rows()
    else:
        dataset = partition.prepare_batch_dataset(spec)
    restricted_problem = builders.build_batch_problem(spec, dataset)
    solution, log_volumes = _run_rounds(
        restricted_problem,
        indices,
        take_leaves(initial, indices),
        fixed_mask[indices],
        integrated_mask[indices],
    )

    merged = take_leaves(initial, problem.member_indices)
    assign_leaves(
        merged,
        indices,
        _restore_null_space(solution, take_leaves(initial, indices), pivot_mask[indices]),
    )
    loss = merged.loss[indices]
    merged.loss[indices] += np.where(np.isfinite(loss), log_volumes, 0)
    loglik = results.loglik.copy()
    unpenalised_loss = problem.remove_penalties().compute_loss(indices, solution.position)
    loglik[indices] = np.where(np.isfinite(loss), log_volumes - unpenalised_loss, -loss)
    return results._replace(solution=merged, loglik=loglik)


def _run_rounds(
    problem: Problem,
    member_indices: IntArray,
    initial: Solution,
    fixed_mask: BoolArray,
    integrated_mask: BoolArray,
) -> tuple[Solution, FloatArray]:
    """Return the solution of each member's last round, and the determinant's term there."""
    solution = take_leaves(initial, np.arange(len(member_indices)))
    log_volumes = np.zeros(len(member_indices))
    indices = np.arange(len(member_indices))
    for _ in range(_MAX_ROUND_COUNT):
        members = member_indices[indices]
        last = take_leaves(solution, indices)
        round_problem = _attach_arguments(problem, members, last.position, integrated_mask[indices])
        # A parameter at a limit starts again, since the restricted maximum may be in the interior.
        limit_mask = last.undetermined_mask | (last.divergence_signs != 0)
        restart_mask = limit_mask & ~fixed_mask[indices] & ~integrated_mask[indices]
        start = np.where(restart_mask, initial.initial_position[indices], last.position)
        options = SolverOptions(start, fixed_mask[indices])
        refit = allocate_null_basis(maximise_likelihood(round_problem, members, options))
        assign_leaves(
            solution, indices, refit._replace(step_count=last.step_count + refit.step_count)
        )
        log_volumes[indices] = (
            problem.remove_correction().compute_loss(members, refit.position) - refit.loss
        )

        tolerance = _COEFFICIENT_TOLERANCE * np.linalg.norm(refit.covariance_factor, axis=2)
        changed_mask = integrated_mask[indices] & (abs(refit.position - last.position) > tolerance)
        indices = indices[refit.has_finite_maximum & changed_mask.any(1)]
        if not len(indices):
            break
    return solution.reject_maxima(np.isin(np.arange(len(member_indices)), indices)), log_volumes


def _attach_arguments(problem: Problem, member_indices: IntArray, *arrays: Array) -> Problem:
    """Return `problem` with `arrays` as the determinant's arguments for `member_indices`."""

    def expand_members(array: Array) -> Array:
        if problem.dataset.stacking is None:
            return array[0]
        expanded = np.zeros((len(problem.total_weights), *array.shape[1:]), array.dtype)
        expanded[member_indices] = array
        return expanded

    arguments = problem.dataset.term_arguments._replace(
        correction=tuple(map(expand_members, arrays))
    )
    dataset = dataclasses.replace(problem.dataset, term_arguments=arguments)
    return dataclasses.replace(problem, dataset=dataset)


def _restore_null_space(solution: Solution, initial: Solution, pivot_mask: BoolArray) -> Solution:
    """Add the separation or aliasing of `initial`, whose pivots were fixed in `solution`."""
    null_basis = initial.null_basis * pivot_mask[:, None]
    is_diagnosed = (solution.status != Status.NOT_CONVERGED) & pivot_mask.any(1)
    null_mask = null_basis.any(2) & is_diagnosed[:, None]
    is_separated = is_diagnosed & (initial.status == Status.SEPARATED)
    is_aliased = is_diagnosed & (solution.status == Status.CONVERGED)
    status = np.select(
        [is_separated, is_aliased], [Status.SEPARATED, Status.NOT_IDENTIFIED], solution.status
    )
    return solution._replace(
        status=status,
        null_basis=solution.null_basis + null_basis * is_diagnosed[:, None, None],
        divergence_signs=np.where(null_mask, initial.divergence_signs, solution.divergence_signs),
        undetermined_mask=np.where(
            null_mask, initial.undetermined_mask, solution.undetermined_mask
        ),
        initial_position=initial.initial_position,
    )
