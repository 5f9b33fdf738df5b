import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxml
from jaxml.inference import simulation

TRUTH = {"mu": 0, "sigma": 2}


def test_coverage_and_cramer_rao_bound_match_theory():
    study = jaxml.study(jaxml.gaussian, TRUTH, n=5, reps=4096)
    expected = 2 * stats.t.cdf(1.959964 * np.sqrt(4 / 5), 4) - 1
    assert abs(study.coverage["mu"] - expected) < 3 * study.monte_carlo_se["coverage"]["mu"]
    assert_allclose(list(study.cramer_rao.values()), [4 / 5, 4 / 10], rtol=1e-9)
    assert study.status_counts[jaxml.Status.CONVERGED] == 4096
    assert "Cramér-Rao" in str(study)


def test_replicates_depend_on_seed_but_not_on_chunk_size(monkeypatch):
    def simulate_estimates(seed):
        return jaxml.study(jaxml.gaussian, TRUTH, n=5, reps=4096, seed=seed).estimates["mu"]

    expected = simulate_estimates(1)
    assert not np.any(simulate_estimates(2) == expected)
    monkeypatch.setattr(simulation, "_MAX_CHUNK_SIZE", 1500)
    assert_allclose(simulate_estimates(1), expected, rtol=0, atol=1e-14)


def test_regression_study_uses_given_design_matrix(binary):
    X = binary[0]
    params = {"intercept": 0.0, "coef": [1.0, 0.0]}
    study = jaxml.study(jaxml.logistic, params, X, reps=256)
    design = np.c_[np.ones(120), X]
    p = special.expit(X[:, 0])
    bound = np.diag(np.linalg.inv(design.T * (p * (1 - p)) @ design))
    assert_allclose(study.cramer_rao["coef"], bound[1:], rtol=1e-9)
    assert_allclose(study.variance["coef"], bound[1:], rtol=0.4)
    with pytest.raises(ValueError, match=r"needs its \(X\)"):
        jaxml.study(jaxml.logistic, params, n=10)


def test_information_of_nonsmooth_density_uses_scores():
    sizes = jaxml.sample_size(jaxml.laplace, {"mu": 0, "scale": 3}, margin=0.5)
    assert_array_equal(sizes["mu"], np.ceil((1.959964 * 3 / 0.5) ** 2))


def test_bound_is_at_the_truth_when_fixed_value_differs():
    study = jaxml.study(jaxml.gaussian, TRUTH, n=5, reps=4096, fixed={"sigma": 0.5})
    assert_allclose(study.cramer_rao["mu"], 2**2 / 5)
    assert_allclose(study.bias["sigma"], 0.5 - 2)


@pytest.mark.parametrize("fixed", [None, {"sigma1": 1, "sigma2": 1}])
def test_mixture_components_are_matched_to_the_truth(fixed):
    model = jaxml.mixture(jaxml.gaussian, jaxml.gaussian)
    params = {"weights": [0.25, 0.75], "mu1": 12, "sigma1": 1, "mu2": 0, "sigma2": 1}
    study = jaxml.study(model, params, n=120, reps=32, fixed=fixed)
    # The components do not overlap, so they are separate samples of about 30 and 90 rows.
    assert abs(study.bias["mu1"]) < 4 * np.sqrt(1 / 30 / 32)
    assert abs(study.bias["weights"][0]) < 4 * np.sqrt(0.25 * 0.75 / 120 / 32)
    assert study.coverage["mu1"] > 0.8
