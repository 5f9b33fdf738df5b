"""The interface through which plots read the private state of a fit or a study.

All parameter values are on the constrained scale. A parameter index is an index into `Fit.labels`.
An argument `purpose` names the calling plot in error messages.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.inference import constrained_scale, frequency_tables, survival_curves
from jaxml.inference.constrained_scale import compute_critical_z
from jaxml.parameters.layout import Slot
from jaxml.parameters.linked_values import ParameterValues
from jaxml.results import intervals, prediction, residuals
from jaxml.results.estimates import Estimates, check_finite_maximum, check_single_fit
from jaxml.runtime.arrays import Array, Shape, is_sparse, take_leaves
from jaxml.simulation.study import Study
from jaxml.solvers.monitor import SolverTrajectory

_MAX_EVALUATED_ITERATE_COUNT = 400


class ScalarParameter(NamedTuple):
    """An entry of a parameter that can vary independently of all other entries.

    Attributes:
        parameter_index: Its index in `Fit.labels`.
        estimate: Its estimate, or NaN if the fit has no maximum.
        bounds: The lower and upper bound of its constraint, which may be infinite.
    """

    parameter_index: int
    estimate: float
    bounds: Array


class FittedRows(NamedTuple):
    """The data rows of positive weight, and the estimates as the model's functions take them."""

    params: ParameterValues
    columns: Sequence[Array]
    weights: Array


def get_parameter_index(result: Estimates | Study, name: str) -> int:
    """Return the parameter index of `name`, a scalar parameter or the label of one entry."""
    parameter_indices = result._encoder.resolve_parameter_names(name)[name]
    if parameter_indices.size != 1:
        example_label = result._encoder.get_parameter_labels([parameter_indices.flat[0]])[0]
        raise ValueError(f"name one entry of {name}, such as {example_label!r}")
    return int(parameter_indices.flat[0])


def flatten_parameter_values(
    result: Estimates | Study, values: Mapping[str, Any], batch_shape: Shape = ()
) -> Array:
    """Convert `values`, keyed by parameter name or label, to shape (*batch_shape, entries).

    Entries that `values` omits are NaN.
    """
    flat_values = np.full((*batch_shape, result._encoder.layout.constrained_size), np.nan)
    values = result._encoder.model.structure.flatten_tree(values)
    for name, parameter_indices in result._encoder.resolve_parameter_names(values).items():
        flat_values[..., parameter_indices] = values[name]
    return flat_values


def get_scalar_parameter(fit: Estimates, name: str) -> ScalarParameter:
    """Return the entry `name` of a single fit. Raise ValueError if it cannot vary independently."""
    check_single_fit(fit, "a plot")
    parameter_index = get_parameter_index(fit, name)
    slot, coordinate_index = _locate_parameter(fit, parameter_index)
    if not slot.constraint.is_elementwise:
        raise ValueError(
            f"the entries of {slot.name} constrain each other, so {name} cannot vary independently"
        )
    if fit._state.fixed_mask[coordinate_index]:
        raise ValueError(
            f"{name} is fixed; remove it from fixed= to plot the likelihood against it"
        )
    estimate = fit._flat_params[0, parameter_index] if fit._state.has_maximum_mask[0] else np.nan
    with np.errstate(all="ignore"):
        bounds = slot.get_entry_constraint(parameter_index).to_constrained(
            np.array([-np.inf, np.inf])
        )
    return ScalarParameter(parameter_index, estimate, bounds)


def get_member_estimates(fits: Estimates, name: str) -> Array:
    """Return each member's estimate of the entry `name`, or NaN if the member has no maximum."""
    if not fits._is_batched:
        raise ValueError("fits must be a batch or a fit by groups, not a single fit")
    estimates = fits._flat_params[:, get_parameter_index(fits, name)]
    return np.where(fits._state.has_maximum_mask, estimates, np.nan)


