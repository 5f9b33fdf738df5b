"""Running a user's optimiser from the host, in runs short enough for a progress bar and Ctrl-C."""

import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxml.data.dataset import Dataset, MemberSelection
from jaxml.parameters.layout import Layout
from jaxml.parameters.pytrees import ParameterStructure
from jaxml.problems.problem import Problem
from jaxml.problems.solving import run_solver
from jaxml.runtime import compilation, jax_settings, progress
from jaxml.runtime.arrays import Array, BoolArray, FloatArray, IntArray, is_sparse, take_leaves
from jaxml.solvers import optax_steps, tolerances
from jaxml.solvers.control_flow import select_tree
from jaxml.solvers.loop import SolverOptions
from jaxml.solvers.monitor import SolverMonitor

_TARGET_RUN_SECONDS = 0.5
_FIRST_RUN_LENGTH = 8
_MAX_CALLBACK_INTERVAL = 100

_MAX_RUN_ELEMENT_COUNT = 1 << 18
_MAX_BUFFERED_RUN_LENGTH = 1024
"""These two limit a run that records its positions or reads minibatch indices."""


class TrainingOptions(NamedTuple):
    """An optax optimiser, the pytree in which it receives the parameters, and its minibatches."""

    optimizer: optax.GradientTransformation
    structure: ParameterStructure
    batch_size: int | None = None
    seed: int = 0


class TrainingState(NamedTuple):
    """The progress of each member. `is_stationary` refers to the last checkpoint."""

    position: FloatArray
    loss: FloatArray
    step_count: IntArray
    is_stationary: BoolArray
    has_diverged: BoolArray
    is_done: BoolArray


class _RunResult(NamedTuple):
    """`records` has shape (members, steps, 2 + coordinates): loss, gradient norm and position."""

    position: Array
    optimiser_state: Any
    loss: Array
    records: Array


@jax_settings.wrap_in_supported_settings()
def run_optimizer(
    problem: Problem,
    member_indices: IntArray,
    options: SolverOptions,
    training: TrainingOptions,
    monitor: SolverMonitor | None,
) -> TrainingState:
    """Step each member until it is stationary, diverges or reaches `options.max_steps`."""
    count = len(member_indices)
    starts = np.zeros((count, 1), problem.dtype) + options.initial_position.astype(problem.dtype)

    def train_chunk(chunk: MemberSelection) -> TrainingState:
        indices = np.atleast_1d(chunk)
        runner = _Runner(
            problem, member_indices[indices], starts[indices], options.fixed_mask, training, monitor
        )
        state = _run_to_completion(runner, options.max_steps, monitor)
        return state if len(indices) > 1 else take_leaves(state, 0)

    chunk_size = problem.choose_batch_shape(count).vector_width
    return problem.map_padded_chunks(train_chunk, count, chunk_size)


