"""The names, shapes and constraints of parameters."""

__lazy_modules__ = ["jaxml.mixed.terms"]

import math
from typing import Any

import numpy as np

from jaxml.mixed.terms import CorrelationConstraint
from jaxml.parameters import constraints
from jaxml.parameters.constraints import Constraint, SimplexWithZeros
from jaxml.parameters.layout import Layout, build_layout
from jaxml.parameters.limits import interval
from jaxml.runtime.arrays import Shape
from jaxml.storage.records import Record, encode_number, get_items, get_shape, get_value

_CONSTRAINTS: dict[str, Constraint] = {
    "real": Constraint(),
    "fixed": constraints.Fixed(),
    "positive": constraints.Positive(),
    "unit": constraints.Unit(),
    "simplex": constraints.Simplex(),
    "ordered": constraints.Ordered(),
    "covariance": constraints.Covariance(),
}


def encode_parameter(name: str, constraint: Constraint, shape: Shape) -> Record:
    record = {"name": name, "shape": list(map(int, shape)), **_encode_constraint(constraint)}
    if record["constraint"] is None or _decode_constraint(record) != constraint:
        raise ValueError(f"the format has no record for the constraint of {name}: {constraint!r}")
    return record


def decode_parameter(record: Record) -> tuple[str, Constraint, Shape]:
    return get_value(record, "name", str), _decode_constraint(record), get_shape(record, "shape")


def encode_layout(layout: Layout) -> list[Record]:
    return [encode_parameter(*entry) for entry in layout.entries]


def decode_layout(records: list[Record], coordinate_count: int) -> Layout:
    """Build the layout, after checking that its size is the stored `coordinate_count`."""
    for record in records:
        # A constraint has at least one coordinate for every two entries, but for a simplex of one.
        sizes = [max(size, 1) for size in get_shape(record, "shape")]
        if math.prod(sizes) > 2 * coordinate_count + 2:
            raise ValueError(
                f"{record['name']} has the shape {record['shape']}, but the size of the stored "
                f"position is {coordinate_count}"
            )
    entries = tuple(map(decode_parameter, records))
    size = sum(
        math.prod(constraint.get_unconstrained_shape(shape)) for _, constraint, shape in entries
    )
    if size != coordinate_count or len({name for name, _, _ in entries}) != len(entries):
        raise ValueError(
            f"the parameters have {size} coordinates or repeat a name, but the size of the stored "
            f"position is {coordinate_count}"
        )
    return build_layout(entries)


def _encode_constraint(constraint: Any) -> Record:
    for name, known_constraint in _CONSTRAINTS.items():
        if constraint == known_constraint:
            return {"constraint": name}
    if isinstance(constraint, SimplexWithZeros):
        return {"constraint": "simplex", "zeros": list(constraint.flat_zero_mask)}
    if hasattr(constraint, "low") and hasattr(constraint, "high"):
        encode_limits = np.vectorize(encode_number, otypes=[object])
        return {
            "constraint": "interval",
            "low": encode_limits(constraint.low).tolist(),
            "high": encode_limits(constraint.high).tolist(),
        }
    return {"constraint": "correlation" if constraint == CorrelationConstraint() else None}


def _decode_constraint(record: Record) -> Constraint:
    name = get_value(record, "constraint", str)
    shape = get_shape(record, "shape")
    if name == "simplex" and "zeros" in record:
        zero_flags = get_items(record, "zeros", bool)
        if len(zero_flags) != math.prod(shape):
            raise ValueError(f"zeros has {len(zero_flags)} entries, but the shape is {shape}")
        return SimplexWithZeros(zero_flags, shape)
    if name == "interval":
        low, high = (np.array(record[key], float)[()] for key in ("low", "high"))
        return interval(np.zeros(shape), low, high).constraint
    return CorrelationConstraint() if name == "correlation" else _CONSTRAINTS[name]
