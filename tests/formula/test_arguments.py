"""Per-row arguments given as an expression of columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import fit_formula, linear

ROW_COUNT = 60
CENSORED_EXPONENTIAL = jaxml.censored(jaxml.exponential)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "time": rng.exponential(3, ROW_COUNT),
            "status": rng.integers(0, 2, ROW_COUNT).astype(float),
            "person years": rng.uniform(1, 5, ROW_COUNT),
            "visits": rng.poisson(6, ROW_COUNT),
        }
    )


def assert_mean_lifetime(fit, frame):
    """Assert that the fitted exponential mean equals the total time per event in `frame`."""
    assert_allclose(fit.predict()[0], frame.time.sum() / frame.status.sum(), rtol=1e-6)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_missing_status_raises_or_is_dropped(frame, convert):
    frame.loc[[4, 9], "status"] = np.nan
    arguments = CENSORED_EXPONENTIAL, "time ~ 1", convert(frame)
    with pytest.raises(ValueError, match=r"2 in column 'status' \(first at row 4\)"):
        fit_formula(*arguments, censored="status == 0")
    fit = fit_formula(*arguments, censored="status == 0", missing="drop")
    assert_mean_lifetime(fit, frame.dropna())


def test_pandas_comparison_of_missing_status_raises(frame):
    frame.loc[4, "status"] = np.nan
    arguments = CENSORED_EXPONENTIAL, "time ~ 1", frame
    with pytest.raises(ValueError, match=r'missing \(first at row 4\).* censored="status == 0"'):
        fit_formula(*arguments, censored=frame.status == 0, missing="drop")
    fit = fit_formula(*arguments, censored=frame.status.fillna(0) == 0)
    assert_mean_lifetime(fit, frame.fillna(0))


def test_missing_date_can_mean_censored(frame):
    frame["death"] = pd.Series(pd.Timestamp("2020-01-01"), frame.index).where(frame.status == 1)
    fit = fit_formula(CENSORED_EXPONENTIAL, "time ~ 1", frame, censored="death.isna()")
    assert_mean_lifetime(fit, frame)


def test_censoring_limit_expression_may_be_infinite(frame):
    frame["end"] = frame.time.where(frame.status == 1)
    model = jaxml.censored(jaxml.exponential, "interval")
    assert_mean_lifetime(fit_formula(model, "time ~ 1", frame, upper="end.fillna(np.inf)"), frame)


def test_offset_expression_is_computed_for_new_rows(frame):
    fit = fit_formula(jaxml.poisson, "visits ~ 1", frame, offset="np.log(`person years`)")
    rate = frame.visits.sum() / frame["person years"].sum()
    assert_allclose(fit.predict({"person years": [1, 10]}), [rate, 10 * rate], rtol=1e-6)
    assert_allclose(fit.predict({"days": [730]}, offset="log(days / 365)"), 2 * rate, rtol=1e-6)
    with pytest.raises(ValueError, match="need offset=, or a column 'person years'"):
        fit.predict({"days": [730]})
    with pytest.raises(ValueError, match=r"1 in column 'person years' \(first at row 1\)"):
        fit.predict({"person years": [1, None]})


def test_aggregate_in_offset_uses_fitted_rows(frame):
    fit = fit_formula(linear, "visits ~ 1", frame, offset="time - time.mean()")
    expected = frame.visits.mean() + 9 - frame.time.mean()
    assert_allclose(fit.predict({"time": [9]}), expected, rtol=1e-6)


def test_trials_expression_needs_all_columns_or_none(frame):
    frame["misses"] = frame.visits[::-1].to_numpy() + 1
    fit = fit_formula(jaxml.binomial, "visits ~ 1", frame, trials="visits + misses")
    probability = frame.visits.sum() / (frame.visits + frame.misses).sum()
    assert_allclose(fit.predict({"visits": [3], "misses": [7]}), 10 * probability, rtol=1e-6)
    assert_allclose(fit.predict({"time": [1]}), probability, rtol=1e-6)
    with pytest.raises(ValueError, match="no column 'misses'"):
        fit.predict({"visits": [3]})


def test_column_name_takes_precedence_over_expression(frame):
    frame["status + 1"] = frame.visits
    fit = fit_formula(linear, "time ~ 1", frame, weights="status + 1")
    assert_allclose(fit.params["Intercept"], np.average(frame.time, weights=frame.visits))


def test_dot_excludes_columns_of_expression(frame):
    fit = fit_formula(linear, "time ~ .", frame, weights="status + visits")
    assert fit.labels == ["Intercept", "person years", "sigma"]


@pytest.mark.parametrize(
    ("censored", "message"),
    [
        ("staus == 0", "no column 'staus'; did you mean status"),
        ("status = 0", "neither a column .* nor an expression"),
        ("person year", "did you mean `person years`"),
        ("1 - status", 'must be boolean.* censored="status == 0"'),
        ("status == '0'", "compares text with numbers"),
        ("code == 0", "compares text with numbers"),
        ("code.isin([0, 2])", "compares text with numbers"),
    ],
)
def test_invalid_expression_raises(frame, censored, message):
    frame["code"] = frame.status.astype(int).astype(str)
    with pytest.raises(ValueError, match=message):
        fit_formula(CENSORED_EXPONENTIAL, "time ~ 1", frame, censored=censored)
