"""Zero-inflated and hurdle models."""

import dataclasses

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxml
from jaxml import Status, hurdle, poisson, zero_inflated
from jaxml.parameters.constraints import Positive, Unit
from jaxml.parameters.linked_values import replace_unconstrained_value

COUNTS = np.arange(60)

geometric = jaxml.Model(
    lambda p, y: jnp.log(p["p"]) + y * jnp.log1p(-p["p"]), {"p": jaxml.unit(0.5)}, discrete=True
)


def compute_expected_pmf(combinator, base_pmf, zero):
    scaled_pmf = (
        base_pmf if combinator is zero_inflated else np.r_[0, base_pmf[1:]] / base_pmf[1:].sum()
    )
    return zero * (COUNTS == 0) + (1 - zero) * scaled_pmf


@pytest.mark.parametrize("combinator", [zero_inflated, hurdle])
def test_pmf_tails_mean_and_draws_match_reference(combinator):
    model = combinator(poisson)
    for rate in 2.5, 0.1:
        params = {"rate": rate, "zero": 0.3}
        expected_pmf = compute_expected_pmf(combinator, stats.poisson.pmf(COUNTS, rate), 0.3)
        assert_allclose(model.loglik(params, COUNTS[:9]), np.log(expected_pmf[:9]).sum())
        assert_allclose(
            np.exp(model.log_cdf(params, range(-1, 9))), np.r_[0, expected_pmf.cumsum()[:9]]
        )
        assert_allclose(
            np.exp(model.log_sf(params, range(9))), expected_pmf[::-1].cumsum()[::-1][1:10]
        )
        assert_allclose(model.predict(params), expected_pmf @ COUNTS)
        proportions = np.bincount(model.sample(0, params, 20_000), minlength=60) / 20_000
        # The Dvoretzky-Kiefer-Wolfowitz bound at 1e-4.
        assert np.abs((proportions - expected_pmf).cumsum()).max() < np.sqrt(np.log(2e4) / 40_000)


