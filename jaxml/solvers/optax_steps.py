"""A user's optax optimiser, run exactly as a hand-written training loop would run it.

It receives the unconstrained values in the user's pytree, and the gradient of the mean loss.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml.data.dataset import Dataset
from jaxml.objectives.likelihood import Likelihood
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.pytrees import ParameterStructure
from jaxml.runtime import tracing
from jaxml.runtime.arrays import Array
from jaxml.solvers.optax_protocol import UPDATE_KEYWORD_SETS, standardise_optimiser
from jaxml.solvers.whitened import WhitenedOptimiser


class TrainingTask(NamedTuple):
    """The inputs of one member's training. `fixed_masks` omits parameters with no fixed entry."""

    likelihood: Likelihood
    dataset: Dataset
    total_weight: Array
    fixed_masks: ParameterValues

    def compute_mean_loss(self, unconstrained: ParameterValues) -> Array:
        loss = self.likelihood.compute_loss(unconstrained, self.dataset)
        return (loss / self.total_weight).astype(self.total_weight.dtype)

    def select_minibatch(self, row_indices: Array | None) -> "TrainingTask":
        """Return the task on `row_indices`, weighted so that its loss is an unbiased estimate."""
        if row_indices is None:
            return self
        dataset = self.dataset
        row_count = len(dataset.columns[0])
        batch_size = len(row_indices)
        multipliers = jnp.full(batch_size, row_count / batch_size, self.total_weight.dtype)
        if all(isinstance(column, jax.Array | np.ndarray) for column in dataset.columns):
            dataset = dataset.select_rows(row_indices)
        else:
            # JAX copies a whole sparse matrix for each row that it gathers, so keep all the rows
            # and give weight 0 to those outside the minibatch.
            multipliers = jnp.zeros(row_count, multipliers.dtype).at[row_indices].add(multipliers)
        weights = multipliers if dataset.weights is None else multipliers * dataset.weights
        return self._replace(dataset=dataclasses.replace(dataset, weights=weights))


def create_training_task(
    likelihood: Likelihood, dataset: Dataset, total_weight: Array, fixed_mask: Array
) -> TrainingTask:
    masks = likelihood.layout.split_position(fixed_mask)
    fixed_masks = {name: mask for name, mask in masks.items() if mask.any()}
    return TrainingTask(likelihood, dataset, total_weight, fixed_masks)


class TracedOptimiser(NamedTuple):
    """An optax transformation, traced so that changing its learning rate reuses compiled code.

    Attributes:
        init: Maps the unconstrained values by name to the optimiser's state.
        update: Maps `(task, unconstrained, state, mean_loss, gradient)` to the next unconstrained
            values and state.
    """

    init: Callable[..., Any]
    update: Callable[..., Any]


def build_traced_optimiser(
    optimizer: Any,
    structure: ParameterStructure,
    task: TrainingTask,
    unconstrained: ParameterValues,
) -> TracedOptimiser:
    """Trace `optimizer`. Only the shapes and dtypes of `task` and `unconstrained` are read.

    Raises:
        ValueError: If `optimizer` cannot be called with any of `UPDATE_KEYWORD_SETS`.
    """
    task, unconstrained = tracing.get_abstract_shapes((task, unconstrained))
    errors = []
    for keywords in UPDATE_KEYWORD_SETS:
        try:
            return _trace_optimiser(optimizer, keywords, structure, task, unconstrained)
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            errors.append(error)
    if isinstance(optimizer, WhitenedOptimiser):
        hint = "Inside whitened the parameters are one vector, so masks and labels by name fail"
    else:
        hint = "If it rejects scalar parameters, as sm3 does, use jaxml.whitened(optimizer)"
    raise ValueError(
        f"optimizer= failed with {type(errors[0]).__name__}: {errors[0]}\n"
        "Its update is given the gradient of the mean loss, and the keywords value, grad and "
        "value_fn, with or without obj_fn, or else grad_fn alone. Optimisers that need a gradient "
        f"for each row, such as dpsgd, are not supported. {hint}"
    ) from errors[0]


def _trace_optimiser(
    optimizer: Any,
    keywords: Sequence[str],
    structure: ParameterStructure,
    task: TrainingTask,
    unconstrained: ParameterValues,
) -> TracedOptimiser:
    layout = task.likelihood.layout
    is_whitened = isinstance(optimizer, WhitenedOptimiser)
    pack_params: Callable[..., Any] = (
        layout.join_unconstrained if is_whitened else structure.build_array_tree
    )
    unpack_params: Callable[..., Any] = (
        layout.split_position if is_whitened else structure.flatten_tree
    )
    transformation = optimizer if is_whitened else standardise_optimiser(optimizer, keywords)

    def init_state(unconstrained: ParameterValues) -> Any:
        return transformation.init(pack_params(unconstrained))

    def apply_update(
        task: TrainingTask,
        unconstrained: ParameterValues,
        state: Any,
        mean_loss: Array,
        gradient: ParameterValues,
    ) -> Any:
        def to_unconstrained(params: Any) -> ParameterValues:
            return _restore_fixed_entries(task, unpack_params(params), unconstrained)

        def compute_loss(params: Any) -> Array:
            return task.compute_mean_loss(to_unconstrained(params))

        params = pack_params(unconstrained)
        extra_args = {"task": task, "keywords": keywords} if is_whitened else {}
        updates, state = transformation.update(
            pack_params(gradient),
            state,
            params,
            value=mean_loss,
            value_fn=compute_loss,
            **extra_args,
        )
        return to_unconstrained(optax.apply_updates(params, updates)), state

    def trace_functions(
        init: Callable[..., Any], update: Callable[..., Any]
    ) -> tuple[TracedOptimiser, Any, Any]:
        """Return the traced optimiser, and the shapes of its state before and after one update."""
        traced_init, state = tracing.trace_function(init, unconstrained)
        state_shapes = tracing.get_abstract_shapes(state)
        traced_update, (_, next_state) = tracing.trace_function(
            update, task, unconstrained, state_shapes, task.total_weight, unconstrained
        )
        next_state_shapes = tracing.get_abstract_shapes(next_state)
        return TracedOptimiser(traced_init, traced_update), state_shapes, next_state_shapes

    optimiser, state_shapes, next_state_shapes = trace_functions(init_state, apply_update)
    if next_state_shapes == state_shapes:
        return optimiser
    if len({jax.tree.structure(state_shapes), jax.tree.structure(next_state_shapes)}) > 1:
        raise ValueError(
            "the optimiser's first update changes the structure of its state, which a compiled "
            "loop does not allow. Use trace=True instead of optax.monitor"
        )

    # A Python loop lets the first step promote the state's dtypes, but a compiled loop does not.
    def promote_state(state: Any) -> Any:
        return jax.tree.map(_convert_to_shape, state, next_state_shapes)

    def init_and_promote(unconstrained: ParameterValues) -> Any:
        return promote_state(init_state(unconstrained))

    def update_and_promote(*arguments: Any) -> Any:
        unconstrained, state = apply_update(*arguments)
        return unconstrained, promote_state(state)

    return trace_functions(init_and_promote, update_and_promote)[0]


