"""Selection of the quadrature rule for a fit, and estimation of its integration error."""

from typing import NamedTuple, cast

import numpy as np

from jaxml.inference.fit_state import FitState
from jaxml.mixed.marginal.modes import ConditionalMode
from jaxml.mixed.marginal.refinement import RuleRefinement, refine_rule
from jaxml.mixed.marginal.rule import MAX_NODES_PER_ROW, QuadratureRule
from jaxml.mixed.problem import MarginalProblem
from jaxml.runtime.arrays import Array

MAX_JOINT_WIDTH = 4
"""The default maximum number of effects per row that are integrated on a joint grid."""

_MAX_SHRINK_STEPS = 12


class _AccuracyTarget(NamedTuple):
    """The stopping criteria of rule refinement.

    Attributes:
        loss_tolerance: Refinement stops when more nodes change the loss by less than this.
        max_evaluation_count: The limit on nodes times rows.
        min_node_count: The number of nodes that is allowed regardless of `max_evaluation_count`.
        max_error: The error in the estimates, in standard errors, at which a fit is
            `NOT_CONVERGED`.
    """

    loss_tolerance: float
    max_evaluation_count: float
    min_node_count: int
    max_error: float


_EXACT_TARGET = _AccuracyTarget(
    loss_tolerance=1e-6, max_evaluation_count=2e8, min_node_count=9, max_error=0.01
)
"""For one or two jointly integrated effects per row, where the true maximum is affordable."""

_APPROXIMATE_TARGET = _AccuracyTarget(
    loss_tolerance=1e-2, max_evaluation_count=5e6, min_node_count=3**MAX_JOINT_WIDTH, max_error=0.5
)
"""For all other designs, where each further digit of accuracy would multiply the run time."""


class IntegrationMethod(NamedTuple):
    """How a fit integrates out its random effects, and how accurately.

    Attributes:
        rule: The quadrature rule.
        is_joint: Whether `rule` integrates all of a row's effects jointly.
        is_reml: Whether the coefficients are integrated out too.
        estimated_error: The error of the estimates in standard errors, or the log-likelihood that
            other modes would add if that is larger. None if `quadrature=` set the rule.
        max_error: The `estimated_error` at which the fit is `NOT_CONVERGED`.
    """

    rule: QuadratureRule
    is_joint: bool
    is_reml: bool
    estimated_error: float | None = None
    max_error: float = np.inf

    @property
    def is_within_tolerance(self) -> bool:
        return self.estimated_error is None or self.estimated_error < self.max_error

    def __str__(self) -> str:
        return f"{'REML' if self.is_reml else 'maximum likelihood'} by {self.describe_rule()}"

    def explain_error(self) -> str:
        """Return the status message of a fit whose integration error exceeds `max_error`."""
        remedy = "use reml=False" if self.is_reml else "simplify the model, or add a prior="
        return (
            f"No maximum was confirmed: by {self.describe_rule()}, the integral over the effects "
            "had not settled. That happens if a variance is large and its groups are small, or if "
            f"a group's effects have several modes; {remedy}. quadrature=1 gives Laplace's "
            "approximation unchecked."
        )

    def describe_rule(self) -> str:
        if self.rule.is_laplace:
            return "Laplace, which is exact here" if self.estimated_error == 0 else "Laplace"
        counts = list(map(str, self.rule.node_counts))
        if self.is_joint:
            return f"adaptive Gauss-Hermite, {' × '.join(counts)} nodes"
        return f"Laplace, corrected by adaptive Gauss-Hermite with {' and '.join(counts)} nodes"


def get_marginal_problem(state: FitState) -> MarginalProblem:
    return cast(MarginalProblem, (state.problems or ())[0])


def get_integration_method(state: FitState) -> IntegrationMethod:
    """Return the method that the fit used, without an error estimate."""
    problem = get_marginal_problem(state)
    return IntegrationMethod(
        problem.rule, problem.rule.is_joint(problem.structure.space), problem.is_reml
    )


def select_integration_method(state: FitState) -> tuple[IntegrationMethod, RuleRefinement]:
    """Refine the fit's rule until more nodes no longer change the loss.

    Rules are compared at the estimates and one standard error away. The method's `estimated_error`
    covers only the finite node count; `assess_integration_method` adds the other sources.
    """
    problem = get_marginal_problem(state)
    target = _get_accuracy_target(problem)
    method = get_integration_method(state)._replace(estimated_error=0.0, max_error=target.max_error)
    solution = state.solution
    position = (solution.position if state.has_maximum_mask[0] else solution.initial_position)[0]
    if problem.is_quadratic(position):
        return method, RuleRefinement(problem.rule, problem.rule, np.zeros(2))
    offset, offset_length = _choose_offset(state)
    modes_by_position = [problem.find_modes(position), problem.find_modes(position + offset)]
    node_budget = max(
        target.max_evaluation_count / len(problem.active_row_indices), target.min_node_count
    )

    def compute_losses(rule: QuadratureRule) -> Array:
        return np.array([problem.integrate_effects(rule, modes) for modes in modes_by_position])

    rounding_error = 1e-11 * np.nan_to_num(problem.compute_loss_magnitude(modes_by_position[0]))
    refinement = refine_rule(
        problem.rule,
        problem.structure.space,
        compute_losses,
        tolerance=target.loss_tolerance * problem.loss_scales[0] + rounding_error,
        max_node_count=min(node_budget, MAX_NODES_PER_ROW),
    )
    differences = refinement.loss_differences
    error = np.ptp(differences) / offset_length if offset.any() else np.abs(differences).max()
    return method._replace(rule=refinement.rule, estimated_error=float(error)), refinement


