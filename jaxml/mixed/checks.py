"""Checks for options that random effects do not support, and for unidentifiable variances."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset
from jaxml.estimation.options import FitOptions
from jaxml.mixed.marginal.initial_values import compute_term_whitening
from jaxml.mixed.marginal.refinement import CANDIDATE_NODE_COUNTS
from jaxml.mixed.marginal.space import LevelIndexMap
from jaxml.mixed.terms import (
    MAX_DIAGNOSED_EFFECTS,
    GroupData,
    RandomTerm,
    get_random_terms,
    list_shift_targets,
)
from jaxml.models.families.binomial import binomial
from jaxml.models.families.gaussian import gaussian
from jaxml.models.families.lognormal import lognormal
from jaxml.models.model import Model
from jaxml.penalties.firth import Firth
from jaxml.runtime.arrays import Array, is_sparse

MAX_NODES_PER_EFFECT = CANDIDATE_NODE_COUNTS[-1]

_COLLINEARITY_TOLERANCE = 1e-11

_EXTRA_PROBE_COUNT = 3
_CONFOUNDING_TOLERANCE = 1e-13


def check_random_terms(
    model: Model, groups: Sequence[GroupData], dataset: Dataset, options: FitOptions, is_reml: bool
) -> None:
    """Raise `ValueError` if the design cannot identify a parameter of the model's random terms."""
    for term, group in zip(get_random_terms(model), groups, strict=True):
        _check_term(model, term, group, dataset, options, is_reml)
    if options.get("prior") is not None:
        return
    fixed_values = model.structure.flatten_tree(options.get("fixed"))
    active_rows = slice(None) if dataset.weights is None else np.flatnonzero(dataset.weights)
    estimated_terms = [
        (term, group.take_rows(active_rows))
        for term, group in zip(get_random_terms(model), groups, strict=True)
        if all(fixed_values.get(name) is None for name in term.build_parameters())
    ]
    effect_count = sum(len(term.sd_names) for term, _ in estimated_terms)
    if effect_count > 1 and (names := _find_confounded_parameters(estimated_terms)):
        raise ValueError(
            f"the design cannot tell {', '.join(names)} apart. That happens if two terms have the "
            "same groups, or if a factor with random effects never varies within a group; remove "
            "one, or set it with fixed="
        )


def suggest_simpler_term(term: RandomTerm) -> str:
    """Return advice on replacing `term` by a term with fewer covariance parameters."""
    return (
        f"Write (x || {term.group_name}) for uncorrelated effects, or (1 | {term.group_name}/x) "
        "for one variance over the levels of a factor x"
    )


def _find_confounded_parameters(terms: Sequence[tuple[RandomTerm, GroupData]]) -> list[str]:
    """Return the parameters that can change jointly without changing the covariance of the rows.

    That covariance is linear in the variances and covariances of the effects, with one (rows, rows)
    matrix for each. Every matrix is represented by its bilinear forms in a few random probe
    vectors, and a linear dependence among them is a confounding.
    """
    targets = list_shift_targets([term for term, _ in terms])
    row_count = len(terms[0][1].codes)
    seeds = range(_EXTRA_PROBE_COUNT + sum(len(term.effect_labels) for term, _ in terms))
    names = []
    forms = []
    for term, (_, codes, design) in terms:
        levels = LevelIndexMap.create_renumbered(codes)
        target_indices = list(map(targets.index, term.targets))
        probes = (
            np.random.default_rng(seed).random((len(targets), row_count)) - 0.5 for seed in seeds
        )
        # In an orthonormal basis, a covariate's origin cannot make two matrices nearly dependent.
        basis = design @ compute_term_whitening(term, design)
        level_sums = np.stack(
            [levels.sum_by_level(probe[target_indices] * basis.T) for probe in probes], 1
        )
        for first, second in zip(*np.tril_indices(len(target_indices)), strict=True):
            form = level_sums[first] @ level_sums[second].T
            names.append(term.sd_names[first] if first == second else term.correlation_name)
            forms.append((form + form.T).ravel() / (np.linalg.norm(form) or 1))
    _, singular_values, right_vectors = np.linalg.svd(np.linalg.qr(np.transpose(forms), "r"))
    null_basis = right_vectors[np.count_nonzero(singular_values > _CONFOUNDING_TOLERANCE) :]
    confounded_mask = (np.abs(null_basis) > 1e-6).any(0)
    return list(dict.fromkeys(itertools.compress(names, confounded_mask)))


