"""A key of everything that a user's function can read, so that an unchanged one is traced once.

Only the kinds of object that are listed here have a key. If a function can reach any other, such as
an array, an instance of a user's class or `numpy.random`, it has none and is traced in every call.
"""

import builtins
import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from jaxml.runtime.jaxprs import read_cell

_MAX_ITEM_COUNT = 64
"""A larger container probably holds data, whose key would cost more than a trace."""

_MAX_DEPTH = 16
"""This also ends the traversal of a recursive function."""

_PURE_MODULE_PREFIXES = (
    *("jax.numpy.", "jax.nn.", "jax.lax.", "jax.scipy.", "math."),
    *("jax._src.numpy.", "jax._src.nn.", "jax._src.lax.", "jax._src.scipy."),
    *("jaxml.models.", "jaxml.objectives.", "jaxml.parameters."),
)
"""The modules whose functions read only their arguments and JAX's settings."""

_FILE_FUNCTION_NAMES = frozenset(["load", "fromfile"])

_PURE_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, map, max, min),
    *(pow, range, reversed, slice, sorted, sum, tuple, zip, jax.grad, jax.vmap),
)

_IMPURE_OPERATIONS = frozenset(
    ["IMPORT_NAME", "LOAD_BUILD_CLASS", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR"]
)

_SCALAR_TYPES = types.NoneType, types.EllipsisType, bool, int, str, bytes
_CONTAINER_TYPES = tuple, list, dict, types.NoneType


class _UnknownStateError(Exception):
    """An object may read state that no key covers."""


def build_state_key(function: Any) -> Hashable | None:
    """Return a key that changes whenever the trace of `function` could, or None if none exists."""
    try:
        return _build_key(function, 0)
    except _UnknownStateError:
        return None


def _build_key(value: Any, depth: int) -> Any:
    value_type = type(value)
    if value_type in _SCALAR_TYPES or isinstance(value, np.dtype):
        return value_type, value
    if value_type is float or (value_type.__module__ == "numpy" and isinstance(value, np.number)):
        # Equality would confuse 0.0 with -0.0, and never match NaN.
        return value_type, np.asarray(value).dtype, np.asarray(value).tobytes()
    if _is_pure_global(value):
        return value
    parts = list(_list_parts(value))
    if depth > _MAX_DEPTH or len(parts) > _MAX_ITEM_COUNT:
        raise _UnknownStateError
    kind = value.__code__ if value_type is types.FunctionType else value_type
    return kind, *[_build_key(part, depth + 1) for part in parts]


def _list_parts(value: Any) -> Iterable[Any]:
    """Return the objects that, with its type or its code, determine the behaviour of `value`."""
    value_type = type(value)
    if value_type in (tuple, list):
        return value[: _MAX_ITEM_COUNT + 1]
    if value_type is dict:
        return value.items()
    if value_type is functools.partial:
        return value.func, value.args, value.keywords, vars(value)
    if value_type is types.FunctionType:
        return _list_function_parts(value)
    if isinstance(value, jax.tree_util.PyTreeDef):
        node_type, keys = value.node_data() or (None, None)
        if node_type is None or node_type in _CONTAINER_TYPES:
            return str(node_type), keys, *value.children()
    elif _is_pure_global(value_type):
        if isinstance(value, tuple):
            return value
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise _UnknownStateError


def _list_function_parts(function: types.FunctionType) -> list[Any]:
    paths = _list_global_paths(function.__code__)
    if paths is None:
        raise _UnknownStateError
    closure_values = list(map(read_cell, function.__closure__ or ()))
    global_values = [_resolve_path(function, path) for path in paths]
    defaults = function.__defaults__, function.__kwdefaults__
    return [*defaults, vars(function), closure_values, global_values]


@functools.lru_cache(maxsize=256)
def _list_global_paths(code: types.CodeType) -> frozenset[tuple[str, ...]] | None:
    """Return each global that `code` loads with its attributes, such as ("jnp", "exp").

    The result is None if the code can reach state in any other way.
    """
    paths: list[tuple[str, ...]] = []
    is_in_path = False
    for instruction in dis.get_instructions(code):
        is_attribute = instruction.opname == "LOAD_ATTR"
        if instruction.opname in _IMPURE_OPERATIONS or (
            is_attribute and instruction.argval.startswith("__")
        ):
            return None
        if instruction.opname == "LOAD_GLOBAL":
            paths.append((instruction.argval,))
            is_in_path = True
        elif is_attribute and is_in_path:
            paths[-1] += (instruction.argval,)
        else:
            is_in_path = False
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            if (nested_paths := _list_global_paths(constant)) is None:
                return None
            paths += nested_paths
    return frozenset(paths)


def _resolve_path(function: types.FunctionType, path: tuple[str, ...]) -> tuple[str, Any]:
    """Follow `path` through modules, and return its text and the first object that is not one."""
    name, *attribute_names = path
    value = function.__globals__.get(name, vars(builtins).get(name, object()))
    for attribute_name in attribute_names:
        if type(value) is not types.ModuleType:
            break
        value = vars(value).get(attribute_name, object())
    return ".".join(path), value


def _is_pure_global(value: Any) -> bool:
    """Return whether `value` is a library's function or class that reads no changing state."""
    if not callable(value):
        return False
    if any(value is function for function in _PURE_BUILTINS):
        return True
    name = getattr(value, "__name__", None)
    module_name = "numpy" if isinstance(value, np.ufunc) else str(getattr(value, "__module__", ""))
    if not isinstance(name, str) or name in _FILE_FUNCTION_NAMES:
        return False
    is_pure = isinstance(value, np.ufunc) or f"{module_name}.".startswith(_PURE_MODULE_PREFIXES)
    # `functools.wraps` copies both names to a user's wrapper.
    return is_pure and getattr(sys.modules.get(module_name), name, None) is value
