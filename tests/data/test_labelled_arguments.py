"""Labelled arguments are aligned by label or rejected, and never read in another order."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxml
from jaxml import metrics

y = np.array([3.1, 4.9, 7.2, 8.8, 11.1, 12.9])
frame = pd.DataFrame({"age": np.arange(1.0, 7), "dose": [0.0, 1, 0, 0, 2, 0]})
X = frame.to_numpy()
LEAST_SQUARES = np.linalg.lstsq(np.column_stack([np.ones(6), X]), y)[0]
COEF = pd.Series({"dose": -1.0, "age": 2.0})
samples = pd.DataFrame(y.reshape(2, 3), index=["west", "east"])


def compute_squared_error_terms(params, X, y):
    return -((y - X @ params["beta"]) ** 2)


@pytest.mark.parametrize(
    "means",
    [
        pd.Series({"west": 3.0, "east": 9.0}),
        pd.Series({"east": 9, "west": 3}, dtype="Int64"),
        pd.Series({"north": 0.0, "east": 9.0, "west": 3.0}),
        xr.DataArray([9.0, 3.0], {"site": ["east", "west"]}),
    ],
)
def test_fixed_values_follow_member_labels(means):
    expected = np.sqrt([np.mean((y[:3] - 3) ** 2), np.mean((y[3:] - 9) ** 2)])
    sites = samples.index.repeat(3)
    groups = jaxml.fit_groups(jaxml.gaussian, y, groups=sites, fixed={"mu": means})
    assert_allclose(groups.params["sigma"], expected[::-1])
    for data in (samples, xr.DataArray(samples)):
        batch = jaxml.fit_batch(jaxml.gaussian, data, fixed={"mu": means})
        assert_allclose(batch.params["sigma"], expected)


def test_fixed_values_follow_names_of_listed_series():
    members = [samples.loc["west"], samples.loc["east"]]
    fits = jaxml.fit_batch(jaxml.gaussian, members, fixed={"mu": pd.Series({"east": 9, "west": 3})})
    assert_allclose(fits.params["mu"], [3, 9])


def test_fixed_values_follow_dates_in_another_unit():
    dates = np.array(["2021-03-01", "2021-03-02"], "datetime64[ns]")
    means = pd.Series([9.0, 3.0], dates[::-1].astype("datetime64[s]"))
    fits = jaxml.fit_groups(jaxml.gaussian, y, groups=dates.repeat(3), fixed={"mu": means})
    assert_allclose(fits.params["mu"], [3, 9])


@pytest.mark.parametrize("means", [pd.Series([3.0, 9.0]), pl.Series([3.0, 9.0])])
def test_series_without_labels_pairs_by_position(means):
    fits = jaxml.fit_groups(jaxml.gaussian, y, groups=[1, 1, 1, 2, 2, 2], fixed={"mu": means})
    assert_allclose(fits.params["mu"], [3, 9])


@pytest.mark.parametrize(
    ("index", "message"),
    [(["west", "south"], "no value for the member label 'east'"), (["east"] * 2, "repeats")],
)
def test_other_member_labels_are_rejected(index, message):
    with pytest.raises(ValueError, match=message):
        jaxml.fit_batch(jaxml.gaussian, samples, init={"mu": pd.Series([3.0, 9.0], index)})


@pytest.mark.parametrize(
    "design", [frame, pl.DataFrame(frame), xr.DataArray(frame)], ids=["pandas", "polars", "xarray"]
)
def test_fixed_coefficients_follow_column_names(design):
    fit = jaxml.fit(jaxml.linear, design, y, fixed={"coef": COEF})
    assert_allclose(fit.params["intercept"], np.mean(y - 2 * frame.age + frame.dose))


def test_coefficients_absent_from_series_are_not_fixed():
    fit = jaxml.fit(jaxml.linear, frame, y, fixed={"coef": COEF[["dose"]]})
    assert_allclose(fit.params["coef"], [np.polyfit(frame.age, y + frame.dose, 1)[0], -1])


def test_unknown_coefficient_label_is_rejected():
    with pytest.raises(ValueError, match=r"fixed\['coef'\] has the label 'Age'.*age, dose"):
        jaxml.fit(jaxml.linear, frame, y, fixed={"coef": COEF.rename({"age": "Age"})})


@pytest.mark.parametrize(
    "options",
    [
        {"init": {"coef": COEF}},
        {"starts": {"coef": [COEF]}},
        {"starts": {"coef": pl.DataFrame({"dose": [-1.0], "age": [2.0]})}},
    ],
)
def test_starts_follow_column_names(options):
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.linear, frame, y, max_steps=0, **options)
    assert_allclose(fit.point["coef"], [2, -1])


def test_frame_of_coefficients_is_aligned_on_both_axes():
    responses = pd.DataFrame([y, y], index=["west", "east"])
    coef = pd.DataFrame({"dose": [1.0, 2.0], "age": [3.0, 4.0]}, index=["east", "west"])
    fits = jaxml.fit_batch(jaxml.linear, frame, responses, in_axes=(None, 0), fixed={"coef": coef})
    assert_allclose(fits.params["coef"], [[4, 2], [3, 1]])


def test_parameter_of_a_plain_function_follows_column_names():
    def compute_terms(params, X, y):
        return compute_squared_error_terms(params, X, y - params["shift"][0]["value"])

    init = {"beta": COEF, "shift": [{"value": 0.0}]}
    fit = jaxml.fit(compute_terms, frame, y, init=init, fixed={"beta": COEF})
    assert_allclose(fit.params["shift"][0]["value"], np.mean(y - 2 * frame.age + frame.dose))
    # If the data have no column names, the labels of `init` determine the order.
    fit = jaxml.fit(compute_terms, X, y, init=init | {"beta": COEF[::-1]}, fixed={"beta": COEF})
    assert_allclose(fit.params["beta"], [2, -1])


def test_fixed_probabilities_follow_classes():
    labels = list("abbccc")
    fit = jaxml.fit(
        jaxml.categorical, labels, fixed={"probs": pd.Series({"c": 0.5, "a": 0.2, "b": 0.3})}
    )
    assert_allclose(fit.loglik, np.log([0.2, 0.3, 0.3, 0.5, 0.5, 0.5]).sum())


@pytest.mark.parametrize("make_container", [pd.DataFrame, pl.DataFrame, pa.table, xr.DataArray])
def test_frames_in_a_batch_are_matched_by_column_name(make_container):
    permuted = make_container(frame[["dose", "age"]])
    fits = jaxml.fit_batch(jaxml.linear, [make_container(frame), permuted], [y, y])
    assert fits.labels[1:3] == ["coef[age]", "coef[dose]"]
    assert_allclose(fits.params["coef"], [LEAST_SQUARES[1:]] * 2)
    expected = [LEAST_SQUARES[0] + X @ LEAST_SQUARES[1:]] * 2
    assert_allclose(fits.predict(permuted), expected)
    assert_allclose(fits.predict([permuted, make_container(frame)]), expected)
    with pytest.raises(ValueError, match=r"X\[1\] has the columns \['age', 'mass'\]"):
        jaxml.fit_batch(
            jaxml.linear,
            [make_container(frame), make_container(frame.rename(columns={"dose": "mass"}))],
            [y, y],
        )


def test_row_labels_of_a_stacked_frame_do_not_name_coefficients():
    covariates = pd.DataFrame([X[:, 0], X[:, 1]], columns=list("uvwxyz"))
    assert jaxml.fit_batch(jaxml.linear, covariates, [y, y]).labels[1] == "coef[0]"


def test_xarray_coordinates_in_another_order_are_rejected():
    coordinates = {"site": ["west", "east"], "day": np.arange(6), "feature": ["age", "dose"]}
    designs = xr.DataArray([X, 2 * X], coordinates)
    responses = designs.sum("feature") + y
    fits = jaxml.fit_batch(jaxml.linear, designs, responses)
    expected = np.add(LEAST_SQUARES[0] + X @ LEAST_SQUARES[1:], [X.sum(1), 2 * X.sum(1)])
    assert_allclose(fits.predict(designs[..., ::-1]), expected)
    calls = [
        lambda: jaxml.fit(jaxml.linear, designs[0], responses[0, ::-1]),
        lambda: jaxml.fit(jaxml.linear, frame, y, weights=responses[0, ::-1]),
        lambda: jaxml.fit_batch(jaxml.linear, designs, responses[::-1]),
        lambda: jaxml.fit_batch(jaxml.linear, designs, responses[:, ::-1]),
        lambda: jaxml.fit_batch(jaxml.linear, designs, responses, weights=responses[::-1]),
        lambda: fits.predict(designs[::-1]),
        lambda: fits.robust(cluster=responses[::-1] > 12),
        lambda: metrics.accuracy(responses[0] > 12, responses[0, ::-1] > 12),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="in different orders"):
            call()


def test_transposed_xarray_dimensions_are_rejected():
    square = xr.DataArray(np.outer(y, y), dims=["site", "day"])
    with pytest.raises(ValueError, match="dimension 'site' on different axes"):
        jaxml.fit_batch(jaxml.linear, square, square.T)
    with pytest.raises(ValueError, match="dimension 'day' on different axes"):
        jaxml.fit(jaxml.linear, square, square[0])


@pytest.mark.parametrize("make_container", [pd.DataFrame, pl.DataFrame])
def test_probability_columns_are_matched_to_classes_by_name(make_container):
    probabilities = make_container({"yes": [0.9, 0.2, 0.6], "no": [0.1, 0.8, 0.4]})
    expected = -np.log([0.9, 0.8, 0.6]).mean()
    for gold in (["yes", "no", "yes"], pd.Categorical(["yes", "no", "yes"], ["yes", "no"])):
        assert_allclose(metrics.log_loss(gold, probabilities), expected)
        assert metrics.roc_auc(gold, probabilities) == 1


def test_labels_name_probability_columns_that_have_a_default_index():
    probabilities = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]])
    loss = metrics.log_loss([1, 0], probabilities, labels=[1, 0])
    assert_allclose(loss, -np.log([0.9, 0.8]).mean())


def test_cosine_similarity_matches_entries_by_label():
    assert_allclose(metrics.cosine_similarity(COEF, COEF[::-1]), 1)
    expected = X @ [2, -1] / np.linalg.norm(X, axis=1) / np.sqrt(5)
    assert_allclose(metrics.cosine_similarity(frame, COEF), expected)


def test_weights_indexed_by_member_are_rejected():
    with pytest.raises(ValueError, match="weights is indexed by the labels of the data sets"):
        jaxml.fit_batch(jaxml.gaussian, samples[[0, 1]], weights=pd.Series({"east": 1, "west": 2}))


def test_batch_of_one_takes_values_by_member():
    means = pd.Series({"east": 9.0, "west": 3.0})
    expected = [np.sqrt(np.mean((y[:3] - 3) ** 2))]
    batch = jaxml.fit_batch(jaxml.gaussian, samples[:1], fixed={"mu": means})
    groups = jaxml.fit_groups(jaxml.gaussian, y[:3], groups=["west"] * 3, fixed={"mu": [3]})
    assert_allclose([batch.params["sigma"], groups.params["sigma"]], [expected] * 2)


def test_formula_groups_align_fixed_values():
    data = frame.assign(y=y, site=samples.index.repeat(3))
    fixed = {"sigma": pd.Series({"west": 3.0, "east": 1.0})}
    fits = jaxml.fit_formula(jaxml.linear, "y ~ age", data, by="site", fixed=fixed)
    assert_allclose(fits.params["sigma"], [1, 3])


def test_solve_and_fit_path_align_fixed_coefficients():
    expected = np.mean(y - 2 * frame.age + frame.dose)
    solved = jaxml.solve(jaxml.linear, frame, y, fixed={"coef": COEF})
    assert_allclose(solved.params["intercept"], expected)
    path = jaxml.fit_path(jaxml.linear, frame, y, strengths=[1.0], fixed={"coef": COEF})
    assert_allclose(path.params["intercept"], [expected])
