"""Blocks of columns, missing values, labels, lazy arrays and priors for each member."""

import pickle
import socket
import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml import Status
from jaxml.estimation import blocks
from jaxml.runtime.config import ExecutionMode

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

WORKER_SCRIPT = """
import sys, jax, numpy as np
address, process, directory = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address, initialization_timeout=120
)
import jaxml

class RecordingArray:
    values = np.load(f"{directory}/y.npy")
    shape, dtype = values.shape, values.dtype
    read_mask = np.zeros(len(values), bool)

    def __getitem__(self, key):
        self.read_mask[key] = True
        return self.values[key]

fits = jaxml.fit_batch(jaxml.poisson, RecordingArray(), devices=jax.devices())
np.save(f"{directory}/{process}.npy", [fits.params["rate"], fits.status, RecordingArray.read_mask])
"""


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BLOCK_MEMBER_COUNT", 7)


@pytest.fixture
def scan(rng):
    """Shared covariates, masked genotypes and a shared outcome. Variant 1 is separated."""
    covariates = rng.normal(size=(120, 1))
    y = 1.0 * (rng.logistic(size=120) < covariates[:, 0])
    values = rng.binomial(2, 0.3, (20, 120)).astype(np.int8)
    values[1] = y * (np.arange(120) < 30)
    mask = rng.random(values.shape) < 0.05
    mask[2] = True
    return covariates, np.ma.masked_array(values, mask), y


def fit_scan(covariates, genotypes, y, **options):
    options = {"in_axes": ((None, 0), None), "missing": "drop"} | options
    return jaxml.fit_batch(jaxml.logistic, (covariates, genotypes), y, **options)


@pytest.mark.parametrize("mode", [ExecutionMode.HOST, ExecutionMode.COMPILED])
def test_blocks_with_missing_rows_match_single_fits(scan, small_blocks, configure, mode):
    configure(mode=mode)
    covariates, genotypes, y = scan
    covariates[5] = y[6] = np.nan
    original = genotypes.copy()
    fits = fit_scan(*scan)
    robust = fits.robust()
    assert_array_equal(fits.status[1:3], [Status.SEPARATED, Status.INVALID_DATA])
    for index in (0, 1, 8, 19):
        rows = ~genotypes.mask[index] & ~np.isin(np.arange(120), [5, 6])
        expected = jaxml.fit(
            jaxml.logistic, np.c_[covariates, genotypes.data[index]][rows], y[rows]
        )
        assert fits.nobs[index] == rows.sum()
        assert_allclose(fits.params["coef"][index], expected.params["coef"], rtol=1e-7)
        assert_allclose(robust.se["coef"][index], expected.robust().se["coef"], rtol=1e-5)
    profile = fits.member(19).confint(method="profile")["coef"]
    assert_allclose(profile, expected.confint(method="profile")["coef"], rtol=1e-5)
    assert_array_equal(genotypes.data, original.data)
    assert np.isnan(y[6])
    assert_array_equal(pickle.loads(pickle.dumps(fits)).member(0).loglik, fits.loglik[0])


def test_missing_value_invalidates_its_member_by_default(scan):
    covariates, genotypes, y = scan
    genotypes.mask[0] = False
    fits = fit_scan(covariates, genotypes, y, missing="raise")
    assert_array_equal(fits.status == Status.INVALID_DATA, genotypes.mask.any(1))


def test_sampling_weights_count_only_complete_rows(scan, rng):
    covariates, genotypes, y = scan
    weights = rng.uniform(1, 3, 120)
    options = {"penalty": jaxml.firth()}
    fits = fit_scan(covariates, genotypes[:2], y, sampling_weights=weights, **options)
    rows = ~genotypes.mask[0]
    X = np.c_[covariates, genotypes.data[0]][rows]
    expected = jaxml.fit(jaxml.logistic, X, y[rows], sampling_weights=weights[rows], **options)
    assert fits.nobs[0] == rows.sum()
    assert_allclose(fits.params["coef"][0], expected.params["coef"], rtol=1e-6)
    assert_allclose(fits.se["coef"][0], expected.se["coef"], rtol=1e-5)


def test_frames_as_blocks_give_names_and_labels(scan):
    covariates, genotypes, y = scan
    frame = pd.DataFrame(covariates, columns=["age"])
    variants = pd.DataFrame(genotypes.data[:3], index=["rs3", "rs1", "rs2"])
    fits = fit_scan(frame, variants, y)
    assert fits.labels == ["intercept", "coef[age]", "coef[1]"]
    assert list(fits.groups) == ["rs3", "rs1", "rs2"]
    with pytest.raises(ValueError, match="different orders"):
        fit_scan(frame[::-1], variants, y)


def test_masked_integers_still_index_parameters(rng):
    codes = np.ma.masked_array(np.tile([0, 1, 1, 0], (3, 1)), np.eye(3, 4, dtype=bool))
    y = rng.normal(size=(3, 4))
    model = jaxml.Model(lambda p, code, y: -((y - p["mu"][code]) ** 2), {"mu": np.zeros(2)})
    fits = jaxml.fit_batch(model, codes, y, missing="drop")
    expected = [np.ma.masked_array(y, (codes != code).filled(True)).mean(1) for code in (0, 1)]
    assert_allclose(fits.params["mu"].T, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"in_axes": ((0, 0), None)}, "see in_axes"),
        ({"in_axes": ((None, 0), 0)}, "in_axes must be None"),
        ({"in_axes": ((None, 0, 0), None)}, "tuple of as many blocks"),
        ({"in_axes": ((None, 0), (None,))}, "only for a Model's design"),
        ({"missing": "skip"}, "missing must be"),
        ({"member_labels": ["a"]}, "one label for each of 20"),
        ({"weights": np.ones(7)}, r"weights must have shape \(120,\)"),
        ({"prior": lambda p, value: 0.0, "prior_args": (np.ones(3),)}, "leading axis of 20"),
        ({"prior_args": (np.ones(20),)}, "prior=, which is not given"),
    ],
)
def test_invalid_argument_is_named(scan, changes, message):
    with pytest.raises(ValueError, match=message):
        fit_scan(*scan, **changes)


