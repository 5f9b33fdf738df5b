import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxml
from jaxml.runtime import disk_cache

Y = np.random.default_rng(0).normal(1, 2, 100)
OPTIMIZERS = {"SGD": optax.sgd(0.01), "Newton": None}


def compare_gaussian(**options):
    options = {"optimizers": OPTIMIZERS, "max_steps": 50} | options
    return jaxml.compare_optimizers(jaxml.gaussian, Y, **options)


def run_optax_loop(optimizer, step_count):
    """Return `mu` and `sigma` after `step_count` steps from 0 and 1."""

    def compute_loss(position):
        return -jax.scipy.stats.norm.logpdf(Y, position[0], jnp.exp(position[1])).mean()

    position = jnp.zeros(2)
    state = optimizer.init(position)
    compute_gradient = jax.jit(jax.grad(compute_loss))
    for _ in range(step_count):
        updates, state = optimizer.update(compute_gradient(position), state)
        position = optax.apply_updates(position, updates)
    return float(position[0]), float(np.exp(position[1]))


def test_table_matches_optax_loop_and_closed_form():
    comparison = compare_gaussian()
    table = comparison.table()
    mu, sigma = run_optax_loop(OPTIMIZERS["SGD"], 50)
    max_loglik = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
    assert list(table) == ["status", "n_steps", "seconds", "loglik_gap", "max_difference"]
    assert table.status.to_dict() == {"SGD": "NOT_CONVERGED", "Newton": "CONVERGED"}
    assert table.n_steps["SGD"] == 50
    expected_gap = max_loglik - stats.norm.logpdf(Y, mu, sigma).sum()
    assert_allclose(table.loglik_gap, [expected_gap, 0], atol=1e-9)
    expected_difference = max(abs(mu - Y.mean()), abs(sigma - Y.std()))
    assert_allclose(table.max_difference, [expected_difference, 0], atol=1e-9)
    title, _, sgd_row, _ = str(comparison).splitlines()
    assert title == "gaussian; reference: closed form"
    assert sgd_row.split()[:3] == ["SGD", "NOT_CONVERGED", "50"]
    assert sgd_row.split()[-1] == f"{expected_difference:.3g}"


def test_partial_init_is_completed_for_newton_too_and_not_modified():
    init = {"mu": -1.0}
    comparison = compare_gaussian(init=init)
    assert init == {"mu": -1.0}
    assert comparison.start == {"mu": -1, "sigma": 1}
    for fit in comparison.fits.values():
        assert_allclose(fit.trace.loglik[0], stats.norm.logpdf(Y, -1, 1).sum())


def test_start_at_closed_form_is_moved_as_in_compare():
    comparison = jaxml.compare_optimizers(jaxml.bernoulli, [1, 0], optimizers={"Newton": None})
    assert comparison.start == jaxml.compare(jaxml.bernoulli, [1, 0]).start
    assert_allclose(comparison.fits["Newton"].trace.params["p"][0], special.expit(0.5))


@pytest.mark.parametrize("coef", [[None, 0.5], pd.Series({"b": 0.5, "a": 0.0})])
def test_init_with_none_entries_or_labels(binary, coef):
    X, y = binary
    frame = pd.DataFrame(X, columns=["a", "b"])
    comparison = jaxml.compare_optimizers(
        jaxml.logistic, frame, y, optimizers={"Newton": None}, init={"coef": coef}
    )
    assert comparison.fits["Newton"].trace.params["coef"][0].tolist() == [0, 0.5]


@pytest.mark.parametrize("argument", ["weights", "sampling_weights"])
def test_closed_form_is_weighted(argument):
    weights = np.arange(100) % 3 + 1
    comparison = compare_gaussian(**{argument: weights})
    assert_allclose(comparison.reference.params["sigma"], Y.repeat(weights).std())
    assert_allclose(comparison.table().loc["Newton", "loglik_gap":].tolist(), 0, atol=1e-8)


