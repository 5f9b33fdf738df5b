"""Conversion from each frame library preserves identifiers and dates, with or without nulls."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from jaxml import fit_formula, linear

GROUP_COUNT = 6
CODES = np.arange(60) % GROUP_COUNT

# Each value is the first identifier and a function that converts a dict of lists to a frame.
ID_FRAMES = {
    "dict": (2**60, dict),
    "masked": (2**60, lambda data: data | {"id": mask_nulls(data["id"])}),
    "nullable": (2**60, lambda data: pd.DataFrame(data | {"id": pd.array(data["id"], "Int64")})),
    "object": (-(2**60), lambda data: pd.DataFrame(data, dtype=object)),
    "pandas_arrow": (2**60, lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)),
    "polars": (2**60, pl.DataFrame),
    "uint64": (2**63 - 3, lambda data: pl.DataFrame(data, schema_overrides={"id": pl.UInt64})),
    "int128": (2**100, lambda data: pl.DataFrame(data, schema_overrides={"id": pl.Int128})),
    "pyarrow": (2**60, pa.table),
    "dictionary": (
        2**60,
        lambda data: pa.table(data | {"id": pa.array(data["id"]).dictionary_encode()}),
    ),
    "decimal": (
        2**60,
        lambda data: pa.table(data | {"id": [id_ and Decimal(id_) for id_ in data["id"]]}),
    ),
}


def mask_nulls(values):
    return np.ma.masked_equal([value or 0 for value in values], 0)


@pytest.fixture
def y(rng):
    return rng.normal(3.0 * CODES)


def compute_group_means(y):
    return y.reshape(-1, GROUP_COUNT).mean(0)


def create_id_frame(kind, y):
    first_id, convert = ID_FRAMES[kind]
    ids = [first_id + code for code in CODES.tolist()]
    return convert({"y": [*y.tolist(), 0.0], "id": [*ids, None]}), ids


@pytest.mark.parametrize("kind", ID_FRAMES)
def test_large_identifiers_stay_distinct_with_nulls(y, kind):
    frame, ids = create_id_frame(kind, y)
    means = compute_group_means(y)
    new_rows = {"id": ids[:GROUP_COUNT]}

    grouped_fit = fit_formula(linear, "y ~ 1", frame, by="id", missing="drop")
    assert grouped_fit.groups.tolist() == ids[:GROUP_COUNT]
    assert_allclose(grouped_fit.predict(new_rows), means, rtol=1e-6)

    factor_fit = fit_formula(linear, "y ~ 0 + C(id)", frame, missing="drop")
    assert_allclose(
        [factor_fit.params[f"C(id)[{id_}]"] for id_ in new_rows["id"]], means, rtol=1e-6
    )
    assert_allclose(factor_fit.predict(new_rows), means, rtol=1e-6)

    indicator_fit = fit_formula(linear, f"y ~ I(id == {ids[1]})", frame, missing="drop")
    assert_allclose(indicator_fit.predict(new_rows)[1], means[1], rtol=1e-6)

    pooled_fit = fit_formula(linear, "y ~ 1", frame, weights=[1] * len(y) + [None], missing="drop")
    expected_se = means.std(ddof=1) / np.sqrt(GROUP_COUNT)
    assert_allclose(pooled_fit.robust("id").se["Intercept"], expected_se, rtol=1e-6)


def test_large_identifiers_group_random_effects(y):
    frame, ids = create_id_frame("polars", y)
    fit = fit_formula(linear, "y ~ (1 | id)", frame, missing="drop")
    assert fit.random["id"].index.tolist() == ids[:GROUP_COUNT]
    assert_allclose(
        fit.params["sigma"] ** 2, y.reshape(-1, GROUP_COUNT).var(0, ddof=1).mean(), 1e-5
    )
    assert_allclose(fit.predict(frame[:GROUP_COUNT]), fit.predict()[:GROUP_COUNT])


def test_product_of_large_integers_does_not_overflow(y):
    x = 2**55 * (CODES + 1)
    fit = fit_formula(linear, "y ~ I(x * x / 2**110)", {"x": x, "y": y})
    assert_allclose(list(fit.params.values())[1::-1], np.polyfit((CODES + 1) ** 2, y, 1), 1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        pa.table,
        lambda data: pl.from_arrow(pa.table(data)),
        lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
        pa.record_batch,
    ],
)
def test_timestamps_keep_their_time_zone(y, convert):
    times = [datetime.datetime(2020, 1, 1, code, tzinfo=datetime.UTC) for code in CODES.tolist()]
    time = pa.array([*times, None], pa.timestamp("us", "Asia/Tokyo"))
    frame = convert({"y": [*y, 0.0], "time": time})
    fit = fit_formula(linear, "y ~ I(time.dt.hour)", frame, missing="drop")
    assert_allclose(list(fit.params.values())[1::-1], np.polyfit(CODES + 9, y, 1), rtol=1e-6)
    factor_fit = fit_formula(linear, "y ~ 0 + C(time)", frame, missing="drop")
    assert_allclose(factor_fit.predict({"time": times[:GROUP_COUNT]}), compute_group_means(y), 1e-6)
    with pytest.raises(ValueError, match="column 'time' holds Timestamp"):
        fit_formula(linear, "y ~ time", frame, missing="drop")


@pytest.mark.parametrize("name", ["num_rows", "column_names", "to_pandas"])
def test_pandas_column_named_like_an_attribute(y, name):
    fit = fit_formula(linear, f"y ~ {name}", pd.DataFrame({"y": y, name: CODES}))
    assert_allclose(fit.params[name], np.polyfit(CODES, y, 1)[0], rtol=1e-6)


def test_sparse_pandas_column(y):
    frame = pd.DataFrame({"y": y, "x": pd.arrays.SparseArray(CODES * 1.0, fill_value=0)})
    assert_allclose(fit_formula(linear, "y ~ x", frame).params["x"], np.polyfit(CODES, y, 1)[0])


def test_arrow_date_levels_have_no_time_of_day(y):
    days = [datetime.date(2020, 1, 1 + code) for code in CODES.tolist()]
    fit = fit_formula(linear, "y ~ 0 + C(day)", pa.table({"y": y, "day": days}))
    assert_allclose(fit.params["C(day)[2020-01-02]"], compute_group_means(y)[1], rtol=1e-6)


def test_lazy_frame_raises(y):
    with pytest.raises(ValueError, match=r"lazy \(LazyFrame\).*\.collect\(\)"):
        fit_formula(linear, "y ~ 1", pl.LazyFrame({"y": y}))


def test_nested_column_raises_only_when_used(y):
    nested = {"tags": [["a", "b"]] * len(y) + [None], "point": [{"a": 1, "b": 2}] * len(y) + [None]}
    frame = pl.DataFrame({"y": [*y, None], **nested})
    assert_allclose(fit_formula(linear, "y ~ 1", frame).params["Intercept"], y.mean())
    for name in nested:
        with pytest.raises(ValueError, match=f"column '{name}' must"):
            fit_formula(linear, f"y ~ {name}", frame)
