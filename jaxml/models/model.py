"""`Model`: the log-density of one observation, its parameters, and its optional functions."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import checks
from jaxml.data.columns import (
    Column,
    ConvertedColumns,
    Kind,
    convert_columns,
    convert_to_numeric,
    list_axis_indexes,
)
from jaxml.data.containers import get_column_names
from jaxml.models import closed_form, range_checks, row_functions
from jaxml.models.description import EffectScale, Link, ModelDescription
from jaxml.models.tail_function import BroadcastingTailFunction
from jaxml.parameters.constraints import Constraint, Ordered, Parameter, convert_to_parameter
from jaxml.parameters.labelled_values import ColumnNames, align_parameters
from jaxml.parameters.linked_values import LinkedParams, ParameterValues
from jaxml.parameters.predictor import Predictor
from jaxml.parameters.pytrees import (
    ParameterStructure,
    infer_parameter_structure,
    unwrap_user_function,
)
from jaxml.runtime import jax_settings
from jaxml.runtime.arrays import Array, Shape, is_traced
from jaxml.runtime.fingerprint import Fingerprinted

GROUPS_UNSUPPORTED_MESSAGE = (
    "a model with random effects takes group labels only in fit and fit_formula, for one data set, "
    "and in the methods of their result"
)


class Support(NamedTuple):
    """The set of rows that a model can produce.

    Attributes:
        holds: Maps `(*row)` to a Boolean that is true if the row is in the support.
        expected: The condition in words, such as "y must be above 0", for error messages.
    """

    holds: Callable[..., Array]
    expected: str


class Reparametrisation(NamedTuple):
    """An alternative set of parameters for the same model.

    Attributes:
        params: The initial value and constraint of each alternative parameter.
        to_original: Maps alternative parameter values to values of `Model.params`.
        from_original: The inverse of `to_original`.
    """

    params: ParameterValues
    to_original: Callable[[ParameterValues], ParameterValues]
    from_original: Callable[[ParameterValues], ParameterValues]


class ModelOrigin(NamedTuple):
    """How jaxml constructed a model: as `builder(*base_models)`, or as a built-in family.

    Attributes:
        builder: A hashable, callable record of a combinator's settings, such as
            `RegressionBuilder` or `CensoringBuilder`. None for a built-in family.
        base_models: The models that were passed to `builder`.
    """

    builder: Callable[..., "Model"] | None = None
    base_models: tuple["Model", ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Model(Fingerprinted):
    """A likelihood whose rows are independent. Only `log_prob` and `params` are required.

    In the signatures below, `row` is one entry of each data argument. `covariates` is a row
    without its response, and without the flag and limit columns that say how it was observed.

    Attributes:
        log_prob: Maps `(params, *row)` to the log-density of one observation.
        params: The initial value of each parameter, bare or wrapped in a constraint such as
            `positive`, as a dict by name or any other pytree. The model stores them in a flat dict
            whose keys are the paths of the leaves.
        name: The name shown in summaries. Defaults to the name of `log_prob`.
        columns: The data arguments. By default they are read from the signature of `log_prob`.
        response: The index of the response in `columns`. Defaults to the last column.
        support: The rows that the model can produce. By default, all finite rows.
        start: Maps `(weights, *data)` to initial values for any subset of the parameters. It must
            be traceable by JAX.
        estimator: Maps `(weights, *data)`, as NumPy arrays, to closed-form estimates.
        sampler: Maps `(key, params, *covariates)` to one draw of the response.
        mean: Maps `(params, *covariates)` to the mean of the response.
        log_cdf: Maps `(params, *row)` to log P(Y <= y). The model wraps it so that
            `model.log_cdf` also accepts arrays of rows.
        log_sf: Maps `(params, *row)` to log P(Y > y). It is wrapped like `log_cdf`.
        discrete: Whether the response takes integer values only.
        prior: Maps `(params)` to a term that is added to the summed log-likelihood, such as
            additive smoothing.
        shapes: Maps `(row_shapes, class_count)` to the parameter shapes that depend on the data.
        regress_on: The parameter that `regression` links to its predictor by default.
        regress_as: The reparametrisation that `regression` uses if that parameter is not in
            `params`.
        canonical_link: The link under which the observed information does not depend on the
            response.
        advice: Maps `(params)` to a sentence that explains why the solver found no maximum at
            those values, or to None.
        predictors: The linear predictors through which `log_prob` reads its design matrices.
        description: The family, links, observation scheme and mixture components.
        structure: The pytree structure in which `params` was passed. It is inferred.
        origin: How jaxml constructed the model, or None for a user-defined model.

    Raises:
        ValueError: If `log_prob` is not callable, or `params` declares no parameter.
    """

    log_prob: Callable[..., Array]
    params: Any
    _: KW_ONLY
    name: str = ""
    columns: tuple[Column, ...] = ()
    response: int = -1
    support: Support | None = None
    start: Callable[..., ParameterValues] | None = None
    estimator: Callable[..., ParameterValues] | None = None
    sampler: Callable[..., Array] | None = None
    mean: Callable[..., Array] | None = None
    log_cdf: Callable[..., Array] | None = None
    log_sf: Callable[..., Array] | None = None
    discrete: bool = False
    prior: Callable[[ParameterValues], Array] | None = None
    shapes: Callable[[tuple[Shape, ...], int], Mapping[str, Shape]] | None = None
    regress_on: str | None = None
    regress_as: Reparametrisation | None = None
    canonical_link: Constraint | None = None
    advice: Callable[[ParameterValues], str | None] | None = None
    predictors: tuple[Predictor, ...] = ()
    description: ModelDescription = field(default_factory=ModelDescription)
    structure: ParameterStructure = field(default_factory=ParameterStructure)
    # `dataclasses.replace` does not copy an InitVar, so a modified copy counts as user-defined.
    initial_origin: InitVar[ModelOrigin | None] = None
    origin: ModelOrigin | None = field(init=False)

    has_independent_rows: ClassVar[bool] = True

    def __post_init__(self, initial_origin: ModelOrigin | None) -> None:
        structure, flat_params = infer_parameter_structure(self.params)
        if not callable(self.log_prob) or not flat_params:
            raise ValueError(
                "Model takes a function log_prob, then params: the initial value of at least one "
                "parameter, as a dict or another pytree"
            )
        log_prob = unwrap_user_function(self.log_prob)
        columns = self.columns or _infer_columns_from_signature(log_prob)
        # A combinator keeps the user's pytree structure unless it changes the parameters.
        should_keep_structure = (
            structure.is_flat and tuple(flat_params) == self.structure.parameter_names
        )
        model_name = self.name or getattr(log_prob, "__name__", "model").strip("<>")
        field_values = {
            "params": {name: convert_to_parameter(value) for name, value in flat_params.items()},
            "name": model_name,
            "description": _fill_description(self.description, model_name, self.predictors),
            "columns": columns,
            "response": self.response % len(columns),
            "structure": self.structure if should_keep_structure else structure,
            "origin": initial_origin,
            "sampler": structure.wrap_with_flat_input(self.sampler, 1),
        }
        for name in ("log_prob", "mean", "prior", "advice"):
            field_values[name] = structure.wrap_with_flat_input(getattr(self, name))
        for name in ("log_cdf", "log_sf"):
            tail = getattr(self, name)
            row_function = structure.wrap_with_flat_input(
                tail.row_function if isinstance(tail, BroadcastingTailFunction) else tail
            )
            field_values[name] = row_function and BroadcastingTailFunction(row_function, self)
        for name in ("start", "estimator", "shapes"):
            field_values[name] = structure.wrap_with_flat_output(getattr(self, name))
        for name, value in field_values.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"<Model {self.name}: {', '.join(self.params)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the model's origin or its global name, because closures cannot be pickled."""
        if self.origin and self.origin.builder:
            return build_derived_model, (self.origin.builder, *self.origin.base_models)
        log_prob = unwrap_user_function(self.log_prob)
        if self.is_builtin or "<" in getattr(log_prob, "__qualname__", ""):
            module_name = log_prob.__module__
            global_name = _find_global_name(self, module_name)
            if global_name and module_name == "__main__":
                return self._script_loader, ()
            if global_name:
                return pkgutil.resolve_name, (f"{module_name}:{global_name}",)
        return super().__reduce_ex__(protocol)

    def get_fingerprint_parts(self) -> Any:
        """Return how jaxml built this model. A user's model is opaque."""
        if self.origin is None:
            return object()
        if self.origin.builder:
            return self.origin
        module_name = unwrap_user_function(self.log_prob).__module__
        return self.log_prob, _find_global_name(self, module_name) or object()

    @functools.cached_property
    def _script_loader(self) -> Callable[[], "Model"]:
        """A function in `__main__` that returns this model, which is a global of that module.

        pickle stores such a function by name. cloudpickle stores it by value, which a joblib worker
        needs, because the worker's `__main__` is a different module.
        """
        global_name = _find_global_name(self, "__main__")
        model_type = type(self)
        arguments = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.init}
        for tail_name in ("log_cdf", "log_sf"):
            # A `BroadcastingTailFunction` refers to its model, which must not be pickled again.
            arguments[tail_name] = arguments[tail_name] and arguments[tail_name].row_function

        def load_model() -> Model:
            model = vars(sys.modules["__main__"]).get(str(global_name))
            if getattr(model, "_script_loader", None) is load_model:
                return cast(Model, model)
            return model_type(**arguments)

        load_model.__module__ = "__main__"
        load_model.__qualname__ = f"{global_name}._script_loader"
        return load_model

    @property
    def is_builtin(self) -> bool:
        """Whether all functions are jaxml's, which read no mutable state and need no retracing."""
        return self.origin is not None and all(base.is_builtin for base in self.origin.base_models)

    @property
    def has_cut_points(self) -> bool:
        """Whether the model has an `ordered` parameter, which can replace an intercept."""
        return any(parameter.constraint == Ordered() for parameter in self.params.values())

    @property
    def is_marginal(self) -> bool:
        """Whether the likelihood integrates out latent variables, so that rows are dependent."""
        return bool(self.description.variance_parameters)

    @property
    def covariate_indices(self) -> tuple[int, ...]:
        """The indices of the columns that the response is conditional on."""
        return tuple(
            column_index
            for column_index, column in enumerate(self.columns)
            if column_index != self.response and not column.kind.is_response_qualifier
        )

    def loglik(self, params: Any, *data: Any, weights: ArrayLike | None = None) -> Array:
        """Compute the log-likelihood of `data`, summed over rows.

        Args:
            params: A value for every parameter, as a flat dict or in the model's pytree.
            *data: One array, series or frame for each of `columns`.
            weights: One non-negative weight per row. Rows of weight 0 are ignored.

        Returns:
            A scalar, which does not include `prior`.

        Raises:
            ValueError: If a parameter is missing, unknown or out of range; if `data` has the wrong
                shape, a non-finite value or a row outside the support; or if `weights` is invalid.
        """
        arrays, classes = self.validate_data(data)
        classes = classes if self.columns[self.response].kind is Kind.CLASS else None
        values = self.validate_params(params, tuple(map(get_column_names, data)), classes)
        if classes is not None:
            arrays = self._remap_class_indices(values, arrays, classes)
        row_logliks = self.compute_row_logliks(values, arrays)
        if weights is None:
            return row_logliks.sum()
        row_weights = checks.validate_weights(
            weights, len(row_logliks), list_axis_indexes(self.columns, data)
        )
        return (row_weights[row_weights > 0] * row_logliks[row_weights > 0]).sum()

    def compute_row_logliks(self, params: ParameterValues, arrays: Sequence[Array]) -> Array:
        """Compute the log-likelihood of each row.

        Args:
            params: Parameter values, as returned by `validate_params`.
            arrays: One numeric array for each of `columns`, as returned by `validate_data`.

        Returns:
            An array of shape `(row_count,)`.

        Raises:
            ValueError: If the width of a design matrix does not match its coefficients.
        """
        return row_functions.apply_to_rows(
            self.log_prob, params, arrays, self.predictors, self.is_builtin
        )

    def closed_form(
        self,
        *data: Any,
        weights: ArrayLike | None = None,
        in_axes: int | Sequence[int | None] | None = None,
    ) -> Any:
        """Compute the maximum-likelihood estimates with the model's `estimator`.

        Args:
            *data: One array, series or frame for each of `columns`.
            weights: One non-negative weight per row. For a batch, (rows,) or (members, rows).
            in_axes: For a batch, as in `fit_batch`: 0 if every argument has a member axis, or for
                each argument 0 or None. By default the data are one data set.

        Returns:
            The estimates as NumPy values, in the pytree in which `params` was declared. For a batch
            they have a leading member axis, and are NaN for a member whose data are invalid or
            have no unique solution.

        Raises:
            ValueError: If the model has no `estimator`; if the shapes of `data` or `weights` are
                invalid; or for one data set, if its values are invalid or have no unique solution.
        """
        estimator = self.require_function("estimator", "closed form")
        if in_axes is not None:
            return self.structure.build_tree(self._estimate_batch(data, weights, in_axes))
        arrays = [array.astype(float) for array in self.validate_data(data).arrays]
        row_count = arrays[0].shape[0]
        axis_indexes = list_axis_indexes(self.columns, data)
        if weights is None:
            weights = np.ones(row_count)
        else:
            weights = checks.validate_weights(weights, row_count, axis_indexes)
        estimates = estimator(weights, *arrays)
        return self.structure.build_tree(
            {name: np.asarray(value)[()] for name, value in estimates.items()}
        )

    def predict(self, params: Any, *covariates: Any, kind: str = "mean") -> Array:
        """Predict the response for each row of `covariates`.

        Args:
            params: A value for every parameter, as a flat dict or in the model's pytree.
            *covariates: One array, series or frame for each covariate column, such as X or the
                trials. Trailing columns that have a default may be omitted.
            kind: "mean" for the mean of the response, or "link" for the first linear predictor.

        Returns:
            One prediction per row, or a single prediction if the model has no covariates.

        Raises:
            ValueError: If `params` or `covariates` is invalid, or the model does not support
                `kind`.
        """
        values = self.validate_params(params, self.get_covariate_column_names(covariates))
        arrays = self.validate_covariates(covariates)
        predictions = row_functions.apply_to_rows(
            self.get_prediction_function(kind), values, arrays, *self.get_covariate_call_options()
        )
        if not is_traced(predictions) and np.isnan(predictions).any():
            checks.check_finite_columns(
                [self.columns[index] for index in self.covariate_indices], arrays
            )
        return predictions

    @jax_settings.wrap_in_supported_settings()
    def sample(
        self, key: jax.Array | int, params: Any, *covariates: Any, n: int | None = None
    ) -> Array:
        """Draw one response for each row of `covariates`, or `n` responses if there are none.

        Args:
            key: A JAX random key or an integer seed.
            params: A value for every parameter, as a flat dict or in the model's pytree.
            *covariates: One array, series or frame for each covariate column, such as X or the
                trials. If the model has no covariates, a single argument is read as `n`.
            n: The number of draws. It is read only if the model has no covariates.

        Returns:
            The draws, along the first axis.

        Raises:
            ValueError: If the model has no `sampler`, if `params` or `covariates` is invalid, or
                if `n` is needed and is not a positive integer.
        """
        sampler = self.require_function("sampler", "sampler")
        if not self.covariate_indices and len(covariates) == 1:
            n = covariates[0]
            covariates = ()
        arrays = self.validate_covariates(covariates)
        if not is_traced(arrays):
            checks.check_finite_columns(
                [self.columns[index] for index in self.covariate_indices], arrays
            )
        row_count = arrays[0].shape[0] if arrays else n
        if not isinstance(row_count, int | np.integer) or row_count < 1:
            raise ValueError(f"n must be a positive whole number, not {row_count!r}")
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        values = self.validate_params(params, self.get_covariate_column_names(covariates))
        return row_functions.draw_row_responses(
            sampler, key, values, arrays, int(row_count), *self.get_covariate_call_options()
        )

    def require_function(self, name: str, purpose: str) -> Callable[..., Any]:
        """Return the optional function field `name`.

        Args:
            name: The name of the field, such as "sampler".
            purpose: What the error message calls the function.

        Raises:
            ValueError: If the field is None.
        """
        if getattr(self, name) is None:
            raise ValueError(f"{self.name} has no {purpose}; a Model gets one from `{name}=`")
        return getattr(self, name)

    def get_prediction_function(self, kind: str) -> Callable[..., Array]:
        """Return the function that maps `(params, *covariates)` to the prediction for one row.

        Args:
            kind: "mean" or "link", as in `predict`.

        Raises:
            ValueError: If `kind` is unknown, or the model has no `mean` or no predictor for it.
        """
        if kind == "mean":
            return self.require_function("mean", "mean to predict")
        if kind != "link" or not self.predictors:
            raise ValueError(f'kind must be "mean" or, for a regression, "link"; not {kind!r}')
        predictors, _ = self.get_covariate_call_options()
        return predictors[0].evaluate_row

    def get_covariate_call_options(self) -> tuple[tuple[Predictor, ...], bool]:
        """Return the `predictors` and `is_builtin` arguments of `row_functions` for covariates.

        The column indices of these predictors refer to the covariates, not to `columns`.
        """
        predictors = tuple(
            predictor.remap_columns(self.covariate_indices.index) for predictor in self.predictors
        )
        return predictors, self.is_builtin

    def get_covariate_column_names(self, covariates: Sequence[Any]) -> ColumnNames:
        """Return, for each of `columns`, the column names of the frame passed for it, or None.

        Args:
            covariates: The user's values for the covariate columns.
        """
        names_by_index = dict(
            zip(self.covariate_indices, map(get_column_names, covariates), strict=False)
        )
        return tuple(map(names_by_index.get, range(len(self.columns))))

    def validate_params(
        self, params: Any, column_names: ColumnNames = (), classes: Array | None = None
    ) -> ParameterValues:
        """Convert `params` to a flat dict of floating-point values.

        Args:
            params: A flat dict or the model's pytree. A `LinkedParams` is returned unchecked.
            column_names: The column names of each data argument, to align labelled values with.
            classes: The class labels of the response, to align labelled values with.

        Returns:
            The value of every parameter, by flat name.

        Raises:
            ValueError: If a parameter is missing, unknown, not numeric or out of range.
        """
        if isinstance(params, LinkedParams):
            return params
        params = self.structure.flatten_tree(params)
        checks.check_parameter_names("params", params, self.params)
        if missing_names := [name for name in self.params if name not in params]:
            raise ValueError(f"params lacks {', '.join(missing_names)}")
        params = align_parameters(params, self.predictors, column_names, classes)
        values = {name: 1.0 * convert_to_numeric(name, value) for name, value in params.items()}
        for name, value in values.items():
            if isinstance(value, np.ndarray | np.generic):
                range_checks.check_parameter_range(name, value, self.params[name].constraint)
        return values

    def convert_data(
        self, data: Sequence[Any], batched: Sequence[bool] | None = None
    ) -> ConvertedColumns:
        """Convert `data` to numeric arrays with the shapes that `columns` declares.

        Args:
            data: One array, series or frame for each of `columns`.
            batched: For each entry of `data`, whether it has a leading member axis.

        Returns:
            The arrays, with NaN for missing values, and the class labels of the response.

        Raises:
            ValueError: If `data` has the wrong length, or an entry has the wrong type or shape.
        """
        if len(data) != len(self.columns):
            names = ", ".join(column.name for column in self.columns)
            raise ValueError(f"{self.name} takes the data ({names}), but got {len(data)} arrays")
        return convert_columns(self.columns, data, batched)

    def validate_data(self, data: Sequence[Any]) -> ConvertedColumns:
        """Convert `data` with `convert_data`, and check its values unless they are traced.

        Args:
            data: One array, series or frame for each of `columns`.

        Returns:
            The arrays and the class labels of the response.

        Raises:
            ValueError: If conversion fails, or `data` has no rows, a non-finite value or a row
                outside the support.
        """
        converted = self.convert_data(data)
        checks.check_has_rows(converted.arrays[0].shape[0])
        if not is_traced(converted.arrays):
            checks.check_finite_columns(self.columns, converted.arrays)
            range_checks.check_rows_in_support(
                self.support, self.columns, converted.arrays, self.is_builtin
            )
        return converted

    def validate_covariates(self, covariates: Sequence[Any]) -> tuple[Array, ...]:
        """Convert `covariates` to numeric arrays, and fill omitted columns with their defaults.

        Args:
            covariates: The user's values for the leading covariate columns.

        Returns:
            One array for each of `covariate_indices`.

        Raises:
            ValueError: If there are too many entries, an omitted column has no default, or an
                entry has the wrong type or shape.
        """
        columns = [self.columns[index] for index in self.covariate_indices]
        omitted = columns[len(covariates) :]
        if len(covariates) > len(columns) or any(column.default is None for column in omitted):
            names = ", ".join(column.name for column in columns)
            raise ValueError(
                f"{self.name} takes the covariates ({names}), but got {len(covariates)} arrays"
            )
        arrays = convert_columns(columns[: len(covariates)], covariates).arrays
        row_count = arrays[0].shape[0] if arrays else 1
        return (*arrays, *(np.full(row_count, column.default) for column in omitted))

    def resolve_parameters(
        self, row_shapes: tuple[Shape, ...], class_count: int
    ) -> dict[str, Parameter]:
        """Return `params`, with the parameters whose shapes depend on the data resized.

        Args:
            row_shapes: The shape of one row of each of `columns`.
            class_count: The number of classes of the response.
        """
        parameters = dict(self.params)
        for name, shape in (self.shapes(row_shapes, class_count) if self.shapes else {}).items():
            constraint = parameters[name].constraint
            parameters[name] = Parameter(constraint.create_default_value(tuple(shape)), constraint)
        return parameters

    def _estimate_batch(
        self, data: Sequence[Any], weights: Any, in_axes: int | Sequence[int | None]
    ) -> ParameterValues:
        """Implement `closed_form` for a batch."""
        stacked_flags = closed_form.parse_in_axes(in_axes, len(data))
        arrays, classes = self.convert_data(data, stacked_flags)
        axis_indexes = list_axis_indexes(self.columns, data, stacked_flags)
        dataset = closed_form.build_batch_dataset(arrays, stacked_flags, weights, axis_indexes)
        class_count = 0 if classes is None else len(classes)
        row_shapes = tuple(shape[1:] for shape in dataset.member_shapes)
        parameters = self.resolve_parameters(row_shapes, class_count)
        return closed_form.estimate_batch(
            self.require_function("estimator", "closed form"),
            self.columns,
            dataset,
            class_count,
            lambda rows: range_checks.find_supported_rows(self.support, rows, self.is_builtin),
            {name: np.shape(parameter.start) for name, parameter in parameters.items()},
        )

    def _remap_class_indices(
        self, values: ParameterValues, arrays: tuple[Array, ...], classes: Array
    ) -> tuple[Array, ...]:
        """Use integer labels as class indices if `values` has more classes than the data."""
        row_shapes = tuple(array.shape[1:] for array in arrays)

        def matches_class_count(class_count: int) -> bool:
            parameters = self.resolve_parameters(row_shapes, class_count)
            return all(
                np.shape(parameters[name].start) == np.shape(values[name]) for name in values
            )

        if matches_class_count(len(classes)):
            return arrays
        max_class_count = max(max(np.shape(value), default=0) for value in values.values()) + 1
        has_index_labels = classes.dtype.kind in "iuf" and classes.min() >= 0
        if not has_index_labels or not any(
            map(matches_class_count, range(int(classes.max()) + 1, max_class_count + 1))
        ):
            raise ValueError(
                f"the shapes in params do not match data with the classes {classes.tolist()}"
            )
        class_indices = classes[arrays[self.response].astype(int)]
        return (*arrays[: self.response], class_indices, *arrays[self.response + 1 :])


