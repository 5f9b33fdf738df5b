"""A model as a tree of constructors from an allow-list, whose leaves may be a user's models."""

__lazy_modules__ = ["jaxml.mixed.terms", "jaxml.mixed.varying"]

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxml.data.columns import Column, Kind
from jaxml.mixed.terms import RandomTerm
from jaxml.mixed.varying import RandomEffectsTransform
from jaxml.models.combinators.censored import CensoringBuilder, censored
from jaxml.models.combinators.delayed_entry import DelayedEntryBuilder, delayed_entry
from jaxml.models.combinators.mixture import mixture
from jaxml.models.combinators.ordinal import CumulativeLinkBuilder, ordinal
from jaxml.models.combinators.regression import RegressionBuilder, regression
from jaxml.models.combinators.truncated import truncated
from jaxml.models.combinators.zeros import ExcessZerosBuilder, hurdle, zero_inflated
from jaxml.models.function_model import FunctionModel
from jaxml.models.model import Model, build_derived_model
from jaxml.naive_bayes import naive_bayes
from jaxml.parameters.constraints import Parameter
from jaxml.parameters.layout import Layout
from jaxml.storage.parameters import decode_parameter, encode_parameter
from jaxml.storage.records import Record, check_known_state, encode_number, get_items, get_value

_FAMILY_NAMES = (
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "exponential",
    "gamma",
    "gaussian",
    "generalized_pareto",
    "gev",
    "laplace",
    "loglogistic",
    "lognormal",
    "multivariate_gaussian",
    "negative_binomial",
    "poisson",
    "student_t",
    "weibull",
)


class ModelMismatchError(ValueError):
    """The `model` argument of `load_fit` is missing, or is not the model that was fitted."""


def encode_model(model: Model) -> Record:
    """Return the tree of `model`. A user's models are numbered in order of first appearance."""
    return _encode_node(model, _list_user_models(model))


def decode_model(record: Record, layout: Layout, supplied: Any, is_formula: bool) -> Model:
    """Rebuild the model of `record`, with the user's models that `supplied` contains."""
    if record["constructor"] == "function":
        return _decode_function(record, layout, supplied)
    _check_effect_counts(record, layout)
    user_names = [node["name"] for node in _iter_nodes(record) if node["constructor"] == "user"]
    if supplied is None and user_names:
        raise ModelMismatchError(
            f"the fit is of the user-defined model {user_names[0]!r}, whose code is not stored; "
            "pass it as model="
        )
    if supplied is None:
        return _decode_node(record, [])
    _check_supplied_model(record, supplied, is_formula)
    return _decode_node(record, _list_user_models(supplied))


def _list_user_models(model: Model) -> list[Model]:
    if model.origin is None:
        return [model]
    leaves = (leaf for base in model.origin.base_models for leaf in _list_user_models(base))
    return list(dict.fromkeys(leaves))


def _get_family(name: str) -> Model:
    if name not in _FAMILY_NAMES:
        raise ValueError(f"{name!r} is not a built-in family")
    return getattr(importlib.import_module(f"jaxml.models.families.{name}"), name)


def _build_ordinal_family(link: Any) -> Model:
    origin: Any = ordinal(link).origin
    return origin.base_models[0]


def _add_random_effects(model: Model, terms: list[Record]) -> Model:
    random_terms = tuple(
        RandomTerm(
            get_value(term, "group", str),
            get_items(term, "effects", str),
            get_items(term, "targets", str),
        )
        for term in terms
    )
    return build_derived_model(RandomEffectsTransform(random_terms), model)


_CONSTRUCTORS: dict[str, Callable[..., Model]] = {
    "family": _get_family,
    "regression": regression,
    "censored": censored,
    "delayed_entry": delayed_entry,
    "truncated": lambda model, low, high: truncated(model, float(low), float(high)),
    "mixture": mixture,
    "zero_inflated": zero_inflated,
    "hurdle": hurdle,
    "ordinal_family": _build_ordinal_family,
    "naive_bayes": naive_bayes,
    "random_effects": _add_random_effects,
}


