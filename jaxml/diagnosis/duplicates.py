"""Members that are identical, as genes without reads are, and so need only one diagnosis."""

import jax
import numpy as np

from jaxml.problems.problem import Problem
from jaxml.runtime.arrays import Array, IntArray


def find_representatives(problem: Problem, member_indices: IntArray, *arrays: Array) -> IntArray:
    """Return for each member the index of the first one with the same data and rows of `arrays`."""
    own_indices = np.arange(len(member_indices))
    if len(member_indices) == 1 or not problem.is_vectorisable:
        return own_indices
    keys = np.hstack(arrays, dtype=float)
    _, first_indices, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    representatives = first_indices[inverse]
    candidates = np.flatnonzero(representatives != own_indices)
    if not len(candidates):
        return own_indices

    def has_equal_data(chunk: Array) -> Array:
        indices = np.atleast_1d(candidates[chunk])
        left, right = (
            jax.tree.leaves(problem.dataset.select_members(selection).drop_shared_arrays())
            for selection in (member_indices[indices], member_indices[representatives[indices]])
        )
        is_equal = np.ones(len(indices), bool)
        for left_array, right_array in zip(left, right, strict=True):
            equal_mask = np.asarray(left_array) == np.asarray(right_array)
            is_equal &= equal_mask.reshape(len(indices), -1).all(1)
        return is_equal.reshape(np.shape(chunk))

    distinct_indices = candidates[~problem.map_chunks(has_equal_data, len(candidates))]
    representatives[distinct_indices] = distinct_indices
    return representatives
