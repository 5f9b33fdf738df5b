"""The files of the disk cache: private, checksummed, written atomically and bounded in size.

An entry is executable code, so it is read only if no other user could have written it. A failure
of the file system is never an error: it is a miss, or an entry that is not written.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
from pathlib import Path

from jaxml.runtime.atomic_write import write_atomically

MAX_CACHE_BYTES = 256 << 20
"""The total size of the entries. Beyond it, the least recently used are deleted."""

_ENTRY_SUFFIX = ".jaxml"
_FILE_NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.jaxml(\.\w+)?")
"""Matches entries and their temporary files. The directory may hold other files, which stay."""

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def prepare_directory() -> Path | None:
    """Create the cache directory and return it, or return None if the cache is off or unsafe."""
    # Windows controls access with lists that `os.stat` does not report.
    if sys.platform == "win32":
        return None
    name = os.environ.get("JAXML_CACHE_DIR")
    if name == "":
        return None
    try:
        directory = _get_default_directory() if name is None else Path(name).expanduser()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return directory if _is_private(directory.stat()) else None
    except (OSError, RuntimeError, ImportError):
        # `RuntimeError` means that the user has no home directory, and `ImportError` that jaxml
        # runs from a checkout, in an environment without platformdirs.
        return None


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the payload of `key`, or None if it is missing, corrupt or writable by others."""
    path = directory / f"{key}{_ENTRY_SUFFIX}"
    try:
        with path.open("rb") as file:
            # The open file is checked, since the path may have been replaced after any other check.
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum = file.read(_CHECKSUM_SIZE)
            payload = file.read()
    except OSError:
        return None
    if checksum != _compute_checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        # The modification time records the last use.
        os.utime(path)
    return payload


def write_entry(directory: Path, key: str, payload: bytes) -> None:
    """Store `payload` under `key`, and delete old entries if the cache is then too large."""
    if _CHECKSUM_SIZE + len(payload) > MAX_CACHE_BYTES:
        return
    path = directory / f"{key}{_ENTRY_SUFFIX}"
    with contextlib.suppress(OSError):
        write_atomically(path, lambda file: file.write(_compute_checksum(key, payload) + payload))
    with contextlib.suppress(OSError):
        _evict_entries(directory)


def _get_default_directory() -> Path:
    # Imported here, because it takes several milliseconds and `JAXML_CACHE_DIR` makes it needless.
    import platformdirs

    return platformdirs.user_cache_path("jaxml")


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_checksum(key: str, payload: bytes) -> bytes:
    """Return a checksum that includes `key`, so that a renamed entry is rejected."""
    return hashlib.sha256(key.encode() + payload).digest()


def _evict_entries(directory: Path) -> None:
    files = []
    for entry in list(os.scandir(directory)):
        if _FILE_NAME_PATTERN.fullmatch(entry.name):
            # Another process may have evicted the file since the listing.
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                files.append((status.st_mtime_ns, status.st_size, entry.path))
    total_bytes = 0
    for _, size, path in sorted(files, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            Path(path).unlink(missing_ok=True)
