"""Any model as a regression: link(parameter) = intercept + x @ coef + offset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml.data import checks
from jaxml.data.columns import Column, Kind
from jaxml.models.closed_form import VectorisedEstimator
from jaxml.models.combinators.adaptation import adapt_model
from jaxml.models.combinators.composition import check_is_model
from jaxml.models.description import EffectScale, Link, ModelDescription
from jaxml.models.families.bernoulli import bernoulli
from jaxml.models.families.categorical import categorical
from jaxml.models.families.gaussian import gaussian
from jaxml.models.least_squares import COLLINEAR_MESSAGE, estimate_linear_regression
from jaxml.models.links import LINKS
from jaxml.models.model import Model, Support, build_derived_model
from jaxml.models.moments import compute_weighted_mean
from jaxml.parameters.constraints import Constraint, Simplex
from jaxml.parameters.linked_values import (
    ParameterValues,
    rename_params,
    replace_unconstrained_value,
)
from jaxml.parameters.predictor import Predictor
from jaxml.runtime.arrays import Array, Shape, get_namespace

# The rounding error of a linear predictor, which can put a fitted row just outside its range.
_PREDICTOR_ROUNDING_ERROR = 1e-12


def regression(
    model: Model,
    on: str | None = None,
    link: str | None = None,
    intercept: bool = True,
    offset: bool = False,
) -> Model:
    """Return `model` with its parameter `on` replaced by a function of a linear predictor.

    Applying `regression` to a regression adds a predictor for a second parameter, with the
    parameters `"<on>:intercept"` and `"<on>:coef"`. If the link maps a row outside the parameter's
    range, as a log link can for a probability, that row's mean, tails and draws are NaN.

    Args:
        model: Any `Model` without random effects.
        on: The name of the parameter. Defaults to `model.regress_on`, which is the mean or location
            of a built-in family, or else to the model's only parameter.
        link: "identity", "log", "logit", "probit" or "cloglog". By default it follows the
            parameter's constraint.
        intercept: Whether to add an intercept. X never needs a column of ones.
        offset: Whether the data end with a known term of the linear predictor.

    Returns:
        A `Model` that takes `(X, *data)`, then the offset if `offset` is true. Its parameters are
        `intercept`, `coef` and the other parameters of `model`.

    Raises:
        ValueError: If `model` is not a `Model` or has random effects, if `on` is unknown or has no
            default, or if `link` is unknown.
    """
    check_is_model("regression", model)
    return build_derived_model(RegressionBuilder(on, link, bool(intercept), bool(offset)), model)


@dataclass(frozen=True)
class RegressionBuilder:
    """The `ModelOrigin.builder` of `regression`."""

    on: str | None = None
    link: str | None = None
    intercept: bool = True
    offset: bool = False

    def __call__(self, model: Model) -> Model:
        return _build_regression(model, self.on, self.link, self.intercept, self.offset)


def _build_regression(
    model: Model, on: str | None, link_name: str | None, has_intercept: bool, has_offset: bool
) -> Model:
    on = on or model.regress_on or _get_only_parameter(model)
    base_model = _apply_reparametrisation(model) if on not in model.params else model
    checks.check_parameter_names("on", [on], base_model.params)
    constraint = base_model.params[on].constraint
    link_function = _get_link(link_name) if link_name else constraint
    prefix = f"{on}:" if {"coef", "intercept"} & set(base_model.params) else ""
    predictor = Predictor(
        coef_name=f"{prefix}coef",
        intercept_name=f"{prefix}intercept" if has_intercept else None,
        design_index=0,
        offset_index=len(base_model.columns) + 1 if has_offset else None,
        has_canonical_link=on == base_model.regress_on
        and link_function == base_model.canonical_link,
        has_contrasts=link_function == Simplex(),
    )
    other_names = {name: name for name in base_model.params if name != on}
    base_column_slice = slice(1, -1 if has_offset else None)

    def compute_linear_predictor(params: ParameterValues, row: tuple[Array, ...]) -> Array:
        return predictor.compute_product(params, row[0]) + (row[-1] if has_offset else 0)

    def build_base_arguments(
        params: ParameterValues, row: tuple[Array, ...], predictor_value: Array
    ) -> tuple[Any, ...]:
        base_params = replace_unconstrained_value(
            rename_params(params, other_names), on, link_function, predictor_value
        )
        return base_params, *row[base_column_slice]

    def is_out_of_range(predictor_value: Array) -> Array:
        return jnp.isnan(
            constraint.to_unconstrained(link_function.to_constrained(predictor_value))
        ).any()

    def call_in_range(
        function: Callable[..., Array], params: ParameterValues, *row: Array
    ) -> Array:
        predictor_value = compute_linear_predictor(params, row)
        if not _can_exceed_range(link_function, constraint):
            return function(*build_base_arguments(params, row, predictor_value))
        for shift in (_PREDICTOR_ROUNDING_ERROR, -_PREDICTOR_ROUNDING_ERROR):
            predictor_value += jnp.where(
                is_out_of_range(predictor_value) & ~is_out_of_range(predictor_value + shift),
                shift,
                0,
            )
        # A rejection sampler may not terminate at an out-of-range value, so pass it a valid one.
        valid_predictor_value = link_function.to_unconstrained(
            constraint.to_constrained(
                jnp.zeros(constraint.get_unconstrained_shape(predictor_value.shape))
            )
        )
        is_invalid = is_out_of_range(predictor_value)
        value = function(
            *build_base_arguments(
                params, row, jnp.where(is_invalid, valid_predictor_value, predictor_value)
            )
        )
        return jnp.where(is_invalid, jnp.nan, value)

    def draw_response(key: Array, params: ParameterValues, *covariates: Array) -> Array:
        return call_in_range(
            partial(base_model.require_function("sampler", "sampler"), key), params, *covariates
        )

    def compute_initial_values(weights: Array, *data: Array) -> ParameterValues:
        initial_values = (
            dict(base_model.start(weights, *data[base_column_slice])) if base_model.start else {}
        )
        initial_value = initial_values.pop(on, None)
        can_be_resized = base_model.shapes and np.ndim(base_model.params[on].start)
        if initial_value is None and link_function.is_elementwise and not can_be_resized:
            initial_value = np.asarray(base_model.params[on].start, float)
        if predictor.intercept_name and initial_value is not None:
            with np.errstate(all="ignore"):
                initial_predictor_value = link_function.to_unconstrained(
                    get_namespace(initial_value).asarray(initial_value)
                )
            initial_values[predictor.intercept_name] = initial_predictor_value - (
                compute_weighted_mean(weights, data[-1]) if has_offset else 0
            )
        return initial_values

    def get_parameter_shapes(
        row_shapes: tuple[Shape, ...], class_count: int
    ) -> Mapping[str, Shape]:
        parameter_shapes = (
            dict(base_model.shapes(row_shapes[base_column_slice], class_count))
            if base_model.shapes
            else {}
        )
        predictor_shape = link_function.get_unconstrained_shape(
            parameter_shapes.pop(on, np.shape(base_model.params[on].start))
        )
        if len(predictor_shape) > 1:
            raise ValueError(f"on= must name a number or a vector, but {on} is neither")
        parameter_shapes[predictor.coef_name] = (*row_shapes[0], *predictor_shape)
        return parameter_shapes | (
            {predictor.intercept_name: predictor_shape} if predictor.intercept_name else {}
        )

    def estimate_params(weights: Array, *data: Array) -> ParameterValues:
        return estimate_linear_regression(
            weights, data[0], data[1] - (data[-1] if has_offset else 0), has_intercept
        )

    def compute_log_prob(params: ParameterValues, *row: Array) -> Array:
        predictor_value = compute_linear_predictor(params, row)
        log_density = base_model.log_prob(*build_base_arguments(params, row, predictor_value))
        if not _can_exceed_range(link_function, constraint):
            return log_density
        return jnp.where(is_out_of_range(predictor_value), -jnp.inf, log_density)

    support = base_model.support
    is_linear = model is gaussian and on == "mu" and link_function == Constraint()
    predictor_params = dict.fromkeys(predictor.parameter_names, 0.0)
    other_params = {name: base_model.params[name] for name in other_names}
    design_column = Column(f"X for {on}" if base_model.predictors else "X", Kind.VECTOR)
    columns = (design_column, *base_model.columns)
    if has_offset:
        columns = (*columns, Column("offset"))
    return replace(
        base_model,
        log_prob=compute_log_prob,
        log_cdf=base_model.log_cdf and partial(call_in_range, base_model.log_cdf),
        log_sf=base_model.log_sf and partial(call_in_range, base_model.log_sf),
        mean=base_model.mean and partial(call_in_range, base_model.mean),
        sampler=base_model.sampler and draw_response,
        params=other_params | predictor_params
        if base_model.predictors
        else predictor_params | other_params,
        name=_format_regression_name(model, on, link_name),
        description=_describe_regression(base_model, on, link_function),
        columns=columns,
        response=base_model.response + 1,
        support=support
        and Support(lambda *row: support.holds(*row[base_column_slice]), support.expected),
        start=compute_initial_values,
        estimator=VectorisedEstimator(estimate_params, COLLINEAR_MESSAGE) if is_linear else None,
        shapes=get_parameter_shapes,
        regress_on=None,
        regress_as=None,
        predictors=(
            *(
                base_predictor.remap_columns(lambda index: index + 1)
                for base_predictor in base_model.predictors
            ),
            predictor,
        ),
    )


def _describe_regression(model: Model, on: str, link_function: Constraint) -> ModelDescription:
    description = model.description
    link = Link(on, link_function, _get_coefficient_scale(model, on, link_function))
    dispersion = description.dispersion
    # A dispersion scales the deviance of the family's mean, so it is kept only if the first
    # predictor is for that mean.
    is_on_mean = on == model.regress_on or bool(model.predictors)
    if dispersion and (not is_on_mean or on in (dispersion.parameter, "zero")):
        dispersion = None
    return replace(description, links=(*description.links, link), dispersion=dispersion)


def _get_coefficient_scale(model: Model, on: str, link_function: Constraint) -> EffectScale:
    if link_function == LINKS["probit"]:
        return EffectScale.PROBIT
    if link_function.is_bounded:
        return EffectScale.LOG
    if model.params[on].constraint.is_bounded:
        return EffectScale.LINEAR
    return model.description.scales.get(on, EffectScale.UNKNOWN)


def _get_only_parameter(model: Model) -> str:
    if len(model.params) > 1:
        raise ValueError(
            f"{model.name} has no default parameter for a regression: pass on= one of "
            f"{', '.join(model.params)}"
        )
    return next(iter(model.params))


def _get_link(name: str) -> Constraint:
    if name not in LINKS:
        raise ValueError(f"link must be one of {', '.join(LINKS)}; not {name!r}")
    return LINKS[name]


def _can_exceed_range(link_function: Constraint, constraint: Constraint) -> bool:
    """Return whether `link_function` can violate `constraint`, as log can for a probability."""
    if link_function == constraint:
        return False
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        extreme_values = link_function.to_constrained(np.array([-700.0, 700.0]))
        if constraint.is_elementwise:
            # One value at a time, since limits may be arrays.
            return any(np.isnan(constraint.to_unconstrained(x)).any() for x in extreme_values)
        return bool(np.isnan(constraint.to_unconstrained(extreme_values)).any())


def _apply_reparametrisation(model: Model) -> Model:
    reparametrisation = model.regress_as
    start = model.start
    if reparametrisation is None:
        return model
    return adapt_model(
        model,
        lambda params, *row: (reparametrisation.to_original(params), *row),
        params=reparametrisation.params,
        start=start and (lambda *data: reparametrisation.from_original(start(*data))),
    )


def _format_regression_name(model: Model, on: str, link_name: str | None) -> str:
    standard_names = {
        (bernoulli, None): "logistic",
        (bernoulli, "probit"): "probit",
        (gaussian, None): "linear",
        (categorical, None): "softmax",
    }
    if on == model.regress_on and (model, link_name) in standard_names:
        return f"{standard_names[model, link_name]} regression"
    if on == model.regress_on and not link_name and model.columns[model.response].ordered:
        return f"{model.name} regression"
    name = f"{model.name}, and on {on}" if model.predictors else f"{model.name} regression on {on}"
    return name + (f" ({link_name} link)" if link_name else "")


logistic = regression(bernoulli)
"""Logistic regression: P(y = 1) = 1 / (1 + exp(-(intercept + x @ coef))).

