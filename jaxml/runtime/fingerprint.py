"""Digests of Python objects that are equal in every process, for the keys of the disk cache.

Only the kinds of object that are listed here are understood, and each is hashed by its whole
content. Any other object is *opaque*: it makes the fingerprint incomplete, and is never identified
by its name or its `repr`. The name of a class of jaxml, JAX or optax does identify its code, since
the key also covers jaxml's source and those libraries' versions.
"""

import dataclasses
import enum
import functools
import hashlib
import math
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxml.runtime import jaxprs
from jaxml.runtime.source_digest import PACKAGE_DIRECTORY

_VERSIONED_PACKAGES = frozenset(["jaxml", "jax", "jaxlib", "optax"])
_SCALAR_TYPES = types.NoneType, types.EllipsisType, bool, int, str, bytes
_STRUCTURAL_FLOATS = frozenset([0.0, 1.0, -1.0, math.inf, -math.inf])
"""Floats that reveal nothing about data, such as the limits of `unit` or of a zero truncation."""

_Description = tuple[str, Sequence[Any]]
"""The kind of an object, and the objects that it consists of."""


class Fingerprint(NamedTuple):
    """The result of `compute_fingerprint`.

    Attributes:
        digest: A digest of the object, or None if any part of it is opaque.
        may_hold_data: Whether it holds an array or a float, which a program would embed. The scalar
            literals of a jaxpr do not count, because they are part of its code.
    """

    digest: bytes | None
    may_hold_data: bool


class Fingerprinted:
    """The base class of objects that declare which of their parts determine their behaviour."""

    def get_fingerprint_parts(self) -> Any:
        """Return the object to hash in place of this one. `object()` makes this one opaque."""
        raise NotImplementedError