def test_prior_and_fixed_use_newton_maximum_of_penalised_likelihood():
    comparison = compare_gaussian(fixed={"sigma": 2}, prior=lambda params: -(params["mu"] ** 2) / 2)
    expected_mu = Y.sum() / 104
    distance = abs(comparison.fits["SGD"].point["mu"] - expected_mu)
    assert comparison.reference.name == "Newton's maximum"
    assert_allclose(comparison.table().max_difference, [distance, 0], atol=1e-9)
    assert_allclose(comparison.table().loglik_gap, [26 * distance**2 / 2, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("options", "expected_mu"),
    [
        ({"fixed": {"mu": 3.0}}, 3),
        ({"fixed": {"sigma": 2}, "penalty": lambda params: params["mu"] ** 2 / 2}, Y.sum() / 104),
        ({"init": {"mu": jaxml.positive(3.0)}}, Y.mean()),
    ],
)
def test_options_that_change_maximum_disable_closed_form(options, expected_mu):
    reference = compare_gaussian(optimizers={"Newton": None}, **options).reference
    assert reference.name == "Newton's maximum"
    assert_allclose(reference.params["mu"], expected_mu)


def test_reference_ignores_step_limit_and_newton_ignores_batch_size(binary):
    X, y = binary
    design = np.column_stack([np.ones(len(y)), X])
    expected = optimize.root(lambda b: design.T @ (y - special.expit(design @ b)), np.zeros(3)).x
    comparison = jaxml.compare_optimizers(
        jaxml.logistic, X, y, optimizers=OPTIMIZERS, max_steps=1, batch_size=8
    )
    assert comparison.table().n_steps.tolist() == [1, 1]
    assert_allclose(np.hstack(list(comparison.reference.params.values())), expected, rtol=1e-6)


def test_separation_has_gap_from_supremum_but_no_difference(binary):
    X, _ = binary
    comparison = jaxml.compare_optimizers(
        jaxml.logistic, X, X[:, 0] > 0, optimizers=OPTIMIZERS, max_steps=100
    )
    table = comparison.table()
    assert_allclose(table.loglik_gap, [-comparison.fits["SGD"].loglik, 0], atol=1e-6)
    assert table.max_difference.isna().all()
    assert "reference fit is SEPARATED" in str(comparison)


def test_closed_form_on_boundary():
    comparison = jaxml.compare_optimizers(
        jaxml.bernoulli, [1, 1, 1], optimizers=OPTIMIZERS, max_steps=100
    )
    p = comparison.fits["SGD"].point["p"]
    assert_allclose(comparison.table().loc["SGD", "loglik_gap":].tolist(), [-3 * np.log(p), 1 - p])


def test_unbounded_likelihood_has_no_reference():
    comparison = jaxml.compare_optimizers(
        lambda params, y: params["a"] * y.sum(),
        np.ones(5),
        init={"a": 0.0},
        optimizers=OPTIMIZERS,
        max_steps=20,
    )
    assert comparison.table()[["loglik_gap", "max_difference"]].isna().all(axis=None)
    assert "The reference fit is" in str(comparison)


def test_collinear_design_falls_back_to_newton():
    x = np.linspace(-1, 1, 100)
    comparison = jaxml.compare_optimizers(
        jaxml.linear, np.column_stack([x, x]), Y, optimizers={"Newton": None}
    )
    residuals = Y - np.polyval(np.polyfit(x, Y, 1), x)
    expected = stats.norm.logpdf(residuals, scale=residuals.std()).sum()
    assert_allclose(comparison.reference.loglik, expected)
    assert comparison.table().max_difference.isna().all()


def test_diverged_optimiser_is_row_without_warning():
    comparison = compare_gaussian(
        optimizers={"fast": optax.sgd(1e3)}, fixed={"sigma": 1}, max_steps=500
    )
    row = comparison.table().loc["fast"]
    assert row.status == "NOT_CONVERGED" and row.n_steps < 500
    assert_allclose(row.loglik_gap, 50 * row.max_difference**2)
    assert "fast diverged" in str(comparison)


def compute_nested_log_prob(params, y):
    return jax.scipy.stats.norm.logpdf(y, params["location"]["mu"], params["scale"][0])


@pytest.mark.parametrize("is_model", [True, False])
def test_user_model_and_function_with_pytree(is_model):
    declarations = {"location": {"mu": 0.0}, "scale": [jaxml.positive(1.0)]}
    model = (
        jaxml.Model(compute_nested_log_prob, declarations) if is_model else compute_nested_log_prob
    )
    comparison = jaxml.compare_optimizers(
        model, Y, optimizers=OPTIMIZERS, init=None if is_model else declarations, max_steps=50
    )
    mu, sigma = run_optax_loop(OPTIMIZERS["SGD"], 50)
    assert comparison.start == {"location": {"mu": 0}, "scale": [1]}
    assert_allclose(comparison.reference.params["scale"][0], Y.std())
    expected_difference = max(abs(mu - Y.mean()), abs(sigma - Y.std()))
    assert_allclose(comparison.table().max_difference, [expected_difference, 0], atol=1e-8)


def test_seconds_exclude_compilation_and_each_optimiser_runs_once(monkeypatch, compilations):
    """On a mock clock a callback takes 1 s, and each compilation or cache lookup takes 1,000 s."""
    durations = []
    callback_steps = []
    compilation_counts = []
    load_or_compile = disk_cache.load_or_compile

    def record_callback(step, *_):
        compilation_counts.append(len(compilations))
        callback_steps.append(step)
        durations.append(1)

    def record_compilation_start(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            durations.append(1000)

    def record_lookup(*arguments):
        durations.append(1000)
        return load_or_compile(*arguments)

    monkeypatch.setattr(time, "time", lambda: float(sum(durations)))
    monkeypatch.setattr(disk_cache, "load_or_compile", record_lookup)
    model = jaxml.Model(lambda params, y: -jnp.cosh(y - params["mu"]) * 1.0625, {"mu": 0.0})
    optimizers = {"SGD": optax.sgd(0.001), "RMSProp": optax.rmsprop(0.001)}
    jax.monitoring.register_scalar_listener(record_compilation_start)
    try:
        comparison = jaxml.compare_optimizers(
            model, Y, optimizers=optimizers, max_steps=5, callback=record_callback
        )
    finally:
        jax.monitoring.unregister_scalar_listener(record_compilation_start)
    assert callback_steps == [4, 5, 4, 5]
    assert compilation_counts[2] > compilation_counts[1]
    assert comparison.table().seconds.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": {}}, "non-empty dict"),
        ({"optimizers": [None]}, "non-empty dict"),
        ({"optimizers": {"Adam": optax.adam}}, r"optimizers\['Adam'\] must be"),
        ({"optimizer": optax.sgd(0.1)}, "add it to optimizers="),
        ({"starts": 3}, "one start"),
        ({"trace": False}, "always records"),
        ({"init": {"mean": 0.0}}, "init names 'mean'"),
        ({"init": {"mu": np.nan}}, "mu must be"),
        ({"weights": -np.ones(100)}, "weights"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        compare_gaussian(**options)
