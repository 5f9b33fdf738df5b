"""Frames with missing values, unclean labels and other inputs that formulaic would misread."""

import io
import tracemalloc
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import fit_formula, linear

ROW_COUNT = 30


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    y, x = rng.normal(size=(2, ROW_COUNT)).round(3).tolist()
    return {"y": y, "x": x, "arm": ["new", "control"] * (ROW_COUNT // 2)}


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "pyarrow"])
def create_frame(request):
    return request.param


def solve_least_squares(data, row_indices=slice(None)):
    X = np.column_stack([np.ones(ROW_COUNT), data["x"], np.array(data["arm"]) == "new"])
    return np.linalg.lstsq(X[row_indices], np.array(data["y"])[row_indices])[0]


def assert_coefficients(fit, expected):
    assert_allclose(list(fit.params.values())[:-1], expected, rtol=1e-6)


def replace_value(data, name, row_index, value):
    return data | {name: [*data[name][:row_index], value, *data[name][row_index + 1 :]]}


@pytest.mark.parametrize(
    ("name", "missing_value"),
    [("x", None), ("x", np.nan), ("y", np.nan), ("arm", None), ("arm", " ")],
)
def test_missing_value_raises_or_drops_row(data, create_frame, name, missing_value):
    frame = create_frame(replace_value(data, name, 4, missing_value))
    weights = np.arange(ROW_COUNT) % 3 + 1
    with pytest.raises(ValueError, match=rf"1 in column '{name}' \(first at row 4\)"):
        fit_formula(linear, "y ~ x + arm", frame)
    fit = fit_formula(linear, "y ~ x + arm", frame, missing="drop", weights=weights)
    row_indices = np.arange(ROW_COUNT).repeat(weights)
    assert_coefficients(fit, solve_least_squares(data, row_indices[row_indices != 4]))


def test_missing_weight_raises_or_drops_row(data):
    weights = np.where(np.arange(ROW_COUNT) == 4, np.nan, 1)
    with pytest.raises(ValueError, match=r"1 in weights \(first at row 4\)"):
        fit_formula(linear, "y ~ x + arm", data, weights=weights)
    fit = fit_formula(linear, "y ~ x + arm", data, weights=weights, missing="drop")
    assert_coefficients(fit, solve_least_squares(data, np.isfinite(weights)))


def test_transform_excludes_dropped_rows(data, create_frame):
    frame = create_frame(replace_value(data, "x", 4, None))
    fit = fit_formula(linear, "y ~ center(x) + arm", frame, missing="drop")
    complete_mask = np.arange(ROW_COUNT) != 4
    intercept, slope, arm = solve_least_squares(data, complete_mask)
    assert_coefficients(
        fit, [intercept + slope * np.mean(data["x"], where=complete_mask), slope, arm]
    )


def test_non_finite_values_raise(data, create_frame):
    with pytest.raises(ValueError, match="column 'x' has inf at row 4"):
        fit_formula(
            linear, "y ~ x", create_frame(replace_value(data, "x", 4, np.inf)), missing="drop"
        )
    with pytest.raises(ValueError, match=rf"log\(x\) .* row {np.argmax(np.array(data['x']) < 0)};"):
        fit_formula(linear, "y ~ log(x)", create_frame(data), missing="drop")


def test_predict_matches_columns_by_name_and_drops_no_rows(data, create_frame):
    fit = fit_formula(linear, "y ~ x + arm", pd.DataFrame(data))
    new_data = {"other": [None, 1], "arm": ["new", "new"], "x": [0.0, 2.0]}
    assert_allclose(
        fit.predict(create_frame(new_data)),
        [[1, 0, 1], [1, 2, 1]] @ solve_least_squares(data),
        rtol=1e-6,
    )
    with pytest.raises(ValueError, match=r"column 'x' \(first at row 1\)"):
        fit.predict(create_frame(replace_value(new_data, "x", 1, None)))
    with pytest.raises(ValueError, match="no column 'arm'"):
        fit.predict(create_frame({"x": [1.0]}))


@pytest.mark.parametrize("term", ["arm", "C(arm)"])
def test_unseen_level_raises(data, create_frame, term):
    fit = fit_formula(linear, f"y ~ x + {term}", create_frame(data))
    with pytest.raises(ValueError, match=r"arm.* has 'old' at row 1"):
        fit.predict(create_frame({"x": [0, 0], "arm": ["new", "old"]}))


def test_value_outside_explicit_levels_raises(data):
    with pytest.raises(ValueError, match="has 'control' at row 1"):
        fit_formula(linear, "y ~ C(arm, levels=['new', 'old'])", data)


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True)])
def test_labelled_response_is_encoded_as_one_column(data, create_frame, labels):
    event = np.array(data["y"]) > 0
    frame = create_frame(data | {"y": [labels[int(is_event)] for is_event in event]})
    odds = [group.mean() / (1 - group.mean()) for group in (event[1::2], event[::2])]
    fit = fit_formula(jaxml.logistic, "y ~ 0 + arm", frame)
    assert_allclose(list(fit.params.values()), np.log(odds), rtol=1e-6)
    assert tuple(fit.classes) == labels


