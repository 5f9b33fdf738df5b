"""The check that the restricted fit's model is a special case of the full fit's.

Each parameter of a family ranges over an affine space of vectors, with one value per row on its
link scale. The models are nested if each space of the restricted fit is contained in the matching
space of the full fit. A pair that cannot be decided is accepted.

The `_find_*_violation` functions return the reason that the models are not nested, or None. The
`_iter_*_violations` functions yield each reason that depends on the data, with the mask of the
members of a chunk to which it applies. As in `spans`, a member axis of length 1 is shared.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset
from jaxml.hypotheses import spans
from jaxml.hypotheses.null_identification import count_mixture_components, format_unidentified_error
from jaxml.hypotheses.validity import Violations, record_violation
from jaxml.inference import member_chunks
from jaxml.models.description import AddedZeros, FamilyNesting, ModelDescription
from jaxml.models.model import Model
from jaxml.parameters.constraints import Constraint, Ordered, Unit
from jaxml.parameters.predictor import Predictor
from jaxml.results.estimates import Estimates
from jaxml.results.observations import get_truncation
from jaxml.runtime.arrays import Array, is_sparse

_MAX_ROW_COUNT = 20_000
_MAX_PATTERN_COUNT = 100
_BOUNDARY_POSITION = 700.0
"""The value on the link scale that stands for infinity, that is, for the boundary of a range."""

_ZERO_KEY = "zero", 0
"""The key of the probability of added zeros, in a hurdle or zero-inflated model."""

_ALL_MEMBERS = np.ones(1, bool)


class _AffineSpace(NamedTuple):
    """The values `offset + basis @ b`, for any `b`, that one parameter can take in the rows.

    Attributes:
        link: The map from these values to the parameter.
        offset: The contribution of offsets and fixed values, with shape (members, rows).
        basis: The columns of the estimated coefficients, as (members, rows, coefficients).
        estimate: The fitted `b`, with shape (members, coefficients).
    """

    link: Constraint
    offset: Array
    basis: Array
    estimate: Array


_SpacesByEntry = dict[tuple[str, int], _AffineSpace]
"""The space of each (parameter name, index within the parameter)."""

type _ChunkViolations = Iterator[tuple[str, Array]]


@dataclasses.dataclass(frozen=True)
class _RowSelection:
    """The rows on which the members of a chunk are compared.

    Attributes:
        used_mask: (members, rows). Which of `indices` have a non-zero weight; None if all do.
    """

    indices: Array
    used_mask: Array | None = None

    def take_rows(self, column: Array) -> Array:
        """Replace each unused row by a used one, which changes neither a span nor the patterns."""
        if is_sparse(column):
            column = column.tocsr()[self.indices].toarray()[None]
        elif len(self.indices) < column.shape[1]:
            column = column[:, self.indices]
        if self.used_mask is None:
            return column
        member_indices = np.arange(len(self.used_mask)) % len(column)
        used_rows = column[member_indices, self.used_mask.argmax(1)]
        used_mask = self.used_mask if column.ndim == 2 else self.used_mask[..., None]
        return np.where(used_mask, column, used_rows[:, None])


def find_nesting_violations(
    restricted: Estimates, full: Estimates, member_mask: Array
) -> Violations:
    """Find the members of `member_mask` in which `restricted` is no regular special case of `full`.

    Raises:
        ValueError: If the models are not nested, whatever the data.
    """
    reason = _find_truncation_violation(restricted.model, full.model) or _find_component_violation(
        restricted.model, full.model
    )
    if reason:
        raise ValueError(_format_nesting_error(reason))
    fits = restricted, full
    violations: dict[str, Array] = {}
    chunks = member_chunks.iter_aligned_chunks(
        [fit._state for fit in fits],
        [list_predictor_columns(fit.model.predictors) for fit in fits],
        member_mask,
    )
    for member_indices, datasets in chunks:
        rows = _select_rows(datasets)
        inner_spaces, outer_spaces = (
            dict(_iter_parameter_spaces(fit, member_indices, dataset, rows))
            for fit, dataset in zip(fits, datasets, strict=True)
        )
        for message, mask in _iter_space_violations(restricted, full, inner_spaces, outer_spaces):
            violating_indices = member_indices[np.broadcast_to(mask, member_indices.shape)]
            record_violation(violations, message, violating_indices, len(member_mask))
    if not violations and (reason := restricted._find_nesting_violation(full)):
        raise ValueError(_format_nesting_error(reason))
    return violations


def list_predictor_columns(predictors: Sequence[Predictor]) -> list[int]:
    """List the indices of the designs and offsets of `predictors`."""
    return [
        index
        for predictor in predictors
        for index in (predictor.design_index, predictor.offset_index)
        if index is not None
    ]


def _format_nesting_error(reason: str) -> str:
    return f"the fits are not nested: {reason}. Compare them with aic_table"


def _find_truncation_violation(inner: Model, outer: Model) -> str | None:
    inner_limits = get_truncation(inner)
    outer_limits = get_truncation(outer)
    if inner_limits == outer_limits:
        return None
    return (
        f"the restricted fit is truncated to [{inner_limits.low:g}, {inner_limits.high:g}], and "
        f"the full one to [{outer_limits.low:g}, {outer_limits.high:g}]"
    )


def _find_component_violation(inner: Model, outer: Model) -> str | None:
    """Check that each component of the mixture `inner` nests in a component of `outer`."""
    inner_components = [component.description for component in inner.description.components]
    outer_components = [component.description for component in outer.description.components]
    if not (inner.is_builtin and outer.is_builtin):
        return None
    if count_mixture_components(inner.description) > count_mixture_components(outer.description):
        return "the restricted fit has more mixture components"
    if any(component.components for component in (*inner_components, *outer_components)):
        return None
    for component in inner_components:
        if not any(
            (
                component.family == candidate.family
                or _find_declared_nesting(component.family, component, candidate)
            )
            and component.observation.truncation == candidate.observation.truncation
            for candidate in outer_components
        ):
            return (
                f"no component of the full mixture contains the restricted fit's {component.family}"
            )
    return None


def _iter_space_violations(
    restricted: Estimates,
    full: Estimates,
    inner_spaces: _SpacesByEntry,
    outer_spaces: _SpacesByEntry,
) -> _ChunkViolations:
    """Check the families of the fits, and then the affine space of each parameter."""
    inner = restricted.model
    outer = full.model
    inner_family = inner.description.family
    outer_family = outer.description.family
    family_message = _format_nesting_error(f"{inner_family} is no special case of {outer_family}")
    is_same_family = inner_family == outer_family
    is_builtin = inner.is_builtin and outer.is_builtin
    has_complete_nestings = _has_complete_nestings(inner) and _has_complete_nestings(outer)
    can_compare_zeros = inner.discrete and (is_same_family or has_complete_nestings)
    inner_zeros = inner.description.observation.zeros
    outer_zeros = outer.description.observation.zeros
    if can_compare_zeros and inner_zeros != outer_zeros:
        yield from _align_zeros(inner_spaces, outer_spaces, inner_zeros, outer_zeros)
    classes = restricted._encoder.classes
    is_multiclass = classes is not None and len(classes) > 2
    has_cut_points = inner.has_cut_points or outer.has_cut_points
    if is_builtin and not is_same_family and has_cut_points and is_multiclass:
        yield family_message, _find_ordinal_mismatches(inner_spaces, outer_spaces, outer)
    nesting = _find_declared_nesting(inner_family, inner.description, outer.description)
    if nesting:
        inner_spaces = {
            (nesting.outer_parameter_names.get(name, name), index): space
            for (name, index), space in inner_spaces.items()
        }
    elif not is_same_family:
        if has_complete_nestings:
            reduced_family = _find_reduced_family(inner.description, inner_spaces)
            nesting = _find_declared_nesting(reduced_family, inner.description, outer.description)
            if nesting is None and reduced_family != outer_family:
                yield family_message, _ALL_MEMBERS
                return
        # The two fits have different parameters, so only the restriction can be compared by name.
        restricted_spaces = _build_restricted_spaces(nesting, outer_spaces)
        yield from _iter_subspace_violations(restricted_spaces, outer_spaces)
        yield from _iter_column_violations(inner_spaces, outer_spaces, outer)
        return
    restricted_spaces = _build_restricted_spaces(nesting, outer_spaces)
    inner_spaces |= restricted_spaces
    if inner_spaces.keys() != outer_spaces.keys():
        yield from _iter_subspace_violations(restricted_spaces, outer_spaces)
        yield from _iter_column_violations(inner_spaces, outer_spaces, outer)
        return
    yield from _iter_subspace_violations(inner_spaces, outer_spaces)
    for key, space in inner_spaces.items():
        yield from _iter_slope_violations(key[0], space, outer_spaces[key])


def _find_ordinal_mismatches(
    inner_spaces: _SpacesByEntry, outer_spaces: _SpacesByEntry, outer: Model
) -> Array:
    """Return the mask of the members in which two different models of classes are not nested.

    Ordinal models with different links agree only if the predictor is constant. Softmax contains an
    ordinal model only if it is saturated: free for every covariate pattern.
    """
    indicators = _build_pattern_indicators(inner_spaces)
    varying_mask = indicators[..., 1:].any((1, 2))
    if outer.has_cut_points:
        return varying_mask
    saturated_mask = _ALL_MEMBERS
    for space in outer_spaces.values():
        saturated_mask = saturated_mask & spans.find_spanned_members(space.basis, indicators)
    return varying_mask & ~saturated_mask


def _iter_slope_violations(name: str, inner: _AffineSpace, outer: _AffineSpace) -> _ChunkViolations:
    """Check for a null that fixes `name` at its boundary, where its slopes have no effect.

    A regression on the levels of one factor is accepted, because it is equivalent to a separate
    parameter for each level, each of them at the boundary.
    """
    if not inner.link.is_bounded or outer.basis.shape[2] < 2:
        return
    boundary_mask = np.all(np.abs(inner.offset) == _BOUNDARY_POSITION, axis=1)
    if boundary_mask.any():
        pattern_counts = spans.encode_patterns(outer.basis).max(1) + 1
        message = format_unidentified_error(
            f"under the null, {name} is at the edge of its range, where the slopes of its "
            "regression are not identified"
        )
        yield message, boundary_mask & (pattern_counts > np.linalg.matrix_rank(outer.basis))


def _align_zeros(
    inner_spaces: _SpacesByEntry,
    outer_spaces: _SpacesByEntry,
    inner_zeros: AddedZeros | None,
    outer_zeros: AddedZeros | None,
) -> list[tuple[str, Array]]:
    """Make the `_ZERO_KEY` spaces comparable, in place, and return any violation."""
    if outer_zeros and outer_zeros.is_hurdle:
        # A hurdle can reproduce the other model's probabilities of zero only if it has a free
        # probability for each covariate pattern.
        zero_space = outer_spaces.pop(_ZERO_KEY)
        indicators = _build_pattern_indicators(inner_spaces)
        saturated_mask = spans.find_spanned_members(zero_space.basis, indicators)
        inner_spaces.pop(_ZERO_KEY, None)
        reason = "the hurdle cannot give each row the restricted fit's zeros"
        return [(_format_nesting_error(reason), ~saturated_mask)]
    if inner_zeros and inner_zeros.is_hurdle:
        reason = "a hurdle allows fewer zeros than its family has, and the full fit does not"
        return [(_format_nesting_error(reason), _ALL_MEMBERS)]
    row_count = next(iter(inner_spaces.values())).offset.shape[1]
    for spaces in (inner_spaces, outer_spaces):
        spaces.setdefault(
            _ZERO_KEY, _build_constant_space(Unit(), -math.inf, is_fixed=True, row_count=row_count)
        )
    return []


def _build_pattern_indicators(spaces: _SpacesByEntry) -> Array:
    """Return an indicator column for each of the first `_MAX_PATTERN_COUNT` covariate patterns.

    A pattern is a distinct row of all the bases and offsets in `spaces`.
    """
    codes = spans.encode_patterns(spans.stack_columns(_list_space_columns(spaces)))
    return 1.0 * (codes[..., None] == np.arange(min(int(codes.max()) + 1, _MAX_PATTERN_COUNT)))


def _list_space_columns(spaces: _SpacesByEntry) -> list[Array]:
    return [array for space in spaces.values() for array in (space.basis, space.offset)]


def _iter_column_violations(
    inner_spaces: _SpacesByEntry, outer_spaces: _SpacesByEntry, outer: Model
) -> _ChunkViolations:
    """Check that the full fit's columns span the restricted fit's, whatever their families."""
    if not set(outer.covariate_indices) <= set(list_predictor_columns(outer.predictors)):
        return
    columns = _list_space_columns(outer_spaces)
    outer_basis = spans.stack_columns([np.ones((1, columns[0].shape[1])), *columns])
    reason = "the restricted fit has a column that the full one cannot express"
    for space in inner_spaces.values():
        yield _format_nesting_error(reason), ~spans.find_spanned_members(outer_basis, space.basis)


def _iter_subspace_violations(
    inner_spaces: _SpacesByEntry, outer_spaces: _SpacesByEntry
) -> _ChunkViolations:
    for key, space in inner_spaces.items():
        reason = (
            f"the restricted fit lets {key[0]} take values that the full one cannot, through its "
            "columns, offset, link or fixed values"
        )
        yield _format_nesting_error(reason), ~_find_subspace_members(space, outer_spaces[key])


def _build_restricted_spaces(
    nesting: FamilyNesting | None, outer_spaces: _SpacesByEntry
) -> _SpacesByEntry:
    """Return the constant space of each parameter that `nesting` restricts to one value."""
    spaces = {}
    for name, value in (nesting.restricted_values if nesting else {}).items():
        outer_space = outer_spaces[name, 0]
        spaces[name, 0] = _build_constant_space(
            outer_space.link,
            outer_space.link.to_unconstrained(np.float64(value)),
            is_fixed=True,
            row_count=outer_space.offset.shape[1],
        )
    return spaces


def _find_reduced_family(description: ModelDescription, spaces: _SpacesByEntry) -> str:
    """Return the special case to which a fit's fixed values reduce its family, or that family."""

    def is_fixed_at(name: str, value: float) -> bool:
        space = spaces.get((name, 0))
        if space is None or space.basis.size:
            return False
        return np.allclose(space.offset, space.link.to_unconstrained(np.float64(value)))

    for nesting in description.nestings:
        restrictions = nesting.restricted_values.items()
        is_restricted = all(is_fixed_at(name, value) for name, value in restrictions)
        if nesting.outer_family == description.family and is_restricted:
            return nesting.inner_family
    return description.family


