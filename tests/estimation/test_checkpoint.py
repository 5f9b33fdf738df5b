"""A batch resumes from its checkpoint, and refuses that of any other batch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxml
from jaxml.estimation import blocks, partition_solving

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.FitWarning")

COUNTS = np.arange(60).reshape(12, 5) % 7 * (np.arange(12) != 5)[:, None]


@pytest.fixture
def solved_blocks(monkeypatch):
    """The first member of each block that is solved. A block has 5 members."""
    first_indices = []
    solve_partition = partition_solving._solve_partition

    def record_call(plan, partition, *arguments):
        first_indices.append(partition.member_indices[0])
        return solve_partition(plan, partition, *arguments)

    monkeypatch.setattr(blocks, "_MAX_BLOCK_MEMBER_COUNT", 5)
    monkeypatch.setattr(partition_solving, "_solve_partition", record_call)
    return first_indices


def test_rerun_solves_only_absent_and_damaged_blocks(tmp_path, solved_blocks, monkeypatch):
    directory = tmp_path / "new" / "directory"
    expected = jaxml.fit_batch(jaxml.poisson, COUNTS, checkpoint_directory=directory)
    (directory / "members-0-4.npz").unlink()
    (directory / "members-10-11.npz").write_bytes(b"PK\3\4")
    solved_blocks.clear()
    monkeypatch.setattr(blocks, "_MAX_BLOCK_MEMBER_COUNT", 4)
    fits = jaxml.fit_batch(jaxml.poisson, COUNTS, checkpoint_directory=str(directory))
    assert solved_blocks == [0, 10]
    assert_allclose(fits.params["rate"], COUNTS.mean(1))
    assert fits.table().equals(expected.table())


def test_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def write_part(file, **_):
        file.write(b"PK")
        raise OSError("the disk is full")

    monkeypatch.setattr(np, "savez", write_part)
    with pytest.raises(OSError, match="disk is full"):
        jaxml.fit_batch(jaxml.poisson, COUNTS, checkpoint_directory=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.json"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": COUNTS[::-1]}, "data of members 0 to 4 differ"),
        ({"y": COUNTS[:10]}, "member count"),
        ({"model": jaxml.gaussian}, "parameters"),
        ({"model": jaxml.exponential}, "other values"),
        ({"prior": lambda params: -params["rate"]}, "other values"),
        ({"init": {"rate": 2.0}}, "options"),
        ({"weights": np.arange(5)}, "shared input"),
        ({"trace": True}, "does not support trace="),
    ],
)
def test_other_batch_is_refused(tmp_path, solved_blocks, changes, message):
    def run_fit(model=jaxml.poisson, y=COUNTS, **options):
        return jaxml.fit_batch(model, y, checkpoint_directory=tmp_path, **options)

    run_fit()
    with pytest.raises(ValueError, match=message):
        run_fit(**changes)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [([], "not jaxml's"), ({"format": "jaxml checkpoint", "version": 2}, "newer format")],
)
def test_foreign_or_newer_manifest_is_refused(tmp_path, manifest, message):
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        jaxml.fit_batch(jaxml.poisson, COUNTS, checkpoint_directory=tmp_path)


def test_checkpoint_of_format_version_1_resumes(tmp_path, solved_blocks):
    shutil.copytree(Path(__file__).with_name("checkpoint_v1"), tmp_path, dirs_exist_ok=True)
    fits = jaxml.fit_batch(jaxml.poisson, COUNTS.astype(np.int64), checkpoint_directory=tmp_path)
    assert not solved_blocks
    assert_allclose(fits.params["rate"], COUNTS.mean(1))
    assert_array_equal(np.flatnonzero(fits.status == jaxml.Status.BOUNDARY), [5])


@pytest.mark.parametrize("member_index", range(1, 20, 6))
def test_model_that_differs_in_one_member_is_refused(tmp_path, member_index):
    y = np.random.default_rng(0).normal(size=(20, 30))
    y[member_index, 0] = 50

    def fit_clipped(limit):
        def compute_terms(params, y):
            return -((y.clip(max=limit) - params["mu"]) ** 2)

        jaxml.fit_batch(compute_terms, y, init={"mu": 0.0}, checkpoint_directory=tmp_path)

    fit_clipped(100.0)
    with pytest.raises(ValueError, match="gives other values"):
        fit_clipped(10.0)
