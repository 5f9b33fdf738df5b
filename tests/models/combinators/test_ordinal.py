"""Ordinal regression, and the `ordered` constraint."""

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxml
from jaxml.parameters.constraints import Ordered
from jaxml.parameters.linked_values import replace_unconstrained_value

LEVELS = ["low", "fair", "high"]
DISTRIBUTIONS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=150)
    arm = rng.choice(["a", "b"], 150)
    code = np.digitize(x + (arm == "b") + rng.logistic(size=150), [-0.5, 1])
    rating = pd.Categorical.from_codes(code, LEVELS, ordered=True)
    counts = rng.integers(0, 4, 150)
    return pd.DataFrame({"x": x, "arm": arm, "code": code, "rating": rating, "n": counts})


@pytest.mark.parametrize("link", DISTRIBUTIONS)
def test_weighted_formula_fit_matches_scipy(link, frame):
    def compute_probs(point):
        location = point[0] * frame.x.to_numpy() + point[1] * (frame.arm == "b").to_numpy()
        return np.diff(
            DISTRIBUTIONS[link].cdf(np.r_[-np.inf, point[2:], np.inf] - location[:, None])
        )

    def compute_loss(point):
        return -np.log(compute_probs(point)[np.arange(150), frame.code]) @ frame.n

    expected_params = optimize.minimize(
        compute_loss, [0, 0, -1, 1], method="Nelder-Mead", tol=1e-10
    ).x
    fit = jaxml.fit_formula(jaxml.ordinal(link), "rating ~ x + arm", frame, weights="n")
    assert (list(fit.params), list(fit.classes)) == (["x", "arm[T.b]", "cuts"], LEVELS)
    assert_allclose(np.hstack(list(fit.params.values())), expected_params, atol=1e-6)
    assert_allclose(fit.predict(frame), compute_probs(expected_params), atol=1e-6)


def test_cuts_without_covariates_are_cumulative_logits(frame):
    fit = jaxml.fit_formula(jaxml.ordinal(), "rating ~ 1", frame)
    cumulative_proportions = np.bincount(frame.code).cumsum()[:2] / 150
    assert_allclose(fit.params["cuts"], special.logit(cumulative_proportions))
    assert_allclose(
        fit.se["cuts"],
        (150 * cumulative_proportions * (1 - cumulative_proportions)) ** -0.5,
        rtol=1e-6,
    )
    assert_allclose(fit.predict(frame[:1])[0].cumsum()[:2], cumulative_proportions)
    limits = special.expit(fit.confint(method="profile")["cuts"])
    cumulative_counts = np.round(150 * cumulative_proportions)
    loglik_decrease = stats.binom.logpmf(
        cumulative_counts, 150, cumulative_proportions
    ) - stats.binom.logpmf(cumulative_counts, 150, limits)
    assert_allclose(2 * loglik_decrease, stats.chi2.ppf(0.95, 1), 1e-5)
    assert np.all(limits[0] < limits[1])


def test_fit_is_invariant_to_labels_and_covariate_shift(frame):
    reference = jaxml.fit(jaxml.ordinal(), frame.x, frame.rating)
    transformed = jaxml.fit(jaxml.ordinal(), 2000 + frame.x, (frame.code / 2 - 4).tolist())
    assert transformed.converged
    assert_allclose(
        transformed.params["cuts"] - 2000 * transformed.params["coef"],
        reference.params["cuts"],
        1e-6,
    )


@pytest.mark.parametrize("dtype", [str, "category"])
def test_unordered_classes_raise(frame, dtype):
    unordered_frame = frame.assign(rating=frame.rating.astype(str).astype(dtype))
    with pytest.raises(ValueError, match="y must have an order"):
        jaxml.fit(jaxml.ordinal(), unordered_frame.x, unordered_frame.rating)
    for response in "rating", "C(rating)", "I(rating)":
        with pytest.raises(ValueError, match=r"rating.* must have an order"):
            jaxml.fit_formula(jaxml.ordinal(), f"{response} ~ x", unordered_frame)
    with pytest.raises(ValueError, match=r"two or more classes, not \[3\]"):
        jaxml.fit(jaxml.ordinal(), [1, 2], [3, 3])
    with pytest.raises(ValueError, match=r"'rating' must have two or more classes, not \['fair'\]"):
        jaxml.fit_formula(jaxml.ordinal(), "rating ~ x", frame[frame.code == 1])
    fit = jaxml.fit_formula(jaxml.ordinal(), f"C(rating, levels={LEVELS}) ~ x", unordered_frame)
    assert list(fit.classes) == LEVELS


def test_unordered_numeric_categorical_uses_numeric_order(frame):
    categorical_frame = frame.assign(code=frame.code.astype("category"))
    cuts = special.logit(np.bincount(frame.code).cumsum()[:2] / 150)
    assert_allclose(
        jaxml.fit_formula(jaxml.ordinal(), "code ~ 1", categorical_frame).params["cuts"], cuts
    )


def test_separated_classes_have_no_maximum():
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(jaxml.ordinal(), [1, 2, 3, 4, 5, 6], [0, 0, 1, 1, 2, 2])
    assert fit.status == jaxml.Status.SEPARATED


def test_draws_and_tails_match_class_probabilities():
    model = jaxml.ordinal()
    params = {"coef": [1.0], "cuts": [-1.0, 2.0]}
    expected = special.expit([-1.5, 1.5, np.inf])
    assert_allclose(np.exp(model.log_cdf(params, [0.5], [0, 1, 2])), expected)
    cumulative_proportions = (
        np.bincount(model.sample(0, params, np.full(20_000, 0.5))).cumsum() / 20_000
    )
    assert np.abs(cumulative_proportions - expected).max() < np.sqrt(np.log(2e4) / 40_000)


@pytest.mark.parametrize(
    ("link", "cdf", "tail_value"),
    [
        ("logit", mp.sigmoid, 40),
        ("probit", mp.ncdf, 9),
        ("cloglog", lambda z: -mp.expm1(-mp.exp(z)), 3),
    ],
)
def test_derivatives_match_mpmath(
    link, cdf, tail_value, jax_derivatives, mpmath_derivatives, assert_derivatives_close
):
    family = jaxml.ordinal(link).origin.base_models[0]
    points = [
        ((first_cut, 0.2), y) for first_cut in (-tail_value, 0.3, tail_value - 1) for y in range(3)
    ]

    def compute_log_prob(unconstrained, y):
        return family.log_prob(
            replace_unconstrained_value({"location": 0.0}, "cuts", Ordered(), unconstrained), y
        )

    for actual, (point, y) in zip(
        jax_derivatives(compute_log_prob, *zip(*points, strict=True)), points, strict=True
    ):

        def compute_reference(first_cut, log_gap, y=y):
            cdf_values = [0, cdf(first_cut), cdf(first_cut + mp.exp(log_gap)), 1]
            return mp.log(cdf_values[y + 1] - cdf_values[y])

        assert_derivatives_close(
            actual, mpmath_derivatives(compute_reference, point), 1e-8, (point, y)
        )


def test_ordered_constrains_user_parameter():
    model = jaxml.Model(
        lambda p, y: -((y - p["m"]) ** 2).sum() / 2, {"m": jaxml.ordered([0, 1, 2])}
    )
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit(model, [[1.0, 5, 3]])
    assert fit.status == jaxml.Status.BOUNDARY
    assert_allclose(fit.params["m"], [1, 4, 4], rtol=1e-6)
    with pytest.raises(ValueError, match="m must be strictly increasing"):
        jaxml.fit(model, [[1.0, 5, 3]], init={"m": [2, 1, 3]})