@pytest.mark.parametrize("combinator", [zero_inflated, hurdle])
def test_derivatives_match_mpmath(
    combinator, jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    points = [
        (unconstrained, y)
        for unconstrained in [(1, 0.3), (1, -40), (1, 40), (5, -3), (-9, 1)]
        for y in (0, 2)
    ]

    def compute_log_prob(unconstrained, y):
        params = replace_unconstrained_value(
            replace_unconstrained_value({}, "rate", Positive(), unconstrained[0]),
            "zero",
            Unit(),
            unconstrained[1],
        )
        return combinator(poisson).log_prob(params, y)

    for actual, (point, y) in zip(
        jax_derivatives(compute_log_prob, *zip(*points, strict=True)), points, strict=True
    ):

        def compute_reference(log_rate, logit, y=y):
            rate = mp.exp(log_rate)
            zero = mp.sigmoid(logit)
            mass = rate**y * mp.exp(-rate) / mp.factorial(y)
            mass = mass if combinator is zero_inflated else (y > 0) * mass / -mp.expm1(-rate)
            return mp.log(zero * (y == 0) + (1 - zero) * mass)

        assert_derivatives_close(
            actual, mpmath_derivatives(compute_reference, point), 1e-8, (point, y)
        )


@pytest.mark.parametrize("combinator", [zero_inflated, hurdle])
def test_user_model_and_binomial_match_reference(combinator):
    expected_pmf = compute_expected_pmf(combinator, stats.geom.pmf(COUNTS + 1, 0.4), 0.2)
    assert_allclose(
        combinator(geometric).loglik({"p": 0.4, "zero": 0.2}, [0, 3]),
        np.log(expected_pmf[[0, 3]]).sum(),
    )
    expected_pmf = compute_expected_pmf(combinator, stats.binom.pmf(COUNTS, 5, 0.4), 0.2)
    params = {"p": 0.4, "zero": 0.2}
    assert_allclose(
        combinator(jaxml.binomial).loglik(params, [0, 3], [5, 5]),
        np.log(expected_pmf[[0, 3]]).sum(),
    )
    assert_allclose(combinator(jaxml.binomial).predict(params, [5, 0]), [expected_pmf @ COUNTS, 0])


def test_formulas_for_count_and_zero_parts_match_scipy():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = rng.poisson(np.exp(1 + 0.3 * x)) * (rng.logistic(size=300) > x - 1)

    def compute_loss(point):
        zero = stats.logistic.cdf(point[2] + point[3] * x)
        mass = stats.poisson.pmf(y, np.exp(point[0] + point[1] * x))
        return -np.log(zero * (y == 0) + (1 - zero) * mass).sum()

    model = zero_inflated(jaxml.regression(poisson))
    fit = jaxml.fit_formula(model, "y ~ x", {"x": x, "y": y}, formulas={"zero": "~ x"})
    assert list(fit.params) == ["Intercept", "x", "zero:Intercept", "zero:x"]
    assert_allclose(
        list(fit.params.values()), optimize.minimize(compute_loss, [1, 0.3, -1, 1]).x, atol=1e-5
    )


@pytest.mark.parametrize("formulas", [{}, {"zero": "~ x"}])
def test_inflation_without_zeros_is_at_boundary(formulas):
    frame = {"y": [1, 2, 3, 1, 2, 3, 4, 2], "x": [0, 0, 0, 0, 1, 1, 1, 1]}
    with pytest.warns(jaxml.FitWarning, match="zero"):
        fit = jaxml.fit_formula(zero_inflated(poisson), "y ~ x", frame, formulas=formulas)
    assert fit.status == Status.BOUNDARY
    assert_allclose(fit.params["x"], np.log(11 / 7), rtol=1e-6)


def test_hurdle_with_only_ones_has_zero_rate():
    with pytest.warns(jaxml.FitWarning, match="rate = 0"):
        fit = jaxml.fit(hurdle(poisson), [0, 1, 1, 1])
    assert_allclose(fit.params["zero"], 0.25)
    assert_allclose(fit.predict(), 0.75)
    assert_allclose(fit.survival([0, 1]).estimate, [0.75, 0])


@pytest.mark.parametrize("log_rate", [-30.0, -800.0, -np.inf])
def test_hurdle_tends_to_bernoulli_as_rate_tends_to_zero(log_rate):
    model = hurdle(poisson)
    params = replace_unconstrained_value({"zero": 0.25}, "rate", Positive(), log_rate)
    assert_allclose(model.mean(params), 0.75)
    assert_allclose(np.exp([model.log_prob(params, y) for y in (0.0, 1.0)]), [0.25, 0.75])
    tails = [model.log_sf(params, y) for y in (-1.0, 0.0, 1.0)]
    assert_allclose(np.exp(tails), [1, 0.75, 0], atol=1e-13)
    draws = jax.vmap(model.sampler, (0, None))(jax.random.split(jax.random.key(0), 2000), params)
    assert draws.max() == 1
    assert stats.binomtest(int(draws.sum()), 2000, 0.75).pvalue > 1e-4


def test_group_of_zeros_and_ones_has_correct_mean_and_effect():
    y = np.array([[0, 0, 1, 2, 3, 4, 2, 5], [0, 0, 0, 1, 1, 1, 1, 1]])
    frame = {"g": ["a"] * 8 + ["b"] * 8, "y": y.ravel()}
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_formula(hurdle(poisson), "y ~ g", frame, formulas={"zero": "~ g"})
    assert_allclose(fit.predict(), y.mean(1).repeat(8))
    assert_allclose(fit.effects().estimate["g[b]"], y[1].mean() - y[0].mean())


@pytest.mark.parametrize(
    ("family", "extra_params", "log_ratio"),
    [
        (poisson, {}, np.log(1 / 2)),
        (jaxml.negative_binomial, {"size": 2.0}, np.log(3 / 4)),
        (dataclasses.replace(poisson, log_sf=None, log_cdf=None), {}, np.log(1 / 2)),
    ],
)
def test_hurdle_pmf_is_accurate_when_rate_underflows(family, extra_params, log_ratio):
    """As the mean goes to 0, P(2) / P(1) is the mean times a ratio."""
    model = jaxml.regression(hurdle(family))
    for log_mean in -40.0, -400.0, -710.0, -800.0:
        params = {"intercept": log_mean, "coef": [0.0], "zero": 0.25, **extra_params}
        actual = [model.loglik(params, np.zeros((1, 1)), [y]) for y in (1, 2)]
        assert_allclose(actual, np.log(0.75) + np.array([0, log_mean + log_ratio]), rtol=1e-12)


def test_hurdle_hessian_is_accurate_at_tiny_rate():
    def compute_log_prob(log_rate):
        return hurdle(poisson).log_prob(
            replace_unconstrained_value({"zero": 0.5}, "rate", Positive(), log_rate), 1.0
        )

    points = np.array([-17.0, -19.0, -40.0, -400.0, -800.0])
    assert_allclose(jax.vmap(jax.hessian(compute_log_prob))(points), -np.exp(points) / 2, rtol=1e-6)


def test_negative_binomial_hurdle_reaches_log_series_limit():
    # The emergency visits of NMES1988, in R's AER.
    y = np.repeat([0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 12], [3602, 588, 137, 54, 11, 7, 2, 1, 2, 1, 1])
    reference = optimize.minimize_scalar(
        lambda p: -stats.logser.logpmf(y[y > 0], p).sum(), bounds=(0, 1), options={"xatol": 1e-10}
    )
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(hurdle(jaxml.negative_binomial), y)
    assert fit.status == Status.BOUNDARY
    assert_allclose(
        fit.loglik, stats.bernoulli.logpmf(y == 0, np.mean(y == 0)).sum() - reference.fun
    )
    assert_allclose(fit.predict(), y.mean(), rtol=1e-6)


def test_continuous_family_gives_two_part_model():
    y = np.array([0, 0, 1.0, 2.5, 4, 0.7, 0, 3])
    model = hurdle(jaxml.gamma)
    fit = jaxml.fit_formula(model, "y ~ 1", {"y": y})
    assert_allclose(fit.params["shape"], stats.gamma.fit(y[y > 0], floc=0)[0], rtol=1e-6)
    assert_allclose([fit.params["zero"], fit.predict({"y": [0]})[0]], [3 / 8, y.mean()])
    params = {"mu": 1, "sigma": 2, "zero": 0.3}
    expected = 0.7 * stats.norm.cdf([-1, 0, 2], 1, 2) + [0, 0.3, 0.3]
    assert_allclose(np.exp(zero_inflated(jaxml.gaussian).log_cdf(params, [-1, 0, 2])), expected)


@pytest.mark.parametrize(
    ("family", "build_distribution"),
    [
        (jaxml.exponential, lambda p: stats.expon(scale=1 / p["rate"])),
        (
            dataclasses.replace(jaxml.gamma, log_cdf=None),
            lambda p: stats.gamma(p["shape"], scale=1 / p["rate"]),
        ),
        (jaxml.gamma, lambda p: stats.gamma(p["shape"], scale=1 / p["rate"])),
        (jaxml.gaussian, lambda p: stats.norm(p["mu"], p["sigma"])),
    ],
)
def test_two_part_residuals_and_quantiles_include_point_mass(family, build_distribution):
    rng = np.random.default_rng(0)
    y = rng.gamma(2, 3, 200) * (rng.random(200) > 0.4)
    fit = jaxml.fit(zero_inflated(family), y)
    zero = np.mean(y == 0)
    base_distribution = build_distribution(fit.params)
    zero_fraction = np.where(y == 0, np.random.default_rng(3).random(200), 1)
    expected = (1 - zero) * base_distribution.cdf(y) + zero * zero_fraction
    assert_allclose(stats.norm.cdf(fit.residuals(seed=3)), expected, rtol=1e-6)
    quantiles = fit.quantile([0.2, 0.9])
    assert_allclose(
        quantiles.estimate, [0, base_distribution.ppf((0.9 - zero) / (1 - zero))], rtol=1e-6
    )
    assert quantiles.se[0] == 0 < quantiles.se[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dataclasses.replace(geometric, discrete=False), "discrete=True"),
        (jaxml.censored(poisson), "zeros first"),
        (jaxml.categorical, "not a number"),
        (hurdle(poisson), "named zero already"),
    ],
)
def test_unsupported_models_raise(model, message):
    with pytest.raises(ValueError, match=message):
        zero_inflated(model)


