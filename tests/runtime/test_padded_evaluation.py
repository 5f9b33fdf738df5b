"""Padded evaluation against the same function on unpadded arrays, to second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from jaxml.runtime.padded_evaluation import evaluate_padded
from jaxml.runtime.symbolic_rows import UnsupportedPaddingError, trace_with_symbolic_rows

ROW_COUNT = 6
PADDED_ROW_COUNT = 11
PARAMS = np.array([0.4, -0.7])
Y = np.array([0.3, 1.9, -0.8, 0.6, 2.4, 1.1])
CODES = np.array([0, 1, 1, 0, 0, 1])


def scan_rows(p, y, codes, reverse):
    def take_step(carry, value):
        return jnp.sin(p[0] * carry + value), p[1] * carry * value

    carry, outputs = lax.scan(take_step, 1.0, y, reverse=reverse)
    return carry + outputs


def scan_indices(p, y, codes):
    def take_step(carry, index):
        return p[0] * carry + y[index] * y[index - 1], carry * p[codes[index]]

    return lax.scan(take_step, 0.0, jnp.arange(y.shape[0]))[1]


def scan_until_overflow(p, y, codes):
    """The carry is finite for the real rows, and would overflow in the padding."""
    _, logs = lax.scan(lambda carry, value: (carry * 1e45 * p[0], jnp.log(carry)), 1.0, y)
    return logs


def scan_fixed_length(p, y, codes):
    return lax.scan(lambda carry, x: (carry * x + carry[-1] + y.mean(), None), y, p)[0]


@jax.custom_jvp
def double_derivative(x):
    return x - x.mean()


double_derivative.defjvp(lambda x, t: (double_derivative(*x), 2 * t[0] + t[0].sum()))

SUPPORTED_FUNCTIONS = {
    "moments": lambda p, y, c: (p[0] * y - jnp.mean(p[1] * y)) ** 2 / jnp.var(y + p[0] * c),
    "row count": lambda p, y, c: p[0] ** 2 * y / y.shape[0] + jnp.outer(y, p).mean(),
    "ends": lambda p, y, c: p[0] * y * (p[1] * y)[-1] + y[0] + (p[0] * y)[-3:].prod() + y[:2].sum(),
    "lags": lambda p, y, c: (y[2:] - p[0] * y[1:-1] - p[1] * y[:-2]) ** 2,
    "log of difference": lambda p, y, c: jnp.log(jnp.diff(p[0] * y) ** 2),
    "roll": lambda p, y, c: (y - jnp.roll(p[0] * y, 1)) ** 2,
    "special": lambda p, y, c: jax.scipy.stats.norm.logcdf(p[0] * y) + jnp.sinc(p[1] * y),
    "tile": lambda p, y, c: jax.checkpoint(lambda x: jnp.tile(x[:, None], (1, 2)) @ p)(p[0] * y),
    "prepend": lambda p, y, c: jnp.concatenate([p, p[0] * y[:-2]]) ** 2,
    "append": lambda p, y, c: jnp.concatenate([p[:1], p[0] * y[3:], p]) ** 2 * y,
    "pad": lambda p, y, c: jnp.pad(p[0] * y, (1, 2), constant_values=p[1]) ** 2,
    "set": lambda p, y, c: (p[0] * y).at[:-1].set(y[1:] * p[1]).at[0].set(p[0]) ** 2,
    "set last": lambda p, y, c: (p[0] * y).at[-1].set(p[1]).at[1:].add(y[:-1]) ** 2,
    "segment sum": lambda p, y, c: jax.ops.segment_sum(p[0] * y, c, 2)[c] ** 2,
    "cumulative": lambda p, y, c: jnp.cumprod(p[0] + y) + lax.cumsum(p[1] * y, reverse=True) ** 2,
    "running extremes": lambda p, y, c: lax.cummax(p[0] * y) * lax.cumlogsumexp(p[1] * y),
    "extremes": lambda p, y, c: jax.nn.log_softmax(p[0] * y) + (p[1] * y)[jnp.argmax(y)] ** 2,
    "reverse": lambda p, y, c: (p[0] * y[::-1] + y) ** 2,
    "choice": lambda p, y, c: jax.nn.log_softmax(jnp.outer(y, p))[jnp.arange(y.shape[0]), c],
    "take along": lambda p, y, c: jnp.take_along_axis(jnp.outer(y, p), c[:, None], 1)[:, 0] ** 2,
    "out of range": lambda p, y, c: (
        jnp.take(p[0] * y, 7 * c, fill_value=2.0) * jnp.take(p[1] * y, 7 * c, mode="clip")
    ),
    "products": lambda p, y, c: (jnp.stack([y, y**2], 1) @ p) * (y @ (p[0] * y)),
    "kernel": lambda p, y, c: jnp.tril(jnp.exp(p[0] * (y[:, None] - y))).sum(1),
    "derivative rules": lambda p, y, c: jax.nn.softplus(p[0] * y) * double_derivative(p[1] * y),
    "cond": lambda p, y, c: lax.cond(p[0] > 0, lambda: (p[1] * y).mean() * y * p[0], lambda: y),
    "forward scan": lambda p, y, c: scan_rows(p, y, c, reverse=False),
    "reverse scan": lambda p, y, c: scan_rows(p, y, c, reverse=True),
    "scan of indices": scan_indices,
    "scan until overflow": scan_until_overflow,
    "scan of fixed length": scan_fixed_length,
}

UNSUPPORTED_FUNCTIONS = {
    "sort": lambda p, y, c: p[0] * jnp.sort(y),
    "two row counts": lambda p, y, c: p[0] * jnp.concatenate([y, y]),
    "interleaved": lambda p, y, c: jnp.outer(p, y).reshape(y.shape[0], 2).sum(1),
    "cholesky": lambda p, y, c: jnp.linalg.cholesky(jnp.eye(y.shape[0]) + p[0]) @ y,
    "random": lambda p, y, c: p[0] * jax.random.normal(jax.random.key(0), y.shape),
    "equality": lambda p, y, c: p[0] * y if y.shape[0] == 6 else y,
    "shape equality": lambda p, y, c: p[0] * y if y.shape != (6,) else y,
    "parity": lambda p, y, c: p[0] * y if y.shape[0] % 2 else y,
    "lookup": lambda p, y, c: {6: 2.0}.get(y.shape[0], 1.0) * y,
}


def create_padded_function(function):
    trace = trace_with_symbolic_rows(function, PARAMS, [Y, CODES], 4, should_check_branches=True)
    columns = [np.pad(column, (0, PADDED_ROW_COUNT - ROW_COUNT), "edge") for column in (Y, CODES)]
    return lambda params: evaluate_padded(trace, params, columns, jnp.asarray(ROW_COUNT))[0]


def compute_derivatives(function, term_count):
    """Return the first `term_count` terms, and two derivatives of a weighted sum of them."""

    def compute_total(params):
        terms = function(params)
        weights = np.arange(1.0, len(terms) + 1) * (np.arange(len(terms)) < term_count)
        return weights @ terms

    terms = function(jnp.asarray(PARAMS))
    return terms, jax.grad(compute_total)(PARAMS), jax.hessian(compute_total)(PARAMS)


@pytest.mark.parametrize("name", SUPPORTED_FUNCTIONS)
def test_padding_changes_no_term_or_derivative(name):
    function = SUPPORTED_FUNCTIONS[name]
    term_count = len(jax.eval_shape(function, PARAMS, Y, CODES))

    def compute_both():
        expected = compute_derivatives(
            lambda params: function(params, jnp.asarray(Y), jnp.asarray(CODES)), term_count
        )
        return compute_derivatives(create_padded_function(function), term_count), expected

    options = {"xla_backend_optimization_level": 0}
    actual, expected = jax.jit(compute_both, compiler_options=options)()
    expected_terms = np.pad(expected[0], (0, PADDED_ROW_COUNT - ROW_COUNT), "edge")
    for actual_value, expected_value in zip(actual, [expected_terms, *expected[1:]], strict=True):
        assert_allclose(actual_value, expected_value, rtol=1e-10, atol=1e-10, equal_nan=False)


@pytest.mark.parametrize("name", UNSUPPORTED_FUNCTIONS)
def test_unsupported_function_raises(name):
    with pytest.raises(UnsupportedPaddingError):
        jax.eval_shape(create_padded_function(UNSUPPORTED_FUNCTIONS[name]), PARAMS)


def test_equal_shapes_may_be_compared():
    def compute_terms(p, y, codes):
        assert y.shape == codes.shape
        assert y[1:].shape[0] == codes[:-1].shape[0]
        return p[0] * y

    assert_allclose(create_padded_function(compute_terms)(PARAMS)[:ROW_COUNT], PARAMS[0] * Y)
