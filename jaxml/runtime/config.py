"""`ExecutionConfig`: the settings that choose an execution path. None of them changes a result."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator
from contextvars import ContextVar


class ExecutionMode(enum.Enum):
    """How `compile_policy.should_compile` chooses between the host and a specialised program."""

    AUTO = enum.auto()  # by estimated cost
    HOST = enum.auto()
    COMPILED = enum.auto()


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """Internal settings, with which tests force each execution path.

    Attributes:
        mode: Whether optional programs, such as a whole solver loop, are compiled.
        cpu_chunk_element_count: The number of array elements in one call on a CPU. With the
            default, the working set of a Newton step fits in one core's cache.
        accelerator_chunk_element_count: The number of array elements in one call on an accelerator.
        streaming_element_count: A data set with more elements is read in blocks of rows.
        emulates_accelerator: Whether CPU devices take the accelerator path.
    """

    mode: ExecutionMode = ExecutionMode.AUTO
    cpu_chunk_element_count: int = 160_000
    accelerator_chunk_element_count: int = 1 << 27
    streaming_element_count: int = 1 << 19
    emulates_accelerator: bool = False


_DEFAULT_CONFIG = ExecutionConfig()
_active_config = ContextVar("execution_config", default=_DEFAULT_CONFIG)


def get_config() -> ExecutionConfig:
    """Return the config that `use_config` set in this context, or the default."""
    return _active_config.get()


@contextlib.contextmanager
def use_config(config: ExecutionConfig) -> Iterator[None]:
    """Apply `config` in this thread, and in the worker threads that it starts."""
    token = _active_config.set(config)
    try:
        yield
    finally:
        _active_config.reset(token)
