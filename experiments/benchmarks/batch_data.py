"""Batches as they occur in practice: some members are separated, empty or at a bound."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxml

Rng = np.random.Generator
Params = dict[str, Array]


def generate_small_logistic(rng: Rng, member_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return data sets of 15 rows and 4 coefficients, of which about 7% are separated."""
    X = rng.normal(size=(member_count, 15, 3))
    return X, (rng.logistic(size=X.shape[:2]) < X @ [0.6, -0.4, 0.2]).astype(float)


def separate_members[Data: (np.ndarray, Array)](
    rng: Rng, X: Data, y: Data, fraction: float
) -> Data:
    """Return a copy of `y` in which the first column of `X` separates `fraction` of the members."""
    separated_mask = rng.uniform(size=(len(y), 1)) < fraction
    return y.__array_namespace__().where(separated_mask, X[..., 0] > 0, y)


def generate_variants(
    rng: Rng, variant_count: int, person_count: int = 2000
) -> tuple[np.ndarray, np.ndarray]:
    """Return each variant's design, of 6 shared covariates and a genotype, and the shared outcome.

    A fifth of the variants are so rare that they have no carriers, or none among the cases.
    """
    covariates = rng.normal(size=(person_count, 6))
    y = (rng.logistic(size=person_count) < covariates @ np.linspace(-0.4, 0.4, 6) - 3).astype(float)
    is_rare = rng.uniform(size=variant_count) < 0.21
    frequencies = np.where(is_rare, 1 / person_count, rng.uniform(0.05, 0.5, variant_count))
    X = np.empty((variant_count, person_count, 7))
    X[..., :6] = covariates
    X[..., 6] = rng.binomial(2, frequencies[:, None], X.shape[:2])
    return X, y


def create_pixel_grid(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the horizontal and vertical coordinate of each pixel, relative to the centre."""
    u, v = np.mgrid[:width, :width].reshape(2, -1) - (width - 1) / 2
    return u, v


def compute_spot_mean(params: Params, u: Array, v: Array) -> Array:
    squared_distance = (u - params["u"]) ** 2 + (v - params["v"]) ** 2
    peak = params["amplitude"] * jnp.exp(-squared_distance / (2 * params["width"] ** 2))
    return params["background"] + peak


def _compute_poisson_log_prob(params: Params, u: Array, v: Array, count: Array) -> Array:
    mean = compute_spot_mean(params, u, v)
    return count * jnp.log(mean) - mean


def _compute_gaussian_log_prob(params: Params, u: Array, v: Array, intensity: Array) -> Array:
    return -((intensity - compute_spot_mean(params, u, v)) ** 2) / 2


_SPOT_PARAMS = {
    "amplitude": jaxml.positive(30.0),
    "u": 0.0,
    "v": 0.0,
    "width": jaxml.positive(1.2),
    "background": jaxml.positive(1.0),
}

POISSON_SPOT = jaxml.Model(_compute_poisson_log_prob, _SPOT_PARAMS)
"""Photon counts. Like its peer, it leaves out the term that depends on no parameter."""


def _estimate_spot(weights: Array, u: Array, v: Array, intensity: Array) -> Params:
    excess = intensity - intensity.min()
    centroid = {"u": u @ excess**2 / (excess @ excess), "v": v @ excess**2 / (excess @ excess)}
    return centroid | {"amplitude": excess.max(), "background": intensity.min()}


GAUSSIAN_SPOT = jaxml.Model(
    _compute_gaussian_log_prob, _SPOT_PARAMS | {"background": 1.0}, start=_estimate_spot
)
"""Least squares, for pixels with unit noise. As with Gpufit, each spot has its own start."""


def generate_spot_means(rng: Rng, spot_count: int, width: int) -> np.ndarray:
    """Return the expected intensity of each pixel, with shape (spots, pixels).

    With Poisson noise and `width` 7, about 1.4% of the estimated backgrounds are 0.
    """
    u, v = create_pixel_grid(width)
    ranges = (20, 50), (-0.5, 0.5), (-0.5, 0.5), (1.0, 1.4), (0.5, 2.0)
    amplitude, centre_u, centre_v, sd, background = (
        rng.uniform(low, high, (spot_count, 1)) for low, high in ranges
    )
    squared_distance = (u - centre_u) ** 2 + (v - centre_v) ** 2
    return background + amplitude * np.exp(-squared_distance / (2 * sd**2))


def generate_gene_counts(rng: Rng, gene_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the design, the counts as (genes, samples) and the log depths of seven samples.

    As in a small RNA-seq study, a sixth of the genes have no reads and many others have few.
    """
    X = np.array([[0, 0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1]], float).T
    log_depths = rng.normal(0, 0.35, len(X))
    is_expressed = rng.uniform(size=gene_count) < 0.55
    log_means = np.where(
        is_expressed, rng.normal(6, 1.8, gene_count), rng.normal(-1, 2.5, gene_count)
    )
    means = np.exp(log_means[:, None] + rng.normal(0, 0.2, (gene_count, 2)) @ X.T + log_depths)
    sizes = 1 / (0.01 + 1 / (1 + np.exp(log_means[:, None])))
    return X, rng.poisson(rng.gamma(sizes, means / sizes)), log_depths
