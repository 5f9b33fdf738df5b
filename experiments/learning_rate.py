"""Measure the convergence rate of gradient descent, by learning rate and condition number.

The problem is least squares on two columns. The Hessian of its mean loss has eigenvalues 1 and
1 / kappa. A step multiplies the error along each eigenvector by |1 - rate * eigenvalue|, and the
larger of the two factors dominates. The optimal rate, 2 / (1 + 1 / kappa), gives the factor
(kappa - 1) / (kappa + 1).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import _shared
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from _shared import parse_count

import jaxml

MODEL = jaxml.Model(
    lambda params, x, y: -((y - x @ params["coef"]) ** 2) / 2, {"coef": np.zeros(2)}
)
ROW_COUNT = 100
TOLERANCE = 1e-4
"""The distance from the MLE, relative to the initial distance, that counts as converged."""


class ExperimentResult(NamedTuple):
    """The contraction factor by learning rate, and the step counts by condition number."""

    rate_table: pd.DataFrame
    step_table: pd.DataFrame


def generate_data(kappa: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` and `y` whose MLE is exactly (1, 1), with condition number `kappa`."""
    random_matrix = np.random.default_rng(seed).normal(size=(ROW_COUNT, 3))
    orthogonal_columns = np.linalg.qr(random_matrix)[0] * ROW_COUNT**0.5
    X = orthogonal_columns[:, :2] * [1, kappa**-0.5]
    return X, X.sum(1) + orthogonal_columns[:, 2]


def compute_relative_distances(trace: Any) -> np.ndarray:
    """Return each iterate's distance from the MLE (1, 1), relative to that of the start (0, 0)."""
    return np.linalg.norm(trace.params["coef"] - 1, axis=-1) / np.sqrt(2)


def build_rate_table(kappa: float, seed: int) -> pd.DataFrame:
    """Tabulate the contraction factor of the last of 40 SGD steps, by learning rate."""
    data = generate_data(kappa, seed)
    rates = np.linspace(0.1, 2.2, 22)

    def trace_sgd(rate: jax.Array) -> Any:
        return jaxml.solve(MODEL, *data, optimizer=optax.sgd(rate), max_steps=40, trace=True).trace

    distances = compute_relative_distances(jax.jit(jax.vmap(trace_sgd))(rates))
    expected_factors = np.maximum(abs(1 - rates), abs(1 - rates / kappa))
    return pd.DataFrame(
        {"rate": rates, "factor": distances[:, -1] / distances[:, -2], "theory": expected_factors}
    )


def count_steps(kappa: int, seed: int) -> dict[str, int]:
    """Return the number of steps that each optimiser takes to reach `TOLERANCE`."""
    optimizers = {
        "SGD, best rate": optax.sgd(2 / (1 + 1 / kappa)),
        "whitened SGD(0.5)": jaxml.whitened(optax.sgd(0.5)),
        "Newton": None,
    }
    comparison = jaxml.compare_optimizers(
        MODEL, *generate_data(kappa, seed), optimizers=optimizers, max_steps=100 * kappa
    )
    return {
        name: int(np.argmax(compute_relative_distances(fit.trace) < TOLERANCE))
        for name, fit in comparison.fits.items()
    }


def build_step_table(kappas: Sequence[int], seed: int) -> pd.DataFrame:
    """Tabulate `count_steps` beside the count that theory gives for SGD, by condition number."""
    return pd.DataFrame(
        {
            "kappa": kappa,
            "theory": int(np.ceil(np.log(TOLERANCE) / np.log((kappa - 1) / (kappa + 1)))),
            **count_steps(kappa, seed),
        }
        for kappa in kappas
    )


def main(argv: Sequence[str] | None = None) -> ExperimentResult:
    parser = _shared.create_parser(__doc__)
    parser.add_argument(
        "--kappa",
        type=parse_count,
        nargs="+",
        default=[10, 100, 1000, 10_000],
        help="condition numbers; rates are swept at the first",
    )
    args = parser.parse_args(argv)
    if min(args.kappa) < 2:
        parser.error(f"--kappa must be 2 or more, not {min(args.kappa)}")
    rate_table = build_rate_table(args.kappa[0], args.seed)
    step_table = build_step_table(args.kappa, args.seed)
    _shared.print_table(
        f"The factor by which a step shrinks the error, at kappa {args.kappa[0]}", rate_table
    )
    _shared.print_table(f"Steps until the error is {TOLERANCE:g} of the first", step_table)

    figure, (rate_ax, step_ax) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    rate_ax.plot(rate_table.rate, rate_table.theory, "k--", lw=1, label="theory")
    rate_ax.plot(rate_table.rate, rate_table.factor, "o", label="SGD")
    rate_ax.axhline(1, color="grey", lw=0.5)
    rate_ax.set(xlabel="learning rate", ylabel="error after a step / error before")
    step_ax.loglog(step_table.kappa, step_table.theory, "k--", lw=1, label="theory")
    for method in step_table.columns[2:]:
        step_ax.loglog(step_table.kappa, step_table[method], "o", label=method)
    step_ax.set(xlabel="condition number", ylabel="steps")
    for ax in (rate_ax, step_ax):
        ax.legend(frameon=False)
    _shared.save_figure(figure, args.out / "learning_rate.png")
    return ExperimentResult(rate_table, step_table)


if __name__ == "__main__":
    main()
