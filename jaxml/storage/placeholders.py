"""The parts of a loaded fit that replace rows and code, and raise if a result needs either."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from jaxml.data.dataset import Dataset
from jaxml.inference.fit_state import FitState
from jaxml.inference.row_summary import RowSummary
from jaxml.penalties.base import Penalty
from jaxml.runtime.arrays import Array, take_leaves


def raise_missing_rows(*arguments: Any, **keywords: Any) -> NoReturn:
    raise ValueError(
        "this needs the fitted rows, which a fit from load_fit does not have; fit the model again, "
        "or to predict or simulate, pass new rows"
    )


@dataclasses.dataclass(frozen=True)
class StoredPenalty(Penalty):
    """The description of a penalty, without its term."""

    description: str
    is_shrinking: bool
    has_l1: bool

    def __str__(self) -> str:
        return self.description

    @property
    def has_shrinkage(self) -> bool:
        return self.is_shrinking

    @property
    def is_smooth(self) -> bool:
        return not self.has_l1

    create_term = raise_missing_rows
    create_l1_term = raise_missing_rows


@dataclasses.dataclass(frozen=True)
class StoredPrior:
    """The name of a prior, without its function."""

    description: str

    def __str__(self) -> str:
        return self.description

    __call__ = raise_missing_rows


@dataclasses.dataclass(frozen=True)
class StoredPartition:
    """Replaces a `DataPartition`. Any attribute that is not defined here raises `ValueError`.

    Attributes:
        empty_dataset: Columns without rows, which have the shape of the fitted ones.
        penalty: In a path, the penalty of the first member.
        source_row_indices: For a fit by groups, an array of shape (members, 0).
    """

    member_indices: Array
    empty_dataset: Dataset
    penalty: Penalty | None = None
    source_row_indices: Array | None = None

    def get_member_dataset(self, index: int) -> Dataset:
        """Return `empty_dataset`, from which predictions read the shape of a row."""
        return self.empty_dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise_missing_rows()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StoredState(FitState):
    """The state of a loaded fit.

    Attributes:
        later_covariance_factor: The factor that was computed after a solver that formed no Hessian.
        member_penalties: In a path, the penalty of each member.
    """

    later_covariance_factor: Array | None = None
    member_penalties: tuple[Penalty, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._deferred.factor = self.later_covariance_factor

    def check_has_data(self) -> None:
        raise_missing_rows()

    def select_row_fields(self, member_indices: Array) -> dict[str, Any]:
        penalties = self.member_penalties and tuple(
            self.member_penalties[index] for index in member_indices
        )
        is_grouped = self.partitions[0].source_row_indices is not None
        return self._build_row_fields(len(member_indices), penalties, is_grouped) | {
            "row_summary": self.row_summary and self.row_summary.select_members(member_indices)
        }

    @classmethod
    def concatenate_row_fields(cls, states: Sequence[Any]) -> dict[str, Any]:
        summary = RowSummary.concatenate([state.row_summary for state in states])
        penalties = tuple(penalty for state in states for penalty in state.member_penalties)
        member_count = len(summary.parameter_counts)
        if len(penalties) not in (0, member_count):
            raise ValueError("concatenate_fits: only some of the loaded fits are paths")
        is_grouped = all(state.partitions[0].source_row_indices is not None for state in states)
        fields = states[0]._build_row_fields(member_count, penalties, is_grouped)
        return fields | {"row_summary": summary}

    def _build_row_fields(
        self, member_count: int, penalties: tuple[Penalty, ...], is_grouped: bool
    ) -> dict[str, Any]:
        partition = StoredPartition(
            member_indices=np.arange(member_count),
            empty_dataset=self.partitions[0].get_member_dataset(0),
            penalty=penalties[0] if penalties else None,
            source_row_indices=np.zeros((member_count, 0), int) if is_grouped else None,
        )
        # The caller moves a later covariance factor into the solution.
        return {
            "partitions": [partition],
            "member_penalties": penalties,
            "later_covariance_factor": None,
        }

    def select_member(self, member_index: int) -> "StoredState":
        """Return the state of one member as a single fit."""
        spec = self.spec
        if self.member_penalties:
            spec = spec._replace(penalty=self.member_penalties[member_index])
        # A path has no covariance, even for a member of strength 0.
        later_factor = self.later_covariance_factor if spec.is_shrunk == self.is_shrunk else None
        member_indices = np.array([member_index])
        empty_dataset = self.partitions[0].get_member_dataset(0)
        partition: Any = StoredPartition(np.zeros(1, int), empty_dataset)
        return StoredState(
            spec=spec,
            partitions=[partition],
            problems=None,
            fixed_mask=self.fixed_mask,
            solution=take_leaves(self.solution, member_indices),
            loglik=self.loglik[member_indices],
            nobs=self.nobs[member_indices],
            optimiser_report=take_leaves(self.optimiser_report, member_indices),
            trajectory=self.trajectory and self.trajectory.select_member(member_index),
            has_data=False,
            row_summary=self.row_summary and self.row_summary.select_members(member_indices),
            later_covariance_factor=take_leaves(later_factor, member_indices),
        )
