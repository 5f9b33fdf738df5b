"""The `SolverContext` of one solve: its options as arrays, and its quadratic approximation."""

import numpy as np

from jaxml.data.dataset import MemberSelection
from jaxml.objectives.index_map import build_parameter_index_map
from jaxml.objectives.interface import Objective
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, Shape, get_namespace
from jaxml.solvers import quadratic
from jaxml.solvers.loop import SolverContext, SolverOptions, StepRule
from jaxml.solvers.preconditioner import CoefficientBlock

_SCALAR_OPTION_NAMES = [
    name
    for name in SolverOptions._fields
    if name not in ("initial_position", "fixed_mask", "basis")
]


def broadcast_options(options: SolverOptions, batch_shape: Shape, dtype: np.dtype) -> SolverOptions:
    """Return `options` with every field as an array that begins with `batch_shape`."""
    xp = get_namespace(options.initial_position)
    shape = (*batch_shape, options.initial_position.shape[-1])
    scalars = {
        name: np.full(batch_shape, getattr(options, name), dtype)[()]
        for name in _SCALAR_OPTION_NAMES
    }
    return SolverOptions(
        initial_position=xp.full(shape, options.initial_position, dtype),
        fixed_mask=np.full(shape, options.fixed_mask, bool),
        basis=None if options.basis is None else options.basis.astype(dtype),
        **scalars,
    )


def create_context(
    likelihood: Likelihood,
    objective: Objective,
    options: SolverOptions,
    total_weight: Array,
    step_rule: StepRule,
    should_unroll: bool = False,
) -> SolverContext:
    """Return a context for the host or a trace. It forms the Hessian if `step_rule` uses it."""
    link_scale_mask = likelihood.layout.link_scale_mask
    if options.basis is None:
        log_scale = (link_scale_mask & ~options.fixed_mask).astype(options.initial_position.dtype)
    else:
        log_scale = (abs(options.basis) * link_scale_mask[:, None]).max(-2) * ~options.fixed_mask
    arguments = objective, options.fixed_mask, options.initial_position, options.basis
    approximation = (
        quadratic.DenseApproximation(*arguments, bool(likelihood.predictors), should_unroll)
        if step_rule.uses_hessian
        else quadratic.LinearApproximation(*arguments)
    )
    return SolverContext(options, step_rule, approximation, total_weight, log_scale)


def create_host_context(
    problem: Problem,
    selection: MemberSelection,
    objective: Objective,
    options: SolverOptions,
    step_rule: StepRule,
) -> SolverContext:
    """Return a context for some members. It is matrix-free if the problem has no dense Hessian."""
    total_weight = problem.total_weights[selection].astype(problem.dtype)
    context = create_context(problem.likelihood, objective, options, total_weight, step_rule)
    if problem.has_dense_hessian:
        return context
    approximation = create_matrix_free_approximation(problem, objective, options, total_weight)
    return context._replace(approximation=approximation)


def create_matrix_free_approximation(
    problem: Problem, objective: Objective, options: SolverOptions, total_weight: Array
) -> quadratic.MatrixFreeApproximation:
    """Return an approximation that solves with Hessian-vector products alone."""
    likelihood = problem.likelihood
    index_map = build_parameter_index_map(likelihood.layout, likelihood.predictors)
    pairs = zip(likelihood.predictors, index_map.coefficient_indexers, strict=True)
    has_only_coefficients = likelihood.density.layout.size == 0
    return quadratic.MatrixFreeApproximation(
        objective,
        options.fixed_mask,
        options.initial_position,
        None,
        total_weight=total_weight,
        is_positive_definite=problem.has_convex_penalty and has_only_coefficients,
        coefficient_blocks=tuple(
            CoefficientBlock(indexer, bool(predictor.intercept_name), predictor.has_contrasts)
            for predictor, indexer in pairs
            if indexer.size
        ),
    )