def test_formula_cannot_read_caller_variables(data):
    secret = np.arange(ROW_COUNT)
    with pytest.raises(ValueError, match="no column 'secret'"):
        fit_formula(linear, "y ~ I(x + secret)", data, weights=secret)


@pytest.mark.parametrize(
    "read_csv",
    [
        pd.read_csv,
        lambda file: pd.read_csv(file, dtype_backend="numpy_nullable"),
        lambda file: pd.read_csv(file, dtype_backend="pyarrow"),
        pl.read_csv,
    ],
)
def test_csv_with_padding_blank_rows_and_nfd_header(data, read_csv):
    lines = [
        f"{y},{x},{' ' * (row % 3)}{arm}{' ' * (row % 5)},{1 + (arm == 'new')},{arm == 'new'}"
        for row, (y, x, arm) in enumerate(zip(*data.values(), strict=True))
    ]
    header = unicodedata.normalize("NFD", "y, dose (µg),région ,code,treated")
    frame = read_csv(io.StringIO("\n".join([header, *lines[:9], ",,,,", *lines[9:], ",,,,"])))
    for term, name in [("région", "région[T.new]"), ("C(code)", "C(code)[T.2]"), ("treated",) * 2]:
        fit = fit_formula(linear, f"y ~ `dose (µg)` + {term}", frame)
        assert fit.labels == ["Intercept", "dose (µg)", name, "sigma"]
        assert_coefficients(fit, solve_least_squares(data))
        assert "dropped" not in str(fit)


def test_row_with_value_in_unused_column_is_not_blank(data):
    frame = replace_value(replace_value(data, "x", 4, None), "y", 4, None)
    with pytest.raises(ValueError, match="1 in column 'y'"):
        fit_formula(linear, "y ~ x", frame)


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("m² (µ)", "I(`m² (µ)`)"),
        ("class", "I(`class`)"),
        ("it's", "`it's`"),
        ("a b", "Q('a b')"),
        ("µ", "I(µ)"),
        ("scale", "I(scale.add(0))"),
    ],
)
def test_special_column_names_inside_expressions(data, name, term):
    fit = fit_formula(linear, f"y ~ {term} + arm", data | {name: data["x"]})
    assert_coefficients(fit, solve_least_squares(data))


def test_whitespace_in_labels_is_normalised(data):
    frame = data | {
        "arm": ["new drug", "control", "new\xa0drug", "control", "new  drug", "control"] * 5
    }
    assert_coefficients(fit_formula(linear, "y ~ x + arm", frame), solve_least_squares(data))


@pytest.mark.parametrize(
    "number_format", ["{}", " {:,.2f}", "${:.0f}", "{:.1f}%", "{} kg", "1.234,{:.0f}"]
)
@pytest.mark.parametrize("term", ["x", "I(x * 2)"])
def test_numeric_strings_are_rejected_as_factor(data, number_format, term):
    frame = data | {
        "x": ["unknown", *(number_format.format(1000 + row) for row in range(1, ROW_COUNT))]
    }
    with pytest.raises(ValueError, match=r"x.* holds numbers as text"):
        fit_formula(linear, f"y ~ {term}", frame)


@pytest.mark.parametrize(
    "bands",
    [
        ["<25", "25-29", "30-35", ">35"],
        ["0", "1", "2 to 5", "6+"],
        ["<=$50", ">$50"],
        ["(0,25]", "(25,50]", "(50,99]"],
        [*(f"{age}-{age + 4}" for age in range(0, 100, 5)), "100+"],
    ],
)
def test_numeric_range_labels_are_a_factor(bands):
    band = bands * 2
    y = np.arange(2.0 * len(bands))
    fit = fit_formula(linear, "y ~ band", {"y": y, "band": band})
    assert_allclose(fit.predict(), y % len(bands) + len(bands) / 2)


@pytest.mark.parametrize(
    "labels", [["<0.5", "0.7", "1.2", "3.4"], [f"{2000 + year}-01" for year in range(25)]]
)
def test_detection_limit_and_year_month_are_not_ranges(labels):
    with pytest.raises(ValueError, match="holds numbers as text"):
        fit_formula(linear, "y ~ x", {"y": np.arange(2.0 * len(labels)), "x": labels * 2})


