"""The arguments that only a batch has: `in_axes`, lazy arrays, blocks of columns and labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.data.alignment import (
    check_index_alignment,
    check_not_indexed_by_member,
    get_axis_indexes,
    get_member_labels,
    is_default_index,
)
from jaxml.data.columns import Column, Kind, convert_columns, convert_to_numeric
from jaxml.data.containers import get_column_names
from jaxml.data.conversion import convert_to_array
from jaxml.data.labels import compute_missing_mask
from jaxml.data.readers import ArraySource, BatchReader, is_lazy_array
from jaxml.estimation.validation import ModelOrFunction, ValidatedData, validate_data
from jaxml.models.model import Model
from jaxml.problems.partitions import DataPartition
from jaxml.runtime.arrays import Array, is_sparse

type Axis = int | None
type InAxes = int | Sequence[Axis | Sequence[Axis]]

_LABEL_SCAN_ELEMENT_COUNT = 1 << 22


class _Deferred(NamedTuple):
    """An argument that is converted in blocks, and the small array that is validated in its place.

    Attributes:
        blocks: The blocks of a design, or None for a lazy array.
    """

    values: Any
    placeholder: Array
    blocks: tuple[ArraySource, ...] | None = None


def validate_batch(
    model: ModelOrFunction,
    data: Sequence[Any],
    in_axes: InAxes,
    weights: Any,
    init: Any,
    missing: str,
    needs_reader: bool,
) -> tuple[ValidatedData, DataPartition]:
    """Return a batch's labels and its one partition, which has a reader if its data need one.

    With a reader, the arrays of the `ValidatedData` have only the right dtypes and row shapes.
    """
    axes = _validate_axes(model, data, in_axes)
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}')
    if missing == "drop" and not isinstance(model, Model):
        raise ValueError('missing="drop" needs independent rows: write the likelihood as a Model')
    columns = model.columns if isinstance(model, Model) else ()
    deferred = {
        index: argument
        for index, (values, axis) in enumerate(zip(data, axes, strict=True))
        if (
            argument := _defer_argument(columns[index : index + 1], values, axis, missing == "drop")
        )
    }
    flags = [0 in axis if isinstance(axis, tuple) else axis == 0 for axis in axes]
    arguments = [
        deferred[i].placeholder if i in deferred else values for i, values in enumerate(data)
    ]
    validated_data = validate_data(model, arguments, init, flags, weights=weights)
    validated_data = _add_block_labels(validated_data, data, axes)
    check_not_indexed_by_member("weights", weights, validated_data.row_orders)

    sources = _list_sources(validated_data, deferred)
    has_lazy_weights = is_lazy_array(weights) and len(weights.shape) == 2
    member_count = _count_members(sources, weights)
    member_indices = np.arange(member_count)
    if not (deferred or has_lazy_weights or needs_reader or missing == "drop"):
        dataset = validated_data.create_batch_dataset(weights, member_count)
        return validated_data, DataPartition(member_indices, dataset)
    if not has_lazy_weights:
        weights = validated_data.create_batch_dataset(weights, member_count).weights
    _check_weights_shape(weights, validated_data.row_count, member_count)
    reader = BatchReader(
        columns=sources,
        weights=None
        if weights is None
        else ArraySource("weights", weights, len(weights.shape) > 1),
        member_count=member_count,
        replaces_unused_rows=validated_data.model.has_independent_rows,
        drops_missing=missing == "drop",
    )
    return validated_data, DataPartition(
        member_indices,
        reader.create_lazy_dataset(),
        reader=reader,
        has_valid_rows=True,
        original_columns=reader.create_original_columns(),
    )


def resolve_member_labels(validated_data: ValidatedData, labels: Any, member_count: int) -> Any:
    """Return `member_labels=` as an array, or else the labels of the data, or else None."""
    if labels is None:
        index = get_member_labels(validated_data.row_orders)
        return None if index is None or is_default_index(index) else np.array(index)
    is_listed = isinstance(labels, list | tuple) and any(type(label) is tuple for label in labels)
    array = np.fromiter(labels, object) if is_listed else convert_to_array("member_labels", labels)
    if array.shape != (member_count,):
        raise ValueError(
            f"member_labels must have one label for each of {member_count} members, but has shape "
            f"{array.shape}"
        )
    return np.array(array)


def _validate_axes(model: ModelOrFunction, data: Sequence[Any], in_axes: InAxes) -> list[Any]:
    """Return 0 or None for each argument, or a tuple of them for one that has blocks."""
    entries = [in_axes] * len(data) if isinstance(in_axes, int) else list(in_axes)
    axes: list[Any] = [tuple(axis) if isinstance(axis, list | tuple) else axis for axis in entries]
    flat_axes = [
        axis for entry in axes for axis in (entry if isinstance(entry, tuple) else [entry])
    ]
    if len(axes) != len(data) or not set(flat_axes) <= {0, None}:
        raise ValueError(f"in_axes must be 0 or None for each of the {len(data)} data arguments")
    for index, (values, axis) in enumerate(zip(data, axes, strict=True)):
        if not isinstance(axis, tuple):
            continue
        kinds = [column.kind for column in model.columns] if isinstance(model, Model) else []
        if kinds[index : index + 1] not in ([Kind.VECTOR], [Kind.ANY]):
            raise ValueError(f"in_axes[{index}] may be a tuple only for a Model's design matrix")
        if not (axis and isinstance(values, list | tuple) and len(values) == len(axis)):
            raise ValueError(
                f"in_axes[{index}] has {len(axis)} entries, so that argument must be a tuple of as "
                "many blocks of columns"
            )
    return axes


def _defer_argument(
    columns: Sequence[Column], values: Any, axis: Any, drops_missing: bool
) -> _Deferred | None:
    """`columns` holds the argument's declaration, unless the model is a plain function."""
    if isinstance(axis, tuple):
        blocks = tuple(
            _convert_block(f"{columns[0].name}[{index}]", block, block_axis == 0)
            for index, (block, block_axis) in enumerate(zip(values, axis, strict=True))
        )
        row_counts = {block.name: block.values.shape[int(block.is_stacked)] for block in blocks}
        if len(set(row_counts.values())) > 1:
            counts_text = ", ".join(f"{name} has {count}" for name, count in row_counts.items())
            raise ValueError(
                f"the blocks differ in their number of rows: {counts_text}; see in_axes"
            )
        shape = row_counts[blocks[0].name], sum(block.row_shape[0] for block in blocks)
        return _Deferred(values, np.zeros((1, *shape) if 0 in axis else shape), blocks)
    # Converting a masked array whole would make its integers floats, of up to eight times the size.
    is_masked = (
        drops_missing and isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biu"
    )
    if axis is None or not ((is_masked or is_lazy_array(values)) and values.shape):
        return None
    is_numeric = values.dtype.kind in "biuf"
    kinds = [column.kind for column in columns]
    if kinds == [Kind.CLASS] or (kinds == [Kind.BINARY] and not is_numeric):
        labels = _scan_labels(values)
        member_count = -(-len(labels) // max(1, np.prod(values.shape[1:], dtype=int)))
        return _Deferred(values, np.resize(labels, (max(1, member_count), *values.shape[1:])))
    return _Deferred(values, np.zeros((1, *values.shape[1:]), values.dtype))


def _convert_block(name: str, values: Any, is_stacked: bool) -> ArraySource:
    """A block is one column or several. A stacked one keeps its mask until it is read."""
    if is_sparse(values):
        raise ValueError(f"{name} cannot be sparse")
    if not (is_stacked and (is_lazy_array(values) or isinstance(values, np.ma.MaskedArray))):
        values = convert_to_numeric(name, values)
    row_shape = values.shape[1 + is_stacked :]
    if len(row_shape) > 1 or len(values.shape) <= is_stacked:
        raise ValueError(f"{name} has shape {values.shape}, which does not suit its in_axes entry")
    if not is_stacked:
        (values,) = convert_columns([Column(name, Kind.VECTOR)], [values]).arrays
    return ArraySource(name, values, is_stacked, row_shape or (1,))


def _scan_labels(values: Any) -> Array:
    """Return the distinct labels of a lazy response, on which the parameters depend."""
    block_size = max(1, _LABEL_SCAN_ELEMENT_COUNT // max(1, np.prod(values.shape[1:], dtype=int)))
    starts = range(0, values.shape[0], block_size)
    blocks = (np.ma.compressed(values[start : start + block_size]) for start in starts)
    labels = [np.unique(block[~compute_missing_mask(block)]) for block in blocks]
    return np.unique(np.concatenate(labels or [np.empty(0)]))


def _add_block_labels(
    validated_data: ValidatedData, data: Sequence[Any], axes: Sequence[Any]
) -> ValidatedData:
    """Add the column names and the indexes of the blocks that are frames or series."""
    column_names = list(validated_data.column_names)
    row_orders = list(validated_data.row_orders)
    for index, (blocks, block_axes) in enumerate(zip(data, axes, strict=True)):
        if not isinstance(block_axes, tuple):
            continue
        names: list[str | None] = []
        for block_index, (block, axis) in enumerate(zip(blocks, block_axes, strict=True)):
            description = f"{validated_data.model.columns[index].name}[{block_index}]"
            row_orders.append(get_axis_indexes(description, block, axis == 0))
            (width,) = np.shape(block)[1 + (axis == 0) :] or (1,)
            names += get_column_names(block, axis == 0) or [None] * width
        if any(names):
            column_names[index] = tuple(name or str(number) for number, name in enumerate(names))
    check_index_alignment(row_orders)
    return validated_data._replace(
        column_names=tuple(column_names),
        row_orders=tuple(row_orders),
        has_block_design=any(isinstance(axis, tuple) for axis in axes),
    )


def _list_sources(
    validated_data: ValidatedData, deferred: dict[int, _Deferred]
) -> tuple[tuple[ArraySource, ...], ...]:
    model = validated_data.model
    if not model.has_independent_rows:
        # A function's arguments are flattened, which changes their indices but not their identity.
        by_identity = {id(argument.placeholder): argument for argument in deferred.values()}
        arrays = enumerate(validated_data.arrays)
        deferred = {i: by_identity[id(array)] for i, array in arrays if id(array) in by_identity}

    def list_column_sources(index: int) -> tuple[ArraySource, ...]:
        column = model.columns[index]
        source = ArraySource(
            column.name,
            validated_data.arrays[index],
            validated_data.stacked_flags[index],
            validated_data.row_shapes[index],
        )
        if index not in deferred:
            return (source,)
        values, _, blocks = deferred[index]
        has_labels = column.kind is Kind.CLASS or (
            column.kind is Kind.BINARY and values.dtype.kind not in "biuf"
        )
        classes = validated_data.classes if has_labels else None
        return blocks or (source._replace(values=values, classes=classes),)

    return tuple(map(list_column_sources, range(len(validated_data.arrays))))


def _count_members(columns: Sequence[Sequence[ArraySource]], weights: Any) -> int:
    sources = [source for sources in columns for source in sources if source.is_stacked]
    counts = {source.name: source.values.shape[0] for source in sources}
    if not counts and len(np.shape(weights)) == 2:
        counts = {"weights": np.shape(weights)[0]}
    if len(set(counts.values())) != 1:
        counts_text = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(
            f"the data must agree on one number of data sets, but {counts_text or 'none has one'}. "
            "in_axes must be None for an argument that all members share, and 0 for the others"
        )
    member_count = next(iter(counts.values()))
    checks.check_has_rows(member_count)
    return member_count


def _check_weights_shape(weights: Any, row_count: int, member_count: int) -> None:
    """`row_count` is 0 for a plain function, whose number of terms is not known yet."""
    if weights is None:
        return
    row_count = row_count or weights.shape[-1]
    if weights.shape not in ((row_count,), (member_count, row_count)):
        raise ValueError(
            f"weights must have shape ({row_count},) or ({member_count}, {row_count}), not "
            f"{weights.shape}"
        )
