import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml import Status


@pytest.fixture
def stacked_data(rng):
    X = rng.normal(size=(301, 120, 2))
    return X, (rng.logistic(size=(301, 120)) < X[..., 0]).astype(float)


def test_batch_matches_single_fits_and_isolates_failed_members(stacked_data):
    X, y = stacked_data
    y[7] = X[7, :, 0] > 0
    X[9, 3, 1] = np.nan
    y[11, 5] = 2
    X[13, :, 1] = X[13, :, 0]
    with pytest.warns(
        jaxml.FitWarning, match="(?s)Of 301 fits: 297 CONVERGED.*For 9: X has a missing.*row 3"
    ) as caught:
        fit = jaxml.fit_batch(jaxml.logistic, X, y)
    assert len(caught) == 1
    assert_array_equal(np.flatnonzero(fit.status != Status.CONVERGED), [7, 9, 11, 13])
    expected_statuses = (
        Status.SEPARATED,
        Status.INVALID_DATA,
        Status.INVALID_DATA,
        Status.NOT_IDENTIFIED,
    )
    assert_array_equal(fit.status[[7, 9, 11, 13]], expected_statuses)
    assert np.isnan([*fit.params["coef"][9], fit.loglik[9], *fit.predict(X[0])[9]]).all()
    for member_index in (0, 8, 300):
        reference = jaxml.fit(jaxml.logistic, X[member_index], y[member_index])
        assert_allclose(fit.params["coef"][member_index], reference.params["coef"], rtol=1e-10)
        assert_allclose(fit.cov[member_index], reference.cov, rtol=1e-6)
        assert_allclose(fit.predict(X[0])[member_index], reference.predict(X[0]))


def test_constant_member_has_boundary_status():
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_batch(jaxml.gaussian, [[1, 2, 3], [5, 5, 5]])
    assert_array_equal(fit.status, [Status.CONVERGED, Status.BOUNDARY])
    assert_allclose([fit.params["mu"], fit.params["sigma"]], [[2, 5], [np.sqrt(2 / 3), 0]])


def test_shared_design_with_per_member_weights(rng, stacked_data):
    X = stacked_data[0][0]
    y = stacked_data[1][:3]
    weights = rng.integers(3, size=(3, 120))
    fit = jaxml.fit_batch(jaxml.logistic, X, y, in_axes=(None, 0), weights=weights)
    reference = jaxml.fit(jaxml.logistic, X, y[2], weights=weights[2])
    assert_allclose(
        [*fit.params["coef"][2], fit.nobs[2]], [*reference.params["coef"], reference.nobs]
    )


def test_values_can_be_fixed_by_member():
    fit = jaxml.fit_batch(jaxml.gaussian, [[1, 2, 3], [1, 2, 3]], fixed={"mu": [2, 0]})
    assert_allclose(fit.params["sigma"] ** 2, [2 / 3, 14 / 3])


def test_mismatched_member_counts_raise(stacked_data):
    with pytest.raises(ValueError, match="number of data sets"):
        jaxml.fit_batch(jaxml.logistic, stacked_data[0], stacked_data[1][:5])


def test_shuffled_unequal_groups_match_single_fits(rng):
    sizes = {
        "huge": 40_000,
        **{f"g{group_index:02}": 60 + group_index for group_index in range(40)},
    }
    groups = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    X = rng.normal(size=(len(groups), 2))
    y = rng.logistic(size=len(X)) < X[:, 0]
    weights = rng.integers(0, 10, len(X))
    fit = jaxml.fit_groups(jaxml.logistic, X, y, groups=groups, weights=weights)
    assert fit.groups.tolist() == sorted(sizes)
    table = fit.table().set_index(["group", "parameter"])
    clusters = np.arange(len(X)) % 9
    robust = fit.robust(clusters)
    predicted = fit.predict(X, groups=groups)
    for label in ("g39", "huge"):
        group_mask = groups == label
        member_index = sorted(sizes).index(label)
        reference = jaxml.fit(
            jaxml.logistic, X[group_mask], y[group_mask], weights=weights[group_mask]
        )
        assert_allclose(table.estimate[label, "coef[1]"], reference.params["coef"][1], rtol=1e-8)
        assert_allclose(
            robust.cov[member_index], reference.robust(clusters[group_mask]).cov, rtol=1e-5
        )
        assert_allclose(predicted[group_mask], reference.predict(X[group_mask]))
        assert_allclose(fit.member(label).robust(clusters).cov, robust.cov[member_index], rtol=1e-8)
    padded_row_count = sum(partition.source_row_indices.size for partition in fit._state.partitions)
    assert padded_row_count < 1.5 * len(X)
    with pytest.raises(ValueError, match="'new' was not in the fit"):
        fit.predict(X[:1], groups=["new"])


