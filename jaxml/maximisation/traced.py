"""Maximisation under a JAX trace, for `jaxml.solve`: differentiable, and without diagnosis."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.maximisation.starts import select_best_start
from jaxml.objectives.zero_weights import replace_invalid_rows
from jaxml.problems.builders import MAX_DENSE_PARAMETER_COUNT
from jaxml.problems.compiled_loop import run_traced_loop, solve_traced
from jaxml.problems.context import create_context
from jaxml.runtime import compilation, jax_settings
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import optax_steps, tolerances
from jaxml.solvers.loop import SolverContext, SolverOptions, SolverResult, SolverState
from jaxml.solvers.newton import NEWTON_STEP_RULE
from jaxml.solvers.optax_steps import TracedOptimiser, TrainingTask
from jaxml.status import Status

_CERTIFICATION_STEP_COUNT = 3


class TracedSettings(NamedTuple):
    """The static arguments of a traced solve.

    Attributes:
        has_traced_weights: Whether the weights may be differentiated. Rows of weight 0 then keep
            their data wherever those are valid.
    """

    max_steps: int
    should_record: bool
    has_traced_weights: bool


class TracedSolution(NamedTuple):
    """`records` has a row for each step: its loss, its gradient norm, then its position."""

    position: Array
    status: Array
    records: Array | None


@functools.partial(jax.jit, static_argnums=0)
def solve_by_newton(
    settings: TracedSettings, task: TrainingTask, options: SolverOptions, data_start_mask: Array
) -> TracedSolution:
    """Run the solver loop, and differentiate its result through the optimality condition."""
    likelihood = task.likelihood
    with compilation.retrace_derivative_rules(likelihood):
        loop_task = _replace_zero_weight_rows(task) if settings.has_traced_weights else task
        loop_task, loop_options = jax.lax.stop_gradient((loop_task, options))
        result, records = _solve_from_best_start(settings, loop_task, loop_options, data_start_mask)
        dataset = task.dataset
        if settings.has_traced_weights:
            dataset = replace_invalid_rows(likelihood, dataset, result.position)

        def compute_residual(position: Array) -> Array:
            gradient = likelihood.build_objective(dataset).evaluate_gradient(position).gradient
            return jnp.where(options.fixed_mask, position - options.initial_position, gradient)

        position = jax.lax.custom_root(
            compute_residual, result.position, lambda _, root: root, _solve_linear_system
        )
    return TracedSolution(position, _compute_status(result.loss, result.is_certified), records)


@functools.partial(jax.jit, static_argnums=0)
def solve_by_optimiser(
    settings: TracedSettings, optimiser: TracedOptimiser, task: TrainingTask, options: SolverOptions
) -> TracedSolution:
    """Take all `max_steps` steps of a user's optimiser, and differentiate through them."""
    start = options.initial_position
    with compilation.retrace_derivative_rules(task):
        if settings.has_traced_weights:
            position, records = _take_steps_with_traced_weights(settings, optimiser, task, start)
            task = _replace_zero_weight_rows(task)
        else:
            position, records = _take_steps(settings, False, optimiser, task, start)
        status = _certify_position(*jax.lax.stop_gradient((task, options, position)))
    return TracedSolution(position, status, records)


def _solve_from_best_start(
    settings: TracedSettings, task: TrainingTask, options: SolverOptions, data_start_mask: Array
) -> tuple[SolverResult, Array | None]:
    likelihood = task.likelihood
    starts = options.initial_position[None]
    if likelihood.initialiser is not None:
        starts = likelihood.compute_initial_positions(starts[0], data_start_mask, task.dataset)

    def record_step(records: Array, state: SolverState) -> Array:
        iterate = state.best_iterate
        gradient_norm = jnp.linalg.norm(iterate.gradient) / task.total_weight
        record = jnp.r_[iterate.loss, gradient_norm, iterate.position]
        return records.at[state.step_count].set(record)

    def solve_from_start(start: Array) -> tuple[SolverResult, Array | None]:
        context = _create_newton_context(task, options._replace(initial_position=start))
        if not settings.should_record:
            return solve_traced(context), None
        records = jnp.full((settings.max_steps + 1, 2 + len(start)), jnp.nan, start.dtype)
        return run_traced_loop(context, records, record_step)

    if len(starts) == 1:
        return solve_from_start(starts[0])
    results, records = jax.lax.map(solve_from_start, starts)
    losses = jnp.where(results.is_certified, results.loss, jnp.inf)
    best_index = select_best_start(losses, tolerances.EQUAL_MAXIMA_TOLERANCE)
    return take_leaves((results, records), best_index)


