"""Terms whose value in one row depends on other rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxml

NEW_FRAME = pd.DataFrame({"x": [7.5, 1.5, 12], "g": ["low", "high", "mid"]})


@pytest.fixture(params=[20, 700])
def frame(request, rng):
    x = rng.uniform(1, 9, request.param)
    g = pd.Categorical(rng.choice(NEW_FRAME.g, len(x)), ["low", "mid", "high"], ordered=True)
    return pd.DataFrame({"x": x, "g": g, "y": x + rng.normal(size=len(x))})


@pytest.mark.parametrize(
    ("term", "compute_column"),
    [
        ("I(x - x.mean())", lambda new, training: new.x),
        (
            "I((x - np.mean(x)) ** 2 / x.std())",
            lambda new, training: (new.x - training.x.mean()) ** 2,
        ),
        ("I(x / max(x) / len(x))", lambda new, training: new.x),
        ("I(x - x.iloc[5])", lambda new, training: new.x),
        ("I(x * np.ones(len(x)))", lambda new, training: new.x),
        ("center(x / x.max())", lambda new, training: new.x),
        ("C(x > x.median())", lambda new, training: new.x > training.x.median()),
        (
            "I(x.map(lambda v: abs(v - x.mean())))",
            lambda new, training: abs(new.x - training.x.mean()),
        ),
        (
            "np.digitize(x, np.quantile(x, [0.3, 0.6]))",
            lambda new, training: np.digitize(new.x, training.x.quantile([0.3, 0.6])),
        ),
        ("I(g > 'low')", lambda new, training: new.g != "low"),
    ],
)
def test_aggregate_uses_fitted_rows(frame, term, compute_column):
    fit = pickle.loads(pickle.dumps(jaxml.fit_formula(jaxml.linear, f"y ~ {term}", frame)))
    coefficients = np.polyfit(1.0 * compute_column(frame, frame), frame.y, 1)
    expected = np.polyval(coefficients, 1.0 * compute_column(NEW_FRAME, frame))
    assert_allclose(fit.predict(NEW_FRAME), expected, rtol=1e-6)
    assert_allclose(fit.predict(NEW_FRAME[:1]), expected[:1], rtol=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        "I(x.rank())",
        "C(x.rank(pct=True) > 0.5)",
        "np.cumsum(x)",
        "I(x.cummax())",
        "I(x.diff().fillna(0))",
        "np.arange(len(x))",
        "I(x - x.groupby(g, observed=True).transform('mean'))",
        "center(x.rolling(3, min_periods=1).mean())",
    ],
)
def test_row_dependent_term_rejects_new_rows(frame, term):
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {term}", frame)
    for new_frame in (NEW_FRAME[::2], NEW_FRAME[1:2]):
        with pytest.raises(ValueError, match="depends on the other rows"):
            fit.predict(new_frame)
    assert_allclose(np.std(frame.y - fit.predict(frame)), fit.params["sigma"], rtol=1e-6)


@pytest.mark.parametrize("terms", ["a:b + b + I(a**2)", "0 + b + a:b:on", "a + 2:b"])
def test_numeric_new_rows_are_encoded_like_fitted_rows(rng, terms):
    a, b, y = rng.normal(size=(3, 30))
    frame = {"a": a, "b": (9 * b).astype(int), "on": a > 0, "y": y}
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {terms}", frame)
    assert_allclose(fit.predict(frame), fit.predict())
