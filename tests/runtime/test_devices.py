"""Sharding, the accelerator path emulated on CPU devices, and real GPUs."""

import functools
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml.problems.batched_loop import run_batched_loop
from jaxml.runtime import compilation
from jaxml.runtime.config import ExecutionMode
from jaxml.runtime.devices import DevicePlacement

WORKER_SCRIPT = """
import sys, jax, numpy as np
address, process, directory = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address, initialization_timeout=120
)
import jaxml
X, y = np.load(f"{directory}/X.npy"), np.load(f"{directory}/y.npy")
batch_fit = jaxml.fit_batch(jaxml.logistic, X, y, devices=jax.devices())
X, y = X.reshape(-1, 2).repeat(5, 0), y.repeat(5)
large_fit = jaxml.fit(jaxml.logistic, X, y, devices=jax.devices())
coefficients = np.vstack([batch_fit.params["coef"], large_fit.params["coef"]])
np.save(f"{directory}/coef{process}.npy", coefficients)
"""


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(301, 120, 2))
    return X, rng.logistic(size=(301, 120)) < X[..., 0]


def fit_coefficients(X, y, **options):
    batch_fit = jaxml.fit_batch(jaxml.logistic, X, y, **options)
    large_fit = jaxml.fit(jaxml.logistic, X.reshape(-1, 2).repeat(5, 0), y.repeat(5), **options)
    small_fit = jaxml.fit(jaxml.logistic, X[0], y[0], **options)
    assert_allclose(small_fit.params["coef"], batch_fit.params["coef"][0], rtol=1e-4)
    return np.vstack([batch_fit.params["coef"], large_fit.params["coef"]])


def test_two_devices_match_one_device(data):
    devices = jax.devices("cpu")
    assert len(devices) == 2
    assert_allclose(fit_coefficients(*data, devices=devices), fit_coefficients(*data), atol=1e-10)


@pytest.fixture
def accelerator(configure):
    """CPU devices emulate small accelerators."""
    configure(
        mode=ExecutionMode.COMPILED,
        emulates_accelerator=True,
        accelerator_chunk_element_count=1 << 17,
    )


@pytest.fixture
def calls(monkeypatch):
    """The function, arguments and result of each compiled call that ran."""
    recorded_calls = []
    call = compilation.call_compiled

    def record_call(function, static, *arguments, **options):
        recorded_calls.append((function, arguments, call(function, static, *arguments, **options)))
        return recorded_calls[-1][2]

    monkeypatch.setattr(compilation, "call_compiled", record_call)
    return recorded_calls


def list_chunk_sizes(calls):
    return [len(result[0].loss) for function, _, result in calls if function is run_batched_loop]


