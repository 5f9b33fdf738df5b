"""Parameters as any pytree."""

import dataclasses
import pickle
from decimal import Decimal
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml.parameters.pytrees import infer_parameter_structure

y = np.array([3.1, 4.9, 7.2, 8.8, 11.1, 12.9])
x = np.arange(6.0)
START = {"location": {"mu": 0.0}, "scale": [jaxml.positive(1.0)]}
TRUTH = {"location": {"mu": 7.0}, "scale": [2.0]}


def log_prob(params, y):
    return norm.logpdf(y, params["location"]["mu"], params["scale"][0])


nested_model = jaxml.Model(
    log_prob,
    START,
    mean=lambda params: params["location"]["mu"],
    sampler=lambda key, params: (
        params["location"]["mu"] + params["scale"][0] * jax.random.normal(key)
    ),
    log_sf=lambda params, y: norm.logsf(y, params["location"]["mu"], params["scale"][0]),
    start=lambda weights, y: {"location": {"mu": weights @ y / weights.sum()}},
    estimator=lambda weights, y: {"location": {"mu": y.mean()}, "scale": [y.std()]},
)


def assert_tree_close(actual, mu, sigma):
    assert jax.tree.structure(actual) == jax.tree.structure(TRUTH)
    assert_allclose(jax.tree.leaves(actual), [mu, sigma], rtol=1e-6)


@pytest.mark.parametrize(("model", "init"), [(nested_model, None), (log_prob, START)])
def test_results_have_the_declared_structure(model, init):
    fit = jaxml.fit(model, y, init=init)
    assert_tree_close(fit.params, y.mean(), y.std())
    assert_tree_close(fit.se, y.std() / 6**0.5, y.std() / 12**0.5)
    margin = stats.norm.ppf(0.975) * y.std() / 6**0.5
    assert_allclose(
        fit.confint()["location"]["mu"], y.mean() + np.array([-margin, margin]), rtol=1e-6
    )
    assert list(fit.confint(names="location.mu")) == ["location.mu"]
    assert fit.labels == ["location.mu", "scale[0]"]
    assert "location.mu" in str(fit)
    assert_allclose(
        fit.derive(lambda params: 2 * params["location"]["mu"]).se, 2 * y.std() / 6**0.5, rtol=1e-6
    )


@pytest.mark.parametrize(
    "fixed", [{"location": {"mu": 7}}, {"location.mu": 7}, {"location": {"mu": 7}, "scale": [None]}]
)
def test_subtree_can_be_fixed(fixed):
    assert_tree_close(
        jaxml.fit(nested_model, y, fixed=fixed).params, 7, np.sqrt(np.mean((y - 7) ** 2))
    )


def test_unknown_or_duplicate_leaf_name_is_rejected():
    with pytest.raises(ValueError, match=r"'location.nu', which is no parameter.*location.mu"):
        jaxml.fit(nested_model, y, init={"location": {"nu": 1.0}})
    with pytest.raises(ValueError, match=r"two parameters have the name 'a\.b'"):
        jaxml.Model(log_prob, {"a.b": 0.0, "a": {"b": 0.0}})


def test_penalty_receives_the_tree():
    fit = jaxml.fit(
        nested_model, y, fixed={"scale": [1]}, penalty=lambda params: params["location"]["mu"] ** 2
    )
    assert_tree_close(fit.params, y.sum() / 8, 1)


def test_model_methods_accept_the_tree():
    assert_allclose(nested_model.loglik(TRUTH, y), stats.norm.logpdf(y, 7, 2).sum())
    assert_allclose(nested_model.log_sf(TRUTH, 8.0), stats.norm.logsf(8, 7, 2))
    assert nested_model.predict(TRUTH) == 7
    assert abs(nested_model.sample(0, TRUTH, n=400).mean() - 7) < 0.4
    assert_tree_close(nested_model.closed_form(y), y.mean(), y.std())


def test_comparison_and_study_have_the_declared_structure():
    comparison = jaxml.compare(nested_model, y)
    assert_tree_close(comparison.gradient, y.mean(), y.std())
    assert abs(comparison.difference["scale"][0]) < 1e-6
    study = jaxml.study(nested_model, TRUTH, n=6, reps=20)
    assert_tree_close(study.truth, 7, 2)
    assert "scale[0]" in str(comparison)
    assert "scale[0]" in str(study)


def test_combinators_accept_nested_model():
    expected = jaxml.fit(jaxml.censored(jaxml.gaussian), y, y > 11).params
    assert_tree_close(
        jaxml.fit(jaxml.censored(nested_model), y, y > 11).params, expected["mu"], expected["sigma"]
    )
    regression_params = jaxml.fit(jaxml.regression(nested_model, on="location.mu"), x, y).params
    assert list(regression_params) == ["intercept", "coef", "scale[0]"]
    assert_allclose(
        [*regression_params["coef"], regression_params["intercept"]], np.polyfit(x, y, 1), rtol=1e-6
    )
    mixture_params = {"weights": [0.5, 0.5], "location.mu1": 7, "location.mu2": 7}
    mixture_params |= {"scale[0]1": 2, "scale[0]2": 2}
    assert_allclose(
        jaxml.mixture(nested_model, nested_model).loglik(mixture_params, y),
        nested_model.loglik(TRUTH, y),
    )


