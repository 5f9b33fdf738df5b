"""Standard errors when the solver forms no Hessian, tested on small fits with lowered limits."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxml
from jaxml.inference import large_covariance
from jaxml.plot import inspection


@pytest.fixture(autouse=True)
def hessian_free_solver(monkeypatch):
    monkeypatch.setattr("jaxml.problems.builders.MAX_DENSE_PARAMETER_COUNT", 1)


@pytest.fixture
def low_hessian_limit(monkeypatch):
    monkeypatch.setattr(large_covariance, "MAX_HESSIAN_PARAMETER_COUNT", 1)


def fit_reference(X, y):
    return sm.Logit(y, sm.add_constant(X)).fit(disp=0)


def test_standard_errors_are_computed_on_demand_and_not_for_summary(binary, monkeypatch):
    fit = jaxml.fit(jaxml.logistic, *binary)
    with monkeypatch.context() as patch:
        patch.delattr(large_covariance, "compute_large_covariance_factors")
        assert "ask for se" in str(fit) and "ask for se" in fit._repr_html_()
    assert_allclose(fit.table().se, fit_reference(*binary).bse, rtol=1e-6)
    assert "observed information" in str(fit) and "97.5%" in str(fit)
    assert_allclose(fit.cov, fit_reference(*binary).cov_params(), rtol=1e-6)


def test_inference_above_hessian_limit_raises_or_warns(binary, low_hessian_limit):
    fit = jaxml.fit(jaxml.logistic, *binary)
    for request in (lambda: fit.se, lambda: fit.cov, fit.confint, fit.robust):
        with pytest.raises(ValueError, match=r"confint\(names="):
            request()
    with pytest.warns(jaxml.FitWarning, match=r"confint\(names="):
        assert_allclose(fit.table().estimate, fit_reference(*binary).params, rtol=1e-6)
    serialised = json.loads(json.dumps(fit.to_dict(), allow_nan=False))
    assert serialised["se"] is None and "confint(names=" in serialised["errors"]
    assert "confint(names=" in str(fit)
    weighted_fit = jaxml.fit(jaxml.logistic, *binary, sampling_weights=np.ones(120))
    with pytest.raises(ValueError, match="sampling weights"):
        weighted_fit.confint(names="intercept")


def test_named_entries_have_intervals_for_each_member(binary, low_hessian_limit):
    X, y = binary
    responses = np.stack([y, y[::-1]])
    limits = jaxml.fit_batch(jaxml.logistic, X, responses, in_axes=(None, 0)).confint(
        0.9, names="coef[1]"
    )
    expected = [fit_reference(X, y).conf_int(0.1)[2] for y in responses]
    assert_allclose(np.transpose(limits["coef[1]"]), expected, rtol=1e-5)


def test_constrained_and_fixed_entries_have_intervals(low_hessian_limit):
    counts = np.array([10.0, 30.0, 60.0])

    def compute_loglik(params):
        rates = params["rate"]
        return counts @ jnp.log(params["p"] * rates) - rates.sum()

    init = {"p": jaxml.simplex([1 / 3] * 3), "rate": jaxml.positive([20.0] * 3)}
    fit = jaxml.fit(compute_loglik, init=init, fixed={"rate": [None, 5, None]})
    limits = fit.confint(names=["p", "rate"])
    z = stats.norm.ppf([[0.025], [0.975]])
    log_odds = special.logit(counts / 100) + z / np.sqrt(counts * (1 - counts / 100))
    assert_allclose(limits["p"], special.expit(log_odds), rtol=1e-5)
    rates = np.where([True, False, True], counts * np.exp(z / np.sqrt(counts)), 5)
    assert_allclose(limits["rate"], rates, rtol=1e-5)


def test_operations_without_standard_errors_form_no_hessian(binary, monkeypatch):
    X, y = binary
    monkeypatch.delattr(large_covariance, "compute_large_covariance_factors")
    null, fit = (jaxml.fit(jaxml.logistic, X[:, :column_count], y) for column_count in (1, 2))
    loglik_increase = fit_reference(X, y).llf - fit_reference(X[:, :1], y).llf
    assert jaxml.lr_test(null, fit).statistic == pytest.approx(2 * loglik_increase)
    logliks = inspection.evaluate_loglik_at_indices(fit, [0], [np.array([fit.params["intercept"]])])
    assert_allclose([fit._state.maximum_log_likelihood, *logliks], fit_reference(X, y).llf)
    assert_allclose(inspection.get_fitted_rows(fit, "a plot").columns[1], y)
