"""The layout of the parameters in `position`, the flat unconstrained vector that solvers use."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxml.parameters.constraints import Constraint, Fixed, Ordered, SimplexWithZeros
from jaxml.parameters.linked_values import LinkedParams
from jaxml.parameters.predictor import Predictor
from jaxml.runtime.arrays import Array, Shape, get_namespace
from jaxml.runtime.fingerprint import Fingerprinted

_LAYOUT_CACHE_SIZE = 1024


@dataclass(frozen=True)
class Slot:
    """The location of one parameter in the unconstrained and in the constrained flat vector.

    Attributes:
        name: The parameter's flat name.
        constraint: The map from its unconstrained to its constrained value.
        shape: The shape of its constrained value.
        unconstrained_offset: The index of its first entry in the unconstrained vector.
        constrained_offset: The index of its first entry in the constrained vector.
    """

    name: str
    constraint: Constraint
    shape: Shape
    unconstrained_offset: int
    constrained_offset: int

    @functools.cached_property
    def unconstrained_shape(self) -> Shape:
        return self.constraint.get_unconstrained_shape(self.shape)

    @functools.cached_property
    def unconstrained_slice(self) -> slice:
        return slice(
            self.unconstrained_offset,
            self.unconstrained_offset + math.prod(self.unconstrained_shape),
        )

    @functools.cached_property
    def constrained_slice(self) -> slice:
        return slice(self.constrained_offset, self.constrained_offset + math.prod(self.shape))

    @functools.cached_property
    def flat_constraint(self) -> Constraint:
        """An elementwise `constraint`, for the flattened value."""
        return self.constraint.select_entries(self.shape, slice(None))

    def get_entry_constraint(self, parameter_index: int) -> Constraint:
        """Return an elementwise `constraint`, for one entry of the whole constrained vector."""
        return self.constraint.select_entries(self.shape, parameter_index - self.constrained_offset)

    def extract_unconstrained(self, position: Array) -> Array:
        """Return this parameter's entries of `position`, of shape (..., *unconstrained_shape)."""
        return position[..., self.unconstrained_slice].reshape(
            (*position.shape[:-1], *self.unconstrained_shape)
        )


