"""`fit_path`: one model under a sequence of penalties."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data.columns import convert_to_numeric
from jaxml.estimation.fit import create_single_request
from jaxml.estimation.options import FitOptions, FitPlan
from jaxml.estimation.partition_solving import merge_solutions
from jaxml.estimation.pipeline import run_fit, warn_if_not_converged
from jaxml.estimation.validation import ModelOrFunction, select_weights
from jaxml.inference.constrained_scale import find_dependent_entries
from jaxml.maximisation.lasso.members import compute_max_strength, to_lasso_solution
from jaxml.maximisation.lasso.proximal import WarmStart
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.objectives.l1 import L1Term
from jaxml.penalties.base import PenaltyArgument, convert_to_penalty
from jaxml.penalties.elastic_net import build_penalised_mask, l1
from jaxml.problems.partitions import DataPartition
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.results.encoder import DataEncoder
from jaxml.results.fit import Fit
from jaxml.results.invalid_start import explain_invalid_start
from jaxml.runtime.arrays import FloatArray
from jaxml.status import Status

if TYPE_CHECKING:
    import pandas

_DEFAULT_STRENGTH_COUNT = 50

_MIN_L1_RATIO = 1e-3
"""A penalty without `l1` gets default strengths as if this fraction of it were `l1`."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PathFit(Fit):
    """A batch `Fit` with one member for each penalty strength.

    Attributes:
        strengths: The penalty strength of each member, of shape (members,).
    """

    strengths: FloatArray

    def table(self, level: float = 0.95, exp: bool = False) -> "pandas.DataFrame":
        """Return `Fit.table(level, exp)` with each member's `strength` as its second column.

        Args:
            level: The confidence level of the intervals.
            exp: Whether to report only the coefficients that are log ratios, as ratios.

        Returns:
            A frame with one row for each entry of each member.

        Raises:
            ValueError: If `level` is invalid, or `exp` is true and no coefficient is a log ratio.
            ModuleNotFoundError: If pandas is not installed.
        """
        table = super().table(level, exp)
        table.insert(1, "strength", self.strengths[table.member])
        return table

    def _get_coefficients(self) -> tuple[list[str], FloatArray]:
        """Return the labels of the penalised entries, and their values as (strengths, entries)."""
        layout = self._encoder.layout
        penalised_mask = find_dependent_entries(layout, build_penalised_mask(self.model, layout))
        indices = np.flatnonzero(penalised_mask)
        return self._encoder.get_parameter_labels(indices), self._flat_params[:, indices]


def fit_path(
    model: ModelOrFunction,
    *data: Any,
    penalty: Callable[[float], PenaltyArgument] = l1,
    strengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    sampling_weights: ArrayLike | None = None,
    **options: Any,
) -> PathFit:
    """Fit under `penalty(strength)` for each strength, starting from the next larger one's fit.

    Args:
        model: A `Model` or a function, as for `fit`.
        *data: Arrays, lists or frames, each with one entry per row.
        penalty: `l1`, `l2`, or a function such as `lambda s: l1(s) + l2(s / 2)`.
        strengths: By default 50, evenly spaced in their logarithm. They range from the smallest
            that makes every coefficient zero to a thousandth of that, or to a hundredth if there
            are more parameters than rows. A penalty without `l1` starts 1,000 times higher.
        weights: The frequency of each row.
        sampling_weights: Sampling weights, in place of `weights`.
        **options: The `FitOptions` of `fit`, except `optimizer`, `trace` and `callback`.

    Returns:
        A `PathFit` whose results have a leading axis in the order of `strengths`.

    Raises:
        ValueError: If the data, a strength or an option are invalid.
        TypeError: If an option is unknown or does not apply.

    Warns:
        FitWarning: Once, if any status is not `CONVERGED`.
    """
    if not callable(penalty):
        raise ValueError("penalty must make a penalty from a strength: pass jaxml.l1, not l1(...)")
    if unsupported_names := {"optimizer", "trace", "callback"} & options.keys():
        raise TypeError(f"fit_path takes no {unsupported_names.pop()}=")
    weights = select_weights(weights, sampling_weights)
    unit_options = cast(FitOptions, options | {"penalty": penalty(1.0)})
    request = create_single_request(
        model, data, weights, unit_options, sampling_weights is not None
    )
    procedure = _PathProcedure(
        penalty, None if strengths is None else _validate_strengths(strengths)
    )
    return warn_if_not_converged(run_fit(request, procedure))


