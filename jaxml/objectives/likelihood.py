"""`Likelihood`: a model and its penalty as a pytree, from which objectives are built."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Kind
from jaxml.data.dataset import Dataset
from jaxml.models.model import Model
from jaxml.objectives.curvature import SoftmaxRowCurvature
from jaxml.objectives.density import (
    STATIC_FIELD_METADATA,
    Density,
    compute_support_mask,
    sum_weighted_terms,
)
from jaxml.objectives.designs import create_design_operator
from jaxml.objectives.index_map import build_parameter_index_map
from jaxml.objectives.inputs import DensityInputMap, build_input_map
from jaxml.objectives.interface import Objective, sum_objectives
from jaxml.objectives.l2 import RidgeTerm
from jaxml.objectives.row_sum import KernelEvaluator, RowSumObjective, create_inline_evaluator
from jaxml.parameters.layout import Layout
from jaxml.parameters.linked_values import ParameterValues
from jaxml.parameters.predictor import Predictor, drop_design_matrices, substitute_products
from jaxml.runtime import tracing
from jaxml.runtime.arrays import Array, Shape

KernelEvaluatorFactory = Callable[[Density, Dataset], KernelEvaluator]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Likelihood:
    """Everything that the solvers and the diagnosis need from a model.

    Attributes:
        density: The log-density of the data.
        penalty: An extra log-likelihood term that reads only the parameters: the log-prior minus
            the penalty.
        initialiser: Maps `(weights, *columns)` to initial values by parameter name.
        layout: The layout of all the parameters.
        predictors: The linear predictors that are computed outside `density`.
        has_covariates: Whether the response is conditional on other columns.
        should_keep_integers: Whether integer columns keep an integer dtype, as indices must.
        correction: An extra log-likelihood term that also reads all the data, such as Firth's. It
            is left out of the information matrix.
    """

    density: Density
    penalty: Density | None
    initialiser: Any
    layout: Layout = field(metadata=STATIC_FIELD_METADATA)
    predictors: tuple[Predictor, ...] = field(metadata=STATIC_FIELD_METADATA)
    has_covariates: bool = field(metadata=STATIC_FIELD_METADATA)
    should_keep_integers: bool = field(metadata=STATIC_FIELD_METADATA)
    correction: Density | None = None

    @property
    def is_penalised(self) -> bool:
        return self.penalty is not None or self.correction is not None

    def build_objective(
        self, dataset: Dataset, design_factory: Any = create_design_operator
    ) -> Objective:
        """Return the penalised loss on `dataset`, for use inside compiled code."""
        return sum_objectives(
            self.build_row_sum(dataset, design_factory=design_factory),
            *self.build_penalty_objectives(dataset, create_inline_evaluator),
        )

    def build_row_sum(
        self,
        dataset: Dataset,
        evaluator_factory: KernelEvaluatorFactory = create_inline_evaluator,
        design_factory: Any = create_design_operator,
    ) -> RowSumObjective:
        """Return the unpenalised loss on `dataset`."""
        evaluate_kernel = evaluator_factory(self.density, self.drop_design_columns(dataset))
        curvature_factory = (
            functools.partial(SoftmaxRowCurvature, dataset.weights) if self._is_softmax else None
        )
        input_map = self.build_input_map(dataset, design_factory)
        return RowSumObjective(evaluate_kernel, input_map, curvature_factory)

    def build_input_map(
        self, dataset: Dataset, design_factory: Any = create_design_operator
    ) -> DensityInputMap:
        """Return the map from a position to the density's inputs.

        `design_factory(matrix, has_intercept)` wraps each design matrix of `dataset`.
        """
        return build_input_map(self.layout, self.predictors, dataset.columns, design_factory)

    def build_penalty_objectives(
        self, dataset: Dataset, evaluator_factory: KernelEvaluatorFactory
    ) -> tuple[Objective, ...]:
        """Return an objective for each of `penalty` and `correction` that is not None."""

        def create_objective(term: Density, columns: tuple[Any, ...]) -> Objective:
            if isinstance(term.log_prob, RidgeTerm) and term.log_prob.is_quadratic:
                return term.log_prob
            return RowSumObjective(
                evaluator_factory(term, Dataset(columns, None)),
                DensityInputMap(build_parameter_index_map(self.layout, ())),
            )

        return tuple(itertools.starmap(create_objective, self._list_penalty_terms(dataset)))

    def compute_loss(
        self, unconstrained: ParameterValues, dataset: Dataset, should_validate: bool = False
    ) -> Array:
        """Return the penalised loss as a plain JAX expression, as a training loop would write it.

        Args:
            unconstrained: The unconstrained values by parameter name.
            dataset: The data, including the design matrices.
            should_validate: Whether a row outside the support, or an index out of range, makes the
                loss NaN.
        """
        params = self.layout.constrain_values(unconstrained)
        density_dataset = self.drop_design_columns(dataset)
        products = [
            predictor.compute_product(params, dataset.columns[predictor.design_index])
            for predictor in self.predictors
        ]
        density_layout = (
            self.density.layout.exact_zeros_layout if should_validate else self.density.layout
        )
        other_params = density_layout.constrain_values(unconstrained)
        terms = self.density.evaluate_terms(
            other_params, density_dataset.columns, products, should_validate
        )
        if should_validate:
            terms = jnp.where(compute_support_mask(self.density, density_dataset), terms, jnp.nan)
        loss = -sum_weighted_terms(terms, dataset.weights)
        for term, columns in self._list_penalty_terms(dataset):
            loss -= term.evaluate_terms(params, columns, ())
        return loss

    def compute_initial_positions(
        self, declared_position: Array, from_data_mask: Array, dataset: Dataset
    ) -> Array:
        """Return initial positions of shape (start_count, size), since a model may offer several.

        A coordinate comes from `initialiser` if `from_data_mask` selects it and that estimate is
        finite. Otherwise it comes from `declared_position`.
        """
        columns = self.drop_design_columns(dataset).columns
        weights = dataset.weights
        dtype = declared_position.dtype
        xp = np if isinstance(declared_position, np.ndarray) else jnp
        if weights is None:
            row_count = next(len(column) for column in columns if column is not None)
            weights = xp.ones(row_count, dtype)
        estimates = xp.atleast_2d(self.layout.pack_position(self.initialiser(weights, *columns)))
        usable_mask = from_data_mask & xp.isfinite(estimates)
        return xp.where(usable_mask, estimates.astype(dtype), declared_position)

    def drop_design_columns(self, dataset: Dataset) -> Dataset:
        """Return `dataset` as `density` reads it, with None in place of each design matrix."""
        columns = drop_design_matrices(self.predictors, dataset.columns)
        return Dataset(tuple(columns), dataset.weights, dataset.stacking)

    def resolve_data_dtype(self, column_dtype: Any, float_dtype: Any) -> Any:
        """Return the dtype that a column of `column_dtype` has inside compiled code."""
        return _resolve_data_dtype(column_dtype, float_dtype, self.should_keep_integers)

    @property
    def _is_softmax(self) -> bool:
        """Whether the density is the built-in softmax of one linear predictor and nothing else."""
        softmax_flags = [
            predictor.has_contrasts
            and predictor.has_canonical_link
            and predictor.offset_index is None
            for predictor in self.predictors
        ]
        is_builtin = isinstance(self.density.log_prob, tracing.BuiltinFunction)
        return softmax_flags == [True] and is_builtin and not self.density.layout.size

    def _list_penalty_terms(self, dataset: Dataset) -> list[tuple[Density, tuple[Any, ...]]]:
        """Return `penalty` and `correction`, if set, each with the arrays that it reads."""
        arguments = dataset.term_arguments
        correction_arrays = *dataset.columns, dataset.weights, *arguments.correction
        terms = (self.penalty, arguments.penalty), (self.correction, correction_arrays)
        return [(term, columns) for term, columns in terms if term is not None]


@dataclass(frozen=True)
class _RowDensity:
    """A model's `log_prob` for one row, given the value of each linear predictor in `products`."""

    log_prob: Callable[..., Array]
    predictors: tuple[Predictor, ...]

    def __call__(
        self, params: ParameterValues, row: Sequence[Array], products: Sequence[Array]
    ) -> Array:
        arguments = substitute_products(self.predictors, params, row, products)
        term = jnp.asarray(self.log_prob(*arguments))
        if term.size != 1:
            raise ValueError(
                f"log_prob must return one number for one row, but returned shape {term.shape}. "
                "Sum it if a row holds several values; to fit many data sets use fit_batch"
            )
        return term.reshape(()) if term.shape else term


