"""`Simulation`, the result of `run_simulation`, and its tables."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.runtime.display import format_number, format_text_table
from jaxml.simulation.measures import MEASURE_NAMES, Replicates, compute_measures

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMN_NAMES = ("estimator", "parameter", "replicate", *Replicates._fields, *MEASURE_NAMES)
"""The columns that the tables have beside those of the grid."""

_PRINTED_MEASURE_NAMES = "bias", "mse", "coverage", "rejection_rate"


class SimulationRow(NamedTuple):
    """The replicates of one cell, estimator and parameter entry, which `keys` identify."""

    keys: dict[str, Any]
    replicates: Replicates


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """The result of `run_simulation`. Printing it shows the main measures.

    Attributes:
        reps: The number of replicates in each cell.
        level: The confidence level of the intervals. Tests have the size `1 - level`.
    """

    reps: int
    level: float
    _rows: list[SimulationRow]

    def table(self) -> "DataFrame":
        """Return a pandas frame with a row for each cell, `estimator` and `parameter`.

        After the grid's columns and `truth`, it has:

        - `bias`, `variance`, `mse` and `mean_se`, from the finite estimates.
        - `median_bias`, which also counts infinite estimates.
        - `coverage` of the intervals and `rejection_rate` of the test of 0, over all replicates. A
          missing interval is a miss, and a missing test does not reject. Both are NaN for an
          estimator that reports neither standard errors nor intervals.
        - `finite_fraction`, and `failure_count`, the number of estimates that are NaN.

        `bias`, `variance`, `mse`, `coverage` and `rejection_rate` each have a Monte Carlo standard
        error, in a column whose name ends in `_mcse`.
        """
        return checks.import_optional_dependency("pandas", "formula").DataFrame(self._records)

    def replicates(self) -> "DataFrame":
        """Return a pandas frame with a row for each replicate of each row of `table()`.

        It has the `replicate` index, `truth`, `estimate`, `se`, and the limits `low` and `high`.
        """
        pandas = checks.import_optional_dependency("pandas", "formula")
        keys = pandas.DataFrame([row.keys for row in self._rows])
        frame = keys.loc[keys.index.repeat(self.reps)].reset_index(drop=True)
        frame["replicate"] = np.tile(np.arange(self.reps), len(keys))
        fields = zip(*(row.replicates for row in self._rows), strict=True)
        for name, parts in zip(Replicates._fields, fields, strict=True):
            arrays = [np.full(self.reps, np.nan if part is None else part) for part in parts]
            frame[name] = np.concatenate(arrays)
        return frame

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return [
            keys | {"truth": replicates.truth} | compute_measures(replicates, self.level)
            for keys, replicates in self._rows
        ]

    def __repr__(self) -> str:
        key_names = list(self._rows[0].keys)
        rows = [
            [
                *(str(record[name]) for name in key_names),
                *(format_with_mcse(record, name) for name in _PRINTED_MEASURE_NAMES),
                format_number(record["finite_fraction"]),
            ]
            for record in self._records
        ]
        header = [*key_names, *_PRINTED_MEASURE_NAMES, "finite_fraction"]
        return f"{self.reps:,} replicates in each cell\n{format_text_table([header, *rows])}"


def format_with_mcse(record: dict[str, Any], name: str) -> str:
    """Format the measure `name` with its Monte Carlo standard error."""
    text = format_number(record[name], 4)
    mcse = record[f"{name}_mcse"]
    return text if np.isnan(mcse) else f"{text} ± {format_number(mcse, 1)}"
