"""Predictions and parameter counts where factors are collinear or separate the response."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


@pytest.mark.parametrize("seed", range(6))
def test_saturated_softmax_predicts_proportions_including_zeros(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, (4, 3))
    counts[rng.permutation(4)[:3], rng.permutation(3)] = 0
    factor_codes, y = np.divmod(np.repeat(np.arange(12), counts.ravel()), 3)
    dummies = np.eye(4)[:, 1:]
    fit = jaxml.fit(jaxml.softmax, dummies[factor_codes], y)
    assert (fit.status, fit.n_params) == (jaxml.Status.SEPARATED, 8)
    assert_allclose(fit.predict(dummies), counts / counts.sum(1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("model", "max_response"), [(jaxml.poisson, 99), (jaxml.logistic, 1)])
def test_all_zero_levels_do_not_affect_other_means(model, max_response, seed):
    rates = np.roll([0, 1.5, 0, 3, 1], seed)
    y = np.random.default_rng(seed).poisson(rates[:, None], (5, 6)).clip(0, max_response)
    fit = jaxml.fit_formula(model, "y ~ g", {"g": np.repeat(list("abcde"), 6), "y": y.ravel()})
    assert (fit.status, fit.n_params) == (jaxml.Status.SEPARATED, 5)
    assert_allclose(fit.predict({"g": list("abcde")}), y.mean(1), atol=1e-6)


@pytest.mark.parametrize("seed", [0, 13])
@pytest.mark.parametrize("centre", [0, 50, 2000])
@pytest.mark.parametrize("has_interactions", [False, True])
def test_collinear_dummies_match_least_squares_predictions(has_interactions, centre, seed):
    rng = np.random.default_rng(seed)
    a = rng.integers(0, 4, 60)
    b = rng.integers(0, 3, 60)
    interactions = [np.eye(12)[3 * a + b]] if has_interactions else []
    X = np.column_stack([np.eye(4)[a], np.eye(3)[b], *interactions, rng.normal(centre, 5, 60)])
    y = a + rng.normal(size=60)
    coef, _, rank, _ = np.linalg.lstsq(X, y)
    leverage = np.diag(X @ np.linalg.pinv(X, rtol=1e-12))
    fit = jaxml.fit(jaxml.linear, X, y)
    assert (fit.status, fit.n_params) == (jaxml.Status.NOT_IDENTIFIED, rank + 1)
    assert_allclose(fit.predict(X), X @ coef, atol=1e-6)
    expected_limits = stats.norm.interval(0.95, X @ coef, np.std(y - X @ coef) * np.sqrt(leverage))
    assert_allclose(fit.predict_interval(X), expected_limits, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("model", "scale_count"), [(jaxml.linear, 1), (jaxml.poisson, 0)])
def test_interaction_parameter_count_excludes_unobserved_combinations(model, scale_count, seed):
    rng = np.random.default_rng(seed)
    observed_combinations = np.delete(
        np.arange(12), 3 * rng.permutation(4)[:3] + rng.permutation(3)
    )
    a, b = np.divmod(observed_combinations.repeat(4), 3)
    y = rng.poisson(6, (9, 4))
    frame = {"a": np.array(list("klmn"))[a], "b": np.array(list("xyz"))[b], "y": y.ravel()}
    null, fit = (jaxml.fit_formula(model, formula, frame) for formula in ("y ~ 1", "y ~ a * b"))
    means = y.mean(1).repeat(4)
    assert fit.n_params == 9 + scale_count
    assert_allclose(fit.predict(frame), means, rtol=1e-6)
    linear_statistic = 36 * np.log(y.var() / y.var(1).mean())
    poisson_statistic = 2 * means @ np.log(means / y.mean())
    assert jaxml.lr_test(null, fit)[:2] == (
        pytest.approx(linear_statistic if scale_count else poisson_statistic),
        8,
    )


@pytest.mark.parametrize("seed", [5, 25])
def test_factor_analysis_parameter_count_excludes_rotation(seed):
    def compute_log_prob(p, y):
        cov = p["loadings"] @ p["loadings"].T + jnp.diag(p["noise"])
        return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros(6), cov)

    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(6, 2))
    Y = rng.normal(size=(300, 2)) @ loadings.T + rng.normal(size=(300, 6)) * rng.uniform(0.2, 1, 6)
    init = {"loadings": np.cos(np.arange(12)).reshape(6, 2), "noise": jaxml.positive(np.ones(6))}
    fit = jaxml.fit(jaxml.Model(compute_log_prob, init), Y)
    # Twelve loadings and six variances, minus one rotation angle.
    assert fit.n_params == 17


def test_hinge_with_breakpoint_below_data_matches_linear_fit(rng):
    def compute_mean(p, x):
        return p["level"] + p["slope"] * jnp.maximum(x - p["knee"], 0)

    model = jaxml.Model(
        lambda p, x, y: jax.scipy.stats.norm.logpdf(y, compute_mean(p, x), p["sigma"]),
        {"level": 1.0, "slope": 1.0, "knee": 2.0, "sigma": jaxml.positive(1.0)},
        mean=compute_mean,
    )
    x = np.linspace(0.5, 6, 40)
    y = 2 * np.sqrt(x) + rng.normal(0, 0.02, 40)
    fit = jaxml.fit(model, x, y)
    line_coefficients = np.polyfit(x, y, 1)
    assert (fit.status, fit.n_params) == (jaxml.Status.NOT_IDENTIFIED, 3)
    assert fit.params["slope"] == pytest.approx(line_coefficients[0])
    assert_allclose(fit.predict([1.0, 4.0]), np.polyval(line_coefficients, [1, 4]), rtol=1e-6)
