"""The options that all fitting functions share, and the `FitPlan` that they resolve to."""

__lazy_modules__ = ["jaxml.solvers.whitened", "optax"]

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
import optax
from numpy.typing import DTypeLike

from jaxml.data.columns import convert_to_numeric
from jaxml.inference.constrained_scale import compute_constrained_values
from jaxml.maximisation.strategy import Strategy
from jaxml.maximisation.training import TrainingOptions
from jaxml.models.model import Model
from jaxml.parameters import initial_values
from jaxml.parameters.layout import Layout
from jaxml.penalties.base import FunctionPenalty, PenaltyArgument, convert_to_penalty
from jaxml.problems.builders import MAX_DENSE_PARAMETER_COUNT, ProblemSpec
from jaxml.results.encoder import DataEncoder
from jaxml.runtime import tracing
from jaxml.runtime.arrays import Array, FloatArray, Shape
from jaxml.runtime.devices import DevicePlacement, create_placement
from jaxml.solvers.loop import DEFAULT_MAX_STEPS, SolverOptions
from jaxml.solvers.monitor import SolverMonitor
from jaxml.solvers.whitened import WhitenedOptimiser

_DEFAULT_OPTAX_MAX_STEPS = 10_000

_MAX_RESTRICTED_PARAMETER_COUNT = 96
"""The determinant's derivatives take memory in proportion to the cube of this."""

type Callback = Callable[[int, float, Any], bool | None]
"""From the step index, the log-likelihood and the parameters to whether the solver should stop."""

type Devices = jax.Device | list[jax.Device] | tuple[jax.Device, ...]


class FitOptions(TypedDict, total=False):
    """The keyword arguments that `fit` documents."""

    init: Any
    fixed: Any
    starts: Any
    penalty: PenaltyArgument | None
    prior: Callable[..., Array] | None
    prior_args: tuple[Any, ...]
    optimizer: "optax.GradientTransformation | None"
    batch_size: int | None
    seed: int
    max_steps: int | None
    trace: bool
    callback: Callback | None
    dtype: DTypeLike | None
    devices: Devices | None
    quadrature: int | None
    reml: bool


class FitPlan(NamedTuple):
    """Validated options, in the form that the engine takes.

    Attributes:
        should_record_trajectory: Whether the user asked for a trace.
        callback: The user's callback, as a function of the step index, loss and position.
        checkpoint_directory: Where a batch stores each solved block.
    """

    spec: ProblemSpec
    solver_options: SolverOptions
    strategy: Strategy
    should_record_trajectory: bool
    callback: Callable[[int, float, FloatArray], bool] | None
    checkpoint_directory: Path | None = None

    def create_monitor(self) -> SolverMonitor | None:
        """Return a new monitor for one solve, or None if nothing observes its steps."""
        if not self.should_record_trajectory and self.callback is None:
            return None
        return SolverMonitor(self.should_record_trajectory, self.callback)

    def replace_placement(self, placement: DevicePlacement) -> "FitPlan":
        return self._replace(spec=self.spec._replace(placement=placement))

    def replace_start(self, position: FloatArray) -> "FitPlan":
        """Return the plan of a refit, whose only start is `position`."""
        return self._replace(
            solver_options=self.solver_options._replace(initial_position=position),
            strategy=self.strategy._replace(data_start_mask=None, starts=None),
        )


def create_plan(
    model: Model,
    row_shapes: tuple[Shape, ...],
    class_count: int,
    member_count: int,
    options: FitOptions,
    has_member_priors: bool = False,
) -> FitPlan:
    """Validate `options` for data whose columns have these `row_shapes`.

    With `has_member_priors`, the partitions hold `prior_args`. Otherwise it is bound to the prior.
    """
    if unknown_names := options.keys() - FitOptions.__optional_keys__:
        raise TypeError(f"unknown option {unknown_names.pop()!r}; see help(jaxml.fit)")
    if options.get("quadrature") is not None:
        raise ValueError(f"quadrature= is for random effects, and {model.name} has none")
    prior = options.get("prior")
    if not (prior is None or callable(prior)):
        raise ValueError(f"prior must be a function of the parameters, not {prior!r}")

    init = model.structure.flatten_tree(options.get("init"))
    fixed = model.structure.flatten_tree(options.get("fixed"))
    if model.is_builtin and not (init or fixed):
        layout, position, fixed_mask, init_mask = _build_default_layout(
            model, row_shapes, class_count
        )
    else:
        layout, position, fixed_mask, init_mask = initial_values.build_layout_and_position(
            model.resolve_parameters(row_shapes, class_count), init, fixed, member_count
        )
    spec = ProblemSpec(
        model=model,
        layout=layout,
        penalty=convert_to_penalty(options.get("penalty"), model),
        prior=model.structure.wrap_with_flat_input(prior),
        dtype=_validate_dtype(options.get("dtype")),
        placement=create_placement(options.get("devices"), member_count),
        is_restricted=bool(options.get("reml")),
    )
    if not has_member_priors:
        spec = spec.bind_prior(list(map(_convert_prior_argument, validate_prior_args(options))))
    if member_count > 1:
        _check_terms_are_shared(
            spec._replace(prior=None) if has_member_priors else spec, member_count
        )
    if spec.is_restricted:
        _check_can_restrict(spec, options)

    training = _validate_training(model, layout, options)
    if spec.has_l1 and (training or options.get("trace") or options.get("callback")):
        raise ValueError("l1 has its own solver, which takes no optimizer=, trace= or callback=")
    max_steps = options.get("max_steps")
    if max_steps is None:
        max_steps = _DEFAULT_OPTAX_MAX_STEPS if training else DEFAULT_MAX_STEPS
    max_steps = _validate_count("max_steps", max_steps, 0)
    # A user's optimiser gets the declared start, since one from the data would often do its work.
    data_start_mask = ~(fixed_mask | init_mask) & (training is None)
    starts = initial_values.build_initial_positions(
        options.get("starts"), model.structure, layout, member_count
    )
    return FitPlan(
        spec=spec,
        solver_options=SolverOptions(position, fixed_mask, max_steps=max_steps),
        strategy=Strategy(data_start_mask, starts, training),
        should_record_trajectory=bool(options.get("trace")),
        callback=_wrap_callback(options.get("callback"), spec, member_count),
    )


