"""From a user's arguments to numeric arrays of the right types and shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.data.alignment import (
    AxisIndexes,
    check_index_alignment,
    get_axis_indexes,
    has_member_dimension,
)
from jaxml.data.columns import Column, convert_to_numeric, list_axis_indexes
from jaxml.data.containers import get_column_names
from jaxml.data.dataset import Dataset, Stacking
from jaxml.models import function_model
from jaxml.models.model import GROUPS_UNSUPPORTED_MESSAGE, Model
from jaxml.runtime.arrays import Array, Shape, is_sparse

type ModelOrFunction = Model | Callable[..., Array]

_MAX_DENSIFIED_ELEMENT_COUNT = 1_000_000


class ValidatedData(NamedTuple):
    """A user's data as numeric arrays, with the labels that conversion removed.

    Attributes:
        model: The user's model, or one that wraps the user's function.
        stacked_flags: Whether each array has a member axis before its rows.
        classes: The labels of a categorical response.
        column_names: For each array, its column names if it was a frame.
        row_orders: The pandas indexes of the arguments, to align per-row values given later.
        has_block_design: Whether a design was a tuple of blocks of columns.
    """

    model: Model
    arrays: tuple[Array, ...]
    stacked_flags: tuple[bool, ...]
    classes: Array | None
    column_names: tuple[tuple[str, ...] | None, ...]
    row_orders: tuple[AxisIndexes, ...] = ()
    has_block_design: bool = False

    @property
    def row_shapes(self) -> tuple[Shape, ...]:
        """The shape of one row of each array."""
        pairs = zip(self.arrays, self.stacked_flags, strict=True)
        return tuple(array.shape[1 + is_stacked :] for array, is_stacked in pairs)

    @property
    def class_count(self) -> int:
        return 0 if self.classes is None else len(self.classes)

    @property
    def row_count(self) -> int:
        """0 for a plain function, whose data need not have rows."""
        return self.arrays[0].shape[self.stacked_flags[0]] if self.model.has_independent_rows else 0

    def create_dataset(self, weights: Any) -> Dataset:
        """Return the data of a single fit, after validating the user's `weights`."""
        if weights is not None:
            row_count = self.row_count or np.size(weights)
            weights = checks.validate_weights(weights, row_count, self.row_orders)
        return Dataset(self.arrays, weights)

    def create_batch_dataset(self, weights: Any, member_count: int) -> Dataset:
        """Return the data of a batch. Invalid weights of one member affect only its status."""
        if weights is None:
            return Dataset(self.arrays, None, Stacking(self.stacked_flags))
        weights = convert_to_numeric("weights", weights)
        if weights.ndim == 1:
            weights = checks.validate_weights(weights, len(weights))
        elif weights.ndim != 2 or len(weights) != member_count:
            raise ValueError(
                f"weights must have shape (rows,) or ({member_count}, rows), not {weights.shape}"
            )
        return Dataset(self.arrays, weights, Stacking(self.stacked_flags, weights.ndim == 2))


def validate_data(
    model: ModelOrFunction,
    data: Sequence[Any],
    init: Any,
    stacked_flags: Sequence[bool] | None = None,
    **auxiliary_columns: Any,
) -> ValidatedData:
    """Convert `data` for a model or a plain function, whose parameters `init` declares.

    `auxiliary_columns` are other per-row arguments, such as weights. Only their index is checked.
    """
    flags = tuple(stacked_flags or [False] * len(data))
    if not isinstance(model, Model):
        model, data, argument_indices = function_model.build_function_model(
            model, data, init, flags
        )
        flags = tuple(flags[index] for index in argument_indices)
    if model.is_marginal:
        raise ValueError(GROUPS_UNSUPPORTED_MESSAGE)
    return validate_model_data(model, data, flags, auxiliary_columns)


def validate_model_data(
    model: Model,
    data: Sequence[Any],
    stacked_flags: tuple[bool, ...],
    auxiliary_columns: dict[str, Any],
) -> ValidatedData:
    """Convert one argument for each of `model.columns`."""
    arrays, classes = model.convert_data(data, stacked_flags)
    row_orders = list_axis_indexes(model.columns, data, stacked_flags) + tuple(
        get_axis_indexes(name, values, has_member_dimension(values))
        for name, values in auxiliary_columns.items()
    )
    check_index_alignment(row_orders)
    column_names = tuple(map(get_column_names, data, stacked_flags))
    if not model.has_independent_rows:
        checks.check_has_rows(min((array.size for array in arrays), default=1))
        return ValidatedData(model, arrays, stacked_flags, None, column_names, row_orders)

    design_indices = {predictor.design_index for predictor in model.predictors}
    arrays = tuple(
        array if index in design_indices else _convert_to_dense(model, column, array)
        for index, (column, array) in enumerate(zip(model.columns, arrays, strict=True))
    )
    validated_data = ValidatedData(model, arrays, stacked_flags, classes, column_names, row_orders)
    checks.check_has_rows(validated_data.row_count)
    return validated_data


def select_weights(weights: Any, sampling_weights: Any) -> Any:
    """Return whichever of the two arguments the user gave."""
    if weights is not None and sampling_weights is not None:
        raise ValueError("give weights= or sampling_weights=, not both; repeat the counted rows")
    return sampling_weights if weights is None else weights


def _convert_to_dense(model: Model, column: Column, array: Array) -> Array:
    if not is_sparse(array):
        return array
    if array.shape[0] * array.shape[1] > _MAX_DENSIFIED_ELEMENT_COUNT:
        hint = "; use its closed_form" if model.estimator else ""
        raise ValueError(
            f"fit takes a large sparse {column.name} only for a regression, not {model.name}{hint}"
        )
    return array.toarray()
