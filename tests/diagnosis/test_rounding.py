"""Statuses that must not depend on rounding error in a formula or in the solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import bernoulli, norm
from numpy.testing import assert_allclose

import jaxml
from jaxml import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

INITIAL_PARAMS = {"intercept": 0.0, "slope": 0.0}
OUTLYING_DATA = [1, 2, 3, 4, 5, 90], [0, 1, 0, 1, 1, 1]


def compute_probability(params, x):
    return jax.nn.sigmoid(params["intercept"] + params["slope"] * x)


def test_probability_that_rounds_to_one_does_not_stop_solver():
    model = jaxml.Model(
        lambda params, x, y: bernoulli.logpmf(y, compute_probability(params, x)), INITIAL_PARAMS
    )
    separated = jaxml.fit(model, [0, 0, 0, 0, 1, 9], [0, 1, 1, 1, 1, 1])
    assert separated.status == Status.SEPARATED
    assert_allclose(list(separated.params.values()), [np.log(3), np.inf], rtol=1e-6)
    expected = jaxml.fit(jaxml.logistic, *OUTLYING_DATA).params["coef"][0]
    assert jaxml.fit(model, *OUTLYING_DATA).params["slope"] == pytest.approx(expected)


def test_nan_from_rounding_is_not_support_boundary():
    def log_prob(params, x, y):
        probability = compute_probability(params, x)
        return y * jnp.log(probability) + (1 - y) * jnp.log(1 - probability)

    assert (
        jaxml.fit(jaxml.Model(log_prob, INITIAL_PARAMS), *OUTLYING_DATA).status
        == Status.NOT_CONVERGED
    )


def test_one_sided_null_segment_is_not_separation(rng):
    def log_prob(params, x, y):
        mean = params["level"] + params["slope"] * jnp.maximum(x - params["knee"], 0)
        return norm.logpdf(y, mean, params["sigma"])

    initial_params = {"level": 1.0, "slope": 1.0, "knee": 2.0, "sigma": jaxml.positive(1.0)}
    x = np.linspace(0.5, 6, 40)
    y = 2 * np.sqrt(x) + rng.normal(0, 0.02, (8, 40))
    fits = jaxml.fit_batch(jaxml.Model(log_prob, initial_params), x, y, in_axes=(None, 0))
    assert (fits.status == Status.NOT_IDENTIFIED).all()
    assert_allclose(fits.params["slope"], np.polyfit(x, y.T, 1)[0], rtol=1e-6)
