"""`select_members`, `concatenate_fits`, member labels, and what a batch says about its statuses."""

import dataclasses
import pickle
import tracemalloc

import cloudpickle
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxml
from jaxml import Status
from jaxml.problems import partitions
from jaxml.results.fit import drop_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

STATUSES = [
    Status.CONVERGED,
    Status.SEPARATED,
    Status.NOT_IDENTIFIED,
    Status.INVALID_DATA,
    Status.CONVERGED,
    Status.CONVERGED,
]


def create_logistic_data(row_count=40, seed=0):
    """Return `(X, y)` whose members have `STATUSES`."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(6, row_count, 2))
    y = 1.0 * (rng.logistic(size=(6, row_count)) < X[..., 0])
    y[1] = X[1, :, 0] > 0
    X[2, :, 1] = X[2, :, 0]
    y[3, 7] = np.nan
    return X, y


def create_frame(group_sizes, seed=0):
    rng = np.random.default_rng(seed)
    site = rng.permutation(np.repeat(list(group_sizes), list(group_sizes.values())))
    x = rng.normal(size=len(site))
    y = x + rng.normal(size=len(site))
    return pd.DataFrame({"site": site, "x": x, "y": y, "ward": rng.integers(0, 5, len(site))})


def attach_labels(fits, labels):
    return dataclasses.replace(fits, groups=np.asarray(labels))


def copy_by_pickle(fit):
    return pickle.loads(pickle.dumps(fit))


@pytest.fixture(scope="module")
def batch():
    with pytest.warns(jaxml.FitWarning):
        return jaxml.fit_batch(jaxml.logistic, *create_logistic_data())


def test_has_supremum_is_true_for_converged_boundary_and_separated(batch):
    assert batch.status.tolist() == STATUSES
    assert batch.has_supremum.tolist() == [True, True, False, False, True, True]
    assert jaxml.fit(jaxml.bernoulli, [1, 1]).has_supremum is True
    assert jaxml.fit(jaxml.gamma, [1, 2, 9], max_steps=0).has_supremum is False


@pytest.mark.parametrize("labels", [[5, 1, 3, 0, 2, 5], [4, 5], [4]], ids=str)
@pytest.mark.parametrize("has_weights", [False, True])
def test_selected_members_equal_single_fits(labels, has_weights, rng):
    X, y = create_logistic_data()
    weights = rng.integers(0, 4, y.shape) + np.isnan(y) if has_weights else None
    fits = jaxml.fit_batch(jaxml.logistic, X, y, weights=weights)
    selected = fits.select_members(labels)
    cluster = rng.integers(0, 8, y.shape)
    assert selected.groups.tolist() == labels
    assert selected.status.tolist() == [STATUSES[label] for label in labels]
    assert_array_equal(selected.aic, fits.aic[labels])
    robust_se = selected.robust().se["coef"]
    clustered = selected.robust(cluster[labels])
    assert_array_equal(fits.robust(cluster).select_members(labels).cov, clustered.cov)
    limits = selected.confint(method="profile")["intercept"]
    predictions = selected.predict(X[0])
    for index in np.flatnonzero(selected.converged):
        label = labels[index]
        own_weights = weights[label] if has_weights else None
        single = jaxml.fit(jaxml.logistic, X[label], y[label], weights=own_weights)
        expected_limits = single.confint(method="profile")["intercept"]
        assert_allclose(robust_se[index], single.robust().se["coef"], rtol=1e-6)
        assert_allclose(clustered.cov[index], single.robust(cluster[label]).cov, rtol=1e-6)
        assert_allclose(np.array(limits)[:, index], expected_limits, atol=1e-6)
        assert_allclose(predictions[index], single.predict(X[0]), atol=1e-7)


def test_selection_of_selection_keeps_original_indices(batch):
    selected = batch.select_members(~batch.converged).select_members([3, 1])
    assert selected.groups.tolist() == [3, 1]
    assert selected.member(1).status is Status.SEPARATED
    assert "For 3: y has a missing value (NaN) at row 7" in selected.message
    assert selected.table().member.tolist() == [3, 3, 3, 1, 1, 1]


def test_selection_and_concatenation_copy_no_rows(rng):
    y = rng.normal(size=(200, 5000))
    fits = jaxml.fit_batch(jaxml.gaussian, y)
    jaxml.concatenate_fits([fits.select_members([1, 0])])
    tracemalloc.start()
    joined = jaxml.concatenate_fits(
        [fits.select_members(np.arange(200) % 2 == 1), fits.select_members([0, 1])]
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < y.nbytes / 20
    assert_allclose(joined.member(7).residuals("response"), y[7] - y[7].mean(), atol=1e-9)
    assert len(pickle.dumps(fits.select_members([9, 2]))) < y.nbytes / 20


def test_selection_accounts_for_every_partition_field():
    """A new field that has a member axis, or holds data, must be handled in two functions.

    They are `partition_selection._select_members` and `fit_state._drop_rows`.
    """
    assert {field.name for field in dataclasses.fields(partitions.DataPartition)} == {
        "member_indices",
        "dataset",
        "source_row_indices",
        "is_private",
        "penalty",
        "all_rows",
        "prior_args",
        "reader",
        "has_valid_rows",
        "original_columns",
    }


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ([], "selection is empty"),
        ([False] * 6, "False for every member"),
        ([True, False], "length 2, but the fit has 6"),
        ([6], "no member 6"),
        ([-1], "no member -1"),
        (["a"], "no member 'a'"),
        (3, "Boolean mask or a list of labels"),
        (np.ones((6, 1), bool), "one axis"),
        ([[0, 1]], "one axis"),
        (pd.array([True, None, *[False] * 4], "boolean"), "missing value"),
        (pd.Series([True, *[False] * 5], index=range(5, -1, -1)), "different orders"),
    ],
)
def test_invalid_selection_raises(batch, selection, message):
    with pytest.raises(ValueError, match=message):
        batch.select_members(selection)


def test_single_fit_has_no_members_to_select(batch):
    with pytest.raises(ValueError, match="single fit"):
        batch.member(0).select_members([0])


def test_labels_may_be_unsorted_and_repeated(batch):
    fits = attach_labels(batch, list("fbdbca"))
    assert fits.member("d").status is Status.NOT_IDENTIFIED
    assert (
        fits.select_members(pd.Index(["a", "f"])).loglik.tolist() == batch.loglik[[5, 0]].tolist()
    )
    assert fits.select_members(fits.groups == "b").groups.tolist() == ["b", "b"]
    X = np.eye(2)
    expected = [batch.member(5).predict(X)[0], batch.member(0).predict(X)[1]]
    assert_allclose(fits.predict(X, groups=["a", "f"]), expected)
    for lookup in fits.member, lambda label: fits.select_members([label]):
        with pytest.raises(ValueError, match="'b' is repeated: 2 members"):
            lookup("b")
    with pytest.raises(ValueError, match="'b' is repeated"):
        fits.predict(X, groups=["a", "b"])


def test_labelled_batch_is_not_a_fit_by_groups(batch):
    fits = attach_labels(batch, list("fedcba"))
    assert fits.table().member.tolist()[::3] == list("fedcba")
    with pytest.raises(ValueError, match="cluster is ambiguous"):
        fits.robust([np.arange(40) % 5] * 6)
    groups = jaxml.fit_groups(jaxml.poisson, [1, 2, 3], groups=list("bab"))
    assert groups.select_members(["b", "a"]).table().group.tolist() == ["b", "a"]


@pytest.mark.parametrize("has_zero_weights", [False, True])
def test_groups_in_several_partitions_equal_single_fits(has_zero_weights, monkeypatch):
    monkeypatch.setattr(partitions, "_MAX_PADDED_GROUP_SIZE", 32)
    frames = [
        create_frame({"a": 20, "b": 50, "c": 12, "d": 40}),
        create_frame({"e": 45, "f": 25, "g": 14}, seed=1),
    ]
    for frame in frames:
        frame["count"] = np.arange(len(frame)) % 4 if has_zero_weights else 1
    parts = [
        jaxml.fit_formula(jaxml.linear, "y ~ x", frame, by="site", weights="count")
        for frame in frames
    ]
    assert len(parts[0]._state.partitions) == (2 if has_zero_weights else 3)
    joined = jaxml.concatenate_fits([parts[0].select_members(list("dcab")), parts[1]])
    labels = list("gbfcd")
    fits = joined.select_members(labels)
    clustered = fits.robust("ward")
    limits = np.array(fits.confint(method="profile", names="x")["x"])
    all_rows = pd.concat(frames, ignore_index=True)
    assert fits.table().group.unique().tolist() == labels
    for index, label in enumerate(labels):
        rows = all_rows[all_rows.site == label]
        single = jaxml.fit_formula(jaxml.linear, "y ~ x", rows, weights="count")
        expected_cov = single.robust("ward").cov
        assert_allclose(clustered.cov[index], expected_cov, rtol=1e-6, atol=1e-10)
        assert_allclose(fits.member(label).robust("ward").cov, expected_cov, rtol=1e-6, atol=1e-10)
        assert_allclose(fits.member(label).predict(), single.predict(), atol=1e-8)
        assert_allclose(fits.predict(rows), single.predict(), atol=1e-8)
        assert_allclose(limits[:, index], single.confint(method="profile")["x"], atol=1e-6)
    expected = parts[1].member("f").robust("ward").bootstrap(20).se["x"]
    assert_allclose(clustered.member("f").bootstrap(20).se["x"], expected)


def test_members_of_path_keep_their_penalties(binary):
    path = jaxml.fit_path(jaxml.logistic, *binary, penalty=jaxml.l2, strengths=[1.0, 9.0, 3.0])
    selected = path.select_members([2, 0, 2])
    expected = jaxml.fit(jaxml.logistic, *binary, penalty=jaxml.l2(3.0))
    assert_allclose(selected.params["coef"][[0, 2]], [expected.params["coef"]] * 2, atol=1e-7)
    assert "l2(1)" in str(selected.member(0))


def test_pickled_batches_with_different_row_counts_equal_single_fits(batch):
    X, y = create_logistic_data(24, seed=1)
    regular = jaxml.fit_batch(jaxml.logistic, X[4:], y[4:])
    single = jaxml.fit(jaxml.logistic, X[0], y[0])
    joined = jaxml.concatenate_fits(map(copy_by_pickle, [regular, batch, single]))
    assert joined.groups is None
    assert joined.status.tolist() == [0, 0, *STATUSES, 0]
    assert joined.nobs.tolist() == [24, 24, *[40] * 6, 24]
    assert joined.n_params.tolist() == [3, 3, 3, 3, 2, 3, 3, 3, 3]
    assert_array_equal(joined.se["coef"][2:8], batch.se["coef"])
    assert_allclose(joined.robust().cov[8], single.robust().cov, rtol=1e-9)
    assert_allclose(joined.predict(X[0])[8], single.predict(), rtol=1e-9)
    assert "For 5: y has a missing value (NaN) at row 7" in joined.message
    for index, source in (1, regular.member(1)), (7, batch.member(5)):
        cluster = np.arange(source.nobs) % 6
        assert_allclose(joined.member(index).robust(cluster).cov, source.robust(cluster).cov)
    with pytest.raises(ValueError, match="one label for each of 24 rows"):
        joined.robust(np.arange(40) % 6)


def test_concatenation_keeps_each_fits_clusters(rng):
    X, y = create_logistic_data()
    clusters = rng.integers(0, 6, (2, 40))
    parts = [
        jaxml.fit_batch(jaxml.logistic, X[4:], y[4:]).robust(clusters),
        jaxml.fit_batch(jaxml.logistic, X[4:, :24], y[4:, :24]).robust(np.arange(24) % 4),
    ]
    joined = jaxml.concatenate_fits(parts)
    assert_array_equal(joined.cov, np.concatenate([part.cov for part in parts]))
    assert "robust, 6 clusters" in str(joined)
    actual = joined.select_members([3, 1]).member(1).bootstrap(20).se["coef"]
    assert_array_equal(actual, parts[0].member(1).bootstrap(20).se["coef"])


def test_member_indexes_of_frames_follow_selection(rng):
    y = pd.DataFrame(rng.normal(size=(4, 12)), index=list("dcba"))
    cluster = pd.DataFrame(rng.integers(0, 4, (4, 12)), index=y.index)
    parts = [
        attach_labels(jaxml.fit_batch(jaxml.gaussian, part), part.index) for part in (y[:2], y[2:])
    ]
    fits = jaxml.concatenate_fits(parts).select_members(list("abcd"))
    expected = jaxml.fit(jaxml.gaussian, y.loc["a"]).robust(cluster.loc["a"])
    assert_allclose(fits.robust(cluster[::-1]).cov[0], expected.cov, rtol=1e-6)
    with pytest.raises(ValueError, match="different orders"):
        fits.robust(cluster)


def test_default_index_labels_the_first_slice_of_a_frame(rng):
    y = pd.DataFrame(rng.normal(size=(4, 12)))
    second = attach_labels(jaxml.fit_batch(jaxml.gaussian, y[2:]), [2, 3])
    joined = jaxml.concatenate_fits([second, jaxml.fit_batch(jaxml.gaussian, y[:2])])
    assert joined.groups.tolist() == [2, 3, 0, 1]
    assert_allclose(joined.member(1).params["mu"], y.loc[1].mean())


def test_fits_without_data_keep_their_results(batch):
    joined = jaxml.concatenate_fits([copy_by_pickle(drop_data(batch)), batch])
    selected = joined.select_members([8, 3, 0])
    pd.testing.assert_frame_equal(
        selected.table().drop(columns="member"),
        batch.select_members([2, 3, 0]).table().drop(columns="member"),
    )
    assert_array_equal(selected.aic, batch.aic[[2, 3, 0]])
    assert selected.member(8).n_params == 2
    assert_allclose(selected.predict(np.eye(2))[2], batch.member(0).predict(np.eye(2)))
    assert "For 3: the data or the initial values were invalid" in str(selected).replace("\n", " ")
    with pytest.raises(ValueError, match="needs the fitted rows"):
        selected.robust()


def test_traces_are_padded_with_nan(rng):
    y = rng.gamma(2, size=(3, 30))
    parts = [
        jaxml.fit_batch(jaxml.gamma, y[:2], trace=True, max_steps=1),
        jaxml.fit_batch(jaxml.gamma, y[1:], trace=True, init={"shape": 50.0}),
    ]
    trace = jaxml.concatenate_fits(parts).select_members([3, 0]).trace
    step_count = parts[0].trace.loglik.shape[1]
    assert_array_equal(trace.params["shape"][0], parts[1].trace.params["shape"][1])
    assert_array_equal(trace.loglik[1, :step_count], parts[0].trace.loglik[0])
    assert np.isnan(trace.loglik[1, step_count:]).all() and trace.loglik.shape[1] > step_count


def test_labels_of_different_types_are_not_converted(batch):
    pair = batch.select_members([0, 4])
    dates = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    joined = jaxml.concatenate_fits(
        [pair, attach_labels(pair, ["0", "x"]), attach_labels(pair, dates)]
    )
    assert joined.groups[:4].tolist() == [0, 4, "0", "x"]
    assert joined.member(pd.Timestamp("2020-01-02")).loglik == batch.loglik[4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": jaxml.probit}, "model: logistic regression against probit"),
        ({"column_count": 1}, r"parameters: \[.*coef\[1\].*\] against"),
        ({"fixed": {"intercept": 0}}, r"fixed parameters: \[\] against \[intercept\]"),
        ({"penalty": jaxml.firth()}, r"penalty=: None against firth\(\)"),
        ({"prior": lambda params: -(params["intercept"] ** 2)}, "prior=: None against <lambda>"),
        ({"dtype": np.float32}, "dtype=: float64 against float32"),
        ({"trace": True}, "trace=: False against True"),
        ({"optimizer": optax.sgd(0.1), "max_steps": 1}, "optimizer=: False against True"),
        ({"sampling_weights": np.ones(40)}, "sampling_weights=: False against True"),
    ],
)
def test_concatenation_names_the_difference(batch, options, message):
    X, y = create_logistic_data()
    options = dict(options)
    model = options.pop("model", jaxml.logistic)
    other = jaxml.fit(model, X[0, :, : options.pop("column_count", 2)], y[0], **options)
    with pytest.raises(ValueError, match=rf"fits\[0\] and fits\[2\] differ in their .*{message}"):
        jaxml.concatenate_fits([batch, batch, other])


def test_concatenation_rejects_invalid_lists(batch):
    with pytest.raises(ValueError, match=r"use of robust\(\)"):
        jaxml.concatenate_fits([batch, batch.robust()])
    with pytest.raises(ValueError, match=r"fits\[1\] has member labels, but fits\[0\] has none"):
        jaxml.concatenate_fits([batch, batch.select_members([0])])
    with pytest.raises(ValueError, match="empty"):
        jaxml.concatenate_fits([])
    with pytest.raises(TypeError, match="list of fits"):
        jaxml.concatenate_fits(batch)
    with pytest.raises(TypeError, match=r"fits\[1\] is a dict"):
        jaxml.concatenate_fits([batch, batch.params])
    mixed = jaxml.fit_formula(jaxml.linear, "y ~ 1 + (1 | ward)", create_frame({"a": 30}))
    with pytest.raises(ValueError, match="random effects"):
        jaxml.concatenate_fits([mixed, mixed])


def test_formulas_must_encode_new_rows_alike():
    frames = [create_frame({"a": 20}, seed) for seed in (0, 1)]
    first, second = (jaxml.fit_formula(jaxml.linear, "y ~ center(x)", frame) for frame in frames)
    with pytest.raises(ValueError, match="fitted transforms"):
        jaxml.concatenate_fits([first, second])
    joined = jaxml.concatenate_fits([first, copy_by_pickle(first)])
    assert_allclose(joined.predict(frames[1])[1], first.predict(frames[1]))
    fits = [
        jaxml.fit_formula(jaxml.linear, "y ~ arm", frames[0].assign(arm=[reference, "z"] * 10))
        for reference in "ab"
    ]
    with pytest.raises(ValueError, match="levels"):
        jaxml.concatenate_fits(fits)


@pytest.mark.parametrize("is_function", [False, True])
def test_user_models_are_compared_by_value(is_function):
    def fit_scaled(scale, y):
        def compute_log_prob(params, y):
            return -jnp.square(y - scale * params["a"]["b"])

        init = {"a": {"b": float(y[0][0])}}
        if is_function:
            return jaxml.fit_batch(compute_log_prob, np.array(y), init=init)
        return jaxml.fit_batch(jaxml.Model(compute_log_prob, init), y)

    first = fit_scaled(np.array(2.0), [[1.0, 3.0], [2.0, 6.0]])
    second = cloudpickle.loads(cloudpickle.dumps(fit_scaled(np.array(2.0), [[5.0, 7.0]])))
    assert_allclose(jaxml.concatenate_fits([first, second]).params["a"]["b"], [1, 2, 3])
    with pytest.raises(
        ValueError, match=r"model: both are compute_log_prob, but their definitions"
    ):
        jaxml.concatenate_fits([first, fit_scaled(np.array(3.0), [[5.0, 7.0]])])


def test_message_counts_each_status(batch):
    first_line, *lines = batch.message.splitlines()
    assert first_line == "Of 6 fits: 3 CONVERGED, 1 SEPARATED, 1 NOT_IDENTIFIED, 1 INVALID_DATA."
    assert lines[0].startswith("1 SEPARATED (1). For 1: There is no finite maximum")
    assert "lr_test" in lines[-2] and "select_members" in lines[-1] and "firth()" in lines[-1]
    assert "l2" not in batch.message


def test_warning_does_not_call_boundary_not_converged():
    with pytest.warns(jaxml.FitWarning) as records:
        fits = jaxml.fit_batch(jaxml.poisson, [[0, 0], [1, 2], [0, 0]])
    (message,) = [str(record.message) for record in records]
    assert message.startswith("All 3 fits reached their supremum: 1 CONVERGED, 2 BOUNDARY.")
    assert "not converge" not in str(fits) and "firth" not in message and "lr_test" in message


def test_summary_has_finite_estimates_of_members_at_a_limit():
    fits = jaxml.fit_batch(jaxml.gaussian, [[9.0, 9.0], [1.0, 3.0], [0.0, np.nan]])
    row = next(line for line in str(fits).splitlines() if line.startswith("mu"))
    assert list(map(float, row.split()[1:])) == [2, 3.75, 5.5, 7.25, 9, 2]


def test_large_batch_has_short_summary_and_exact_table(batch):
    fits = batch.select_members(np.arange(60_000) % 6)
    assert len(str(fits)) < 2000 and len(fits._repr_html_()) < 4000
    table = fits.table()
    assert_allclose(table.p, 2 * stats.norm.sf(table.z.abs()), rtol=1e-12)
    pd.testing.assert_frame_equal(table[:18], batch.table())
