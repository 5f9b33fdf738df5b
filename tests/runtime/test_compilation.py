"""Compiled code is reused, but never gives a stale result."""

import functools
import gc
import io
import subprocess
import sys
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxml
from jaxml.problems import compiled_loop, solving
from jaxml.problems.streamed import StreamedProblem
from jaxml.runtime import compilation, progress
from jaxml.runtime.config import ExecutionMode

SHIFT = 0.0


@pytest.fixture
def compiled_loop_calls(monkeypatch):
    """A list that grows by one with each call of a compiled loop."""
    problems = []

    def record_calls(module, name):
        run_loop = getattr(module, name)

        def record_call(problem, *arguments):
            problems.append(problem)
            return run_loop(problem, *arguments)

        monkeypatch.setattr(module, name, record_call)

    record_calls(compiled_loop, "run_compiled_loop")
    record_calls(solving, "solve_in_rounds")
    return problems


@pytest.mark.parametrize("family", [jaxml.linear, jaxml.logistic, jaxml.poisson])
def test_another_formula_or_size_compiles_nothing(family, rng, compilations):
    def run_analysis(formula, row_count):
        frame = dict(zip("abc", rng.normal(size=(3, row_count)), strict=True))
        frame |= {"g": rng.choice(list("uvw"), row_count), "y": rng.integers(0, 2, row_count)}
        fit = jaxml.fit_formula(family, formula, frame)
        assert fit.converged and "CONVERGED" in str(fit.robust())
        assert fit.predict(frame).mean() == pytest.approx(frame["y"].mean())

    run_analysis("y ~ a", 150)
    compilations.clear()
    for formula, row_count in ("y ~ a + b + c", 150), ("y ~ a", 61), ("y ~ g * b", 700):
        run_analysis(formula, row_count)
    assert not compilations


def test_profile_or_a_diagnosis_compiles_nothing(binary, compilations):
    X, y = binary
    fit = jaxml.fit(jaxml.logistic, X, y)
    jaxml.fit(jaxml.bernoulli, y)
    compilations.clear()
    low, high = fit.confint(method="profile")["coef"]
    assert np.all((low < fit.params["coef"]) & (fit.params["coef"] < high))
    with pytest.warns(jaxml.FitWarning):
        assert jaxml.fit(jaxml.bernoulli, np.ones(20)).status == jaxml.Status.BOUNDARY
        assert jaxml.fit(jaxml.logistic, X, X[:, 0] > 0).status == jaxml.Status.SEPARATED
    assert not compilations


def test_repeated_shape_uses_compiled_loop(binary, compiled_loop_calls):
    first = jaxml.fit(jaxml.logistic, *binary)
    assert not compiled_loop_calls
    for _ in range(20):
        last = jaxml.fit(jaxml.logistic, *binary)
    assert len(compiled_loop_calls) >= 10
    assert_allclose(last.params["coef"], first.params["coef"], rtol=1e-9)


@pytest.mark.parametrize("data_kind", ["single", "batch", "groups", "streamed"])
@pytest.mark.parametrize("compiled", [False, True])
def test_host_and_compiled_loops_match_least_squares(
    data_kind, compiled, rng, configure, compiled_loop_calls
):
    configure(mode=ExecutionMode.COMPILED if compiled else ExecutionMode.HOST)
    member_count, row_count = {"single": (1, 30), "streamed": (1, 3000)}.get(data_kind, (16, 30))
    X = rng.normal(size=(member_count, row_count, 2))
    y = rng.normal(size=(member_count, row_count))
    if data_kind == "batch":
        fit = jaxml.fit_batch(jaxml.linear, X, y)
    elif data_kind == "groups":
        labels = np.arange(member_count).repeat(row_count)
        fit = jaxml.fit_groups(jaxml.linear, X.reshape(-1, 2), y.ravel(), groups=labels)
    else:
        configure(streaming_element_count=1000)
        fit = jaxml.fit(jaxml.linear, X[0], y[0])
    if data_kind == "streamed":
        (problem,) = fit._state.problems
        assert isinstance(problem, StreamedProblem) and problem.is_compiled == compiled
    else:
        assert bool(compiled_loop_calls) == compiled
    design = np.dstack([np.ones_like(y), X])
    inverse = np.linalg.pinv(design)
    coef = inverse @ y[..., None]
    standard_errors = np.linalg.norm(inverse, axis=2) * np.std(
        y - (design @ coef)[..., 0], 1, keepdims=True
    )
    assert_allclose(fit.params["coef"], coef[:, 1:].squeeze(), atol=1e-8)
    assert_allclose(fit.se["coef"], standard_errors[:, 1:].squeeze(), rtol=1e-6)


