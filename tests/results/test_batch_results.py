"""Predictions, residuals and effects of batches and groups, against a loop of single fits."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import jaxml
from jaxml import Status
from jaxml.inference import member_rows, row_derivatives

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

RESIDUAL_KINDS = "quantile", "response", "pearson", "deviance"
ROW_COUNT = 40
INVALID_INDEX = 0

ROW_RESULTS = {
    "mean": lambda fit: fit.predict(),
    "link": lambda fit: fit.predict(kind="link"),
    "interval": lambda fit: np.stack(fit.predict_interval(level=0.9), axis=-1),
    **{kind: lambda fit, kind=kind: fit.residuals(kind, seed=3) for kind in RESIDUAL_KINDS},
}


def tabulate_effects(fit, **options):
    """Return, for each key, the estimate, its standard error and its limits on the last axis."""
    effects = fit.effects(**options)
    columns = effects.estimate, effects.se, *effects.confint()
    return {key: np.stack([column[key] for column in columns], -1) for key in effects.estimate}


def assert_effects_match(fits, single_fits, **options):
    actual = tabulate_effects(fits, **options)
    for index, fit in single_fits.items():
        for key, expected in tabulate_effects(fit, **options).items():
            assert_allclose(actual[key][index], expected, 1e-5, 1e-8, err_msg=f"{key}, {index}")
    return actual


@pytest.fixture(params=[1 << 16, 2 * ROW_COUNT], ids=["one chunk", "small chunks"])
def chunk_row_count(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(member_rows, "_MAX_CHUNK_ROW_COUNT", request.param)
        yield request.param


@pytest.fixture(scope="module")
def logistic_batch():
    """A batch with invalid, separated, aliased, rescaled and weighted members, and single fits."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9, ROW_COUNT, 2))
    y = 1.0 * (rng.logistic(size=(9, ROW_COUNT)) < X[..., 0])
    weights = np.ones(y.shape)
    X[INVALID_INDEX, 3, 0] = np.nan
    y[2] = X[2, :, 0] > 0
    X[3, :, 1] = y[3] * (np.arange(ROW_COUNT) < 12)
    X[4, :, 1] = 2 * X[4, :, 0]
    X[5] *= 1e-7
    y[6] = 0
    weights[7] = rng.integers(3, size=ROW_COUNT)
    fits = jaxml.fit_batch(jaxml.logistic, X, y, weights=weights)
    assert set(fits.status) == set(Status) - {Status.BOUNDARY, Status.NOT_CONVERGED}
    return fits, {
        index: jaxml.fit(jaxml.logistic, X[index], y[index], weights=weights[index])
        for index in range(1, 9)
    }


@pytest.mark.usefixtures("chunk_row_count")
@pytest.mark.parametrize("name", ROW_RESULTS)
def test_row_results_of_batch_match_loop(logistic_batch, name):
    fits, single_fits = logistic_batch
    actual = ROW_RESULTS[name](fits)
    assert actual.shape[:2] == (9, ROW_COUNT)
    assert np.isnan(actual[INVALID_INDEX]).all()
    for index, fit in single_fits.items():
        assert_allclose(actual[index], ROW_RESULTS[name](fits.member(index)), 1e-9, 1e-12)
        # A separated row's residual is as far from its limit of 0 as the solver left it.
        if fit.status != Status.SEPARATED or name != "quantile":
            tolerance = 1e-4 if fit.status == Status.SEPARATED else 1e-7
            assert_allclose(actual[index], ROW_RESULTS[name](fit), 1e-6, tolerance)


@pytest.mark.usefixtures("chunk_row_count")
@pytest.mark.parametrize("at", [None, {"X[1]": 0.0}])
def test_effects_of_batch_match_loop(logistic_batch, at):
    actual = assert_effects_match(*logistic_batch, at=at)
    assert np.isnan(actual["X[0]"][INVALID_INDEX]).all()


