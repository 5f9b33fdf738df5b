"""The lasso against soft thresholds, scikit-learn and its optimality conditions."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn import linear_model

import jaxml
from jaxml import Status, l1, l2
from jaxml.runtime import compilation

UNIT_SIGMA = {"sigma": 1.0}

# It declares no dispersion, so its penalty is subtracted from the full log-likelihood.
USER_LINEAR = jaxml.regression(
    jaxml.Model(
        jaxml.gaussian.log_prob,
        {"mu": 0.0, "sigma": jaxml.positive(1.0)},
        start=jaxml.gaussian.start,
        regress_on="mu",
    )
)


def assert_is_optimal(gradient, coef, strength):
    """Check the KKT conditions, given the `gradient` of the smooth part of the log-likelihood."""
    assert_allclose(gradient[coef != 0], strength * np.sign(coef[coef != 0]), rtol=1e-5)
    assert np.all(np.abs(gradient[coef == 0]) <= strength)


def test_orthonormal_columns_are_soft_thresholded(rng):
    X = np.linalg.qr(rng.normal(size=(30, 6)))[0]
    y = 2 * rng.normal(size=30)
    model = jaxml.regression(jaxml.gaussian, intercept=False)
    fit = jaxml.fit(model, X, y, fixed=UNIT_SIGMA, penalty=l1(1) + l2(0.5))
    expected = np.sign(X.T @ y) * np.maximum(np.abs(X.T @ y) - 1, 0) / 1.5
    assert 0 < np.count_nonzero(expected) < 6
    assert_allclose(fit.params["coef"], expected, rtol=1e-9)
    assert "l1(1) + l2(0.5)" in str(fit)
    assert fit.loglik == pytest.approx(model.loglik(fit.params, X, y))


@pytest.mark.parametrize(
    ("row_count", "column_count", "convert_matrix"),
    [(80, 30, np.array), (40, 700, np.array), (200, 300, sparse.csr_array)],
)
def test_path_matches_least_angle_regression(rng, row_count, column_count, convert_matrix):
    X = (rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))) * (
        rng.random((row_count, column_count)) < 0.5
    )
    y = 5 + X[:, :4] @ [2, -2, 1, 1] + rng.normal(size=row_count)
    path = jaxml.fit_path(jaxml.linear, convert_matrix(X), y, fixed=UNIT_SIGMA)
    assert path.converged.all()
    assert path.strengths[0] == pytest.approx(np.abs((y - y.mean()) @ X).max(), rel=1e-4)
    assert not path.params["coef"][0].any()
    for member_index in (1, 25, 49):
        reference = linear_model.LassoLars(
            path.strengths[member_index] / row_count, max_iter=5000
        ).fit(X, y)
        assert_allclose(path.params["coef"][member_index], reference.coef_, atol=1e-5)
        assert_allclose(path.predict(X[:3])[member_index], reference.predict(X[:3]), atol=1e-5)
    assert f"l1({path.strengths[25]:g})" in str(path.member(25))


def test_weighted_gamma_lasso_with_badly_scaled_columns_is_optimal(rng):
    X = rng.normal(size=(150, 5)) * [1, 1, 1e4, 1e-3, 1] + [0, 0, 0, 0, 100]
    weights = rng.integers(3, size=150)
    y = rng.gamma(3, np.exp(X[:, 0] / 2))
    fit = jaxml.fit(jaxml.regression(jaxml.gamma), X, y, weights=weights, penalty=l1(30))
    scores = weights * (y / fit.predict(X) - 1)
    assert scores.sum() == pytest.approx(0, abs=1e-6)
    assert_is_optimal(scores @ (X - X.mean(0)), fit.params["coef"], 30)


def test_unsorted_strengths_and_batches(binary):
    X, y = binary
    path = jaxml.fit_path(jaxml.logistic, X, y, strengths=[3, 0, 40, 14])
    assert_allclose(path.params["coef"][1], jaxml.fit(jaxml.logistic, X, y).params["coef"], 1e-8)
    for member_index in (0, 2, 3):
        residuals = y - special.expit(
            path.params["intercept"][member_index] + X @ path.params["coef"][member_index]
        )
        assert_is_optimal(
            residuals @ X, path.params["coef"][member_index], path.strengths[member_index]
        )
    with pytest.warns(jaxml.FitWarning):
        batch = jaxml.fit_batch(
            jaxml.logistic, X, [y, 1 - y, y + 2, 0 * y], in_axes=(None, 0), penalty=l1(14)
        )
    assert_array_equal(
        batch.status, [Status.CONVERGED, Status.CONVERGED, Status.INVALID_DATA, Status.SEPARATED]
    )
    assert_allclose(batch.params["coef"][:2], np.outer([1, -1], path.params["coef"][3]), 1e-6)


@pytest.mark.parametrize("convert_matrix", [np.array, sparse.csr_array])
def test_duplicate_column_makes_only_its_coefficients_unidentified(binary, convert_matrix):
    X, y = binary
    reference = jaxml.fit(jaxml.logistic, X, y, penalty=l1(3))
    duplicated_design = np.c_[X, X[:, 0]]
    with pytest.warns(jaxml.FitWarning, match="not unique"):
        fit = jaxml.fit(jaxml.logistic, convert_matrix(duplicated_design), y, penalty=l1(3))
    assert_allclose(fit.params["coef"], [np.nan, reference.params["coef"][1], np.nan], 1e-6)
    assert_allclose(fit.predict(duplicated_design), reference.predict(X), 1e-6)
    assert jaxml.fit(
        jaxml.logistic, convert_matrix(duplicated_design), y, penalty=l1(3) + l2(0.1)
    ).converged


def test_scale_tending_to_zero_does_not_converge(rng):
    with pytest.warns(jaxml.FitWarning, match="fixed="):
        fit = jaxml.fit(
            USER_LINEAR, rng.normal(size=(10, 30)), rng.normal(size=10), penalty=l1(0.1)
        )
    assert not fit.converged


@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_matches_scikit_learn(binary, rng, class_count):
    X = np.c_[binary[0], rng.normal(size=(120, 3))]
    y = (X[:, :class_count] + rng.gumbel(size=(120, class_count))).argmax(1)
    options = {"C": 0.2, "l1_ratio": 0.7}
    reference = linear_model.LogisticRegression(
        solver="saga", tol=1e-10, max_iter=20_000, **options
    )
    actual = jaxml.sklearn.LogisticRegression(**options).fit(X, y)
    assert_allclose(actual.coef_, reference.fit(X, y).coef_, atol=1e-6)
    assert_array_equal(actual.coef_ == 0, reference.coef_ == 0)


def test_regressor_matches_scikit_learn(binary, rng):
    X = binary[0]
    y = binary[0][:, 0] + 3 * rng.normal(size=120)
    actual = jaxml.sklearn.Regressor(C=1 / 60, l1_ratio=0.8).fit(X, y)
    assert_allclose(
        actual.coef_, linear_model.ElasticNet(0.5, l1_ratio=0.8, tol=1e-12).fit(X, y).coef_, 1e-6
    )


def test_path_plot_lists_coefficients_in_order_of_entry(binary):
    path = jaxml.fit_path(jaxml.logistic, binary[0][:, ::-1], binary[1])
    ax = jaxml.plot.path(path)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["coef[1]", "coef[0]"]
    assert_array_equal(ax.lines[-1].get_ydata(), path.params["coef"][:, 0])
    plt.close(ax.figure)


def test_invalid_arguments_raise(binary):
    for call, message in [
        (lambda: l1(-1), "not negative"),
        (lambda: jaxml.solve(jaxml.logistic, *binary, penalty=l1(1)), "smooth"),
        (lambda: jaxml.fit(jaxml.logistic, *binary, penalty=l1(1), optimizer=optax.sgd(1)), "own"),
        (lambda: jaxml.fit(jaxml.poisson, binary[1], penalty=l1(1)), "named coef"),
        (lambda: jaxml.fit_path(jaxml.logistic, *binary, penalty=l1(1)), "pass jaxml.l1"),
        (lambda: jaxml.fit_path(jaxml.logistic, *binary, strengths=[1, -1]), "from 0 up"),
        (lambda: jaxml.fit_path(jaxml.logistic, binary[0], 2 * binary[1]), "0 or 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.filterwarnings("ignore")
def test_path_does_not_converge_after_sigma_reaches_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 30))
    y = 3 * X[:, 0] + X[:, 1] + rng.normal(size=12)
    path = jaxml.fit_path(USER_LINEAR, X, y, strengths=[30, 2, 1.5, 1])
    assert_array_equal(path.status == Status.CONVERGED, [True, False, False, False])
    assert path.params["sigma"][0] == pytest.approx(y.std())


@pytest.mark.parametrize(("shift", "convert_matrix"), [(2000, sparse.csr_array), (1e5, np.array)])
def test_lasso_with_shifted_column_is_optimal(rng, shift, convert_matrix):
    X = rng.normal(size=(100, 4))
    y = rng.logistic(size=100) < X[:, 0] - X[:, 1]
    fit = jaxml.fit(
        jaxml.logistic, convert_matrix(X + np.array([shift, 0, 0, 0])), y, penalty=l1(2)
    )
    assert fit.converged
    assert_is_optimal(X.T @ (y - fit.predict()), fit.params["coef"], 2)


@pytest.mark.parametrize("penalty", [l1(2), l1(2) + l2(0.1)])
def test_wide_design_with_estimated_sigma_interpolates_data(rng, penalty):
    X = rng.normal(size=(20, 60))
    y = 3 * X[:, 0] + X[:, 1] + rng.normal(size=20)
    with pytest.warns(jaxml.FitWarning, match="sigma = 0"):
        fit = jaxml.fit(USER_LINEAR, X, y, penalty=penalty)
    assert fit.loglik == np.inf
    assert fit.n_steps < 100
    assert_allclose(X @ fit.params["coef"] + fit.params["intercept"], y, atol=1e-6)
    if penalty == l1(2):
        constraints = np.c_[X, -X] - np.r_[X.mean(0), -X.mean(0)]
        basis_pursuit = optimize.linprog(np.ones(120), A_eq=constraints, b_eq=y - y.mean()).x
        assert_allclose(fit.params["coef"], basis_pursuit[:60] - basis_pursuit[60:], atol=1e-5)


def test_elastic_net_path_is_optimal_at_each_strength(binary):
    X, y = binary
    path = jaxml.fit_path(jaxml.logistic, X, y, penalty=lambda s: l1(s) + l2(s))
    for member_index in (5, 20, 49):
        strength = path.strengths[member_index]
        coef = path.params["coef"][member_index]
        p = special.expit(X @ coef + path.params["intercept"][member_index])
        assert_is_optimal(X.T @ (y - p) - strength * coef, coef, strength)
        assert path.loglik[member_index] == pytest.approx(stats.bernoulli.logpmf(y, p).sum(), 1e-11)


def test_diverging_negative_binomial_size_gives_poisson_lasso():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(200, 8))
    y = rng.poisson(np.exp(0.5 + 0.7 * X[:, 0] - 0.5 * X[:, 1]))
    with pytest.warns(jaxml.FitWarning):
        path = jaxml.fit_path(
            jaxml.regression(jaxml.negative_binomial), X, y, strengths=[40, 30, 10, 1]
        )
    assert_array_equal(path.status, Status.BOUNDARY)
    for member_index, strength in enumerate(path.strengths):
        coef = path.params["coef"][member_index]
        mean = np.exp(X @ coef + path.params["intercept"][member_index])
        assert_is_optimal(X.T @ (y - mean), coef, strength)
        assert path.loglik[member_index] == pytest.approx(stats.poisson.logpmf(y, mean).sum(), 1e-9)


def test_scaling_response_scales_path(binary, rng):
    X = binary[0]
    y = X[:, 0] + rng.normal(size=len(X))
    unscaled_path, scaled_path = (
        jaxml.fit_path(jaxml.linear, X, scale * y, fixed=UNIT_SIGMA) for scale in (1, 1e9)
    )
    assert scaled_path.converged.all()
    assert_allclose(scaled_path.params["coef"] / 1e9, unscaled_path.params["coef"], atol=1e-9)


def test_path_accepts_sampling_weights(binary, rng):
    X, y = binary
    weights = rng.uniform(1, 3, len(binary[1]))
    path = jaxml.fit_path(jaxml.logistic, X, y, sampling_weights=weights, strengths=[9, 3])
    assert_array_equal(path.nobs, len(y))
    weights = weights / weights.mean()
    assert_is_optimal(X.T @ (weights * (y - path.predict(X)[1])), path.params["coef"][1], 3)


def test_path_is_retried_when_a_device_runs_out_of_memory(binary, monkeypatch):
    expected = jaxml.fit_path(jaxml.logistic, *binary, strengths=[3, 1])
    errors = [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")]
    call_compiled = compilation.call_compiled

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return call_compiled(*arguments, **options)

    monkeypatch.setattr(compilation, "call_compiled", fail_once)
    actual = jaxml.fit_path(jaxml.logistic, *binary, strengths=[3, 1])
    assert not errors
    assert_allclose(actual.params["coef"], expected.params["coef"])


def test_column_outside_the_first_working_set_enters(rng):
    """The second column is uncorrelated with y, and matters only once the first has entered."""
    X = rng.normal(size=(300, 200))
    noise = rng.normal(size=300)
    y = rng.normal(size=300)
    y -= y.mean()
    X[:, 0] = y + noise
    X[:, 1] = noise - y * (y @ noise) / (y @ y)
    strength = 50.0
    fit = jaxml.fit(jaxml.linear, X, y, penalty=jaxml.l1(strength))
    residuals = y - X @ fit.params["coef"] - fit.params["intercept"]
    assert fit.converged
    assert fit.params["coef"][1] < 0
    assert_is_optimal(residuals @ X, fit.params["coef"], strength)


@pytest.mark.parametrize("shift", [0, 1e4])
def test_screened_path_with_a_fixed_coefficient_is_optimal(rng, shift):
    X = rng.normal(size=(150, 300))
    y = rng.poisson(np.exp(X[:, :4] @ [0.5, -0.5, 0.3, 0.3]))
    fixed = {"coef": [None] * 299 + [0.2]}
    strengths = np.geomspace(150, 15, 12)
    shifts = shift * (np.arange(300) % 50 == 1)
    model = jaxml.regression(jaxml.poisson)
    path = jaxml.fit_path(model, X + shifts, y, strengths=strengths, fixed=fixed)
    assert path.converged.all()
    for strength, coef, intercept in zip(
        strengths, path.params["coef"], path.params["intercept"], strict=True
    ):
        residuals = y - np.exp(X @ coef + shifts @ coef + intercept)
        assert coef[-1] == 0.2
        assert_is_optimal(residuals @ X[:, :-1], coef[:-1], strength)
