"""The checks that fits maximise likelihoods which can be compared, member by member."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxml.hypotheses import same_data
from jaxml.hypotheses.validity import MemberValidity
from jaxml.penalties.firth import Firth
from jaxml.results.estimates import Estimates
from jaxml.runtime.arrays import Array

_PRIOR_TOLERANCE = 1e-6


def find_comparable_members(
    fits: Sequence[Estimates], allows_firth: bool = False
) -> MemberValidity:
    """Return the members in which all `fits` maximise likelihoods of the same observations.

    Raises:
        ValueError: If the fits differ in their members, their data or their kind of likelihood, or
            if they are single fits that cannot be compared.
    """
    if not fits:
        raise ValueError("there are no fits to compare")
    _check_same_members(fits)
    validity = MemberValidity.from_fit(fits[0])
    uses_firth = allows_firth and any(isinstance(fit._state.spec.penalty, Firth) for fit in fits)
    for fit in fits:
        fit._state.check_has_data()
        if not uses_firth:
            check_unpenalised(fit)
        elif not isinstance(fit._state.spec.penalty, Firth):
            raise ValueError(
                "a penalised fit is not at the maximum, so it cannot be compared with a fit that "
                "lacks its penalty; give both fits penalty=firth()"
            )
        reject_members_without_maximum(fit, validity)
        if fit._sampling_design.has_sampling_weights:
            raise ValueError(
                "with sampling weights the fit has no true likelihood to compare; "
                "use wald_test or score_test"
            )
    for fit in fits[1:]:
        same_data.check_same_outcomes(fits[0], fit, validity.mask)
    _reject_unequal_point_masses(fits, validity)
    for first, second in itertools.combinations(fits, 2):
        first._check_comparable(second)
        second._check_comparable(first)
        _check_same_integrated_coefficients(first, second, validity.mask)
        if uses_firth and not same_data.has_same_designs(first, second, validity.mask):
            raise ValueError(
                "firth() depends on the design, so both fits must have the full design; pass the "
                "null values of the restricted fit as fixed="
            )
        if first._encoder.has_different_rows(second._encoder):
            raise ValueError(
                "the fits are to different rows of the data; drop the incomplete rows of every "
                "model's columns before fitting any"
            )
    return validity


def check_unpenalised(fit: Estimates) -> None:
    if fit._state.spec.penalty is not None:
        raise ValueError("a penalised fit is not at the maximum, so it cannot be compared")


def reject_members_without_maximum(fit: Estimates, validity: MemberValidity) -> None:
    """Reject the members whose likelihood has no confirmed, finite supremum."""
    state = fit._state
    validity.reject_members(
        ~(state.has_maximum_mask & np.isfinite(state.loglik)),
        lambda: f"{fit.model.name} has no maximum to compare: {fit.message}",
    )


def get_shared_groups(fits: Sequence[Estimates]) -> Array | None:
    """Return the member labels of the first fit that has any."""
    return next((fit.groups for fit in fits if fit.groups is not None), None)


def check_same_prior(first: Estimates, second: Estimates, member_mask: Array) -> None:
    """Raise a `ValueError` if the two priors differ at the estimates of either fit.

    Values are compared because equal priors need not be the same function object, and vice versa.
    """
    first_values, first_errors = _compute_log_priors(first, (first, second), member_mask)
    second_values, second_errors = _compute_log_priors(second, (first, second), member_mask)
    rounding_errors = first_errors + second_errors
    decidable_mask = np.isfinite(rounding_errors)
    equal_mask = np.isclose(
        first_values[decidable_mask],
        second_values[decidable_mask],
        rtol=_PRIOR_TOLERANCE,
        atol=_PRIOR_TOLERANCE + rounding_errors[decidable_mask],
    )
    if not equal_mask.all():
        raise ValueError(
            "the fits must have the same prior, on parameters of the same shapes; to drop a "
            "parameter that the prior reads, hold it with fixed="
        )


def _compute_log_priors(
    fit: Estimates, sources: Sequence[Estimates], member_mask: Array
) -> tuple[Array, Array]:
    """Evaluate the log prior of `fit` at the estimates of each of `sources`.

    It is the difference of two losses, so that it includes whatever the prior reads for a member.

    Returns:
        The values and their rounding errors, each as (sources, members). An error is infinite if
        the likelihood is not finite there.
    """
    values = np.zeros((len(sources), len(member_mask)))
    rounding_errors = np.zeros(values.shape)
    if not fit.has_prior:
        return values, rounding_errors
    for partition, problem in fit._state.iter_problems():
        local_indices = np.flatnonzero(member_mask[partition.member_indices])
        if not len(local_indices):
            continue
        member_indices = partition.member_indices[local_indices]
        for index, source in enumerate(sources):
            position = _transfer_estimates(source, fit, member_indices)
            data_loss = problem.remove_penalties().compute_loss(local_indices, position)
            total_loss = problem.remove_correction().compute_loss(local_indices, position)
            with np.errstate(invalid="ignore"):
                values[index, member_indices] = data_loss - total_loss
            epsilon = np.finfo(problem.dtype).eps
            rounding_errors[index, member_indices] = 16 * epsilon * np.abs(data_loss)
    return values, rounding_errors


def _transfer_estimates(source: Estimates, target: Estimates, member_indices: Array) -> Array:
    """Return the positions of `target`, with the estimates of `source` for shared parameters."""
    layout = target._encoder.layout
    position = target._state.solution.position[member_indices]
    if source is target:
        return position
    with np.errstate(all="ignore"):
        estimates = layout.unpack_params(position)
        values = source._encoder.layout.unpack_params(
            source._state.solution.position[member_indices]
        )
    shared_values = {
        name: value
        for name, value in values.items()
        if name in estimates and np.shape(value) == np.shape(estimates[name])
    }
    return np.asarray(layout.pack_position({**estimates, **shared_values}))


def _check_same_members(fits: Sequence[Estimates]) -> None:
    if len({fit._is_batched for fit in fits}) > 1:
        raise ValueError(
            "a batch cannot be compared with a single fit; select one member with fits.member(...)"
        )
    member_counts = list(dict.fromkeys(len(fit._state.loglik) for fit in fits))
    if len(member_counts) > 1:
        raise ValueError(
            f"the batches must have the same members, but they have {member_counts[0]:,} and "
            f"{member_counts[1]:,}"
        )
    labels = [fit.groups for fit in fits if fit.groups is not None]
    if not all(other is labels[0] or np.array_equal(other, labels[0]) for other in labels):
        raise ValueError(
            "the batches must have the same members in the same order, but their labels in "
            "Fit.groups differ"
        )


def _reject_unequal_point_masses(fits: Sequence[Estimates], validity: MemberValidity) -> None:
    masks = [
        same_data.find_point_mass_members(fit, validity.mask)
        for fit in fits
        if fit.model.is_builtin and not fit.model.discrete
    ]
    message = (
        "the likelihoods are not comparable: one fit gives the rows with y = 0 a probability, "
        "and another a density. Wrap both families in hurdle"
    )
    if masks:
        validity.reject_hypothesis({message: np.any(masks, axis=0) & ~np.all(masks, axis=0)})


def _check_same_integrated_coefficients(
    first: Estimates, second: Estimates, member_mask: Array
) -> None:
    """REML is the likelihood of the residuals of one design, so other designs are other data."""
    if first._integrates_coefficients != second._integrates_coefficients:
        raise ValueError(
            "a REML fit can be compared only with another REML fit; refit with reml=False"
        )
    # A fit with random effects has checked its own fixed effects, in `_check_comparable`.
    if not first._integrates_coefficients or first.model.is_marginal or second.model.is_marginal:
        return
    fixed_masks = [
        fit._state.fixed_mask[fit._encoder.layout.build_predictor_mask(fit.model.predictors)]
        for fit in (first, second)
    ]
    if not (
        np.array_equal(fixed_masks[0], fixed_masks[1])
        and same_data.has_same_designs(first, second, member_mask)
    ):
        raise ValueError(
            "REML fits can be compared only if they have the same fixed effects; refit with "
            "reml=False, or use wald_test"
        )
