"""The interface through which interval methods evaluate a function of a fit's parameters."""

from abc import ABC, abstractmethod

from jaxml.runtime.arrays import Array


class DerivedQuantity(ABC):
    """A flat vector of outputs, each a scalar function of one member's parameters.

    Attributes:
        member_indices: The member of the fit that each output belongs to.
        estimate: The outputs at the estimates: limits where the parameters diverge, and NaN where
            an output is undetermined.
        se: The delta-method standard errors, NaN where there is none.
        is_smooth: Whether the outputs are differentiable. A quantile of counts is not.
    """

    member_indices: Array
    estimate: Array
    se: Array
    is_smooth = True

    @abstractmethod
    def compute_wald_limits(self, z: float) -> Array:
        """Return the limits, as (2, outputs), with the parameters within `z` standard errors."""

    @abstractmethod
    def evaluate_with_gradients(
        self, output_indices: Array, positions: Array
    ) -> tuple[Array, Array]:
        """Return the value and the gradient of output `output_indices[i]` at `positions[i]`."""

    @abstractmethod
    def evaluate_all_outputs(self, positions: Array) -> Array:
        """Return all outputs of a single fit at each of `positions`, as (positions, outputs)."""
