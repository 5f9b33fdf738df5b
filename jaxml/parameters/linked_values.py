"""The `params` that a density receives: constrained values, with their unconstrained values.

`log(sigmoid(40))` rounds to 0, whereas `log_sigmoid(40)` is accurate. A density therefore calls
`log(params, "p")` instead of taking the logarithm of `params["p"]`. Plain dicts are accepted too.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxml.parameters.constraints import Constraint
from jaxml.runtime.arrays import Array

type ParameterValues = Mapping[str, Any]
"""Parameter values by flat name."""


@jax.tree_util.register_pytree_node_class
class LinkedParams(dict[str, Any]):
    """A dict of constrained values by name.

    Attributes:
        link_values: The constraint and the unconstrained value of some of the parameters, by name.
    """

    def __init__(
        self, values: Mapping[str, Any], link_values: Mapping[str, tuple[Constraint, Array]]
    ) -> None:
        super().__init__(values)
        self.link_values = dict(link_values)

    def tree_flatten(self) -> tuple[Any, Any]:
        unconstrained = [value for _, value in self.link_values.values()]
        links = tuple((name, constraint) for name, (constraint, _) in self.link_values.items())
        return (list(self.values()), unconstrained), (tuple(self), links)

    @classmethod
    def tree_unflatten(cls, aux_data: Any, children: Any) -> "LinkedParams":
        names, links = aux_data
        values, unconstrained = children
        link_values = {
            name: (link, value) for (name, link), value in zip(links, unconstrained, strict=True)
        }
        return cls(dict(zip(names, values, strict=True)), link_values)


def _get_link_values(params: Mapping[str, Any]) -> dict[str, tuple[Constraint, Array]]:
    return getattr(params, "link_values", {})


def replace_unconstrained_value(
    params: Mapping[str, Any], name: str, link: Constraint, unconstrained: Array
) -> LinkedParams:
    """Return a copy of `params` with parameter `name` set from its unconstrained value."""
    return LinkedParams(
        {**params, name: link.to_constrained(unconstrained)},
        {**_get_link_values(params), name: (link, unconstrained)},
    )


def replace_constrained_values(
    params: Mapping[str, Any], values: Mapping[str, Any]
) -> LinkedParams:
    """Return a copy of `params` updated with constrained `values`, which have no link value."""
    link_values = {
        name: link_value
        for name, link_value in _get_link_values(params).items()
        if name not in values
    }
    return LinkedParams({**params, **values}, link_values)


def rename_params(params: Mapping[str, Any], new_names: Mapping[str, str]) -> LinkedParams:
    """Return only the parameters that are keys of `new_names`, each under its new name."""
    link_values = _get_link_values(params)
    return LinkedParams(
        {
            new_name: params[old_name]
            for old_name, new_name in new_names.items()
            if old_name in params
        },
        {
            new_name: link_values[old_name]
            for old_name, new_name in new_names.items()
            if old_name in link_values
        },
    )


def get_link_value(params: Mapping[str, Any], name: str) -> tuple[Constraint, Array]:
    """Return a constraint and the unconstrained value that it maps to `params[name]`."""
    return _get_link_values(params).get(name) or (Constraint(), params[name])


def log(params: Mapping[str, Any], name: str) -> Array:
    """Return log x for x = `params[name]`, computed from its unconstrained value.

    Args:
        params: The parameters that a model's function received.
        name: The name of a positive parameter.

    Returns:
        An array with the shape of that parameter.
    """
    link, unconstrained = get_link_value(params, name)
    return link.compute_log(jnp.asarray(unconstrained))


def log_pair(params: Mapping[str, Any], name: str) -> tuple[Array, Array]:
    """Return log x and log(1 - x) for x = `params[name]`, computed from its unconstrained value.

    Args:
        params: The parameters that a model's function received.
        name: The name of a parameter between 0 and 1.

    Returns:
        Two arrays with the shape of that parameter.
    """
    link, unconstrained = get_link_value(params, name)
    return link.compute_log_pair(jnp.asarray(unconstrained))