def test_member_labels_align_values(rng):
    y = rng.normal(size=(3, 5))
    means = pd.Series([1.0, 2.0, 3.0], index=["c", "b", "a"])
    fits = jaxml.fit_batch(jaxml.gaussian, y, member_labels=list("abc"), fixed={"mu": means})
    assert fits.member("a").params["mu"] == 3
    assert jaxml.fit_batch(jaxml.gaussian, pd.DataFrame(y)).groups is None


def test_lazy_labels_and_weights_match_arrays_in_memory(rng, small_blocks):
    labels = rng.choice(["x", "y"], (20, 12))
    labels[-1, 0] = "z"
    weights = rng.integers(0, 3, labels.shape)
    expected = jaxml.fit_batch(jaxml.categorical, labels, weights=weights)
    codes = np.unique(labels, return_inverse=True)[1] * 2
    fits = jaxml.fit_batch(jaxml.categorical, zarr.array(codes), weights=zarr.array(weights))
    assert_array_equal(fits.classes, [0, 2, 4])
    assert_allclose(fits.params["probs"], expected.params["probs"], atol=1e-9)


def test_plain_function_reads_a_lazy_array(rng, small_blocks):
    y = rng.normal(size=(20, 6))

    def compute_loglik(params, scale, y):
        return -jnp.sum((y - scale * params["mu"]) ** 2)

    fits = jaxml.fit_batch(compute_loglik, 2.0, zarr.array(y), in_axes=(None, 0), init={"mu": 0.0})
    assert_allclose(fits.params["mu"], y.mean(1) / 2)


def test_peak_memory_does_not_grow_with_a_memmap(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENT_COUNT", 20 * 10_000)
    y = np.memmap(tmp_path / "y", np.float32, "w+", shape=(400, 10_000))
    y[:] = rng.normal(size=y.shape)
    y[:, 0] = np.nan

    def measure_peak_bytes(values):
        tracemalloc.start()
        fits = jaxml.fit_batch(jaxml.gaussian, values, missing="drop")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_allclose(fits.params["mu"], values[:, 1:].mean(1, float), atol=1e-8)
        return peak_bytes

    measure_peak_bytes(y[:40])
    assert measure_peak_bytes(y) < 1.3 * measure_peak_bytes(y[:40])


def test_each_process_reads_only_its_own_members(rng, tmp_path):
    y = rng.poisson(3, (41, 10))
    y[30] = 0
    np.save(tmp_path / "y.npy", y)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, "-c", WORKER_SCRIPT, address]
    workers = [subprocess.Popen([*command, str(index), tmp_path]) for index in range(2)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for index in range(2):
        rates, statuses, read_mask = np.load(tmp_path / f"{index}.npy")
        assert_allclose(rates, y.mean(1))
        assert_array_equal(np.flatnonzero(statuses), [30])
        assert_array_equal(read_mask, np.arange(41) // 21 == index)


def compute_gaussian_prior(params, centre, scale):
    return -(((params["mu"] - centre) / scale) ** 2) / 2


@pytest.mark.parametrize("mode", [ExecutionMode.HOST, ExecutionMode.COMPILED])
@pytest.mark.parametrize("member_count", [1, 70])
def test_prior_arguments_give_each_posterior_mean(rng, configure, mode, member_count):
    configure(mode=mode)
    y = rng.normal(size=(member_count, 4))
    centres = rng.normal(0, 5, member_count)
    scales = rng.integers(1, 4, member_count)
    options = {"fixed": {"sigma": 1.0}, "prior": compute_gaussian_prior}
    fits = jaxml.fit_batch(jaxml.gaussian, y, prior_args=(centres, scales), **options)
    precisions = 4 + 1 / scales**2
    expected = (y.sum(1) + centres / scales**2) / precisions
    assert_allclose(fits.params["mu"], expected)
    assert_allclose(fits.se["mu"], precisions**-0.5)
    single = jaxml.fit(jaxml.gaussian, y[-1], prior_args=(centres[-1], scales[-1]), **options)
    assert single.params["mu"] == pytest.approx(expected[-1])
    limits = fits.member(member_count - 1).confint(method="profile")["mu"]
    assert_allclose(limits, single.confint()["mu"], rtol=1e-5)


def test_prior_arguments_follow_group_labels_and_other_optimisers(rng):
    groups = np.repeat(["b", "a", "c"], [3, 40_000, 5])
    y = rng.normal(size=len(groups))
    centres = pd.Series([9.0, 1.0, -4.0], index=["c", "a", "b"])
    options = {"fixed": {"sigma": 1.0}, "prior": compute_gaussian_prior}
    fits = jaxml.fit_groups(
        jaxml.gaussian, y, groups=groups, prior_args=(centres, [1] * 3), **options
    )
    by_group = pd.Series(y).groupby(groups)
    assert_allclose(fits.params["mu"], (by_group.sum() + centres) / (by_group.size() + 1))

    y = rng.normal(size=(16, 4))
    arguments = np.arange(16.0), np.ones(16)
    fits = jaxml.fit_batch(
        jaxml.gaussian, y, prior_args=arguments, optimizer=optax.sgd(0.5), **options
    )
    assert_allclose(fits.params["mu"], (y.sum(1) + np.arange(16)) / 5, atol=1e-5)
