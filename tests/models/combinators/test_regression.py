"""Links that exceed a parameter's range, and the initial values of a regression."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml


@pytest.mark.parametrize(
    ("family", "link", "intercept", "means"),
    [
        (jaxml.bernoulli, "log", -2.0, [np.exp(-1), np.nan, np.exp(-7)]),
        (jaxml.poisson, "identity", 2.0, [3, 5, np.nan]),
    ],
)
def test_out_of_range_row_gives_nan(family, link, intercept, means):
    model = jaxml.regression(family, link=link)
    x = [1.0, 3, -5]
    params = {"intercept": intercept, "coef": [1.0]}
    assert_allclose(model.predict(params, x), means)
    assert_array_equal(np.isnan(model.sample(0, params, x)), np.isnan(means))
    assert_allclose(model.predict(params, x, kind="link"), intercept + np.array(x))


def test_fit_simulates_nan_for_out_of_range_row():
    y = np.where(np.concatenate([np.arange(10) < events for events in (2, 3, 6)]), "yes", "no")
    fit = jaxml.fit(jaxml.regression(jaxml.bernoulli, link="log"), np.repeat([0, 1, 2], 10), y)
    valid_label, invalid_label = fit.simulate([1, 5])
    assert valid_label in ("yes", "no")
    assert np.isnan(invalid_label)
    low, high = fit.predict_interval([2.5, 5])
    assert 0 < low[0] < fit.predict([2.5])[0] < high[0] <= 1
    assert np.isnan([low[1], high[1]]).all()


def test_rounding_error_does_not_put_row_out_of_range():
    model = jaxml.regression(jaxml.bernoulli, link="log")
    (p,) = model.predict({"intercept": -0.3, "coef": [0.1]}, [3 + 1e-14])
    assert 1 - 1e-11 < p <= 1


def test_censored_row_with_negative_rate_has_no_finite_loglik():
    model = jaxml.censored(jaxml.regression(jaxml.poisson, link="identity"), "left")
    assert not model.loglik({"intercept": -1.0, "coef": [0.0]}, [0.0], [0], [True]) > -np.inf


def test_multiple_starts_stay_numpy_without_compilation(compilations):
    family = dataclasses.replace(jaxml.poisson, start=lambda weights, y: {"rate": np.array([1, 4])})
    start = jaxml.regression(family, offset=True).start(np.ones(2), None, np.ones(2), np.ones(2))
    assert isinstance(start["intercept"], np.ndarray)
    assert_allclose(start["intercept"], np.log([1, 4]) - 1)
    assert not compilations
