"""Quantile regressions with enough rows for the reduced linear programme."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from jaxml.solvers.hinges import HingeSum, minimise_hinge_sum


@pytest.mark.parametrize("quantile", [0.5, 0.1])
@pytest.mark.parametrize("kind", ["gaussian", "cauchy", "rare_level", "ties"])
def test_minimum_matches_linear_programme(kind, quantile, rng):
    X = np.c_[np.ones(1501), rng.normal(size=(1501, 2))]
    y = X.sum(1) + (rng.standard_cauchy if kind == "cauchy" else rng.standard_normal)(len(X))
    if kind == "rare_level":
        X[:, 2] = np.arange(len(X)) < 3
        y[:3] = -50, 40, 90
    if kind == "ties":
        X = X.round()
        y = y.round()
    normals = np.linalg.qr(X)[0].T
    # The check loss of r = y - x @ normals is max(0, -r) + quantile * r.
    linear_coefficients = -quantile * normals.sum(1)
    x, multipliers = minimise_hinge_sum(HingeSum(linear_coefficients, normals, -y))

    dual = optimize.linprog(y, A_eq=normals, b_eq=-linear_coefficients, bounds=(0, 1))
    minimum = linear_coefficients @ x + np.maximum(x @ normals - y, 0).sum()
    assert minimum == pytest.approx(-dual.fun, rel=1e-10)
    assert_allclose(normals @ multipliers, -linear_coefficients, atol=1e-7)
    assert -y @ multipliers == pytest.approx(minimum, rel=1e-8)
