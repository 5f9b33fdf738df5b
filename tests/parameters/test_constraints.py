"""Constraint maps and the logistic function."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml.parameters.logistic import compute_log_sigmoid_pair


@pytest.mark.parametrize(
    "parameter",
    [
        jaxml.positive(np.array([1e-30, 2.0])),
        jaxml.unit(np.array([1e-30, 0.7])),
        jaxml.interval(np.array([-0.5, 2.9]), -1, 3),
        jaxml.interval(np.array([0.5 + 1e-9, 40.0]), 0.5, np.inf),
        jaxml.interval(np.array([-40.0, 2.9]), -np.inf, 3),
        jaxml.interval(np.ones((2, 4)), [0, -np.inf, 0.5, -np.inf], [2, 3, np.inf, np.inf]),
        jaxml.simplex(np.array([[0.2, 0.3, 0.5], [1e-20, 0.5, 0.5]])),
        jaxml.covariance(np.array([[4.0, 1, 0], [1, 2, -1], [0, -1, 3]])),
    ],
)
def test_constraint_round_trip(parameter):
    value, constraint = parameter
    assert_allclose(
        constraint.to_constrained(constraint.to_unconstrained(value)),
        value,
        rtol=1e-12,
        atol=1e-300,
    )


@pytest.mark.parametrize("logit", [0.0, 1e-9, -0.3, 0.9, 2.0, 40.0, -40.0, 600.0])
def test_log_sigmoid_is_accurate_to_second_order(logit):
    def compute_log_p(logit):
        return compute_log_sigmoid_pair(logit)[0]

    actual = compute_log_p(logit), jax.grad(compute_log_p)(logit), jax.hessian(compute_log_p)(logit)
    expected = -np.log1p(np.exp(-logit)), 1 / (1 + np.exp(logit)), -1 / (2 + 2 * np.cosh(logit))
    assert_allclose(actual, expected, rtol=2e-15)
