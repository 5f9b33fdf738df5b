"""Interval censoring, delayed entry, and tail functions that broadcast over rows."""

import pickle

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxml
from jaxml import censored, delayed_entry, gamma, gaussian, poisson, regression, weibull
from jaxml.parameters.constraints import Positive
from jaxml.parameters.linked_values import replace_unconstrained_value

LOWER = np.array([0.0, 1, 2, 3, 0, 0.5])
UPPER = np.array([2.0, 1, 4, inf, inf, 1e300])
ENTRY = np.array([0.0, 0.5, 2, 1, 0, 0])
X = np.array([[0.5], [-1], [0], [2], [1], [0.3]])
REGRESSION_PARAMS = {"intercept": 0.5, "coef": [0.3], "shape": 1.5}
DISTRIBUTION = stats.weibull_min(1.5, scale=np.exp(0.5 + 0.3 * X[:, 0]))
INTERVAL_WEIBULL = censored(weibull, "interval")

user_weibull = jaxml.Model(
    lambda p, t: jnp.log(p["k"] / t) + p["k"] * jnp.log(t / p["s"]) - (t / p["s"]) ** p["k"],
    {"k": jaxml.positive(1.0), "s": jaxml.positive(1.0)},
    log_sf=lambda p, t: -((t / p["s"]) ** p["k"]),
)


def compute_interval_loglik(distribution, lower, upper):
    with np.errstate(all="ignore"):
        return np.where(
            lower == upper,
            distribution.logpdf(lower),
            np.log(distribution.sf(lower) - distribution.sf(upper)),
        )


@pytest.mark.parametrize(
    "model",
    [
        regression(delayed_entry(INTERVAL_WEIBULL)),
        delayed_entry(regression(INTERVAL_WEIBULL)),
        delayed_entry(censored(regression(weibull), "interval")),
    ],
)
def test_intervals_and_entry_compose_with_a_regression(model):
    expected = compute_interval_loglik(DISTRIBUTION, LOWER, UPPER) - DISTRIBUTION.logsf(ENTRY)
    assert_allclose(model.loglik(REGRESSION_PARAMS, X, LOWER, UPPER, ENTRY), expected.sum())
    assert_allclose(model.predict(REGRESSION_PARAMS, X), DISTRIBUTION.mean())
    assert_allclose(model.log_sf(REGRESSION_PARAMS, X, 2), DISTRIBUTION.logsf(2))
    assert pickle.loads(pickle.dumps(model)) is model


def test_entry_composes_with_right_censoring():
    time = ENTRY + 1
    flags = X[:, 0] > 0.4
    expected = np.where(
        flags, DISTRIBUTION.logsf(time), DISTRIBUTION.logpdf(time)
    ) - DISTRIBUTION.logsf(ENTRY)
    actual = regression(delayed_entry(censored(weibull))).loglik(
        REGRESSION_PARAMS, X, time, flags, ENTRY
    )
    assert_allclose(actual, expected.sum())


def test_count_interval_includes_both_bounds():
    lower = [0, 2, 3, -inf]
    upper = [1, 2, inf, 4]
    distribution = stats.poisson(2.5)
    expected = np.log(
        [distribution.cdf(1), distribution.pmf(2), distribution.sf(2), distribution.cdf(4)]
    ).sum()
    assert_allclose(censored(poisson, "interval").loglik({"rate": 2.5}, lower, upper), expected)


