"""A Sphinx extension that links inline code, such as `Fit.confint`, to its reference entry.

It applies to the reference and its index. In the manual, `fit` is as often a variable.
"""

import re
from collections.abc import Iterator

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

INDEX_DOCUMENT = "docs/api"
NAME_OR_CALL_PATTERN = re.compile(r"([\w.]+)(?:\([^()]*\))?")
# The names in these sections of the index are members of a class, or parameters if it is None.
INDEX_SECTION_CLASSES = {"fit": "jaxml.Fit", "options": None}


def iterate_ancestors(node: nodes.Node) -> Iterator[nodes.Element]:
    while (node := node.parent) is not None:
        yield node


def is_in_returns_field(literal: nodes.literal) -> bool:
    return any(
        isinstance(node, nodes.field) and node[0].astext() == "Returns"
        for node in iterate_ancestors(literal)
    )


def list_index_candidates(literal: nodes.literal, name: str) -> list[str]:
    """Return the qualified names that `name` may refer to in the index, by priority."""
    section = next(node for node in iterate_ancestors(literal) if isinstance(node, nodes.section))
    scope = INDEX_SECTION_CLASSES.get(section["ids"][0], "jaxml")
    return [f"{scope}.{name}", f"jaxml.{name}", name] if scope else []


def list_reference_candidates(literal: nodes.literal, name: str) -> list[str]:
    """Return the qualified names that `name` may refer to in a docstring, by priority."""
    candidates = []
    for ancestor in iterate_ancestors(literal):
        if not isinstance(ancestor, addnodes.desc):
            continue
        signature = ancestor[0]
        qualified_name = f"{signature['module']}.{signature['fullname']}"
        parameter_names = {
            next(parameter.findall(addnodes.desc_sig_name), parameter).astext()
            for parameter in signature.findall(addnodes.desc_parameter)
        }
        if name in parameter_names or name == signature["fullname"]:
            return []
        if is_in_returns_field(literal):
            return_type = signature.astext().split()[-1]
            if return_type.endswith("DataFrame"):  # The names are those of its columns.
                break
            candidates.append(f"jaxml.{return_type}.{name}")
        candidates.append(f"{qualified_name}.{name}")
        candidates.append(f"{signature['module']}.{name}")
    return [*candidates, f"jaxml.{name}", name]


def link_names(app: Sphinx, doctree: nodes.document, document_name: str) -> None:
    """Wrap each literal that names a documented object in a link to that object."""
    if document_name == INDEX_DOCUMENT:
        list_candidates = list_index_candidates
    elif document_name.startswith("docs/reference/"):
        list_candidates = list_reference_candidates
    else:
        return
    objects = app.env.domains.python_domain.objects
    for literal in list(doctree.findall(nodes.literal)):
        match = NAME_OR_CALL_PATTERN.fullmatch(literal.astext())
        if not match or isinstance(literal.parent, nodes.reference | nodes.title):
            continue
        if names := [name for name in list_candidates(literal, match[1]) if name in objects]:
            target = objects[names[0]]
            link = make_refnode(app.builder, document_name, target.docname, target.node_id, [])
            link["reftitle"] = names[0]
            literal.replace_self(link)
            link += literal


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", link_names)
