"""Censoring, truncation and mixtures: alone, combined, in regressions and on a user's model."""

import pickle

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxml
from jaxml.models.combinators.censored import censored
from jaxml.models.combinators.mixture import mixture
from jaxml.models.combinators.regression import linear, regression
from jaxml.models.combinators.truncated import truncated
from jaxml.models.families.beta import beta
from jaxml.models.families.binomial import binomial
from jaxml.models.families.exponential import exponential
from jaxml.models.families.gamma import gamma
from jaxml.models.families.gaussian import gaussian
from jaxml.models.families.laplace import laplace
from jaxml.models.families.lognormal import lognormal
from jaxml.models.families.poisson import poisson
from jaxml.models.families.student_t import student_t
from jaxml.models.families.weibull import weibull
from jaxml.models.model import Model
from jaxml.parameters.constraints import Positive, positive
from jaxml.parameters.linked_values import replace_unconstrained_value

Y = np.array([1.0, 2, 3, 4, 4])
FLAGS = np.array([False, False, False, True, True])
X = np.array([[0.5], [-1], [0], [2], [1]])
NORMAL_PARAMS = {"mu": 1.0, "sigma": 2.0}
REGRESSION_PARAMS = {"intercept": 0.5, "coef": [0.3]}
MIXTURE_PARAMS = {"weights": [0.3, 0.7], "mu1": -2.0, "sigma1": 0.5, "mu2": 3.0, "sigma2": 1.0}

rayleigh_without_tails = Model(
    lambda params, y: jnp.log(2 * y / params["s"] ** 2) - (y / params["s"]) ** 2,
    {"s": positive(1.0)},
    name="rayleigh",
)
rayleigh = Model(
    rayleigh_without_tails.log_prob,
    rayleigh_without_tails.params,
    log_sf=lambda params, y: -((y / params["s"]) ** 2),
)


def evaluate_normal_mixture(method, y):
    return 0.3 * getattr(stats.norm(-2, 0.5), method)(y) + 0.7 * getattr(stats.norm(3), method)(y)


def compute_right_censored_logliks(distribution):
    return np.where(FLAGS, distribution.logsf(Y), distribution.logpdf(Y))


