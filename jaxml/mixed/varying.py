"""Random effects: parameters or linear predictors that are shifted by a normal draw per group."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml.data import checks
from jaxml.data.columns import Column, Kind

# Registers how `jaxml.fit` handles a `MixedModel`. `import jaxml` alone does not import it.
from jaxml.mixed import fit as _fit  # noqa: F401
from jaxml.mixed.terms import (
    MixedModel,
    RandomTerm,
    list_predictor_targets,
    list_shift_targets,
)
from jaxml.models.combinators.adaptation import adapt_model
from jaxml.models.combinators.composition import build_noncanonical_fields, check_is_model
from jaxml.models.model import GROUPS_UNSUPPORTED_MESSAGE, Model, Support, build_derived_model
from jaxml.parameters.linked_values import (
    ParameterValues,
    get_link_value,
    rename_params,
    replace_unconstrained_value,
)
from jaxml.parameters.predictor import substitute_products
from jaxml.runtime.arrays import Array


def varying(model: Model, names: Iterable[str] | str, correlated: bool = True) -> Model:
    """Make some parameters of `model` normal across groups, on their unconstrained scale.

    Args:
        model: Any `Model`. Apply other combinators first.
        names: The name or names of the scalar parameters that vary.
        correlated: Whether the effects of one group may be correlated with each other.

    Returns:
        A model whose data end with a group label for each row. `params[name]` is the value in a
        typical group, and the new parameters are `"sd(name|group)"` and `"cor(a,b|group)"`.

    Raises:
        ValueError: If `model` is not a `Model`, or already has random effects or one of the new
            parameters; or if `names` is empty, repeats a name, or names an unknown parameter, an
            array or regression coefficients.
    """
    check_is_model("varying", model)
    names = (names,) if isinstance(names, str) else tuple(names)
    checks.check_parameter_names("names", names, model.params)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"names must name each varying parameter once, not {list(names)}")
    coef_names = {predictor.coef_name for predictor in model.predictors}
    for name in names:
        if name in coef_names or np.ndim(model.params[name].start):
            hint = (
                'use fit_formula with "(x | g)"'
                if name in coef_names
                else "declare its entries as separate parameters"
            )
            raise ValueError(f"only a scalar parameter can vary, but {name} is an array; {hint}")
    names_by_term = [names] if correlated else [(name,) for name in names]
    terms = tuple(
        RandomTerm(group_name="group", effect_labels=term_names, targets=term_names)
        for term_names in names_by_term
    )
    return build_derived_model(RandomEffectsTransform(terms), model)


@dataclasses.dataclass(frozen=True)
class RandomEffectsTransform:
    """A model transform that appends a column of shifts, with one entry per target of `terms`."""

    terms: tuple[RandomTerm, ...]

    def __call__(self, model: Model) -> MixedModel:
        base_names = {name: name for name in model.params}
        targets = list_shift_targets(self.terms)

        def apply_shifts(params: ParameterValues, *row: Array) -> tuple[Any, ...]:
            params = rename_params(params, base_names)
            *data, shifts = row
            if np.shape(shifts) != (len(targets),):
                raise ValueError(GROUPS_UNSUPPORTED_MESSAGE)
            # The mean and the sampler receive only the covariate columns.
            has_all_columns = len(data) == len(model.columns)
            shift_by_target = dict(zip(targets, shifts, strict=True))
            predictors = (
                model.predictors if has_all_columns else model.get_covariate_call_options()[0]
            )
            for predictor in predictors:
                product = predictor.compute_product(params, data[predictor.design_index])
                predictor_targets = list_predictor_targets(predictor.coef_name, product.shape)
                if predictor_targets[0] in shift_by_target:
                    predictor_shifts = list(map(shift_by_target.pop, predictor_targets))
                    product += jnp.stack(predictor_shifts).reshape(product.shape)
                    params, *data = substitute_products([predictor], params, data, [product])
            for name, shift in shift_by_target.items():
                params = _shift_parameter(model, params, name, shift)
            return params, *data

        covariance_parameters = {
            name: parameter
            for term in self.terms
            for name, parameter in term.build_parameters().items()
        }
        if duplicate_names := covariance_parameters.keys() & model.params.keys():
            raise ValueError(f"{model.name} has a parameter {duplicate_names.pop()} already")
        start = model.start
        support = model.support
        shapes = model.shapes
        prior = model.prior
        conditional_model = adapt_model(
            model,
            apply_shifts,
            params=model.params | covariance_parameters,
            name=f"{model.name}, with random effects",
            columns=(*model.columns, Column("group", Kind.ANY)),
            support=support and Support(lambda *row: support.holds(*row[:-1]), support.expected),
            start=start and (lambda *data: start(*data[:-1])),
            shapes=shapes and (lambda row_shapes, classes: shapes(row_shapes[:-1], classes)),
            prior=prior and (lambda params: prior(rename_params(params, base_names))),
            description=dataclasses.replace(
                model.description, variance_parameters=tuple(covariance_parameters)
            ),
            **build_noncanonical_fields(model),
        )
        fields = [field.name for field in dataclasses.fields(Model) if field.init]
        arguments = {name: getattr(conditional_model, name) for name in fields}
        return MixedModel(**arguments, random_terms=self.terms)


def _shift_parameter(
    model: Model, params: ParameterValues, name: str, shift: Array
) -> ParameterValues:
    """Return `params` with `shift` added to the unconstrained value of the parameter `name`."""
    declared_constraint = model.params[name].constraint
    link, link_value = get_link_value(params, name)
    # A value that is fixed, or passed in for a prediction, has no link. Invert the declared one.
    if not link.is_bounded:
        link = declared_constraint
        link_value = declared_constraint.to_unconstrained(link_value)
    return replace_unconstrained_value(params, name, link, link_value + shift)
