"""The `Penalty` interface, and the addition of a penalty and priors to a `Likelihood`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxml.models.model import Model
from jaxml.objectives.density import Density, PenaltyTerm
from jaxml.objectives.l1 import L1Term
from jaxml.objectives.likelihood import Likelihood
from jaxml.parameters.layout import Layout
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime import tracing
from jaxml.runtime.arrays import Array

type LogTermFunction = Callable[[ParameterValues, Any], Array]
"""Maps `(params, columns)` to a term that is added to the log-likelihood."""


class Penalty:
    """The base class of penalties. A subclass overrides `create_term`, `create_l1_term` or both.

    Attributes:
        is_data_dependent: Whether its term reads all the rows at once, so that they must be dense
            and in memory.
    """

    is_data_dependent: ClassVar[bool] = False

    @property
    def has_shrinkage(self) -> bool:
        """Whether the penalty biases the estimates, so that standard errors do not apply."""
        return True

    @property
    def is_smooth(self) -> bool:
        """Whether `create_l1_term` returns None."""
        return True

    @property
    def is_strictly_convex(self) -> bool:
        """Whether the penalty is strictly convex in every coefficient."""
        return False

    def create_term(
        self, likelihood: Likelihood, model: Model, dtype: Any
    ) -> LogTermFunction | None:
        """Build the smooth part of the penalty.

        Args:
            likelihood: The likelihood without any penalty or prior.
            model: The model that is being fitted.
            dtype: The floating-point type of the fit.

        Returns:
            A JAX function from `(params, columns)` to minus that part, or None if there is none.
        """
        return None

    def create_l1_term(self, model: Model, layout: Layout) -> L1Term | None:
        """Build the non-smooth part of the penalty, which needs proximal Newton steps.

        Args:
            model: The model that is being fitted.
            layout: The layout of the position, to which the term's weights refer.

        Returns:
            The term, or None if the penalty is smooth.
        """
        return None


type PenaltyArgument = Penalty | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class FunctionPenalty(Penalty):
    """A penalty defined by a user's function. `function` takes the parameters by flat name."""

    function: Callable[[ParameterValues], Array]

    def __str__(self) -> str:
        return getattr(self.function, "__name__", str(self.function))

    def create_term(self, likelihood: Likelihood, model: Model, dtype: Any) -> LogTermFunction:
        return lambda params, columns: -jnp.sum(self.function(params))


def convert_to_penalty(penalty: PenaltyArgument | None, model: Model) -> Penalty | None:
    """Validate the `penalty=` argument, and wrap a plain function in a `FunctionPenalty`."""
    if penalty is None or isinstance(penalty, Penalty):
        return penalty
    if not callable(penalty):
        raise ValueError(
            f"penalty must be l1(...), l2(...), firth() or a function, not {penalty!r}"
        )
    return FunctionPenalty(model.structure.wrap_with_flat_input(penalty))


def add_penalty_and_priors(
    likelihood: Likelihood,
    model: Model,
    penalty: Penalty | None,
    prior: Callable[..., Array] | None,
    dtype: Any,
    prior_argument_types: Sequence[jax.ShapeDtypeStruct] = (),
) -> Likelihood:
    """Return `likelihood` with `penalty`, `prior` and `model.prior` added.

    A data-dependent penalty becomes `Likelihood.correction`, because it shifts the estimate but is
    left out of the information matrix. The other terms are summed into `Likelihood.penalty`.
    `prior` takes one further argument for each of `prior_argument_types`.
    """
    layout = likelihood.layout
    terms: list[LogTermFunction] = []
    if model_prior := model.prior:
        terms.append(lambda params, _: jnp.sum(model_prior(params)))
    if prior:
        terms.append(lambda params, arguments: jnp.sum(prior(params, *arguments)))
    data_term = None
    if penalty is not None and penalty.is_data_dependent:
        data_term = Density(penalty.create_term(likelihood, model, dtype), None, layout)
    elif penalty is not None and (term := penalty.create_term(likelihood, model, dtype)):
        terms.append(term)
    if not (terms or data_term):
        return likelihood
    combined_term: Any = terms[0] if terms else None
    if not all(isinstance(term, PenaltyTerm) for term in terms):
        params = layout.build_abstract_params(dtype)
        combined_term, _ = tracing.trace_function(
            lambda *args: sum(term(*args) for term in terms), params, list(prior_argument_types)
        )
    parameter_term = None if combined_term is None else Density(combined_term, None, layout)
    return dataclasses.replace(likelihood, penalty=parameter_term, correction=data_term)


@dataclasses.dataclass(frozen=True, eq=False)
class BoundPrior:
    """A prior with one member's `prior_args`."""

    function: Callable[..., Array]
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        return getattr(self.function, "__name__", str(self.function))

    def __call__(self, params: ParameterValues) -> Array:
        return self.function(params, *self.arguments)
