"""The indices, in the unconstrained vector, of the parameters behind each input of a density."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxml.parameters.layout import Layout
from jaxml.parameters.predictor import Predictor
from jaxml.runtime.arrays import Array, Shape


class LastAxisIndexer:
    """Selects `indices` on the last axis of an array.

    Consecutive indices become a slice, because a gather is slow to compile and copies on the host.
    """

    def __init__(self, indices: Array) -> None:
        start_index = int(indices.flat[0]) if indices.size else 0
        self.size = indices.size
        stop_index = start_index + self.size
        is_contiguous = np.array_equal(indices.ravel(), np.arange(start_index, stop_index))
        self.key = slice(start_index, stop_index) if is_contiguous else indices.ravel()
        self.shape: Shape = indices.shape

    def gather_entries(self, array: Array) -> Array:
        """Return `array[..., indices]`."""
        return array[..., self.key].reshape(*array.shape[:-1], *self.shape)


class ParameterIndexMap(NamedTuple):
    """Splits the unconstrained vector into coefficient matrices and other parameters.

    Attributes:
        coefficient_indexers: For each predictor, selects its intercept and coefficients with shape
            (width, output_count). Under softmax there is one output per non-reference class.
        predictor_slices: For each predictor, its `output_count` rows of `DensityInputs.predictors`.
        other_params_indexer: Selects the parameters outside the predictors.
        column_order_permutation: Restores the order of the unconstrained vector, given the
            flattened coefficient matrices followed by the other parameters.
        class_order_permutation: The same, given the transposed coefficient matrices.
    """

    coefficient_indexers: tuple[LastAxisIndexer, ...]
    predictor_slices: tuple[slice, ...]
    other_params_indexer: LastAxisIndexer
    column_order_permutation: LastAxisIndexer
    class_order_permutation: LastAxisIndexer


@functools.lru_cache(maxsize=256)
def build_parameter_index_map(
    layout: Layout, predictors: tuple[Predictor, ...]
) -> ParameterIndexMap:
    def get_coefficient_indices(predictor: Predictor) -> Array:
        output_count = math.prod(layout.slots[predictor.coef_name].shape[1:])
        return np.vstack(
            [
                layout.get_parameter_indices(name).reshape(-1, output_count)
                for name in predictor.parameter_names
            ]
        )

    def build_inverse_permutation(index_blocks: list[Array]) -> LastAxisIndexer:
        return LastAxisIndexer(np.argsort(np.concatenate([*index_blocks, other_indices], None)))

    coefficient_indices = list(map(get_coefficient_indices, predictors))
    other_indices = np.flatnonzero(~layout.build_predictor_mask(predictors))
    offsets = np.cumsum([0, *(indices.shape[1] for indices in coefficient_indices)])
    return ParameterIndexMap(
        coefficient_indexers=tuple(map(LastAxisIndexer, coefficient_indices)),
        predictor_slices=tuple(itertools.starmap(slice, itertools.pairwise(offsets))),
        other_params_indexer=LastAxisIndexer(other_indices),
        column_order_permutation=build_inverse_permutation(coefficient_indices),
        class_order_permutation=build_inverse_permutation(
            [indices.T for indices in coefficient_indices]
        ),
    )
