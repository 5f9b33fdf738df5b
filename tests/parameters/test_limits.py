"""`interval` with infinite limits and arrays of limits."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxml
from jaxml import plot
from jaxml.parameters.layout import build_layout
from jaxml.runtime.fingerprint import compute_fingerprint

ROW_COUNT = 25
SE = ROW_COUNT**-0.5
Z = stats.norm.ppf(0.975)
LOW = np.array([[-1.0, 0.5], [-np.inf, -np.inf]])
HIGH = np.array([[4.0, np.inf], [3.0, np.inf]])
INTERIOR_MEANS = np.array([[1.0, 2.0], [1.5, -7.0]])


def compute_log_prob(params, row):
    return -((row - params["mu"]) ** 2).sum() / 2


MODEL = jaxml.Model(compute_log_prob, {"mu": jaxml.interval(np.ones((2, 2)), LOW, HIGH)})


def generate_rows(means):
    """Return rows whose means are exactly `means`."""
    noise = np.random.default_rng(0).normal(size=(ROW_COUNT, *np.shape(means)))
    return means + noise - noise.mean(0)


def test_interior_estimates_and_intervals_match_closed_form():
    fit = jaxml.fit(MODEL, generate_rows(INTERIOR_MEANS))
    assert_allclose(fit.params["mu"], INTERIOR_MEANS, atol=1e-8)
    assert_allclose(fit.se["mu"], np.full((2, 2), SE), rtol=1e-6)
    signs = np.array([-1, 1])
    odds = 2 / 3 * np.exp(signs * Z * SE * (1 / 2 + 1 / 3))
    expected_wald = [
        -1 + 5 * odds / (1 + odds),
        0.5 + 1.5 * np.exp(signs * Z * SE / 1.5),
        3 - 1.5 * np.exp(-signs * Z * SE / 1.5),
        -7 + signs * Z * SE,
    ]
    assert_allclose(np.reshape(fit.confint()["mu"], (2, 4)).T, expected_wald, rtol=1e-6)
    expected_profile = [INTERIOR_MEANS - Z * SE, INTERIOR_MEANS + Z * SE]
    assert_allclose(fit.confint(method="profile")["mu"], expected_profile, rtol=1e-5)


def test_boundary_reports_each_entry_at_its_own_limit():
    means = np.array([[4.5, 0.3], [3.1, 2.0]])
    with pytest.warns(jaxml.FitWarning, match=r"0\] = 4, .*1\] = 0.5, .*0\] = 3\."):
        fit = jaxml.fit(MODEL, generate_rows(means))
    assert fit.status == jaxml.Status.BOUNDARY
    assert_allclose(fit.params["mu"], np.clip(means, LOW, HIGH), atol=1e-8)
    assert_allclose(fit.se["mu"], [[np.nan, np.nan], [np.nan, SE]], rtol=1e-6)
    limits = np.stack(fit.confint(method="profile")["mu"], -1)
    assert_allclose(limits[0, 1], [0.5, 0.3 + np.hypot(0.2, Z * SE)], rtol=1e-5)
    assert_allclose(limits[1, 0], [3.1 - np.hypot(0.1, Z * SE), 3], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_batch_clips_each_member(rng, dtype):
    y = rng.normal(rng.uniform(-2, 5, (12, 1, 2, 2)), size=(12, ROW_COUNT, 2, 2))
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_batch(MODEL, y, dtype=dtype)
    expected = np.clip(y.mean(1), LOW, HIGH)
    interior_mask = expected == y.mean(1)
    assert_allclose(fits.params["mu"], expected, atol=1e-7 if dtype is np.float64 else 1e-3)
    assert_allclose(fits.se["mu"], np.where(interior_mask, SE, np.nan), rtol=1e-2)
    assert_array_equal(fits.converged, interior_mask.all((1, 2)))


@pytest.mark.parametrize(("low", "high", "expected"), [(2.5, np.inf, 2.5), (-np.inf, -3, -3)])
def test_scalar_with_one_limit(low, high, expected):
    start = np.clip(0, low + 1, high - 1)
    model = jaxml.Model(compute_log_prob, {"mu": jaxml.interval(start, low, high)})
    with pytest.warns(jaxml.FitWarning, match=f"mu = {expected}"):
        assert jaxml.fit(model, generate_rows(0.0)).params["mu"] == expected
    with pytest.raises(ValueError, match=f"mu must be (greater|less) than {expected}"):
        jaxml.fit(model, generate_rows(0.0), init={"mu": 0.0})


def test_fixed_entry_and_likelihood_ratio():
    y = generate_rows(INTERIOR_MEANS)
    restricted = jaxml.fit(MODEL, y, fixed={"mu": [[None, None], [1.0, None]]})
    test = jaxml.lr_test(restricted, jaxml.fit(MODEL, y))
    assert_allclose(test.statistic, ROW_COUNT * 0.5**2, rtol=1e-8)


def test_curves_use_the_limits_of_their_entry():
    fit = jaxml.fit(MODEL, generate_rows(INTERIOR_MEANS))
    axes = plot.likelihood_curve(fit, fit.labels[2])
    values, logliks = axes.lines[0].get_data()
    plt.close("all")
    assert_allclose(logliks - logliks.max(), -ROW_COUNT * (values - 1.5) ** 2 / 2, atol=0.05)
    with pytest.raises(ValueError, match="less than 3"):
        fit.profile(fit.labels[2], [3.5])


def test_regression_coefficients_with_limits(rng):
    X = rng.normal(size=(60, 2))
    y = X @ [1.0, -1.0] + rng.normal(size=60)
    init = {"coef": jaxml.interval([1.0, -1.0], [-0.5, -np.inf], [np.inf, 0.5])}
    fit = jaxml.fit(jaxml.linear, X, y, init=init)
    reference = jaxml.fit(jaxml.linear, X, y)
    assert_allclose(fit.se["coef"], reference.se["coef"], rtol=1e-6)
    assert_allclose(fit.predict(X[:3]), reference.predict(X[:3]), rtol=1e-6)
    assert_allclose(fit.effects().se["X[1]"], reference.se["coef"][1], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0, 1.0], [0, 2], 2), "low < high"),
        ((1.0, np.nan, 2), "low < high"),
        ((1.0, np.inf, np.inf), "low < high"),
        ((1.0, [0, 0], 2), r"shape \(2,\), which does not broadcast"),
        (([1.0, 1.0], [0, 0], [2, 2, 2]), "do not broadcast"),
        ((pd.Series({"a": 1, "b": 2}), pd.Series({"b": 1, "a": 0}), 9), "labels of low"),
    ],
)
def test_invalid_limits_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxml.interval(*arguments)


def test_limits_with_member_axis_raise():
    init = {"mu": jaxml.interval(np.ones(3), [0, 0.1, 0.2], 2)}
    with pytest.raises(ValueError, match="share the limits"):
        jaxml.fit_batch(jaxml.gaussian, np.arange(12.0).reshape(3, 4), init=init)


def test_alignment_does_not_separate_start_from_limits(rng):
    X = pd.DataFrame(rng.normal(size=(9, 2)), columns=["a", "b"])
    init = {"coef": jaxml.interval(pd.Series({"b": 1.0, "a": 1.0}), [0, -1], np.inf)}
    with pytest.raises(ValueError, match="order of the data"):
        jaxml.fit(jaxml.linear, X, rng.normal(size=9), init=init)


@pytest.mark.parametrize("low", [[0.37, 0.5], [0.0, 1.0], 0.37])
def test_disk_cache_treats_limits_as_data(low):
    constraint = jaxml.interval([2.0, 2.0], low, np.inf).constraint
    assert compute_fingerprint(build_layout((("mu", constraint, (2,)),))).may_hold_data


def test_disk_cache_stores_no_program_with_array_limits(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXML_CACHE_DIR", str(tmp_path))
    model = jaxml.Model(compute_log_prob, {"mu": jaxml.interval([2.0, 2.0], [0.137, 1], np.inf)})
    fit = jaxml.fit(model, generate_rows([3.0, 4.0]))
    assert_allclose(fit.params["mu"], [3, 4])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
