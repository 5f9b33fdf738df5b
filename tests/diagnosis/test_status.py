"""`Fit.status` is `CONVERGED` exactly when the estimate is a finite, strict maximum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxml
from jaxml import Status

x = np.arange(1.0, 7)
inf = np.inf
nan = np.nan


def fit_with_warning(expected_status, message, *arguments, **options):
    """Return the fit, after asserting its status and one `FitWarning` that matches `message`."""
    with pytest.warns(jaxml.FitWarning, match=message) as caught_warnings:
        fit = jaxml.fit(*arguments, **options)
    assert len(caught_warnings) == 1
    assert caught_warnings[0].filename == __file__
    assert fit.status is expected_status
    return fit


def list_coefficients(values):
    return [values["intercept"], *values["coef"]]


def test_all_ones_bernoulli_is_boundary():
    fit = fit_with_warning(Status.BOUNDARY, "p = 1", jaxml.bernoulli, [1] * 10)
    assert_array_equal([fit.params["p"], fit.se["p"]], [1, nan])


def test_start_near_boundary_converges_to_interior():
    assert jaxml.fit(jaxml.bernoulli, [1, 0], init={"p": 1e-14}).params["p"] == pytest.approx(0.5)


@pytest.mark.parametrize("value", [5.0, 0.1, 0.0, -3e12])
def test_constant_data_gives_zero_sigma(value):
    fit = fit_with_warning(Status.BOUNDARY, "sigma = 0", jaxml.gaussian, [value] * 7)
    assert fit.params == {"mu": pytest.approx(value, rel=1e-15), "sigma": 0}
    assert_array_equal([fit.se["sigma"], fit.loglik], [nan, inf])


def test_residuals_at_rounding_level_give_zero_sigma(binary):
    X, _ = binary
    fit = fit_with_warning(Status.BOUNDARY, "sigma = 0", jaxml.linear, X, 1 + X @ [2, -1])
    assert_allclose(list_coefficients(fit.params), [1, 2, -1], rtol=1e-13)


def test_unconstrained_log_scale_diverges():
    model = jaxml.Model(
        lambda p, y: compute_normal_log_kernel(y, p["mu"], jnp.exp(p["log_sigma"])),
        {"mu": 0.0, "log_sigma": 0.0},
    )
    assert fit_with_warning(Status.BOUNDARY, "log_sigma = -inf", model, [5, 5, 5]).params["mu"] == 5


def compute_normal_log_kernel(y, mu, sigma):
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma)


def test_other_parameters_keep_standard_errors_at_boundary(rng):
    y = rng.uniform(size=100)
    fit = fit_with_warning(Status.BOUNDARY, "df = inf", jaxml.student_t, y)
    assert_allclose([fit.params["sigma"], fit.se["mu"]], [y.std(), y.std() / 10], rtol=1e-6)


def test_divergence_is_detected_when_gradient_rounds_to_zero(rng):
    def log_prob(p, y):
        size = p["size"]
        mean = p["mean"]
        lgamma = jax.scipy.special.gammaln
        powers = size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))
        return lgamma(y + size) - lgamma(size) + powers

    y = rng.poisson(4, (15, 50))
    model = jaxml.Model(log_prob, {"size": jaxml.positive(1.0), "mean": jaxml.positive(1.0)})
    with pytest.warns(jaxml.FitWarning, match="size = inf"):
        fits = jaxml.fit_batch(model, y)
    assert_array_equal(
        fits.status, np.where(y.var(1) < y.mean(1), Status.BOUNDARY, Status.CONVERGED)
    )


def test_divergence_into_rounding_error_is_not_converged(rng):
    def log_prob(p, y):
        return compute_normal_log_kernel(y, p["mu"], p["sigma"]) - jax.scipy.special.log_ndtr(
            p["mu"] / p["sigma"]
        )

    # If the standard deviation exceeds the mean, the supremum is the exponential, at mu = -inf.
    y = rng.exponential(size=(1000, 8))
    y = y[y.std(1) > 1.05 * y.mean(1)]
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_batch(jaxml.Model(log_prob, {"mu": 0.0, "sigma": jaxml.positive(1.0)}), y)
    assert len(y) > 3
    assert not fits.converged.any()


def test_log_link_predictions_stay_in_range():
    X = [-0.1, 1.3, 0.3, 0.6, -0.2, -1.3, -0.7, 0.7]
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.regression(jaxml.bernoulli, link="log"), X, [0, 1, 0, 1, 1, 0, 0, 0])
    assert fit.predict(X).max() <= 1 + 1e-12


def test_empty_reference_category_is_boundary():
    fit = fit_with_warning(
        Status.BOUNDARY, r"probs\[a\] = 0", jaxml.categorical, list("abc"), weights=[0, 3, 2]
    )
    assert_allclose(fit.params["probs"], [0, 0.6, 0.4])
    assert_allclose(fit.se["probs"], [nan, *[np.sqrt(0.24 / 5)] * 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("X", "y", "expected_params", "expected_se"),
    [
        ([0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1], [0, inf], [1, nan]),
        (x, x > 3, [-inf, inf], [nan, nan]),
        (x - 3.5, x < 3.5, [nan, -inf], [nan, nan]),
        ([1, 2, 3, 3, 4, 5], x > 3, [-inf, inf], [nan, nan]),
        (x + 1.7e9, x > 3, [-inf, inf], [nan, nan]),
        (x - 3.5, 0 * x, [-inf, nan], [nan, nan]),
    ],
)
def test_separation_reports_only_determined_signs(X, y, expected_params, expected_se):
    fit = fit_with_warning(Status.SEPARATED, "firth", jaxml.logistic, X, y)
    assert_allclose(list_coefficients(fit.params), expected_params, atol=1e-9)
    assert_allclose(list_coefficients(fit.se), expected_se, rtol=1e-6)
    assert np.abs(fit.predict(X) - y).max() < 0.5 + 1e-5


@pytest.mark.parametrize("slope", [100, 1300, 1400, 1e4])
def test_separation_from_start_with_underflowing_curvature(slope):
    init = {"intercept": -3.5 * slope, "coef": [slope]}
    fit_with_warning(Status.SEPARATED, "no finite maximum", jaxml.logistic, x, x > 3, init=init)


def test_separation_matches_linear_programme(rng):
    X = rng.normal(size=(1000, 12, 4))
    y = rng.logistic(size=(1000, 12)) < X[..., 0]
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_batch(jaxml.logistic, X, y)
    margins = np.concatenate([np.ones((1000, 12, 1)), X], axis=2) * np.where(y, 1, -1)[..., None]
    optimal_costs = [
        optimize.linprog(-m.sum(0), -m, np.zeros(12), bounds=(-1, 1)).fun for m in margins
    ]
    assert_array_equal(
        fits.status, np.where(np.less(optimal_costs, -1e-9), Status.SEPARATED, Status.CONVERGED)
    )
    assert not np.isfinite(fits.params["coef"][~fits.converged]).any()


def test_separation_in_custom_likelihood(binary):
    X, y = binary
    rare_mask = np.arange(120) < 3
    model = jaxml.Model(
        lambda p, x, y: y * (x @ p["b"]) - jax.nn.softplus(x @ p["b"]), {"b": np.zeros(3)}
    )
    fit = fit_with_warning(
        Status.SEPARATED, r"b\[2\] = inf", model, np.c_[X, rare_mask], np.where(rare_mask, 1, y)
    )
    reference = jaxml.fit(jaxml.regression(jaxml.bernoulli, intercept=False), X[3:], y[3:])
    assert_allclose(fit.params["b"][:2], reference.params["coef"], rtol=1e-7)


def test_near_separation_and_large_outlier_converge(binary):
    X, y = binary
    order = np.argsort(X[:, 0])
    swapped = np.r_[np.zeros(59), 1, 0, np.ones(59)]
    assert jaxml.fit(jaxml.logistic, X[order, 0], swapped).converged
    outlier_fit = jaxml.fit(jaxml.logistic, np.r_[X, [[1e9, 0]]], np.r_[y, 1])
    assert_allclose(
        outlier_fit.params["coef"], jaxml.fit(jaxml.logistic, X, y).params["coef"], rtol=1e-8
    )


def test_collinear_columns_are_both_named():
    y = [0, 0, 1, 0, 1, 1]
    fit = fit_with_warning(
        Status.NOT_IDENTIFIED, r"coef\[0\], coef\[1\]", jaxml.logistic, np.c_[x, 2 * x], y
    )
    reference = jaxml.fit(jaxml.logistic, x, y)
    assert_allclose(list_coefficients(fit.params), [reference.params["intercept"], nan, nan])
    assert_allclose(fit.se["intercept"], reference.se["intercept"], rtol=1e-6)
    assert_allclose(fit.predict(np.c_[x, 2 * x]), reference.predict(x), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_collinearity_is_detected_despite_rounding(binary, dtype):
    celsius = binary[0][:, 0]
    y = binary[1]
    X = np.c_[celsius, 1.8 * celsius + 32].astype(dtype)
    fit = fit_with_warning(Status.NOT_IDENTIFIED, "not unique", jaxml.logistic, X, y)
    assert fit.loglik == pytest.approx(jaxml.fit(jaxml.logistic, celsius, y).loglik, abs=1e-4)


def test_product_of_parameters_is_not_identified(rng):
    y = rng.normal(3, 1, 50)
    model = jaxml.Model(
        lambda p, y: compute_normal_log_kernel(y, p["a"] * p["b"], p["sigma"]),
        {"a": 1.0, "b": 2.0, "sigma": jaxml.positive(1.0)},
    )
    for init in ({}, {"a": 0.0, "b": 0.0}):
        fit = fit_with_warning(Status.NOT_IDENTIFIED, "a, b can change", model, y, init=init)
        assert_allclose([fit.params["sigma"], fit.se["sigma"]], [y.std(), y.std() / 10], rtol=1e-6)


def test_mixture_escapes_saddle_at_equal_means(rng):
    def log_prob(p, y):
        return jnp.logaddexp(
            *(compute_normal_log_kernel(y, p[name], p["sigma"]) for name in ("one", "two"))
        )

    y = np.r_[rng.normal(-5, 1, 60), rng.normal(5, 1, 60)]
    fit = jaxml.fit(
        jaxml.Model(log_prob, {"one": 0.0, "two": 0.0, "sigma": jaxml.positive(1.0)}), y
    )
    actual = sorted([fit.params["one"], fit.params["two"]])
    assert_allclose(actual, [y[:60].mean(), y[60:].mean()], rtol=1e-6)


def test_inflection_point_and_unbounded_slope_are_not_maxima():
    def loglik(params, cubic):
        return params["x"] * (1 - cubic) - cubic * (params["x"] ** 3 + params["x"] ** 4)

    assert jaxml.fit(loglik, 1.0, init={"x": 0.0}).params["x"] == pytest.approx(-0.75)
    fit_with_warning(Status.NOT_CONVERGED, "No maximum", loglik, 0.0, init={"x": 0.0})


def test_poor_start_converges(rng):
    def log_prob(params, y):
        z = (y - params["loc"]) / params["scale"]
        return -z - jnp.exp(-z) - jnp.log(params["scale"])

    y = rng.gumbel(5000, 800, 100)
    fit = jaxml.fit(jaxml.Model(log_prob, {"loc": 0.0, "scale": jaxml.positive(1.0)}), y)
    assert_allclose(list(fit.params.values()), stats.gumbel_r.fit(y), rtol=1e-7)


@pytest.mark.parametrize(("row_count", "scale"), [(61, 1), (61, 1e-9), (60, 1e9)])
def test_median_is_nonsmooth_maximum(rng, row_count, scale):
    y = scale * rng.laplace(size=row_count)
    fit = jaxml.fit(jaxml.laplace, y)
    mean_deviation = np.abs(y - np.median(y)).mean()
    assert_allclose(list(fit.params.values()), [np.median(y), mean_deviation], rtol=1e-8)
    assert_allclose(list(fit.se.values()), [nan, mean_deviation / np.sqrt(row_count)], rtol=1e-6)


def test_median_regression_matches_linear_programme(rng, binary):
    X, _ = binary
    y = 1 + X @ [1, 2] + rng.laplace(size=120)
    constraints = np.c_[np.ones(120), X, np.eye(120), -np.eye(120)]
    bounds = [(None, None)] * 3 + [(0, None)] * 240
    expected = optimize.linprog([0] * 3 + [1] * 240, A_eq=constraints, b_eq=y, bounds=bounds).x[:3]
    model = jaxml.regression(jaxml.laplace)
    assert_allclose(list_coefficients(jaxml.fit(model, X, y).params), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("column_count", "digits", "quantile"), [(40, 9, 0.5), (3, 0, 0.5), (5, 9, 0.9)]
)
def test_quantile_regression_is_solved_as_linear_programme(rng, column_count, digits, quantile):
    def log_prob(p, X, y):
        residual = y - p["a"] - X @ p["b"]
        return -jnp.maximum(quantile * residual, (quantile - 1) * residual)

    X = rng.normal(size=(600, column_count)).round(digits)
    weights = rng.integers(4, size=600)
    y = (X.sum(1) + rng.laplace(size=600)).round(digits)
    design = np.c_[np.ones(600), X]
    bounds = np.outer(weights, [quantile - 1, quantile])
    dual = optimize.linprog(-y, A_eq=design.T, b_eq=np.zeros(column_count + 1), bounds=bounds)
    fit = jaxml.fit(log_prob, X, y, weights=weights, init={"a": 0.0, "b": np.zeros(column_count)})
    assert_allclose(np.r_[fit.params["a"], fit.params["b"]], -dual.eqlin.marginals, atol=1e-7)
    assert fit.n_steps < 100


def test_loss_with_three_breakpoints_per_row_finds_median(rng):
    def log_prob(p, y):
        return -jnp.abs(y - p["mu"]) - jnp.abs(y + 1 - p["mu"]) - jnp.abs(y + 5 - p["mu"])

    y = rng.normal(size=41)
    fit = jaxml.fit(log_prob, y, init={"mu": 0.0})
    assert fit.params["mu"] == pytest.approx(np.median([y, y + 1, y + 5]), abs=1e-6)


def test_vertex_with_concave_breakpoints_is_not_maximum(rng):
    x = rng.normal(size=21)
    y = 1 + x + 5 * rng.normal(size=21)
    initial_params = {"a": 0.0, "b": 0.0}
    model = jaxml.Model(
        lambda p, x, y: -jnp.abs(jnp.abs(y - p["a"] - p["b"] * x) - 0.1), initial_params
    )
    fit = jaxml.fit(model, x, y)
    for step in (-0.01, 0.01):
        assert model.loglik(fit.params | {"a": fit.params["a"] + step}, x, y) < fit.loglik


@pytest.mark.parametrize("outlier", [1e6, 1e9, 1e13, 1e37])
def test_median_regression_ignores_outlier_magnitude(binary, rng, outlier):
    X = binary[0]
    y = rng.normal(size=120)
    design = np.c_[np.ones(120), X]
    y[0] = 100
    expected = -optimize.linprog(
        -y, A_eq=design.T, b_eq=np.zeros(3), bounds=(-1, 1)
    ).eqlin.marginals
    fit = jaxml.fit(jaxml.regression(jaxml.laplace), X, np.r_[outlier, y[1:]])
    assert_allclose(list_coefficients(fit.params), expected, atol=1e-7)


def test_non_unique_medians_are_not_identified(rng):
    model = jaxml.regression(jaxml.laplace)
    proportions = rng.dirichlet([2, 2, 2], 50).astype("f4")
    fit_with_warning(Status.NOT_IDENTIFIED, "not unique", model, proportions, rng.normal(size=50))
    fit_with_warning(Status.NOT_IDENTIFIED, "not unique", jaxml.laplace, np.arange(1000) // 500)
    dummies = np.eye(3)[[0, 1, 2, 0, 2, 2, 1, 2], 1:]
    fit_with_warning(Status.NOT_IDENTIFIED, "not unique", model, dummies, [7, 8, 3, 2, 3, 5, 1, 4])


@pytest.mark.parametrize("seed", range(4))
def test_median_regression_with_aliased_column_is_not_identified(seed):
    rng = np.random.default_rng(seed)
    model = jaxml.regression(jaxml.laplace)
    x = rng.normal(size=120)
    y = 1 + x + rng.laplace(size=120)
    fit = fit_with_warning(Status.NOT_IDENTIFIED, "not unique", model, np.c_[x, -3 * x], y)
    constraints = np.c_[np.ones(120), x, np.eye(120), -np.eye(120)]
    bounds = [(None, None)] * 2
    costs = [0] * 2 + [1] * 240
    expected = optimize.linprog(
        costs, A_eq=constraints, b_eq=y, bounds=bounds + [(0, None)] * 240
    ).x
    assert_allclose(fit.predict([[0, 0], [1, -3]]), expected[0] + [0, expected[1]], atol=1e-6)
    assert fit.n_params == 3


def test_maximum_on_support_boundary(rng):
    def log_prob(p, y):
        return jnp.where(y >= p["low"], jnp.log(p["rate"]) - p["rate"] * (y - p["low"]), -inf)

    y = 2 + rng.exponential(size=60)
    model = jaxml.Model(log_prob, {"low": 0.0, "rate": jaxml.positive(1.0)})
    fit = fit_with_warning(Status.BOUNDARY, "low meets the edge", model, y)
    assert_allclose(list(fit.params.values()), [y.min(), 1 / (y - y.min()).mean()], rtol=1e-8)
    interval_length = (y - y.min()).mean() * np.expm1(3.841459 / 120)
    interval = fit.confint(method="profile", names="low")["low"]
    assert_allclose(interval, [y.min() - interval_length, y.min()], rtol=1e-7)


def test_exceeding_max_steps_is_not_converged(binary):
    fit = fit_with_warning(Status.NOT_CONVERGED, "max_steps", jaxml.logistic, *binary, max_steps=1)
    assert fit.n_steps == 1
    assert np.isnan(fit.se["coef"]).all()


def test_cloglog_separation_with_small_margin_is_separated(rng):
    X = rng.normal(size=(200, 12)).round(2)
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_batch(
            jaxml.regression(jaxml.bernoulli, link="cloglog"), X, np.median(X, 1)[:, None] < X
        )
    assert_array_equal(fits.status, Status.SEPARATED)


def test_singular_hessian_takes_few_steps():
    assert (
        fit_with_warning(Status.SEPARATED, "firth", jaxml.logistic, x + 1.7e9, x > 3).n_steps < 200
    )


def test_coefficient_constraint_is_enforced():
    y = np.array([1, 3, 2, 5, 4, 6.0])
    init = {"coef": jaxml.positive(np.ones(1))}
    assert_allclose(
        list_coefficients(jaxml.fit(jaxml.linear, x, y, init=init).params),
        np.polyfit(x, y, 1)[::-1],
    )
    fit = fit_with_warning(Status.BOUNDARY, r"coef\[0\] = 0", jaxml.linear, x, -y, init=init)
    assert fit.params["intercept"] == pytest.approx(-3.5)


def test_aliased_divergent_columns_keep_intercept_standard_error():
    indicator = np.array([0, 0, 0, 0, 1, 1])
    fit = fit_with_warning(
        Status.SEPARATED,
        "no finite",
        jaxml.logistic,
        np.c_[indicator, indicator],
        [0, 1, 0, 1, 1, 1],
    )
    assert_allclose([fit.params["intercept"], fit.se["intercept"]], [0, 1], atol=1e-7)


@pytest.mark.parametrize(("low", "width"), [(-20, 50), (0, 10), (1.9, 5.5)])
def test_maximum_on_curved_support_boundary(rng, low, width):
    def log_prob(p, y):
        return jax.scipy.stats.uniform.logpdf(y, p["low"], p["width"])

    y = rng.uniform(2, 7, 30)
    model = jaxml.Model(log_prob, {"low": float(low), "width": jaxml.positive(width)})
    fit = fit_with_warning(Status.BOUNDARY, "meets the edge", model, y)
    assert_allclose(list(fit.params.values()), [y.min(), np.ptp(y)], rtol=1e-6)


def test_parameter_can_be_fixed_at_infinity(rng):
    y = rng.normal(size=30)
    fit = jaxml.fit(jaxml.student_t, y, fixed={"df": inf})
    assert_allclose([fit.params["sigma"], fit.se["mu"]], [y.std(), y.std() / 30**0.5], rtol=1e-6)


def test_category_with_fixed_zero_probability_raises():
    with pytest.raises(ValueError, match="-inf for row 3"):
        jaxml.fit(jaxml.categorical, [0, 1, 1, 2], fixed={"probs": [None, None, 0]})


def test_segment_sum_with_one_based_groups_raises():
    def loglik(p, group, y):
        return -(jax.ops.segment_sum(y - p["mu"], group, 2) ** 2)

    assert jaxml.fit(loglik, [0, 0, 1, 1], x[:4], init={"mu": 0.0}).params["mu"] == pytest.approx(
        2.5
    )
    with pytest.raises(ValueError, match="out of range"):
        jaxml.fit(loglik, [1, 1, 2, 2], x[:4], init={"mu": 0.0})


def test_aliased_column_at_nonsmooth_point_keeps_predictions(rng):
    X = rng.normal(size=41)
    y = X + rng.laplace(size=41)
    model = jaxml.regression(jaxml.laplace)
    fit = fit_with_warning(Status.NOT_IDENTIFIED, "not unique", model, np.c_[X, 2 * X], y)
    assert fit.n_params == 3
    assert_allclose(
        fit.predict([[1, 2], [1, 0]]), [jaxml.fit(model, X, y).predict([1])[0], nan], 1e-6
    )


def test_solver_escapes_saddle_with_zero_curvature(rng):
    y = rng.normal(-3, 1, 50)
    for names in ("abc", "abcd"):
        model = jaxml.Model(
            lambda p, y: compute_normal_log_kernel(y, jnp.prod(jnp.array(list(p.values()))), 1.0),
            dict.fromkeys(names, 0.0),
        )
        fit = fit_with_warning(Status.NOT_IDENTIFIED, "not unique", model, y)
        assert fit.loglik == pytest.approx(-25 * y.var())


def test_unbeaten_player_is_separated_without_reference_skill():
    model = jaxml.Model(
        lambda p, i, j: jax.nn.log_sigmoid(p["a"][i] - p["a"][j]), {"a": np.zeros(3)}
    )
    fit = fit_with_warning(
        Status.SEPARATED, "no finite", model, [0, 0, 1, 1, 1, 2], [1, 2, 2, 2, 2, 1]
    )
    assert fit.n_params == 2
    assert_allclose(fit.derive(lambda p: p["a"][1] - p["a"][2]), [np.log(3), np.sqrt(4 / 3)], 1e-5)


def test_poisson_divergence_signs_match_linear_programme(rng):
    X = np.tile(np.c_[np.eye(3).repeat(3, 0)[:, 1:], np.tile(np.eye(3), (3, 1))[:, 1:]], (2, 1))
    design = np.c_[np.ones(18), X]
    y = rng.poisson(np.tile(rng.choice([0, 0, 2], (30, 9)), 2))
    y = y[y.any(1)]
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_batch(jaxml.regression(jaxml.poisson), X, y, in_axes=(None, 0))
    for counts, actual in zip(y, np.c_[fits.params["intercept"], fits.params["coef"]], strict=True):
        zero_rows = design[counts == 0]
        positive_rows = design[counts > 0]
        cone = {
            "A_ub": zero_rows,
            "b_ub": 0 * zero_rows[:, 0],
            "A_eq": positive_rows,
            "b_eq": 0 * positive_rows[:, 0],
        }
        can_decrease, can_increase = (
            np.array(
                [optimize.linprog(costs, **cone, bounds=(-1, 1)).fun for costs in sign * np.eye(5)]
            )
            < -1e-9
            for sign in (1, -1)
        )
        assert_array_equal(
            [actual == -inf, actual == inf],
            [can_decrease & ~can_increase, can_increase & ~can_decrease],
        )


@pytest.mark.parametrize(
    ("family", "location"), [("weibull", "scale"), ("gaussian", "mu"), ("loglogistic", "scale")]
)
def test_vanishing_scale_forces_location_to_common_endpoint(family, location):
    lower = np.repeat([1, 2], [10, 15])
    model = jaxml.censored(getattr(jaxml, family), "interval")
    fit = fit_with_warning(Status.BOUNDARY, "edge", model, lower, lower + 1)
    assert_allclose([fit.params[location], fit.predict()], 2, 1e-7)
    assert np.isnan(fit.se[location])
    assert_allclose(fit.survival([1.99, 2, 2.01]).estimate, [1, 0.6, 0], 1e-6)


def test_vanishing_scale_forces_coefficients_to_limits():
    x, lower = (np.repeat(values, [5, 7, 8, 4]) for values in ([0, 1, 0, 1], [1, 3, 2, 4]))
    model = jaxml.regression(jaxml.censored(jaxml.gaussian, "interval"))
    fit = fit_with_warning(Status.BOUNDARY, "sigma = 0", model, x, lower, lower + 1)
    assert_allclose(fit.predict([0, 1]), [2, 4], 1e-7)


def test_supremum_approached_at_power_rate_is_finite():
    rng = np.random.default_rng(1)
    entry = rng.uniform(5, 10, 60)
    time = entry * (1 + rng.pareto(1.5, 60))
    fit = fit_with_warning(
        Status.BOUNDARY, "shape = 0", jaxml.delayed_entry(jaxml.weibull), time, entry
    )
    pareto_loglik = stats.pareto.logpdf(time, 1 / np.log(time / entry).mean(), scale=entry).sum()
    assert pareto_loglik - 0.1 < fit.loglik < pareto_loglik


def test_small_median_regression_with_a_flat_group_keeps_its_intercept():
    with pytest.warns(jaxml.FitWarning, match="not unique"):
        fit = jaxml.fit(
            jaxml.regression(jaxml.laplace), [0, 0, 0, 1, 1, 1, 1], [1, 2, 3, -100, -99, 99, 100]
        )
    assert np.isnan(fit.params["coef"][0])
    assert_allclose(fit.params["intercept"], 2)


@pytest.mark.parametrize("flat_group", [0, 1])
@pytest.mark.parametrize("seed", range(3))
def test_median_regression_with_a_long_segment_of_maxima_is_not_identified(flat_group, seed):
    """One group has as many values below -5 as above 5, so every median between them is best."""
    y = np.resize([-1, 1], 1001) * (5 + np.random.default_rng(seed).random(1001))
    is_flat = np.arange(1001) > 500
    X = (is_flat == flat_group)[:, None]
    with pytest.warns(jaxml.FitWarning, match="not unique"):
        fit = jaxml.fit(jaxml.regression(jaxml.laplace), X, y)
    assert np.isnan(fit.params["coef"][0])
    assert fit.status == Status.NOT_IDENTIFIED
    median = np.median(y[~is_flat])
    assert_allclose(fit.params["intercept"], median if flat_group else np.nan, rtol=1e-6)
    assert_allclose(fit.params["scale"], np.abs(y - median * ~is_flat).mean(), rtol=1e-6)
