"""Blocks of rows that share no random effect, so that their marginal log-likelihoods add."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml.mixed.marginal import kernels
from jaxml.mixed.marginal.crossed import CrossedInformation, SparsityPattern
from jaxml.mixed.marginal.information import FactorisedInformation, NestedInformation
from jaxml.mixed.marginal.kernels import ConditionalModel, RowData, RowInputs
from jaxml.mixed.marginal.restricted import BorderedInformation, RemlSpace
from jaxml.mixed.marginal.space import (
    EffectSpace,
    GroupingFactor,
    LevelIndexMap,
    multiply_matrices,
    transpose_matrices,
)
from jaxml.mixed.terms import GroupData
from jaxml.objectives.inputs import DensityInputMap
from jaxml.runtime import compilation
from jaxml.runtime.arrays import Array
from jaxml.runtime.row_mapping import map_rows

MAX_ROW_BLOCK_SIZE = 1 << 14
"""The number of rows that fit in one core's cache, and the maximum for one compiled call."""

_SMALL_TILE_SIZE = 1 << 10


class EffectStructure(NamedTuple):
    """The layout of the effects of all random terms.

    Attributes:
        space: The distinct grouping factors, over all rows.
        term_slots: The slot indices of each term.
        factor_indices: The index of each term's factor in `space`.
    """

    space: EffectSpace
    term_slots: tuple[tuple[int, ...], ...]
    factor_indices: tuple[int, ...]


def build_effect_structure(groups: Sequence[GroupData]) -> EffectStructure:
    """Lay out the terms' effects. Terms that partition the rows identically share a factor."""
    term_levels = [LevelIndexMap.create_renumbered(group.codes) for group in groups]
    # A factor's key is the index of the first term that has it.
    term_keys = [
        next(
            key
            for key, other in enumerate(term_levels)
            if other.level_count == levels.level_count and levels.is_nested_in(other)
        )
        for levels in term_levels
    ]
    term_widths = [group.design.shape[1] for group in groups]
    factor_widths = np.bincount(term_keys, term_widths).astype(int).tolist()
    factors = {key: GroupingFactor(factor_widths[key], term_levels[key]) for key in term_keys}
    keys_by_level_count = sorted(set(term_keys), key=lambda key: -term_levels[key].level_count)
    keys_by_size = sorted(keys_by_level_count, key=lambda key: -factors[key].size)
    is_nested = EffectSpace([factors[key] for key in keys_by_level_count]).is_nested
    ordered_keys = keys_by_level_count if is_nested else keys_by_size
    factor_indices = tuple(map(ordered_keys.index, term_keys))
    slots_by_term = {}
    unused_slots = itertools.count()
    for term_index in sorted(range(len(groups)), key=lambda index: factor_indices[index]):
        slots_by_term[term_index] = tuple(itertools.islice(unused_slots, term_widths[term_index]))
    return EffectStructure(
        space=EffectSpace([factors[key] for key in ordered_keys]),
        term_slots=tuple(slots_by_term[term_index] for term_index in range(len(groups))),
        factor_indices=factor_indices,
    )


