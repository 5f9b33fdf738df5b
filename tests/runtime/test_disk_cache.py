"""A program from the disk gives the result of a fresh compilation, and is never stale."""

import functools
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml.parameters.constraints import Positive
from jaxml.runtime import cache_key, cache_store, compilation, jax_settings, source_digest
from jaxml.runtime.config import ExecutionMode
from jaxml.runtime.tracing import TracedFunction, trace_function

EXPONENT = 2
VECTOR = np.array([0.5, 1.5, 2.5])

SCRIPT = """
import sys

# With JAXML_CACHE_DIR set, the cache must work where this import fails.
sys.modules["platformdirs"] = None

import jax, numpy as np, jaxml
from jaxml.runtime import compilation, tracing

events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
matrix = np.array([[4.0, 2.0], [2.0, 10.0]])
cholesky = tracing.trace_function(jax.numpy.linalg.cholesky, matrix)[0]
print(compilation.call_compiled(type(cholesky).__call__, (), cholesky, matrix).tolist())
fit = jaxml.fit(jaxml.bernoulli, [0, 1, 1, 1])
print(float(fit.params["p"]), float(fit.se["p"]))
print(sum(event.endswith("backend_compile_duration") for event in events))
"""


@pytest.fixture
def directory(compilations, tmp_path, monkeypatch):
    """An empty disk cache, with no cache in memory, so that each call is as in a new process."""
    monkeypatch.setenv("JAXML_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compilation, "_Program", compilation._Program.__wrapped__)
    return cache_store.prepare_directory()


@pytest.fixture
def lowerings(monkeypatch):
    """A list that grows by one with each program that is traced and lowered."""
    calls = []
    lower_function = compilation._lower_function

    def record_call(*arguments):
        calls.append(arguments)
        return lower_function(*arguments)

    monkeypatch.setattr(compilation, "_lower_function", record_call)
    return calls


def call_traced(function, argument=VECTOR):
    """Run a user's function as a fit does."""
    traced = trace_function(function, jax.ShapeDtypeStruct(argument.shape, argument.dtype))[0]
    return compilation.call_compiled(TracedFunction.__call__, (), traced, argument)


def count_entries(directory):
    return len(list(directory.iterdir()))


def test_result_of_a_loaded_program_can_be_the_state_of_a_loop(directory, compilations):
    call_traced(jnp.negative)
    compilations.clear()
    result = call_traced(jnp.negative)
    assert not compilations
    assert_array_equal(jax.lax.fori_loop(0, 2, lambda _, total: 2 * total, result), -4 * VECTOR)


def start_script():
    command = [sys.executable, "-c", SCRIPT]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes)


def finish_script(process):
    """Return the script's results and its number of compilations."""
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    *results, compilation_count = output.splitlines()
    return results, int(compilation_count)


@pytest.mark.parametrize("mode", [ExecutionMode.HOST, ExecutionMode.COMPILED])
def test_builtin_hit_skips_tracing_and_equals_fresh_result(
    mode, directory, binary, configure, compilations, lowerings
):
    configure(mode=mode)
    settings = jax.config.values
    fresh = jaxml.fit(jaxml.logistic, *binary)
    assert len(compilations) == len(lowerings) == count_entries(directory) > 0
    compilations.clear()
    lowerings.clear()
    loaded = jaxml.fit(jaxml.logistic, *binary)
    assert not compilations and not lowerings
    assert_array_equal(loaded.params["coef"], fresh.params["coef"])
    assert_array_equal(loaded.se["coef"], fresh.se["coef"])
    assert jax.config.values == settings


def test_concurrent_processes_fill_cache_for_later_one(directory):
    processes = [start_script(), start_script()]
    (first, first_count), (second, second_count) = map(finish_script, processes)
    assert first_count + second_count >= count_entries(directory) == 2
    assert first == second
    assert first[0] == "[[2.0, 0.0], [1.0, 3.0]]"
    # This process calls LAPACK without having lowered a call to it.
    assert finish_script(start_script()) == (first, 0)


