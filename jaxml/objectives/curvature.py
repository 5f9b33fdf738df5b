"""The Hessian of each row's loss in its `DensityInputs`, in forms with fast products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxml.objectives.density import DensityInputs
from jaxml.objectives.interface import draw_random_signs
from jaxml.runtime.arrays import Array, get_namespace


class RowCurvature(Protocol):
    """The Hessian of the loss in the density's inputs, at one position."""

    def matvec(self, tangents: DensityInputs) -> DensityInputs:
        """Return the Hessian times each of `tangents`, whose arrays may be overwritten."""

    def compute_diagonal(self) -> DensityInputs:
        """Return the Hessian's diagonal, or an estimate that is good enough as a preconditioner."""


@dataclass(frozen=True)
class ExplicitRowCurvature:
    """For a density with few inputs: `hessian` holds its products with every unit tangent."""

    hessian: DensityInputs

    def matvec(self, tangents: DensityInputs) -> DensityInputs:
        predictor_block, other_block = self.hessian
        predictor_count = tangents.predictors.shape[-2]
        cross_products = get_namespace(other_block).einsum(
            "...ucr,...dcr->...du",
            predictor_block[..., predictor_count:, :, :],
            tangents.predictors,
        )
        return DensityInputs(
            apply_row_jacobian(predictor_block, tangents),
            cross_products + tangents.other_params @ other_block[..., predictor_count:, :],
        )

    def compute_diagonal(self) -> DensityInputs:
        predictor_block, other_block = self.hessian
        predictor_count = predictor_block.shape[-2]
        return DensityInputs(
            predictor_block.diagonal(0, -3, -2).mT, other_block.diagonal(-predictor_count, -2, -1)
        )


@dataclass(frozen=True)
class ImplicitRowCurvature:
    """A Hessian that is available only through `matvec`, its autodiff products at `inputs`."""

    matvec: Callable[[DensityInputs], DensityInputs]
    inputs: DensityInputs

    def compute_diagonal(self) -> DensityInputs:
        """Estimate the diagonal as `signs * (hessian @ signs)`, for random signs."""
        predictors, other_params = self.inputs
        signs = draw_random_signs(predictors.shape[-2:], other_params.dtype)
        predictor_probe = (np.zeros_like(predictors) + signs)[..., None, :, :]
        signs = draw_random_signs(other_params.shape[-1:], other_params.dtype)
        other_probe = (np.zeros_like(other_params) + signs)[..., None, :]
        # Probe the two blocks separately, because their units differ.
        if predictor_probe.size:
            tangents = DensityInputs(predictor_probe, np.zeros_like(other_probe))
            predictor_probe *= self.matvec(tangents).predictors
        if other_probe.size:
            tangents = DensityInputs(np.zeros_like(predictor_probe), other_probe)
            other_probe *= self.matvec(tangents).other_params
        return DensityInputs(predictor_probe[..., 0, :, :], other_probe[..., 0, :])


class SoftmaxRowCurvature:
    """The Hessian under a softmax link, `weight * (diag(p) - outer(p, p))` for any response.

    A product in this form is ten times faster than one by autodiff.
    """

    def __init__(self, weights: Array, inputs: DensityInputs) -> None:
        # The reference class has a logit of 0.
        max_logit = inputs.predictors.max(-2, keepdims=True, initial=0)
        self.probabilities = np.exp(inputs.predictors - max_logit)
        self.probabilities /= self.probabilities.sum(-2, keepdims=True) + np.exp(-max_logit)
        self.weighted_probabilities = self.probabilities * weights[..., None, :]
        self.other_params = inputs.other_params

    def matvec(self, tangents: DensityInputs) -> DensityInputs:
        """Overwrite `tangents` with the products, and return it."""
        products = tangents.predictors
        products -= np.einsum("...cr,...dcr->...dr", self.probabilities, products)[..., None, :]
        products *= self.weighted_probabilities[..., None, :, :]
        return tangents

    def compute_diagonal(self) -> DensityInputs:
        return DensityInputs(
            self.weighted_probabilities * (1 - self.probabilities), self.other_params
        )


def apply_row_jacobian(jacobian: Array, tangents: DensityInputs) -> Array:
    """Multiply each row's Jacobian by `tangents`.

    Args:
        jacobian: The derivatives along each unit tangent, the predictors' first, with shape
            (..., input_count, output_count, row_count).
        tangents: The directions.

    Returns:
        An array of shape (..., tangent_count, output_count, row_count).
    """
    xp = get_namespace(jacobian)
    predictor_count = tangents.predictors.shape[-2]
    products = xp.einsum(
        "...ucr,...dur->...dcr", jacobian[..., :predictor_count, :, :], tangents.predictors
    )
    if tangents.other_params.shape[-1]:
        products += xp.einsum(
            "...ucr,...du->...dcr", jacobian[..., predictor_count:, :, :], tangents.other_params
        )
    return products
