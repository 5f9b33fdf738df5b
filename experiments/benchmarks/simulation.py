"""Benchmark a simulation study as a whole script, against a statsmodels loop."""

import subprocess
import sys
import time
from pathlib import Path

import harness
from batch_data import Rng


def run_script(library: str, replicate_count: int) -> tuple[float, str]:
    """Return the seconds from the start of the process to its exit, and its last line of output."""
    path = Path(__file__).parent / "scripts" / f"simulation_{library}.py"
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, path, str(replicate_count)], capture_output=True, text=True, check=True
    )
    return time.perf_counter() - start_time, process.stdout.splitlines()[-1]


def run_logistic(rng: Rng, scale: float) -> None:
    replicate_count = max(2, int(10_000 * scale))
    print(f"\nA whole script: 12 cells of {replicate_count:,} logistic replicates, MLE and Firth")
    peer_seconds, _ = run_script("statsmodels", replicate_count)
    print(f"  {'statsmodels loop':<34}{peer_seconds:8.1f} s")
    for title in ("jaxml, empty disk cache", "jaxml, second run"):
        seconds, overhead = run_script("jaxml", replicate_count)
        print(
            f"  {title:<34}{seconds:8.1f} s {peer_seconds / seconds:7.2f}x   "
            f"overhead {float(overhead):.0%} of the fits"
        )


if __name__ == "__main__":
    harness.run_workloads(__doc__, {"logistic": run_logistic})
