"""`Model.closed_form` on batches."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxml
from jaxml.models import closed_form

SHAPE = 5, 12

DATA_GENERATORS = {
    jaxml.gaussian: lambda rng: [1e9 + rng.normal(size=SHAPE)],
    jaxml.lognormal: lambda rng: [rng.lognormal(size=SHAPE)],
    jaxml.laplace: lambda rng: [rng.normal(size=SHAPE)],
    jaxml.exponential: lambda rng: [rng.exponential(size=SHAPE) * np.arange(5)[:, None]],
    jaxml.poisson: lambda rng: [rng.poisson(2, SHAPE)],
    jaxml.bernoulli: lambda rng: [rng.integers(2, size=SHAPE)],
    jaxml.binomial: lambda rng: [rng.integers(4, size=SHAPE), rng.integers(4, 9, SHAPE)],
    jaxml.categorical: lambda rng: [rng.permuted(np.resize([0, 1, 2], SHAPE), axis=1)],
    jaxml.multivariate_gaussian: lambda rng: [rng.normal(size=(*SHAPE, 2))],
    jaxml.linear: lambda rng: [rng.normal(size=(*SHAPE, 2)), rng.normal(size=SHAPE)],
    jaxml.naive_bayes(): lambda rng: [rng.poisson(2, (*SHAPE, 3)), np.resize([0, 1], SHAPE)],
}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("model", DATA_GENERATORS, ids=lambda model: model.name)
def test_batch_matches_loop(rng, model, is_weighted):
    data = [array.astype(float) for array in DATA_GENERATORS[model](rng)]
    data[0][3, 0] = np.nan
    weights = np.ones(SHAPE)
    if is_weighted:
        weights[:3] = rng.integers(3, size=(3, SHAPE[1]))
        weights[4] = 0.1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(closed_form, "_CHUNK_ELEMENT_COUNT", 6 * SHAPE[1])
        actual = model.closed_form(*data, weights=weights if is_weighted else None, in_axes=0)
    for index in (0, 1, 2, 4):
        expected = model.closed_form(*(array[index] for array in data), weights=weights[index])
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert_allclose(actual[name][index], value, 1e-12)
            assert np.isnan(actual[name][3]).all()


def test_shared_design_matches_least_squares(rng):
    X = rng.normal(size=(12, 2))
    y = rng.normal(size=SHAPE)
    actual = jaxml.linear.closed_form(X, y, in_axes=(None, 0))
    coefficients, squared_errors, *_ = np.linalg.lstsq(np.column_stack([np.ones(12), X]), y.T)
    assert_allclose(np.column_stack([actual["intercept"], actual["coef"]]), coefficients.T)
    assert_allclose(actual["sigma"], np.sqrt(squared_errors / 12))


def test_design_without_columns_gives_the_mean(rng):
    y = rng.normal(size=SHAPE)
    actual = jaxml.linear.closed_form(np.zeros((12, 0)), y, in_axes=(None, 0))
    assert_allclose(actual["intercept"], y.mean(1))


def test_members_without_solution_or_outside_support_are_nan(rng):
    X = rng.normal(size=(2, 12, 2))
    X[0, :, 1] = 3 * X[0, :, 0]
    estimates = jaxml.linear.closed_form(X, rng.normal(size=(2, 12)), in_axes=0)
    assert_array_equal(np.isnan(estimates["sigma"]), [True, False])
    successes = [[0, 0], [3, 0], [1, 0]]
    estimates = jaxml.binomial.closed_form(successes, [[0, 0], [2, 2], [2, 2]], in_axes=0)
    assert_array_equal(estimates["p"], [np.nan, np.nan, 0.25])
    estimates = jaxml.multivariate_gaussian.closed_form(np.full((2, 4, 3), np.nan), in_axes=0)
    assert_array_equal(estimates["cov"], np.full((2, 3, 3), np.nan))


def test_invalid_weights_affect_one_member_and_zero_weights_hide_rows():
    weights = [[1, 1, 0], [0, 0, 0], [-1, 2, 0], [1, 1, 1], [3, 1, 0]]
    actual = jaxml.poisson.closed_form([2, 6, np.nan], weights=weights, in_axes=(None,))
    assert_array_equal(actual["rate"], [4, np.nan, np.nan, np.nan, 3])


def test_absent_class_has_probability_zero():
    y = np.array([["a", "a", "b", "b"], ["a", "c", "c", "c"]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(closed_form, "_CHUNK_ELEMENT_COUNT", 1)
        actual = jaxml.categorical.closed_form(y, in_axes=0)
    assert_array_equal(actual["probs"], [[0.5, 0.5, 0], [0.25, 0, 0.75]])


def test_user_estimator_is_called_for_each_member():
    def estimate_params(weights, y):
        if y[0] < 0:
            raise ValueError("y[0] is negative")
        return {"location": {"centre": weights @ y / weights.sum()}}

    model = jaxml.Model(
        lambda params, y: -((y - params["location"]["centre"]) ** 2),
        {"location": {"centre": 0.0}},
        estimator=estimate_params,
    )
    actual = model.closed_form([[1, 3], [-1, 3]], in_axes=0)
    assert_array_equal(actual["location"]["centre"], [2, np.nan])
    with pytest.raises(ValueError, match="is negative"):
        model.closed_form([[-1, 3], [-1, 3]], in_axes=0)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.ones((5, 12, 1)), {"in_axes": 1}, "in_axes must be 0 or None"),
        (np.ones((4, 12, 1)), {"in_axes": 0}, r"one number of data sets, not \[4, 5\]"),
        (np.ones((5, 12, 1)), {"in_axes": 0, "weights": np.ones((5, 3))}, "weights must have"),
        (sparse.csr_array(np.ones((12, 1))), {"in_axes": (None, 0)}, "needs dense data"),
    ],
)
def test_invalid_batch_raises(X, options, message):
    with pytest.raises(ValueError, match=message):
        jaxml.linear.closed_form(X, np.ones(SHAPE), **options)


def test_weights_in_another_member_order_raise():
    y = pd.DataFrame(np.ones(SHAPE), index=list("abcde"))
    with pytest.raises(ValueError, match="order"):
        jaxml.gaussian.closed_form(y, weights=y[::-1], in_axes=0)