class Layout(Fingerprinted):
    """The slots of all parameters.

    Create one with `build_layout`, which interns layouts so that they are fast to get and compare.

    Attributes:
        entries: The name, constraint and shape of each parameter, in order.
        slots: The slot of each parameter, by name.
        size: The length of the unconstrained vector.
        constrained_size: The length of the constrained vector.
        link_scale_mask: The mask of the coordinates that are logs or logits.
        fixed_mask: The mask of the coordinates of parameters whose constraint is `Fixed`.
    """

    def __init__(self, entries: tuple[tuple[str, Constraint, Shape], ...]) -> None:
        self.entries = entries
        self.slots: dict[str, Slot] = {}
        self.size = 0
        self.constrained_size = 0
        for name, constraint, shape in entries:
            constraint.check_shape(name, shape)
            slot = Slot(
                name=name,
                constraint=constraint,
                shape=shape,
                unconstrained_offset=self.size,
                constrained_offset=self.constrained_size,
            )
            self.slots[name] = slot
            self.size = slot.unconstrained_slice.stop
            self.constrained_size = slot.constrained_slice.stop
        self.link_scale_mask = self.build_mask(
            {
                name: slot.constraint.get_log_scale_mask(slot.unconstrained_shape)
                for name, slot in self.slots.items()
            }
        )
        self.fixed_mask = self.build_mask(
            {name: slot.constraint == Fixed() for name, slot in self.slots.items()}
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.entries == other.entries)

    def __hash__(self) -> int:
        return hash((self.size, *self.slots))

    def __reduce__(self) -> Any:
        return build_layout, (self.entries,)

    def get_fingerprint_parts(self) -> Any:
        return self.entries

    def make_fixed_differentiable(self) -> "Layout":
        """Return this layout without `Fixed`, so that derivatives propagate to fixed values."""
        return build_layout(
            tuple(
                (name, Constraint() if constraint == Fixed() else constraint, shape)
                for name, constraint, shape in self.entries
            )
        )

    @functools.cached_property
    def exact_zeros_layout(self) -> "Layout":
        """This layout with each fixed zero of a simplex exactly 0, where it has no derivatives."""

        def make_zeros_exact(constraint: Constraint) -> Constraint:
            if isinstance(constraint, SimplexWithZeros):
                return replace(constraint, has_exact_zeros=True)
            return constraint

        return build_layout(
            tuple(
                (name, make_zeros_exact(constraint), shape)
                for name, constraint, shape in self.entries
            )
        )

    def build_mask(self, masks_by_name: Mapping[str, Any]) -> Array:
        """Return a mask of shape (size,) from a bool or a mask for each named parameter.

        The coordinates of parameters that are absent from `masks_by_name` are False.
        """
        mask = np.zeros(self.size, bool)
        for name, parameter_mask in masks_by_name.items():
            mask[self.slots[name].unconstrained_slice] = np.ravel(parameter_mask)
        return mask

    def build_predictor_mask(self, predictors: Sequence[Predictor]) -> Array:
        """Return the mask of the coordinates that are intercepts or coefficients."""
        return self.build_mask(
            {name: True for predictor in predictors for name in predictor.parameter_names}
        )

    def build_first_cut_mask(self, predictors: Sequence[Predictor]) -> Array:
        """Return the mask of the coordinate, if any, that shifts all cuts of an ordinal regression.

        The built-in density depends on `cut - predictor`, so it acts as a negated intercept.
        """
        mask = np.zeros(self.size, bool)
        slots = [slot for slot in self.slots.values() if slot.constraint == Ordered()]
        if len(slots) == len(predictors) == 1:
            mask[slots[0].unconstrained_offset] = True
        return mask

    def get_parameter_indices(self, name: str) -> Array:
        """Return the indices of parameter `name` in `position`, in its unconstrained shape."""
        return self.slots[name].extract_unconstrained(np.arange(self.size))

    def drop_predictor_parameters(self, predictors: Sequence[Predictor]) -> "Layout":
        """Return the layout of the parameters other than intercepts and coefficients."""
        predictor_names = {name for predictor in predictors for name in predictor.parameter_names}
        return build_layout(
            tuple(entry for entry in self.entries if entry[0] not in predictor_names)
        )

    def split_position(self, position: Array) -> dict[str, Array]:
        """Return the unconstrained values by name. `position` may have leading batch axes."""
        return {name: slot.extract_unconstrained(position) for name, slot in self.slots.items()}

    def join_unconstrained(self, unconstrained: Mapping[str, Array]) -> Array:
        """Invert `split_position`, for one member."""
        return get_namespace(*unconstrained.values()).concatenate(
            [unconstrained[name].ravel() for name in self.slots]
        )

    def unpack_params(self, position: Array) -> LinkedParams:
        """Return the constrained parameter values at `position`."""
        return self.constrain_values(self.split_position(position))

    def constrain_values(self, unconstrained: Mapping[str, Array]) -> LinkedParams:
        """Return the constrained parameter values for unconstrained values by name."""
        values = {
            name: slot.constraint.to_constrained(unconstrained[name])
            for name, slot in self.slots.items()
        }
        return self._build_linked_params(values, unconstrained)

    @functools.lru_cache(maxsize=_LAYOUT_CACHE_SIZE)  # noqa: B019
    def build_abstract_params(self, dtype: Any) -> LinkedParams:
        """Return the result of `unpack_params` with `jax.ShapeDtypeStruct` leaves, for tracing."""
        create_abstract_array = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
        values = {name: create_abstract_array(slot.shape) for name, slot in self.slots.items()}
        return self._build_linked_params(
            values,
            {
                name: create_abstract_array(slot.unconstrained_shape)
                for name, slot in self.slots.items()
            },
        )

    def _build_linked_params(
        self, values: Mapping[str, Any], unconstrained: Mapping[str, Any]
    ) -> LinkedParams:
        links = ((name, slot.constraint) for name, slot in self.slots.items())
        return LinkedParams(
            values, {name: (link, unconstrained[name]) for name, link in links if link.is_bounded}
        )

    def pack_position(self, values: Mapping[str, Any]) -> Array:
        """Return the unconstrained vector for constrained `values` by name.

        The coordinates of an absent parameter are NaN, and those of an out-of-range value are not
        finite. Any value may have a leading axis, which the result then has too.
        """
        xp = get_namespace(*values.values())
        segments = []
        with np.errstate(all="ignore"):
            for name, slot in self.slots.items():
                if name not in values:
                    segments.append(np.full(math.prod(slot.unconstrained_shape), np.nan))
                    continue
                value = xp.asarray(values[name], float)
                batch_shape = value.shape[: max(0, value.ndim - len(slot.shape))]
                if value.ndim < len(slot.shape):
                    value = xp.broadcast_to(value, slot.shape)
                unconstrained = xp.asarray(slot.constraint.to_unconstrained(value))
                segments.append(unconstrained.reshape(*batch_shape, -1))
        if batch_shape := max((segment.shape[:-1] for segment in segments), key=len):
            segments = [
                xp.broadcast_to(segment, (*batch_shape, segment.shape[-1])) for segment in segments
            ]
        return xp.concatenate(segments, axis=-1)


@functools.lru_cache(maxsize=_LAYOUT_CACHE_SIZE)
def build_layout(entries: tuple[tuple[str, Constraint, Shape], ...]) -> Layout:
    """Return the interned layout for the name, constraint and shape of each parameter."""
    return Layout(entries)
