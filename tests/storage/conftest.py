import json
import zipfile

import pytest

import jaxml


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.npz"


@pytest.fixture
def reload_fit(path):
    def save_and_load(fit, model=None):
        jaxml.save_fit(fit, path)
        return jaxml.load_fit(path, model)

    return save_and_load


@pytest.fixture
def copy_edited_file(path):
    """Return a function that copies a file to `path`, with a changed document or entries."""

    def copy_file(source, edit_document=None, new_entries=None, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(source) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        if edit_document:
            document = json.loads(entries["fit.json"])
            edit_document(document)
            entries["fit.json"] = json.dumps(document)
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, content in (entries | (new_entries or {})).items():
                archive.writestr(name, content)
        return path

    return copy_file
