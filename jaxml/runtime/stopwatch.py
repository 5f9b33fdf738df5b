"""The elapsed time of a call, without the time that it spends on compilation."""

import math
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar

import jax

from jaxml.runtime.compilation import BUILD_EVENT

type TimeSpan = tuple[float, float]

_COMPILATION_EVENT_PREFIXES = "/jax/core/compile/", BUILD_EVENT

_active_spans: ContextVar[list[TimeSpan] | None] = ContextVar("compilation_spans", default=None)


def time_without_compilation[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Call `function` once, and return its result and the seconds that it took.

    The time spent tracing, compiling and loading programs is subtracted. A warm-up call would not
    do: which programs a fit needs depends on where its solver stops, and on earlier fits.
    """
    spans: list[TimeSpan] = []

    def record_span(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        # Listeners are global, so they also receive the events of unrelated threads.
        if _active_spans.get() is spans and event.startswith(_COMPILATION_EVENT_PREFIXES):
            spans.append((start_time, end_time))

    token = _active_spans.set(spans)
    jax.monitoring.register_event_time_span_listener(record_span)
    try:
        # JAX reports its spans on this clock.
        start_time = time.time()
        result = function()
        elapsed_seconds = time.time() - start_time
    finally:
        jax.monitoring.unregister_event_time_span_listener(record_span)
        _active_spans.reset(token)
    return result, max(0.0, elapsed_seconds - _compute_union_length(spans))


def _compute_union_length(spans: Iterable[TimeSpan]) -> float:
    """Return the total length of `spans`, counting nested and overlapping parts once."""
    total_length = 0.0
    covered_until = -math.inf
    for start_time, end_time in sorted(spans):
        total_length += max(0.0, end_time - max(start_time, covered_until))
        covered_until = max(covered_until, end_time)
    return total_length
