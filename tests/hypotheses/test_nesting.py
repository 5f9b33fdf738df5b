"""Nesting of zero-inflated, hurdle, ordinal, delayed-entry and extreme-value models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import delayed_entry, hurdle, ordinal, poisson, zero_inflated

_rng = np.random.default_rng(0)
_x, _z = _rng.normal(size=(2, 200))
FRAME = {
    "x": _x,
    "z": _z,
    "g": _rng.choice(["a", "b", "c"], 200),
    "count": _rng.poisson(np.exp(1 + 0.3 * _x)) * (_rng.random(200) < 0.7),
    "grade": np.digitize(_x + _rng.logistic(size=200), [-1, 1]),
    "time": 0.1 + _rng.exponential(size=200),
}
INFLATED = zero_inflated(poisson)


def fit_model(model, formula, options=None):
    return jaxml.fit_formula(model, formula, FRAME, **(options or {}))


@pytest.mark.parametrize(
    ("restricted", "full", "df"),
    [
        ((poisson, "count ~ x"), (INFLATED, "count ~ x"), 1),
        ((poisson, "count ~ 1"), (hurdle(poisson), "count ~ x"), 2),
        ((INFLATED, "count ~ x"), (INFLATED, "count ~ x", {"formulas": {"zero": "~ z"}}), 1),
        ((ordinal(), "grade ~ 1"), (ordinal(), "grade ~ x"), 1),
        ((ordinal(), "grade ~ I(x + 1)"), (ordinal(), "grade ~ x + z"), 1),
        ((ordinal(), "grade ~ g"), (jaxml.softmax, "grade ~ g"), 2),
        ((jaxml.exponential, "time ~ x"), (jaxml.generalized_pareto, "time ~ x"), 1),
    ],
)
def test_lr_test_accepts_nested_fits(restricted, full, df):
    restricted = fit_model(*restricted)
    full = fit_model(*full)
    assert_allclose(
        jaxml.lr_test(restricted, full)[:2], [2 * (full.loglik - restricted.loglik), df]
    )


@pytest.mark.parametrize(
    ("restricted", "full"),
    [
        ((poisson, "count ~ x"), (hurdle(poisson), "count ~ x")),
        ((poisson, "count ~ z"), (INFLATED, "count ~ x")),
        ((INFLATED, "count ~ 1"), (poisson, "count ~ x + z")),
        ((hurdle(poisson), "count ~ 1"), (INFLATED, "count ~ x")),
        ((jaxml.negative_binomial, "count ~ 1"), (INFLATED, "count ~ x")),
        ((ordinal("probit"), "grade ~ x"), (ordinal(), "grade ~ x + z")),
        ((ordinal(), "grade ~ x"), (jaxml.softmax, "grade ~ x")),
        (
            (delayed_entry(jaxml.loglogistic), "time ~ 1", {"entry": 0.1}),
            (delayed_entry(jaxml.weibull), "time ~ x", {"entry": 0.1}),
        ),
    ],
)
def test_lr_test_rejects_non_nested_fits(restricted, full):
    with pytest.raises(ValueError, match="not nested: "):
        jaxml.lr_test(fit_model(*restricted), fit_model(*full))