def split_into_row_blocks(
    space: EffectSpace, needs_single_block: bool
) -> list[tuple[Array, EffectSpace]]:
    """Return the row indices of each block, sorted by group, and the block's effect space.

    Crossed factors always give a single block.
    """
    sort_keys = [factor.levels.compact_codes for factor in space.factors]
    sort_indices = np.lexsort(sort_keys if space.is_nested else sort_keys[::-1])
    split_indices: Array = []
    if space.is_nested and not needs_single_block:
        group_start_indices = space.factors[-1].levels.start_indices
        block_count = -(-len(sort_indices) // (0.95 * MAX_ROW_BLOCK_SIZE))
        block_by_group = group_start_indices * block_count // len(sort_indices)
        split_indices = group_start_indices[np.flatnonzero(np.diff(block_by_group)) + 1]

    def restrict_factor(factor: GroupingFactor, row_indices: Array) -> GroupingFactor:
        codes = factor.levels.codes[row_indices]
        if space.is_nested:
            codes = np.cumsum(np.diff(codes, prepend=codes[0]) != 0)
        return GroupingFactor(factor.width, LevelIndexMap(codes))

    return [
        (
            row_indices,
            EffectSpace([restrict_factor(factor, row_indices) for factor in space.factors]),
        )
        for row_indices in np.split(sort_indices, split_indices)
    ]


@dataclass(frozen=True)
class RowBlock:
    """Rows whose effects appear in no other block.

    Attributes:
        conditional_model: The density of a row given the effects.
        row_indices: The indices of these rows among all rows with non-zero weight.
        data: The columns and weights of these rows.
        designs: The linear map from a position to the density's inputs.
        multipliers: The multiplier of each slot's effect in each target, shaped (targets, slots,
            rows).
        space: The integration variables. Under REML they include the coefficients.
        put_on_local_device: Transfers a pytree to the device that runs the kernels.
    """

    conditional_model: ConditionalModel
    row_indices: Array
    data: RowData
    input_map: DensityInputMap
    multipliers: Array
    space: EffectSpace | RemlSpace
    put_on_local_device: Callable[[Any], Any]

    @property
    def effect_space(self) -> EffectSpace:
        """`space` without the coefficients that REML adds."""
        return self.space.effect_space if isinstance(self.space, RemlSpace) else self.space

    @functools.cached_property
    def independent_components(self) -> tuple[LevelIndexMap, LevelIndexMap]:
        """The maps from rows, and from integration variables, to independent components."""
        if isinstance(self.space, RemlSpace) or not self.space.is_nested:
            row_components = LevelIndexMap(np.zeros_like(self.row_indices))
            return row_components, LevelIndexMap(np.zeros(self.space.size, int))
        outermost_levels = self.space.factors[-1].levels
        component_codes = [
            np.tile(levels.take_first_by_level(outermost_levels.codes), width)
            for width, levels in self.space.factors
        ]
        return outermost_levels, LevelIndexMap(np.concatenate(component_codes))

    def factorise_information(self, loadings: Array, curvatures: Array) -> FactorisedInformation:
        """Factorise H for `loadings` (inputs, slots, rows) and the Hessians in those inputs."""
        effect_loadings = loadings[:, : self.effect_space.width]
        row_matrices = multiply_matrices(
            transpose_matrices(effect_loadings), multiply_matrices(curvatures, effect_loadings)
        )
        effect_information: FactorisedInformation = (
            NestedInformation(self.effect_space, row_matrices)
            if self.effect_space.is_nested
            else CrossedInformation(self._sparsity_pattern, row_matrices)
        )
        if isinstance(self.space, RemlSpace):
            return BorderedInformation(self.space, effect_information, loadings, curvatures)
        return effect_information

    def compute_scales(self, position: Array) -> list[Array]:
        """Return the result of `kernels.evaluate_scale_derivatives` at `position`."""
        density_position = self.put_on_local_device(
            self.input_map.index_map.other_params_indexer.gather_entries(position)
        )
        derivatives = compilation.call_compiled(
            kernels.evaluate_scale_derivatives,
            (),
            self.conditional_model,
            density_position,
            compiler_options=compilation.UNOPTIMISED_COMPILER_OPTIONS,
        )
        return list(map(np.asarray, derivatives))

    def compute_loadings(self, scales: Array, coefficient_loading: float) -> Array:
        """Return the loadings (..., inputs, slots, rows) for a scale matrix or its tangents.

        Under REML an extra slot has the loading `coefficient_loading` on the first linear
        predictor: 1 for a scale matrix, and 0 for tangents.
        """
        loadings = np.einsum("isn,...sq->...iqn", self.multipliers, scales)
        if not isinstance(self.space, RemlSpace):
            return loadings
        predictor_index = self.conditional_model.predictor_input_indices[0]
        *batch_shape, target_count, slot_count, row_count = loadings.shape
        input_count = max(target_count, predictor_index + 1)
        reml_loadings = np.zeros((*batch_shape, input_count, slot_count + 1, row_count))
        reml_loadings[..., :target_count, :slot_count, :] = loadings
        reml_loadings[..., predictor_index, -1, :] = coefficient_loading
        return reml_loadings

    def compute_base_inputs(self, position: Array) -> RowInputs:
        """Return the rows' inputs with every effect at 0. They are linear in `position`."""
        (inputs,), _ = self.compute_tangents(position[None])
        per_row, shared = np.split(inputs, [self.conditional_model.per_row_input_count])
        return RowInputs(per_row, shared[:, 0])

    def compute_tangents(self, directions: Array) -> tuple[Array, Array]:
        """Return the tangents of the base inputs and of the terms' parameters along `directions`.

        Their shapes are (directions, inputs, rows) and (directions, parameters).
        """
        model = self.conditional_model
        predictor_tangents, density_tangents = self.input_map.compute_tangents(directions)
        shared_tangents, term_tangents = np.split(density_tangents, [model.shared_input_count], 1)
        input_count = model.per_row_input_count + model.shared_input_count
        if model.predictor_input_indices == tuple(range(input_count)):
            return predictor_tangents, term_tangents
        input_tangents = np.zeros((len(directions), input_count, len(self.row_indices)))
        input_tangents[:, model.per_row_input_count :] = shared_tangents[..., None]
        if model.predictor_input_indices:
            input_tangents[:, model.predictor_input_indices] = predictor_tangents
        return input_tangents, term_tangents

    def evaluate_kernel(
        self, kernel: Callable[..., Any], input_count: int, inputs: RowInputs
    ) -> list[Array]:
        """Evaluate `kernel`, a function from `kernels.py`, on every row, in tiles of a fixed size.

        `input_count` is the kernel's static argument. If `inputs.per_row` has a leading axis of
        nodes, so does each result.
        """
        data = self.data
        per_row = inputs.per_row
        node_shape = inputs.per_row.shape[:-2]
        if node_shape == (1,):
            per_row = per_row[0]
        elif node_shape:
            data = jax.tree.map(lambda array: np.tile(array, node_shape), data)
            per_row = np.hstack(per_row)
        row_count = per_row.shape[-1]
        tile_size = MAX_ROW_BLOCK_SIZE if row_count > 4 * _SMALL_TILE_SIZE else _SMALL_TILE_SIZE

        def evaluate_tile(tile: tuple[RowData, Array]) -> Any:
            tile_data, tile_inputs = tile
            return compilation.call_compiled(
                kernel,
                (input_count,),
                self.conditional_model,
                tile_data,
                self.put_on_local_device(RowInputs(tile_inputs, inputs.shared)),
                compiler_options=compilation.SMALL_KERNEL_COMPILER_OPTIONS,
            )

        rows = data, per_row
        outputs = map_rows(
            evaluate_tile, rows, tile_size, should_pad=True, input_axis=-1, output_axis=-1
        )
        if not node_shape:
            return list(outputs)
        return [
            np.moveaxis(output.reshape(*output.shape[:-1], *node_shape, -1), -2, 0)
            for output in outputs
        ]

    @functools.cached_property
    def _sparsity_pattern(self) -> SparsityPattern:
        return SparsityPattern(self.effect_space)
