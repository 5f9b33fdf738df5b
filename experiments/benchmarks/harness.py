"""Time jaxml against other implementations (peers), and check that their results agree."""

import argparse
import contextlib
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np
from peer_process import IsolatedPeer
from peer_results import FitResult
from timing import Timing, measure_calls

Implementation = Callable[[], Any] | IsolatedPeer
Workload = Callable[[np.random.Generator, float], None]
"""A benchmark. It takes a random number generator and `--scale`, the data size multiplier."""


def time_implementation(implementation: Implementation, budget_seconds: float = 2.0) -> Timing:
    """Run `measure_calls` in this process, or in the worker process for an `IsolatedPeer`."""
    if isinstance(implementation, IsolatedPeer):
        return implementation.measure_calls(budget_seconds)
    return measure_calls(implementation, budget_seconds)


def compare_implementations(
    title: str,
    implementations: Mapping[str, Implementation],
    tolerance: float = 1e-3,
    budget_seconds: float = 2.0,
    compare_results: Callable[[Any, Any], tuple[float, float]] | None = None,
) -> Timing:
    """Time each implementation, print its times and its ratio to jaxml's, and return jaxml's.

    A peer counts in the comparison with the fastest peer only if its estimates are within
    `tolerance` of jaxml's and its standard errors are within 1%. A peer that is not installed is
    skipped.

    Args:
        title: Heading of the printed table.
        implementations: Implementations by name; the first is "jaxml". Each returns `FitResult`,
            or None if there is nothing to compare.
        tolerance: Maximum difference between estimates: in jaxml's standard errors if it returns
            any, otherwise absolute.
        budget_seconds: Time to spend on the warm calls of each implementation.
        compare_results: Maps jaxml's result and a peer's to the differences of their estimates and
            standard errors. It is required if they are not `FitResult`.
    """
    compare_results = compare_results or _compute_differences
    print(f"\n{title}")
    jaxml_timing = time_implementation(implementations["jaxml"], budget_seconds)
    peer_seconds = {}
    print(f"  {'jaxml':<34}{_format_timing(jaxml_timing)}")
    for name in list(implementations)[1:]:
        try:
            peer_timing = time_implementation(implementations[name], budget_seconds)
        except ModuleNotFoundError as error:
            print(f"  {name:<34}skipped: no {error.name}")
            continue
        estimate_difference, se_difference = compare_results(
            jaxml_timing.result, peer_timing.result
        )
        is_match = estimate_difference <= tolerance and se_difference <= 0.01
        note = f"{peer_timing.warm_seconds / jaxml_timing.warm_seconds:7.2f}x"
        if jaxml_timing.result is not None:
            note += f"   differs by {estimate_difference:.0e}"
        if not is_match:
            note += ", NOT COUNTED"
        print(f"  {name:<34}{_format_timing(peer_timing)}{note}")
        if is_match:
            peer_seconds[name] = peer_timing.warm_seconds
    if len(peer_seconds) > 1:
        fastest_name = min(peer_seconds, key=peer_seconds.__getitem__)
        speedup = peer_seconds[fastest_name] / jaxml_timing.warm_seconds
        print(f"  {speedup:.2f}x the fastest peer ({fastest_name})")
    return jaxml_timing


@contextlib.contextmanager
def use_empty_disk_cache() -> Iterator[None]:
    """Give this process and its children a temporary cache, so that each first call compiles."""
    with (
        tempfile.TemporaryDirectory(prefix="jaxml-cache-") as directory,
        mock.patch.dict(os.environ, JAXML_CACHE_DIR=directory),
    ):
        yield


def run_workloads(description: str, workloads: Mapping[str, Workload]) -> None:
    """Run the `workloads` that are named on the command line, or all of them if none is named."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(workloads)}; default all")
    parser.add_argument("--scale", type=float, default=1, help="multiply the size of the data")
    args = parser.parse_args()
    if unknown_names := set(args.names) - set(workloads):
        parser.error(f"no workload is named {unknown_names.pop()}")
    device = jax.devices()[0].device_kind
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}, NumPy {np.__version__}"
    print(f"{device}, {os.cpu_count()} cores, {platform.machine()}, {versions}")
    for name in args.names or workloads:
        with use_empty_disk_cache():
            workloads[name](np.random.default_rng(0), args.scale)


def _compute_differences(
    jaxml_result: FitResult | None, peer_result: FitResult | None
) -> tuple[float, float]:
    """Return the maximum difference of the estimates, and the relative one of the standard errors.

    The first is in units of jaxml's standard errors if there are any. Each is 0 if either result
    lacks the values to compare.
    """
    if jaxml_result is None or peer_result is None:
        return 0.0, 0.0
    estimates, se = jaxml_result
    peer_estimates, peer_se = peer_result
    estimate_difference = np.nanmax(np.abs(estimates - peer_estimates) / (1 if se is None else se))
    if se is None or peer_se is None:
        return estimate_difference, 0.0
    return estimate_difference, np.nanmax(np.abs(peer_se / se - 1))


def _format_timing(timing: Timing) -> str:
    warm_text = _format_duration(timing.warm_seconds)
    initial_text = "".join(map(_format_duration, timing.initial_seconds))
    return f"{warm_text}   first calls{initial_text}"


def _format_duration(seconds: float) -> str:
    return f"{seconds:8.3f} s " if seconds >= 0.1 else f"{1e3 * seconds:8.2f} ms"
