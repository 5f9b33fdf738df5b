"""Simulate the bias and the mean squared error of the MLE, by sample size.

The two estimators have an exactly known bias: the Gaussian variance and the exponential rate.
"""

from collections.abc import Sequence

import _shared
import jax
import matplotlib.pyplot as plt
import pandas as pd
from _shared import parse_count

import jaxml


def generate_samples(key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    gaussian_key, exponential_key = jax.random.split(key)
    return jax.random.normal(gaussian_key, (n,)), jax.random.exponential(exponential_key, (n,))


ESTIMATORS = {
    "Gaussian variance": lambda y, _: {
        "value": jaxml.fit_batch(jaxml.gaussian, y).params["sigma"] ** 2
    },
    "exponential rate": lambda _, y: {
        "value": jaxml.fit_batch(jaxml.exponential, y).params["rate"]
    },
}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    default_sizes = [5, 10, 20, 50, 200, 1000]
    parser.add_argument(
        "--n", type=parse_count, nargs="+", default=default_sizes, help="sample sizes"
    )
    parser.add_argument("--reps", type=parse_count, default=20_000, help="replicates")
    args = parser.parse_args(argv)
    if min(args.n) < 3:
        parser.error(
            f"--n must be 3 or more, not {min(args.n)}: "
            "below 3 the estimator of the rate has no finite variance"
        )

    result = jaxml.run_simulation(
        generate_samples,
        ESTIMATORS,
        truth={"value": 1.0},
        grid={"n": args.n},
        reps=args.reps,
        seed=args.seed,
    )
    table = result.table()[["n", "estimator", "bias", "bias_mcse", "mse"]]
    is_variance = table.estimator == "Gaussian variance"
    table["exact_bias"] = (-1 / table.n).where(is_variance, 1 / (table.n - 1))
    _shared.print_table(f"{args.reps:,} replicates; both true values are 1", table, "{:.4f}")

    figure, (bias_ax, mse_ax) = plt.subplots(1, 2, figsize=(9.5, 3.4), layout="constrained")
    jaxml.plot.simulation(result, "bias", "n", ax=bias_ax).get_legend().remove()
    jaxml.plot.simulation(result, "mse", "n", ax=mse_ax).set_yscale("log")
    _shared.save_figure(figure, args.out / "bias_and_consistency.png")
    return table


if __name__ == "__main__":
    main()
