"""The text of an exported module."""

import ast
import inspect
import shutil
import subprocess
import sys

import pytest

from optdsl import std
from optdsl.cli.main import main
from tests.inspection.torch_export.exported import (
    export_source,
    get_optimizer_class,
    import_export,
    load_rules,
    torch,
)
from tests.library import catalog

TEXT = r"""\"\"\"; import os # {lr} \\ \n""" + "\u202e\x1b " + "long " * 30 + r"\""
RULES = f'''
# Above the declaration: {TEXT}
def math(lambda, len = 2):
    return lambda * len  # Beside a statement.

optimizer torch(lr = 0.5, class = 2, params = 1, __x = 1, None = 1, glob = "{TEXT}"):
    "{TEXT}"
    require class > 0, "{TEXT}"
    # Above a statement.
    state master_param = 0
    input group = 1
    master_param += math(class, len = params) * __x * None * group
    to_tensor, self, math = max(lr, 0), matches(glob) + matches("#{TEXT}"), sqrt(lr * lr)
    param -= master_param * to_tensor * math + self
'''
STANDALONE_SCRIPT = """
import sys
sys.modules["optdsl"] = sys.modules["numpy"] = None
import torch
from exported import SamMuonAdamw

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer, inputs = SamMuonAdamw(model, lr=0.05), torch.eye(4)

def evaluate_model():
    optimizer.zero_grad()
    loss = (model(inputs) - 3).square().mean()
    loss.backward()
    return loss

losses = [optimizer.step(evaluate_model).item() for _ in range(20)]
assert losses[-1] < losses[0] / 2, losses
"""


def build_default_optimizer(name):
    case = catalog.get_cases(name)[0]
    arguments = catalog.get_traits(name).arguments
    return std[name](std.adamw(), **arguments) if case.wrappers else std[name](**arguments)


def assert_passes_ruff(names, directory):
    if not (ruff := shutil.which("ruff", path=sys.prefix + "/bin") or shutil.which("ruff")):
        pytest.skip("ruff is not installed")
    for name in names:
        source = export_source(build_default_optimizer(name))
        (directory / f"{name}_export.py").write_text(source, encoding="utf-8")
    options = "--isolated", "--no-cache", "--line-length=100", "--select=E,F,W,I,B,UP,C4"
    result = subprocess.run(
        [ruff, "check", *options, "--output-format=concise", directory],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout


def test_sampled_exports_pass_ruff(tmp_path):
    assert_passes_ruff(["adamw", "muon_adamw", "lbfgs", "schedule_free", "dion"], tmp_path)


@pytest.mark.exhaustive
def test_all_exports_pass_ruff(tmp_path):
    assert_passes_ruff([name for name in std if std[name].kind == "optimizer"], tmp_path)


def test_adamw_is_short_and_has_only_its_helpers():
    source = export_source(std.adamw(lr=0.25))
    imports, *definitions = ast.parse(source).body[1:]
    assert ast.unparse(imports) == "import torch"
    assert [node.name for node in definitions] == [
        *("Adamw", "adamw", "scale_by_adam"),
        *("check_arguments", "read_parameter", "write_parameter"),
    ]
    assert source.count("\n") < 120
    assert "self, params, lr=0.25, beta1=0.9, beta2=0.999, eps=1e-8," in source


def test_loops_and_attributes_stay_in_the_source():
    source = export_source(std.muon_adamw())
    assert "    for i in range(to_integer(ns_steps)):\n" in source
    assert "    if context.is_matrix and not is_embedding and not is_head:\n" in source
    assert "    # Iterating on the wide form keeps the Gram matrix small.\n" in source


def test_user_text_and_names_are_not_code():
    rule = load_rules(RULES).torch
    module, text = import_export(rule()), rule.definition.declaration.parameters[-1].default.value
    optimizer_class = get_optimizer_class(module)
    assert "os" not in vars(module) and module.source.replace("\n", "").isprintable()
    assert optimizer_class.__doc__.split() == text.split()
    assert inspect.signature(optimizer_class).parameters["glob"].default == text
    assert all(f"# {x}" in module.source for x in ("Above the", "Beside a", "Above a"))
    tensor = torch.zeros(1, dtype=torch.float16)
    tensor.grad = tensor.clone()
    with pytest.raises(ValueError) as error:
        optimizer_class([("w", tensor)], class_=0)
    assert str(error.value) == f"{text} (class_=0)"
    optimizer = optimizer_class([("w", tensor)])
    optimizer.step()
    optimizer.step(group_=2)
    assert tensor.item() == -(2 + 6) / 4


@pytest.mark.exhaustive
def test_command_writes_a_module_that_runs_without_optdsl(tmp_path):
    path = tmp_path / "exported.py"
    with pytest.raises(SystemExit, match="0"):
        main(["emit", "sam", "--target", "torch", "--set", "inner=muon_adamw()", "-o", str(path)])
    assert 'layout="torch"' in path.read_text()
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
