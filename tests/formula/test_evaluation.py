"""A term's code either evaluates to the expected column or raises."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml import fit_formula, linear
from jaxml.formula.decimals import widen_to_decimals

ROW_COUNT = 60
DROPPED_ROWS = [0, 7, 8, 31]
ROLLING = "x.groupby(firm).rolling(2, min_periods=1).mean()"


@pytest.fixture
def frame(rng):
    x, z, y = rng.normal(size=(3, ROW_COUNT))
    a, b = rng.random((2, ROW_COUNT)) < 0.5
    firm = np.arange(ROW_COUNT) % 3
    return pd.DataFrame({"x": x, "z": z, "y": y, "a": a, "b": b, "firm": firm})


def assert_fits_column(fit, column, y):
    """Compare the intercept and the slope with least squares on the rows where y is observed."""
    observed_mask = np.isfinite(y)
    expected = np.polyfit(np.asarray(column, float)[observed_mask], y[observed_mask], 1)
    assert_allclose(list(fit.params.values())[1::-1], expected, rtol=1e-6, atol=1e-9)


def compute_rolling_mean(frame):
    x = frame.x.to_numpy()
    return (x + np.concatenate([x[:3], x[:-3]])) / 2


@pytest.mark.parametrize(
    ("term", "compute_column"),
    [
        ("I(a + b)", lambda a, b, x: a + b),
        ("I(a - b)", lambda a, b, x: a - b),
        ("I(-a)", lambda a, b, x: -a),
        ("I(a * b)", lambda a, b, x: a * b),
        ("I(a | b)", lambda a, b, x: np.maximum(a, b)),
        ("I((x > 0) + (x > 1) + a)", lambda a, b, x: a + (x > 0) + (x > 1)),
        ("np.add(a, b)", lambda a, b, x: a + b),
        ("I(a.add(b))", lambda a, b, x: a + b),
        ("I(a.diff().fillna(0))", lambda a, b, x: np.diff(a, prepend=a[0])),
        ("np.dot(np.c_[a, b], [True, True])", lambda a, b, x: a + b),
        ("np.exp(a)", lambda a, b, x: np.exp(a)),
    ],
)
def test_booleans_are_numbers_in_arithmetic(frame, term, compute_column):
    column = compute_column(*frame[["a", "b", "x"]].to_numpy(float).T)
    assert_fits_column(fit_formula(linear, f"y ~ {term}", frame), column, frame.y)


def test_boolean_sum_in_response_and_new_rows(frame):
    count = frame.a.astype(int) + frame.b
    assert_fits_column(fit_formula(linear, "I(a + b) ~ x", frame), frame.x, count)
    actual = fit_formula(linear, "y ~ I(a + b)", frame).predict({"a": [True], "b": [True]})
    assert_allclose(actual, np.polyval(np.polyfit(count, frame.y, 1), [2]), rtol=1e-6)


@pytest.mark.parametrize(
    ("term", "compute_column"),
    [
        (f"I({ROLLING})", lambda mean, frame: mean),
        (f"I({ROLLING}.droplevel(0))", lambda mean, frame: mean),
        (f"I({ROLLING}.reset_index(level=0, drop=True))", lambda mean, frame: mean),
        (f"center({ROLLING})", lambda mean, frame: mean - mean.mean()),
        (f"np.digitize({ROLLING}, [0, 1])", lambda mean, frame: np.digitize(mean, [0, 1])),
        (f"np.where(a, {ROLLING}, z)", lambda mean, frame: np.where(frame.a, mean, frame.z)),
        (f"I({ROLLING} * center(z))", lambda mean, frame: mean * (frame.z - frame.z.mean())),
        (f"C({ROLLING} > 0)", lambda mean, frame: mean > 0),
        (
            "np.cumsum(x.sort_values())",
            lambda mean, frame: [frame.x[frame.x <= limit].sum() for limit in frame.x],
        ),
    ],
)
def test_permuted_series_is_aligned_by_index(frame, term, compute_column):
    column = compute_column(compute_rolling_mean(frame), frame)
    labelled_frame = frame.set_axis(np.arange(ROW_COUNT)[::-1] // 2)
    for data in (frame, labelled_frame, pl.from_pandas(frame)):
        assert_fits_column(fit_formula(linear, f"y ~ {term}", data), column, frame.y)


@pytest.mark.parametrize("suffix", [".values", ".to_numpy()", ".reset_index(drop=True)"])
def test_discarding_index_of_permuted_series_raises(frame, suffix):
    with pytest.raises(ValueError, match="discards the index"):
        fit_formula(linear, f"y ~ I({ROLLING}{suffix})", frame)


def compute_ranks(frame):
    return np.argsort(np.argsort(frame.x.to_numpy()))


def compute_tail_sums(frame):
    return [frame.x[index:].sum() for index in range(ROW_COUNT)]


def sum_smaller_values_by_firm(frame):
    return [
        frame.x[(frame.x <= row.x) & (frame.firm == row.firm)].sum() for row in frame.itertuples()
    ]


@pytest.mark.parametrize(
    ("code", "compute_column"),
    [
        ("np.searchsorted(x.sort_values(), x)", compute_ranks),
        ("x.sort_values().searchsorted(x)", compute_ranks),
        ("np.interp(x, x.sort_values(), np.arange(len(x)))", compute_ranks),
        ("np.interp(x, xp=x.sort_values().values, fp=np.arange(len(x)))", compute_ranks),
        ("np.digitize(x, x.sort_values(), right=True)", compute_ranks),
        ("x > x.sort_values().values[10]", lambda frame: compute_ranks(frame) > 10),
        ("x > x.sort_values().to_numpy()[10]", lambda frame: compute_ranks(frame) > 10),
        ("x > np.asarray(x.sort_values())[10]", lambda frame: compute_ranks(frame) > 10),
        ("x > np.sort(x[::-1])[10]", lambda frame: compute_ranks(frame) > 10),
        ("x[::-1].cumsum().values[::-1]", compute_tail_sums),
        ("np.asarray(x[::-1].cumsum())[::-1]", compute_tail_sums),
        ("x.sort_values().groupby(firm).cumsum()", sum_smaller_values_by_firm),
        ("x.sort_values().groupby(by=firm).cumsum()", sum_smaller_values_by_firm),
    ],
)
def test_explicit_sort_order_is_preserved(frame, code, compute_column):
    fit = fit_formula(linear, f"y ~ I({code})", frame)
    assert_fits_column(fit, compute_column(frame), frame.y)


@pytest.mark.parametrize(
    ("code", "compute_column"),
    [
        (f"list({ROLLING})", lambda mean, z: mean),
        (f"np.sum([{ROLLING}, z], axis=0)", np.add),
        (f"np.c_[{ROLLING}, z].max(1)", np.maximum),
        (f"np.clip(z.values, min={ROLLING})", np.maximum),
        (f"{ROLLING}.add(z)", np.add),
    ],
)
def test_permuted_series_in_sequence_or_keyword_is_aligned(frame, code, compute_column):
    column = compute_column(compute_rolling_mean(frame), frame.z)
    assert_fits_column(fit_formula(linear, f"y ~ I({code})", frame), column, frame.y)


@pytest.mark.parametrize("code", [f"[v**2 for v in {ROLLING}]", f"np.r_[0, {ROLLING}.values[:-1]]"])
def test_positional_copy_of_permuted_series_raises(frame, code):
    with pytest.raises(ValueError, match="discards the index"):
        fit_formula(linear, f"y ~ I({code})", frame)


@pytest.mark.parametrize("code", ["dose == np.float32(0.2)", "dose.isin(np.float32([0.2]))"])
def test_float32_literal_equals_float32_column(frame, code):
    frame["dose"] = np.float32([0.1, 0.2, 0.3])[frame.firm]
    assert_fits_column(fit_formula(linear, f"y ~ I({code})", frame), frame.firm == 1, frame.y)


@pytest.mark.parametrize(
    "code",
    [
        "firm.astype(str) == '1'",
        "firm.map(str).str[-1] == '1'",
        "(firm * 10).astype('string') == '10'",
        "dose.astype(str) == '1.0'",
    ],
)
def test_numbers_convert_to_text_by_column_type(frame, code):
    frame["dose"] = frame.firm.astype(float)
    fit = fit_formula(linear, f"y ~ I({code})", frame)
    assert_fits_column(fit, frame.firm == 1, frame.y)
    assert_allclose(fit.predict({"firm": [1.0], "dose": [1]}), frame.y[frame.firm == 1].mean())


@pytest.mark.parametrize(
    "code",
    [
        "key + 1 == 10**17 + 2",
        "key - firm * 2 == 10**17 - 1",
        "(key * 10 + firm) % 100 == 11",
        "key * 1000 + firm * 1e19 == 1.1e20",
    ],
)
def test_arithmetic_on_large_integers_is_exact_unless_it_overflows(frame, code):
    frame["key"] = 10**17 + frame.firm
    assert_fits_column(fit_formula(linear, f"y ~ I({code})", frame), frame.firm == 1, frame.y)


@pytest.mark.parametrize("code", ["town == 'New  York '", "town.isin(['New  York ', 'Oslo'])"])
def test_literal_with_extra_whitespace_matches_its_label(frame, code):
    frame["town"] = np.array(["Bern", "New  York ", "Rome"])[frame.firm]
    assert_fits_column(fit_formula(linear, f"y ~ I({code})", frame), frame.firm == 1, frame.y)


def test_dates_compared_with_text_match_or_raise(frame):
    frame["time"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.firm, "D")
    frame["day"] = frame.time.dt.date
    for code in ("time == '2020-01-02'", "day.astype(str) == '2020-01-02'"):
        assert_fits_column(fit_formula(linear, f"y ~ I({code})", frame), frame.firm == 1, frame.y)
    for code in ("day == '2020-01-02'", "time.isin(['2020-01-02'])"):
        with pytest.raises(ValueError, match="compares text with dates"):
            fit_formula(linear, f"y ~ I({code})", frame)


@pytest.mark.parametrize(
    ("selection", "row_index"), [("x.iloc[0]", 0), ("x[9]", 9), ("x.values[-30]", 30)]
)
def test_literal_row_index_counts_dropped_rows(frame, selection, row_index):
    frame.loc[DROPPED_ROWS, "y"] = np.nan
    fit = fit_formula(linear, f"y ~ I((x - x.mean()) / {selection})", frame, missing="drop")
    column = (frame.x - frame.x[frame.y.notna()].mean()) / frame.x[row_index]
    assert_fits_column(fit, column, frame.y)
    assert_allclose(fit.predict(frame[1:3]), fit.predict()[:2])


def test_comparison_without_parentheses_raises(frame):
    with pytest.raises(ValueError, match="bind tighter than a comparison"):
        fit_formula(linear, "y ~ I(x > 1 & a)", frame)


@pytest.mark.parametrize("term", ["I(x.shift(1) > 0)", "np.where(x.diff() > 0, 1, 0)"])
def test_comparison_with_missing_value_of_dropped_row_raises(frame, term):
    frame.loc[5, "x"] = np.nan
    with pytest.raises(ValueError, match="missing value of another row at row 6"):
        fit_formula(linear, f"y ~ {term}", frame, missing="drop")


def test_comparison_without_operand_in_first_row_is_false(frame):
    frame.loc[ROW_COUNT - 1, ["x", "y"]] = np.nan
    fit = fit_formula(linear, "y ~ I(x.shift(1) > 0)", frame, missing="drop")
    assert_fits_column(fit, np.append(False, frame.x[:-1] > 0), frame.y)


def test_result_indexed_by_other_labels_raises(frame):
    with pytest.raises(ValueError, match="does not identify the rows"):
        fit_formula(linear, "y ~ I(x.groupby(z).mean())", frame)


@pytest.mark.parametrize(
    "code",
    [
        "x.index",
        "x * x.index.values",
        "x - x.loc[1905]",
        "x - x[0]",
        "x.groupby(level=0).cumsum()",
        "x.groupby(level=0).rolling(2, min_periods=1).mean().droplevel(0).sort_values()",
    ],
)
def test_term_that_reads_index_raises(frame, code):
    frame = frame.set_axis(np.append(1900, 1900 + 5 * np.arange(ROW_COUNT - 1)))
    with pytest.raises(ValueError, match="depends on the frame's index"):
        fit_formula(linear, f"y ~ I({code})", frame)


@pytest.mark.parametrize(
    ("term", "compute_column"),
    [
        ("I(x.shift(1, fill_value=0))", lambda frame: np.append(0, frame.x[:-1])),
        ("lag(x)", lambda frame: np.append(np.nan, frame.x[:-1])),
        ("I(x.diff())", lambda frame: np.diff(frame.x, prepend=np.nan)),
        ("np.cumsum(a)", lambda frame: np.cumsum(frame.a)),
        ("np.arange(len(x))", lambda frame: np.arange(ROW_COUNT)),
        ("C(a.shift(1, fill_value=False))", lambda frame: np.append(False, frame.a[:-1])),
        (f"I({ROLLING})", compute_rolling_mean),
        ("I(x - x.mean())", lambda frame: frame.x - frame.x[frame.y.notna()].mean()),
    ],
)
def test_dropped_rows_are_visible_to_lags_but_not_aggregates(frame, term, compute_column):
    frame.loc[DROPPED_ROWS, "y"] = np.nan
    fit = fit_formula(linear, f"y ~ {term}", frame, missing="drop")
    assert_fits_column(fit, compute_column(frame), frame.y)
    restored = pickle.loads(pickle.dumps(fit))
    assert_allclose(restored.predict(frame.dropna()), fit.predict())


def test_dropped_rows_are_visible_to_lagged_response_and_offset(frame):
    frame.loc[DROPPED_ROWS, "x"] = np.nan
    fit = fit_formula(linear, "y.diff() ~ x", frame, offset="lag(z)", missing="drop")
    y = (frame.y.diff() - frame.z.shift()).where(frame.x.notna())
    assert_fits_column(fit, frame.x, y)


def test_lag_of_missing_value_raises(frame):
    frame.loc[7, "x"] = np.nan
    with pytest.raises(ValueError, match=r"undefined \(NaN\) at row 8"):
        fit_formula(linear, "y ~ I(x.shift(1, fill_value=0))", frame, missing="drop")


def test_rowwise_term_ignores_invalid_dropped_rows(frame):
    frame.loc[DROPPED_ROWS, "x"] = np.nan
    fit = fit_formula(linear, "y ~ I((9 * x).astype(int))", frame, missing="drop")
    assert_fits_column(fit, np.trunc(9 * frame.x), frame.y.where(frame.x.notna()))


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize("term", ["I(x.fillna(2))", "np.where(np.isnan(x), 2, x)"])
def test_term_that_handles_missing_values_keeps_rows(frame, term, missing):
    frame.loc[DROPPED_ROWS, "x"] = np.nan
    fit = fit_formula(linear, f"y ~ {term}", frame, missing=missing)
    assert_fits_column(fit, frame.x.fillna(2), frame.y)
    assert_allclose(*fit.predict({"x": [None, 2.0]}))
    with pytest.warns(jaxml.FitWarning, match="missing in some fitted rows"):
        assert np.isnan(fit.effects().estimate["x"])


def test_term_can_fill_missing_labels(frame):
    frame["arm"] = np.where(frame.a, "drug", None)
    fit = fit_formula(linear, "y ~ C(arm.fillna('control'))", frame)
    assert_fits_column(fit, frame.a, frame.y)
    assert_allclose(fit.predict({"arm": [None]}), frame.y[~frame.a].mean(), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "Float32", "float32[pyarrow]"])
@pytest.mark.parametrize(
    ("code", "expected_levels"),
    [
        ("dose > 0.3", [2]),
        ("dose >= 0.7", [2]),
        ("dose.isin([0.1])", [0]),
        ("10 * dose > 1", [1, 2]),
    ],
)
def test_narrow_float_equals_its_literal(frame, dtype, code, expected_levels):
    frame["dose"] = pd.Series(np.array([0.1, 0.3, 0.7])[frame.firm]).astype(dtype)
    fit = fit_formula(linear, f"y ~ I({code})", frame)
    assert_fits_column(fit, frame.firm.isin(expected_levels), frame.y)
    assert_allclose(fit.predict(frame[:3]), fit.predict({"dose": [0.1, 0.3, 0.7]}))


def test_float32_levels_match_float64_rows(frame):
    frame["dose"] = np.float32([0.1, 0.3, 0.7])[frame.firm]
    fit = fit_formula(linear, "y ~ C(dose)", pl.from_pandas(frame))
    assert fit.labels[1:3] == ["C(dose)[T.0.3]", "C(dose)[T.0.7]"]
    assert_allclose(fit.predict({"dose": [0.3]}), frame.y[frame.firm == 1].mean(), rtol=1e-6)


def test_widened_values_are_literals_and_round_trip(rng):
    pairs = zip(rng.integers(-999_999, 999_999, 999), rng.integers(-12, 12, 999), strict=True)
    literals = np.array(
        [0, np.inf, np.nan, *(float(f"{mantissa}e{exponent}") for mantissa, exponent in pairs)]
    )
    assert_array_equal(widen_to_decimals(literals.astype(np.float32)), literals)
    random_values = rng.lognormal(0, 15, 999).astype(np.float32)
    assert_array_equal(widen_to_decimals(random_values).astype(np.float32), random_values)
