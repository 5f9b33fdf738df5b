"""The caller's JAX settings: those that jaxml follows, and those that it suspends while it runs.

Every change is local to a thread and a `with` block.
"""

import contextlib
import copyreg
import itertools
import os
import pkgutil
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax._src import compiler, core, layout, mesh
from jax._src.config import config_states, trace_context
from jax._src.lax.linalg import initialize_lapack
from jax._src.lib import xla_client

_TRANSFER_GUARD_LEVELS = "allow", None, "log", "log_explicit"

_FOLLOWED_NAMES = (
    "jax_default_device",
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_custom_jvp3",
    "jax_custom_vjp3",
    "jax_remat3",
)
"""The settings that change a program's device, dtypes, random numbers or primitives."""

_SUPPORTED_VALUES_BY_NAME = {
    # Programs are compiled ahead of time, and their loops have traced bounds.
    "jax_disable_jit": (False,),
    # NaN and infinity are regular results: of a rejected step, or for invalid data.
    "jax_debug_nans": (False,),
    "jax_debug_infs": (False,),
    "jax_numpy_rank_promotion": ("allow",),
    "jax_numpy_dtype_promotion": ("standard",),
    # Data and results are NumPy arrays.
    "jax_transfer_guard_host_to_device": _TRANSFER_GUARD_LEVELS,
    "jax_transfer_guard_device_to_device": _TRANSFER_GUARD_LEVELS,
    "jax_transfer_guard_device_to_host": _TRANSFER_GUARD_LEVELS,
    # That implementation of `scan` has no rule for `grad` or `vmap`.
    "jax_scan3": (False,),
}
"""The values under which jaxml's code runs. The first replaces any value that is not listed."""

# JAX removes an upgrade flag once the upgrade is complete, so a name may be absent.
_FOLLOWED_SETTINGS = [config_states[name] for name in _FOLLOWED_NAMES if name in config_states]
_SUPPORTED_VALUES = [
    (config_states[name], values)
    for name, values in _SUPPORTED_VALUES_BY_NAME.items()
    if name in config_states
]

_SETTING_NAMES = sorted(jax.config.values)
"""Fixed at import, so that keys do not change when another of JAX's modules adds its settings."""

_NO_CHANGE = contextlib.nullcontext()

_trace_generation = jax.make_user_context()
_generation_numbers = itertools.count()


def get_followed_values() -> tuple[Any, ...]:
    """Return the settings that are part of an executable's cache key, and that workers inherit."""
    return tuple([setting.value for setting in _FOLLOWED_SETTINGS])


def get_trace_context() -> Any:
    """Return the settings by which JAX keys its own traces."""
    return trace_context()


def describe_compilation_settings() -> tuple[Any, ...]:
    """Return all of JAX's settings in this thread and all of XLA's, for a key of the disk cache."""
    values = jax.config.values
    # XLA reads `XLA_FLAGS` only once, so its options may differ from the variable's current value.
    xla_options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    return (
        _SETTING_NAMES,
        [values[name] for name in _SETTING_NAMES],
        jax.sharding.get_abstract_mesh(),
        xla_options.SerializeAsString(),
        os.environ.get("XLA_FLAGS"),
        os.environ.get("LIBTPU_INIT_ARGS"),
    )


def get_topology_fingerprint(devices: list[Any]) -> int:
    """Return XLA's digest of its target, which covers the model and the features of a CPU."""
    return xla_client.get_topology_for_devices(devices).fingerprint()


def initialise_lapack() -> None:
    """Bind LAPACK's routines, as lowering a call does. A loaded executable crashes without them."""
    initialize_lapack()


def use_followed_values(values: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
    """Return a context that sets the `values` from `get_followed_values` in another thread."""
    pairs = zip(_FOLLOWED_SETTINGS, values, strict=True)
    return _enter_contexts([setting(value) for setting, value in pairs if setting.value != value])


def use_supported_settings(keep_mesh: bool = False) -> contextlib.AbstractContextManager[None]:
    """Return a context that overrides each setting under which jaxml's code would fail.

    Args:
        keep_mesh: Whether a mesh from `jax.set_mesh` stays active. Otherwise it is suspended, since
            `devices=` builds a separate mesh. Under a caller's transformation it always stays.
    """
    contexts = [
        setting(values[0]) for setting, values in _SUPPORTED_VALUES if setting.value not in values
    ]
    if not (keep_mesh or mesh.get_concrete_mesh().empty) and core.trace_state_clean():
        contexts.append(_suspend_mesh())
    return _enter_contexts(contexts) if contexts else _NO_CHANGE


@contextlib.contextmanager
def wrap_in_supported_settings(keep_mesh: bool = False) -> Iterator[None]:
    """Apply `use_supported_settings` as a decorator that reads the settings at each call."""
    with use_supported_settings(keep_mesh):
        yield


@contextlib.contextmanager
def pickle_layout_by_name() -> Iterator[None]:
    """Make the default layout of an array's type load as the singleton that it is.

    JAX's serialisation would copy it. The results of a loaded executable then have types that equal
    no other, and fail as the state of a loop.
    """
    layout_type = type(layout.AutoLayout)
    name = f"{layout.__name__}:AutoLayout"
    copyreg.pickle(layout_type, lambda _: (pkgutil.resolve_name, (name,)))
    try:
        yield
    finally:
        del copyreg.dispatch_table[layout_type]


def bypass_trace_caches() -> Any:
    """Return a context in which JAX reuses no earlier trace, so tracing is several times slower."""
    return _trace_generation(next(_generation_numbers))


@contextlib.contextmanager
def _suspend_mesh() -> Iterator[None]:
    # `set_mesh` takes effect when it is constructed, so that is deferred until entry.
    with jax.set_mesh(None):
        yield


@contextlib.contextmanager
def _enter_contexts(contexts: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