def validate_prior_args(options: FitOptions) -> tuple[Any, ...]:
    """Return the further arguments of the prior."""
    arguments = options.get("prior_args", ())
    if not isinstance(arguments, tuple):
        raise ValueError(
            f"prior_args must be a tuple, such as (values,), not a {type(arguments).__name__}"
        )
    if arguments and options.get("prior") is None:
        raise ValueError("prior_args= holds further arguments of prior=, which is not given")
    return arguments


def _convert_prior_argument(values: Any) -> Array:
    """Return a copy, since later inference calls the prior again."""
    return np.array(convert_to_numeric("prior_args", values))


def _check_can_restrict(spec: ProblemSpec, options: FitOptions) -> None:
    model = spec.model
    coefficient_mask = spec.layout.build_predictor_mask(model.predictors[:1])
    if not coefficient_mask.any():
        raise ValueError(
            f"reml integrates out a regression's coefficients, and {model.name} has none"
        )
    if (coefficient_mask & spec.layout.link_scale_mask).any():
        raise ValueError("reml=True cannot integrate out coefficients that have a constraint")
    if spec.layout.size > _MAX_RESTRICTED_PARAMETER_COUNT:
        raise ValueError(
            f"reml=True without random effects takes at most {_MAX_RESTRICTED_PARAMETER_COUNT} "
            f"parameters, not {spec.layout.size}"
        )
    other_options: Any = options
    for name in ("penalty", "optimizer", "max_steps", "callback", "trace"):
        if other_options.get(name) not in (None, False):
            raise ValueError(f"reml=True without random effects does not support {name}=")


@functools.lru_cache(maxsize=256)
def _build_default_layout(
    model: Model, row_shapes: tuple[Shape, ...], class_count: int
) -> tuple[Any, ...]:
    parameters = model.resolve_parameters(row_shapes, class_count)
    return initial_values.build_layout_and_position(parameters, {}, {}, 1)


def _check_terms_are_shared(spec: ProblemSpec, member_count: int) -> None:
    """The entries of a prior or penalty are summed, which is wrong if each is for one member."""
    functions = {
        "prior": spec.prior,
        "the model's prior": None if spec.model.is_builtin else spec.model.prior,
        "penalty": spec.penalty.function if isinstance(spec.penalty, FunctionPenalty) else None,
    }
    params = spec.layout.build_abstract_params(spec.dtype)
    for name, function in functions.items():
        shape = np.shape(tracing.trace_function(function, params)[1]) if function else ()
        if member_count in shape:
            raise ValueError(
                f"{name} returned shape {shape}, and there are {member_count} members. It gets one "
                "member's parameters and is the same for all, so it cannot read a value for each "
                "member: pass those as prior_args=, or fit in a loop. If the entries are for one "
                "member, return their sum"
            )


def _wrap_callback(
    callback: Callback | None, spec: ProblemSpec, member_count: int
) -> Callable[[int, float, FloatArray], bool] | None:
    if callback is None:
        return None
    if not callable(callback) or member_count > 1:
        raise ValueError("callback must be a function of (step, loglik, params), for a single fit")
    encoder = DataEncoder(spec.model, spec.layout)

    def run_callback(step_index: int, loss: float, position: FloatArray) -> bool:
        values = compute_constrained_values(spec.layout, position.astype(float))
        return bool(callback(step_index, -loss, encoder.unflatten_params(values)))

    return run_callback


def _validate_training(model: Model, layout: Layout, options: FitOptions) -> TrainingOptions | None:
    optimizer = options.get("optimizer")
    batch_size = options.get("batch_size")
    if batch_size is not None:
        batch_size = _validate_count("batch_size", batch_size, 1)
        if optimizer is None:
            raise ValueError(
                "batch_size is for an optax optimiser: pass optimizer=optax.adam(1e-3) too. The "
                "default, Newton's method, uses all rows and reads large data in blocks by itself"
            )
        if not model.has_independent_rows:
            raise ValueError(
                "batch_size needs independent rows: pass jaxml.Model(log_prob, params), with the "
                "log-density of one row, in place of a function of all the data"
            )
    if optimizer is None:
        return None
    if not hasattr(optimizer, "update"):
        raise ValueError(
            f"optimizer must be an optax optimiser, such as optax.adam(0.05); not {optimizer!r}"
        )
    if isinstance(optimizer, WhitenedOptimiser) and layout.size > MAX_DENSE_PARAMETER_COUNT:
        raise ValueError(
            "whitened needs a Hessian at each step, so it takes at most "
            f"{MAX_DENSE_PARAMETER_COUNT:,} parameters, not {layout.size:,}; pass the optimiser "
            "itself"
        )
    seed = _validate_count("seed", options.get("seed", 0), 0)
    return TrainingOptions(optimizer, model.structure, batch_size, seed)


def _validate_count(name: str, value: Any, minimum: int) -> int:
    if not (isinstance(value, int | float | np.integer) and value >= minimum and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number, {minimum} or more; not {value!r}")
    return int(value)


def _validate_dtype(requested: DTypeLike | None) -> np.dtype:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(float) if requested is None else requested)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("dtype float64 needs JAX's x64 flag, which is off")
    return dtype
