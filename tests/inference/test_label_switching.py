"""Relabelling mixture components preserves the likelihood, and recovers the reference's order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import gaussian, mixture, poisson
from jaxml.estimation import options
from jaxml.inference import constrained_scale, label_switching

THREE_POISSON_MIXTURE = mixture(poisson, poisson, poisson)
RATES = {"rate1": 1.0, "rate2": 5.0, "rate3": 20.0}
ROTATED_RATES = {"rate1": 5.0, "rate2": 20.0, "rate3": 1.0}


@pytest.mark.parametrize(
    ("model", "reference", "replicate"),
    [
        (
            THREE_POISSON_MIXTURE,
            {"weights": [0.2, 0.3, 0.5], **RATES},
            {"weights": [0.3, 0.5, 0.2], **ROTATED_RATES},
        ),
        (
            jaxml.regression(THREE_POISSON_MIXTURE, on="weights"),
            {"intercept": [1.0, 3.0], "coef": [[2.0, -1.0]], **RATES},
            {"intercept": [2.0, -1.0], "coef": [[-3.0, -2.0]], **ROTATED_RATES},
        ),
        (
            mixture(mixture(poisson, poisson), poisson),
            {"weights": [0.4, 0.6], "weights1": [0.1, 0.9], "rate1_1": 1, "rate2_1": 5, "rate2": 9},
            {"weights": [0.4, 0.6], "weights1": [0.9, 0.1], "rate1_1": 5, "rate2_1": 1, "rate2": 9},
        ),
    ],
)
def test_permuted_components_return_to_the_reference(model, reference, replicate):
    row_shapes = ((1,), ()) if model.predictors else ((),)
    plan = options.create_plan(model, row_shapes, 0, 1, {})
    layout = plan.spec.layout
    expected = layout.pack_position(reference)
    positions = layout.pack_position(replicate)[None] + 1e-9
    estimates = constrained_scale.compute_constrained_values(layout, positions)
    expected_values = constrained_scale.compute_constrained_values(layout, expected)
    relabelling = label_switching.match_components(
        plan.spec, plan.solver_options.fixed_mask, estimates, expected_values
    )
    assert_allclose(relabelling.apply_permutations(estimates)[0], expected_values, atol=1e-7)
    assert_allclose(
        relabelling.apply_permutations(positions, is_unconstrained=True)[0], expected, atol=1e-7
    )


def test_components_with_different_fixed_values_keep_their_labels():
    fixed = {"sigma1": 1.0, "sigma2": 2.0}
    plan = options.create_plan(mixture(gaussian, gaussian), ((),), 0, 1, {"fixed": fixed})
    estimates = np.array([[0.5, 0.5, 9.1, 1, 0.1, 2]])
    reference = np.array([0.5, 0.5, 0, 1, 9, 2])
    relabelling = label_switching.match_components(
        plan.spec, plan.solver_options.fixed_mask, estimates, reference
    )
    assert_allclose(relabelling.apply_permutations(estimates), estimates)


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_bootstrap_of_overlapping_mixture_keeps_the_order_of_its_means(rng):
    y = rng.normal(size=120) + np.repeat([0.8, -0.8], 60)
    fixed = {"weights": [0.5, 0.5], "sigma1": 1, "sigma2": 1}
    fit = jaxml.fit(mixture(gaussian, gaussian), y, init={"mu1": 1, "mu2": -1}, fixed=fixed)
    estimates = fit.bootstrap(32).estimates
    assert np.all(estimates["mu1"] >= estimates["mu2"])