def test_numeric_string_codes_require_explicit_factor(data, create_frame):
    frame = create_frame(data | {"code": ["02", "01"] * (ROW_COUNT // 2)})
    with pytest.raises(ValueError, match=r"column 'code' .* write C\(code\)"):
        fit_formula(linear, "y ~ x + code", frame)
    assert_coefficients(fit_formula(linear, "y ~ x + C(code)", frame), solve_least_squares(data))


def test_labels_with_leading_digits_are_a_factor(data):
    frame = data | {"age": ["25-34", "18-24"] * (ROW_COUNT // 2)}
    assert_coefficients(fit_formula(linear, "y ~ x + age", frame), solve_least_squares(data))


def test_string_response_is_parsed_as_numbers(data, create_frame):
    text_data = data | {"y": list(map(str, data["y"]))}
    assert_coefficients(
        fit_formula(linear, "y ~ x + arm", create_frame(text_data)), solve_least_squares(data)
    )
    with pytest.raises(ValueError, match="column 'y' has '1,5' at row 4"):
        fit_formula(linear, "y ~ x + arm", create_frame(replace_value(text_data, "y", 4, "1,5")))


def test_dates_are_not_a_factor(data):
    frame = data | {"day": pd.to_datetime(["2020-01-02", "2020-01-01"] * (ROW_COUNT // 2))}
    with pytest.raises(ValueError, match="column 'day' holds Timestamp"):
        fit_formula(linear, "y ~ x + day", frame)
    fit = fit_formula(linear, "y ~ x + I(day.dt.day - 1)", frame)
    assert_coefficients(fit, solve_least_squares(data))


def test_na_as_text_is_a_label_only_if_the_column_is_categorical(data):
    frame = pl.DataFrame(data).with_columns(pl.col("arm").replace("control", "NA"))
    with pytest.raises(ValueError, match="column 'arm' has 'NA' at row 1"):
        fit_formula(linear, "y ~ x + arm", frame)
    fit = fit_formula(linear, "y ~ x + arm", frame.cast({"arm": pl.Categorical}))
    assert_coefficients(fit, solve_least_squares(data))


def test_reference_is_first_observed_level_in_declared_order(data):
    order = ["unused", "new", "control"]
    for frame in (
        pd.DataFrame(data).astype({"arm": pd.CategoricalDtype(order)}),
        pl.DataFrame(data).cast({"arm": pl.Enum(order)}),
    ):
        fit = fit_formula(linear, "y ~ x + arm", frame)
        assert fit.labels[2:] == ["arm[T.control]", "sigma"]
        assert_allclose(fit.params["arm[T.control]"], -solve_least_squares(data)[2], rtol=1e-6)


def test_single_level_factor_raises(data):
    with pytest.raises(ValueError, match="column 'arm' has the one level 'new'"):
        fit_formula(linear, "y ~ x + arm", data | {"arm": ["new"] * ROW_COUNT})


def test_powers_of_small_integers_do_not_overflow(data):
    age = np.arange(60, 60 + ROW_COUNT, dtype=np.int8)
    fit = fit_formula(linear, "y ~ I(age ** 12) + arm", data | {"age": age})
    intercept, slope, arm = solve_least_squares(data | {"x": (age / 60) ** 12})
    assert_coefficients(fit, [intercept, slope / 60**12, arm])


def test_index_is_ignored_and_frame_is_not_mutated(data):
    frame = pd.DataFrame(replace_value(data, "x", 4, None), index=np.arange(ROW_COUNT)[::-1] // 2)
    frame["arm"] += " "
    original = frame.copy()
    fit = fit_formula(linear, "y ~ x + C(arm)", frame, missing="drop")
    assert_coefficients(fit, solve_least_squares(data, np.arange(ROW_COUNT) != 4))
    pd.testing.assert_frame_equal(frame, original)


def test_series_with_permuted_index_raises(data):
    frame = pd.DataFrame(data)
    with pytest.raises(ValueError, match="offset have the same index in different orders"):
        fit_formula(linear, "y ~ arm", frame.sort_values("y"), offset=frame.x)


def test_duplicate_column_name_raises(data):
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        fit_formula(linear, "y ~ x", pd.DataFrame(data)[["y", "x", "x"]])


@pytest.mark.parametrize(
    ("row_count", "term", "message"),
    [
        (400_000, "C(id)", r"GB of memory: C\(id\) has 400,000 levels"),
        (400_000, "C(a):C(b)", r"C\(a\) has 1,000 levels and C\(b\) has 400 levels"),
        (2_000, "name", "too many to estimate: column 'name' has 2,000 levels"),
    ],
)
def test_oversized_design_raises_before_allocation(row_count, term, message):
    ids = np.arange(row_count)
    frame = pd.DataFrame({"y": ids % 7, "id": ids, "a": ids % 1000, "b": ids // 1000})
    frame["name"] = "person " + frame.id.astype(str)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            fit_formula(linear, f"y ~ {term}", frame)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
