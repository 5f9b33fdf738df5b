"""Encoding of a formula's random terms, and of their groups in fitted and new rows."""

__lazy_modules__ = ["jaxml.mixed.varying"]

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxml.formula.arguments import get_single_column
from jaxml.formula.design import FormulaDesign, fit_design
from jaxml.formula.entries import ParameterEntries, ParameterEntry, list_component_prefixes
from jaxml.formula.factors import ExpressionValue
from jaxml.formula.frames import RowSelection, encode_group_keys
from jaxml.formula.random_term_parsing import RandomTermSpec
from jaxml.formula.terms import FittedExpression, fit_expression
from jaxml.mixed.terms import GroupData, RandomTerm, get_random_terms, list_predictor_targets
from jaxml.mixed.varying import RandomEffectsTransform
from jaxml.models.model import Model, build_derived_model
from jaxml.parameters.constraints import Parameter
from jaxml.runtime.arrays import Array


class RandomTermEncoder(NamedTuple):
    """A `RandomTermSpec` with the state from the fitted rows.

    Attributes:
        spec: The parsed random term.
        design: The design of its effects.
        group_keys: Its grouping expressions.
        targets_by_prefix: The components of the linear predictor, each keyed by the prefix of its
            effects' names.
    """

    spec: RandomTermSpec
    design: FormulaDesign
    group_keys: tuple[FittedExpression, ...]
    targets_by_prefix: Mapping[str, str]

    @property
    def terms(self) -> list[RandomTerm]:
        """One term if the effects are correlated, or else one term per effect."""
        names = self.design.column_names
        if self.spec.effects_side.has_intercept:
            names = ("Intercept", *names)
        labels = tuple(prefix + name for prefix in self.targets_by_prefix for name in names)
        targets = tuple(target for target in self.targets_by_prefix.values() for _ in names)
        return [
            RandomTerm(self.spec.group_name, labels[term_slice], targets[term_slice])
            for term_slice in self._list_term_slices(len(labels))
        ]

    def create_groups(
        self, key_values: Sequence[ExpressionValue], matrix: Array
    ) -> list[GroupData]:
        """Return the data of each of `terms`, from the values of `group_keys` and of `design`."""
        key_columns = list(map(get_single_column, self.spec.group_keys, key_values))
        levels, codes = encode_group_keys(key_columns)
        intercept_column = np.ones((len(codes), int(self.spec.effects_side.has_intercept)))
        effects_matrix = np.hstack([intercept_column, matrix] * len(self.targets_by_prefix))
        return [
            GroupData(levels, codes, effects_matrix[:, term_slice])
            for term_slice in self._list_term_slices(effects_matrix.shape[1])
        ]

    def _list_term_slices(self, effect_count: int) -> list[slice]:
        """Return the slice of the effects that belongs to each of `terms`."""
        if self.spec.is_correlated:
            return [slice(effect_count)]
        return [slice(index, index + 1) for index in range(effect_count)]


class EncodedRandomTerms(NamedTuple):
    """A regression with the random terms of its formulas, and the flat names that they add."""

    model: Model
    encoders: tuple[RandomTermEncoder, ...]
    groups: list[GroupData]
    parameter_entries: ParameterEntries


def encode_random_terms(
    model: Model,
    parameters: Mapping[str, Parameter],
    specs_by_prefix: Mapping[str, Sequence[RandomTermSpec]],
    component_names: Sequence[str],
    selection: RowSelection,
) -> EncodedRandomTerms:
    """Add the random terms to `model`, and encode their groups.

    Args:
        model: The regression without random terms.
        parameters: The resolved parameters of `model`.
        specs_by_prefix: The random terms of each predictor, keyed by the prefix of its flat names.
        component_names: The names of the components of a vector-valued linear predictor.
        selection: The rows to fit.
    """
    if not any(specs_by_prefix.values()):
        return EncodedRandomTerms(model, encoders=(), groups=[], parameter_entries={})
    encoders = []
    groups = []
    for predictor, (prefix, specs) in zip(model.predictors, specs_by_prefix.items(), strict=True):
        shape = np.shape(parameters[predictor.coef_name].start)[1:]
        components = list_component_prefixes(shape, component_names)
        prefixes = [prefix + component_prefix for component_prefix, _ in components]
        targets = list_predictor_targets(predictor.coef_name, shape)
        targets_by_prefix = dict(zip(prefixes, targets, strict=True))
        for spec in specs:
            design, matrix = fit_design(spec.effects_side, selection, is_penalised=False)
            keys, key_values = zip(
                *(fit_expression(key, selection) for key in spec.group_keys), strict=True
            )
            encoders.append(RandomTermEncoder(spec, design, keys, targets_by_prefix))
            groups += encoders[-1].create_groups(key_values, matrix)
    terms = [term for encoder in encoders for term in encoder.terms]
    sd_names = [name for term in terms for name in term.sd_names]
    if duplicate_names := [name for name in sd_names if sd_names.count(name) > 1]:
        raise ValueError(
            f"two random terms both have {duplicate_names[0]}; write (0 + x | g) for a slope"
        )
    model = build_derived_model(RandomEffectsTransform(tuple(terms)), model)
    return EncodedRandomTerms(
        model, tuple(encoders), groups, _build_entries(get_random_terms(model))
    )


def _build_entries(terms: Sequence[RandomTerm]) -> ParameterEntries:
    """Return the entries of the standard deviations and correlations of `terms`."""
    entries: dict[str, ParameterEntry] = {}
    for term in terms:
        entries |= {name: ParameterEntry(name, (), ()) for name in term.sd_names}
        correlation_count = len(term.correlation_labels)
        # A single correlation is a scalar parameter.
        shape = (correlation_count,) if correlation_count > 1 else ()
        entries |= {
            name: ParameterEntry(term.correlation_name, (index,) if shape else (), shape)
            for index, name in enumerate(term.correlation_labels)
        }
    return entries
