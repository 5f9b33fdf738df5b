"""Train a neural network to predict both the mean and the standard deviation of a response.

The data are simulated: a sine curve, with noise whose standard deviation increases with x. The
network outputs the parameters of each row's Gaussian, and is scored by its log-likelihood on
held-out rows.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import _shared
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from _shared import parse_count
from scipy import stats

import jaxml


def compute_true_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the true mean and standard deviation of the response at `x`."""
    return np.sin(2 * x), 0.3 * np.exp(x / 2)


def apply_network(params: Any, x: Any) -> tuple[jax.Array, jax.Array]:
    """Return the predicted mean and standard deviation of the response at `x`."""
    hidden = jnp.tanh(jnp.expand_dims(x, -1) * params["hidden"]["w"] + params["hidden"]["b"])
    output = hidden @ params["output"]["w"] + params["output"]["b"]
    return output[..., 0], jnp.exp(output[..., 1])


def log_prob(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(y, *apply_network(params, x))


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    parser = _shared.create_parser(__doc__)
    parser.add_argument("--rows", type=parse_count, default=2000, help="training rows")
    parser.add_argument("--width", type=parse_count, default=32, help="hidden units")
    parser.add_argument("--steps", type=parse_count, default=5000, help="steps of Adam")
    args = parser.parse_args(argv)
    rng = np.random.default_rng(args.seed)
    x_train = rng.uniform(-2, 2, args.rows)
    x_test = rng.uniform(-2, 2, 20_000)
    y_train = rng.normal(*compute_true_moments(x_train))
    y_test = rng.normal(*compute_true_moments(x_test))

    initial_params = {
        "hidden": {"w": rng.normal(size=args.width), "b": rng.normal(size=args.width)},
        "output": {"w": np.zeros((args.width, 2)), "b": np.zeros(2)},
    }
    adam = optax.adam(optax.cosine_decay_schedule(0.02, args.steps))
    options = {"batch_size": 128, "seed": args.seed, "max_steps": args.steps}
    with warnings.catch_warnings(action="ignore", category=jaxml.FitWarning):
        model = jaxml.Model(log_prob, initial_params)
        network_fit = jaxml.fit(model, x_train, y_train, optimizer=adam, **options)
    linear_fit = jaxml.fit(jaxml.linear, x_train, y_train)
    moment_functions = {
        "straight line": lambda x: (linear_fit.predict(x), linear_fit.params["sigma"]),
        "network": lambda x: jax.jit(apply_network)(network_fit.point, x),
        "truth": compute_true_moments,
    }
    table = pd.DataFrame(
        {
            "model": name,
            "training": stats.norm.logpdf(y_train, *compute_moments(x_train)).mean(),
            "fresh": stats.norm.logpdf(y_test, *compute_moments(x_test)).mean(),
        }
        for name, compute_moments in moment_functions.items()
    )
    print(network_fit.message)
    _shared.print_table("Log-likelihood per row", table)

    figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
    ax.plot(x_train, y_train, ".", color="silver", ms=2)
    grid = np.linspace(-2, 2, 200)
    for name, style in ("truth", "k--"), ("network", "C0"):
        mean, standard_deviation = map(np.asarray, moment_functions[name](grid))
        curves = mean + standard_deviation * [[-2], [0], [2]]
        lines = ax.plot(grid, curves.T, style, lw=1)
        lines[0].set_label(name)
    ax.set(xlabel="x", ylabel="y", title="The mean, and two standard deviations each way")
    ax.legend(frameon=False)
    _shared.save_figure(figure, args.out / "neural_likelihood.png")
    return table


if __name__ == "__main__":
    main()