def test_profile_limits_of_batch_effects_match_loop(rng):
    X = rng.normal(size=(2, ROW_COUNT, 2))
    y = rng.logistic(size=(2, ROW_COUNT)) < X[..., 0]
    actual = jaxml.fit_batch(jaxml.logistic, X, y).effects().confint(method="profile")
    expected = jaxml.fit(jaxml.logistic, X[1], y[1]).effects().confint(method="profile")
    for actual_limits, expected_limits in zip(actual, expected, strict=True):
        assert_allclose(actual_limits["X[0]"][1], expected_limits["X[0]"], 1e-5)


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_array])
def test_path_matches_formulas(binary, matrix_type):
    X, y = binary
    fits = jaxml.fit_path(jaxml.logistic, matrix_type(X), y, strengths=[1.0, 5.0])
    means = special.expit(fits.params["intercept"][:, None] + fits.params["coef"] @ X.T)
    assert_allclose(fits.predict(), means)
    assert_allclose(fits.residuals("pearson"), (y - means) / np.sqrt(means * (1 - means)))
    expected_effects = fits.params["coef"][:, 0] * (means * (1 - means)).mean(1)
    assert_allclose(fits.effects().estimate["X[0]"], expected_effects, 1e-6)


def test_shared_design_matches_formulas(rng):
    X = rng.normal(size=(ROW_COUNT, 2))
    y = rng.normal(size=(4, ROW_COUNT)) * np.array([1e-6, 1, 1e6, 0])[:, None]
    fits = jaxml.fit_batch(jaxml.linear, X, y, in_axes=(None, 0))
    design = np.column_stack([np.ones(ROW_COUNT), X])
    coefficients = np.linalg.lstsq(design, y[:3].T)[0]
    deviations = y[:3] - (design @ coefficients).T
    assert_allclose(fits.predict()[:3], y[:3] - deviations, 1e-6)
    assert_allclose(fits.effects().estimate["X[1]"][:3], coefficients[2], 1e-6)
    for kind in ("quantile", "pearson", "deviance"):
        residuals = fits.residuals(kind)
        assert_allclose(residuals[:3], deviations / deviations.std(1, keepdims=True), 1e-5)
        assert np.isnan(residuals[3]).all(), "sigma = 0 has no finite maximum"


@pytest.mark.parametrize("kind", RESIDUAL_KINDS)
def test_count_residuals_with_boundary_members_match_loop(rng, kind):
    X = rng.normal(size=(4, ROW_COUNT, 2))
    y = rng.negative_binomial(2, 0.3, (4, ROW_COUNT))
    y[1] = rng.binomial(6, 0.5, ROW_COUNT)
    y[2] = 0
    fits = jaxml.fit_batch(jaxml.regression(jaxml.negative_binomial), X, y)
    assert fits.status[1] == Status.BOUNDARY
    expected = [fits.member(index).residuals(kind) for index in range(4)]
    assert_allclose(fits.residuals(kind), expected, 1e-7, 1e-10)


def test_integrated_variance_suits_members_of_any_scale(rng):
    y = rng.weibull([[0.8], [2], [5]], (3, ROW_COUNT)) * np.array([[1e-8], [1], [1e8]])
    fits = jaxml.fit_batch(jaxml.weibull, y)
    shape, scale = fits.params["shape"][:, None], fits.params["scale"][:, None]
    distribution = stats.weibull_min(shape, scale=scale)
    expected = (y - distribution.mean()) / distribution.std()
    assert_allclose(fits.residuals("pearson"), expected, 1e-5)
    assert_allclose(fits.residuals("response"), y - distribution.mean(), 1e-9)


def test_class_results_have_class_axis(rng):
    X = rng.normal(size=(3, ROW_COUNT, 2))
    y = rng.integers(3, size=(3, ROW_COUNT))
    fits = jaxml.fit_batch(jaxml.softmax, X, y)
    fit = jaxml.fit(jaxml.softmax, X[2], y[2])
    for name in ("mean", "interval", "response"):
        assert_allclose(ROW_RESULTS[name](fits)[2], ROW_RESULTS[name](fit), 1e-6)
    assert assert_effects_match(fits, {2: fit})["X[0]"].shape == (3, 3, 4)


def test_effects_of_user_model_suit_members_of_any_scale(rng):
    def compute_mean(params, x):
        return params["slope"] * jnp.log(x)

    model = jaxml.Model(
        lambda params, x, y: -((y - compute_mean(params, x)) ** 2) / 2,
        {"slope": 0.0},
        mean=compute_mean,
    )
    x = rng.lognormal(size=(3, ROW_COUNT)) * np.array([[1e-9], [1], [1e9]])
    fits = jaxml.fit_batch(model, x, np.log(x) + rng.normal(size=x.shape))
    assert_allclose(fits.effects().estimate["x"], fits.params["slope"] * (1 / x).mean(1), 1e-5)


