"""Batched fits in plain NumPy. They drop members as these converge, and diagnose nothing."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from peer_results import FitResult
from scipy import optimize, special

_MAX_STEP_COUNT = 25
_SCAN_CHUNK_SIZE = 32
_STEP_TOLERANCE = 1e-5
_INITIAL_SPOT_PARAMS = 30.0, 0.0, 0.0, 1.2, 1.0

ScoreFunction = Callable[[np.ndarray, np.ndarray | slice], tuple[np.ndarray, np.ndarray]]
"""Maps some members' parameters and indices to their score and information."""


def run_scoring(
    compute_score: ScoreFunction, initial_params: np.ndarray, lower_bounds: ArrayLike = -np.inf
) -> FitResult:
    """Take Fisher scoring steps, and return the estimates and their standard errors."""
    params = initial_params.copy()
    member_count, size = params.shape
    information = np.empty((member_count, size, size))
    active_indices = np.arange(member_count)
    # The ridge keeps the matrix of a separated or empty member invertible.
    ridge = 1e-10 * np.eye(size)
    with np.errstate(all="ignore"):
        for _ in range(_MAX_STEP_COUNT):
            selection = slice(None) if len(active_indices) == member_count else active_indices
            score, active_information = compute_score(params[selection], selection)
            information[selection] = active_information + ridge
            step = np.linalg.solve(information[selection], score[..., None])[..., 0]
            params[selection] = np.maximum(params[selection] + step, lower_bounds)
            active_indices = active_indices[abs(step).max(1) > _STEP_TOLERANCE]
            if not len(active_indices):
                break
        return params, np.linalg.inv(information).diagonal(0, 1, 2) ** 0.5


def fit_logistic(X: np.ndarray, y: np.ndarray) -> FitResult:
    """Fit a logistic regression to each design in `X`. `y` may be shared."""
    return _fit_logistic_designs(np.concatenate([np.ones_like(X[..., :1]), X], axis=-1), y)


def _fit_logistic_designs(design: np.ndarray, y: np.ndarray) -> FitResult:
    y = np.broadcast_to(y, design.shape[:2])

    def compute_score(coef: np.ndarray, selection: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        active_design = design[selection]
        p = special.expit((active_design @ coef[..., None])[..., 0])
        score = (active_design.mT @ (y[selection] - p)[..., None])[..., 0]
        return score, (active_design * (p * (1 - p))[..., None]).mT @ active_design

    return run_scoring(compute_score, np.zeros_like(design[:, 0]))


def fit_poisson_spots(u: np.ndarray, v: np.ndarray, counts: np.ndarray) -> FitResult:
    """Fit `batch_data.POISSON_SPOT`. The standard errors come from the expected information."""

    def compute_score(params: np.ndarray, selection: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        amplitude, centre_u, centre_v, width, background = params.T[..., None]
        scaled_u = (u - centre_u) / width
        scaled_v = (v - centre_v) / width
        squared_distance = scaled_u**2 + scaled_v**2
        profile = np.exp(-squared_distance / 2)
        mean = background + amplitude * profile
        gradient_scale = amplitude / width * profile
        derivatives = [gradient_scale * term for term in (scaled_u, scaled_v, squared_distance)]
        jacobian = np.stack([profile, *derivatives, np.ones_like(mean)], axis=1)
        score = (jacobian @ (counts[selection] / mean - 1)[..., None])[..., 0]
        return score, (jacobian / mean[:, None]) @ jacobian.mT

    initial_params = np.tile(_INITIAL_SPOT_PARAMS, (len(counts), 1))
    return run_scoring(compute_score, initial_params, [1, -3, -3, 0.3, 1e-3])


def fit_gaussian_spots(u: np.ndarray, v: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Return the estimates of `batch_data.GAUSSIAN_SPOT` in float64, as an untimed reference."""

    def compute_residuals(params: np.ndarray, image: np.ndarray) -> np.ndarray:
        amplitude, centre_u, centre_v, width, background = params
        squared_distance = (u - centre_u) ** 2 + (v - centre_v) ** 2
        return background + amplitude * np.exp(-squared_distance / (2 * width**2)) - image

    results = [
        optimize.least_squares(compute_residuals, _INITIAL_SPOT_PARAMS, args=(image,))
        for image in images
    ]
    return np.array([result.x for result in results])


def fit_scan(covariates: np.ndarray, genotypes: np.ma.MaskedArray, y: np.ndarray) -> FitResult:
    """Fit a logistic regression for each variant, a chunk at a time, without its masked rows."""

    def fit_chunk(chunk: np.ma.MaskedArray) -> FitResult:
        design = np.ones((*chunk.shape, covariates.shape[1] + 2))
        design[..., 1:-1] = covariates
        design[..., -1] = chunk.data
        # A row of zeros adds nothing to the score or the information.
        design[chunk.mask] = 0
        return _fit_logistic_designs(design, y)

    starts = range(0, len(genotypes), _SCAN_CHUNK_SIZE)
    results = [fit_chunk(genotypes[start : start + _SCAN_CHUNK_SIZE]) for start in starts]
    return tuple(map(np.concatenate, zip(*results, strict=True)))
