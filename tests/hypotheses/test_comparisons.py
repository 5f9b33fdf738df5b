import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


@pytest.fixture
def frame(rng):
    x, z = rng.normal(size=(2, 120))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "n": rng.negative_binomial(3, 1 / (1 + np.exp(x / 2))),
            "t": rng.weibull(2, 120) * np.exp(x / 2),
            "b": rng.logistic(size=120) < x,
        }
    )


def fit_family(frame, family, formula, options=None):
    return jaxml.fit_formula(getattr(jaxml, family), formula, frame, **(options or {}))


@pytest.mark.parametrize(
    ("restricted", "full", "df"),
    [
        (("poisson", "n ~ I(2 * x - z + 5)"), ("poisson", "n ~ x + z"), 1),
        (("poisson", "n ~ x", {"offset": "z"}), ("poisson", "n ~ x + z"), 1),
        (("poisson", "n ~ x"), ("negative_binomial", "n ~ x"), 1),
        (("exponential", "t ~ 1"), ("weibull", "t ~ x"), 2),
        (("linear", "t ~ x"), ("linear", "t ~ x", {"formulas": {"sigma": "~ z"}}), 1),
        (("probit", "b ~ 1"), ("logistic", "b ~ x"), 1),
    ],
)
def test_lr_test_accepts_nested_models(frame, restricted, full, df):
    restricted = fit_family(frame, *restricted)
    full = fit_family(frame, *full)
    statistic = 2 * (full.loglik - restricted.loglik)
    assert_allclose(jaxml.lr_test(restricted, full), [statistic, df, stats.chi2.sf(statistic, df)])


@pytest.mark.parametrize(
    ("restricted", "full"),
    [
        (("poisson", "n ~ z"), ("poisson", "n ~ x + I(x**2)")),
        (("poisson", "n ~ 1", {"offset": "z"}), ("poisson", "n ~ x")),
        (("poisson", "n ~ z"), ("negative_binomial", "n ~ x")),
        (("poisson", "n ~ 1"), ("negative_binomial", "n ~ x", {"fixed": {"size": 3}})),
        (("poisson", "n ~ 1"), ("poisson", "n ~ x + I(x**2)", {"fixed": {"x": 0.5}})),
        (("probit", "b ~ z"), ("logistic", "b ~ x + z")),
        (("lognormal", "t ~ 1"), ("weibull", "t ~ x")),
    ],
)
def test_lr_test_rejects_non_nested_models(frame, restricted, full):
    with pytest.raises(ValueError, match=r"not nested: .*aic_table"):
        jaxml.lr_test(fit_family(frame, *restricted), fit_family(frame, *full))


def test_family_nests_in_regression(frame):
    restricted = jaxml.fit(jaxml.exponential, frame.t)
    full = fit_family(frame, "weibull", "t ~ x")
    assert jaxml.lr_test(restricted, full).df == 2
    assert jaxml.lr_test(restricted, jaxml.fit(jaxml.weibull, frame.t)).df == 1


def test_aic_table_rejects_different_rows_with_equal_responses(frame):
    frame.loc[:1, "b"] = True
    frame.loc[0, "x"] = np.nan
    frame.loc[1, "z"] = np.nan
    for prepare_frame in (
        lambda name: frame,
        lambda name: frame[["b", name]].dropna(),
        lambda name: frame.dropna(subset=name).reset_index(drop=True),
    ):
        fits = [
            fit_family(prepare_frame(name), "logistic", f"b ~ {name}", {"missing": "drop"})
            for name in "xz"
        ]
        with pytest.raises(ValueError, match="different rows"):
            jaxml.aic_table(fits)
    rescaled = frame.dropna(subset="x").assign(x=lambda rows: 2 * rows.x)
    equivalent_fits = [
        fit_family(data, "logistic", "b ~ x", {"missing": "drop"})
        for data in (frame, rescaled, frame[1:].reset_index())
    ]
    assert_allclose(jaxml.aic_table(equivalent_fits).weight, 1 / 3)


@pytest.mark.parametrize("df", [1, 2, 5, 40])
def test_p_values_are_accurate_in_far_tail(df):
    model = jaxml.Model(lambda p, y: -0.5 * ((y - p["mu"]) ** 2).sum(), {"mu": np.zeros(df)})
    y = np.array([0, 0.1, 1, 5])[:, None, None] * np.ones((1, df))
    test = jaxml.wald_test(jaxml.fit_batch(model, y), {"mu": 0})
    assert_allclose(test.pvalue, stats.chi2.sf((y**2).sum((1, 2)), df), rtol=1e-6)