def test_executable_from_jax_cache_is_not_stored(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    expected, _ = finish_script(start_script())
    assert count_entries(directory) == 2
    shutil.rmtree(directory)
    assert finish_script(start_script())[0] == expected
    assert count_entries(directory) == 0


def test_xla_flags_are_part_of_key(directory, monkeypatch):
    call_traced(jnp.exp)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    call_traced(jnp.exp)
    assert count_entries(directory) == 2


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (source_digest, "get_source_digest", lambda: b"another source"),
        (jax, "__version__", "0.0.1"),
        (np, "__version__", "0.0.1"),
        (jax_settings, "get_topology_fingerprint", lambda devices: 0),
    ],
)
def test_source_versions_and_hardware_are_part_of_key(module, name, value, directory, monkeypatch):
    for function_name in "_get_versions", "_describe_hardware":
        monkeypatch.setattr(cache_key, function_name, getattr(cache_key, function_name).__wrapped__)
    call_traced(jnp.exp)
    monkeypatch.setattr(module, name, value)
    call_traced(jnp.exp)
    assert count_entries(directory) == 2


def test_settings_and_options_are_part_of_key(directory):
    traced = trace_function(jnp.exp, jax.ShapeDtypeStruct((3,), "float32"))[0]
    call = functools.partial(
        compilation.call_compiled, TracedFunction.__call__, (), traced, VECTOR.astype("float32")
    )
    call()
    call(compiler_options=compilation.UNOPTIMISED_COMPILER_OPTIONS)
    with jax.threefry_partitionable(False):
        call()
    with jax.enable_x64(False):
        call()
    call()
    assert count_entries(directory) == 4


def test_edited_source_turns_cache_off_and_changes_next_digest(tmp_path, directory, monkeypatch):
    def simulate_import():
        states = source_digest._read_file_states(package)
        monkeypatch.setattr(source_digest, "_IMPORTED_FILE_STATES", states)
        return source_digest.get_source_digest()

    package = tmp_path / "package"
    (package / "nested").mkdir(parents=True)
    (package / "nested/module.py").write_text("LIMIT = 1")
    monkeypatch.setattr(source_digest, "PACKAGE_DIRECTORY", package)
    first_digest = simulate_import()
    (package / "nested/module.py").write_text("LIMIT = 10")
    assert_allclose(call_traced(jnp.exp), np.exp(VECTOR))
    assert count_entries(directory) == 0
    assert simulate_import() not in (first_digest, None)
    (package / "nested/module.py").write_text("LIMIT = 1")
    assert simulate_import() == first_digest
    shutil.rmtree(package)
    assert simulate_import() is None


def test_users_global_and_constants_are_followed(directory, monkeypatch, compilations):
    for exponent, factor in (2, 0.3), (3, 0.3), (2, 0.7), (3, 0.7):
        monkeypatch.setitem(globals(), "EXPONENT", exponent)
        result = call_traced(lambda x, factor=factor: factor * x**EXPONENT)
        assert_allclose(result, factor * VECTOR**exponent)
    assert len(compilations) == count_entries(directory) == 2


def test_models_that_differ_in_constraint_or_link_do_not_collide(directory, binary):
    def compute_log_prob(params, y):
        return -0.5 * (y - params["mean"]) ** 2

    for initial_value in 1.0, jaxml.positive(1.0):
        fit = jaxml.fit(jaxml.Model(compute_log_prob, {"mean": initial_value}), VECTOR)
        assert_allclose([fit.params["mean"], fit.se["mean"]], [1.5, 3**-0.5], rtol=1e-6)
    X, y = binary
    indicator = 1.0 * (X[:, :1] > 0)
    p = y[X[:, 0] <= 0].mean()
    for link, expected in ("logit", np.log(p / (1 - p))), ("cloglog", np.log(-np.log1p(-p))):
        fit = jaxml.fit(jaxml.regression(jaxml.bernoulli, link=link), indicator, y)
        assert fit.params["intercept"] == pytest.approx(expected)
    assert count_entries(directory) == 4


