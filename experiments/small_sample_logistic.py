"""Compare the MLE, Firth's estimator and ridge in small logistic samples.

There are three Gaussian covariates. The first has the slope under study, and the others have 0.5.
"""

from collections.abc import Sequence
from functools import partial

import _shared
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import pandas as pd
from _shared import parse_count

import jaxml

MEASURES = "bias", "coverage", "rejection_rate"


def generate_sample(key: jax.Array, n: int, slope: float) -> tuple[jax.Array, jax.Array]:
    design_key, response_key = jax.random.split(key)
    X = jax.random.normal(design_key, (n, 3))
    return X, jax.random.logistic(response_key, (n,)) < X @ jnp.array([slope, 0.5, 0.5])


def compute_ridge_log_prior(params: dict[str, jax.Array]) -> jax.Array:
    """This gives the estimates of `l2(1)`, and as a prior it also gives them intervals."""
    return -jnp.sum(params["coef"] ** 2) / 2


ESTIMATORS = {
    "MLE": partial(jaxml.fit_batch, jaxml.logistic),
    "Firth": partial(jaxml.fit_batch, jaxml.logistic, penalty=jaxml.firth()),
    "ridge": partial(jaxml.fit_batch, jaxml.logistic, prior=compute_ridge_log_prior),
}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    parser.add_argument("--n", type=parse_count, nargs="+", default=[25, 75], help="sample sizes")
    parser.add_argument(
        "--slopes", type=float, nargs="+", default=[0, 0.5, 1, 1.5, 2], help="true slopes"
    )
    parser.add_argument("--reps", type=parse_count, default=4000, help="replicates")
    args = parser.parse_args(argv)

    result = jaxml.run_simulation(
        generate_sample,
        ESTIMATORS,
        truth=lambda n, slope: {"coef[0]": slope},
        grid={"n": args.n, "slope": args.slopes},
        reps=args.reps,
        seed=args.seed,
    )
    table = result.table()[["n", "slope", "estimator", *MEASURES, "bias_mcse", "finite_fraction"]]
    _shared.print_table(f"The first slope, over {args.reps:,} replicates", table, "{:.3f}")

    figure, axes = plt.subplots(1, len(MEASURES), figsize=(12, 3.4), layout="constrained")
    for measure, ax in zip(MEASURES, axes, strict=True):
        jaxml.plot.simulation(result, measure, "slope", ax=ax)
        ax.get_legend().set_visible(measure == MEASURES[-1])
    _shared.save_figure(figure, args.out / "small_sample_logistic.png")
    return table


if __name__ == "__main__":
    main()
