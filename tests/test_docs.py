"""Check the examples of the manual and the docstrings, and the coverage of the reference."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxml

REPOSITORY_ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
PUBLIC_MODULES = ["metrics", "plot", "probability", "sklearn", "special", "text"]
PAGES = [
    page
    for page in (REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md")))
    if CODE_BLOCK_PATTERN.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run_and_print_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for code, expected_output in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        exec(compile(code, page.name, "exec"), namespace)
        actual_output = capsys.readouterr().out
        assert not expected_output or actual_output.split() == expected_output.split()
    plt.close("all")


def test_docstring_examples():
    module_names = [module.name for module in pkgutil.walk_packages(jaxml.__path__, "jaxml.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in module_names]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


def list_reference_names():
    """Return the qualified names for which the reference pages have an autodoc directive."""
    names = []
    for page in REPOSITORY_ROOT.glob("docs/reference/*.rst"):
        text = page.read_text("utf-8")
        module_name = re.search(r"module:: (\S+)", text)[1]
        member_names = re.findall(r"auto(?:class|data|exception|function):: (\S+)", text)
        if f"automodule:: {module_name}\n   :members:" in text:
            member_names += importlib.import_module(module_name).__all__
        names += [f"{module_name}.{name}" for name in member_names]
    return names


def test_reference_has_every_public_name_once():
    """`make docs` checks the members of each class, which only Sphinx can list."""
    expected_names = [f"jaxml.{name}" for name in jaxml.__all__] + [
        f"jaxml.{module}.{name}"
        for module in PUBLIC_MODULES
        for name in getattr(jaxml, module).__all__
    ]
    reference_names = list_reference_names()
    assert not [name for name in expected_names if reference_names.count(name) != 1]


def test_api_index_lists_every_public_name():
    page = (REPOSITORY_ROOT / "docs/api.md").read_text("utf-8")
    fit_members = [name for name in dir(jaxml.Fit) if not name.startswith("_")]
    module_names = [f"jaxml.{module}" for module in PUBLIC_MODULES]
    expected_names = [*jaxml.__all__, *fit_members, *module_names]
    assert not [name for name in expected_names if f"`{name}`" not in page]
