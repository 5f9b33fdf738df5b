"""`fit_groups` with a plain function, against closed forms and single fits."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml.estimation import series as series_module

LENGTHS = np.array([31, 20, 44, 20, 27])
GROUPS = np.random.default_rng(1).permutation(np.repeat(np.arange(5), LENGTHS))
Y = np.random.default_rng(2).normal(1, 1, len(GROUPS))
SERIES = [Y[group == GROUPS] for group in range(5)]
INIT = {"phi": 0.0}
SMOOTHING_INIT = {"mu": 0.0, "sigma": jaxml.positive(1.0)}


def compute_lag_terms(params, y):
    return -((y[1:] - params["phi"] * y[:-1]) ** 2) / 2


def compute_smoothing_terms(params, y):
    def take_step(level, value):
        return 0.8 * level + 0.2 * (value - params["mu"]), level

    _, levels = jax.lax.scan(take_step, y.std(), y)
    return jax.scipy.stats.norm.logpdf(y, params["mu"] + levels / 2, params["sigma"])


def estimate_lag(y):
    return y[1:] @ y[:-1] / (y[:-1] @ y[:-1])


@pytest.mark.parametrize(
    ("transform", "partition_count"),
    [
        (lambda y: y, 1),
        (lambda y: y - y.mean(), 1),
        (lambda y: y[::-1] - y[-1], 1),
        (lambda y: y + len(y) / 20, 4),
        (lambda y: y + (y.shape[0] == 20), 4),
    ],
    ids=["identity", "mean", "last", "len", "branch"],
)
def test_estimates_match_closed_form(transform, partition_count):
    fits = jaxml.fit_groups(
        lambda params, y: compute_lag_terms(params, transform(y)), Y, groups=GROUPS, init=INIT
    )
    transformed = list(map(transform, SERIES))
    assert_allclose(fits.params["phi"], list(map(estimate_lag, transformed)), atol=1e-9)
    assert_allclose(fits.se["phi"], [(y[:-1] @ y[:-1]) ** -0.5 for y in transformed])
    assert_array_equal(fits.nobs, LENGTHS - 1)
    assert len(fits._state.partitions) == partition_count


@pytest.mark.parametrize("weights_name", [None, "weights", "sampling_weights"])
def test_results_equal_single_fit(weights_name):
    weights = np.random.default_rng(3).integers(0, 3, len(Y))
    clusters = np.arange(len(Y)) % 7
    row_mask = GROUPS == 1
    options = {weights_name: weights} if weights_name else {}
    single_options = {name: value[row_mask] for name, value in options.items()}
    fits = jaxml.fit_groups(
        compute_smoothing_terms, Y, groups=GROUPS, init=SMOOTHING_INIT, **options
    )
    single = jaxml.fit(compute_smoothing_terms, SERIES[1], init=SMOOTHING_INIT, **single_options)
    results = {
        "params": lambda fit: fit.params["sigma"],
        "se": lambda fit: fit.se["mu"],
        "nobs": lambda fit: fit.nobs,
        "bic": lambda fit: fit.bic,
        "robust": lambda fit: fit.robust().se["sigma"],
    }
    if weights_name != "sampling_weights":
        results["profile"] = lambda fit: np.transpose(fit.confint(method="profile")["sigma"])
    for name, get_result in results.items():
        assert_allclose(get_result(fits)[1], get_result(single), rtol=1e-6, err_msg=name)
        assert_allclose(get_result(fits.member(1)), get_result(single), rtol=1e-6, err_msg=name)
    expected_se = single.robust(cluster=clusters[row_mask]).se["mu"]
    assert_allclose(fits.robust(cluster=clusters).se["mu"][1], expected_se, rtol=1e-6)
    assert_allclose(fits.member(1).robust(cluster=clusters).se["mu"], expected_se, rtol=1e-6)


def test_total_in_scan_carry_is_padded():
    def compute_total(params, data, scale):
        def take_step(carry, value):
            total, previous = carry
            return (total - scale * (value - params["phi"] * previous) ** 2, value), None

        return jax.lax.scan(take_step, (0.0, 0.0), data["y"])[0][0]

    fits = jaxml.fit_groups(compute_total, {"y": pd.Series(Y)}, 0.5, groups=GROUPS, init=INIT)
    assert len(fits._state.partitions) == 1
    assert_allclose(fits.params["phi"], list(map(estimate_lag, SERIES)), atol=1e-9)
    assert np.isnan(fits.nobs).all()


def test_loop_over_row_count_is_not_padded():
    def compute_total(params, y):
        def add_term(index, total):
            return total - (y[index] - params["phi"]) ** 2

        return jax.lax.fori_loop(0, y.shape[0], add_term, 0.0)

    fits = jaxml.fit_groups(compute_total, Y[:7], groups=[0] * 3 + [1] * 4, init=INIT)
    assert_allclose(fits.params["phi"], [Y[:3].mean(), Y[3:7].mean()])


def test_many_lengths_compile_few_programs(compilations, rng):
    def compute_terms(params, choices, rewards):
        def take_trial(values, trial):
            choice, reward = trial
            term = jax.nn.log_softmax(params["beta"] * values)[choice]
            return values.at[choice].add(0.3 * (reward - values[choice])), term

        return jax.lax.scan(take_trial, jnp.zeros(2), (choices, rewards))[1]

    subjects = np.repeat(np.arange(40), np.arange(30, 70))
    choices, rewards = rng.integers(2, size=(2, len(subjects)))
    choices[np.flatnonzero(subjects == 3)[-1]] = 2
    with pytest.warns(jaxml.FitWarning, match="index that is out of range for row 125"):
        fits = jaxml.fit_groups(
            compute_terms, choices, rewards, groups=subjects, init={"beta": 0.0}
        )
    assert_array_equal(fits.converged, np.arange(40) != 3)
    assert len(compilations) <= 4


def test_degenerate_members_have_statuses_of_single_fits(rng):
    def compute_terms(params, y):
        return jax.scipy.stats.norm.logpdf(y[1:], params["phi"] * y[:-1])

    init = {"phi": jaxml.unit(0.5)}
    regular = 3 + rng.normal(size=9)
    series = [regular, [1, -1, 1, -1, 1, -1], [0] * 6, [1, 2, 3, 4, 5, np.nan], [2.0]]
    groups = np.repeat(np.arange(5), list(map(len, series)))
    with pytest.warns(jaxml.FitWarning, match="row 26"):
        fits = jaxml.fit_groups(compute_terms, np.concatenate(series), groups=groups, init=init)
    assert_array_equal(fits.status[3:], jaxml.Status.INVALID_DATA)
    with warnings.catch_warnings(action="ignore", category=jaxml.FitWarning):
        singles = [jaxml.fit(compute_terms, np.array(y, float), init=init) for y in series[:3]]
    assert_array_equal(fits.status[:3], [single.status for single in singles])
    assert len({single.status for single in singles}) == 3
    assert_allclose(fits.params["phi"][:3], [single.params["phi"] for single in singles])
    assert_allclose(fits.loglik[:3], [single.loglik for single in singles])


def test_length_classes_and_member_options(monkeypatch):
    monkeypatch.setattr(series_module, "_MAX_EXTRA_ROW_COUNT", 0)
    fixed = {"sigma": pd.Series([5.0, 4.0, 3.0, 2.0, 1.0], index=[4, 3, 2, 1, 0])}

    def compute_terms(params, y):
        return compute_lag_terms(params, y) / params["sigma"] ** 2

    init = INIT | {"sigma": 1.0}
    fits = jaxml.fit_groups(compute_terms, Y, groups=GROUPS, init=init, fixed=fixed)
    assert len(fits._state.partitions) == 2
    expected_se = [(y[:-1] @ y[:-1]) ** -0.5 for y in SERIES] * np.arange(1, 6)
    assert_allclose(fits.se["phi"], expected_se)


def test_fit_follows_changed_closure():
    shift = 0.0

    @jax.jit
    def shift_values(y):
        return y + shift

    def compute_terms(params, y):
        return compute_lag_terms(params, shift_values(y))

    for shift in (0.0, 1.0):
        fits = jaxml.fit_groups(compute_terms, Y, groups=GROUPS, init=INIT)
        assert len(fits._state.partitions) == 1
        assert_allclose(fits.params["phi"], [estimate_lag(y + shift) for y in SERIES], atol=1e-9)


def test_fit_follows_changed_derivative_rule():
    slope = 1.0

    @jax.custom_jvp
    def square(x):
        return x**2

    square.defjvp(lambda x, t: (square(*x), 2 * slope * x[0] * t[0]))

    def compute_terms(params, y):
        return -square(y - params["phi"]) / 2

    for slope in (1.0, 1.21):
        fits = jaxml.fit_groups(compute_terms, Y, groups=GROUPS, init=INIT)
        assert len(fits._state.partitions) == 1
        assert_allclose(fits.se["phi"], (slope * LENGTHS) ** -0.5)


def test_pickled_fit_supports_inference():
    fits = jaxml.fit_groups(compute_lag_terms, Y, groups=GROUPS, init=INIT)
    loaded = pickle.loads(pickle.dumps(fits))
    assert_allclose(loaded.robust().se["phi"], fits.robust().se["phi"])


def test_row_arguments_must_match_terms():
    with pytest.raises(ValueError, match="each needs one entry per row"):
        jaxml.fit_groups(lambda p, y, table: p["phi"] * y, Y, np.ones(3), groups=GROUPS, init=INIT)
    with pytest.raises(ValueError, match="weights need a function that returns one term per row"):
        jaxml.fit_groups(compute_lag_terms, Y, groups=GROUPS, init=INIT, weights=np.ones(len(Y)))
    with pytest.raises(ValueError, match="needs init="):
        jaxml.fit_groups(compute_lag_terms, Y, groups=GROUPS)
    fits = jaxml.fit_groups(compute_lag_terms, Y, groups=GROUPS, init=INIT)
    with pytest.raises(ValueError, match="cluster= needs a function that returns one term per row"):
        fits.robust(cluster=np.arange(len(Y)) % 7)