def compute_fingerprint(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Fingerprint:
    """Return the fingerprint of `value`, and of everything that it refers to.

    Args:
        value: Any object.
        ancestor_ids: The ids of the objects through which the recursion reached `value`.
    """
    if type(value) in _SCALAR_TYPES:
        return Fingerprint(f"{value!r};".encode(), may_hold_data=False)
    if id(value) in ancestor_ids:
        return Fingerprint(f"cycle {ancestor_ids.index(id(value))};".encode(), may_hold_data=False)
    description = _describe_object(value)
    if description is None:
        return Fingerprint(None, _is_possible_data(value))
    kind, parts = description
    path_ids = (*ancestor_ids, id(value))
    fingerprints = [compute_fingerprint(part, path_ids) for part in parts]
    may_hold_data = _is_possible_data(value) or any(part.may_hold_data for part in fingerprints)
    digests = [part.digest for part in fingerprints if part.digest is not None]
    if len(digests) < len(parts):
        return Fingerprint(None, may_hold_data)
    digest = hashlib.sha256(b"".join([f"{kind}:".encode(), *digests]))
    return Fingerprint(f"#{digest.hexdigest()};".encode(), may_hold_data)


def _is_possible_data(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return float(value) not in _STRUCTURAL_FLOATS
    return isinstance(value, np.ndarray | jax.Array) and value.size > 0


def _describe_object(value: Any) -> _Description | None:
    """Return the description of `value`, or None if it is opaque."""
    value_type = type(value)
    if value_type in (tuple, list):
        return value_type.__name__, value
    if value_type is dict:
        return "dict", list(value.items())
    if value_type is frozenset and all(type(item) in _SCALAR_TYPES for item in value):
        return "frozenset", sorted(value, key=repr)
    if value_type is float:
        return "float", [value.hex()]
    if value_type is slice:
        return "slice", [value.start, value.stop, value.step]
    if isinstance(value, np.dtype):
        return ("dtype", [value.str, value.name]) if value.kind in "biufc" else None
    if isinstance(value, np.number | np.bool_):
        return "scalar", [value.dtype, value.tobytes()]
    if isinstance(value, type):
        return _describe_class(value)
    if value_type is types.FunctionType:
        return _describe_function(value)
    if value_type is types.CodeType:
        return "code", [value.co_qualname, value.co_code, value.co_names, _hash_constants(value)]
    if value_type is types.MethodType:
        return "method", [value.__func__, value.__self__]
    if value_type is functools.partial:
        return "partial", [value.func, value.args, value.keywords, vars(value)]
    return _describe_jax_object(value) or _describe_instance(value)


def _describe_class(cls: type) -> _Description | None:
    is_scalar_type = cls in (bool, int, float) or cls in np.sctypeDict.values()
    is_container_type = cls in (tuple, list, dict, types.NoneType)
    if is_scalar_type or is_container_type or _is_library_global(cls, _VERSIONED_PACKAGES):
        return "class", [cls.__module__, cls.__qualname__]
    return None


def _describe_function(function: types.FunctionType) -> _Description | None:
    """Describe a function of jaxml by its code and by all the values that are bound to it."""
    code = function.__code__
    # `functools.wraps` copies `__module__`, but neither the code's file nor its globals.
    module_name = function.__globals__.get("__name__", "")
    is_in_package = code.co_filename.startswith(f"{PACKAGE_DIRECTORY}/")
    if not is_in_package or module_name.partition(".")[0] != "jaxml":
        return None
    return "function", [
        module_name,
        code.co_firstlineno,
        code,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        *map(jaxprs.read_cell, function.__closure__ or ()),
    ]


def _hash_constants(code: types.CodeType) -> object:
    """Return the digest of the literals in `code`. They are source, so none of them is data."""
    return compute_fingerprint(code.co_consts).digest or object()


def _describe_jax_object(value: Any) -> _Description | None:
    if isinstance(value, jax.tree_util.PyTreeDef):
        return "treedef", [value.node_data(), *value.children()]
    if isinstance(value, jax.Device):
        return "device", [value.platform, value.id, value.device_kind]
    if isinstance(value, Mesh):
        devices = [] if value.empty else list(value.devices.flat)
        return "mesh", [value.abstract_mesh, *devices]
    if isinstance(value, AbstractMesh):
        return "abstract mesh", [value.axis_names, value.axis_sizes, value.axis_types]
    if isinstance(value, PartitionSpec):
        return "partition spec", [value.partitions, value.unreduced, value.reduced]
    if isinstance(value, NamedSharding):
        return "named sharding", [value.mesh, value.spec, value.memory_kind]
    if isinstance(value, jax.sharding.Sharding) and value.num_devices == 1:
        return "device sharding", [*value.device_set, value.memory_kind]
    return jaxprs.describe_jaxpr_object(value)


def _describe_instance(value: Any) -> _Description | None:
    cls = type(value)
    if _is_library_global(value, {"jaxml"}):
        # A module-level function under `jax.jit` or `jax.custom_jvp`.
        return "global", [value.__module__, value.__qualname__]
    if not _is_library_global(cls, _VERSIONED_PACKAGES):
        return None
    if isinstance(value, Fingerprinted):
        return "instance", [cls, value.get_fingerprint_parts()]
    if isinstance(value, enum.Enum):
        return "enum", [cls, value.name]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "named tuple", [cls, tuple(value), _get_attributes(value)]
    if dataclasses.is_dataclass(value) and cls.__dataclass_params__.frozen:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "dataclass", [cls, fields | _get_attributes(value)]
    return None


def _get_attributes(instance: Any) -> dict[str, Any]:
    """Return the instance's attributes except cached properties, which the others determine."""
    return {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def _is_library_global(value: Any, package_names: frozenset[str] | set[str]) -> bool:
    """Return whether `value` is the object that its name refers to in one of these packages."""
    module_name = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None)
    if not (isinstance(module_name, str) and isinstance(name, str)):
        return False
    if module_name.partition(".")[0] not in package_names:
        return False
    return getattr(sys.modules.get(module_name), name, None) is value
