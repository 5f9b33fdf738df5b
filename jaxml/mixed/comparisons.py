"""Checks that two fits are comparable in their random terms and integration methods."""

from typing import NamedTuple

import numpy as np

from jaxml.inference.fit_state import FitState
from jaxml.mixed.effects import RandomEffects
from jaxml.mixed.marginal.space import LevelIndexMap
from jaxml.mixed.terms import GroupData, RandomTerm
from jaxml.runtime.arrays import Array, FloatArray, is_sparse

_COLUMN_RTOL = float(np.finfo(np.float32).eps)
"""The tolerance for equal design columns, relative to the largest magnitude in the column."""


class ComparedFit(NamedTuple):
    """One side of a comparison. `effects` is None for a fit without random effects."""

    state: FitState
    effects: RandomEffects | None

    @property
    def is_reml(self) -> bool:
        return self.effects.method.is_reml if self.effects else self.state.spec.is_restricted


def check_same_method(first: ComparedFit, second: ComparedFit) -> None:
    """Raise `ValueError` if the fits' integration methods make their likelihoods incomparable."""
    if first.is_reml != second.is_reml:
        raise ValueError(
            "a REML fit can be compared only with another REML fit; refit with reml=False"
        )
    if first.is_reml and not _has_same_fixed_effects(first, second):
        raise ValueError(
            "REML fits can be compared only if they have the same fixed effects; refit with "
            "reml=False, or use wald_test"
        )
    methods = [fit.effects.method for fit in (first, second) if fit.effects]
    has_inexact_laplace = any(
        method.rule.is_laplace and method.estimated_error != 0 for method in methods
    )
    if has_inexact_laplace and not all(method.rule.is_laplace for method in methods):
        raise ValueError(
            "one fit uses Laplace's approximation and the other quadrature, so their difference "
            "would include the approximation error; fit both with quadrature=1"
        )


def find_random_nesting_violation(restricted: ComparedFit, full: ComparedFit) -> str | None:
    """Return why the random terms of `restricted` are not nested in those of `full`, or None.

    Each term of `restricted` must be a special case of one term of `full`.
    """
    restricted_fixed_values = _get_fixed_values(restricted)
    full_fixed_values = _get_fixed_values(full)
    full_terms = _list_nonzero_terms(full)
    for term, group in _list_nonzero_terms(restricted):
        if not any(_is_nested_term(term, group, *full_term) for full_term in full_terms):
            return f"the full fit has no random term that includes {' with '.join(term.sd_names)}"
        for name in term.build_parameters().keys() & full_fixed_values.keys():
            restricted_value = restricted_fixed_values.get(name, np.nan)
            if not np.array_equal(restricted_value, full_fixed_values[name]):
                return f"the full fit holds {name} fixed, and the restricted one does not"
    return None


def _get_fixed_values(fit: ComparedFit) -> dict[str, Array]:
    """Return the values of the parameters whose entries are all fixed, by name."""
    layout = fit.state.spec.layout
    state = fit.state
    params = layout.unpack_params(state.solution.position[0])
    fixed_mask = np.ravel(state.fixed_mask)
    return {
        name: params[name]
        for name, slot in layout.slots.items()
        if fixed_mask[slot.unconstrained_slice].all()
    }


def _has_same_fixed_effects(first: ComparedFit, second: ComparedFit) -> bool:
    first_has_intercept, first_design, first_offset = _get_fixed_effect_data(first)
    second_has_intercept, second_design, second_offset = _get_fixed_effect_data(second)
    return (
        first_has_intercept == second_has_intercept
        and np.array_equal(first_offset, second_offset)
        and _has_same_columns(first_design, second_design)
    )


def _get_fixed_effect_data(fit: ComparedFit) -> tuple[bool, Array, Array]:
    """Return whether the first linear predictor has an intercept, its design and its offset."""
    predictor = fit.state.spec.model.predictors[0]
    columns = fit.state.partitions[0].dataset.columns
    offset = 0 if predictor.offset_index is None else columns[predictor.offset_index]
    return bool(predictor.intercept_name), columns[predictor.design_index], offset


def _has_same_columns(first_design: Array, second_design: Array) -> bool:
    """Return whether two dense or sparse designs are equal up to column order and `_COLUMN_RTOL`.

    This takes O(rows × columns) time if the order is the same, and O(rows × columns²) at worst,
    like the dense QR factorisation that each REML fit has already computed.
    """
    if first_design.shape != second_design.shape:
        return False
    unmatched_columns = _list_dense_columns(second_design)
    for column in _list_dense_columns(first_design):
        tolerance = _COLUMN_RTOL * np.abs(column).max()
        for index, candidate in enumerate(unmatched_columns):
            if np.abs(candidate - column).max() <= tolerance:
                del unmatched_columns[index]
                break
        else:
            return False
    return True


def _list_dense_columns(design: Array) -> list[FloatArray]:
    dense_design = design.toarray() if is_sparse(design) else np.asarray(design)
    return list(np.ascontiguousarray(dense_design.T, float))


def _list_nonzero_terms(fit: ComparedFit) -> list[tuple[RandomTerm, GroupData]]:
    """Return the terms, with their group data, whose standard deviations are not all fixed at 0."""
    effects = fit.effects
    layout = fit.state.spec.layout
    params = layout.unpack_params(fit.state.solution.position[0])
    pairs = zip(effects.terms, effects.groups, strict=True) if effects else ()
    return [
        (term, group) for term, group in pairs if any(params[name] != 0 for name in term.sd_names)
    ]


def _is_nested_term(
    term: RandomTerm, group: GroupData, full_term: RandomTerm, full_group: GroupData
) -> bool:
    """Return whether `full_term` has the same groups as `term`, and its design spans `term`'s."""
    levels = LevelIndexMap.create_renumbered(group.codes)
    full_levels = LevelIndexMap.create_renumbered(full_group.codes)
    if levels.level_count != full_levels.level_count or not levels.is_nested_in(full_levels):
        return False
    for target, column in zip(term.targets, group.design.T, strict=True):
        # Shifting an intercept is equivalent to shifting its linear predictor.
        aliases = {target, target.replace("intercept", "coef"), target.replace("coef", "intercept")}
        same_target_mask = [full_target in aliases for full_target in full_term.targets]
        basis = np.linalg.qr(full_group.design[:, same_target_mask])[0]
        if np.linalg.norm(column - basis @ (column @ basis)) > 1e-6 * np.linalg.norm(column):
            return False
    return True
