"""`Estimates`: the attributes of a `Fit`, from which its methods compute their results."""

__lazy_modules__ = ["jaxml.inference"]

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxml.inference import bootstrap, constrained_scale, regularity, separation
from jaxml.inference.fit_state import FitState
from jaxml.inference.robust import SamplingDesign
from jaxml.models.model import Model
from jaxml.problems.solution import Solution
from jaxml.results import messages
from jaxml.results.encoder import DataEncoder
from jaxml.results.member_encoders import MemberEncoders
from jaxml.runtime.arrays import Array, FloatArray, IntArray
from jaxml.status import Status, is_maximum_confirmed, is_supremum_reached


class Trace(NamedTuple):
    """The optimiser's trajectory, from the initial values onward.

    In a batch, all attributes but `steps` have a leading member axis, and the shorter trajectories
    are padded with NaN.

    Attributes:
        params: The parameters at each of `steps`, with the structure of `Fit.params`.
        loglik: The log-likelihood at every step, including any penalty or prior. With `batch_size`
            it is the estimate from that step's rows.
        grad_norm: The norm of the gradient of the mean loss with respect to the unconstrained
            parameters, at every step and from the same rows as `loglik`.
        steps: The indices of the steps at which `params` was recorded: every step, unless the
            model is too large to store them all.
    """

    params: Any
    loglik: FloatArray
    grad_norm: FloatArray
    steps: IntArray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """The attributes of a `Fit`, without its methods.

    In a batch, each value that differs between members has a leading member axis.

    Attributes:
        groups: The label of each member, or None if the members are only numbered. A fit by groups
            has its sorted group labels. Other labels come in any order, and may repeat.
        _state: The solution and the problems that it solves.
        _encoder: The parameter labels, and the conversion of new data.
        _is_batched: Whether results keep their member axis.
        _robust_covariance_factor: The factor of the sandwich covariance. If present, it replaces
            the solution's factor in every standard error and interval.
        _sampling_design: The clusters and the kind of weights that the sandwich accounts for.
        _member_encoders: If the members come from fits to different rows, the encoder of each.
    """

    _state: FitState
    _encoder: DataEncoder
    _is_batched: bool = False
    groups: Array | None = None
    _robust_covariance_factor: Array | None = None
    _sampling_design: SamplingDesign = dataclasses.field(default_factory=SamplingDesign)
    _member_encoders: MemberEncoders | None = None

    @property
    def model(self) -> Model:
        """The model that was fitted."""
        return self._encoder.model

    @property
    def classes(self) -> Array | None:
        """The labels of the response, or None if it has none. Of two, the second is the event."""
        return self._encoder.classes

    @cached_property
    def params(self) -> Any:
        """The estimates, as a dict by name or as the pytree in which they were declared."""
        return self._encoder.unflatten_params(self._squeeze_member_axis(self._flat_params))

    @cached_property
    def point(self) -> Any:
        """The finite parameters at which the optimiser stopped, with the structure of `params`.

        Unlike `params`, it has no infinite or NaN entry for a separated or unidentified fit.
        """
        flat_values = constrained_scale.compute_constrained_values(
            self._encoder.layout, self._state.solution.position
        )
        return self._encoder.unflatten_params(self._squeeze_member_axis(flat_values))

    @cached_property
    def se(self) -> Any:
        """The standard errors, with the structure of `params`; 0 if fixed, NaN if undefined.

        Raises:
            ValueError: If there are too many parameters to form the Hessian.
        """
        if not self._state.is_shrunk:
            self._state.check_has_hessian("se")
        return self._encoder.unflatten_params(self._squeeze_member_axis(self._flat_se))

    @property
    def cov(self) -> FloatArray:
        """The covariance of the estimates, of shape (entries, entries), in the order of `labels`.

        Raises:
            ValueError: If there are too many parameters to form the Hessian.
        """
        covariance_factor = self._compute_covariance_factor()
        return self._squeeze_member_axis(covariance_factor @ covariance_factor.mT)

    @property
    def labels(self) -> list[str]:
        """A label for every entry of every parameter, such as "coef[0]"."""
        return self._encoder.get_parameter_labels()

    @property
    def loglik(self) -> Any:
        """The log-likelihood with all its constants, and without any penalty or prior.

        It is a scalar, or for a batch an array of shape (members,), as are `nobs`, `aic`, `bic` and
        `n_steps`.
        """
        return self._squeeze_member_axis(self._state.loglik.copy())

    @property
    def nobs(self) -> Any:
        """The number of rows, each multiplied by its frequency in `weights`."""
        nobs = self._state.nobs.copy()
        return self._squeeze_member_axis(nobs.astype(int) if np.all(nobs % 1 == 0) else nobs)

    @cached_property
    def n_params(self) -> Any:
        """The number of estimated parameters, excluding redundant ones.

        It is an `int`, or an array if it differs between the members of a batch.
        """
        ranks = separation.count_identified_parameters(self._state)
        return int(ranks[0]) if np.all(ranks == ranks[0]) else ranks

    @property
    def aic(self) -> Any:
        """Akaike's information criterion, `2 * n_params - 2 * loglik`.

        It is NaN without a maximum, and with a shrinkage penalty, a prior or sampling weights.
        """
        return self._compute_information_criterion(2)

    @property
    def bic(self) -> Any:
        """The Bayesian criterion, `log(nobs) * n_params - 2 * loglik`. It is NaN if `aic` is."""
        with np.errstate(divide="ignore"):
            return self._compute_information_criterion(np.log(self._state.nobs))

    @property
    def n_steps(self) -> Any:
        """The number of steps that the optimiser took."""
        return self._squeeze_member_axis(self._state.solution.step_count.copy())

    @property
    def status(self) -> Any:
        """A `Status`, or for a batch an integer array of `Status` values."""
        status = self._state.solution.status
        return status.astype(int) if self._is_batched else Status(status[0])

    @property
    def converged(self) -> Any:
        """Whether `status` is `CONVERGED`, as a `bool`, or for a batch a Boolean array."""
        return self.status == Status.CONVERGED

    @property
    def has_supremum(self) -> Any:
        """Whether `status` is `CONVERGED`, `BOUNDARY` or `SEPARATED`, so `loglik` can be compared.

        It is a `bool`, or for a batch a Boolean array.
        """
        supremum_mask = is_supremum_reached(self._state.solution.status)
        return supremum_mask if self._is_batched else bool(supremum_mask[0])

    @cached_property
    def message(self) -> str:
        """An explanation of `status`, with the parameters concerned and a remedy."""
        return messages.format_status_message(
            self._state, self._encoder, self._member_labels, self._member_encoders
        )

    @property
    def trace(self) -> Trace | None:
        """The optimiser's trajectory, or None unless the fit was made with `trace=True`."""
        trajectory = self._state.trajectory
        if trajectory is None:
            return None
        position = self._squeeze_member_axis(trajectory.position)
        flat_values = constrained_scale.compute_constrained_values(self._encoder.layout, position)
        return Trace(
            params=self._encoder.unflatten_params(flat_values),
            loglik=-self._squeeze_member_axis(trajectory.loss),
            grad_norm=self._squeeze_member_axis(trajectory.grad_norm).copy(),
            steps=trajectory.step_indices.copy(),
        )

    @cached_property
    def _flat_params(self) -> Array:
        """The estimates, with shape (members, entries)."""
        return constrained_scale.compute_constrained_estimates(
            self._encoder.layout, self._state.solution
        )

    @cached_property
    def _flat_se(self) -> Array:
        """The standard errors, with shape (members, entries)."""
        if self._state.is_shrunk:
            return np.full_like(self._flat_params, np.nan)
        return constrained_scale.compute_constrained_se(
            self._encoder.layout, self._inference_solution, self._state.fixed_mask
        )

    @property
    def _inference_solution(self) -> Solution:
        """The solution with the covariance factor to use for inference. It may form a Hessian."""
        covariance_factor = (
            self._state.covariance_factor
            if self._robust_covariance_factor is None
            else self._robust_covariance_factor
        )
        covariance_factor = regularity.mask_nonregular_covariance(
            covariance_factor, self._state.nonregular_mask, self._state.fixed_mask
        )
        return self._state.solution._replace(covariance_factor=covariance_factor)

    @property
    def has_prior(self) -> bool:
        """Whether the model has a prior, or the fit was given one with `prior=`."""
        return self.model.prior is not None or self._state.spec.prior is not None

    @property
    def _member_labels(self) -> Any:
        """The label of each member, or None for a single fit."""
        if self.groups is not None:
            return self.groups
        return range(len(self._state.loglik)) if self._is_batched else None

    @property
    def _is_grouped(self) -> bool:
        """Whether the members are groups of one table's rows. Other batches have labels too."""
        partitions = self._state.partitions
        return self.groups is not None and all(
            partition.source_row_indices is not None for partition in partitions
        )

    @property
    def _member_column_name(self) -> str:
        """The name of the column of a table that has `_member_labels`."""
        return "group" if self._is_grouped else "member"

    @property
    def _parameter_counts(self) -> IntArray:
        """`n_params`, with one entry for each member."""
        return np.broadcast_to(self.n_params, self._state.loglik.shape)

    def _get_member_encoder(self, member_index: int) -> DataEncoder:
        if self._member_encoders is None:
            return self._encoder
        return self._member_encoders.get_encoder(member_index)

    def _list_member_encoders(self) -> MemberEncoders:
        if self._member_encoders is None:
            return MemberEncoders((self._encoder,), np.zeros(len(self._state.loglik), int))
        return self._member_encoders

    # The members from here to `_find_nesting_violation` are those that a subclass overrides if its
    # likelihood is not a sum over rows, as `MixedFit` does.

    @property
    def _integrates_coefficients(self) -> bool:
        """Whether `loglik` integrates out the coefficients, so that it cannot compare them."""
        return self._state.spec.is_restricted

    def _get_summary_header(self) -> list[tuple[str, str]]:
        return self._encoder.get_summary_header()

    def _encode_new_data(self, data: Sequence[Any], named_data: dict[str, Any]) -> Sequence[Any]:
        """Return the model's covariates, given the arguments of a method such as `predict`."""
        return self._encoder.encode_new_data(*data, **named_data)

    def _check_prediction_errors(self, named_data: dict[str, Any]) -> None:
        """Raise `ValueError` if predictions with these arguments have no valid standard errors."""

    def _resolve_sampling_design(self, sampling: SamplingDesign) -> SamplingDesign:
        """Return the design whose units are independent, given the one that the user declared."""
        return sampling

    def _refit_replicates(
        self, should_resample: bool, reps: int, seed: int, sampling: SamplingDesign
    ) -> Iterator[Solution]:
        """Yield the solutions of bootstrap replicates, a chunk at a time."""
        return bootstrap.refit_row_replicates(self._state, should_resample, reps, seed, sampling)

    def _check_comparable(self, other: "Estimates") -> None:
        """Raise `ValueError` if the method behind `loglik` rules out comparing it with `other`."""

    def _find_nesting_violation(self, full: "Estimates") -> str | None:
        """Return why this fit's latent structure is not a special case of `full`'s, or None."""
        return None

    def _compute_covariance_factor(self) -> Array:
        """Return F with `F @ F.mT == cov`, shaped (members, entries, unconstrained coordinates)."""
        self._state.check_has_hessian("a covariance")
        covariance_factor = constrained_scale.compute_constrained_cov_factor(
            self._encoder.layout, self._inference_solution, self._state.fixed_mask
        )
        return covariance_factor * np.nan if self._state.is_shrunk else covariance_factor

    def _squeeze_member_axis(self, member_values: Array) -> Any:
        """Remove the leading member axis, unless this is a batch."""
        return member_values if self._is_batched else member_values[0]

    def _compute_information_criterion(self, cost_per_parameter: Any) -> Any:
        """Return `cost_per_parameter * n_params - 2 * loglik`, with NaN as described in `aic`."""
        is_modified_likelihood = (
            self._state.is_shrunk or self.has_prior or self._sampling_design.has_sampling_weights
        )
        valid_mask = self._state.has_maximum_mask & (not is_modified_likelihood)
        criterion = cost_per_parameter * self.n_params - 2 * self._state.loglik
        return self._squeeze_member_axis(np.where(valid_mask, criterion, np.nan))


def check_single_fit(fit: Estimates, purpose: str) -> None:
    """Raise a `ValueError` if `fit` is a batch. `purpose` is the subject of the message."""
    if fit._is_batched:
        first_label = np.asarray(fit._member_labels[:1]).tolist()[0]
        raise ValueError(
            f"{purpose} is for a single fit, and this is a batch; take one, as in "
            f"fits.member({first_label!r})"
        )


def check_finite_maximum(fit: Estimates, purpose: str) -> None:
    """Raise a `ValueError` unless `fit` is a single fit with a confirmed, finite maximum."""
    check_single_fit(fit, purpose)
    if not is_maximum_confirmed(fit.status) or not np.isfinite(fit.loglik):
        raise ValueError(f"{purpose} needs a fit with a finite maximum: {fit.message}")
