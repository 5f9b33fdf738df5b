"""`BlockDesign`: a stacked design matrix whose shared columns are stored only once."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxml.data.dataset import Dataset, Stacking
from jaxml.runtime.arrays import Array, Shape


@dataclasses.dataclass(frozen=True)
class BlockDesign:
    """A lazy array of shape (members, rows, columns), which indexing its members materialises.

    Attributes:
        blocks: Each has the shape (members, rows, columns), or (rows, columns) if it is shared.
    """

    blocks: tuple[Array, ...]

    @property
    def shape(self) -> Shape:
        leading_shape = np.broadcast_shapes(*(block.shape[:-1] for block in self.blocks))
        return (*leading_shape, sum(block.shape[-1] for block in self.blocks))

    @property
    def dtype(self) -> np.dtype:
        return _choose_dtype(self.blocks)

    def __getitem__(self, selection: Any) -> Array:
        return _concatenate_blocks(
            [block[selection] if block.ndim == 3 else block for block in self.blocks]
        )


def join_blocks(blocks: Sequence[Array]) -> Array:
    """Return the column that consists of `blocks`. It is lazy if one of several is stacked."""
    if len(blocks) == 1:
        return blocks[0]
    is_stacked = any(block.ndim == 3 for block in blocks)
    return BlockDesign(tuple(blocks)) if is_stacked else _concatenate_blocks(blocks)


def split_block_designs(dataset: Dataset) -> tuple[Dataset, tuple[int, ...]]:
    """Return `dataset` with a column for each block, and each former column's number of blocks."""
    groups = [
        [(block, block.ndim == 3) for block in column.blocks]
        if isinstance(column, BlockDesign)
        else [(column, is_stacked)]
        for column, is_stacked in zip(dataset.columns, dataset.stacked_flags, strict=True)
    ]
    columns, flags = zip(*itertools.chain(*groups), strict=True)
    stacking = dataset.stacking and Stacking(flags, dataset.has_stacked_weights)
    return dataclasses.replace(dataset, columns=columns, stacking=stacking), tuple(map(len, groups))


def _choose_dtype(blocks: Sequence[Array]) -> np.dtype:
    dtype = np.result_type(*blocks)
    return dtype if dtype.kind == "f" else np.dtype(float)


def _concatenate_blocks(blocks: Sequence[Array]) -> Array:
    leading_shape = np.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    blocks = [np.broadcast_to(block, (*leading_shape, block.shape[-1])) for block in blocks]
    return np.concatenate(blocks, -1, dtype=_choose_dtype(blocks))
