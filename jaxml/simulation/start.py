"""The initial values from which `compare` and `compare_optimizers` run an optimiser."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.estimation.labelled_options import align_options
from jaxml.estimation.options import FitOptions
from jaxml.estimation.validation import ModelOrFunction, validate_data
from jaxml.models.model import Model
from jaxml.parameters.constraints import Parameter
from jaxml.parameters.initial_values import build_layout_and_position
from jaxml.runtime.arrays import Array

_UNCONSTRAINED_OFFSET = 0.5


class Start(NamedTuple):
    """A value for every parameter, so that no solver replaces it with one from the data.

    Attributes:
        params: The values, with the structure of `Fit.params`.
        init: The same as an argument of `fit`, with any constraints that the user's `init` had.
    """

    params: Any
    init: Any


def choose_start(
    model: ModelOrFunction, data: Sequence[Any], init: Any, closed_form: Any = None
) -> Start:
    """Return `init` or the declared initial values, moving any that are at `closed_form`."""
    validated_data = validate_data(model, data, init)
    structure = validated_data.model.structure
    declarations = validated_data.model.resolve_parameters(
        validated_data.row_shapes, validated_data.class_count
    )
    overrides = {}
    if isinstance(model, Model):
        aligned_init = align_options(FitOptions(init=init), validated_data)["init"]
        overrides = structure.flatten_tree(aligned_init)
        # This raises the errors of `fit` for an unknown name, or an invalid shape or value.
        build_layout_and_position(declarations, overrides, {}, 1)
    estimates = structure.flatten_tree(closed_form)
    parameters = {
        name: _move_from_estimate(
            _apply_override(declaration, overrides.get(name)), estimates.get(name)
        )
        for name, declaration in declarations.items()
    }
    params = structure.build_tree({name: value.start for name, value in parameters.items()})
    return Start(params, structure.build_tree(parameters) if isinstance(model, Model) else init)


def _apply_override(declaration: Parameter, override: Any) -> Parameter:
    """Return `declaration` with the entries of `override` that are not None, and its constraint."""
    value, constraint = (
        override if isinstance(override, Parameter) else (override, declaration.constraint)
    )
    entries = np.asarray(value, float)
    declared_entries = np.asarray(declaration.start, float)
    return Parameter(np.where(np.isnan(entries), declared_entries, entries)[()], constraint)


def _move_from_estimate(parameter: Parameter, estimate: Array | None) -> Parameter:
    """A start at the closed-form estimate would leave the optimiser nothing to do."""
    value, constraint = parameter
    if estimate is None or not np.allclose(value, estimate, rtol=1e-3, atol=1e-9):
        return parameter
    unconstrained = np.asarray(constraint.to_unconstrained(value)) + _UNCONSTRAINED_OFFSET
    return Parameter(np.asarray(constraint.to_constrained(unconstrained))[()], constraint)