def build_likelihood(
    model: Model, layout: Layout, column_specs: Sequence[tuple[Shape, Any]], dtype: Any
) -> tuple[Likelihood, Shape]:
    """Return the unpenalised likelihood of `model`, and the shape of its log-likelihood terms.

    Args:
        model: The model. Its functions are traced unless it is built in.
        layout: The layout of all the parameters.
        column_specs: The shape and dtype of each column of one data set.
        dtype: The floating-point dtype of the computation.
    """
    build = functools.partial(_trace_likelihood, model, layout, column_specs, dtype)
    try:
        return build(should_keep_integers=not model.has_independent_rows)
    except tracing.FLOAT_INDEX_ERRORS:
        # Integers are cast to floats, which cannot overflow, unless the model indexes with them.
        if not model.has_independent_rows or all(
            np.dtype(column_dtype).kind == "f" for _, column_dtype in column_specs
        ):
            raise
    return build(should_keep_integers=True)


def _resolve_data_dtype(column_dtype: Any, float_dtype: Any, should_keep_integers: bool) -> Any:
    if not should_keep_integers or column_dtype.kind not in "biu":
        return float_dtype
    if column_dtype.kind == "b":
        return column_dtype
    return np.dtype(jax.dtypes.canonicalize_dtype(int))


def _trace_likelihood(
    model: Model,
    layout: Layout,
    column_specs: Sequence[tuple[Shape, Any]],
    dtype: Any,
    should_keep_integers: bool,
) -> tuple[Likelihood, Shape]:
    # A predictor with constrained coefficients is not linear in the position, so it is computed
    # inside the density.
    predictors = tuple(
        predictor
        for predictor in model.predictors
        if not (layout.build_predictor_mask([predictor]) & layout.link_scale_mask).any()
    )
    density_layout = layout.drop_predictor_parameters(predictors)
    predictor_shapes = tuple(
        layout.slots[predictor.coef_name].shape[1:] for predictor in predictors
    )
    functions: list[Any] = [
        _RowDensity(model.log_prob, predictors),
        model.support and model.support.holds,
        model.start,
    ]
    terms_shape = column_specs[0][0][:1] if model.has_independent_rows else ()
    if model.is_builtin:
        functions = [function and tracing.BuiltinFunction(function) for function in functions]
    else:
        params = density_layout.build_abstract_params(dtype)
        abstract_columns = [
            jax.ShapeDtypeStruct(
                shape, _resolve_data_dtype(column_dtype, dtype, should_keep_integers)
            )
            for shape, column_dtype in column_specs
        ]
        columns = drop_design_matrices(predictors, abstract_columns)
        if model.has_independent_rows:
            row = [
                column and jax.ShapeDtypeStruct(column.shape[1:], column.dtype)
                for column in columns
            ]
            products = [jax.ShapeDtypeStruct(shape, dtype) for shape in predictor_shapes]
            weights = jax.ShapeDtypeStruct(terms_shape, dtype)
            argument_lists = (params, row, products), row, (weights, *columns)
            functions = [
                function and tracing.trace_function(function, *arguments)[0]
                for function, arguments in zip(functions, argument_lists, strict=True)
            ]
        else:
            functions[0], terms = tracing.trace_function(
                functools.partial(_evaluate_all_terms, model.log_prob, model.name), params, columns
            )
            terms_shape = terms.shape
    log_prob, support, initialiser = functions
    density = Density(
        log_prob=log_prob,
        support=support,
        layout=density_layout,
        predictor_shapes=predictor_shapes,
        is_row_wise=model.has_independent_rows,
        limit_column_indices=tuple(
            index for index, column in enumerate(model.columns) if column.kind is Kind.LIMIT
        ),
    )
    likelihood = Likelihood(
        density=density,
        penalty=None,
        initialiser=initialiser,
        layout=layout,
        predictors=predictors,
        has_covariates=bool(model.covariate_indices),
        should_keep_integers=should_keep_integers,
    )
    return likelihood, terms_shape


def _evaluate_all_terms(
    log_prob: Callable[..., Array], name: str, params: ParameterValues, columns: Sequence[Array]
) -> Array:
    """Call a `log_prob` that takes all the rows, and check that it returns a scalar or a vector."""
    terms = log_prob(params, *columns)
    if not isinstance(terms, jax.Array) or any(size != 1 for size in terms.shape[1:]):
        description = f"shape {terms.shape}" if hasattr(terms, "shape") else type(terms).__name__
        raise ValueError(
            f"{name} must return the total log-likelihood or one term per row, "
            f"but returned {description}. Check for an (n, 1) array broadcast against an (n,) array"
        )
    return terms.reshape(terms.shape[:1])
