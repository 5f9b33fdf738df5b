"""Benchmark a million fits on JAX's default device against the peers that run on a GPU.

Each title names the device that was measured. Without a GPU it is the CPU: pass a small `--scale`.
"""

import os
from functools import partial

# By default JAX preallocates 75% of the GPU's memory, which leaves too little for PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import batch_data
import batch_peers
import harness
import jax
import jax.numpy as jnp
import numpy as np
import peers
from batch_data import Rng
from real_batches import compare_batches, fit_batch

import jaxml

MEMBER_COUNT = 1_000_000
_CHECKED_SPOT_COUNT = 200


def generate_device_logistic(rng: Rng, scale: float) -> tuple[jax.Array, jax.Array]:
    """Return data sets of 200 rows and 5 coefficients in float64, drawn on the default device."""
    shape = int(MEMBER_COUNT * scale), 200
    design_key, noise_key = jax.random.split(jax.random.key(rng.integers(1 << 31)))
    X = jax.random.normal(design_key, (*shape, 4), jnp.float64)
    return X, jax.block_until_ready(_draw_responses(noise_key, X, rng.normal(0, 0.5, 4)))


@jax.jit
def _draw_responses(key: jax.Array, X: jax.Array, coef: jax.Array) -> jax.Array:
    logits = (X * coef).sum(-1) - 0.3
    return (jax.random.logistic(key, logits.shape, X.dtype) < logits).astype(X.dtype)


def format_title(member_count: int, description: str) -> str:
    return f"{member_count:,} {description}, on {jax.devices()[0].device_kind}"


def run_logistic(rng: Rng, scale: float, dtype: str) -> None:
    X, y = (array.astype(dtype) for array in generate_device_logistic(rng, scale))
    compare_batches(
        format_title(len(X), f"logistic fits of 200 x 5 in {dtype}, data on the device"),
        partial(fit_batch, jaxml.logistic, X, y, dtype=dtype),
        {"batched PyTorch Newton": partial(peers.fit_torch_newton, X, y)},
        tolerance=1e-3 if dtype == "float64" else 0.01,
    )


def run_gaussian_spots(rng: Rng, scale: float) -> None:
    u, v = (array.astype(np.float32) for array in batch_data.create_pixel_grid(5))
    means = batch_data.generate_spot_means(rng, int(MEMBER_COUNT * scale), 5)
    images = means.astype(np.float32) + rng.standard_normal(means.shape, np.float32)
    options = {"in_axes": (None, None, 0), "dtype": "float32"}
    fit = compare_batches(
        format_title(len(images), "Gaussian spots of 5 x 5 in float32, NumPy to NumPy"),
        partial(fit_batch, batch_data.GAUSSIAN_SPOT, u, v, images, **options),
        peers={},
    ).result
    reference = batch_peers.fit_gaussian_spots(u, v, images[:_CHECKED_SPOT_COUNT])
    estimates, se = (
        np.column_stack(list(values.values()))[: len(reference)] for values in (fit.params, fit.se)
    )
    difference = np.max(abs(estimates - reference) / se)
    print(f"  the first {len(reference)} differ from SciPy's by {difference:.0e} standard errors")


def run_separated(rng: Rng, scale: float) -> None:
    X, regular_y = generate_device_logistic(rng, scale)
    regular_timing, separated_timing = (
        compare_batches(
            format_title(len(X), f"logistic fits of 200 x 5, {label}, data on the device"),
            partial(fit_batch, jaxml.logistic, X, jax.block_until_ready(y)),
            peers={},
        )
        for label, y in (
            ("none separated", regular_y),
            ("5% separated", batch_data.separate_members(rng, X, regular_y, 0.05)),
        )
    )
    ratio = separated_timing.warm_seconds / regular_timing.warm_seconds
    print(f"  {ratio:.2f} times as long as with none separated")


def run_host_logistic(rng: Rng, scale: float) -> None:
    X, y = map(np.array, generate_device_logistic(rng, scale))
    compare_batches(
        format_title(len(X), "logistic fits of 200 x 5 in float64, NumPy to NumPy"),
        partial(fit_batch, jaxml.logistic, X, y),
        {
            "vmapped optax L-BFGS": partial(peers.fit_vmapped_lbfgs, X, y),
            "batched PyTorch Newton": partial(peers.fit_torch_newton, X, y),
        },
    )


WORKLOADS = {
    "logistic": partial(run_logistic, dtype="float64"),
    "spots": run_gaussian_spots,
    "separated": run_separated,
    "logistic-float32": partial(run_logistic, dtype="float32"),
    "logistic-numpy": run_host_logistic,
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
