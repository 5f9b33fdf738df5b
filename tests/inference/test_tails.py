"""Quantiles, survival probabilities, and predictions for the fitted rows."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml

PROBABILITIES = np.array([1e-9, 0.1, 0.5, 0.999])


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(size=120), "arm": rng.choice(["a", "b"], 120)})
    time = 1e3 * rng.weibull(1.5, 120) * np.exp(0.4 * frame.age)
    return frame.assign(time=time.clip(upper=1500), lost=time > 1500)


def fit_weibull(formula, frame, **options):
    model = jaxml.censored(jaxml.weibull)
    return jaxml.fit_formula(model, formula, frame, censored="lost", **options)


def test_censored_regression_matches_closed_forms(trial):
    fit = fit_weibull("time ~ age + arm", trial)
    rows = {"age": [-1, 2], "arm": ["a", "b"]}

    def compute_scale(p):
        return jnp.exp(
            p["Intercept"]
            + p["age"] * jnp.array([[-1], [2]])
            + p["arm[T.b]"] * jnp.array([[0], [1]])
        )

    times = np.array([50.0, 900.0])
    quantiles = fit.derive(
        lambda p: compute_scale(p) * (-np.log1p(-PROBABILITIES)) ** (1 / p["shape"])
    )
    survival = fit.derive(lambda p: jnp.exp(-((times / compute_scale(p)) ** p["shape"])))
    for actual, expected in (
        (fit.quantile(PROBABILITIES, rows), quantiles),
        (fit.survival(times, rows), survival),
    ):
        assert_allclose(actual, expected, 1e-7)
    assert_allclose(fit.survival(0, rows), [[1, 1], [0, 0]])


def test_wald_limits_follow_steepest_direction(rng):
    fit = jaxml.fit(jaxml.gaussian, rng.normal(size=50))
    mu, sigma = fit.params.values()
    k = stats.norm.ppf(0.9)
    step = stats.norm.ppf([0.025, 0.975]) / np.sqrt(50 * (1 + k**2 / 2))
    assert_allclose(fit.quantile(0.9).confint(), mu + sigma * (step + k * np.exp(step * k / 2)))


def test_predictions_default_to_fitted_rows(trial):
    incomplete_frame = trial.assign(age=trial.age.mask(trial.index == 3))
    fit = fit_weibull("time ~ age", incomplete_frame, missing="drop")
    complete_rows = incomplete_frame.dropna()
    assert_allclose(fit.predict(), fit.predict(complete_rows))
    assert_allclose(
        fit.predict_interval(kind="link"), fit.predict_interval(complete_rows, kind="link")
    )
    assert_allclose(fit.quantile(0.5), fit.quantile(0.5, complete_rows))
    reference = jaxml.fit(jaxml.censored(jaxml.weibull), trial.time, trial.lost)
    assert_allclose(fit_weibull("time ~ 1", trial).quantile(0.5), reference.quantile(0.5), 1e-7)


def test_each_row_is_predicted_by_its_group(trial):
    fits = fit_weibull("time ~ age", trial, by="arm")
    rows = pd.DataFrame({"age": [0.5, 1.0], "arm": ["b", "a"]})
    expected = [
        fits.member(arm).quantile(0.5, rows[index : index + 1])
        for index, arm in enumerate(rows.arm)
    ]
    assert_allclose(fits.quantile(0.5, rows), np.hstack(expected))
    assert_allclose(fits.predict(), fits.predict(trial))
    with pytest.raises(ValueError, match="member"):
        fits.quantile(0.5)


def test_unobserved_level_combination_has_nan_quantile(trial):
    frame = trial.assign(old=(trial.age > 0) & (trial.arm == "a"))
    with pytest.warns(jaxml.FitWarning):
        fit = fit_weibull("time ~ arm * old", frame)
    actual = np.array(fit.quantile(0.5, {"arm": ["a", "b"], "old": [True, True]}))
    expected = fit_weibull("time ~ arm + old", frame).quantile(0.5, {"arm": ["a"], "old": [True]})
    assert_allclose(actual[:, :1], expected, 1e-6)
    assert np.isnan(actual[:, 1]).all()


@pytest.mark.parametrize(("centre", "standard_deviation"), [(0, 1e-9), (-1e6, 1), (1e12, 1e11)])
def test_quantiles_are_equivariant_to_location_and_scale(rng, centre, standard_deviation):
    fit = jaxml.fit(jaxml.gaussian, rng.normal(centre, standard_deviation, 50))
    estimate, se = fit.quantile(PROBABILITIES)
    z = stats.norm.ppf(PROBABILITIES)
    sigma = fit.params["sigma"]
    assert_allclose((estimate - fit.params["mu"]) / sigma, z, atol=1e-8)
    assert_allclose(se, sigma * np.sqrt((1 + z**2 / 2) / 50), 1e-6)


def test_quantiles_from_custom_log_sf_that_is_nan_below_zero(rng):
    model = jaxml.Model(
        lambda p, x, y: jnp.log(2 * y * x * p["rate"]) - p["rate"] * x * y**2,
        {"rate": jaxml.positive(1.0)},
        log_sf=lambda p, x, y: -p["rate"] * x * jnp.exp(2 * jnp.log(y)),
    )
    fit = jaxml.fit(model, rng.uniform(1, 2, 40), rng.rayleigh(size=40))
    estimate, se = fit.quantile(PROBABILITIES, [1, 4])
    assert_allclose(estimate, np.sqrt(-np.log1p(-PROBABILITIES) / fit.params["rate"] / [[1], [4]]))
    assert_allclose(se, estimate / 2 / np.sqrt(40))


@pytest.mark.parametrize("rate", [0.3, 4000])
def test_count_quantile_is_integer_and_has_no_standard_error(rng, rate):
    fit = jaxml.fit(jaxml.poisson, rng.poisson(rate, 20))
    quantiles = fit.quantile(PROBABILITIES)
    assert_allclose(quantiles.estimate, stats.poisson.ppf(PROBABILITIES, fit.params["rate"]), 0)
    assert np.isnan(quantiles.se).all()
    expected_limits = [
        stats.poisson.ppf(PROBABILITIES, rate_limit) for rate_limit in fit.confint()["rate"]
    ]
    assert_allclose(quantiles.confint(), expected_limits, 0)
    assert_allclose(fit.survival(rate).estimate, stats.poisson.sf(rate, fit.params["rate"]))
    with pytest.raises(ValueError, match="moves in steps"):
        quantiles.confint(method="profile")


def test_invalid_arguments_and_missing_log_cdf_raise(binary):
    fit = jaxml.fit(jaxml.gaussian, binary[0][:, 0])
    for q in (0, 100, np.nan):
        with pytest.raises(ValueError, match="between 0 and 1"):
            fit.quantile(q)
    with pytest.raises(ValueError, match="finite"):
        fit.survival([1, np.nan])
    with pytest.raises(ValueError, match="no log-CDF"):
        jaxml.fit(jaxml.logistic, *binary).quantile(0.5)


@pytest.mark.parametrize("on", ["mean", "shape"])
def test_quantiles_of_many_rows_with_linear_and_nonlinear_dependence(rng, on):
    x = rng.normal(size=80)
    new_x = rng.normal(size=(1500, 1))
    fit = jaxml.fit(jaxml.regression(jaxml.gamma, on), x, rng.gamma(3, np.exp(x / 2)))
    params = fit.params | {on: np.exp(fit.params["intercept"] + new_x * fit.params["coef"])}
    distribution = stats.gamma(
        params["shape"],
        scale=params["mean"] / params["shape"] if on == "mean" else 1 / params["rate"],
    )
    all_rows_result, first_rows_result = (
        fit.quantile(PROBABILITIES[1:], rows) for rows in (new_x, new_x[:5])
    )
    assert_allclose(all_rows_result.estimate, distribution.ppf(PROBABILITIES[1:]), 1e-9)
    assert_allclose(all_rows_result.se[:5], first_rows_result.se, 1e-6)
