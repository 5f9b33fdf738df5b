"""`Derived`: a function of a fit's parameters, with standard errors and confidence intervals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.inference import bootstrap, constrained_scale, function_profile
from jaxml.inference.quantity import DerivedQuantity
from jaxml.results import intervals
from jaxml.results.estimates import Estimates
from jaxml.runtime.arrays import Array
from jaxml.status import Status, warn_about_fit

_PROBE_OUTPUT_COUNT = 32


class _DerivedFields(NamedTuple):
    estimate: Any
    se: Any


class _IntervalContext(NamedTuple):
    """The inputs of `Derived.confint`.

    Attributes:
        fit: The `Fit` that the quantity is derived from.
        quantity: The outputs of the function, as one flat vector.
        unflatten_result: Converts a flat vector to the structure of `Derived.estimate`.
    """

    fit: Any
    quantity: DerivedQuantity
    unflatten_result: Callable[[Array], Any]


class Derived(_DerivedFields):
    """A function of the parameters, as the named tuple `(estimate, se)`.

    Attributes:
        estimate: The function's value at the estimates, with the structure of its output. It is
            NaN where the data do not determine it.
        se: The standard error by the delta method, with the same structure. It is NaN where there
            is none.
    """

    _interval_context: _IntervalContext | None = None

    def confint(
        self, level: float = 0.95, method: intervals.IntervalMethod = "wald", **options: Any
    ) -> tuple[Any, Any]:
        """Compute confidence limits for `estimate`.

        Wald limits are the function's values with the parameters z standard errors from their
        estimates. For exp(b) that is exp of b's interval, and for a ratio it is Fieller's interval.

        Args:
            level: Confidence level, strictly between 0 and 1.
            method: "wald", "profile" or "bootstrap".
            **options: Arguments of `Fit.bootstrap`, for `method="bootstrap"`.

        Returns:
            `(low, high)`, each with the structure of `estimate`.

        Raises:
            ValueError: If `level` or `method` is invalid, this object is a copy or was unpickled,
                or a global that the model reads has changed since it was computed. For "profile",
                if the fit has robust standard errors, sampling weights or a penalty, or the
                quantity is a quantile of counts. For "bootstrap", as `Fit.bootstrap` does.
            TypeError: If `options` are given with a method other than "bootstrap".
        """
        if self._interval_context is None:
            raise ValueError(
                "a copied or unpickled Derived does not keep its function; call confint on the "
                "original"
            )
        fit, quantity, unflatten_result = self._interval_context
        intervals.check_interval_method(method, options)
        z = constrained_scale.compute_critical_z(level)
        with fit._state.spec.placement.use_local_device():
            _check_quantity_unchanged(fit, quantity)
            if method == "bootstrap":
                low, high = _compute_bootstrap_limits(
                    fit.bootstrap(**options), quantity, checks.check_confidence_level(level)
                )
            elif method == "wald":
                low, high = quantity.compute_wald_limits(z)
            else:
                low, high = _compute_profile_limits(fit, quantity, z)
        return unflatten_result(low), unflatten_result(high)

    def __getstate__(self) -> None:
        """Pickle only `estimate` and `se`, because the function is compiled code."""


def build_derived(
    fit: Estimates, quantity: DerivedQuantity, unflatten_result: Callable[[Array], Any]
) -> Derived:
    """Wrap `quantity` in a `Derived`. `unflatten_result` gives its flat outputs their structure."""
    derived = Derived(
        unflatten_result(quantity.estimate.copy()), unflatten_result(quantity.se.copy())
    )
    derived._interval_context = _IntervalContext(fit, quantity, unflatten_result)
    return derived


def derive_from_params(fit: Estimates, function: Callable[[Any], Any]) -> Derived:
    """Implement `Fit.derive`."""
    quantity = intervals.build_linearised_quantity(fit, function)
    shape = quantity.member_estimates.shape

    def unflatten_result(flat_outputs: Array) -> Any:
        return quantity.unflatten_outputs(fit._squeeze_member_axis(flat_outputs.reshape(shape)))

    return build_derived(fit, quantity, unflatten_result)


def _check_quantity_unchanged(fit: Estimates, quantity: DerivedQuantity) -> None:
    """Raise if a user's model, which `confint` calls again, no longer gives the same estimates."""
    if fit.model.is_builtin:
        return
    solution = fit._state.solution
    is_regular = np.isfinite(quantity.se) | (
        solution.status[quantity.member_indices] == Status.CONVERGED
    )
    indices = np.flatnonzero(is_regular & np.isfinite(quantity.estimate))
    if not len(indices):
        return
    indices = indices[:: 1 + len(indices) // _PROBE_OUTPUT_COUNT]
    positions = solution.position[quantity.member_indices[indices]].astype(float)
    with np.errstate(all="ignore"):
        values, _ = quantity.evaluate_with_gradients(indices, positions)
    tolerance = 1e-3 * np.nan_to_num(quantity.se[indices], posinf=0) + 1e-9
    if not np.allclose(values, quantity.estimate[indices], 1e-6, tolerance):
        raise ValueError(
            "a closure or global that the model reads has changed since this result was computed; "
            "in a loop, bind it with functools.partial or a default argument"
        )


def _compute_profile_limits(fit: Estimates, quantity: DerivedQuantity, z: float) -> Array:
    """Return the low and high profile limits, with shape (2, outputs)."""
    intervals.check_not_robust(fit)
    if not quantity.is_smooth:
        raise ValueError(
            'a quantile of whole numbers moves in steps, so it has no profile; use method="wald" '
            'or "bootstrap"'
        )
    limits = function_profile.compute_quantity_profile_limits(fit._state, quantity, z)
    if np.isnan(limits[:, ~np.isnan(quantity.estimate)]).any():
        warn_about_fit(
            "some profile limits are NaN: the maximum is on a kink or the edge of the support, or "
            "a refit failed or found a higher maximum"
        )
    return limits


def _compute_bootstrap_limits(
    replicates: intervals.Bootstrap, quantity: DerivedQuantity, level: float
) -> Array:
    """Return the low and high percentile limits, with shape (2, outputs)."""
    with np.errstate(all="ignore"):
        values = bootstrap.evaluate_on_replicates(
            quantity,
            replicates._encoder.layout,
            replicates._flat_estimates,
            replicates._maximiser_positions,
        )
    # The replicates carry no information on an output that the data leave undetermined, or on one
    # that is at the same limiting value in every replicate.
    unchanged_mask = np.isclose(values, quantity.estimate, 1e-6, 0) | np.isnan(values)
    always_at_limit_mask = np.isnan(quantity.se) & unchanged_mask.all(0)
    estimated_mask = ~np.isnan(quantity.estimate) & ~always_at_limit_mask
    values[:, ~estimated_mask] = np.nan
    complete_mask = ~np.isnan(replicates._flat_estimates).any(1)
    if nan_count := np.count_nonzero(np.isnan(values[complete_mask][:, estimated_mask]).any(1)):
        warn_about_fit(f"{nan_count:,} of {len(values):,} replicates give NaN, and are left out")
    return bootstrap.compute_percentile_limits(values, level)
