"""Every scalar family against SciPy, mpmath, its closed form and its own samples."""

import pickle
from collections.abc import Callable
from math import exp, log
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml.models.families.beta import beta
from jaxml.models.families.binomial import binomial
from jaxml.models.families.exponential import exponential
from jaxml.models.families.gamma import gamma
from jaxml.models.families.gaussian import gaussian
from jaxml.models.families.generalized_pareto import generalized_pareto
from jaxml.models.families.gev import gev
from jaxml.models.families.laplace import laplace
from jaxml.models.families.loglogistic import loglogistic
from jaxml.models.families.lognormal import lognormal
from jaxml.models.families.negative_binomial import negative_binomial
from jaxml.models.families.poisson import poisson
from jaxml.models.families.student_t import student_t
from jaxml.models.families.weibull import weibull
from jaxml.parameters.linked_values import replace_unconstrained_value

TRIALS = 12.0


class Family(NamedTuple):
    """A family and its reference implementations.

    `density` and `cdf` take the constrained parameters, then a row. Each entry of `points` and
    `density_points` is `(unconstrained_values, *row)`.
    """

    model: object
    true_params: dict
    scipy: Callable
    density: Callable
    cdf: Callable
    points: list
    density_points: tuple = ()

    def build_covariates(self, row_count):
        return [np.full(row_count, TRIALS)] * len(self.model.covariate_indices)

    def draw_data(self, row_count):
        y = self.scipy(**self.true_params).rvs(row_count, random_state=np.random.default_rng(1))
        return [y.astype(float), *self.build_covariates(row_count)]


class Fisk(type(stats.fisk)):
    """Overrides SciPy's log-survival function, which loses precision by subtraction."""

    def _logsf(self, x, c):
        return stats.logistic.logsf(c * np.log(x))


def compute_t_density(df, mu, sigma, y):
    kernel = (1 + ((y - mu) / sigma) ** 2 / df) ** (-(df + 1) / 2)
    return kernel / (sigma * mp.sqrt(df) * mp.beta(df / 2, 0.5))


def compute_t_cdf(df, mu, sigma, y):
    z = (y - mu) / sigma
    return (1 + mp.sign(z) * mp.betainc(0.5, df / 2, 0, z**2 / (df + z**2), regularized=True)) / 2


def compute_binomial_pmf(p, y, trials):
    return mp.binomial(trials, y) * p**y * (1 - p) ** (trials - y)


def compute_negative_binomial_pmf(mu, size, y):
    return mp.rf(size, y) / mp.factorial(y) * (size / (size + mu)) ** size * (mu / (size + mu)) ** y


def compute_pareto_survival(shape, z):
    """Return (1 + shape z)^(-1 / shape)."""
    return mp.exp(-mp.log1p(shape * z) / shape if shape else -z)


def compute_gev_density(mu, sigma, shape, y):
    hazard = compute_pareto_survival(shape, (y - mu) / sigma)
    return hazard ** (1 + shape) * mp.exp(-hazard) / sigma


def build_discrete_cdf(pmf, parameter_count):
    """Return the CDF of the discrete `pmf`, which takes `parameter_count` parameters."""
    return lambda *arguments: mp.fsum(
        pmf(*arguments[:parameter_count], k, *arguments[parameter_count + 1 :])
        for k in range(int(arguments[parameter_count]) + 1)
    )


