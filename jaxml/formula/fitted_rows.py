"""A formula fit's reference to its frame. A pickle keeps only the columns and rows in use."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxml.data import checks
from jaxml.data.alignment import AxisIndexes, check_index_alignment
from jaxml.data.containers import get_indexes
from jaxml.formula.column import FrameColumn, read_frame_column
from jaxml.formula.frames import Frame, get_key_names, normalise_name, read_row_values
from jaxml.runtime.arrays import Array


class _IndexDigest(NamedTuple):
    """Hashes of a pandas index, which detect a permutation without storing any label."""

    ordered_hash: bytes
    unordered_hash: bytes


@dataclasses.dataclass(frozen=True, eq=False)
class FittedRows:
    """The rows of a frame that were fitted.

    Attributes:
        row_indices: The indices of the fitted rows in the frame.
        frame_row_count: The number of rows in the frame.
        dropped_count: The number of rows that were dropped for missing values.
        used_column_names: The columns that the formulas and the other arguments read.
        frame: The frame, or None after unpickling.
        saved_columns: After unpickling, the fitted rows of the used columns.
        index_digests: After unpickling, the digests of the frame's index and of the fitted rows'
            index, keyed by length.
    """

    row_indices: Array
    frame_row_count: int
    dropped_count: int
    used_column_names: tuple[str, ...]
    frame: Frame | None
    saved_columns: Mapping[str, FrameColumn] = dataclasses.field(default_factory=dict)
    index_digests: Mapping[int, _IndexDigest] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        if self.frame is None:
            return vars(self)
        columns = {
            name: self.get_column(name).drop_unused_levels() for name in self.used_column_names
        }
        indexes = [] if self.frame.index is None else [self.frame.index, self.get_index()]
        digests = {len(index): _hash_index(index) for index in indexes}
        return vars(self) | {"frame": None, "saved_columns": columns, "index_digests": digests}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return `self`, which is immutable, so that a deep copy keeps its access to the frame."""
        return self

    def has_column(self, name: str) -> bool:
        if self.frame is None:
            return self._find_saved_column(name) is not None
        return self.frame.has_column(name)

    def get_column(self, name: str) -> FrameColumn:
        """Return the fitted rows of the column `name`."""
        if self.frame is not None:
            return self.frame.get_column(name).select_frame_rows(self.row_indices)
        if (column := self._find_saved_column(name)) is None:
            raise ValueError(
                f"this fit has no column {name!r}: it was unpickled, and a pickle keeps only the "
                f"columns that the fit used. Pass the labels themselves, as in frame[{name!r}]"
            )
        return column

    def get_index(self) -> Any:
        """Return the pandas index of the fitted rows, or None if there is none."""
        index = None if self.frame is None else self.frame.index
        return None if index is None else index[self.row_indices]

    def get_key_names(self, keys: Any) -> tuple[str, ...]:
        return get_key_names(keys, self.frame_row_count, self.has_column)

    def read_keys(self, argument_name: str, keys: Any) -> list[FrameColumn]:
        """Read `keys`: column names, or labels for either the frame's rows or the fitted rows."""
        if names := self.get_key_names(keys):
            return list(map(self.get_column, names))
        if len(keys) == len(self.row_indices) != self.frame_row_count:
            self._check_index_order(argument_name, keys, "the fitted rows", self.get_index())
            return [read_frame_column(argument_name, keys, self.row_indices)]
        self._check_index_order(argument_name, keys, "the frame", self.frame and self.frame.index)
        column = read_row_values(argument_name, keys, self.frame_row_count)
        return [column.select_frame_rows(self.row_indices)]

    def _find_saved_column(self, name: str) -> FrameColumn | None:
        matches = (
            column
            for saved_name, column in self.saved_columns.items()
            if normalise_name(saved_name) == normalise_name(name)
        )
        return self.saved_columns.get(name) or next(matches, None)

    def _check_index_order(
        self, argument_name: str, values: Any, source_name: str, source_index: Any
    ) -> None:
        """Check the index of `values` against `source_index`, or against a digest if it is None."""
        for index in get_indexes(values)[:1]:
            if index is not None and source_index is not None:
                check_index_alignment(
                    [
                        AxisIndexes(source_name, (source_index,)),
                        AxisIndexes(argument_name, (index,)),
                    ]
                )
            elif index is not None and (expected_digest := self.index_digests.get(len(index))):
                digest = _hash_index(index)
                if (
                    digest.unordered_hash == expected_digest.unordered_hash
                    and digest.ordered_hash != expected_digest.ordered_hash
                ):
                    raise ValueError(
                        f"{source_name} and {argument_name} have the same index in different "
                        "orders; align them, or pass arrays to pair rows by position"
                    )


class _UnsharedRows(FittedRows):
    """The rows of a batch that was joined from fits to different frames. Only members have any."""

    def get_column(self, name: str) -> FrameColumn:
        raise ValueError(
            f"the members were fitted to different frames, so the batch has no column {name!r}; "
            "use member(label), or the fits that were passed to concatenate_fits"
        )


def create_unshared_rows() -> FittedRows:
    """Return the rows of a batch whose members have no frame in common."""
    return _UnsharedRows(np.zeros(0, int), 0, 0, (), None)


def _hash_index(index: Any) -> _IndexDigest:
    pandas = checks.import_optional_dependency("pandas", "formula")
    hashes = pandas.util.hash_pandas_object(index).to_numpy()
    return _IndexDigest(
        ordered_hash=hashlib.sha256(hashes.tobytes()).digest(),
        unordered_hash=hashlib.sha256(np.sort(hashes).tobytes()).digest(),
    )
