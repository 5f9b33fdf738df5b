"""The execution paths for many rows or many parameters give the same results as the default."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxml

ROW_COUNT = 150_001


@pytest.fixture(scope="module")
def large_data():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(ROW_COUNT, 4))
    return X, rng.logistic(size=ROW_COUNT) < X[:, 0]


def test_streaming_matches_statsmodels(large_data):
    X, y = large_data
    clusters = np.arange(ROW_COUNT) % 100
    fit = jaxml.fit(jaxml.logistic, X, y)
    reference_model = sm.Logit(y, sm.add_constant(X))
    reference = reference_model.fit(disp=0)
    assert_allclose(fit.params["coef"], reference.params[1:], rtol=1e-9)
    assert_allclose(fit.se["coef"], reference.bse[1:], rtol=1e-6)
    assert fit.loglik == pytest.approx(reference.llf, abs=1e-7)
    sandwich = sm.stats.sandwich_covariance.cov_cluster(reference, clusters, use_correction=False)
    assert_allclose(
        fit.robust(clusters).se["coef"] ** 2, np.diag(sandwich)[1:] * 100 / 99, rtol=1e-5
    )


def test_result_is_independent_of_memory_layout(large_data):
    X, y = large_data
    weights = np.arange(ROW_COUNT) % 3
    expected = jaxml.fit(jaxml.logistic, X.repeat(weights, 0), y.repeat(weights))
    misaligned = np.concatenate([[0], X.ravel()])[1:].reshape(X.shape)
    X = np.where(weights[:, None], X, np.nan)
    for design in (np.asfortranarray(X), misaligned, X.repeat(2, 1)[:, ::2]):
        fit = jaxml.fit(jaxml.logistic, design, y, weights=weights)
        assert fit.loglik == pytest.approx(expected.loglik, abs=1e-7)


def test_rows_outside_subsample_determine_status(large_data):
    X, y = (array.copy() for array in large_data)
    X[:, 3] = 0
    X[1:3, 3] = 1
    y[1:3] = True
    with pytest.warns(jaxml.FitWarning, match=r"coef\[3\] = inf"):
        jaxml.fit(jaxml.logistic, X, y)
    X[77_777, 2] = np.nan
    with pytest.raises(ValueError, match="row 77777, column 2"):
        jaxml.fit(jaxml.logistic, X, y)


def test_memmap_is_not_loaded_into_memory(tmp_path, large_data):
    mapped = np.memmap(tmp_path / "X", np.float32, "w+", shape=(30, ROW_COUNT, 4))
    mapped[:] = large_data[0]
    X = mapped.reshape(-1, 4)
    y = np.tile(large_data[1], 30)
    jaxml.fit(jaxml.logistic, X, y)
    tracemalloc.start()
    fit = jaxml.fit(jaxml.logistic, X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2
    reference = jaxml.fit(jaxml.logistic, X[:ROW_COUNT], y[:ROW_COUNT])
    assert_allclose(fit.params["coef"], reference.params["coef"], rtol=1e-8)


def test_many_classes_match_statsmodels(rng):
    X = rng.normal(size=(600, 2))
    y = (X[:, :1] * np.linspace(0, 1, 7) + rng.gumbel(size=(600, 7))).argmax(1)
    fit = jaxml.fit(jaxml.softmax, X, y)
    reference = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0)
    assert_allclose(
        [fit.params["coef"], fit.se["coef"]], [reference.params[1:], reference.bse[1:]], 1e-6
    )


def test_sparse_design_matches_dense(binary):
    X, y = binary
    X = X * (X > 0)
    sparse_fit, dense_fit = (
        jaxml.fit(jaxml.logistic, design, y) for design in (scipy.sparse.coo_matrix(X), X)
    )
    assert_allclose(sparse_fit.cov, dense_fit.cov, rtol=1e-6)
    assert_allclose(sparse_fit.predict(scipy.sparse.csc_array(X)), dense_fit.predict(X))


@pytest.mark.parametrize(("model", "class_count"), [(jaxml.logistic, 2), (jaxml.softmax, 4)])
def test_many_penalised_coefficients_match_scikit_learn(rng, model, class_count):
    X = scipy.sparse.csr_array(rng.poisson(0.01, (500, 3000)))
    y = np.array(list("abcd"))[rng.integers(class_count, size=500)]
    fit = jaxml.fit(model, X, y, penalty=jaxml.l2(0.5))
    expected = LogisticRegression(C=2, solver="newton-cg", tol=1e-12).fit(X, y).predict_proba(X)
    assert_allclose(fit.predict(X), expected if class_count > 2 else expected[:, 1], atol=1e-7)
    assert np.isnan([*fit.se["coef"].ravel(), fit.aic]).all()


def test_many_coefficients_with_null_direction_do_not_converge(rng):
    def compute_loglik(params, y, centring_weight):
        means = params["level"]
        return -((y - means + centring_weight * means.mean()) ** 2)

    y = rng.normal(size=2001)
    init = {"level": np.zeros(2001)}
    assert_allclose(jaxml.fit(compute_loglik, y, 0.0, init=init).params["level"], y, atol=1e-8)
    with pytest.warns(jaxml.FitWarning, match="not diagnosed"):
        jaxml.fit(compute_loglik, y, 1.0, init=init)


@pytest.mark.parametrize("sparse_format", ["csr_matrix", "csc_matrix", "lil_matrix", "coo_array"])
def test_matrix_free_fit_accepts_every_sparse_format(sparse_format, rng):
    X = rng.poisson(0.05, (100, 250))
    y = rng.integers(2, size=100)
    fit = jaxml.fit(jaxml.logistic, getattr(scipy.sparse, sparse_format)(X), y, penalty=jaxml.l2(1))
    residuals = y - 1 / (1 + np.exp(-fit.params["intercept"] - X @ fit.params["coef"]))
    assert_allclose(fit.params["coef"], X.T @ residuals, atol=1e-6)
