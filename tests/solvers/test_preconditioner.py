import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxml
from jaxml.solvers.preconditioner import Preconditioner


def test_offset_of_a_column_adds_few_iterations(rng, monkeypatch):
    """Without centring, such columns are nearly collinear with the intercept."""
    X = rng.poisson(0.05, (600, 250)).astype(float)
    y = (X[:, :3] + rng.gumbel(size=(600, 3))).argmax(1)
    residuals = []
    apply = Preconditioner.apply

    def record_call(self, residual):
        residuals.append(residual)
        return apply(self, residual)

    monkeypatch.setattr(Preconditioner, "apply", record_call)
    expected = LogisticRegression(alpha=1, solver="newton-cg", tol=1e-10).fit(X, y).predict_proba(X)
    iteration_counts = []
    for offset in 0, 20:
        residuals.clear()
        design = scipy.sparse.csr_array(X + offset * (np.arange(250) < 50))
        fit = jaxml.fit(jaxml.softmax, design, y, penalty=jaxml.l2(1))
        assert_allclose(fit.predict(design), expected, atol=1e-6)
        iteration_counts.append(len(residuals))
    assert 0 < iteration_counts[1] <= 1.5 * iteration_counts[0]


@pytest.mark.parametrize("magnitude", [1e5, 1e6, 1e7, 1e9])
def test_large_offset_does_not_change_ridge_coefficients(magnitude, rng):
    X = rng.poisson(0.1, (800, 250)).astype(float)
    y = rng.logistic(size=800) < X @ rng.normal(0, 0.3, 250)
    X[:, 0] = rng.normal(size=800) + y
    expected = LogisticRegression(alpha=1, solver="newton-cholesky", tol=1e-12).fit(X, y).coef_[0]
    X[:, 0] += magnitude
    fit = jaxml.fit(jaxml.logistic, scipy.sparse.csr_array(X), y, penalty=jaxml.l2(1))
    assert_allclose(fit.params["coef"], expected, atol=1e-5)


def test_rotation_into_nearly_collinear_columns_rotates_ridge_coefficients(rng):
    X = rng.poisson(0.1, (800, 250)).astype(float)
    y = rng.logistic(size=800) < X @ rng.normal(0, 0.3, 250)
    X[:, 0] = rng.normal(size=800) + y
    X[:, 1] = rng.normal(0, 1e6, 800)
    expected = LogisticRegression(alpha=1, solver="newton-cholesky", tol=1e-12).fit(X, y).coef_[0]
    rotation = np.array([[1, 1], [1, -1]]) / np.sqrt(2)
    X[:, :2] = X[:, :2] @ rotation
    expected[:2] = expected[:2] @ rotation
    fit = jaxml.fit(jaxml.logistic, scipy.sparse.csr_array(X), y, penalty=jaxml.l2(1))
    assert_allclose(fit.params["coef"], expected, atol=1e-5)
