"""Inference and prediction from a fit with random effects, and the errors for invalid input."""

import pickle

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxml
from jaxml.mixed.marginal import crossed

LEVEL_COUNT = 16
ROWS_PER_LEVEL = 5


@pytest.fixture(scope="module")
def balanced():
    """A fit to a balanced one-way design, its group means, and its data."""
    rng = np.random.default_rng(1)
    y = 3 + 2 * rng.normal(size=(LEVEL_COUNT, 1)) + rng.normal(size=(LEVEL_COUNT, ROWS_PER_LEVEL))
    data = pd.DataFrame({"y": y.ravel(), "g": np.arange(LEVEL_COUNT).repeat(ROWS_PER_LEVEL)})
    return jaxml.fit_formula(jaxml.linear, "y ~ (1 | g)", data), y.mean(1), data


def test_profile_and_robust_se_depend_only_on_group_means(balanced):
    fit, means, _ = balanced
    half_width = means.std() * np.sqrt(np.expm1(stats.chi2.ppf(0.95, 1) / LEVEL_COUNT))
    limits = pickle.loads(pickle.dumps(fit)).confint(method="profile", names="Intercept")
    assert_allclose(limits["Intercept"], means.mean() + np.array([-half_width, half_width]), 1e-6)
    assert fit.robust().se["Intercept"] == pytest.approx(stats.sem(means), 1e-6)


@pytest.mark.parametrize("kind", ["rows", "parametric"])
def test_bootstrap_resamples_whole_groups(balanced, kind):
    fit, means, _ = balanced
    assert fit.bootstrap(60, kind).se["Intercept"] == pytest.approx(stats.sem(means), 0.3)