@dataclasses.dataclass(frozen=True)
class _PathProcedure:
    """The `FitProcedure` of a path. Its plan has the penalty of strength 1."""

    create_penalty: Callable[[float], PenaltyArgument]
    strengths: FloatArray | None

    def __call__(
        self, plan: FitPlan, partitions: Sequence[DataPartition], encoder: DataEncoder
    ) -> PathFit:
        (partition,) = partitions
        strengths = self.strengths
        if strengths is None:
            strengths = _compute_default_strengths(plan, partition)
        partitions = [
            dataclasses.replace(
                partition,
                member_indices=np.array([index]),
                penalty=convert_to_penalty(self.create_penalty(strengths[index]), plan.spec.model),
            )
            for index in np.argsort(-strengths, kind="stable")
        ]
        problems = [partition.build_problem(plan.spec) for partition in partitions]
        state = merge_solutions(plan, partitions, problems, _solve_in_sequence(plan, problems))
        if (state.solution.status == Status.INVALID_DATA).all():
            raise ValueError(explain_invalid_start(state, encoder, 0))
        return PathFit(state, encoder, _is_batched=True, strengths=strengths)


def _solve_in_sequence(plan: FitPlan, problems: Sequence[Problem]) -> list[Solution]:
    """Solve each problem from the last finite estimate."""
    plan = plan._replace(strategy=plan.strategy._replace(warm_start=WarmStart()))
    solutions: list[Solution] = []
    for problem in problems:
        # If one penalised likelihood is unbounded, so are the others, and each diagnosis is slow.
        if solutions and solutions[-1].loss[0] == -np.inf:
            solutions.append(solutions[-1])
            continue
        solution = maximise_likelihood(
            problem, problem.member_indices, plan.solver_options, plan.strategy
        )
        solutions.append(to_lasso_solution(solution))
        if solution.status[0] in (Status.CONVERGED, Status.NOT_IDENTIFIED):
            plan = plan.replace_start(solution.position[0])
    return solutions


def _compute_default_strengths(plan: FitPlan, partition: DataPartition) -> FloatArray:
    """Derive the largest strength from the gradient where every coefficient is zero."""
    spec = plan.spec
    options = plan.solver_options
    problem = partition.build_problem(spec)
    term = problem.l1_term
    l1_ratio = _MIN_L1_RATIO
    if term is None or not term.l1_weights.any():
        l1_weights = _MIN_L1_RATIO * build_penalised_mask(spec.model, spec.layout)
        term = L1Term(l1_weights, np.zeros(spec.layout.size), ())
        unpenalised_problem = partition.build_problem(spec._replace(penalty=None))
        problem = dataclasses.replace(unpenalised_problem, l1_term=term)
    else:
        l1_ratio = max(l1_ratio, term.l1_weights.max() / (term.l1_weights + term.l2_weights).max())

    penalised_mask = (term.l1_weights > 0) & ~options.fixed_mask
    null_options = options._replace(
        initial_position=options.initial_position * ~penalised_mask,
        fixed_mask=options.fixed_mask | penalised_mask,
    )
    strategy = plan.strategy
    if strategy.data_start_mask is not None:
        strategy = strategy._replace(data_start_mask=strategy.data_start_mask & ~penalised_mask)
    null_solution = maximise_likelihood(problem, problem.member_indices, null_options, strategy)
    entry_strength = compute_max_strength(problem, null_solution.position[0], options.fixed_mask)
    # The margin keeps rounding from leaving a coefficient slightly above zero.
    max_strength = (1 + 1e-5) * entry_strength if entry_strength > 0 else 1
    min_fraction = (1e-3 if problem.total_weights[0] > spec.layout.size else 1e-2) * l1_ratio
    return max_strength * np.geomspace(1, min_fraction, _DEFAULT_STRENGTH_COUNT)


def _validate_strengths(strengths: ArrayLike) -> FloatArray:
    values = np.array(convert_to_numeric("strengths", strengths), float)
    if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(f"strengths must be a list of numbers from 0 up, not {strengths!r}")
    return values
