"""Measure the host's share of a batch on the accelerator path, which bounds a GPU's throughput.

It needs no GPU. One fit records the result of every compiled call, and the timed fits replay them,
so they take only the time outside those calls. Transfers to and from the device are not included.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import batch_data
import harness
import jax
import numpy as np
from batch_data import Rng
from headline import generate_logistic_data
from real_batches import fit_batch
from timing import measure_calls

import jaxml
from jaxml.runtime import compilation
from jaxml.runtime.config import ExecutionConfig, use_config
from jaxml.runtime.devices import DevicePlacement


@contextlib.contextmanager
def replace_compiled_calls(function: Callable[..., Any]) -> Iterator[None]:
    """Take the accelerator path in one thread, and call `function` in place of compiled code."""
    with (
        use_config(ExecutionConfig(emulates_accelerator=True)),
        mock.patch.object(DevicePlacement, "map_in_threads", staticmethod(map)),
        mock.patch.object(compilation, "call_compiled", function),
    ):
        yield


def measure_host_time(title: str, run_fit: Callable[[], jaxml.Fit]) -> None:
    call_compiled = compilation.call_compiled
    results = []

    def record_call(*arguments: Any, **options: Any) -> Any:
        results.append(jax.tree.map(np.asarray, call_compiled(*arguments, **options)))
        return results[-1]

    def replay_fit() -> jaxml.Fit:
        remaining_results = iter(results)
        with replace_compiled_calls(lambda *_, **__: next(remaining_results)):
            return run_fit()

    with replace_compiled_calls(record_call):
        member_count = len(run_fit().status)
    microseconds = 1e6 * measure_calls(replay_fit, 2.0).warm_seconds / member_count
    print(f"\n{member_count:,} {title}")
    print(f"  {microseconds:.2f} us of host time for each member, {len(results)} compiled calls")


def run_logistic(rng: Rng, scale: float, member_count: int, separated_fraction: float) -> None:
    X, y = generate_logistic_data(rng, int(member_count * scale), 200, 4)
    y = batch_data.separate_members(rng, X, y, separated_fraction)
    title = f"logistic fits of 200 x 5, {separated_fraction:.0%} separated"
    measure_host_time(title, partial(fit_batch, jaxml.logistic, X, y))


def run_spots(rng: Rng, scale: float) -> None:
    u, v = (array.astype(np.float32) for array in batch_data.create_pixel_grid(5))
    means = batch_data.generate_spot_means(rng, int(2**18 * scale), 5)
    images = means.astype(np.float32) + rng.standard_normal(means.shape, np.float32)
    options = {"in_axes": (None, None, 0), "dtype": "float32"}
    fit_spots = partial(fit_batch, batch_data.GAUSSIAN_SPOT, u, v, images, **options)
    measure_host_time("Gaussian spots of 5 x 5 in float32", fit_spots)


WORKLOADS = {
    "logistic": partial(run_logistic, member_count=2**17, separated_fraction=0),
    "spots": run_spots,
    "separated": partial(run_logistic, member_count=2**16, separated_fraction=0.04),
    "calls": partial(run_logistic, member_count=16_000, separated_fraction=0.04),
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