def _encode_node(model: Model, user_models: Sequence[Model]) -> Record:
    if isinstance(model, FunctionModel):
        return _encode_function(model)
    if model.origin is None:
        if model.is_marginal:
            raise ValueError("a modified copy of a model with random effects has no record")
        return {
            "constructor": "user",
            "index": user_models.index(model),
            "name": model.name,
            "parameters": _encode_declarations(model),
            "columns": [column.kind.name.lower() for column in model.columns],
            "response": model.response,
        }
    constructor, arguments = _describe_constructor(model, model.origin.builder)
    return {
        "constructor": constructor,
        "arguments": arguments,
        "models": [_encode_node(base, user_models) for base in model.origin.base_models],
    }


def _decode_node(record: Record, user_models: Sequence[Model]) -> Model:
    constructor = get_value(record, "constructor", str)
    if constructor == "user":
        if record["index"] >= len(user_models):
            raise ModelMismatchError(
                f"model= lacks the user-defined model {record['name']!r}; pass the whole model"
            )
        return user_models[record["index"]]
    if constructor not in _CONSTRUCTORS:
        raise ValueError(f"{constructor!r} is not a model constructor of this format")
    base_models = [_decode_node(base, user_models) for base in record["models"]]
    return _CONSTRUCTORS[constructor](*base_models, **record["arguments"])


def _describe_constructor(model: Model, builder: Any) -> tuple[str, Record]:
    """Return the key in `_CONSTRUCTORS` and the keyword arguments that rebuild `model`."""
    if builder is None:
        for name in _FAMILY_NAMES:
            if model is _get_family(name):
                return "family", {"name": name}
    elif isinstance(builder, RegressionBuilder):
        check_known_state(builder, [RegressionBuilder], "on link intercept offset")
        arguments = {"on": builder.on, "link": builder.link}
        return "regression", arguments | {"intercept": builder.intercept, "offset": builder.offset}
    elif isinstance(builder, CensoringBuilder):
        check_known_state(builder, [CensoringBuilder], "side")
        return "censored", {"side": builder.side}
    elif isinstance(builder, DelayedEntryBuilder):
        check_known_state(builder, [DelayedEntryBuilder], "")
        return "delayed_entry", {}
    elif isinstance(builder, ExcessZerosBuilder):
        check_known_state(builder, [ExcessZerosBuilder], "is_hurdle")
        return "hurdle" if builder.is_hurdle else "zero_inflated", {}
    elif isinstance(builder, CumulativeLinkBuilder):
        check_known_state(builder, [CumulativeLinkBuilder], "link")
        return "ordinal_family", {"link": builder.link}
    elif hasattr(builder, "function"):
        match builder.function.__name__, builder.positional_arguments, builder.keyword_arguments:
            case "_build_truncated", (low, high), ():
                return "truncated", {"low": encode_number(low), "high": encode_number(high)}
            case "_build_mixture", (), ():
                return "mixture", {}
            case "_build_naive_bayes", (alpha,), ():
                return "naive_bayes", {"alpha": float(alpha)}
    elif isinstance(builder, RandomEffectsTransform):
        check_known_state(builder, [RandomEffectsTransform], "terms")
        terms = [
            {"group": group_name, "effects": list(effect_labels), "targets": list(targets)}
            for group_name, effect_labels, targets in builder.terms
        ]
        return "random_effects", {"terms": terms}
    raise ValueError(f"the format has no constructor for the model {model.name}")


def _encode_declarations(model: Model) -> list[Record]:
    return [
        encode_parameter(name, parameter.constraint, np.shape(parameter.start))
        for name, parameter in model.params.items()
    ]


def _iter_nodes(record: Record) -> Iterator[Record]:
    yield record
    for base in record.get("models", ()):
        yield from _iter_nodes(base)