def test_derivative_rule_is_keyed_by_lowered_text(directory, compilations):
    def compute_gradient(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda tangent, *_: slope * tangent)
        return compilation.call_compiled(jax.grad(lambda x: identity(x).sum()), (), VECTOR)

    for slope in 2.0, 3.0, 2.0:
        assert_array_equal(compute_gradient(slope), [slope] * 3)
    assert len(compilations) == count_entries(directory) == 2


def test_random_draws_are_stored_and_follow_their_key(directory, compilations):
    def draw_normals(key):
        return jax.random.normal(jax.random.split(key)[1], (3,))

    keys = [jax.random.key(seed) for seed in (1, 2)]
    expected = list(map(draw_normals, keys))
    compilations.clear()
    assert_allclose([call_traced(draw_normals, key) for key in keys], expected, rtol=1e-12)
    assert len(compilations) == count_entries(directory) == 1


def test_equal_lowered_texts_keep_their_result_structures(directory, compilations):
    assert type(compilation.call_compiled(lambda x: [-x], (), VECTOR)) is list
    assert type(compilation.call_compiled(lambda x: (-x,), (), VECTOR)) is tuple
    assert len(compilations) == 1


def test_equal_lowered_texts_that_read_different_arguments_do_not_collide(directory, compilations):
    for index in 0, 1, 0, 1:
        arrays = VECTOR, 2 * VECTOR
        result = compilation.call_compiled(lambda *xs, index=index: -xs[index], (), *arrays)
        assert_array_equal(result, -arrays[index])
    assert len(compilations) == 2


def test_models_with_derivative_rule_that_read_different_columns_do_not_collide(directory):
    columns = VECTOR, 2 * VECTOR
    for index in 0, 1:

        def compute_log_prob(params, first, second, index=index):
            return -(((first, second)[index] - jax.nn.relu(params["mean"])) ** 2)

        fit = jaxml.fit(jaxml.Model(compute_log_prob, {"mean": 1.0}), *columns)
        assert fit.params["mean"] == pytest.approx(columns[index].mean())
    assert count_entries(directory) > 0


def test_equal_lowered_texts_keep_their_result_types(directory):
    weak_result = compilation.call_compiled(lambda x: jnp.asarray(2.0), (), VECTOR)
    strong_result = compilation.call_compiled(lambda x: jnp.asarray(2.0, "float64"), (), VECTOR)
    assert (weak_result.weak_type, strong_result.weak_type) == (True, False)
    assert count_entries(directory) == 2


def test_subclass_of_builtin_constraint_is_followed(directory, monkeypatch):
    class PowerConstraint(Positive):
        def to_constrained(self, unconstrained):
            return unconstrained**EXPONENT

    for exponent in 2, 3:
        monkeypatch.setitem(globals(), "EXPONENT", exponent)
        result = compilation.call_compiled(PowerConstraint().to_constrained, (), VECTOR)
        assert_allclose(result, VECTOR**exponent)
    assert count_entries(directory) == 2


def test_closure_of_users_loop_is_followed(directory):
    def iterate_map(x):
        return jax.lax.fori_loop(0, 2, lambda _, value: factor * value, x)

    for factor in 0.25, 0.75:
        assert_allclose(call_traced(iterate_map), factor**2 * VECTOR)


def test_host_callback_is_not_stored(directory):
    for callback in np.exp, np.log:
        result = call_traced(lambda x, callback=callback: jax.pure_callback(callback, x, x))
        assert_allclose(result, callback(VECTOR))
    assert count_entries(directory) == 0


@pytest.mark.parametrize("size", [3, 300])
def test_program_that_embeds_array_is_not_stored(size, directory, rng):
    values = rng.normal(size=size)
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: values * tangent)
    ones = np.ones(size)
    assert_allclose(call_traced(jax.jit(lambda x: x * values), ones), values)
    gradient = compilation.call_compiled(jax.grad(lambda x: identity(x).sum()), (), ones)
    assert_allclose(gradient, values)
    assert count_entries(directory) == 0


