"""Simulate the coverage of each kind of 95% interval, under a correct and a misspecified model.

A Poisson regression is fitted to Poisson counts, and to negative binomial counts with the same
mean and a larger variance. The true slope is the same in both cases.
"""

from collections.abc import Sequence
from functools import partial

import _shared
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _shared import parse_count

import jaxml

TRUE_INTERCEPT = 1.0
TRUE_SLOPE = 0.5
NEGATIVE_BINOMIAL_SIZE = 1.5
MODEL = jaxml.regression(jaxml.poisson)
SLOPE = "coef[0]"


def generate_counts(key: jax.Array, model: str, row_count: int) -> tuple[jax.Array, jax.Array]:
    x_key, mean_key, count_key = jax.random.split(key, 3)
    x = jax.random.normal(x_key, (row_count,))
    mean = jnp.exp(TRUE_INTERCEPT + TRUE_SLOPE * x)
    if model == "wrong":
        mean *= jax.random.gamma(mean_key, NEGATIVE_BINOMIAL_SIZE, x.shape) / NEGATIVE_BINOMIAL_SIZE
    return x, jax.random.poisson(count_key, mean)


def estimate_with_profile(X: np.ndarray, Y: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
    fits = jaxml.fit_batch(MODEL, X, Y)
    low, high = fits.confint(method="profile", names=SLOPE)[SLOPE]
    return {SLOPE: {"estimate": fits.params["coef"][:, 0], "low": low, "high": high}}


def estimate_with_bootstrap(
    X: np.ndarray, Y: np.ndarray, resample_count: int
) -> dict[str, dict[str, np.ndarray]]:
    rows = []
    for index, (x, y) in enumerate(zip(X, Y, strict=True)):
        fit = jaxml.fit(MODEL, x, y)
        limits = fit.bootstrap(resample_count, seed=index).confint()["coef"]
        rows.append([fit.params["coef"][0], *np.ravel(limits)])
    return {SLOPE: dict(zip(("estimate", "low", "high"), np.transpose(rows), strict=True))}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    parser.add_argument("--n", type=parse_count, default=100, help="rows in each data set")
    parser.add_argument("--reps", type=parse_count, default=1000, help="data sets")
    parser.add_argument("--resamples", type=parse_count, default=399, help="per bootstrap")
    args = parser.parse_args(argv)

    estimators = {
        "Wald": partial(jaxml.fit_batch, MODEL),
        "profile": estimate_with_profile,
        "robust": lambda X, Y: jaxml.fit_batch(MODEL, X, Y).robust(),
        "bootstrap": partial(estimate_with_bootstrap, resample_count=args.resamples),
    }
    result = jaxml.run_simulation(
        partial(generate_counts, row_count=args.n),
        estimators,
        truth={SLOPE: TRUE_SLOPE},
        grid={"model": ["right", "wrong"]},
        reps=args.reps,
        seed=args.seed,
    )
    widths = result.replicates().eval("median_width = high - low")
    widths = widths.groupby(["model", "estimator"], as_index=False).median_width.median()
    table = result.table()[["model", "estimator", "coverage", "coverage_mcse"]].merge(widths)
    title = f"95% intervals for the slope, in {args.reps:,} data sets of {args.n:,} rows"
    _shared.print_table(title, table, "{:.3f}")

    figure, ax = plt.subplots(figsize=(5.6, 3.6), layout="constrained")
    jaxml.plot.simulation(result, "coverage", "model", ax=ax)
    _shared.save_figure(figure, args.out / "interval_coverage.png")
    return table


if __name__ == "__main__":
    main()
