"""Predictions, quantiles, survival probabilities and simulation from a `Fit`.

`data` and `named_data` are the positional and keyword arguments in which the user passes new rows.
`covariates` are those rows after encoding, with one array for each of `model.covariate_indices`.
"""

__lazy_modules__ = [
    "jaxml.inference",
    "jaxml.inference.member_rows",
    "jaxml.inference.predictions",
    "jaxml.inference.row_quantities",
    "jaxml.results.derived",
]

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxml.data import checks
from jaxml.data.alignment import (
    AxisIndexes,
    check_index_alignment,
    find_permutation,
    get_axis_indexes,
    get_member_labels,
)
from jaxml.data.columns import Kind, convert_to_numeric, encode_row_labels
from jaxml.data.conversion import convert_to_array
from jaxml.data.dataset import Dataset
from jaxml.data.labels import format_label
from jaxml.inference import bootstrap, constrained_scale, identification, tails
from jaxml.inference.member_rows import MemberRows, map_fitted_rows
from jaxml.inference.predictions import PredictionEvaluator
from jaxml.inference.row_quantities import RowPredictionQuantity
from jaxml.results.derived import Derived, build_derived
from jaxml.results.estimates import Estimates, check_single_fit
from jaxml.results.member_labels import find_member_indices
from jaxml.runtime.arrays import Array, is_sparse, to_dense


def predict_from_data(
    fit: Estimates, data: Sequence[Any], named_data: dict[str, Any], kind: str, groups: Any
) -> Array:
    """Implement `Fit.predict`."""
    if _requests_member_rows(fit, data, named_data, groups):
        return _map_member_rows(fit, create_row_predictor(fit, kind))
    covariates = _resolve_covariates(fit, data, named_data)
    return predict_from_covariates(fit, covariates, kind, _resolve_groups(fit, data, groups))


def predict_from_covariates(
    fit: Estimates, covariates: Sequence[Any], kind: str, groups: Any = None
) -> Array:
    """Predict the "mean" or the "link" for rows that are already encoded."""
    if (
        not fit._is_batched
        and groups is None
        and identification.is_regular_solution(fit._state.solution)
    ):
        fit._state.check_model_unchanged()
        params = fit._encoder.layout.unpack_params(fit._state.solution.position[0])
        return fit.model.predict(params, *covariates, kind=kind)
    evaluator = PredictionEvaluator.create_for_kind(fit._state, kind)
    member_indices, arrays, batch_shape = _assign_rows_to_members(fit, covariates, groups)
    values = evaluator.compute_values(member_indices, arrays)
    return values.reshape((*batch_shape, *values.shape[1:]))[()]


def create_row_predictor(fit: Estimates, kind: str) -> Callable[[MemberRows], Array]:
    """Return a function that predicts the "mean" or the "link" for the rows of some members."""
    model = fit.model

    def predict_single_fit(rows: MemberRows) -> Array:
        values = predict_from_covariates(fit, rows.get_covariates(model), kind)
        if model.covariate_indices:
            return values
        return np.broadcast_to(values, (rows.segments.row_count, *np.shape(values)))

    if not fit._is_batched:
        return predict_single_fit
    evaluator = PredictionEvaluator.create_for_kind(fit._state, kind)
    return lambda rows: evaluator.compute_values(
        rows.row_member_indices, rows.get_covariates(model)
    )


def predict_confidence_limits(
    fit: Estimates,
    data: Sequence[Any],
    named_data: dict[str, Any],
    kind: str,
    groups: Any,
    level: float,
) -> tuple[Array, Array]:
    """Implement `Fit.predict_interval`."""
    fit._state.check_supports_inference("an interval")
    evaluator = PredictionEvaluator.create_for_kind(fit._state, kind)
    z = constrained_scale.compute_critical_z(level)
    covariance_factor = fit._inference_solution.covariance_factor

    def compute_row_limits(rows: MemberRows) -> Array:
        limits = evaluator.compute_wald_limits(
            rows.row_member_indices, rows.get_covariates(fit.model), covariance_factor, z
        )
        return np.moveaxis(limits, 0, -1)

    if _requests_member_rows(fit, data, named_data, groups):
        low, high = np.moveaxis(_map_member_rows(fit, compute_row_limits), -1, 0)
        return low, high
    member_indices, arrays, batch_shape = _assign_rows_to_members(
        fit, resolve_inference_covariates(fit, data, named_data), _resolve_groups(fit, data, groups)
    )
    limits = evaluator.compute_wald_limits(member_indices, arrays, covariance_factor, z)
    low, high = limits.reshape(2, *batch_shape, *limits.shape[2:])
    return low, high


