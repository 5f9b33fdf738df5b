"""Code shared by `gev` and `generalized_pareto`."""

from jaxml.models.description import RegularityLimit
from jaxml.parameters.linked_values import ParameterValues

SHAPE_REGULARITY_LIMIT = RegularityLimit("shape", -0.5)
"""At or below it, the density reaches 0 at its upper bound too steeply for finite information."""


def get_shape_advice(params: ParameterValues) -> str | None:
    """Return the `Model.advice` for a shape below -1, or else None.

    `params` has no "shape" if a regression has replaced it with a linear predictor.
    """
    if params.get("shape", 0) >= -1:
        return None
    return (
        "With a shape below -1 there is no maximum: the likelihood grows without limit as the "
        "upper end of the range nears the largest value. Use more rows, or fix shape with fixed=."
    )
