"""Arrays, series and frames of every library convert to the same values and labels."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from jax.experimental import sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml import metrics, text
from jaxml.data.columns import convert_to_numeric, encode_labels

LARGE_ID = 2**62 + 1
x = np.arange(1.0, 7)
y = np.array([3.1, 4.9, 7.2, 8.8, 11.1, 12.9])
X = np.column_stack([x, [0, 1, 0, 0, 2, 0]])
LEAST_SQUARES_COEF = np.linalg.lstsq(np.column_stack([np.ones(6), X]), y)[0][1:]
DATES = np.array(["2021-03-01", "2021-03-02"], "datetime64[D]")


def make_masked_array(values):
    return np.ma.array([value or 0 for value in values], mask=[value is None for value in values])


NULLABLE_INTEGERS = {
    "list": list,
    "list with NaN": lambda values: [np.nan if value is None else value for value in values],
    "masked": make_masked_array,
    "pandas": lambda values: pd.Series(values, dtype="Int64"),
    "pandas array": lambda values: pd.array(values, "UInt64"),
    "pandas index": lambda values: pd.Index(values, "Int64"),
    "pandas on arrow": lambda values: pd.Series(values, dtype="int64[pyarrow]"),
    "pandas categorical": lambda values: pd.Categorical(pd.array(values, "Int64")),
    "pandas frame": lambda values: pd.DataFrame({"id": pd.array(values, "Int64")}),
    "polars": pl.Series,
    "polars Int128": lambda values: pl.Series(values, dtype=pl.Int128),
    "polars frame": lambda values: pl.DataFrame({"id": values}),
    "arrow": pa.array,
    "arrow dictionary": lambda values: pa.array(values).dictionary_encode(),
    "arrow table": lambda values: pa.table({"id": values}),
    "arrow record batch": lambda values: pa.record_batch({"id": values}),
}


@pytest.mark.parametrize("make_container", NULLABLE_INTEGERS.values(), ids=NULLABLE_INTEGERS)
def test_large_ids_stay_distinct_with_null(make_container):
    values = make_container([LARGE_ID + 1, None, LARGE_ID, LARGE_ID + 1])
    labels, codes = encode_labels("id", values)
    assert labels.tolist() == [LARGE_ID, LARGE_ID + 1]
    assert codes.ravel().tolist() == [1, -1, 0, 1]
    assert_array_equal(
        convert_to_numeric("x", make_container([3, None, 5])).ravel(), [3, np.nan, 5]
    )
    with pytest.raises(ValueError, match=r"missing label.*row 1"):
        metrics.accuracy(values, values)


def test_large_classes_stay_distinct_when_another_member_has_a_null():
    complete = pl.Series([LARGE_ID, LARGE_ID + 1, LARGE_ID + 1, LARGE_ID + 1])
    incomplete = pl.Series([LARGE_ID, None, LARGE_ID, LARGE_ID + 1])
    with pytest.warns(jaxml.FitWarning, match="missing value"):
        fits = jaxml.fit_batch(jaxml.categorical, [complete, incomplete])
    assert fits.classes.tolist() == [LARGE_ID, LARGE_ID + 1]
    assert_allclose(fits.params["probs"][0], [0.25, 0.75])


@pytest.mark.parametrize("ids", [[-1, 2**63 + 1, 2**63 + 2], [1, 2**100, 2**100 + 1]])
def test_ids_beyond_int64_stay_distinct(ids):
    for values in (ids, pl.Series(ids, dtype=pl.Int128)):
        assert metrics.class_labels(values, values) == ids
        assert metrics.accuracy(values, [ids[0], ids[2], ids[1]]) == 1 / 3


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.astype(">f8"),
        lambda array: array.astype(">i4"),
        lambda array: array.astype(np.longdouble),
        lambda array: pd.DataFrame(array.astype(">f4")),
        lambda array: xr.DataArray(array.astype(">f8")),
        lambda array: pl.DataFrame(array).cast(pl.Int128),
        lambda array: pd.DataFrame(array, columns=["num_rows", "column_names"]),
        lambda array: pd.DataFrame(array, columns=["x", "x"]),
        lambda array: sparse.BCOO.fromdense(array, nse=20),
        lambda array: sparse.BCOO.fromdense(array, n_batch=1),
        sparse.BCSR.fromdense,
    ],
)
def test_design_of_any_type_gives_least_squares(convert):
    design = convert(X)
    assert convert_to_numeric("X", design).dtype in (np.float64, np.float32, np.int32)
    fit = jaxml.fit(jaxml.linear, design, y)
    assert_allclose(fit.params["coef"], LEAST_SQUARES_COEF)
    assert_allclose(fit.predict(design), fit.params["intercept"] + X @ LEAST_SQUARES_COEF)


def test_native_array_is_not_copied():
    assert convert_to_numeric("X", X) is X
    frame = pd.DataFrame(X)
    assert np.shares_memory(convert_to_numeric("X", frame), frame.to_numpy())


@pytest.mark.parametrize("make_container", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("dtype", ["datetime64[ms]", "datetime64[ns]", "timedelta64[ns]"])
def test_temporal_column_in_design_is_rejected(make_container, dtype):
    with pytest.raises(ValueError, match=r"X must hold numbers.*row 0, column 'day'"):
        jaxml.fit(jaxml.linear, make_container({"x": x, "day": np.arange(6).astype(dtype)}), y)


def test_polars_date_in_design_is_rejected():
    with pytest.raises(ValueError, match=r"2021-03-01.*column 'day'"):
        jaxml.fit(jaxml.linear, pl.DataFrame({"x": x, "day": DATES.repeat(3)}), y)


def test_lazy_frame_is_rejected():
    with pytest.raises(ValueError, match=r"X is a lazy frame.*collect"):
        jaxml.fit(jaxml.linear, pl.LazyFrame({"x": x}), y)


@pytest.mark.parametrize(
    "values",
    [
        np.array(["b", "", "a", " "], np.dtypes.StringDType()),
        np.array(["b", None, "a", ""], np.dtypes.StringDType(na_object=None)),
        np.array(["b", "", "a", " "]),
        np.array([b"b", b"", b"a", b" "]),
    ],
)
def test_blank_label_is_missing(values):
    assert encode_labels("y", values)[1].tolist() == [1, -1, 0, -1]


DATE_TYPES = {
    "days": lambda dates: dates,
    "nanoseconds": lambda dates: dates.astype("datetime64[ns]"),
    "date objects": lambda dates: dates.tolist(),
    "datetime objects": lambda dates: dates.astype("datetime64[us]").tolist(),
    "pandas": lambda dates: pd.Series(dates),
    "pandas with time zone": lambda dates: pd.to_datetime(dates, utc=True).tz_convert("Etc/GMT-9"),
    "pandas on arrow": lambda dates: pd.Series(dates).astype("timestamp[ms][pyarrow]"),
    "polars": pl.Series,
    "arrow": lambda dates: pa.array(dates.astype("datetime64[ns]")),
}


@pytest.mark.parametrize("make_container", DATE_TYPES.values(), ids=DATE_TYPES)
def test_dates_of_any_type_match_the_same_group(make_container):
    fits = jaxml.fit_groups(jaxml.gaussian, y, groups=make_container(DATES.repeat(3)))
    expected = [y[3:].mean(), y[:3].mean()]
    for make_other_container in DATE_TYPES.values():
        assert_allclose(fits.predict(groups=make_other_container(DATES[::-1])), expected)
    for label in (DATES[1], datetime.date(2021, 3, 2), pd.Timestamp("2021-03-02"), fits.groups[1]):
        assert_allclose(fits.member(label).params["mu"], expected[0])
    with pytest.raises(ValueError, match=r"group '2021-03-03.*not in the fit"):
        fits.predict(groups=make_container(DATES + np.timedelta64(1, "D")))


def test_dates_one_nanosecond_apart_are_different_groups():
    instants = np.array([10**18, 10**18 + 1], "datetime64[ns]")
    fits = jaxml.fit_groups(jaxml.gaussian, y, groups=instants.repeat(3))
    assert_allclose(fits.member(pd.Timestamp(instants[1])).params["mu"], y[3:].mean())
    with pytest.raises(ValueError, match="no member"):
        fits.member(10**18)


def test_numpy_input_imports_no_frame_library():
    program = (
        "import sys, numpy, jaxml;"
        "jaxml.linear.closed_form(numpy.arange(3), [1, 2.5, 2], weights=(1, 2, 3));"
        "print(sorted({'narwhals', 'pandas', 'polars', 'pyarrow', 'xarray'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize("make_container", DATE_TYPES.values(), ids=DATE_TYPES)
def test_dates_of_any_type_are_the_same_class(make_container):
    gold = DATES[[0, 1, 1]].astype("datetime64[ns]")
    assert metrics.confusion_matrix(gold, make_container(DATES[[0, 0, 1]])).tolist() == [
        [1, 0],
        [1, 1],
    ]


def test_random_effect_levels_match_dates_in_another_unit():
    days = DATES.repeat(3)
    fit = jaxml.fit(jaxml.varying(jaxml.gaussian, "mu"), y, days.astype("datetime64[ns]"))
    # In a balanced design, each group's mean shrinks by the ratio of the mean squares.
    means = y.reshape(2, 3).mean(1)
    shrinkage = y.reshape(2, 3).var(1, ddof=1).mean() / (3 * means.var())
    assert_allclose(fit.predict(DATES), means + shrinkage * (y.mean() - means), rtol=1e-6)
    assert_array_equal(fit.random["group"].index, DATES)


def test_date_as_parameter_value_is_rejected():
    with pytest.raises(ValueError, match="real number, not datetime64"):
        jaxml.fit(jaxml.gaussian, y, fixed={"mu": DATES[0]})


def test_texts_may_be_an_arrow_array():
    vocabulary = text.Vocabulary.from_texts(pa.array(["to be", "or not to be"]))
    assert vocabulary.counts(pa.chunked_array([["be be or"]])).sum() == 3
