"""Cases specific to `gev` and `generalized_pareto`: shape 0, a moving support, and no maximum."""

import warnings

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml import generalized_pareto, gev
from jaxml.models.special.ratios import (
    compute_expm1_ratio,
    compute_lgamma1m_ratio,
    compute_log1p_ratio,
)


@pytest.mark.parametrize(
    ("ratio", "numerator", "rtol"),
    [
        (compute_log1p_ratio, mp.log1p, [1e-14, 1e-10]),
        (compute_expm1_ratio, mp.expm1, [1e-14, 1e-9]),
        (compute_lgamma1m_ratio, lambda x: mp.loggamma(1 - x), [1e-12]),
    ],
)
def test_ratios_and_their_fourth_derivatives_are_smooth_through_zero(ratio, numerator, rtol):
    points = np.array(
        [0, 1e-9, -0.019, 0.021, 0.199, -0.199, 0.201, -0.201, 0.249, -0.249, 0.251, -0.251, 0.8]
    )
    fourth_derivative = jax.jacfwd(jax.jacfwd(jax.jacfwd(jax.jacfwd(ratio))))
    for function, order, tolerance in zip((ratio, fourth_derivative), (0, 4), rtol, strict=False):
        with mp.workdps(60):
            expected = [
                mp.diff(lambda x: numerator(x) / x, x + mp.mpf(1e-25), order) for x in points
            ]
        assert_allclose(jax.jit(jax.vmap(function))(points), np.array(expected, float), tolerance)


@pytest.mark.parametrize("shape", [-0.5, 0.0, 0.5])
def test_tails_and_means_match_scipy_inside_and_outside_support(shape):
    y = [-np.inf, -3, 0, 1, 3, np.inf]
    params = {"sigma": 1, "shape": shape}
    distributions = stats.genextreme(-shape), stats.genpareto(shape)
    for model, distribution, extra_params in zip(
        (gev, generalized_pareto), distributions, ({"mu": 0}, {}), strict=True
    ):
        assert_allclose(np.exp(model.log_cdf(params | extra_params, y)), distribution.cdf(y))
        assert_allclose(np.exp(model.log_sf(params | extra_params, y)), distribution.sf(y))
        assert_allclose(model.predict(params | extra_params), distribution.mean())
        assert model.predict(params | extra_params | {"shape": 1.5}) == np.inf


def test_regression_with_offset_starts_inside_support():
    x = np.linspace(-1, 1, 300)
    y = stats.genextreme(0.3, 40 * x, 2).rvs(random_state=np.random.default_rng(0))
    fit = jaxml.fit(jaxml.regression(gev, offset=True), x, y, -20 * x)
    assert fit.converged
    assert abs(fit.params["coef"][0] - 60) < 4 * fit.se["coef"][0]


@pytest.mark.parametrize("model", [gev, generalized_pareto])
def test_shape_below_minus_one_has_no_maximum(model):
    y = stats.genpareto(-2).ppf(np.linspace(0.05, 0.95, 12))
    with pytest.warns(jaxml.FitWarning, match="shape below -1 there is no maximum"):
        assert not jaxml.fit(model, y).converged


def test_shape_diverges_with_few_rows():
    with pytest.warns(jaxml.FitWarning, match="lower end of the range nears the least value"):
        assert not jaxml.fit(gev, [1, 2, 4], max_steps=100).converged


@pytest.mark.parametrize("shape", [-0.8, -0.3, 2.0])
@pytest.mark.parametrize("model", [gev, generalized_pareto])
def test_fixed_shape_starts_inside_support(rng, model, shape):
    y = 100 * np.exp(rng.gumbel(size=100) / 2)
    distribution = stats.genextreme
    scipy_fixed = {"f0": -shape}
    if model is generalized_pareto:
        distribution = stats.genpareto
        scipy_fixed = {"f0": shape, "floc": 0}
    fit = jaxml.fit(model, y, fixed={"shape": shape})
    regression_fit = jaxml.fit(
        jaxml.regression(model), np.arange(100) % 2, y, fixed={"shape": shape}
    )
    assert fit.converged
    assert (
        regression_fit.loglik
        >= fit.loglik
        >= distribution.logpdf(y, *distribution.fit(y, **scipy_fixed)).sum() - 1e-6
    )


def test_location_starts_inside_support_when_scale_and_shape_are_fixed():
    y = stats.genextreme.rvs(-0.1, 100, 30, size=50, random_state=1)
    fit = jaxml.fit(gev, y, fixed={"sigma": 10, "shape": 0.5})
    grid = np.linspace(y.min() - 20, y.min() + 19, 3901)
    expected_mu = grid[stats.genextreme.logpdf(y[:, None], -0.5, grid, 10).sum(0).argmax()]
    assert fit.params["mu"] == pytest.approx(expected_mu, abs=0.01)


def test_profile_of_a_quantile_near_the_upper_bound_emits_no_numpy_warning():
    y = stats.genpareto.ppf((np.arange(120) + 0.5) / 120, -0.7, 0, 2)
    with warnings.catch_warnings(action="ignore", category=jaxml.FitWarning):
        low, high = jaxml.fit(generalized_pareto, y).quantile(0.99).confint(method="profile")
    assert low < stats.genpareto.ppf(0.99, -0.7, 0, 2) < high