FAMILIES = [
    Family(
        gaussian,
        {"mu": 1.5, "sigma": 0.7},
        lambda mu, sigma: stats.norm(mu, sigma),
        lambda mu, sigma, y: mp.npdf(y, mu, sigma),
        lambda mu, sigma, y: mp.ncdf(y, mu, sigma),
        [((0, 0), 0), ((1, -1), 2), ((0, 0), -9), ((0, 0), 9), ((1e9, 0.2), 1e9 + 2)],
    ),
    Family(
        lognormal,
        {"mu": 0.5, "sigma": 0.7},
        lambda mu, sigma: stats.lognorm(sigma, scale=exp(mu)),
        lambda mu, sigma, y: mp.npdf(mp.log(y), mu, sigma) / y,
        lambda mu, sigma, y: mp.ncdf(mp.log(y), mu, sigma),
        [((0, 0), 1), ((1, -1), 2), ((0, 0), 1e-4), ((0, 4.3), 1e300)],
    ),
    Family(
        student_t,
        {"df": 4.0, "mu": 1.0, "sigma": 2.0},
        lambda df, mu, sigma: stats.t(df, mu, sigma),
        compute_t_density,
        compute_t_cdf,
        [
            ((0, 0, 0), 0),
            ((0, 0, 0), 0.7),
            ((log(4), 1, 0.5), -2),
            ((1, 0, 0), 5e-5),
            ((1, 0, 0), 1e8),
            ((-3, 0, 0), -30),
            ((8, 0, 0), 2),
            ((20, 0, 0), -0.5),
            ((40, 0, 0), 3),
        ],
        (((-12, 0, 0), 2), ((40, 0, 0), 1e4), ((40, 0, 0), 0)),
    ),
    Family(
        laplace,
        {"mu": -1.0, "scale": 2.0},
        lambda mu, scale: stats.laplace(mu, scale),
        lambda mu, b, y: mp.exp(-abs(y - mu) / b) / (2 * b),
        lambda mu, b, y: mp.exp((y - mu) / b) / 2 if y < mu else 1 - mp.exp((mu - y) / b) / 2,
        [((0, 0), 0.3), ((1, 1), -2), ((0, 0), 45), ((0, 0), -45)],
    ),
    Family(
        binomial,
        {"p": 0.3},
        lambda p: stats.binom(int(TRIALS), p),
        compute_binomial_pmf,
        build_discrete_cdf(compute_binomial_pmf, 1),
        [((0,), 0, 1), ((0,), 3, 10), ((1,), 9, 10), ((-40,), 0, 5), ((40,), 4, 5)],
        (((40,), 5, 5), ((0.3,), 0, 0), ((0,), 5e11 + 1e6, 1e12), ((-25,), 9, 1e12)),
    ),
    Family(
        poisson,
        {"rate": 3.5},
        lambda rate: stats.poisson(rate),
        lambda rate, y: rate**y * mp.exp(-rate) / mp.factorial(y),
        lambda rate, y: mp.gammainc(y + 1, rate, regularized=True),
        [((0,), 0), ((1,), 7), ((2,), 8), ((-40,), 0), ((-40,), 1), ((4,), 2), ((7,), 1100)],
        (((log(1234567),), 1235567), ((log(1e12),), 1e12 + 3e6), ((40,), 3)),
    ),
    Family(
        exponential,
        {"rate": 0.4},
        lambda rate: stats.expon(scale=1 / rate),
        lambda rate, y: rate * mp.exp(-rate * y),
        lambda rate, y: -mp.expm1(-rate * y),
        [((0,), 2), ((0,), 0.049), ((0,), 0.051), ((-40,), 2), ((1,), 20)],
        (((0.5,), 0), ((40,), 1)),
    ),
    Family(
        negative_binomial,
        {"mu": 4.0, "size": 2.5},
        lambda mu, size: stats.nbinom(size, size / (size + mu)),
        compute_negative_binomial_pmf,
        build_discrete_cdf(compute_negative_binomial_pmf, 2),
        [
            ((0, 0), 0),
            ((log(2), 0), 0),
            ((1, 1), 5),
            ((1, -3), 20),
            ((-12, 0), 0),
            ((1, 9), 4),
            ((1, 25), 0),
            ((1, 40), 6),
        ],
        (
            ((1, -40), 0),
            ((-40, 0), 0),
            ((-40, 1), 2),
            ((14, 40), 1.2e6),
            ((14, 1), 3e6),
            ((25, 0), 3),
        ),
    ),
    Family(
        weibull,
        {"shape": 1.7, "scale": 3.0},
        lambda shape, scale: stats.weibull_min(shape, scale=scale),
        lambda k, s, y: k / y * (y / s) ** k * mp.exp(-((y / s) ** k)),
        lambda k, s, y: -mp.expm1(-((y / s) ** k)),
        [((0, 0), 2), ((log(40), log(2e9)), 1.9e9), ((0, 40), 2), ((-3, 0), 1e-100), ((1, 0), 4)],
    ),
    Family(
        gamma,
        {"shape": 2.5, "rate": 0.8},
        lambda shape, rate: stats.gamma(shape, scale=1 / rate),
        lambda a, rate, y: (rate * y) ** a * mp.exp(-rate * y) / (y * mp.gamma(a)),
        lambda a, rate, y: mp.gammainc(a, 0, rate * y, regularized=True),
        [
            ((0, 0), 3),
            ((log(3), 0), 9),
            ((log(8), 1), 2),
            ((log(0.02), 0), 1e-300),
            ((log(0.02), 0), 0.9),
            ((log(0.02), 0), 1.1),
            ((1, -40), 2),
            ((log(2), 0), 70),
            ((log(1e4), log(100)), 101.5),
        ],
        (((25, 25), 1.00001), ((-40, 0), 2), ((40, 0), 2)),
    ),
    Family(
        beta,
        {"a": 2.0, "b": 5.0},
        lambda a, b: stats.beta(a, b),
        lambda a, b, y: y ** (a - 1) * (1 - y) ** (b - 1) / mp.beta(a, b),
        lambda a, b, y: mp.betainc(a, b, 0, y, regularized=True),
        [
            ((0, 0), 0.3),
            ((log(10), log(10)), 0.5),
            ((log(8.1), 1), 0.9),
            ((log(2), log(2e4)), 2e-4),
            ((-4, -3.5), 0.7),
            ((-4, 1), 1e-200),
            ((1, -1), 1 - 1e-12),
            ((6, 7), 0.28),
        ],
        (((25, 25), 0.50001), ((1, 40), 1e-17), ((-40, 0), 0.4)),
    ),
    Family(
        loglogistic,
        {"shape": 2.5, "scale": 3.0},
        lambda shape, scale: Fisk(a=0)(shape, scale=scale),
        lambda k, s, y: k / y * (y / s) ** k / (1 + (y / s) ** k) ** 2,
        lambda k, s, y: 1 / (1 + (y / s) ** -k),
        [((0, 0), 2), ((log(40), log(2e9)), 1.9e9), ((0, 40), 2), ((0, -40), 2), ((-3, 0), 1e-100)],
    ),
    Family(
        gev,
        {"mu": 2.0, "sigma": 1.5, "shape": 0.2},
        lambda mu, sigma, shape: stats.genextreme(-shape, mu, sigma),
        compute_gev_density,
        lambda mu, sigma, shape, y: mp.exp(-compute_pareto_survival(shape, (y - mu) / sigma)),
        [
            *(((0, 0, shape), 1.3) for shape in (0, 1e-9, -1e-4, 0.19, 0.2, -0.19, -0.2, -0.7)),
            ((0, 0, 0), -3),
            ((0, 0, 0), 40),
            ((1e9, 0.2, 0.1), 1e9 + 2),
            ((0, 0, 2), 1e12),
            ((0, 0, 0.5), -1.7),
        ],
    ),
    Family(
        generalized_pareto,
        {"sigma": 2.0, "shape": -0.1},
        lambda sigma, shape: stats.genpareto(shape, scale=sigma),
        lambda sigma, shape, y: compute_pareto_survival(shape, y / sigma) ** (1 + shape) / sigma,
        lambda sigma, shape, y: 1 - compute_pareto_survival(shape, y / sigma),
        [
            *(((0, shape), 1.3) for shape in (0, 1e-9, -1e-4, 0.19, 0.2, -0.19, -0.2, -0.7)),
            ((40, 0.3), 2),
            ((0, 0), 40),
            ((0, 2), 1e12),
        ],
        (((0.5, 0.1), 0),),
    ),
]

