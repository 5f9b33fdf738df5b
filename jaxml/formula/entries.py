"""The mapping from flat names, such as `arm[T.b]`, to elements of the regression's parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxml.data import checks
from jaxml.data.containers import is_container
from jaxml.estimation.options import FitOptions
from jaxml.formula.frames import quote_column_name
from jaxml.formula.member_columns import MemberColumns
from jaxml.models.model import Model
from jaxml.parameters.constraints import Parameter
from jaxml.parameters.linked_values import ParameterValues
from jaxml.runtime.arrays import Shape


class ParameterEntry(NamedTuple):
    """The element `params[parameter_name][element_index]` of a parameter of `parameter_shape`."""

    parameter_name: str
    element_index: tuple[int, ...]
    parameter_shape: Shape


ParameterEntries = Mapping[str, ParameterEntry]


def build_parameter_entries(
    model: Model,
    parameters: Mapping[str, Parameter],
    column_names_by_prefix: Mapping[str, Sequence[str]],
    component_names: Sequence[str],
) -> ParameterEntries:
    """Return the entry of each flat name.

    Args:
        model: The regression.
        parameters: The resolved parameters of `model`.
        column_names_by_prefix: The design column names of each predictor, keyed by the prefix of
            its flat names, such as "" or "sigma:".
        component_names: The names of the components of a vector-valued linear predictor.

    Raises:
        ValueError: If a design column has the name of another parameter.
    """
    # For each coefficient or intercept parameter: (prefix, column name, index along axis 0).
    columns_by_parameter: dict[str | None, list[tuple[str, str, tuple[int, ...]]]] = {}
    for predictor, (prefix, column_names) in zip(
        model.predictors, column_names_by_prefix.items(), strict=True
    ):
        columns_by_parameter[predictor.intercept_name] = [(prefix, "Intercept", ())]
        columns_by_parameter[predictor.coef_name] = [
            (prefix, name, (index,)) for index, name in enumerate(column_names)
        ]
    entries: dict[str, ParameterEntry] = {}
    for parameter_name, parameter in parameters.items():
        shape = np.shape(parameter.start)
        is_linear = parameter_name in columns_by_parameter
        columns = columns_by_parameter.get(parameter_name, [("", parameter_name, ())])
        for prefix, column_name, column_index in columns:
            component_shape = shape[len(column_index) :] if is_linear else ()
            components = list_component_prefixes(component_shape, component_names)
            for component_prefix, component_index in components:
                if (name := prefix + component_prefix + column_name) in entries:
                    raise ValueError(
                        f"the formula's column {name!r} has the name of a parameter; "
                        f"write I({quote_column_name(name.split(':')[0])}), or rename it"
                    )
                element_index = (*column_index, *component_index)
                entries[name] = ParameterEntry(parameter_name, element_index, shape)
    return entries


def convert_to_array_options(
    options: FitOptions, entries: ParameterEntries, responses: MemberColumns | None = None
) -> FitOptions:
    """Convert `options` from flat names to the parameter names that the array API takes.

    With `responses`, a coefficient in `init` or `fixed` may have a value for each member.
    """
    result = options.copy()
    init = _convert_to_dict("init", options.get("init"))
    result["init"] = _group_by_parameter("init", init, entries, responses)
    fixed = _convert_to_dict("fixed", options.get("fixed"))
    result["fixed"] = _group_by_parameter("fixed", fixed, entries, responses)
    entry_items = tuple(entries.items())
    for name in ("penalty", "prior"):
        if callable(function := options.get(name)):
            result[name] = _FlatNameAdapter(function, entry_items)
    if isinstance(starts := options.get("starts"), Mapping):
        result["starts"] = _convert_starts(starts, entries)
    if callable(callback := options.get("callback")):
        result["callback"] = lambda step, loglik, params: _FlatNameAdapter(
            functools.partial(callback, step, loglik), entry_items
        )(params)
    return result


@dataclasses.dataclass(frozen=True)
class _FlatNameAdapter:
    """A hashable wrapper that calls `function` with the parameters keyed by flat name."""

    function: Callable[..., Any]
    parameter_entries: tuple[tuple[str, ParameterEntry], ...]

    def __call__(self, params: ParameterValues, *arguments: Any) -> Any:
        flat_params = {
            name: params[entry.parameter_name][entry.element_index]
            for name, entry in self.parameter_entries
        }
        return self.function(flat_params, *arguments)

    def __str__(self) -> str:
        return getattr(self.function, "__name__", str(self.function))


def list_component_prefixes(
    shape: Shape, component_names: Sequence[str]
) -> list[tuple[str, tuple[int, ...]]]:
    """Return the name prefix and the index of each component of a predictor of `shape`.

    The components are numbered if `component_names` has another length than `shape[0]`.
    """
    if not shape:
        return [("", ())]
    labels = component_names if len(component_names) == shape[0] else range(shape[0])
    return [(f"{label}:", (index,)) for index, label in enumerate(labels)]


def _convert_to_dict(argument_name: str, values: Any) -> dict[str, Any]:
    """Convert a mapping, or a Series indexed by name, which other libraries use for estimates."""
    if values is not None and not hasattr(values, "items"):
        raise ValueError(f"{argument_name} must be a dict by name, not {type(values).__name__}")
    return {} if values is None else dict(values.items())


def _group_by_parameter(
    argument_name: str,
    values: ParameterValues,
    entries: ParameterEntries,
    responses: MemberColumns | None,
) -> ParameterValues:
    """Convert `values` by flat name to values by parameter. Omitted elements are None."""
    checks.check_parameter_names(argument_name, values, entries)
    result = {}
    for name, value in values.items():
        parameter_name, element_index, shape = entries[name]
        if not element_index:
            result[parameter_name] = value
            continue
        if isinstance(value, Parameter) or (np.ndim(value) and responses is None):
            raise ValueError(
                f"{argument_name} must give the coefficient {name} as one plain number"
            )
        elements = result.setdefault(parameter_name, np.full(shape, None))
        if responses is not None and np.ndim(value):
            value = responses.align_member_values(f"{argument_name}[{name!r}]", value)
            elements = np.broadcast_to(elements, (len(value), *shape)).copy()
            result[parameter_name] = elements
        if elements.shape == shape:
            elements[element_index] = value
        else:
            elements[:, *element_index] = value
    return result


def _convert_starts(starts: ParameterValues, entries: ParameterEntries) -> ParameterValues:
    """Convert `starts` to arrays of shape ([members,] starts, *parameter_shape).

    Omitted elements are NaN.
    """
    checks.check_parameter_names("starts", starts, entries)
    result: dict[str, Any] = {}
    for name, values in starts.items():
        parameter_name, element_index, shape = entries[name]
        has_member_axis = np.ndim(values) == len(shape) - len(element_index) + 2
        if has_member_axis and is_container(values):
            raise ValueError(f"starts must give {name} an array in the order of the sorted groups")
        full_shape = (*np.atleast_1d(values).shape[: 1 + has_member_axis], *shape)
        parameter_starts = result.get(parameter_name, np.full(full_shape, np.nan))
        if has_member_axis:
            parameter_starts = parameter_starts + np.zeros(full_shape)
        trailing_slices = (slice(None),) * (len(shape) - len(element_index))
        parameter_starts[..., *element_index, *trailing_slices] = values
        result[parameter_name] = parameter_starts
    return result
