"""Writing a private file so that a killed process leaves either all of it or none."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any


def write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Create `path` with mode 0600, by renaming a complete file whose name begins with its own.

    The file is not synced, so its reader must detect one that a power failure cut short.
    """
    descriptor, temporary_name = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            write(file)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
