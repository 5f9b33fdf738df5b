"""Members whose test is undefined: a single fit raises, and a member of a batch gets NaN."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jaxml.results.estimates import Estimates
from jaxml.runtime.arrays import Array
from jaxml.status import warn_about_fit

type Violations = Mapping[str, Array]
"""For each error message, the mask of the members to which it applies."""


@dataclasses.dataclass
class MemberValidity:
    """The members that have passed every check of a test so far."""

    mask: Array
    is_batched: bool

    @classmethod
    def from_fit(cls, fit: Estimates) -> "MemberValidity":
        return cls(np.ones(len(fit._state.loglik), bool), fit._is_batched)

    def reject_members(self, member_mask: Array, message: str | Callable[[], str]) -> None:
        """Reject members for a property of their data. Only a single fit raises `message`."""
        if not self.is_batched and np.any(member_mask):
            raise ValueError(message if isinstance(message, str) else message())
        self.mask = self.mask & ~member_mask

    def reject_hypothesis(self, violations: Violations) -> None:
        """Reject members for which the hypothesis is invalid, with a `FitWarning`.

        If it is invalid for every remaining member, the call is at fault, so a batch raises too.
        """
        messages = [message for message, mask in violations.items() if np.any(mask & self.mask)]
        if not messages:
            return
        rejected_mask = np.any(list(violations.values()), axis=0) & self.mask
        self.mask = self.mask & ~rejected_mask
        if not self.mask.any():
            raise ValueError(messages[0])
        warn_about_fit(
            f"the test is NaN for {rejected_mask.sum():,} of {len(self.mask):,} members: "
            f"{messages[0]}"
        )

    def mask_values(self, member_values: Array) -> Array:
        """Return `member_values` with NaN for rejected members; a scalar for a single fit."""
        values = np.where(self.mask, member_values, np.nan)
        return values if self.is_batched else values[0]


def record_violation(
    violations: dict[str, Array], message: str, member_indices: Array, member_count: int
) -> None:
    """Add `member_indices` to the mask of `message` in `violations`."""
    if len(member_indices):
        if message not in violations:
            violations[message] = np.zeros(member_count, bool)
        violations[message][member_indices] = True
