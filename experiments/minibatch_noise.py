"""Compare the noise of minibatch SGD with the standard error of the MLE, by batch size.

At a constant learning rate, SGD fluctuates around the MLE instead of converging. For independent
batches its stationary variance is about rate / (2 * batch_size) in each coordinate, for any number
of rows. Shuffling gives a smaller variance, because the noise cancels over an epoch.
"""

from collections.abc import Sequence

import _shared
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from _shared import parse_count

import jaxml

TRUE_PARAMS = {"intercept": 0.3, "coef": np.array([1.0, -0.7, 0.0])}
LEARNING_RATE = 0.2


def measure_noise(comparison: jaxml.OptimizerComparison, batch_size: int) -> dict[str, float]:
    """Return distances from the maximum in standard errors, over the second half of the steps."""
    trace = comparison.fits["SGD"].trace
    mle = comparison.reference.params["coef"]
    se = comparison.reference.fit.se["coef"]
    standardised_errors = (trace.params["coef"][len(trace.steps) // 2 :] - mle) / se
    expected_variance = LEARNING_RATE / (2 * batch_size)
    return {
        "batch": batch_size,
        "iterates": np.sqrt(np.mean(standardised_errors**2)),
        "theory for independent batches": np.sqrt(np.mean(expected_variance / se**2)),
        "their average": np.sqrt(np.mean(standardised_errors.mean(0) ** 2)),
    }


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    parser.add_argument("--rows", type=parse_count, default=10_000, help="the data's size")
    parser.add_argument("--steps", type=parse_count, default=20_000, help="steps in each run")
    parser.add_argument(
        "--batches", type=parse_count, nargs="+", default=[4, 32, 256, 2048], help="sizes"
    )
    args = parser.parse_args(argv)
    rng = np.random.default_rng(args.seed)
    X = rng.normal(size=(args.rows, 3))
    y = rng.logistic(size=args.rows) < TRUE_PARAMS["intercept"] + X @ TRUE_PARAMS["coef"]

    def run_sgd(batch_size: int) -> jaxml.OptimizerComparison:
        return jaxml.compare_optimizers(
            jaxml.logistic,
            X,
            y,
            optimizers={"SGD": optax.sgd(LEARNING_RATE)},
            batch_size=batch_size,
            seed=args.seed,
            max_steps=args.steps,
        )

    table = pd.DataFrame(measure_noise(run_sgd(size), size) for size in args.batches)
    print(f"Logistic regression on {args.rows:,} rows, by SGD at a rate of {LEARNING_RATE}")
    _shared.print_table("Distance from the maximum in standard errors, over the second half", table)

    figure, ax = plt.subplots(figsize=(5.5, 3.8), layout="constrained")
    for column, style in zip(table.columns[1:], ("o", "k--", "s"), strict=True):
        ax.loglog(table.batch, table[column], style, label=column)
    ax.axhline(1, color="grey", lw=0.5)
    ax.set(xlabel="batch size", ylabel="distance from the maximum / standard error")
    ax.legend(frameon=False)
    _shared.save_figure(figure, args.out / "minibatch_noise.png")
    return table


if __name__ == "__main__":
    main()
