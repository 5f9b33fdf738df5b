"""Profile and bootstrap intervals for functions of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxml

Z = stats.norm.ppf(0.975)
TWO_MEANS_MODEL = jaxml.Model(
    lambda p, y: -0.5 * ((y[0] - p["a"]) ** 2 + (y[1] - p["b"]) ** 2), {"a": 0.0, "b": 0.0}
)


def test_profile_limits_are_invariant_under_monotone_transforms(binary):
    fit = jaxml.fit(jaxml.logistic, *binary)
    derived = fit.derive(
        lambda p: {"odds": jnp.exp(3 * p["coef"]), "p": jax.nn.sigmoid(-20 * p["intercept"])}
    )
    low, high = derived.confint(0.9, "profile")
    reference = fit.confint(0.9, "profile")
    assert_allclose([low["odds"], high["odds"]], np.exp(3 * np.array(reference["coef"])), 1e-6)
    assert_allclose(
        [high["p"], low["p"]], special.expit(-20 * np.array(reference["intercept"])), 1e-5
    )


@pytest.mark.parametrize("b", [0.5, 2.5])
def test_profile_limits_of_square_ratio_and_power_match_closed_forms(b):
    fit = jaxml.fit(TWO_MEANS_MODEL, np.array([[4, b]]))
    derived = fit.derive(lambda p: [p["b"] ** 2, p["a"] / p["b"], jnp.exp(20 * p["b"]), 7.0])
    square, ratio, power, constant = np.transpose(derived.confint(method="profile"))
    assert_allclose(np.log(power), [20 * (b - Z), 20 * (b + Z)], 1e-6)
    assert_allclose(square, [max(b - Z, 0) ** 2, (b + Z) ** 2], atol=1e-7)
    fieller_limits = np.sort(np.roots([b**2 - Z**2, -8 * b, 16 - Z**2]))
    assert_allclose(ratio, fieller_limits if b > Z else [-np.inf, np.inf], 1e-6)
    assert_allclose(constant, 7)


def test_ratio_of_terms_with_uncertain_signs_has_infinite_limits():
    derived = jaxml.fit(TWO_MEANS_MODEL, np.array([[0.5, 1.0]])).derive(lambda p: p["a"] / p["b"])
    assert_allclose(derived.confint(method="profile"), [-np.inf, np.inf])


def test_heavy_tail_return_level_profile_matches_scipy():
    y = stats.genextreme(-0.5, 100, 30).rvs(40, random_state=1)
    fit = jaxml.fit(jaxml.gev, y)

    def compute_profile_loss(return_level):
        def compute_loss(x):
            shape, mu = x
            sigma = (return_level - mu) * shape / ((-np.log(0.99)) ** -shape - 1)
            return -stats.genextreme.logpdf(y, -shape, mu, sigma).sum()

        initial_values = [np.log(return_level / 150) / 3.5, fit.params["mu"]]
        return optimize.minimize(compute_loss, initial_values, method="Nelder-Mead", tol=1e-7).fun

    limits = fit.quantile(0.99).confint(method="profile")
    assert limits[1] > 4 * limits[0]
    assert_allclose(
        [2 * (compute_profile_loss(limit) + fit.loglik) for limit in limits], Z**2, 1e-5
    )


def test_batch_profiles_each_member_separately(rng):
    fits = jaxml.fit_batch(jaxml.exponential, rng.exponential(size=(3, 15)))
    means = 1 / np.array(fits.confint(method="profile")["rate"])[::-1]
    assert_allclose(fits.quantile(0.5).confint(method="profile"), np.log(2) * means, 1e-6)
    assert_allclose(fits.survival(2).confint(method="profile"), np.exp(-2 / means), 1e-6)


def test_profile_lets_nuisance_parameter_leave_boundary():
    y = np.repeat([0, 1, 2, 3, 4], [6, 8, 6, 3, 2])
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.negative_binomial, y)

    def compute_deviance(mu):
        def compute_loss(log_size):
            size = np.exp(log_size)
            return -stats.nbinom.logpmf(y, size, size / (size + mu)).sum()

        minimum_loss = optimize.minimize_scalar(
            compute_loss, bounds=(-2, 14), options={"xatol": 1e-8}
        ).fun
        return 2 * (minimum_loss + stats.poisson.logpmf(y, y.mean()).sum())

    limits = fit.derive(lambda p: p["mu"]).confint(method="profile")
    assert_allclose(list(map(compute_deviance, limits)), Z**2, 1e-4)


def test_collinear_columns_keep_intervals_of_identified_functions(binary):
    X, y = binary
    reference = jaxml.fit(jaxml.logistic, X, y)
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.logistic, X[:, [0, 1, 1]], y)
    derived = fit.derive(lambda p: jnp.stack([p["coef"][1] + p["coef"][2], p["coef"][2]]))
    for method, options in [("profile", {}), ("bootstrap", {"reps": 39})]:
        sum_limits, single_limits = np.transpose(derived.confint(method=method, **options))
        assert_allclose(
            sum_limits, reference.confint(0.95, method, "coef[1]", **options)["coef[1]"], 1e-5
        )
        assert np.isnan(single_limits).all()


def test_bootstrap_evaluates_function_on_each_replicate(rng):
    fit = jaxml.fit(jaxml.gaussian, rng.normal(size=30))
    draws = fit.bootstrap(reps=39, seed=2).estimates
    quantiles = stats.norm.ppf(0.9, draws["mu"], draws["sigma"])
    limits = fit.quantile(0.9).confint(0.9, "bootstrap", reps=39, seed=2)
    assert_allclose(limits, np.sort(quantiles)[[1, -2]])


def test_unsupported_interval_options_raise(binary):
    def derive_slope(**options):
        return jaxml.fit(jaxml.logistic, *binary, **options).derive(lambda p: p["coef"][0])

    robust = jaxml.fit(jaxml.logistic, *binary).robust().derive(lambda p: p["coef"][0])
    for derived, message in [
        (robust, "robust"),
        (derive_slope(sampling_weights=np.arange(120) + 1), "sampling weights"),
        (derive_slope(penalty=jaxml.l2(1.0)), "penalty"),
    ]:
        with pytest.raises(ValueError, match=message):
            derived.confint(method="profile")
    with pytest.raises(ValueError, match="method must be"):
        robust.confint(method="exact")
    with pytest.raises(TypeError, match="reps"):
        robust.confint(reps=10)


def test_profile_of_zero_intraclass_correlation(rng):
    y = rng.normal(size=(6, 5))
    y -= 0.6 * y.mean(1, keepdims=True)
    with pytest.warns(jaxml.FitWarning, match="edge of the range"):
        fit = jaxml.fit_formula(
            jaxml.linear, "y ~ (1 | g)", {"y": y.ravel(), "g": np.arange(30) // 5}
        )

    def compute_icc(p):
        return p["sd(Intercept|g)"] ** 2 / (p["sd(Intercept|g)"] ** 2 + p["sigma"] ** 2)

    def compute_deviance(icc):
        correlation = icc + (1 - icc) * np.eye(5)
        centred = y - y.mean()
        variance = np.mean(centred * np.linalg.solve(correlation, centred.T).T)
        distribution = stats.multivariate_normal(cov=variance * correlation)
        return 2 * (fit.loglik - distribution.logpdf(centred).sum())

    low, high = fit.derive(compute_icc).confint(method="profile")
    assert low == 0
    assert_allclose(high, optimize.brentq(lambda icc: compute_deviance(icc) - Z**2, 0, 0.99), 1e-6)


@pytest.mark.parametrize("copy_count", [1, 1000])
def test_profile_with_zero_inflation_at_boundary(copy_count):
    y = np.arange(5)
    counts = copy_count * np.array([4, 9, 8, 3, 1])
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.zero_inflated(jaxml.poisson), y, weights=counts)

    def compute_deviance(rate, zero):
        mass = zero * (y == 0) + (1 - zero) * stats.poisson.pmf(y, rate)
        return 2 * (fit.loglik - counts @ np.log(mass))

    def minimise_with_lower_bound(function, *bounds):
        result = optimize.minimize_scalar(function, bounds=bounds, options={"xatol": 1e-12})
        return min(result.fun, function(bounds[0]))

    derived = fit.derive(lambda p: [p["rate"] * (1 - p["zero"]), p["zero"], -jnp.log(p["zero"])])
    mean_limits, zero_limits, log_limits = np.transpose(derived.confint(method="profile"))
    deviances = [
        minimise_with_lower_bound(
            lambda zero, m=mean: compute_deviance(m / (1 - zero), zero), 0, 0.9
        )
        for mean in mean_limits
    ]
    assert_allclose(
        [
            *deviances,
            minimise_with_lower_bound(lambda rate: compute_deviance(rate, zero_limits[1]), 1, 3),
        ],
        Z**2,
        1e-5,
    )
    assert zero_limits[0] == 0
    assert_allclose(log_limits, [-np.log(zero_limits[1]), np.inf], 1e-6)


def test_odds_ratio_profile_under_separation():
    x = np.repeat([0.0, 1], [10, 6])
    y = np.arange(16) > 5
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.logistic, x, y)
    low, high = fit.derive(lambda p: jnp.exp(p["coef"][0])).confint(method="profile")
    result = optimize.minimize_scalar(
        lambda a: -stats.bernoulli.logpmf(y, special.expit(a + np.log(low) * x)).sum()
    )
    assert_allclose([2 * (result.fun + fit.loglik), high], [Z**2, np.inf], 1e-5)


def test_batch_profiles_boundary_and_interior_members():
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_batch(jaxml.poisson, np.array([[0, 0, 0], [1, 0, 4]]))
    low, high = fits.derive(lambda p: jnp.exp(-p["rate"])).confint(method="profile")
    assert_allclose([low[0], high[0]], [np.exp(-(Z**2) / 6), 1], 1e-6)
    rates = -np.log([low[1], high[1]])
    assert_allclose(2 * (5 * np.log(5 / 3 / rates) - 5 + 3 * rates), Z**2, 1e-5)


def test_profile_of_simplex_and_covariance_entries(rng):
    y = np.repeat([0, 1, 2, 3], [3, 10, 6, 1])
    fit = jaxml.fit(jaxml.categorical, y)
    counts = np.bincount(y)
    limits = np.array(fit.confint(method="profile")["probs"])
    loglik_decrease = stats.binom.logpmf(counts, 20, counts / 20) - stats.binom.logpmf(
        counts, 20, limits
    )
    assert_allclose(2 * loglik_decrease, Z**2, 1e-5)
    with pytest.raises(ValueError, match="probs constrain each other"):
        fit.profile("probs[0]")

    pairs = rng.normal(size=(25, 2)) @ [[1, 0.5], [0, 1]]
    limits = jaxml.fit(jaxml.multivariate_gaussian, pairs).confint(method="profile")["cov"]
    ratios = pairs.var(0) / np.diagonal(limits, axis1=1, axis2=2)
    assert_allclose(25 * (ratios - 1 - np.log(ratios)), Z**2, 1e-5)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_bootstrap_includes_replicates_at_estimated_boundary():
    y = np.random.default_rng(1).poisson(1.5, 80)
    fit = jaxml.fit(jaxml.zero_inflated(jaxml.poisson), y)
    low, high = fit.derive(lambda p: p["zero"]).confint(method="bootstrap", reps=199)
    assert fit.params["zero"] == low == 0 < high < 0.1
    assert_allclose(fit.confint(method="bootstrap", reps=199)["zero"], (low, high))
