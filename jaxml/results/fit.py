"""`Fit`: the result of every fitting function."""

__lazy_modules__ = ["jaxml.inference", "jaxml.results", "jaxml.results.derived"]

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxml.inference import member_states
from jaxml.inference.fit_state import FitState
from jaxml.inference.robust import SamplingDesign
from jaxml.results import effects, intervals, member_labels, prediction, residuals, summary, tables
from jaxml.results.derived import Derived, derive_from_params
from jaxml.results.estimates import Estimates
from jaxml.results.member_encoders import MemberEncoders
from jaxml.runtime.arrays import Array, FloatArray, IntArray, take_leaves

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimates):
    """Estimates, their uncertainty and a `Status`. In a batch, each has a leading member axis.

    `fit` and the other fitting functions return it. Printing a fit shows a summary.

    Attributes:
        groups: The label of each member, of shape (members,), or None if there are no labels. A fit
            by groups has its sorted group labels. Other labels come in any order, and may repeat.
    """

    def predict(
        self,
        *data: Any,
        kind: Literal["mean", "link"] = "mean",
        groups: ArrayLike | None = None,
        **named_data: Any,
    ) -> FloatArray:
        """Predict the mean of the uncensored response, or its linear predictor, for each row.

        Args:
            *data: The new rows: the model's covariates in order, or one frame for a formula fit.
                The default is the fitted rows: each member's own in a batch, and all rows in their
                given order in a fit by groups. A batch takes rows that all members share, or rows
                stacked along a leading member axis.
            kind: "mean", or for a regression "link", which is the linear predictor.
            groups: For a fit by groups, the group label of each row.
            **named_data: For a formula fit, further columns such as `offset=` and `trials=`. With
                random effects, `random=False` sets them to zero.

        Returns:
            An array of shape (rows,), after the member axis of a batch. The mean is P(event) for a
            binary response, and has shape (rows, classes) for a categorical one. A prediction that
            the data do not determine is NaN, as are the fitted rows of a member without a maximum.

        Raises:
            ValueError: If `kind` is invalid, the model has no `mean`, `data` does not match the
                fitted columns, or a group was not fitted.
            TypeError: If a keyword argument is unknown.
        """
        with self._state.spec.placement.use_local_device():
            return prediction.predict_from_data(self, data, named_data, kind, groups)

    def predict_interval(
        self,
        *data: Any,
        level: float = 0.95,
        kind: Literal["mean", "link"] = "mean",
        groups: ArrayLike | None = None,
        **named_data: Any,
    ) -> tuple[FloatArray, FloatArray]:
        """Compute Wald confidence limits for `predict`. For new observations, use `simulate`.

        Args:
            *data: The new rows, as for `predict`.
            level: Confidence level, strictly between 0 and 1.
            kind: "mean" or "link", as for `predict`.
            groups: For a fit by groups, the group label of each row.
            **named_data: As for `predict`. With random effects, `random=False` is required.

        Returns:
            `(low, high)`, each with the shape of the result of `predict`.

        Raises:
            ValueError: If `level` is invalid, the fit has a shrinkage penalty or too many
                parameters to form the Hessian, or `predict` would raise.
        """
        with self._state.spec.placement.use_local_device():
            return prediction.predict_confidence_limits(self, data, named_data, kind, groups, level)

    def simulate(
        self, *data: Any, n: int | None = None, seed: int = 0, **named_data: Any
    ) -> NDArray[Any]:
        """Draw responses from the fitted model.

        Args:
            *data: The new rows, as for `predict`. Without `data` or `n`, the fitted rows are used,
                each repeated by its frequency in `weights`.
            n: The number of draws, for a model without covariates.
            seed: Seed of the random number generator.
            **named_data: Further columns of the new rows, as for `predict`.

        Returns:
            One response per row, along the first axis. If the response has `classes`, the draws
            are those labels.

        Raises:
            ValueError: If the fit is a batch, the model has no `sampler`, `n` is not a positive
                integer, or `data` does not match the fitted columns.
        """
        with self._state.spec.placement.use_local_device():
            return prediction.simulate_from_data(self, data, named_data, n, seed)

    def confint(
        self,
        level: float = 0.95,
        method: intervals.IntervalMethod = "wald",
        names: Iterable[str] | str | None = None,
        **options: Any,
    ) -> dict[str, tuple[Any, Any]]:
        """Compute confidence intervals for the parameters.

        Args:
            level: Confidence level, strictly between 0 and 1.
            method: "wald" limits are symmetric on a parameter's link scale. A "profile" limit is
                the bound of the parameter's range if the likelihood is flat up to it. "bootstrap"
                limits are percentiles of the replicates.
            names: Names of parameters, or labels of single entries such as "coef[0]". The default
                is all parameters.
            **options: Arguments of `bootstrap`, for `method="bootstrap"`.

        Returns:
            `(low, high)` for each of `names`, or without `names` in the structure of `params`.

        Raises:
            ValueError: If `level`, `method` or a name is invalid. For "wald", if there are too many
                parameters to form the Hessian and `names` is not given. For "profile", if the fit
                has robust standard errors, sampling weights or a shrinkage penalty. For
                "bootstrap", as `bootstrap` does.
            TypeError: If `options` are given with a method other than "bootstrap".
        """
        return intervals.compute_confidence_intervals(self, level, method, names, options)

    def profile(self, name: str, values: ArrayLike | None = None) -> tuple[FloatArray, FloatArray]:
        """Compute the profile log-likelihood of one entry of a parameter.

        Args:
            name: The name of a scalar parameter, or the label of one entry, such as "coef[0]".
            values: The values at which to fix the entry. The default is 41 values between the
                profile limits at z = 3.

        Returns:
            `(values, loglik)`, where `loglik` is maximised over the other parameters at each value.
            Both have shape (values,).

        Raises:
            ValueError: If the fit is a batch or has sampling weights; if `name` is not one entry,
                is fixed, or is constrained jointly with other entries; or if a value is outside the
                parameter's range.
        """
        return intervals.compute_entry_profile(self, name, values)

    def bootstrap(
        self,
        reps: int = 1999,
        kind: Literal["rows", "parametric"] = "rows",
        seed: int = 0,
        cluster: Any = None,
    ) -> intervals.Bootstrap:
        """Refit the model to `reps` bootstrap data sets.

        Args:
            reps: Number of replicates; at least 2.
            kind: "rows" resamples rows or clusters. "parametric" simulates from the fitted model.
            seed: Seed of the random number generator.
            cluster: One cluster label per row, or for a formula fit the name of a column. Defaults
                to the clusters passed to `robust`.

        Returns:
            A `Bootstrap` with `estimates`, `se` and `confint()`.

        Raises:
            ValueError: If `reps` or `kind` is invalid; if the fit is a batch, has a prior or has no
                maximum; if the model has no independent rows; if there are several clusterings; or
                if "parametric" is combined with clusters or sampling weights.
        """
        return intervals.run_bootstrap(self, reps, kind, seed, cluster)

    def robust(self, cluster: Any = None) -> "Fit":
        """Return the same fit with sandwich (HC0) standard errors.

        With G clusters, the covariance is multiplied by G / (G - 1).

        Args:
            cluster: One cluster label per row, or for a formula fit the name of a column. A list of
                up to 8 of these gives multiway clustering.

        Returns:
            A `Fit` whose standard errors, Wald intervals and Wald tests use the sandwich.

        Raises:
            ValueError: If `cluster` does not match the rows or has fewer than two labels; if the
                fit has a shrinkage penalty or was made by REML; if the likelihood has no term per
                row; or if `weights` has fractions and there are no clusters.
        """
        if cluster is None or self._member_encoders is None:
            return intervals.build_robust_fit(self, cluster)
        return _cluster_each_source(self, self._member_encoders, cluster)

    def derive(self, function: Callable[[dict[str, Any]], Any]) -> Derived:
        """Estimate a function of the parameters, with its standard error by the delta method.

        Args:
            function: A differentiable JAX function that takes one member's `params`, and returns
                an array or a pytree of arrays.

        Returns:
            A `Derived` whose `estimate` and `se` have the structure of the function's output.

        Raises:
            ValueError: If `function` uses an index that is out of range.
        """
        with self._state.spec.placement.use_local_device():
            return derive_from_params(self, function)

    def quantile(
        self, q: ArrayLike, *data: Any, groups: ArrayLike | None = None, **named_data: Any
    ) -> Derived:
        """Estimate the least y with P(Y <= y) >= q, where Y has no censoring or delayed entry.

        Args:
            q: One or more probabilities, strictly between 0 and 1.
            *data: The new rows, as for `predict`.
            groups: For a fit by groups, the group label of each row.
            **named_data: As for `predict`. With random effects, `random=False` is required.

        Returns:
            A `Derived` with an axis for the rows, as in `predict`, followed by the axes of `q`. A
            quantile of counts has an interval, but no standard error.

        Raises:
            ValueError: If `q` is empty or out of range, the response is not one number per row, the
                model has neither `log_cdf` nor `log_sf`, or the rows are invalid.
        """
        with self._state.spec.placement.use_local_device():
            return prediction.predict_quantiles(self, q, data, named_data, groups)

    def survival(
        self, t: ArrayLike, *data: Any, groups: ArrayLike | None = None, **named_data: Any
    ) -> Derived:
        """Estimate P(Y > t), where Y has no censoring or delayed entry.

        Args:
            t: One or more finite values of the response.
            *data: The new rows, as for `predict`.
            groups: For a fit by groups, the group label of each row.
            **named_data: As for `predict`. With random effects, `random=False` is required.

        Returns:
            A `Derived` with an axis for the rows, as in `predict`, followed by the axes of `t`.

        Raises:
            ValueError: If `t` is empty or not finite, the response is not one number per row, the
                model has neither `log_cdf` nor `log_sf`, or the rows are invalid.
        """
        with self._state.spec.placement.use_local_device():
            return prediction.predict_survival(self, t, data, named_data, groups)

    def effects(self, at: Mapping[str, Any] | None = None) -> Derived:
        """Estimate each variable's effect on the mean, averaged over the weighted, fitted rows.

        Args:
            at: The value that some variables take in every row, as in `{"age": 40}`.

        Returns:
            A `Derived` whose `estimate` and `se` are dicts. A numeric variable has the derivative
            of the mean, under a key such as "age". A factor has each level's difference from the
            reference level, under keys such as "arm[drug]". In a batch each value has a leading
            member axis, and is NaN for a member without a maximum.

        Raises:
            ValueError: If the model has no `mean` or no variables, or `at` has an unknown variable
                or an invalid value.
        """
        with self._state.spec.placement.use_local_device():
            return effects.compute_average_effects(self, at or {}, {})

    def residuals(
        self,
        kind: Literal["quantile", "response", "pearson", "deviance"] = "quantile",
        seed: int = 0,
    ) -> FloatArray:
        """Compute a residual for each fitted row.

        Args:
            kind: "quantile" residuals are standard normal if the model is correct. "response" is
                y - mean, and "pearson" divides that by the standard deviation. "deviance" is the
                signed square root of the row's contribution to the deviance.
            seed: Seed for quantile residuals. That of a count or a censored row is drawn at random
                from the range that the row allows. Each member draws as its single fit would.

        Returns:
            An array of shape (rows,), not scaled by weights. Response residuals of more than two
            classes have a column for each class. A batch has a leading member axis, and a fit by
            groups has all rows in their given order. A member without a finite maximum has NaN.

        Raises:
            ValueError: If `kind` is unknown or the model does not support it; if a single fit has
                no finite maximum; or for "response" and "pearson", if the data have
                censoring or delayed entry.
        """
        with self._state.spec.placement.use_local_device():
            return residuals.compute_residuals(self, kind, seed)

    def member(self, label: Any) -> "Fit":
        """Select one member of a batch, of a fit by groups or of a path.

        Args:
            label: The member's label in `groups`, or its index if `groups` is None.

        Returns:
            A single `Fit`, without a member axis.

        Raises:
            ValueError: If the fit has no such member, or several members have that label.
        """
        member_index = member_labels.find_member_index(label, self._member_labels)
        fit = Fit(
            _state=self._state.select_member(member_index),
            _encoder=self._get_member_encoder(member_index),
            _robust_covariance_factor=take_leaves(self._robust_covariance_factor, [member_index]),
            _sampling_design=self._sampling_design.select_member(member_index),
        )
        if self._state.has_data or self._state.row_summary is not None:
            return fit
        return _store_row_results(fit, self._parameter_counts[[member_index]])

    def select_members(self, selection: Any) -> "Fit":
        """Select some members of a batch, of a fit by groups or of a path, without refitting.

        Args:
            selection: A Boolean mask with one entry for each member; or a list of labels, as
                `member` takes them, in the order of the result.

        Returns:
            A batch that refers to the same data. Its `groups` has the labels of the selected
            members, or their indices in this fit if it has no labels.

        Raises:
            ValueError: If the fit is not a batch; if `selection` selects no member; if a mask has
                the wrong length, or has the fit's labels as its index in another order; or if a
                label is unknown or belongs to several members.
        """
        if not self._is_batched:
            raise ValueError("select_members is for a batch, and this is a single fit")
        return _take_members(self, member_labels.resolve_selection(selection, self._member_labels))

    def table(self, level: float = 0.95, exp: bool = False) -> "pandas.DataFrame":
        """Tabulate the estimates, with one row for each parameter entry of each member.

        Args:
            level: Confidence level of the Wald limits `low` and `high`.
            exp: Whether to keep only the coefficients that are log ratios, and exponentiate them to
                odds, rate or time ratios.

        Returns:
            A frame with the columns `parameter`, `estimate`, `se`, `z`, `p`, `low`, `high`,
            `status`, `nobs` and `loglik`. A batch has `member` before them, or `group` for a
            fit by groups.

        Raises:
            ValueError: If `level` is invalid, or `exp` is true and no coefficient is a log ratio.
            ModuleNotFoundError: If pandas is not installed.
        """
        return tables.build_estimate_table(self, level, exp)

    def to_dict(self) -> dict[str, Any]:
        """Convert the results to plain Python values, ready for JSON.

        Returns:
            A dict with the keys `model`, `params`, `se`, `errors` (the kind of standard errors),
            `status`, `message`, `loglik`, `nobs`, `aic`, `bic`, `n_steps`, `classes` and `groups`.
        """
        return tables.convert_fit_to_dict(self)

    def __repr__(self) -> str:
        return summary.format_text_summary(self)

    def _repr_html_(self) -> str:
        return summary.format_html_summary(self)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _FitWithoutData(Fit):
    """A fit that stores the attributes which are otherwise computed from its rows."""

    _stored_n_params: Any
    _stored_message: str

    @cached_property
    def n_params(self) -> Any:
        return self._stored_n_params

    @cached_property
    def message(self) -> str:
        return self._stored_message