def _check_term(
    model: Model,
    term: RandomTerm,
    group: GroupData,
    dataset: Dataset,
    options: FitOptions,
    is_reml: bool,
) -> None:
    """Raise `ValueError` if the design cannot identify the parameters of `term` taken alone."""
    weights = np.ones(len(group.codes)) if dataset.weights is None else np.asarray(dataset.weights)
    active_row_indices = np.flatnonzero(weights)
    levels = LevelIndexMap.create_renumbered(group.codes[active_row_indices])
    design = group.design[active_row_indices]
    fixed_values = model.structure.flatten_tree(options.get("fixed"))
    if levels.level_count < 2:
        raise ValueError(
            f"{term.group_name} has only one level; a random term needs at least 2 levels"
        )
    if len(set(term.targets)) == 1 and _is_collinear(design):
        raise ValueError(
            f"the random effects of {', '.join(term.effect_labels)} by {term.group_name} are not "
            "identifiable, because their columns are collinear or zero; remove one, or centre it"
        )
    if options.get("prior") is not None or any(
        fixed_values.get(name) is not None for name in term.build_parameters()
    ):
        return
    effect_count = len(term.effect_labels)
    parameter_count = len(term.sd_names) + len(term.correlation_labels)
    if effect_count > MAX_DIAGNOSED_EFFECTS and parameter_count > 2 * levels.level_count:
        raise ValueError(
            f"the covariance of {effect_count} effects has {parameter_count} parameters, and "
            f"{term.group_name} has only {levels.level_count} levels to estimate them from. "
            f"{suggest_simpler_term(term)}"
        )
    if (
        _has_estimated_sigma(model, term, dataset, fixed_values)
        and weights.max() <= 1
        and _is_confounded_with_noise(design, levels)
    ):
        has_one_row_per_level = levels.level_count == len(active_row_indices)
        row_description = "one row" if has_one_row_per_level else "no more rows than effects"
        raise ValueError(
            f"{term.group_name} has {row_description} for each level, so its effects are "
            "confounded with the residual sigma; remove some effects, or set sigma with fixed="
        )
    has_constant_column = (design == design[0]).all(0).any()
    if has_constant_column and _is_separated_by_level(model, dataset, active_row_indices, levels):
        raise ValueError(
            f"the response never varies within a level of {term.group_name}, so the estimate of "
            "its variance is unbounded; remove the term, or use fixed= or prior="
        )
    if is_reml and (
        labels := _find_absorbed_effects(model, term, dataset, active_row_indices, design, levels)
    ):
        raise ValueError(
            f"the fixed effects already include a separate {labels[0]} for each level of "
            f"{term.group_name}, so REML has nothing left to estimate its variance from; remove "
            "either the fixed or the random effect"
        )


def _is_collinear(design: Array) -> bool:
    column_norms = np.linalg.norm(design, axis=0)
    normalised = design / np.where(column_norms, column_norms, 1)
    return bool(np.linalg.matrix_rank(normalised, _COLLINEARITY_TOLERANCE) < len(column_norms))


def _is_confounded_with_noise(design: Array, levels: LevelIndexMap) -> bool:
    """Return whether some covariance of the effects makes the rows i.i.d., like residual noise."""
    row_counts = np.bincount(levels.codes)
    if row_counts.max() > design.shape[1]:
        return False
    if row_counts.max() == 1 and (design == design[0]).all(0).any():
        return True
    # In the coordinates that make the rows of the largest level orthonormal, the rows of every
    # level must be orthonormal too. Test that they preserve the norm of a random vector.
    whitened = design @ np.linalg.pinv(design[levels.codes == row_counts.argmax()])
    probe = np.random.default_rng(0).uniform(1, 2, len(design))
    return np.allclose(
        (levels.sum_by_level(whitened.T * probe) ** 2).sum(0), levels.sum_by_level(probe**2)
    )


