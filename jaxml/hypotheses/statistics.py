"""Likelihood-ratio, Wald and score tests, and information criteria across fits."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
import numpy as np

from jaxml.data import checks
from jaxml.data.containers import is_instance
from jaxml.hypotheses import chi_squared, comparability, nesting, null_identification
from jaxml.hypotheses.chi_squared import ChiSquared, build_chi_squared_result
from jaxml.hypotheses.validity import MemberValidity
from jaxml.hypotheses.wald import compute_wald_statistics
from jaxml.inference import regularity, score
from jaxml.parameters.labelled_values import align_parameters
from jaxml.results.fit import Fit
from jaxml.results.intervals import build_linearised_quantity
from jaxml.runtime.arrays import Array
from jaxml.status import Status

if TYPE_CHECKING:
    from pandas import DataFrame


def lr_test(restricted: Fit, full: Fit) -> ChiSquared:
    """Test a fit against another that contains it, by the likelihood ratio.

    If the restriction lies on the boundary of a parameter's range, the p-value is conservative. A
    prior counts as part of the likelihood, so both fits must have the same one. So does `firth()`,
    which gives the penalised likelihood-ratio test: `restricted` must then have the design of
    `full`, with the null values in `fixed=`.

    Args:
        restricted: The fit under the null hypothesis: a single fit or a batch.
        full: A fit to the same members and data, whose model has that of `restricted` as a special
            case.

    Returns:
        A `ChiSquared` whose `df` is the difference in `n_params`. A member of a batch is NaN if
        the test of that member alone would raise, as it does without a maximum or with `df` 0.

    Raises:
        ValueError: If a single fit has no maximum; if a fit has a penalty other than `firth()`,
            sampling weights or robust standard errors; if the fits differ in their members, data or
            prior, or are not nested; or if a parameter of `full` is not identified under the null,
            as those of an extra mixture component are not.

    Warns:
        FitWarning: If only some members are not nested, or not identified under the null.
    """
    fits = [restricted, full]
    validity = comparability.find_comparable_members(fits, allows_firth=True)
    if any(fit._robust_covariance_factor is not None for fit in fits):
        raise ValueError(
            "a likelihood-ratio test assumes that the model is correct, so it cannot use robust "
            "standard errors; use wald_test or score_test"
        )
    if restricted.has_prior or full.has_prior:
        comparability.check_same_prior(restricted, full, validity.mask)
    df = np.full(len(validity.mask), full.n_params - restricted.n_params)
    _reject_members_without_df(restricted, full, df, validity)
    validity.reject_hypothesis(nesting.find_nesting_violations(restricted, full, validity.mask))
    validity.reject_hypothesis(
        null_identification.find_identification_violations(restricted, full, validity.mask)
    )
    with np.errstate(invalid="ignore"):
        statistic = 2 * (restricted._state.solution.loss - full._state.solution.loss)
    validity.reject_members(
        statistic < -1e-6 - 1e-12 * np.abs(full._state.loglik),
        "the restricted fit has the higher likelihood, so the fits are not nested",
    )
    statistic = validity.mask_values(np.maximum(statistic, 0))
    groups = comparability.get_shared_groups(fits)
    return build_chi_squared_result(statistic, np.maximum(df, 0), groups)


def _reject_members_without_df(
    restricted: Fit, full: Fit, df: Array, validity: MemberValidity
) -> None:
    """Reject the members whose `df` is below 1, or raise if the models are the cause."""
    restricted_count, full_count = (
        np.count_nonzero(~fit._state.fixed_mask) if fit._is_batched else fit.n_params
        for fit in (restricted, full)
    )
    validity.mask = validity.mask & (df >= 1)
    if restricted_count >= full_count and not validity.mask.any():
        raise ValueError(
            "the restricted fit comes first, and must have fewer free parameters; restricted has "
            f"{restricted_count} and full has {full_count}"
        )


def wald_test(
    fit: Fit, null: str | Sequence[str] | Mapping[str, Any] | Callable[[dict[str, Any]], Any]
) -> ChiSquared:
    """Test restrictions on the parameters, using the covariance of the estimates.

    Args:
        fit: A single fit or a batch. The test is robust if its standard errors are.
        null: The null hypothesis, in one of three forms. One or more names, of parameters, entries
            or formula terms such as "C(race)", are tested against zero. A mapping or pandas Series
            gives null values by name. A JAX function of `params` returns values that are zero under
            the null.

    Returns:
        A `ChiSquared` whose `df` is the number of restrictions. For a batch, `statistic` and
        `pvalue` have one value for each member. They are NaN if a tested value has no standard
        error, or if the covariance is singular in some members only.

    Raises:
        ValueError: If `fit` has a shrinkage penalty or too many parameters to form the Hessian; if
            a name is unknown; or if the restrictions are redundant, concern a fixed parameter, or
            are more than the clusters can test.
    """
    fit._state.check_supports_inference("a Wald test")
    if is_instance(null, "pandas", "Series"):
        null = dict(cast(Any, null).items())
    if isinstance(null, str | Sequence):
        parameter_indices = _resolve_tested_entries(fit, [null] if isinstance(null, str) else null)
        deviations = fit._flat_params[:, parameter_indices]
        covariance_factor = fit._compute_covariance_factor()[:, parameter_indices]
    elif isinstance(null, Mapping):
        null = fit.model.structure.flatten_tree(null)
        null = align_parameters(
            null, fit.model.predictors, fit._encoder.column_names, fit._encoder.classes
        )
        indices_by_name = fit._encoder.resolve_parameter_names(null)
        parameter_indices = np.concatenate(list(indices_by_name.values()), axis=None)
        null_values = [
            np.broadcast_to(null[name], indices.shape) for name, indices in indices_by_name.items()
        ]
        deviations = fit._flat_params[:, parameter_indices] - np.concatenate(null_values, axis=None)
        covariance_factor = fit._compute_covariance_factor()[:, parameter_indices]
    else:
        quantity = build_linearised_quantity(fit, lambda params: jnp.asarray(null(params)))
        deviations = quantity.member_estimates
        covariance_factor = quantity.covariance_factor
    statistic = compute_wald_statistics(deviations, covariance_factor, fit._is_batched)
    return build_chi_squared_result(
        fit._squeeze_member_axis(statistic), deviations.shape[1], fit.groups
    )


def score_test(restricted: Fit) -> ChiSquared:
    """Test the values that a fit was given in `fixed=`, without fitting the full model.

    The test uses the observed information, or if `restricted` has robust standard errors, the
    empirical variance of the scores.

    Args:
        restricted: A converged fit, or a batch, with the null values passed as `fixed=`.

    Returns:
        A `ChiSquared` whose `df` is the number of fixed coordinates. A member of a batch is NaN if
        the test of that member alone would raise.

    Raises:
        ValueError: If `restricted` has a penalty or no fixed parameter, or was made by REML without
            random effects; or if the null is on the boundary of a range. For a single fit, also if
            it did not converge, if the information at the null is infinite, singular or not
            positive, or if there are too few clusters.

    Warns:
        FitWarning: If the null is on the boundary of a range for only some members.
    """
    state = restricted._state
    state.check_has_data()
    validity = MemberValidity.from_fit(restricted)
    comparability.check_unpenalised(restricted)
    comparability.reject_members_without_maximum(restricted, validity)
    if restricted._integrates_coefficients and not restricted.model.is_marginal:
        raise ValueError("score_test does not support reml=True here; use lr_test or wald_test")
    message = "a score test needs a fit that converged with the null given as fixed="
    if not state.fixed_mask.any():
        raise ValueError(message)
    validity.reject_members(state.solution.status != Status.CONVERGED, message)
    validity.reject_members(state.nonregular_mask, lambda: _describe_nonregular_null(restricted))
    null = score.build_score_null(state)
    message = (
        "a score test needs a null fit inside the parameters' ranges, but a value is on a boundary"
    )
    validity.reject_hypothesis({message: ~np.isfinite(null.position).all(1)})
    sampling = None if restricted._robust_covariance_factor is None else restricted._sampling_design
    result = score.compute_score_statistics(state, null, validity.mask, sampling)
    df = int(null.tested_mask.sum())
    validity.reject_members(
        result.singular_mask,
        "the data contain no information on some parameter in fixed=, given the others",
    )
    validity.reject_members(
        result.rank_deficient_mask, f"there are too few clusters to test {df} restrictions"
    )
    validity.reject_members(
        result.indefinite_mask,
        "the observed information at the null is not positive definite; use lr_test",
    )
    return build_chi_squared_result(validity.mask_values(result.statistic), df, restricted.groups)


def _describe_nonregular_null(restricted: Fit) -> str:
    limit = restricted._state.get_violated_limit(0)
    assert limit is not None
    return f"score_test needs a regular null. {regularity.describe_violation(limit)}"


def aic_table(fits: Sequence[Fit] | Mapping[str, Fit]) -> "DataFrame":
    """Rank fits to the same data by their AIC.

    Args:
        fits: Single fits, or batches of the same members. The keys of a mapping label the rows.
            Fits in a sequence are labelled by their index and their formula or model.

    Returns:
        A frame with the lowest AIC first, and the columns `n_params`, `loglik`, `aic`, `bic`,
        `delta_aic`, `weight` (the Akaike weight) and `status`. For batches it has those rows for
        each member, indexed by `member` or `group`, and `model`. A member's `delta_aic` and
        `weight` are NaN if any of its fits has no maximum.

    Raises:
        ValueError: If `fits` is empty; if a single fit has no maximum; if a fit has a penalty, a
            prior or sampling weights; or if the members or the data differ, or the likelihoods are
            not comparable.
        ModuleNotFoundError: If pandas is not installed.
    """
    pandas = checks.import_optional_dependency("pandas", "formula")
    fit_list = list(fits.values() if isinstance(fits, Mapping) else fits)
    validity = comparability.find_comparable_members(fit_list)
    if any(fit.has_prior for fit in fit_list):
        raise ValueError("a fit with a prior has no AIC; test nested fits with lr_test")
    if isinstance(fits, Mapping):
        row_labels = list(fits)
    else:
        row_labels = [
            f"{index}: {fit._get_summary_header()[-1][1]}" for index, fit in enumerate(fit_list)
        ]
    columns = _compute_aic_columns(fit_list, validity.mask)
    order = np.argsort(columns["aic"], axis=0, kind="stable").T
    member_indices = np.arange(len(order))[:, None]
    columns = {name: values[order, member_indices].ravel() for name, values in columns.items()}
    columns["status"] = pandas.array(list(map(str, Status)), "str").take(columns["status"])
    if validity.is_batched:
        groups = comparability.get_shared_groups(fit_list)
        index = chi_squared.build_nested_index(
            chi_squared.build_member_index(groups, len(order)),
            pandas.Index(row_labels, name="model", tupleize_cols=False),
            order,
        )
    else:
        index = pandas.Index(row_labels)[order[0]]
    return pandas.DataFrame(columns, index, copy=False)


def _compute_aic_columns(fits: Sequence[Fit], member_mask: Array) -> dict[str, Array]:
    """Return the columns of `aic_table` by name, each with shape (fits, members)."""

    def stack_attribute(name: str) -> Array:
        return np.stack([np.broadcast_to(getattr(fit, name), member_mask.shape) for fit in fits])

    columns = {name: stack_attribute(name) for name in ("n_params", "loglik", "aic", "bic")}
    aic = np.where(member_mask, columns["aic"], np.nan)
    delta_aic = aic - aic.min(0)
    relative_likelihoods = np.exp(-delta_aic / 2)
    return columns | {
        "delta_aic": delta_aic,
        "weight": relative_likelihoods / relative_likelihoods.sum(0),
        "status": stack_attribute("status"),
    }


def _normalise_term_name(name: str) -> list[str]:
    """Return the sorted factors of a term, without spaces, backticks or differences in quotes."""
    return sorted(re.sub(r"[\s`]", "", name).replace('"', "'").split(":"))


def _resolve_tested_entries(fit: Fit, names: Sequence[str]) -> Array:
    """Return the sorted indices in the flat vector of the terms or parameters in `names`."""
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("null must be names to test against zero, values by name, or a function")
    terms = fit._encoder.get_regression_terms()
    slots = fit._encoder.layout.slots
    index_arrays = []
    for name in names:
        matching_terms = (
            term
            for term_name, term in terms.items()
            if _normalise_term_name(term_name) == _normalise_term_name(name)
        )
        if term := next(matching_terms, None):
            slot = slots[term.coef_name]
            coef_indices = np.arange(slot.constrained_slice.start, slot.constrained_slice.stop)
            index_arrays.append(coef_indices.reshape(slot.shape)[term.column_indices])
            continue
        try:
            index_arrays += fit._encoder.resolve_parameter_names(name).values()
        except ValueError as error:
            raise ValueError(
                f"{error}. The terms are {', '.join(list(terms)[:20]) or 'none'}"
            ) from None
    return np.unique(np.concatenate(index_arrays, axis=None))
