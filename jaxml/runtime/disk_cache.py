"""Executables that persist between processes.

| The function and its static arguments | Key | A hit skips |
|---|---|---|
| Have a complete fingerprint | That fingerprint | Tracing, lowering and compilation |
| Hold an opaque object, such as a derivative rule | The lowered text | Compilation |
| May hold data, which the program would embed | None: it is not stored | |
"""

import contextlib
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

from jaxml.runtime import cache_key, cache_store, jax_settings, jaxprs, source_digest
from jaxml.runtime.fingerprint import compute_fingerprint

_CUSTOM_CALL_PATTERN = re.compile(r'custom_call @"?([^("]+)')
_PORTABLE_CALL_PREFIXES = "lapack_", "cusolver_", "cu_", "hipsolver_", "hip_", "Sharding"
"""JAX's own custom calls. Any other, such as a host callback, may refer to this process's state."""

_ARRAY_CONSTANT_PATTERN = re.compile(r'constant dense(<\[|<"|_resource)|jax\.const\b')
"""Matches a constant whose elements are not all equal, or one that JAX passes as an argument."""


class _Entry(NamedTuple):
    """The payload of a cache file.

    Attributes:
        serialised_executable: The result of `serialize_executable.serialize`.
        output_treedef: The structure of the result, or None if the key is a lowered text, which
            does not determine it.
        device_ids: The devices that the executable runs on, in order.
        uses_lapack: Whether the executable calls LAPACK.
    """

    serialised_executable: bytes
    output_treedef: Any
    device_ids: list[int]
    uses_lapack: bool


def load_or_compile(
    definition: Any,
    lower_program: Callable[[], Any],
    leaves: list[Any],
    platform: str,
    compiler_options: dict[str, Any],
) -> Any:
    """Return `lower_program().compile(compiler_options)`, from the disk if it is there.

    Args:
        definition: Every object that determines the program, apart from the types of `leaves`.
        lower_program: Traces and lowers a function of `leaves`.
        leaves: The program's arguments.
        platform: The platform that the program is compiled for.
        compiler_options: The XLA options.
    """
    # Processes that compile a program together would wait forever for one that loaded it.
    directory = None if jax.distributed.is_initialized() else cache_store.prepare_directory()
    if directory is None:
        return lower_program().compile(compiler_options)
    context_digest = cache_key.build_context_digest(platform, leaves, compiler_options)
    fingerprint = compute_fingerprint(definition)
    if context_digest is None or fingerprint.may_hold_data:
        return lower_program().compile(compiler_options)
    if fingerprint.digest is None:
        lowered = lower_program()
        return _load_or_compile_lowered(
            directory, context_digest, lowered, leaves, platform, compiler_options
        )
    key = cache_key.build_key(context_digest, fingerprint.digest)
    if executable := _load_executable(directory, key, leaves, platform):
        return executable
    lowered = lower_program()
    text = lowered.as_text()
    # An opaque object in the result's structure would be loaded as a copy, which may be unequal.
    if not (_is_portable(text) and compute_fingerprint(lowered.out_tree).digest):
        return lowered.compile(compiler_options)
    return _compile_and_store(directory, key, lowered, text, compiler_options, lowered.out_tree)


def _load_or_compile_lowered(
    directory: Path,
    context_digest: bytes,
    lowered: Any,
    leaves: list[Any],
    platform: str,
    compiler_options: dict[str, Any],
) -> Any:
    text = lowered.as_text()
    signature_digest = compute_fingerprint(jaxprs.describe_lowered_signature(lowered)).digest
    # An array that the user's code captured cannot be told from one of jaxml's own constants.
    if signature_digest is None or not _is_portable(text) or _ARRAY_CONSTANT_PATTERN.search(text):
        return lowered.compile(compiler_options)
    key = cache_key.build_key(context_digest, signature_digest + text.encode())
    if executable := _load_executable(directory, key, leaves, platform, lowered.out_tree):
        return executable
    return _compile_and_store(directory, key, lowered, text, compiler_options, None)


def _is_portable(text: str) -> bool:
    """Return whether a lowered program has the same meaning in another process."""
    targets = _CUSTOM_CALL_PATTERN.findall(text)
    return all(target.startswith(_PORTABLE_CALL_PREFIXES) for target in targets)


def _load_executable(
    directory: Path, key: str, leaves: list[Any], platform: str, output_treedef: Any = None
) -> Any:
    """Return the executable of `key`, or None if there is none that can be loaded."""
    payload = cache_store.read_entry(directory, key)
    if payload is None:
        return None
    devices_by_id = {device.id: device for device in jax.local_devices(backend=platform)}
    try:
        entry = pickle.loads(payload)
        if entry.uses_lapack:
            jax_settings.initialise_lapack()
        return serialize_executable.deserialize_and_load(
            entry.serialised_executable,
            jax.tree.structure((tuple(leaves), {})),
            entry.output_treedef if output_treedef is None else output_treedef,
            platform,
            [devices_by_id[device_id] for device_id in entry.device_ids],
        )
    except Exception:
        # Neither pickle nor XLA documents its exceptions, and compiling is always an alternative.
        return None


def _compile_and_store(
    directory: Path,
    key: str,
    lowered: Any,
    text: str,
    compiler_options: dict[str, Any],
    output_treedef: Any,
) -> Any:
    with _record_events() as events:
        executable = lowered.compile(compiler_options)
    # A CPU executable from JAX's own persistent cache serialises without its machine code.
    if "/jax/compilation_cache/cache_hits" in events:
        return executable
    # Tracing may have imported a module that was edited after the key was built.
    if source_digest.get_source_digest() is None:
        return executable
    try:
        with jax_settings.pickle_layout_by_name():
            serialised_executable = serialize_executable.serialize(executable)[0]
        entry = _Entry(
            serialised_executable=serialised_executable,
            output_treedef=output_treedef,
            device_ids=[device.id for device in executable.runtime_executable().local_devices()],
            uses_lapack="@lapack_" in text,
        )
        payload = pickle.dumps(entry)
    except Exception:
        # Some backends and programs do not support serialisation. The fit does not depend on it.
        return executable
    cache_store.write_entry(directory, key, payload)
    return executable


@contextlib.contextmanager
def _record_events() -> Iterator[list[str]]:
    """Yield a list that receives the name of each of JAX's monitoring events."""
    events: list[str] = []

    def record_event(event: str, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(record_event)
