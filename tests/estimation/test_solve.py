import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml


def test_solve_under_jit_and_vmap_matches_fit(binary):
    X, y = binary
    responses = np.stack([y, X[:, 0] > 0, y + 1])
    params, status = jax.jit(jax.vmap(lambda y: jaxml.solve(jaxml.logistic, X, y)))(responses)
    assert_allclose(params["coef"][0], jaxml.fit(jaxml.logistic, X, y).params["coef"])
    assert_array_equal(
        status, [jaxml.Status[name] for name in ("CONVERGED", "NOT_CONVERGED", "INVALID_DATA")]
    )


def test_derivatives_in_the_data_match_the_closed_form(rng):
    y = rng.normal(size=6)

    def compute_variance(y):
        return jaxml.solve(jaxml.gaussian, y).params["sigma"] ** 2

    gradient, hessian = jax.jit(
        lambda y: (jax.grad(compute_variance)(y), jax.hessian(compute_variance)(y))
    )(y)
    assert_allclose(gradient, (y - y.mean()) / 3)
    assert_allclose(hessian, (np.eye(6) - 1 / 6) / 3)


def test_derivatives_in_a_penalty_and_a_fixed_value():
    def estimate_mean(strength, sigma):
        options = {"penalty": lambda p: strength * p["mu"] ** 2 / 2, "fixed": {"sigma": sigma}}
        return jaxml.solve(jaxml.gaussian, [1, 2, 3], **options).params["mu"]

    # mu = 6 / (3 + strength * sigma^2)
    assert jax.jit(jax.grad(estimate_mean, (0, 1)))(3.0, 1.0) == (
        pytest.approx(-1 / 6),
        pytest.approx(-1),
    )


def test_vmap_and_gradient_over_learning_rate_and_start(rng):
    """With sigma at 1, each step of SGD shrinks the distance to the mean by 1 - rate."""
    y = rng.normal(size=6)
    rates = np.array([0.1, 0.9, 3.0])
    starts = np.array([2.0, -1.0, 0.5])

    def solve_with_sgd(rate, mu):
        options = {"init": {"mu": mu}, "fixed": {"sigma": 1}, "max_steps": 12, "trace": True}
        return jaxml.solve(jaxml.gaussian, y, optimizer=optax.sgd(rate), **options)

    sweep = jax.jit(jax.vmap(solve_with_sgd))(rates, starts)
    distances = (starts - y.mean())[:, None] * (1 - rates[:, None]) ** np.arange(13)
    assert_allclose(sweep.trace.params["mu"], y.mean() + distances)
    assert_allclose(sweep.trace.grad_norm, abs(distances), atol=1e-14)
    assert_allclose(sweep.params["mu"], y.mean() + distances[:, -1])
    assert_array_equal(sweep.status == jaxml.Status.CONVERGED, [False, True, False])
    derivative = jax.jit(jax.grad(lambda rate: solve_with_sgd(rate, 2.0).params["mu"]))(0.1)
    assert derivative == pytest.approx(-12 * 0.9**11 * (2 - y.mean()))


def test_traced_strength_and_fixed_entry_with_zero_weights(rng):
    X = rng.normal(size=(9, 3))
    y = rng.normal(size=9)
    weights = np.arange(9.0)
    y[0] = np.nan

    def estimate_coef(strength, last_coef):
        fixed = {"coef": [None, None, last_coef], "intercept": 0, "sigma": 1}
        options = {"weights": weights, "penalty": jaxml.l2(strength), "fixed": fixed}
        return jaxml.solve(jaxml.linear, X, y, **options).params["coef"]

    actual, jacobian = jax.jit(
        lambda *arguments: (estimate_coef(*arguments), jax.jacobian(estimate_coef, 1)(*arguments))
    )(2.0, 0.5)
    weighted = X[1:, :2].T * weights[1:]
    ridge = np.linalg.solve(weighted @ X[1:, :2] + 2 * np.eye(2), weighted)
    assert_allclose(actual, [*ridge @ (y - 0.5 * X[:, 2])[1:], 0.5])
    assert_allclose(jacobian, [*-ridge @ X[1:, 2], 1])


def test_newton_trace_of_pytree_with_prior():
    model = jaxml.Model(lambda p, y: -((y - p["a"]["mu"]) ** 2) / 2, {"a": {"mu": 7.0}})
    solution = jaxml.solve(
        model, [1, 2, 3], prior=lambda p: -(p["a"]["mu"] ** 2) / 2, max_steps=20, trace=True
    )
    trajectory = np.asarray(solution.trace.params["a"]["mu"])
    assert trajectory.shape == (21,) and np.isnan(trajectory[-1])
    assert_allclose(
        [trajectory[0], trajectory[np.isfinite(trajectory)][-1], solution.params["a"]["mu"]],
        [7, 1.5, 1.5],
    )
    assert solution.trace.loglik[0] == pytest.approx(-(36 + 25 + 16 + 49) / 2)


def test_derivative_in_zero_weight_is_influence_of_its_row(rng):
    """Rows 0 and 1 have weight 0, and only row 0 is valid."""
    X = rng.normal(size=(8, 1))
    y = rng.normal(size=8)
    X[1] = np.nan
    weights = np.r_[0.0, 0.0, np.arange(1.0, 7.0)]

    def compute_slope(weights, y):
        return jaxml.solve(jaxml.linear, X, y, weights=weights).params["coef"][0]

    weight_gradient, response_gradient = jax.jit(jax.grad(compute_slope, (0, 1)))(weights, y)
    design = np.c_[np.ones(8), X]
    design[1] = 0
    leverages = np.linalg.solve((design.T * weights) @ design, design.T)
    residuals = y - design @ leverages @ (weights * y)
    assert_allclose(weight_gradient, leverages[1] * residuals, atol=1e-12)
    assert_allclose(response_gradient, leverages[1] * weights, atol=1e-12)


def log_prob_with_threshold(params, y):
    """For y = -5 the term is finite, but the discarded branch makes its gradient NaN."""
    return -((y - params["mu"]) ** 2) / 2 + jnp.where(y > 0, 0 * jnp.sqrt(y * params["mu"]), 0)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(1.0)], ids=["newton", "sgd"])
def test_zero_weight_row_with_nan_gradient_is_ignored(optimizer):
    model = jaxml.Model(log_prob_with_threshold, {"mu": 1.0})
    y = np.array([1.0, 3.0, 8.0, -5.0])

    def compute_mean(weights):
        return jaxml.solve(model, y, weights=weights, optimizer=optimizer, max_steps=5).params["mu"]

    mean, gradient = jax.jit(jax.value_and_grad(compute_mean))(np.array([1.0, 1.0, 0.0, 0.0]))
    assert_allclose([mean, *gradient], [2, -0.5, 0.5, 3, 0], atol=1e-12)


def test_derivative_in_zero_weight_of_plain_function():
    def compute_mean(weights):
        return jaxml.solve(
            lambda params, y: -((y - params["mu"]) ** 2) / 2,
            np.array([1.0, 3.0, 8.0]),
            weights=weights,
            init={"mu": 0.0},
        ).params["mu"]

    assert_allclose(jax.jit(jax.grad(compute_mean))(np.array([1.0, 1.0, 0.0])), [-0.5, 0.5, 3])
