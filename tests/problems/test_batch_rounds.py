"""The compiled batch: its rounds, its programs, and when it is chosen."""

import gc
import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml.problems import batch_rounds
from jaxml.runtime import compilation
from jaxml.runtime.config import ExecutionMode

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")


@pytest.fixture
def rounds(monkeypatch):
    """The result of each round, before later rounds complete it."""
    results = []
    run_round = batch_rounds._run_round

    def record_round(*arguments):
        result, states = run_round(*arguments)
        results.append(jax.tree.map(np.copy, result))
        return result, states

    monkeypatch.setattr(batch_rounds, "_run_round", record_round)
    return results


def generate_batch(rng, member_count, row_count):
    X = rng.normal(size=(member_count, row_count, 2))
    y = rng.logistic(size=X.shape[:2]) < X[..., 0]
    y[::25] = X[::25, :, 0] > 0
    return X, y


def test_slow_members_continue_in_later_rounds_with_the_steps_of_the_host(rng, rounds, configure):
    data = generate_batch(rng, 300, 61)
    configure(mode=ExecutionMode.HOST)
    expected = jaxml.fit_batch(jaxml.logistic, *data)
    configure(mode=ExecutionMode.COMPILED)
    actual = jaxml.fit_batch(jaxml.logistic, *data)
    assert rounds[0].step_count.max() < 10 < 25 < actual.n_steps[::25].min()
    assert_array_equal(actual.status, expected.status)
    assert_array_equal(actual.n_steps[actual.converged], expected.n_steps[actual.converged])
    assert_allclose(actual.params["coef"], expected.params["coef"], rtol=1e-9)
    assert_allclose(actual.se["coef"], expected.se["coef"], rtol=1e-9)


@pytest.mark.parametrize("row_count", [3, 8, 257, 2049, 4097])
def test_any_row_count_and_zero_weights_give_the_weighted_least_squares(rng, configure, row_count):
    configure(mode=ExecutionMode.COMPILED)
    X = rng.normal(size=(row_count, 1))
    y = rng.normal(size=(130, row_count))
    weights = rng.uniform(1, 2, y.shape)
    weights[np.arange(row_count) >= rng.integers(3, row_count + 1, (130, 1))] = 0
    y[weights == 0] = np.nan
    fits = jaxml.fit_batch(jaxml.linear, X, y, in_axes=(None, 0), weights=weights)
    expected = [
        np.polyfit(X[:, 0], np.nan_to_num(values), 1, w=np.sqrt(row_weights))[0]
        for values, row_weights in zip(y, weights, strict=True)
    ]
    assert_allclose(fits.params["coef"][:, 0], expected, rtol=1e-7)


@pytest.mark.parametrize("member_count", [40, 4000])
def test_later_calls_of_a_batch_compile_nothing(rng, compilations, member_count):
    data = generate_batch(rng, member_count, 150)
    jaxml.fit_batch(jaxml.logistic, *data)
    compilations.clear()
    for _ in range(8):
        jaxml.fit_batch(jaxml.logistic, *data)
    assert not compilations


def test_path_of_a_batch_does_not_depend_on_earlier_fits(rng, rounds):
    small_batch = generate_batch(rng, 40, 50)
    jaxml.fit_batch(jaxml.logistic, *generate_batch(rng, 4000, 150))
    assert rounds
    rounds.clear()
    jaxml.fit_batch(jaxml.logistic, *small_batch)
    assert not rounds


def test_groups_of_all_sizes_share_one_loop(rng, configure, monkeypatch):
    configure(mode=ExecutionMode.COMPILED)
    groups = np.arange(120).repeat(np.resize([20, 400, 1500], 120))
    signatures = set()
    call_compiled = compilation.call_compiled

    def record_call(function, static, *arguments, **options):
        if function is batch_rounds.run_batched_loop:
            signatures.add((static, *(leaf.shape for leaf in jax.tree.leaves(arguments))))
        return call_compiled(function, static, *arguments, **options)

    monkeypatch.setattr(compilation, "call_compiled", record_call)
    y = rng.exponential(size=len(groups))
    fits = jaxml.fit_groups(jaxml.exponential, y, groups=groups)
    assert_allclose(fits.params["rate"], np.bincount(groups) / np.bincount(groups, y))
    assert len(fits._state.partitions) > 1 == len(signatures)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_accelerator_path_matches_host_path(rng, configure, dtype):
    data = generate_batch(rng, 100, 40)
    configure(mode=ExecutionMode.HOST)
    expected = jaxml.fit_batch(jaxml.logistic, *data)
    configure(mode=ExecutionMode.COMPILED, emulates_accelerator=True)
    actual = jaxml.fit_batch(jaxml.logistic, *data, dtype=dtype)
    tolerance = 1e-9 if dtype == "float64" else 1e-3
    assert_array_equal(actual.status, expected.status)
    assert_allclose(actual.params["coef"], expected.params["coef"], atol=tolerance)
    assert_allclose(actual.se["coef"], expected.se["coef"], rtol=tolerance)


def test_accelerator_rounds_resume_in_a_narrower_program(rng, rounds, configure, monkeypatch):
    monkeypatch.setattr(batch_rounds, "_MIN_ACCELERATOR_WIDTH", 16)
    configure(mode=ExecutionMode.COMPILED, emulates_accelerator=True)
    fits = jaxml.fit_batch(jaxml.logistic, *generate_batch(rng, 100, 40))
    assert [len(result.loss) for result in rounds[:2]] == [100, np.sum(~fits.converged)]
    assert_array_equal(fits.status[::25], jaxml.Status.SEPARATED)


def test_data_are_released_without_the_cycle_collector(rng, configure):
    """Otherwise the blocks of a large batch accumulate between collections."""
    configure(mode=ExecutionMode.COMPILED)
    y = rng.normal(size=(64, 20))
    jaxml.fit_batch(jaxml.gaussian, y)
    gc.disable()
    try:
        problem = weakref.ref(jaxml.fit_batch(jaxml.gaussian, y)._state.problems[0])
        assert problem() is None
    finally:
        gc.enable()