class _Runner:
    """The compiled steps and the optimiser's state, for members that step together."""

    def __init__(
        self,
        problem: Problem,
        member_indices: IntArray,
        start: FloatArray,
        fixed_mask: BoolArray,
        training: TrainingOptions,
        monitor: SolverMonitor | None,
    ) -> None:
        self.problem = problem
        self.member_indices = member_indices
        self.fixed_mask = fixed_mask
        self.monitor = monitor
        self.step_count = 0
        self.run_length = _FIRST_RUN_LENGTH
        self.checks_every_run = False
        member_count = len(member_indices)

        example_task = _create_task(problem, member_indices[0], fixed_mask)
        self.data_axes = None
        task = example_task
        if member_count > 1:
            self.data_axes = problem.dataset.get_vmap_axes()
            task = _create_task(problem, member_indices, fixed_mask)
        self.task = problem.placement.put_on_local_device(jax.device_put(task))
        self.minibatches = None
        if training.batch_size:
            self.minibatches = _Minibatches(example_task.dataset.row_count, training)
            row_indices = self.minibatches.get_row_indices(0, 1)[0]
            select_minibatch = optax_steps.TrainingTask.select_minibatch
            example_task = jax.eval_shape(select_minibatch, example_task, row_indices)

        layout = problem.likelihood.layout
        self.optimiser = optax_steps.build_traced_optimiser(
            training.optimizer, training.structure, example_task, layout.split_position(start[0])
        )
        self.optimiser_state = compilation.call_compiled(
            _init_members,
            (layout,),
            self.optimiser.init,
            problem.placement.put_on_local_device(start),
        )

        is_recorded = monitor is not None and monitor.should_record_trajectory
        step_element_count = max(start.size if is_recorded else 0, training.batch_size or 0)
        self.max_run_length = 1 << 30
        if step_element_count:
            capacity = _MAX_RUN_ELEMENT_COUNT // step_element_count
            self.max_run_length = int(np.clip(capacity, 1, _MAX_BUFFERED_RUN_LENGTH))
        self.recorded_step_count = self.max_run_length if is_recorded else 0

        loss = self._run_steps(start, 0, needs_loss=True).loss
        self.state = TrainingState(
            position=start,
            loss=loss,
            step_count=np.zeros(member_count, int),
            is_stationary=np.zeros(member_count, bool),
            has_diverged=np.zeros(member_count, bool),
            is_done=~np.isfinite(loss),
        )

    def advance_to(self, checkpoint: int) -> int:
        """Take one run towards the step `checkpoint`, and return the number of steps kept.

        If a member diverges, the run is discarded. Later runs are half as long and evaluate all
        rows, until that member's last finite iterate is found.
        """
        state = self.state
        length = min(self.run_length, self.max_run_length, checkpoint - self.step_count)
        is_checkpoint = self.step_count + length == checkpoint
        needs_loss = is_checkpoint or not self.minibatches or self.checks_every_run
        start_time = time.monotonic()
        run = self._run_steps(state.position, length, needs_loss)
        is_finite = np.isfinite(run.loss + run.position[:, ~self.fixed_mask].sum(-1))
        has_diverged = ~state.is_done & ~is_finite
        if has_diverged.any() and length > 1:
            self.run_length = length // 2
            self.checks_every_run = True
            return 0

        elapsed_seconds = time.monotonic() - start_time + 1e-6
        self.run_length = max(2, int(length * _TARGET_RUN_SECONDS / elapsed_seconds))
        state = state._replace(
            has_diverged=state.has_diverged | has_diverged, is_done=state.is_done | has_diverged
        )
        step_indices = self.step_count + np.arange(length)
        self._record_steps(~state.is_done, step_indices, run.records[:, :length])
        self.optimiser_state = run.optimiser_state
        self.step_count += length
        step_counts = np.full_like(state.step_count, self.step_count)
        next_state = state._replace(position=run.position, loss=run.loss, step_count=step_counts)
        if state.is_done.any():
            next_state = select_tree(state.is_done, state, next_state)
        self.state = next_state
        return length

    def finalise_state(self) -> TrainingState:
        """Evaluate the loss on all rows, and record the last iterate, which no step recorded."""
        state = self.state
        if self.minibatches and state.has_diverged.any():
            state = state._replace(loss=self._run_steps(state.position, 0, needs_loss=True).loss)
        if self.recorded_step_count:
            records = self._run_steps(state.position, 1, needs_loss=False).records[:, :1].copy()
            records[:, 0, 0] = state.loss
            self._record_steps(np.ones_like(state.is_done), state.step_count[:, None], records)
        return state

    def _run_steps(self, position: FloatArray, length: int, needs_loss: bool) -> _RunResult:
        row_indices = None
        if self.minibatches:
            row_indices = self.minibatches.get_row_indices(self.step_count, max(length, 1))
            row_indices = np.resize(row_indices, (self.max_run_length, self.minibatches.batch_size))
        position, optimiser_state, loss, records = compilation.call_compiled(
            _run_members,
            (self.data_axes, self.recorded_step_count),
            self.optimiser,
            self.task,
            position,
            self.optimiser_state,
            np.int32(length),
            row_indices,
            np.bool_(needs_loss),
            # JAX's default options, which a hand-written loop has, suit a network best.
            compiler_options=(),
        )
        return _RunResult(
            np.asarray(position), optimiser_state, np.asarray(loss), np.asarray(records)
        )

    def _record_steps(self, mask: BoolArray, step_indices: IntArray, records: FloatArray) -> None:
        if self.monitor and self.recorded_step_count and mask.any():
            records = records[mask]
            self.monitor.record_steps(
                self.member_indices[mask, None],
                step_indices,
                records[..., 0],
                records[..., 1],
                records[..., 2:],
            )


