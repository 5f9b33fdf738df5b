"""`fit_formula`, the entry point for formulas and data frames."""

__lazy_modules__ = ["jaxml.mixed.fit"]

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from jaxml.estimation.fit import (
    fit_batch_without_warning,
    fit_groups_without_warning,
    fit_without_warning,
)
from jaxml.estimation.options import FitOptions
from jaxml.estimation.pipeline import warn_if_not_converged
from jaxml.estimation.validation import select_weights
from jaxml.formula.entries import convert_to_array_options
from jaxml.formula.fit_encoder import create_formula_encoder, encode_grouped_frame
from jaxml.formula.frames import Frame, encode_group_keys
from jaxml.formula.member_columns import MemberColumns, read_member_arguments, read_member_columns
from jaxml.formula.training import FormulaSpecification, TrainingData, encode_training_data
from jaxml.mixed.fit import check_no_sampling_weights, fit_mixed_model, validate_conditional_data
from jaxml.models.combinators.regression import RegressionBuilder
from jaxml.models.model import Model
from jaxml.results.fit import Fit


def fit_formula(
    model: Model,
    formula: str,
    frame: Any,
    *,
    formulas: Mapping[str, str] | None = None,
    responses: Any = None,
    by: str | Sequence[str] | ArrayLike | None = None,
    missing: Literal["raise", "drop"] = "raise",
    weights: str | ArrayLike | None = None,
    sampling_weights: str | ArrayLike | None = None,
    offset: str | ArrayLike | None = None,
    trials: str | ArrayLike | None = None,
    censored: str | ArrayLike | None = None,
    on: str | None = None,
    link: str | None = None,
    member_labels: ArrayLike | None = None,
    checkpoint_directory: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Fit:
    """Fit the regression that `formula` describes to the columns of `frame`.

    A formula is evaluated as Python code, so never pass one from an untrusted source.

    Each of `weights`, `sampling_weights`, `offset`, `trials` and `censored` is a column name, an
    expression of columns such as `"np.log(years)"`, an array with one value per row of `frame`, or
    one value for all rows. With `responses`, it may also have the shape of `responses`.

    >>> import jaxml
    >>> frame = {"y": [1, 3, 4, 8], "arm": ["a", "a", "b", "b"]}
    >>> round(float(jaxml.fit_formula(jaxml.linear, "y ~ arm", frame).params["arm[T.b]"]), 6)
    4.0

    Args:
        model: A family, any other `Model`, or a regression of one.
        formula: A formula in formulaic's syntax, with lme4's bar notation for random effects. It
            can read the columns of `frame`, but not the caller's variables.
        frame: A pandas, polars or pyarrow frame, or a dict of columns.
        formulas: One-sided formulas for other parameters, such as `{"sigma": "~ x"}`.
        responses: A frame or 2-D array, dense or sparse, with a row for each row of `frame` and a
            column for each member of a batch. `formula` then has no left side, as in "~ x", and
            all members share its design. Not supported with `by` or with random effects.
        by: A column name, a list of column names, or one label per row. Each group is fitted
            separately. Not supported with random effects.
        missing: "raise" rejects rows with missing values and "drop" omits them. Rows in which
            every column is missing are always omitted. A missing value in `responses` concerns
            only its member, which has the status `INVALID_DATA` or with "drop" omits that row.
        weights: Frequency weights: how many times each row counts.
        sampling_weights: Survey or inverse-probability weights; see `fit`. Not supported with
            `weights` or with random effects.
        offset: A known term that is added to the linear predictor of `formula`.
        trials: The number of trials, for `binomial`.
        censored: For a `censored` model, True where the response is censored, such as
            `"status == 0"`.
        on: The parameter that `formula` predicts; see `regression`.
        link: The link function of that parameter.
        member_labels: With `responses`, one label for each member. The default is its column names.
        checkpoint_directory: With `responses`, as for `fit_batch`.
        **options: The `FitOptions`, with parameters named as in the result's `params`. Also
            any other per-row data that `model` takes, such as `upper` or `entry`, by its name.

    Returns:
        A `Fit` whose `params` is a flat dict with one key per design column, such as "Intercept"
        and "arm[T.b]", and one per other parameter. It has one member per group of `by`, or
        per column of `responses`.

    Raises:
        ValueError: If a formula, a column or an argument is invalid. For invalid data, the message
            names the column and the zero-based index of the first invalid row.
        TypeError: If `options` has a name that is neither an option nor a column of `model`.
        ImportError: If pandas or formulaic is not installed.

    Warns:
        FitWarning: If the status is not `CONVERGED`.
    """
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}')
    arguments = {
        "weights": select_weights(weights, sampling_weights),
        "offset": offset,
        "trials": trials,
        "censored": censored,
    }
    arguments |= {name: options.pop(name) for name in options.keys() - FitOptions.__optional_keys__}
    arguments = {name: values for name, values in arguments.items() if values is not None}
    specification = FormulaSpecification(
        model=model,
        regression=RegressionBuilder(on, link, offset=offset is not None),
        formula=formula,
        formulas=dict(formulas or {}),
        arguments=arguments,
        by=by,
        missing=missing,
        is_penalised=options.get("penalty") is not None,
    )
    if responses is not None:
        result = _fit_responses(
            specification,
            Frame(frame),
            responses,
            cast(FitOptions, options),
            has_sampling_weights=sampling_weights is not None,
            member_labels=member_labels,
            checkpoint_directory=checkpoint_directory,
        )
        return warn_if_not_converged(result)
    if member_labels is not None or checkpoint_directory is not None:
        raise ValueError("member_labels= and checkpoint_directory= apply only with responses=")
    data = encode_training_data(specification, Frame(frame))
    if data.groups:
        check_no_sampling_weights(sampling_weights is not None)
        if by is not None:
            raise ValueError("by= does not apply with random effects; fit each group in a loop")
    fit_options = convert_to_array_options(
        cast(FitOptions, options), data.frame_encoder.parameter_entries
    )
    return warn_if_not_converged(_fit_encoded_data(data, fit_options, sampling_weights is not None))


