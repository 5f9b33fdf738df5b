"""A Sphinx extension that adapts autodoc to jaxml, and warns about faults in public docstrings.

A fault is a missing docstring, an `Args` section that differs from the signature, a missing
`Returns` section, or a public name that has no entry.
"""

import enum
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from typing import Any, Literal, TypeAliasType, get_origin

import annotationlib
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

import jaxml
from jaxml.estimation.options import FitOptions

logger = logging.getLogger(__name__)

# Members without a leading underscore that only other jaxml modules call.
INTERNAL_MEMBERS = {
    "compute_row_logliks",
    "convert_data",
    "covariate_indices",
    "get_covariate_call_options",
    "get_covariate_column_names",
    "get_fingerprint_parts",
    "get_prediction_function",
    "has_cut_points",
    "has_independent_rows",
    "initial_origin",
    "is_builtin",
    "is_marginal",
    "is_response_qualifier",
    "require_function",
    "resolve_parameters",
    "validate_covariates",
    "validate_data",
    "validate_params",
}
# Classes that functions return and users do not construct. They are shown without a signature.
RESULT_CLASSES = {
    "Bootstrap",
    "ChiSquared",
    "Comparison",
    "Derived",
    "Fit",
    "Kind",
    "MixedFit",
    "NaiveBayes",
    "OptimizerComparison",
    "Parameter",
    "PathFit",
    "Penalty",
    "Simulation",
    "SolveResult",
    "Status",
    "Study",
    "Trace",
}
# Aliases that say more than their definitions. docs/api.md explains them.
UNEXPANDED_ALIASES = {"Array", "Axes", "Axes3D", "FloatArray", "IntArray"}
PUBLIC_TYPE_NAMES = {
    "ElasticNet": "Penalty",
    "Firth": "Penalty",
    "WhitenedOptimiser": "optax.GradientTransformation",
    "intervals.Bootstrap": "Bootstrap",
}


class SourceText(str):
    """Text that `inspect.Signature` prints without quotes."""

    __repr__ = str.__str__


def list_loaded_modules() -> list[Any]:
    return [module for name, module in list(sys.modules.items()) if name.startswith("jaxml.")]


def find_alias(name: str, namespace: dict[str, Any]) -> Any:
    """Return the value of the dotted `name` in `namespace`, or None if it is undefined."""
    first_name, *attribute_names = name.split(".")
    if first_name not in namespace:
        return None
    # Evaluation, unlike indexing, resolves a lazy import.
    value = eval(first_name, namespace)
    return functools.reduce(lambda parent, key: getattr(parent, key, None), attribute_names, value)


def expand_aliases(annotation: str, namespace: dict[str, Any]) -> str:
    """Replace the internal type aliases in `annotation`, which a reader could not look up."""

    def expand_name(match: re.Match[str]) -> str:
        name = match[0]
        if name in UNEXPANDED_ALIASES or name in PUBLIC_TYPE_NAMES:
            return PUBLIC_TYPE_NAMES.get(name, name)
        value = find_alias(name, namespace)
        if isinstance(value, TypeAliasType) and value.__module__.startswith("jaxml."):
            definition = annotationlib.call_evaluate_function(
                value.evaluate_value, annotationlib.Format.STRING
            )
            return expand_aliases(definition, vars(sys.modules[value.__module__]))
        if get_origin(value) in (Literal, dict):
            return repr(value).replace("typing.", "")
        return name

    return re.sub(r"(?<![\w.'\"])[A-Za-z_][\w.]*", expand_name, annotation)


def format_default(default: Any) -> str:
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    if inspect.isfunction(default):
        return default.__name__
    return "..." if repr(default) == "<factory>" else repr(default)


def get_public_signature(obj: Any) -> inspect.Signature:
    """Return the signature of `obj`, with text annotations and without internal parameters."""
    signature = inspect.signature(obj, annotation_format=annotationlib.Format.STRING)
    return signature.replace(
        parameters=[
            parameter
            for name, parameter in signature.parameters.items()
            if name not in ("self", "cls") and name not in INTERNAL_MEMBERS
        ]
    )


