"""An extreme-value shape at or below -0.5 has no standard errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxml
from jaxml import generalized_pareto, plot

PROBABILITIES = np.linspace(0.002, 0.998, 250)
NONREGULAR_SAMPLE = stats.genpareto(-0.65).ppf(PROBABILITIES)
REGULAR_SAMPLE = stats.genpareto(-0.2).ppf(PROBABILITIES)


@pytest.fixture(scope="module")
def fit():
    return jaxml.fit(generalized_pareto, NONREGULAR_SAMPLE)


def test_nonregular_fit_has_estimates_but_no_wald_inference(fit):
    assert fit.converged
    assert -1 < fit.params["shape"] < -0.5
    assert "shape at or below -0.5" in fit.message
    quantile = fit.quantile(0.9)
    expected = stats.genpareto(fit.params["shape"], scale=fit.params["sigma"]).ppf(0.9)
    assert_allclose(quantile.estimate, expected)
    wald_results = [
        *fit.se.values(),
        *fit.robust().se.values(),
        *fit.confint()["sigma"],
        *fit.predict_interval(),
        *quantile.confint(),
        quantile.se,
        fit.derive(lambda params: params["sigma"] / params["shape"]).se,
        jaxml.wald_test(fit, "shape").pvalue,
    ]
    assert np.isnan(wald_results).all()


def test_nonregular_fit_keeps_its_profile_interval(fit):
    def compute_deviance(shape):
        result = optimize.minimize_scalar(
            lambda sigma: -stats.genpareto.logpdf(NONREGULAR_SAMPLE, shape, scale=sigma).sum(),
            bounds=(-shape * NONREGULAR_SAMPLE.max(), 3),
            options={"xatol": 1e-10},
        )
        return 2 * (fit.loglik + result.fun)

    limits = fit.confint(method="profile")["shape"]
    assert_allclose(list(map(compute_deviance, limits)), stats.chi2.ppf(0.95, 1), rtol=1e-3)
    derived = fit.derive(lambda params: params["shape"])
    assert_allclose(derived.confint(method="profile"), limits, rtol=1e-3)


def test_nonregular_fit_is_plotted_without_explicit_limits(fit):
    low, high = plot.likelihood_curve(fit, "shape").get_xlim()
    assert low < fit.params["shape"] < high


def test_fixed_nonregular_shape_has_no_standard_errors_or_score_test():
    fit = jaxml.fit(generalized_pareto, NONREGULAR_SAMPLE, fixed={"shape": -0.5})
    assert_array_equal([fit.se["sigma"], fit.se["shape"]], [np.nan, 0])
    with pytest.raises(ValueError, match="Fisher information is infinite"):
        jaxml.score_test(fit)


def test_batch_has_nan_standard_errors_for_nonregular_members_only():
    fits = jaxml.fit_batch(generalized_pareto, np.stack([REGULAR_SAMPLE, NONREGULAR_SAMPLE]))
    assert_array_equal(np.isnan(fits.se["sigma"]), [False, True])
    assert "1 non-regular (1)" in fits.message


@pytest.mark.parametrize(
    ("second_group", "is_nonregular"), [(REGULAR_SAMPLE, False), (NONREGULAR_SAMPLE, True)]
)
def test_regularity_of_shape_regression_depends_on_minimum_over_rows(second_group, is_nonregular):
    model = jaxml.regression(generalized_pareto, on="shape")
    fit = jaxml.fit(model, np.repeat([0.0, 1.0], 250), np.r_[REGULAR_SAMPLE, second_group])
    assert fit.converged
    assert np.isnan(fit.se["intercept"]) == is_nonregular


def test_study_has_no_bound_or_interval_at_nonregular_truth():
    truth = {"sigma": 1.0, "shape": -0.6}
    study = jaxml.study(generalized_pareto, truth, n=250, reps=2, fixed={"shape": -0.6})
    assert np.isnan(study.cramer_rao["sigma"])
    assert study.coverage["sigma"] == 0
