"""Evaluation of a function on consecutive blocks of rows, from the host.

Blocks bound the peak memory, and padded blocks let all row counts share one compiled program.
`chunks.py` splits the members of a batch instead, and adds threads and a progress bar.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxml.runtime.arrays import Array, pad_rows, slice_axis


def map_rows(
    function: Callable[[Any], Any],
    rows: Any,
    block_size: int,
    *,
    should_pad: bool = False,
    input_axis: int = 0,
    output_axis: int = 0,
    map_function: Callable[..., Iterable[Any]] = map,
) -> Any:
    """Apply `function` to each block of `rows`, and concatenate the results.

    If there are no rows, `function` is still called once, to determine the shapes of the results.

    Args:
        function: Maps a block, with the structure of `rows`, to a pytree of arrays.
        rows: A pytree of at least one array, all with the same length on `input_axis`. Unless
            `should_pad`, a leaf may be a SciPy CSR matrix. To map over indices, pass an `arange`.
        block_size: The maximum number of rows in one call of `function`.
        should_pad: Whether to extend the last block to `block_size` rows with `pad_rows`.
            `function` must then return one entry per row, and the padding's entries are dropped.
        input_axis: The row axis of each leaf of `rows`.
        output_axis: The axis on which each leaf of the results is concatenated.
        map_function: Replaces `map`, for example to evaluate the blocks in threads.

    Returns:
        A pytree of new, writeable NumPy arrays, with the structure that `function` returns.
    """
    leaves, structure = jax.tree.flatten(rows)
    row_count = leaves[0].shape[input_axis]
    start_indices = range(0, max(row_count, 1), block_size)

    def evaluate_block(start_index: int) -> Any:
        stop_index = min(start_index + block_size, row_count)
        block = [slice_axis(leaf, start_index, stop_index, input_axis) for leaf in leaves]
        if should_pad and stop_index - start_index < block_size:
            block = [pad_rows(leaf, block_size, input_axis) for leaf in block]
        return function(jax.tree.unflatten(structure, block))

    def concatenate_blocks(*blocks: Array) -> Array:
        arrays = list(map(np.asarray, blocks))
        if should_pad:
            arrays[-1] = slice_axis(arrays[-1], 0, row_count - start_indices[-1], output_axis)
        return np.concatenate(arrays, output_axis)

    return jax.tree.map(concatenate_blocks, *map_function(evaluate_block, start_indices))
