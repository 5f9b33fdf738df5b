"""Each input type gives the same result as a NumPy array, or an error that names the cause."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml

x = np.arange(1.0, 7)
y = np.array([0, 0, 1, 0, 1, 1])
string_labels = np.array(["No", "Yes"])[y]


@pytest.mark.parametrize(
    ("X", "response"),
    [
        (x.tolist(), y.tolist()),
        (x.astype(np.uint8), y.astype(bool)),
        (x.astype(np.float32)[:, None], y[:, None]),
        (jnp.asarray(x), jnp.asarray(y)),
        (x, string_labels.tolist()),
        (x.astype(str), string_labels),
        (pd.DataFrame({"x": pd.array(x, "Int64")}), pd.Series(y == 1, dtype="boolean")),
        (pd.Series(x), pd.Categorical(y + 1)),
        (pd.Series(x), pd.Categorical(string_labels, ["No", "Unused", "Yes"])),
        (pl.DataFrame({"x": x}), pl.Series(string_labels).cast(pl.Categorical)),
        (pa.table({"x": x}), pa.array(string_labels)),
    ],
)
def test_every_input_type_gives_the_same_fit(X, response):
    fit = jaxml.fit(jaxml.logistic, X, response)
    assert_allclose([fit.params["intercept"], *fit.params["coef"]], [-4.24910, 1.21403], atol=1e-5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (([1, 2, np.nan, 4, 5, 6], y), {}, "X has a missing value.*row 2"),
        ((pd.DataFrame({"age": [*x[:5], -np.inf]}), y), {}, "-inf at row 5, column 'age'"),
        ((np.ma.masked_equal(x, 4), y), {}, "missing value.*row 3"),
        ((x, ["No", None, "Yes", "No", "Yes", "Yes"]), {}, "y has a missing value.*row 1"),
        ((x, ["No", "No", "Yes", "No", np.nan, "Yes"]), {}, "y has a missing value.*row 4"),
        ((pd.array([1, 2, None, 4, 5, 6]), y), {}, "missing value.*row 2"),
        ((["1", "2", "three", "4", "5", "6"], y), {}, "'three' at row 2"),
        ((x.astype("datetime64[D]"), y), {}, "real numbers"),
        (([], []), {}, "empty"),
        ((x, y[:5]), {}, "X has 6, y has 5"),
        ((x, y + 1), {}, "row 2 is outside the support.*0 or 1"),
        ((x, ["Yes"] * 6), {}, "two labels"),
        ((x, list("aabbcc")), {}, "softmax"),
        ((pd.Series(x), pd.Series(y)[::-1]), {}, "different orders"),
        ((y,), {}, r"takes the data \(X, y\)"),
        ((x, y), {"init": {"slope": 1}}, "'slope', which is no parameter"),
        ((x, y), {"fixed": {"coef": [1, 2]}}, "shape"),
        ((x, y), {"weights": [1, 1, -1, 1, 1, 1]}, "row 2; none may be negative"),
        ((x, y), {"weights": [1, 1]}, "weights has 2 rows"),
        ((x, y), {"weights": [0] * 6}, "all zero"),
        ((x, y), {"optimizer": "adam"}, "optax"),
        ((x, y), {"dtype": int}, "float32 or float64"),
    ],
)
def test_invalid_input_error_names_the_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        jaxml.fit(jaxml.logistic, *data, **options)


def test_matrix_for_scalar_response_is_rejected():
    custom_model = jaxml.Model(lambda params, y: -((y - params["mu"]) ** 2), {"mu": 0.0})
    for model in (jaxml.gaussian, custom_model):
        with pytest.raises(ValueError, match="fit_batch"):
            jaxml.fit(model, np.ones((2, 3)))


def test_out_of_range_value_error_names_the_parameter():
    with pytest.raises(ValueError, match="sigma must be positive"):
        jaxml.fit(jaxml.gaussian, x, init={"sigma": -1})
    with pytest.raises(ValueError, match="rate must be positive"):
        jaxml.poisson.loglik({"rate": -1}, [0, 0])


def test_nonfinite_initial_likelihood_error_names_the_row():
    with pytest.raises(ValueError, match=r"nan for row 3 at the start \(top = 3.5\)"):
        jaxml.fit(lambda params, x: jnp.log(params["top"] - x), x, init={"top": 3.5})


def test_column_vector_that_broadcasts_to_matrix_is_rejected():
    with pytest.raises(ValueError, match=r"shape \(6, 6\)"):
        jaxml.fit(
            lambda params, x, y: -((y - params["b"] * x) ** 2), x[:, None], y, init={"b": 0.0}
        )


def test_input_is_not_modified(binary):
    weights = np.arange(120) % 3
    originals = [array.copy() for array in (*binary, weights)]
    jaxml.fit(jaxml.logistic, *binary, weights=weights).robust()
    for array, original in zip((*binary, weights), originals, strict=True):
        assert_array_equal(array, original)


def test_integer_data_do_not_overflow_and_can_be_indices():
    cubic_model = jaxml.Model(lambda params, t: -((t**3 / 1e27 - params["m"]) ** 2), {"m": 0.0})
    assert jaxml.fit(cubic_model, [10**9, 2 * 10**9]).params["m"] == pytest.approx(4.5)
    group_mean_model = jaxml.Model(
        lambda params, group, y: -((y - params["m"][group]) ** 2), {"m": np.zeros(2)}
    )
    assert_allclose(jaxml.fit(group_mean_model, y, x).params["m"], [7 / 3, 14 / 3])


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_column_names_are_kept(binary, make_frame):
    X, y = binary
    fit = jaxml.fit(jaxml.logistic, make_frame({"age": X[:, 0], "<b>": X[:, 1]}), y)
    assert fit.labels == ["intercept", "coef[age]", "coef[<b>]"]
    assert "coef[age]" in str(fit)
    assert "<b>" not in fit._repr_html_()
    shuffled = make_frame({"note": ["a"] * 120, "<b>": X[:, 1], "age": X[:, 0]})
    assert_allclose(fit.predict(shuffled), fit.predict(X))
    with pytest.raises(ValueError, match=r"lacks the columns.*age"):
        fit.predict(make_frame({"<b>": X[:, 1], "Age": X[:, 0]}))


def test_row_censored_on_both_sides_is_rejected():
    model = jaxml.censored(jaxml.censored(jaxml.exponential), "left")
    with pytest.raises(ValueError, match=r"row 3 .* both sides"):
        model.loglik({"rate": 1}, x, x > 3, x < 5)
