"""Random terms, as a model declares them, and the group data that they refer to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxml.models.model import Model
from jaxml.parameters.constraints import Constraint, Interval, Parameter, positive
from jaxml.parameters.linked_values import get_link_value
from jaxml.parameters.logistic import compute_sigmoid_pair
from jaxml.runtime.arrays import Array, Shape, get_namespace

MAX_DIAGNOSED_EFFECTS = 7
"""The maximum number of correlated effects for which a singular covariance is diagnosed. With more,
diagnosis takes minutes, because it profiles each undetermined correlation separately."""

_CORRELATION_INTERVAL = Interval(-1.0, 1.0)


class RandomTerm(NamedTuple):
    """Effects that are jointly normal across the levels of one grouping factor.

    Attributes:
        group_name: The name of the grouping factor.
        effect_labels: The name of each effect.
        targets: For each effect, the name of the parameter that it shifts. Linear predictors are
            named by `list_predictor_targets`.
    """

    group_name: str
    effect_labels: tuple[str, ...]
    targets: tuple[str, ...]

    @property
    def sd_names(self) -> list[str]:
        """The parameter name of each effect's standard deviation."""
        return [f"sd({label}|{self.group_name})" for label in self.effect_labels]

    @property
    def correlation_name(self) -> str:
        """The name of the correlation parameter, which is a vector for more than two effects."""
        return f"cor({','.join(self.effect_labels)}|{self.group_name})"

    @property
    def correlation_labels(self) -> list[str]:
        """The label of each correlation, in row-major order of the lower triangle."""
        labels = self.effect_labels
        row_indices, column_indices = np.tril_indices(len(labels), -1)
        return [
            f"cor({labels[first]},{labels[second]}|{self.group_name})"
            for first, second in zip(column_indices, row_indices, strict=True)
        ]

    def build_parameters(self) -> dict[str, Parameter]:
        """Return the standard deviation and correlation parameters by name."""
        parameters = dict.fromkeys(self.sd_names, positive(1.0))
        correlation_count = len(self.correlation_labels)
        if correlation_count == 1:
            parameters[self.correlation_name] = Parameter(0.0, _CORRELATION_INTERVAL)
        elif correlation_count > 1:
            parameters[self.correlation_name] = Parameter(
                np.zeros(correlation_count), CorrelationConstraint()
            )
        return parameters

    def compute_unconstrained(self, factor: Array) -> dict[str, Array]:
        """Return the unconstrained parameter values for the covariance `factor @ factor.T`.

        These are log standard deviations and logits of partial correlations. They are computed
        directly from `factor`, because a correlation may be too close to ±1 to represent as a
        float.
        """
        cholesky = np.linalg.qr(factor.T, "r").T
        cholesky *= np.sign(cholesky.diagonal())
        # tail_norms[i, j] is the norm of cholesky[i, j:].
        tail_norms = np.sqrt(np.cumsum(cholesky[:, ::-1] ** 2, axis=1)[:, ::-1])
        row, column = np.tril_indices(len(cholesky), -1)
        logits = 2 * np.arcsinh(cholesky[row, column] / tail_norms[row, column + 1])
        log_sds = dict(zip(self.sd_names, np.log(tail_norms[:, 0]), strict=True))
        return log_sds | {self.correlation_name: logits} if self.correlation_labels else log_sds

    def transform_normals(self, params: Mapping[str, Any], normals: Array) -> Array:
        """Map independent standard `normals`, shaped (effects, draws), to correlated effects."""
        sds = [params[name] for name in self.sd_names]
        correlated = (
            _build_cholesky(*self._compute_partial_correlations(params)) @ normals
            if self.correlation_labels
            else normals
        )
        return get_namespace(*sds).stack(sds)[:, None] * correlated

    def _compute_partial_correlations(self, params: Mapping[str, Any]) -> tuple[Array, Array]:
        """Return the partial correlations r and their complements sqrt(1 - r^2)."""
        link, link_value = get_link_value(params, self.correlation_name)
        if link.is_bounded:
            return _convert_logits(link_value.reshape(-1))
        partials = _convert_to_partial_correlations(link_value.reshape(-1))
        return partials, (1 - partials**2) ** 0.5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedModel(Model):
    """A model with random effects. Its functions are conditional on a last column of shifts.

    Attributes:
        random_terms: The terms that `varying` or a formula added.
    """

    random_terms: tuple[RandomTerm, ...]


def get_random_terms(model: Model) -> tuple[RandomTerm, ...]:
    return model.random_terms if isinstance(model, MixedModel) else ()


class GroupData(NamedTuple):
    """The data of a `RandomTerm`.

    Attributes:
        levels: The distinct group labels.
        codes: For each row, the index of its label in `levels`.
        design: The multiplier of each effect in each row, shaped (rows, effects).
    """

    levels: Array
    codes: Array
    design: Array

    def take_rows(self, row_indices: Array) -> "GroupData":
        return GroupData(self.levels, self.codes[row_indices], self.design[row_indices])


