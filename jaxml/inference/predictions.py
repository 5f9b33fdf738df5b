"""Predictions and their confidence limits, for rows that each belong to one member of a fit.

Throughout, `member_indices` gives the member of each row, and `inner` is the rows' inner
coordinates as `RowFunction` defines them.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxml.inference import degenerate, empty_classes, function_limits, identification, separation
from jaxml.inference.fit_state import FitState
from jaxml.inference.function_limits import OutputLimits
from jaxml.inference.identification import MaximiserSet
from jaxml.inference.member_rows import find_irregular_members
from jaxml.inference.row_derivatives import RowFunction
from jaxml.runtime.arrays import Array, is_sparse, take_leaves, to_dense
from jaxml.runtime.row_mapping import map_rows
from jaxml.status import Status

_BLOCK_ELEMENT_COUNT = 1 << 22
_MAX_BLOCK_ROW_COUNT = 1 << 16
_BISECTION_COUNT = 40


class PredictionEvaluator:
    """A function of one row, evaluated at a fit's estimates. Undetermined values are NaN.

    Args:
        state: The fit.
        function: As in `RowFunction`.
        row_function_factory: The constructor of `RowFunction` or of one of its subclasses.
    """

    def __init__(
        self,
        state: FitState,
        function: Callable[..., Array] | None,
        row_function_factory: Callable[..., RowFunction] = RowFunction,
    ) -> None:
        state.check_model_unchanged()
        self._state = state
        solution = state.solution
        self._function = function
        self._row_function_factory = row_function_factory
        valid_mask = solution.status != Status.INVALID_DATA
        self._position = np.where(valid_mask[:, None], solution.position.astype(float), np.nan)
        self._maximiser_set = identification.build_maximiser_set(state)
        self._irregular_member_mask = find_irregular_members(solution)
        self._cut_only_irregular_mask = empty_classes.find_cut_only_irregular_members(
            state.spec, solution
        )
        self._rays_by_member: dict[int, Array] = {}
        self._masked_covariance: tuple[Array, tuple[Array, Array]] | None = None

    @classmethod
    def create_for_kind(cls, state: FitState, kind: str) -> "PredictionEvaluator":
        """Create the evaluator of the model's prediction of `kind` "mean" or "link"."""
        function = state.spec.model.get_prediction_function(kind)
        return cls(state, None if kind == "link" else function)

    def get_maximisers(self, member_indices: Array) -> MaximiserSet | None:
        """Return the maximisers of these members, or None if each has a unique, finite estimate."""
        if not self._irregular_member_mask[member_indices].any():
            return None
        return take_leaves(self._maximiser_set, member_indices)

    def build_row_function(self, covariates: Sequence[Array], row_count: int) -> RowFunction:
        spec = self._state.spec
        predictors, is_builtin = spec.model.get_covariate_call_options()
        columns = [to_dense(array) for array in covariates]
        return self._row_function_factory(
            self._function, predictors, spec.layout, is_builtin, columns, row_count
        )

    def compute_values(self, member_indices: Array, covariates: Sequence[Array]) -> Array:
        """Return the prediction of each row, or its limit where the estimates diverge."""
        maximisers = self._maximiser_set
        direction_count = 1 if maximisers is None else maximisers.null_basis.shape[2]
        return self._map_row_blocks(
            self._compute_block_values, member_indices, covariates, direction_count
        )

    def compute_values_and_se(
        self, member_indices: Array, covariates: Sequence[Array], covariance_factor: Array
    ) -> Array:
        """Return scalar predictions and their standard errors, as (2, rows)."""
        return self._map_row_blocks_with_covariance(
            self._compute_block_values_and_se, member_indices, covariates, covariance_factor
        )

    def compute_wald_limits(
        self, member_indices: Array, covariates: Sequence[Array], covariance_factor: Array, z: float
    ) -> Array:
        """Return the lower and upper limit of each prediction, as (2, rows, ...).

        The parameters move `z` standard errors in the direction that changes the prediction most.
        If the mean depends on one linear predictor, this is the usual interval on the link scale.
        """
        compute_block = functools.partial(self._compute_block_wald_limits, z=z)
        return self._map_row_blocks_with_covariance(
            compute_block, member_indices, covariates, covariance_factor
        )

    def _map_row_blocks_with_covariance(
        self,
        function: Callable[[RowFunction, Array, Array, Array], Array],
        member_indices: Array,
        covariates: Sequence[Array],
        covariance_factor: Array,
    ) -> Array:
        """Like `_map_row_blocks`, for a `function` that returns (2, rows, ...).

        It also receives the block's entries of both results of `mask_covariance_factor`.
        """
        # Masking reads every member, so it must not be repeated for each chunk of members.
        if self._masked_covariance is None or self._masked_covariance[0] is not covariance_factor:
            masked = identification.mask_covariance_factor(self._state, covariance_factor)
            self._masked_covariance = covariance_factor, masked
        factor, irregular_mask = self._masked_covariance[1]
        return self._map_row_blocks(
            lambda row_function, indices: function(
                row_function, indices, factor[indices], irregular_mask[indices]
            ),
            member_indices,
            covariates,
            direction_count=factor.shape[2] if len(factor) > 1 else 1,
            output_axis=1,
        )

    def _map_row_blocks(
        self,
        function: Callable[[RowFunction, Array], Array],
        member_indices: Array,
        covariates: Sequence[Array],
        direction_count: int,
        output_axis: int = 0,
    ) -> Array:
        """Concatenate `function(row_function, member_indices)` over blocks of rows.

        For a single fit the indices have length 1, so that per-member arrays broadcast over the
        rows without a copy. Blocks are sized for `direction_count` vectors of length p per row.
        """
        layout = self._state.spec.layout
        predictors, _ = self._state.spec.model.get_covariate_call_options()
        class_count = 0
        for predictor in predictors:
            column_count = covariates[predictor.design_index].shape[1]
            coef_shape = layout.slots[predictor.coef_name].shape
            if column_count != coef_shape[0]:
                raise ValueError(
                    f"X has {column_count} columns, but {predictor.coef_name} has shape "
                    f"{coef_shape}"
                )
            class_count += math.prod(coef_shape[1:])
        elements_per_row = layout.size * max(direction_count, class_count + 1)
        block_size = np.clip(_BLOCK_ELEMENT_COUNT // elements_per_row, 1, _MAX_BLOCK_ROW_COUNT)
        covariates = [
            array.tocsr() if is_sparse(array) else np.asarray(array) for array in covariates
        ]

        def evaluate_block(block: tuple[Array, list[Array]]) -> Array:
            block_indices, columns = block
            return function(
                self.build_row_function(columns, len(block_indices)),
                block_indices if len(self._position) > 1 else np.zeros(1, int),
            )

        with np.errstate(all="ignore"):
            return map_rows(
                evaluate_block, (member_indices, covariates), block_size, output_axis=output_axis
            )

    def _resolve_outputs(
        self, row_function: RowFunction, member_indices: Array, values: Array, irregular_mask: Array
    ) -> tuple[Array, Array]:
        """Return the predictions, and the (rows, outputs) mask of those with no standard error."""
        flat_values = values.reshape(row_function.row_count, math.prod(values.shape[1:]))
        maximiser_set = self.get_maximisers(member_indices)
        if maximiser_set is None and not irregular_mask.any():
            return values, np.isnan(flat_values)  # Skip the (rows, outputs, p) Jacobian.
        position = self._state.solution.position[member_indices].astype(float)
        estimates, no_se_mask = function_limits.resolve_outputs(
            maximiser_set,
            flat_values,
            row_function.compute_position_jacobian(position),
            irregular_mask,
            row_function.compute_position_jacobian,
            lambda maximisers, _: self._evaluate_limits(
                row_function, member_indices, flat_values, maximisers
            ),
        )
        if maximiser_set is not None:
            cut_only_mask = self._cut_only_irregular_mask[member_indices, None]
            estimates = np.where(cut_only_mask & np.isnan(estimates), flat_values, estimates)
            estimates = self._fill_certain_zeros(
                row_function, member_indices, flat_values, estimates
            )
        return estimates.reshape(values.shape), no_se_mask

    def _fill_certain_zeros(
        self, row_function: RowFunction, member_indices: Array, values: Array, limits: Array
    ) -> Array:
        """Fill in, in place, the NaN `limits` of rows whose response is 0 with probability 1."""
        if row_function.function is None or limits.shape[1] > 1 or not row_function.predictors:
            return limits
        member_indices = np.resize(member_indices, row_function.row_count)
        missing_mask = np.isnan(limits[:, 0])
        is_mean = row_function.function is self._state.spec.model.mean
        for member_index in np.unique(member_indices[missing_mask]):
            row_indices = np.flatnonzero(missing_mask & (member_indices == member_index))
            covariates = take_leaves(list(row_function.columns), row_indices)
            zero_mask = degenerate.find_certain_zeros(self._state, member_index, covariates)
            row_indices = row_indices[zero_mask]
            # Tail probabilities and quantiles are near their limits, but a vanishing probability
            # mass can contribute any amount to the mean.
            limits[row_indices] = 0 if is_mean else np.round(values[row_indices])
        return limits

    def _evaluate_limits(
        self,
        row_function: RowFunction,
        member_indices: Array,
        values: Array,
        maximisers: MaximiserSet,
    ) -> OutputLimits:
        """Return the limits of the predictions `values`, of shape (rows, outputs).

        A linear predictor takes its own limit, since those of its coefficients may sum to
        inf - inf. The result is conclusive for a row in which a predictor diverges.
        """

        def evaluate_values(position: Array) -> Array:
            inner = row_function.compute_inner_coordinates(position)
            return row_function.compute_values(inner).reshape(values.shape)

        layout = row_function.layout
        linear_mask = layout.build_predictor_mask(row_function.predictors) & ~layout.link_scale_mask
        linear_mask |= separation.build_first_cut_mask(row_function)
        limit_inners = [
            row_function.compute_inner_coordinates(
                np.where(linear_mask, maximisers.position, position)
            )
            for position in maximisers.limit_positions
        ]
        divergent_row_mask = np.zeros(row_function.row_count, bool)
        if row_function.predictors:
            loadings = separation.compute_null_loadings(row_function, maximisers.null_basis)
            predictor_count = loadings.shape[1]
            member_indices = np.resize(member_indices, row_function.row_count)
            status = self._state.solution.status[member_indices]
            divergent_row_mask = loadings.any((1, 2))
            divergent_row_mask &= np.isin(status, (Status.SEPARATED, Status.BOUNDARY))
            predictor_values = limit_inners[0][:, :predictor_count].copy()
            limits = np.where(loadings.any(2), np.nan, predictor_values)
            for member_index in np.unique(member_indices[divergent_row_mask]):
                row_mask = divergent_row_mask & (member_indices == member_index)
                limits[row_mask] = self._compute_predictor_limits(
                    row_function, member_index, predictor_values[row_mask], loadings[row_mask]
                )
            for inner in limit_inners:
                np.copyto(inner[:, :predictor_count], limits, where=limits != predictor_values)
        limit_values = [
            row_function.compute_values(inner).reshape(values.shape) for inner in limit_inners
        ]
        return OutputLimits(
            function_limits.compute_common_limit(maximisers, values, limit_values, evaluate_values),
            conclusive_mask=divergent_row_mask[:, None],
        )

    def _compute_predictor_limits(
        self, row_function: RowFunction, member_index: int, predictor_values: Array, loadings: Array
    ) -> Array:
        """Return the limits of `predictor_values`, (rows, predictors), for rows of one member."""
        if member_index not in self._rays_by_member and self._maximiser_set is not None:
            self._rays_by_member[member_index] = separation.compute_separation_rays(
                self._state, member_index, self._maximiser_set.null_basis[member_index]
            )
        rays = self._rays_by_member[member_index]
        limits = []
        predictors = row_function.predictors
        for predictor, inner_slice in zip(predictors, row_function.predictor_slices, strict=True):
            arguments = rays, predictor_values[:, inner_slice], loadings[:, inner_slice]
            if predictor.has_contrasts and row_function.function is not None:
                limits.append(separation.compute_class_logit_limits(*arguments))
            else:
                limits.append(separation.compute_predictor_limits(*arguments))
        return np.hstack(limits)

    def _compute_block_values(self, row_function: RowFunction, member_indices: Array) -> Array:
        inner = row_function.compute_inner_coordinates(self._position[member_indices])
        values = row_function.compute_values(inner)
        irregular_mask = np.zeros((1, row_function.layout.size), bool)
        return self._resolve_outputs(row_function, member_indices, values, irregular_mask)[0]

    def _compute_block_values_and_se(
        self,
        row_function: RowFunction,
        member_indices: Array,
        covariance_factor: Array,
        irregular_mask: Array,
    ) -> Array:
        position = self._position[member_indices]
        inner = row_function.compute_inner_coordinates(position)
        values, jacobian = row_function.compute_values_and_jacobian(inner)
        values, no_se_mask = self._resolve_outputs(
            row_function, member_indices, values, irregular_mask
        )
        se = row_function.compute_standard_errors(jacobian, position, covariance_factor)
        return np.stack([values, np.where(no_se_mask, np.nan, se)[:, 0]])

    def _compute_block_wald_limits(
        self,
        row_function: RowFunction,
        member_indices: Array,
        covariance_factor: Array,
        irregular_mask: Array,
        z: float,
    ) -> Array:
        position = self._position[member_indices]
        inner = row_function.compute_inner_coordinates(position)
        values, no_se_mask = self._resolve_outputs(
            row_function, member_indices, row_function.compute_values(inner), irregular_mask
        )
        flat_values = values.reshape(no_se_mask.shape)
        compute_shift = _create_shift_function(row_function, position, inner, covariance_factor)
        limits = np.stack([flat_values, flat_values])
        for index in range(flat_values.shape[1]):
            for signed_z in (-z, z):
                shift = compute_shift(index, signed_z)
                shifted_values = _evaluate_within_domain(
                    row_function, inner, shift, index, ~no_se_mask[:, index]
                )
                np.minimum(limits[0, :, index], shifted_values, out=limits[0, :, index])
                np.maximum(limits[1, :, index], shifted_values, out=limits[1, :, index])
        limits[:, no_se_mask] = np.nan
        return limits.reshape(2, *values.shape)


def _create_shift_function(
    row_function: RowFunction, position: Array, inner: Array, covariance_factor: Array
) -> Callable[[int, float], Array]:
    """Return a function from an output index and a z-score to the change in `inner`."""
    layout = row_function.layout
    # A constrained coefficient moves on its unconstrained scale, so it stays in its range.
    coefficient_mask = layout.build_predictor_mask(row_function.predictors)
    has_constrained_coefficient = (coefficient_mask & layout.link_scale_mask).any()
    if has_constrained_coefficient:
        steps = _compute_steepest_steps(
            row_function.compute_position_jacobian(position),
            covariance_factor @ covariance_factor.mT,
        )
    elif inner.shape[1] > 1:
        steps = _compute_steepest_steps(
            row_function.compute_inner_jacobian(inner),
            row_function.compute_inner_covariance(position, covariance_factor),
        )
    else:
        steps = row_function.compute_inner_covariance(position, covariance_factor) ** 0.5
    steps[~np.isfinite(steps)] = 0

    def compute_shift(output_index: int, z: float) -> Array:
        step = z * steps[:, output_index % steps.shape[1]]
        if has_constrained_coefficient:
            return row_function.compute_inner_coordinates(position + step) - inner
        return step

    return compute_shift


def _compute_steepest_steps(jacobian: Array, covariance: Array) -> Array:
    """Return, for each row and output, the step of one standard error that increases it most."""
    directions = jacobian @ covariance
    return directions / np.sqrt(np.vecdot(directions, jacobian))[..., None]


def _evaluate_within_domain(
    row_function: RowFunction, inner: Array, shift: Array, output_index: int, row_mask: Array
) -> Array:
    """Evaluate one output at `inner + shift`.

    Where that is NaN for a row in `row_mask`, bisect `shift` to the boundary of the domain.
    """

    def evaluate_shifted(step_fractions: Array | None = None) -> Array:
        step = shift if step_fractions is None else step_fractions[:, None] * shift
        values = row_function.compute_values(inner + step)
        return values.reshape(row_function.row_count, math.prod(values.shape[1:]))[:, output_index]

    values = evaluate_shifted()
    outside_mask = np.isnan(values) & row_mask
    if not outside_mask.any():
        return values
    step_fractions = 1.0 * ~outside_mask
    for increment in 0.5 ** np.arange(1, _BISECTION_COUNT):
        trial_fractions = step_fractions + increment
        accepted_mask = outside_mask & ~np.isnan(evaluate_shifted(trial_fractions))
        step_fractions = np.where(accepted_mask, trial_fractions, step_fractions)
    return evaluate_shifted(step_fractions)