def test_status_is_per_group():
    y = [1, 7, 3, np.nan, 4, 2]
    groups = [10, 30, 10, 20, 20, 40]
    with pytest.warns(jaxml.FitWarning, match="For 20: y has a missing value.*row 3"):
        fit = jaxml.fit_groups(jaxml.gaussian, y, groups=groups, weights=[1, 1, 1, 1, 1, 0])
    expected_statuses = Status.CONVERGED, Status.INVALID_DATA, Status.BOUNDARY, Status.INVALID_DATA
    assert_array_equal(fit.status, expected_statuses)
    assert_allclose(fit.params["mu"], [2, np.nan, 7, np.nan])
    with pytest.raises(ValueError, match="missing label at row 1"):
        jaxml.fit_groups(jaxml.gaussian, [1, 2], groups=["a", None])


SAMPLES = np.array([[1.0, 2, 6], [4, 5, 9], [0, 2, 1]])


def compute_squared_error_terms(params, data):
    return -((data["y"] - params["mu"]) ** 2)


@pytest.mark.parametrize(
    "data",
    [
        {"y": list(SAMPLES)},
        {"y": list(map(pd.Series, SAMPLES))},
        [{"y": sample} for sample in SAMPLES],
        [{"y": sample.tolist()} for sample in SAMPLES],
    ],
)
def test_list_gives_a_plain_function_one_member_for_each_entry(data):
    fits = jaxml.fit_batch(compute_squared_error_terms, data, init={"mu": 0.0})
    assert_allclose(fits.params["mu"], [3, 6, 1])


def test_shared_list_keeps_its_structure():
    def compute_terms(params, offsets, y):
        return -((y - offsets[0] - offsets[1].sum() - params["mu"]) ** 2)

    offsets = [np.ones(3), np.ones(2)]
    fits = jaxml.fit_batch(compute_terms, offsets, SAMPLES, in_axes=(None, 0), init={"mu": 0.0})
    assert_allclose(fits.params["mu"], [0, 3, -2], atol=1e-12)


@pytest.mark.parametrize("argument", ["init", "fixed"])
@pytest.mark.parametrize("starts", [None, 3])
def test_nan_start_from_missing_data_invalidates_only_its_member(argument, starts):
    samples = SAMPLES.copy()
    samples[1, 2] = np.nan
    options = {argument: {"mu": samples.mean(1)}}
    with pytest.warns(jaxml.FitWarning, match="For 1: y has a missing value.*row 2"):
        fits = jaxml.fit_batch(jaxml.gaussian, samples, starts=starts, **options)
    assert_array_equal(fits.status, [Status.CONVERGED, Status.INVALID_DATA, Status.CONVERGED])
    assert_allclose(fits.params["sigma"], samples.std(1))


@pytest.mark.parametrize("sigmas", [[1, 0, 1], [1, np.inf, 1], np.ma.masked_equal([1, 9, 1], 9)])
def test_invalid_start_invalidates_only_its_member(sigmas):
    with pytest.warns(
        jaxml.FitWarning, match="For 1: starts=, init= or fixed= gives sigma.*positive"
    ):
        fits = jaxml.fit_batch(jaxml.gaussian, SAMPLES, init={"sigma": sigmas})
    assert_allclose(fits.params["mu"], [3, np.nan, 1])


def test_start_that_is_invalid_for_every_member_raises():
    with pytest.raises(ValueError, match="sigma must be positive"):
        jaxml.fit_batch(jaxml.gaussian, SAMPLES, init={"sigma": [-1, -2, -3]})


def test_group_member_keeps_rows_of_weight_zero(rng):
    x = rng.normal(size=12)
    y = x + rng.normal(size=12)
    groups = np.arange(12) % 2
    weights = np.array([1, 0, 2, 1, 0, 3, 1, 0, 1, 1, 2, 1])
    y[7] = np.nan
    fits = jaxml.fit_groups(jaxml.linear, x, y, groups=groups, weights=weights)
    used_mask = (groups == 1) & (weights > 0)
    line_coefficients = np.polyfit(x[used_mask], y[used_mask], 1, w=np.sqrt(weights[used_mask]))
    member = fits.member(1)
    assert_allclose(member.predict(), np.polyval(line_coefficients, x[1::2]))
    assert member.nobs == 6
    clusters = np.arange(12) // 4
    reference = jaxml.fit(jaxml.linear, x[1::2], y[1::2], weights=weights[1::2])
    assert_allclose(member.robust(clusters).cov, reference.robust(clusters[1::2]).cov, atol=1e-10)
