"""Goodness-of-fit plots, which compare the fitted distribution with the data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import checks
from jaxml.data.columns import Kind
from jaxml.models import row_functions
from jaxml.models.combinators.composition import replace_response
from jaxml.models.model import Model
from jaxml.naive_bayes import NaiveBayes
from jaxml.parameters.linked_values import ParameterValues
from jaxml.plot import canvas, inspection
from jaxml.plot.canvas import ArtistOptions, Axes
from jaxml.results.fit import Fit
from jaxml.results.observations import extract_observations, is_censored
from jaxml.runtime.arrays import Array, FloatArray

_MAX_BAR_COUNT = 60
_CURVE_POINT_COUNT = 300
_BAR_STYLE: ArtistOptions = {"color": "0.8", "edgecolor": "white", "lw": 0.5}


class _FittedSample(NamedTuple):
    """The model and estimates of a fit, and its data rows of positive weight."""

    model: Model
    params: ParameterValues
    columns: Sequence[Array]
    weights: Array

    @property
    def response(self) -> Array:
        return self.columns[self.model.response].astype(float).ravel()

    def apply_to_rows(
        self, function: Callable[..., Array], columns: Sequence[Array] | None = None
    ) -> Array:
        """Return `function(params, *row)` for each row of `columns`, or else of the fitted data."""
        return row_functions.apply_to_rows(
            function, self.params, columns or self.columns, self.model.predictors, is_builtin=False
        )


def density(fit: Fit, *, bins: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """Plot the fitted density or probability mass function over a histogram of the response.

    For a regression the curve is the weighted mean of the conditional densities of the rows, which
    is what the histogram estimates.

    Args:
        fit: A single fit with a finite maximum.
        bins: As for `numpy.histogram`. By default a count response that spans at most 60 values
            has one bar per value. A response of class labels always has one bar per class.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `fit` is a batch or has no finite maximum; if its model is a plain function
            or naive Bayes; or if its response is a vector, is censored or has delayed entry.
    """
    sample = _get_fitted_sample(fit, "a density plot")
    model = sample.model
    y = sample.response
    row_proportions = sample.weights / sample.weights.sum()
    has_class_labels = model.columns[model.response].kind in (Kind.BINARY, Kind.CLASS)
    classes = [0, 1] if fit.classes is None else fit.classes.tolist()
    low, high = (0, len(classes) - 1) if has_class_labels else (y.min(), y.max())
    ax = canvas.ensure_axes(ax)
    ax.set_ymargin(0.15)
    if has_class_labels or (model.discrete and bins is None and high - low < _MAX_BAR_COUNT):
        grid = np.arange(low, high + 1)
        proportions = np.bincount((y - low).astype(int), row_proportions, len(grid))
        bars = ax.bar(grid, proportions, **_BAR_STYLE)
        (line,) = ax.plot(grid, _compute_fitted_density(sample, grid), "o", ms=5)
        canvas.set_integer_ticks(ax.xaxis)
    else:
        if bins is None:
            bin_edges = _compute_bin_edges(y, model.discrete)
        else:
            bin_edges = np.histogram_bin_edges(y, bins)
        bar_heights = np.histogram(y, bin_edges, weights=row_proportions)[0] / np.diff(bin_edges)
        bars = ax.bar(bin_edges[:-1], bar_heights, np.diff(bin_edges), align="edge", **_BAR_STYLE)
        grid = np.linspace(low, high, _CURVE_POINT_COUNT)
        grid = np.unique(grid.round()) if model.discrete else grid
        densities = _compute_fitted_density(sample, grid)
        (line,) = ax.plot(grid, densities, lw=2)
        # Limit the y axis, so that the histogram stays legible if the density has a pole.
        if densities.max() > 2 * bar_heights.max():
            ax.set_ylim(0, 2 * bar_heights.max())
    if has_class_labels:
        ax.set_xticks(grid, list(map(str, classes)), **canvas.LITERAL_TEXT_OPTIONS)
    y_label = "probability" if model.discrete else "density"
    canvas.set_axis_labels(ax, x=model.columns[model.response].name, y=y_label)
    canvas.add_legend(ax, {bars[0]: "data", line: "fitted"})
    return ax


def qq(fit: Fit, *, level: float = 0.95, seed: int = 0, ax: Axes | None = None) -> Axes:
    """Plot the quantile residuals against the quantiles of the standard normal distribution.

    The residual of a row is the normal quantile of its fitted CDF, and is standard normal if the
    model is correct. For a discrete or censored response, the CDF value is drawn at random from the
    range that the observation allows.

    Args:
        fit: A single fit with a finite maximum. Any weights must be integer frequencies.
        level: The probability that the band contains each point if the parameters are known.
            Estimating the parameters usually moves the points closer to the diagonal.
        seed: Seed for randomised residuals, and for subsampling a large frequency table.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `level` is not between 0 and 1; if `fit` is a batch, has no finite maximum,
            or has sampling weights or fractional weights; if its model has no CDF of a scalar
            response; or if a residual is not finite.
    """
    from scipy.special import betaincinv, ndtri

    if inspection.has_sampling_weights(fit):
        raise ValueError("a Q-Q plot's band is valid for frequency weights, not sampling weights")
    tail_probability = (1 - checks.check_confidence_level(level)) / 2
    residuals = np.sort(_compute_quantile_residuals(fit, seed))
    residual_count = len(residuals)
    ranks = np.arange(1, residual_count + 1)
    normal_quantiles = ndtri((ranks - 0.5) / residual_count)
    # The band is smooth, so evaluate it only at ranks that are evenly spaced along the x axis.
    grid = np.linspace(normal_quantiles[0], normal_quantiles[-1], _CURVE_POINT_COUNT)
    band_indices = np.unique(np.searchsorted(normal_quantiles, grid))
    # The order statistic of rank k among n uniform variables is Beta(k, n + 1 - k).
    uniform_band = betaincinv(
        ranks[band_indices],
        residual_count - band_indices,
        [[tail_probability], [1 - tail_probability]],
    )
    band = ndtri(uniform_band)
    ax = canvas.ensure_axes(ax)
    band_label = f"{100 * level:g}% pointwise band"
    ax.fill_between(normal_quantiles[band_indices], *band, color="0.88", lw=0, label=band_label)
    ax.axline((0, 0), slope=1, color="black", lw=0.8)
    ax.plot(normal_quantiles, residuals, "o", ms=3, rasterized=residual_count > 5000)
    is_randomised = fit.model.discrete or is_censored(fit.model)
    y_label = "randomised quantile residual" if is_randomised else "quantile residual"
    if residual_count < fit.nobs:
        y_label += f" ({residual_count:,} of {fit.nobs:,} sampled)"
    canvas.set_axis_labels(ax, x="standard normal quantile", y=y_label)
    canvas.add_legend(ax, loc="upper left")
    return ax


def _check_single_response(fit: Fit, purpose: str) -> None:
    if not fit.model.has_independent_rows or isinstance(fit.model, NaiveBayes):
        raise ValueError(f"{purpose} needs a Model of one response; {fit.model.name} is not")


def _get_fitted_sample(fit: Fit, purpose: str) -> _FittedSample:
    """Return the sample of `fit`, after checking that its response is a fully observed scalar."""
    _check_single_response(fit, purpose)
    params, columns, weights = inspection.get_fitted_rows(fit, purpose)
    observations = extract_observations(fit.model, columns)
    if not observations.is_fully_observed:
        raise ValueError(
            f"{purpose} does not support censored rows or delayed entry; use plot.survival"
        )
    if np.prod(columns[fit.model.response].shape[1:]) != 1:
        raise ValueError(f"{purpose} needs one number per row, but the response is a vector")
    return _FittedSample(fit.model, params, columns, weights)


def _compute_bin_edges(y: FloatArray, is_discrete: bool) -> FloatArray:
    bin_count = min(_MAX_BAR_COUNT, int(np.ceil(2 * len(y) ** (1 / 3))))
    if not is_discrete:
        return np.histogram_bin_edges(y, bin_count)
    # Every bin must contain the same number of integers, or the bar heights would alternate.
    bin_width = np.ceil((np.ptp(y) + 1) / bin_count)
    return y.min() - 0.5 + bin_width * np.arange(np.ptp(y) // bin_width + 2)


def _compute_fitted_density(sample: _FittedSample, grid: Array) -> Array:
    """Return the fitted density at each response in `grid`, averaged over the covariate rows."""
    model = sample.model
    response = sample.columns[sample.model.response]

    @jax.jit
    def compute_row_density(params: ParameterValues, *row: Array) -> Array:
        is_in_support = jnp.all(model.support.holds(*row)) if model.support else True
        return jnp.where(is_in_support, jnp.exp(model.log_prob(params, *row)), 0).sum()

    def build_exact_observations(columns: Sequence[Array], y: Array) -> Sequence[Array]:
        """Return `columns` with `y` as the response and as any upper limit of its interval."""
        pairs = zip(model.columns, replace_response(model, columns, y), strict=True)
        return [y if column.kind is Kind.LIMIT else array for column, array in pairs]

    if not model.covariate_indices:
        # False in every column, so that the censoring flags are off.
        placeholders = [np.zeros(len(grid), bool)] * len(sample.columns)
        grid_columns = build_exact_observations(placeholders, grid.reshape(-1, *response.shape[1:]))
        return sample.apply_to_rows(compute_row_density, grid_columns)

    def compute_mean_density(y: float) -> Array:
        columns = build_exact_observations(sample.columns, np.full(response.shape, y))
        row_densities = sample.apply_to_rows(compute_row_density, columns)
        return np.average(row_densities, weights=sample.weights)

    return np.array([compute_mean_density(y) for y in grid])


def _compute_quantile_residuals(fit: Fit, seed: int) -> Array:
    _check_single_response(fit, "a Q-Q plot")
    fitted_rows = inspection.get_fitted_rows(fit, "a Q-Q plot")
    if np.any(fitted_rows.weights % 1):
        raise ValueError("a Q-Q plot needs whole-number weights, since they are row frequencies")
    residuals = inspection.sample_quantile_residuals(fit, fitted_rows, seed)
    if nonfinite_count := np.count_nonzero(~np.isfinite(residuals)):
        raise ValueError(
            f"the fitted CDF is 0, 1 or NaN for {nonfinite_count:,} rows, which have no residual"
        )
    return residuals
