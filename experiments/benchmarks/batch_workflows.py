"""Benchmark the work around a batch: tests, a scan, arrays on disk and checkpoints."""

import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import batch_data
import batch_peers
import harness
import numpy as np
from batch_data import Rng
from headline import generate_logistic_data
from real_batches import compare_batches, fit_batch

import jaxml


def measure_peak_megabytes(function: Callable[[], Any]) -> float:
    """Return the peak of the memory that NumPy and Python allocate during one call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def run_tests(rng: Rng, scale: float) -> None:
    X, y = batch_data.generate_small_logistic(rng, int(1_000_000 * scale))
    fit_full = partial(fit_batch, jaxml.logistic, X, y)
    null = fit_full(fixed={"coef": [None, None, 0]})
    timing = harness.time_implementation(fit_full)
    print(f"\n{len(X):,} logistic fits of 15 x 4 take {timing.warm_seconds:.2f} s")
    tests = {
        "wald_test": lambda: jaxml.wald_test(timing.result, {"coef[2]": 0}),
        "lr_test": lambda: jaxml.lr_test(null, timing.result),
        "score_test": lambda: jaxml.score_test(null),
    }
    for name, run_test in tests.items():
        test_timing = harness.time_implementation(
            lambda run_test=run_test: run_test().adjust_pvalues("bh").table()
        )
        print(f"  {name}, adjust_pvalues and table: {test_timing.first_seconds:.2f} s at first")


def run_scan(rng: Rng, scale: float) -> None:
    covariates = rng.normal(size=(5000, 6))
    y = 1.0 * (rng.logistic(size=5000) < covariates @ np.linspace(-0.4, 0.4, 6) - 2)
    frequencies = rng.uniform(0.05, 0.5, int(20_000 * scale))
    frequencies[::20] = 1 / len(y)
    values = np.array([rng.binomial(2, frequency, len(y)) for frequency in frequencies], np.int8)
    genotypes = np.ma.masked_array(values, rng.integers(50, size=values.shape, dtype=np.int8) == 0)
    options = {"in_axes": ((None, 0), None), "missing": "drop"}
    fit_jaxml = partial(fit_batch, jaxml.logistic, (covariates, genotypes), y, **options)
    compare_batches(
        f"{len(values):,} int8 variants of 5,000 people, 6 covariates, 2% missing, 5% rare",
        fit_jaxml,
        {"chunked NumPy Newton": partial(batch_peers.fit_scan, covariates, genotypes, y)},
    )
    print(f"  {measure_peak_megabytes(fit_jaxml):,.0f} MB beyond the data")


def run_memmap(rng: Rng, scale: float) -> None:
    with tempfile.TemporaryDirectory() as directory:
        shape = 10 * int(50_000 * scale), 500
        y = np.memmap(Path(directory, "y"), np.float32, "w+", shape=shape)
        rng.standard_normal(out=y, dtype=np.float32)
        print("\nGaussian fits of 500 rows from a memmap")
        fit_batch(jaxml.gaussian, y[: len(y) // 10])
        for values in (y[: len(y) // 10], y):
            megabytes = measure_peak_megabytes(partial(fit_batch, jaxml.gaussian, values))
            print(f"  {len(values):,} members, {values.nbytes / 1e6:,.0f} MB: {megabytes:.0f} MB")


def run_checkpoint(rng: Rng, scale: float) -> None:
    data = generate_logistic_data(rng, int(100_000 * scale), 200, 4)

    def fit_with_checkpoint() -> None:
        with tempfile.TemporaryDirectory() as directory:
            fit_batch(jaxml.logistic, *data, checkpoint_directory=directory)

    def fit_in_memory() -> None:
        fit_batch(jaxml.logistic, *data)

    harness.compare_implementations(
        f"{len(data[0]):,} logistic fits of 200 x 5, with a checkpoint",
        {"jaxml": fit_with_checkpoint, "the same without one": fit_in_memory},
        budget_seconds=10,
    )


WORKLOADS = {
    "tests": run_tests,
    "scan": run_scan,
    "memmap": run_memmap,
    "checkpoint": run_checkpoint,
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
