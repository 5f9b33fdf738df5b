"""`table(exp=True)` shows ratios only where the coefficients are their logarithms."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml

_rng = np.random.default_rng(1)
X = _rng.uniform(1, 3, 120)
FRAME = {"x": X, "y": np.exp(X / 2 + _rng.normal(0, 0.2, 120)), "base": _rng.uniform(1, 2, 120)}
CUSTOM_GAUSSIAN = jaxml.Model(lambda params, y: -0.5 * (y - params["mu"]) ** 2, {"mu": 0.0})


@pytest.mark.parametrize(
    ("model", "response"),
    [
        (jaxml.linear, "y"),
        (jaxml.linear, "np.log10(y)"),
        (jaxml.linear, "I(np.log(y) ** 2)"),
        (jaxml.student_t, "y"),
        (CUSTOM_GAUSSIAN, "y"),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_exp_table_rejects_coefficients_on_response_scale(model, response):
    with pytest.raises(ValueError, match="differences in the response"):
        jaxml.fit_formula(model, f"{response} ~ x", FRAME).table(exp=True)


@pytest.mark.parametrize("model", [jaxml.linear, CUSTOM_GAUSSIAN])
@pytest.mark.parametrize("response", ["np.log(y / base)", "I(np.log(y) - np.log(base))"])
def test_log_response_gives_ratios_of_geometric_means(model, response):
    table = jaxml.fit_formula(model, f"{response} ~ x", FRAME).table(exp=True)
    slope, intercept = np.polyfit(X, np.log(FRAME["y"] / FRAME["base"]), 1)
    assert_allclose(table.estimate, np.exp([intercept, slope]), rtol=1e-6)


def test_exp_table_detects_location_parameter_of_plain_function():
    def compute_gaussian(params, x, y):
        return -0.5 * (y - params["a"] - params["b"] * x) ** 2

    def compute_poisson(params, x, y):
        log_rate = params["a"] + params["b"] * x
        return y * log_rate - jnp.exp(log_rate)

    group = np.repeat([0.0, 1.0], 2)
    y = np.array([1, 3, 5, 7])
    init = {"a": 0.0, "b": 0.0}
    with pytest.raises(ValueError, match="differences in the response"):
        jaxml.fit(compute_gaussian, group, y, init=init).table(exp=True)
    assert_allclose(
        jaxml.fit(compute_poisson, group, y, init=init).table(exp=True).estimate, [2, 3]
    )
