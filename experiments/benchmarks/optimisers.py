"""Benchmark optax in `fit` against `lax.scan`, and standard errors for thousands of parameters."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from peer_results import FitResult

import jaxml

Rng = np.random.Generator


def compute_gaussian_log_prob(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(y, params["mu"], jnp.exp(params["log_sigma"]))


def compute_network_log_prob(layers: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["weight"] + layer["bias"])
    return jax.scipy.stats.norm.logpdf(y, (x @ layers[-1]["weight"] + layers[-1]["bias"])[0])


def run_adam(rng: Rng, scale: float, layer_width: int, row_count: int, step_count: int) -> None:
    """Time Adam on a network with two hidden layers, or on a Gaussian if `layer_width` is 0.

    The learning rate is low enough that neither implementation stops before `step_count` steps.
    """
    x = rng.normal(size=(row_count, 4))
    y = rng.normal(3, 2, row_count)
    step_count = int(step_count * scale)
    if layer_width:
        log_prob = compute_network_log_prob
        weight_shapes = [(4, layer_width), (layer_width, layer_width), (layer_width, 1)]
        initial_params = [
            {"weight": rng.normal(size=(fan_in, fan_out)) / fan_in**0.5, "bias": np.zeros(fan_out)}
            for fan_in, fan_out in weight_shapes
        ]
    else:
        log_prob = compute_gaussian_log_prob
        initial_params = {"mu": np.zeros(()), "log_sigma": np.zeros(())}
    model = jaxml.Model(log_prob, initial_params)
    optimiser = optax.adam(1e-5)

    @jax.jit
    def fit_with_scan(params: Any, x: jax.Array, y: jax.Array) -> Any:
        def compute_loss(params: Any) -> jax.Array:
            return -jax.vmap(log_prob, (None, 0, 0))(params, x, y).mean()

        def take_step(carry: Any, _: None) -> Any:
            params, state = carry
            updates, state = optimiser.update(jax.grad(compute_loss)(params), state, params)
            return (optax.apply_updates(params, updates), state), None

        initial_carry = (params, optimiser.init(params))
        (final_params, _), _ = jax.lax.scan(take_step, initial_carry, length=step_count)
        return final_params

    def fit_jaxml(optimiser: optax.GradientTransformation = optimiser) -> Any:
        return jaxml.fit(model, x, y, optimizer=optimiser, max_steps=step_count).point

    fit_functions = {
        "jaxml": fit_jaxml,
        "a hand-written scan": lambda: fit_with_scan(initial_params, x, y),
    }
    parameter_count = ravel_pytree(initial_params)[0].size
    harness.compare_implementations(
        f"{step_count:,} steps of Adam: {parameter_count:,} parameters, {row_count:,} rows",
        {name: partial(fit_and_flatten, function) for name, function in fit_functions.items()},
        tolerance=1e-9,
    )
    timing = harness.time_implementation(lambda: fit_jaxml(optax.adam(2e-5)), budget_seconds=0)
    print(f"  another rate: first call {timing.first_seconds:.3f} s")


def fit_and_flatten(fit_function: Callable[[], Any]) -> FitResult:
    """Return the pytree from `fit_function()` as one vector, with no standard errors."""
    return np.concatenate(jax.tree.leaves(fit_function()), axis=None), None


def run_bradley_terry(rng: Rng, scale: float) -> None:
    """Time a Bradley-Terry fit with standard errors. The skill of player 0 is fixed at 0."""
    player_count = int(2100 * scale)
    players = rng.integers(player_count, size=50 * player_count)
    opponents = (players + rng.integers(1, player_count, len(players))) % player_count
    true_skill = rng.normal(0, 0.5, player_count)
    wins = 1.0 * (rng.logistic(size=len(players)) < true_skill[players] - true_skill[opponents])

    def log_prob(params: Any, player: jax.Array, opponent: jax.Array, win: jax.Array) -> jax.Array:
        return jax.nn.log_sigmoid(
            (2 * win - 1) * (params["skill"][player] - params["skill"][opponent])
        )

    def fit_jaxml() -> FitResult:
        model = jaxml.Model(log_prob, {"skill": np.zeros(player_count)})
        fixed_skill = [0, *[None] * (player_count - 1)]
        fit = jaxml.fit(model, players, opponents, wins, fixed={"skill": fixed_skill})
        return fit.params["skill"][1:], fit.se["skill"][1:]

    def fit_numpy_newton() -> FitResult:
        skill = np.zeros(player_count)
        step = np.ones(1)
        while np.abs(step).max() > 1e-8:
            p = 1 / (1 + np.exp(skill[opponents] - skill[players]))
            player_score = np.bincount(players, wins - p, player_count)
            score = player_score - np.bincount(opponents, wins - p, player_count)
            pair_indices = players * player_count + opponents
            weights = np.bincount(pair_indices, p * (1 - p), player_count**2).reshape(
                player_count, -1
            )
            information = (np.diag((weights + weights.T).sum(1)) - weights - weights.T)[1:, 1:]
            step = np.linalg.solve(information, score[1:])
            skill[1:] += step
        return skill[1:], np.sqrt(np.diag(np.linalg.inv(information)))

    title = f"Bradley-Terry with errors: {player_count:,} players, {len(wins):,} games"
    harness.compare_implementations(title, {"jaxml": fit_jaxml, "NumPy Newton": fit_numpy_newton})


WORKLOADS = {
    "two": partial(run_adam, layer_width=0, row_count=1000, step_count=10_000),
    "thousands": partial(run_adam, layer_width=64, row_count=1000, step_count=500),
    "million": partial(run_adam, layer_width=1000, row_count=100, step_count=100),
    "bradley-terry": run_bradley_terry,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxml.FitWarning)
    harness.run_workloads(__doc__, WORKLOADS)