def test_predict_uses_modes_and_simulate_draws_new_effects(balanced):
    fit, means, data = balanced
    mu, sigma, sd = fit.params.values()
    shrunk_means = mu + (means - mu) * sd**2 / (sd**2 + sigma**2 / ROWS_PER_LEVEL)
    assert_allclose(fit.predict({"g": [3, 0]}), shrunk_means[[3, 0]])
    assert_allclose(fit.predict(), shrunk_means[data.g])
    assert_allclose(fit.residuals("response"), data.y - shrunk_means[data.g], atol=1e-9)
    assert_allclose(fit.predict({"g": [99]}, random=False), mu)
    assert_allclose(fit.predict(random=False), mu)
    assert_allclose(
        np.ravel(fit.predict_interval(data[:1], random=False)), fit.confint()["Intercept"]
    )
    draws = fit.simulate({"g": np.arange(4000) // 2}).reshape(-1, 2)
    assert_allclose(np.cov(draws.T), sd**2 + sigma**2 * np.eye(2), 0.1)
    assert abs(np.corrcoef(fit.simulate().reshape(LEVEL_COUNT, -1).mean(1), means)[0, 1]) < 0.7
    with pytest.raises(ValueError, match="level 99, which was not in the fit"):
        fit.predict({"g": [99]})
    with pytest.raises(ValueError, match="random=False"):
        fit.predict_interval(data)


def test_predict_with_slopes_and_nested_factors(frame):
    fit = jaxml.fit_formula(jaxml.linear, "y ~ x + (1 | school) + (x | school:room)", frame)
    room_modes = fit.random["school:room"]
    school_modes = fit.random["school"]
    expected_shift = school_modes.loc["b", "Intercept"] + room_modes.loc["b:5"] @ [1, 2]
    actual = fit.predict({"x": [2], "room": [5.0], "school": ["b"]})
    assert_allclose(actual, fit.params["Intercept"] + 2 * fit.params["x"] + expected_shift)


def test_marginal_effects_with_zero_random_effects(frame):
    fit = jaxml.fit_formula(jaxml.logistic, "passed ~ x + (1 | room)", frame)
    p = special.expit(fit.params["Intercept"] + fit.params["x"] * frame.x)
    assert fit.effects(random=False).estimate["x"] == pytest.approx(
        fit.params["x"] * np.mean(p * (1 - p)), 1e-6
    )


def test_model_comparisons_check_nesting_and_reml(frame):
    def fit_linear(right_side, **options):
        return jaxml.fit_formula(jaxml.linear, f"y ~ {right_side}", frame, **options)

    small = fit_linear("(1 | room)")
    large = fit_linear("x + (1 | room)")
    test = jaxml.lr_test(small, large)
    assert test[:2] == (pytest.approx(2 * (large.loglik - small.loglik)), 1)
    assert jaxml.term_tests(large).loc["x", "statistic"] == pytest.approx(test.statistic)
    assert jaxml.lr_test(fit_linear("x"), large).df == 1
    assert (
        jaxml.lr_test(
            fit_linear("x + (1 | room)", reml=True), fit_linear("x + (x | room)", reml=True)
        ).df
        == 2
    )
    assert list(jaxml.aic_table([small, large]).index) == [
        "1: y ~ x + (1 | room)",
        "0: y ~ (1 | room)",
    ]
    for pair, cause in [
        (
            (fit_linear("(1 | room)", reml=True), fit_linear("x + (1 | room)", reml=True)),
            "same fixed effects",
        ),
        ((small, fit_linear("x + (1 | room)", reml=True)), "REML"),
        ((fit_linear("(1 | rater)"), large), "not nested"),
        (
            (fit_linear("C(rater) + (1 | room)"), fit_linear("x + I(x**2) + I(x**3) + (x | room)")),
            "not nested",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxml.lr_test(*pair)


def test_mixed_integration_methods_and_invalid_clusters_raise(frame):
    exact, laplace = (
        jaxml.fit_formula(
            jaxml.logistic, f"passed ~ (1 | room) + {extra_term}", frame, quadrature=node_count
        )
        for extra_term, node_count in (("1", None), ("(1 | rater)", 1))
    )
    with pytest.raises(ValueError, match="quadrature=1"):
        jaxml.lr_test(exact, laplace)
    for method in (laplace.robust, laplace.bootstrap):
        with pytest.raises(ValueError, match="crossed"):
            method()
    with pytest.raises(ValueError, match="within one cluster"):
        exact.robust(cluster="rater")


def test_caterpillar_plot_sorts_modes(balanced):
    ax = jaxml.plot.caterpillar(fit := balanced[0])
    assert_allclose(ax.lines[-1].get_xdata(), np.sort(fit.random["g"]["Intercept"]))
    assert ax.get_yticklabels()[0].get_text() == str(balanced[1].argmin())
    plt.close(ax.figure)


@pytest.mark.parametrize(
    ("right_side", "options", "cause"),
    [
        ("(1 | one)", {}, "only one level"),
        ("(1 | row)", {}, "one row for each level"),
        ("(1 | gaps)", {}, "missing.*'gaps'.*row 2"),
        ("(| room)", {}, "a random term is like"),
        ("(1 | room | rater)", {}, "a random term is like"),
        ("x + 1 | room", {}, "brackets"),
        ("x * (1 | room)", {}, "must be added"),
        ("(0 | room)", {}, "needs an effect"),
        ("(1 | room) + (x | room)", {}, "two random terms"),
        ("(x + I(2 * x) | room)", {}, "collinear"),
        ("(1 | room) + (1 | rater)", {}, "crossed.*the most is 4"),
        ("(1 | school/room)", {"quadrature": 70}, "4,900 nodes"),
        ("(1 | room)", {"quadrature": 0}, "count from 1"),
        ("(1 | room)", {"by": "school"}, "by="),
        ("(1 | room)", {"sampling_weights": "one"}, "sampling weights"),
        ("x + (1 | room)", {"reml": True, "fixed": {"x": 1}}, "offset"),
        ("x", {"quadrature": 5}, "random effects"),
    ],
)
def test_invalid_input_error_names_its_cause(frame, monkeypatch, right_side, options, cause):
    monkeypatch.setattr(crossed, "MAX_SCHUR_SIZE", 4)
    frame = frame.assign(one=1, row=frame.index, gaps=frame.school.mask(frame.index == 2))
    with pytest.raises(ValueError, match=cause):
        jaxml.fit_formula(jaxml.linear, f"y ~ {right_side}", frame, **options)


def test_unsupported_entry_points_and_nonsmooth_density_raise(frame):
    model = jaxml.varying(jaxml.poisson, "rate")
    data = (frame["count"], frame.room)
    params = {"rate": 1, "sd(rate|group)": 1}
    for call in (
        lambda: jaxml.solve(model, *data),
        lambda: jaxml.fit_groups(model, *data, groups=frame.school),
        lambda: jaxml.study(model, params, frame.room),
        lambda: model.loglik(params, *data),
    ):
        with pytest.raises(ValueError, match="only in fit and fit_formula"):
            call()
    with pytest.raises(ValueError, match="no smooth mode"):
        jaxml.fit(jaxml.varying(jaxml.laplace, "mu"), frame.y, frame.room)


@pytest.mark.parametrize(
    ("model", "formula", "options", "cause"),
    [
        (jaxml.linear, "y ~ (visit | pair)", {}, "no more rows than effects"),
        (jaxml.linear, "y ~ (0 + C(visit) | pair)", {}, "no more rows than effects"),
        (jaxml.linear, "y ~ x + (1 | row)", {"formulas": {"sigma": "~ 1"}}, "one row"),
        (jaxml.logistic, "I(x > 0) ~ x + (1 | room)", {"reml": True}, "separated"),
        (jaxml.linear, "y ~ school + (1 | school)", {"reml": True}, "nothing left"),
        (jaxml.logistic, "passed ~ x + (1 | room) + (1 | row)", {}, "within a level of row"),
        (jaxml.logistic, "odd ~ x + (1 | room) + (1 | rater)", {}, "within a level of room"),
    ],
)
def test_unidentifiable_variance_raises(frame, model, formula, options, cause):
    row = frame.index
    frame = frame.assign(row=row, pair=row // 2, visit=8 + 6 * (row % 2), odd=frame.room % 2)
    with pytest.raises(ValueError, match=cause):
        jaxml.fit_formula(model, formula, frame, **options)


def test_estimated_correlation_is_not_nested_in_fixed_one(frame):
    estimated_fit = jaxml.fit_formula(jaxml.linear, "y ~ (x | room)", frame)
    fixed = {"cor(Intercept,x|room)": 0.0}
    fixed_fit = jaxml.fit_formula(jaxml.linear, "y ~ x + school + (x | room)", frame, fixed=fixed)
    with pytest.raises(ValueError, match="not nested"):
        jaxml.lr_test(estimated_fit, fixed_fit)


def test_second_mode_outside_nodes_is_not_converged():
    def compute_bimodal_log_prob(params, y):
        return jnp.logaddexp(*(-50 * (y - params["mu"] - shift) ** 2 for shift in (0, 2)))

    # Each row has modes at the effects y and y - 2, each with about half of the mass.
    y = np.random.default_rng(0).normal(size=40)
    model = jaxml.varying(jaxml.Model(compute_bimodal_log_prob, {"mu": 0.0}), "mu")
    with pytest.warns(match="several modes"):
        fit = jaxml.fit(model, y, np.arange(40), fixed={"sd(mu|group)": 1.0})
    assert fit.status == jaxml.Status.NOT_CONVERGED
