"""A Sphinx extension that adds the sidebar, so that no Markdown page needs a `toctree` directive.

A page that is missing from `SECTIONS` fails the build.
"""

import shutil

from sphinx.application import Sphinx

SECTIONS = {
    "Introduction": ["self", "docs/tutorial", "docs/concepts"],
    "Manual": [
        "docs/analyses",
        "docs/writing-a-model",
        "docs/models",
        "docs/data-frames",
        "docs/inference",
        "docs/verdict",
        "docs/batches",
        "docs/simulation",
        "docs/optimisers",
        "docs/random-effects",
        "docs/storage",
        "docs/plots",
        "docs/recipes",
        "docs/classification",
        "docs/metrics-and-text",
        "docs/probability",
        "docs/from-r-and-statsmodels",
    ],
    "Reference": [
        "docs/api",
        "docs/reference/fitting",
        "docs/reference/results",
        "docs/reference/tests",
        "docs/reference/families",
        "docs/reference/combinators",
        "docs/reference/model",
        "docs/reference/simulation",
        "docs/reference/plot",
        "docs/reference/metrics",
        "docs/reference/text",
        "docs/reference/probability",
        "docs/reference/special",
        "docs/reference/sklearn",
    ],
    "Project": ["docs/experiments", "docs/performance", "docs/architecture", "CHANGELOG"],
}


def append_toctrees(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Append a hidden `toctree` of the existing pages of each section to the root document."""
    if document_name != app.config.root_doc:
        return
    for caption, page_names in SECTIONS.items():
        entries = [
            "Home <self>" if name == "self" else name
            for name in page_names
            if name == "self" or name in app.env.found_docs
        ]
        lines = ["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *entries, "```", ""]
        source[0] += "\n".join(lines)


def write_index_page(app: Sphinx, exception: Exception | None) -> None:
    """Copy the root document's page to `index.html`, which web servers return by default."""
    if exception is None and app.builder.name == "html":
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_toctrees)
    app.connect("build-finished", write_index_page)
