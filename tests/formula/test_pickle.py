"""A pickled formula fit stores only the columns and rows of the frame that it used."""

import copy
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml import fit_formula, linear

ROW_COUNT = 61
SECRET_NUMBER = 0.123456789
FORMULA = "y ~ x + I(x.abs()) + C(arm) + I(kind == 'p')"


@pytest.fixture
def frame(rng):
    """A frame with marker values in row 0 (dropped), the index and the unused columns."""
    row_numbers = np.arange(ROW_COUNT)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=ROW_COUNT),
            "y": rng.normal(size=ROW_COUNT) + 2 * (row_numbers % 6),
            "arm": rng.choice(["a", "b"], ROW_COUNT),
            "kind": rng.choice(["p", "q"], ROW_COUNT),
            "site": np.where(row_numbers < 31, "north", "south"),
            "ward": row_numbers % 6,
            "note": "secret note",
            "income": SECRET_NUMBER,
        }
    )
    frame.loc[0, ["y", "x"]] = np.nan, SECRET_NUMBER
    frame.loc[0, ["arm", "kind", "site"]] = "secret label"
    return frame.astype({"kind": "category"}).set_axis([f"secret {row}" for row in row_numbers])


def assert_has_no_secret(contents):
    assert b"secret" not in contents
    assert np.float64(SECRET_NUMBER).tobytes() not in contents


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_results_pickle_without_unused_data(frame, convert, tmp_path):
    fit = fit_formula(linear, FORMULA, convert(frame), missing="drop")
    grouped_fit = fit_formula(linear, FORMULA, convert(frame), missing="drop", by="site")
    results = [fit, fit.robust("ward"), fit.effects(), grouped_fit, grouped_fit.member("north")]
    assert_has_no_secret(pickle.dumps(results))
    joblib.dump(fit, tmp_path / "fit")
    assert_has_no_secret((tmp_path / "fit").read_bytes())


def test_bootstrap_pickles_without_unused_data(frame):
    assert_has_no_secret(
        pickle.dumps(fit_formula(linear, "y ~ x", frame, missing="drop").bootstrap(9))
    )


def test_mixed_fit_pickles_without_unused_data(frame):
    fit = fit_formula(linear, "y ~ x + (1 | ward)", frame, missing="drop")
    contents = pickle.dumps(fit)
    assert_has_no_secret(contents)
    assert_allclose(pickle.loads(contents).predict(frame[1:]), fit.predict())


def test_unpickled_fit_keeps_results_of_used_columns(frame):
    fit = fit_formula(linear, FORMULA, frame, missing="drop")
    restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(fit))))
    assert_allclose(restored.predict(frame[1:]), fit.predict())
    assert restored.effects().estimate == pytest.approx(fit.effects().estimate)
    assert restored.robust("arm").se == pytest.approx(fit.robust("arm").se)
    null_fit = fit_formula(linear, "y ~ x", frame, missing="drop")
    assert jaxml.lr_test(null_fit, restored).statistic == pytest.approx(
        2 * (fit.loglik - null_fit.loglik)
    )


def test_unpickled_fit_needs_cluster_labels(frame):
    fit = fit_formula(linear, "y ~ x", frame, missing="drop")
    restored = pickle.loads(pickle.dumps(fit))
    expected = fit.robust("ward").se
    assert copy.deepcopy(fit).robust("ward").se == pytest.approx(expected)
    for cluster in ("ward", ["ward", "site"]):
        with pytest.raises(ValueError, match=r"unpickled.* frame\['ward'\]"):
            restored.robust(cluster)
    for labels in (frame.ward, frame.ward[1:]):
        assert restored.robust(labels).se == pytest.approx(expected)
        with pytest.raises(ValueError, match="same index in different orders"):
            restored.robust(labels.sort_values())