def evaluate_loglik_at_indices(
    fit: Estimates, parameter_indices: Sequence[int], values: Sequence[Array]
) -> Array:
    """Evaluate the penalised log-likelihood as some entries vary, with the rest at their estimates.

    Args:
        fit: A single fit.
        parameter_indices: The entries to vary. Each must have an elementwise constraint.
        values: One array of values for each of `parameter_indices`, all of the same shape.

    Returns:
        An array of that shape, with NaN where the log-likelihood is not finite.
    """
    positions = np.repeat(fit._state.solution.position, np.size(values[0]), axis=0)
    with np.errstate(all="ignore"):
        for parameter_index, entry_values in zip(parameter_indices, values, strict=True):
            slot, coordinate_index = _locate_parameter(fit, parameter_index)
            constraint = slot.get_entry_constraint(parameter_index)
            unconstrained_values = constraint.to_unconstrained(np.ravel(entry_values))
            positions[:, coordinate_index] = unconstrained_values
    losses = _compute_losses(fit, positions)
    return np.where(np.isfinite(losses), -losses, np.nan).reshape(np.shape(values[0]))


def compute_curvature_limits(fit: Estimates, name: str, level: float) -> Array:
    """Return the two Wald limits of the entry `name`, for use as the range of an axis.

    Unlike `Fit.confint`, this also returns limits at a non-regular maximum.
    """
    state = fit._state
    if not state.nonregular_mask.any():
        return np.ravel(intervals.compute_confidence_intervals(fit, level, "wald", name, {})[name])
    layout = fit._encoder.layout
    standard_errors = constrained_scale.compute_constrained_se(
        layout, state.solution, state.fixed_mask
    )
    limits = constrained_scale.compute_wald_limits(layout, fit._flat_params, standard_errors, level)
    return np.array(limits)[:, 0, get_parameter_index(fit, name)]


def has_maximum(fit: Estimates) -> bool:
    """Return whether a single fit confirmed the supremum of its likelihood, attained or not."""
    return bool(fit._state.has_maximum_mask[0])


def has_diverged(fit: Estimates) -> bool:
    """Return whether the optimiser of a single fit reached a loss that is not finite."""
    return bool(fit._state.solution.has_diverged[0])


def get_final_loglik(fit: Estimates) -> float:
    """Return the log-likelihood at which a single fit stopped, with any penalty or prior."""
    return float(fit._state.maximum_log_likelihood)


def get_iterates(fit: Estimates, parameter_index: int) -> Array:
    """Return an entry's value at each recorded step of a single fit; none if it has no trace."""
    with np.errstate(all="ignore"):
        trace = fit.trace
    if trace is None:
        return np.empty(0)
    return flatten_parameter_values(fit, trace.params, trace.steps.shape)[:, parameter_index]


def get_iterate_logliks(fit: Estimates) -> Array:
    """Return the recorded log-likelihood at each of `get_iterates`."""
    trajectory = _get_trajectory(fit)
    return -trajectory.loss[0, trajectory.step_indices]


def compute_loglik_trace(fit: Estimates) -> tuple[Array, Array]:
    """Return step indices of a single fit, and the penalised log-likelihood of all rows at each."""
    trajectory = _get_trajectory(fit)
    if not _has_minibatch_losses(fit):
        return np.arange(trajectory.loss.shape[1]), -trajectory.loss[0]
    # The recorded losses are estimates from minibatches, whose noise exceeds the gap to be shown.
    iterate_numbers = np.geomspace(1, len(trajectory.step_indices), _MAX_EVALUATED_ITERATE_COUNT)
    indices = np.unique(iterate_numbers.round().astype(int)) - 1
    return trajectory.step_indices[indices], -_compute_losses(fit, trajectory.position[0, indices])


def is_penalised(fit: Estimates) -> bool:
    """Return whether `fit` has a penalty or a prior."""
    return fit._state.spec.penalty is not None or fit.has_prior


def get_fitted_rows(fit: Estimates, purpose: str) -> FittedRows:
    """Return the data of `fit` on the host. Raise ValueError unless it has a finite maximum."""
    check_finite_maximum(fit, purpose)
    ((partition, _),) = fit._state.iter_problems()
    columns, weights = jax.device_get((partition.dataset.columns, partition.dataset.weights))
    weights = np.ones(columns[0].shape[0]) if weights is None else weights
    params = fit._encoder.layout.unpack_params(fit._state.solution.position[0])
    return FittedRows(params, [column[weights > 0] for column in columns], weights[weights > 0])


