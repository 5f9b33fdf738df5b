"""Benchmark batches in which some members are separated, empty or at a bound.

`headline.py` has the regular batch and the unequal groups.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import batch_data
import batch_peers
import harness
import isolated_peers
import jax
import numpy as np
from batch_data import Rng
from peer_process import IsolatedPeer
from peer_results import FitResult
from timing import Timing

import jaxml


def fit_batch(model: jaxml.Model, *data: Any, **options: Any) -> jaxml.Fit:
    """Return a batch fit whose estimates and standard errors have been computed."""
    with warnings.catch_warnings(action="ignore", category=jaxml.FitWarning):
        fit = jaxml.fit_batch(model, *data, **options)
        jax.block_until_ready([*fit.params.values(), *fit.se.values()])
    return fit


def compare_regular_members(
    fit: jaxml.Fit, peer_result: FitResult, quantile: float = 1.0
) -> tuple[float, float]:
    """Return how far the peer's estimates and standard errors are from those of `fit`.

    Only the members with status `CONVERGED` count, because a peer has no defined result for the
    others. A NaN from the peer counts as an infinite difference.

    Args:
        fit: jaxml's result.
        peer_result: Arrays of shape (members, parameters), which may omit the last parameters.
        quantile: The quantile of the members' differences to return; 1 for the maximum.

    Returns:
        The difference of the estimates in units of jaxml's standard errors, and the relative
        difference of the standard errors, which is 0 if the peer returns none.
    """
    peer_estimates, peer_se = peer_result
    regular_mask = fit.converged
    estimates, se = (
        np.column_stack(list(values.values()))[:, : peer_estimates.shape[1]]
        for values in (fit.params, fit.se)
    )

    def compute_difference(actual: np.ndarray, reference: np.ndarray) -> float:
        differences = abs(actual[regular_mask] - reference[regular_mask]) / se[regular_mask]
        member_differences = np.nan_to_num(differences.max(1), nan=np.inf)
        return float(np.quantile(member_differences, quantile, method="higher"))

    se_difference = 0.0 if peer_se is None else compute_difference(peer_se, se)
    return compute_difference(peer_estimates, estimates), se_difference


def compare_batches(
    title: str,
    fit_jaxml: Callable[[], jaxml.Fit],
    peers: dict[str, harness.Implementation],
    tolerance: float = 1e-3,
    quantile: float = 1.0,
) -> Timing:
    """Run `harness.compare_implementations`, then print jaxml's throughput and statuses.

    A peer counts if the fraction `quantile` of the regular members is within `tolerance`.
    """
    timing = harness.compare_implementations(
        title,
        {"jaxml": fit_jaxml} | peers,
        tolerance,
        compare_results=partial(compare_regular_members, quantile=quantile),
    )
    statuses = timing.result.status
    status_fractions = [
        f"{np.mean(statuses == status):.2%} {status}"
        for status in jaxml.Status
        if np.any(statuses == status)
    ]
    print(f"  {len(statuses) / timing.warm_seconds:,.0f} fits/s; {', '.join(status_fractions)}")
    if quantile < 1:
        print(f"  the difference is the largest among {quantile:.0%} of the converged members")
    return timing


def run_small_logistic(rng: Rng, scale: float) -> None:
    X, y = batch_data.generate_small_logistic(rng, int(20_000 * scale))
    compare_batches(
        f"{len(X):,} logistic fits, 15 rows x 4 coefficients",
        partial(fit_batch, jaxml.logistic, X, y),
        {"batched NumPy Newton": partial(batch_peers.fit_logistic, X, y)},
    )


def run_variants(rng: Rng, scale: float) -> None:
    X, y = batch_data.generate_variants(rng, int(1500 * scale))
    compare_batches(
        f"{len(X):,} variants of {len(y):,} people, 6 shared covariates",
        partial(fit_batch, jaxml.logistic, X, y, in_axes=(0, None)),
        {"batched NumPy Newton": partial(batch_peers.fit_logistic, X, y)},
    )


def run_poisson_spots(rng: Rng, scale: float) -> None:
    u, v = batch_data.create_pixel_grid(7)
    means = batch_data.generate_spot_means(rng, int(20_000 * scale), 7)
    counts = rng.poisson(means).astype(float)

    def fit_peer() -> FitResult:
        # Its standard errors are timed but not compared: jaxml's use the observed information.
        return batch_peers.fit_poisson_spots(u, v, counts)[0], None

    # Scoring has no line search, and fails to converge for about one regular spot in 1,000.
    compare_batches(
        f"{len(counts):,} Poisson spots of 7 x 7, a user's model",
        partial(fit_batch, batch_data.POISSON_SPOT, u, v, counts, in_axes=(None, None, 0)),
        {"batched NumPy scoring": fit_peer},
        quantile=0.99,
    )


def run_genes(rng: Rng, scale: float) -> None:
    X, counts, log_depths = batch_data.generate_gene_counts(rng, int(14_599 * scale))
    model = jaxml.regression(jaxml.negative_binomial, offset=True)
    # pydeseq2 fits the dispersion once, at fixed means, so it stops short of the joint maximum.
    compare_batches(
        f"A negative binomial for each of {len(counts):,} genes, {len(X)} samples",
        partial(fit_batch, model, X, counts, log_depths, in_axes=(None, 0, None)),
        {"pydeseq2": IsolatedPeer(isolated_peers.prepare_pydeseq2, X, counts, log_depths)},
        tolerance=0.05,
        quantile=0.99,
    )


WORKLOADS = {
    "small-logistic": run_small_logistic,
    "variants": run_variants,
    "spots": run_poisson_spots,
    "genes": run_genes,
}

if __name__ == "__main__":
    harness.run_workloads(__doc__, WORKLOADS)
