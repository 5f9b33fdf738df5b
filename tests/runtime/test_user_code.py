"""Closures, custom derivative rules and out-of-range indices in users' JAX code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import stats

import jaxml

Y = np.random.default_rng(4).normal(3, 1, 32)
GAIN = 1.0


def scale_in_custom_jvp(get_gain):
    scale_value = jax.custom_jvp(lambda x: get_gain() * x)
    scale_value.defjvps(lambda tangent, *_: get_gain() * tangent)
    return scale_value


def scale_in_custom_vjp(get_gain):
    scale_value = jax.custom_vjp(lambda x: get_gain() * x)
    scale_value.defvjp(
        lambda x: (scale_value(x), None), lambda _, cotangent: (get_gain() * cotangent,)
    )
    return scale_value


# Each body function is defined once, so that JAX can cache its trace.
def scale_in_scan(get_gain):
    def accumulate_sum(total, x):
        return total + get_gain() * x, None

    return lambda x: lax.scan(accumulate_sum, 0 * x, jnp.stack([x, x]) / 2)[0]


def scale_in_cond(get_gain):
    branches = (lambda x: get_gain() * x), jnp.zeros_like
    return lambda x: lax.cond(x > -100, *branches, x)


def scale_in_fori_loop(get_gain):
    def apply_step(_, x):
        return get_gain() ** 0.5 * x

    return lambda x: lax.fori_loop(0, 2, apply_step, x)


def scale_in_jit(get_gain):
    return jax.jit(lambda x: get_gain() * x)


def make_location_model(compute_mean):
    return jaxml.Model(
        lambda params, y: -((y - compute_mean(params["mu"])) ** 2) / 2,
        {"mu": 0.0},
        mean=lambda params: compute_mean(params["mu"]),
        sampler=lambda key, params: compute_mean(params["mu"]) + jax.random.normal(key),
    )


def test_solve_is_differentiated_through_custom_vjp():
    model = make_location_model(scale_in_custom_vjp(lambda: 2.0))
    assert_allclose(jax.grad(lambda y: jaxml.solve(model, y).params["mu"])(Y), 1 / 64)


@pytest.mark.parametrize("gain_scope", ["closure", "global"])
@pytest.mark.parametrize(
    "wrap",
    [
        scale_in_custom_jvp,
        scale_in_custom_vjp,
        scale_in_scan,
        scale_in_cond,
        scale_in_fori_loop,
        scale_in_jit,
    ],
)
def test_new_fit_uses_changed_captured_value(wrap, gain_scope, monkeypatch):
    gain = 1.0
    model = make_location_model(wrap((lambda: gain) if gain_scope == "closure" else lambda: GAIN))
    for gain in (2.0, 5.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        fit = jaxml.fit(model, Y)
        assert_allclose([fit.params["mu"], fit.se["mu"]], np.array([Y.mean(), 32**-0.5]) / gain)


def test_methods_that_retrace_the_model_reject_changed_closure():
    gain = 2.0
    fit = jaxml.fit(make_location_model(lambda mu: gain * mu), Y)
    gain = 5.0
    for method in (fit.predict, fit.predict_interval, fit.simulate):
        with pytest.raises(ValueError, match="changed since the fit"):
            method()
    assert_allclose(fit.robust().se["mu"], stats.sem(Y, ddof=0) / 2)
    gain = 2.0
    assert fit.predict() == pytest.approx(Y.mean())


def double_in_odeint(x):
    return odeint(lambda _, time, x: 2 * time * x, 0 * x, jnp.array([0.0, 2**0.5]), x)[1]


@pytest.mark.parametrize("double_value", [scale_in_custom_vjp(lambda: 2.0), double_in_odeint])
def test_reverse_only_function_supports_every_result(double_value):
    model = make_location_model(double_value)
    fit = jaxml.fit(model, Y)
    mean = Y.mean()
    limits = np.array(stats.norm.interval(0.95, mean, 32**-0.5))
    replicates = jaxml.fit(make_location_model(lambda mu: mu), Y).bootstrap(4).estimates["mu"]
    pairs = [
        (fit.robust().se["mu"], stats.sem(Y, ddof=0) / 2),
        (fit.confint(method="profile")["mu"], limits / 2),
        (fit.bootstrap(4).estimates["mu"], replicates / 2),
        (jaxml.fit(model, Y, penalty=lambda params: 64 * params["mu"] ** 2).params["mu"], mean / 4),
        (fit.predict_interval(), limits),
        (fit.derive(lambda params: double_value(params["mu"])), [mean, 32**-0.5]),
        (jaxml.solve(model, Y).params["mu"], mean / 2),
        (jaxml.fit_batch(model, np.stack([Y, Y + 2])).params["mu"], [mean / 2, mean / 2 + 1]),
    ]
    for actual, expected in pairs:
        assert_allclose(actual, expected, rtol=1e-6)


CODES = np.arange(32) % 4
GROUP_MEANS = Y.reshape(8, 4).mean(0)
START = {"mu": np.zeros(4)}
CODES_WITH_INVALID_INDEX = np.where(np.arange(32) == 13, 4, CODES)


def compute_row_term(params, code, y):
    return -((y - params["mu"][code]) ** 2) / 2


def compute_terms_in_vmap(params, codes, y):
    return jax.vmap(lambda *row: compute_row_term(params, *row))(codes, y)


def compute_terms_in_scan(params, codes, y):
    return lax.scan(lambda _, row: (None, compute_row_term(params, *row)), None, (codes, y))[1]


@pytest.mark.parametrize(
    "model",
    [
        jaxml.Model(compute_row_term, START),
        compute_row_term,
        compute_terms_in_vmap,
        compute_terms_in_scan,
    ],
)
def test_out_of_range_index_is_rejected_and_negative_index_is_accepted(model):
    for codes in (CODES_WITH_INVALID_INDEX, -1 - CODES_WITH_INVALID_INDEX):
        with pytest.raises(ValueError, match="out of range for row 13"):
            jaxml.fit(model, codes, Y, init=START)
    assert_allclose(jaxml.fit(model, CODES - 4, Y, init=START).params["mu"], GROUP_MEANS)


def test_out_of_range_index_invalidates_only_its_member():
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_batch(
            jaxml.Model(compute_row_term, START),
            np.stack([CODES, CODES_WITH_INVALID_INDEX]),
            Y,
            in_axes=(0, None),
        )
    assert fit.status.tolist() == [jaxml.Status.CONVERGED, jaxml.Status.INVALID_DATA]
    assert_allclose(fit.params["mu"], [GROUP_MEANS, [np.nan] * 4])
    assert "out of range for row 13" in fit.member(1).message


@pytest.mark.parametrize(
    ("get_mean", "is_row_model"),
    [
        (lambda mu, code: mu.at[code].get(mode="clip"), False),
        (lambda mu, code: jnp.take(mu, code, mode="clip"), True),
        (lambda mu, code: jnp.where(code < 4, mu[code], mu[3]), False),
        (lambda mu, code: jnp.where(code < 4, mu[code], mu[3]), True),
    ],
)
def test_clipped_or_unused_index_is_accepted(get_mean, is_row_model):
    def compute_terms(params, code, y):
        return -((y - get_mean(params["mu"], code)) ** 2) / 2

    fit = jaxml.fit(
        jaxml.Model(compute_terms, START) if is_row_model else compute_terms,
        CODES_WITH_INVALID_INDEX,
        Y,
        init=START,
    )
    assert_allclose(
        fit.params["mu"],
        [Y[CODES_WITH_INVALID_INDEX.clip(0, 3) == code].mean() for code in range(4)],
    )
