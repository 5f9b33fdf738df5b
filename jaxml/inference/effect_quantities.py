"""Average marginal effects as a `DerivedQuantity`, with standard errors and intervals."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxml.inference import function_limits, identification
from jaxml.inference.effects import MemberEffects
from jaxml.inference.fit_state import FitState
from jaxml.inference.function_limits import OutputLimits
from jaxml.inference.identification import MaximiserSet
from jaxml.inference.member_rows import MemberRows, iter_member_rows, read_member_rows
from jaxml.inference.predictions import PredictionEvaluator
from jaxml.inference.quantity import DerivedQuantity
from jaxml.runtime.arrays import Array


class AverageMarginalEffects(DerivedQuantity):
    """One output for each member, contrast and entry of the mean, with entries varying fastest.

    Args:
        state: The fit.
        covariance_factor: That of the position, for each member.
        member_mask: The members to evaluate. The outputs of the others are NaN.
        effect_shape: The number of contrasts, followed by the shape of one row's mean.
        build_effects: Binds the contrasts to the rows of a chunk of members.
    """

    def __init__(
        self,
        state: FitState,
        covariance_factor: Array,
        member_mask: Array,
        effect_shape: tuple[int, ...],
        build_effects: Callable[[MemberRows], MemberEffects],
    ) -> None:
        self._state = state
        self._member_mask = member_mask
        self._build_effects = build_effects
        self._last_effects: MemberEffects | None = None
        self._contrast_indices = range(effect_shape[0])
        self._entry_count = math.prod(effect_shape[1:])
        self._output_count = math.prod(effect_shape)
        factor, irregular_mask = identification.mask_covariance_factor(state, covariance_factor)
        self._parameter_covariance_factor = factor
        estimates = np.full((len(member_mask), self._output_count), np.nan)
        self._effect_covariance_factor = np.full((*estimates.shape, factor.shape[2] or 1), np.nan)
        evaluator = PredictionEvaluator.create_for_kind(state, "mean")
        with np.errstate(all="ignore"):
            for effects in self._iter_chunks():
                indices = effects.member_indices
                estimates[indices], self._effect_covariance_factor[indices] = self._estimate_chunk(
                    effects, evaluator, irregular_mask[indices]
                )
        self.estimate = estimates.ravel()
        self.se = np.linalg.norm(self._effect_covariance_factor, axis=2).ravel()
        self.member_indices = np.arange(len(member_mask)).repeat(self._output_count)

    def compute_wald_limits(self, z: float) -> Array:
        """Return each effect with the parameters `z` standard errors along its steepest axis."""
        se = self.se.reshape(-1, self._output_count)
        estimates = np.where(np.isnan(se), np.nan, self.estimate.reshape(se.shape))
        limits = np.stack([estimates, estimates])
        with np.errstate(all="ignore"):
            for effects in self._iter_chunks():
                indices = effects.member_indices
                factor = self._parameter_covariance_factor[indices]
                for output_index in np.flatnonzero((se[indices] > 0).any(0)).tolist():
                    contrast_index, entry_index = divmod(output_index, self._entry_count)
                    directions = self._effect_covariance_factor[indices, output_index]
                    directions = np.nan_to_num(directions / se[indices, output_index, None])
                    steps = z * np.vecdot(factor, directions[:, None])
                    positions = effects.position + np.stack([-steps, steps])
                    values = effects.evaluate_values([contrast_index], positions)[..., entry_index]
                    values = np.vstack([values, estimates[indices, output_index]])
                    limits[:, indices, output_index] = values.min(0), values.max(0)
        return limits.reshape(2, -1)

    def evaluate_with_gradients(
        self, output_indices: Array, positions: Array
    ) -> tuple[Array, Array]:
        values = np.empty(len(output_indices))
        gradients = np.empty(positions.shape)
        for index in np.argsort(output_indices, kind="stable"):
            member_index, output_index = divmod(int(output_indices[index]), self._output_count)
            contrast_index, entry_index = divmod(output_index, self._entry_count)
            effects, jacobian = self._get_member_effects(member_index).evaluate_with_gradients(
                [contrast_index], positions[index, None]
            )
            values[index] = effects[0, entry_index]
            gradients[index] = jacobian[0, entry_index]
        return values, gradients

    def evaluate_all_outputs(self, positions: Array) -> Array:
        effects = self._get_member_effects(0)
        return effects.evaluate_values(self._contrast_indices, positions[:, None])[:, 0]

    def _iter_chunks(self) -> Iterator[MemberEffects]:
        """Yield the effects of each chunk. A single fit's contrasts are built only once."""
        if not self._member_mask.any():
            return
        if len(self._member_mask) == 1 and self._last_effects is not None:
            yield self._last_effects
            return
        for rows in iter_member_rows(self._state, self._member_mask):
            self._last_effects = self._build_effects(rows)
            yield self._last_effects

    def _get_member_effects(self, member_index: int) -> MemberEffects:
        effects = self._last_effects
        if effects is None or effects.member_indices.tolist() != [member_index]:
            partition, local_index = self._state.locate_member(member_index)
            effects = self._build_effects(read_member_rows(partition, np.array([local_index])))
            self._last_effects = effects
        return effects

    def _estimate_chunk(
        self, effects: MemberEffects, evaluator: PredictionEvaluator, irregular_mask: Array
    ) -> tuple[Array, Array]:
        """Return the estimates as (members, outputs), and a factor of their covariance."""
        evaluate = functools.partial(effects.evaluate_with_gradients, self._contrast_indices)
        values, gradient = evaluate(effects.position)

        def evaluate_limits(maximisers: MaximiserSet, varying_mask: Array) -> OutputLimits:
            limits = effects.evaluate_limits(evaluator, values, varying_mask, maximisers.null_basis)
            return OutputLimits(limits, conclusive_mask=varying_mask)

        estimates, no_se_mask = function_limits.resolve_outputs(
            evaluator.get_maximisers(effects.member_indices),
            values,
            gradient,
            irregular_mask,
            lambda position: evaluate(position)[1],
            evaluate_limits,
        )
        factor = gradient @ self._parameter_covariance_factor[effects.member_indices]
        if not factor.shape[2]:
            factor = np.zeros((*estimates.shape, 1))
        return estimates, np.where(no_se_mask[..., None], np.nan, factor)
