"""`fit`, `fit_batch` and `fit_groups`."""

__lazy_modules__ = ["optax"]

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

import optax
from numpy.typing import ArrayLike, DTypeLike

from jaxml.data.columns import encode_row_labels
from jaxml.estimation.batch_arguments import InAxes, resolve_member_labels, validate_batch
from jaxml.estimation.labelled_options import (
    LabelledAxis,
    align_options,
    drop_member_axis,
    get_member_axis,
)
from jaxml.estimation.member_priors import distribute_prior_args
from jaxml.estimation.options import Callback, Devices, FitOptions
from jaxml.estimation.pipeline import (
    BatchProcedure,
    EncoderFactory,
    FitRequest,
    create_array_encoder,
    create_single_fit,
    run_fit,
    warn_if_not_converged,
)
from jaxml.estimation.series import fit_series_without_warning
from jaxml.estimation.validation import (
    ModelOrFunction,
    select_weights,
    validate_data,
)
from jaxml.models.model import Model
from jaxml.penalties.base import PenaltyArgument
from jaxml.problems.partitions import create_single_partition, partition_groups
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array


def fit(
    model: ModelOrFunction,
    *data: Any,
    init: Any = None,
    fixed: Any = None,
    starts: Any = None,
    weights: ArrayLike | None = None,
    sampling_weights: ArrayLike | None = None,
    penalty: PenaltyArgument | None = None,
    prior: Callable[..., Array] | None = None,
    prior_args: tuple[Any, ...] = (),
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    trace: bool = False,
    callback: Callback | None = None,
    dtype: DTypeLike | None = None,
    devices: Devices | None = None,
    quadrature: int | None = None,
    reml: bool = False,
) -> Fit:
    """Maximise a likelihood.

    >>> import jaxml
    >>> round(float(jaxml.fit(jaxml.bernoulli, [1, 1, 0, 1, 0]).params["p"]), 6)
    0.6

    Args:
        model: A `Model`; or a function `loglik(params, *data)` of all the data, which returns the
            total or one term per row.
        *data: Arrays, lists or frames, each with one entry per row.
        init: Initial values by name, or as a part of the parameters' pytree. For a function they
            declare the parameters, and may be wrapped in constraints. By default they come from
            the model's `start` function, or else from its `params`.
        fixed: Values of parameters that are not estimated, in the form of `init`. None leaves a
            leaf, or an entry of an array, free. A Series here, in `init` or in `starts` is aligned
            to the column names or classes.
        starts: The number of starts, or their values by name with a leading axis. The highest
            finite maximum is returned. A mixture has several starts by default.
        weights: The non-negative frequency of each row, of shape (rows,). The default is 1.
        sampling_weights: Survey or inverse-probability weights, in place of `weights`. Standard
            errors are then the sandwich estimate with squared weights, and `nobs` counts rows.
        penalty: `l1(strength)`, `l2(strength)`, their sum, `firth()` or a function of the
            parameters. It is subtracted from the summed log-likelihood.
        prior: A log-density of the parameters, added to the summed log-likelihood. Standard errors
            and profiles include it, and `loglik` does not.
        prior_args: Further arguments of `prior`, as numbers or arrays.
        optimizer: An optax optimiser, in place of Newton's method. It receives the gradient of the
            mean negative log-likelihood, as in a hand-written loop. See also `whitened`.
        batch_size: With `optimizer`, the number of shuffled rows in each step. The default is all.
        seed: Seed of the random number generator that shuffles the rows for `batch_size`.
        max_steps: The step limit. The default is 1,000, or 10,000 with `optimizer`.
        trace: Whether to record every step in `Fit.trace`.
        callback: Called with the step index, the log-likelihood and the parameters, at least every
            100 steps. Returning True stops the solver.
        dtype: float64, the default, or float32.
        devices: The JAX devices over which to shard the rows. By default they are not sharded.
        quadrature: For random effects, the number of Gauss-Hermite nodes for each; 1 is Laplace's
            approximation. The default uses enough for the exact maximum, where that is affordable.
        reml: Whether to integrate out the coefficients of the first linear predictor, which
            removes most of the bias of a variance or dispersion.

    Returns:
        A `Fit`, or a `MixedFit` if the model has random effects.

    Raises:
        ValueError: If the data or an option are invalid. The message names the argument and the
            first invalid row.

    Warns:
        FitWarning: If the status is not `CONVERGED`.
    """
    options = FitOptions(
        init=init,
        fixed=fixed,
        starts=starts,
        penalty=penalty,
        prior=prior,
        prior_args=prior_args,
        optimizer=optimizer,
        batch_size=batch_size,
        seed=seed,
        callback=callback,
        max_steps=max_steps,
        trace=trace,
        dtype=dtype,
        devices=devices,
        quadrature=quadrature,
        reml=reml,
    )
    weights = select_weights(weights, sampling_weights)
    result = fit_without_warning(model, data, weights, options, sampling_weights is not None)
    return warn_if_not_converged(result)


