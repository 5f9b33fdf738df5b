"""The mean survival curve of a population of rows, conditional on survival to an entry time."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxml.inference import identification, tails
from jaxml.inference.fit_state import FitState
from jaxml.runtime.arrays import Array


def compute_mean_survival_curve(
    state: FitState,
    covariance_factor: Array,
    log_odds: tails.CdfLogOdds,
    population: tuple[Sequence[Array], Array],
    times: Array,
    entry_time: float | None,
    z: float,
) -> Array:
    """Return the curve and its lower and upper limits, as (3, times).

    `population` is the covariates and their row weights. At each time, a limit is the curve with
    the parameters moved `z` standard errors in the direction that changes it most.
    """
    covariates, weights = population
    predictors, is_builtin = log_odds.model.get_covariate_call_options()
    row_function = tails.SurvivalFunction(
        log_odds, predictors, state.spec.layout, is_builtin, covariates, len(weights)
    )
    position = state.solution.position.astype(float)
    null_basis = identification.build_complete_null_basis(state.solution)
    (factor,), irregular_mask = identification.mask_covariance_factor(state, covariance_factor)
    fitted_inner = row_function.compute_inner_coordinates(position)

    def bind_time(time: float) -> tails.SurvivalFunction:
        return dataclasses.replace(row_function, columns=[*covariates, np.full(len(weights), time)])

    def sum_surviving_weight(time: float, inner: Array) -> float:
        return weights @ bind_time(time).compute_values(inner)

    def compute_survival(time: float, inner: Array) -> float:
        if entry_time is None:
            entry_weight = weights.sum()
        else:
            entry_weight = sum_surviving_weight(entry_time, inner)
        return sum_surviving_weight(time, inner) / entry_weight

    def compute_log_gradient(time: float) -> Array:
        """Return the gradient of the logarithm of the surviving weight, at the estimate."""
        jacobian = bind_time(time).compute_inner_jacobian(fitted_inner)
        vjp = row_function.compute_summed_vjp(weights[:, None, None] * jacobian)
        gradient = (vjp * row_function.compute_constraint_derivatives(position))[0]
        return gradient / sum_surviving_weight(time, fitted_inner)

    curve = np.empty((3, len(times)))
    entry_gradient = 0 if entry_time is None else compute_log_gradient(entry_time)
    for column, time in zip(curve.T, times, strict=True):
        gradient = compute_log_gradient(time) - entry_gradient
        whitened_gradient = gradient @ factor
        step = z * factor @ np.nan_to_num(whitened_gradient / np.linalg.norm(whitened_gradient))
        column[:] = [
            compute_survival(time, row_function.compute_inner_coordinates(position + sign * step))
            for sign in (0, -1, 1)
        ]
        is_irregular = (irregular_mask & (gradient != 0)).any()
        if (
            is_irregular
            or identification.compute_directional_derivatives(gradient, null_basis[0]).any()
        ):
            column[1:] = np.nan
    return curve
