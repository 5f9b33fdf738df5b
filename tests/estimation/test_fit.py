import json
import pickle

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxml

MEAN_MODEL = jaxml.Model(lambda params, y: -0.5 * (y - params["mu"]) ** 2, {"mu": 0.0})


def test_plain_function_receives_its_arguments_unchanged(rng):
    def compute_autoregression_terms(params, series, lag, mode):
        assert (lag, mode) == (2, "centre")
        y = series["y"] - series["y"].mean()
        return -0.5 * (y[lag:] - params["phi"] * y[:-lag]) ** 2

    y = np.convolve(rng.normal(size=40_003), [1, 0, 0.5], "valid")
    fit = jaxml.fit(
        compute_autoregression_terms, {"y": y}, 2, "centre", init={"phi": jaxml.interval(0, -1, 1)}
    )
    centred = y - y.mean()
    assert fit.params["phi"] == pytest.approx(
        centred[2:] @ centred[:-2] / (centred[:-2] @ centred[:-2]), rel=1e-10
    )
    assert fit.nobs == len(y) - 2


def test_scalar_loglik_has_no_row_count():
    fit = jaxml.fit(lambda p, y: -0.5 * jnp.sum((y - p["mu"]) ** 2), [1, 2, 3, 6], init={"mu": 0.0})
    assert_allclose([fit.params["mu"], fit.se["mu"], fit.nobs, fit.bic], [3, 0.5, np.nan, np.nan])
    with pytest.raises(ValueError, match="one term per row"):
        fit.robust()


def test_fixed_values_are_exact_and_not_counted(rng):
    y = rng.normal(size=100)
    fit = jaxml.fit(jaxml.gaussian, y, fixed={"mu": 0.1})
    assert (fit.params["mu"], fit.se["mu"], fit.n_params) == (0.1, 0, 1)
    assert fit.params["sigma"] == pytest.approx(np.sqrt(np.mean((y - 0.1) ** 2)))
    assert "fixed" in str(fit)


def test_one_coefficient_can_be_fixed(binary):
    X, y = binary
    fit = jaxml.fit(jaxml.logistic, X, y, fixed={"coef": [None, 0]})
    assert_allclose(fit.params["coef"], [*jaxml.fit(jaxml.logistic, X[:, 0], y).params["coef"], 0])


def test_wald_interval_stays_within_bounds():
    limits = jaxml.fit(jaxml.bernoulli, [1] * 9 + [0]).confint()["p"]
    assert_allclose(
        limits, special.expit(np.log(9) + np.array([-1, 1]) * 1.959964 / 0.9**0.5), 1e-6
    )


def test_trace_increases_monotonically_from_start_to_estimate():
    fit = jaxml.fit(jaxml.bernoulli, [1, 1, 0, 1, 0], init={"p": 0.01}, trace=True)
    assert len(fit.trace.loglik) == fit.n_steps + 1
    assert_allclose(fit.trace.params["p"][[0, -1]], [0.01, 0.6], rtol=1e-6)
    assert np.diff(fit.trace.loglik).min() > -1e-12


def test_compare_does_not_start_at_closed_form():
    result = jaxml.compare(jaxml.bernoulli, [1, 0])
    assert abs(result.start["p"] - 0.5) > 0.1
    assert abs(result.difference["p"]) < 1e-12
    assert "closed form" in str(result)


def test_l2_matches_ridge_regression_and_is_excluded_from_loglik(rng, binary):
    X = binary[0]
    y = rng.normal(size=120)
    fit = jaxml.fit(jaxml.linear, X, y, penalty=jaxml.l2(30), fixed={"sigma": 1})
    centred = X - X.mean(0)
    assert_allclose(
        fit.params["coef"], np.linalg.solve(centred.T @ centred + 30 * np.eye(2), centred.T @ y)
    )
    assert fit.loglik == pytest.approx(jaxml.linear.loglik(fit.params, X, y))
    assert np.isnan([fit.se["intercept"], fit.aic, fit.bic]).all()


def test_penalty_accepts_plain_function():
    fit = jaxml.fit(MEAN_MODEL, [1, 2, 3], penalty=lambda params: params["mu"] ** 2 / 2)
    assert fit.params["mu"] == pytest.approx(6 / 4)


def test_firth_solves_the_modified_score_equations(binary):
    X = binary[0]
    y = binary[0].sum(1) > 0
    design = np.c_[np.ones(120), X]
    coef = np.zeros(3)
    for _ in range(2000):
        p = special.expit(design @ coef)
        inverse = np.linalg.inv(design.T * (p * (1 - p)) @ design)
        leverage = p * (1 - p) * np.sum(design @ inverse * design, axis=1)
        coef += 0.5 * inverse @ design.T @ (y - p + leverage * (0.5 - p))
    fit = jaxml.fit(jaxml.logistic, X, y, penalty=jaxml.firth())
    assert_allclose([fit.params["intercept"], *fit.params["coef"]], coef, rtol=1e-8)
    assert_allclose(fit.cov, inverse, rtol=1e-6)
    with pytest.raises(ValueError, match="default links"):
        jaxml.fit(jaxml.probit, X, y, penalty=jaxml.firth())


def test_pickle_and_joblib_round_trip(binary, tmp_path):
    X, y = binary
    fit = jaxml.fit(jaxml.logistic, X, np.where(y, "yes", "no"))
    joblib.dump(fit, tmp_path / "fit")
    for restored in (pickle.loads(pickle.dumps(fit)), joblib.load(tmp_path / "fit")):
        assert str(restored) == str(fit)
        assert_allclose(restored.predict(X), fit.predict(X))
        assert_allclose(restored.robust().cov, fit.robust().cov)


def test_pickle_round_trip_with_module_level_model():
    assert pickle.loads(pickle.dumps(jaxml.fit(MEAN_MODEL, [1, 2, 6]))).params[
        "mu"
    ] == pytest.approx(3)


def test_table_and_json_export(binary):
    fit = jaxml.fit(jaxml.logistic, *binary)
    assert_allclose(fit.table().set_index("parameter").se["coef[1]"], fit.se["coef"][1])
    stored = json.loads(json.dumps(fit.to_dict()))
    assert (stored["status"], stored["params"]["coef"]) == ("CONVERGED", list(fit.params["coef"]))


def test_fit_under_jit_raises_and_suggests_solve():
    with pytest.raises(ValueError, match="use solve"):
        jax.jit(lambda y: jaxml.fit(jaxml.gaussian, y).loglik)(np.arange(3.0))


def test_numpy_integer_seed_equals_python_integer_seed():
    params = {"mu": 0.0, "sigma": 1.0}
    actual = jaxml.gaussian.sample(np.int64(3), params, 4)
    assert_allclose(actual, jaxml.gaussian.sample(3, params, 4))


def test_simulate_rejects_unknown_keyword():
    with pytest.raises(TypeError, match="sed"):
        jaxml.fit(jaxml.gaussian, [1, 2, 4]).simulate(sed=1)


def test_changing_a_returned_array_leaves_the_fit_unchanged():
    fits = jaxml.fit_batch(jaxml.poisson, [[1, 2], [3, 5]])
    expected = fits.aic
    fits.loglik[:] = 0
    assert_allclose(fits.aic, expected)
