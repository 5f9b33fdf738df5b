"""Type II tests: each regression term, adjusted for all the terms that do not contain it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxml.data import checks
from jaxml.diagnosis.refit import select_best_position
from jaxml.hypotheses import chi_squared, comparability, pvalues
from jaxml.hypotheses.validity import MemberValidity
from jaxml.hypotheses.wald import compute_wald_statistics
from jaxml.inference import constrained_scale, identification, separation
from jaxml.inference.fit_state import FitState
from jaxml.maximisation.maximise import maximise_likelihood
from jaxml.parameters.layout import Layout
from jaxml.problems.problem import Problem
from jaxml.problems.solution import Solution
from jaxml.results.encoder import RegressionTerm
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import Array
from jaxml.solvers import linalg
from jaxml.solvers.loop import SolverOptions
from jaxml.status import Status, is_maximum_confirmed, warn_about_fit

if TYPE_CHECKING:
    from pandas import DataFrame

_NEGATIVE_STATISTIC_TOLERANCE = 1e-3
"""How far below zero a statistic may be when both suprema are approached but not attained."""

_MAX_REFIT_ELEMENT_COUNT = 1 << 23
"""The size of the covariance factors of one call of the solver, unless one member needs more."""


def term_tests(fit: Fit) -> "DataFrame":
    """Test each term of a regression against zero.

    The tests are of type II: a main effect is tested without the interactions that contain it. They
    are likelihood-ratio tests, or Wald tests if `fit` has robust standard errors or was made by
    REML.

    Args:
        fit: A single fit or a batch of a regression. In a fit to arrays, each column is a term.

    Returns:
        A frame indexed by `term`, with the columns `statistic`, `df` and `pvalue`. A test is NaN if
        its `df` is 0, as for an aliased column, or with a `FitWarning` if it cannot be computed.
        For a batch it has those rows for each member, indexed by `member` or `group`, and `term`. A
        member without a maximum has `df` 0.

    Raises:
        ValueError: If `fit` has a penalty, has no terms, has a constrained coefficient, or is a
            single fit without a maximum.
        ModuleNotFoundError: If pandas is not installed.
    """
    pandas = checks.import_optional_dependency("pandas", "formula")
    terms = fit._encoder.get_regression_terms()
    validity = MemberValidity.from_fit(fit)
    comparability.check_unpenalised(fit)
    comparability.reject_members_without_maximum(fit, validity)
    if not terms:
        raise ValueError(f"{fit.model.name} has no terms to test")
    layout = fit._encoder.layout
    if (layout.build_predictor_mask(fit.model.predictors) & layout.link_scale_mask).any():
        raise ValueError("a constrained coefficient cannot be fixed at zero; use wald_test")
    masks = np.concatenate(
        [_build_dropped_masks(layout, term, terms.values()) for term in terms.values()]
    )
    masks &= ~fit._state.fixed_mask
    # Each term compares two submodels. Evaluate each distinct submodel once, against the full fit.
    _, unique_indices, inverse_indices = np.unique(
        [mask.tobytes() for mask in masks], return_index=True, return_inverse=True
    )
    dropped_masks = masks[unique_indices]
    if fit._robust_covariance_factor is None and not fit._integrates_coefficients:
        statistic, df = _compute_likelihood_ratios(fit, dropped_masks, validity.mask)
    else:
        statistic, df = _compute_wald_statistics(fit, dropped_masks)
    adjusted_indices, reduced_indices = inverse_indices.reshape(-1, 2).T
    statistic = statistic[:, reduced_indices] - statistic[:, adjusted_indices]
    df = (df[:, reduced_indices] - df[:, adjusted_indices]) * validity.mask[:, None]
    computed_mask = statistic >= -_NEGATIVE_STATISTIC_TOLERANCE
    if not computed_mask[validity.mask].all():
        warn_about_fit(
            "some tests are NaN: a refit failed or found a higher maximum, or the term's "
            "coefficients have no joint covariance"
        )
    statistic = np.where(computed_mask & (df > 0), np.maximum(statistic, 0), np.nan)
    pvalue = np.exp(pvalues.compute_log_pvalues(statistic, df))
    index = pandas.Index(list(terms), name="term")
    if fit._is_batched:
        member_index = chi_squared.build_member_index(fit.groups, len(df))
        term_codes = np.broadcast_to(np.arange(len(terms)), df.shape)
        index = chi_squared.build_nested_index(member_index, index, term_codes)
    columns = {"statistic": statistic.ravel(), "df": df.ravel(), "pvalue": pvalue.ravel()}
    return pandas.DataFrame(columns, index, copy=False)


def _build_dropped_masks(
    layout: Layout, term: RegressionTerm, terms: Iterable[RegressionTerm]
) -> Array:
    """Return the coordinates that two submodels fix at zero, with shape (2, coordinates).

    The first submodel drops the `terms` that contain `term`. The second drops `term` too.
    """
    coef_indices = layout.get_parameter_indices(term.coef_name)
    masks = np.zeros((2, layout.size), bool)
    for other_term in terms:
        if other_term.coef_name == term.coef_name and term.factors < other_term.factors:
            masks[:, coef_indices[other_term.column_indices]] = True
    masks[1, coef_indices[term.column_indices]] = True
    return masks


def _compute_likelihood_ratios(
    fit: Fit, dropped_masks: Array, member_mask: Array
) -> tuple[Array, Array]:
    """Return the statistic and the loss of rank from fixing each of `dropped_masks` at zero.

    Both have shape (members, submodels), and are 0 for the members outside `member_mask`.
    """
    state = fit._state
    statistic = np.zeros((len(member_mask), len(dropped_masks)))
    df = np.zeros(statistic.shape, int)
    submodel_indices = np.flatnonzero(dropped_masks.any(1))
    if not len(submodel_indices):
        return statistic, df
    dropped_masks = dropped_masks[submodel_indices]
    free_counts = np.count_nonzero(~(dropped_masks | state.fixed_mask), axis=1)
    full_ranks = np.broadcast_to(fit.n_params, member_mask.shape)
    covariance_factor, _ = identification.mask_covariance_factor(
        state, state.solution.covariance_factor
    )
    chunk_size = max(1, _MAX_REFIT_ELEMENT_COUNT // (dropped_masks.size * dropped_masks.shape[1]))
    for partition, problem in state.iter_problems():
        tested_indices = np.flatnonzero(member_mask[partition.member_indices])
        for start_index in range(0, len(tested_indices), chunk_size):
            local_indices = tested_indices[start_index : start_index + chunk_size]
            member_indices = partition.member_indices[local_indices]
            refit_indices = np.tile(local_indices, len(dropped_masks))
            candidates = _build_initial_positions(
                state, member_indices, covariance_factor[member_indices], dropped_masks
            )
            fixed_masks = (dropped_masks | state.fixed_mask).repeat(len(local_indices), 0)
            solution = _refit_members(problem, refit_indices, candidates, fixed_masks)
            flat_counts = separation.count_flat_directions(
                state, partition.dataset, refit_indices, solution, np.arange(len(refit_indices))
            )
            shape = len(dropped_masks), len(local_indices)
            losses = np.where(is_maximum_confirmed(solution.status), solution.loss, np.nan)
            ranks = free_counts[:, None] - flat_counts.reshape(shape)
            entries = member_indices, submodel_indices[:, None]
            statistic[entries] = 2 * (losses.reshape(shape) - state.solution.loss[member_indices])
            df[entries] = full_ranks[member_indices] - ranks
    return statistic, df


def _refit_members(
    problem: Problem, local_indices: Array, candidates: Sequence[Array], fixed_masks: Array
) -> Solution:
    initial_positions = select_best_position(problem, local_indices, candidates).position
    options = SolverOptions(initial_positions, fixed_masks)
    return maximise_likelihood(problem, local_indices, options)


def _build_initial_positions(
    state: FitState, member_indices: Array, covariance_factor: Array, dropped_masks: Array
) -> Sequence[Array]:
    """Return candidate starts, each with shape (submodels * members, coordinates).

    The first is the fit's initial position. For a member that converged, the second is the
    constrained maximum of the quadratic approximation to its log-likelihood.
    """
    solution = state.solution
    initial_position = solution.initial_position[member_indices]
    candidates = [np.where(dropped_masks[:, None], 0, initial_position)]
    indices = np.flatnonzero(solution.status[member_indices] == Status.CONVERGED)
    if len(indices) and covariance_factor.shape[-1]:
        position = solution.position[member_indices[indices]]
        projections = candidates[0].copy()
        for projection, mask in zip(projections, dropped_masks, strict=True):
            projection[indices] = _project_onto_null(position, covariance_factor[indices], mask)
        candidates.append(projections)
    return [candidate.reshape(-1, dropped_masks.shape[1]) for candidate in candidates]


def _project_onto_null(position: Array, covariance_factor: Array, dropped_mask: Array) -> Array:
    """Return the nearest position, in standard errors, whose dropped coordinates are 0."""
    cross_covariance = covariance_factor @ covariance_factor[:, dropped_mask].mT
    with np.errstate(all="ignore"):
        factor, _ = linalg.factorise_inverse(cross_covariance[:, dropped_mask], False)
        multipliers = np.matvec(factor, np.vecmat(position[:, dropped_mask], factor))
        return np.where(dropped_mask, 0, position - np.matvec(cross_covariance, multipliers))


def _compute_wald_statistics(fit: Fit, dropped_masks: Array) -> tuple[Array, Array]:
    """Return the Wald statistic and the `df` of each of `dropped_masks` being zero.

    Both have shape (members, submodels).
    """
    estimates = fit._flat_params
    covariance_factor = fit._compute_covariance_factor()
    statistic = np.zeros((len(estimates), len(dropped_masks)))
    for index in np.flatnonzero(dropped_masks.any(1)):
        mask = constrained_scale.find_dependent_entries(fit._encoder.layout, dropped_masks[index])
        statistic[:, index] = compute_wald_statistics(
            estimates[:, mask], covariance_factor[:, mask], fit._is_batched
        )
    return statistic, np.broadcast_to(dropped_masks.sum(1), statistic.shape)