MEANS = np.exp(0.5 + 0.3 * X[:, 0])
PROBABILITIES = special.expit(0.5 + 0.3 * X[:, 0])
LIKELIHOODS = {
    "left": (
        censored(gaussian, "left"),
        NORMAL_PARAMS,
        (Y, FLAGS),
        np.where(FLAGS, stats.norm.logcdf(Y, 1, 2), stats.norm.logpdf(Y, 1, 2)),
    ),
    "both sides": (
        censored(censored(gaussian), "left"),
        NORMAL_PARAMS,
        (Y, FLAGS, Y == 1),
        np.where(Y == 1, np.log(0.5), compute_right_censored_logliks(stats.norm(1, 2))),
    ),
    "censored count includes its own value": (
        censored(binomial),
        {"p": 0.4},
        (Y, np.full(5, 4), FLAGS),
        stats.binom.logpmf(Y, 4, 0.4),
    ),
    "regression of censored": (
        regression(censored(exponential), offset=True),
        REGRESSION_PARAMS,
        (X, Y, FLAGS, np.log(Y)),
        compute_right_censored_logliks(stats.expon(scale=MEANS * Y)),
    ),
    "censored regression": (
        censored(regression(gamma, offset=True)),
        REGRESSION_PARAMS | {"shape": 2.0},
        (X, Y, np.log(Y), FLAGS),
        compute_right_censored_logliks(stats.gamma(2, scale=MEANS * Y / 2)),
    ),
    "beta regression": (
        regression(beta),
        REGRESSION_PARAMS | {"precision": 7.0},
        (X, Y / 5),
        stats.beta.logpdf(Y / 5, 7 * PROBABILITIES, 7 * (1 - PROBABILITIES)),
    ),
    "far in the upper tail": (
        truncated(gaussian, 100, 110),
        NORMAL_PARAMS,
        (100 + Y,),
        stats.truncnorm.logpdf(100 + Y, 49.5, 54.5, 1, 2),
    ),
    "far in the lower tail": (
        truncated(gaussian, -110, -100),
        NORMAL_PARAMS,
        (-100 - Y,),
        stats.truncnorm.logpdf(-100 - Y, -55.5, -50.5, 1, 2),
    ),
    "regression of zero-truncated counts": (
        regression(truncated(poisson, 1)),
        REGRESSION_PARAMS,
        (X, Y),
        stats.poisson.logpmf(Y, MEANS) - np.log1p(-np.exp(-MEANS)),
    ),
    "truncated regression": (
        truncated(linear, high=5),
        REGRESSION_PARAMS | {"sigma": 2.0},
        (X, Y),
        stats.norm.logpdf(Y, np.log(MEANS), 2) - stats.norm.logcdf(5, np.log(MEANS), 2),
    ),
    "truncated and censored": (
        truncated(censored(gaussian), 0, 6),
        NORMAL_PARAMS,
        (Y, FLAGS),
        compute_right_censored_logliks(stats.truncnorm(-0.5, 2.5, 1, 2)),
    ),
    "censored mixture": (
        censored(mixture(gaussian, gaussian)),
        MIXTURE_PARAMS,
        (Y, FLAGS),
        np.log(
            np.where(FLAGS, evaluate_normal_mixture("sf", Y), evaluate_normal_mixture("pdf", Y))
        ),
    ),
    "mixture of regressions": (
        mixture(regression(poisson), regression(poisson, intercept=False)),
        {"weights": [0.3, 0.7], "intercept1": 0.5, "coef1": [0.3], "coef2": [1.0]},
        (X, Y),
        np.log(0.3 * stats.poisson.pmf(Y, MEANS) + 0.7 * stats.poisson.pmf(Y, np.exp(X[:, 0]))),
    ),
    "regression of a mixture's weights": (
        regression(mixture(poisson, poisson), on="weights"),
        {"intercept": [0.5], "coef": [[0.3]], "rate1": 1.0, "rate2": 4.0},
        (X, Y),
        np.log(
            (1 - PROBABILITIES) * stats.poisson.pmf(Y, 1) + PROBABILITIES * stats.poisson.pmf(Y, 4)
        ),
    ),
    "mixture of a mixture": (
        mixture(mixture(exponential, exponential), rayleigh),
        {"weights": [0.4, 0.6], "weights1": [0.5, 0.5], "rate1_1": 1, "rate2_1": 2, "s2": 3},
        (Y,),
        np.log(0.2 * np.exp(-Y) + 0.4 * np.exp(-2 * Y) + 0.6 * stats.weibull_min.pdf(Y, 2, 0, 3)),
    ),
    "a user's model": (
        censored(truncated(rayleigh, 0.5)),
        {"s": 3.0},
        (Y, FLAGS),
        compute_right_censored_logliks(stats.truncweibull_min(2, 0.5 / 3, np.inf, scale=3)),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihood_matches_scipy(name):
    model, params, data, expected_logliks = LIKELIHOODS[name]
    assert_allclose(model.loglik(params, *data), expected_logliks.sum(), rtol=1e-11)


def test_censored_gamma_has_the_exact_hessian(
    jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    def compute_loglik(unconstrained):
        params = replace_unconstrained_value(
            replace_unconstrained_value({}, "shape", Positive(), unconstrained[0]),
            "rate",
            Positive(),
            unconstrained[1],
        )
        return jax.vmap(censored(gamma).log_prob, (None, 0, 0))(params, Y, FLAGS).sum()

    def compute_reference(log_a, log_rate):
        a = mp.exp(log_a)
        rate = mp.exp(log_rate)
        uncensored_product = mp.fprod(rate**a * y ** (a - 1) * mp.exp(-rate * y) for y in (1, 2, 3))
        return mp.log(uncensored_product * mp.gammainc(a, 4 * rate) ** 2 / mp.gamma(a) ** 5)

    points = [[0, 0], [np.log(2), -0.5]]
    for actual, point in zip(jax_derivatives(compute_loglik, points), points, strict=True):
        assert_derivatives_close(actual, mpmath_derivatives(compute_reference, point), 1e-10)


def test_unselected_censoring_branch_adds_no_nan(jax_derivatives):
    # At y = 0 this density is -inf, with a NaN gradient, while the survival is 1.
    def compute_log_prob(s, y):
        return censored(rayleigh).log_prob({"s": s[0]}, y, 1.0)

    ((value, gradient, hessian),) = jax_derivatives(compute_log_prob, [[2.0]], [0.0])
    assert (value, gradient.item(), hessian.item()) == (0, 0, 0)


def test_row_outside_one_component_support_uses_other_components():
    model = mixture(gaussian, lognormal)
    params = {
        "weights": jnp.array([0.25, 0.75]),
        "mu1": 0.0,
        "sigma1": 1.0,
        "mu2": 0.0,
        "sigma2": 1.0,
    }
    value, gradient = jax.jit(jax.value_and_grad(model.log_prob))(params, -2.0)
    assert_allclose(value, np.log(0.25 * stats.norm.pdf(-2)))
    assert_allclose([gradient[name] for name in ("mu1", "mu2", "sigma2")], [-2, 0, 0])
    start = model.start(np.ones(4), np.array([-3.0, -1, np.e, np.e**3]))
    assert_allclose([start[name][0] for name in ("mu1", "mu2", "sigma2")], [-2, 2, 1])


def test_limit_outside_support_leaves_gradient_unchanged():
    def compute_gradient(model):
        return jax.jit(jax.grad(model.log_prob))({"shape": 1.5, "scale": 2.0}, 1.0)

    actual = compute_gradient(truncated(weibull, 0, 3))
    expected = compute_gradient(truncated(weibull, high=3))
    assert_allclose(list(actual.values()), list(expected.values()))


def compute_truncated_reference(distribution, low, high):
    """Return the CDF and mean of a SciPy distribution truncated to [`low`, `high`]."""
    lower_cdf = distribution.cdf(low - 1 if hasattr(distribution, "pmf") else low)
    mean = distribution.expect(lb=low, ub=high, conditional=True)
    return lambda y: (distribution.cdf(y) - lower_cdf) / (distribution.cdf(high) - lower_cdf), mean


NORMAL_TAIL = stats.truncnorm(40, np.inf, 1, 2)
DISTRIBUTIONS = {
    "far tail": (truncated(gaussian, 81), NORMAL_PARAMS, NORMAL_TAIL.cdf, NORMAL_TAIL.mean()),
    "nonsmooth density": (
        truncated(laplace, -1, 6),
        {"mu": 0.0, "scale": 2.0},
        compute_truncated_reference(stats.laplace(0, 2), -1, 6)[0],
        (3 * np.exp(-0.5) - 8 * np.exp(-3)) / (2 - np.exp(-0.5) - np.exp(-3)),
    ),
    "support narrower than limits": (
        truncated(exponential, high=2),
        {"rate": 1.0},
        stats.truncexpon(2).cdf,
        stats.truncexpon(2).mean(),
    ),
    "counts": (
        truncated(poisson, 1),
        {"rate": 2.0},
        *compute_truncated_reference(stats.poisson(2), 1, 60),
    ),
    "mixture": (
        mixture(gaussian, gaussian),
        MIXTURE_PARAMS,
        lambda y: evaluate_normal_mixture("cdf", y),
        1.5,
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_samples_and_mean_match_distribution(name):
    model, params, cdf, mean = DISTRIBUTIONS[name]
    y = model.sample(0, params, 1000)
    # The Dvoretzky-Kiefer-Wolfowitz bound at 1e-4.
    assert np.abs(stats.ecdf(y).cdf.evaluate(y) - cdf(y)).max() < np.sqrt(np.log(2e4) / 2000)
    assert model.support is None or np.all(model.support.holds(y))
    assert_allclose(model.predict(params), mean, rtol=1e-9)


def test_truncated_mean_of_a_heavy_tail():
    mean = jax.jit(lambda df: truncated(student_t, 0).mean({"df": df, "mu": 0.0, "sigma": 1.0}))
    assert_allclose([mean(2.0), mean(1.0)], [np.sqrt(2), np.nan], rtol=1e-9)


def test_mixture_start_splits_tied_counts():
    y = np.array([0.0, 0, 0, 0, 0, 0, 6, 10, 99])
    weights = np.r_[np.ones(8), 0]
    start = mixture(poisson, poisson).start(weights, y)
    assert 0 < start["rate1"][0] < 0.5
    assert start["rate2"][0] == 4


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (mixture(gaussian, lognormal, student_t), (Y - 2,)),
        (mixture(mixture(exponential, exponential), weibull), (Y,)),
        (mixture(regression(truncated(poisson, 1)), regression(poisson)), (None, Y - 1)),
        (truncated(mixture(binomial, binomial), 1), (Y, Y + 2)),
        (mixture(*[jaxml.multivariate_gaussian] * 2), (np.c_[Y, X],)),
        (jaxml.multivariate_gaussian, (np.c_[Y, 2 * Y],)),
    ],
)
def test_host_start_matches_traced_start_without_compilation(model, data, compilations):
    weights = np.array([1.0, 2, 1, 3, 0])
    host_start = model.start(weights, *data)
    assert not compilations
    assert not any(isinstance(value, jax.Array) for value in host_start.values())
    for name, value in jax.jit(model.start)(weights, *data).items():
        assert np.isfinite(value).all()
        assert_allclose(host_start[name], value, rtol=1e-10, atol=1e-14)


def test_combinators_reset_invalidated_fields():
    count_model = regression(poisson)
    for model in (
        censored(count_model),
        truncated(count_model, 1),
        mixture(count_model, count_model),
    ):
        assert [predictor.has_canonical_link for predictor in count_model.predictors] == [True]
        assert not any(predictor.has_canonical_link for predictor in model.predictors)
        assert pickle.loads(pickle.dumps(model)) is model
    for model in (censored(poisson), truncated(poisson, 1)):
        assert (model.canonical_link, model.estimator) == (None, None)
    assert censored(poisson).sampler is None
    assert censored(exponential).predict({"rate": 4}) == 0.25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: censored(rayleigh_without_tails), "rayleigh has no log-survival.*log_sf="),
        (lambda: censored(rayleigh, "left"), "log_cdf="),
        (lambda: censored(gaussian, "upper"), "side must be"),
        (lambda: censored(len), "needs a Model"),
        (lambda: censored(gaussian).loglik(NORMAL_PARAMS, Y, FLAGS * 1), "status == 0"),
        (lambda: truncated(rayleigh, high=2), "log_cdf="),
        (lambda: truncated(gaussian, 2, 1), "low < high"),
        (lambda: truncated(gaussian, Y), "one number"),
        (lambda: truncated(poisson, 1.2, 1.8), "no whole number"),
        (lambda: truncated(regression(censored(gaussian)), 0), "truncate first"),
        (lambda: truncated(gaussian, 2).loglik(NORMAL_PARAMS, Y), "row 0.*from 2 to inf"),
        (lambda: mixture(gaussian), "two or more"),
        (lambda: mixture(gaussian, linear), "same data"),
        (lambda: mixture(gaussian, poisson), "discrete"),
        (
            lambda: mixture(gaussian, gaussian).loglik(MIXTURE_PARAMS | {"weights": 1}, Y),
            "one entry",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_censored_weibull_fit_matches_scipy():
    y = 3 * np.random.default_rng(0).weibull(1.5, 200)
    flags = y > 4
    y = np.minimum(y, 4)
    fit = jaxml.fit(censored(weibull), y, flags)
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(y, flags), floc=0)
    assert_allclose([fit.params["shape"], fit.params["scale"]], [shape, scale], rtol=1e-4)


def test_batch_of_truncated_counts_solves_score_equation():
    counts = 1 + np.random.default_rng(0).poisson(1, (3, 40))
    fit = jaxml.fit_batch(truncated(poisson, 1), counts)
    roots = [optimize.brentq(lambda r, m=m: r / -np.expm1(-r) - m, 0.01, 9) for m in counts.mean(1)]
    assert_allclose(fit.params["rate"], roots, rtol=1e-6)


def test_mixture_of_regressions_recovers_true_params():
    model = mixture(linear, linear)
    design = np.random.default_rng(0).normal(size=(600, 1))
    first_component = {"intercept1": -2.0, "coef1": [0.5], "sigma1": 0.5}
    true_params = {
        "weights": [0.3, 0.7],
        **first_component,
        "intercept2": 3.0,
        "coef2": [-1.0],
        "sigma2": 1.0,
    }
    fit = jaxml.fit(model, design, model.sample(0, true_params, design))
    assert fit.converged
    for name, value in true_params.items():
        assert np.all(np.abs(fit.params[name] - np.array(value)) < 4 * fit.se[name])
