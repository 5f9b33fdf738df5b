"""Special functions and links against mpmath."""

from math import log

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxml
from jaxml.models.links import LINKS
from jaxml.models.special.incomplete import compute_log_betainc_pair, compute_log_gammainc_pair
from jaxml.models.special.normal import compute_log_ndtr
from jaxml.models.special.stirling import (
    compute_log_beta_kernel,
    compute_log_gamma_half_ratio,
    compute_stirling_error,
)


def compute_exact_log_ndtr(z):
    return mp.log(mp.ncdf(z))


CASES = {
    "log_ndtr": (
        compute_log_ndtr,
        compute_exact_log_ndtr,
        [[z] for z in (-1e5, -1000, -20.1, -7.1, -6.9, 0, 9)],
    ),
    "cloglog": (
        LINKS["cloglog"].compute_log,
        lambda x: mp.log(-mp.expm1(-mp.exp(x))),
        [[x] for x in (-800, -40, -3.1, -2.9, 0, 3.5)],
    ),
    "stirling_error": (
        compute_stirling_error,
        lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
        [[x] for x in (1e-6, 0.5, 1, 7.9, 8, 1e3, 1e9)],
    ),
    "log_beta_kernel": (
        lambda a, b, x: compute_log_beta_kernel(jnp.log(a), jnp.log(b), jnp.log(x), jnp.log1p(-x)),
        lambda a, b, x: a * mp.log(x) + b * mp.log(1 - x) - mp.log(mp.beta(a, b)),
        [
            [a, b, 0.3]
            for a, b in [(1, 1), (10, 10), (8.1, 2), (0.01, 0.01), (1e3, 0.5), (1e10, 1e10)]
        ],
    ),
    "log_gamma_half_ratio": (
        compute_log_gamma_half_ratio,
        lambda log_x: mp.log(mp.rf(mp.exp(log_x), 0.5)) - log_x / 2,
        [[x] for x in (-12, -5, 0, log(7.9), log(8.1), log(1e6), log(1e15), 40)],
    ),
    "log_gammainc where it underflows": (
        lambda log_a, log_ratio: compute_log_gammainc_pair(log_a, log_ratio)[1],
        lambda log_a, log_ratio: mp.log(
            mp.gammainc(mp.exp(log_a), mp.exp(log_a + log_ratio), regularized=True)
        ),
        [[log(2), log(400)], [-3, 12], [log(500), 3]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_mpmath(
    name, jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    function, reference, points = CASES[name]
    for actual, point in zip(
        jax_derivatives(lambda point: function(*point), points), points, strict=True
    ):
        assert_derivatives_close(actual, mpmath_derivatives(reference, point), 1e-10, point)


@pytest.mark.parametrize("name", ["cloglog", "stirling_error", "log_gamma_half_ratio"])
def test_third_derivative_of_custom_rules_matches_mpmath(name):
    function, reference, _ = CASES[name]
    points = np.array([0.3, 2.5])
    third = jax.jit(jax.vmap(jax.grad(jax.jacfwd(jax.grad(function)))))(points)
    assert_allclose(third, [float(mp.diff(reference, x, 3)) for x in points], rtol=1e-9)


def test_incomplete_functions_match_scipy_over_wide_shapes():
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(-4, 11, (2, 400)))
    probability = special.expit(rng.uniform(-25, 25, 400))
    x = np.maximum(special.gammaincinv(a, probability), 1e-250)
    actual = jax.vmap(compute_log_gammainc_pair)(np.log(a), np.log(x / a))
    assert_allclose(np.exp(actual), [special.gammainc(a, x), special.gammaincc(a, x)], rtol=1e-10)
    x = np.clip(special.betaincinv(a, b, probability), 1e-100, 1 - 1e-12)
    actual = jax.vmap(compute_log_betainc_pair)(np.log(a), np.log(b), np.log(x) - np.log1p(-x))
    expected = [special.betainc(a, b, x), special.betaincc(a, b, x)]
    assert_allclose(np.exp(actual), expected, rtol=1e-10, atol=1e-300)


def test_incomplete_gamma_has_normal_limit_at_large_shape():
    z = np.array([-3.0, 0.0, 0.5])
    actual = jax.vmap(compute_log_gammainc_pair)(np.full(3, 40.0), np.log1p(z * np.exp(-20)))[0]
    assert_allclose(actual, special.log_ndtr(z), rtol=1e-5)


def test_second_derivatives_in_reverse_mode_over_many_rows(mpmath_derivatives):
    x = np.array([0.5, 6.0])

    def compute_total(log_a):
        return jax.vmap(lambda log_x: compute_log_gammainc_pair(log_a, log_x - log_a)[1])(
            np.log(x)
        ).sum()

    def compute_reference(log_a):
        return mp.fsum(mp.log(mp.gammainc(mp.exp(log_a), point, regularized=True)) for point in x)

    assert_allclose(
        jax.jit(jax.grad(jax.grad(compute_total)))(0.7),
        mpmath_derivatives(compute_reference, [0.7])[2],
        1e-10,
    )


@pytest.mark.parametrize(
    ("name", "exact"),
    [("probit", special.ndtr), ("cloglog", lambda x: -np.expm1(-np.exp(x)))],
)
def test_link_methods_are_consistent_on_host_and_under_jit(name, exact):
    link = LINKS[name]
    unconstrained = np.array([-30, -2, 0, 1.5])
    p = exact(unconstrained)
    for transform in (lambda function: function, jax.jit):
        assert_allclose(transform(link.to_constrained)(unconstrained), p, rtol=1e-12)
        assert_allclose(transform(link.to_unconstrained)(p), unconstrained, rtol=1e-12, atol=1e-15)
    assert_allclose(
        jax.jit(link.compute_log_pair)(unconstrained), [np.log(p), np.log1p(-p)], rtol=1e-12
    )
    assert_allclose(
        link.compute_derivative(unconstrained),
        (exact(unconstrained + 1e-6) - exact(unconstrained - 1e-6)) / 2e-6,
        rtol=1e-6,
    )
    assert link.compute_limit(np.zeros(2), np.array([-1, 1]))[0].tolist() == [0, 1]
    assert_allclose(
        link.to_unconstrained(link.to_constrained(np.tile(unconstrained, 300))),
        np.tile(unconstrained, 300),
        atol=1e-10,
    )
    with np.errstate(all="ignore"):
        assert_allclose(link.to_unconstrained(np.array([0, 1, 2.0])), [-np.inf, np.inf, np.nan])
    assert link != LINKS["logit"]


def test_logit_at_zero_has_exact_derivatives(jax_derivatives):
    ((value, gradient, hessian),) = jax_derivatives(
        lambda x: LINKS["logit"].compute_log(x[0]), [[0]]
    )
    assert (gradient.item(), hessian.item()) == (0.5, -0.25)
    # The last bit depends on whether the processor uses fused multiply-add.
    assert abs(value + log(2)) <= np.spacing(log(2))


@pytest.mark.parametrize("shape", [1e-6, 1e-9, 1e-14, 1e-30])
def test_upper_tails_are_accurate_at_tiny_shape(shape):
    with mp.workdps(60):
        beta = mp.betainc(6, shape, 0, 1 - mp.mpf(1) / 31, regularized=True)
        gamma = mp.gammainc(shape, 0.2, regularized=True)
    count_log_sf = jaxml.negative_binomial.log_sf({"mu": 30 * shape, "size": shape}, 5)
    gamma_log_sf = jaxml.gamma.log_sf({"shape": shape, "rate": 1.0}, 0.2)
    assert_allclose([count_log_sf, gamma_log_sf], [float(mp.log(beta)), float(mp.log(gamma))], 1e-8)
