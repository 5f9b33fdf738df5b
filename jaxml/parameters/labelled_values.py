"""Parameter values given as a Series, a frame or a `DataArray`, aligned to the data's labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxml.data.alignment import find_permutation, is_default_index
from jaxml.data.columns import convert_to_numeric
from jaxml.data.containers import get_axis_labels, is_container
from jaxml.parameters.predictor import Predictor
from jaxml.runtime.arrays import Array

ColumnNames = Sequence[tuple[str, ...] | None]

_LABEL_MISMATCH_HINT = "correct the labels, or pass an array to pair values by position"


def align_parameters(
    values: Mapping[str, Any],
    predictors: Sequence[Predictor],
    column_names: ColumnNames,
    classes: Array | None = None,
) -> dict[str, Any]:
    """Return `values` with each labelled one as an array in the order of the data.

    Args:
        values: Parameter values by flat name.
        predictors: The model's predictors, whose coefficients must match their design's columns.
        column_names: For each data argument, its column names, or None if it is not a frame.
        classes: The labels of the response, if they are known.

    Raises:
        ValueError: If the labels of a coefficient vector are not its design's column names.
    """
    aligned_values = dict(values)
    labelled_names = [name for name, value in values.items() if is_container(value)]
    candidates: list[Any] = list(column_names)
    if classes is not None:
        has_contrasts = any(predictor.has_contrasts for predictor in predictors)
        candidates.append(classes[1:] if has_contrasts else classes)
    for name in labelled_names:
        design_indices = [
            predictor.design_index
            for predictor in predictors
            if predictor.coef_name == name and predictor.design_index < len(column_names)
        ]
        array = convert_to_numeric(name, values[name])
        for axis, labels in enumerate(get_axis_labels(values[name])):
            if design_indices and axis == 0:
                permutation = _find_design_permutation(
                    name, labels, column_names[design_indices[0]]
                )
            else:
                permutation = find_candidate_permutation(name, labels, candidates)
                if permutation is None and labels is not None:
                    # No data have these labels, as in `sample`, so they set the order of later axes
                    # and parameters. A covariance thus follows the order of its mean.
                    candidates.append(labels)
            array = array if permutation is None else array.take(permutation, axis)
        aligned_values[name] = array
    return aligned_values


def find_candidate_permutation(
    description: str, labels: Any, candidates: Sequence[Any]
) -> Array | None:
    """Return the indices that put `labels` in the order of a candidate with the same labels.

    The result is None if no candidate has those labels. If several have them in different orders,
    a ValueError is raised that refers to `labels` by `description`.
    """
    permutations = [find_permutation(labels, candidate) for candidate in candidates]
    distinct_permutations = {tuple(indices) for indices in permutations if indices is not None}
    if len(distinct_permutations) > 1:
        raise ValueError(
            f"the data have the labels of {description} in different orders; pass an array to "
            "pair values by position"
        )
    return np.array(distinct_permutations.pop()) if distinct_permutations else None


def _find_design_permutation(
    name: str, labels: Any, column_names: tuple[str, ...] | None
) -> Array | None:
    if labels is None or column_names is None or tuple(map(str, labels)) == column_names:
        return None
    permutation = find_permutation(labels, column_names)
    if permutation is None and not is_default_index(labels):
        raise ValueError(
            f"{name} has the labels {list(labels)[:8]}, but its design has the columns "
            f"{list(column_names)[:8]}; {_LABEL_MISMATCH_HINT}"
        )
    return permutation
