"""Time a function. This module does not import JAX, which the peers' environment lacks."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    """The timings and the result of a function.

    Attributes:
        initial_seconds: Durations of the first three calls, including any compilation.
        warm_seconds: Median duration of the calls after the warm-up.
        result: Return value of the first call.
    """

    initial_seconds: list[float]
    warm_seconds: float
    result: Any

    @property
    def first_seconds(self) -> float:
        return self.initial_seconds[0]


def measure_calls(function: Callable[[], Any], budget_seconds: float) -> Timing:
    """Time the first call of `function`, warm it up, then time calls for `budget_seconds`.

    jaxml compiles a faster program for a workload that repeats, so the warm-up lasts 10 calls or
    2 seconds, whichever ends first. It is skipped if the first call takes 15 seconds or more. At
    least 3 calls are timed, or at least 1 if the first call takes 5 seconds or more, and at least
    3 are made in all. If `budget_seconds` is 0, `function` is called only once.
    """
    # The previous implementation's idle BLAS threads busy-wait briefly, and would occupy a core.
    time.sleep(0.3)
    first_seconds, result = _measure_call(function)
    if not budget_seconds:
        return Timing([first_seconds], first_seconds, result)
    warm_up_durations: list[float] = []
    while len(warm_up_durations) < 10 and sum(warm_up_durations) < 2 and first_seconds < 15:
        warm_up_durations.append(_measure_call(function)[0])
    min_call_count = 3 if first_seconds < 5 else max(1, 2 - len(warm_up_durations))
    durations: list[float] = []
    while len(durations) < min_call_count or sum(durations) < budget_seconds:
        durations.append(_measure_call(function)[0])
    initial_seconds = [first_seconds, *warm_up_durations, *durations][:3]
    return Timing(initial_seconds, float(np.median(durations)), result)


def _measure_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result