def drop_data(fit: Fit) -> Fit:
    """Return a copy of a fit without its rows."""
    fields: dict[str, Any] = _get_fields(fit) | {"_state": fit._state.drop_data()}
    return _FitWithoutData(**fields, _stored_n_params=fit.n_params, _stored_message=fit.message)


def assemble_batch(
    *,
    state: FitState,
    member_encoders: MemberEncoders,
    labels: Array | None,
    robust_covariance_factor: Array | None,
    sampling_design: SamplingDesign,
    parameter_counts: IntArray | None,
) -> Fit:
    """Return a batch of members from other fits. `parameter_counts` is for one without data."""
    fit = Fit(
        _state=state,
        _encoder=member_encoders.build_batch_encoder(),
        _is_batched=True,
        groups=labels,
        _robust_covariance_factor=robust_covariance_factor,
        _sampling_design=sampling_design,
        _member_encoders=member_encoders if len(member_encoders.encoders) > 1 else None,
    )
    if parameter_counts is None or state.row_summary is not None:
        return fit
    return _store_row_results(fit, parameter_counts)


def _get_fields(fit: Fit) -> dict[str, Any]:
    return {field.name: getattr(fit, field.name) for field in dataclasses.fields(Fit)}


def _store_row_results(fit: Fit, parameter_counts: IntArray) -> Fit:
    """Complete a fit without data, given each member's `n_params`."""
    is_constant = np.all(parameter_counts == parameter_counts[0])
    n_params = int(parameter_counts[0]) if is_constant else parameter_counts
    fields = _get_fields(fit)
    return _FitWithoutData(**fields, _stored_n_params=n_params, _stored_message=fit.message)


