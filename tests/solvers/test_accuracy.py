"""The default optimiser against closed forms, statsmodels and exact arithmetic."""

import mpmath
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxml

seeds = st.integers(0, 2**32 - 1)
scales = st.floats(-9, 9).map(lambda power: 10.0**power)


def simulate_logistic_data(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(120, 2))
    return X, rng.logistic(size=120) < X[:, 0]


@given(seeds)
def test_linear_regression_matches_least_squares(seed):
    X, _ = simulate_logistic_data(seed)
    y = 1 + X @ [2, -3] + np.random.default_rng(seed + 1).normal(size=120)
    fit = jaxml.fit(jaxml.linear, X, y)
    reference = sm.OLS(y, sm.add_constant(X)).fit()
    assert_allclose([fit.params["intercept"], *fit.params["coef"]], reference.params, rtol=1e-11)
    assert_allclose(fit.se["coef"], reference.bse[1:] * np.sqrt(117 / 120), rtol=1e-6)
    assert_allclose(fit.loglik, reference.llf, rtol=1e-12)
    for name, value in jaxml.linear.closed_form(X, y).items():
        assert_allclose(fit.params[name], value, rtol=1e-11)


@given(seeds, scales, st.floats(-1e6, 1e6))
def test_gaussian_fit_is_equivariant_under_shift_and_scale(seed, scale, shift):
    z = np.random.default_rng(seed).normal(size=100)
    fit = jaxml.fit(jaxml.gaussian, scale * (z + shift), init={"mu": 0.0, "sigma": 1.0})
    assert fit.params["mu"] / scale - shift == pytest.approx(z.mean(), abs=1e-8)
    assert fit.params["sigma"] / scale == pytest.approx(z.std(), rel=1e-8)
    assert fit.se["mu"] / scale == pytest.approx(z.std() / 10, rel=1e-6)


@given(seeds, scales, st.floats(-1e7, 1e7))
def test_regression_is_equivariant_under_shift_scale_and_row_permutation(seed, scale, shift):
    X, y = simulate_logistic_data(seed)
    order = np.random.default_rng(seed).permutation(120)
    original = jaxml.fit(jaxml.logistic, X, y)
    transformed = jaxml.fit(
        jaxml.logistic, ((X + np.array([shift, 0])) * [scale, 1])[order], y[order]
    )
    assert_allclose(transformed.params["coef"] * [scale, 1], original.params["coef"], atol=1e-7)
    assert_allclose(transformed.se["coef"] * [scale, 1], original.se["coef"], rtol=1e-5)
    assert transformed.loglik == pytest.approx(original.loglik, abs=1e-6)


def test_logistic_regression_matches_statsmodels(binary):
    X, y = binary
    fit = jaxml.fit(jaxml.logistic, X, y)
    reference = sm.Logit(y, sm.add_constant(X)).fit(disp=0)
    assert_allclose(fit.cov, reference.cov_params(), rtol=1e-6)
    assert_allclose(
        [fit.loglik, fit.aic, fit.bic], [reference.llf, reference.aic, reference.bic], rtol=1e-12
    )
    assert_allclose(fit.predict(X), reference.predict(), rtol=1e-10)
    assert_allclose(np.transpose(fit.confint()["coef"]), reference.conf_int()[1:], rtol=1e-6)


def test_covariate_with_tiny_scale():
    fit = jaxml.fit(jaxml.logistic, np.arange(1, 7) * 1e-6, [0, 0, 1, 0, 1, 1])
    assert_allclose(fit.params["coef"], 1.21403e6, rtol=1e-5)


def test_polynomial_with_numerically_singular_normal_equations(rng):
    x = np.linspace(-9, -3, 82)
    X = x[:, None] ** np.arange(1, 11)
    y = np.sin(x) + 0.003 * rng.normal(size=82)
    with mpmath.workdps(60):
        design = mpmath.matrix(np.c_[np.ones(82), X].tolist())
        expected = np.array(mpmath.qr_solve(design, mpmath.matrix(y.tolist()))[0].tolist(), float)
    fit = jaxml.fit(jaxml.linear, X, y)
    assert_allclose([fit.params["intercept"], *fit.params["coef"]], expected.ravel(), rtol=1e-5)


def test_small_coefficients_are_accurate_under_large_residuals():
    # The sixth difference of a quintic is zero, so these residuals do not change the estimates.
    X = np.arange(21.0)[:, None] ** np.arange(1, 6)
    residuals = np.tile([1, -6, 15, -20, 15, -6, 1], 3)
    fit = jaxml.fit(jaxml.linear, X, 1 + X.sum(1) + 2e6 * residuals)
    assert_allclose([fit.params["intercept"], *fit.params["coef"]], 1, rtol=1e-7)


def test_weights_are_frequencies_and_zero_weight_excludes_row(binary):
    X, y = binary
    counts = np.arange(120) % 3
    repeated = jaxml.fit(jaxml.logistic, X.repeat(counts, 0), y.repeat(counts))
    weighted = jaxml.fit(jaxml.logistic, np.where(counts[:, None], X, np.nan), y, weights=counts)
    assert_allclose(weighted.cov, repeated.cov, rtol=1e-6)
    assert_allclose([weighted.bic, weighted.nobs], [repeated.bic, 120])


@pytest.mark.parametrize(
    "optimizer", [optax.lbfgs(), optax.adam(0.05), optax.sgd(0.1, momentum=0.5)]
)
def test_whitened_optimisers_work_on_raw_data(rng, optimizer):
    X = rng.normal([2000, 0], [10, 1e-4], size=(120, 2))
    y = 850 + X @ [5, 3e5] + rng.normal(0, 80, 120)
    result = jaxml.compare(jaxml.linear, X, y, optimizer=jaxml.whitened(optimizer))
    assert result.n_steps > 3
    for name, difference in result.difference.items():
        assert np.all(np.abs(difference) < 1e-5 * result.fit.se[name])


def test_zero_learning_rate_leaves_initial_value_unconverged():
    with pytest.warns(jaxml.FitWarning, match="No maximum was confirmed in 5 steps"):
        fit = jaxml.fit(
            jaxml.bernoulli, [1, 0], init={"p": 0.2}, optimizer=optax.sgd(0), max_steps=5
        )
    assert fit.status is jaxml.Status.NOT_CONVERGED
    assert fit.params["p"] == pytest.approx(0.2)
    assert np.isnan(fit.se["p"])


def test_float32_agrees_with_float64(binary):
    float64_fit, float32_fit = (
        jaxml.fit(jaxml.logistic, *binary, dtype=dtype) for dtype in (float, np.float32)
    )
    assert_allclose(float32_fit.params["coef"], float64_fit.params["coef"], rtol=1e-5)
    assert_allclose(float32_fit.se["coef"], float64_fit.se["coef"], rtol=1e-4)
