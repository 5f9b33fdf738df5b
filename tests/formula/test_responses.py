"""`fit_formula(responses=)` against a loop of single formula fits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import jaxml
from jaxml import Status
from jaxml.formula import training

GENES = ["zen", "abd", "mys", "eve"]


@pytest.fixture
def samples(rng):
    columns = {"x": rng.normal(size=30), "arm": list("abc") * 10, "depth": rng.uniform(0, 1, 30)}
    return pd.DataFrame(columns, index=[f"sample{index}" for index in range(30)])


@pytest.fixture
def counts(rng, samples):
    return pd.DataFrame(rng.poisson(2, (30, 4)), index=samples.index, columns=GENES)


@pytest.mark.parametrize(
    ("convert", "has_labels"),
    [
        (pd.DataFrame, True),
        (pl.from_pandas, True),
        (lambda counts: counts.astype(pd.SparseDtype(int, 0)), True),
        (np.asarray, False),
        (sparse.csc_matrix, False),
        (sparse.coo_array, False),
    ],
)
def test_members_equal_statsmodels_after_dropping_rows(samples, counts, convert, has_labels):
    samples.loc["sample3", "x"] = np.nan
    fits = jaxml.fit_formula(
        jaxml.poisson,
        "~ x + arm",
        samples,
        responses=convert(counts),
        offset="depth",
        missing="drop",
    )
    assert list(fits.groups) == GENES if has_labels else fits.groups is None
    assert "116 used in 4 fits, 1 dropped" in str(fits)
    robust_fits = pickle.loads(pickle.dumps(fits)).robust()
    rows = samples.dropna()
    design = np.c_[np.ones(29), rows.x, rows.arm == "b", rows.arm == "c"]
    for index, gene in enumerate(GENES):
        model = sm.GLM(counts[gene][rows.index], design, sm.families.Poisson(), offset=rows.depth)
        reference = model.fit(tol=1e-13, cov_type="HC0")
        member = fits.member(gene if has_labels else index)
        assert_allclose(list(member.params.values()), reference.params, atol=1e-7)
        assert_allclose(robust_fits.cov[index], reference.cov_params(), atol=1e-7)
        assert_allclose(fits.predict(rows)[index], reference.fittedvalues, rtol=1e-7)
        assert_allclose(member.residuals("deviance"), reference.resid_deviance, atol=1e-6)


def test_irregular_members_do_not_affect_others(samples, counts):
    counts["abd"] *= samples.arm != "b"
    counts.loc["sample5", "mys"] = -1
    samples.loc["sample3", "arm"] = None
    with pytest.warns(jaxml.FitWarning, match="For mys: row 5 is outside"):
        fits = jaxml.fit_formula(jaxml.poisson, "~ arm", samples, responses=counts, missing="drop")
    assert fits.status.tolist() == [0, Status.SEPARATED, Status.INVALID_DATA, 0]
    assert fits.table().member.unique().tolist() == GENES
    expected = np.log(counts.eve[samples.arm == "a"].mean())
    assert_allclose(fits.member("eve").params["Intercept"], expected)


def test_design_is_built_once_and_shared(samples, counts, monkeypatch):
    calls = []
    fit_design = training.fit_design
    monkeypatch.setattr(training, "fit_design", lambda *args: calls.append(1) or fit_design(*args))
    fits = jaxml.fit_formula(jaxml.linear, "~ .", samples, responses=counts)
    assert len(calls) == 1
    assert fits._state.partitions[0].dataset.columns[0].shape == (30, 4)


def test_sparse_responses_are_densified_in_chunks(monkeypatch):
    matrix = sparse.random_array(
        (500, 20_000), density=0.03, rng=0, data_sampler=lambda size: np.ones(size)
    )
    monkeypatch.setattr("jaxml.estimation.blocks._BLOCK_ELEMENT_COUNT", 1 << 21)
    sizes = []
    toarray = sparse.csr_array.toarray
    monkeypatch.setattr(
        sparse.csr_array, "toarray", lambda self: sizes.append(self.shape[0]) or toarray(self)
    )
    fits = jaxml.fit_formula(jaxml.poisson, "~ 1", {"x": np.arange(500)}, responses=matrix)
    assert_allclose(np.exp(fits.params["Intercept"]), matrix.mean(axis=0), rtol=1e-8)
    assert 0 < max(sizes) < 10_000


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_arguments_may_have_a_column_for_each_member(samples, counts, convert, rng):
    trials = counts + rng.integers(1, 5, counts.shape)
    offsets = rng.normal(size=counts.shape)
    weights = rng.integers(0, 3, counts.shape)
    samples.loc["sample3", "x"] = np.nan
    fits = jaxml.fit_formula(
        jaxml.binomial,
        "~ x",
        samples,
        responses=convert(counts),
        trials=convert(trials),
        offset=offsets,
        weights=weights,
        missing="drop",
        member_labels=GENES,
    )
    for index, gene in enumerate(GENES):
        single = jaxml.fit_formula(
            jaxml.binomial,
            "y ~ x",
            samples.assign(y=counts[gene]),
            trials=trials[gene],
            offset=offsets[:, index],
            weights=weights[:, index],
            missing="drop",
        )
        pd.testing.assert_frame_equal(fits.member(gene).table(), single.table(), rtol=1e-6)


def test_censoring_flags_may_differ_between_members(samples, rng):
    times = rng.exponential(size=(30, 2))
    flags = rng.random((30, 2)) < 0.3
    model = jaxml.censored(jaxml.exponential)
    fits = jaxml.fit_formula(model, "~ 1", samples, responses=times, censored=flags)
    expected = (~flags).sum(0) * (np.log((~flags).sum(0) / times.sum(0)) - 1)
    assert_allclose(fits.loglik, expected)


def test_fixed_values_are_aligned_to_labels(samples, counts):
    slopes = pd.Series([0.1, 0.2, 0.3, 0.4], index=sorted(GENES))
    fixed = {"depth": 1.0, "x": slopes, "sigma": 10 * slopes}
    fits = jaxml.fit_formula(jaxml.linear, "~ x + depth", samples, responses=counts, fixed=fixed)
    expected = counts.mean() - slopes[GENES] * samples.x.mean() - samples.depth.mean()
    assert_allclose(fits.params["Intercept"], expected)
    assert_allclose(fits.params["sigma"], 10 * slopes[GENES])
    for values, message in (slopes[1:], "no value for the member 'abd'"), ([1, 2], "4 members"):
        with pytest.raises(ValueError, match=message):
            jaxml.fit_formula(jaxml.linear, "~ x", samples, responses=counts, fixed={"x": values})


@pytest.mark.parametrize(
    ("model", "levels"),
    [
        (jaxml.logistic, ["yes", "no"]),
        (jaxml.softmax, ["low", "medium", "high"]),
        (jaxml.ordinal(), ["low", "medium", "high"]),
    ],
)
def test_categorical_responses_keep_declared_levels(samples, model, levels, rng):
    dtype = pd.CategoricalDtype(levels, ordered=True)
    answers = pd.DataFrame(rng.choice(levels, (30, 2)), samples.index, ["q1", "q2"]).astype(dtype)
    fits = jaxml.fit_formula(model, "~ x", samples, responses=answers)
    single = jaxml.fit_formula(model, "q2 ~ x", samples.join(answers))
    assert list(fits.classes) == levels
    pd.testing.assert_frame_equal(fits.member("q2").table(), single.table(), rtol=1e-6)


def test_one_column_is_a_batch_and_options_pass_through(samples, counts):
    options = {"penalty": jaxml.firth(), "sampling_weights": "depth"}
    fits = jaxml.fit_formula(
        jaxml.logistic, "~ x", samples, responses=counts[["eve"]] > 1, **options
    )
    single = jaxml.fit_formula(jaxml.logistic, "y ~ x", samples.assign(y=counts.eve > 1), **options)
    assert fits.classes.tolist() == [False, True]
    assert_allclose(fits.cov, single.cov[None], rtol=1e-6)


def test_row_with_responses_is_not_blank(samples, counts):
    frame = samples[["x"]].copy()
    frame.iloc[2] = np.nan
    with pytest.raises(ValueError, match="first at row 2"):
        jaxml.fit_formula(jaxml.poisson, "~ x", frame, responses=counts)
    counts = counts.drop("sample2").reindex(frame.index)
    assert (
        jaxml.fit_formula(jaxml.poisson, "~ x", frame, responses=counts).nobs.tolist() == [29] * 4
    )


def test_invalid_arguments_raise(samples, counts):
    square = pd.DataFrame(np.ones((30, 30)), columns=samples.index)
    cases = [
        ("x ~ arm", {}, "no left side"),
        ("~ x", {"responses": None}, "needs a response.*responses="),
        ("~ x", {"responses": counts.T}, r"shape \(4, 30\); transpose it"),
        ("~ x", {"responses": square}, "transpose it"),
        ("~ x", {"responses": counts.eve}, "a column for each member"),
        ("~ x", {"responses": counts[[]]}, "a column for each member"),
        ("~ x", {"responses": "depth"}, "a frame or a 2-D array"),
        ("~ x", {"responses": counts[::-1]}, "the frame and responses .* different orders"),
        ("~ x", {"responses": counts.assign(eve="a")}, "responses must hold numbers"),
        ("~ x", {"offset": counts[GENES[::-1]]}, "same columns in different orders"),
        ("~ x", {"weights": counts.T}, "the shape of responses"),
        ("~ x", {"member_labels": ["a"]}, "each of the 4 columns"),
        ("~ x", {"by": "arm"}, "responses= or by="),
        ("~ x + (1 | arm)", {}, "random effects"),
        ("depth ~ x", {"responses": None, "member_labels": ["a"]}, "only with responses="),
    ]
    for formula, options, message in cases:
        with pytest.raises(ValueError, match=message):
            jaxml.fit_formula(jaxml.poisson, formula, samples, **{"responses": counts} | options)
