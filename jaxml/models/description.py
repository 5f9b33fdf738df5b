"""The structure of a model, as plain values.

A family declares its description, and each combinator returns an updated copy. Code that needs a
fact about a model reads it here, and never inspects how the model was constructed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from jaxml.parameters.constraints import Constraint


class EffectScale(Enum):
    """What a difference in a parameter or a linear predictor measures."""

    LOG = auto()  # the logarithm of a ratio: of odds, rates, times or hazards
    RESPONSE = auto()  # a difference in the response
    PROBIT = auto()  # a difference in a standard normal quantile
    LINEAR = auto()  # a difference in the parameter, with no further interpretation
    UNKNOWN = auto()


class Link(NamedTuple):
    """The relation between one linear predictor and the parameter that it determines.

    Attributes:
        parameter: The name of that parameter, which is no longer in `Model.params`.
        function: The inverse link, from the linear predictor to the parameter.
        scale: What the coefficients measure.
    """

    parameter: str
    function: Constraint
    scale: EffectScale


class FamilyNesting(NamedTuple):
    """A declaration that one family is a special case of another. Either family may make it.

    If the outer family makes it, a fit with `restricted_values` fixed also counts as a fit of the
    inner family.

    Attributes:
        inner_family: The name of the special case.
        outer_family: The name of the more general family.
        restricted_values: The values of the extra parameters of `outer_family` in the special case.
        outer_parameter_names: The name in `outer_family` of each parameter of `inner_family` whose
            name differs. For a family with `regress_as`, the names are those of that
            reparametrisation.
    """

    inner_family: str
    outer_family: str
    restricted_values: Mapping[str, float] = {}
    outer_parameter_names: Mapping[str, str] = {}


class Dispersion(NamedTuple):
    """The dispersion parameter of a family.

    The log-likelihood is `-deviance / (2 * params[parameter] ** power)`, plus terms that do not
    depend on the mean.
    """

    parameter: str
    power: int


class RegularityLimit(NamedTuple):
    """The Fisher information is finite only while `parameter` is above `lower`."""

    parameter: str
    lower: float


class Truncation(NamedTuple):
    """Only responses with `low <= y <= high` are observed."""

    low: float = -math.inf
    high: float = math.inf

    def compute_intersection(self, other: "Truncation") -> "Truncation":
        """Return the limits that apply when both this truncation and `other` do."""
        return Truncation(max(self.low, other.low), min(self.high, other.high))


class AddedZeros(NamedTuple):
    """A point mass at 0, with the probability `params["zero"]`.

    Attributes:
        is_hurdle: Whether the point mass replaces the zeros of the base family.
        truncation: The limits that applied before the zeros were added.
    """

    is_hurdle: bool
    truncation: Truncation = Truncation()


class CensoringColumn(NamedTuple):
    """A data column that describes censoring.

    Attributes:
        side: "left" or "right" for a column of flags, or "interval" for one of upper bounds.
        name: The name of the column.
    """

    side: str
    name: str


class ObservationScheme(NamedTuple):
    """How a draw from the family becomes a row of data. The fields apply in the order listed.

    Attributes:
        zeros: The added point mass at 0, if any.
        truncation: The limits of the observed responses.
        censoring: One entry for each censoring column.
        entry_column: The name of the data column of entry times, under delayed entry.
    """

    zeros: AddedZeros | None = None
    truncation: Truncation = Truncation()
    censoring: tuple[CensoringColumn, ...] = ()
    entry_column: str | None = None


class MixtureComponent(NamedTuple):
    """One component of a mixture.

    Attributes:
        description: The description of the component alone, in its unnumbered parameter names.
        parameter_names: The mixture's name for each of the component's parameters.
        first_equal_index: The index of the first component that is the same model.
    """

    description: "ModelDescription"
    parameter_names: Mapping[str, str]
    first_equal_index: int


def append_component_number(name: str, number: int) -> str:
    """Return the mixture's name for parameter `name` of component `number`, counted from 1."""
    separator = "_" if name[-1].isdigit() else ""
    return f"{name}{separator}{number}"


@dataclass(frozen=True)
class ModelDescription:
    """The structure of a model. Parameter names are those of the model that it describes.

    Attributes:
        family: The name of the distribution inside all combinators. It defaults to `Model.name`.
        nestings: The families that this one contains or is contained in. Two built-in families with
            numeric responses are assumed to be non-nested unless either declares otherwise.
        scales: The scale of each unconstrained parameter that has a known one.
        dispersion: None if the family has none, if it has a linear predictor, or in a mixture.
        regularity_limits: The parameter bounds at and below which standard errors are invalid.
        links: One for each of `Model.predictors`, in the same order.
        observation: Added zeros, truncation, censoring and delayed entry.
        components: The components of a mixture, in the order of its `weights`.
        variance_parameters: The parameters of the distribution of any latent variables, such as
            random effects. The model's last column then holds the values of those variables.
    """

    family: str = ""
    nestings: tuple[FamilyNesting, ...] = ()
    scales: Mapping[str, EffectScale] = field(default_factory=dict)
    dispersion: Dispersion | None = None
    regularity_limits: tuple[RegularityLimit, ...] = ()
    links: tuple[Link, ...] = ()
    observation: ObservationScheme = field(default_factory=ObservationScheme)
    components: tuple[MixtureComponent, ...] = ()
    variance_parameters: tuple[str, ...] = ()
