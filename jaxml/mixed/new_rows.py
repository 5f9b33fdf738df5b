"""Reading the covariates and the group labels of new rows, for a fit with random effects."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxml.data.alignment import check_index_alignment, get_axis_indexes
from jaxml.data.columns import encode_row_labels
from jaxml.mixed.terms import GroupData, get_random_terms
from jaxml.models.model import Model
from jaxml.results.encoder import DataEncoder

type GroupedRows = tuple[tuple[Any, ...], Sequence[GroupData]]
"""The covariates of some rows, without the shifts, and the group data of each random term."""


class GroupedRowEncoder(Protocol):
    """Reads the arguments of `predict`. Without `needs_groups`, the group data may be empty."""

    def __call__(
        self,
        encoder: DataEncoder,
        data: Sequence[Any],
        named_data: dict[str, Any],
        needs_groups: bool,
    ) -> GroupedRows: ...


def encode_grouped_arrays(
    encoder: DataEncoder, data: Sequence[Any], named_data: dict[str, Any], needs_groups: bool
) -> GroupedRows:
    """The `GroupedRowEncoder` of a fit to arrays, whose last array has the group labels."""
    model = encoder.model
    covariate_count = len(model.covariate_indices) - 1
    has_groups = len(data) == covariate_count + 1
    if not has_groups and (needs_groups or len(data) != covariate_count):
        names = ", ".join(model.columns[index].name for index in model.covariate_indices)
        raise ValueError(
            f"new rows need the arrays ({names}), but got {len(data)} arrays; with "
            "random=False the group labels may be omitted"
        )
    covariates = encoder.encode_new_data(*data[:covariate_count], **named_data)
    if not has_groups:
        return covariates, []
    axis_indexes = [get_axis_indexes("the new rows", values) for values in data[:covariate_count]]
    check_index_alignment([*axis_indexes, get_axis_indexes("group", data[-1])])
    return covariates, create_intercept_groups(model, data[-1], np.shape(data[0])[0])


def create_intercept_groups(model: Model, labels: Any, row_count: int) -> list[GroupData]:
    """Return the group data of a model from `varying`, whose designs are all ones."""
    levels, codes = encode_row_labels("group", labels, row_count)
    return [
        GroupData(levels, codes, np.ones((len(codes), len(term.effect_labels))))
        for term in get_random_terms(model)
    ]