def test_nested_model_can_be_renamed_and_pickled():
    model = dataclasses.replace(jaxml.Model(log_prob, START), name="other")
    model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.loglik(TRUTH, y), stats.norm.logpdf(y, 7, 2).sum())


class LinearModule(eqx.Module):
    layer: eqx.nn.Linear
    sigma: jax.Array
    gain: float
    order: jax.Array


def test_module_leaves_other_than_float_arrays_are_constants():
    layer = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    module = LinearModule(layer, jaxml.positive(1.0), 2.0, jnp.arange(2))
    model = jaxml.Model(
        lambda module, x, y: norm.logpdf(y, module.gain * module.layer(x), module.sigma), module
    )
    fitted_module = jaxml.fit(model, x, y).params
    assert (fitted_module.gain, fitted_module.order.tolist()) == (2, [0, 1])
    assert_allclose(2 * fitted_module.layer(10.0), np.polyval(np.polyfit(x, y, 1), 10), rtol=1e-6)
    flat_values = model.structure.flatten_tree(fitted_module)
    assert list(flat_values) == ["layer.weight", "layer.bias", "sigma"]
    assert eqx.tree_equal(
        model.structure.build_array_tree(flat_values),
        eqx.filter(fitted_module, eqx.is_inexact_array),
    )


class ParameterPair(NamedTuple):
    mu: float
    steps: list


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        ({"b": [[1, 2], [3, 4]], "a": np.arange(2)}, ["b", "a"]),
        ({"w": [np.ones(2), np.ones(3)], "index": np.arange(2)}, ["w[0]", "w[1]"]),
        (ParameterPair(0, [1.0, 2.0]), ["mu", "steps"]),
        (np.zeros(3), ["params"]),
    ],
)
def test_parameter_leaves_are_inferred(tree, names):
    assert list(infer_parameter_structure(tree)[1]) == names


def test_parameters_may_be_one_array():
    fit = jaxml.fit(lambda coef, x, y: -((y - jnp.polyval(coef, x)) ** 2), x, y, init=[0, 0])
    assert_allclose(fit.params, np.polyfit(x, y, 1))


def test_plain_function_returns_terms_for_each_data_set():
    def compute_joint_terms(params, first, second):
        return norm.logpdf(first, params["mu"]), norm.logpdf(second, params["mu"])

    fit = jaxml.fit(compute_joint_terms, y[:2], y[2:], init={"mu": 0.0})
    assert_allclose([fit.params["mu"], fit.se["mu"], fit.nobs], [y.mean(), 6**-0.5, 6])
    fit_with_scalar_term = jaxml.fit(
        lambda params, first: (
            compute_joint_terms(params, first, first)[0],
            norm.logpdf(params["mu"]),
        ),
        y,
        init={"mu": 0.0},
    )
    assert_allclose(fit_with_scalar_term.params["mu"], y.sum() / 7)
    assert np.isnan(fit_with_scalar_term.nobs)
    with pytest.raises(ValueError, match=r"shapes are \[\(6, 6\), \(6,\)\]"):
        jaxml.fit(
            lambda params, first: compute_joint_terms(params, first - first[:, None], first),
            y,
            init={"mu": 0.0},
        )


def test_modified_builtin_model_is_not_builtin():
    changed = dataclasses.replace(jaxml.gaussian, name="mine")
    assert jaxml.censored(jaxml.linear).is_builtin
    assert not changed.is_builtin
    assert not jaxml.censored(changed).is_builtin
    assert not dataclasses.replace(jaxml.linear, name="mine").is_builtin


@pytest.mark.parametrize(
    "start",
    [
        0j,
        [0j, 1.0],
        np.zeros(2, complex),
        jnp.zeros(2, jnp.complex64),
        jaxml.positive(1 + 0j),
        LinearModule(None, jnp.ones(2, complex), 2.0, None),
    ],
)
def test_complex_start_is_rejected(start):
    message = r'z\S* is complex.*params\["real"\] \+ 1j \* params\["imag"\]'
    with pytest.raises(ValueError, match=message):
        jaxml.Model(log_prob, {"z": start, "mu": 0.0})
    with pytest.raises(ValueError, match=message):
        jaxml.fit(log_prob, y, init={"inner": {"z": start}, "mu": 0.0})


@pytest.mark.parametrize("argument", ["init", "fixed", "starts"])
def test_complex_option_is_rejected(argument):
    with pytest.raises(ValueError, match="mu is complex"):
        jaxml.fit(jaxml.gaussian, y, **{argument: {"mu": np.array([1 + 2j])}})


@pytest.mark.parametrize("start", [np.int64(3), Decimal(3), np.array(3, object)])
def test_nested_number_of_any_type_is_a_parameter(start):
    fit = jaxml.fit(log_prob, y, init=START | {"location": {"mu": start}})
    assert_tree_close(fit.params, y.mean(), y.std())


def test_fixed_cannot_change_a_constant():
    init = START | {"index": np.arange(2)}
    fit = jaxml.fit(log_prob, y, init=init, fixed={"index": np.arange(2)})
    assert_allclose(fit.params["location"]["mu"], y.mean())
    with pytest.raises(ValueError, match="fixed changes index, which is a constant"):
        jaxml.fit(log_prob, y, init=init, fixed={"index": np.array([1, 0])})
