"""Sphinx configuration for `make docs`.

The source directory is the repository root, so that a relative link has the same target on the site
as on a git host.
"""

import sys
from pathlib import Path

import jaxml

sys.path.insert(0, str(Path(__file__).parent))

project = "jaxml"
release = jaxml.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "navigation",
    "docstrings",
    "name_links",
]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md", "docs/reference**"]
exclude_patterns = [".*", "docs/_build"]
myst_heading_anchors = 6
smartquotes_action = "D"  # Dashes only: quotation marks in docstrings delimit Python strings.

# Docstrings mark code with single backticks, as Markdown does.
default_role = "literal"
autodoc_default_options = {"members": True}
napoleon_attr_annotations = False
napoleon_numpy_docstring = False
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"jaxml {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_show_sphinx = False
html_theme_options = {"top_of_page_buttons": []}