def make_builtin_model(model: Model) -> Model:
    """Mark `model` as built-in. It must be a module global whose functions are pure."""
    return replace(model, initial_origin=ModelOrigin())


@functools.lru_cache(maxsize=256)
def build_derived_model(builder: Callable[..., Model], *base_models: Model) -> Model:
    """Return `builder(*base_models)`, with its `origin` set.

    Equal arguments return the same object, so they share compiled code.
    """
    return replace(builder(*base_models), initial_origin=ModelOrigin(builder, base_models))


def cache_combinator[**Arguments](
    combinator: Callable[Arguments, Model],
) -> Callable[Arguments, Model]:
    """Route calls of `combinator(*base_models, *settings)` through `build_derived_model`."""

    @functools.wraps(combinator)
    def call_cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
        base_models = [argument for argument in args if isinstance(argument, Model)]
        settings = tuple(map(_make_hashable, args[len(base_models) :]))
        named_settings = tuple((name, _make_hashable(value)) for name, value in kwargs.items())
        builder = _CombinatorBuilder(call_cached, settings, named_settings)
        return build_derived_model(builder, *base_models)

    return call_cached


@dataclass(frozen=True)
class _CombinatorBuilder:
    """The `ModelOrigin.builder` of a combinator whose settings no other code reads."""

    function: Callable[..., Model]
    positional_arguments: tuple[Any, ...]
    keyword_arguments: tuple[tuple[str, Any], ...]

    def __call__(self, *base_models: Model) -> Model:
        return inspect.unwrap(self.function)(
            *base_models, *self.positional_arguments, **dict(self.keyword_arguments)
        )


def _fill_description(
    description: ModelDescription, model_name: str, predictors: Sequence[Predictor]
) -> ModelDescription:
    """Fill in the family name, and the links of predictors that a user declared directly."""
    links = description.links
    if len(links) != len(predictors):
        links = tuple(
            Link(predictor.coef_name, Constraint(), EffectScale.UNKNOWN) for predictor in predictors
        )
    return replace(description, family=description.family or model_name, links=links)


def _find_global_name(model: Model, module_name: str) -> str | None:
    namespace = vars(sys.modules[module_name]) if module_name in sys.modules else {}
    return next((name for name, value in namespace.items() if value is model), None)


def _make_hashable(argument: Any) -> Any:
    """Convert a 0-d array to a Python scalar."""
    return argument.item() if getattr(argument, "shape", None) == () else argument


def _infer_columns_from_signature(log_prob: Callable[..., Array]) -> tuple[Column, ...]:
    """Return a column for each required positional argument of `log_prob` after the first."""
    names = [
        parameter.name
        for parameter in inspect.signature(log_prob).parameters.values()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
    ]
    return tuple(Column(name, Kind.ANY) for name in names[1:] or ["y"])
