"""Tests on batches and groups, against a loop of single fits."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxml
from jaxml import Status
from jaxml.inference import member_chunks
from jaxml.results.fit import Fit

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

NULL = {"coef": [None, 0]}
MEMBER_COUNT = 10
ROW_COUNT = 30


@pytest.fixture(autouse=True)
def use_small_chunks():
    """The constant is read only on the host, so the disk cache can stay on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(member_chunks, "_CHUNK_ELEMENT_COUNT", 600)
        yield


@pytest.fixture(scope="module")
def data():
    """Members 1 to 5 are separated, aliased, invalid, separated and aliased, and constant."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(MEMBER_COUNT, ROW_COUNT, 2))
    y = 1.0 * (rng.logistic(size=X.shape[:2]) < X @ [0.8, 0.5])
    y[1] = X[1, :, 1] > 0
    X[2, :, 1] = 2 * X[2, :, 0]
    X[3, 0, 1] = np.nan
    y[4] = X[4, :, 0] > 0
    X[4, :, 1] = 1 - X[4, :, 0]
    y[5] = 0
    return X, y


def fit_loop(model, members, **options):
    """Return a single fit of each member, or None for invalid data."""
    return [
        jaxml.fit(model, *columns, **options)
        if len(columns[0]) and np.isfinite(columns[0]).all()
        else None
        for columns in members
    ]


@pytest.fixture(scope="module")
def batches(data):
    return [jaxml.fit_batch(jaxml.logistic, *data, fixed=fixed) for fixed in (NULL, None)]


@pytest.fixture(scope="module")
def loops(data):
    return [
        fit_loop(jaxml.logistic, zip(*data, strict=True), fixed=fixed) for fixed in (NULL, None)
    ]


def assert_equals_loop(actual, run_test, *loops):
    """A member must be NaN exactly if its single test raises or is NaN."""
    expected = np.full((len(loops[0]), 3), np.nan)
    for index, fits in enumerate(zip(*loops, strict=True)):
        try:
            if all(fit is not None for fit in fits):
                expected[index] = run_test(*fits)
        except ValueError:
            continue
    defined_mask = ~np.isnan(expected[:, 0])
    assert defined_mask.any()
    assert_allclose(actual.statistic, expected[:, 0], atol=1e-6)
    assert_allclose(actual.pvalue, expected[:, 2], atol=1e-4)
    assert_array_equal(actual.table().df[defined_mask], expected[defined_mask, 1])


def test_parameter_count_is_rank_of_design(data, batches):
    valid_mask = batches[1].status != Status.INVALID_DATA
    ranks = [np.linalg.matrix_rank(np.c_[np.ones(ROW_COUNT), X]) for X in data[0][valid_mask]]
    assert_array_equal(batches[1].n_params[valid_mask], ranks)
    assert list(batches[1].status[1:6]) == [2, 3, 5, 2, 2]


def test_lr_test_equals_loop(batches, loops):
    test = jaxml.lr_test(*batches)
    assert_equals_loop(test, jaxml.lr_test, *loops)
    assert list(np.flatnonzero(np.isnan(test.pvalue))) == [2, 3, 4]


@pytest.mark.parametrize("cluster_count", [None, 0, 2, 10])
def test_score_and_wald_tests_equal_loop(batches, loops, cluster_count):
    def set_errors(fit):
        if fit is None or cluster_count is None:
            return fit
        return fit.robust(np.arange(ROW_COUNT) % cluster_count if cluster_count else None)

    restricted, full = map(set_errors, batches)
    assert_equals_loop(
        jaxml.score_test(restricted), jaxml.score_test, list(map(set_errors, loops[0]))
    )
    nulls = ["coef[1]", lambda params: params["coef"].sum()]
    for null in nulls if cluster_count == 2 else [*nulls, "coef"]:
        assert_equals_loop(
            jaxml.wald_test(full, null),
            lambda fit, null=null: jaxml.wald_test(fit, null),
            list(map(set_errors, loops[1])),
        )


def test_wald_test_is_nan_for_member_with_too_few_clusters(data):
    fits = jaxml.fit_batch(jaxml.logistic, data[0][6:], data[1][6:])
    clusters = np.arange(ROW_COUNT) % np.array([[2], [9], [9], [9]])
    with pytest.warns(jaxml.FitWarning, match="NaN for 1 of 4 members: .* singular"):
        test = jaxml.wald_test(fits.robust(clusters), "coef")
    assert list(np.isnan(test.pvalue)) == [True, False, False, False]
    with pytest.raises(ValueError, match="singular"):
        jaxml.wald_test(fits.robust(clusters[0]), "coef")


def test_wald_test_needs_no_data(batches):
    full = batches[1]
    without_data = dataclasses.replace(full, _state=full._state.drop_data())
    expected = jaxml.wald_test(full, "coef").statistic
    assert_array_equal(jaxml.wald_test(without_data, "coef").statistic, expected)
    with pytest.raises(ValueError, match="needs the fitted rows"):
        jaxml.lr_test(batches[0], without_data)


@pytest.mark.parametrize("is_robust", [False, True])
def test_term_tests_equal_loop(batches, loops, is_robust):
    table = jaxml.term_tests(batches[1].robust() if is_robust else batches[1])
    assert table.index.names == ["member", "term"]
    assert table.loc[3].pvalue.isna().all()
    for index, fit in enumerate(loops[1]):
        if fit is not None:
            expected = jaxml.term_tests(fit.robust() if is_robust else fit)
            pd.testing.assert_frame_equal(table.loc[index], expected, atol=1e-4)


def test_aic_table_equals_loop(batches, loops):
    table = jaxml.aic_table(dict(zip(["null", "full"], batches, strict=True)))
    assert table.index.names == ["member", "model"]
    assert table.loc[3].weight.isna().all()
    for index, (restricted, full) in enumerate(zip(*loops, strict=True)):
        if full is not None:
            expected = jaxml.aic_table({"null": restricted, "full": full}).rename_axis("model")
            assert table.loc[index].aic.is_monotonic_increasing
            pd.testing.assert_frame_equal(table.loc[index], expected, atol=1e-6, check_like=True)


def test_groups_in_several_partitions_equal_loop(rng):
    """Group "c" has only rows of weight 0, and the Poisson groups reach the boundary of `size`."""
    sizes = [25, 50_000, 4, 25, 20, 28, 17]
    labels = np.repeat(list("abcdefg"), sizes)
    X = rng.normal(size=(len(labels), 2))
    y = rng.poisson(4 * np.where(labels < "f", rng.gamma(2, 0.5, len(labels)), 1))
    weights = rng.integers(0, 3, len(labels)) * (labels != "c")
    model = jaxml.regression(jaxml.negative_binomial)
    poisson = jaxml.regression(jaxml.poisson)
    members = [
        [np.repeat(column, weights * (labels == label), 0) for column in (X, y)]
        for label in "abcdefg"
    ]
    restricted, full, simple = (
        jaxml.fit_groups(family, X, y, groups=labels, weights=weights, fixed=fixed)
        for family, fixed in [(model, NULL), (model, None), (poisson, NULL)]
    )
    assert len(full._state.partitions) > 1
    assert Status.BOUNDARY in full.status
    restricted_loop = fit_loop(model, members, fixed=NULL)
    full_loop = fit_loop(model, members)
    test = jaxml.lr_test(simple, full)
    assert_equals_loop(test, jaxml.lr_test, fit_loop(poisson, members, fixed=NULL), full_loop)
    assert_equals_loop(jaxml.score_test(restricted), jaxml.score_test, restricted_loop)
    assert list(test.adjust_pvalues("holm").table().index) == list("abcdefg")
    table = jaxml.term_tests(full)
    for label in "abg":
        expected = jaxml.term_tests(full_loop["abcdefg".index(label)])
        pd.testing.assert_frame_equal(table.loc[label], expected, atol=1e-5)


def test_batch_is_compared_with_padded_groups(data, batches):
    X, y = data
    groups = np.repeat(list("abcdefghij"), ROW_COUNT)
    grouped = jaxml.fit_groups(jaxml.logistic, np.concatenate(X), y.ravel(), groups=groups)
    test = jaxml.lr_test(batches[0], grouped)
    assert_allclose(test.statistic, jaxml.lr_test(*batches).statistic, atol=1e-6)
    assert_array_equal(test.groups, grouped.groups)


def test_rows_of_weight_zero_are_ignored(data):
    X, y = (array[6:].copy() for array in data)
    weights = 1.0 * (np.arange(ROW_COUNT) >= np.arange(4)[:, None])
    X[weights == 0] = np.nan
    y[weights == 0] = np.nan
    restricted = jaxml.fit_batch(jaxml.logistic, X[..., :1], y, weights=weights)
    full = jaxml.fit_batch(jaxml.logistic, X, y, weights=weights)
    assert_allclose(
        jaxml.lr_test(restricted, full).statistic, 2 * (full.loglik - restricted.loglik)
    )


def test_other_members_or_data_are_rejected(data, batches, loops):
    X, y = data
    other_y = y.copy()
    other_y[8, 5] = 1 - y[8, 5]
    weights = np.ones(y.shape)
    weights[7, :2] = 0, 2
    labelled = dataclasses.replace(batches[0], groups=np.arange(MEMBER_COUNT))
    for full, message in [
        (loops[1][0], "batch cannot be compared with a single fit"),
        (jaxml.fit_batch(jaxml.logistic, X[6:], y[6:]), "they have 10 and 4"),
        (dataclasses.replace(batches[1], groups=np.arange(MEMBER_COUNT)[::-1]), "labels"),
        (jaxml.fit_batch(jaxml.logistic, X, other_y), "in member 8 .* the response"),
        (jaxml.fit_batch(jaxml.logistic, X, y, weights=weights), "in member 7 .* the weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxml.lr_test(labelled, full)
        with pytest.raises(ValueError, match=message):
            jaxml.aic_table([labelled, full])
    with pytest.raises(ValueError, match="restricted fit comes first"):
        jaxml.lr_test(*batches[::-1])


def test_nesting_is_checked_in_every_member(rng, data):
    X, y = (array[6:] for array in data)
    full = jaxml.fit_batch(jaxml.logistic, X, y)
    column = X @ rng.normal(size=(4, 2, 1))
    column[2] = rng.normal(size=(ROW_COUNT, 1))
    restricted = jaxml.fit_batch(jaxml.logistic, column, y)
    with pytest.warns(jaxml.FitWarning, match="NaN for 1 of 4 members: the fits are not nested"):
        test = jaxml.lr_test(restricted, full)
    assert_allclose(test.statistic, (full.loglik - restricted.loglik) * [2, 2, np.nan, 2])
    with pytest.raises(ValueError, match="not nested"):
        jaxml.lr_test(jaxml.fit_batch(jaxml.logistic, column**2, y), full)


def test_nesting_of_links_depends_on_covariate_patterns(data):
    """Probit nests in logistic only if the latter is saturated, as with a binary column."""
    X, y = (array[6:].copy() for array in data)
    X[:2, :, 0] = X[:2, :, 0] > 0
    restricted = jaxml.fit_batch(jaxml.probit, X, y, fixed=NULL)
    test = jaxml.lr_test(restricted, jaxml.fit_batch(jaxml.logistic, X, y))
    assert list(np.isnan(test.pvalue)) == [False, False, True, True]


def test_null_values_may_differ_between_members(rng):
    y = rng.normal(size=(5, 20))
    means = np.linspace(-1, 1, 5)
    restricted = jaxml.fit_batch(jaxml.gaussian, y, fixed={"mu": means, "sigma": 1.0})
    full = jaxml.fit_batch(jaxml.gaussian, y, fixed={"sigma": 1.0})
    expected = 20 * (y.mean(1) - means) ** 2
    assert_allclose(jaxml.lr_test(restricted, full).pvalue, stats.chi2.sf(expected, 1))


def test_user_model_with_unidentified_null_is_rejected(rng):
    def compute_log_prob(params, x, y):
        peak = params["height"] * jnp.exp(-((x - params["centre"]) ** 2))
        return -((y - params["base"] - peak) ** 2) / 2

    model = jaxml.Model(compute_log_prob, {"base": 0.0, "height": 3.0, "centre": 0.1})
    x = np.linspace(-3, 3, ROW_COUNT)
    y = 4 * np.exp(-(x**2)) + rng.normal(size=(3, ROW_COUNT))

    def fit_model(**fixed):
        return jaxml.fit_batch(model, x, y, in_axes=(None, 0), fixed=fixed)

    full = fit_model()
    with pytest.raises(ValueError, match="centre has no effect"):
        jaxml.lr_test(fit_model(height=0.0), full)
    test = jaxml.lr_test(fit_model(height=np.array([1.0, 0.0, 2.0])), full)
    assert list(np.isnan(test.pvalue)) == [False, True, False]


def test_prior_is_part_of_likelihood_ratio(rng):
    y = rng.normal(size=(5, 20))

    def fit_model(precision, **fixed):
        return jaxml.fit_batch(
            jaxml.gaussian,
            y,
            fixed={"sigma": 1.0} | fixed,
            prior=lambda params: -precision * params["mu"] ** 2 / 2,
        )

    full = fit_model(3.0)
    assert_allclose(jaxml.lr_test(fit_model(3.0, mu=0.0), full).statistic, y.sum(1) ** 2 / 23)
    with pytest.raises(ValueError, match="same prior"):
        jaxml.lr_test(fit_model(4.0, mu=0.0), full)


def test_firth_gives_penalised_likelihood_ratio(data):
    X, y = (array[:2] for array in data)

    def minimise_loss(columns, response, coef_count):
        design = np.c_[np.ones(ROW_COUNT), columns]

        def compute_loss(coef):
            eta = design[:, :coef_count] @ coef
            information = design.T * special.expit(eta) * special.expit(-eta) @ design
            loss = np.sum(np.logaddexp(0, eta) - response * eta)
            return loss - np.linalg.slogdet(information)[1] / 2

        return optimize.minimize(compute_loss, np.zeros(coef_count)).fun

    def fit_firth(design, **options):
        return jaxml.fit_batch(jaxml.logistic, design, y, penalty=jaxml.firth(), **options)

    expected = [
        2 * (minimise_loss(*member, 2) - minimise_loss(*member, 3))
        for member in zip(X, y, strict=True)
    ]
    restricted = fit_firth(X, fixed=NULL)
    full = fit_firth(X)
    assert_allclose(jaxml.lr_test(restricted, full).statistic, expected, atol=1e-6)
    single_test = jaxml.lr_test(restricted.member(1), full.member(1))
    assert_allclose(single_test.statistic, expected[1], atol=1e-6)
    for other in fit_firth(X[..., :1]), fit_firth(X * [1, 2], fixed=NULL):
        with pytest.raises(ValueError, match="full design"):
            jaxml.lr_test(other, full)
    with pytest.raises(ValueError, match="give both fits"):
        jaxml.lr_test(jaxml.fit_batch(jaxml.logistic, X, y, fixed=NULL), full)
    with pytest.raises(ValueError, match="penalised"):
        jaxml.aic_table([restricted, full])


def test_integrated_coefficients_are_not_compared(batches):
    class IntegratedFit(Fit):
        _integrates_coefficients = True

    restricted, full = (IntegratedFit(fit._state, fit._encoder, True) for fit in batches)
    with pytest.raises(ValueError, match="only with another REML fit"):
        jaxml.lr_test(batches[0], full)
    with pytest.raises(ValueError, match="same fixed effects"):
        jaxml.lr_test(restricted, full)
    with pytest.raises(ValueError, match="reml=True"):
        jaxml.score_test(restricted)
    expected = jaxml.wald_test(full, "coef[1]").statistic
    assert_allclose(jaxml.term_tests(full).statistic.xs("coef[1]", level="term"), expected)
