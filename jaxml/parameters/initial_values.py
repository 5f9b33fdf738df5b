"""The layout and initial positions, from declared parameters, `init=`, `fixed=` and `starts=`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxml.data import checks
from jaxml.data.conversion import replace_masked_with_nan
from jaxml.parameters.constraints import Constraint, Fixed, Parameter, Simplex, SimplexWithZeros
from jaxml.parameters.layout import Layout, Slot, build_layout
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.pytrees import ParameterStructure, check_not_complex
from jaxml.runtime.arrays import Array, Shape, get_namespace, is_traced


def build_layout_and_position(
    declarations: Mapping[str, Parameter],
    init: ParameterValues,
    fixed: ParameterValues,
    member_count: int,
) -> tuple[Layout, Array, Array, Array]:
    """Combine the declared parameters with `init=` and `fixed=`. Values may be traced.

    Args:
        declarations: The model's parameters by flat name.
        init: Initial values by flat name. A `Parameter` also replaces the declared constraint.
        fixed: Fixed values by flat name. Here and in `init`, a None entry has no effect.
        member_count: The length of the member axis that a value may have.

    Returns:
        The layout; the initial position, with a member axis if any value has one; the mask of the
        fixed coordinates; and the mask of the coordinates that `init` sets.

    Raises:
        ValueError: If a name is unknown, or a value is complex, out of range or of the wrong shape.
    """
    checks.check_parameter_names("init", init, declarations)
    checks.check_parameter_names("fixed", fixed, declarations)
    for name, value in (*init.items(), *fixed.items()):
        check_not_complex(name, value)
    constraints = {
        name: (init[name] if isinstance(init.get(name), Parameter) else parameter).constraint
        for name, parameter in declarations.items()
    }
    init = {
        name: value.start if isinstance(value, Parameter) else value for name, value in init.items()
    }
    shapes = {name: np.shape(parameter.start) for name, parameter in declarations.items()}
    layout = build_layout(
        tuple(
            (name, _choose_constraint(name, constraints[name], shape, fixed.get(name)), shape)
            for name, shape in shapes.items()
        )
    )
    segments = []
    fixed_mask = np.zeros(layout.size, bool)
    init_mask = np.zeros(layout.size, bool)
    for name, slot in layout.slots.items():
        value = _convert_to_floats(declarations[name].start)
        constraint = constraints[name]
        constraint.check_shape(name, slot.shape)
        if init.get(name) is not None:
            value, init_mask[slot.unconstrained_slice] = _apply_override(
                "init", slot, value, init[name], member_count
            )
        if isinstance(slot.constraint, SimplexWithZeros):
            constraint = slot.constraint
            fixed_mask[slot.unconstrained_slice] = slot.constraint.fixed_mask.ravel()
        elif fixed.get(name) is not None:
            value, fixed_mask[slot.unconstrained_slice] = _apply_override(
                "fixed", slot, value, fixed[name], member_count
            )
        segments.append(_convert_to_coordinates(slot, constraint, value, is_per_member=True))
    xp = get_namespace(*segments)
    if batch_shape := max((segment.shape[:-1] for segment in segments), key=len):
        segments = [
            xp.broadcast_to(segment, (*batch_shape, segment.shape[-1])) for segment in segments
        ]
    return layout, xp.concatenate(segments, axis=-1), fixed_mask, init_mask


def build_initial_positions(
    starts: Any, structure: ParameterStructure, layout: Layout, member_count: int = 1
) -> Array | int | None:
    """Validate `starts=`, and convert its values to unconstrained positions.

    Returns:
        None or a positive count, if `starts` is one. Otherwise an array of shape
        (start count, layout.size), after a member axis if any value has one. It is NaN where
        `starts` gives no value, and infinite where a member's value is out of range.
    """
    if starts is None:
        return None
    if isinstance(starts, int | np.integer) and starts > 0 and starts is not True:
        return int(starts)
    if np.isscalar(starts):
        raise ValueError(f"starts must be a positive count or values by name, not {starts!r}")
    values = {
        name: value for name, value in structure.flatten_tree(starts).items() if value is not None
    }
    for name, value in values.items():
        check_not_complex(name, value)
    values = {name: _convert_to_floats(value) for name, value in values.items()}
    checks.check_parameter_names("starts", values, layout.slots)
    has_member_axis = {
        name: member_count > 1 and value.ndim == len(layout.slots[name].shape) + 2
        for name, value in values.items()
    }
    start_count = max(
        (value.shape[has_member_axis[name]] for name, value in values.items() if value.ndim),
        default=1,
    )
    if not start_count:
        raise ValueError("starts must give at least one value")
    is_per_member = any(has_member_axis[name] and len(values[name]) > 1 for name in values)
    batch_shape = (member_count, start_count) if is_per_member else (start_count,)
    positions = np.full((*batch_shape, layout.size), np.nan)
    for name, value in values.items():
        slot = layout.slots[name]
        _check_starts_shape(slot, value.shape, start_count, member_count)
        if is_per_member and start_count == member_count and not has_member_axis[name]:
            raise ValueError(
                f"starts gives {name} the shape {value.shape}, which is ambiguous beside values "
                f"for {member_count} members and {start_count} starts. Pass the shape "
                f"{(1, *value.shape)} to share it, or {(member_count, *value.shape)}"
            )
        value = value[0] if has_member_axis[name] and len(value) == 1 else value
        positions[..., slot.unconstrained_slice] = _convert_starts(slot, value)
    return positions


def _check_starts_shape(slot: Slot, shape: Shape, start_count: int, member_count: int) -> None:
    shared_shape = (start_count, *slot.shape)
    member_shapes = [(member_count, *shared_shape), (1, *shared_shape)] if member_count > 1 else []
    if shape not in (shared_shape, *member_shapes) or isinstance(slot.constraint, Fixed):
        alternative = f", or {member_shapes[0]} with an axis of members" if member_shapes else ""
        raise ValueError(
            f"starts must give {slot.name} the shape {shared_shape}, one value for each "
            f"start{alternative}, and {slot.name} must not be fixed; it has {shape}"
        )


def _convert_starts(slot: Slot, value: Array) -> Array:
    """Return the coordinates of starts. A member with one out of range gets infinity in all."""
    # NaN is accepted in an unbounded parameter, where it marks a coefficient for which a formula's
    # `starts` gives no value.
    missing_mask = np.isnan(value) & (not slot.constraint.is_bounded)
    present_value = np.where(missing_mask, 0, value)
    has_member_axis = value.ndim == len(slot.shape) + 2
    coordinates = _convert_to_coordinates(slot, slot.constraint, present_value, has_member_axis)
    invalid_mask = np.isnan(coordinates).any((-2, -1), keepdims=True)
    if missing_mask.any():
        coordinates = np.where(missing_mask.reshape(coordinates.shape), np.nan, coordinates)
    return np.where(invalid_mask, np.inf, coordinates)


def _convert_to_floats(value: Any) -> Array:
    if is_traced(value):
        return jax.numpy.asarray(value, float)
    array = np.asarray(replace_masked_with_nan(value))
    if array.dtype.kind in "mM":
        raise ValueError(f"a parameter's value must be a real number, not {array.dtype}")
    return array.astype(float, copy=False)


def _compute_specified_mask(value: Any) -> Array:
    """Return the mask of the entries that are not None."""
    if isinstance(value, list | tuple):
        return np.array(list(map(_compute_specified_mask, value)), bool)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.not_equal(value, None)
    return np.full(np.shape(value), value is not None)


def _replace_none_with_zero(value: Any) -> Array:
    value = value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
    return _convert_to_floats(
        jax.tree.map(
            lambda entry: 0.0 if entry is None else entry,
            value,
            is_leaf=lambda entry: entry is None,
        )
    )


def _choose_constraint(
    name: str, declared_constraint: Constraint, shape: Shape, fixed_value: Any
) -> Constraint:
    """Return `Fixed` if all entries are fixed, or `SimplexWithZeros` for a partly fixed simplex.

    Any other parameter keeps `declared_constraint`.
    """
    fixed_mask = _compute_specified_mask(fixed_value)
    if fixed_mask.all():
        return Fixed()
    if not (fixed_mask.any() and declared_constraint == Simplex() and fixed_mask.shape == shape):
        return declared_constraint
    if (
        is_traced(fixed_value)
        or _replace_none_with_zero(fixed_value).any()
        or fixed_mask.all(-1).any()
    ):
        raise ValueError(
            f"fixed may hold all of {name}, or single entries at 0. Pass None for the other "
            "entries, even for one that must then equal 1"
        )
    return SimplexWithZeros(tuple(fixed_mask.ravel().tolist()), shape)


def _apply_override(
    argument_name: str, slot: Slot, value: Array, override: Any, member_count: int
) -> tuple[Array, Array]:
    """Replace the entries of `value` for which `override` is not None.

    Returns:
        The new value, and the mask of the replaced coordinates of `slot`, or True for all of them.
    """
    override_mask = _compute_specified_mask(override)
    valid_shapes = (), slot.shape, (member_count, *slot.shape)
    if override_mask.shape not in valid_shapes or override_mask.shape == (1, *slot.shape):
        raise ValueError(
            f"{argument_name} gives {slot.name} the shape {override_mask.shape}, but it has "
            f"{slot.shape}"
        )
    can_be_partial = override_mask.shape == slot.shape and slot.constraint.is_elementwise
    if not override_mask.all() and not can_be_partial:
        raise ValueError(f"{argument_name} must give all of {slot.name}, or none of it")
    entries = _replace_none_with_zero(override)
    new_value = get_namespace(entries, value).where(override_mask, entries, value)
    return new_value, override_mask.all() or override_mask.ravel()


def _convert_to_coordinates(
    slot: Slot, constraint: Constraint, value: Array, is_per_member: bool = False
) -> Array:
    """Check that `value` is in the range of `constraint`, and return its flat coordinates.

    Args:
        slot: The parameter's slot. If it is `Fixed`, the coordinates are `value` itself.
        constraint: The parameter's range, which also applies if the slot is `Fixed`.
        value: The constrained value, with optional leading axes. A tracer is not checked.
        is_per_member: Whether a leading axis is a member axis. If only some members are out of
            range, their coordinates become NaN, which gives only them the status `INVALID_DATA`.

    Raises:
        ValueError: If `value` is out of range, apart from that case.
    """
    with np.errstate(all="ignore"):
        unconstrained = _convert_to_floats(constraint.to_unconstrained(value))
    is_fixed = isinstance(slot.constraint, Fixed)
    batch_shape = value.shape[: value.ndim - len(slot.shape)]
    coordinates = (value if is_fixed else unconstrained).reshape(*batch_shape, -1)
    if is_traced(unconstrained):
        return coordinates
    # A fixed value may be on the boundary of its range, where a solver could not start.
    invalid_entry_mask = np.isnan(unconstrained) if is_fixed else ~np.isfinite(unconstrained)
    invalid_mask = invalid_entry_mask.reshape(*batch_shape, -1).any(-1)
    if not invalid_mask.any():
        return coordinates
    if invalid_mask.all() or not is_per_member:
        raise ValueError(f"{slot.name} must be {constraint}, but is set to {value}")
    return np.where(invalid_mask[..., None], np.nan, coordinates)
