"""A changed closure takes effect in a new fit, and raises in the results of an earlier one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml


def test_ufunc_reads_changed_closure():
    state = {"shift": 1.0}
    add_shift = jnp.frompyfunc(lambda mu: mu + state["shift"], 1, 1)
    model = jaxml.Model(lambda params, y: -((y - add_shift(params["mu"])) ** 2), {"mu": 0.0})
    y = np.linspace(0, 4, 20)
    assert_allclose(jaxml.fit(model, y).params["mu"], y.mean() - 1)
    state["shift"] = 3.0
    assert_allclose(jaxml.fit(model, y).params["mu"], y.mean() - 3)


@pytest.mark.parametrize("method", ["survival", "quantile"])
def test_interval_raises_if_a_tail_function_changed_after_the_estimate(method, rng):
    factors = [1.0]
    model = jaxml.Model(
        lambda params, y: jnp.log(params["rate"]) - params["rate"] * y,
        {"rate": jaxml.positive(1.0)},
        log_sf=lambda params, y: -factors[0] * params["rate"] * y,
    )
    result = getattr(jaxml.fit(model, rng.exponential(size=200)), method)(0.5)
    low, high = result.confint()
    assert low < result.estimate < high
    factors[0] = 2.0
    with pytest.raises(ValueError, match="has changed since"):
        result.confint()


def test_turning_x64_off_is_not_a_change_of_the_model():
    model = jaxml.Model(
        lambda params, y: -((y - params["mu"]) ** 2), {"mu": 0.0}, mean=lambda params: params["mu"]
    )
    fit = jaxml.fit(model, [1.0, 2.0, 6.0])
    with jax.enable_x64(False):
        assert fit.predict() == pytest.approx(3)
