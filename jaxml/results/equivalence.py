"""Comparison by value of models, penalties and priors, which pickling may have duplicated."""

import dataclasses
import dis
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxml.models.model import Model
from jaxml.runtime.arrays import is_random_key

_PICKLE_PROTOCOL = 4
_SCALAR_TYPES = (str, bytes, int, float, complex, np.generic)


def are_equivalent(left: Any, right: Any) -> bool:
    """Return whether two objects have the same structure and values.

    Two functions are equivalent if their code is equal, and so are the values that it reads.
    """
    # The values keep the objects alive, so that an `id` is not reused during the comparison.
    visited: dict[tuple[int, int], Any] = {}
    pending = [(left, right)]
    while pending:
        left, right = pending.pop()
        if left is right or (id(left), id(right)) in visited:
            continue
        visited[id(left), id(right)] = left, right
        if _is_array(left) and _is_array(right):
            if not _are_equal_arrays(left, right):
                return False
            continue
        if type(left) is not type(right):
            return False
        left_parts = _list_parts(left)
        right_parts = _list_parts(right)
        if left_parts is None or right_parts is None:
            if (left == right) is not True:
                return False
        elif left_parts.keys() != right_parts.keys():
            return False
        else:
            pending.extend((part, right_parts[key]) for key, part in left_parts.items())
    return True


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return isinstance(value, (jax.Array, *_SCALAR_TYPES))


def _are_equal_arrays(left: Any, right: Any) -> bool:
    left, right = (
        np.asarray(jax.random.key_data(value) if is_random_key(value) else value)
        for value in (left, right)
    )
    may_have_nan = left.dtype.kind == right.dtype.kind and left.dtype.kind in "fcmM"
    return np.array_equal(left, right, equal_nan=may_have_nan)


def _list_parts(value: Any) -> Mapping[Any, Any] | None:
    """Return the values that define `value`, or None if only `==` can compare it."""
    if isinstance(value, type | types.ModuleType | types.CodeType | set | frozenset):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Model):
        return _list_model_parts(value)
    if isinstance(value, types.FunctionType):
        return _list_function_parts(value)
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
        return {"function": value.__wrapped__}
    try:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except TypeError:
        return None
    if isinstance(reduced, str):
        return None
    return {
        index: list(part) if isinstance(part, Iterator) else part
        for index, part in enumerate(reduced)
    }


def _list_model_parts(model: Model) -> dict[str, Any]:
    if model.origin is not None and model.origin.builder is not None:
        return {"origin": model.origin}
    # `params` has the initial values, which may differ, and constraints, which the layout has.
    names = [field.name for field in dataclasses.fields(model) if field.name != "params"]
    return {name: getattr(model, name) for name in names}


def _list_function_parts(function: types.FunctionType) -> dict[str, Any]:
    namespace = function.__globals__
    names = _list_global_names(function.__code__)
    return {
        "code": function.__code__,
        "defaults": (function.__defaults__, function.__kwdefaults__),
        "closure": [cell.cell_contents for cell in function.__closure__ or ()],
        "globals": {name: namespace[name] for name in names if name in namespace},
    }


def _list_global_names(code: types.CodeType) -> set[str]:
    """Return the globals that `code` and its nested functions read, without attribute names."""
    names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    nested_codes = (value for value in code.co_consts if isinstance(value, types.CodeType))
    return names.union(*map(_list_global_names, nested_codes))
