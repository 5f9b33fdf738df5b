"""Ordinal regression: P(y <= k) = F(cuts[k] - location), where location is a linear predictor."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from jaxml.data.columns import Column, Kind
from jaxml.models.combinators.interval_probability import compute_log_cdf_difference
from jaxml.models.combinators.regression import regression
from jaxml.models.description import EffectScale, ModelDescription
from jaxml.models.links import LINKS
from jaxml.models.model import Model, build_derived_model
from jaxml.models.tail_probabilities import LogTailPair, build_tail_fields, saturate_log_tails
from jaxml.parameters.constraints import ordered
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Array, Shape

_ORDINAL_LINK_NAMES = "logit", "probit", "cloglog"


def ordinal(link: Literal["logit", "probit", "cloglog"] = "logit") -> Model:
    """Return a regression model for ordered classes, P(y <= k) = F(cuts[k] - x @ coef).

    The classes are ordered by the levels of an ordered categorical, or by their numeric values.
    `cuts` replaces the intercept, and a positive coefficient favours the higher classes.

    Args:
        link: The inverse of F: "logit" for proportional odds, "probit", or "cloglog" for
            proportional hazards.

    Returns:
        A `Model` that takes `(X, y)`. Its predictions have one column of probabilities per class.

    Raises:
        ValueError: If `link` is unknown.
    """
    if link not in _ORDINAL_LINK_NAMES:
        raise ValueError(f"link must be one of {', '.join(_ORDINAL_LINK_NAMES)}; not {link!r}")
    return regression(build_derived_model(CumulativeLinkBuilder(link)), intercept=False)


@dataclass(frozen=True)
class CumulativeLinkBuilder:
    """The `ModelOrigin.builder` of the family inside `ordinal`."""

    link: str

    def __call__(self) -> Model:
        scale = EffectScale.PROBIT if self.link == "probit" else EffectScale.LOG
        return Model(
            functools.partial(_compute_log_prob, self.link),
            {"location": 0.0, "cuts": ordered([0.0])},
            name=f"ordinal {self.link}",
            description=ModelDescription(scales={"location": scale}),
            columns=(Column("y", Kind.CLASS, ordered=True),),
            sampler=functools.partial(_draw_response, self.link),
            mean=lambda params: jnp.exp(_compute_class_log_probs(self.link, params)),
            discrete=True,
            shapes=_get_parameter_shapes,
            regress_on="location",
            **build_tail_fields(functools.partial(_compute_log_tails, self.link)),
        )


def _compute_log_tails(link: str, params: ParameterValues, y: Array) -> LogTailPair:
    cuts = jnp.asarray(params["cuts"])
    # A masked sum is faster to differentiate than indexing, whose transpose is a scatter.
    cut = jnp.where(jnp.arange(len(cuts)) == jnp.clip(y // 1, 0, len(cuts) - 1), cuts, 0).sum()
    return saturate_log_tails(
        y < 0, y >= len(cuts), LINKS[link].compute_log_pair(cut - params["location"])
    )


def _compute_log_prob(link: str, params: ParameterValues, y: Array) -> Array:
    return compute_log_cdf_difference(
        _compute_log_tails(link, params, y - 1), _compute_log_tails(link, params, y)
    )


def _compute_class_log_probs(link: str, params: ParameterValues) -> Array:
    return jax.vmap(lambda y: _compute_log_prob(link, params, y))(
        jnp.arange(len(params["cuts"]) + 1)
    )


def _draw_response(link: str, key: Array, params: ParameterValues) -> Array:
    return jax.random.categorical(key, _compute_class_log_probs(link, params))


def _get_parameter_shapes(row_shapes: tuple[Shape, ...], class_count: int) -> Mapping[str, Shape]:
    return {"cuts": (class_count - 1,)}
