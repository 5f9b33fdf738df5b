"""Several starts on large data, and restarts from a boundary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxml


def test_user_starts_are_compared_on_all_rows(rng):
    # The two maxima differ by less than any subsample can resolve.
    y = rng.permutation(np.repeat([-6.0, 6.0], [40_010, 39_990]))
    model = jaxml.Model(lambda params, y: -jnp.log1p((y - params["mu"]) ** 2), {"mu": 0.0})
    for sign in (1, -1):
        fit = jaxml.fit(model, sign * y, starts={"mu": [6.0, -6.0]})
        assert fit.params["mu"] == pytest.approx(-sign * np.sqrt(35), abs=1e-3)


def test_large_mixture_finds_a_rare_component(rng):
    y = rng.normal(size=80_000)
    y[[7, 11_111, 30_003, 50_005, 77_777]] = outliers = np.array([-41.0, -40.5, -40, -39, -38.5])
    fit = jaxml.fit(jaxml.mixture(jaxml.gaussian, jaxml.gaussian), y)
    rare_component = np.argmin(fit.params["weights"]) + 1
    assert fit.params[f"mu{rare_component}"] == pytest.approx(outliers.mean())
    assert fit.params[f"sigma{rare_component}"] == pytest.approx(outliers.std())


def test_restarts_find_interior_maximum_above_boundary():
    # From the start the likelihood increases slowly towards rate = inf, away from its maximum.
    def compute_loglik(params):
        log_rate = jnp.log(params["rate"])
        return jax.nn.sigmoid(log_rate) + 3 * jnp.exp(-((log_rate + 4) ** 2))

    fit = jaxml.fit(compute_loglik, init={"rate": jaxml.positive(1.0)})
    grid = np.linspace(-6, -2, 40_001)
    assert fit.converged
    assert fit.loglik == pytest.approx((special.expit(grid) + 3 * np.exp(-((grid + 4) ** 2))).max())


def compute_profile(y, groups, ratio):
    """Return the profile log-likelihood of a random-intercept model at `ratio` = sd / sigma."""
    covariance = np.eye(len(y)) + ratio**2 * np.equal.outer(groups, groups)
    weights = np.linalg.solve(covariance, np.ones(len(y)))
    residuals = y - weights @ y / weights.sum()
    variance = residuals @ np.linalg.solve(covariance, residuals) / len(y)
    return stats.multivariate_normal(cov=variance * covariance).logpdf(residuals)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize("distance", np.linspace(2.6, 3.8, 7))
def test_random_intercept_reaches_the_higher_of_two_maxima(distance):
    # Two large groups agree and two single rows do not, so sd has a maximum at 0 and one above.
    group_values = stats.norm.ppf(np.linspace(0.03, 0.97, 15))
    y = np.r_[group_values, group_values, distance, -distance]
    groups = np.repeat(range(4), [15, 15, 1, 1])
    fit = jaxml.fit_formula(jaxml.linear, "y ~ (1 | g)", {"y": y, "g": groups})
    expected = max(compute_profile(y, groups, ratio) for ratio in np.linspace(0, 4, 81))
    assert fit.loglik == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("component_size", "mu", "sigma"), [(200, 1.4, 0.008), (40, 2.6, 0.001)])
def test_large_mixture_finds_a_narrow_component(component_size, mu, sigma, rng):
    y = np.append(rng.normal(size=80_000 - component_size), rng.normal(mu, sigma, component_size))
    fit = jaxml.fit(jaxml.mixture(jaxml.gaussian, jaxml.gaussian), y)
    rare_component = np.argmin(fit.params["weights"]) + 1
    assert fit.params[f"mu{rare_component}"] == pytest.approx(mu, abs=0.375 * sigma)
