"""Links by name. A link is a `Constraint`: a map from the linear predictor onto a range."""

import math
import statistics
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxml.models.special.elementary import HALF_LOG_2PI, compute_log_cloglog_pair
from jaxml.models.special.normal import log_ndtr_pair
from jaxml.parameters.constraints import Constraint, Interval, Positive, Unit
from jaxml.runtime.arrays import Array, get_namespace


@dataclass(frozen=True)
class Probit(Interval):
    """The inverse probit link: p = P(Z <= unconstrained) for a standard normal Z."""

    def to_constrained(self, unconstrained: Array) -> Array:
        return _get_special_namespace(unconstrained).erfc(-unconstrained / math.sqrt(2)) / 2

    def to_unconstrained(self, value: Array) -> Array:
        return _get_special_namespace(value).ndtri(value)

    def compute_derivative(self, unconstrained: Array) -> Array:
        return np.exp(-(unconstrained**2) / 2 - HALF_LOG_2PI)

    def compute_log(self, unconstrained: Array) -> Array:
        return log_ndtr_pair(unconstrained)[0]

    def compute_log_pair(self, unconstrained: Array) -> tuple[Array, Array]:
        return log_ndtr_pair(unconstrained)


@dataclass(frozen=True)
class Cloglog(Interval):
    """The inverse complementary log-log link: p = 1 - exp(-exp(unconstrained))."""

    def to_constrained(self, unconstrained: Array) -> Array:
        return -get_namespace(unconstrained).expm1(-self._compute_capped_hazard(unconstrained))

    def to_unconstrained(self, value: Array) -> Array:
        xp = get_namespace(value)
        return xp.log(-xp.log1p(-value))

    def compute_derivative(self, unconstrained: Array) -> Array:
        hazard = self._compute_capped_hazard(unconstrained)
        return hazard * np.exp(-hazard)

    def compute_log(self, unconstrained: Array) -> Array:
        return compute_log_cloglog_pair(unconstrained)[0]

    def compute_log_pair(self, unconstrained: Array) -> tuple[Array, Array]:
        # The cap keeps log(1 - p), which is unused in a row with y = 1, from overflowing as p -> 1.
        max_log_hazard = np.log(np.finfo(unconstrained.dtype).max) - 10
        xp = get_namespace(unconstrained)
        return compute_log_cloglog_pair(xp.minimum(unconstrained, max_log_hazard))

    def _compute_capped_hazard(self, unconstrained: Array) -> Array:
        """Return `exp(unconstrained)`, capped where p already rounds to 1 to avoid overflow."""
        xp = get_namespace(unconstrained)
        return xp.exp(xp.minimum(unconstrained, 7))


def _compute_scalar_ndtri(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


_MAX_STDLIB_ELEMENT_COUNT = 1000
_STDLIB_SPECIAL = SimpleNamespace(
    erfc=np.vectorize(math.erfc, [float]), ndtri=np.vectorize(_compute_scalar_ndtri, [float])
)


def _get_special_namespace(array: Array) -> Any:
    """Return a namespace whose `erfc` and `ndtri` accept `array`.

    Importing `scipy.special` takes 0.1 s, so it is deferred, and small float64 arrays such as
    initial values use the standard library instead.
    """
    if isinstance(array, jax.Array):
        from jax.scipy import special as jax_special

        return jax_special
    if np.size(array) <= _MAX_STDLIB_ELEMENT_COUNT and np.result_type(array) == np.float64:
        return _STDLIB_SPECIAL
    from scipy import special

    return special


LINKS: dict[str, Constraint] = {
    "identity": Constraint(),
    "log": Positive(),
    "logit": Unit(),
    "probit": Probit(),
    "cloglog": Cloglog(),
}