@pytest.mark.parametrize("has_zeros", [True, False])
def test_zero_truncated_negative_binomial_regression_reaches_log_series_limit(has_zeros):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=400)
    y = stats.logser.rvs(1 / (1 + np.exp(-x - 1.5 * rng.normal(size=400))), random_state=rng)

    def build_distribution(point):
        return stats.logser(1 / (1 + np.exp(-point[0] - point[1] * x)))

    reference_point = optimize.minimize(
        lambda point: -build_distribution(point).logpmf(y).sum(), [0, 1], tol=1e-10
    ).x
    if has_zeros:
        model = hurdle(jaxml.negative_binomial)
        data = (np.r_[x, x], np.r_[y, 0 * y])
    else:
        model = jaxml.truncated(jaxml.negative_binomial, 1)
        data = (x, y)
    with pytest.warns(jaxml.FitWarning, match="size = 0"):
        fit = jaxml.fit(jaxml.regression(model), *data)
    assert fit.status == Status.BOUNDARY
    assert_allclose(fit.params["coef"], reference_point[1], 1e-5)
    assert_allclose(
        fit.predict(x) * (1 + has_zeros), build_distribution(reference_point).mean(), 1e-5
    )
    assert_allclose(
        fit.survival(2, x).estimate * (1 + has_zeros),
        build_distribution(reference_point).sf(2),
        1e-5,
    )