parametrize_families = pytest.mark.parametrize(
    "family", FAMILIES, ids=lambda family: family.model.name
)


def build_linked_params(model, unconstrained):
    params = {}
    for (name, parameter), value in zip(model.params.items(), unconstrained, strict=True):
        params = replace_unconstrained_value(params, name, parameter.constraint, value)
    return params


def constrain_with_mpmath(model, unconstrained):
    transforms = {"Constraint": lambda x: x, "Positive": mp.exp, "Unit": mp.sigmoid}
    kinds = [type(parameter.constraint).__name__ for parameter in model.params.values()]
    return [transforms[kind](x) for kind, x in zip(kinds, unconstrained, strict=True)]


@parametrize_families
def test_density_and_tails_match_scipy_inside_and_outside_support(family):
    model = family.model
    distribution = family.scipy(**family.true_params)
    interior_y = distribution.ppf([1e-6, 0.01, 0.3, 0.5, 0.8, 0.999, 1 - 1e-6])
    y = np.r_[interior_y, -3, -0.5, 0, 0.5, 1, 2.5, TRIALS, 14]

    def evaluate_functions(*row):
        return [f(family.true_params, *row) for f in (model.log_prob, model.log_cdf, model.log_sf)]

    density, log_cdf, log_sf = jax.jit(jax.vmap(evaluate_functions))(
        y, *family.build_covariates(len(y))
    )
    expected = (
        distribution.logpmf(interior_y) if model.discrete else distribution.logpdf(interior_y)
    )
    assert_allclose(density[: len(interior_y)], expected, rtol=1e-12)
    assert_allclose(log_cdf, distribution.logcdf(y), rtol=1e-12, atol=1e-15)
    assert_allclose(log_sf, distribution.logsf(y), rtol=1e-12, atol=1e-15)
    assert_allclose(
        model.mean(family.true_params, *[TRIALS] * len(model.covariate_indices)),
        distribution.mean(),
    )


