"""`reml=True` without random effects, against closed forms and a nested optimisation in SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxml
from jaxml import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

NEGATIVE_BINOMIAL = jaxml.regression(jaxml.negative_binomial)


def compute_cox_reid_size(design, y):
    def compute_loss(log_size):
        size = np.exp(log_size)

        def compute_score(coef):
            means = np.exp(design @ coef)
            return design.T @ ((y - means) * size / (size + means))

        start = np.linalg.lstsq(design, np.log(y + 1.0))[0]
        means = np.exp(design @ optimize.root(compute_score, start, tol=1e-13).x)
        weights = (y + size) * size * means / (size + means) ** 2
        loglik = stats.nbinom.logpmf(y, size, size / (size + means)).sum()
        return np.linalg.slogdet(design.T * weights @ design)[1] / 2 - loglik

    return np.exp(optimize.minimize_scalar(compute_loss, bounds=(-3, 9), options={"xatol": 1e-9}).x)


def test_linear_model_has_the_unbiased_variance_and_its_errors(rng):
    X = rng.normal(size=(12, 2))
    y = rng.normal(size=12) + X[:, 0]
    fit = jaxml.fit(jaxml.linear, X, y, reml=True)
    design = np.c_[np.ones(12), X]
    coef, (rss,), *_ = np.linalg.lstsq(design, y)
    variance = rss / 9
    errors = np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    log_determinant = np.linalg.slogdet(design.T @ design)[1]
    assert fit.converged
    assert_allclose(fit.params["coef"], coef[1:])
    assert_allclose(fit.se["coef"], errors[1:], rtol=1e-6)
    assert fit.params["sigma"] ** 2 == pytest.approx(variance)
    assert fit.se["sigma"] == pytest.approx(np.sqrt(variance / 18))
    expected_loglik = -(9 * np.log(2 * np.pi * variance) + log_determinant + 9) / 2
    assert fit.loglik == pytest.approx(expected_loglik)


def test_aliased_and_fixed_coefficients_cost_no_degree_of_freedom(rng):
    X = rng.normal(size=(3, 12, 2))
    X[1, :, 1] = 2 * X[1, :, 0]
    y = rng.normal(size=(3, 12))
    y[2, 0] = np.nan
    fits = jaxml.fit_batch(jaxml.linear, X, y, reml=True)
    held = jaxml.fit(jaxml.linear, X[1], y[1], fixed={"coef": [None, 0]}, reml=True)
    variance = np.polyfit(X[1, :, 0], y[1], 1, full=True)[1][0] / 10
    assert_array_equal(fits.status, [Status.CONVERGED, Status.NOT_IDENTIFIED, Status.INVALID_DATA])
    assert_allclose([fits.params["sigma"][1] ** 2, held.params["sigma"] ** 2], variance)
    assert np.isnan(fits.params["coef"][1]).all()


def test_negative_binomial_has_the_cox_reid_dispersion(rng):
    arm = np.arange(10) % 2
    X = np.c_[arm, rng.normal(size=10)]
    counts = rng.poisson(30 * rng.gamma(2, 0.5, (6, 10)))
    counts[3] *= 1 - arm
    counts[4] = 20
    counts[5] = 0
    fits = jaxml.fit_batch(NEGATIVE_BINOMIAL, X, counts, in_axes=(None, 0), reml=True)
    design = np.c_[np.ones(10), X]
    expected = [compute_cox_reid_size(design, y) for y in counts[:3]]
    separated_size = compute_cox_reid_size(design[arm == 0][:, [0, 2]], counts[3, arm == 0])
    assert_allclose(fits.params["size"][:5], [*expected, separated_size, np.inf], rtol=1e-5)
    assert_array_equal(fits.status[:5], [0, 0, 0, Status.SEPARATED, Status.BOUNDARY])
    assert fits.params["coef"][3, 0] == -np.inf
    assert fits.status[5] == Status.BOUNDARY


def test_dispersion_leaves_the_limit_that_maximum_likelihood_reaches():
    y = np.array([14, 20, 26, 20])
    X = np.zeros((4, 0))
    assert jaxml.fit(NEGATIVE_BINOMIAL, X, y).params["size"] == np.inf
    fit = jaxml.fit(NEGATIVE_BINOMIAL, X, y, reml=True)
    assert fit.params["size"] == pytest.approx(compute_cox_reid_size(np.ones((4, 1)), y), rel=1e-4)


def test_results_that_would_ignore_the_restriction_raise(rng):
    X = rng.normal(size=(12, 2))
    y = rng.normal(size=12)
    fit = jaxml.fit(jaxml.linear, X, y, reml=True)
    for compute in (fit.bootstrap, fit.robust, lambda: fit.confint(method="profile")):
        with pytest.raises(ValueError, match="does not apply to reml=True"):
            compute()
    with pytest.raises(ValueError, match="same fixed effects"):
        jaxml.lr_test(jaxml.fit(jaxml.linear, X[:, :1], y, reml=True), fit)
    with pytest.raises(ValueError, match="only with another REML fit"):
        jaxml.lr_test(jaxml.fit(jaxml.linear, X[:, :1], y), fit)
    with pytest.raises(ValueError, match="does not support penalty="):
        jaxml.fit(jaxml.linear, X, y, reml=True, penalty=jaxml.l2(1.0))
    with pytest.raises(ValueError, match="gaussian has none"):
        jaxml.fit(jaxml.gaussian, y, reml=True)
