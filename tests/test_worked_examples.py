"""Textbook closed-form results for maximum likelihood, through the public API."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml


@pytest.mark.parametrize(
    ("success_count", "trial_count", "p"), [(1, 2, 0.5), (3, 5, 0.6), (2, 5, 0.4), (30, 50, 0.6)]
)
def test_bernoulli_estimate_is_sample_proportion(success_count, trial_count, p):
    y = [1] * success_count + [0] * (trial_count - success_count)
    fit = jaxml.fit(jaxml.bernoulli, y, init={"p": 0.1})
    assert fit.params["p"] == pytest.approx(p, rel=1e-12)
    assert jaxml.bernoulli.closed_form(y)["p"] == p
    assert np.exp(fit.loglik) == pytest.approx(
        p**success_count * (1 - p) ** (trial_count - success_count)
    )


def test_single_success_gives_boundary_estimate():
    with pytest.warns(jaxml.FitWarning, match="p = 1"):
        assert jaxml.fit(jaxml.bernoulli, [1]).params["p"] == 1


def test_bernoulli_estimate_is_unbiased_and_variance_decreases_with_n():
    study = jaxml.study(jaxml.bernoulli, {"p": 0.6}, n=[5, 50], reps=4096)
    monte_carlo_se = study.monte_carlo_se
    assert np.all(np.abs(study.bias["p"]) < 3 * monte_carlo_se["bias"]["p"])
    assert np.all(
        np.abs(study.variance["p"] - [0.048, 0.0048]) < 3 * monte_carlo_se["variance"]["p"]
    )
    assert_allclose(study.cramer_rao["p"], [0.048, 0.0048], rtol=1e-10)
    assert_allclose(np.unique(study.estimates["p"][0].round(9)), np.arange(6) / 5)
    assert jaxml.sample_size(jaxml.bernoulli, {"p": 0.6}, margin=0.05)["p"] == 369


def test_gaussian_estimates_are_mean_and_mean_squared_deviation(rng):
    y = rng.normal(3, 2, 100)
    expected_loglik = -100 * np.log(1.5 * np.sqrt(2 * np.pi)) - np.sum((y - 2.5) ** 2) / (
        2 * 1.5**2
    )
    assert jaxml.gaussian.loglik({"mu": 2.5, "sigma": 1.5}, y) == pytest.approx(expected_loglik)
    fit = jaxml.fit(jaxml.gaussian, y, init={"mu": 0.0, "sigma": 1.0})
    assert fit.params["mu"] == pytest.approx(y.mean(), rel=1e-12)
    assert fit.params["sigma"] ** 2 == pytest.approx(np.mean((y - y.mean()) ** 2), rel=1e-12)


def test_gaussian_variance_estimate_has_relative_bias_of_one_over_n():
    study = jaxml.study(jaxml.gaussian, {"mu": 0, "sigma": 2}, n=5, reps=4096)
    variance_estimates = study.estimates["sigma"] ** 2
    assert abs(variance_estimates.mean() - 4 * 4 / 5) < 3 * variance_estimates.std() / 64


def test_custom_density_gives_consistent_estimates():
    rayleigh = jaxml.Model(
        lambda params, y: jnp.log(y / params["s"] ** 2) - y**2 / (2 * params["s"] ** 2),
        {"s": jaxml.positive(1.0)},
        sampler=lambda key, params: jax.random.rayleigh(key, params["s"]),
    )
    study = jaxml.study(rayleigh, {"s": 3.0}, n=[16, 256], reps=1000)
    assert_allclose(study.mse["s"], [9 / 64, 9 / 1024], rtol=0.15)


@pytest.mark.parametrize(
    ("x", "coef", "z", "p"),
    [([3, 2], [-0.5, 2], 2.5, 0.924), ([1, 4, 0], [0.5, 0.25, 1], 1.5, 0.818)],
)
def test_logistic_probabilities_match_closed_form(x, coef, z, p):
    params = {"intercept": 0, "coef": coef}
    assert jaxml.logistic.predict(params, [x], kind="link") == [z]
    assert_allclose(jaxml.logistic.predict(params, [x]), p, atol=5e-4)
    assert_allclose(jaxml.logistic.predict(params, [x]), np.exp(z) / (1 + np.exp(z)))