@parametrize_families
def test_density_derivatives_match_mpmath(
    family, jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    model = family.model
    points = [*family.points, *family.density_points]
    results = jax_derivatives(
        lambda unconstrained, *row: model.log_prob(build_linked_params(model, unconstrained), *row),
        *zip(*points, strict=True),
    )
    for actual, (point, *row) in zip(results, points, strict=True):

        def compute_reference(*unconstrained, row=row):
            return mp.log(
                family.density(*constrain_with_mpmath(model, unconstrained), *map(mp.mpf, row))
            )

        assert_derivatives_close(
            actual, mpmath_derivatives(compute_reference, point), 1e-8, (point, row)
        )


@parametrize_families
def test_tail_derivatives_match_mpmath(
    family, jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    model = family.model
    points = [(point, is_upper, *row) for point, *row in family.points for is_upper in (0, 1)]

    def compute_log_tail(unconstrained, is_upper, *row):
        params = build_linked_params(model, unconstrained)
        return jnp.where(is_upper, model.log_sf(params, *row), model.log_cdf(params, *row))

    results = jax_derivatives(compute_log_tail, *zip(*points, strict=True))
    for actual, (point, is_upper, *row) in zip(results, points, strict=True):

        def compute_reference(*unconstrained, is_upper=is_upper, row=row):
            cdf = family.cdf(*constrain_with_mpmath(model, unconstrained), *map(mp.mpf, row))
            return mp.log(1 - cdf if is_upper else cdf)

        assert_derivatives_close(
            actual, mpmath_derivatives(compute_reference, point), 1e-6, (point, is_upper, row)
        )


@parametrize_families
def test_float32_stays_float32(family):
    model = family.model
    unconstrained = jnp.zeros(len(model.params), jnp.float32)
    data = [column.astype(np.float32) for column in family.draw_data(4)]

    def evaluate_functions(unconstrained, weights, *data):
        params = build_linked_params(model, unconstrained)
        row = [column[0] for column in data]
        values = [f(params, *row) for f in (model.log_prob, model.log_cdf, model.log_sf)]
        return values, model.start(weights, *data)

    results = jax.eval_shape(evaluate_functions, unconstrained, np.ones(4, np.float32), *data)
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype("float32")}


@parametrize_families
def test_start_is_moderate_and_ignores_padding(family, compilations):
    model = family.model
    y, *covariates = family.draw_data(16)
    boundary_value = 0.0 if model.discrete or model is exponential else 0.25
    half_mask = np.arange(16) < 8
    single_row_mask = np.arange(16) == 3
    cases = [
        (half_mask, y),
        (half_mask, np.where(half_mask, y, y.max())),
        (single_row_mask, y),
        (half_mask, np.full(16, y[0])),
        (half_mask, np.full(16, boundary_value)),
    ]
    weights, responses = (np.array(column, float) for column in zip(*cases, strict=True))
    host_starts = [
        model.start(row_weights, y, *covariates)
        for row_weights, y in zip(weights, responses, strict=True)
    ]
    jaxml.regression(model).start(weights[0], None, y, *covariates)
    assert not compilations
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(host_starts))
    traced_starts = jax.jit(
        jax.vmap(lambda row_weights, y: model.start(row_weights, y, *covariates))
    )(weights, responses)
    assert traced_starts.keys() == model.params.keys()
    for name, values in traced_starts.items():
        assert np.all(
            np.abs(model.params[name].constraint.to_unconstrained(np.asarray(values))) < 15
        )
        assert_allclose(values[0], values[1], rtol=1e-12)
        assert_allclose(values, [start[name] for start in host_starts], rtol=1e-12)


