"""The variables of a formula fit for marginal effects, and how each changes the design matrices."""

__lazy_modules__ = ["scipy.sparse"]

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from jaxml.formula.column import FrameColumn, read_frame_column
from jaxml.formula.derivatives import differentiate_design
from jaxml.formula.design import FormulaDesign
from jaxml.formula.factors import recode_to_levels
from jaxml.formula.terms import FittedExpression, RowDependenceError
from jaxml.inference.effects import ColumnShift, CovariateShifts, EffectContrast, compress_matrix
from jaxml.results.variables import (
    EffectVariables,
    check_variable_names,
    choose_design_steps,
    convert_to_finite_scalar,
)
from jaxml.runtime.arrays import Array, is_sparse
from jaxml.status import warn_about_fit

_NOT_DIFFERENTIABLE_REASON = (
    "a term jumps with it or is infinitely steep; make that term a column of its own"
)


def build_formula_variables(
    designs: Mapping[int, FormulaDesign],
    columns: Mapping[str, FrameColumn],
    covariates: Sequence[Array],
    at: Mapping[str, Any],
) -> EffectVariables:
    """Return the covariates to average over, and a contrast factory for each effect.

    Args:
        designs: The designs, keyed by the index of their matrices in `covariates`.
        columns: The fitted rows of each frame column that the designs read.
        covariates: The model's covariates in the fitted rows.
        at: Values that replace variables in every row, as passed to `Fit.effects`.
    """
    check_variable_names(at, list(columns))
    fitted_data = _EffectData(designs, columns, covariates)
    data = fitted_data.substitute_values(at) if at else fitted_data
    factories: dict[str, Callable[[], EffectContrast]] = {}
    for name in columns:
        for key, create_contrast in _build_contrast_factories(name, data, fitted_data).items():
            factories[key] = functools.partial(_create_if_rowwise, key, create_contrast)
    return EffectVariables(data.covariates, factories)


@dataclasses.dataclass(frozen=True, eq=False)
class _EffectData:
    """Frame columns and the covariates that `designs` build from them."""

    designs: Mapping[int, FormulaDesign]
    columns: Mapping[str, FrameColumn]
    covariates: Sequence[Array]
    _encoded_column_cache: dict[str, FrameColumn] = dataclasses.field(default_factory=dict)
    _design_block_cache: dict[tuple[str, int], Array] = dataclasses.field(default_factory=dict)

    def is_factor(self, name: str) -> bool:
        """Return whether `name` has labels, Booleans, or numbers used as labels, as in `C(x)`."""
        column = self.columns[name]
        if column.levels is not None or column.values.dtype == bool:
            return True
        level_sets = [
            set(expression.levels)
            for expression in self.iter_dependent_expressions(name)
            if expression.levels is not None
        ]
        return bool(level_sets) and set(self.get_encoded_column(name).levels or ()) in level_sets

    def list_levels(self, name: str) -> list[Any]:
        """Return the observed levels of `name`, with the formula's reference level first."""
        observed_levels = self.get_encoded_column(name).levels or []
        for expression in self.iter_dependent_expressions(name):
            if expression.levels and set(observed_levels) <= set(expression.levels):
                levels = [level for level in expression.levels if level in set(observed_levels)]
                return sorted(levels, key=lambda level: level != expression.reference_level)
        return observed_levels

    def create_constant_column(self, name: str, value: Any) -> FrameColumn:
        """Validate `value`, an entry of `at`, and return the column `name` filled with it."""
        column = self.columns[name]
        if not self.is_factor(name):
            return _fill_column(column, convert_to_finite_scalar(name, value))
        if np.ndim(value):
            raise ValueError(f"at must give {name} one level; for several, call effects again")
        levels = self.get_encoded_column(name).levels or []
        value_column = read_frame_column(f"at[{name!r}]", [value], np.zeros(1, int))
        (code,) = recode_to_levels(value_column, levels).values
        return self.create_level_column(name, levels[code])

    def create_level_column(self, name: str, level: Any) -> FrameColumn:
        """Return the column `name` filled with `level`, which must be an observed level."""
        column = self.columns[name]
        encoded_column = self.get_encoded_column(name)
        code = (encoded_column.levels or []).index(level)
        row_index = np.argmax(encoded_column.values == code)
        return _fill_column(column, column.values[row_index])

    def get_encoded_column(self, name: str) -> FrameColumn:
        if name not in self._encoded_column_cache:
            self._encoded_column_cache[name] = self.columns[name].encode_levels()
        return self._encoded_column_cache[name]

    def substitute_values(self, values: Mapping[str, Any]) -> "_EffectData":
        """Return the data with each variable in `values` set to its value in every row."""
        columns = {
            **self.columns,
            **{name: self.create_constant_column(name, value) for name, value in values.items()},
        }
        covariates = list(self.covariates)
        row_indices = next(iter(columns.values())).row_indices
        for covariate_index, design in self.designs.items():
            covariates[covariate_index] = design.build_matrix(columns, row_indices)
        return _EffectData(self.designs, columns, covariates)

    def compute_design_shifts(
        self, name: str, level_column: FrameColumn, fitted_data: "_EffectData"
    ) -> CovariateShifts:
        """Return the change of each design matrix when `level_column` replaces column `name`."""
        shifts = {}
        for covariate_index, design in self.designs.items():
            if len(column_indices := design.find_dependent_columns(name)):
                encoding = self._lookup_level_encoding(
                    name, level_column, fitted_data, covariate_index
                )
                if encoding is None:
                    columns = {**self.columns, name: level_column}
                    encoding = design.build_matrix(columns, level_column.row_indices)[
                        :, column_indices
                    ]
                block = self._get_design_block(name, covariate_index)
                offsets = _subtract_block(encoding, block)
                shifts[covariate_index] = ColumnShift(column_indices, offsets)
        return shifts

    def _get_design_block(self, name: str, covariate_index: int) -> Array:
        """Return the columns of one design matrix that depend on `name`, compressed if possible."""
        key = name, covariate_index
        if key not in self._design_block_cache:
            column_indices = self.designs[covariate_index].find_dependent_columns(name)
            block = self.covariates[covariate_index][:, column_indices]
            self._design_block_cache[key] = compress_matrix(block)
        return self._design_block_cache[key]

    def _lookup_level_encoding(
        self, name: str, level_column: FrameColumn, fitted_data: "_EffectData", covariate_index: int
    ) -> Array | None:
        """Copy the design columns of a level from a fitted row that has it, to avoid re-encoding.

        Return None if `name` is in an interaction, or in an expression that is not elementwise.
        """
        design = self.designs[covariate_index]
        if any(
            name in term.variable_names and term.variable_names != {name} for term in design.terms
        ):
            return None
        if not all(
            expression.is_elementwise for expression in self.iter_dependent_expressions(name)
        ):
            return None
        column = fitted_data.columns[name]
        row_index = np.argmax((column.values == level_column.values[0]) & ~column.missing_mask)
        return fitted_data.covariates[covariate_index][
            row_index, design.find_dependent_columns(name)
        ]

    def iter_dependent_expressions(self, name: str) -> Iterator[FittedExpression]:
        for design in self.designs.values():
            yield from (
                fitted_expression
                for fitted_expression in design.fitted_expressions.values()
                if name in fitted_expression.expression.variable_names
            )