- Data: `X`, of shape (rows, features); and `y`, of shape (rows,): 0 or 1, Booleans, or two labels,
  of which the second is the event.
- Parameters: `intercept`; and `coef`, of shape (features,).
- Unavailable: `closed_form`, `log_cdf`, `log_sf`.
"""

probit = regression(bernoulli, link="probit")
"""Probit regression: P(y = 1) is the standard normal CDF of intercept + x @ coef.

- Data: `X`, of shape (rows, features); and `y`, of shape (rows,): 0 or 1, Booleans, or two labels,
  of which the second is the event.
- Parameters: `intercept`; and `coef`, of shape (features,).
- Unavailable: `closed_form`, `log_cdf`, `log_sf`.
"""

linear = regression(gaussian)
"""Linear regression: y is normal, with mean intercept + x @ coef and standard deviation sigma.

- Data: `X`, of shape (rows, features); and `y`, of shape (rows,).
- Parameters: `intercept`; `coef`, of shape (features,); and `sigma`, positive.
"""

softmax = regression(categorical)
"""Multinomial logistic regression. The first class is the reference, and its logit is 0.

- Data: `X`, of shape (rows, features); and `y`, of shape (rows,): labels. The classes are in their
  declared order, or else sorted.
- Parameters: `intercept`, of shape (classes - 1,); and `coef`, of shape (features, classes - 1).
- Unavailable: `closed_form`, `log_cdf`, `log_sf`.
"""
