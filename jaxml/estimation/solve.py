"""`solve`: the pure core of `fit`, for use under `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxml.data.columns import Kind, convert_to_numeric
from jaxml.data.dataset import Dataset
from jaxml.estimation.labelled_options import align_options
from jaxml.estimation.options import FitOptions, create_plan
from jaxml.estimation.validation import ModelOrFunction, validate_data
from jaxml.maximisation import traced
from jaxml.penalties.base import Penalty, PenaltyArgument
from jaxml.problems.builders import (
    MAX_DENSE_PARAMETER_COUNT,
    ProblemSpec,
    build_penalised_likelihood,
)
from jaxml.problems.context import broadcast_options
from jaxml.results.estimates import Trace
from jaxml.runtime import compilation, jax_settings
from jaxml.runtime.arrays import Array, BoolArray, is_traced
from jaxml.solvers import optax_steps
from jaxml.status import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SolveResult:
    """The result of `solve`, as a pytree. It unpacks as `params, status`.

    Attributes:
        params: The estimates, in the structure of the model's parameters.
        status: `CONVERGED`, `INVALID_DATA`, or else `NOT_CONVERGED`, whose cause `fit` diagnoses.
        trace: Every step, if `trace=True`.
    """

    params: Any
    status: jax.Array
    trace: Trace | None = None

    def __getitem__(self, index: int) -> Any:
        return (self.params, self.status)[index]


# The arguments may be sharded over the caller's mesh.
@jax_settings.wrap_in_supported_settings(keep_mesh=True)
def solve(
    model: ModelOrFunction,
    *data: Any,
    init: Any = None,
    fixed: Any = None,
    weights: ArrayLike | None = None,
    penalty: PenaltyArgument | None = None,
    prior: Callable[[Any], Array] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    trace: bool = False,
    classes: int | None = None,
) -> SolveResult:
    """Maximise a likelihood with the solver of `fit`, without value checks, warnings or diagnosis.

    The data, `weights`, `init`, `fixed`, learning rates, penalty strengths and anything that a
    function closes over may be traced.

    Args:
        model: A `Model` or a function, as for `fit`.
        *data: Dense arrays. Traced class labels must be indices.
        init: Initial values, as for `fit`.
        fixed: Values of parameters that are not estimated, as for `fit`.
        weights: The frequency of each row.
        penalty: A smooth penalty, as for `fit`.
        prior: A log-density of the parameters, as for `fit`.
        optimizer: An optax optimiser. It takes all `max_steps` steps, and is differentiated
            through them. By default, derivatives come from the optimality condition.
        max_steps: The step limit, as for `fit`.
        trace: Whether to record the steps. A trace has `max_steps + 1` entries.
        classes: The number of classes, if the labels are traced.

    Returns:
        A `SolveResult` with `params`, `status` and `trace`.

    Raises:
        ValueError: If a shape or an option is invalid, X is sparse, `penalty` includes `l1`, or
            there are more than 2,000 parameters and no `optimizer`.
    """
    if isinstance(penalty, Penalty) and not penalty.is_smooth:
        raise ValueError("solve takes only smooth penalties; for l1 use fit or fit_path")
    validated_data = validate_data(model, data, init, weights=weights)
    model = validated_data.model
    class_count = validated_data.class_count or classes or 0
    if not class_count and any(column.kind is Kind.CLASS for column in model.columns):
        raise ValueError("under a trace the labels cannot be counted: pass classes=")
    options = FitOptions(
        init=init,
        fixed=fixed,
        penalty=penalty,
        prior=prior,
        optimizer=optimizer,
        max_steps=max_steps,
    )
    options = align_options(options, validated_data)
    plan = create_plan(model, validated_data.row_shapes, class_count, 1, options)
    layout = plan.spec.layout.make_fixed_differentiable()
    if layout.size > MAX_DENSE_PARAMETER_COUNT and optimizer is None:
        raise ValueError(
            f"solve forms a Hessian for at most {MAX_DENSE_PARAMETER_COUNT:,} parameters, not "
            f"{layout.size:,}: pass optimizer=, or call fit"
        )

    solver_options = broadcast_options(plan.solver_options, (), plan.spec.dtype)
    settings = traced.TracedSettings(
        max_steps=plan.solver_options.max_steps,
        should_record=bool(trace),
        has_traced_weights=is_traced(weights) and model.has_independent_rows,
    )
    spec = plan.spec._replace(layout=layout)
    task = _create_task(spec, Dataset(validated_data.arrays), weights, solver_options.fixed_mask)
    with compilation.use_full_precision():
        if optimizer is None:
            data_start_mask = plan.strategy.data_start_mask
            solution = traced.solve_by_newton(settings, task, solver_options, data_start_mask)
        else:
            initial_values = layout.split_position(solver_options.initial_position)
            optimiser = optax_steps.build_traced_optimiser(
                optimizer, model.structure, task, initial_values
            )
            solution = traced.solve_by_optimiser(settings, optimiser, task, solver_options)
    return _create_result(spec, solution)


def _create_task(
    spec: ProblemSpec, dataset: Dataset, weights: Any, fixed_mask: BoolArray
) -> optax_steps.TrainingTask:
    """Build the likelihood, and convert the data and the user's `weights` to its dtypes."""
    if dataset.has_sparse_column:
        raise ValueError("solve needs a dense X")
    likelihood, term_shape = build_penalised_likelihood(spec, dataset)
    columns = tuple(
        jnp.asarray(column, likelihood.resolve_data_dtype(column.dtype, spec.dtype))
        for column in dataset.columns
    )
    dataset = Dataset(columns)
    total_weight: Array = max([1, *term_shape])
    if weights is not None:
        weights = convert_to_numeric("weights", weights).astype(spec.dtype)
        if weights.shape != term_shape:
            raise ValueError(f"weights must have shape {term_shape}, not {weights.shape}")
        dataset = Dataset(columns, weights)
        total_weight = weights.sum()
        # Traced weights may be differentiated, which needs the data in rows of weight 0.
        if spec.model.has_independent_rows and not is_traced(weights):
            dataset = dataset.replace_zero_weight_rows()
    total_weight = jnp.asarray(total_weight, spec.dtype)
    return optax_steps.create_training_task(likelihood, dataset, total_weight, fixed_mask)


def _create_result(spec: ProblemSpec, solution: traced.TracedSolution) -> SolveResult:
    def unpack_params(position: Array) -> Any:
        return spec.model.structure.build_array_tree(spec.layout.unpack_params(position))

    is_invalid = solution.status == Status.INVALID_DATA
    params = unpack_params(jnp.where(is_invalid, jnp.nan, solution.position))
    records = solution.records
    if records is None:
        return SolveResult(params, solution.status)
    trace = Trace(
        params=unpack_params(records[:, 2:]),
        loglik=-records[:, 0],
        grad_norm=records[:, 1],
        steps=np.arange(len(records)),
    )
    return SolveResult(params, solution.status, trace)
