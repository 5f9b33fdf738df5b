"""Simulation from rows whose total frequency weight far exceeds their count."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import plot

VALUES = np.array([0, 1, 2, 3])
WEIGHTS = np.array([5e9, 3e9, 1e9, 1e9])
REPS = 512
RTOL = 4 / np.sqrt(2 * REPS)
"""Four Monte Carlo standard errors of a standard deviation."""


def test_poisson_table_has_the_theoretical_bootstrap_distribution():
    fit = jaxml.fit(jaxml.poisson, VALUES, weights=WEIGHTS)
    rates = fit.bootstrap(REPS, kind="parametric").estimates["rate"]
    standard_error = np.sqrt(0.8 / 1e10)
    assert_allclose(rates.std(), standard_error, rtol=RTOL)
    assert_allclose(rates.mean(), 0.8, atol=4 * standard_error / np.sqrt(REPS))


def test_categorical_table_has_multinomial_standard_errors():
    fit = jaxml.fit(jaxml.categorical, list("abcd"), weights=WEIGHTS)
    probs = WEIGHTS / 1e10
    expected = np.sqrt(probs * (1 - probs) / 1e10)
    assert_allclose(fit.bootstrap(REPS, kind="parametric").se["probs"], expected, rtol=RTOL)


@pytest.mark.parametrize("trials", [1, 60])
def test_two_by_two_table_has_woolf_standard_error(trials):
    arm = np.array([0.0, 0, 1, 1])
    event = np.array([0, 1, 0, 1])
    if trials == 1:
        fit = jaxml.fit(jaxml.logistic, arm, event, weights=WEIGHTS)
    else:
        model = jaxml.regression(jaxml.binomial)
        fit = jaxml.fit(model, arm, trials * event, np.full(4, trials), weights=WEIGHTS)
    expected = np.sqrt(np.sum(1 / (trials * WEIGHTS)))
    assert_allclose(fit.bootstrap(REPS, kind="parametric").se["coef"], [expected], rtol=RTOL)


def test_simulating_continuous_table_with_large_weights_raises():
    fit = jaxml.fit(jaxml.gaussian, VALUES, weights=WEIGHTS)
    with pytest.raises(ValueError, match="weights of 4 rows stand for 10,000,000,000"):
        fit.bootstrap(kind="parametric")
    with pytest.raises(ValueError, match="weights of 4 rows"):
        fit.simulate()
    assert fit.simulate(n=5).shape == (5,)


def test_qq_plot_samples_a_large_table():
    axes = plot.qq(jaxml.fit(jaxml.poisson, VALUES, weights=WEIGHTS))
    assert len(axes.lines[-1].get_xdata()) == 100_000
    assert "100,000 of 10,000,000,000" in axes.get_ylabel()
    axes.figure.clear()
