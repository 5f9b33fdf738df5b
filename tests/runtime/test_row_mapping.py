"""`map_rows` returns what one call on all rows would, for any block size."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxml.runtime.row_mapping import map_rows


@pytest.mark.parametrize("should_pad", [False, True])
@pytest.mark.parametrize("row_count", [0, 1, 4, 8, 11])
@pytest.mark.parametrize("xp", [np, jnp])
def test_result_equals_single_call(xp, row_count, should_pad):
    X = np.arange(2.0 * row_count).reshape(row_count, 2)
    codes = np.arange(row_count, dtype=np.int32)
    block_row_counts = []

    def evaluate_block(block):
        block_row_counts.append(len(block["codes"]))
        assert block["weights"] is None
        return block["X"] * block["codes"][:, None], block["codes"]

    rows = {"X": xp.asarray(X), "codes": xp.asarray(codes), "weights": None}
    results = map_rows(evaluate_block, rows, 4, should_pad=should_pad)

    for result, expected in zip(results, (X * codes[:, None], codes), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
        assert result.flags.writeable
        assert not np.shares_memory(result, codes)
    expected_counts = {0: [0], 1: [1], 4: [4], 8: [4, 4], 11: [4, 4, 3]}[row_count]
    assert block_row_counts == ([4] * len(expected_counts) if should_pad else expected_counts)


@pytest.mark.parametrize(
    ("values", "expected_blocks"),
    [([5, 6, 7, 8, 9], [[5, 6, 7], [8, 9, 8]]), ([], [[1, 1, 1]])],
)
def test_padding_copies_first_row_of_block(values, expected_blocks):
    blocks = []

    def record_block(block):
        blocks.append(block.tolist())
        return block

    map_rows(record_block, np.array(values), 3, should_pad=True)
    assert blocks == expected_blocks


@pytest.mark.parametrize("should_pad", [False, True])
@pytest.mark.parametrize("xp", [np, jnp])
def test_input_and_output_axes(xp, should_pad):
    values = np.arange(42.0).reshape(2, 3, 7)
    result = map_rows(
        lambda block: block.mT,
        xp.asarray(values),
        3,
        should_pad=should_pad,
        input_axis=-1,
        output_axis=1,
    )
    np.testing.assert_array_equal(result, values.mT, strict=True)


@pytest.mark.parametrize("sparse_type", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_sparse_rows(sparse_type):
    X = np.eye(5, 3)
    np.testing.assert_array_equal(map_rows(lambda block: block.toarray(), sparse_type(X), 2), X)


def test_unpadded_result_may_have_several_entries_per_row():
    result = map_rows(lambda indices: indices.repeat(3), np.arange(5), 2)
    np.testing.assert_array_equal(result, np.arange(5).repeat(3))
