"""`compare`: a gradient-based fit, checked against the model's closed-form estimates."""

import dataclasses
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxml.estimation.fit import fit_without_warning
from jaxml.estimation.options import FitOptions
from jaxml.estimation.pipeline import warn_if_not_converged
from jaxml.models.model import Model
from jaxml.results.fit import Fit
from jaxml.runtime.display import format_number, format_text_table
from jaxml.simulation.start import choose_start


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printing it shows both sets of estimates in one table.

    Attributes:
        fit: The gradient-based fit.
        closed_form: The closed-form estimates, with the structure of `fit.params`.
        start: The initial values of `fit`, with the same structure.
    """

    fit: Fit
    closed_form: dict[str, Any]
    start: dict[str, Any]

    @property
    def gradient(self) -> dict[str, Any]:
        """The estimates of the gradient-based fit."""
        return self.fit.params

    @property
    def difference(self) -> dict[str, Any]:
        """`gradient` minus `closed_form`, for each parameter."""
        structure = self.fit.model.structure
        estimates = structure.flatten_tree(self.gradient)
        reference = structure.flatten_tree(self.closed_form)
        return structure.build_tree(
            {name: value - reference[name] for name, value in estimates.items()}
        )

    @property
    def n_steps(self) -> int:
        """The number of steps that the optimiser took."""
        return int(self.fit.n_steps)

    def __repr__(self) -> str:
        model = self.fit.model

        def format_column(params: dict[str, Any], digit_count: int) -> list[str]:
            values_by_name = model.structure.flatten_tree(params)
            return [
                format_number(entry, digit_count)
                for name in model.params
                for entry in np.ravel(values_by_name[name])
            ]

        rows = zip(
            self.fit.labels,
            format_column(self.start, 6),
            format_column(self.gradient, 12),
            format_column(self.closed_form, 12),
            format_column(self.difference, 2),
            strict=True,
        )
        table = format_text_table([("", "start", "gradient", "closed form", "difference"), *rows])
        return f"{model.name}\n{table}\n{self.fit.message}"


def compare(
    model: Model, *data: Any, weights: ArrayLike | None = None, **options: Unpack[FitOptions]
) -> Comparison:
    """Fit `model` with the optimiser, and compare the estimates with its closed form.

    The optimiser starts from `init`, or else from the model's declared initial values, which do not
    depend on the data. An initial value that is already at the closed-form estimate is moved away.

    Args:
        model: A `Model` that has a closed form.
        *data: The model's data, as for `fit`.
        weights: How often each row occurred.
        **options: Options of `fit`, except `fixed`, `penalty` and `prior`.

    Returns:
        A `Comparison` with `gradient`, `closed_form`, `difference`, `start`, `n_steps` and `fit`.

    Raises:
        ValueError: If `model` has no closed form; if `fixed`, `penalty` or `prior` is given; or if
            the data are invalid.
    """
    if not isinstance(model, Model):
        raise ValueError("compare needs a Model with a closed form")
    if options.get("fixed") or any(options.get(name) is not None for name in ("penalty", "prior")):
        raise ValueError("the closed form does not support fixed=, penalty= or prior=; use fit")
    closed_form = model.closed_form(*data, weights=weights)
    start = choose_start(model, data, options.get("init"), closed_form)
    fit = fit_without_warning(model, data, weights, options | {"init": start.init})
    return Comparison(fit=warn_if_not_converged(fit), closed_form=closed_form, start=start.params)
