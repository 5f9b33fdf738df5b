import threading
import time

import jax
import pytest

from jaxml.runtime.compilation import BUILD_EVENT
from jaxml.runtime.stopwatch import time_without_compilation

record_span = jax.monitoring.record_event_time_span


@pytest.fixture
def clock(monkeypatch):
    """A list whose last entry `time.time` returns."""
    times = [0.0]
    monkeypatch.setattr(time, "time", lambda: times[-1])
    return times


def test_nested_and_overlapping_spans_are_subtracted_once(clock):
    def record_spans():
        record_span("/jax/core/compile/jaxpr_trace_duration", 2.0, 3.0)
        record_span(BUILD_EVENT, 1.0, 5.0)
        record_span("/jax/core/compile/backend_compile_duration", 4.0, 6.0)
        record_span(BUILD_EVENT, 8.0, 9.0)
        record_span("/unrelated", 0.0, 10.0)
        clock.append(10.0)
        return "result"

    assert time_without_compilation(record_spans) == ("result", 4.0)


def test_compilation_in_unrelated_thread_is_not_subtracted(clock):
    def compile_in_thread():
        thread = threading.Thread(target=record_span, args=(BUILD_EVENT, 1.0, 5.0))
        thread.start()
        thread.join()
        clock.append(10.0)

    assert time_without_compilation(compile_in_thread) == (None, 10.0)
