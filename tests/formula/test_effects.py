"""Average marginal effects of terms that vary on another scale than their variable does."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxml

ROW_COUNT = 60


def draw_lognormal(rng, log_median, log_sd, zero_count=0):
    x = rng.lognormal(log_median, log_sd, ROW_COUNT)
    x[:zero_count] = 0
    return x


@pytest.mark.parametrize(
    ("term", "transform", "derivative", "lognormal_args"),
    [
        ("np.log1p(x)", np.log1p, lambda x: 1 / (1 + x), (25, 1, 9)),
        ("np.log(x + 0.01)", lambda x: np.log(x + 0.01), lambda x: 1 / (x + 0.01), (12, 1, 9)),
        ("np.arcsinh(x)", np.arcsinh, lambda x: 1 / np.hypot(1, x), (15, 2, 9)),
        ("np.log(x)", np.log, lambda x: 1 / x, (0, 12)),
        ("center(np.log10(x))", np.log10, lambda x: 1 / (x * np.log(10)), (-40, 9)),
        ("np.sqrt(x)", np.sqrt, lambda x: 0.5 / np.sqrt(x), (0, 6)),
        ("I(1 / x)", np.reciprocal, lambda x: -(x**-2), (0, 4)),
        ("I(x ** 2)", np.square, lambda x: 2 * x, (0, 1, 9)),
        ("I(x ** 1.5)", lambda x: x**1.5, lambda x: 1.5 * np.sqrt(x), (0, 1, 9)),
        ("center(np.log(x))", np.log, lambda x: 1 / x, (21, 1e-3)),
        ("x", np.positive, np.ones_like, (0, 6)),
    ],
)
def test_linear_effect_matches_derivative(rng, term, transform, derivative, lognormal_args):
    x = draw_lognormal(rng, *lognormal_args)
    column = transform(x)
    y = (column - column.mean()) / column.std() + rng.normal(size=ROW_COUNT)
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {term}", {"x": x, "y": y})
    effects = fit.effects()
    mean_derivative = derivative(x).mean()
    assert_allclose(effects.estimate["x"], fit.params[term] * mean_derivative, rtol=1e-5)
    assert_allclose(effects.se["x"], fit.se[term] * abs(mean_derivative), rtol=1e-5)


def test_logistic_effect_of_logarithm_in_interaction(rng):
    x = draw_lognormal(rng, 5, 8)
    z = rng.normal(size=ROW_COUNT)
    frame = {"x": x, "z": z, "y": rng.random(ROW_COUNT) < special.expit(np.log(x) / 8)}
    fit = jaxml.fit_formula(jaxml.logistic, "y ~ np.log(x) * z", frame)
    probability = fit.predict()
    predictor_derivatives = (fit.params["np.log(x)"] + fit.params["np.log(x):z"] * z) / x
    expected = np.mean(probability * (1 - probability) * predictor_derivatives)
    assert_allclose(fit.effects().estimate["x"], expected, rtol=1e-5)


def test_effect_of_shifted_logarithm_at_zero(rng):
    x = draw_lognormal(rng, 20, 1)
    fit = jaxml.fit_formula(jaxml.linear, "y ~ np.log1p(x)", {"x": x, "y": rng.normal(np.log(x))})
    assert_allclose(fit.effects({"x": 0}).estimate["x"], fit.params["np.log1p(x)"], rtol=1e-5)


def test_infinite_derivative_gives_nan_effect(rng):
    x = draw_lognormal(rng, 20, 1, zero_count=1)
    frame = {"x": x, "y": rng.normal(size=ROW_COUNT)}
    fit = jaxml.fit_formula(jaxml.linear, "y ~ I(1 + np.sqrt(x))", frame)
    with pytest.warns(jaxml.FitWarning, match="infinitely steep"):
        assert np.isnan(fit.effects().estimate["x"])


@pytest.mark.parametrize(
    ("term", "key"), [("I(flag.shift(1, fill_value=False))", "flag[True]"), ("np.cumsum(z)", "z")]
)
def test_row_dependent_term_gives_nan_effect(rng, term, key):
    x, z, y = rng.normal(size=(3, ROW_COUNT))
    frame = {"x": x, "z": z, "flag": z > 0, "y": y}
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ x + {term}", frame)
    with pytest.warns(jaxml.FitWarning, match="reads it in other rows"):
        estimate = fit.effects().estimate
    assert np.isnan(estimate[key])
    assert_allclose(estimate["x"], fit.params["x"], rtol=1e-6)


def test_effect_of_shifted_logarithm_in_custom_model(rng):
    def compute_mean(params, x):
        return params["slope"] * jnp.log1p(x)

    model = jaxml.Model(
        lambda params, x, y: -0.5 * (y - compute_mean(params, x)) ** 2,
        {"slope": 0.0},
        mean=compute_mean,
    )
    x = draw_lognormal(rng, 20, 3, zero_count=9)
    fit = jaxml.fit(model, x, rng.normal(np.log1p(x)))
    expected = fit.params["slope"] * np.mean(1 / (1 + x))
    assert_allclose(fit.effects().estimate["x"], expected, rtol=1e-5)


def test_effects_of_a_factor_with_many_levels_match_direct_averages(rng):
    """Its columns and their shifts are stored as sparse matrices."""
    data = {"level": np.arange(800) % 40, "x": rng.normal(size=800)}
    data["y"] = rng.poisson(np.exp(1 + data["x"] / 4 + data["level"] / 40))
    fit = jaxml.fit_formula(jaxml.poisson, "y ~ x + C(level)", data)
    effects = fit.effects()
    params = np.array(list(fit.params.values()))
    level_columns = np.eye(40)[:, 1:]

    def average_mean_and_gradient(level):
        design = np.c_[np.ones(800), data["x"], np.tile(level_columns[level], (800, 1))]
        means = np.exp(design @ params)
        return np.append(means.mean(), means @ design / 800)

    averages = np.array(list(map(average_mean_and_gradient, range(40))))
    differences = averages[1:] - averages[0]
    gradients = differences[:, 1:]
    table = [[effects.estimate[name], effects.se[name]] for name in effects.estimate if name != "x"]
    expected = np.c_[differences[:, 0], np.vecdot(gradients @ fit.cov, gradients) ** 0.5]
    assert_allclose(table, expected, rtol=1e-7)
