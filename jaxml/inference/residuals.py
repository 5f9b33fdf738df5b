"""Residuals of any model, computed from its log-density, its mean and its tail probabilities."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Kind
from jaxml.inference import tails
from jaxml.inference.fit_state import FitState
from jaxml.inference.member_rows import MemberRows
from jaxml.inference.row_derivatives import RowFunction
from jaxml.inference.row_segments import compute_nan_quantiles
from jaxml.models.model import Model
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.logistic import compute_sigmoid_pair
from jaxml.runtime.arrays import Array, is_sparse
from jaxml.solvers import root_finding

_TRUNCATED_TAIL_PROBABILITY = 1e-15
"""The probability in each tail that the computation of a variance omits."""

_QUADRATURE_NODE_COUNTS = 32, 64, 128, 256, 512
_MAX_TERM_COUNT = 100_000
_SATURATING_PREDICTOR_SHIFT = 50.0


@dataclasses.dataclass(frozen=True)
class _BinaryPearsonResidual:
    """The signed square root of the odds against the observed response of one row."""

    model: Model

    def __call__(self, params: ParameterValues, *row: Array) -> Array:
        index = self.model.response
        log_prob = self.model.log_prob
        flipped_row = *row[:index], 1 - row[index], *row[index + 1 :]
        sign = 2 * row[index] - 1
        return sign * jnp.exp((log_prob(params, *flipped_row) - log_prob(params, *row)) / 2)


class ResidualEvaluator:
    """The residuals of some members' `rows`. No member's residuals depend on another's rows."""

    def __init__(self, state: FitState, rows: MemberRows) -> None:
        model = state.spec.model
        columns = rows.dataset.columns
        self._state = state
        self._rows = rows
        self._segments = rows.segments
        self._model = model
        self._layout = state.spec.layout
        self._columns = [array if is_sparse(array) else np.asarray(array) for array in columns]
        response = self._columns[model.response].astype(float)
        self._log_prob_function = RowFunction(
            function=model.log_prob,
            predictors=model.predictors,
            layout=self._layout,
            is_builtin=model.is_builtin,
            columns=self._columns,
            row_count=len(response),
        )
        self._inner_coordinates = self._log_prob_function.compute_inner_coordinates(
            rows.segments.broadcast_to_rows(
                state.solution.position[rows.member_indices].astype(float)
            )
        )
        self._response_shape = response.shape
        self._y = response.ravel()

    def compute_cdf_log_odds(self, y: Array) -> Array:
        """Return the log-odds of P(Y <= y) in each row. `y` may be infinite."""
        finite_y = np.where(np.isinf(y), self._y, y)
        row_function = self._bind_covariates(self._log_odds_function, finite_y)
        return np.where(np.isinf(y), y, row_function.compute_values(self._inner_coordinates))

    def compute_log_prob(self, y: Array) -> Array:
        """Return the log-density of each row with `y` as its response."""
        return self._bind_response(y).compute_values(self._inner_coordinates).ravel()

    def compute_pearson_residuals(self) -> Array:
        """Return (y - mean) / standard deviation for each row.

        If a score is (y - mean) times a constant, as in a GLM, that constant is the derivative of
        the mean divided by the variance. Otherwise the variance is summed or integrated.
        """
        y = self._y
        inner = self._inner_coordinates
        if self._model.columns[self._model.response].kind is Kind.BINARY:
            row_function = dataclasses.replace(
                self._log_prob_function, function=_BinaryPearsonResidual(self._model)
            )
            return row_function.compute_values(inner).ravel()
        mean, mean_jacobian = self._mean_function.compute_values_and_jacobian(inner)
        mean = mean.ravel()
        mean_gradient = mean_jacobian[:, 0]
        deviation = y - mean
        # Test each score for proportionality to (y - mean) at a second value of the response.
        if self._model.discrete:
            probe_y = np.floor(mean) + (y != np.floor(mean) + 1)
        else:
            probe_y = y - deviation / 2
        scores = self._bind_response(y).compute_inner_jacobian(inner)[:, 0]
        probe_scores = self._bind_response(probe_y).compute_inner_jacobian(inner)[:, 0]
        left_side = scores * (probe_y - mean)[:, None]
        right_side = probe_scores * deviation[:, None]
        segments = self._segments
        mean_magnitude = segments.broadcast_to_rows(segments.compute_means(np.abs(left_side)))
        tolerance = 1e-8 * (np.abs(left_side) + mean_magnitude)
        linear_mask = segments.reduce_rows(
            np.logical_and, (np.abs(left_side - right_side) < tolerance) & (mean_gradient != 0)
        )
        entries = np.arange(len(y)), segments.broadcast_to_rows(linear_mask.argmax(1))
        squared_residuals = np.abs(deviation * scores[entries] / mean_gradient[entries])
        residuals = np.sign(deviation) * np.sqrt(squared_residuals)
        nonlinear_mask = segments.repeat_for_rows(~linear_mask.any(1))
        if nonlinear_mask.any():
            evaluator = ResidualEvaluator(self._state, self._rows.select_rows(nonlinear_mask))
            variance = evaluator._compute_variance(mean[nonlinear_mask])
            deviation = deviation[nonlinear_mask]
            residuals[nonlinear_mask] = np.where(deviation == 0, 0, deviation / np.sqrt(variance))
        return residuals

    def compute_deviance_residuals(self) -> Array:
        """Return the signed square root of each row's deviance.

        The deviance is twice the increase in the row's log-likelihood when it is maximised over
        the main linear predictor.
        """
        main_index = self._find_main_coordinate()
        log_prob_function = self._log_prob_function
        if self._is_canonical and self._model.columns[self._model.response].kind is Kind.BINARY:
            # The saturated model gives each row probability 1.
            loglik = log_prob_function.compute_values(self._inner_coordinates).ravel()
            return (2 * self._y - 1) * np.sqrt(-2 * loglik)
        loglik, jacobian = log_prob_function.compute_values_and_jacobian(self._inner_coordinates)
        fitted_predictor = self._inner_coordinates[:, main_index]
        loglik = loglik.ravel()
        score = jacobian[:, 0, main_index]
        score_sign = np.sign(score)
        max_loglik = loglik.copy()
        # A row of weight 0 may hold any value, so it must not decide the scale.
        search_mask = np.isfinite(score) & (score != 0)
        search_indices = np.flatnonzero(search_mask)
        score_magnitudes = self._segments.pad_rows(
            np.where(search_mask, abs(score), np.nan), np.nan
        )
        median_scores = np.nan_to_num(compute_nan_quantiles(score_magnitudes, 0.5), nan=1)
        predictor_scale = self._segments.repeat_for_rows(1 / median_scores)

        def evaluate_negative_score(indices: Array, predictor: Array) -> Array:
            """Return minus the scaled score of `search_indices[indices]`; update `max_loglik`."""
            row_indices = search_indices[indices]
            inner = self._inner_coordinates[row_indices]
            inner[:, main_index] = predictor
            row_function = log_prob_function.select_rows(row_indices)
            trial_loglik, trial_jacobian = row_function.compute_values_and_jacobian(inner)
            trial_loglik = trial_loglik.ravel()
            trial_score = trial_jacobian[:, 0, main_index]
            max_loglik[row_indices] = np.fmax(max_loglik[row_indices], trial_loglik)
            # The score is also zero outside the range of a parameter.
            out_of_range_mask = (trial_score == 0) & ~(trial_loglik >= loglik[row_indices])
            return np.where(out_of_range_mask, np.nan, -trial_score * predictor_scale[row_indices])

        if self._model.discrete:
            # A probability cannot exceed 1, so a row that reaches 1 here has its supremum at
            # infinity and needs no search.
            saturated_predictor = fitted_predictor + _SATURATING_PREDICTOR_SHIFT * score_sign
            evaluate_negative_score(
                np.arange(len(search_indices)), saturated_predictor[search_indices]
            )
            search_indices = search_indices[max_loglik[search_indices] < -1e-14]
        second_guess = fitted_predictor + predictor_scale * score_sign
        root_finding.find_bracketed_roots(
            evaluate_negative_score,
            fitted_predictor[search_indices],
            second_guess[search_indices],
            1e-8,
        )
        residual_sign = score_sign * self._compute_response_sign(main_index)
        return residual_sign * np.sqrt(2 * (max_loglik - loglik))

    @property
    def _is_canonical(self) -> bool:
        """Whether the main predictor is the natural parameter of a built-in exponential family."""
        return self._model.is_builtin and any(
            predictor.has_canonical_link for predictor in self._model.predictors[:1]
        )

    @functools.cached_property
    def _mean_function(self) -> RowFunction:
        return self._bind_covariates(self._model.get_prediction_function("mean"))

    @functools.cached_property
    def _log_odds_function(self) -> tails.CdfLogOdds:
        return tails.CdfLogOdds(self._model, self._response_shape[1:])

    def _bind_covariates(
        self,
        function: Callable[..., Array],
        *extra_columns: Array,
        row_function_factory: Callable[..., RowFunction] = RowFunction,
    ) -> RowFunction:
        """Return the row function of `function(params, *covariates, *extra_columns)`."""
        predictors, is_builtin = self._model.get_covariate_call_options()
        covariates = [self._columns[index] for index in self._model.covariate_indices]
        columns = [*covariates, *extra_columns]
        return row_function_factory(
            function, predictors, self._layout, is_builtin, columns, len(self._y)
        )

    def _bind_response(self, y: Array) -> RowFunction:
        """Return the row function of the log-density, with `y` as the response column."""
        columns = list(self._columns)
        columns[self._model.response] = y.reshape(self._response_shape)
        return dataclasses.replace(self._log_prob_function, columns=columns)

    def _find_main_coordinate(self) -> int:
        """Return the index of the inner coordinate that is free in the saturated model."""
        model = self._model
        slots = self._layout.slots
        if model.predictors and self._log_prob_function.predictor_slices[0].stop == 1:
            return 0
        name = model.regress_on or (next(iter(slots)) if len(slots) == 1 else "")
        if model.predictors or name not in slots or slots[name].unconstrained_shape:
            raise ValueError(
                f"deviance residuals need one linear predictor to vary, which {model.name} lacks; "
                'use kind="quantile"'
            )
        return slots[name].unconstrained_offset

    def _compute_response_sign(self, inner_index: int) -> Array:
        """Return -1 in the rows of a member whose response decreases with a coordinate, else 1."""
        model = self._model
        inner = self._inner_coordinates
        segments = self._segments
        if self._is_canonical:
            return 1
        signs = np.zeros(len(inner))
        if model.mean:
            jacobian = self._mean_function.compute_inner_jacobian(inner)
            signs = np.nan_to_num(np.sign(jacobian[:, 0, inner_index]))
        undecided_mask = ~segments.reduce_rows(np.logical_or, signs != 0)
        if undecided_mask.any() and (model.log_cdf or model.log_sf):
            row_function = self._bind_covariates(self._log_odds_function, self._y)
            jacobian = row_function.compute_inner_jacobian(inner)
            cdf_signs = np.nan_to_num(np.sign(jacobian[:, 0, inner_index]))
            signs = np.where(segments.broadcast_to_rows(undecided_mask), -cdf_signs, signs)
        return segments.broadcast_to_rows(np.where(segments.reduce_rows(np.add, signs) < 0, -1, 1))

    def _compute_quantiles(self, probability: float) -> Array:
        is_discrete = self._model.discrete
        segments = self._segments
        responses = segments.sample_rows(self._y, tails.TYPICAL_SAMPLE_SIZE)
        low, high = tails.select_typical_responses(responses, is_discrete)
        factory = functools.partial(
            tails.QuantileFunction,
            initial_guesses=(segments.broadcast_to_rows(low), segments.broadcast_to_rows(high)),
            is_discrete=is_discrete,
        )
        row_function = self._bind_covariates(
            self._log_odds_function,
            np.full(len(self._y), probability),
            row_function_factory=factory,
        )
        return row_function.compute_values(self._inner_coordinates)

    def _compute_variance(self, mean: Array) -> Array:
        """Return each row's variance, or NaN where a tail is too heavy for it to converge."""
        lower_bound = self._compute_quantiles(_TRUNCATED_TAIL_PROBABILITY)
        upper_bound = self._compute_quantiles(1 - _TRUNCATED_TAIL_PROBABILITY)
        if self._model.discrete:
            return self._sum_discrete_variance(mean, lower_bound, upper_bound)
        return self._integrate_variance(mean, lower_bound, upper_bound)

    def _integrate_variance(self, mean: Array, lower_bound: Array, upper_bound: Array) -> Array:
        """Integrate 2 d^2 P(Y is beyond distance d) over log d, on each side of `mean`."""
        min_distance = 1e-5 * (self._compute_quantiles(0.75) - self._compute_quantiles(0.25))
        log_range_by_sign = {
            sign: np.log(sign * (bound - mean) / min_distance)
            for sign, bound in ((-1, lower_bound), (1, upper_bound))
        }

        def evaluate_integrand(range_fraction: float) -> Array:
            total = np.zeros(len(mean))
            for sign, log_range in log_range_by_sign.items():
                distance = min_distance * np.exp(range_fraction * log_range)
                log_odds = self.compute_cdf_log_odds(mean + sign * distance)
                tail_probability = compute_sigmoid_pair(-sign * log_odds)[0]
                total += log_range * distance**2 * tail_probability
            return total

        segments = self._segments
        variance = np.full(len(mean), np.inf)
        relative_change = np.full(len(mean), np.inf)
        active_mask = np.ones(len(mean), bool)
        for node_count in _QUADRATURE_NODE_COUNTS:
            rule = zip(*np.polynomial.legendre.leggauss(node_count), strict=True)
            integral = sum(weight * evaluate_integrand((1 + node) / 2) for node, weight in rule)
            np.copyto(relative_change, np.abs(variance / integral - 1), where=active_mask)
            np.copyto(variance, integral, where=active_mask)
            active_mask = segments.broadcast_to_rows(
                segments.reduce_rows(np.logical_or, relative_change > 1e-6)
            )
            if not active_mask.any():
                break
        converged_mask = (relative_change < 1e-4) & (evaluate_integrand(1) < 1e-3 * variance)
        return np.where(converged_mask, variance, np.nan)

    def _sum_discrete_variance(self, mean: Array, y: Array, upper_bound: Array) -> Array:
        """Sum P(y) (y - `mean`)^2 up to `upper_bound`. `y` starts the sum and is overwritten."""
        total = np.zeros(len(y))
        summable_mask = upper_bound - y < _MAX_TERM_COUNT
        row_indices = np.flatnonzero(summable_mask)
        total[~summable_mask] = np.nan
        while len(row_indices):
            row_function = self._bind_response(y).select_rows(row_indices)
            log_probs = row_function.compute_values(self._inner_coordinates[row_indices]).ravel()
            total[row_indices] += np.exp(log_probs) * (y[row_indices] - mean[row_indices]) ** 2
            y[row_indices] += 1
            row_indices = row_indices[y[row_indices] <= upper_bound[row_indices]]
        return total
