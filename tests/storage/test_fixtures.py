"""Every release must open the committed files of every earlier format version."""

import json

import pytest

import jaxml

from .cases import CASES, FIXTURE_DIRECTORY, assert_results_match, collect_results


def test_every_case_has_one_fixture():
    assert {path.stem for path in FIXTURE_DIRECTORY.glob("*.npz")} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_version_1_file_gives_results_of_original_fit(name):
    loaded = jaxml.load_fit(FIXTURE_DIRECTORY / f"{name}.npz", CASES[name].model)
    expected = json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text())
    assert_results_match(collect_results(loaded, CASES[name].new_data), expected, 1e-8)
    assert loaded.labels[-1] in repr(loaded)
