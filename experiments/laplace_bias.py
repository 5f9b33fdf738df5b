"""Compare the Laplace approximation's estimate with the exact MLE, by group size.

The model is a logistic regression with a random intercept.
"""

from collections.abc import Sequence

import _shared
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _shared import parse_count

import jaxml

SD_LABEL = "sd(intercept|group)"


def simulate_sd_estimates(
    rng: np.random.Generator, group_count: int, group_size: int, true_sd: float
) -> list[float]:
    """Simulate one data set and estimate the standard deviation of its random intercepts.

    Returns:
        The Laplace estimate, the quadrature estimate, and the standard error of the latter.
    """
    group_labels = np.arange(group_count).repeat(group_size)
    x = rng.normal(size=group_count * group_size)
    y = rng.logistic(size=len(x)) < x + true_sd * rng.normal(size=group_count)[group_labels]
    model = jaxml.varying(jaxml.logistic, "intercept")
    laplace_fit = jaxml.fit(model, x, y, group_labels, quadrature=1)
    quadrature_fit = jaxml.fit(model, x, y, group_labels, quadrature=None)
    return [
        laplace_fit.params[SD_LABEL],
        quadrature_fit.params[SD_LABEL],
        quadrature_fit.se[SD_LABEL],
    ]


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    default_sizes = [2, 3, 5, 10, 20, 50]
    parser.add_argument(
        "--sizes", type=parse_count, nargs="+", default=default_sizes, help="of groups"
    )
    parser.add_argument("--groups", type=parse_count, default=500, help="in each data set")
    parser.add_argument("--sd", type=float, default=1.5, help="the true one of the intercepts")
    parser.add_argument("--reps", type=parse_count, default=40, help="replicates")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(args.seed)
    mean_estimates = []
    for group_size in args.sizes:
        estimates = [
            simulate_sd_estimates(rng, args.groups, group_size, args.sd) for _ in range(args.reps)
        ]
        mean_estimates.append(np.mean(estimates, axis=0))
    table = pd.DataFrame(mean_estimates, columns=["Laplace", "quadrature", "se"])
    table.insert(0, "group size", args.sizes)
    table["gap in se"] = (table.Laplace - table.quadrature) / table.se
    _shared.print_table(f"Mean estimates of a standard deviation of {args.sd}", table, "{:.2f}")

    figure, ax = plt.subplots(figsize=(5.2, 3.6), layout="constrained")
    for method in ("Laplace", "quadrature"):
        ax.semilogx(table["group size"], table[method], "o-", label=method)
    ax.axhline(args.sd, color="black", lw=0.8)
    ax.set(xlabel="rows in each group", ylabel="mean estimate of the standard deviation")
    ax.set_xticks(args.sizes, map(str, args.sizes))
    ax.minorticks_off()
    ax.legend(frameon=False)
    _shared.save_figure(figure, args.out / "laplace_bias.png")
    return table


if __name__ == "__main__":
    main()
