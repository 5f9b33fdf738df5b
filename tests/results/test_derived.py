import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxml

CRITICAL_Z = 1.959963984540054


@pytest.fixture
def fit(binary):
    return jaxml.fit(jaxml.logistic, *binary)


def fit_two_means(a, b):
    """Return a fit with independent estimates `a` and `b`, each with a standard error of 1."""
    model = jaxml.Model(
        lambda p, y: -0.5 * ((y[0] - p["a"]) ** 2 + (y[1] - p["b"]) ** 2), {"a": 0.0, "b": 0.0}
    )
    return jaxml.fit(model, np.array([[a, b]], float))


def test_monotone_function_maps_interval_of_its_argument(fit):
    derived = fit.derive(
        lambda p: {"odds": jnp.exp(p["coef"]), "p": jax.nn.sigmoid(-9 * p["intercept"])}
    )
    low, high = derived.confint(0.9)
    wald = fit.confint(0.9)
    assert_allclose([low["odds"], high["odds"]], np.exp(wald["coef"]))
    assert_allclose([high["p"], low["p"]], special.expit(-9 * np.array(wald["intercept"])))
    estimate, se = pickle.loads(pickle.dumps(derived))
    assert_allclose(se["odds"], estimate["odds"] * fit.se["coef"])


@pytest.mark.parametrize("b", [0.0, 0.5, -3.0])
def test_interval_of_square_is_bounded_by_zero(b):
    limits = fit_two_means(4, b).derive(lambda p: p["b"] ** 2).confint()
    assert_allclose(
        limits, [max(abs(b) - CRITICAL_Z, 0) ** 2, (abs(b) + CRITICAL_Z) ** 2], atol=1e-8
    )


def test_ratio_has_fieller_interval():
    a = 4
    b = 2.5
    limits = fit_two_means(a, b).derive(lambda p: p["a"] / p["b"]).confint()
    assert_allclose(
        limits,
        np.sort(np.roots([b**2 - CRITICAL_Z**2, -2 * a * b, a**2 - CRITICAL_Z**2])),
        rtol=1e-6,
    )


@pytest.mark.parametrize("b", [0.03, 1.0, 1.9])
def test_interval_with_pole_or_domain_boundary_inside_wald_region(b):
    def evaluate_functions(p):
        a = p["a"]
        b = p["b"]
        return jnp.stack([a / b, 1 / b**2, jnp.log(b), jnp.sqrt(b), jnp.sin(3 * b), jnp.abs(b)])

    low, high = fit_two_means(4, b).derive(evaluate_functions).confint()
    assert_allclose(low, [-np.inf, (b + CRITICAL_Z) ** -2, -np.inf, 0, -1, 0], atol=1e-5)
    assert_allclose(
        high,
        [np.inf, np.inf, np.log(b + CRITICAL_Z), np.sqrt(b + CRITICAL_Z), 1, b + CRITICAL_Z],
        atol=1e-5,
    )


def test_interval_uses_closure_values_from_time_of_derive(fit):
    quantities = [fit.derive(lambda p: p["coef"][index]) for index in range(2)]  # noqa: B023
    assert_allclose(
        np.transpose([quantity.confint() for quantity in quantities]), fit.confint()["coef"]
    )


def test_batch_interval_of_custom_vjp_function(rng):
    square = jax.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, cotangent: (2 * x * cotangent,))
    fits = jaxml.fit_batch(jaxml.gaussian, rng.normal(size=(3, 40)))
    variance = fits.derive(lambda p: square(p["sigma"]))
    assert_allclose(variance.confint(), np.square(fits.confint()["sigma"]))


@pytest.mark.parametrize("index", [2, -3, np.array([0, 2])])
def test_out_of_range_index_raises(fit, index):
    with pytest.raises(ValueError, match="out of range"):
        fit.derive(lambda p: p["coef"][index])
    with pytest.raises(ValueError, match="out of range"):
        jaxml.wald_test(fit, lambda p: p["coef"][index] - p["intercept"])


def test_negative_index_counts_from_end(fit):
    expected = fit.params["coef"][1], fit.se["coef"][1]
    assert_allclose(fit.derive(lambda p: p["coef"][-1]), expected)
