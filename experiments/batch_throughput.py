"""Measure the throughput of batched logistic fits on the default device, by batch size.

Warm times exclude compilation. Each runs from NumPy inputs to estimates and standard errors on the
host.
"""

from collections.abc import Sequence

import _shared
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _shared import parse_count

import jaxml

TRUE_COEF = np.array([0.8, -0.5, 0.3, 0.0])


def measure_throughput(X: np.ndarray, y: np.ndarray, repeat_count: int) -> dict[str, float]:
    """Return the table row for one batch, whose `X` has shape (members, rows, columns)."""

    def fit_batch() -> tuple[np.ndarray, ...]:
        batch = jaxml.fit_batch(jaxml.logistic, X, y)
        return batch.converged, batch.params["coef"], batch.se["coef"]

    (converged_mask, _, _), first_seconds = _shared.time_call(fit_batch)
    warm_seconds = float(np.median([_shared.time_call(fit_batch)[1] for _ in range(repeat_count)]))
    return {
        "batch": len(y),
        "converged": converged_mask.sum(),
        "first call (s)": first_seconds,
        "warm (s)": warm_seconds,
        "fits/s": round(len(y) / warm_seconds),
    }


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    default_sizes = [1, 10, 100, 1000, 10_000, 30_000]
    parser.add_argument(
        "--sizes", type=parse_count, nargs="+", default=default_sizes, help="batches"
    )
    parser.add_argument("--rows", type=parse_count, default=200, help="rows in each data set")
    parser.add_argument("--repeats", type=parse_count, default=5, help="timings per size")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(args.seed)
    X = rng.normal(size=(max(args.sizes), args.rows, len(TRUE_COEF)))
    y = (rng.logistic(size=X.shape[:2]) < X @ TRUE_COEF).astype(float)
    table = pd.DataFrame(
        measure_throughput(X[:batch_size], y[:batch_size], args.repeats)
        for batch_size in sorted(args.sizes)
    )
    title = (
        f"{args.rows:,} rows by {len(TRUE_COEF) + 1} coefficients, on {_shared.get_device_name()}"
    )
    _shared.print_table(f"Logistic fits of {title}", table)

    figure, ax = plt.subplots(figsize=(5.2, 3.6), layout="constrained")
    ax.semilogx(table.batch, table["fits/s"], "o-")
    ax.set(xlabel="data sets in the batch", ylabel="fits per second, warm", ylim=(0, None))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    ax.set_title(title, size="medium")
    ax.grid(color="0.9")
    _shared.save_figure(figure, args.out / "batch_throughput.png")
    return table


if __name__ == "__main__":
    main()
