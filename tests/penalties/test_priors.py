"""A normal mean with a normal prior, for which everything has a closed form."""

import pickle

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxml

Y = np.random.default_rng(2).normal(3, 1, 12)
PRECISION = len(Y) + 4
MODE = (Y.sum() + 4 * 1) / PRECISION


def compute_log_prior(params):
    return -4 * (params["mu"] - 1) ** 2 / 2


@pytest.fixture(scope="module")
def fit():
    return jaxml.fit(jaxml.gaussian, Y, fixed={"sigma": 1}, prior=compute_log_prior)


def test_estimates_standard_errors_and_profiles_include_prior(fit):
    assert_allclose([fit.params["mu"], fit.se["mu"]], [MODE, PRECISION**-0.5])
    limits = stats.norm.interval(0.95, MODE, PRECISION**-0.5)
    for method in ("wald", "profile"):
        assert_allclose(fit.confint(method=method, names="mu")["mu"], limits)
    profile_values = fit.profile("mu", [MODE, MODE + 1])[1]
    assert profile_values[0] - profile_values[1] == pytest.approx(PRECISION / 2)


def test_loglik_excludes_prior_and_summary_names_it(fit):
    assert fit.loglik == pytest.approx(stats.norm.logpdf(Y, MODE).sum())
    assert "Prior:      compute_log_prior" in str(fit)


