"""Adaptation of a model's functions to a model with different parameters or columns."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxml.models.model import Model

ArgumentTransform = Callable[..., tuple[Any, ...]]


def adapt_model(model: Model, transform: ArgumentTransform, **changes: Any) -> Model:
    """Return `model` with `changes`, and with `transform` applied to its functions' arguments.

    `transform` receives `(params, *row)` for the density and the tails, and `(params, *covariates)`
    for the mean and the sampler.
    """

    def wrap_function(function: Callable[..., Any] | None) -> Callable[..., Any] | None:
        return function and (lambda *arguments: function(*transform(*arguments)))

    sampler = model.sampler
    functions: dict[str, Any] = {
        "log_prob": wrap_function(model.log_prob),
        "log_cdf": wrap_function(model.log_cdf),
        "log_sf": wrap_function(model.log_sf),
        "mean": wrap_function(model.mean),
        "sampler": sampler and (lambda key, *arguments: sampler(key, *transform(*arguments))),
    }
    return dataclasses.replace(model, **(functions | changes))