def assess_integration_method(
    state: FitState,
    method: IntegrationMethod,
    refinement: RuleRefinement,
    modes: list[ConditionalMode],
) -> IntegrationMethod:
    """Return `method` with an `estimated_error` that covers every source of integration error.

    `modes` are the conditional modes of the row blocks at the fit's maximum.
    """
    problem = get_marginal_problem(state)
    position = state.solution.position[0]
    if problem.is_quadratic(position):
        return method
    # A REML fit keeps Laplace's approximation, so the entire correction counts as error.
    error = _measure_estimate_change(state, refinement.rule, problem.rule)
    if _get_accuracy_target(problem) is _APPROXIMATE_TARGET:
        error += _measure_estimate_change(state, refinement.rule, refinement.comparison_rule)
    if not method.is_joint:
        correction = _measure_estimate_change(state, refinement.rule, refinement.rule.to_laplace())
        if correction:
            error += correction * problem.measure_interaction(
                problem.find_modes(_find_interior_position(state))
            )
    missed_mass = problem.estimate_missed_mass(refinement.rule, modes)
    return method._replace(
        estimated_error=float(np.max([method.estimated_error or 0.0, error, missed_mass]))
    )


def _find_interior_position(state: FitState) -> Array:
    """Return the estimates with each zero variance increased by about one standard error.

    A factor with zero variance has no interaction with other factors, although the omitted
    interaction may be the reason that its estimate is zero.
    """
    problem = get_marginal_problem(state)
    solution = state.solution
    zero_sd_mask = problem.build_sd_mask() & (solution.divergence_signs[0] < 0)
    position = np.where(zero_sd_mask, solution.initial_position[0], solution.position[0])
    for _ in range(_MAX_SHRINK_STEPS if zero_sd_mask.any() else 0):
        if problem.compute_loss(problem.member_indices, position[None])[0] < solution.loss[0] + 1:
            break
        position = position - zero_sd_mask / 2
    return position


def _get_accuracy_target(problem: MarginalProblem) -> _AccuracyTarget:
    space = problem.structure.space
    is_exact = problem.rule.is_joint(space) and space.width <= 2 and not problem.is_reml
    return _EXACT_TARGET if is_exact else _APPROXIMATE_TARGET


def _compute_regular_covariance_factor(state: FitState) -> Array:
    """Return the covariance factor with zero rows for coordinates that have no standard error."""
    solution = state.solution
    regular_mask = ~(
        solution.undetermined_mask | (solution.divergence_signs != 0) | state.fixed_mask
    )[0]
    return (
        np.nan_to_num(solution.covariance_factor[0])
        * regular_mask[:, None]
        * state.has_maximum_mask[0]
    )


def _choose_offset(state: FitState) -> tuple[Array, float]:
    """Return a displacement from the estimates, and its approximate length in standard errors."""
    covariance_factor = _compute_regular_covariance_factor(state)
    offset = covariance_factor @ np.sign(covariance_factor.sum(0)) / np.sqrt(len(covariance_factor))
    # Limit log-scale offsets to 1: a weakly determined one would give an extreme variance.
    length = 1 / max(1, np.abs(offset * state.spec.layout.link_scale_mask).max())
    return offset * length, length


def _measure_estimate_change(
    state: FitState, rule: QuadratureRule, other_rule: QuadratureRule
) -> float:
    """Return the largest change of an estimate between two rules, in standard errors."""
    covariance_factor = _compute_regular_covariance_factor(state)
    if rule == other_rule or not covariance_factor.any():
        return 0.0
    problem = get_marginal_problem(state)
    position = state.solution.position[0]
    gradient = problem.compute_rule_gradient(rule, position)
    gradient_difference = gradient - problem.compute_rule_gradient(other_rule, position)
    standard_errors = np.linalg.norm(covariance_factor, axis=1)
    changes = np.abs(covariance_factor @ (gradient_difference @ covariance_factor))
    return (changes / np.where(standard_errors > 0, standard_errors, 1)).max()
