"""Fitting a model with random effects, with refits until the quadrature rule is accurate."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxml.data.columns import convert_columns
from jaxml.estimation.fit import fit_without_warning
from jaxml.estimation.labelled_options import align_options
from jaxml.estimation.options import FitOptions, FitPlan
from jaxml.estimation.partition_solving import solve_partitions
from jaxml.estimation.pipeline import EncoderFactory, FitRequest, create_array_encoder, run_fit
from jaxml.estimation.validation import ValidatedData, validate_model_data
from jaxml.inference.fit_state import FitState
from jaxml.mixed.checks import check_mixed_options, check_random_terms
from jaxml.mixed.effects import RandomEffects
from jaxml.mixed.marginal.refinement import CANDIDATE_NODE_COUNTS, RuleRefinement
from jaxml.mixed.method import (
    MAX_JOINT_WIDTH,
    IntegrationMethod,
    assess_integration_method,
    get_integration_method,
    get_marginal_problem,
    select_integration_method,
)
from jaxml.mixed.new_rows import GroupedRowEncoder, create_intercept_groups, encode_grouped_arrays
from jaxml.mixed.problem import IntegrationSpec, MixedPartition
from jaxml.mixed.result import MixedFit
from jaxml.mixed.terms import (
    CorrelationConstraint,
    GroupData,
    MixedModel,
    get_random_terms,
    list_shift_targets,
)
from jaxml.models.model import Model
from jaxml.parameters.layout import Layout
from jaxml.problems.partitions import DataPartition, create_single_partition
from jaxml.problems.solution import Solution
from jaxml.results import invalid_start
from jaxml.results.encoder import DataEncoder
from jaxml.runtime.arrays import Array, FloatArray
from jaxml.status import Status

_INACCURATE_RULE_STEP_CAP = 30


@fit_without_warning.register
def _fit_varying_model(
    model: MixedModel,
    data: Sequence[Any],
    weights: Any,
    options: FitOptions,
    has_sampling_weights: bool = False,
    create_encoder: EncoderFactory = create_array_encoder,
) -> MixedFit:
    """Fit a model from `varying` to `data`, whose last array has the group label of each row."""
    check_no_sampling_weights(has_sampling_weights)
    if len(data) != len(model.columns):
        names = ", ".join(column.name for column in model.columns)
        raise ValueError(f"{model.name} takes the data ({names}), but got {len(data)} arrays")
    *columns, labels = data
    validated_data = validate_conditional_data(model, columns, weights=weights, group=labels)
    groups = create_intercept_groups(model, labels, validated_data.row_count)
    options = align_options(options, validated_data)
    return fit_mixed_model(
        validated_data, groups, weights, options, create_encoder, encode_grouped_arrays
    )


def validate_conditional_data(
    model: Model, data: Sequence[Any], **auxiliary_columns: Any
) -> ValidatedData:
    """Validate `data`, which has no group labels, and append a column of zero shifts."""
    row_count = convert_columns(model.columns[:-1], data).arrays[0].shape[0]
    shifts = np.zeros((row_count, len(list_shift_targets(get_random_terms(model)))))
    stacked_flags = (False,) * len(model.columns)
    return validate_model_data(model, (*data, shifts), stacked_flags, auxiliary_columns)


def check_no_sampling_weights(has_sampling_weights: bool) -> None:
    if has_sampling_weights:
        raise ValueError(
            "with random effects, sampling weights would have to be given for each level of the "
            "design; fit without the effects, and use robust(cluster=)"
        )


def fit_mixed_model(
    validated_data: ValidatedData,
    groups: Sequence[GroupData],
    weights: Any,
    options: FitOptions,
    create_encoder: EncoderFactory,
    encode_grouped_rows: GroupedRowEncoder,
) -> MixedFit:
    """Fit a model with random effects.

    Args:
        validated_data: The result of `validate_conditional_data`.
        groups: The group data of each of the model's random terms.
        weights: The user's `weights=`, not yet validated.
        options: The fit options, including `quadrature` and `reml`.
        create_encoder: Builds the result's encoder.
        encode_grouped_rows: Reads the groups of new rows, for predictions.
    """
    options = options.copy()
    model = validated_data.model
    requested_node_count = options.pop("quadrature", None)
    is_reml = bool(options.pop("reml", False))
    dataset = validated_data.create_dataset(weights)
    check_mixed_options(model, options, requested_node_count, is_reml)
    check_random_terms(model, groups, dataset, options, is_reml)
    integration = IntegrationSpec(
        groups=groups,
        node_counts=(int(requested_node_count or 1),) * len(groups),
        # An explicit `quadrature=` requests a joint grid, however many effects a row has.
        max_joint_width=MAX_JOINT_WIDTH if requested_node_count is None else sys.maxsize,
        is_reml=is_reml,
    )
    partitions = [create_single_partition(dataset)]
    request = FitRequest(validated_data, partitions, options, create_encoder=create_encoder)
    procedure = _MixedProcedure(integration, requested_node_count is None, encode_grouped_rows)
    return run_fit(request, procedure)


@dataclasses.dataclass(frozen=True)
class _MixedProcedure:
    """The `FitProcedure` for random effects.

    Attributes:
        integration: The integration of the first solve.
        should_refine: Whether to add nodes until the estimates are accurate.
    """

    integration: IntegrationSpec
    should_refine: bool
    encode_grouped_rows: GroupedRowEncoder

    def __call__(
        self, plan: FitPlan, partitions: Sequence[DataPartition], encoder: DataEncoder
    ) -> MixedFit:
        (partition,) = partitions
        integration = self.integration
        solve = functools.partial(_solve_marginal, plan, partition)
        initial_position = None
        if integration.is_reml and plan.spec.model.discrete:
            unrestricted_state = solve(integration._replace(is_reml=False), None)
            _check_not_separated(unrestricted_state)
            initial_position = _get_converged_position(unrestricted_state)
        state = solve(integration, initial_position)
        method = get_integration_method(state)
        refinement = None
        if self.should_refine and _get_status(state) != Status.INVALID_DATA:
            state, method, refinement = _refit_with_enough_nodes(state, integration, solve)
        if _get_status(state) == Status.INVALID_DATA:
            raise ValueError(_explain_invalid_fit(state, encoder))

        effects = _estimate_random_effects(state, integration.groups, method, refinement)
        solution = _clear_undetermined_correlations(plan.spec.layout, state.solution)
        solution = solution.reject_maxima(np.array([not effects.method.is_within_tolerance]))
        return MixedFit(
            effects.insert_shifts(dataclasses.replace(state, solution=solution)),
            encoder,
            _random_effects=effects,
            _encode_grouped_rows=self.encode_grouped_rows,
        )


def _solve_marginal(
    plan: FitPlan,
    partition: DataPartition,
    integration: IntegrationSpec,
    initial_position: FloatArray | None,
    step_cap: int | None = None,
) -> FitState:
    if initial_position is not None:
        plan = plan.replace_start(initial_position)
    if step_cap is not None and step_cap < plan.solver_options.max_steps:
        plan = plan._replace(solver_options=plan.solver_options._replace(max_steps=step_cap))
    mixed_partition = MixedPartition(
        partition.member_indices,
        partition.dataset,
        is_private=partition.is_private,
        integration=integration,
    )
    return solve_partitions(plan, [mixed_partition])


def _refit_with_enough_nodes(
    state: FitState, integration: IntegrationSpec, solve: Callable[..., FitState]
) -> tuple[FitState, IntegrationMethod, RuleRefinement]:
    """Starting from a Laplace fit, alternate between refining the rule and refitting.

    If even the finest affordable rule is inaccurate, the refit is limited to
    `_INACCURATE_RULE_STEP_CAP` steps. That shows whether the rule is accurate closer to the
    maximum; if it is not, a full diagnosis would be slow and its result discarded.
    """
    is_capped = False
    while True:
        problem = get_marginal_problem(state)
        method, refinement = select_integration_method(state)
        if not method.is_joint and CANDIDATE_NODE_COUNTS[-1] in method.rule.node_counts:
            # Effects this far from normal interact too strongly for additive block corrections.
            return state, method._replace(rule=problem.rule, estimated_error=np.inf), refinement
        if integration.is_reml:
            return state, method._replace(rule=problem.rule), refinement
        if method.rule == problem.rule and not (is_capped and method.is_within_tolerance):
            break
        is_capped = not method.is_within_tolerance
        # If no rule is accurate, the current maximum may be an artefact of the coarser rule.
        initial_position = None if is_capped else _get_converged_position(state)
        node_counts = [method.rule.node_counts[index] for index in problem.structure.factor_indices]
        step_cap = _INACCURATE_RULE_STEP_CAP if is_capped else None
        state = solve(integration._replace(node_counts=node_counts), initial_position, step_cap)
        if _get_status(state) == Status.INVALID_DATA:
            break
        if is_capped and not state.has_maximum_mask[0]:
            break
        if method.estimated_error == 0 and _is_converged_near(state, initial_position):
            break
    return state, method, refinement


def _get_status(state: FitState) -> Status:
    return Status(state.solution.status[0])


def _check_not_separated(state: FitState) -> None:
    if _get_status(state) == Status.SEPARATED:
        raise ValueError(
            "the responses are separated, so REML's integral over the coefficients is infinite; "
            "refit with reml=False to see which coefficients diverge"
        )


def _get_converged_position(state: FitState) -> Array | None:
    """Return the position as a warm start, or None unless the status is `CONVERGED`.

    Diagnosis detects divergence from the solver's path, which it cannot do from a start that has
    already diverged.
    """
    return state.solution.position[0] if _get_status(state) == Status.CONVERGED else None


def _is_converged_near(state: FitState, position: Array | None) -> bool:
    """Return whether the fit converged within half a standard error of `position` in each entry."""
    estimate = _get_converged_position(state)
    if position is None or estimate is None:
        return False
    standard_errors = np.linalg.norm(state.solution.covariance_factor[0], axis=1)
    return bool((np.abs(estimate - position) <= standard_errors / 2).all())


def _estimate_random_effects(
    state: FitState,
    groups: Sequence[GroupData],
    method: IntegrationMethod,
    refinement: RuleRefinement | None,
) -> RandomEffects:
    """Compute the conditional modes and, given a `refinement`, the final integration error.

    A log standard deviation that diverges downwards is set to -inf, so its effects are exactly 0.
    """
    solution = state.solution
    problem = get_marginal_problem(state)
    zero_sd_mask = problem.build_sd_mask() & (solution.divergence_signs[0] < 0)
    position = np.where(zero_sd_mask, -np.inf, solution.position[0])
    with np.errstate(all="ignore"):
        block_modes = problem.find_modes(position)
        if refinement and method.is_within_tolerance and solution.has_finite_maximum[0]:
            method = assess_integration_method(state, method, refinement, block_modes)
        term_modes, conditional_sds = zip(
            *problem.compute_conditional_effects(position, block_modes), strict=True
        )
    return RandomEffects(problem.random_terms, groups, term_modes, conditional_sds, method)


def _clear_undetermined_correlations(layout: Layout, solution: Solution) -> Solution:
    """Clear `undetermined_mask` for partial correlations that change no correlation.

    After a partial correlation of ±1, later ones are undetermined but have no effect.
    """
    undetermined_mask = solution.undetermined_mask.copy()
    for slot in layout.slots.values():
        if slot.constraint == CorrelationConstraint():
            entries = 0, slot.unconstrained_slice
            limit_at_zero, limit_at_one = (
                slot.constraint.compute_limit(
                    np.where(undetermined_mask[entries], fill_value, solution.position[entries]),
                    solution.divergence_signs[entries],
                )[0]
                for fill_value in (0, 1)
            )
            if np.array_equal(limit_at_zero, limit_at_one):
                undetermined_mask[entries] = False
    return solution._replace(undetermined_mask=undetermined_mask)


def _explain_invalid_fit(state: FitState, encoder: DataEncoder) -> str:
    """Return the error message for a marginal loss that is not finite at the initial position."""
    pooled_problem = get_marginal_problem(state).pooled_problem
    if np.isinf(pooled_problem.compute_loss(np.zeros(1, int), state.solution.initial_position)[0]):
        return invalid_start.explain_invalid_start(state, encoder, 0)
    return (
        "at the initial values, the random effects have no smooth mode to integrate around. The "
        "density must be four times differentiable in them, with no nonsmooth point or support "
        "boundary. A link that can leave the parameter's range, as an identity link can for a "
        "rate, creates a boundary: use the default link. Otherwise pass a different init="
    )