def test_rows_of_weight_zero_may_be_missing(rng):
    X = rng.normal(size=(2, ROW_COUNT, 2))
    y = 1.0 * (rng.logistic(size=(2, ROW_COUNT)) < X[..., 0])
    weights = np.ones(y.shape)
    X[0, 0, 1] = y[0, 1] = np.nan
    weights[0, :2] = 0
    fits = jaxml.fit_batch(jaxml.logistic, X, y, weights=weights)
    fit = jaxml.fit(jaxml.logistic, X[0, 2:], y[0, 2:])
    assert_allclose(fits.predict()[0], np.append(np.nan, fit.predict(X[0, 1:])), 1e-6)
    assert_allclose(fits.residuals("deviance")[0, 2:], fit.residuals("deviance"), 1e-6)
    for kind in RESIDUAL_KINDS:
        assert_array_equal(np.isnan(fits.residuals(kind)), weights == 0)
        assert_allclose(fits.residuals(kind)[0], fits.member(0).residuals(kind))
    assert_effects_match(fits, {0: fit})
    assert_effects_match(fits, {0: fits.member(0)})


@pytest.mark.parametrize("model", [jaxml.logistic, jaxml.linear])
def test_batch_without_any_maximum_gives_nan(rng, model):
    X = rng.normal(size=(2, ROW_COUNT, 2))
    y = 1.0 * (rng.logistic(size=(2, ROW_COUNT)) < 3 * X[..., 0])
    X[0, 0, 0] = np.inf
    fits = jaxml.fit_batch(model, X, y, max_steps=1, init={"intercept": 3.0})
    assert list(fits.status) == [Status.INVALID_DATA, Status.NOT_CONVERGED]
    for compute_result in ROW_RESULTS.values():
        result = compute_result(fits)
        assert result.shape[:2] == y.shape
        assert np.isnan(result).all()
    assert_array_equal(tabulate_effects(fits, at={"X[0]": 1})["X[0]"], np.full((2, 4), np.nan))


def test_censored_batch_has_quantile_residuals_only(rng):
    times = rng.exponential(size=(2, ROW_COUNT))
    fits = jaxml.fit_batch(jaxml.censored(jaxml.exponential), np.minimum(times, 1), times > 1)
    assert_allclose(fits.residuals()[1], fits.member(1).residuals())
    with pytest.raises(ValueError, match="not defined for censored rows"):
        fits.residuals("pearson")


@pytest.fixture(scope="module", params=[False, True], ids=["unweighted", "zero weights"])
def grouped_fits(request):
    """Shuffled groups in three partitions, with separated, invalid and empty groups."""
    rng = np.random.default_rng(1)
    sizes = [30, 33_000, 5000, *[ROW_COUNT] * 4]
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.normal(size=(len(groups), 2))
    y = 1.0 * (rng.logistic(size=len(groups)) < X[:, 0])
    y[groups == 3] = X[groups == 3, 0] > 0
    y[groups == 4] = 2
    weights = np.ones(len(groups))
    if request.param:
        weights[(groups == 5) | (groups != 1) & (rng.random(len(groups)) < 0.1)] = 0
    fits = jaxml.fit_groups(
        jaxml.logistic, X, y, groups=groups, weights=weights if request.param else None
    )
    assert len(fits._state.partitions) == 3
    assert fits.status[3] == Status.SEPARATED
    single_fits = {
        index: jaxml.fit(
            jaxml.logistic, X[groups == index], y[groups == index], weights=weights[groups == index]
        )
        for index in np.flatnonzero(fits.converged)
    }
    return fits, single_fits | {3: fits.member(3)}, groups


@pytest.mark.parametrize("name", ROW_RESULTS)
def test_row_results_of_groups_follow_given_rows(grouped_fits, name):
    fits, single_fits, groups = grouped_fits
    actual = ROW_RESULTS[name](fits)
    assert len(actual) == len(groups)
    assert np.isnan(actual[~np.isin(groups, list(single_fits))]).all()
    for index, fit in single_fits.items():
        assert_allclose(actual[groups == index], ROW_RESULTS[name](fit), 1e-5, 1e-7)


