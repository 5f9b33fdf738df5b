"""Predictions and derived quantities of fits whose maximum is not unique or not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
Z = 1.959963984540054
INF = np.inf
NAN = np.nan


def test_prediction_is_nan_only_for_unobserved_level_combination(rng):
    y = rng.normal(size=(3, 4))
    frame = {"a": np.repeat(list("uvv"), 4), "b": np.repeat(list("tst"), 4), "y": y.ravel()}
    fit = jaxml.fit_formula(jaxml.linear, "y ~ a * b", frame)
    new_rows = {"a": list("uvvu"), "b": list("tsts")}
    means = np.r_[y.mean(1), NAN]
    margin = Z * np.sqrt(y.var(1).mean() / 4)
    assert_allclose(fit.predict(new_rows), means, atol=1e-7)
    assert_allclose(fit.predict_interval(new_rows), [means - margin, means + margin], atol=1e-6)
    assert fit.n_params == 4
    assert jaxml.lr_test(jaxml.fit_formula(jaxml.linear, "y ~ 1", frame), fit).df == 2


def test_collinear_column_does_not_change_identified_results(binary):
    X, y = binary
    collinear_X = np.column_stack([X, 1e3 * X[:, 0]])
    fit = jaxml.fit(jaxml.logistic, collinear_X, y)
    reference = jaxml.fit(jaxml.logistic, X, y)
    assert_allclose([fit.aic, fit.bic], [reference.aic, reference.bic])
    assert_allclose(
        fit.robust().predict_interval(collinear_X), reference.robust().predict_interval(X), 1e-5
    )

    def compute_slope(params):
        return params["coef"][0] + 1e3 * params["coef"][2]

    assert_allclose(
        fit.derive(compute_slope), [reference.params["coef"][0], reference.se["coef"][0]], 1e-5
    )
    assert_allclose(compute_slope(fit.point), reference.params["coef"][0], 1e-5)
    assert_allclose(
        jaxml.wald_test(fit, compute_slope), jaxml.wald_test(reference, {"coef[0]": 0}), 1e-4
    )
    assert np.isnan(fit.derive(lambda params: params["coef"][0])).all()
    assert np.isnan(jaxml.wald_test(fit, {"coef[0]": 0}).pvalue)


def test_function_that_is_only_stationary_along_null_direction_is_not_identified(rng):
    product_model = jaxml.Model(
        lambda p, y: -0.5 * (y - p["a"] * p["b"]) ** 2, {"a": 1.0, "b": 1.5}
    )
    y = rng.normal(2, 1, 50)
    fit = jaxml.fit(product_model, y)
    a = fit.point["a"]
    b = fit.point["b"]
    estimate, se = fit.derive(lambda p: jnp.stack([p["a"] * p["b"], b * p["a"] + a * p["b"]]))
    assert_allclose([estimate, se], [[y.mean(), NAN], [50**-0.5, NAN]], rtol=1e-5)


def test_complete_separation_predicts_nan_between_classes():
    fit = jaxml.fit(jaxml.logistic, [1, 2, 3, 5, 6, 7], [0, 0, 0, 1, 1, 1])
    x = np.array([-9, 2.5, 3, 3.1, 4, 4.9, 5, 90])
    assert_array_equal(fit.predict(x, kind="link"), [-INF] * 3 + [NAN] * 3 + [INF] * 2)
    assert_array_equal(fit.predict(x), [0] * 3 + [NAN] * 3 + [1] * 2)
    assert np.isnan(fit.predict_interval(x)).all()


def test_rows_that_are_not_separated_keep_their_intervals():
    fit = jaxml.fit(jaxml.logistic, [0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1])
    assert_allclose(fit.predict([0, 0.01, -1]), [0.5, 1, 0], atol=1e-7)
    assert_allclose(np.ravel(fit.predict_interval([0])), special.expit([-Z, Z]), 1e-6)


def test_parameter_count_excludes_aliased_column_under_separation():
    fit = jaxml.fit(jaxml.logistic, np.outer([0, 0, 0, 0, 1, 1], [1, 0]), [0, 1, 0, 1, 1, 1])
    assert_allclose(fit.predict([[0, 0], [1, 0], [1, 1]]), [0.5, 1, NAN], atol=1e-7)
    assert fit.n_params == 2


def test_zero_counts_in_one_level_have_mean_zero():
    frame = {"g": list("aabbcc"), "y": [0, 0, 1, 3, 4, 6]}
    fit = jaxml.fit_formula(jaxml.poisson, "y ~ g", frame)
    assert_allclose(
        fit.predict({"g": list("abc")}, kind="link"), [-INF, np.log(2), np.log(5)], 1e-6
    )
    assert_allclose(fit.predict({"g": list("abc")}), [0, 2, 5], 1e-6)
    estimate, se = fit.derive(lambda p: jnp.exp(p["Intercept"] + jnp.array([0, p["g[T.b]"]])))
    assert_allclose([estimate, se], [[0, 2], [NAN, 1]], 1e-5)


def test_softmax_assigns_probability_zero_to_absent_class():
    fit = jaxml.fit(jaxml.softmax, [0, 0, 0, 0, 1, 1, 1, 1], list("abccbccc"))
    assert_allclose(fit.predict([0, 1]), [[0.25, 0.25, 0.5], [0, 0.25, 0.75]], 1e-6)
    assert_array_equal(fit.predict([-1]), [[1, 0, 0]])
    assert_array_equal(fit.predict([1], kind="link"), [[INF, INF]])


def test_predictions_at_a_boundary_are_the_limits():
    bernoulli_fit = jaxml.fit(jaxml.bernoulli, [1] * 10)
    assert bernoulli_fit.predict() == 1
    assert_array_equal(bernoulli_fit.derive(lambda p: 1 - p["p"]), [0, NAN])
    assert jaxml.fit(jaxml.poisson, [0] * 10).predict() == 0
    assert jaxml.fit(jaxml.gamma, [3.0] * 10).predict() == pytest.approx(3)
    underdispersed_fit = jaxml.fit(jaxml.negative_binomial, [3, 4, 5, 4] * 4)
    assert_allclose(underdispersed_fit.predict_interval(), 4 * np.exp([-Z / 8, Z / 8]), 1e-5)


def test_exact_linear_fit_has_nan_prediction_interval():
    fit = jaxml.fit(jaxml.linear, [1, 2, 3], [2, 4, 6])
    assert_allclose(fit.predict([5]), 10)
    assert np.isnan(fit.predict_interval([5])).all()


def test_each_group_is_diagnosed_separately():
    x = [0, 0, 1, 1] * 2 + [1] * 4
    y = [0, 1, 0, 1] + [0, 1, 1, 1] * 2
    fits = jaxml.fit_groups(jaxml.logistic, x, y, groups=np.arange(12) // 4)
    assert_allclose(fits.predict([0, 1]), [[0.5, 0.5], [0.5, 1], [NAN, 0.75]], 1e-6)
    assert_array_equal(np.isnan(fits.predict_interval([0, 1])[0]), [[0, 0], [0, 1], [1, 0]])
    assert_array_equal(fits.n_params, [2, 2, 1])
    probability_at_one = fits.derive(lambda p: jax.nn.sigmoid(p["intercept"] + p["coef"][0]))
    assert_allclose(probability_at_one.estimate, [0.5, 1, 0.75], 1e-6)


def test_interval_is_clipped_to_parameter_range():
    x = np.repeat([0.0, 1], 5)
    y = [1, 1, 0, 0, 0, 1, 1, 1, 1, 0]
    fit = jaxml.fit(jaxml.regression(jaxml.bernoulli, link="log"), x, y)
    assert_allclose(
        fit.predict_interval([1, 3]), [[0.8 * np.exp(-Z * 0.05**0.5), NAN], [1, NAN]], 1e-6
    )


def test_interval_is_not_recompiled_for_different_column_count(rng, compilations):
    X = rng.normal(size=(120, 3))
    y = rng.integers(2, size=120)
    fits = [jaxml.fit(jaxml.logistic, X[:, :column_count], y) for column_count in (2, 3)]
    for kind in ("mean", "link"):
        fits[0].predict_interval(X[:5, :2], kind=kind)
        compilations.clear()
        fits[1].predict_interval(X[:9], kind=kind)
        assert not compilations


def test_saturation_curve_at_linear_limit_predicts_line(rng):
    def compute_mean(p, x):
        return p["top"] * x / (p["half"] + x)

    init = {name: jaxml.positive(1.0) for name in ("top", "half", "sigma")}
    model = jaxml.Model(
        lambda p, x, y: jax.scipy.stats.norm.logpdf(y, compute_mean(p, x), p["sigma"]),
        init,
        mean=compute_mean,
    )
    x = np.linspace(0.5, 8, 24)
    y = 3 * x + 0.1 * x**2 + rng.normal(0, 0.3, 24)
    fit = jaxml.fit(model, x, y)
    slope = x @ y / (x @ x)
    assert fit.status == jaxml.Status.BOUNDARY
    assert_allclose(fit.predict([0.0, 1.0, 12.0]), [0, slope, 12 * slope], rtol=1e-6)
    assert fit.derive(lambda p: compute_mean(p, 4.0)).estimate == pytest.approx(4 * slope)
    assert not np.isfinite(fit.derive(lambda p: p["top"] ** 2 / p["half"]).estimate)
