"""Users' code in JAX's higher-order constructs, with and without the flags for JAX's upgrades."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.config import config_states
from jax.experimental import hijax
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxml
from jaxml.runtime import compilation, jaxprs
from jaxml.runtime.config import ExecutionMode

RESPONSE = np.random.default_rng(5).normal(3, 1, 32)
CODES = np.arange(32) % 4
GROUP_MEANS = RESPONSE.reshape(8, 4).mean(0)
UPGRADE_FLAGS = "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"


@pytest.fixture
def upgrade_flags():
    with contextlib.ExitStack() as stack:
        for name in UPGRADE_FLAGS:
            stack.enter_context(config_states[name](True))
        yield


def make_location_model(compute_mean):
    return jaxml.Model(
        lambda params, y: -((y - compute_mean(params["mu"])) ** 2) / 2,
        {"mu": 0.0},
        mean=lambda params: compute_mean(params["mu"]),
    )


class Scale:
    """Multiplies by `gain`. A callable object has no `__code__`, and so no file name."""

    gain = 2.0

    def __call__(self, x):
        return self.gain * x


def take_newton_step(residual, x):
    return x - residual(x) / jax.grad(residual)(x)


def solve_scalar(linear, target):
    return target / linear(1.0)


# Each wrapper defines its functions once, so that JAX can cache their traces.
def wrap_in_custom_root(function):
    return lambda x: lax.custom_root(lambda z: z - function(x), 0.0, take_newton_step, solve_scalar)


def wrap_in_constant_custom_root(function):
    def compute_residual(z):
        return z - function(1.0)

    return lambda x: x * lax.custom_root(compute_residual, 0.0, take_newton_step, solve_scalar)


def wrap_in_mapped_custom_root(function):
    return lambda x: jax.vmap(wrap_in_constant_custom_root(function))(jnp.stack([x, x])).mean()


def wrap_in_linear_solve(function):
    def matvec(z):
        return z / function(1.0)

    return lambda x: lax.custom_linear_solve(matvec, x, solve_scalar, symmetric=True)


def wrap_in_closure_convert(function):
    return lambda x: jax.closure_convert(function, x)[0](x)


def wrap_in_scan(function):
    def accumulate_sum(total, x):
        return total + function(x), None

    return lambda x: lax.scan(accumulate_sum, 0 * x, jnp.stack([x, x]) / 2)[0]


def wrap_in_custom_jvp(function):
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvps(lambda tangent, *_: function(tangent))
    return wrapped


def wrap_in_custom_vjp(function):
    wrapped = jax.custom_vjp(lambda x: function(x))
    wrapped.defvjp(lambda x: (wrapped(x), None), lambda _, cotangent: (function(cotangent),))
    return wrapped


def wrap_in_high_primitive(function):
    class Linear(hijax.HiPrim):
        def __init__(self, aval):
            self.in_avals = (aval,)
            self.out_aval = aval
            self.params = {}
            super().__init__()

        def expand(self, x):
            return function(x)

        def jvp(self, primals, tangents):
            return function(*primals), function(*tangents)

        def batch(self, axis_data, args, dims):
            return function(*args), dims[0]

        lin, linearized = hijax.linearize_from_jvp
        vjp_fwd, vjp_bwd_retval = hijax.vjp_from_jvp

    return lambda x: Linear(jax.typeof(x))(x)


def assert_follows_gain(wrap, compilations):
    scale = Scale()
    model = make_location_model(wrap(scale))
    for scale.gain in (2.0, 5.0):
        fit = jaxml.fit(model, RESPONSE)
        expected = np.array([RESPONSE.mean(), 32**-0.5]) / scale.gain
        assert_allclose([fit.params["mu"], fit.se["mu"]], expected)
    compilations.clear()
    fit = jaxml.fit(model, RESPONSE)
    assert not compilations
    assert_allclose(fit.predict(), RESPONSE.mean())
    scale.gain = 7.0
    with pytest.raises(ValueError, match="changed since the fit"):
        fit.predict()


@pytest.fixture(autouse=True)
def host_loop(configure):
    """A repeated fit would otherwise compile the whole solver loop."""
    configure(mode=ExecutionMode.HOST)


@pytest.mark.parametrize(
    "wrap",
    [
        wrap_in_custom_root,
        wrap_in_constant_custom_root,
        wrap_in_mapped_custom_root,
        wrap_in_linear_solve,
        wrap_in_closure_convert,
        wrap_in_high_primitive,
        jax.jit,
        jax.checkpoint,
    ],
)
def test_changed_attribute_is_followed_and_unchanged_one_reuses_code(wrap, compilations):
    assert_follows_gain(wrap, compilations)


@pytest.mark.parametrize(
    "wrap", [wrap_in_scan, wrap_in_custom_jvp, wrap_in_custom_vjp, jax.checkpoint]
)
def test_changed_attribute_is_followed_under_upgrade_flags(wrap, upgrade_flags, compilations):
    assert_follows_gain(wrap, compilations)


@pytest.mark.parametrize("wrap", [wrap_in_custom_jvp, wrap_in_custom_vjp])
def test_changed_rule_is_rejected_and_does_not_corrupt_cache(wrap, upgrade_flags):
    scales = Scale(), Scale()
    for scale in scales:
        scale.gain = 3.0
    first, second = (jaxml.fit(make_location_model(wrap(scale)), RESPONSE) for scale in scales)
    scales[0].gain = 4.0
    with pytest.raises(ValueError, match="changed since the fit"):
        first.robust()
    assert_allclose(second.robust().se["mu"], stats.sem(RESPONSE, ddof=0) / 3)


def test_rule_that_calls_jitted_function_is_followed():
    scale = Scale()
    model = make_location_model(wrap_in_custom_vjp(jax.jit(scale)))
    for scale.gain in (1.5, 2.5):
        fit = jaxml.fit(model, RESPONSE)
        expected = np.array([RESPONSE.mean(), 32**-0.5]) / scale.gain
        assert_allclose([fit.params["mu"], fit.se["mu"]], expected)


def test_user_rule_for_library_function_is_part_of_key():
    for gain in (1.0, 2.0):
        # The primal function is JAX's own, so only the rule is the user's code.
        negative = jax.custom_jvp(lax.neg)
        negative.defjvps(lambda tangent, *_, gain=gain: -gain * tangent)
        fit = jaxml.fit(jaxml.gaussian, RESPONSE)
        derived = fit.derive(lambda params, negative=negative: negative(params["mu"]))
        assert_allclose(derived[1], gain * stats.sem(RESPONSE, ddof=0))


def test_new_callback_in_each_trace_is_not_reported_as_change():
    def call_on_host(function, x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: function(x), shape, x, vmap_method="expand_dims")

    exp = jax.custom_jvp(lambda x: call_on_host(np.exp, x))
    exp.defjvps(lambda tangent, result, _: tangent * result)
    fit = jaxml.fit(make_location_model(exp), RESPONSE)
    assert_allclose([fit.params["mu"], fit.predict()], [np.log(RESPONSE.mean()), RESPONSE.mean()])


def test_captured_random_key_is_an_argument(compilations):
    state = {}
    model = make_location_model(lambda mu: mu + jax.random.normal(state["key"]))
    keys = list(jax.random.split(jax.random.key(0)))
    shifts = [float(jax.random.normal(key)) for key in keys]
    for state["key"], shift in zip(keys, shifts, strict=True):
        compilations.clear()
        fit = jaxml.fit(model, RESPONSE)
        assert_allclose([fit.params["mu"] + shift, fit.predict()], RESPONSE.mean())
    assert not compilations
    state["key"] = keys[0]
    with pytest.raises(ValueError, match="changed since the fit"):
        fit.predict()


def test_random_key_captured_by_jitted_function_is_followed():
    state = {}
    model = make_location_model(jax.jit(lambda mu: mu + jax.random.normal(state["key"])))
    for state["key"] in jax.random.split(jax.random.key(0)):
        expected = RESPONSE.mean() - jax.random.normal(state["key"])
        assert_allclose(jaxml.fit(model, RESPONSE).params["mu"], expected)


def index_in_custom_root(means, code):
    return lax.custom_root(lambda z: z - means[code], 0.0, take_newton_step, solve_scalar)


def index_in_linear_solve(means, code):
    def matvec(z):
        return z / jnp.exp(means[code])

    return jnp.log(lax.custom_linear_solve(matvec, 1.0, solve_scalar, symmetric=True))


@jax.custom_jvp
def index_in_custom_jvp(means, code):
    return means[code]


index_in_custom_jvp.defjvps(lambda tangent, _, means, code: tangent[code], None)


def index_in_checkpoint(means, code):
    return jax.checkpoint(lambda means: means[code])(means)


def index_by_switch(means, code):
    return lax.switch(code, [lambda means, i=i: means[i] for i in range(4)], means)


def index_by_mapped_switch(means, code):
    branches = [lambda i=i: jnp.full(2, means[i]) for i in range(4)]
    return jax.vmap(lambda code: lax.switch(code, branches))(jnp.stack([code, code])).mean()


def make_group_model(get_mean):
    return jaxml.Model(
        lambda params, code, y: -((y - get_mean(params["mu"], code)) ** 2) / 2, {"mu": np.zeros(4)}
    )


def replace_code(code):
    return np.where(np.arange(32) == 13, code, CODES)


def assert_rejects_codes(get_mean, invalid_codes):
    model = make_group_model(get_mean)
    assert_allclose(jaxml.fit(model, CODES, RESPONSE).params["mu"], GROUP_MEANS)
    for code in invalid_codes:
        with pytest.raises(ValueError, match="out of range for row 13"):
            jaxml.fit(model, replace_code(code), RESPONSE)


@pytest.mark.parametrize("get_mean", [index_in_custom_root, index_in_linear_solve])
def test_index_out_of_range_in_solver_is_rejected(get_mean):
    assert_rejects_codes(get_mean, [4])


@pytest.mark.parametrize("get_mean", [index_in_custom_jvp, index_in_checkpoint])
def test_index_out_of_range_is_rejected_under_upgrade_flags(get_mean, upgrade_flags):
    assert_rejects_codes(get_mean, [4])


@pytest.mark.parametrize("get_mean", [index_by_switch, index_by_mapped_switch])
def test_switch_index_out_of_range_is_rejected(get_mean):
    assert_rejects_codes(get_mean, [4, -1, 2**32])


@pytest.mark.parametrize(
    "get_mean",
    [
        lambda means, code: index_by_switch(means, jnp.clip(code, 0, 3)),
        lambda means, code: lax.select_n(lax.clamp(0, code, 3), *means),
        lambda means, code: jnp.where(code > 3, means[3], index_by_switch(means, code)),
    ],
    ids=["clip", "clamp", "unused"],
)
def test_clipped_or_unused_switch_index_is_accepted(get_mean):
    codes = replace_code(9)
    expected = [RESPONSE[codes.clip(0, 3) == code].mean() for code in range(4)]
    assert_allclose(jaxml.fit(make_group_model(get_mean), codes, RESPONSE).params["mu"], expected)


def test_index_check_keeps_derivative_of_custom_root():
    model = make_group_model(index_in_custom_root)
    gradient = jax.grad(lambda mu: model.loglik({"mu": mu}, CODES, RESPONSE))(np.ones(4))
    assert_allclose(gradient, 8 * (GROUP_MEANS - 1))


def test_batch_of_matrices_in_high_primitive_is_factorised_serially(upgrade_flags, monkeypatch):
    rewritten_primitives = []
    rule = jaxprs.rewrite_batched_lapack_call

    def record_rule(equation, definitions):
        if replacement := rule(equation, definitions):
            rewritten_primitives.append(equation.primitive.name)
        return replacement

    monkeypatch.setattr(jaxprs, "rewrite_batched_lapack_call", record_rule)
    matrices = np.array([4.0, 9.0])[:, None, None] * np.eye(2)
    factors = compilation.call_compiled(jax.checkpoint(jnp.linalg.cholesky), (), matrices)
    assert_allclose(factors, np.sqrt(matrices))
    assert rewritten_primitives == ["cholesky"]


def test_builtin_families_under_upgrade_flags(upgrade_flags, rng):
    durations = rng.gamma(2.5, size=40)
    shape = stats.gamma.fit(durations, floc=0)[0]
    variance = 1 / (40 * (special.polygamma(1, shape) - 1 / shape))
    fit = jaxml.fit(jaxml.gamma, durations)
    assert_allclose([fit.params["shape"], fit.se["shape"]], [shape, variance**0.5], rtol=1e-6)

    is_treated = np.arange(40) % 2
    outcomes = np.arange(40) % 8 < 3
    quantiles = stats.norm.ppf([0.5, 0.25])
    fit = jaxml.fit(jaxml.probit, is_treated[:, None], outcomes)
    assert_allclose(fit.params["coef"], np.diff(quantiles), rtol=1e-6)

    is_censored = durations > 3
    fit = jaxml.fit(jaxml.censored(jaxml.gamma), np.minimum(durations, 3), is_censored)
    distribution = stats.gamma(fit.params["shape"], scale=1 / fit.params["rate"])
    expected = np.where(is_censored, distribution.logsf(3), distribution.logpdf(durations)).sum()
    assert fit.converged
    assert_allclose(fit.loglik, expected)


def test_solve_is_differentiated_under_upgrade_flags(upgrade_flags):
    scale = Scale()
    model = make_location_model(wrap_in_scan(wrap_in_custom_vjp(scale)))
    assert_allclose(jax.grad(lambda y: jaxml.solve(model, y).params["mu"])(RESPONSE), 1 / 64)
    scale.gain = 4.0
    assert_allclose(jaxml.solve(model, RESPONSE).params["mu"], RESPONSE.mean() / 4)
