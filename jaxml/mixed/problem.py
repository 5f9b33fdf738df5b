"""The `Problem` of one data set with random effects, whose loss is a marginal likelihood."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxml.data.dataset import Dataset, MemberSelection
from jaxml.mixed.marginal import block_correction, blocks, crossed, initial_values, restricted
from jaxml.mixed.marginal.blocks import EffectStructure, RowBlock
from jaxml.mixed.marginal.kernels import RowData, build_conditional_model
from jaxml.mixed.marginal.modes import ConditionalMode, build_mode_problem
from jaxml.mixed.marginal.objective import MarginalObjective
from jaxml.mixed.marginal.rule import MAX_NODES_PER_ROW, QuadratureRule
from jaxml.mixed.marginal.space import EffectSpace
from jaxml.mixed.terms import (
    MAX_DIAGNOSED_EFFECTS,
    GroupData,
    RandomTerm,
    get_random_terms,
    list_shift_targets,
)
from jaxml.objectives import designs
from jaxml.objectives.interface import Objective, sum_objectives
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems import builders
from jaxml.problems.partitions import DataPartition
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.problems.solving import run_solver
from jaxml.runtime.arrays import Array, take_leaves, to_dense
from jaxml.solvers import tolerances
from jaxml.solvers.loop import SolverOptions

_MAX_PILOT_STEPS = 50


_INTERACTION_SAFETY_FACTOR = 1.5

_LOG_SD_DECREASE = -4.0
_LOG_SD_INCREASE = 2.0
"""Offsets of a log standard deviation from which a restart reaches a second maximum, if any."""

_WEAK_LOG_SD_THRESHOLD = 0.25
"""The standard error of a log standard deviation above which it may have a second maximum."""

_RESTART_LOSS_MARGIN = 3.0
"""How far the loss near a second, better optimum may exceed the loss at the first."""


class IntegrationSpec(NamedTuple):
    """The inputs of a marginal likelihood other than the model and its data set.

    Attributes:
        groups: The group data of each of the model's random terms.
        node_counts: For each term, the number of quadrature nodes per effect. If all are 1, the
            rule is Laplace's approximation.
        max_joint_width: See `QuadratureRule`.
        is_reml: Whether the coefficients of the first linear predictor are integrated out too.
    """

    groups: Sequence[GroupData]
    node_counts: Sequence[int]
    max_joint_width: int
    is_reml: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MarginalProblem(Problem):
    """A problem with one member, whose random effects are integrated out.

    Attributes:
        pooled_problem: The problem of the same rows with every effect at 0.
        random_terms: The model's random terms.
        active_row_indices: The indices of the rows with non-zero weight.
        groups: For each term, the group data of the active rows.
        structure: The layout of the effects of all terms.
        block_objectives: The objective of each `RowBlock`. Their sum is the unpenalised loss.
        should_store_modes: Whether a solve updates the conditional modes in `block_objectives`,
            from which all later evaluations start. Otherwise it works on copies.
    """

    pooled_problem: Problem
    random_terms: tuple[RandomTerm, ...]
    active_row_indices: Array
    groups: Sequence[GroupData]
    structure: EffectStructure
    block_objectives: tuple[MarginalObjective, ...]
    should_store_modes: bool = False

    @property
    def rule(self) -> QuadratureRule:
        return self.block_objectives[0].rule

    @property
    def is_diagnosable(self) -> bool:
        return all(len(term.effect_labels) <= MAX_DIAGNOSED_EFFECTS for term in self.random_terms)

    @property
    def is_reml(self) -> bool:
        return self.block_objectives[0].reml_block is not None

    def build_sd_mask(self) -> Array:
        """Return a mask of the coordinates of the effects' standard deviations."""
        return self.likelihood.layout.build_mask(
            {name: True for term in self.random_terms for name in term.sd_names}
        )

    def prepare_for_initial_solve(self) -> Self:
        return dataclasses.replace(self, should_store_modes=True)

    def create_objective(self, selection: MemberSelection, compensated: bool = False) -> Objective:
        if self.should_store_modes:
            return self._build_total_objective(self.block_objectives)
        return self._build_total_objective(
            objective.copy_with_continuation() for objective in self.block_objectives
        )

    def compute_line_derivatives(
        self, member_indices: Array, position: Array, direction: Array
    ) -> Array:
        loss, gradient, curvature = self.compute_derivatives(
            member_indices, position, direction[..., None]
        )
        return np.stack([loss, gradient[:, 0], curvature[:, 0, 0]])

    def iter_scores(
        self, selection: MemberSelection, position: Array, basis: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield each row's contribution, already weighted. Only sums over groups are scores."""
        scores = np.zeros((basis.shape[-1], self.dataset.row_count))
        for objective in self.block_objectives:
            row_indices = self.active_row_indices[objective.row_block.row_indices]
            row_gradients = objective.evaluate_derivatives_by_row(position, basis).gradient
            scores[:, row_indices] = -row_gradients
        yield scores, np.ones((1, 1))

    def compute_initial_positions(
        self, member_indices: Array, declared_position: Array, data_start_mask: Array
    ) -> Array:
        """Initialise from a pooled fit, and the covariances from the groups' deviations from it."""
        initial_positions = self.pooled_problem.compute_initial_positions(
            member_indices, declared_position, data_start_mask
        )
        layout = self.likelihood.layout
        positions = initial_positions.reshape(-1, initial_positions.shape[2])
        covariance_mask = self._build_covariance_mask()
        estimated_mask = np.broadcast_to(data_start_mask, layout.size)
        if (estimated_mask & ~covariance_mask).any():
            positions = self._fit_pooled_model(positions, covariance_mask | ~estimated_mask)
        if (estimated_mask & covariance_mask).any():
            # Measure deviations from the pooled maximum: a poor `init` would inflate all of them.
            is_fully_pooled = estimated_mask[~covariance_mask].all()
            pooled_positions = (
                positions
                if is_fully_pooled
                else self._fit_pooled_model(positions, covariance_mask | layout.fixed_mask)
            )
            can_run_pilot = estimated_mask[covariance_mask].all()
            with np.errstate(all="ignore"):
                estimates = [
                    self._estimate_initial_variances(position, estimated_mask, can_run_pilot)
                    for position in pooled_positions
                ]
            update_mask = estimated_mask & (covariance_mask | is_fully_pooled)
            positions = np.where(update_mask, estimates, positions)
        return positions.reshape(initial_positions.shape)

    def find_modes(self, position: Array) -> list[ConditionalMode]:
        """Return the conditional mode of each row block at `position`."""
        scales = self.block_objectives[0].row_block.compute_scales(position)[0]
        return list(
            self.placement.map_in_threads(
                lambda objective: objective.find_mode(position, scales), self.block_objectives
            )
        )

    def compute_conditional_effects(
        self, position: Array, modes: Sequence[ConditionalMode]
    ) -> list[Array]:
        """Return each term's conditional modes and standard deviations, as (2, levels, effects).

        A level without active rows gets the population values: a mode of 0 and the term's standard
        deviations.
        """
        scales = self.block_objectives[0].row_block.compute_scales(position)[0]
        slot_count = self.structure.space.width
        row_summaries = np.empty((2, slot_count, len(self.active_row_indices)))
        for mode in modes:
            row_block = mode.mode_problem.row_block
            variances = np.einsum(
                "ij,jkn,ik->in", scales, mode.information.compute_row_covariances(), scales
            )
            summary = np.stack([scales @ row_block.space.gather_slots(mode.values), variances**0.5])
            row_summaries[..., row_block.row_indices] = np.nan if np.isnan(mode.loss) else summary
        term_summaries = []
        for slots, group in zip(map(list, self.structure.term_slots), self.groups, strict=True):
            term_summary = np.zeros((2, len(group.levels), len(slots)))
            term_summary[1] = np.linalg.norm(scales[slots], axis=1)
            term_summary[:, group.codes] = row_summaries[:, slots].mT
            term_summaries.append(term_summary)
        return term_summaries

    def compute_loss_magnitude(self, modes: Sequence[ConditionalMode]) -> float:
        """Return the absolute loss at `modes`, which sets the scale of its rounding error."""
        return abs(sum(mode.loss for mode in modes))

    def integrate_effects(self, rule: QuadratureRule, modes: Sequence[ConditionalMode]) -> float:
        """Return the part of the loss that depends on `rule`."""
        with np.errstate(all="ignore"):
            return sum(self.placement.map_in_threads(rule.compute_loss, modes))

    def compute_rule_gradient(self, rule: QuadratureRule, position: Array) -> Array:
        """Return the gradient of the loss under `rule`, without penalties or REML."""
        objectives = (
            MarginalObjective(objective.row_block, rule) for objective in self.block_objectives
        )
        total_objective = sum_objectives(*objectives, map_function=self.placement.map_in_threads)
        return total_objective.evaluate_gradient(position).gradient

    def is_quadratic(self, position: Array) -> bool:
        """Return whether the row losses are quadratic in the effects, making Laplace exact."""
        scales = self.block_objectives[0].row_block.compute_scales(position)[0]
        for objective in self.block_objectives:
            mode_problem = build_mode_problem(objective.row_block, position, scales)
            probes = np.random.default_rng(0).uniform(-4, 4, (2, objective.row_block.space.size))
            curvatures = mode_problem.evaluate_row_derivatives(probes)[2]
            if not np.allclose(curvatures[0], curvatures[1], rtol=1e-12, atol=0):
                return False
        return True

    def measure_interaction(self, modes: Sequence[ConditionalMode]) -> float:
        """Return the change in the estimates that the block correction omits, over what it makes.

        The omitted part affects the factors with few levels, whose standard errors are larger by
        the square root of the ratio. `_INTERACTION_SAFETY_FACTOR` is large enough for the designs
        whose exact integral is known.
        """
        errors = (
            block_correction.measure_block_interaction(
                mode, self.rule.list_effect_blocks(mode.mode_problem.row_block.effect_space)
            )
            for mode in modes
        )
        joint_error, block_error = np.sum(list(errors), axis=0)
        return _INTERACTION_SAFETY_FACTOR * abs(joint_error / block_error - 1) ** 0.5

    def estimate_missed_mass(self, rule: QuadratureRule, modes: Sequence[ConditionalMode]) -> float:
        """Estimate the log-likelihood that `rule` misses at modes other than `modes`."""
        if self.block_objectives[0].row_block.conditional_model.is_convex:
            return 0.0
        return sum(map(rule.estimate_missed_mass, modes))

    def propose_restarts(
        self, member_indices: Array, solution: Solution, fixed_mask: Array
    ) -> tuple[Array, Array]:
        """Return indices into `member_indices`, and an initial position for a restart of each.

        The likelihood may have two maxima in a variance if small and large groups disagree.
        """
        proposals = [
            (index, position)
            for index in np.flatnonzero(solution.has_finite_maximum)
            for position in self._iter_variance_restarts(
                take_leaves(solution, index), fixed_mask[index]
            )
        ]
        positions = np.reshape([position for _, position in proposals], (-1, fixed_mask.shape[1]))
        return np.array([index for index, _ in proposals], int), positions

    def _iter_variance_restarts(self, solution: Solution, fixed_mask: Array) -> Iterator[Array]:
        """Yield positions with a standard deviation beyond a possible minimum of the likelihood."""
        layout = self.likelihood.layout
        sd_mask = self.build_sd_mask() & ~fixed_mask
        zero_sd_mask = sd_mask & (solution.divergence_signs < 0)
        standard_errors = np.linalg.norm(solution.covariance_factor, axis=1)
        weak_sd_mask = sd_mask & ~(standard_errors < _WEAK_LOG_SD_THRESHOLD)
        coordinate_masks = np.eye(layout.size, dtype=bool)
        yield from solution.initial_position + _LOG_SD_INCREASE * coordinate_masks[zero_sd_mask]
        reset_mask = solution.undetermined_mask | (solution.divergence_signs != 0)
        position = np.where(reset_mask, solution.initial_position, solution.position)
        loss_threshold = solution.loss + _RESTART_LOSS_MARGIN * self.loss_scales[0]
        for coordinate_mask in coordinate_masks[weak_sd_mask & ~zero_sd_mask]:
            options = SolverOptions(
                position + _LOG_SD_DECREASE * coordinate_mask,
                fixed_mask | coordinate_mask,
                max_steps=5,
                decrement_tolerance=0.1,
            )
            result = run_solver(self, self.member_indices, options)
            if result.loss[0] - result.decrement[0] < loss_threshold:
                yield result.position[0]
        if (sd_mask & ~weak_sd_mask & ~zero_sd_mask).any():
            pooled_positions = self._fit_pooled_model(
                position[None] + _LOG_SD_DECREASE * sd_mask,
                self._build_covariance_mask() | fixed_mask,
            )
            if self.compute_loss(self.member_indices, pooled_positions)[0] < loss_threshold:
                yield pooled_positions[0]

    def _build_covariance_mask(self) -> Array:
        """Return a mask of the coordinates of the effects' standard deviations and correlations."""
        return self.likelihood.layout.build_mask(
            {name: True for term in self.random_terms for name in term.build_parameters()}
        )

    def _build_total_objective(self, block_objectives: Iterable[MarginalObjective]) -> Objective:
        return sum_objectives(
            sum_objectives(*block_objectives, map_function=self.placement.map_in_threads),
            *self.create_penalty_objectives(),
        )

    def _compute_smooth_loss(self, member_indices: Array, position: Array) -> Array:
        def compute_member_loss(index: int) -> Array:
            block_losses = self.placement.map_in_threads(
                lambda objective: objective.compute_loss(position[index]), self.block_objectives
            )
            return sum(block_losses) + sum(
                penalty.evaluate_gradient(position[index]).loss
                for penalty in self.create_penalty_objectives()
            )

        return self.map_chunks(compute_member_loss, len(member_indices))

    def _fit_pooled_model(self, initial_positions: Array, fixed_mask: Array) -> Array:
        """Return a rough pooled maximum from each initial position, or that position on failure."""
        options = SolverOptions(
            initial_positions, fixed_mask, max_steps=_MAX_PILOT_STEPS, decrement_tolerance=1e-2
        )
        result = run_solver(self.pooled_problem, np.zeros(len(initial_positions), int), options)
        return np.where(result.is_certified[:, None], result.position, initial_positions)

    def _estimate_initial_variances(
        self, position: Array, estimated_mask: Array, can_run_pilot: bool
    ) -> Array:
        """Return `position` with initial values for the standard deviations and correlations.

        If `can_run_pilot` and the effects' columns are nearly collinear, a pilot fit in a whitened
        basis refines the coordinates in `estimated_mask`.
        """
        layout = self.likelihood.layout
        model = self.block_objectives[0].row_block.conditional_model
        whitening = initial_values.build_whitening_matrix(model, self.groups)
        whitened_objectives = tuple(
            objective.transform_effect_basis(whitening) for objective in self.block_objectives
        )
        scales = initial_values.estimate_initial_scales(
            [objective.row_block for objective in whitened_objectives], position
        )
        # In a nearly collinear basis, the solver may stall where a variance approaches zero.
        if can_run_pilot and initial_values.is_nearly_collinear(whitening):
            options = SolverOptions(
                initial_values.assign_scale_parameters(layout, model, position, scales),
                ~estimated_mask,
                max_steps=_MAX_PILOT_STEPS,
                decrement_tolerance=tolerances.LOSS_TOLERANCE / 10,
            )
            whitened_problem = dataclasses.replace(self, block_objectives=whitened_objectives)
            result = run_solver(whitened_problem, self.member_indices, options)
            position = initial_values.clip_correlations(layout, model, result.position[0])
            pilot_scales = whitened_objectives[0].row_block.compute_scales(position)[0]
            scales = initial_values.reset_negligible_scales(model, pilot_scales, scales)
        return initial_values.assign_scale_parameters(layout, model, position, whitening @ scales)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedPartition(DataPartition):
    """The one partition of a fit with random effects."""

    integration: IntegrationSpec

    def build_problem(self, spec: builders.ProblemSpec) -> MarginalProblem:
        return build_marginal_problem(spec, self.dataset, self.integration)


def build_marginal_problem(
    spec: builders.ProblemSpec, dataset: Dataset, integration: IntegrationSpec
) -> MarginalProblem:
    """Build the problem of `dataset`, ignoring the values in its last column, the shifts."""
    dataset = Dataset((*dataset.columns[:-1], np.zeros_like(dataset.columns[-1])), dataset.weights)
    base_problem = builders.build_batch_problem(spec, dataset)
    weights = (
        np.ones(len(dataset.columns[-1]))
        if dataset.weights is None
        else np.asarray(dataset.weights, float)
    )
    active_row_indices = np.flatnonzero(weights)
    terms = get_random_terms(spec.model)
    groups = [group.take_rows(active_row_indices) for group in integration.groups]
    structure = blocks.build_effect_structure(groups)
    _check_schur_size(structure.space)
    node_counts = np.ones(len(structure.space.factors), int)
    np.maximum.at(node_counts, list(structure.factor_indices), integration.node_counts)
    rule = QuadratureRule(tuple(node_counts.tolist()), integration.max_joint_width)
    _check_node_count(structure.space, rule)
    likelihood = base_problem.likelihood
    conditional_model = build_conditional_model(likelihood, spec.model, structure.term_slots)
    targets = list_shift_targets(terms)
    multipliers = np.zeros((len(targets), structure.space.width, len(active_row_indices)))
    for term, slots, group in zip(terms, structure.term_slots, groups, strict=True):
        multipliers[list(map(targets.index, term.targets)), slots] = group.design.T

    def build_block_objective(row_indices: Array, space: EffectSpace) -> MarginalObjective:
        source_indices = active_row_indices[row_indices]
        block_dataset = base_problem.cast_dataset(
            Dataset(take_leaves(dataset.columns, source_indices), weights[source_indices])
        )
        columns = likelihood.drop_design_columns(block_dataset).columns[:-1]
        columns = jax.tree.map(lambda array: np.moveaxis(np.asarray(array), 0, -1), columns)
        row_block = RowBlock(
            conditional_model=conditional_model,
            row_indices=row_indices,
            data=RowData(columns, block_dataset.weights),
            input_map=likelihood.build_input_map(block_dataset),
            multipliers=multipliers.take(row_indices, -1),
            space=space,
            put_on_local_device=spec.placement.put_on_local_device,
        )
        if integration.is_reml:
            return _build_reml_objective(likelihood, row_block, block_dataset, rule)
        return MarginalObjective(row_block, rule)

    block_objectives = tuple(
        build_block_objective(row_indices, space)
        for row_indices, space in blocks.split_into_row_blocks(structure.space, integration.is_reml)
    )
    return MarginalProblem(
        **dataclasses.replace(base_problem, term_count=0, has_dense_hessian=True).get_base_fields(),
        pooled_problem=builders.build_single_problem(
            spec._replace(penalty=None, prior=None), dataset
        ),
        random_terms=terms,
        active_row_indices=active_row_indices,
        groups=groups,
        structure=structure,
        block_objectives=block_objectives,
    )


def _build_reml_objective(
    likelihood: Likelihood, row_block: RowBlock, dataset: Dataset, rule: QuadratureRule
) -> MarginalObjective:
    """Return the objective that also integrates out the first linear predictor's coefficients."""
    if likelihood.density.predictor_shapes[:1] != ((),):
        raise ValueError("reml=True needs a scalar linear predictor with free coefficients")
    predictor = likelihood.predictors[0]
    X = dataset.columns[predictor.design_index]
    columns = designs.create_transposed_design(to_dense(X), bool(predictor.intercept_name)).columns
    basis, log_volume = restricted.compute_orthonormal_basis(columns)
    reml_space = restricted.RemlSpace(row_block.effect_space, basis)
    return MarginalObjective(
        row_block,
        rule,
        reml_block=dataclasses.replace(row_block, space=reml_space),
        loss_offset=log_volume - len(basis) * math.log(2 * math.pi) / 2,
    )


def _check_schur_size(space: EffectSpace) -> None:
    schur_size = space.size - space.factors[0].size
    if schur_size > crossed.MAX_SCHUR_SIZE and not space.is_nested:
        raise ValueError(
            f"the grouping factors are crossed, and all but the largest have {schur_size:,} "
            f"effects in total. Their matrices would take {8e-9 * schur_size**2:,.1f} GB each, so "
            f"the most is {crossed.MAX_SCHUR_SIZE:,}; remove a factor or merge its levels"
        )


def _check_node_count(space: EffectSpace, rule: QuadratureRule) -> None:
    if rule.count_nodes(space) > MAX_NODES_PER_ROW:
        raise ValueError(
            f"quadrature={max(rule.node_counts)} with {space.width} effects for each row would "
            f"take {rule.count_nodes(space):,} nodes; the maximum is {MAX_NODES_PER_ROW:,}"
        )
