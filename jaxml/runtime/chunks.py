"""Processing of a batch's members in chunks, so that peak memory depends on the chunk size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.runtime import progress
from jaxml.runtime.arrays import assign_leaves, round_down_to_power_of_two, take_leaves
from jaxml.runtime.devices import DevicePlacement

MIN_VECTORISED_MEMBER_COUNT = 16
"""The smallest member count for which a vectorised program is compiled."""

_ITERATION_COUNTS = 16, 4, 1
"""The candidates for `BatchShape.iteration_count`, in order of preference."""


class BatchShape(NamedTuple):
    """How one call of a compiled program processes a chunk of members.

    Attributes:
        vector_width: The number of members that are vectorised together.
        iteration_count: The number of such vectors that one call processes in sequence.
    """

    vector_width: int
    iteration_count: int = 1

    @property
    def chunk_size(self) -> int:
        """The number of members in one call."""
        return self.vector_width * self.iteration_count


def choose_batch_shape(
    placement: DevicePlacement, member_count: int, element_count: int
) -> BatchShape:
    """Return the batch shape for `member_count` members of `element_count` array elements each.

    There are few possible shapes, because each needs its own compilation. On a CPU, `vector_width`
    keeps the working set in one core's cache, and `iteration_count` amortises the call overhead.
    """
    max_width = round_down_to_power_of_two(
        placement.chunk_element_count // placement.device_count // element_count
    )
    next_power_of_four = 4 ** (((member_count - 1).bit_length() + 1) // 2)
    device_width = min(max_width, next_power_of_four)
    is_too_narrow = device_width < 4 and placement.device_count == 1
    if member_count < MIN_VECTORISED_MEMBER_COUNT or is_too_narrow:
        return BatchShape(1)
    if not placement.is_single_cpu or device_width < max_width:
        return BatchShape(device_width * placement.device_count)
    vector_width = max(device_width // 2, 4)
    iteration_count = next(
        (count for count in _ITERATION_COUNTS if member_count >= 6 * vector_width * count), 1
    )
    return BatchShape(vector_width, iteration_count)


def map_member_chunks(
    placement: DevicePlacement,
    function: Callable[[Any], Any],
    member_count: int,
    chunk_size: int,
    should_pad: bool = False,
) -> Any:
    """Apply `function` to each chunk of `range(member_count)`, and concatenate the results.

    Args:
        placement: The devices, which determine whether chunks run in parallel threads.
        function: Maps an array of member indices to a pytree whose leaves have a member axis. For
            a chunk of one member it receives an int, and returns leaves without that axis.
        member_count: The total number of members.
        chunk_size: The number of members in each chunk.
        should_pad: Whether to extend the last chunk to `chunk_size` by repeating its members.

    Returns:
        A pytree of NumPy arrays whose first axis has length `member_count`.
    """

    def run_chunk(chunk: slice) -> Any:
        valid_count = chunk.stop - chunk.start
        if chunk_size == 1 or (valid_count == 1 and not should_pad):
            return jax.tree.map(lambda array: np.asarray(array)[None], function(chunk.start))
        offsets = np.arange(chunk_size if should_pad else valid_count) % valid_count
        return take_leaves(function(chunk.start + offsets), slice(valid_count))

    return concatenate_chunks(placement, run_chunk, member_count, chunk_size)


def concatenate_chunks[Result](
    placement: DevicePlacement,
    function: Callable[[slice], Result],
    member_count: int,
    chunk_size: int,
) -> Result:
    """Return new NumPy arrays that join `function(chunk)` for consecutive slices of the members."""

    def run_chunk(start_index: int) -> Result:
        with np.errstate(all="ignore"):
            return function(slice(start_index, min(start_index + chunk_size, member_count)))

    if member_count <= chunk_size:
        return jax.tree.map(np.array, run_chunk(0))
    start_indices = range(0, member_count, chunk_size)
    results: Any = None
    chunk_results = progress.iter_with_progress(
        placement.map_in_threads(run_chunk, start_indices), len(start_indices), "chunks"
    )
    for start_index, chunk_result in zip(start_indices, chunk_results, strict=True):
        if results is None:
            results = jax.tree.map(
                lambda array: np.empty((member_count, *array.shape[1:]), array.dtype), chunk_result
            )
        assign_leaves(results, slice(start_index, start_index + chunk_size), chunk_result)
    return results
