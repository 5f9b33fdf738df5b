"""The variables of a fit to arrays, and the finite-difference steps of all marginal effects."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data.columns import Kind, convert_to_numeric
from jaxml.inference.effects import ColumnShift, EffectContrast, apply_column_shift, scale_steps
from jaxml.inference.row_segments import RowSegments, compute_nan_quantiles
from jaxml.models.model import Model
from jaxml.runtime.arrays import Array, is_sparse

_RELATIVE_STEP = 1e-5
_MIN_STEP_ULPS = 4096
_SCALE_SAMPLE_SIZE = 1024
_MIN_SCALE_FRACTION = 1e-8


class EffectVariables(NamedTuple):
    """The inputs from which average marginal effects are computed.

    Attributes:
        covariates: The rows to average over.
        contrast_factories: For the key of each effect, a function that builds its contrast.
    """

    covariates: Sequence[Array]
    contrast_factories: dict[str, Callable[[], EffectContrast]]


def build_array_variables(
    model: Model,
    column_names: Sequence[Sequence[str] | None],
    fitted_covariates: Sequence[Array],
    overrides: Mapping[str, Any],
) -> EffectVariables:
    """Treat each column of a design matrix or of user-defined data as a numeric variable.

    Trials and offsets are not variables.

    Args:
        model: The fitted model.
        column_names: For each data argument, its column names if it was a frame.
        fitted_covariates: The fitted rows of each covariate.
        overrides: The user's `at=`: the value that some variables take in every row.
    """
    # For each variable, a map from the index of each covariate that has it to its column there.
    locations_by_name: dict[str, dict[int, int]] = defaultdict(dict)
    design_indices = {predictor.design_index for predictor in model.predictors}
    for covariate_index, (data_index, array) in enumerate(
        zip(model.covariate_indices, fitted_covariates, strict=True)
    ):
        column = model.columns[data_index]
        is_latent = model.is_marginal and data_index == len(model.columns) - 1
        if data_index in design_indices or (column.kind is Kind.ANY and not is_latent):
            frame_names = column_names[data_index] if data_index < len(column_names) else None
            variable_names = _list_variable_names(column.name, frame_names, array.shape[1:])
            for column_index, name in enumerate(variable_names):
                first_index = locations_by_name[name].setdefault(covariate_index, column_index)
                if first_index != column_index:
                    raise ValueError(f"{column.name} has two columns named {name!r}")
    check_variable_names(overrides, list(locations_by_name))
    covariates = list(fitted_covariates)
    for name, value in overrides.items():
        for covariate_index, column_index in locations_by_name[name].items():
            array = covariates[covariate_index]
            offsets = convert_to_finite_scalar(name, value) - _extract_column(array, column_index)
            covariates[covariate_index] = apply_column_shift(
                array, ColumnShift(np.array([column_index]), offsets[:, None])
            )

    def build_derivative_contrast(locations: Mapping[int, int]) -> EffectContrast:
        covariate_index, column_index = next(iter(locations.items()))
        is_only_in_designs = locations.keys() <= design_indices
        choose_steps = choose_design_steps if is_only_in_designs else choose_initial_steps
        steps = choose_steps(
            _extract_column(covariates[covariate_index], column_index),
            _extract_column(fitted_covariates[covariate_index], column_index),
        )[:, None]
        return EffectContrast(
            _build_shifts(locations, steps), _build_shifts(locations, -steps), 2 * steps[:, 0]
        )

    contrast_factories: dict[str, Callable[[], EffectContrast]] = {
        name: functools.partial(build_derivative_contrast, locations)
        for name, locations in locations_by_name.items()
    }
    return EffectVariables(covariates, contrast_factories)


def _build_shifts(locations: Mapping[int, int], offsets: Array) -> dict[int, ColumnShift]:
    return {
        covariate_index: ColumnShift(np.array([column_index]), offsets)
        for covariate_index, column_index in locations.items()
    }


def _list_variable_names(
    argument_name: str, frame_names: Sequence[str] | None, row_shape: tuple[int, ...]
) -> Sequence[str]:
    if frame_names:
        return frame_names
    if row_shape:
        return [f"{argument_name}[{index}]" for index in range(math.prod(row_shape))]
    return [argument_name]


def compute_variable_scale(values: Array) -> float:
    """Return the standard deviation of `values`; for a constant, its magnitude, or 1 if it is 0."""
    return float(_compute_member_scales(values, RowSegments(np.array([len(values)])))[0])


def _compute_member_scales(values: Array, segments: RowSegments) -> Array:
    """Return `compute_variable_scale` of each member."""
    deviations = values - segments.broadcast_to_rows(segments.compute_means(values))
    maxima = segments.reduce_rows(np.maximum, values)
    return np.where(
        maxima == segments.reduce_rows(np.minimum, values),
        np.where(maxima == 0, 1, np.abs(maxima)),
        np.sqrt(segments.compute_means(deviations**2)),
    )


def choose_initial_steps(
    values: Array, fitted_values: Array, segments: RowSegments | None = None
) -> Array:
    """Return the step at each of `values` from which `refine_differences` starts.

    The steps follow the scale of `fitted_values` in each of `segments`, or by default in all rows.
    They are powers of two, which are added exactly.
    """
    segments = segments or RowSegments(np.array([len(fitted_values)]))
    scales = segments.broadcast_to_rows(_compute_member_scales(fitted_values, segments))
    min_steps = _MIN_STEP_ULPS * np.spacing(np.abs(values))
    return 2 ** np.round(np.log2(np.maximum(_RELATIVE_STEP * scales, min_steps)))


def choose_design_steps(
    values: Array, fitted_values: Array, segments: RowSegments | None = None
) -> Array:
    """Return steps in a design column that change the predictor slightly, but above rounding error.

    The scale is the median absolute deviation of `fitted_values`, which heavy tails do not inflate,
    in each of `segments` or by default in all rows.
    """
    segments = segments or RowSegments(np.array([len(fitted_values)]))
    sample = segments.sample_rows(fitted_values, _SCALE_SAMPLE_SIZE)
    medians = compute_nan_quantiles(sample, 0.5)
    deviations = np.abs(sample - medians[:, None])
    median_deviations = compute_nan_quantiles(np.where(deviations == 0, np.nan, deviations), 0.5)
    scales = _compute_member_scales(fitted_values, segments)
    scales = np.where(
        np.isnan(median_deviations),
        scales,
        np.maximum(median_deviations, _MIN_SCALE_FRACTION * scales),
    )
    distances = np.abs(values - segments.broadcast_to_rows(medians))
    return _RELATIVE_STEP * np.maximum(segments.broadcast_to_rows(scales), distances)


def rescale_steps_by_member(
    contrast: EffectContrast,
    covariates: Sequence[Array],
    fitted_covariates: Sequence[Array],
    design_indices: Collection[int],
    segments: RowSegments,
) -> EffectContrast:
    """Replace the steps of a derivative by those that each member's own rows give.

    Members may differ in scale by any factor, so steps from their pooled rows need not suit any.
    """
    if not contrast.is_derivative:
        return contrast
    is_only_in_designs = all(index in design_indices for index in contrast.high_shifts)
    choose_steps = choose_design_steps if is_only_in_designs else choose_initial_steps
    step_fractions = np.full(segments.row_count, np.inf)
    for covariate_index, shift in contrast.high_shifts.items():
        for column_index, offsets in zip(shift.column_indices, shift.offsets.T, strict=True):
            steps = choose_steps(
                _extract_column(covariates[covariate_index], column_index),
                _extract_column(fitted_covariates[covariate_index], column_index),
                segments,
            )
            step_fractions = np.minimum(step_fractions, steps / np.abs(offsets))
    return scale_steps(contrast, np.where(np.isinf(step_fractions), 1, step_fractions))


def check_variable_names(overrides: Mapping[str, Any], names: Sequence[str]) -> None:
    """Raise a `ValueError` if there are no `names`, or the user's `at=` has any other key."""
    if not isinstance(overrides, Mapping):
        raise ValueError('at must be a dict of values by variable, as in {"age": 40}')
    if not names:
        raise ValueError("the model has no variables, so it has no effects")
    if unknown_names := [name for name in overrides if name not in names]:
        raise ValueError(
            f"at names {unknown_names[0]!r}, but the variables are {', '.join(names[:20])}"
        )


def convert_to_finite_scalar(name: str, value: Any) -> float:
    """Convert `value`, the user's `at[name]`, to one finite float, or raise a `ValueError`."""
    if isinstance(value, str | bytes):
        raise ValueError(f"at must give {name} a number, not the text {value!r}")
    number = convert_to_numeric(f"at[{name!r}]", value)
    if np.ndim(number) or not np.isfinite(number):
        raise ValueError(f"at must give {name} one finite number; for several, call effects again")
    return float(number)


def _extract_column(array: Array, column_index: int) -> Array:
    if is_sparse(array):
        return array.tocsr()[:, [column_index]].toarray().ravel().astype(float)
    return array.reshape(len(array), -1)[:, column_index].astype(float)