def _find_declared_nesting(
    inner_family: str, inner: ModelDescription, outer: ModelDescription
) -> FamilyNesting | None:
    for nesting in (*inner.nestings, *outer.nestings):
        if nesting.inner_family == inner_family and nesting.outer_family == outer.family:
            return nesting
    return None


def _has_complete_nestings(model: Model) -> bool:
    """Return whether `model` is a built-in numeric family. These declare all their `nestings`."""
    is_numeric = model.columns[model.response].kind in (Kind.NUMBER, Kind.LIMIT)
    return model.is_builtin and is_numeric and not model.description.components


def _select_rows(datasets: Sequence[Dataset]) -> _RowSelection:
    """Select at most `_MAX_ROW_COUNT` rows of non-zero weight.

    Subsampling rejects no valid pair, because nested models are nested on any subset of the rows.
    """
    row_counts = [
        column.shape[0 if is_sparse(column) else 1]
        for dataset in datasets
        for column in dataset.columns
        if column is not None
    ]
    if not row_counts:
        return _RowSelection(np.zeros(1, int))
    # The fits have the same rows, so any further rows of one fit are padding.
    used_mask = np.ones((1, min(row_counts)), bool)
    for dataset in datasets:
        if dataset.weights is not None:
            used_mask = dataset.weights[:, : min(row_counts)] != 0
    row_indices = np.flatnonzero(used_mask.any(0))
    if len(row_indices) > _MAX_ROW_COUNT:
        row_indices = np.random.default_rng(0).choice(row_indices, _MAX_ROW_COUNT, replace=False)
    used_mask = used_mask[:, row_indices]
    return _RowSelection(row_indices, None if used_mask.all() else used_mask)