def test_interval_derivatives_match_mpmath(
    jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    model = censored(gaussian, "interval")
    bounds = [(-1, 2), (12, 13), (-13, -12), (9, inf), (-inf, -9), (-8, 9), (9, 9 + 1e-9)]
    bounds += [(0.7, 0.7 + width) for width in (1e-2, 1e-3, 5e-4, 1e-6, 1e-14)]

    def compute_log_prob(unconstrained, *row):
        return model.log_prob(
            replace_unconstrained_value(
                {"mu": unconstrained[0]}, "sigma", Positive(), unconstrained[1]
            ),
            *row,
        )

    point = 0.1, 0.05
    results = jax_derivatives(compute_log_prob, [point] * len(bounds), *zip(*bounds, strict=True))
    for actual, (lower, upper) in zip(results, bounds, strict=True):

        def compute_reference(mu, log_sigma, lower=lower, upper=upper):
            sigma = mp.exp(log_sigma)
            return mp.log(mp.ncdf(upper, mu, sigma) - mp.ncdf(lower, mu, sigma))

        assert_derivatives_close(
            actual, mpmath_derivatives(compute_reference, point), 1e-8, (lower, upper)
        )


def test_gap_between_modes_does_not_use_quadrature():
    model = censored(jaxml.mixture(gaussian, gaussian), "interval")
    params = {"weights": [0.5, 0.5], "mu1": -20, "sigma1": 1, "mu2": 20, "sigma2": 1}
    assert_allclose(model.loglik(params, [-16], [16]), stats.norm.logsf(4))


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    time = 3 * rng.weibull(1.5, 200)
    entry = rng.integers(0, 2, 200)
    observed_mask = time > entry
    time = time[observed_mask]
    entry = entry[observed_mask]
    lower = np.floor(time)
    upper = np.where(time > 4, inf, np.ceil(time))
    lower[:9] = upper[:9] = time[:9]

    def compute_loss(log_params):
        distribution = stats.weibull_min(np.exp(log_params[0]), scale=np.exp(log_params[1]))
        return (
            distribution.logsf(entry) - compute_interval_loglik(distribution, lower, upper)
        ).sum()

    return {"from": lower, "to": upper, "joined": entry}, optimize.minimize(compute_loss, [0, 1])


@pytest.mark.parametrize("family", [weibull, user_weibull])
def test_fit_with_infinite_bounds_and_zero_entry_matches_scipy(family, visits):
    frame, reference = visits
    fit = jaxml.fit(delayed_entry(censored(family, "interval")), *frame.values())
    assert fit.converged
    assert_allclose(list(fit.params.values()), np.exp(reference.x), rtol=1e-5)


def test_formula_reads_bounds_and_predicts_without_them(visits):
    frame, reference = visits
    model = delayed_entry(INTERVAL_WEIBULL)
    fit = jaxml.fit_formula(model, "`from` ~ 1", frame, upper="to", entry="joined")
    assert_allclose(fit.loglik, -reference.fun)
    mean = stats.weibull_min(np.exp(reference.x[0]), scale=np.exp(reference.x[1])).mean()
    assert_allclose(fit.predict({"other": [1]}), mean, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (INTERVAL_WEIBULL, ([1, 3], [2, 2]), "row 1 .*lower = 3, upper = 2.*not be above upper"),
        (INTERVAL_WEIBULL, ([1, -9], [2, 2]), "row 1 .*above 0"),
        (INTERVAL_WEIBULL, ([1, 0], [2, 0]), "row 1 .*above 0"),
        (
            INTERVAL_WEIBULL,
            ([1, 2], [2, None]),
            "upper has a missing value .* row 1; an open end is inf",
        ),
        (censored(gaussian, "interval"), ([1, inf], [2, inf]), "row 1"),
        (censored(poisson, "interval"), ([1, 1.5], [2, 3]), "row 1 .*whole"),
        (delayed_entry(weibull), ([2, 2], [1, 3]), "row 1 .*entry must not be after y"),
        (delayed_entry(poisson), ([2, 2], [1, 2]), "row 1 .*entry must be below y"),
    ],
)
def test_row_outside_support_is_reported(model, data, message):
    with pytest.raises(ValueError, match=message):
        model.validate_data(data)


def test_support_error_names_frame_row_and_columns():
    frame = {"a": [1, None, 1, 3], "b": [inf, 2, 2, 2]}
    with pytest.raises(ValueError, match=r"row 3 .*a = 3, b = 2"):
        jaxml.fit_formula(INTERVAL_WEIBULL, "a ~ 1", frame, upper="b", missing="drop")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: censored(delayed_entry(weibull)), "censor first"),
        (lambda: censored(INTERVAL_WEIBULL), "censored already"),
        (lambda: censored(censored(weibull), "interval"), "censored already"),
        (lambda: delayed_entry(censored(weibull, "left")), 'side="interval"'),
        (lambda: delayed_entry(delayed_entry(weibull)), "entry already"),
        (lambda: jaxml.truncated(delayed_entry(weibull), 1), "truncate first"),
    ],
)
def test_invalid_compositions_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_tails_take_lists_grids_and_tracers():
    params = {"shape": 2, "rate": 0.5}
    distribution = stats.gamma(2, scale=2)
    y = [0, 1, 30, inf]
    assert_allclose(gamma.log_sf(params, y), distribution.logsf(y))
    assert_allclose(jax.jit(gamma.log_cdf)(params, np.array(y)), distribution.logcdf(y))
    times = np.array([[1.0], [2], [3]])
    assert_allclose(
        regression(weibull).log_cdf(REGRESSION_PARAMS, X, times), DISTRIBUTION.logcdf(times)
    )
    assert_allclose(
        regression(weibull).log_sf(REGRESSION_PARAMS, X[:, 0].tolist(), 2), DISTRIBUTION.logsf(2)
    )
    assert_allclose(user_weibull.log_sf({"k": 2, "s": 1}, [1, 2]), [-1, -4])


def test_tails_broadcast_parameters():
    actual = gaussian.log_cdf({"mu": LOWER, "sigma": 2.0}, ENTRY)
    assert_allclose(actual, stats.norm.logcdf(ENTRY, LOWER, 2))


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("family", ["weibull", "loglogistic", "lognormal"])
def test_nonincreasing_failure_proportions_give_pooled_survival_or_nan(family):
    time = np.repeat([6, 12], 50)
    failed = np.r_[np.arange(50) < 16, np.arange(50) < 14]
    model = jaxml.censored(getattr(jaxml, family), "interval")
    fit = jaxml.fit(model, np.where(failed, 0, time), np.where(failed, time, np.inf))
    assert fit.status == jaxml.Status.BOUNDARY
    assert_allclose(np.nan_to_num(fit.survival([6, 12]).estimate, nan=0.7), 0.7, 1e-3)
    assert not fit.quantile(0.5).estimate < np.inf


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_single_inspection_identifies_survival_only_at_that_time():
    failed = np.arange(100) < 30
    model = jaxml.censored(jaxml.weibull, "interval")
    fit = jaxml.fit(model, np.where(failed, 0, 6), np.where(failed, 6, np.inf))
    estimate, se = fit.survival([0, 6, 12])
    assert_allclose(estimate, [1, 0.7, np.nan], 1e-6)
    assert_allclose(se[1:], [np.sqrt(0.21 / 100), np.nan], 1e-5)
