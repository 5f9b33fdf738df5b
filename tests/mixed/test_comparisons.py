"""The check that two REML fits have the same fixed effects."""

import numpy as np
import pytest
from scipy import sparse

import jaxml

MODEL = jaxml.varying(jaxml.linear, "intercept")


@pytest.fixture(scope="module")
def design(frame):
    return np.column_stack([frame.x, frame.x**2, frame.rater == 1])


def compare_reml_fits(frame, *designs):
    return jaxml.aic_table([jaxml.fit(MODEL, X, frame.y, frame.room, reml=True) for X in designs])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_reml_comparison_ignores_column_order_storage_and_float32_rounding(frame, design, convert):
    rounded = design[:, [2, 0, 1]].astype(np.float32).astype(float)
    assert len(compare_reml_fits(frame, design, convert(rounded))) == 2


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_reml_comparison_rejects_a_change_in_two_rows(frame, design, convert):
    # The change is orthogonal to sin(arange(n)), so a projection on that vector cannot detect it.
    changed = design.copy()
    changed[[1, 2], 0] += [np.sin(2), -np.sin(1)]
    with pytest.raises(ValueError, match="same fixed effects"):
        compare_reml_fits(frame, convert(design), convert(changed))


def test_reml_comparison_tolerance_is_relative_to_each_column(frame, design):
    scaled = design * [1e-6, 1e6, 1]
    with pytest.raises(ValueError, match="same fixed effects"):
        compare_reml_fits(frame, scaled, scaled * [1 + 1e-5, 1, 1])


@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
def test_reml_comparison_matches_each_column_once(frame, design):
    with pytest.raises(ValueError, match="same fixed effects"):
        compare_reml_fits(frame, design[:, [0, 0, 1]], design)
