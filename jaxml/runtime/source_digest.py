"""A digest of jaxml's source, which is valid only while the files are as they were at import.

Modules are read at different times, some of them lazily. If a file changes after the import, the
code in memory may be a mixture of versions that no digest describes.
"""

import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]

FileStates = tuple[tuple[str, int, int, int], ...]
"""The path, size, modification time and status change time of each source file."""


def get_source_digest() -> bytes | None:
    """Return the digest of the source, or None if it is unreadable or changed since the import."""
    try:
        digest = _hash_files(_IMPORTED_FILE_STATES)
    except OSError:
        return None
    # Checked after the files are read, so that an edit during the read is detected too.
    is_unchanged = _read_file_states(PACKAGE_DIRECTORY) == _IMPORTED_FILE_STATES
    return digest if _IMPORTED_FILE_STATES and is_unchanged else None


def _read_file_states(directory: Path) -> FileStates:
    try:
        return tuple(sorted(_iter_file_states(str(directory))))
    except OSError:
        # The package is in an archive, or is being replaced.
        return ()


def _iter_file_states(directory: str) -> Iterator[tuple[str, int, int, int]]:
    for entry in list(os.scandir(directory)):
        if entry.name.endswith(".py"):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _iter_file_states(entry.path)


@functools.cache
def _hash_files(file_states: FileStates) -> bytes:
    digest = hashlib.sha256()
    for path, size, *_ in file_states:
        relative_path = path.removeprefix(str(PACKAGE_DIRECTORY))
        digest.update(f"{relative_path}:{size}:".encode())
        digest.update(Path(path).read_bytes())
    return digest.digest()


_IMPORTED_FILE_STATES = _read_file_states(PACKAGE_DIRECTORY)
