import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxml.runtime.ties import evaluate_with_resolved_ties


def compute_softplus(x):
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


def compute_sorted_betaln(arguments):
    smaller = jnp.minimum(*arguments)
    larger = jnp.maximum(*arguments)
    return jax.lax.lgamma(smaller) + jax.lax.lgamma(larger) - jax.lax.lgamma(smaller + larger)


def compute_derivatives(function, x):
    def evaluate_function(x):
        return evaluate_with_resolved_ties(function, x)

    gradient = jax.grad(evaluate_function)
    return jax.jit(lambda x: (evaluate_function(x), gradient(x), jax.jacrev(gradient)(x)))(x)


SOFTPLUS_FORMULAS = {
    "max and abs": compute_softplus,
    "min and abs": lambda x: -jnp.minimum(-x, 0) + jnp.log1p(jnp.exp(-jnp.abs(-x))),
    "clip": lambda x: jnp.clip(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))),
    "where": lambda x: jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))),
    "sign": lambda x: (x + x * jnp.sign(x)) / 2 + jnp.log1p(jnp.exp(-x * jnp.sign(x))),
    "jit": jax.jit(compute_softplus),
    "cond": lambda x: jax.lax.cond(x < 1, compute_softplus, jnp.sin, x),
    "scan": lambda x: jax.lax.scan(lambda y, _: (compute_softplus(y), None), x, length=1)[0],
    "after a sum": lambda x: compute_softplus(x + 1e6 - 1e6),
    "after a custom rule": lambda x: compute_softplus(2 * jnp.logaddexp(x / 2, -jnp.inf)),
}


@pytest.mark.parametrize("name", SOFTPLUS_FORMULAS)
def test_softplus_has_exact_derivatives_at_zero(name):
    actual = compute_derivatives(SOFTPLUS_FORMULAS[name], 0.0)
    assert_allclose(actual, [np.log(2), 0.5, 0.25], rtol=1e-14)


@pytest.mark.parametrize("x", [-1e-300, 1e-16, -3.0])
def test_derivatives_near_a_tie_are_unchanged(x):
    expected = [np.logaddexp(0, x), special.expit(x), special.expit(x) * special.expit(-x)]
    assert_allclose(compute_derivatives(compute_softplus, x), expected, rtol=1e-14)


def test_tie_is_resolved_in_float32():
    actual = compute_derivatives(compute_softplus, np.float32(0))
    assert actual[2].dtype == np.float32
    assert_allclose(actual, [np.log(2), 0.5, 0.25], rtol=1e-6)


def test_tie_between_two_entries_is_resolved():
    _, _, hessian = compute_derivatives(compute_sorted_betaln, np.array([10.0, 10.0]))
    expected = special.polygamma(1, 10) * np.eye(2) - special.polygamma(1, 20)
    assert_allclose(hessian, expected, rtol=1e-12)


@pytest.mark.parametrize("sign", [1, -1])
def test_value_at_a_discontinuity_is_kept(sign):
    actual = compute_derivatives(lambda x: jnp.where(sign * x <= sign * 2, x**2, -jnp.inf), 2.0)
    assert_allclose(actual, [4, 4, 2])


def test_custom_jvp_rule_is_not_bypassed():
    @jax.custom_jvp
    def round_value(x):
        return jnp.round(x)

    round_value.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))
    _, gradient, _ = compute_derivatives(lambda x: compute_softplus(round_value(x)), 0.0)
    assert gradient == 0.5


def test_custom_vjp_rule_is_accepted():
    @jax.custom_vjp
    def double_value(x):
        return 2 * x

    double_value.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
    actual = compute_derivatives(lambda x: compute_softplus(x) + double_value(x), 0.0)
    assert_allclose(actual, [np.log(2), 2.5, 0.25], rtol=1e-14)
