"""Survival probabilities and quantiles of any model that has a log-CDF or log-survival function.

Both come from one compiled function of a row: the log-odds that the response is at most y.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxml.inference.row_derivatives import RowFunction
from jaxml.inference.row_segments import compute_nan_quantiles
from jaxml.models.model import Model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.logistic import compute_sigmoid_pair
from jaxml.runtime.arrays import Array, take_leaves
from jaxml.solvers import root_finding

TYPICAL_SAMPLE_SIZE = 64
_LOG_ODDS_TOLERANCE = 1e-12
_MAX_ROW_COUNT_WITHOUT_PILOT = 4096
_PILOT_ROW_COUNT = 64
_MAX_STEP_ADJUSTMENTS = 4
_LOG_ODDS_STEP = 1e-4
"""The change in the log-odds over which their derivative in y is measured."""


@dataclasses.dataclass(frozen=True)
class CdfLogOdds:
    """log P(Y <= y) - log P(Y > y), as a function of `(params, *covariates, y)`.

    This scale preserves the relative precision of both tails.

    Attributes:
        response_shape: The shape of one row's response, which has one element.
    """

    model: Model
    response_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.model.log_sf:
            self.model.require_function("log_cdf", "log-CDF or log-survival function")

    def __call__(self, params: ParameterValues, *row: Array) -> Array:
        model = self.model
        values_by_index = dict(zip(model.covariate_indices, row, strict=False))
        values_by_index[model.response] = jnp.reshape(row[-1], self.response_shape)
        full_row = [
            values_by_index.get(index, jnp.zeros(())) for index in range(len(model.columns))
        ]
        log_tail_function = model.log_cdf or model.require_function("log_sf", "log-CDF")
        log_tail = log_tail_function(params, *full_row)
        if model.log_cdf and model.log_sf:
            return jnp.reshape(log_tail - model.log_sf(params, *full_row), ())
        log_complement = jnp.log(-jnp.expm1(jnp.minimum(log_tail, 0)))
        log_odds = jnp.reshape(log_tail - log_complement, ())
        return log_odds if model.log_cdf else -log_odds


@dataclasses.dataclass(frozen=True)
class SurvivalFunction(RowFunction):
    """P(Y > t), where `function` is a `CdfLogOdds` and t is the last of `columns`."""

    def compute_values(self, inner: Array) -> Array:
        return compute_sigmoid_pair(super().compute_values(inner))[1]

    def compute_values_and_jacobian(self, inner: Array) -> tuple[Array, Array]:
        log_odds, jacobian = super().compute_values_and_jacobian(inner)
        cdf, survival = compute_sigmoid_pair(log_odds)
        sigmoid_derivative = (cdf * survival)[:, None, None]
        return survival, np.where(sigmoid_derivative == 0, 0, -sigmoid_derivative * jacobian)


@dataclasses.dataclass(frozen=True)
class QuantileFunction(RowFunction):
    """The least y with P(Y <= y) >= q, where `function` is a `CdfLogOdds` and q is the last column.

    Attributes:
        initial_guesses: Two typical responses from which the root finder starts, each of shape
            (rows,) or (1,).
        is_discrete: If True, the Jacobian gives only the direction in which the quantile increases.
    """

    initial_guesses: tuple[Array, Array]
    is_discrete: bool

    def compute_values(self, inner: Array) -> Array:
        return _extract_quantiles(self._find_level_crossing(inner))

    def compute_values_and_jacobian(self, inner: Array) -> tuple[Array, Array]:
        """Return the quantiles, and their Jacobian by the implicit function theorem."""
        crossing = self._find_level_crossing(inner)
        y = crossing.upper_bound
        log_odds, jacobian = self._bind_response(y).compute_values_and_jacobian(inner)
        if not self.is_discrete:
            derivative = self._estimate_log_odds_derivative(inner, y, crossing.derivative)
            jacobian = jacobian / derivative[:, None, None]
            jacobian[_find_atoms_at_zero(crossing)] = 0
        # At the top of a finite support the log-odds are infinite, so use those at y - 1.
        elif (top_mask := np.isinf(log_odds)).any():
            jacobian[top_mask] = self._bind_response(y - 1).compute_inner_jacobian(inner)[top_mask]
        return _extract_quantiles(crossing), -jacobian

    def _estimate_log_odds_derivative(self, inner: Array, y: Array, secant_slope: Array) -> Array:
        """Return the derivative of the log-odds in `y`, or NaN if no suitable step is found.

        It is a central difference, since a tail function need not have a derivative rule in `y`.
        """
        step = np.nan_to_num(_LOG_ODDS_STEP / np.abs(secant_slope), posinf=0)
        for _ in range(_MAX_STEP_ADJUSTMENTS):
            step = np.maximum(step, 4 * np.spacing(np.abs(y)))
            upper_y = y + step
            lower_y = y - step
            upper_log_odds = self._bind_response(upper_y).compute_values(inner)
            lower_log_odds = self._bind_response(lower_y).compute_values(inner)
            difference = upper_log_odds - lower_log_odds
            # `secant_slope` may be pure rounding error, or come from a distant point.
            bad_step_mask = np.abs(np.log(np.abs(difference) / _LOG_ODDS_STEP)) > 3
            if not bad_step_mask.any():
                break
            step *= np.clip(2 * _LOG_ODDS_STEP / np.abs(difference), 1e-6, 1e6)
        return np.where(bad_step_mask, np.nan, difference / (upper_y - lower_y))

    def _bind_response(self, y: Array) -> RowFunction:
        """Return the plain `RowFunction` of the log-odds at `y`."""
        columns = [*self.columns[:-1], y]
        return RowFunction(
            self.function, self.predictors, self.layout, self.is_builtin, columns, self.row_count
        )

    def _find_level_crossing(self, inner: Array) -> root_finding.RootResult:
        """Find, for each row, the y at which the log-odds reach those of its probability q."""
        target_log_odds = np.log(self.columns[-1]) - np.log1p(-self.columns[-1])
        is_positive = bool(np.all(self.initial_guesses[0] > 0)) and not self.is_discrete
        if is_positive:
            log_odds_at_zero = self._bind_response(0 * target_log_odds).compute_values(inner)
            is_positive = bool(np.all(log_odds_at_zero == -np.inf))

        def solve_rows(row_indices: Array, guesses: list[Array]) -> root_finding.RootResult:
            def compute_residuals(indices: Array, y: Array) -> Array:
                if len(indices) == self.row_count:
                    return self._bind_response(y).compute_values(inner) - target_log_odds
                active_indices = row_indices[indices]
                subset = self.select_rows(active_indices)
                subset = dataclasses.replace(subset, columns=[*subset.columns[:-1], y])
                log_odds = subset.compute_values(inner[active_indices])
                return log_odds - target_log_odds[active_indices]

            return root_finding.find_bracketed_roots(
                compute_residuals,
                guesses[0],
                guesses[1],
                _LOG_ODDS_TOLERANCE,
                is_integer=self.is_discrete,
                is_log_scale=is_positive,
            )

        guesses = [np.full(self.row_count, guess) for guess in self.initial_guesses]
        if self.row_count > _MAX_ROW_COUNT_WITHOUT_PILOT and not self.is_discrete:
            pilot_indices = np.random.default_rng(0).integers(self.row_count, size=_PILOT_ROW_COUNT)
            pilot_result = solve_rows(pilot_indices, take_leaves(guesses, pilot_indices))
            extrapolated_guesses = _extrapolate_guesses(
                pilot_result, pilot_indices, inner, target_log_odds, is_log_scale=is_positive
            )
            guesses = extrapolated_guesses or guesses
        return solve_rows(np.arange(self.row_count), guesses)


def _extract_quantiles(crossing: root_finding.RootResult) -> Array:
    y = np.where(_find_atoms_at_zero(crossing), 0, crossing.upper_bound)
    return np.where(crossing.is_defined, y, np.nan)


def _extrapolate_guesses(
    pilot_result: root_finding.RootResult,
    pilot_indices: Array,
    inner: Array,
    target_log_odds: Array,
    is_log_scale: bool,
) -> list[Array] | None:
    """Return two close guesses for every row, or None unless the pilot's quantiles are linear.

    They are linear in `inner` for a location or scale family. The root finder then takes two steps.
    """
    regressors = np.column_stack(
        [np.ones(len(target_log_odds)), inner, target_log_odds, target_log_odds**2]
    )
    quantiles = pilot_result.upper_bound
    y = np.log(quantiles) if is_log_scale else quantiles
    if not (
        np.isfinite(regressors).all() and np.isfinite(y).all() and pilot_result.is_defined.all()
    ):
        return None
    predicted_y = regressors @ np.linalg.lstsq(regressors[pilot_indices], y)[0]
    step = _LOG_ODDS_STEP / np.median(pilot_result.derivative * (quantiles if is_log_scale else 1))
    if not np.abs(predicted_y[pilot_indices] - y).max() < step < np.inf:
        return None
    return [np.exp(guess) if is_log_scale else guess for guess in (predicted_y + step, predicted_y)]


def get_smallest_normal_float() -> float:
    """Return the smallest normal float. Compiled code flushes smaller magnitudes to 0."""
    return float(jnp.finfo(jnp.result_type(float)).tiny)


def _find_atoms_at_zero(crossing: root_finding.RootResult) -> Array:
    """Return the mask of rows whose probability falls within an atom at 0, as in a hurdle model."""
    jump_mask = crossing.is_defined & (crossing.lower_bound < crossing.upper_bound)
    return jump_mask & (np.abs(crossing.upper_bound) < get_smallest_normal_float())


def select_typical_responses(responses: Array, is_discrete: bool) -> tuple[Array, Array]:
    """Return two increasing values for each member, from `responses` of shape (members, rows).

    They are near the quartiles of the member's finite, non-zero responses.
    """
    sample = responses[:, :: responses.shape[1] // TYPICAL_SAMPLE_SIZE + 1].astype(float)
    sample = np.sort(np.where(np.isfinite(sample) & (sample != 0), sample, np.nan), axis=1)
    sample[:, 1:][sample[:, 1:] == sample[:, :-1]] = np.nan
    low = np.nan_to_num(compute_nan_quantiles(sample, 0.25), nan=1)
    high = compute_nan_quantiles(sample, 0.75)
    if is_discrete:
        low = np.floor(low)
        high = np.ceil(high)
    increment = 1 if is_discrete else np.where(low == 0, 1, np.abs(low) / 100)
    return low, np.where(high > low, high, low + increment)
