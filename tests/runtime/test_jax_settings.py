"""The caller's JAX settings are followed or suspended, and are left as they were."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml.runtime import compilation
from jaxml.runtime.config import ExecutionMode
from jaxml.runtime.devices import DevicePlacement

RESPONSE = np.random.default_rng(6).normal(3, 2, 24)


@pytest.fixture
def empty_program_cache(monkeypatch):
    """A program that another test compiled would not be traced under this test's settings."""
    monkeypatch.setattr(compilation, "_Program", functools.cache(compilation._Program.__wrapped__))


@pytest.fixture
def strict_settings(empty_program_cache):
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.disable_jit())
        stack.enter_context(jax.transfer_guard("disallow"))
        stack.enter_context(jax.debug_nans(True))
        stack.enter_context(jax.debug_infs(True))
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        yield
        assert jax.config.jax_disable_jit
        assert jax.config.jax_numpy_dtype_promotion == "strict"


def make_scan_model():
    def log_prob(params, y):
        mean = jax.lax.fori_loop(0, 2, lambda _, mean: 2 * mean, params["mu"])
        return -((y - mean) ** 2) / 2

    return jaxml.Model(log_prob, {"mu": 0.0}, sampler=lambda _, params: 4 * params["mu"])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_fit_under_strict_settings(is_compiled, strict_settings, configure):
    configure(mode=ExecutionMode.COMPILED if is_compiled else ExecutionMode.HOST)
    fit = jaxml.fit(make_scan_model(), RESPONSE)
    assert_allclose([fit.params["mu"], fit.se["mu"]], [RESPONSE.mean() / 4, 24**-0.5 / 4])
    assert_allclose(fit.simulate(seed=0), RESPONSE.mean())


def test_optimiser_with_minibatches_under_strict_settings(strict_settings):
    fit = jaxml.fit(make_scan_model(), RESPONSE, optimizer=optax.sgd(1 / 16), batch_size=24)
    assert_allclose(fit.params["mu"], RESPONSE.mean() / 4)


def test_solve_under_strict_settings(strict_settings):
    solved = jaxml.solve(jaxml.gaussian, RESPONSE, trace=True)
    actual = jax.device_get([solved.params["mu"], solved.params["sigma"]])
    assert_allclose(actual, [RESPONSE.mean(), RESPONSE.std()])


def test_devices_under_callers_mesh(empty_program_cache):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((2,), ("rows",), devices=devices)
    responses = RESPONSE.reshape(2, 12)
    with jax.set_mesh(mesh):
        for requested_devices in (devices, devices[1]):
            fit = jaxml.fit_batch(jaxml.gaussian, responses, devices=requested_devices)
            assert_allclose(fit.params["sigma"], responses.std(1))
        assert jax.sharding.get_mesh() == mesh


def test_model_that_captures_array_on_callers_mesh():
    devices = jax.devices("cpu")
    responses = RESPONSE.reshape(2, 12)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=devices)):
        shifts = jnp.ones(2)
        compute_sum = jax.jit(jnp.sum)
        model = jaxml.Model(
            lambda params, y: -((y - compute_sum(shifts) - params["mu"]) ** 2), {"mu": 0.0}
        )
        assert_allclose(jaxml.fit_batch(model, responses).params["mu"], responses.mean(1) - 2)


def test_programs_for_float32_and_float64_are_distinct(empty_program_cache):
    params = {"mu": 0.1, "sigma": 2.0}
    expected = stats.norm.logpdf(RESPONSE, 0.1, 2).sum()
    with jax.enable_x64(False):
        assert_allclose(jaxml.gaussian.loglik(params, RESPONSE), expected, rtol=1e-6)
    assert_allclose(jaxml.gaussian.loglik(params, RESPONSE), expected, rtol=1e-13)


def test_worker_threads_follow_default_device_and_x64_mode():
    device = jax.devices("cpu")[1]

    def negate_ones(size):
        return compilation.call_compiled(jnp.negative, (), np.ones(size))

    with jax.default_device(device), jax.enable_x64(False):
        arrays = list(DevicePlacement().map_in_threads(negate_ones, [1, 1]))
    assert [(array.devices(), array.dtype) for array in arrays] == [({device}, np.float32)] * 2
    arrays = list(DevicePlacement().map_in_threads(negate_ones, [1, 1]))
    assert [(array.devices(), array.dtype) for array in arrays] == [
        ({jax.devices()[0]}, np.float64)
    ] * 2


def test_sampling_and_simplex_standard_errors_under_strict_settings(strict_settings):
    assert_allclose(make_scan_model().sample(0, {"mu": 0.5}, 3), [2, 2, 2])
    fit = jaxml.fit(jaxml.categorical, [0, 0, 0, 1])
    assert_allclose(fit.se["probs"], (0.75 * 0.25 / 4) ** 0.5)
