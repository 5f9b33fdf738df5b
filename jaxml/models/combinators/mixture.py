"""Finite mixtures: each row comes from one of several models, whose identity is unobserved."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data.columns import Column, Kind
from jaxml.models.combinators.composition import (
    check_is_model,
    compute_masked_log_prob,
    restrict_to_support,
)
from jaxml.models.combinators.mixture_starts import iter_initial_partitions, map_leading_axis
from jaxml.models.description import (
    EffectScale,
    MixtureComponent,
    ModelDescription,
    Truncation,
    append_component_number,
)
from jaxml.models.model import Model, Support, cache_combinator
from jaxml.models.special.elementary import compute_log_sum_exp
from jaxml.parameters.constraints import simplex
from jaxml.parameters.linked_values import ParameterValues, log, rename_params
from jaxml.parameters.predictor import Predictor
from jaxml.runtime.arrays import Array, Shape, get_namespace


class _NumberedComponent(NamedTuple):
    """A component model and its number in the mixture, counted from 1."""

    model: Model
    number: int

    def get_mixture_name(self, name: str) -> str:
        """Return the mixture's name for the component's parameter `name`."""
        return append_component_number(name, self.number)

    def to_mixture_names(self, values: ParameterValues) -> ParameterValues:
        return {self.get_mixture_name(name): value for name, value in values.items()}

    def extract_params(self, params: ParameterValues) -> ParameterValues:
        return rename_params(
            params, {self.get_mixture_name(name): name for name in self.model.params}
        )

    def call_model_function(
        self, field_name: str, params: ParameterValues, *row: Array, keys: Sequence[Array] = ()
    ) -> Array:
        return getattr(self.model, field_name)(*keys, self.extract_params(params), *row)

    def compute_log_prob(self, params: ParameterValues, *row: Array) -> Array:
        return compute_masked_log_prob(self.model, self.extract_params(params), *row)

    def to_mixture_predictor(self, predictor: Predictor) -> Predictor:
        intercept_name = predictor.intercept_name and self.get_mixture_name(
            predictor.intercept_name
        )
        return predictor._replace(
            coef_name=self.get_mixture_name(predictor.coef_name),
            intercept_name=intercept_name,
            has_canonical_link=False,
        )


def mixture(*models: Model) -> Model:
    """Return a model whose density is a weighted sum of the densities of `models`.

    A fit runs the solver from several partitions of the rows among the components, each ordered
    from low to high, and returns the best maximum. Use `init=` to reach other local maxima.

    Args:
        *models: Two or more models that take the same data, either all discrete or all continuous.

    Returns:
        A `Model` whose parameters are `weights`, then those of each component, numbered from 1,
        as in mu1, sigma1, mu2, sigma2. It has a mean, a sampler or tails if every component does.

    Raises:
        ValueError: If there are fewer than two models, one is not a `Model` or has random effects,
            or they differ in their data columns or in `discrete`.
    """
    if len(models) < 2:
        raise ValueError("mixture needs two or more models, such as mixture(gaussian, gaussian)")
    for model in models:
        check_is_model("mixture", model)
        _check_compatible(models[0], model)
    return _build_mixture(*models)


@cache_combinator
def _build_mixture(*models: Model) -> Model:
    components = [_NumberedComponent(model, number) for number, model in enumerate(models, 1)]

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        return _compute_log_weighted_sum(
            params, [component.compute_log_prob(params, *row) for component in components]
        )

    def build_tail_function(field_name: str) -> Callable[..., Array]:
        return lambda params, *row: _compute_log_weighted_sum(
            params,
            [component.call_model_function(field_name, params, *row) for component in components],
        )

    def draw_response(key: Array, params: ParameterValues, *covariates: Array) -> Array:
        component_key, response_key = jax.random.split(key)
        draws = jnp.stack(
            [
                component.call_model_function("sampler", params, *covariates, keys=[response_key])
                for component in components
            ]
        )
        return draws[
            jax.random.categorical(component_key, _compute_log_weights(params, len(components)))
        ]

    def compute_mean(params: ParameterValues, *covariates: Array) -> Array:
        means = jnp.stack(
            [component.call_model_function("mean", params, *covariates) for component in components]
        )
        return jnp.tensordot(jnp.exp(_compute_log_weights(params, len(components))), means, 1)

    def compute_prior(params: ParameterValues) -> Array:
        return sum(
            component.call_model_function("prior", params)
            for component in components
            if component.model.prior
        )

    def compute_initial_values(weights: Array, *data: Array) -> ParameterValues:
        weights = get_namespace(weights, *data).asarray(weights)
        partitions = _build_initial_partitions(models, weights, data[models[0].response])
        component_totals = partitions.sum(2)
        initial_values = [
            _compute_component_starts(model, weights, partitions[:, index], data)
            for index, model in enumerate(models)
        ]
        return {
            "weights": component_totals / component_totals.sum(1, keepdims=True),
            **_merge_component_values(components, initial_values),
        }

    def get_parameter_shapes(
        row_shapes: tuple[Shape, ...], class_count: int
    ) -> Mapping[str, Shape]:
        return _merge_component_values(
            components,
            [model.shapes(row_shapes, class_count) if model.shapes else {} for model in models],
        )

    optional_functions: dict[str, Any] = {
        "sampler": draw_response,
        "mean": compute_mean,
        "log_cdf": build_tail_function("log_cdf"),
        "log_sf": build_tail_function("log_sf"),
    }
    weights = simplex(np.full(len(components), 1 / len(components)))
    return Model(
        compute_log_prob,
        {
            "weights": weights,
            **_merge_component_values(components, [model.params for model in models]),
        },
        name=f"mixture of {' and '.join(model.name for model in models)}",
        description=_describe_mixture(components),
        columns=max((model.columns for model in models), key=_count_typed_columns),
        response=models[0].response,
        support=_build_union_support(models),
        start=compute_initial_values if any(model.start for model in models) else None,
        discrete=models[0].discrete,
        prior=compute_prior if any(model.prior for model in models) else None,
        shapes=get_parameter_shapes,
        predictors=tuple(
            component.to_mixture_predictor(predictor)
            for component in components
            for predictor in component.model.predictors
        ),
        **{
            field_name: function
            for field_name, function in optional_functions.items()
            if all(getattr(model, field_name) for model in models)
        },
    )


def _describe_mixture(components: Sequence[_NumberedComponent]) -> ModelDescription:
    models = [component.model for component in components]
    component_descriptions = []
    links = []
    limits = []
    scales: dict[str, EffectScale] = {}
    for component in components:
        description = component.model.description
        mixture_names = {name: component.get_mixture_name(name) for name in component.model.params}
        component_descriptions.append(
            MixtureComponent(description, mixture_names, models.index(component.model))
        )
        links += [
            link._replace(parameter=component.get_mixture_name(link.parameter))
            for link in description.links
        ]
        limits += [
            limit._replace(parameter=component.get_mixture_name(limit.parameter))
            for limit in description.regularity_limits
        ]
        scales.update(component.to_mixture_names(description.scales))
    schemes = [model.description.observation for model in models]
    # The components read the same columns, and a response is observable if any of them can produce
    # it.
    observation = schemes[0]._replace(
        zeros=None,
        truncation=Truncation(
            min(scheme.truncation.low for scheme in schemes),
            max(scheme.truncation.high for scheme in schemes),
        ),
    )
    return ModelDescription(
        family=f"mixture of {' and '.join(model.description.family for model in models)}",
        scales=scales,
        regularity_limits=tuple(limits),
        links=tuple(links),
        observation=observation,
        components=tuple(component_descriptions),
    )


def _check_compatible(first: Model, other: Model) -> None:
    def get_data_signature(model: Model) -> Any:
        return (
            len(model.columns),
            model.covariate_indices,
            {predictor.design_index for predictor in model.predictors},
        )

    if get_data_signature(first) != get_data_signature(other):
        signatures = [
            f"{model.name} takes ({', '.join(column.name for column in model.columns)})"
            for model in (first, other)
        ]
        raise ValueError(f"a mixture's components must take the same data: {', '.join(signatures)}")
    if first.discrete != other.discrete:
        raise ValueError(
            f"only one of {first.name} and {other.name} is discrete, and a probability cannot be "
            "added to a density; a Model of whole numbers says so with discrete=True"
        )


def _count_typed_columns(columns: Sequence[Column]) -> int:
    return sum(column.kind is not Kind.ANY for column in columns)


def _merge_component_values(
    components: Sequence[_NumberedComponent], values: Sequence[ParameterValues]
) -> ParameterValues:
    merged: dict[str, Any] = {}
    for component, component_values in zip(components, values, strict=True):
        merged.update(component.to_mixture_names(component_values))
    return merged


def _compute_log_weights(params: ParameterValues, component_count: int) -> Array:
    log_weights = log(params, "weights")
    if log_weights.shape != (component_count,):
        raise ValueError(
            f"weights must have one entry for each of the {component_count} components"
        )
    return log_weights


def _compute_log_weighted_sum(params: ParameterValues, log_values: Sequence[Array]) -> Array:
    return compute_log_sum_exp(
        _compute_log_weights(params, len(log_values)) + jnp.stack(log_values)
    )


def _build_union_support(models: Sequence[Model]) -> Support | None:
    supports = [model.support for model in models if model.support]
    if len(supports) < len(models):
        return None
    return Support(
        lambda *row: functools.reduce(operator.or_, (support.holds(*row) for support in supports)),
        ", or ".join(dict.fromkeys(support.expected for support in supports)),
    )


def _build_initial_partitions(models: Sequence[Model], weights: Array, y: Array) -> Array:
    """Return initial row weights, of shape `(start_count, component_count, row_count)`."""
    partitions = list(iter_initial_partitions(weights, y, len(models)))
    if len(set(models)) > 1:
        # The components differ, and their order along the response is unknown: try the reverse.
        partitions.append(partitions[1][::-1])
    if models[0].predictors:
        # A partition by the response cannot separate regression lines that cross. Components with
        # equal initial values converge to the pooled line, a saddle point, and separate from there
        # along the direction of largest likelihood increase.
        proportions = 4.0 ** -np.arange(len(models), dtype=weights.dtype)
        partitions.append(proportions[:, None] / proportions.sum() * weights)
    return get_namespace(weights, y).stack(partitions)


def _compute_component_starts(
    model: Model, weights: Array, component_weights: Array, data: Sequence[Array]
) -> ParameterValues:
    """Return initial values for each row of `component_weights`, from rows in the support."""
    start = model.start
    if start is None:
        return {}
    if model.support:
        component_weights, data = restrict_to_support(model, weights, component_weights, data)
    # Only the parameters' `ndim` is read, so any width serves for a design matrix (None here).
    row_shapes = tuple((1,) if column is None else column.shape[1:] for column in data)
    parameters = model.resolve_parameters(row_shapes, 2)

    def compute_first_start(row_weights: Array) -> ParameterValues:
        return {
            name: value[0] if np.ndim(value) > np.ndim(parameters[name].start) else value
            for name, value in start(row_weights, *data).items()
        }

    return map_leading_axis(compute_first_start, component_weights)