def fit_batch(
    model: ModelOrFunction,
    *data: Any,
    in_axes: InAxes = 0,
    weights: ArrayLike | None = None,
    sampling_weights: ArrayLike | None = None,
    member_labels: ArrayLike | None = None,
    missing: Literal["raise", "drop"] = "raise",
    checkpoint_directory: str | os.PathLike[str] | None = None,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit many data sets of the same shape at once. Each data set is a member of the batch.

    Args:
        model: A `Model` or a function, as for `fit`.
        *data: Arrays of shape (members, rows, ...), or lists with one entry for each member. An
            array on disk, such as a memmap or zarr's, is read a block of members at a time.
        in_axes: For each data argument, 0 if it has a member axis, or None if all members share
            it. `in_axes=(None, 0)` shares one X. A design may be a tuple of blocks of columns, with
            a tuple of such entries; a block of one column needs no axis for it.
        weights: Row frequencies, of shape (rows,) or (members, rows).
        sampling_weights: Sampling weights, in place of `weights`.
        member_labels: One label for each member, which become `Fit.groups`. The default is the
            index of a frame or the coordinate of an xarray array.
        missing: With "drop", each member leaves out its rows that have a NaN or masked value.
            Otherwise such a member has the status `INVALID_DATA`.
        checkpoint_directory: The directory that stores each solved block of members. The same call
            then fits only the other blocks. A call with other data, options or model raises.
        **options: The `FitOptions`, as for `fit`. Values in `init` and `fixed` are shared or have a
            member axis, and each of `prior_args` has one; a Series or frame there is aligned by
            label. Values in `starts` may have a member axis before the axis of the starts.
            `devices` shards the members.

    Returns:
        A `Fit` whose results have a leading member axis. A member with invalid data, or an invalid
        value in `init` or `fixed`, has the status `INVALID_DATA`.

    Raises:
        ValueError: If shapes, labels or options are invalid for the whole batch.
        TypeError: If an option is unknown.

    Warns:
        FitWarning: Once, if any member's status is not `CONVERGED`.
    """
    result = fit_batch_without_warning(
        model,
        data,
        in_axes=in_axes,
        weights=select_weights(weights, sampling_weights),
        options=options,
        has_sampling_weights=sampling_weights is not None,
        create_encoder=create_array_encoder,
        member_labels=member_labels,
        missing=missing,
        checkpoint_directory=checkpoint_directory,
    )
    return warn_if_not_converged(result)


def fit_batch_without_warning(
    model: ModelOrFunction,
    data: Sequence[Any],
    *,
    in_axes: InAxes,
    weights: Any,
    options: FitOptions,
    has_sampling_weights: bool,
    create_encoder: EncoderFactory,
    member_labels: Any,
    missing: str,
    checkpoint_directory: str | os.PathLike[str] | None,
) -> Fit:
    """Implement `fit_batch`, and `fit_formula` with `responses=`."""
    if checkpoint_directory is not None:
        for name in options.keys() & {"optimizer", "callback", "trace"}:
            if options.get(name) not in (None, False):
                raise ValueError(f"checkpoint_directory= does not support {name}=")
        checkpoint_directory = Path(checkpoint_directory)
    validated_data, partition = validate_batch(
        model,
        data,
        in_axes,
        weights,
        options.get("init"),
        missing,
        checkpoint_directory is not None,
    )
    member_count = len(partition.member_indices)
    labels = resolve_member_labels(validated_data, member_labels, member_count)
    member_axis = get_member_axis(validated_data, data)
    if member_labels is not None:
        member_axis = LabelledAxis(labels, is_member_axis=True)
    options = align_options(options, validated_data, member_axis)
    if member_count == 1:
        options = drop_member_axis(options, validated_data)
    partitions = distribute_prior_args(options, [partition], member_axis)
    request = FitRequest(validated_data, partitions, options, has_sampling_weights, create_encoder)
    return run_fit(request, BatchProcedure(labels, checkpoint_directory))


def fit_groups(
    model: ModelOrFunction,
    *data: Any,
    groups: ArrayLike,
    weights: ArrayLike | None = None,
    sampling_weights: ArrayLike | None = None,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit each group of rows separately. Groups may differ in size and come in any order.

    Args:
        model: A `Model`; or a function, as for `fit`, which gets each group's rows in their order.
        *data: Dense arrays, lists or frames, each with one entry per row.
        groups: The group label of each row, of shape (rows,).
        weights: The frequency of each row.
        sampling_weights: Sampling weights, in place of `weights`.
        **options: The `FitOptions`, as for `fit_batch`.

    Returns:
        A `Fit` whose results have a leading axis in the order of `Fit.groups`, the sorted labels.

    Raises:
        ValueError: If X is sparse, a label is missing, or an option is invalid.
        TypeError: If an option is unknown.

    Warns:
        FitWarning: Once, if any group's status is not `CONVERGED`.
    """
    weights = select_weights(weights, sampling_weights)
    result = fit_groups_without_warning(
        model, data, groups, weights, options, sampling_weights is not None
    )
    return warn_if_not_converged(result)


def create_single_request(
    model: ModelOrFunction,
    data: Sequence[Any],
    weights: Any,
    options: FitOptions,
    has_sampling_weights: bool,
    create_encoder: EncoderFactory = create_array_encoder,
) -> FitRequest:
    """Validate the arguments of a fit to one data set."""
    validated_data = validate_data(model, data, options.get("init"), weights=weights)
    partitions = [create_single_partition(validated_data.create_dataset(weights))]
    options = align_options(options, validated_data)
    return FitRequest(validated_data, partitions, options, has_sampling_weights, create_encoder)


@functools.singledispatch
def fit_without_warning(
    model: ModelOrFunction,
    data: Sequence[Any],
    weights: Any,
    options: FitOptions,
    has_sampling_weights: bool = False,
    create_encoder: EncoderFactory = create_array_encoder,
) -> Fit:
    """Fit one data set. `jaxml.mixed.fit` registers its own implementation for `MixedModel`."""
    request = create_single_request(
        model, data, weights, options, has_sampling_weights, create_encoder
    )
    return run_fit(request, create_single_fit)


def fit_groups_without_warning(
    model: ModelOrFunction,
    data: Sequence[Any],
    groups: Any,
    weights: Any,
    options: FitOptions,
    has_sampling_weights: bool = False,
    create_encoder: EncoderFactory = create_array_encoder,
    group_labels: Array | None = None,
) -> Fit:
    """If `groups` holds the codes 0, 1, 2, ..., then `group_labels` has the label of each code."""
    if not (isinstance(model, Model) and model.has_independent_rows):
        return fit_series_without_warning(
            model, data, groups, weights, options, has_sampling_weights
        )
    validated_data = validate_data(model, data, None, weights=weights, groups=groups)
    dataset = validated_data.create_dataset(weights)
    if dataset.has_sparse_column:
        raise ValueError("fit_groups needs a dense X")
    levels, codes = encode_row_labels("groups", groups, validated_data.row_count)
    labels = levels if group_labels is None else group_labels
    member_axis = LabelledAxis(labels, is_member_axis=True)
    options = align_options(options, validated_data, member_axis)
    if len(labels) == 1:
        options = drop_member_axis(options, validated_data)
    partitions = list(partition_groups(dataset, codes, len(levels)))
    partitions = distribute_prior_args(options, partitions, member_axis)
    request = FitRequest(validated_data, partitions, options, has_sampling_weights, create_encoder)
    return run_fit(request, BatchProcedure(labels))
