"""Benchmark a plain function on series of unequal length, beside a batch that is padded by hand."""

from functools import partial
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
from first_calls import compilation_events, record_compilation
from peer_results import FitResult
from scipy import special

import jaxml

INIT = {"rate": jaxml.unit(0.3), "beta": jaxml.positive(2.0)}


def compute_q_learning_terms(params: Any, choices: jax.Array, rewards: jax.Array) -> jax.Array:
    def take_trial(values: jax.Array, trial: tuple[jax.Array, jax.Array]) -> Any:
        choice, reward = trial
        term = jax.nn.log_softmax(params["beta"] * values)[choice]
        return values.at[choice].add(params["rate"] * (reward - values[choice])), term

    return jax.lax.scan(take_trial, jnp.zeros(2), (choices, rewards))[1]


def simulate_subjects(
    rng: np.random.Generator, subject_count: int, trial_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return choices and rewards of shape (subjects, trials). The better arm changes in blocks."""
    rates = rng.uniform(0.2, 0.5, subject_count)
    betas = rng.uniform(2, 5, subject_count)
    subjects = np.arange(subject_count)
    values = np.zeros((subject_count, 2))
    choices = np.zeros((subject_count, trial_count), int)
    rewards = np.zeros((subject_count, trial_count))
    for trial in range(trial_count):
        probability = special.expit(betas * (values[:, 1] - values[:, 0]))
        choice = (rng.random(subject_count) < probability).astype(int)
        reward = rng.random(subject_count) < np.where(choice == trial // 30 % 2, 0.8, 0.2)
        values[subjects, choice] += rates * (reward - values[subjects, choice])
        choices[:, trial] = choice
        rewards[:, trial] = reward
    return choices, rewards


def fit_subjects(fit_function: Any, *data: np.ndarray, **options: Any) -> FitResult:
    fit = fit_function(compute_q_learning_terms, *data, init=INIT, **options)
    return np.column_stack(list(fit.params.values())), np.column_stack(list(fit.se.values()))


def run_q_learning(rng: np.random.Generator, scale: float) -> None:
    subject_count = max(2, int(200 * scale))
    lengths = np.resize(rng.permutation(np.arange(140, 300)), subject_count)
    choices, rewards = simulate_subjects(rng, subject_count, lengths.max())
    real_mask = np.arange(lengths.max()) < lengths[:, None]
    subjects = np.repeat(np.arange(subject_count), lengths)
    fit_series = partial(
        fit_subjects, jaxml.fit_groups, choices[real_mask], rewards[real_mask], groups=subjects
    )
    fit_padded = partial(fit_subjects, jaxml.fit_batch, choices, rewards, weights=real_mask)
    compilation_events.clear()
    harness.time_implementation(fit_series, budget_seconds=0)
    compilation_count = len(compilation_events)
    harness.compare_implementations(
        f"Q-learning for {subject_count:,} subjects with {len(set(lengths))} different lengths",
        {"jaxml": fit_series, "fit_batch, padded by hand": fit_padded},
    )
    print(f"  fit_groups compiled {compilation_count} programs")


if __name__ == "__main__":
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    harness.run_workloads(__doc__, {"q-learning": run_q_learning})