def _iter_parameter_spaces(
    fit: Estimates, member_indices: Array, dataset: Dataset, rows: _RowSelection
) -> Iterator[tuple[tuple[str, int], _AffineSpace]]:
    """Yield the items of a `_SpacesByEntry`: first the linear predictors, then the constants."""
    model = fit.model
    layout = fit._encoder.layout
    fixed_mask = fit._state.fixed_mask
    position = fit._state.solution.position[member_indices]
    with np.errstate(all="ignore"):
        params = layout.unpack_params(position)
    for predictor, link in zip(model.predictors, model.description.links, strict=True):
        coefs = np.hstack(
            [np.reshape(params[name], (len(position), -1)) for name in predictor.parameter_names]
        )
        spaces = _iter_predictor_spaces(fit, predictor, link.function, coefs, dataset, rows)
        for index, space in enumerate(spaces):
            yield (link.parameter, index), space
    predictor_mask = layout.build_predictor_mask(model.predictors)
    for name, slot in layout.slots.items():
        if (
            predictor_mask[slot.unconstrained_slice].all()
            or name in model.description.variance_parameters
        ):
            continue
        constraint = slot.constraint
        unconstrained = position[:, slot.unconstrained_slice]
        if layout.fixed_mask[slot.unconstrained_slice].all():
            constraint = model.params[name].constraint
            with np.errstate(all="ignore"):
                unconstrained = constraint.to_unconstrained(np.asarray(params[name]))
        for index, values in enumerate(np.reshape(unconstrained, (len(position), -1)).T):
            is_fixed = fixed_mask[slot.unconstrained_offset + index]
            entry_link = constraint.select_entries(slot.shape, index)
            space = _build_constant_space(entry_link, values, is_fixed, len(rows.indices))
            yield (name, index), space