def _convert_to_shape(array: Array, target: jax.ShapeDtypeStruct) -> Array:
    if jax.typeof(array).dtype != target.dtype:
        array = jnp.asarray(array, target.dtype)
    return jnp.broadcast_to(array, target.shape)


def take_optimiser_step(
    optimiser: TracedOptimiser, task: TrainingTask, unconstrained: ParameterValues, state: Any
) -> tuple[ParameterValues, Any, Array]:
    """Return the next values and state, and `[summed loss, gradient norm]` before the step."""
    mean_loss, gradient = jax.value_and_grad(task.compute_mean_loss)(unconstrained)
    gradient = _restore_fixed_entries(task, gradient, dict.fromkeys(gradient, 0))
    record = jnp.stack([mean_loss * task.total_weight, optax.tree.norm(gradient)])
    unconstrained, state = optimiser.update(task, unconstrained, state, mean_loss, gradient)
    return unconstrained, state, record


def run_optimiser_steps(
    recorded_step_count: int,
    optimiser: TracedOptimiser,
    task: TrainingTask,
    position: Array,
    state: Any,
    step_count: Array,
    minibatch_indices: Array | None,
    should_evaluate_all_rows: Array,
) -> tuple[Array, Any, Array, Array]:
    """Take `step_count` steps from `position` and the optimiser's `state`, in one compiled loop.

    Args:
        recorded_step_count: The number of rows of the returned table; 0 to record nothing.
        optimiser: The traced optimiser.
        task: The likelihood and the data.
        position: The unconstrained vector.
        state: The optimiser's state.
        step_count: The number of steps.
        minibatch_indices: For each step, the row indices of its minibatch; None to use all rows.
        should_evaluate_all_rows: With minibatches, whether the returned loss is that of all the
            rows instead of the first minibatch's estimate.

    Returns:
        The final position; the final state; the final loss, which is NaN if a constrained value
        overflowed; and a table of the loss, gradient norm and position before each step.
    """
    layout = task.likelihood.layout

    def take_step(
        step_index: Array, carry: tuple[ParameterValues, Any, Array]
    ) -> tuple[ParameterValues, Any, Array]:
        unconstrained, state, table = carry
        row_indices = None if minibatch_indices is None else minibatch_indices[step_index]
        next_unconstrained, state, record = take_optimiser_step(
            optimiser, task.select_minibatch(row_indices), unconstrained, state
        )
        if recorded_step_count:
            table_row = jnp.concatenate([record, layout.join_unconstrained(unconstrained)])
            table = table.at[step_index].set(table_row)
        return next_unconstrained, state, table

    table = jnp.zeros((recorded_step_count, 2 + layout.size), position.dtype)
    unconstrained, state, table = jax.lax.fori_loop(
        0, step_count, take_step, (layout.split_position(position), state, table)
    )

    def compute_final_loss(task: TrainingTask) -> Array:
        loss = task.likelihood.compute_loss(unconstrained, task.dataset, should_validate=True)
        return loss.astype(position.dtype)

    if minibatch_indices is None:
        loss = compute_final_loss(task)
    else:
        loss = jax.lax.cond(
            should_evaluate_all_rows,
            lambda: compute_final_loss(task),
            lambda: compute_final_loss(task.select_minibatch(minibatch_indices[0])),
        )
    return (
        layout.join_unconstrained(unconstrained),
        state,
        jnp.where(has_finite_constrained_values(task, unconstrained), loss, jnp.nan),
        table,
    )


def has_finite_constrained_values(task: TrainingTask, unconstrained: ParameterValues) -> Array:
    """Return whether no constrained value has overflowed, which can happen at a finite loss."""
    constrained_values = (
        slot.constraint.to_constrained(unconstrained[name])
        for name, slot in task.likelihood.layout.slots.items()
        if slot.constraint.is_bounded
    )
    return jnp.array([jnp.isfinite(value).all() for value in constrained_values], bool).all()


def _restore_fixed_entries(
    task: TrainingTask, values: ParameterValues, fixed_values: ParameterValues
) -> dict[str, Array]:
    """Return `values`, with the entries in `task.fixed_masks` taken from `fixed_values`."""
    return {
        name: jnp.where(task.fixed_masks[name], fixed_values[name], value)
        if name in task.fixed_masks
        else value
        for name, value in values.items()
    }
