"""The container: an uncompressed zip file of one JSON document and the arrays that it refers to."""

import contextlib
import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxml.runtime.arrays import Array
from jaxml.storage.records import Record

FORMAT_NAME = "jaxml.fit"
FORMAT_VERSION = 1

_DOCUMENT_NAME = "fit.json"
_ARRAY_KEY = "$array"
_ARRAY_KINDS = "biufSUMm"
_ZIP_SIGNATURE = b"PK\x03\x04"
_READ_BLOCK_BYTE_COUNT = 1 << 24
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    EOFError,
    NotImplementedError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
)


class _UnsupportedFileError(Exception):
    """The file may be intact, but is not in a format that this release reads."""


def write_archive(record: Record, path: Path) -> None:
    """Write `record` to a temporary file beside `path`, and then rename that to `path`."""
    arrays: dict[str, Array] = {}
    document = _extract_arrays(record, (), arrays)
    text = json.dumps(
        {"format": FORMAT_NAME, "version": FORMAT_VERSION} | document, allow_nan=False
    )
    # The rename must replace the target of a symbolic link, and not the link.
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name[:32]}.{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            _write_entries(file, text, arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def read_archive(path: Path) -> Record:
    """Return the record in `path`. The arrays that it allocates are no larger than the file."""
    with path.open("rb") as file:
        try:
            return _read_entries(file)
        except _UnsupportedFileError as error:
            raise ValueError(f"{path} {error}") from None
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _extract_arrays(value: Any, keys: tuple[str, ...], arrays: dict[str, Array]) -> Any:
    """Return `value` with each array replaced by a reference, and add the arrays to `arrays`."""
    if isinstance(value, np.ndarray):
        name = f"{'/'.join(keys)}.npy"
        arrays[name] = value
        return {_ARRAY_KEY: name}
    if isinstance(value, dict):
        return {key: _extract_arrays(item, (*keys, key), arrays) for key, item in value.items()}
    if isinstance(value, list):
        return [
            _extract_arrays(item, (*keys, str(index)), arrays) for index, item in enumerate(value)
        ]
    return value


def _write_entries(file: BinaryIO, text: str, arrays: dict[str, Array]) -> None:
    # A `ZipInfo` has a constant date, so equal fits give equal files.
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT_NAME), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, version=(1, 0), allow_pickle=False)


def _read_entries(file: BinaryIO) -> Record:
    if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
        raise _UnsupportedFileError("is not a file from jaxml.save_fit: it is not a zip archive")
    file_size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        if _DOCUMENT_NAME not in archive.namelist():
            raise _UnsupportedFileError(
                f"is not a file from jaxml.save_fit: it has no {_DOCUMENT_NAME}"
            )
        # The version comes first, because a later one may store its arrays differently.
        _check_entries([archive.getinfo(_DOCUMENT_NAME)], file_size)
        document = json.loads(archive.read(_DOCUMENT_NAME))
        _check_version(document)
        _check_entries(archive.infolist(), file_size)
        unread_entries = {entry.filename: entry for entry in archive.infolist()}

        def insert_arrays(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(insert_arrays, value))
            if not isinstance(value, dict):
                return value
            if _ARRAY_KEY not in value:
                return {key: insert_arrays(item) for key, item in value.items()}
            if value[_ARRAY_KEY] not in unread_entries:
                raise ValueError(f"{value[_ARRAY_KEY]} is missing, or is referred to twice")
            return _read_array(archive, unread_entries.pop(value[_ARRAY_KEY]))

        return insert_arrays(document)


def _check_version(document: Any) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise _UnsupportedFileError(
            f"is not a file from jaxml.save_fit: its format is not {FORMAT_NAME!r}"
        )
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise _UnsupportedFileError(
            f"has format version {version}, which is newer than version {FORMAT_VERSION} that this "
            "release reads; upgrade jaxml"
        )


def _check_entries(entries: list[zipfile.ZipInfo], file_size: int) -> None:
    for entry in entries:
        is_encrypted = entry.flag_bits & 1
        if entry.compress_type != zipfile.ZIP_STORED or is_encrypted:
            raise ValueError(f"{entry.filename} is compressed or encrypted")
        if not 0 <= entry.header_offset < file_size:
            raise ValueError(f"{entry.filename} begins outside the file")
    declared_size = sum(max(entry.file_size, entry.compress_size) for entry in entries)
    if declared_size > file_size:
        raise ValueError(f"it declares {declared_size:,} bytes, but its size is {file_size:,}")


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    with archive.open(entry) as stream:
        if np.lib.format.read_magic(stream) != (1, 0):
            raise ValueError(f"{entry.filename} is not in version 1.0 of the NPY format")
        shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in _ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{entry.filename} has the unsupported dtype {dtype}")
        byte_count = entry.file_size - stream.tell()
        if math.prod(shape) * dtype.itemsize != byte_count or min(shape, default=0) < 0:
            raise ValueError(
                f"{entry.filename} declares the shape {shape} of {dtype}, but its size is "
                f"{byte_count:,} bytes"
            )
        buffer = np.empty(byte_count, np.uint8)
        for start_index in range(0, byte_count, _READ_BLOCK_BYTE_COUNT):
            block = np.frombuffer(stream.read(_READ_BLOCK_BYTE_COUNT), np.uint8)
            if len(block) != min(_READ_BLOCK_BYTE_COUNT, byte_count - start_index):
                raise EOFError(f"{entry.filename} ends early")
            buffer[start_index : start_index + len(block)] = block
    array = buffer.view(dtype).reshape(shape, order="F" if is_column_major else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)
