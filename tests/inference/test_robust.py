"""Sandwich covariances with sampling weights and clusters."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxml


@pytest.fixture
def frame(rng):
    firm = np.repeat(np.arange(10), 12)
    year = np.tile(np.arange(12), 10)
    x = rng.normal(size=10)[firm] + rng.normal(size=12)[year] + rng.normal(size=120)
    y = x + rng.normal(size=10)[firm] + rng.normal(size=12)[year] + rng.normal(size=120)
    w = 1 / rng.uniform(0.1, 0.9, 120)
    return pd.DataFrame({"x": x, "y": y, "w": w, "firm": firm, "year": year})


def compute_sandwich(frame, labels, w=1.0):
    """Return the clustered covariance of the regression of y on x, by the textbook formula_fit."""
    X = sm.add_constant(frame.x.to_numpy())
    w = w * np.ones(len(frame))
    bread = np.linalg.inv(X.T * w @ X)
    residuals = frame.y.to_numpy() - X @ bread @ (X.T * w @ frame.y.to_numpy())
    sums = pd.DataFrame(X * (w * residuals)[:, None]).groupby(np.asarray(labels)).sum().to_numpy()
    return bread @ sums.T @ sums @ bread * len(sums) / (len(sums) - 1)


def test_sampling_weights_are_squared_by_every_fit_function(frame):
    x = frame.x.to_numpy()
    y = frame.y.to_numpy()
    w = frame.w.to_numpy()
    expected = sm.WLS(y, sm.add_constant(x), w).fit(cov_type="HC0").cov_params()
    duplicated_data = np.tile(x, 2), np.tile(y, 2)
    for fit in (
        jaxml.fit(jaxml.linear, x, y, sampling_weights=1e4 * w),
        jaxml.fit(jaxml.linear, *duplicated_data, sampling_weights=np.r_[w, 0 * w]).robust(),
        jaxml.fit_formula(jaxml.linear, "y ~ x", frame, sampling_weights="w"),
        jaxml.fit_formula(jaxml.linear, "y ~ x", frame, sampling_weights=w, by=[0] * 120).member(0),
        jaxml.fit_batch(jaxml.linear, [x, x], [y, y], sampling_weights=[w[::-1], w]).member(1),
        jaxml.fit_groups(
            jaxml.linear,
            *duplicated_data,
            groups=np.arange(240) // 120,
            sampling_weights=np.tile(w, 2),
        ).member(1),
    ):
        assert_allclose(fit.cov[:2, :2], expected, rtol=1e-5)
        assert fit.nobs == 120
        assert "sampling weights" in str(fit)


def test_methods_support_or_reject_sampling_weights(frame):
    fit = jaxml.fit(jaxml.linear, frame.x, frame.y, sampling_weights=frame.w)
    assert_allclose(
        fit.robust(frame.firm).cov[:2, :2],
        compute_sandwich(frame, frame.firm, frame.w.to_numpy()),
        1e-6,
    )
    assert_allclose(fit.bootstrap(512).se["coef"], fit.se["coef"], rtol=0.15)
    assert fit.simulate().shape == (120,)
    assert np.isnan([fit.aic, fit.bic]).all()
    for call in (
        lambda: fit.confint(method="profile"),
        lambda: fit.profile("sigma"),
        lambda: fit.bootstrap(kind="parametric"),
        lambda: jaxml.aic_table([fit]),
        lambda: jaxml.lr_test(fit, fit),
    ):
        with pytest.raises(ValueError, match="sampling weights"):
            call()


def test_ambiguous_weights_raise(frame):
    with pytest.raises(ValueError, match="sampling_weights="):
        jaxml.fit(jaxml.linear, frame.x, frame.y, weights=frame.w).robust()
    with pytest.raises(ValueError, match="not both"):
        jaxml.fit(jaxml.linear, frame.x, frame.y, weights=frame.w, sampling_weights=frame.w)


def test_two_way_clustering_matches_inclusion_exclusion(frame):
    expected = (
        compute_sandwich(frame, frame.firm)
        + compute_sandwich(frame, frame.year)
        - compute_sandwich(frame, range(120))
    )
    array_fit = jaxml.fit(jaxml.linear, frame.x, frame.y)
    formula_fit = jaxml.fit_formula(jaxml.linear, "y ~ x", frame)
    for fit in (
        array_fit.robust([frame.firm, frame.year]),
        array_fit.robust(frame[["firm", "year"]]),
        array_fit.robust(frame[["firm", "year"]].to_numpy()),
        array_fit.robust([frame.firm, frame.year, frame.year]),
        formula_fit.robust(["firm", "year"]),
        formula_fit.robust(["firm", frame.year]),
    ):
        assert_allclose(fit.cov[:2, :2], expected, rtol=1e-6)
    assert "10 and 12 clusters" in str(fit)
    with pytest.raises(ValueError, match="one way"):
        fit.bootstrap()


def test_negative_two_way_variance_is_replaced_by_larger_one_way_variance():
    a, b = np.divmod(np.arange(16), 4)
    fit = jaxml.fit(jaxml.gaussian, (-1.0) ** (a + b) + 0.1 * a, fixed={"sigma": 1.0})
    assert_allclose(fit.robust([a, b]).se["mu"], 0.1 * np.std(range(4), ddof=1) / 2)


def test_robust_score_test_matches_closed_form(frame):
    null = jaxml.fit(jaxml.linear, frame.x, frame.y, fixed={"coef": 0, "sigma": 1.0})
    linear_model = jaxml.Model(
        lambda p, x, y: -0.5 * (y - p["a"] - p["b"] * x) ** 2, {"a": 0.0, "b": 0.0}
    )
    scores = (frame.x - frame.x.mean()) * (frame.y - frame.y.mean())
    fit = jaxml.fit(linear_model, frame.x, frame.y, fixed={"b": 0})
    assert_allclose(jaxml.score_test(fit.robust())[:2], [scores.sum() ** 2 / (scores**2).sum(), 1])
    variance = (scores.groupby(frame.firm).sum() ** 2).sum() * 10 / 9
    assert_allclose(
        jaxml.score_test(fit.robust(frame.firm)).statistic, scores.sum() ** 2 / variance
    )
    full_fit = jaxml.fit(jaxml.linear, frame.x, frame.y)
    with pytest.raises(ValueError, match="robust"):
        jaxml.lr_test(null, full_fit.robust())
    with pytest.raises(ValueError, match="clusters"):
        jaxml.wald_test(full_fit.robust(frame.firm % 2), {"intercept": 0, "coef": 0})
