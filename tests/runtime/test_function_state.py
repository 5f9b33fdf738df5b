"""A function is traced once while nothing that it reads changes, and otherwise in every call."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxml
from jaxml.runtime import tracing
from jaxml.runtime.function_state import build_state_key

SHIFT = 1.0
SETTINGS = types.ModuleType("settings")
Y = np.array([1.0, 2.0, 6.0])


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one with each trace of a user's function."""
    calls = []
    make_jaxpr = tracing._make_jaxpr

    def record_call(*arguments):
        calls.append(arguments)
        return make_jaxpr(*arguments)

    tracing._get_traces.cache_clear()
    monkeypatch.setattr(tracing, "_make_jaxpr", record_call)
    return calls


def fit_shift(get_shift):
    """Return the value of `get_shift()` that a fit used."""
    model = jaxml.Model(lambda params, y: -((y - params["mu"] - get_shift()) ** 2), {"mu": 0.0})
    return Y.mean() - jaxml.fit(model, Y).params["mu"]


def get_global_shift():
    return SHIFT


def compute_log_prob(params, y):
    return stats.norm.logpdf(y, params["mu"], np.sqrt(math.pi)) + jnp.log(np.pi)


@pytest.mark.parametrize("is_row_wise", [True, False])
def test_unchanged_function_is_traced_once(is_row_wise, traces):
    for offset in range(3):
        model = jaxml.Model(compute_log_prob, {"mu": 0.0}) if is_row_wise else compute_log_prob
        fit = jaxml.fit(model, Y + offset, init={"mu": 0.0})
        assert fit.params["mu"] == pytest.approx(3 + offset)
        if not offset:
            first_count = len(traces)
    assert len(traces) == first_count > 0


def test_every_kind_of_state_is_followed(monkeypatch):
    items = [0.0]
    mapping = {}
    array = np.zeros(())
    instance = types.SimpleNamespace()

    def get_attribute():
        return get_default.shift

    def get_default(shift=None):
        return shift

    @functools.wraps(jnp.exp)
    def get_wrapped():
        return SHIFT

    getters = [
        get_global_shift,
        lambda: get_global_shift(),
        lambda: sum(SHIFT for _ in range(1)),
        lambda: SETTINGS.shift,
        lambda: (lambda module: module.shift)(SETTINGS),
        lambda: globals()["SHIFT"],
        lambda: get_global_shift.__globals__["SHIFT"],
        lambda: jax.lax.cond(True, get_global_shift, get_global_shift),
        lambda: shift,
        lambda: items[0],
        lambda: mapping["shift"],
        lambda: array,
        lambda: instance.shift,
        functools.partial(mapping.get, "shift"),
        get_attribute,
        get_default,
        get_wrapped,
    ]
    for shift in 1.0, 2.0, 1.0:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        SETTINGS.shift = instance.shift = get_default.shift = shift
        items[0] = mapping["shift"] = array[()] = shift
        get_default.__defaults__ = (shift,)
        assert list(map(fit_shift, getters)) == pytest.approx([shift] * len(getters))


def import_random():
    import random

    return random.random()


def call_recursively(depth):
    return call_recursively(depth - 1) if depth else 0


@pytest.mark.parametrize(
    "function",
    [
        import_random,
        call_recursively,
        lambda: np.random.default_rng().normal(),
        lambda: jnp.load("values.npy"),
        lambda: np.loadtxt("values.txt"),
        lambda: jaxml.load_fit("fit.npz"),
        lambda: print("traced"),
        lambda: Y,
        functools.partial(max, iter(range(9))),
        lambda values=[0.0] * 1000: values,
        np.frompyfunc(get_global_shift, 0, 1),
        jax.jit(get_global_shift),
    ],
)
def test_function_that_may_read_other_state_has_no_key(function):
    assert build_state_key(function) is None


def test_equal_values_of_different_types_or_signs_have_different_keys():
    values = 0, 0.0, -0.0, False, np.float32(0), np.int64(0), (0,), [0], {0: 0}
    values += np.timedelta64(1, "D"), np.timedelta64(1, "W")
    assert len({build_state_key(lambda value=value: value) for value in values}) == len(values)


def test_trace_follows_argument_types_and_precision():
    def compute_sum(x):
        return x.sum() + jnp.ones(())

    def trace_dtype(shape, dtype):
        traced, result = tracing.trace_function(compute_sum, jax.ShapeDtypeStruct(shape, dtype))
        assert traced(np.ones(shape, dtype)) == shape[0] + 1
        return result.dtype

    assert trace_dtype((2,), np.float32) == trace_dtype((3,), np.float32) == np.float64
    with jax.enable_x64(False):
        assert trace_dtype((2,), np.float32) == np.float32
