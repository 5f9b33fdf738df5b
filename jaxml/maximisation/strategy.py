"""`Strategy`: how a fit chooses its starts and its solver."""

from typing import NamedTuple

from jaxml.maximisation.lasso.proximal import WarmStart
from jaxml.maximisation.training import TrainingOptions
from jaxml.runtime.arrays import BoolArray, FloatArray, IntArray
from jaxml.solvers.monitor import SolverMonitor


class Strategy(NamedTuple):
    """The choices of a fit beyond its `SolverOptions`.

    Attributes:
        data_start_mask: The coordinates whose start the model computes from the data. None for a
            refit, which starts at `SolverOptions.initial_position`.
        starts: The number of starts; or their positions as rows, with NaN where the first start's
            value applies. Positions may have a leading member axis, and infinity marks one that is
            out of range. None uses the model's own starts.
        training: The user's optimiser, which replaces Newton's method.
        monitor: Records the trajectory and calls the user's callback.
        warm_start: The state that one fit under `l1` passes to the next along a path.
    """

    data_start_mask: BoolArray | None = None
    starts: FloatArray | int | None = None
    training: TrainingOptions | None = None
    monitor: SolverMonitor | None = None
    warm_start: WarmStart | None = None

    def select_members(self, member_indices: IntArray) -> "Strategy":
        """Return the strategy of a problem that consists of these members."""
        if self.starts is None or isinstance(self.starts, int) or self.starts.ndim < 3:
            return self
        return self._replace(starts=self.starts[member_indices])


DEFAULT_STRATEGY = Strategy()
