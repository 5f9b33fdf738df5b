"""`Problem`: a likelihood bound to the data of one or more members."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxml.data.dataset import Dataset, MemberSelection
from jaxml.objectives.interface import Derivatives, Objective
from jaxml.objectives.l1 import L1Term
from jaxml.objectives.likelihood import Likelihood
from jaxml.problems.solution import Solution
from jaxml.problems.tiles import TileEvaluator
from jaxml.runtime import chunks, compile_policy
from jaxml.runtime.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    compute_padded_row_count,
    get_namespace,
    is_sparse,
    take_leaves,
)
from jaxml.runtime.devices import DevicePlacement


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """Evaluates the loss of each member and its derivatives. `solving.run_solver` minimises it.

    Methods take `member_indices`, in which an index may repeat, and arrays with one entry for each
    index. A single fit is a problem with one member. The implementations are `InMemoryProblem`,
    `StreamedProblem` and the marginal likelihood of `jaxml.mixed`.

    Attributes:
        total_weights: Each member's sum of row weights.
        loss_scales: Each member's mean weight, or 1 if that is larger. It multiplies every
            tolerance on the loss.
        term_count: The number of terms in each member's log-likelihood; 0 if only their total is
            available.
        dtype: The floating-point type of the computation.
        data_precision: The relative rounding error of the data as the user gave them.
        has_dense_hessian: Whether solvers form the Hessian, or only multiply by it.
        has_convex_penalty: Whether the penalty is strictly convex in every coefficient.
        l1_term: The non-smooth part of the loss. `compute_loss` includes it; objectives do not.
    """

    likelihood: Likelihood
    dataset: Dataset
    total_weights: FloatArray
    loss_scales: FloatArray
    term_count: int
    dtype: np.dtype
    data_precision: float
    placement: DevicePlacement
    has_dense_hessian: bool
    has_convex_penalty: bool
    l1_term: L1Term | None

    @abstractmethod
    def create_objective(self, selection: MemberSelection, compensated: bool = False) -> Objective:
        """Return the smooth part of some members' loss, for evaluation from the host.

        Args:
            selection: The members. An int gives an objective without a member axis.
            compensated: Whether products with the design use compensated summation.
        """

    @abstractmethod
    def compute_initial_positions(
        self, member_indices: IntArray, declared_position: FloatArray, data_start_mask: BoolArray
    ) -> FloatArray:
        """Return the model's starts, with shape (members, starts, coordinates).

        The coordinates in `data_start_mask` are computed from the data. The others keep their
        value in `declared_position`.
        """

    @abstractmethod
    def iter_scores(
        self, selection: MemberSelection, position: FloatArray, basis: FloatArray
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each block's scores along `basis`, as (..., directions, rows), and its weights."""

    @abstractmethod
    def propose_restarts(
        self, member_indices: IntArray, solution: Solution, fixed_mask: BoolArray
    ) -> tuple[IntArray, FloatArray]:
        """Return indices into `member_indices`, and for each a start that may improve on it."""

    @property
    def member_indices(self) -> IntArray:
        return np.arange(len(self.total_weights))

    @property
    def is_diagnosable(self) -> bool:
        """Whether the rules of `jaxml.diagnosis` can be applied."""
        return self.has_dense_hessian and jax.config.read("jax_enable_x64")

    @property
    def is_vectorisable(self) -> bool:
        """Whether one objective, or one compiled call, may hold several members."""
        return False

    @functools.cached_property
    def element_count(self) -> int:
        """The approximate number of array elements in one member's solver step."""
        pairs = zip(self.dataset.columns, self.dataset.member_shapes, strict=True)
        count = sum(array.nnz if is_sparse(array) else math.prod(shape) for array, shape in pairs)
        predictor_count = self.likelihood.density.predictor_count
        if predictor_count:
            count += self.dataset.row_count * (predictor_count**2 - 1)
        parameter_count = self.likelihood.layout.size
        return count + 8 * (parameter_count**2 if self.has_dense_hessian else parameter_count)

    @property
    def pilot_problem(self) -> "Problem":
        """An approximation that is small enough to solve from many starts, or else `self`."""
        return self

    def sample_with_outliers(self, position: FloatArray) -> "Problem":
        """Return `pilot_problem`, extended by the rows that are least likely at `position`."""
        return self

    def prepare_for_initial_solve(self) -> Self:
        """Return the problem for a fit's main solve, which may update cached warm starts."""
        return self

    def prepare_for_reuse(self) -> Self:
        """Return the problem for inference after the fit, which may now justify compilation."""
        return self

    def remove_penalties(self) -> Self:
        """Return the problem whose loss is the negative log-likelihood alone."""
        likelihood = dataclasses.replace(self.likelihood, penalty=None, correction=None)
        return dataclasses.replace(
            self, likelihood=likelihood, has_convex_penalty=False, l1_term=None
        )

    def remove_correction(self) -> Self:
        """Return the problem without a data-dependent penalty. Its Hessian is the information."""
        likelihood = dataclasses.replace(self.likelihood, correction=None)
        return dataclasses.replace(self, likelihood=likelihood)

    def get_base_fields(self) -> dict[str, Any]:
        """Return the fields that `Problem` declares, to construct another implementation."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Problem)}

    def create_penalty_objectives(self) -> tuple[Objective, ...]:
        """Return one member's smooth penalties and priors. They must not depend on the data."""
        create_evaluator = functools.partial(TileEvaluator, self.placement, ())
        return self.likelihood.build_penalty_objectives(Dataset(()), create_evaluator)

    def compute_loss(self, member_indices: IntArray, position: FloatArray) -> FloatArray:
        """Return the loss at each position, with infinity in place of NaN."""
        loss = self._compute_smooth_loss(member_indices, position)
        if self.l1_term is not None:
            loss = loss + self.l1_term.compute_penalty(position)
        return np.where(np.isnan(loss), np.inf, loss)

    def compute_loss_grid(self, member_indices: IntArray, positions: FloatArray) -> FloatArray:
        """Return `compute_loss` for `positions` of shape (members, points, coordinates)."""
        member_count, point_count, coordinate_count = positions.shape
        flat_positions = positions.reshape(-1, coordinate_count)
        losses = self.compute_loss(member_indices.repeat(point_count), flat_positions)
        return losses.reshape(member_count, point_count)

    def compute_derivatives(
        self, member_indices: IntArray, position: FloatArray, basis: FloatArray | None = None
    ) -> Derivatives:
        """Return the loss, gradient and Hessian. Along a `basis`, summation is compensated."""
        return self.evaluate_objective(
            lambda objective, *arguments: objective.evaluate_derivatives(*arguments),
            member_indices,
            position,
            basis,
            compensated=basis is not None,
        )

    def compute_line_derivatives(
        self, member_indices: IntArray, position: FloatArray, direction: FloatArray
    ) -> FloatArray:
        """Return the loss and its first two derivatives along `direction`, as (3, members)."""

        def evaluate_line(objective: Objective, position: Array, direction: Array) -> Any:
            loss, gradient, products = objective.evaluate_hessian_products(
                position, direction[..., None, :]
            )
            return loss, np.vecdot(gradient, direction), np.vecdot(products[..., 0, :], direction)

        return np.stack(self.evaluate_objective(evaluate_line, member_indices, position, direction))

    def compute_score_products(
        self, member_indices: IntArray, position: FloatArray, basis: FloatArray, power: int = 1
    ) -> FloatArray:
        """Return the sum over rows of `weight**power` times the outer product of the score."""

        def sum_chunk(chunk: MemberSelection) -> Array:
            blocks = self.iter_scores(member_indices[chunk], position[chunk], basis[chunk])
            return sum(sum_outer_products(scores, weights**power) for scores, weights in blocks)

        return self.map_chunks(sum_chunk, len(member_indices))

    def evaluate_objective[Result](
        self,
        function: Callable[..., Result],
        member_indices: IntArray,
        *arrays: Any,
        compensated: bool = False,
    ) -> Result:
        """Return `function(objective, *arrays)` for each member, stacked."""
        arrays = jax.tree.map(lambda array: np.asarray(array, self.dtype), arrays)

        def evaluate_chunk(chunk: MemberSelection) -> Result:
            objective = self.create_objective(member_indices[chunk], compensated)
            return function(objective, *take_leaves(arrays, chunk))

        return self.map_chunks(evaluate_chunk, len(member_indices))

    def map_chunks[Result](
        self, function: Callable[[Any], Result], count: int, chunk_size: int | None = None
    ) -> Result:
        """Stack `function(chunk)` over chunks of `range(count)`. A chunk of one is an int."""
        if not self.is_vectorisable:
            chunk_size = 1
        elif chunk_size is None:
            chunk_size = max(1, 4 * self.placement.chunk_element_count // self.element_count)
        return chunks.map_member_chunks(self.placement, function, count, chunk_size)

    def map_padded_chunks[Result](
        self, function: Callable[[Any], Result], count: int, chunk_size: int
    ) -> Result:
        """Like `map_chunks`, but pad the last chunk, so that compiled code sees one shape."""
        return chunks.map_member_chunks(self.placement, function, count, chunk_size, True)

    def choose_batch_shape(self, member_count: int) -> chunks.BatchShape:
        """Return how compiled code should divide `member_count` members into chunks."""
        if not self.is_vectorisable:
            return chunks.BatchShape(1)
        return chunks.choose_batch_shape(self.placement, member_count, self.element_count)

    def select_members(self, selection: MemberSelection) -> Dataset:
        """Return some members' data in the dtypes that the density takes."""
        return self.cast_dataset(self.dataset.select_members(selection))

    def cast_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` in the dtypes that the density takes, without needless copies."""

        def cast_column(column: Array | None) -> Array | None:
            if column is None:
                return None
            return _cast_array(column, self.likelihood.resolve_data_dtype(column.dtype, self.dtype))

        weights = None if dataset.weights is None else _cast_array(dataset.weights, self.dtype)
        arguments = dataset.term_arguments
        if any(arguments):
            arguments = jax.tree.map(self._cast_argument, arguments)
        columns = tuple(map(cast_column, dataset.columns))
        return Dataset(columns, weights, dataset.stacking, arguments)

    def _cast_argument(self, array: Array) -> Array:
        """Return an array of `Dataset.term_arguments`. Integers may be indices, and stay so."""
        return _cast_array(array, self.dtype) if array.dtype.kind == "f" else array

    def should_compile(
        self, task_key: Hashable, saved_seconds: float, may_recur: bool = True
    ) -> bool:
        """Return whether a specialised program would repay its compilation.

        Args:
            task_key: Identifies the program among those of this likelihood.
            saved_seconds: The time that the program would save in this call.
            may_recur: Whether a repeat with the same data shape indicates a user's loop of fits.
        """
        if self.placement.batch_member_count > 1:
            return compile_policy.should_compile(saved_seconds)
        size_class = compute_padded_row_count(self.element_count)
        key = task_key, jax.tree.structure(self.likelihood), size_class
        loop = compile_policy.FitLoop(key, self.element_count if may_recur else None)
        return compile_policy.should_compile(saved_seconds, loop)

    @property
    def pass_seconds(self) -> float:
        """The estimated time of one pass of compiled code over one member's data."""
        return self.element_count * compile_policy.SECONDS_PER_ELEMENT

    def _compute_smooth_loss(self, member_indices: IntArray, position: FloatArray) -> FloatArray:
        return self.evaluate_objective(
            lambda objective, position: objective.evaluate_gradient(position).loss,
            member_indices,
            position,
        )


def sum_outer_products(scores: Array, weights: Array) -> Array:
    """Sum over the last axis. A row of weight 0 adds nothing, even if its score is NaN."""
    scores = get_namespace(scores).where(weights == 0, 0, scores)
    return (scores * weights) @ scores.mT


def _cast_array(array: Array, dtype: np.dtype) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)