def test_truncation_limit_is_followed_and_not_stored(directory):
    for low in 0.25, 0.375:
        fit = jaxml.fit(jaxml.truncated(jaxml.exponential, low), VECTOR)
        assert fit.params["rate"] == pytest.approx(1 / (VECTOR.mean() - low))
    assert count_entries(directory) == 0


def test_entries_hold_no_data_captured_values_or_fixed_values(directory, rng):
    def compute_log_prob(params, y):
        return -jnp.sum((y * weights - params["a"] - params["b"] + offset) ** 2)

    weights = rng.normal(size=2)
    offset = rng.normal()
    fixed_value = rng.normal()
    y = rng.normal(size=20)
    model = jaxml.Model(compute_log_prob, {"a": 0.0, "b": 0.0})
    assert jaxml.fit(model, y, fixed={"b": fixed_value}).converged
    content = b"".join(path.read_bytes() for path in directory.iterdir())
    assert content
    for value in *weights, offset, fixed_value, *y:
        assert np.float64(value).tobytes() not in content


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-500] + bytes([content[-500] ^ 1]) + content[-499:],
    ],
    ids=["empty", "truncated", "flipped bit"],
)
def test_corrupt_entry_is_recompiled_and_replaced(corrupt_content, directory, compilations):
    expected = call_traced(jnp.exp)
    (path,) = directory.iterdir()
    path.write_bytes(corrupt_content(path.read_bytes()))
    for _ in range(2):
        assert_array_equal(call_traced(jnp.exp), expected)
    assert len(compilations) == 2


def test_entry_that_does_not_load_is_recompiled(directory, compilations):
    expected = call_traced(jnp.exp)
    (path,) = directory.iterdir()
    cache_store.write_entry(directory, path.stem, b"not a pickle")
    assert_array_equal(call_traced(jnp.exp), expected)
    assert len(compilations) == 2


def test_read_only_directory_costs_only_compilation(directory, compilations):
    call_traced(jnp.exp)
    directory.chmod(0o500)
    assert_allclose(call_traced(jnp.exp), np.exp(VECTOR))
    assert_allclose(call_traced(jnp.log), np.log(VECTOR))
    assert len(compilations) == 2


def test_shared_directory_is_neither_read_nor_written(directory, compilations):
    call_traced(jnp.exp)
    directory.chmod(0o777)
    call_traced(jnp.exp)
    call_traced(jnp.log)
    assert (len(compilations), count_entries(directory)) == (3, 1)


def test_distributed_run_does_not_use_cache(directory, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    call_traced(jnp.exp)
    assert count_entries(directory) == 0


def test_loaded_program_runs_on_devices_of_its_arguments(directory, compilations):
    devices = jax.devices("cpu")
    shardings = [
        NamedSharding(Mesh(np.array(ordered_devices), ("devices",)), PartitionSpec("devices"))
        for ordered_devices in (devices, devices[::-1])
    ]
    values = np.arange(2.0 * len(devices))
    arguments = [jax.device_put(values, target) for target in (*devices, *shardings)]
    compilations.clear()
    for argument in 2 * arguments:
        result = call_traced(jnp.exp, argument)
        assert_allclose(result, np.exp(values))
        assert result.sharding.is_equivalent_to(argument.sharding, 1)
    assert len(compilations) == len(arguments)


def test_loaded_program_is_checked_against_memory_budget(directory, compilations):
    for _ in range(2):
        with pytest.raises(compilation.DeviceMemoryError):
            compilation.call_compiled(jnp.exp, (), np.ones(1000), memory_budget_bytes=15_000)
    assert len(compilations) == 1


@pytest.mark.gpu
def test_gpu_hit_equals_fresh_result(directory, compilations):
    matrix = jax.device_put(np.array([[4.0, 2.0], [2.0, 10.0]]), jax.devices("gpu")[0])
    for _ in range(2):
        assert_allclose(call_traced(jnp.linalg.cholesky, matrix), [[2, 0], [1, 3]])
    assert len(compilations) == 1
