"""`starts=`, and entries of a simplex that are fixed at zero."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxml

CAUCHY = jaxml.Model(lambda p, y: -jnp.log1p((y - p["mu"]) ** 2), {"mu": 0.0}, regress_on="mu")
Y = np.array([-0.2, 0.2, 9.7, 10.0, 10.4])


def find_local_maximum(y, mu):
    return optimize.brentq(lambda mu: np.sum((y - mu) / (1 + (y - mu) ** 2)), mu - 1, mu + 1)


@pytest.mark.parametrize("starts", [20, {"mu": [0.0, 9.0, 11.0]}])
def test_highest_maximum_is_returned_and_distinct_maxima_are_counted(starts):
    assert jaxml.fit(CAUCHY, Y).params["mu"] == pytest.approx(find_local_maximum(Y, 0))
    fit = jaxml.fit(CAUCHY, Y, starts=starts)
    assert fit.params["mu"] == pytest.approx(find_local_maximum(Y, 10))
    assert "highest of 2 distinct maxima" in fit.message


def test_highest_maximum_is_selected_per_member():
    fit = jaxml.fit_batch(CAUCHY, np.stack([Y, 10 - Y]), starts={"mu": [0.0, 10.0]})
    assert_allclose(fit.params["mu"], [find_local_maximum(Y, 10), find_local_maximum(10 - Y, 0)])


def test_starts_with_an_optimiser():
    fit = jaxml.fit(CAUCHY, Y, starts={"mu": [0.0, 9.0]}, optimizer=optax.sgd(0.5), trace=True)
    assert fit.params["mu"] == pytest.approx(find_local_maximum(Y, 10))
    assert fit.trace.params["mu"][0] == 9


def test_formula_accepts_starts_by_term_name():
    frame = pd.DataFrame({"y": Y})
    fit = jaxml.fit_formula(CAUCHY, "y ~ 1", frame, starts={"Intercept": [0.0, 9.0]})
    assert fit.params["Intercept"] == pytest.approx(find_local_maximum(Y, 10))


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        (0, "count or values"),
        (True, "count or values"),
        ({"nu": [1.0]}, "nu"),
        ({"mu": [1.0, 2.0], "sigma": [1.0]}, "shape"),
        ({"sigma": [1.0, -1.0]}, "sigma must be"),
        ({"mu": [1.0, np.inf]}, "mu must be"),
        ({"mu": []}, "at least one"),
    ],
)
def test_invalid_starts_raise(starts, message):
    with pytest.raises(ValueError, match=message):
        jaxml.fit(jaxml.gaussian, Y, starts=starts)


@pytest.mark.parametrize("zero_index", [0, 2])
def test_simplex_entry_fixed_at_zero_reduces_dimension(zero_index):
    counts = np.insert([10.0, 30.0, 60.0], zero_index, 0)
    observed_indices = np.flatnonzero(counts)
    proportions = counts / 100
    fit = jaxml.fit(
        lambda params: counts[observed_indices] @ jnp.log(params["p"][observed_indices]),
        init={"p": jaxml.simplex([0.25] * 4)},
        fixed={"p": [0 if index == zero_index else None for index in range(4)]},
    )
    assert fit.converged and fit.n_params == 2
    assert_allclose(fit.params["p"], proportions)
    assert_allclose(fit.se["p"], np.sqrt(proportions * (1 - proportions) / 100))
    lower, upper = fit.confint()["p"]
    assert lower[zero_index] == upper[zero_index] == 0
    assert np.all((lower < proportions)[observed_indices] & (proportions < upper)[observed_indices])
    summary_rows = [line for line in str(fit).splitlines() if line.startswith("p[")]
    assert ["fixed" in row for row in summary_rows] == list(counts == 0)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)], ids=["Newton", "Adam"])
def test_hidden_markov_model_with_transition_fixed_at_zero(optimizer, rng):
    """The states are so far apart that the estimates equal the observed transition frequencies."""
    states = np.cumsum(np.r_[0, rng.random(199) < 0.3]) % 3
    y = 30.0 * states + rng.normal(size=200)

    def compute_loglik(params, y):
        def update_forward(log_forward, y):
            log_predicted = jax.nn.logsumexp(log_forward[:, None] + jnp.log(params["A"]), 0)
            return log_predicted - (y - 30 * np.arange(3)) ** 2 / 2, None

        return jax.nn.logsumexp(jax.lax.scan(update_forward, np.array([0.0, -500, -500]), y[1:])[0])

    fit = jaxml.fit(
        compute_loglik,
        y,
        init={"A": jaxml.simplex(np.full((3, 3), 1 / 3))},
        fixed={"A": [[None, None, 0], [0, None, None], [None, 0, None]]},
        optimizer=optimizer,
    )
    counts = np.zeros((3, 3))
    np.add.at(counts, (states[:-1], states[1:]), 1)
    proportions = counts / counts.sum(1, keepdims=True)
    assert_allclose(fit.params["A"], proportions, rtol=1e-5)
    assert_allclose(
        fit.se["A"], np.sqrt(proportions * (1 - proportions) / counts.sum(1)[:, None]), 1e-5
    )


def test_nan_in_plain_function_data_raises_only_if_loglik_is_nan():
    y = np.array([1.0, np.nan, 3.0, 8.0])

    def compute_masked_terms(params, y):
        return -jnp.where(jnp.isnan(y), 0, (jnp.nan_to_num(y) - params["mu"]) ** 2)

    assert jaxml.fit(compute_masked_terms, y, init={"mu": 0.0}).params["mu"] == pytest.approx(4)
    with pytest.raises(ValueError, match=r"(?i)nan.*1|1.*nan"):
        jaxml.fit(lambda params, y: -((y - params["mu"]) ** 2), y, init={"mu": 0.0})
