"""Statuses of fits in which some rows have tiny weights, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

X = np.array([0, 0, 0, 1, 1, 1])
Y = np.array([0, 1, 1, 1, 1, 0])


def create_weights(last_weight):
    """Only the last row keeps the odds at x = 1 finite: they are 2 / `last_weight`."""
    return np.append(np.ones(5), last_weight)


@pytest.mark.parametrize("weight", [1e-9, 1e-12, 1e-15])
def test_light_failure_keeps_probability_off_the_boundary(weight):
    fit = jaxml.fit(jaxml.bernoulli, [0, 0, 0, 1], weights=[1, 1, 1, weight])
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["p"], weight / (3 + weight), rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1.0])
@pytest.mark.parametrize("weight", [1e-9, 1e-12])
def test_light_misclassified_row_prevents_separation(weight, scale):
    fit = jaxml.fit(jaxml.logistic, X, Y, weights=scale * create_weights(weight))
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"], [-np.log(weight)], rtol=1e-6)
    assert_allclose(fit.se["coef"], [np.sqrt((2 + 1 / weight) / scale)], rtol=1e-3)
    assert_allclose(fit.loglik, scale * np.log(4 / 27), rtol=1e-6)


def test_light_rows_that_are_separated_too_keep_the_status():
    fit = jaxml.fit(jaxml.logistic, X, [0, 1, 1, 1, 1, 1], weights=create_weights(1e-40))
    assert fit.status == Status.SEPARATED
    assert_array_equal(fit.params["coef"], [np.inf])
    assert_allclose(fit.params["intercept"], np.log(2), rtol=1e-6)
    assert_allclose(fit.se["intercept"], np.sqrt(1.5), rtol=1e-5)


def test_light_rows_determine_which_coefficients_diverge():
    """Without the light rows, the first column would separate the data as well."""
    design = [[-1, 0], [1, 0], [-1, 0], [1, 0], [0, 1]]
    fit = jaxml.fit(jaxml.logistic, design, [0, 1, 1, 0, 1], weights=[1, 1, 1e-11, 1e-11, 1])
    assert fit.status == Status.SEPARATED
    assert_allclose(fit.params["coef"], [np.log(1e11), np.inf], rtol=1e-5)


def test_unresolvable_misclassified_row_is_not_called_separated():
    fit = jaxml.fit(jaxml.logistic, X, Y, weights=create_weights(1e-60))
    assert not fit.has_supremum


def test_unresolvable_failure_is_not_called_boundary():
    fit = jaxml.fit(jaxml.bernoulli, [0, 0, 0, 1], weights=[1, 1, 1, 1e-60])
    assert fit.status == Status.NOT_CONVERGED


@pytest.mark.parametrize("weight", [1e-10, 1e-16, 1e-30])
def test_light_rows_on_both_sides_leave_a_flat_median_unidentified(weight):
    fit = jaxml.fit(jaxml.laplace, [-9, -8, 8, 9, 20, -20], weights=[1, 1, 1, 1, weight, weight])
    assert fit.status == Status.NOT_IDENTIFIED


@pytest.mark.parametrize("weight", [1e-9, 1e-13])
def test_sandwich_keeps_a_direction_that_a_light_row_determines(weight):
    """The log-odds have the variances 3/2 at x = 0, and 1 + 1/2 at x = 1."""
    fit = jaxml.fit(jaxml.logistic, X, Y, sampling_weights=create_weights(weight))
    # The information's condition number is 1 / weight.
    assert_allclose(fit.se["coef"], [np.sqrt(3)], rtol=50 * np.finfo(float).eps / weight)


def test_batch_scales_the_weights_of_each_member():
    weights = np.stack([create_weights(weight) for weight in (1e-10, 0, 1e-12, 1)])
    fits = jaxml.fit_batch(jaxml.logistic, X, Y, in_axes=(None, None), weights=weights)
    names = [Status(code).name for code in fits.status]
    assert names == ["CONVERGED", "SEPARATED", "CONVERGED", "CONVERGED"]
    expected = [np.log(1e10), np.inf, np.log(1e12), 0]
    assert_allclose(fits.params["coef"][:, 0], expected, atol=1e-5)


def test_streamed_fit_with_a_light_row(configure):
    configure(streaming_element_count=1024)
    weights = np.append(np.ones(600), 1e-10)
    x, y = (np.append(np.tile(column[:5], 120), column[5]) for column in (X, Y))
    fit = jaxml.fit(jaxml.logistic, x, y, weights=weights)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"], [np.log(120 / 1e-10)], rtol=1e-6)