def _iter_predictor_spaces(
    fit: Estimates,
    predictor: Predictor,
    link: Constraint,
    coefs: Array,
    dataset: Dataset,
    rows: _RowSelection,
) -> Iterator[_AffineSpace]:
    """Yield the space of each output of `predictor`, given each member's flattened `coefs`."""
    layout = fit._encoder.layout
    ones = np.ones((1, len(rows.indices)))
    design = rows.take_rows(dataset.columns[predictor.design_index])
    design = spans.stack_columns([ones, design] if predictor.intercept_name else [design])
    offset = 0 * ones
    if predictor.offset_index is not None:
        offset = offset + rows.take_rows(dataset.columns[predictor.offset_index])
    coef_shape = design.shape[2], math.prod(layout.slots[predictor.coef_name].shape[1:])
    coefs = coefs.reshape(len(coefs), *coef_shape)
    indices = [layout.get_parameter_indices(name) for name in predictor.parameter_names]
    fixed_masks = fit._state.fixed_mask[np.concatenate(indices, axis=None)].reshape(coef_shape)
    has_free_cuts = any(slot.constraint == Ordered() for slot in layout.slots.values())
    for output_index, fixed_mask in enumerate(fixed_masks.T):
        fixed_coefs = _collapse_equal_members(coefs[:, fixed_mask, output_index])
        estimate = coefs[:, ~fixed_mask, output_index]
        basis = design[..., ~fixed_mask] if fixed_mask.any() else design
        if has_free_cuts:
            # Free cut points can all shift together, which is equivalent to an intercept column.
            basis = spans.stack_columns([basis, ones])
            estimate = np.pad(estimate, ((0, 0), (0, 1)))
        fixed_part = np.matvec(design[..., fixed_mask], fixed_coefs) if fixed_coefs.any() else 0
        yield _AffineSpace(link, offset + fixed_part, basis, estimate)