def _check_effect_counts(record: Record, layout: Layout) -> None:
    """Check the random terms' sizes, since a term's covariance is quadratic in its effects."""
    for node in _iter_nodes(record):
        if node["constructor"] == "random_effects":
            counts = [len(term["effects"]) for term in node["arguments"]["terms"]]
            if sum(count * (count + 1) // 2 for count in counts) > layout.size:
                raise ValueError(
                    f"random terms of {counts} effects do not fit the size {layout.size} of the "
                    "stored position"
                )


def _check_supplied_model(record: Record, supplied: Any, is_formula: bool) -> None:
    """Raise unless `supplied` is the stored model, or a part of it with the user's models."""
    if not isinstance(supplied, Model):
        raise ModelMismatchError(f"model must be a jaxml.Model, not {supplied!r}")

    def normalise_node(node: Record) -> Record:
        if node["constructor"] == "user":
            return node | {"name": None}
        # `fit_formula` removes the regressions of its argument, and applies its own.
        if is_formula and node["constructor"] == "regression":
            return normalise_node(node["models"][0])
        return node | {"models": list(map(normalise_node, node.get("models", ())))}

    actual = normalise_node(encode_model(supplied))
    if actual not in _iter_nodes(normalise_node(record)):
        raise ModelMismatchError(
            f"model= is {_format_node(actual)}, but the fit is of {_format_node(record)}"
        )


def _format_node(record: Record) -> str:
    if record["constructor"] == "user":
        columns = ", ".join(record["columns"])
        return f"Model({_format_declarations(record)}; columns {columns})"
    if record["constructor"] == "family":
        return record["arguments"]["name"]
    keywords = (f"{name}={value!r}" for name, value in record.get("arguments", {}).items())
    return (
        f"{record['constructor']}({', '.join([*map(_format_node, record['models']), *keywords])})"
    )


def _format_declarations(record: Record) -> str:
    return ", ".join(
        f"{parameter['name']}: {parameter['constraint']} of shape {tuple(parameter['shape'])}"
        + (f" from {parameter['low']} to {parameter['high']}" if "low" in parameter else "")
        for parameter in record["parameters"]
    )


def _encode_function(model: Model) -> Record:
    """Encode a log-likelihood function. No result without the rows calls it, so none needs it."""
    names = {name: name for name in model.params}
    tree = None if model.structure.constants else _encode_tree(model.structure.build_tree(names))
    return {
        "constructor": "function",
        "name": model.name,
        "parameters": _encode_declarations(model),
        "columns": [column.name for column in model.columns],
        "tree": tree,
    }


def _decode_function(record: Record, layout: Layout, supplied: Any) -> Model:
    if isinstance(supplied, Model):
        actual = {"parameters": _encode_declarations(supplied)}
        if actual["parameters"] != record["parameters"]:
            raise ModelMismatchError(
                f"model= has the parameters {_format_declarations(actual)}, but the fit has "
                f"{_format_declarations(record)}"
            )
        params = supplied.structure.build_tree(supplied.params)
    elif supplied is not None and not callable(supplied):
        raise ModelMismatchError(f"model must be a jaxml.Model or a function, not {supplied!r}")
    elif record["tree"] is None:
        raise ModelMismatchError(
            "the parameters were declared in a class that is not stored; pass "
            "model=jaxml.Model(function, init)"
        )
    else:
        params = _decode_tree(record["tree"], _decode_declarations(record, layout))
    columns = tuple(Column(name, Kind.ANY) for name in get_items(record, "columns", str))
    name = get_value(record, "name", str)
    return FunctionModel(_raise_missing_function, params, name=name, columns=columns)


def _decode_declarations(record: Record, layout: Layout) -> dict[str, Parameter]:
    # The shapes come from `layout`, whose size has been checked against the file.
    declarations = {}
    for parameter, slot in zip(record["parameters"], layout.slots.values(), strict=True):
        name, constraint, shape = decode_parameter(parameter | {"shape": list(slot.shape)})
        declarations[name] = Parameter(np.zeros(shape), constraint)
    return declarations


def _encode_tree(tree: Any) -> Any:
    """Encode dicts, lists and tuples of names. Return None if `tree` has any other node."""
    if isinstance(tree, str):
        return tree
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        record = {"type": "dict", "keys": list(tree)}
        children = list(map(_encode_tree, tree.values()))
    elif type(tree) in (list, tuple):
        record = {"type": type(tree).__name__}
        children = list(map(_encode_tree, tree))
    else:
        return None
    return None if None in children else record | {"children": children}


def _decode_tree(stored: Any, declarations: dict[str, Parameter]) -> Any:
    if isinstance(stored, str):
        return declarations[stored]
    children = [_decode_tree(child, declarations) for child in stored["children"]]
    if stored["type"] == "dict":
        return dict(zip(stored["keys"], children, strict=True))
    return {"list": list, "tuple": tuple}[stored["type"]](children)


def _raise_missing_function(params: Any, *data: Any) -> NoReturn:
    raise ValueError("a stored fit leaves out its log-likelihood function; call the original")