def predict_survival(
    fit: Estimates, t: Any, data: Sequence[Any], named_data: dict[str, Any], groups: Any
) -> Derived:
    """Implement `Fit.survival`."""
    times = np.asarray(convert_to_numeric("t", t), float)
    if not np.isfinite(times).all():
        raise ValueError("t must be finite numbers")
    evaluator = PredictionEvaluator(
        fit._state, build_cdf_log_odds(fit, "survival"), tails.SurvivalFunction
    )
    return _evaluate_at_points(fit, evaluator, times, data, named_data, groups)


def predict_quantiles(
    fit: Estimates, q: Any, data: Sequence[Any], named_data: dict[str, Any], groups: Any
) -> Derived:
    """Implement `Fit.quantile`."""
    probabilities = np.asarray(convert_to_numeric("q", q), float)
    is_discrete = fit.model.discrete
    if not np.all((probabilities > 0) & (probabilities < 1)):
        raise ValueError("q must be strictly between 0 and 1; the 100-year level is q = 0.99")
    log_odds = build_cdf_log_odds(fit, "quantile")
    responses = _get_first_member_responses(fit).reshape(1, -1)
    initial_guesses = tails.select_typical_responses(responses, is_discrete)
    create_row_function = functools.partial(
        tails.QuantileFunction, initial_guesses=initial_guesses, is_discrete=is_discrete
    )
    evaluator = PredictionEvaluator(fit._state, log_odds, create_row_function)
    return _evaluate_at_points(
        fit, evaluator, probabilities, data, named_data, groups, is_smooth=not is_discrete
    )


def simulate_from_data(
    fit: Estimates, data: Sequence[Any], named_data: dict[str, Any], n: int | None, seed: int
) -> Array:
    """Implement `Fit.simulate`."""
    check_single_fit(fit, "simulate")
    fit.model.require_function("sampler", "sampler")
    if data or named_data or n is not None:
        covariates = list(fit._encode_new_data(data, named_data))
    else:
        dataset = fit._state.partitions[0].dataset
        if fit._sampling_design.has_sampling_weights and dataset.weights is not None:
            dataset = Dataset(dataset.columns, np.sign(dataset.weights))
        covariates, n = bootstrap.expand_covariate_rows(fit._state, dataset)
    return simulate_from_covariates(fit, covariates, n, seed)


def simulate_from_covariates(
    fit: Estimates, covariates: Sequence[Any], n: int | None, seed: int
) -> Array:
    """Draw a response for each encoded row, or `n` responses if there are no covariates."""
    fit._state.check_model_unchanged()
    params = fit._encoder.layout.unpack_params(fit._state.solution.position[0])
    draws = fit.model.sample(seed, params, *covariates, n=n)
    if fit.classes is None:
        return draws
    labels = fit.classes[np.nan_to_num(draws).astype(int)]
    nan_mask = np.isnan(draws)
    return np.where(nan_mask, np.nan, labels.astype(object)) if nan_mask.any() else labels


def get_fitted_covariates(fit: Estimates) -> list[Array]:
    """Return the fitted rows of each covariate of a single fit, on the host."""
    ((partition, _),) = fit._state.iter_problems()
    return [
        jax.device_get(partition.dataset.columns[index]) for index in fit.model.covariate_indices
    ]


def resolve_inference_covariates(
    fit: Estimates, data: Sequence[Any], named_data: dict[str, Any]
) -> Sequence[Any]:
    """Return the covariates for a result that has standard errors."""
    fit._check_prediction_errors(named_data)
    return _resolve_covariates(fit, data, named_data)


