"""The `l1` and `l2` penalties, and their sum, the elastic net."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import containers
from jaxml.data.columns import convert_to_numeric
from jaxml.models.model import Model
from jaxml.objectives.l1 import L1Term
from jaxml.objectives.l2 import RidgeTerm
from jaxml.objectives.likelihood import Likelihood
from jaxml.parameters.layout import Layout
from jaxml.penalties.base import LogTermFunction, Penalty
from jaxml.runtime.arrays import Array, get_namespace, is_traced


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """The penalty that `l1` and `l2` return. Instances can be added with `+`.

    Attributes:
        l1: The l1 strength: a number, or a tuple with one for each column.
        l2: The l2 strength, in the same form, or a tracer.
        has_l1_term: Whether the sum includes a call to `l1`, even with strength 0. Every elastic
            net in a grid then penalises the same loss, which excludes the dispersion.
    """

    l1: Any = 0.0
    l2: Any = 0.0
    has_l1_term: bool = False

    def __add__(self, other: object) -> "ElasticNet":
        if not isinstance(other, ElasticNet):
            return NotImplemented
        return ElasticNet(
            l1=_add_strengths(self.l1, other.l1),
            l2=_add_strengths(self.l2, other.l2),
            has_l1_term=self.has_l1_term or other.has_l1_term,
        )

    def __str__(self) -> str:
        strengths = {"l1": self.l1, "l2": self.l2}
        terms = [
            f"{name}({_format_strength(strength)})"
            for name, strength in strengths.items()
            if np.any(strength)
        ]
        return " + ".join(terms) or "none"

    @property
    def has_shrinkage(self) -> bool:
        return bool(np.any(self.l1) or np.any(self.l2))

    @property
    def is_smooth(self) -> bool:
        return not (self.has_l1_term and self.has_shrinkage)

    @property
    def is_strictly_convex(self) -> bool:
        return bool(np.all(self.l2))

    def create_term(
        self, likelihood: Likelihood, model: Model, dtype: Any
    ) -> LogTermFunction | None:
        """Return the ridge term, or None if there is an `L1Term`.

        That includes the l2 part, because the lasso solver uses different coordinates.
        """
        if not self.is_smooth:
            return None
        strengths = _split_strength("l2", self.l2, model, likelihood.layout)
        arrays = tuple(get_namespace(value).asarray(value, dtype) for value in strengths.values())
        return RidgeTerm(arrays, likelihood.layout, _list_coefficients(model, likelihood.layout))

    def create_l1_term(self, model: Model, layout: Layout) -> L1Term | None:
        if self.is_smooth:
            return None
        if (build_penalised_mask(model, layout) & layout.link_scale_mask).any():
            raise ValueError(
                "l1 needs unconstrained coefficients, so that they can be zero; remove the "
                "constraint on coef"
            )
        l1_weights = _expand_strength("l1", self.l1, model, layout)
        l2_weights = _expand_strength("l2", self.l2, model, layout)
        return L1Term.create(l1_weights, l2_weights, model, layout)


def l1(strength: ArrayLike) -> ElasticNet:
    """Return the lasso penalty, `sum(strength * abs(coef))`, which sets coefficients to exactly 0.

    Unless it is fixed, a dispersion such as `sigma` is excluded from the penalised loss and
    estimated afterwards, so a linear model minimises RSS / 2 plus the penalty. Under softmax every
    class is penalised equally, so the choice of reference class does not matter.

    Args:
        strength: A non-negative number, or an array with one for each column of X, in order.

    Returns:
        A value for `penalty=`. Add `l2(...)` to it for the elastic net.

    Raises:
        ValueError: If `strength` is negative, not finite or traced, has more than one dimension, or
            is labelled (a mapping, or a pandas or xarray object).
    """
    if is_traced(strength):
        raise ValueError("l1 is for fit and fit_path; its strength cannot be traced")
    return ElasticNet(l1=_validate_strength("l1", strength), has_l1_term=True)


def l2(strength: ArrayLike) -> ElasticNet:
    """Return the ridge penalty, `sum(strength * coef**2) / 2`. scikit-learn's C is 1 / strength.

    Under softmax the coefficients are centred on their mean over all classes, so the choice of
    reference class does not matter.

    Args:
        strength: A non-negative number, or an array with one for each column of X, in order. In
            `solve` it may be traced, and is then not validated.

    Returns:
        A value for `penalty=`. Add `l1(...)` to it for the elastic net.

    Raises:
        ValueError: If `strength` is negative or not finite, has more than one dimension, or is
            labelled (a mapping, or a pandas or xarray object).
    """
    return ElasticNet(l2=strength if is_traced(strength) else _validate_strength("l2", strength))


def build_penalised_mask(model: Model, layout: Layout) -> Array:
    """Return a mask of the unconstrained coordinates that `l1` and `l2` penalise."""
    return layout.build_mask({name: True for name, _ in _list_coefficients(model, layout)})


def _list_coefficients(model: Model, layout: Layout) -> tuple[tuple[str, bool], ...]:
    """Return the name of each penalised parameter, and whether its last axis holds contrasts."""
    specs = tuple((predictor.coef_name, predictor.has_contrasts) for predictor in model.predictors)
    specs = specs or (("coef", False),)
    first_name, _ = specs[0]
    if first_name not in layout.slots:
        raise ValueError(f"l1 and l2 penalise a parameter named coef, and {model.name} has none")
    return specs


def _split_strength(name: str, strength: Any, model: Model, layout: Layout) -> dict[str, Array]:
    """Return, for each penalised parameter, its part of `strength`, shaped to broadcast with it."""
    shapes = {
        coef_name: layout.slots[coef_name].shape
        for coef_name, _ in _list_coefficients(model, layout)
    }
    strength = get_namespace(strength).asarray(strength)
    if not strength.ndim:
        return dict.fromkeys(shapes, strength)
    stop_indices = np.cumsum([math.prod(shape[:1]) for shape in shapes.values()])
    column_count = stop_indices[-1]
    if strength.shape != (column_count,):
        raise ValueError(
            f"the strength of {name} must be one number, or one for each of the {column_count} "
            f"columns without the intercept; it has shape {strength.shape}"
        )
    parts = get_namespace(strength).split(strength, stop_indices[:-1])
    return {
        coef_name: part.reshape(shape[:1] + (1,) * len(shape[1:]))
        for (coef_name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def _expand_strength(name: str, strength: Any, model: Model, layout: Layout) -> Array:
    """Return one strength for each unconstrained coordinate; 0 for those that are not penalised."""
    weights = np.zeros(layout.size)
    for coef_name, values in _split_strength(name, strength, model, layout).items():
        weights[layout.get_parameter_indices(coef_name)] = values
    return weights


def _validate_strength(name: str, strength: Any) -> float | tuple[float, ...]:
    """Validate `strength`, and return it in a hashable form."""
    if isinstance(strength, Mapping) or containers.get_indexes(strength):
        raise ValueError(
            f"the strength of {name} is not matched by label; pass an array in the order of the "
            "columns"
        )
    values = np.asarray(convert_to_numeric(f"the strength of {name}", strength), float)
    if values.ndim > 1 or not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(
            f"the strength of {name} must be finite and not negative, as one number or one for "
            f"each column; not {strength}"
        )
    return tuple(values.tolist()) if values.ndim else float(values)


def _add_strengths(first: Any, second: Any) -> Any:
    xp = get_namespace(first, second)
    total = xp.asarray(first) + xp.asarray(second)
    return total if is_traced(total) else _validate_strength("a penalty", total)


def _format_strength(strength: Any) -> str:
    if np.ndim(strength):
        return f"{min(strength):g} to {max(strength):g}"
    return f"{strength:g}"