def test_effects_of_groups_match_loop(grouped_fits):
    fits, single_fits, _ = grouped_fits
    assert np.isnan(assert_effects_match(fits, single_fits)["X[1]"][4]).all()


def test_groups_from_overlapping_rows_raise(grouped_fits):
    fits = grouped_fits[0]
    state = dataclasses.replace(fits._state, partitions=[*fits._state.partitions] * 2)
    with pytest.raises(ValueError, match="not disjoint rows"):
        dataclasses.replace(fits, _state=state).predict()


@pytest.mark.usefixtures("chunk_row_count")
@pytest.mark.parametrize("at", [None, {"arm": "b"}])
def test_formula_by_groups_matches_loop(rng, at):
    frame = pd.DataFrame(
        {
            "site": rng.choice(list("pqrs"), 400),
            "arm": rng.choice(list("abc"), 400),
            "dose": rng.lognormal(size=400),
            "count": rng.poisson(3, 400),
        }
    )
    frame.loc[frame.site == "q", "dose"] *= 1e-6
    frame.loc[(frame.site == "r") & (frame.arm == "c"), "arm"] = "b"
    frame.loc[(frame.site == "s") & (frame.arm == "a"), "arm"] = "b"
    frame.loc[7, "dose"] = np.nan
    formula = "count ~ arm + dose + np.log(dose)"
    fits = jaxml.fit_formula(jaxml.poisson, formula, frame, by="site", missing="drop")
    frame = frame.dropna()
    single_fits = {
        index: jaxml.fit_formula(jaxml.poisson, formula, frame[frame.site == site])
        for index, site in enumerate("pqr")
    }
    assert_allclose(fits.predict(), fits.predict(frame))
    assert_allclose(fits.residuals()[frame.site == "q"], single_fits[1].residuals(), 1e-5)
    actual = assert_effects_match(fits, single_fits, at=at)
    assert np.isnan(actual["arm[c]"][2:]).all(), "a level or the reference level is absent"
    assert np.isfinite(actual["dose"]).all()


def test_evaluation_count_does_not_grow_with_regular_members(rng):
    def count_evaluations(member_count):
        X = rng.normal(size=(member_count, ROW_COUNT, 2))
        fits = jaxml.fit_batch(jaxml.logistic, X, rng.random((member_count, ROW_COUNT)) < 0.5)
        calls = []
        apply_to_rows = row_derivatives.RowFunction._apply_to_rows

        def record_call(*arguments, **options):
            calls.append(None)
            return apply_to_rows(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(row_derivatives.RowFunction, "_apply_to_rows", record_call)
            for compute_result in (*ROW_RESULTS.values(), tabulate_effects):
                compute_result(fits)
        return len(calls)

    assert count_evaluations(100) == count_evaluations(2)


@pytest.mark.parametrize("is_masked", [False, True])
def test_dropped_rows_keep_their_own_values(is_masked):
    rng = np.random.default_rng(0)
    covariate = rng.normal(size=20)
    genotypes = rng.integers(3, size=(2, 20))
    y = rng.normal(size=(2, 20))
    covariate[5] = y[0, 0] = np.nan
    masked = np.ma.masked_array(genotypes, np.arange(40).reshape(2, 20) == 21)
    values = masked.astype(float).filled(np.nan)
    fits = jaxml.fit_batch(
        jaxml.linear,
        (covariate, masked if is_masked else values),
        y,
        in_axes=((None, 0), 0),
        missing="drop",
    )
    for index in range(2):
        design = np.column_stack([np.ones(20), covariate, values[index]])
        complete_mask = np.isfinite(design.sum(1) + y[index])
        expected = design @ np.linalg.lstsq(design[complete_mask], y[index, complete_mask])[0]
        for predictions in (
            fits.predict()[index],
            fits.select_members([index]).predict()[0],
            fits.member(index).predict(),
        ):
            assert_allclose(predictions, expected, atol=1e-7)
        assert_allclose(fits.residuals("response")[index], y[index] - expected, atol=1e-7)