def _resolve_covariates(
    fit: Estimates, data: Sequence[Any], named_data: dict[str, Any]
) -> Sequence[Any]:
    """Return the encoded new rows, or the fitted rows if the model needs rows and got none."""
    if not _requests_fitted_rows(fit, data, named_data):
        return fit._encode_new_data(data, named_data)
    if fit._is_batched:
        raise ValueError("pass the rows to predict for; or for its fitted rows, take one member()")
    return get_fitted_covariates(fit)


def _requests_fitted_rows(fit: Estimates, data: Sequence[Any], named_data: dict[str, Any]) -> bool:
    """Return whether the model needs rows, and the user passed none."""
    model = fit.model
    needs_rows = any(model.columns[index].default is None for index in model.covariate_indices)
    return needs_rows and not data and not named_data


def _requests_member_rows(
    fit: Estimates, data: Sequence[Any], named_data: dict[str, Any], groups: Any
) -> bool:
    """Return whether each member is evaluated on its fitted rows, where some may be missing."""
    if groups is not None or not _requests_fitted_rows(fit, data, named_data):
        return False
    if fit._is_batched:
        return True
    weights = fit._state.partitions[0].get_member_dataset(0).weights
    return weights is not None and not weights.all()


def _map_member_rows(fit: Estimates, function: Callable[[MemberRows], Array]) -> Array:
    state = fit._state
    member_mask = state.has_maximum_mask | (not fit._is_batched)
    return map_fitted_rows(
        state, function, member_mask, fit.model.covariate_indices, fit._is_batched
    )


def _get_first_member_responses(fit: Estimates) -> Array:
    return np.asarray(fit._state.partitions[0].get_member_dataset(0).columns[fit.model.response])


def build_cdf_log_odds(fit: Estimates, purpose: str) -> tails.CdfLogOdds:
    """Build the log-odds of the model's CDF. `purpose` is the subject of the error message."""
    model = fit.model
    response_shape = _get_first_member_responses(fit).shape[1:]
    if model.columns[model.response].kind is Kind.CLASS or math.prod(response_shape) != 1:
        raise ValueError(f"{purpose} needs a response that is one number; see predict")
    return tails.CdfLogOdds(model, response_shape)


def _evaluate_at_points(
    fit: Estimates,
    evaluator: PredictionEvaluator,
    points: Array,
    data: Sequence[Any],
    named_data: dict[str, Any],
    groups: Any,
    is_smooth: bool = True,
) -> Derived:
    """Evaluate each row at each of `points`, which are the values of `q` or `t`.

    If the design matrices have no columns, as in "y ~ 1", the fitted rows are all the same, and the
    result has no row axis.
    """
    if not points.size:
        raise ValueError("give at least one value of q or t")
    fit._state.check_has_hessian("a standard error")
    covariates = resolve_inference_covariates(fit, data, named_data)
    predictors, _ = fit.model.get_covariate_call_options()
    is_intercept_only = (
        not data
        and len(covariates) == len(predictors) > 0
        and not any(array.shape[1] for array in covariates)
    )
    if is_intercept_only:
        covariates = [array[:1] for array in covariates]
    member_indices, arrays, batch_shape = _assign_rows_to_members(
        fit, covariates, _resolve_groups(fit, data, groups)
    )
    # Copy the arrays, because the user may modify them before calling `Derived.confint`.
    arrays = tuple(
        array.tocsr(copy=True) if is_sparse(array) else np.array(array) for array in arrays
    )
    quantity = RowPredictionQuantity(
        evaluator,
        fit._inference_solution.covariance_factor,
        member_indices,
        arrays,
        points.flatten(),
        is_smooth,
    )
    result_shape = points.shape if is_intercept_only else (*batch_shape, *points.shape)
    return build_derived(fit, quantity, lambda flat_values: flat_values.reshape(result_shape)[()])


def _resolve_groups(fit: Estimates, data: Sequence[Any], groups: Any) -> Any:
    """Return the group label of each new row, from `groups` or else from `data`; or None."""
    if groups is not None:
        axis_indexes = [get_axis_indexes("the new rows", values) for values in data]
        check_index_alignment([*axis_indexes, get_axis_indexes("groups", groups)])
        return groups
    return None if fit.groups is None else fit._encoder.read_member_labels(*data)


