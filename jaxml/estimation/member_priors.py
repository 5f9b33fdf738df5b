"""`prior_args=` in a batch: one prior, with arguments that differ between the members."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxml.data.columns import convert_to_numeric
from jaxml.estimation.labelled_options import LabelledAxis, align_member_values
from jaxml.estimation.options import FitOptions, validate_prior_args
from jaxml.problems.partitions import DataPartition


def distribute_prior_args(
    options: FitOptions, partitions: Sequence[DataPartition], member_axis: LabelledAxis
) -> list[DataPartition]:
    """Return `partitions`, each with a copy of its members' entries of `prior_args`."""
    member_count = sum(len(partition.member_indices) for partition in partitions)
    arrays = []
    for index, values in enumerate(validate_prior_args(options)):
        name = f"prior_args[{index}]"
        array = np.asarray(convert_to_numeric(name, align_member_values(name, values, member_axis)))
        if array.shape[:1] != (member_count,):
            raise ValueError(
                f"{name} must have a leading axis of {member_count} members, but has shape "
                f"{array.shape}; let the prior's closure hold a value that all members share"
            )
        arrays.append(array)
    return [
        dataclasses.replace(
            partition, prior_args=tuple(array[partition.member_indices] for array in arrays)
        )
        for partition in partitions
    ]