def format_signature(
    app: Sphinx, kind: str, name: str, obj: Any, *_: Any
) -> tuple[str, str | None] | None:
    """Return the parameters and return type as the source has them, with aliases expanded."""
    if kind == "class" and obj.__name__ in RESULT_CLASSES:
        return "", None
    if kind not in ("class", "function", "method"):
        return None
    namespace = vars(sys.modules[inspect.unwrap(obj).__module__])

    def format_annotation(annotation: Any) -> Any:
        if annotation is inspect.Signature.empty:
            return annotation
        if not isinstance(annotation, str):
            annotation = re.sub(r"\b(?:\w+\.)+", "", annotationlib.type_repr(annotation))
        return SourceText(expand_aliases(annotation, namespace))

    signature = get_public_signature(obj)
    parameters = [
        parameter.replace(
            annotation=format_annotation(parameter.annotation),
            default=parameter.default
            if parameter.default is parameter.empty
            else SourceText(format_default(parameter.default)),
        )
        for parameter in signature.parameters.values()
    ]
    return_type = None if kind == "class" else format_annotation(signature.return_annotation)
    return str(inspect.Signature(parameters)), return_type


def iterate_members(cls: type) -> Iterator[tuple[str, type]]:
    """Yield each public member of `cls` that jaxml defines, with the class that defines it."""
    seen_names = set(INTERNAL_MEMBERS)
    for base in cls.__mro__:
        if not base.__module__.startswith("jaxml."):
            continue
        field_names = inspect.get_annotations(base, format=annotationlib.Format.STRING)
        for name in (*vars(base), *field_names):
            # scikit-learn adds methods such as `set_fit_request` to each subclass.
            if name not in seen_names and not re.fullmatch(r"_.*|set_\w+_request", name):
                seen_names.add(name)
                yield name, base


def should_skip_member(app: Sphinx, kind: str, name: str, obj: Any, *_: Any) -> bool | None:
    """Skip internal members, other libraries' methods, and fields, which `Attributes` describes."""
    if kind == "module":
        return None
    if name in INTERNAL_MEMBERS or name.startswith("_"):
        return True
    if isinstance(obj, property | functools.cached_property):
        return None
    if not (inspect.isfunction(obj) or inspect.ismethod(obj) or isinstance(obj, classmethod)):
        return True
    return None if obj.__module__.startswith("jaxml.") else True


def read_model_docstring(app: Sphinx, kind: str, name: str, obj: Any, _: Any, lines: list) -> None:
    """Use the string after a built-in model's assignment, instead of the docstring of `Model`."""
    if not isinstance(obj, jaxml.Model):
        return
    lines.clear()
    for module in list_loaded_modules():
        if module.__name__.startswith("jaxml.models."):
            docstrings = ModuleAnalyzer.for_module(module.__name__).find_attr_docs()
            lines += docstrings.get(("", name.removeprefix("jaxml.")), [])


def remove_private_attributes(
    app: Sphinx, kind: str, name: str, obj: Any, _: Any, lines: list[str]
) -> None:
    """Remove the entries of an `Attributes` section whose names start with an underscore."""
    if kind == "class":
        pattern = r"^    _\w+:.*\n(?:        .*\n)*"
        lines[:] = re.sub(pattern, "", "\n".join(lines) + "\n", flags=re.MULTILINE).splitlines()


def list_inherited_members(
    app: Sphinx, kind: str, name: str, obj: Any, _: Any, lines: list[str]
) -> None:
    """Link to the members that a class inherits from another documented class."""
    if kind != "class" or (base := find_documented_base(obj)) is None:
        return
    base_name = get_public_name(base)
    links = sorted(
        f":py:obj:`~{base_name}.{member_name}`"
        for member_name, owner in iterate_members(obj)
        if owner is not obj
    )
    lines += ["", f"**Inherited from** :py:class:`~{base_name}`: {', '.join(links)}.", ""]