def compute_shifts(
    terms: Sequence[RandomTerm], groups: Sequence[GroupData], effects: Sequence[Array]
) -> Array:
    """Return the model's column of shifts, shaped (rows, targets).

    `groups` and `effects` have one entry per term. Each of `effects` is shaped (levels, effects).
    """
    targets = list_shift_targets(terms)
    shifts = np.zeros((len(groups[0].codes), len(targets)))
    for term, (_, codes, design), term_effects in zip(terms, groups, effects, strict=True):
        for target, multipliers, level_effects in zip(
            term.targets, design.T, term_effects.T, strict=True
        ):
            shifts[:, targets.index(target)] += multipliers * level_effects[codes]
    return shifts


def list_predictor_targets(coef_name: str, shape: Shape) -> list[str]:
    """Return the target names of a linear predictor whose value in one row has this `shape`."""
    return [f"{coef_name}[{index}]" for index in range(shape[0])] if shape else [coef_name]


def list_shift_targets(terms: Sequence[RandomTerm]) -> list[str]:
    """Return the distinct targets of `terms`, in the order of the columns of the shifts."""
    return list(dict.fromkeys(target for term in terms for target in term.targets))


@dataclass(frozen=True)
class CorrelationConstraint(Constraint):
    """The strict lower triangle of a correlation matrix, in row-major order.

    The unconstrained values are the logits of the partial correlations.
    """

    is_elementwise = False
    is_bounded = True

    def __str__(self) -> str:
        return "the correlations of a positive-definite matrix"

    def to_constrained(self, unconstrained: Array) -> Array:
        cholesky = _build_cholesky(*_convert_logits(unconstrained))
        return (cholesky @ cholesky.mT)[..., *np.tril_indices(cholesky.shape[-1], -1)]

    def to_unconstrained(self, value: Array) -> Array:
        return _CORRELATION_INTERVAL.to_unconstrained(_convert_to_partial_correlations(value))

    def compute_limit(self, unconstrained: Array, divergence_signs: Array) -> tuple[Array, Array]:
        limit, divergent_mask = super().compute_limit(unconstrained, divergence_signs)
        return limit, np.broadcast_to(divergent_mask.any(-1, keepdims=True), limit.shape)

    def list_marginal_constraints(self, shape: Shape) -> list[tuple[Constraint, Any]]:
        return _CORRELATION_INTERVAL.list_marginal_constraints(shape)


def _convert_logits(logits: Array) -> tuple[Array, Array]:
    """Return the correlations r and sqrt(1 - r^2), without cancellation as r approaches ±1."""
    probability, complement = compute_sigmoid_pair(logits)
    return probability - complement, 2 * (probability * complement) ** 0.5


def _fill_lower_triangle(entries: Array, fill_value: float) -> Array:
    """Return matrices with `entries` below the diagonal (row-major) and `fill_value` elsewhere."""
    size = math.isqrt(2 * entries.shape[-1]) + 1
    row, column = np.indices((size, size))
    entry_indices = np.where(column < row, row * (row - 1) // 2 + column, 0)
    return get_namespace(entries).where(column < row, entries[..., entry_indices], fill_value)


def _build_cholesky(partials: Array, complements: Array) -> Array:
    """Return the Cholesky factor of the correlation matrix with the partial correlations given.

    `complements` is sqrt(1 - partials^2). Each entry of the factor is its partial correlation times
    the product of the preceding complements in its row, which is the norm of the rest of the row.
    """
    xp = get_namespace(partials)
    partial_matrix = _fill_lower_triangle(partials, 0.0)
    # Sum logarithms: JAX takes far longer to compile the derivatives of a cumulative product.
    with np.errstate(divide="ignore"):
        log_complements = _fill_lower_triangle(xp.log(complements), 0.0)
    tail_norms = xp.exp(xp.cumsum(xp.roll(log_complements, 1, -1), -1))
    return (partial_matrix + np.eye(partial_matrix.shape[-1])) * tail_norms


def _convert_to_partial_correlations(correlations: Array) -> Array:
    """Return the correlation of each pair of effects i > j conditional on the effects before j."""
    xp = get_namespace(correlations)
    matrix = _fill_lower_triangle(correlations, 0.0)
    size = matrix.shape[-1]
    for index in range(size - 2):
        trailing_mask = np.tri(size, k=-1, dtype=bool) & (np.arange(size) > index)
        column = matrix[..., index, None]
        scale = xp.where(trailing_mask, (1 - column**2) * (1 - column.mT**2), 1) ** 0.5
        matrix = xp.where(trailing_mask, (matrix - column * column.mT) / scale, matrix)
    return matrix[..., *np.tril_indices(size, -1)]
