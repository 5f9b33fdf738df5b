"""Measure the duration and the compilation count of each operation's first call in a process."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import harness
import jax
import numpy as np

import jaxml

compilation_events: list[str] = []


def time_first_call[T](title: str, function: Callable[[], T]) -> T:
    """Call `function`, print its duration and compilation count, and return its result."""
    compilation_events.clear()
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    print(f"  {title:<46}{seconds:6.3f} s   {len(compilation_events)} compiled")
    return result


def record_compilation(event: str, *_: Any, **__: Any) -> None:
    if event.endswith("backend_compile_duration"):
        compilation_events.append(event)


def main() -> None:
    warnings.simplefilter("ignore", jaxml.FitWarning)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 8))
    proportions = rng.beta(2, 3, 500)
    y = rng.logistic(size=3000) < X[:, 0]
    counts = rng.geometric(0.3, 500) - 1
    X_small = X[:500, :3]
    print("\nFirst calls")
    fit = time_first_call(
        "logistic, with JAX's own start", lambda: jaxml.fit(jaxml.logistic, X_small, y[:500])
    )
    time_first_call("the same with other rows and columns", lambda: jaxml.fit(jaxml.logistic, X, y))
    time_first_call("robust", fit.robust)
    time_first_call("confint, by profile", lambda: fit.confint(method="profile"))
    time_first_call("predict", lambda: fit.predict(X_small))
    time_first_call("predict_interval", lambda: fit.predict_interval(X_small))
    time_first_call("separation", lambda: jaxml.fit(jaxml.logistic, X_small, X_small[:, 0] > 0))
    time_first_call("bernoulli", lambda: jaxml.fit(jaxml.bernoulli, y))
    time_first_call("all heads", lambda: jaxml.fit(jaxml.bernoulli, [1] * 10))
    for family in ("gaussian", "weibull", "gamma", "beta", "student_t"):
        time_first_call(
            family, lambda family=family: jaxml.fit(getattr(jaxml, family), proportions)
        )
    time_first_call("linear regression", lambda: jaxml.fit(jaxml.linear, X_small, proportions))
    time_first_call("probit regression", lambda: jaxml.fit(jaxml.probit, X_small, y[:500]))
    for family in ("poisson", "negative_binomial"):
        model = jaxml.regression(getattr(jaxml, family))
        time_first_call(
            f"{family} regression", lambda model=model: jaxml.fit(model, X_small, counts)
        )


if __name__ == "__main__":
    with harness.use_empty_disk_cache():
        main()
