"""Average marginal effects: the difference in the mean response between two covariate settings.

`MemberEffects` evaluates them for one chunk of members. A `position` has shape (members, p).
"""

__lazy_modules__ = ["scipy.sparse"]

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxml.inference import identification
from jaxml.inference.differences import refine_differences
from jaxml.inference.fit_state import FitState
from jaxml.inference.member_rows import MemberRows
from jaxml.inference.predictions import PredictionEvaluator
from jaxml.inference.row_derivatives import RowFunction
from jaxml.inference.row_segments import compute_nan_quantiles
from jaxml.runtime.arrays import Array, is_sparse, to_dense
from jaxml.runtime.row_mapping import map_rows

_BLOCK_ROW_COUNT = 1 << 14
_CONTRAST_CACHE_ELEMENT_COUNT = 1 << 23
_MIN_COMPRESSED_COLUMN_COUNT = 32
_MAX_COMPRESSED_DENSITY = 0.125
_CANCELLATION_RTOL = 1e-10
_NEGLIGIBLE_DERIVATIVE_FRACTION = 1e-3


class ColumnShift(NamedTuple):
    """`offsets`, of shape (rows, columns), to add to the `column_indices` of an array.

    The offsets of a discrete difference may be a SciPy CSR array.
    """

    column_indices: Array
    offsets: Array


CovariateShifts = Mapping[int, ColumnShift]
"""The shift of each covariate array that changes, keyed by its index among the covariates."""


class EffectContrast(NamedTuple):
    """The contrast (mean under `high_shifts` - mean under `low_shifts`) / `step_size`.

    It is a discrete difference if `step_size` is 1, and a derivative if `step_size` is small.
    """

    high_shifts: CovariateShifts
    low_shifts: CovariateShifts
    step_size: Array | float = 1.0

    @property
    def is_derivative(self) -> bool:
        return np.ndim(self.step_size) > 0

    def select_rows(self, row_selection: Array) -> "EffectContrast":
        """Return the contrast in the rows that a mask or an index array selects."""
        return EffectContrast(
            _map_offsets(self.high_shifts, lambda offsets: offsets[row_selection]),
            _map_offsets(self.low_shifts, lambda offsets: offsets[row_selection]),
            np.asarray(self.step_size)[row_selection] if self.is_derivative else self.step_size,
        )