def test_sharding_takes_any_number_of_members_and_rows(data):
    X, y = data
    sharded = {"devices": jax.devices("cpu")}
    single_member = jaxml.fit_batch(jaxml.logistic, X[:1, :119], y[:1, :119], **sharded)
    assert_allclose(
        single_member.cov[0], jaxml.fit(jaxml.logistic, X[0, :119], y[0, :119]).cov, rtol=1e-6
    )
    rows = (X.reshape(-1, 2), y.ravel())
    groups = np.minimum(np.arange(y.size) // 101, 17)
    actual, expected = (
        jaxml.fit_groups(jaxml.logistic, *rows, groups=groups, **options)
        for options in (sharded, {})
    )
    assert_allclose(actual.params["coef"], expected.params["coef"], atol=1e-9)


def test_all_programs_run_on_requested_device(data, calls):
    X, y = (array[0] for array in data)
    device = jax.devices("cpu")[1]
    fit = jaxml.fit(jaxml.logistic, X, y, devices=[device])
    fit.robust(), fit.predict_interval(X), fit.simulate(), fit.bootstrap(5, "parametric")
    fit.derive(lambda params: params["coef"].sum())
    jaxml.fit(jaxml.logistic, X, y, optimizer=optax.sgd(2.0), devices=[device])
    jaxml.study(jaxml.exponential, {"rate": 1}, n=11, reps=5, devices=[device])
    arrays = jax.tree.leaves([result for *_, result in calls])
    assert arrays
    assert all(array.devices() == {device} for array in arrays)


def test_chunks_shrink_until_their_working_memory_fits(data, accelerator, calls, monkeypatch):
    expected = jaxml.fit_batch(jaxml.logistic, *data)
    (max_chunk_size,) = set(list_chunk_sizes(calls))
    calls.clear()
    # The chunk's data alone would fit.
    monkeypatch.setattr(
        DevicePlacement, "memory_budget_bytes", 2 * max_chunk_size * data[0][0].nbytes
    )
    fit = jaxml.fit_batch(jaxml.logistic, *data)
    assert max(list_chunk_sizes(calls)) < max_chunk_size
    assert_allclose(fit.params["coef"], expected.params["coef"], atol=1e-10)


def test_chunks_halve_when_a_device_runs_out_of_memory(data, accelerator, calls, monkeypatch):
    call = compilation.call_compiled

    def call_with_memory_limit(function, static, *arguments, **options):
        if function is run_batched_loop and len(arguments[3]) > 32:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return call(function, static, *arguments, **options)

    monkeypatch.setattr(compilation, "call_compiled", call_with_memory_limit)
    assert jaxml.fit_batch(jaxml.logistic, *data).converged.all()
    assert set(list_chunk_sizes(calls)) == {32}


def test_diagnosis_reruns_no_chunk(data, accelerator, calls):
    X = data[0]
    y = data[1].copy()
    y[3] = X[3, :, 0] > 0
    with pytest.warns(jaxml.FitWarning):
        jaxml.fit_batch(jaxml.logistic, X, y)
    assert list_chunk_sizes(calls) == [256, 256]


def test_small_calls_run_on_the_host_unless_the_user_chose_a_device(data, calls, monkeypatch):
    """The second CPU device stands for the host, and the first for a default accelerator."""
    default_device, host_device = jax.devices("cpu")
    monkeypatch.setattr(compilation, "_find_host_beside_accelerator", lambda: host_device)

    def find_devices(function, *arguments, **options):
        calls.clear()
        function(*arguments, **options)
        return {device for *_, result in calls for device in jax.tree.leaves(result)[0].devices()}

    def run_analysis(**options):
        X, y = (array[0] for array in data)
        jaxml.fit(jaxml.logistic, X, y, **options).robust().predict_interval(X)

    def negate_array(array):
        compilation.call_compiled(jax.numpy.negative, (), array)

    assert find_devices(run_analysis) == {host_device}
    assert find_devices(run_analysis, devices=default_device) == {default_device}
    with jax.default_device(default_device):
        assert find_devices(run_analysis) == {default_device}
    assert find_devices(negate_array, jax.numpy.ones(3)) == {host_device}
    assert find_devices(negate_array, jax.numpy.ones(1000)) == {default_device}
    assert find_devices(negate_array, np.ones(1 << 21)) == {default_device}


def test_batch_lowers_for_cuda_without_a_host_callback(data, accelerator, monkeypatch):
    programs = []
    call = compilation.call_compiled

    def lower_and_call(function, static, *arguments, **options):
        if function is run_batched_loop and not programs:
            traced = jax.jit(functools.partial(function, *static)).trace(*arguments)
            programs.append(traced.lower(lowering_platforms=("cuda",)).as_text())
        return call(function, static, *arguments, **options)

    monkeypatch.setattr(compilation, "call_compiled", lower_and_call)
    jaxml.fit_batch(jaxml.logistic, *data)
    assert "stablehlo.while" in programs[0]
    assert "callback" not in programs[0]


def test_replicates_are_drawn_on_an_accelerator_and_stay_there(data, accelerator, calls):
    fit = jaxml.fit(jaxml.logistic, data[0][0], data[1][0])
    for options in ({}, {"kind": "parametric"}, {"cluster": np.arange(120) // 2}):
        calls.clear()
        standard_errors = fit.bootstrap(256, **options).se["coef"]
        assert_allclose(standard_errors, fit.se["coef"], rtol=0.35)
        dataset = next(
            arguments[1].dataset for function, arguments, _ in calls if function is run_batched_loop
        )
        assert isinstance(
            dataset.columns[1] if dataset.weights is None else dataset.weights, jax.Array
        )


def test_user_products_are_lowered_in_full_precision():
    def loglik(params, X, y):
        return -((y - X @ params["coef"]) ** 2)

    X = np.eye(3, dtype=np.float32)
    init = {"coef": np.zeros(3)}
    solve = jax.jit(lambda y: jaxml.solve(loglik, X, y, init=init).params)
    program = solve.trace(X[0]).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_plain_function_rejects_sharding():
    with pytest.raises(ValueError, match="one device"):
        jaxml.fit(
            lambda p, y: -((y - p["m"]) ** 2), [1, 2], init={"m": 0.0}, devices=jax.devices("cpu")
        )


def test_two_processes_match_one_device(data, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    np.save(tmp_path / "X.npy", data[0])
    np.save(tmp_path / "y.npy", data[1])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, address, number, tmp_path])
        for number in "01"
    ]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for number in "01":
        assert_allclose(
            np.load(tmp_path / f"coef{number}.npy"), fit_coefficients(*data), atol=1e-10
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_gpu_estimates_match_cpu(data, dtype, tolerance):
    on_cpu = fit_coefficients(*data, devices=jax.devices("cpu")[:1])
    assert_allclose(fit_coefficients(*data, dtype=dtype), on_cpu, atol=tolerance)
    assert_allclose(fit_coefficients(*jax.device_put(data), dtype=dtype), on_cpu, atol=tolerance)


@pytest.mark.gpu
def test_gpu_statuses_match_cpu(data):
    X, y = (array.copy() for array in data)
    y[3] = X[3, :, 0] > 0
    X[5, 0, 0] = np.nan
    X[7, :, 1] = X[7, :, 0]
    with pytest.warns(jaxml.FitWarning):
        fit = jaxml.fit_batch(jaxml.logistic, *jax.device_put((X, y)))
    assert_array_equal(fit.status[:8], [0, 0, 0, 2, 0, 5, 0, 3])
