"""`starts=` with an axis of members."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml

# Every multiple of 2 pi is an equal maximum in `phase`, so the estimate identifies the start.
MODEL = jaxml.Model(
    lambda params, y: jnp.cos(params["phase"]) + jnp.log(params["rate"]) - params["rate"] * y,
    {"phase": 0.0, "rate": jaxml.positive(1.0)},
)
Y = np.arange(1.0, 25).reshape(3, 8)
PHASES = 2 * np.pi * np.array([[1, 5], [-2, 6], [3, 7]])


def test_each_member_uses_its_own_starts():
    fits = jaxml.fit_batch(MODEL, Y, starts={"phase": PHASES + 0.1, "rate": [1.0, 2.0]})
    assert_allclose(fits.params["phase"], PHASES[:, 0], atol=1e-7)
    assert_allclose(fits.params["rate"], 1 / Y.mean(1))


def test_starts_follow_groups_across_partitions():
    groups = np.repeat(["c", "a", "b"], [8, 40_000, 5])
    starts = pd.DataFrame(PHASES + 0.1, index=["b", "c", "a"])
    fits = jaxml.fit_groups(MODEL, np.ones(len(groups)), groups=groups, starts={"phase": starts})
    assert_allclose(fits.params["phase"], PHASES[[2, 0, 1], 0], atol=1e-7)


def test_batch_of_one_member():
    fits = jaxml.fit_batch(MODEL, Y[:1], starts={"phase": PHASES[:1] + 0.1})
    assert_allclose(fits.params["phase"], PHASES[:1, 0], atol=1e-7)


def test_start_out_of_range_invalidates_only_its_member():
    with pytest.warns(jaxml.FitWarning, match="For 1: starts=.* gives rate"):
        fits = jaxml.fit_batch(MODEL, Y, starts={"rate": [[1, 2], [1, -2], [1, 2]]})
    assert_array_equal(fits.status == jaxml.Status.INVALID_DATA, [False, True, False])
    assert_allclose(fits.params["rate"][::2], 1 / Y.mean(1)[::2])


def test_rank_decides_whether_starts_are_shared():
    shared = jaxml.fit_batch(MODEL, Y, starts={"phase": PHASES[:, 0]})
    assert_allclose(shared.params["phase"], PHASES[0, 0], atol=1e-7)
    separate = jaxml.fit_batch(MODEL, Y, starts={"phase": PHASES[:, :1]})
    assert_allclose(separate.params["phase"], PHASES[:, 0], atol=1e-7)


def test_shared_starts_beside_square_member_starts_need_explicit_axis():
    phases = PHASES[:, [0, 1, 1]]
    with pytest.raises(ValueError, match=r"rate the shape \(3,\), which is ambiguous"):
        jaxml.fit_batch(MODEL, Y, starts={"phase": phases, "rate": [1, 2, 3]})
    fits = jaxml.fit_batch(MODEL, Y, starts={"phase": phases, "rate": [[1, 2, 3]]})
    assert_allclose(fits.params["phase"], PHASES[:, 0], atol=1e-7)


def test_wrong_shapes_raise():
    with pytest.raises(ValueError, match=r"or \(3, 3\) with an axis of members"):
        jaxml.fit_batch(MODEL, Y, starts={"phase": PHASES.T})
    with pytest.raises(ValueError, match=r"it has \(1, 2\)"):
        jaxml.fit(MODEL, Y[0], starts={"phase": PHASES[:1]})


def test_formula_by_group_takes_member_starts(rng):
    frame = pd.DataFrame(rng.normal(size=(30, 3)), columns=["x", "z", "y"]).assign(g=[0, 1, 2] * 10)
    starts = {"z": [4.0], "x": [[1.0], [2.0], [3.0]]}
    with pytest.warns(jaxml.FitWarning):
        fits = jaxml.fit_formula(
            jaxml.gaussian, "y ~ x + z", frame, by="g", starts=starts, max_steps=0
        )
    assert_allclose([fits.params["x"], fits.params["z"]], [[1, 2, 3], [4, 4, 4]])
