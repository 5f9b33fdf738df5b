"""Indexes, masks and declared orders have the same effect at every entry point."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import gaussian, metrics

x = pd.Series(np.arange(1.0, 7))
y = pd.Series([3.1, 4.9, 7.2, 8.8, 11.1, 12.9])
labels = pd.Series([0, 0, 1, 0, 1, 1])
wide_frame = pd.DataFrame([x, y])
frame = pd.DataFrame({"x": x, "y": y, "gap": [np.nan, 1, 3, 2, 5, 4]})
NAIVE_BAYES_PARAMS = {"class_probs": [0.5, 0.5], "word_probs": [[1.0], [1.0]]}
offset_model = jaxml.regression(gaussian, offset=True)


def compute_squared_error_terms(params, x, y):
    return -((y - params["b"] * x) ** 2)


def fit_linear_formula(formula="y ~ x", data=frame, **options):
    return jaxml.fit_formula(jaxml.linear, formula, data, **options)


CALLS = {
    "function": lambda series: jaxml.fit(compute_squared_error_terms, x, series, init={"b": 0.0}),
    "function's dict": lambda series: jaxml.fit(
        lambda params, data: compute_squared_error_terms(params, **data),
        {"x": x, "y": series},
        init={"b": 0.0},
    ),
    "function's weights": lambda series: jaxml.fit(
        compute_squared_error_terms, x, y, init={"b": 0.0}, weights=series
    ),
    "third argument": lambda series: jaxml.fit(offset_model, x.set_axis(range(6, 12)), y, series),
    "closed form": lambda series: gaussian.closed_form(y, weights=series),
    "loglik": lambda series: gaussian.loglik({"mu": 0, "sigma": 1}, y, weights=series),
    "naive Bayes": lambda series: jaxml.naive_bayes().loglik(
        NAIVE_BAYES_PARAMS, x, labels, weights=series
    ),
    "solve": lambda series: jaxml.solve(gaussian, y, weights=series),
    "groups": lambda series: jaxml.fit_groups(gaussian, y.to_numpy(), groups=series, weights=x),
    "batch's rows": lambda series: jaxml.fit_batch(gaussian, wide_frame, weights=series),
    "batch's list": lambda series: jaxml.fit_batch(jaxml.linear, [x, x], [y, series]),
    "batch's members": lambda _: jaxml.fit_batch(jaxml.linear, wide_frame, wide_frame[::-1]),
    "cluster": lambda series: jaxml.fit(gaussian, y).robust(cluster=series),
    "predict": lambda series: jaxml.fit(offset_model, x, y, x).predict_interval(x, series),
    "predict's groups": lambda series: jaxml.fit_groups(jaxml.linear, x, y, groups=x > 3).predict(
        x, groups=series > 3
    ),
    "sampling weights": lambda series: jaxml.fit(gaussian, y, sampling_weights=series),
    "two clusters": lambda series: jaxml.fit(gaussian, y).robust(cluster=[x > 3, series > 2]),
    "formula's dict": lambda series: fit_linear_formula(data={"x": series, "y": y}),
    "formula's weights": lambda series: fit_linear_formula(weights=series.to_frame()),
    "formula's fitted rows": lambda series: fit_linear_formula("y ~ gap", missing="drop").robust(
        series.drop(0)
    ),
    "accuracy": lambda series: metrics.accuracy(labels, series > 3),
    "log loss": lambda series: metrics.log_loss(labels, series / 7),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_reordered_index_is_rejected(call):
    with pytest.raises(ValueError, match="same index in different orders"):
        call(x[::-1])


def test_lagged_series_pair_by_position():
    fit = jaxml.fit(compute_squared_error_terms, y[:-1], y[1:], init={"b": 0.0})
    assert_allclose(fit.params["b"], np.dot(y[:-1], y[1:]) / np.dot(y[:-1], y[:-1]))


def test_lists_of_masked_arrays_keep_masks():
    masked = np.ma.masked_equal([1, 2, -999, 4], -999)
    with pytest.warns(jaxml.FitWarning, match="missing value.*row 2"):
        fits = jaxml.fit_batch(gaussian, [masked, np.ma.array([1, 2, 3, 6])])
    assert_allclose(fits.params["mu"], [np.nan, 3])
    for rows in ([masked[:2], masked[2:]], [list(masked[:2]), list(masked[2:])]):
        with pytest.raises(ValueError, match=r"missing value.*row 1, column 0"):
            jaxml.linear.closed_form(rows, [1, 2])
    with pytest.raises(ValueError, match="no missing values"):
        metrics.roc_auc([0, 1], [masked[:2], masked[2:]])


def make_ordered_dictionary(values, levels):
    codes = pa.array(
        [None if value is None else levels.index(value) for value in values], pa.int8()
    )
    return pa.DictionaryArray.from_arrays(codes, levels, ordered=True)


@pytest.fixture(
    params=[
        lambda values, levels: pd.Series(pd.Categorical(values, levels)),
        lambda values, levels: pl.Series(values, dtype=pl.Enum(levels)),
        make_ordered_dictionary,
        lambda values, levels: pa.chunked_array([make_ordered_dictionary(values, levels)]),
        lambda *arguments: pd.Series(
            pd.arrays.ArrowExtensionArray(make_ordered_dictionary(*arguments))
        ),
    ],
    ids=["pandas", "polars", "arrow", "chunked", "pandas on arrow"],
)
def make_categorical(request):
    return request.param


def test_second_declared_level_is_the_event(make_categorical):
    response = make_categorical(["case"] + ["control"] * 3, ["control", "unused", "case"])
    assert jaxml.bernoulli.closed_form(response)["p"] == 0.25
    fit = jaxml.fit_formula(jaxml.logistic, "y ~ 1", {"y": response})
    assert fit.classes.tolist() == ["control", "case"]
    assert_allclose(fit.params["Intercept"], np.log(1 / 3))
    with pytest.raises(ValueError, match=r"missing value.*row 2"):
        jaxml.bernoulli.closed_form(make_categorical(["b", "a", None], ["b", "a"]))


def test_classes_are_in_the_declared_order(make_categorical):
    levels = ["low", "mid", "high"]
    response = make_categorical(["high"] * 3 + ["mid"] * 2 + ["low"], levels)
    proportions = np.array([1, 2, 3]) / 6
    assert_allclose(jaxml.categorical.closed_form(response)["probs"], proportions)
    assert_allclose(
        jaxml.naive_bayes().closed_form(x.to_numpy(), response)["class_probs"], proportions
    )
    fit = jaxml.fit_formula(jaxml.softmax, "y ~ 1", {"y": response})
    assert_allclose([fit.params["mid:Intercept"], fit.params["high:Intercept"]], np.log([2, 3]))
    probabilities = np.tile(proportions, (6, 1))
    assert_allclose(metrics.log_loss(response, probabilities, labels=fit.classes), -fit.loglik / 6)
    with pytest.raises(ValueError, match="declares the order"):
        metrics.log_loss(response, probabilities)


def test_one_column_frame_and_formula_levels_declare_order():
    one_column = pd.DataFrame({"y": pd.Categorical([True, False, False, False], [True, False])})
    assert jaxml.bernoulli.closed_form(one_column)["p"] == 0.75
    fit = jaxml.fit_formula(jaxml.logistic, "C(y, levels=['b', 'a']) ~ 1", {"y": list("abbb")})
    assert_allclose(fit.params["Intercept"], np.log(1 / 3))


def test_levels_of_unordered_dictionary_are_sorted():
    string_labels = ["b", "a", "a", "a"]
    for response in (
        pa.array(string_labels).dictionary_encode(),
        pl.Series(string_labels, dtype=pl.Categorical),
    ):
        assert jaxml.bernoulli.closed_form(response)["p"] == 0.25