def test_executable_cache_is_bounded(monkeypatch):
    class Executable:
        def __call__(self, array):
            return array

    def compile_stub(*_):
        live_executables.add(executable := Executable())
        return executable

    # A cache like the real one, which would otherwise lose the other tests' programs.
    live_executables = weakref.WeakSet()
    cache = functools.lru_cache(**compilation._Program.cache_parameters())
    monkeypatch.setattr(compilation, "_Program", cache(compilation._Program.__wrapped__))
    monkeypatch.setattr(compilation, "_compile_function", compile_stub)
    for size in range(3 * compilation.EXECUTABLE_CACHE_SIZE):
        compilation.call_compiled(jnp.negative, (), np.ones(size))
    gc.collect()
    assert len(live_executables) == compilation.EXECUTABLE_CACHE_SIZE


def test_diagnosing_two_hundred_columns_takes_little_memory(rng):
    X = rng.normal(size=(600, 200))
    y = rng.normal(size=600)
    jaxml.fit(jaxml.linear, X, y)
    X[:, -1] = X[:, 0] - X[:, 1]
    tracemalloc.start()
    try:
        with pytest.warns(jaxml.FitWarning):
            fit = jaxml.fit(jaxml.linear, X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.flatnonzero(np.isnan(fit.params["coef"])).tolist() == [0, 1, 199]
    # Half of one array with an axis of columns three times over.
    assert peak_bytes < 200**3 * 8 / 2


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("options", [{}, {"optimizer": optax.sgd(1e-6), "max_steps": 10**9}])
def test_long_fit_shows_progress_on_terminal_and_is_interruptible(
    binary, options, is_terminal, monkeypatch
):
    class FakeStderr(io.StringIO):
        def isatty(self):
            return is_terminal

    def add_and_interrupt(bar, count=1):
        add_completed(bar, count)
        raise KeyboardInterrupt

    stderr_stub = FakeStderr()
    add_completed = progress.ProgressBar.add_completed
    monkeypatch.setattr(sys, "stderr", stderr_stub)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", -1)
    monkeypatch.setattr(progress.ProgressBar, "add_completed", add_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxml.fit(jaxml.logistic, *binary, **options)
    assert "steps" in stderr_stub.getvalue() if is_terminal else not stderr_stub.getvalue()


def test_hundred_sizes_compile_at_most_three_times(rng, compilations):
    for row_count in range(100, 200):
        y = rng.poisson(3, row_count)
        assert jaxml.fit(jaxml.poisson, y).params["rate"] == pytest.approx(y.mean())
    assert len(compilations) <= 3


def test_fresh_lambda_with_a_new_constant_compiles_nothing(rng, compilations):
    y = rng.normal(size=50)

    def estimate_mu(shift):
        model = jaxml.Model(lambda p, y: -jax.nn.softplus((y - shift - p["mu"]) ** 2), {"mu": 0.0})
        return jaxml.fit(model, y).params["mu"]

    first = estimate_mu(1.0)
    compilations.clear()
    assert estimate_mu(3.5) == pytest.approx(first - 2.5)
    assert not compilations


def test_changed_global_changes_the_answer(monkeypatch, binary):
    X, y = binary
    model = jaxml.Model(lambda p, y: -((y - SHIFT - p["mu"]) ** 2), {"mu": 0.0})
    before = jaxml.fit(jaxml.regression(model), X, y).params["intercept"]
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    assert jaxml.fit(jaxml.regression(model), X, y).params["intercept"] == pytest.approx(before - 2)


def test_captured_array_is_an_argument_not_a_constant(rng, compilations):
    table = rng.normal(size=(100_000, 10))

    def estimate_mu():
        return jaxml.fit(lambda p: -jnp.sum((table - p["mu"]) ** 2), init={"mu": 0.0}).params["mu"]

    estimate_mu()
    compilations.clear()
    table += 1
    assert estimate_mu() == pytest.approx(table.mean())
    assert not compilations


def test_import_loads_no_extra_and_turns_on_float64():
    script = (
        "import sys, jax, jaxml; print(jax.numpy.ones(1).dtype, "
        "{'pandas', 'matplotlib', 'sklearn', 'formulaic'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.split() == ["float64", "set()"]