def _subtract_block(encoding: Array, block: Array) -> Array:
    """Return `encoding - block` in the format of `block`. `encoding` may be one row for all."""
    if not is_sparse(block):
        return encoding - block
    rows = scipy.sparse.csr_array(np.atleast_2d(encoding))
    return (rows[np.zeros(block.shape[0], int)] if encoding.ndim == 1 else rows) - block


def _fill_column(column: FrameColumn, value: Any) -> FrameColumn:
    row_count = len(column.row_indices)
    return dataclasses.replace(
        column, values=np.full(row_count, value), missing_mask=np.zeros(row_count, bool)
    )


def _build_contrast_factories(
    name: str, data: _EffectData, fitted_data: _EffectData
) -> dict[str, Callable[[], EffectContrast]]:
    """Return one factory for a numeric variable, or one per non-reference level of a factor."""
    if not fitted_data.is_factor(name):
        return {name: functools.partial(_create_derivative_contrast, name, data, fitted_data)}
    reference_level, *other_levels = fitted_data.list_levels(name)

    def compute_level_shifts(level: Any) -> CovariateShifts:
        level_column = fitted_data.create_level_column(name, level)
        return data.compute_design_shifts(name, level_column, fitted_data)

    get_reference_shifts = functools.cache(functools.partial(compute_level_shifts, reference_level))

    def create_level_contrast(level: Any) -> EffectContrast:
        return EffectContrast(compute_level_shifts(level), get_reference_shifts())

    return {
        f"{name}[{level}]": functools.partial(create_level_contrast, level)
        for level in other_levels
    }


def _create_if_rowwise(key: str, create_contrast: Callable[[], EffectContrast]) -> EffectContrast:
    try:
        return create_contrast()
    except RowDependenceError:
        reason = "a term reads it in other rows; make that term a column of its own"
        return _create_nan_contrast(key, reason)


def _create_derivative_contrast(
    name: str, data: _EffectData, fitted_data: _EffectData
) -> EffectContrast:
    """Return the central difference of the mean with respect to the numeric variable `name`.

    Each design matrix is shifted along its derivative, so the step size does not depend on the
    curvature of the terms.
    """
    if fitted_data.columns[name].missing_mask.any():
        reason = "it is missing in some fitted rows; fill it in as a column"
        return _create_nan_contrast(name, reason)
    expressions = fitted_data.iter_dependent_expressions(name)
    if any(expression.is_piecewise_constant(name) for expression in expressions):
        return _create_nan_contrast(name, _NOT_DIFFERENTIABLE_REASON)
    fitted_values = fitted_data.columns[name].values.astype(float)
    steps = np.full(len(fitted_values), np.inf)
    tangents = {}
    for covariate_index, design in data.designs.items():
        if not len(column_indices := design.find_dependent_columns(name)):
            continue
        derivative = differentiate_design(design, name, data.columns, fitted_values)
        if derivative is None:
            return _create_nan_contrast(name, _NOT_DIFFERENTIABLE_REASON)
        tangents[covariate_index] = ColumnShift(column_indices, derivative)
        for column_index, column_derivative in zip(column_indices, derivative.T, strict=True):
            column_steps = choose_design_steps(
                data.covariates[covariate_index][:, column_index],
                fitted_data.covariates[covariate_index][:, column_index],
            )
            with np.errstate(divide="ignore", over="ignore"):
                steps = np.minimum(steps, column_steps / np.abs(column_derivative))
    # In a row where every derivative is zero, the step size is arbitrary.
    steps[np.isinf(steps)] = 1

    def scale_tangents(signed_steps: Array) -> CovariateShifts:
        return {
            covariate_index: tangent._replace(offsets=tangent.offsets * signed_steps[:, None])
            for covariate_index, tangent in tangents.items()
        }

    return EffectContrast(scale_tangents(steps), scale_tangents(-steps), 2 * steps)


def _create_nan_contrast(name: str, reason: str) -> EffectContrast:
    """Warn that the effect of `name` is undefined, and return a contrast that evaluates to NaN."""
    warn_about_fit(f"the effect of {name} is NaN, since {reason}")
    return EffectContrast({}, {}, np.nan)
