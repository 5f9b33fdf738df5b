"""A Monte Carlo estimate of the Fisher information of any model that has a sampler."""

from collections.abc import Sequence

import numpy as np

from jaxml.inference import simulation
from jaxml.problems import builders
from jaxml.runtime.arrays import Array

_TARGET_DRAW_COUNT = 1 << 18
_DEFAULT_ROW_COUNT = 256


def compute_inverse_fisher_factor(
    spec: builders.ProblemSpec,
    true_position: Array,
    fixed_mask: Array,
    covariates: Sequence[Array],
    seed: int,
) -> Array:
    """Return a factor of the inverse of the information per row, averaged over `covariates`.

    The information is the mean Hessian of data simulated at `true_position`. The gradient, whose
    mean is known to be zero, is a control variate, which makes the result exact for exponential
    families.
    """
    row_count = covariates[0].shape[0] if covariates else _DEFAULT_ROW_COUNT
    replicate_count = max(4 * len(true_position) + 4, min(4096, _TARGET_DRAW_COUNT // row_count))
    params = spec.layout.unpack_params(true_position)
    sampler = simulation.create_parametric_sampler(spec.model, params, covariates, row_count, seed)
    dataset = sampler(spec.placement, np.arange(replicate_count))
    problem = builders.build_batch_problem(spec, dataset)
    member_indices = problem.member_indices
    positions = np.tile(true_position, (replicate_count, 1))
    basis = np.tile(np.diag(1.0 * ~fixed_mask), (replicate_count, 1, 1))
    score_products = problem.compute_score_products(member_indices, positions, basis).mean(0)
    # In the basis that whitens the scores, the information is close to the identity.
    basis = basis @ _factorise_inverse(score_products + np.diag(1.0 * fixed_mask))
    _, gradients, hessians = problem.compute_derivatives(member_indices, positions, basis)
    hessians += np.diag(1.0 * fixed_mask)
    regressors = np.column_stack([np.ones(replicate_count), gradients])
    coefficients = np.linalg.lstsq(regressors, hessians.reshape(replicate_count, -1))[0]
    mean_hessian = coefficients[0].reshape(score_products.shape)
    # The Hessian omits the information at a nonsmooth point, whereas the scores include it.
    is_smooth = np.abs(np.linalg.eigvalsh(mean_hessian) - 1).max() < 0.25
    factor = basis[0] @ _factorise_inverse(mean_hessian) if is_smooth else basis[0]
    return np.sqrt(row_count) * factor


def _factorise_inverse(matrix: Array) -> Array:
    """Return a factor of the inverse of `matrix`, or NaN if it is not positive definite."""
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix)).T
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)
