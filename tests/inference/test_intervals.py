"""Robust, profile, bootstrap and delta-method intervals, and hypothesis tests."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxml

CHI2_CRITICAL_VALUE = 3.841458820694124


@pytest.fixture
def fit(binary):
    return jaxml.fit(jaxml.logistic, *binary)


@pytest.fixture
def reference(binary):
    return sm.Logit(binary[1], sm.add_constant(binary[0])).fit(disp=0)


def test_robust_covariance_matches_statsmodels(fit, reference):
    assert_allclose(
        fit.robust().cov, reference.model.fit(disp=0, cov_type="HC0").cov_params(), 1e-6
    )
    clusters = np.arange(120) % 10
    sandwich = sm.stats.sandwich_covariance.cov_cluster(reference, clusters, use_correction=False)
    clustered = fit.robust().robust(cluster=clusters.astype(str))
    assert_allclose(clustered.cov, sandwich * 10 / 9, rtol=1e-6)
    assert "10 clusters" in str(clustered)


def test_batch_has_robust_standard_errors_and_profile_limits(rng):
    y = rng.exponential(size=(3, 40))
    fits = jaxml.fit_batch(jaxml.gaussian, y)
    kurtosis = np.mean((y - y.mean(1, keepdims=True)) ** 4, axis=1) / y.var(1) ** 2
    assert_allclose(fits.robust().se["sigma"], y.std(1) * np.sqrt((kurtosis - 1) / 160), rtol=1e-6)
    margin = y.std(1) * np.sqrt(np.expm1(CHI2_CRITICAL_VALUE / 40))
    assert_allclose(
        fits.confint(method="profile")["mu"], y.mean(1) + np.outer([-1, 1], margin), rtol=1e-7
    )


def test_profile_interval_is_one_sided_for_divergent_estimate():
    with pytest.warns(jaxml.FitWarning):
        boundary_fit = jaxml.fit(jaxml.bernoulli, [1] * 10)
        separated_fit = jaxml.fit(jaxml.logistic, [0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1])
    assert_allclose(
        boundary_fit.confint(method="profile")["p"],
        [np.exp(-CHI2_CRITICAL_VALUE / 20), 1],
        rtol=1e-7,
    )

    def compute_excess_deviance(slope):
        def compute_loss(a):
            return -2 * special.log_expit([a, -a, a + slope]).sum()

        return (
            2 * (optimize.minimize_scalar(compute_loss).fun - 4 * np.log(2)) - CHI2_CRITICAL_VALUE
        )

    limits = separated_fit.confint(method="profile", names="coef[0]")["coef[0]"]
    assert_allclose(limits, [optimize.brentq(compute_excess_deviance, -5, 5), np.inf], rtol=1e-6)


def test_profile_curve_matches_closed_form(rng):
    y = rng.normal(size=100)
    values, loglik = jaxml.fit(jaxml.gaussian, y).profile("mu")
    variance = y.var() + (values - y.mean()) ** 2
    assert_allclose(loglik, -50 * (np.log(2 * np.pi * variance) + 1))


def test_both_bootstrap_kinds_match_standard_error_of_mean(rng):
    y = rng.exponential(size=100)
    counts = np.arange(100) % 3
    fit = jaxml.fit(jaxml.gaussian, y, weights=counts)
    for kind in ("rows", "parametric"):
        assert fit.bootstrap(kind=kind).se["mu"] == pytest.approx(fit.se["mu"], rel=0.06)
    assert_allclose(
        fit.confint(method="bootstrap")["mu"], fit.confint()["mu"], atol=0.3 * fit.se["mu"]
    )


def test_clustered_bootstrap_resamples_clusters(rng):
    clusters = np.arange(100) // 4
    fit = jaxml.fit(jaxml.gaussian, rng.normal(size=25)[clusters])
    assert fit.robust(clusters).bootstrap().se["mu"] == pytest.approx(2 * fit.se["mu"], rel=0.06)


def test_delta_method_matches_closed_form(fit):
    odds = fit.derive(lambda params: jnp.exp(params["coef"]))
    assert_allclose(odds.se, np.exp(fit.params["coef"]) * fit.se["coef"])
    total = fit.derive(lambda params: params["intercept"] + params["coef"].sum())
    assert_allclose(np.diff(total.confint()), 2 * np.sqrt(CHI2_CRITICAL_VALUE * fit.cov.sum()))


def test_intervals_on_predictions_match_statsmodels(fit, reference, binary):
    expected = reference.get_prediction().conf_int()
    assert_allclose(np.transpose(fit.predict_interval(binary[0])), expected, rtol=1e-6)


def test_simulated_responses_are_labels_with_the_fitted_probability():
    draws = jaxml.fit(jaxml.bernoulli, list("HHTHT")).simulate(n=4000, seed=1)
    assert np.mean(draws == "H") == pytest.approx(0.6, abs=0.025)


def test_inference_raises_if_data_changed_since_fit(rng):
    y = rng.normal(size=(3, 40))
    fits = jaxml.fit_batch(jaxml.gaussian, y)
    y[1] *= 2
    with pytest.raises(ValueError, match="changed since the fit"):
        fits.robust()


def test_lr_wald_and_score_tests_match_statsmodels(fit, reference, binary):
    X, y = binary
    null = jaxml.fit(jaxml.logistic, X, y, fixed={"coef": 0})
    assert_allclose(jaxml.lr_test(null, fit), [reference.llr, 2, reference.llr_pvalue], rtol=1e-6)
    wald = reference.wald_test(np.eye(3)[1:], scalar=True)
    for restriction in ({"coef": 0}, lambda params: params["coef"]):
        assert_allclose(jaxml.wald_test(fit, restriction), [wald.statistic, 2, wald.pvalue], 1e-5)
    r_squared = sm.OLS(y, sm.add_constant(X)).fit().rsquared
    assert jaxml.score_test(null).statistic == pytest.approx(120 * r_squared)


def test_aic_table_rejects_fits_to_different_data(fit, reference, binary):
    X, y = binary
    table = jaxml.aic_table({"null": jaxml.fit(jaxml.bernoulli, y), "full": fit})
    assert table.index.tolist() == ["full", "null"]
    assert table.delta_aic["null"] == pytest.approx(reference.llr - 4, rel=1e-6)
    for other_fit in (
        jaxml.fit(jaxml.logistic, X[1:], y[1:]),
        jaxml.fit(jaxml.logistic, X, y[::-1]),
    ):
        with pytest.raises(ValueError, match="different data"):
            jaxml.aic_table([fit, other_fit])


def test_summary_of_large_model_is_truncated():
    model = jaxml.Model(lambda p, y: -0.5 * ((p["w"] - y) ** 2).sum(), {"w": np.zeros(60)})
    lines = str(jaxml.fit(model, np.ones((1, 1)))).splitlines()
    assert len(lines) <= 24
    assert "and 50 more: see table()" in lines


def test_prediction_interval_respects_positive_coefficient(rng):
    x = rng.uniform(1, 2, 30)
    model = jaxml.regression(jaxml.gaussian, intercept=False)
    fit = jaxml.fit(model, x, 0.3 * x + rng.normal(size=30), init={"coef": jaxml.positive([1.0])})
    assert_allclose(fit.predict_interval([1.0]), fit.confint()["coef"])