def get_public_name(cls: type) -> str | None:
    """Return the name under which `cls` is exported, or None if it is not."""
    if cls.__name__ in jaxml.__all__:
        return f"jaxml.{cls.__name__}"
    if cls.__name__ in getattr(sys.modules[cls.__module__], "__all__", ()):
        return f"{cls.__module__}.{cls.__name__}"
    return None


def find_documented_base(cls: type) -> type | None:
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("jaxml.")]
    return next((base for base in bases if get_public_name(base)), None)


def check_docstring(app: Sphinx, kind: str, name: str, obj: Any, _: Any, lines: list[str]) -> None:
    """Warn about faults in a docstring that Napoleon has converted to reStructuredText."""
    text = "\n".join(lines)
    if not text.strip():
        logger.warning("%s has no docstring", name)
        return
    if re.search(r"^:r?type:", text, re.MULTILINE):
        logger.warning("%s: Napoleon reads the text before a first line's colon as a type", name)
    documented_names = re.findall(r"^:param [\\*]*(\w+):", text, re.MULTILINE)
    if kind not in ("function", "method") and not documented_names:
        return
    signature = get_public_signature(obj)
    if documented_names != list(signature.parameters):
        logger.warning(
            "%s: Args has %s, but the signature has %s",
            name,
            documented_names,
            list(signature.parameters),
        )
    has_result = kind != "class" and signature.return_annotation != "None"
    if has_result and ":returns:" not in text and not text.startswith("Return "):
        logger.warning("%s has no Returns section", name)


def check_coverage(app: Sphinx, env: BuildEnvironment) -> None:
    """Warn about each public name of a documented module or class that has no entry."""
    objects = env.domains.python_domain.objects
    for module_name in ("jaxml", *env.domains.python_domain.modules):
        for name in sys.modules[module_name].__all__:
            if f"{module_name}.{name}" not in objects:
                logger.warning("%s.%s is not in the reference", module_name, name)
    for name, entry in objects.items():
        if entry.objtype != "class" or entry.aliased:
            continue
        module_name, class_name = name.rsplit(".", 1)
        cls = pkgutil.resolve_name(f"{module_name}:{class_name}")
        base = find_documented_base(cls)
        for member_name, owner in iterate_members(cls):
            is_inherited = base is not None and owner is not cls
            if not is_inherited and f"{name}.{member_name}" not in objects:
                logger.warning("%s.%s is not in the reference", name, member_name)


def sort_members(app: Sphinx, domain: str, kind: str, content: addnodes.desc_content) -> None:
    """Move the methods of a class after its attributes and properties."""
    content.children.sort(
        key=lambda node: isinstance(node, addnodes.desc) and node["objtype"] == "method"
    )


class FitOptionsTable(SphinxDirective):
    """Tabulate the keys of `FitOptions`, with their types and defaults in `jaxml.fit`."""

    def run(self) -> list[nodes.Node]:
        parameters = get_public_signature(jaxml.fit).parameters
        namespace = inspect.unwrap(jaxml.fit).__globals__
        lines = [".. list-table::", "   :header-rows: 1", ""]
        lines += ["   * - Option", "     - Default", "     - Type"]
        for name in inspect.get_annotations(FitOptions):
            lines += [
                f"   * - `{name}`",
                f"     - `{format_default(parameters[name].default)}`",
                f"     - `{expand_aliases(parameters[name].annotation, namespace)}`",
            ]
        return self.parse_text_to_nodes("\n".join(lines))


def setup(app: Sphinx) -> None:
    app.add_directive("fit-options", FitOptionsTable)
    app.connect("autodoc-process-signature", format_signature)
    app.connect("autodoc-skip-member", should_skip_member)
    # Napoleon has the default priority, 500.
    app.connect("autodoc-process-docstring", read_model_docstring, priority=550)
    app.connect("autodoc-process-docstring", remove_private_attributes, priority=400)
    app.connect("autodoc-process-docstring", list_inherited_members, priority=400)
    app.connect("autodoc-process-docstring", check_docstring, priority=600)
    app.connect("object-description-transform", sort_members)
    app.connect("env-check-consistency", check_coverage)
