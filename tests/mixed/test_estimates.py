"""Mixed-model estimates compared with grid integration, dense linear algebra and closed forms."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxml
from jaxml import Status
from jaxml.mixed.marginal import blocks, crossed

GRID = np.linspace(-9, 9, 601)


def assert_is_maximum(fit, compute_loglik, tolerance=1e-5):
    """Check the value, gradient and Hessian of a reference function of `*fit.params.values()`."""
    estimates, standard_errors = (
        np.hstack(list(values.values())) for values in (fit.params, fit.se)
    )

    def compute_standardised_loglik(offset):
        return compute_loglik(*(estimates + offset * standard_errors))

    origin = np.zeros(len(standard_errors))
    assert fit.loglik == pytest.approx(compute_standardised_loglik(origin), abs=tolerance)
    assert_allclose(
        approx_fprime(origin, compute_standardised_loglik, 1e-3, centered=True), 0, atol=1e-4
    )
    assert_allclose(
        np.linalg.inv(-approx_hess(origin, compute_standardised_loglik, 1e-2)).diagonal(),
        1,
        rtol=3e-3,
    )


def integrate_on_grid(log_densities, groups):
    """Return the marginal log-likelihood from log-densities shaped (rows, points of `GRID`)."""
    group_sums = pd.DataFrame(log_densities).groupby(np.asarray(groups)).sum().to_numpy()
    return (
        special.logsumexp(group_sums + stats.norm.logpdf(GRID), 1) + np.log(GRID[1] - GRID[0])
    ).sum()


def match_pairs(labels):
    """Return the (rows, rows) mask of pairs with equal labels."""
    return np.equal.outer(*[np.asarray(labels)] * 2)


def test_default_quadrature_finds_exact_maximum(frame):
    x = frame.x.to_numpy()[:, None]
    sign = np.where(frame.passed, 1, -1)[:, None]
    fit = jaxml.fit_formula(jaxml.logistic, "passed ~ x + (1 | room)", frame)
    assert_is_maximum(
        fit,
        lambda a, b, sd: integrate_on_grid(
            special.log_expit(sign * (a + b * x + sd * GRID)), frame.room
        ),
    )
    assert "Gauss-Hermite" in str(fit)
    assert "24 of room" in str(fit)


def test_custom_nonlinear_model_matches_grid_integral(rng):
    def compute_mean(params, time):
        return params["top"] * jnp.exp(-params["rate"] * time)

    def compute_log_prob(params, time, y):
        return jaxml.gaussian.log_prob(
            {"mu": compute_mean(params, time), "sigma": params["sigma"]}, y
        )

    subject = np.repeat(list("abcdefghij"), 5)
    time = np.tile([0.2, 0.5, 1, 2, 4], 10)
    y = 5 * np.exp(-np.exp(0.5 * rng.normal(size=10)).repeat(5) * time) + rng.normal(0, 0.4, 50)
    model = jaxml.Model(
        compute_log_prob,
        {"top": 1.0, "rate": jaxml.positive(2), "sigma": jaxml.positive(1)},
        mean=compute_mean,
    )

    def compute_loglik(top, rate, sigma, sd):
        mean = top * np.exp(-rate * np.exp(sd * GRID) * time[:, None])
        return integrate_on_grid(stats.norm.logpdf(y[:, None], mean, sigma), subject)

    fit = jaxml.fit(jaxml.varying(model, "rate"), time, y, subject)
    assert_is_maximum(fit, compute_loglik)
    subject_rate = fit.params["rate"] * np.exp(fit.random["group"].loc["c", "rate"])
    assert_allclose(fit.predict([1.0], ["c"]), fit.params["top"] * np.exp(-subject_rate))
    assert_allclose(fit.predict([0.0], random=False), fit.params["top"])


def test_two_correlated_effects_match_grid_integral(frame):
    x = frame.x.to_numpy()[:, None]
    y = frame["count"].to_numpy()[:, None]
    grid = GRID[100:501:5]
    z1, z2 = (axis.ravel() for axis in np.meshgrid(grid, grid))
    fit = jaxml.fit_formula(
        jaxml.poisson,
        "count ~ x + (x | room)",
        frame,
        fixed={"sd(x|room)": 0.3, "cor(Intercept,x|room)": 0.6},
    )
    a, b, sd, *_ = fit.params.values()
    rates = np.exp(a + sd * z1 + (b + 0.3 * (0.6 * z1 + 0.8 * z2)) * x)
    group_sums = pd.DataFrame(stats.poisson.logpmf(y, rates)).groupby(frame.room).sum().to_numpy()
    weights = np.exp(-(z1**2 + z2**2) / 2)
    assert fit.loglik == pytest.approx(
        special.logsumexp(group_sums, 1, weights / weights.sum()).sum(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("terms", "covariance"),
    [
        (
            "(x | room)",
            lambda data, a, b, r: (
                match_pairs(data.room)
                * (
                    a * a
                    + b * b * np.outer(data.x, data.x)
                    + a * b * r * np.add.outer(*[data.x.to_numpy()] * 2)
                )
            ),
        ),
        (
            "(x || room)",
            lambda data, a, b: match_pairs(data.room) * (a * a + b * b * np.outer(data.x, data.x)),
        ),
        (
            "(1 | school/room)",
            lambda data, a, b: a * a * match_pairs(data.school) + b * b * match_pairs(data.room),
        ),
        (
            "(1 | rater) + (0 + x | room) + (1 | school)",
            lambda data, a, b, c: (
                a * a * match_pairs(data.rater)
                + b * b * match_pairs(data.room) * np.outer(data.x, data.x)
                + c * c * match_pairs(data.school)
            ),
        ),
    ],
)
def test_gaussian_response_matches_multivariate_normal(frame, terms, covariance):
    def compute_loglik(a, b, sigma, *covariance_params):
        factor = np.linalg.cholesky(
            sigma**2 * np.eye(len(frame)) + covariance(frame, *covariance_params)
        )
        distribution = stats.multivariate_normal(
            a + b * frame.x, stats.Covariance.from_cholesky(factor)
        )
        return distribution.logpdf(frame.y)

    assert_is_maximum(
        jaxml.fit_formula(jaxml.linear, f"y ~ x + {terms}", frame), compute_loglik, 1e-9
    )


@pytest.mark.parametrize("fill_threshold", [0, 1])
def test_crossed_laplace_matches_dense_computation(frame, monkeypatch, fill_threshold):
    monkeypatch.setattr(crossed, "_DENSE_FILL_THRESHOLD", fill_threshold)
    x = frame.x.to_numpy()
    y = frame["count"].to_numpy()

    def compute_loglik(a, b, room_sd, rater_sd):
        Z = np.c_[room_sd * np.eye(24)[frame.room], rater_sd * np.eye(5)[frame.rater]]
        u = np.zeros(29)
        for _ in range(20):
            rate = np.exp(a + b * x + Z @ u)
            information = np.eye(29) + Z.T * rate @ Z
            u += np.linalg.solve(information, Z.T @ (y - rate) - u)
        return stats.poisson.logpmf(y, rate).sum() - (u @ u + np.linalg.slogdet(information)[1]) / 2

    fit = jaxml.fit_formula(
        jaxml.poisson, "count ~ x + (1 | room) + (1 | rater)", frame, quadrature=1
    )
    assert_is_maximum(fit, compute_loglik, 1e-9)


def test_reml_estimates_and_modes_match_statsmodels(frame):
    fit = jaxml.fit_formula(jaxml.linear, "y ~ x + (x | room)", frame, reml=True)
    reference = smf.mixedlm("y ~ x", frame, groups="room", re_formula="~ x").fit(gtol=1e-7)
    assert fit.loglik == pytest.approx(reference.llf, abs=1e-7)
    sds = [fit.params[f"sd({name}|room)"] for name in ("Intercept", "x")]
    assert_allclose(
        np.square([fit.params["sigma"], *sds]), [reference.scale, *np.diag(reference.cov_re)], 1e-5
    )
    assert_allclose(fit.random["room"], pd.DataFrame(reference.random_effects).T, atol=1e-5)
    assert_allclose(
        fit.random_sd["room"].loc[3] ** 2, np.diag(reference.random_effects_cov[3]), 1e-4
    )


def test_zero_variance_has_boundary_status():
    data = {"y": [1, 5, 2, 4.2, 0, 6.1], "g": list("aabbcc")}
    with pytest.warns(jaxml.FitWarning, match=r"sd\(Intercept\|g\) = 0"):
        fit = jaxml.fit_formula(jaxml.linear, "y ~ (1 | g)", data)
    assert fit.status == Status.BOUNDARY
    sigma = np.std(data["y"])
    assert_allclose([fit.params["sigma"], fit.se["Intercept"]], [sigma, sigma / 6**0.5], 1e-6)
    assert not fit.random["g"].to_numpy().any()


@pytest.mark.parametrize(("seed", "width"), [(3, 1), (9, 1), (2, 2), (5, 2), (23, 2)])
@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_singular_covariance_is_detected_in_any_units(seed, width):
    rng = np.random.default_rng(seed)
    groups = np.arange(60) % 10
    Z = np.c_[np.ones(60), rng.normal(size=(60, width))]
    sds = rng.choice([0, 0.3, 1], width + 1)
    y = rng.normal(size=60) + (Z * sds * rng.normal(size=(10, width + 1))[groups]).sum(1)

    def compute_profile_loss(entries):
        loadings = Z @ np.tril(entries.reshape(width + 1, -1))
        factor = np.linalg.cholesky(np.eye(60) + loadings @ loadings.T * match_pairs(groups))
        whitened = np.linalg.solve(factor, np.c_[Z, y])
        (residual_sum_of_squares,) = np.linalg.lstsq(whitened[:, :-1], whitened[:, -1])[1]
        return np.log(factor.diagonal()).sum() + 30 * (
            1 + np.log(2 * np.pi * residual_sum_of_squares / 60)
        )

    reference = optimize.minimize(compute_profile_loss, np.eye(width + 1).ravel() + 0.1, tol=1e-6)
    is_singular = np.linalg.svd(np.tril(reference.x.reshape(width + 1, -1)))[1][-1] < 1e-3
    data = {"y": y, "g": groups, "year": 2000 + 3 * Z[:, 1], "dose": 1e-6 * Z[:, -1]}
    terms = " + ".join(["year", "dose"][:width])
    fit = jaxml.fit_formula(jaxml.linear, f"y ~ {terms} + ({terms} | g)", data)
    assert fit.loglik == pytest.approx(-reference.fun, abs=1e-5)
    assert fit.status == (Status.BOUNDARY if is_singular else Status.CONVERGED)


def test_fit_is_invariant_to_weights_row_order_and_row_blocks(frame, rng, monkeypatch):
    formula = "count ~ x + (1 | school/room)"
    weights = rng.integers(3, size=len(frame))
    reference = jaxml.fit_formula(
        jaxml.poisson, formula, frame.loc[frame.index.repeat(weights)][::-1]
    )
    monkeypatch.setattr(blocks, "MAX_ROW_BLOCK_SIZE", 40)
    fit = jaxml.fit_formula(jaxml.poisson, formula, frame, weights=weights)
    assert len(fit._state.problems[0].block_objectives) > 2
    assert fit.nobs == reference.nobs
    assert_allclose(fit.table()[["estimate", "se"]], reference.table()[["estimate", "se"]], 1e-6)


def test_censored_response_with_offset_matches_grid_integral(frame):
    x = frame.x.to_numpy()[:, None]
    y = np.minimum(frame.y.to_numpy(), 1)[:, None]

    def compute_loglik(a, sigma, sd):
        distribution = stats.norm(a + x + sd * GRID, sigma)
        return integrate_on_grid(
            np.where(y == 1, distribution.logsf(y), distribution.logpdf(y)), frame.room
        )

    model = jaxml.censored(jaxml.gaussian)
    options = {"censored": frame.y > 1, "offset": "x"}
    fit = jaxml.fit_formula(model, "np.minimum(y, 1) ~ (1 | room)", frame, **options)
    assert_is_maximum(fit, compute_loglik)


def test_random_effect_on_sigma_matches_grid_integral(frame):
    frame = frame.assign(y=frame.y * 2.0 ** (frame.room % 3))
    x = frame.x.to_numpy()[:, None]
    y = frame.y.to_numpy()[:, None]
    fit = jaxml.fit_formula(jaxml.gaussian, "y ~ x", frame, formulas={"sigma": "~ (1 | room)"})
    assert list(fit.params)[-1] == "sd(sigma:Intercept|room)"
    assert_is_maximum(
        fit,
        lambda a, b, c, sd: integrate_on_grid(
            stats.norm.logpdf(y, a + b * x, np.exp(c + sd * GRID)), frame.room
        ),
    )


def test_softmax_has_one_effect_per_contrast(frame):
    frame = frame.assign(grade=np.array(list("abc"))[np.digitize(frame.y, [-1, 1])])
    fixed = {"sd(b:Intercept|room)": 0.8, "sd(c:Intercept|room)": 1.3}
    fit = jaxml.fit_formula(jaxml.softmax, "grade ~ (1 || room)", frame, fixed=fixed)
    z1, z2 = (axis.ravel() for axis in np.meshgrid(*[GRID[::6]] * 2))
    b = fit.params["b:Intercept"] + 0.8 * z1
    c = fit.params["c:Intercept"] + 1.3 * z2
    group_sums = pd.crosstab(frame.room, frame.grade).to_numpy() @ special.log_softmax(
        [0 * b, b, c], 0
    )
    weights = special.softmax(-(z1**2 + z2**2) / 2)
    assert fit.loglik == pytest.approx(special.logsumexp(group_sums, 1, weights).sum(), abs=1e-5)
    logits = np.r_[0, [*fit.params.values()][:2] + fit.random["room"].loc[7]]
    assert_allclose(fit.predict({"room": [7]})[0], special.softmax(logits))


def test_aliased_column_and_separation_are_diagnosed(frame):
    with pytest.warns(jaxml.FitWarning, match="not unique"):
        fit = jaxml.fit_formula(jaxml.linear, "y ~ x + I(2 * x) + (1 | room)", frame)
    reference = jaxml.fit_formula(jaxml.linear, "y ~ x + (1 | room)", frame)
    assert fit.se["sd(Intercept|room)"] == pytest.approx(reference.se["sd(Intercept|room)"], 1e-6)
    separated_frame = frame.assign(passed=frame.passed | (frame.rater == 1))
    with pytest.warns(jaxml.FitWarning, match="no finite maximum"):
        jaxml.fit_formula(
            jaxml.logistic, "passed ~ C(rater) + (1 | room)", separated_frame, quadrature=1
        )


def test_new_data_size_does_not_recompile(frame, compilations):
    jaxml.fit_formula(jaxml.linear, "y ~ x + (1 | room)", frame, quadrature=1)
    compilations.clear()
    jaxml.fit_formula(jaxml.linear, "y ~ x + C(rater) + (1 | room)", frame[:131], quadrature=1)
    assert not compilations


@pytest.mark.parametrize("sd", [1e6, 1e8])
def test_extreme_ratio_of_group_sd_to_sigma(rng, sd):
    y = sd * rng.normal(size=(30, 1)) + rng.normal(size=(30, 5))
    data = pd.DataFrame({"y": y.ravel(), "g": np.arange(30).repeat(5)})
    fit = jaxml.fit_formula(jaxml.linear, "y ~ (1 | g)", data)
    sigma = np.sqrt(y.var(1, ddof=1).mean())
    group_mean_sd = y.mean(1).std()
    assert fit.converged
    assert list(fit.params.values())[1:] == pytest.approx([sigma, group_mean_sd], 1e-6)
    assert fit.se["Intercept"] == pytest.approx(group_mean_sd / np.sqrt(30), 1e-6)
    with warnings.catch_warnings(action="ignore", category=jaxml.FitWarning):
        reml_fit = jaxml.fit_formula(jaxml.linear, "y ~ (1 | g)", data, reml=True)
    assert reml_fit.params["sigma"] == pytest.approx(sigma, 0.02)


def test_support_that_depends_on_effects():
    rng = np.random.default_rng(0)
    groups = np.arange(30).repeat(5)
    y = 2 * rng.normal(size=30)[groups] + stats.genextreme.rvs(0.2, size=150, random_state=rng)
    data = pd.DataFrame({"y": y, "g": groups})
    fit = jaxml.fit_formula(jaxml.regression(jaxml.gev), "y ~ (1 | g)", data, quadrature=1)
    location, scale, shape, sd = fit.params.values()
    log_densities = stats.genextreme.logpdf(y[:, None], -shape, location + sd * GRID, scale)
    assert fit.converged
    assert y.max() > location - scale / shape  # Outside the support if its effect were 0.
    assert fit.loglik == pytest.approx(integrate_on_grid(log_densities, groups), abs=1)


def test_exact_fit_within_groups_has_unbounded_likelihood(rng):
    x = rng.normal(size=150)
    groups = np.arange(30).repeat(5)
    data = pd.DataFrame({"y": rng.normal(size=30)[groups] + x, "x": x, "g": groups})
    with pytest.warns(jaxml.FitWarning, match="without limit"):
        fit = jaxml.fit_formula(jaxml.linear, "y ~ x + (1 | g)", data)
    assert fit.params["sigma"] == 0


@pytest.fixture
def trial(rng):
    data = pd.DataFrame({"g": np.arange(30).repeat(8), "x": rng.normal(size=240)})
    signal = 0.5 * data.x + rng.normal(size=30)[data.g]
    return data.assign(trt=data.g % 2, name=data.g.astype(str), y=rng.poisson(np.exp(signal)))


@pytest.mark.parametrize("random_terms", ["(1 | g/trt)", "(trt | g)", "(1 | g) + (x | name)"])
def test_confounded_variances_raise(trial, random_terms):
    with pytest.raises(ValueError, match=r"cannot tell .*sd\(.*apart"):
        jaxml.fit_formula(jaxml.poisson, f"y ~ x + {random_terms}", trial)


def test_variance_per_arm_matches_separate_fits(trial):
    joint_fit = jaxml.fit_formula(jaxml.poisson, "y ~ trt + (0 + C(trt) || g)", trial)
    arm_fits = [
        jaxml.fit_formula(jaxml.poisson, "y ~ (1 | g)", arm) for _, arm in trial.groupby("trt")
    ]
    assert_allclose(
        [*joint_fit.params.values()][2:], [[*fit.params.values()][1] for fit in arm_fits], 1e-4
    )


def test_poor_init_reaches_same_maximum(trial):
    data = trial.assign(y=trial.y * 100_000 + 1)
    reference, actual = (
        jaxml.fit_formula(jaxml.poisson, "y ~ x + (1 | g)", data, init=init)
        for init in (None, {"Intercept": -30, "x": 5})
    )
    assert actual.converged
    assert actual.loglik == pytest.approx(reference.loglik, 1e-9)


def test_quadrature_converges_with_weakly_determined_variance():
    rng = np.random.default_rng(199)
    groups = np.arange(17).repeat(2)
    x = rng.normal(size=34)
    y = rng.normal(size=17)[groups] + rng.logistic(size=34) > 0
    data = pd.DataFrame({"y": y, "x": x, "g": groups})
    actual, reference = (
        jaxml.fit_formula(jaxml.logistic, "y ~ x + (x || g)", data, quadrature=node_count)
        for node_count in (None, 41)
    )
    assert actual.converged
    assert actual.se["sd(x|g)"] > 5 * actual.params["sd(x|g)"]
    assert actual.loglik == pytest.approx(reference.loglik, abs=1e-5)
