import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxml
from jaxml.models.families.multivariate_gaussian import multivariate_gaussian as model
from jaxml.parameters.constraints import Covariance
from jaxml.parameters.linked_values import replace_unconstrained_value

TRUE_PARAMS = {"mean": np.array([1.0, -2]), "cov": np.array([[2, -0.9], [-0.9, 1]])}
Y = np.random.default_rng(0).multivariate_normal(**TRUE_PARAMS, size=12)


def test_density_matches_scipy():
    assert_allclose(
        model.loglik(TRUE_PARAMS, Y), stats.multivariate_normal.logpdf(Y, **TRUE_PARAMS).sum()
    )


def test_derivatives_match_mpmath(jax_derivatives, mpmath_derivatives, assert_derivatives_close):
    def compute_log_prob(unconstrained):
        return model.log_prob(
            replace_unconstrained_value(
                {"mean": unconstrained[:2]}, "cov", Covariance(), unconstrained[2:]
            ),
            Y[0],
        )

    def compute_reference(mean1, mean2, log_sd1, cholesky_entry, log_sd2):
        z = (Y[0, 0] - mean1) / mp.exp(log_sd1)
        conditional_density = mp.npdf(Y[0, 1], mean2 + cholesky_entry * z, mp.exp(log_sd2))
        return mp.log(mp.npdf(z) * conditional_density) - log_sd1

    points = [[0, 0, 0, 0, 0], [1, -1, 0.3, -0.8, -20]]
    for actual, point in zip(jax_derivatives(compute_log_prob, points), points, strict=True):
        assert_derivatives_close(actual, mpmath_derivatives(compute_reference, point), 1e-10)


def test_closed_form_is_the_weighted_mean_and_covariance():
    weights = np.arange(12) % 3
    actual = model.closed_form(Y, weights=weights)
    assert_allclose(actual["mean"], np.average(Y, 0, weights))
    assert_allclose(actual["cov"], np.cov(Y.T, fweights=weights, ddof=0))


@pytest.mark.parametrize("y", [np.ones((12, 2)), Y[:, [0, 0]] * [1, 3], Y])
def test_initial_covariance_is_well_conditioned(y):
    assert np.linalg.eigvalsh(jax.jit(model.start)(np.ones(12), y)["cov"]).min() > 0.01


def test_fit_to_samples_recovers_true_params():
    y = model.sample(0, TRUE_PARAMS, 3000)
    fit = jaxml.fit(model, y)
    assert fit.converged
    assert_allclose(fit.params["cov"], np.cov(y.T, ddof=0), rtol=1e-6)
    for name, value in TRUE_PARAMS.items():
        assert np.all(np.abs(fit.params[name] - value) < 4 * fit.se[name])


def test_wrong_column_count_raises():
    with pytest.raises(ValueError, match="y has 3 columns"):
        model.loglik(TRUE_PARAMS, np.ones((4, 3)))
