"""Smooth densities whose autodiff is wrong where their branches meet, and fits that start there."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxml
from jaxml import Status

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


def compute_logit_log_prob(params, y):
    z = params["z"]
    return y * z - jnp.maximum(z, 0) - jnp.log1p(jnp.exp(-jnp.abs(z)))


def compute_guarded_log_prob(params, y):
    """The Box-Cox transform of e, with its limit at 0 as a constant."""
    power = params["power"]
    mean = jnp.where(power == 0, 1.0, jnp.expm1(power) / jnp.where(power == 0, 1.0, power))
    return -((y - mean) ** 2) / 2 - power**2 / 2


def compute_sorted_beta_log_prob(params, y):
    a = params["a"]
    b = params["b"]
    log_beta = gammaln(jnp.minimum(a, b)) + gammaln(jnp.maximum(a, b)) - gammaln(a + b)
    return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - log_beta


LOGIT = jaxml.Model(compute_logit_log_prob, {"z": 0.0})


def test_zero_gradient_at_start_is_not_taken_for_maximum():
    y = np.arange(4) < np.arange(5)[:, None]
    fits = jaxml.fit_batch(LOGIT, y)
    assert_array_equal(fits.converged[[0, 1, 3, 4]], [False, True, True, False])
    assert_allclose(
        fits.params["z"][fits.has_supremum], special.logit(y.mean(1))[fits.has_supremum], atol=1e-6
    )
    assert jaxml.fit(LOGIT, [0, 0, 0]).params["z"] == -np.inf


def test_optimizer_that_stays_at_tie_is_not_converged():
    assert jaxml.fit(LOGIT, [0, 0, 0], optimizer=optax.adam(0.1)).status == Status.NOT_CONVERGED


def test_guard_at_start_does_not_hide_gradient():
    fit = jaxml.fit(jaxml.Model(compute_guarded_log_prob, {"power": 0.0}), [2.0, 4.0])
    grid = np.linspace(0.01, 2, 200_000)
    expected = grid[np.argmin((3 - special.exprel(grid)) ** 2 + grid**2)]
    assert fit.converged
    assert fit.params["power"] == pytest.approx(expected, abs=1e-4)


def test_equal_estimates_have_correct_standard_errors_or_none():
    y = np.array([0.25, 0.375, 0.625, 0.75])
    params = {"a": jaxml.positive(1.0), "b": jaxml.positive(1.0)}
    fit = jaxml.fit(jaxml.Model(compute_sorted_beta_log_prob, params), y)
    a, b, *_ = stats.beta.fit(y, floc=0, fscale=1)
    information = 4 * (np.diag(special.polygamma(1, [a, b])) - special.polygamma(1, a + b))
    assert fit.params["a"] == pytest.approx(a, rel=1e-5)
    assert np.isnan(fit.se["a"]) or fit.se["a"] == pytest.approx(
        np.linalg.inv(information)[0, 0] ** 0.5, rel=1e-4
    )