class MemberEffects:
    """The weighted average of each contrast over the rows of each member of a chunk.

    Contrasts are built on demand by `contrast_factories`, since together they may be far larger
    than the data.

    Args:
        state: The fit.
        rows: The members and their weights.
        covariates: The covariates to average over, with one entry for each of `rows`.
        contrast_factories: For each effect, a function that builds its contrast in those rows.

    Attributes:
        member_indices: The index of each member in the fit.
        position: The estimates of these members.
    """

    def __init__(
        self,
        state: FitState,
        rows: MemberRows,
        covariates: Sequence[Array],
        contrast_factories: Sequence[Callable[[], EffectContrast]],
    ) -> None:
        model = state.spec.model
        layout = state.spec.layout
        predictors, is_builtin = model.get_covariate_call_options()
        mean_function = model.get_prediction_function("mean")
        segments = rows.segments
        row_count = segments.row_count
        self.member_indices = rows.member_indices
        self.position = state.solution.position[rows.member_indices].astype(float)
        self._segments = segments
        if segments.member_count == 1:
            # Each contrast multiplies by the designs again.
            covariates = list(covariates)
            for index in {predictor.design_index for predictor in predictors}:
                covariates[index] = compress_matrix(covariates[index])
        self._row_function = RowFunction(
            mean_function, predictors, layout, is_builtin, covariates, row_count
        )
        weights = rows.dataset.weights
        weights = np.ones(row_count) if weights is None else np.asarray(weights, float)
        total_weights = segments.reduce_rows(np.add, weights)
        self._normalised_weights = weights / segments.broadcast_to_rows(total_weights)
        self._contrast_factories = contrast_factories
        self._cache_size = 1 + _CONTRAST_CACHE_ELEMENT_COUNT // (row_count * layout.size)
        self._contrast_cache: dict[int, EffectContrast] = {}

    def evaluate_values(self, contrast_indices: Sequence[int], positions: Array) -> Array:
        """Map (positions, members, p) to effects of shape (positions, members, outputs)."""

        def evaluate_block(block: Sequence[EffectContrast], position: Array) -> Array:
            stacked_function, inner = self._stack_shifted_rows(block, position)
            return self._compute_block_effects(block, stacked_function.compute_values(inner))

        return self._map_contrast_blocks(
            lambda block: np.array([evaluate_block(block, position) for position in positions]),
            contrast_indices,
            output_axis=2,
        )

    def evaluate_with_gradients(
        self, contrast_indices: Sequence[int], position: Array
    ) -> tuple[Array, Array]:
        """Return the effects as (members, outputs), and their gradients as (members, outputs, p).

        There is one output for each of `contrast_indices` and each entry of the mean.
        """
        row_count = self._row_function.row_count

        def evaluate_block(block: Sequence[EffectContrast]) -> tuple[Array, Array]:
            stacked_function, inner = self._stack_shifted_rows(block, position)
            means, jacobian = stacked_function.compute_values_and_jacobian(inner)
            jacobian_pairs = jacobian.reshape(len(block), 2, row_count, *jacobian.shape[1:])
            gradients = list(map(self._compute_effect_gradient, block, jacobian_pairs))
            return self._compute_block_effects(block, means), np.concatenate(gradients, 1)

        values, gradient = self._map_contrast_blocks(
            evaluate_block, contrast_indices, output_axis=1
        )
        constraint_derivatives = self._row_function.compute_constraint_derivatives(position)
        return values, gradient * constraint_derivatives[:, None]

    def evaluate_limits(
        self, evaluator: PredictionEvaluator, values: Array, varying_mask: Array, null_basis: Array
    ) -> Array:
        """Replace the `values` in `varying_mask` by averages of the limits of the means."""
        segments = self._segments
        shape = segments.member_count, len(self._contrast_factories), -1
        limits = np.full(values.shape, np.nan).reshape(shape)
        varying_contrast_mask = varying_mask.reshape(shape).any(2)

        def predict_means(shifts: CovariateShifts, row_mask: Array) -> Array:
            row_selection = slice(None) if row_mask.all() else row_mask
            covariates = [
                apply_column_shift(column, shifts.get(index))[row_selection]
                for index, column in enumerate(self._row_function.columns)
            ]
            member_indices = segments.repeat_for_rows(self.member_indices)[row_selection]
            means = np.full((len(row_mask), limits.shape[2]), np.nan)
            predictions = evaluator.compute_values(member_indices, covariates)
            means[row_selection] = predictions.reshape(len(member_indices), -1)
            return means

        for index in np.flatnonzero(varying_contrast_mask.any(0)).tolist():
            contrast = self._get_contrast(index)
            undetermined_mask = self._find_undetermined_derivatives(contrast, null_basis)
            member_mask = varying_contrast_mask[:, index] & ~undetermined_mask
            if member_mask.any():
                row_mask = segments.repeat_for_rows(member_mask)
                settings = contrast.high_shifts, contrast.low_shifts
                means = [predict_means(shifts, row_mask) for shifts in settings]
                limits[:, index] = self._compute_average_effect(contrast, means)
        return np.where(varying_mask, limits.reshape(values.shape), values)

    def _get_contrast(self, index: int) -> EffectContrast:
        cache = self._contrast_cache
        if index not in cache:
            if len(cache) == self._cache_size:
                cache.popitem()
            cache[index] = self._refine_step_sizes(self._contrast_factories[index]())
        return cache[index]

    def _refine_step_sizes(self, contrast: EffectContrast) -> EffectContrast:
        """Shrink the steps of a derivative in a covariate that is not in a design matrix.

        The mean may be any function of such a covariate, such as its logarithm near zero.
        """
        row_function = self._row_function
        row_count = row_function.row_count
        design_indices = {predictor.design_index for predictor in row_function.predictors}
        covariate_indices = [index for index in contrast.high_shifts if index not in design_indices]
        if not covariate_indices:
            return contrast
        shift = contrast.high_shifts[covariate_indices[0]]
        covariate = np.reshape(row_function.columns[covariate_indices[0]], (row_count, -1))
        points = covariate[:, shift.column_indices[0]]
        initial_step_sizes = shift.offsets[:, 0]

        def compute_all_quotients(step_fractions: Array) -> Array:
            scaled_contrast = scale_steps(contrast, step_fractions)
            stacked_function, inner = self._stack_shifted_rows([scaled_contrast], self.position)
            high_means, low_means = stacked_function.compute_values(inner).reshape(2, row_count, -1)
            return (high_means - low_means) / np.reshape(scaled_contrast.step_size, (-1, 1))

        initial_quotients = compute_all_quotients(np.ones(row_count))

        def compute_quotients(row_indices: Array, step_sizes: Array) -> Array:
            # All rows are evaluated, so that compiled code sees one shape.
            step_fractions = np.ones(row_count)
            step_fractions[row_indices] = step_sizes / initial_step_sizes[row_indices]
            if (step_fractions == 1).all():
                quotients = initial_quotients
            else:
                quotients = compute_all_quotients(step_fractions)
            # A difference that rounds to 0 would agree with that of any smaller step.
            underflow_mask = (quotients == 0) & (initial_quotients != 0)
            return np.where(underflow_mask, np.nan, quotients)[row_indices]

        magnitudes = self._segments.pad_rows(np.abs(np.nan_to_num(initial_quotients)), np.nan)
        medians = np.column_stack(
            [compute_nan_quantiles(entries, 0.5) for entries in np.moveaxis(magnitudes, 2, 0)]
        )
        median_derivatives = self._segments.repeat_for_rows(medians)
        differences = refine_differences(
            compute_quotients,
            points.astype(float),
            initial_step_sizes,
            min_scale=_NEGLIGIBLE_DERIVATIVE_FRACTION * median_derivatives,
        )
        step_fractions = differences.step_sizes / initial_step_sizes
        return scale_steps(contrast, np.where(differences.converged_mask, step_fractions, 1))

    def _map_contrast_blocks(
        self,
        function: Callable[[list[EffectContrast]], Any],
        contrast_indices: Sequence[int],
        output_axis: int,
    ) -> Any:
        """Concatenate the results of `function` on blocks of about `_BLOCK_ROW_COUNT` rows."""
        return map_rows(
            lambda indices: function([self._get_contrast(index) for index in indices.tolist()]),
            np.asarray(contrast_indices),
            max(1, _BLOCK_ROW_COUNT // self._row_function.row_count),
            output_axis=output_axis,
        )

    def _stack_shifted_rows(
        self, block: Sequence[EffectContrast], position: Array
    ) -> tuple[RowFunction, Array]:
        """Concatenate the rows under the high and the low shifts of each contrast in `block`.

        The shift of a design matrix is applied to its linear predictor, not to the matrix.

        Returns:
            The row function of the concatenated rows, and their inner coordinates at `position`.
        """
        row_function = self._row_function
        settings = [
            shifts for contrast in block for shifts in (contrast.high_shifts, contrast.low_shifts)
        ]
        segments = self._segments
        unshifted_inner = row_function.compute_inner_coordinates(
            segments.broadcast_to_rows(position)
        )
        inner = np.tile(unshifted_inner, (len(settings), 1, 1))
        predictors = row_function.predictors
        for predictor, inner_slice in zip(predictors, row_function.predictor_slices, strict=True):
            slot = row_function.layout.slots[predictor.coef_name]
            coef = slot.constraint.to_constrained(slot.extract_unconstrained(position))
            coef = coef.reshape(len(position), -1, inner_slice.stop - inner_slice.start)
            for setting_inner, shifts in zip(inner, settings, strict=True):
                if shift := shifts.get(predictor.design_index):
                    setting_inner[:, inner_slice] += segments.multiply_rows(
                        shift.offsets, coef[:, shift.column_indices]
                    )
        design_indices = {predictor.design_index for predictor in predictors}
        columns = [
            None
            if index in design_indices
            else np.concatenate(
                [apply_column_shift(column, shifts.get(index)) for shifts in settings]
            )
            for index, column in enumerate(row_function.columns)
        ]
        inner = inner.reshape(-1, inner.shape[2])
        return dataclasses.replace(row_function, columns=columns, row_count=len(inner)), inner

    def _compute_block_effects(self, block: Sequence[EffectContrast], means: Array) -> Array:
        mean_pairs = means.reshape(len(block), 2, self._row_function.row_count, -1)
        return np.hstack(list(map(self._compute_average_effect, block, mean_pairs)))

    def _compute_average_effect(self, contrast: EffectContrast, means: Sequence[Array]) -> Array:
        """Return (members, entries of the mean), from the `means` under the high and low shifts."""
        weights = (self._normalised_weights / contrast.step_size)[:, None]
        return self._segments.sum_outer_products(weights, means[0] - means[1])[:, 0]

    def _compute_effect_gradient(self, contrast: EffectContrast, jacobians: Array) -> Array:
        """Return the gradient of one average effect, as (members, entries of the mean, p).

        `jacobians` has shape (2, rows, entries of the mean, inner coordinates): those of the mean
        under the high and the low shifts.
        """
        row_function = self._row_function
        segments = self._segments
        jacobians = jacobians * (self._normalised_weights / contrast.step_size)[:, None, None]
        gradient = row_function.compute_member_vjps(jacobians[0] - jacobians[1], segments)
        member_count, entry_count, _ = gradient.shape
        term_magnitudes = np.abs(gradient)
        settings = contrast.high_shifts, contrast.low_shifts
        predictors = row_function.predictors
        for predictor, inner_slice in zip(predictors, row_function.predictor_slices, strict=True):
            for sign, shifts, jacobian in zip((1, -1), settings, jacobians, strict=True):
                if shift := shifts.get(predictor.design_index):
                    coef_indices = row_function.layout.get_parameter_indices(predictor.coef_name)
                    parameter_indices = coef_indices[shift.column_indices].ravel()
                    cotangents = jacobian[..., inner_slice].reshape(segments.row_count, -1)
                    term = segments.sum_outer_products(shift.offsets, cotangents)
                    term = term.reshape(member_count, len(shift.column_indices), entry_count, -1)
                    term = term.swapaxes(1, 2).reshape(member_count, entry_count, -1)
                    gradient[..., parameter_indices] += sign * term
                    term_magnitudes[..., parameter_indices] += np.abs(term)
        # The coefficient of a factor level that occurs in neither setting may be undetermined, so
        # its terms must cancel exactly.
        return np.where(np.abs(gradient) < _CANCELLATION_RTOL * term_magnitudes, 0, gradient)

    def _find_undetermined_derivatives(self, contrast: EffectContrast, null_basis: Array) -> Array:
        """Return the mask of members in which a predictor's derivative is undetermined.

        The step of a finite difference is too small for the predictions to reveal this.
        """
        layout = self._row_function.layout
        member_mask = np.zeros(len(null_basis), bool)
        if not contrast.is_derivative:
            return member_mask
        for predictor in self._row_function.predictors:
            if high_shift := contrast.high_shifts.get(predictor.design_index):
                coef_indices = layout.get_parameter_indices(predictor.coef_name)
                directions = null_basis[:, coef_indices[high_shift.column_indices]]
                directions = directions.reshape(*directions.shape[:2], -1)
                step = high_shift.offsets - contrast.low_shifts[predictor.design_index].offsets
                derivatives = identification.compute_directional_derivatives(
                    self._segments.pad_rows(step, 0), directions
                )
                member_mask |= derivatives.any((1, 2))
        return member_mask


def scale_steps(contrast: EffectContrast, step_fractions: Array) -> EffectContrast:
    """Multiply each row's offsets and step size by its entry of `step_fractions`."""

    def scale_offsets(offsets: Array) -> Array:
        return offsets * step_fractions[:, None]

    return EffectContrast(
        high_shifts=_map_offsets(contrast.high_shifts, scale_offsets),
        low_shifts=_map_offsets(contrast.low_shifts, scale_offsets),
        step_size=contrast.step_size * step_fractions,
    )


def _map_offsets(shifts: CovariateShifts, function: Callable[[Array], Array]) -> CovariateShifts:
    return {
        index: shift._replace(offsets=function(shift.offsets)) for index, shift in shifts.items()
    }


def apply_column_shift(array: Array, shift: ColumnShift | None) -> Array:
    """Return a dense copy of `array` with `shift` added, or `array` itself if `shift` is None."""
    if shift is None:
        return array
    if is_sparse(array):
        shifted = array.toarray().astype(float)
    else:
        shifted = np.array(array, float, order="C")
    shifted.reshape(len(shifted), -1)[:, shift.column_indices] += to_dense(shift.offsets)
    return shifted


def compress_matrix(matrix: Array) -> Array:
    """Return a wide `matrix` of mostly zeros, such as a factor's dummy columns, in CSR format."""
    if is_sparse(matrix) or matrix.shape[1] < _MIN_COMPRESSED_COLUMN_COUNT:
        return matrix
    is_compressible = np.count_nonzero(matrix) <= _MAX_COMPRESSED_DENSITY * matrix.size
    return scipy.sparse.csr_array(matrix) if is_compressible else matrix
