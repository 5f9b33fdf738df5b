"""The search for profile limits, on profiles with a closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxml.inference.profile_search import ProfilePoints, find_upper_limits


class ClosedFormProfile:
    max_refit_count = 150
    step_cap_growth = 2

    def __init__(self, compute_loss, compute_derivative):
        self.compute_loss = compute_loss
        self.compute_derivative = compute_derivative
        self.start_value = np.zeros(1)

    def find_points(self, limit_indices, target_values):
        loss = self.compute_loss(target_values)
        self.start_value = np.where(loss < 2, target_values, self.start_value)
        derivative = self.compute_derivative(target_values)
        return ProfilePoints(target_values, loss, derivative, self.start_value)


@pytest.mark.parametrize("first_step", [0.01, 1.3, 50])
@pytest.mark.parametrize(
    ("compute_loss", "compute_derivative", "expected_limit"),
    [
        pytest.param(lambda x: x**4 / 8, lambda x: x**3 / 2, 2, id="smooth"),
        pytest.param(lambda x: np.maximum(x - 5, 0), lambda x: 1.0 * (x > 5), 7, id="flat_start"),
        pytest.param(lambda x: np.where(x < 3, 0, 9), np.zeros_like, 3, id="jump"),
        pytest.param(lambda x: np.where(x < 3, 0, np.inf), np.zeros_like, 3, id="support_boundary"),
        pytest.param(lambda x: -np.expm1(-x), lambda x: np.exp(-x), np.inf, id="bounded_loss"),
        pytest.param(lambda x: np.log1p(x) / 10, lambda x: 0.1 / (1 + x), np.expm1(20), id="log"),
        pytest.param(lambda x: -x, lambda x: -np.ones_like(x), np.nan, id="lower_loss"),
        pytest.param(lambda x: np.nan * x, np.zeros_like, np.nan, id="failed_refit"),
    ],
)
def test_limit_matches_closed_form(compute_loss, compute_derivative, expected_limit, first_step):
    limits = find_upper_limits(
        ClosedFormProfile(compute_loss, compute_derivative),
        2.0,
        estimate=np.zeros(1),
        first_step=np.full(1, first_step, float),
        min_flat_distance=np.full(1, 1e3),
        value_tolerance=np.full(1, 1e-9),
    )
    assert_allclose(limits, expected_limit, rtol=1e-6)
