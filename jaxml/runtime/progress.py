"""A progress bar for long work, on a terminal only."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

_DELAY_SECONDS = 2.0
"""The time in seconds before a progress bar appears."""


class ProgressBar:
    """A tqdm bar on stderr that is created only once the work has taken `_DELAY_SECONDS` seconds.

    Args:
        total: The total number of work items, or None if it is unknown.
        unit: The plural noun for the work items, such as "chunks".
    """

    # tqdm's `delay=` defers only the display. Short work would still import tqdm (7 ms), create its
    # lock and monitor thread (16 ms), and take 18 microseconds for each bar instead of 0.4.

    def __init__(self, total: int | None, unit: str) -> None:
        self.total_count = total
        self.unit = unit
        self.completed_count = 0
        self.start_time = time.monotonic()
        self.tqdm_bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.tqdm_bar is not None:
            self.tqdm_bar.close()

    def add_completed(self, count: int = 1) -> None:
        """Record `count` more completed work items, and show the bar if it is due."""
        self.completed_count += count
        if self.tqdm_bar is not None:
            self.tqdm_bar.update(count)
        elif (
            time.monotonic() - self.start_time > _DELAY_SECONDS
            and sys.stderr
            and sys.stderr.isatty()
        ):
            from tqdm import tqdm

            self.tqdm_bar = tqdm(
                total=self.total_count,
                initial=self.completed_count,
                unit=f" {self.unit}",
                leave=False,
            )


def iter_with_progress[Item](items: Iterable[Item], total: int | None, unit: str) -> Iterator[Item]:
    """Yield `items`, and advance a `ProgressBar(total, unit)` after each."""
    with ProgressBar(total, unit) as bar:
        for item in items:
            yield item
            bar.add_completed()
