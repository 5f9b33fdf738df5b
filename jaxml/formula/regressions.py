"""Construction of the regression that formulas describe, from a family or another regression."""

from collections.abc import Mapping
from dataclasses import replace

from jaxml.data import checks
from jaxml.formula.parsing import FormulaSide
from jaxml.models.combinators.regression import RegressionBuilder
from jaxml.models.model import Model, build_derived_model


def build_formula_regression(
    model: Model,
    requested_builder: RegressionBuilder,
    main_side: FormulaSide,
    other_sides: Mapping[str, FormulaSide],
) -> Model:
    """Return a regression with one predictor for `main_side`, then one for each of `other_sides`.

    Args:
        model: A family, or a regression whose settings are reused.
        requested_builder: The `on`, `link` and `offset` settings passed to `fit_formula`.
        main_side: The right side of the main formula.
        other_sides: The right sides of `formulas=`, keyed by parameter name.
    """
    if not isinstance(model, Model):
        raise ValueError("fit_formula needs a Model: wrap a function of one row in jaxml.Model")
    family, builders = _unwrap_regression(model)
    main_builder, *other_builders = builders or [requested_builder]
    if builders and (requested_builder.on or requested_builder.link):
        raise ValueError(f"{model.name} has its link already; give on= and link= with a family")
    main_builder = replace(main_builder, offset=main_builder.offset or requested_builder.offset)
    regression = _add_predictor(family, main_builder, main_side)
    builders_by_name = {builder.on: builder for builder in other_builders}
    if missing_names := [name for name in builders_by_name if name not in other_sides]:
        raise ValueError(f"{model.name} needs a formula for {missing_names[0]} in formulas=")
    linear_names = (regression.predictors[0].coef_name, regression.predictors[0].intercept_name)
    available_names = [name for name in regression.params if name not in linear_names]
    checks.check_parameter_names("formulas", other_sides, available_names)
    for name, side in other_sides.items():
        builder = builders_by_name.get(name, RegressionBuilder(name))
        regression = _add_predictor(regression, builder, side)
    return regression


def _add_predictor(model: Model, builder: RegressionBuilder, side: FormulaSide) -> Model:
    # Cut points replace the intercept. It stays in the formula so that factors get contrasts.
    if side.has_intercept and not (builder.intercept or model.has_cut_points):
        raise ValueError('the regression has no intercept, so its formula must say "0 + ..."')
    if builder.offset and model.predictors:
        raise ValueError(f"only the main formula takes an offset, not that for {builder.on}")
    return build_derived_model(
        replace(builder, intercept=side.has_intercept and builder.intercept), model
    )


def _unwrap_regression(model: Model) -> tuple[Model, list[RegressionBuilder]]:
    """Return the family inside `model`, and the regression builders from innermost to outermost.

    Other combinators, such as censoring and truncation, are reapplied to the family.
    """
    if not model.predictors:
        return model, []
    combinator, base_models = model.origin or (None, ())
    if combinator is None or len(base_models) != 1:
        raise ValueError(
            f"a formula cannot be applied to {model.name}; pass the families themselves, and "
            "choose their parameters with on= and formulas="
        )
    family, builders = _unwrap_regression(base_models[0])
    if isinstance(combinator, RegressionBuilder):
        return family, [*builders, combinator]
    return build_derived_model(combinator, family), builders