def _collapse_equal_members(values: Array) -> Array:
    """Shorten the member axis to length 1 if all members are equal, so that checks are shared."""
    return values[:1] if np.all(values == values[:1]) else values


def _build_constant_space(
    link: Constraint, values: Array, is_fixed: bool, row_count: int
) -> _AffineSpace:
    """Build the space of a parameter whose unconstrained value is the same in a member's rows."""
    values = np.nan_to_num(values, posinf=_BOUNDARY_POSITION, neginf=-_BOUNDARY_POSITION)
    values = np.reshape(values, (-1, 1))
    if is_fixed:
        offset = _collapse_equal_members(values).repeat(row_count, 1)
        return _AffineSpace(link, offset, np.ones((1, row_count, 0)), values[:, :0])
    return _AffineSpace(link, np.zeros((1, row_count)), np.ones((1, row_count, 1)), values)


def _find_subspace_members(inner: _AffineSpace, outer: _AffineSpace) -> Array:
    """Return the mask of the members in which `outer` contains `inner`, or that are undecided."""
    outer_norm = spans.compute_column_norms(outer.offset)
    if inner.link == outer.link:
        offset_norm = spans.compute_column_norms(inner.offset) + outer_norm
        offset_difference = (inner.offset - outer.offset)[..., None]
        offset_mask = spans.find_spanned_members(outer.basis, offset_difference, offset_norm)
        return offset_mask & spans.find_spanned_members(outer.basis, inner.basis)
    subspace_mask = _ALL_MEMBERS
    if not (inner.link.is_elementwise and outer.link.is_elementwise):
        return subspace_mask
    # Different links can still agree, as they do on a constant or on the levels of one factor.
    # Test the estimate and a random point of `inner` near it.
    column_scales = np.abs(inner.basis).max(1, initial=np.finfo(float).tiny)
    coefs = np.random.default_rng(0).uniform(0.5, 1, column_scales.shape[1]) / column_scales
    perturbation = np.matvec(inner.basis, coefs)
    perturbation *= 0.5 / np.abs(perturbation).max(1, initial=1.0, keepdims=True)
    estimate = inner.offset + np.matvec(inner.basis, inner.estimate)
    for values in (estimate, estimate - perturbation):
        with np.errstate(all="ignore"):
            constrained = inner.link.to_constrained(values)
            target = outer.link.to_unconstrained(constrained) - outer.offset
            round_trip_error = np.abs(inner.link.to_unconstrained(constrained) - values)
            accurate_mask = np.isfinite(target) & (round_trip_error < 1e-9)
        subspace_mask = subspace_mask & spans.find_spanned_members(
            outer.basis * accurate_mask[..., None],
            np.where(accurate_mask, target, 0)[..., None],
            outer_norm,
        )
    return subspace_mask