def _assign_rows_to_members(
    fit: Estimates, covariates: Sequence[Any], groups: Any
) -> tuple[Array, tuple[Array, ...], tuple[int, ...]]:
    """Pair each row with its group's member, or without `groups` with every member.

    Returns:
        The member index of each pair, the covariates with one row for each pair, and the leading
        shape of the predictions that the user receives.
    """
    model = fit.model
    member_count = len(fit._state.nobs)
    if groups is not None:
        arrays = tuple(map(to_dense, model.validate_covariates(covariates)))
        row_count = arrays[0].shape[0] if covariates else np.size(groups)
        member_indices = _find_group_indices(fit, groups, row_count)
        batch_shape: tuple[int, ...] = (len(member_indices),)
    elif not fit._is_batched:
        arrays = model.validate_covariates(covariates)
        batch_shape = (arrays[0].shape[0],) if covariates else ()
        member_indices = np.zeros(batch_shape or 1, int)
    else:
        arrays, row_count = _concatenate_member_rows(fit, covariates)
        member_indices = np.repeat(np.arange(member_count), row_count)
        batch_shape = (member_count, row_count) if covariates else (member_count,)
    pair_count = len(member_indices)
    arrays = tuple(
        np.resize(array, pair_count) if array.shape[0] != pair_count else array for array in arrays
    )
    checks.check_finite_columns([model.columns[index] for index in model.covariate_indices], arrays)
    return member_indices, arrays, batch_shape


def _concatenate_member_rows(
    fit: Estimates, covariates: Sequence[Any]
) -> tuple[tuple[Array, ...], int]:
    """Return the covariates with all members' rows concatenated, and the row count per member.

    A covariate without a member axis is repeated for every member.
    """
    member_count = len(fit._state.nobs)
    arrays = []
    axis_indexes = []
    row_count = 1
    for values, column_index in zip(covariates, fit.model.covariate_indices, strict=False):
        column = fit.model.columns[column_index]
        array = to_dense(convert_to_array(column.name, values, preserve_large_integers=False))
        fitted_array = fit._state.partitions[0].get_member_dataset(0).columns[column_index]
        if column.kind is Kind.ANY:
            unbatched_ndim = fitted_array.ndim
        else:
            unbatched_ndim = 2 if column.kind is Kind.VECTOR else 1
        has_member_axis = array.ndim > unbatched_ndim
        axis_indexes.append(get_axis_indexes(column.name, values, has_member_axis=has_member_axis))
        if not has_member_axis:
            array = np.broadcast_to(array, (member_count, *array.shape))
        elif len(array) != member_count:
            raise ValueError(f"the data have {len(array)} members, but the fit has {member_count}")
        row_count = array.shape[1]
        arrays.append(array.reshape(member_count * row_count, *array.shape[2:]))
    check_index_alignment(axis_indexes)
    _check_member_order(fit, axis_indexes)
    return fit.model.validate_covariates([*arrays, *covariates[len(arrays) :]]), row_count


def _check_member_order(fit: Estimates, axis_indexes: Sequence[AxisIndexes]) -> None:
    """Raise if stacked rows order their members differently from the fit, as the result does."""
    labels = get_member_labels(fit._encoder.input_axis_labels) if fit.groups is None else fit.groups
    for indexes in axis_indexes:
        permutation = find_permutation(indexes.member_labels, labels)
        if permutation is not None and (np.diff(permutation) < 0).any():
            raise ValueError(
                f"{indexes.argument_name} and the fit have the same member labels in different "
                "orders; align them, or pass arrays to pair members by position"
            )


def _find_group_indices(fit: Estimates, groups: Any, row_count: int) -> Array:
    """Return the index in `fit.groups` of each row's label in `groups`."""
    if fit.groups is None:
        raise ValueError("groups= is for a fit by groups")
    labels, codes = encode_row_labels("groups", groups, row_count)
    member_indices = find_member_indices(labels, fit.groups)
    if (member_indices < 0).any():
        unknown_label = format_label(labels, int(member_indices.argmin()))
        raise ValueError(f"the group {unknown_label} was not in the fit")
    return member_indices[codes]
