"""Operators that resemble arithmetic raise and suggest `I(...)`; standard idioms are accepted."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import fit_formula, linear

ROW_COUNT = 60


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(rng.uniform(1, 2, (ROW_COUNT, 4)), columns=["y", "x", "z", "w"])
    return frame.assign(arm=["a", "b"] * (ROW_COUNT // 2), ward=np.arange(ROW_COUNT) // 6)


@pytest.mark.parametrize(
    ("formula", "suggestion"),
    [
        ("y - w ~ x", "I(y - w)"),
        ("y / w ~ x", "I(y / w)"),
        ("y * w ~ x", "I(y * w)"),
        ("-y ~ x", "I(-y)"),
        ("y^2 ~ x", "I(y**2)"),
        ("2*y ~ x", "I(2*y)"),
        ("y + 1 ~ x", "I(y + 1)"),
        ("y + y ~ x", "I(y + y)"),
        ("y > 1.5 ~ x", "I(y > 1.5)"),
        ("np.log(y) - np.log(w) ~ x", "I(np.log(y) - np.log(w))"),
        ("y + w ~ x", "I(y + w)"),
        ("y ~ x + x**2", "I(x**2)"),
        ("y ~ x + x^3", "I(x**3)"),
        ("y ~ arm * x**2", "I(x**2)"),
        ("y ~ np.log(x)**2", "I(np.log(x)**2)"),
        ("y ~ (x * z)**2", "I((x * z)**2)"),
        ("y ~ x**0.5", "I(x**0.5)"),
        ("y ~ x * x", "I(x * x)"),
        ("y ~ x + x:x", "I(x * x)"),
        ("y ~ x * arm * x", "I(x**2)"),
        ("y ~ x / z", "I(x / z)"),
        ("y ~ 1 / x", "I(1 / x)"),
        ("y ~ (x + w) / z", "I((x + w) / z)"),
        ("y ~ w + x - z", "I(x - z)"),
        ("y ~ x - 3", "I(x - 3)"),
        ("y ~ x - x.mean()", "I(x - x.mean())"),
        ("y ~ -x", "I(-x)"),
        ("y ~ z * (x - 1)", "I(x - 1)"),
        ("y ~ (0 + x)", "only outside parentheses"),
        ("y ~ . - wrad", "wrad is not among the terms"),
        ("y ~ x + 2", "I(...)"),
        ("y ~ x / 2", "I(x / 2)"),
        ("y ~ (x + z) / 2", "I((x + z) / 2)"),
        ("y ~ w + (x + z) / 2.5", "I((x + z) / 2.5)"),
        ("y ~ x + (x**2 | ward)", "I(x**2)"),
        ("y ~ x + (x / z | ward)", "I(x / z)"),
    ],
)
def test_apparent_arithmetic_raises(frame, formula, suggestion):
    with pytest.raises(ValueError, match=re.escape(suggestion)):
        fit_formula(linear, formula, frame)


def test_nesting_in_boolean_raises_and_its_hint_fits_both_slopes(frame):
    frame["smoker"] = frame.z > 1.5
    with pytest.raises(ValueError, match=re.escape("write C(smoker)")):
        fit_formula(linear, "y ~ smoker / x", frame)
    fit = fit_formula(linear, "y ~ C(smoker) / x", frame)
    for level, group in frame.groupby("smoker"):
        assert_allclose(fit.params[f"C(smoker)[{level}]:x"], np.polyfit(group.x, group.y, 1)[0])


def test_membership_test_on_column_raises(frame):
    with pytest.raises(ValueError, match="searches a column's index"):
        fit_formula(linear, "y ~ np.where('a' in arm, x, z)", frame)


def test_hint_for_natural_spline_is_identified(frame):
    with pytest.raises(ValueError, match="no function 'ns'") as exc_info:
        fit_formula(linear, "y ~ ns(x, 3)", frame)
    term = re.search(r"cr\(.*?\)", str(exc_info.value))[0]
    fit = fit_formula(linear, f"y ~ {term}", frame)
    assert (fit.status, fit.n_params) == (jaxml.Status.CONVERGED, 5)


def test_apparent_arithmetic_raises_in_formulas_argument(frame):
    with pytest.raises(ValueError, match=re.escape("I(x**2)")):
        fit_formula(jaxml.gaussian, "y ~ x", frame, formulas={"sigma": "~ x + x**2"})


@pytest.mark.parametrize(
    ("terms", "expected_columns"),
    [
        ("(x + z)**2", ["1", "x", "z", "x * z"]),
        ("(x + z) * (x + z)", ["1", "x", "z", "x * z"]),
        ("x * z - z:x + w", ["1", "x", "z", "w"]),
        ("arm / x", ["1", "arm == 'b'", "x * (arm == 'a')", "x * (arm == 'b')"]),
        ("(arm + x) * arm", ["1", "arm == 'b'", "x", "x * (arm == 'b')"]),
        (". - y - ward - arm", ["1", "x", "z", "w"]),
        ("0 + x + z + w + x:z - 1", ["x", "z", "w", "x * z"]),
    ],
)
def test_standard_idiom_matches_least_squares(frame, terms, expected_columns):
    columns = [np.ones(ROW_COUNT) * frame.eval(column) for column in expected_columns]
    design = np.column_stack(columns)
    expected = design @ np.linalg.lstsq(design, frame.y)[0]
    assert_allclose(fit_formula(linear, f"y ~ {terms}", frame).predict(), expected, rtol=1e-6)
