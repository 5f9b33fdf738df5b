"""The decision table of `resolve_outputs`, for one member with two divergent coordinates."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxml.inference.function_limits import OutputLimits, resolve_outputs
from jaxml.inference.identification import MaximiserSet

NAN = np.nan
VALUE = 2.0


def resolve_output(gradient, second_gradient, limit, is_conclusive):
    """Return the estimate and whether it has a standard error. The null direction is (1, 1, 0)."""
    position = np.zeros((1, 3))
    null_basis = np.array([[[1.0], [1.0], [0.0]]])
    maximisers = MaximiserSet(
        position=position,
        null_basis=null_basis,
        second_position=position - 1,
        second_null_basis=null_basis,
        limit_positions=(position, position),
        boundary_path_mask=np.array([True]),
        tangents=null_basis,
        corner_mask=np.array([False]),
        initial_position=position,
    )
    estimates, no_se_mask = resolve_outputs(
        maximisers,
        values=np.array([[VALUE]]),
        gradient=np.array([[gradient]], float),
        irregular_mask=np.zeros((1, 3), bool),
        evaluate_gradient=lambda _: np.array([[second_gradient]], float),
        evaluate_limits=lambda *_: OutputLimits(np.array([[limit]]), np.array([[is_conclusive]])),
    )
    return estimates.item(), not no_se_mask.item()


CASES = {
    "determined": ([0, 0, 1], [0, 0, 1], 5.0, False, (VALUE, True)),
    "finite_limit": ([1, 0, 0], [1, 0, 0], 5.0, False, (5.0, False)),
    "infinite_limit": ([1, 0, 0], [1, 0, 0], np.inf, False, (np.inf, False)),
    "no_unique_limit": ([1, 0, 0], [1, 0, 0], NAN, False, (NAN, False)),
    "cancelling_coordinates": ([1, -1, 0], [2, -1, 0], NAN, True, (VALUE, True)),
    "underflow_at_estimate": ([0, 0, 0], [1, 0, 0], 5.0, False, (5.0, False)),
    "underflow_at_both_positions": ([0, 0, 1], [0, 0, 1], 5.0, True, (5.0, False)),
    "stationary_with_nan_limit": ([0, 0, 0], [0, 0, 0], NAN, False, (VALUE, False)),
    "stationary_with_conclusive_nan_limit": ([0, 0, 0], [0, 0, 0], NAN, True, (NAN, False)),
}


@pytest.mark.parametrize("case_name", CASES)
def test_estimate_and_standard_error_follow_gradient_and_limit(case_name):
    *arguments, expected = CASES[case_name]
    assert_array_equal(resolve_output(*arguments), expected)
