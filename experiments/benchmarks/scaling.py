"""Measure the time at ten times the headline sizes, and a large fit's memory beyond its data."""

import resource
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
from headline import Rng, generate_logistic_data

import jaxml


def measure_scaling(title: str, function: Callable[..., Any], *data: np.ndarray) -> None:
    """Print the warm time of `function` on the first tenth of `data` and on all of it."""
    subset = [array[: len(array) // 10] for array in data]
    subset_seconds = harness.time_implementation(partial(function, *subset)).warm_seconds
    full_seconds = harness.time_implementation(partial(function, *data)).warm_seconds
    ratio = full_seconds / subset_seconds
    print(f"{title:<36}{subset_seconds:7.3f} s {full_seconds:7.3f} s {ratio:6.1f} times as long")


def get_peak_memory_bytes() -> int:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_memory(rng: Rng, scale: float) -> None:
    """Print the increase in peak resident memory during a large fit.

    This workload must run first, because the peak of a process never decreases.
    """
    X, y = generate_logistic_data(rng, int(1_000_000 * scale), 50)
    jaxml.fit(jaxml.logistic, X[:50_000], y[:50_000])
    baseline_bytes = get_peak_memory_bytes()
    jaxml.fit(jaxml.logistic, X, y)
    extra_bytes = get_peak_memory_bytes() - baseline_bytes
    print(f"{extra_bytes / 1e6:.0f} MB beyond {X.nbytes / 1e6:.0f} MB of data")


def measure_time(rng: Rng, scale: float) -> None:
    def fit_logistic(fit_function: Callable[..., jaxml.Fit], X: np.ndarray, y: np.ndarray) -> Any:
        return fit_function(jaxml.logistic, X, y).se

    def fit_groups(X: np.ndarray, y: np.ndarray) -> Any:
        labels = np.random.default_rng(0).integers(len(y) // 230, size=len(y))
        return jaxml.fit_groups(jaxml.logistic, X, y, groups=labels).se

    member_count = int(100_000 * scale)
    measure_scaling(
        f"{member_count:,} fits",
        partial(fit_logistic, jaxml.fit_batch),
        *generate_logistic_data(rng, member_count, 200, 4),
    )
    row_count = 70 * member_count
    measure_scaling(
        f"groups, {row_count:,} rows", fit_groups, *generate_logistic_data(rng, row_count, 4)
    )
    row_count = 100 * member_count
    measure_scaling(
        f"{row_count:,} x 50",
        partial(fit_logistic, jaxml.fit),
        *generate_logistic_data(rng, row_count, 50),
    )


if __name__ == "__main__":
    harness.run_workloads(__doc__, {"memory": measure_memory, "time": measure_time})