def test_sandwich_covariance_includes_prior_curvature(fit):
    assert fit.robust().se["mu"] == pytest.approx(np.sqrt(np.sum((Y - MODE) ** 2) + 4) / PRECISION)
    cluster_sums = (Y - MODE).reshape(4, 3).sum(1)
    clustered = fit.robust(cluster=np.arange(12) // 3)
    assert clustered.se["mu"] == pytest.approx(
        np.sqrt(cluster_sums @ cluster_sums * 4 / 3 + 4) / PRECISION
    )


@pytest.mark.parametrize("is_prior_in_model", [False, True])
def test_constraint_term_propagates_its_uncertainty(is_prior_in_model):
    prior = {"prior": lambda p: -(p["b"] ** 2) / 2}
    model = jaxml.Model(
        lambda p, y: -((y - p["s"] - p["b"]) ** 2) / 8,
        {"s": 0.0, "b": 0.0},
        **(prior if is_prior_in_model else {}),
    )
    options = {} if is_prior_in_model else prior
    fit = jaxml.fit(model, Y, **options)
    assert fit.robust().se == pytest.approx({"s": np.sqrt(1 + Y.var() / 12), "b": 1})
    batch = jaxml.fit_batch(model, np.stack([Y, 3 * Y]), **options).robust()
    assert_allclose(batch.se["s"], np.sqrt(1 + np.array([1, 9]) * Y.var() / 12))
    null = jaxml.fit(model, Y, fixed={"s": 1}, **options)
    assert jaxml.lr_test(null, fit).statistic == pytest.approx((Y.mean() - 1) ** 2 / (1 + 4 / 12))
    assert np.isnan([fit.aic, fit.bic]).all()
    with pytest.raises(ValueError, match="no AIC"):
        jaxml.aic_table([null, fit])
    for kind in ("rows", "parametric"):
        with pytest.raises(ValueError, match="cannot resample a prior"):
            fit.bootstrap(kind=kind)


def test_smoothing_can_be_bootstrapped():
    counts = np.random.default_rng(0).poisson(2, (40, 2))
    fit = jaxml.fit(jaxml.naive_bayes(), counts, np.arange(40) % 2)
    bootstrap_se = fit.bootstrap(200).se["class_probs"]
    assert_allclose(bootstrap_se, np.sqrt(0.25 / 40), rtol=4 / np.sqrt(2 * 200))


def test_lr_and_score_tests_include_prior(fit):
    null = jaxml.fit(
        jaxml.gaussian, Y, fixed={"mu": 2, "sigma": 1}, prior=lambda p: compute_log_prior(p)
    )
    statistic = PRECISION * (MODE - 2) ** 2
    assert jaxml.lr_test(null, fit)[:2] == (pytest.approx(statistic), 1)
    model = jaxml.Model(lambda p, y: -((y - p["mu"]) ** 2) / 2, {"mu": 0.0})
    null = jaxml.fit(model, Y, fixed={"mu": 2}, prior=compute_log_prior)
    assert jaxml.score_test(null).statistic == pytest.approx(statistic)
    robust_statistic = PRECISION * statistic / (np.sum((Y - 2) ** 2) + 4)
    assert jaxml.score_test(null.robust()).statistic == pytest.approx(robust_statistic)


def test_lr_test_of_fixed_scale_under_prior(fit):
    def compute_loss(mu):
        return -stats.norm.logpdf(Y, mu, np.sqrt(np.mean((Y - mu) ** 2))).sum() + 2 * (mu - 1) ** 2

    null_log_posterior = stats.norm.logpdf(Y, MODE).sum() - 2 * (MODE - 1) ** 2
    test = jaxml.lr_test(fit, jaxml.fit(jaxml.gaussian, Y, prior=compute_log_prior))
    assert test.statistic == pytest.approx(
        2 * (-optimize.minimize_scalar(compute_loss).fun - null_log_posterior)
    )


@pytest.mark.parametrize(
    "other_prior", [None, lambda p: compute_log_prior(p) + 1, lambda p: 2 * compute_log_prior(p)]
)
def test_lr_test_rejects_different_priors(fit, other_prior):
    with pytest.raises(ValueError, match="same prior"):
        jaxml.lr_test(fit, jaxml.fit(jaxml.gaussian, Y, prior=other_prior))


def test_lr_test_drops_column_only_if_prior_does_not_read_it(binary):
    X, y = binary

    def compute_lr_statistic(column_count, prior, **options):
        null = jaxml.fit(jaxml.logistic, X[:, :column_count], y, prior=prior, **options)
        return jaxml.lr_test(null, jaxml.fit(jaxml.logistic, X, y, prior=prior)).statistic

    def compute_intercept_log_prior(params):
        return -(params["intercept"] ** 2)

    expected = compute_lr_statistic(2, compute_intercept_log_prior, fixed={"coef": [None, 0]})
    assert compute_lr_statistic(1, compute_intercept_log_prior) == pytest.approx(expected)
    with pytest.raises(ValueError, match="fixed="):
        compute_lr_statistic(1, lambda params: -(params["coef"] ** 2 + 1).sum())


def test_pickle_round_trip_keeps_prior(fit):
    restored = pickle.loads(pickle.dumps(fit))
    limits = stats.norm.interval(0.95, MODE, PRECISION**-0.5)
    assert_allclose(restored.confint(method="profile", names="mu")["mu"], limits)


def test_minibatches_count_the_prior_once():
    optimizer = optax.sgd(lambda step: 0.75 / (step + 1.0))
    options = {"fixed": {"sigma": 1}, "optimizer": optimizer, "batch_size": 4, "max_steps": 30}
    fit = jaxml.fit(jaxml.gaussian, Y, prior=compute_log_prior, **options)
    assert fit.params["mu"] == pytest.approx(MODE)


def test_compare_rejects_prior():
    with pytest.raises(ValueError, match="prior"):
        jaxml.compare(jaxml.gaussian, Y, prior=compute_log_prior)


def test_firth_covariance_includes_prior(binary):
    X, y = binary
    options = {"penalty": jaxml.firth(), "prior": lambda params: -50 * params["intercept"] ** 2 / 2}
    fit = jaxml.fit(jaxml.logistic, X, y, **options)
    design = np.c_[np.ones(len(y)), X]
    p = fit.predict(X)
    prior_precision = np.diag([50, 0, 0])
    cov = np.linalg.inv(design.T * p * (1 - p) @ design + prior_precision)
    assert_allclose(fit.cov, cov, rtol=1e-7)
    meat = design.T * (y - p) ** 2 @ design + prior_precision
    assert_allclose(fit.robust().cov, cov @ meat @ cov, rtol=1e-7)