def _fit_responses(
    specification: FormulaSpecification,
    frame: Frame,
    values: Any,
    options: FitOptions,
    *,
    has_sampling_weights: bool,
    member_labels: Any,
    checkpoint_directory: str | os.PathLike[str] | None,
) -> Fit:
    """Fit a batch that has one design, and a member for each column of `values`."""
    if specification.by is not None:
        raise ValueError("give responses= or by=, not both; fit each group's rows in a loop")
    responses = read_member_columns("responses", values, frame)
    member_arguments = read_member_arguments(specification.arguments, responses, frame)
    if member_labels is not None:
        responses = responses.replace_labels(member_labels)
    # The frame is encoded once for all members, with a constant for each of their own arguments.
    constants = {name: _choose_constant(columns) for name, columns in member_arguments.items()}
    arguments = {**specification.arguments, **constants}
    data = encode_training_data(
        specification._replace(responses=responses, arguments=arguments), frame
    )
    stacked_arrays = {
        name: columns.stack_members(data.fitted_rows.row_indices)
        for name, columns in member_arguments.items()
    }
    model = data.model
    names = [column.name for column in model.columns]
    return fit_batch_without_warning(
        model,
        [stacked_arrays.get(name, array) for name, array in zip(names, data.arrays, strict=True)],
        in_axes=[
            0 if index == model.response or name in stacked_arrays else None
            for index, name in enumerate(names)
        ],
        weights=stacked_arrays.get("weights", data.weights),
        options=convert_to_array_options(options, data.frame_encoder.parameter_entries, responses),
        has_sampling_weights=has_sampling_weights,
        create_encoder=functools.partial(create_formula_encoder, data),
        member_labels=responses.labels,
        missing=specification.missing,
        checkpoint_directory=checkpoint_directory,
    )


def _choose_constant(columns: MemberColumns) -> bool | float:
    """Return a valid value of the argument's type. Flags with missing values have dtype object."""
    return True if columns.values.dtype.kind in "bO" else 1.0


def _fit_encoded_data(data: TrainingData, options: FitOptions, has_sampling_weights: bool) -> Fit:
    create_encoder = functools.partial(create_formula_encoder, data)
    if data.groups:
        validated_data = validate_conditional_data(data.model, data.arrays)
        return fit_mixed_model(
            validated_data, data.groups, data.weights, options, create_encoder, encode_grouped_frame
        )
    arguments = data.weights, options, has_sampling_weights, create_encoder
    if not data.by_keys:
        return fit_without_warning(data.model, data.arrays, *arguments)
    labels, codes = encode_group_keys(data.by_keys)
    return fit_groups_without_warning(data.model, data.arrays, codes, *arguments, labels)
