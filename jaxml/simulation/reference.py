"""The maximum against which `compare_optimizers` measures each optimiser."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.estimation.options import FitOptions
from jaxml.estimation.validation import ModelOrFunction
from jaxml.models.model import Model
from jaxml.parameters.constraints import Parameter
from jaxml.results.fit import Fit
from jaxml.runtime.arrays import FloatArray


class Reference(NamedTuple):
    """The closed form, or Newton's maximum if no closed form applies.

    Attributes:
        name: "closed form", "Newton's maximum", or "Newton's supremum" if an estimate is infinite.
        params: The estimates, with the structure of `Fit.params`. An entry is infinite if it
            diverges, and NaN if it is undetermined or Newton's method confirmed no maximum.
        loglik: The log-likelihood at `params`, or its supremum, with any penalty or prior. It is
            NaN if no finite supremum is known.
        fit: A fit by Newton's method, which has the standard errors in either case.
    """

    name: str
    params: Any
    loglik: float
    fit: Fit


def compute_closed_form(
    model: ModelOrFunction, data: Sequence[Any], weights: Any, options: FitOptions
) -> Any:
    """Return the closed-form estimates, or None unless they maximise the loss of `options`."""
    if (
        not isinstance(model, Model)
        or model.estimator is None
        or _has_modified_objective(model, options)
    ):
        return None
    try:
        estimates = model.closed_form(*data, weights=weights)
    except ValueError:
        # A collinear or sparse design has no closed form. Invalid data raise again in the fits.
        return None
    is_complete = model.structure.flatten_tree(estimates).keys() >= model.params.keys()
    return estimates if is_complete else None


def build_reference(newton_fit: Fit, closed_form: Any) -> Reference:
    """Return the reference at `closed_form`, or at the maximum of `newton_fit` if that is None."""
    state = newton_fit._state
    supremum = state.maximum_log_likelihood if state.solution.has_finite_maximum[0] else np.nan
    if closed_form is None:
        estimates = np.where(state.has_maximum_mask[0], newton_fit._flat_params[0], np.nan)
        params = newton_fit._encoder.unflatten_params(estimates)
        name = "Newton's supremum" if np.isinf(estimates).any() else "Newton's maximum"
        return Reference(name, params, float(supremum), newton_fit)
    values = newton_fit.model.structure.flatten_tree(closed_form)
    position = newton_fit._encoder.layout.pack_position(values)
    loglik = supremum
    # An estimate on the boundary of its range has no finite position at which to evaluate the loss.
    if np.isfinite(position).all():
        ((_, problem),) = state.iter_problems()
        loglik = -problem.compute_loss(np.zeros(1, int), position[None])[0]
    return Reference("closed form", closed_form, float(loglik), newton_fit)


def compute_loglik_gap(reference: Reference, fit: Fit) -> float:
    """Return the reference's log-likelihood minus that of `fit`, with any penalty or prior."""
    return reference.loglik - float(fit._state.maximum_log_likelihood)


def compute_max_difference(reference: Reference, fit: Fit) -> float:
    """Return the largest absolute difference of an entry of `fit.point` from the reference.

    It is NaN unless every entry of the reference is finite.
    """
    expected = _flatten_entries(fit.model, reference.params)
    if not np.isfinite(expected).all():
        return np.nan
    return float(np.abs(_flatten_entries(fit.model, fit.point) - expected).max())


def _has_modified_objective(model: Model, options: FitOptions) -> bool:
    """Return whether `options` add a term to the loss, or change the range of a parameter."""
    flatten_tree = model.structure.flatten_tree
    has_fixed = any(value is not None for value in flatten_tree(options.get("fixed")).values())
    has_term = any(options.get(name) is not None for name in ("penalty", "prior"))
    has_new_constraint = any(
        isinstance(value, Parameter) and value.constraint != model.params[name].constraint
        for name, value in flatten_tree(options.get("init")).items()
        if name in model.params
    )
    return has_fixed or has_term or has_new_constraint


def _flatten_entries(model: Model, params: Any) -> FloatArray:
    values = model.structure.flatten_tree(params)
    return np.concatenate([np.ravel(values[name]) for name in model.params])
