"""`ChiSquared`: the result of one test, or of one test for each member of a batch."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.hypotheses import pvalues
from jaxml.runtime.arrays import Array

if TYPE_CHECKING:
    import pandas


class _ChiSquaredFields(NamedTuple):
    statistic: Any
    df: Any
    pvalue: Any


class ChiSquared(_ChiSquaredFields):
    """The result of a chi-squared test. It unpacks as `(statistic, df, pvalue)`.

    Attributes:
        statistic: The test statistic: a float, or for a batch an array with one for each member.
            It is NaN for a member whose test is undefined.
        df: The degrees of freedom: an `int`, or an array if they differ between members.
        pvalue: The probability of a larger statistic under the null, in the shape of `statistic`.
        groups: The labels of the members, as in `Fit.groups`, or None.
        adjustment: The `method` of `adjust_pvalues`, or None if the p-values are not adjusted.
    """

    groups: Array | None = None
    adjustment: str | None = None

    @cached_property
    def log_pvalue(self) -> Any:
        """The natural logarithm of `pvalue`. It stays accurate where `pvalue` underflows to 0."""
        return pvalues.compute_log_pvalues(self.statistic, self.df)

    def adjust_pvalues(self, method: pvalues.AdjustmentMethod) -> "ChiSquared":
        """Adjust the p-values for the number of members that were tested.

        A member whose p-value is NaN keeps it, and does not count as a test.

        Args:
            method: "bh" (Benjamini-Hochberg) controls the false discovery rate. "holm" and
                "bonferroni" control the family-wise error rate.

        Returns:
            A copy whose `pvalue` and `log_pvalue` are adjusted.

        Raises:
            ValueError: If `method` is unknown, or the p-values are adjusted already.
        """
        if self.adjustment is not None:
            raise ValueError(
                f"the p-values are adjusted already, with method={self.adjustment!r}; call "
                "adjust_pvalues on the original test"
            )
        log_pvalue = pvalues.adjust_log_pvalues(self.log_pvalue, method)
        result = _create_result(
            copy.copy(self.statistic), copy.copy(self.df), log_pvalue, self.groups
        )
        result.adjustment = method
        return result

    def table(self) -> "pandas.DataFrame":
        """Tabulate the test, with one row for each member.

        Returns:
            A frame with the columns `statistic`, `df`, `pvalue` and `log_pvalue`. Its index is
            `group`, the labels in `groups`, or if there are none `member`, the member's index.

        Raises:
            ModuleNotFoundError: If pandas is not installed.
        """
        pandas = checks.import_optional_dependency("pandas", "formula")
        member_count = np.size(self.statistic)
        names = "statistic", "df", "pvalue", "log_pvalue"
        columns = {name: np.full(member_count, getattr(self, name)) for name in names}
        return pandas.DataFrame(columns, build_member_index(self.groups, member_count), copy=False)

    def __repr__(self) -> str:
        if not np.ndim(self.statistic):
            pvalue_text = "< 1e-300" if self.pvalue < 1e-300 else f"= {self.pvalue:.3g}"
            return f"chi-squared = {self.statistic:.5g} on {self.df} df, p {pvalue_text}"
        undefined_mask = np.isnan(self.pvalue)
        dfs = np.unique(self.df[~undefined_mask] if np.ndim(self.df) else self.df)
        df_text = f"{dfs[0]} to {dfs[-1]}" if len(dfs) > 1 else str(dfs.max(initial=0))
        pvalue_name = "p" if self.adjustment is None else f"{self.adjustment}-adjusted p"
        text = (
            f"{np.size(self.statistic):,} chi-squared tests on {df_text} df, "
            f"{np.count_nonzero(self.pvalue < 0.05):,} with {pvalue_name} < 0.05"
        )
        return f"{text}, {undefined_mask.sum():,} undefined" if undefined_mask.any() else text


def build_chi_squared_result(statistic: Any, df: Any, groups: Array | None = None) -> ChiSquared:
    """Return a `ChiSquared` with the p-value of `statistic`. Equal `df` become one `int`."""
    df = np.ravel(df)
    df = int(df[0]) if np.all(df == df[0]) else df
    return _create_result(statistic, df, pvalues.compute_log_pvalues(statistic, df), groups)


def build_member_index(groups: Array | None, member_count: int) -> "pandas.Index":
    """Return the index of a frame that has one row for each member."""
    pandas = checks.import_optional_dependency("pandas", "formula")
    if groups is None:
        return pandas.RangeIndex(member_count, name="member")
    return pandas.Index(groups, name="group", tupleize_cols=False)


def build_nested_index(
    member_index: "pandas.Index", labels: "pandas.Index", label_codes: Array
) -> "pandas.MultiIndex":
    """Return an index of (member, label), given `label_codes` with shape (members, rows)."""
    pandas = checks.import_optional_dependency("pandas", "formula")
    member_codes, member_level = member_index.factorize()
    return pandas.MultiIndex(
        levels=[member_level, labels],
        codes=[member_codes.repeat(label_codes.shape[1]), label_codes.ravel()],
        names=[member_index.name, labels.name],
        verify_integrity=False,
    )


def _create_result(statistic: Any, df: Any, log_pvalue: Any, groups: Array | None) -> ChiSquared:
    result = ChiSquared(statistic, df, np.exp(log_pvalue))
    result.log_pvalue = log_pvalue
    result.groups = groups
    return result