@parametrize_families
def test_samples_match_distribution_and_fit_recovers_true_params(family):
    model = family.model
    distribution = family.scipy(**family.true_params)
    covariates = family.build_covariates(3000)
    y = model.sample(0, family.true_params, *covariates, n=3000)
    # The Dvoretzky-Kiefer-Wolfowitz bound at 1e-4, which holds for counts too.
    assert np.abs(stats.ecdf(y).cdf.evaluate(y) - distribution.cdf(y)).max() < np.sqrt(
        log(2e4) / 6000
    )
    fit = jaxml.fit(model, y, *covariates)
    assert fit.converged
    for name, value in family.true_params.items():
        # A Laplace location has no curvature; its asymptotic standard error is scale / sqrt(n).
        se = 2 / np.sqrt(3000) if (model, name) == (laplace, "mu") else fit.se[name]
        assert abs(fit.params[name] - value) < 4 * se
    if model.estimator:
        assert_allclose(
            fit.loglik, model.loglik(model.closed_form(y, *covariates), y, *covariates), 1e-10
        )


CLOSED_FORMS = {
    gaussian: lambda y: stats.norm.fit(y),
    lognormal: lambda y: stats.norm.fit(np.log(y)),
    laplace: lambda y: stats.laplace.fit(y),
    binomial: lambda y: [y.mean() / TRIALS],
    poisson: lambda y: [y.mean()],
    exponential: lambda y: [1 / stats.expon.fit(y, floc=0)[1]],
}


@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if f.model.estimator], ids=lambda family: family.model.name
)
@pytest.mark.parametrize("weights", [[1] * 8, [3, 0, 1, 2, 0, 1, 1, 1]])
def test_closed_form_counts_weights_as_repeats(family, weights):
    data = family.draw_data(8)
    actual = family.model.closed_form(*data, weights=weights)
    assert_allclose(list(actual.values()), CLOSED_FORMS[family.model](np.repeat(data[0], weights)))


@parametrize_families
def test_pickles_by_name(family):
    assert pickle.loads(pickle.dumps(family.model)) is family.model


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (lognormal, [[1, 0]]),
        (weibull, [[1, -1]]),
        (gamma, [[1, 0]]),
        (loglogistic, [[1, 0]]),
        (generalized_pareto, [[0, -1]]),
        (exponential, [[0, -1]]),
        (beta, [[0.5, 1]]),
        (poisson, [[0, 1.5]]),
        (negative_binomial, [[0, -9]]),
        (binomial, [[2, 3], [2, 2]]),
    ],
)
def test_row_outside_support_is_reported(model, data):
    with pytest.raises(ValueError, match="row 1 is outside the support"):
        model.validate_data(data)


@pytest.mark.parametrize(
    ("model", "name", "boundary_value", "row", "expected_gradient"),
    [
        (poisson, "rate", 0.0, (0.0,), -1),
        (binomial, "p", 0.0, (0.0, 5.0), -5),
        (binomial, "p", 1.0, (5.0, 5.0), 5),
    ],
)
def test_zero_log_zero_has_a_finite_value_and_gradient(
    model, name, boundary_value, row, expected_gradient
):
    function = jax.jit(jax.value_and_grad(lambda x, *row: model.log_prob({name: x}, *row)))
    assert function(boundary_value, *row) == (0, expected_gradient)


def test_infinite_df_and_size_give_limiting_distributions():
    y = np.array([0.0, 1, 4])
    student_t_loglik = student_t.loglik({"df": np.inf, "mu": 1, "sigma": 2}, y)
    assert_allclose(student_t_loglik, stats.norm.logpdf(y, 1, 2).sum())
    negative_binomial_loglik = negative_binomial.loglik({"mu": 2, "size": np.inf}, y)
    assert_allclose(negative_binomial_loglik, stats.poisson.logpmf(y, 2).sum())


def test_cauchy_mean_is_nan():
    assert np.isnan(student_t.predict({"df": 1, "mu": 0, "sigma": 1}))


def test_student_t_start_ignores_outliers():
    start = student_t.start(jnp.ones(7), jnp.array([-1e12, 9, 10, 10.5, 11, 12, 1e8]))
    assert start["mu"] == 10.5
    assert 1 < start["sigma"] < 3


@pytest.mark.parametrize("weights", [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1], [5, 1, 0, 2, 2]])
def test_laplace_starts_at_the_median(weights):
    y = np.array([4, 1e-300, 9, -2, 1e200])
    start = jax.jit(laplace.start)(np.array(weights, float), y)
    assert start["mu"] == np.median(np.repeat(y, weights))


@pytest.mark.parametrize("rate", [101, 1e6, 1e12])
def test_poisson_draws_match_distribution_at_large_rates(rate):
    y = poisson.sample(0, {"rate": rate}, 40_000)
    distance = np.abs(stats.ecdf(y).cdf.evaluate(y[:500]) - stats.poisson.cdf(y[:500], rate))
    assert distance.max() < np.sqrt(log(2e4) / 80_000)
