"""The keys of the disk cache. A key covers everything that determines an executable."""

import functools
import hashlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxml.runtime import jax_settings, source_digest
from jaxml.runtime.fingerprint import compute_fingerprint


def build_context_digest(
    platform: str, leaves: Sequence[Any], compiler_options: dict[str, Any]
) -> bytes | None:
    """Return a digest of all but the program itself, or None if some of that is unknown.

    Args:
        platform: The platform that the program is compiled for.
        leaves: The program's arguments. Their types and devices count, and their values do not.
        compiler_options: The XLA options of this program.
    """
    source = source_digest.get_source_digest()
    if source is None:
        return None
    context = (
        source,
        _get_versions(),
        _describe_hardware(platform),
        jax_settings.describe_compilation_settings(),
        compiler_options,
        list(map(_describe_argument, leaves)),
    )
    return compute_fingerprint(context).digest


def build_key(context_digest: bytes, program: bytes) -> str:
    """Return the key of `program`, which is a fingerprint's digest or a lowered text."""
    return hashlib.sha256(context_digest + program).hexdigest()


@functools.cache
def _get_versions() -> tuple[Any, ...]:
    # These two are read from their metadata, so that building a key does not import them.
    installed_versions = [
        [distribution.version for distribution in importlib.metadata.distributions(name=name)]
        for name in ("optax", "scipy")
    ]
    return sys.version, jax.__version__, jaxlib.__version__, np.__version__, installed_versions


@functools.cache
def _describe_hardware(platform: str) -> tuple[Any, ...]:
    devices = jax.local_devices(backend=platform)
    if platform != "cpu":
        # The fingerprint of a device includes its model.
        return devices, devices[0].client.platform_version
    # XLA divides the loops of a CPU program among the cores that the process may use.
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return devices, jax_settings.get_topology_fingerprint(devices), core_count


def _describe_argument(leaf: Any) -> tuple[Any, ...]:
    array_type = jax.typeof(leaf)
    placement = (leaf.sharding, leaf.committed) if isinstance(leaf, jax.Array) else None
    return array_type.shape, array_type.dtype, array_type.weak_type, placement