def _is_separated_by_level(
    model: Model, dataset: Dataset, active_row_indices: Array, levels: LevelIndexMap
) -> bool:
    """Return whether a categorical response varies between levels, but never within one.

    For a binomial response, each level must have only failures or only successes.
    """
    y = np.asarray(dataset.columns[model.response])[active_row_indices]
    if _get_base_family(model) is binomial:
        trials = np.asarray(dataset.columns[model.response + 1])[active_row_indices]
        y = np.where(y == 0, 0, np.where(y == trials, 1, np.nan))
    elif model.columns[model.response].kind not in (Kind.BINARY, Kind.CLASS):
        return False
    return bool(
        y.min() < y.max() and (levels.broadcast_to_units(levels.take_first_by_level(y)) == y).all()
    )


def _find_absorbed_effects(
    model: Model,
    term: RandomTerm,
    dataset: Dataset,
    active_row_indices: Array,
    design: Array,
    levels: LevelIndexMap,
) -> list[str]:
    """Return the labels of the effects in the span of the fixed effects that REML integrates out.

    `design` and `levels` describe `term` in the rows `active_row_indices`.
    """
    predictor = model.predictors[0]
    X = dataset.columns[predictor.design_index]
    if levels.level_count > X.shape[1] + 1:
        return []
    X = (X.toarray() if is_sparse(X) else np.asarray(X))[active_row_indices]
    X = np.column_stack([X, np.full(len(X), bool(predictor.intercept_name))])
    X = X / np.linalg.norm(X, axis=0).clip(np.finfo(float).tiny)
    probe_effects = np.random.default_rng(0).normal(size=levels.level_count)
    shifts = design * levels.broadcast_to_units(probe_effects)[:, None]
    residual_norms = np.linalg.norm(shifts - X @ np.linalg.lstsq(X, shifts)[0], axis=0)
    relative_residuals = residual_norms / np.linalg.norm(shifts, axis=0)
    return [
        label
        for label, target, relative_residual in zip(
            term.effect_labels, term.targets, relative_residuals, strict=True
        )
        if target in predictor.parameter_names and relative_residual < 1e-8
    ]


def _get_base_family(model: Model) -> Model:
    """Return the model that `model` derives from through combinators of a single model."""
    while model.origin and len(model.origin.base_models) == 1:
        model = model.origin.base_models[0]
    return model


def _has_estimated_sigma(
    model: Model, term: RandomTerm, dataset: Dataset, fixed_values: Mapping[str, Any]
) -> bool:
    """Return whether the response is normal about the target of `term`, with one unknown sigma."""
    if _get_base_family(model) not in (gaussian, lognormal) or any(
        "sigma" in target for target in term.targets
    ):
        return False
    # A sigma with an intercept-only formula is also a scalar.
    sigma_intercept_names = (
        predictor.intercept_name
        for predictor in model.predictors
        if "sigma" in predictor.coef_name
        and predictor.offset_index is None
        and not dataset.columns[predictor.design_index].shape[1]
    )
    return any(
        name is not None and name in model.params and fixed_values.get(name) is None
        for name in ("sigma", *sigma_intercept_names)
    )


def check_mixed_options(model: Model, options: FitOptions, node_count: Any, is_reml: bool) -> None:
    """Raise `ValueError` for unsupported options. `node_count` is the user's `quadrature=`."""
    is_valid_count = (
        isinstance(node_count, int | np.integer)
        and node_count is not True
        and 0 < node_count <= MAX_NODES_PER_EFFECT
    )
    if not (node_count is None or is_valid_count):
        raise ValueError(
            f"quadrature must be a count from 1 to {MAX_NODES_PER_EFFECT}, not {node_count!r}"
        )
    unsupported_options = {
        "optimizer=": options.get("optimizer") is not None,
        "firth()": isinstance(options.get("penalty"), Firth),
        "float32": np.dtype(options.get("dtype") or float) != np.float64,
    }
    for name, is_requested in unsupported_options.items():
        if is_requested:
            raise ValueError(f"{name} does not apply to a model with random effects")
    if not is_reml:
        return
    if not model.predictors:
        raise ValueError(
            f"reml integrates out a regression's coefficients, and {model.name} has none"
        )
    fixed_values = model.structure.flatten_tree(options.get("fixed"))
    if any(fixed_values.get(name) is not None for name in model.predictors[0].parameter_names):
        raise ValueError(
            "reml integrates out every coefficient, so fixed= cannot set one; pass a known "
            "coefficient as an offset"
        )
    if options.get("penalty") is not None or (node_count or 1) > 1:
        raise ValueError("reml=True supports neither penalty= nor quadrature= above 1")
