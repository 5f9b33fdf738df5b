"""Failed writes, and files that are damaged, foreign or newer."""

import io
import json
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import jaxml

from .cases import FIXTURE_DIRECTORY, get_fit

SOURCE = FIXTURE_DIRECTORY / "single.npz"


def serialise_array(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def test_file_is_readable_with_numpy_and_json(path):
    jaxml.save_fit(get_fit("single"), str(path))
    with np.load(path, allow_pickle=False) as archive:
        document = json.loads(archive["fit.json"])
        assert (document["format"], document["version"]) == ("jaxml.fit", 1)
        assert archive[document["solution"]["loglik"]["$array"]] == get_fit("single").loglik


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("target", ["numpy.lib.format.write_array", "os.fsync"])
def test_failed_write_keeps_old_file(target, error_type, path, monkeypatch):
    def raise_error(*arguments, **keywords):
        raise error_type

    path.write_bytes(b"old")
    fit = get_fit("single")
    monkeypatch.setattr(target, raise_error)
    with pytest.raises(error_type):
        jaxml.save_fit(fit, path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and modes")
def test_overwriting_keeps_link_and_mode(path, tmp_path):
    path.touch(0o600)
    link = tmp_path / "link"
    link.symlink_to(path)
    jaxml.save_fit(get_fit("single"), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert jaxml.load_fit(path).loglik == get_fit("single").loglik


def test_missing_file_raises_file_not_found(path):
    with pytest.raises(FileNotFoundError):
        jaxml.load_fit(path)


def test_truncated_file_is_refused(path):
    content = SOURCE.read_bytes()
    for size in [*range(0, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            jaxml.load_fit(path)


def test_changed_byte_is_refused_or_has_no_effect(path):
    content = SOURCE.read_bytes()
    expected = repr(jaxml.load_fit(SOURCE))
    refused_count = 0
    for index in range(0, len(content), 13):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :])
        try:
            loaded = jaxml.load_fit(path)
        except ValueError:
            refused_count += 1
        else:
            assert repr(loaded) == expected
    assert refused_count > len(content) / 13 / 2


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: path.write_text("x,y\n1,2\n"),
        lambda path: path.write_bytes(pickle.dumps({"mu": 1.0})),
        lambda path: np.savez(path, mu=np.ones(3)),
    ],
)
def test_foreign_file_is_refused(write_file, path):
    write_file(path)
    with pytest.raises(ValueError, match=r"not a file from jaxml\.save_fit"):
        jaxml.load_fit(path)


@pytest.mark.parametrize(
    ("edit_document", "message"),
    [
        (lambda document: document.update(format="other"), "not a file from"),
        (lambda document: document.update(version=2), "version 2, which is newer"),
        (lambda document: document.update(version="1"), "damaged"),
        (lambda document: document.pop("solution"), "key 'solution'"),
        (lambda document: document["model"].update(constructor="eval"), "not a model constructor"),
        (lambda document: document["model"]["models"][0]["arguments"].update(name="x"), "family"),
        (lambda document: document["parameters"][1].update(shape=[3]), "5 coordinates"),
        (lambda document: document["solution"].update(loss={"$array": "a.npy"}), "is missing"),
    ],
)
def test_invalid_document_is_refused(edit_document, message, copy_edited_file):
    with pytest.raises(ValueError, match=message):
        jaxml.load_fit(copy_edited_file(SOURCE, edit_document))


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("loglik", np.array([None]), "unsupported dtype object"),
        ("loglik", np.zeros(2), r"loglik has the shape \(2,\)"),
        ("status", np.array([9]), "unknown code"),
        ("covariance_factor", np.zeros((1, 3, 3)), "covariance_factor has the shape"),
    ],
)
def test_invalid_array_is_refused(name, array, message, copy_edited_file):
    path = copy_edited_file(SOURCE, new_entries={f"solution/{name}.npy": serialise_array(array)})
    with pytest.raises(ValueError, match=message):
        jaxml.load_fit(path)


def test_compressed_file_is_refused(copy_edited_file):
    with pytest.raises(ValueError, match="compressed"):
        jaxml.load_fit(copy_edited_file(SOURCE, compression=zipfile.ZIP_DEFLATED))


def test_big_endian_array_is_read(copy_edited_file):
    entries = {"solution/loglik.npy": serialise_array(np.array([-1.5], ">f8"))}
    assert jaxml.load_fit(copy_edited_file(SOURCE, new_entries=entries)).loglik == -1.5


def create_oversized_header():
    stream = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**8,)}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


@pytest.mark.parametrize(
    "changes",
    [
        {"new_entries": {"solution/loglik.npy": create_oversized_header()}},
        {"edit_document": lambda document: document["parameters"][1].update(shape=[10**8])},
        {"edit_document": lambda document: document["parameters"][1].update(shape=[0, 10**8])},
        {
            "edit_document": lambda document: document["data"]["arguments"][0].update(
                row_shape=[10**8]
            )
        },
        {
            "edit_document": lambda document: document["parameters"][1].update(shape=[10**8]),
            "new_entries": {"solution/position.npy": serialise_array(np.zeros((0, 10**8 + 2)))},
        },
    ],
)
def test_size_is_checked_before_allocation(changes, copy_edited_file):
    path = copy_edited_file(SOURCE, **changes)
    jaxml.load_fit(SOURCE)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="shape"):
            jaxml.load_fit(path)
        _, peak_byte_count = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_byte_count < 10**6


def test_effect_count_is_checked_against_position(copy_edited_file):
    def add_effects(document):
        document["model"]["arguments"]["terms"][0]["effects"] = list(map(str, range(100)))

    with pytest.raises(ValueError, match=r"\[100\] effects"):
        jaxml.load_fit(copy_edited_file(FIXTURE_DIRECTORY / "mixed.npz", add_effects))