def _take_members(fit: Fit, member_indices: IntArray) -> Fit:
    labels = member_indices.copy() if fit.groups is None else np.asarray(fit.groups)[member_indices]
    return assemble_batch(
        state=member_states.select_state_members(fit._state, member_indices),
        member_encoders=fit._list_member_encoders().select_members(member_indices),
        labels=labels,
        robust_covariance_factor=take_leaves(fit._robust_covariance_factor, member_indices),
        sampling_design=member_states.select_design_members(fit._sampling_design, member_indices),
        parameter_counts=None if fit._state.has_data else fit._parameter_counts[member_indices],
    )


def _cluster_each_source(fit: Fit, member_encoders: MemberEncoders, cluster: Any) -> Fit:
    """Implement `robust(cluster)` for joined fits, each of which reads it from its own rows."""
    index_arrays = member_encoders.list_member_indices()
    parts = [_take_members(fit, indices).robust(cluster) for indices in index_arrays]
    order = np.argsort(np.concatenate(index_arrays))
    factor: Array = member_states.concatenate_leaves(
        [part._robust_covariance_factor for part in parts]
    )
    design = member_states.concatenate_designs(
        [part._sampling_design for part in parts], list(map(len, index_arrays))
    )
    return dataclasses.replace(
        fit,
        _robust_covariance_factor=factor[order],
        _sampling_design=member_states.select_design_members(design, order),
    )
