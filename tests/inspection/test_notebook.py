import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLE_NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
EXTRA_CELLS = [
    "%%optdsl --quiet\noptimizer my_adam(lr = 1, spare = 2):\n    param -= lr * grad",
    "print(my_adam.signature, 'slip' in globals())",
]

pytestmark = pytest.mark.xdist_group("notebook")


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.read(EXAMPLE_NOTEBOOK, as_version=4)
    notebook.cells += map(nbformat.v4.new_code_cell, EXTRA_CELLS)
    resources = {"metadata": {"path": str(tmp_path_factory.mktemp("notebook"))}}
    NotebookClient(notebook, timeout=120, resources=resources).execute()
    return lambda snippet: next(
        cell.outputs for cell in notebook.cells if "outputs" in cell and snippet in cell.source
    )


def strip_ansi_escapes(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def test_cell_and_optimizer_display_as_equations(outputs):
    assert r"\hat{m}_{t} \gets" in outputs("optimizer my_adam")[0].data["text/latex"]
    assert r"3 \times 10^{-4}" in outputs("std.lion")[0].data["text/latex"]
    assert outputs("optimizer clipped_adam") == []


def test_cell_rules_run(outputs):
    assert "[0.9 -19.9]" in outputs("steps=3")[0].data["text/html"]
    assert "<cell>:9: param -= lr * m_hat" in outputs("eps=0")[0].text
    assert float(outputs("range(200)")[0].text.split()[1]) < 0.01


def test_diagnostics_display_without_traceback(outputs):
    error = strip_ansi_escapes("\n".join(outputs("gard")[0].traceback))
    assert error.startswith("error[E101]")
    assert "<cell>:3:19" in error
    assert "`spare`" in strip_ansi_escapes(outputs("spare")[0].text)


def test_valid_cell_replaces_rule_and_invalid_cell_defines_nothing(outputs):
    assert outputs("globals()")[0].text == "my_adam(lr=1, spare=2) False\n"


def test_import_does_not_load_notebook_dependencies():
    code = "import sys, optdsl; optdsl.std; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "optdsl.api.optimizer" in loaded
    assert not re.findall(
        r"IPython|pygments|matplotlib|optdsl\S*(?:latex|trac(?:e|ing)|notebook|ipython)", loaded
    )