class _Minibatches:
    """Consecutive batches from a sequence of random permutations of the rows."""

    def __init__(self, row_count: int, training: TrainingOptions) -> None:
        self.row_count = row_count
        self.batch_size = min(row_count, training.batch_size or row_count)
        self.get_permutation = functools.lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([training.seed, epoch]).permutation(row_count)
        )

    def get_row_indices(self, first_step: int, step_count: int) -> IntArray:
        """Return the rows of some consecutive steps, with shape (step_count, batch_size)."""
        start = first_step * self.batch_size
        stop = (first_step + step_count) * self.batch_size
        parts = []
        for epoch in range(start // self.row_count, (stop - 1) // self.row_count + 1):
            offset = epoch * self.row_count
            parts.append(self.get_permutation(epoch)[max(start - offset, 0) : stop - offset])
        return np.concatenate(parts).astype(np.int32).reshape(step_count, self.batch_size)


def _run_to_completion(
    runner: _Runner, max_steps: int, monitor: SolverMonitor | None
) -> TrainingState:
    """Stop each member at a checkpoint where it is on target, or stationary for the second time."""
    problem = runner.problem
    total_weights = problem.total_weights[runner.member_indices]
    target_decrement = tolerances.compute_target_decrement(total_weights, problem.dtype)
    stationary_decrement = tolerances.compute_target_decrement(np.inf, problem.dtype)
    is_changing_fast = True
    with progress.ProgressBar(max_steps, "steps") as progress_bar:
        while runner.step_count < max_steps and not runner.state.is_done.all():
            previous_loss = runner.state.loss
            checkpoint = _choose_checkpoint(runner.step_count, max_steps, is_changing_fast, monitor)
            while runner.step_count < checkpoint and not runner.state.is_done.all():
                progress_bar.add_completed(runner.advance_to(checkpoint))

            state = runner.state
            is_changing_fast = bool((abs(state.loss - previous_loss) > 1).all())
            decrement = _compute_decrement(runner, previous_loss)
            is_stationary = decrement <= stationary_decrement
            has_finished = (decrement <= target_decrement) | (is_stationary & state.is_stationary)
            was_stationary = state.is_stationary & ~state.has_diverged
            runner.state = state._replace(
                is_stationary=np.where(state.is_done, was_stationary, is_stationary),
                is_done=state.is_done | has_finished,
            )
            if monitor and monitor.run_callback(
                state.step_count[0], state.loss[0], state.position[0]
            ):
                break
    return runner.finalise_state()


def _choose_checkpoint(
    step_count: int, max_steps: int, is_changing_fast: bool, monitor: SolverMonitor | None
) -> int:
    """Return the next step to check. The intervals grow, and the last interval is one step."""
    interval = max(_FIRST_RUN_LENGTH, step_count if is_changing_fast else step_count // 4)
    if monitor and monitor.callback:
        interval = min(interval, _MAX_CALLBACK_INTERVAL)
    if step_count == max_steps - 1:
        return max_steps
    return min(step_count + interval, max_steps - 1)


def _compute_decrement(runner: _Runner, previous_loss: FloatArray) -> FloatArray:
    """Return the Newton decrement, or infinity where cheaper tests show that it is large."""
    problem = runner.problem
    member_indices = runner.member_indices
    position = runner.state.position
    loss = runner.state.loss
    rounding_error = 100 * np.finfo(loss.dtype).eps * abs(loss)
    tolerance = tolerances.LOSS_TOLERANCE * problem.loss_scales[member_indices] + rounding_error
    indices = np.flatnonzero(~runner.state.is_done & (abs(loss - previous_loss) < tolerance))
    if len(indices):
        gradient = problem.evaluate_objective(
            lambda objective, point: objective.evaluate_gradient(point).gradient,
            member_indices[indices],
            position[indices],
        )
        _, derivative, curvature = problem.compute_line_derivatives(
            member_indices[indices], position[indices], gradient * ~runner.fixed_mask
        )
        # The best step along the gradient gives a lower bound on the decrement.
        indices = indices[~(derivative**2 > tolerances.LOSS_TOLERANCE * np.abs(curvature))]
    decrement = np.full(len(member_indices), np.inf)
    if len(indices):
        options = SolverOptions(position[indices], runner.fixed_mask, max_steps=0)
        decrement[indices] = run_solver(problem, member_indices[indices], options).decrement
    return decrement


def _create_task(
    problem: Problem, selection: MemberSelection, fixed_mask: BoolArray
) -> optax_steps.TrainingTask:
    dataset = problem.select_members(selection).drop_stacking()
    if dataset.has_sparse_column:
        from jax.experimental.sparse import BCOO

        dataset = dataset.map_arrays(
            lambda array, _: BCOO.from_scipy_sparse(array) if is_sparse(array) else array
        )
    elif problem.likelihood.density.is_row_wise and not np.ndim(selection):
        dataset = dataset.replace_zero_weight_rows()
    total_weight = problem.total_weights[selection].astype(problem.dtype)
    return optax_steps.create_training_task(problem.likelihood, dataset, total_weight, fixed_mask)


def _init_members(layout: Layout, init_optimiser: Any, starts: Array) -> Any:
    """Return the optimiser's initial state, without a member axis if there is one member."""
    states = jax.vmap(lambda start: init_optimiser(layout.split_position(start)))(starts)
    return states if len(starts) > 1 else take_leaves(states, 0)


def _run_members(
    data_axes: Dataset | None,
    recorded_step_count: int,
    optimiser: optax_steps.TracedOptimiser,
    task: optax_steps.TrainingTask,
    position: Array,
    *arguments: Any,
) -> Any:
    """Map `run_optimiser_steps` over the members. One member is faster without `vmap`."""
    run_steps = functools.partial(optax_steps.run_optimiser_steps, recorded_step_count, optimiser)
    if data_axes is None:
        position, optimiser_state, loss, records = run_steps(task, position[0], *arguments)
        return position[None], optimiser_state, loss[None], records[None]
    unmapped: Any = None
    task_axes = optax_steps.TrainingTask(
        likelihood=unmapped, dataset=data_axes, total_weight=0, fixed_masks=unmapped
    )
    return jax.vmap(run_steps, (task_axes, 0, 0, None, None, None))(task, position, *arguments)
