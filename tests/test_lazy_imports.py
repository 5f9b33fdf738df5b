"""`import jaxml` defers modules, and no feature depends on another having been used first."""

import subprocess
import sys

import pytest

MIXED_SCRIPT = """
import numpy as np, jaxml

labels = np.repeat(np.arange(8), 5)
y = labels + np.random.default_rng(0).normal(size=40)
print(type(jaxml.fit(jaxml.varying(jaxml.gaussian, "mu"), y, labels)).__name__)
"""


def run_script(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout


@pytest.mark.skipif(sys.version_info < (3, 15), reason="earlier versions import eagerly")
def test_import_defers_unused_packages():
    module_names = run_script("import sys, jaxml; print(*sys.modules)").split()
    assert "jaxml.estimation.fit" in module_names
    assert not {"jaxml.formula", "jaxml.mixed", "jaxml.simulation"} & set(module_names)


def test_mixed_model_is_dispatched_in_new_process():
    assert run_script(MIXED_SCRIPT).strip() == "MixedFit"