def _create_newton_context(task: TrainingTask, options: SolverOptions) -> SolverContext:
    objective = task.likelihood.build_objective(task.dataset)
    return create_context(task.likelihood, objective, options, task.total_weight, NEWTON_STEP_RULE)


def _solve_linear_system(linear_function: Any, target: Array) -> Array:
    # The matrix is formed by transposition, since a `custom_vjp` has no forward mode.
    transpose = jax.linear_transpose(linear_function, target)
    (matrix,) = jax.vmap(transpose)(jnp.diag(jnp.ones_like(target)))
    return jnp.linalg.solve(matrix, target)


def _replace_zero_weight_rows(task: TrainingTask) -> TrainingTask:
    return task._replace(dataset=task.dataset.replace_zero_weight_rows())


def _compute_status(loss: Array, is_certified: Array) -> Array:
    failure = jnp.where(jnp.isfinite(loss), Status.NOT_CONVERGED, Status.INVALID_DATA)
    return jnp.where(is_certified, Status.CONVERGED, failure)


def _take_steps(
    settings: TracedSettings,
    should_validate_rows: bool,
    optimiser: TracedOptimiser,
    task: TrainingTask,
    start: Array,
) -> tuple[Array, Array | None]:
    """Return the last position with a finite loss, and the records if `settings` asks for them."""
    layout = task.likelihood.layout

    def take_step(carry: Any, _: None) -> Any:
        values, optimiser_state, last_finite_values = carry
        position = layout.join_unconstrained(values)
        step_task = task
        if should_validate_rows:
            # Whether a row is in the support may depend on the parameters.
            dataset = replace_invalid_rows(task.likelihood, task.dataset, position)
            assert dataset.weights is not None
            step_task = task._replace(dataset=dataset, total_weight=dataset.weights.sum())
        next_values, optimiser_state, loss_and_norm = optax_steps.take_optimiser_step(
            optimiser, step_task, values, optimiser_state
        )
        is_finite = jnp.isfinite(loss_and_norm[0])
        is_finite &= optax_steps.has_finite_constrained_values(task, values)
        last_finite_values = jax.tree.map(
            functools.partial(jnp.where, is_finite), values, last_finite_values
        )
        record = jnp.concatenate([loss_and_norm, position]) if settings.should_record else None
        return (next_values, optimiser_state, last_finite_values), record

    initial_values = layout.split_position(start)
    initial_carry = initial_values, optimiser.init(initial_values), initial_values
    carry, records = jax.lax.scan(take_step, initial_carry, length=settings.max_steps + 1)
    return layout.join_unconstrained(carry[-1]), records


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _take_steps_with_traced_weights(
    settings: TracedSettings, optimiser: TracedOptimiser, task: TrainingTask, start: Array
) -> tuple[Array, Array | None]:
    """Validating rows at every step is expensive, so only the derivative rule does it."""
    return _take_steps(settings, False, optimiser, _replace_zero_weight_rows(task), start)


@_take_steps_with_traced_weights.defjvp
def _differentiate_steps(settings: TracedSettings, primals: Any, tangents: Any) -> Any:
    # JAX may call this rule after `solve` has returned.
    with (
        jax_settings.use_supported_settings(keep_mesh=True),
        compilation.use_full_precision(),
        compilation.retrace_derivative_rules(primals),
    ):
        return jax.jvp(functools.partial(_take_steps, settings, True), primals, tangents)


def _certify_position(task: TrainingTask, options: SolverOptions, position: Array) -> Array:
    """Return `CONVERGED` if a few Newton steps certify a maximum within tolerance of `position`."""
    likelihood = task.likelihood
    values = likelihood.layout.split_position(position)
    loss = likelihood.compute_loss(values, task.dataset, should_validate=True)
    if likelihood.layout.size > MAX_DENSE_PARAMETER_COUNT:
        return _compute_status(loss, False)
    max_steps = jnp.full_like(task.total_weight, _CERTIFICATION_STEP_COUNT)
    options = options._replace(initial_position=position, max_steps=max_steps)
    result = solve_traced(_create_newton_context(task, options))
    whitened_step = jnp.linalg.solve(result.covariance_factor, result.position - position)
    max_decrement = tolerances.compute_target_decrement(np.inf, position.dtype)
    is_near = whitened_step @ whitened_step <= max_decrement
    return _compute_status(loss, result.is_certified & is_near)
