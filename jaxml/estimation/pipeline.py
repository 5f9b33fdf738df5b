"""`run_fit`: the one pipeline behind `fit`, batches, formulas, paths and mixed models."""

__lazy_modules__ = ["jaxml.results.invalid_start"]

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from jaxml.estimation.options import FitOptions, FitPlan, create_plan
from jaxml.estimation.partition_solving import solve_partitions
from jaxml.estimation.validation import ValidatedData
from jaxml.parameters.layout import Layout
from jaxml.problems.partitions import DataPartition
from jaxml.results.encoder import DataEncoder
from jaxml.results.fit import Fit
from jaxml.results.intervals import apply_sampling_weights
from jaxml.results.invalid_start import explain_invalid_start
from jaxml.runtime import jax_settings
from jaxml.runtime.arrays import Array, is_traced
from jaxml.runtime.devices import DevicePlacement, run_with_memory_retries
from jaxml.status import Status, warn_about_fit

type EncoderFactory = Callable[[ValidatedData, Layout], DataEncoder]


def create_array_encoder(validated_data: ValidatedData, layout: Layout) -> DataEncoder:
    """Return the encoder of a fit to arrays or frames that were passed without a formula."""
    return DataEncoder(
        model=validated_data.model,
        layout=layout,
        row_count=validated_data.row_count,
        classes=validated_data.classes,
        column_names=validated_data.column_names,
        has_block_design=validated_data.has_block_design,
        input_axis_labels=validated_data.row_orders,
    )


@dataclasses.dataclass(frozen=True)
class FitRequest:
    """The validated arguments of one call.

    Attributes:
        partitions: The data, divided into members of equal shape.
        options: The user's options, with labelled values aligned to the data.
        has_sampling_weights: Whether the weights are sampling weights, rather than frequencies.
    """

    validated_data: ValidatedData
    partitions: Sequence[DataPartition]
    options: FitOptions
    has_sampling_weights: bool = False
    create_encoder: EncoderFactory = create_array_encoder


class FitProcedure[Result: Fit](Protocol):
    """The stage that differs between kinds of fit: which problems to solve, and the result's type.

    It is called again with smaller chunks if a device runs out of memory.
    """

    def __call__(
        self, plan: FitPlan, partitions: Sequence[DataPartition], encoder: DataEncoder
    ) -> Result: ...


@jax_settings.wrap_in_supported_settings()
def run_fit[Result: Fit](request: FitRequest, procedure: FitProcedure[Result]) -> Result:
    """Plan, solve and build the result. The caller emits any warning."""
    data = request.validated_data
    if is_traced(data.arrays):
        raise ValueError("fit checks and warns, so it needs concrete data; under jit use solve")
    partitions = request.partitions
    member_count = sum(len(partition.member_indices) for partition in partitions)
    has_member_priors = bool(partitions[0].prior_args)
    plan = create_plan(
        data.model,
        data.row_shapes,
        data.class_count,
        member_count,
        request.options,
        has_member_priors,
    )
    if request.has_sampling_weights and plan.spec.is_restricted:
        raise ValueError("reml=True does not support sampling_weights=")
    if request.has_sampling_weights and plan.spec.is_penalised:
        # Their scale is arbitrary, so it must not decide the strength of a penalty or a prior.
        partitions = [partition.normalise_weights() for partition in partitions]
    encoder = request.create_encoder(data, plan.spec.layout)

    def run_procedure(placement: DevicePlacement) -> Result:
        return procedure(plan.replace_placement(placement), partitions, encoder)

    fit = run_with_memory_retries(run_procedure, plan.spec.placement)
    return apply_sampling_weights(fit) if request.has_sampling_weights else fit


def create_single_fit(
    plan: FitPlan, partitions: Sequence[DataPartition], encoder: DataEncoder
) -> Fit:
    """The `FitProcedure` for one data set, in which invalid data raise `ValueError`."""
    state = solve_partitions(plan, partitions)
    if state.solution.status[0] == Status.INVALID_DATA:
        raise ValueError(explain_invalid_start(state, encoder, 0))
    return Fit(state, encoder)


@dataclasses.dataclass(frozen=True)
class BatchProcedure:
    """The `FitProcedure` for a batch, whose members are numbered unless they have labels."""

    group_labels: Array | None = None
    checkpoint_directory: Path | None = None

    def __call__(
        self, plan: FitPlan, partitions: Sequence[DataPartition], encoder: DataEncoder
    ) -> Fit:
        plan = plan._replace(checkpoint_directory=self.checkpoint_directory)
        state = solve_partitions(plan, partitions)
        return Fit(state, encoder, _is_batched=True, groups=self.group_labels)


def warn_if_not_converged[Result: Fit](fit: Result) -> Result:
    """Emit the one `FitWarning` of a public call, and return `fit`."""
    if (fit._state.solution.status != Status.CONVERGED).any():
        warn_about_fit(fit.message)
    return fit
