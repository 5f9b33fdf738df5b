"""A `Fit`'s average marginal effects, keyed by variable name."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxml.inference.effect_quantities import AverageMarginalEffects
from jaxml.inference.effects import EffectContrast, MemberEffects
from jaxml.inference.member_rows import MemberRows, iter_member_rows, read_member_rows
from jaxml.inference.row_derivatives import RowFunction
from jaxml.results.derived import Derived, build_derived
from jaxml.results.estimates import Estimates
from jaxml.results.prediction import resolve_inference_covariates
from jaxml.results.variables import EffectVariables, rescale_steps_by_member
from jaxml.runtime.arrays import Array, take_leaves

_FRAME_CONTRAST_CACHE_ELEMENT_COUNT = 1 << 25

type _VariableBuilder = Callable[[MemberRows], EffectVariables]


def compute_average_effects(
    fit: Estimates, overrides: Mapping[str, Any], named_data: dict[str, Any]
) -> Derived:
    """Implement `Fit.effects`.

    Args:
        fit: A single fit or a batch.
        overrides: The user's `at=`: the value that some variables take in every row.
        named_data: Keyword arguments as for `Fit.predict`, such as `random=` for a mixed model.
    """
    model = fit.model
    state = fit._state
    model.get_prediction_function("mean")  # Raises if the model has no mean.
    state.check_has_hessian("a standard error")
    state.check_has_data()
    if fit._is_batched:
        member_mask = state.has_maximum_mask
        variables, build_variables = _prepare_batch_variables(fit, overrides)
    else:
        member_mask = np.ones(1, bool)
        variables, build_variables = _prepare_single_variables(fit, overrides, named_data)

    def build_effects(rows: MemberRows) -> MemberEffects:
        rows = rows.drop_missing_rows(model, model.covariate_indices)
        covariates, contrast_factories = build_variables(rows)
        return MemberEffects(state, rows, covariates, list(contrast_factories.values()))

    names = list(variables.contrast_factories)
    effect_shape = len(names), *_infer_mean_shape(fit, variables.covariates)
    covariance_factor = fit._inference_solution.covariance_factor
    effects = AverageMarginalEffects(
        state, covariance_factor, member_mask, effect_shape, build_effects
    )

    def unflatten_effects(flat_effects: Array) -> dict[str, Any]:
        values = flat_effects.reshape(len(member_mask), *effect_shape)
        return {
            name: fit._squeeze_member_axis(values[:, index]) for index, name in enumerate(names)
        }

    return build_derived(fit, effects, unflatten_effects)


def _prepare_single_variables(
    fit: Estimates, overrides: Mapping[str, Any], named_data: dict[str, Any]
) -> tuple[EffectVariables, _VariableBuilder]:
    """Return the variables of a single fit, and a builder that returns them again."""
    model = fit.model
    all_rows = read_member_rows(fit._state.partitions[0], np.zeros(1, int))
    rows = all_rows.drop_missing_rows(model, model.covariate_indices)
    if named_data:
        covariates = resolve_inference_covariates(fit, (), named_data)
        covariates = covariates if rows is all_rows else take_leaves(covariates, rows.row_indices)
    else:
        covariates = rows.get_covariates(model)
    has_all_frame_rows = rows is all_rows and rows.source_row_indices is None
    row_indices = None if has_all_frame_rows else _get_frame_row_indices(rows)
    variables = fit._encoder.build_effect_variables(covariates, overrides, row_indices)
    return variables, lambda _: variables


def _prepare_batch_variables(
    fit: Estimates, overrides: Mapping[str, Any]
) -> tuple[EffectVariables, _VariableBuilder]:
    """Return variables that have every key, and a builder of those of a chunk of members."""
    model = fit.model
    encoder = fit._encoder
    predictors, _ = model.get_covariate_call_options()
    design_indices = {predictor.design_index for predictor in predictors}
    # `Derived.confint` builds the variables again, after the user may have modified `at=`.
    overrides = dict(overrides) if isinstance(overrides, Mapping) else overrides

    def build_array_variables(rows: MemberRows) -> EffectVariables:
        return encoder.build_effect_variables(rows.get_covariates(model), overrides, None)

    build_pooled_variables: _VariableBuilder = build_array_variables
    if encoder.get_source_row_indices(None) is None:
        first_rows = read_member_rows(fit._state.partitions[0], np.zeros(1, int))
        with np.errstate(invalid="ignore"):  # The first member's data may be invalid.
            variables = build_array_variables(first_rows)
    else:
        frame_variables = _build_frame_variables(fit, overrides, design_indices)
        variables = frame_variables.variables
        build_pooled_variables = frame_variables.select_rows

    def build_variables(rows: MemberRows) -> EffectVariables:
        covariates, factories = build_pooled_variables(rows)

        def build_contrast(name: str) -> EffectContrast:
            return rescale_steps_by_member(
                factories[name](),
                covariates,
                rows.get_covariates(model),
                design_indices,
                rows.segments,
            )

        return EffectVariables(
            covariates, {name: functools.partial(build_contrast, name) for name in factories}
        )

    return variables, build_variables


@dataclasses.dataclass
class _FrameVariables:
    """The variables of a formula in the rows of all members, which thus share their keys.

    Attributes:
        row_indices: The increasing index among the fitted rows of each row of `variables`.
        design_indices: The covariates that the formula builds. The others may differ by member.
    """

    fit: Estimates
    variables: EffectVariables
    row_indices: Array
    design_indices: set[int]
    _cached_contrasts: dict[str, EffectContrast] = dataclasses.field(default_factory=dict)
    _cached_element_count: int = 0

    def select_rows(self, rows: MemberRows) -> EffectVariables:
        indices = np.searchsorted(self.row_indices, _get_frame_row_indices(rows))
        covariates = rows.get_covariates(self.fit.model)
        for design_index in self.design_indices:
            covariates[design_index] = self.variables.covariates[design_index][indices]
        factories: dict[str, Callable[[], EffectContrast]] = {
            name: functools.partial(self._select_contrast_rows, name, indices)
            for name in self.variables.contrast_factories
        }
        return EffectVariables(covariates, factories)

    def _select_contrast_rows(self, name: str, indices: Array) -> EffectContrast:
        if name in self._cached_contrasts:
            return self._cached_contrasts[name].select_rows(indices)
        contrast = self.variables.contrast_factories[name]()
        element_count = self._cached_element_count + sum(map(np.size, jax.tree.leaves(contrast)))
        if element_count <= _FRAME_CONTRAST_CACHE_ELEMENT_COUNT:
            self._cached_contrasts[name] = contrast
            self._cached_element_count = element_count
        return contrast.select_rows(indices)


def _build_frame_variables(
    fit: Estimates, overrides: Mapping[str, Any], design_indices: set[int]
) -> _FrameVariables:
    """Gather the rows of all groups, or without groups those that all members share."""
    state = fit._state
    if state.partitions[0].source_row_indices is None:
        chunks = [read_member_rows(state.partitions[0], np.zeros(1, int))]
    else:
        chunks = list(iter_member_rows(state, np.ones(len(state.loglik), bool)))
    row_indices = np.concatenate(list(map(_get_frame_row_indices, chunks)))
    order = np.argsort(row_indices)
    chunk_covariates = [rows.get_covariates(fit.model) for rows in chunks]
    covariates = [np.concatenate(arrays)[order] for arrays in zip(*chunk_covariates, strict=True)]
    variables = fit._encoder.build_effect_variables(covariates, overrides, row_indices[order])
    return _FrameVariables(fit, variables, row_indices[order], design_indices)


def _get_frame_row_indices(rows: MemberRows) -> Array:
    return rows.row_indices if rows.source_row_indices is None else rows.source_row_indices


def _infer_mean_shape(fit: Estimates, covariates: Sequence[Array]) -> tuple[int, ...]:
    """Return the shape of one row's mean."""
    model = fit.model
    predictors, is_builtin = model.get_covariate_call_options()
    row_function = RowFunction(
        function=model.get_prediction_function("mean"),
        predictors=predictors,
        layout=fit._state.spec.layout,
        is_builtin=is_builtin,
        columns=[array[:1] for array in covariates],
        row_count=1,
    )
    with np.errstate(all="ignore"):
        inner = row_function.compute_inner_coordinates(np.zeros((1, row_function.layout.size)))
    return row_function.compute_values_and_jacobian(inner)[0].shape[1:]
