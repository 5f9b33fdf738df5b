import contextlib
import dataclasses
import os
import tempfile

# Two CPU devices let the sharding tests run anywhere. JAX reads this once, at its first use.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("MPLBACKEND", "Agg")

import jax
import numpy as np
import pytest
from hypothesis import settings

from jaxml.runtime import compile_policy
from jaxml.runtime.config import get_config, use_config

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep the disk cache in a temporary directory, which workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory(prefix="jaxml-cache-")
        config.add_cleanup(directory.cleanup)
        os.environ["JAXML_CACHE_DIR"] = directory.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("no GPU")


@pytest.fixture
def monkeypatch(monkeypatch):
    """pytest's fixture, except that `setattr` turns off the disk cache that all tests share.

    A key covers jaxml's source files, not its patched attributes. A hit would ignore the patch, and
    a patched program would be served to other tests.
    """
    shared_directory = os.environ["JAXML_CACHE_DIR"]
    set_attribute = monkeypatch.setattr

    def set_attribute_without_cache(*arguments, **options):
        if os.environ.get("JAXML_CACHE_DIR") == shared_directory:
            monkeypatch.setenv("JAXML_CACHE_DIR", "")
        set_attribute(*arguments, **options)

    monkeypatch.setattr = set_attribute_without_cache
    return monkeypatch


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def binary(rng):
    """`(X, y)` for a logistic regression. Tests share its shape, and so its compiled code."""
    X = rng.normal(size=(120, 2))
    return X, (rng.logistic(size=120) < 0.3 + X @ [1.0, -0.7]).astype(float)


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one with each program that XLA compiles.

    The disk cache is off, because a hit in it would hide a miss in memory.
    """
    monkeypatch.setenv("JAXML_CACHE_DIR", "")
    events = []

    def record_event(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(autouse=True)
def cleared_history():
    """The default execution path depends on earlier fits, so clear the history of other tests."""
    compile_policy.clear_loop_history()


@pytest.fixture
def configure():
    """A function that changes fields of the `ExecutionConfig` until the test ends."""
    with contextlib.ExitStack() as stack:

        def change_config(**changes):
            stack.enter_context(use_config(dataclasses.replace(get_config(), **changes)))

        yield change_config
