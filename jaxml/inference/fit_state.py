"""`FitState`: a solution and the problems that it solves, which is the input of all inference."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.diagnosis.optimiser_report import OptimiserReport
from jaxml.inference import large_covariance, regularity
from jaxml.inference.row_summary import RowSummary
from jaxml.models.description import RegularityLimit
from jaxml.problems.builders import ProblemSpec
from jaxml.problems.partition_selection import select_partitions, shift_partitions
from jaxml.problems.partitions import DataPartition, merge_partition_results
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.runtime.devices import DevicePlacement
from jaxml.solvers.monitor import SolverTrajectory
from jaxml.status import Status, is_maximum_confirmed


@dataclasses.dataclass
class _DeferredCovariance:
    """The covariance factor of a fit whose solver formed no Hessian, once it has been requested."""

    factor: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class FitState:
    """The numerical state of a fit. Every array but `fixed_mask` has one entry per member.

    Attributes:
        problems: One for each partition. They are omitted from a pickle and rebuilt on demand.
        fixed_mask: The coordinates that the user fixed.
        loglik: The log-likelihood, without any penalty.
        nobs: The total weight; NaN for a function that returns only its total.
        optimiser_report: Why the user's `optimizer=` did not converge; None without one.
        trajectory: The steps that `trace=True` recorded.
        has_data: Whether the partitions contain their rows, and not only their shapes.
        stored_violation_mask: Without data, the value of `limit_violation_mask`.
        row_summary: For a fit from `load_fit`, the results that are otherwise computed from rows.
    """

    spec: ProblemSpec
    partitions: Sequence[DataPartition]
    problems: Sequence[Problem] | None
    fixed_mask: Array
    solution: Solution
    loglik: Array
    nobs: Array
    optimiser_report: OptimiserReport | None = None
    trajectory: SolverTrajectory | None = None
    has_data: bool = True
    stored_violation_mask: Array | None = None
    row_summary: RowSummary | None = None
    _deferred: _DeferredCovariance = dataclasses.field(
        init=False, default_factory=_DeferredCovariance
    )

    def __post_init__(self) -> None:
        # Results share these arrays, so an accidental write must fail.
        for array in (*self.solution, self.loglik, self.nobs):
            array.flags.writeable = False

    def __getstate__(self) -> dict[str, Any]:
        portable_spec = self.spec._replace(placement=DevicePlacement())
        return vars(self) | {"spec": portable_spec, "problems": None}

    @property
    def uses_custom_optimiser(self) -> bool:
        return self.optimiser_report is not None

    @property
    def is_shrunk(self) -> bool:
        return self.spec.is_shrunk

    @property
    def has_maximum_mask(self) -> Array:
        """The members whose supremum of the likelihood was confirmed, attained or not."""
        return is_maximum_confirmed(self.solution.status)

    @property
    def maximum_log_likelihood(self) -> float:
        """The maximised log-likelihood of a single fit, including any penalty or prior."""
        return -self.solution.loss[0]

    @property
    def restart_position(self) -> Array:
        """The estimates, with divergent and undetermined coordinates reset to initial values."""
        solution = self.solution
        irregular_mask = solution.undetermined_mask | (solution.divergence_signs != 0)
        return np.where(irregular_mask, solution.initial_position, solution.position)

    @property
    def nonregular_mask(self) -> Array:
        """The members whose maximum violates one of the model's `regularity_limits`."""
        return self.limit_violation_mask.any(0)

    def get_violated_limit(self, member_index: int) -> RegularityLimit | None:
        """Return the first of the model's `regularity_limits` that a member violates, if any."""
        limits = self.spec.model.description.regularity_limits
        limit_indices = np.flatnonzero(self.limit_violation_mask[:, member_index])
        return limits[limit_indices[0]] if len(limit_indices) else None

    @functools.cached_property
    def limit_violation_mask(self) -> Array:
        """Which of the model's `regularity_limits` each member violates, as (limits, members)."""
        if self.stored_violation_mask is not None:
            return self.stored_violation_mask
        if self.row_summary is not None:
            return self.row_summary.limit_violation_mask.T
        violation_mask = regularity.find_violated_limits(
            self.spec.model, self.spec.layout, self.solution.position, self.get_member_dataset
        )
        return violation_mask & self.has_maximum_mask

    def get_member_dataset(self, member_index: int) -> Dataset:
        partition, local_index = self.locate_member(member_index)
        return partition.get_member_dataset(local_index)

    def drop_data(self) -> "FitState":
        """Return a copy whose data arrays have no rows, but keep their dtypes and row shapes."""
        return dataclasses.replace(
            self,
            partitions=list(map(_drop_rows, self.partitions)),
            problems=None,
            solution=self.stored_solution,
            has_data=False,
            stored_violation_mask=self.limit_violation_mask,
        )

    def check_has_data(self) -> None:
        if not self.has_data:
            raise ValueError(
                "this needs the fitted rows, which a stored estimator leaves out; fit it again, or "
                "pickle its result_ to keep them"
            )

    def locate_member(self, member_index: int) -> tuple[DataPartition, int]:
        """Return the partition that contains a member, and the member's index within it."""
        self.check_has_data()
        return self._find_partition(member_index)

    def _find_partition(self, member_index: int) -> tuple[DataPartition, int]:
        partition = next(
            partition for partition in self.partitions if member_index in partition.member_indices
        )
        return partition, int(np.argmax(partition.member_indices == member_index))

    def select_member(self, member_index: int) -> "FitState":
        """Return the state of one member as a single fit."""
        partition, local_index = self._find_partition(member_index)
        solution, loglik, nobs = take_leaves(
            (self.stored_solution, self.loglik, self.nobs), slice(member_index, member_index + 1)
        )
        return FitState(
            spec=partition.get_member_spec(self.spec, local_index),
            partitions=[partition.extract_member(local_index)],
            problems=None,
            fixed_mask=self.fixed_mask,
            solution=solution,
            loglik=loglik,
            nobs=nobs,
            optimiser_report=take_leaves(self.optimiser_report, [member_index]),
            trajectory=self.trajectory and self.trajectory.select_member(member_index),
            has_data=self.has_data,
            stored_violation_mask=take_leaves(self.stored_violation_mask, np.s_[:, [member_index]]),
        )

    def select_row_fields(self, member_indices: Array) -> dict[str, Any]:
        """Return the fields that hold or replace the rows, for a batch of `member_indices`."""
        return {"partitions": select_partitions(self.partitions, member_indices)}

    @classmethod
    def concatenate_row_fields(cls, states: Sequence[Any]) -> dict[str, Any]:
        """Return the fields that hold or replace the rows, for the members of all `states`."""
        offsets = itertools.accumulate((len(state.loglik) for state in states), initial=0)
        partitions = [
            partition
            for state, offset in zip(states, offsets, strict=False)
            for partition in shift_partitions(state.partitions, offset)
        ]
        return {"partitions": partitions}

    def check_supports_inference(self, purpose: str) -> None:
        """Raise if the fit is shrunk or has no Hessian. `purpose` is the subject of the message."""
        if self.is_shrunk:
            raise ValueError(
                f"{purpose} does not apply under a penalty, which biases the estimates"
            )
        self.check_has_hessian(purpose)

    def check_not_restricted(self, purpose: str) -> None:
        """Raise for `reml=True` without random effects, whose problems are unrestricted."""
        if self.spec.is_restricted:
            raise ValueError(
                f"{purpose} does not apply to reml=True without random effects; use Wald intervals "
                "and tests, or refit with reml=False"
            )

    def check_has_hessian(self, purpose: str) -> None:
        """Raise if the Hessian is too large to form. `purpose` is the subject of the message."""
        if not self.covariance_factor.shape[-1] and self.has_maximum_mask.any():
            raise ValueError(
                f"{purpose} needs the whole Hessian, which is formed for at most "
                f"{large_covariance.MAX_HESSIAN_PARAMETER_COUNT:,} parameters; "
                "confint(names=...) gives single entries"
            )

    @property
    def stored_solution(self) -> Solution:
        """The solution, with the deferred covariance factor if that has been computed."""
        factor = self._deferred.factor
        return self.solution if factor is None else self.solution._replace(covariance_factor=factor)

    @property
    def has_covariance_factor(self) -> bool:
        """Whether a covariance factor exists already, without forming a Hessian."""
        return self.stored_solution.covariance_factor.shape[-1] > 0

    @property
    def covariance_factor(self) -> Array:
        """The solution's covariance factor, computed now if the solver formed no Hessian.

        It has no columns above `MAX_HESSIAN_PARAMETER_COUNT` parameters.
        """
        if self._deferred.factor is None:
            self._deferred.factor = self._compute_covariance_factor()
        return self._deferred.factor

    def _compute_covariance_factor(self) -> Array:
        solution = self.solution
        parameter_count = solution.position.shape[1]
        converged_mask = solution.status == Status.CONVERGED
        if (
            solution.covariance_factor.shape[-1]
            or parameter_count > large_covariance.MAX_HESSIAN_PARAMETER_COUNT
        ):
            return solution.covariance_factor
        if self.is_shrunk or not converged_mask.any():
            return np.broadcast_to(np.nan, (len(converged_mask), parameter_count, 1))
        factors = [
            large_covariance.compute_large_covariance_factors(
                problem,
                solution.position[partition.member_indices],
                self.fixed_mask,
                converged_mask[partition.member_indices],
            )
            for partition, problem in self.iter_problems()
        ]
        return merge_partition_results(self.partitions, factors)

    def check_model_unchanged(self) -> None:
        """Raise if a closure or global of the user's model has changed since the fit.

        Call this before any work that calls the user's functions again.
        """
        if self.problems and not self.spec.model.is_builtin:
            fitted_density = self.problems[0].likelihood.density
            # Turning x64 off after the fit would change the trace too.
            with jax.enable_x64(jax.enable_x64.value or self.spec.dtype == np.float64):
                current_density = self.partitions[0].build_problem(self.spec).likelihood.density
            if not fitted_density.log_prob.is_equivalent_to(current_density.log_prob):
                raise ValueError(
                    "a closure or global that the model reads has changed since the fit; in a "
                    "loop, bind it with functools.partial or a default argument"
                )

    def iter_problems(self) -> Iterator[tuple[DataPartition, Problem]]:
        """Yield each partition with its problem.

        Large arrays are not copied by the fit, so this checks that the loss is still the same.
        """
        self.check_has_data()
        spec = self.spec
        problems = self.problems or [partition.build_problem(spec) for partition in self.partitions]
        problems = [problem.prepare_for_reuse() for problem in problems]
        # The rule of a `custom_vjp` is called again for each program that is compiled.
        if problems[0].likelihood.density.log_prob.is_reverse_only:
            self.check_model_unchanged()
        is_builtin = spec.model.is_builtin and spec.penalty is None and spec.prior is None
        for partition, problem in zip(self.partitions, problems, strict=True):
            if not (partition.is_private and is_builtin):
                _check_loss_unchanged(problem, take_leaves(self.solution, partition.member_indices))
            yield partition, problem


def _drop_rows(partition: DataPartition) -> DataPartition:
    def create_empty(array: Array, is_stacked: bool) -> Array:
        row_axis = int(is_stacked)
        return np.zeros((*array.shape[:row_axis], 0, *array.shape[row_axis + 1 :]), array.dtype)

    row_indices = partition.source_row_indices
    return dataclasses.replace(
        partition,
        dataset=partition.dataset.map_arrays(create_empty),
        source_row_indices=None if row_indices is None else create_empty(row_indices, True),
        all_rows=None,
        reader=None,
        original_columns=None,
    )


def _check_loss_unchanged(problem: Problem, solution: Solution) -> None:
    if len(member_indices := np.flatnonzero(solution.status == Status.CONVERGED)):
        current_loss = problem.compute_loss(member_indices, solution.position[member_indices])
        fitted_loss = solution.loss[member_indices]
        loss_scale = np.abs(fitted_loss) + problem.total_weights[member_indices]
        tolerance = np.sqrt(np.finfo(problem.dtype).eps) * loss_scale + 0.01
        if np.any(np.abs(current_loss - fitted_loss) > tolerance):
            raise ValueError("the data, or something the model reads, changed since the fit")