def sample_quantile_residuals(fit: Estimates, fitted_rows: FittedRows, seed: int) -> Array:
    """Return one quantile residual per unit of weight; for a large total, a random subsample."""
    row_indices = frequency_tables.sample_row_indices(fitted_rows.weights, seed)
    columns = take_leaves(fitted_rows.columns, row_indices)
    return residuals.compute_quantile_residuals(fit, columns, seed)


def compute_mean_survival_band(
    fit: Estimates,
    covariates: Sequence[Array],
    weights: Array,
    times: Array,
    entry_time: float | None,
    level: float,
) -> Array:
    """Compute the weighted mean survival curve of the rows of `covariates`, with its limits.

    Args:
        fit: A single fit.
        covariates: The model's covariate columns.
        weights: One weight per row of `covariates`.
        times: The times at which to evaluate the curve.
        entry_time: The curve is conditional on survival beyond this time, unless it is None.
        level: The confidence level of the pointwise limits.

    Returns:
        Shape (3, times): the curve, then its two limits.
    """
    log_odds = prediction.build_cdf_log_odds(fit, "a survival plot")
    critical_z = compute_critical_z(level)
    with np.errstate(all="ignore"):
        return survival_curves.compute_mean_survival_curve(
            fit._state,
            fit._inference_solution.covariance_factor,
            log_odds,
            (covariates, weights),
            times,
            entry_time,
            critical_z,
        )


def encode_new_covariates(fit: Estimates, *data: Any, **named: Any) -> tuple[Array, ...]:
    """Convert new data, as `Fit.predict` takes them, to NumPy or CSR covariate columns."""
    covariates = fit.model.validate_covariates(fit._encode_new_data(data, named))
    return tuple(array.tocsr() if is_sparse(array) else np.asarray(array) for array in covariates)


def get_response_name(fit: Estimates) -> str:
    return fit._encoder.get_data_names()[fit.model.response]


def has_sampling_weights(fit: Estimates) -> bool:
    return fit._sampling_design.has_sampling_weights


def check_same_likelihood(fits: Sequence[Estimates]) -> None:
    """Raise ValueError unless all fits have the same loss at the first fit's initial position."""
    if any(fit._encoder.layout is not fits[0]._encoder.layout for fit in fits):
        raise ValueError("the fits have different parameters; plot them separately")
    losses = [_compute_losses(fit, fits[0]._state.solution.initial_position)[0] for fit in fits]
    if not np.allclose(losses, losses[0], rtol=1e-5):
        raise ValueError("the fits differ in model, data or penalty; plot them separately")


def _get_trajectory(fit: Estimates) -> SolverTrajectory:
    if fit._state.trajectory is None:
        raise ValueError("the plot needs fit.trace, which is None; fit with trace=True")
    return fit._state.trajectory


def _has_minibatch_losses(fit: Estimates) -> bool:
    """A fit does not keep `batch_size`, so compare a few recorded losses with those of all rows."""
    if not fit._state.uses_custom_optimiser:
        return False
    trajectory = _get_trajectory(fit)
    indices = np.arange(4) * len(trajectory.step_indices) // 4
    recorded_losses = trajectory.loss[0, trajectory.step_indices[indices]]
    losses = _compute_losses(fit, trajectory.position[0, indices])
    return not np.allclose(recorded_losses, losses, rtol=1e-5)


def _locate_parameter(fit: Estimates, parameter_index: int) -> tuple[Slot, int]:
    """Return the slot of an entry, and its coordinate index if the constraint is elementwise."""
    slots = fit._encoder.layout.slots.values()
    slot = next(slot for slot in slots if parameter_index < slot.constrained_slice.stop)
    return slot, slot.unconstrained_offset + parameter_index - slot.constrained_offset


def _compute_losses(fit: Estimates, positions: Array) -> Array:
    """Return the loss of a single fit at each of `positions`, of shape (points, coordinates)."""
    ((_, problem),) = fit._state.iter_problems()
    return problem.compute_loss(np.zeros(len(positions), int), positions)
