"""The one rule that decides whether to compile an optional, faster program.

All times are estimates, not measurements, so a script takes the same execution path in every run.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

from jaxml.runtime.config import ExecutionMode, get_config

CALL_OVERHEAD_SECONDS = 1.5e-4
"""The overhead of calling an executable from the host, with slicing its inputs and results."""

SECONDS_PER_ELEMENT = 4e-9
"""The time that an executable takes for each array element."""

_COMPILE_SECONDS = 0.5
"""The time to compile one program."""

_EXPECTED_REPEAT_COUNT = 20
"""How often work is assumed to recur, in this process or with the disk cache in a later one."""

_MAX_FORGONE_SECONDS = _COMPILE_SECONDS / 5
"""Work that has recurred often enough to forgo this saving is likely to recur again."""


class FitLoop(NamedTuple):
    """Identifies the single fits that would share a program.

    Attributes:
        program_key: Identifies the program, including its model and the size class of its data.
        shape: The exact size of the data, or None. A repeat of the last one indicates a loop.
    """

    program_key: Hashable
    shape: Hashable = None


@dataclasses.dataclass
class _LoopHistory:
    forgone_seconds: float = 0.0
    last_shape: Hashable = None


def should_compile(saved_seconds: float, loop: FitLoop | None = None) -> bool:
    """Return whether a program that saves `saved_seconds` in each use repays its compilation.

    Without `loop`, as for a batch, the answer depends on nothing else, so a later call never
    compiles what the first did not. A single fit gives its `loop`. It compiles once the earlier
    fits of that loop have paid for it, so a script of a few different fits compiles little.
    """
    mode = get_config().mode
    if mode is not ExecutionMode.AUTO:
        return mode is ExecutionMode.COMPILED
    expected_seconds = _EXPECTED_REPEAT_COUNT * saved_seconds
    if loop is None:
        return expected_seconds > _COMPILE_SECONDS
    history = _get_history(loop.program_key)
    if loop.shape is not None and loop.shape == history.last_shape:
        history.forgone_seconds += expected_seconds
    is_paid_for = history.forgone_seconds > _MAX_FORGONE_SECONDS
    history.forgone_seconds += saved_seconds
    history.last_shape = loop.shape or history.last_shape
    return is_paid_for or saved_seconds > _COMPILE_SECONDS


def clear_loop_history() -> None:
    """Forget earlier single fits, so that `should_compile` decides as in a new process."""
    _get_history.cache_clear()


@functools.lru_cache(maxsize=256)
def _get_history(program_key: Hashable) -> _LoopHistory:
    return _LoopHistory()
