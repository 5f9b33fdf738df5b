"""The files of the disk cache are private, bounded and checksummed, and never cause an error."""

import concurrent.futures
import errno
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from jaxml.runtime import cache_store

KEY = "a" * 64
OTHER_KEY = "b" * 64


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXML_CACHE_DIR", str(tmp_path / "cache"))
    return cache_store.prepare_directory()


def test_variable_selects_directory_and_empty_value_turns_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXML_CACHE_DIR", str(tmp_path / "nested/cache"))
    assert cache_store.prepare_directory() == tmp_path / "nested/cache"
    monkeypatch.setenv("JAXML_CACHE_DIR", "")
    assert cache_store.prepare_directory() is None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may ignore XDG_CACHE_HOME")
def test_default_is_user_cache_directory(tmp_path, monkeypatch):
    pytest.importorskip("platformdirs")
    monkeypatch.delenv("JAXML_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_store.prepare_directory() == tmp_path / "jaxml"


def test_cache_is_off_without_variable_and_platformdirs(monkeypatch):
    monkeypatch.delenv("JAXML_CACHE_DIR")
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    assert cache_store.prepare_directory() is None


def test_directory_and_entries_are_private(directory):
    cache_store.write_entry(directory, KEY, b"payload")
    (path,) = directory.iterdir()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert cache_store.read_entry(directory, KEY) == b"payload"
    assert cache_store.read_entry(directory, OTHER_KEY) is None


@pytest.mark.parametrize("mode", [0o720, 0o702, 0o1777])
def test_directory_or_entry_that_others_can_write_is_ignored(directory, mode):
    cache_store.write_entry(directory, KEY, b"payload")
    next(directory.iterdir()).chmod(mode)
    assert cache_store.read_entry(directory, KEY) is None
    directory.chmod(mode)
    assert cache_store.prepare_directory() is None


def test_directory_or_entry_of_another_user_is_ignored(directory, monkeypatch):
    cache_store.write_entry(directory, KEY, b"payload")
    monkeypatch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
    assert cache_store.prepare_directory() is None
    assert cache_store.read_entry(directory, KEY) is None


def test_directory_that_cannot_be_created_turns_cache_off(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXML_CACHE_DIR", str(tmp_path / "file/cache"))
    assert cache_store.prepare_directory() is None


def test_renamed_entry_is_rejected(directory):
    cache_store.write_entry(directory, KEY, b"payload")
    (path,) = directory.iterdir()
    path.rename(path.with_stem(OTHER_KEY))
    assert cache_store.read_entry(directory, OTHER_KEY) is None


def test_least_recently_used_entries_are_evicted_and_other_files_stay(directory, monkeypatch):
    monkeypatch.setattr(cache_store, "MAX_CACHE_BYTES", 3500)
    keys = [character * 64 for character in "0123"]
    abandoned_path = directory / f"{KEY}.jaxml.x1_y"
    for path in abandoned_path, directory / "notes.txt":
        path.write_bytes(bytes(400))
        os.utime(path, (0, 0))
    for timestamp, key in enumerate(keys[:3], start=1):
        cache_store.write_entry(directory, key, bytes(1000))
        os.utime(directory / f"{key}.jaxml", (timestamp, timestamp))
    assert cache_store.read_entry(directory, keys[0])
    cache_store.write_entry(directory, keys[3], bytes(1000))
    cache_store.write_entry(directory, OTHER_KEY, bytes(4000))
    assert {path.stem for path in directory.iterdir()} == {keys[0], keys[2], keys[3], "notes"}


def test_failed_write_keeps_previous_entry_and_leaves_no_file(directory, monkeypatch):
    def fail_to_replace(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache_store.write_entry(directory, KEY, b"first")
    monkeypatch.setattr(Path, "replace", fail_to_replace)
    cache_store.write_entry(directory, KEY, b"second")
    assert cache_store.read_entry(directory, KEY) == b"first"
    assert len(list(directory.iterdir())) == 1


def test_read_only_file_system_serves_entries_and_accepts_none(directory, monkeypatch):
    def fail_to_write(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    cache_store.write_entry(directory, KEY, b"payload")
    # File modes would not restrain the superuser.
    monkeypatch.setattr(tempfile, "mkstemp", fail_to_write)
    monkeypatch.setattr(os, "utime", fail_to_write)
    cache_store.write_entry(directory, OTHER_KEY, b"payload")
    assert cache_store.read_entry(directory, KEY) == b"payload"
    assert cache_store.read_entry(directory, OTHER_KEY) is None


def test_reader_never_sees_partial_write(directory):
    payloads = [bytes([value]) * 200_000 for value in range(4)]

    def write_and_read(index):
        cache_store.write_entry(directory, KEY, payloads[index % len(payloads)])
        return cache_store.read_entry(directory, KEY)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) <= set(payloads)
