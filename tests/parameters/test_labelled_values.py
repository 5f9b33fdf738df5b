"""Labelled parameter values follow the columns and classes of the data."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml

y = np.array([3.1, 4.9, 7.2, 8.8, 11.1, 12.9])
frame = pd.DataFrame({"age": np.arange(1.0, 7), "dose": [0.0, 1, 0, 0, 2, 0]})
COEF = pd.Series({"dose": -1.0, "age": 2.0})
PARAMS = {"intercept": 1.0, "coef": COEF, "sigma": 1e-3}
MEAN = 1 + 2 * frame.age - frame.dose


@pytest.mark.parametrize("design", [frame, pl.DataFrame(frame)], ids=["pandas", "polars"])
def test_model_methods_align_coefficients(design):
    assert_allclose(jaxml.linear.predict(PARAMS, design), MEAN)
    assert_allclose(jaxml.linear.sample(0, PARAMS, design), MEAN, atol=0.01)
    assert_allclose(jaxml.linear.loglik(PARAMS, design, y), stats.norm.logpdf(y, MEAN, 1e-3).sum())


def test_unlabelled_coefficients_or_design_pair_by_position():
    assert_allclose(jaxml.linear.predict(PARAMS | {"coef": pd.Series([2.0, -1])}, frame), MEAN)
    assert_allclose(jaxml.linear.predict(PARAMS, frame.to_numpy()[:, ::-1]), MEAN)


def test_other_coefficient_labels_raise():
    with pytest.raises(ValueError, match="its design has the columns"):
        jaxml.linear.predict(PARAMS, frame.rename(columns={"dose": "weight"}))


def test_loglik_aligns_mean_and_covariance():
    reversed_frame = frame[["dose", "age"]]
    params = {"mean": reversed_frame.mean(), "cov": reversed_frame.cov()}
    expected = stats.multivariate_normal.logpdf(frame, frame.mean(), frame.cov()).sum()
    assert_allclose(jaxml.multivariate_gaussian.loglik(params, frame), expected)


def test_sample_aligns_covariance_to_mean():
    covariance = pd.DataFrame(np.diag([1e-12, 1.0]), ["age", "dose"], ["age", "dose"])
    draws = jaxml.multivariate_gaussian.sample(0, {"mean": COEF, "cov": covariance}, n=5)
    assert_allclose(draws[:, 1], 2, atol=1e-4)


def test_tails_align_coefficients():
    expected = stats.norm.logcdf(y, MEAN)
    assert_allclose(jaxml.linear.log_cdf(PARAMS | {"sigma": 1.0}, frame, y), expected)


def test_loglik_aligns_class_probabilities():
    labels = pd.Series(["b", "b", "b", "a"])
    actual = jaxml.categorical.loglik({"probs": labels.value_counts(normalize=True)}, labels)
    assert_allclose(actual, 3 * np.log(0.75) + np.log(0.25))


def test_study_aligns_truth_and_fixed_values():
    study = jaxml.study(jaxml.linear, PARAMS, frame, reps=4, fixed={"coef": COEF[["dose"]]})
    assert_allclose(study.truth["coef"], [2, -1])
    assert_allclose(study.estimates["coef"], [[2, -1]] * 4, atol=0.01)


def test_wald_test_aligns_null_values():
    design = np.column_stack([np.ones(6), frame])
    estimates, (residual_sum,), *_ = np.linalg.lstsq(design, y)
    covariance = residual_sum / 6 * np.linalg.inv(design.T @ design)[1:, 1:]
    difference = estimates[1:] - [2, -1]
    test = jaxml.wald_test(jaxml.fit(jaxml.linear, frame, y), {"coef": COEF})
    expected = difference @ np.linalg.solve(covariance, difference)
    assert_allclose(test.statistic, expected, rtol=1e-6)
    formula_fit = jaxml.fit_formula(jaxml.linear, "y ~ age + dose", frame.assign(y=y))
    assert_allclose(jaxml.wald_test(formula_fit, COEF).statistic, expected, rtol=1e-6)


def test_formula_takes_fixed_values_as_series():
    fit = jaxml.fit_formula(jaxml.linear, "y ~ age + dose", frame.assign(y=y), fixed=COEF)
    assert_allclose(fit.params["Intercept"], np.mean(y - MEAN + 1))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array(["2020-01-01"], "M8[ns]"), datetime.datetime(2020, 1, 1)),
        (np.array([10**9], "m8[ns]"), datetime.timedelta(seconds=1)),
        (np.array(["2020-01-01T00:00:00.000000001"], "M8[ns]"), "2020-01-01T00:00:00.000000001"),
    ],
)
def test_to_dict_lists_nanosecond_groups_as_times(labels, expected):
    fits = jaxml.fit_groups(jaxml.gaussian, y, groups=labels.repeat(6))
    assert fits.to_dict()["groups"] == [expected]
