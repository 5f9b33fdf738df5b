"""The lasso with a free dispersion, under softmax, and with a strength for each column."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn import linear_model

import jaxml
from jaxml import Status, l1, l2


@pytest.fixture
def regression_data(rng):
    X = rng.normal(size=(90, 6))
    return X, 3 + X[:, :2] @ [1.5, -2] + 0.2 * rng.normal(size=90)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_free_sigma_minimises_half_rss_plus_penalty(regression_data, scale):
    X, y = regression_data
    fit = jaxml.fit(jaxml.linear, X, scale * y, penalty=l1(45 * scale) + l2(9))
    reference = linear_model.ElasticNet(0.6, l1_ratio=5 / 6, tol=1e-13).fit(X, y)
    residuals = scale * (y - reference.predict(X))
    sigma = np.sqrt(np.mean(residuals**2))
    assert_allclose(fit.params["coef"], scale * reference.coef_, rtol=1e-7)
    assert fit.params["sigma"] == pytest.approx(sigma, rel=1e-7)
    assert fit.loglik == pytest.approx(stats.norm.logpdf(residuals, 0, sigma).sum(), rel=1e-7)


def test_wide_path_with_free_sigma_converges_at_every_strength(rng):
    X = rng.normal(size=(30, 900))
    y = 2 * X[:, 0] - X[:, 1] + 0.3 * rng.normal(size=30)
    path = jaxml.fit_path(jaxml.linear, X, y)
    assert path.converged.all()
    assert path.strengths[0] == pytest.approx(np.abs((y - y.mean()) @ X).max(), rel=1e-4)
    reference = linear_model.LassoLars(path.strengths[-1] / 30).fit(X, y)
    assert_allclose(path.params["coef"][-1], reference.coef_, atol=1e-6)
    assert path.params["sigma"][-1] == pytest.approx(np.std(y - reference.predict(X)), rel=1e-5)


def test_constant_response_has_sigma_at_boundary(regression_data):
    X, _ = regression_data
    with pytest.warns(jaxml.FitWarning, match="sigma = 0"):
        fit = jaxml.fit(jaxml.linear, X, np.full(90, 2.5), penalty=l1(1))
    assert fit.status == Status.BOUNDARY
    assert_allclose(fit.predict(), 2.5)


def test_censored_lasso_is_optimal_at_estimated_sigma(regression_data):
    X, y = regression_data
    is_censored = y > 4
    y = np.minimum(y, 4)
    model = jaxml.regression(jaxml.censored(jaxml.gaussian))
    fit = jaxml.fit(model, X, y, is_censored, penalty=l1(10))
    sigma = fit.params["sigma"]
    z = (y - fit.predict()) / sigma
    scores = np.where(is_censored, stats.norm.pdf(z) / stats.norm.sf(z), z)
    assert_allclose(sigma * scores @ X[:, :2], [10, -10], rtol=1e-6)
    assert scores @ z == pytest.approx(np.count_nonzero(~is_censored), rel=1e-6)


@pytest.mark.parametrize(("class_count", "convert_matrix"), [(3, np.array), (4, sparse.csr_array)])
def test_softmax_lasso_matches_scikit_learn_for_any_reference(rng, class_count, convert_matrix):
    X = rng.normal(size=(150, 5))
    y = (X[:, :class_count] + rng.gumbel(size=(150, class_count))).argmax(1)
    reference = linear_model.LogisticRegression(
        alpha=8, l1_ratio=1, solver="saga", tol=1e-11, max_iter=50_000, random_state=0
    )
    expected = reference.fit(X, y).predict_proba(X)
    for shift in range(2):
        fit = jaxml.fit(jaxml.softmax, convert_matrix(X), (y + shift) % class_count, penalty=l1(8))
        assert_allclose(fit.predict(X), np.roll(expected, shift, axis=1), atol=1e-6)


def test_softmax_path_starts_where_first_coefficient_enters(rng):
    X = rng.normal(size=(150, 5))
    y = (X[:, :3] * [3, 1, 1] + rng.gumbel(size=(150, 3))).argmax(1)
    indicators = np.eye(3)[y]
    path = jaxml.fit_path(jaxml.softmax, X, y)
    assert path.strengths[0] == pytest.approx(
        np.abs(X.T @ (indicators - indicators.mean(0))).max(), rel=1e-4
    )
    assert_array_equal(path.params["coef"][:2].any((1, 2)), [False, True])


def test_strength_for_each_column_soft_thresholds(rng):
    X = np.linalg.qr(rng.normal(size=(30, 4)))[0]
    least_squares = np.array([2.0, -2.0, 2.0, 0.5])
    y = X @ least_squares
    model = jaxml.regression(jaxml.gaussian, intercept=False)
    elastic_net = jaxml.fit(model, X, y, penalty=l1([0, 0.5, 3, 0]) + l2([0, 1, 1, 4]))
    assert_allclose(elastic_net.params["coef"], [2, -0.75, 0, 0.1])
    ridge = jaxml.fit(model, X, y, penalty=l2([0, 1, 3, 4]), fixed={"sigma": 1})
    assert_allclose(ridge.params["coef"], [2, -1, 0.5, 0.1])


def test_path_does_not_shrink_unpenalised_column(regression_data):
    X, y = regression_data
    weights = np.array([0, 1, 2, 1, 1, 1])
    path = jaxml.fit_path(jaxml.linear, X, y, penalty=lambda strength: l1(strength * weights))
    assert_allclose(path.params["coef"][0], [np.polyfit(X[:, 0], y, 1)[0], 0, 0, 0, 0, 0])
    assert path.params["coef"][1, 1] < 0


@pytest.mark.parametrize("strength", [[1, 2], [1, -1, 1, 1, 1, 1], pd.Series(np.ones(6)), {"x": 1}])
def test_invalid_strength_raises(regression_data, strength):
    with pytest.raises(ValueError, match="strength of l1"):
        jaxml.fit(jaxml.linear, *regression_data, penalty=l1(strength))


@pytest.mark.parametrize(
    ("shift", "convert_matrix"), [(20_240_101, np.array), (1e6, sparse.csr_array)]
)
def test_shifted_column_changes_only_intercept(regression_data, shift, convert_matrix):
    X, y = regression_data
    fit = jaxml.fit(jaxml.linear, convert_matrix(X + shift * np.eye(6)[1]), y, penalty=l1(9))
    expected = linear_model.Lasso(0.1, tol=1e-13).fit(X, y).coef_
    assert_allclose(fit.params["coef"], expected, atol=1e-7)


def test_float32_lasso_converges(regression_data):
    fit = jaxml.fit(jaxml.linear, *regression_data, penalty=l1(9), dtype=np.float32)
    expected = linear_model.Lasso(0.1, tol=1e-13).fit(*regression_data).coef_
    assert_allclose(fit.params["coef"], expected, atol=1e-5)


def test_elastic_net_with_zero_l1_is_ridge_regression(regression_data):
    X, y = regression_data
    fit = jaxml.fit(jaxml.linear, X, 100 * y, penalty=l1(0) + l2(50))
    assert_allclose(fit.params["coef"], linear_model.Ridge(50).fit(X, 100 * y).coef_)
