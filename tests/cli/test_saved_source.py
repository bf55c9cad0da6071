"""Modules saved by `emit` run without optdsl and match the runtime, or raise an error."""

import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.backends.python.dialects import NUMPY
from optdsl.backends.python.module import assemble_module, load_module
from optdsl.ir.types import DType
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer, emit_optimizer_source

CONFORMANCE = Path(__file__).parents[1] / "conformance"
CASES = json.loads((CONFORMANCE / "cases.json").read_text())
STEPS = 7
# Two parameters per module, so that global reductions combine several tensors.
SHAPES = {
    "matrix": [(5, 3), (6, 4)],
    "kernel": [(4, 2, 2, 3), (3, 2, 2, 3)],
    "vector": [(5,), (7,)],
}
OTHER_SHAPES = [(), (1,), (6,), (1, 6), (6, 1), (3, 5), (5, 3), (4, 4), (2, 3, 4)]
LIBRARIES = {"numpy": np, "mlx": mx}
parametrize_targets = pytest.mark.parametrize("target", LIBRARIES)


def test_cases_cover_every_rule_file():
    assert {case["file"] for case in CASES} == {
        path.name for path in CONFORMANCE.glob("rules/*.opt")
    }


def prepare_case(run_cli, case, shapes, library, stem):
    """Save the module and its inputs, and return the runtime's result."""
    path, rng = CONFORMANCE / "rules" / case["file"], np.random.default_rng(0)
    set_options = [f"--set={name}={value}" for name, value in case["arguments"].items()]
    shape = "x".join(map(str, shapes[0]))
    rule = f"{path}:{case['rule']}"
    run_cli("emit", rule, "-t", library, "--shape", shape, "-o", f"{stem}.py", *set_options)
    params, *gradients = (
        [rng.uniform(0.5, 2, size).astype(np.float32) for size in shapes] for _ in range(1 + STEPS)
    )
    if case["poisoned"]:
        gradients[2][0].flat[1] = np.nan
    inputs = dict.fromkeys(case["inputs"], 1.5)
    job = {"params": params, "gradients": gradients, "inputs": inputs}
    Path(f"{stem}.json").write_text(json.dumps(job, default=np.ndarray.tolist))
    optimizer = optdsl.load(path)[case["rule"]](**case["arguments"], backend=library)
    step = BackendConfig(library, library).make_step_function(optimizer)
    for grads in gradients:
        params = step(params, grads, **inputs)
    return params


@pytest.mark.parametrize("library", ["numpy", "mlx"])
def test_saved_modules_match_runtime(run_cli, library, tmp_path):
    expected = {}
    for index, case in enumerate(CASES):
        for kind, shapes in SHAPES.items():
            if kind != "vector" or "b" in case["parameters"]:
                stem = f"{case['rule']}_{index}_{kind}"
                expected[stem] = prepare_case(run_cli, case, shapes, library, stem)
    script = Path(__file__).with_name("standalone.py")
    subprocess.run([sys.executable, script, library, tmp_path], check=True)
    for stem, params in expected.items():
        result = json.loads(Path(f"{stem}.out").read_text())
        assert result["float32"], stem
        for actual, param in zip(result["params"], params, strict=True):
            np.testing.assert_allclose(actual, param, atol=1e-5, equal_nan=False, err_msg=stem)


def apply_module(source, params, grads=None, **keywords):
    module = load_module(source)
    states = [module["init"](param) for param in params]
    return module["apply"](params, params if grads is None else grads, states, **keywords)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: std.adafactor(backend="numpy"),
        lambda: build_optimizer("param -= grad / size", backend="numpy"),
        lambda: build_optimizer("param -= grad * ndim", backend="numpy"),
        lambda: build_optimizer("param -= grad if size > 12 else 0", backend="numpy"),
        lambda: build_optimizer("param -= grad / fan_in if ndim > 1 else 0", backend="numpy"),
        lambda: build_optimizer("param -= sum(grad, axis = 0) if ndim else 0", backend="numpy"),
    ],
)
def test_other_shape_matches_runtime_or_is_rejected(make_optimizer):
    random = np.random.default_rng(0)
    params = {shape: np.array(random.uniform(1, 2, shape), np.float32) for shape in OTHER_SHAPES}
    expected = {s: make_optimizer().apply_gradients({"w": x}, {"w": x}) for s, x in params.items()}
    for emitted_shape in [(1,), (6,), (1, 6), (3, 5)]:
        source = emit_optimizer_source(make_optimizer(), "numpy", emitted_shape)
        keywords = {"names": ["w"]} if "names=" in source else {}
        for shape, param in params.items():
            try:
                (actual,) = apply_module(source, [param], **keywords)
            except ValueError as error:
                message = str(error)
            else:
                assert_allclose(actual, expected[shape]["w"], 1e-4)
                continue
            assert shape != emitted_shape
            assert str(shape) in message


@parametrize_targets
def test_rule_that_ignores_axes_accepts_any_shape(target):
    params = [LIBRARIES[target].ones(shape, LIBRARIES[target].float32) for shape in OTHER_SHAPES]
    for result in apply_module(emit_optimizer_source(std.sgd(0.25), target), params):
        assert_allclose(result, 0.75)


@parametrize_targets
def test_mismatched_arrays_are_rejected_before_any_update(target):
    xp, module = LIBRARIES[target], load_module(emit_optimizer_source(std.adam(), target))
    matrix, row = xp.ones((4, 3), xp.float32), xp.ones((1, 3), xp.float32)
    first, second, row_state = map(module["init"], (matrix, matrix, row))
    half = matrix.astype(xp.float16)
    for param, grads, state, message in [
        (matrix, [], second, "`grads` has 1 items; expected 2"),
        (matrix, [row], second, r"`grads\[1\]` has shape \(1, 3\); expected \(4, 3\)"),
        (matrix, [half], second, r"`grads\[1\]` has dtype .*float16; expected .*float32"),
        (half, [matrix], second, r"`params\[1\]` has dtype .*float16; expected .*float32"),
        (matrix, [matrix], row_state, r"`states\[1\].*` has shape \(1, 3\); expected \(4, 3\)"),
        (matrix, [matrix], {}, r"`states\[1\]` has the keys \[\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            module["apply"]([matrix, param], [matrix, *grads], [first, state])
    assert first["step"] == 0


@parametrize_targets
def test_argument_that_changes_a_guard_is_rejected(target):
    body = "require lr >= 0\nparam -= lr * grad if lr < 1 else grad"
    source = emit_optimizer_source(build_optimizer(body), target)
    params = [LIBRARIES[target].ones(2, LIBRARIES[target].float32)]
    assert_allclose(apply_module(source, params, lr=0.25)[0], 0.75)
    for lr, condition in [(-1, "lr >= 0"), (2, "lr < 1")]:
        with pytest.raises(ValueError, match=f"`{condition}` to be true, but got lr={lr}"):
            apply_module(source, params, lr=lr)


def test_traced_argument_that_changes_a_guard_gives_nan():
    source = emit_optimizer_source(std.sgd(), "mlx")
    update = mx.vmap(lambda lr: apply_module(source, [mx.ones(())], lr=lr)[0])
    assert_allclose(update(mx.array([0.25, -1])), [0.75, np.nan])


@pytest.mark.parametrize(
    "arguments",
    [["rule.opt"], ["sgd", "--set=lr=1", "--set", 'param_groups={"*bias": {"lr": 0}}']],
)
def test_name_that_changes_a_match_is_rejected(run_cli, write_file, arguments):
    write_file('optimizer rule():\n    param -= 0 if matches("*bias") else grad\n')
    source, params = run_cli("emit", *arguments, "-t", "numpy").out, [np.ones(2, np.float32)]
    assert_allclose(apply_module(source, params, names=["head.weight"])[0], 0)
    with pytest.raises(ValueError, match=r"'head\.bias'; expected a name that does not match"):
        apply_module(source, params, names=["head.bias"])
    with pytest.raises(TypeError, match="names"):
        apply_module(source, params)


@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
def test_low_precision_state_passes_the_checks(run_cli, target, state_dtype):
    source = run_cli("emit", "adam", "-t", target, f"--set=state_dtype={state_dtype}").out
    module, param = load_module(source), LIBRARIES[target].ones(200, LIBRARIES[target].float32)
    states = [module["init"](param)]
    for _ in range(2):
        assert_allclose(module["apply"]([param], [param], states, lr=0.5)[0], 0.5, 0.2)


@pytest.mark.parametrize(
    "template", ["max({}, 2)", "({}, 2)", "({},)", "({} + 1) * 2, 3", "len('a, b'), {}", "[{}, 2]"]
)
def test_wrapping_preserves_return_value(template):
    expression = template.format(" + ".join("1" * 40))
    text = assemble_module(NUMPY, DType.FLOAT32, "", [f"def run():\n    return {expression}"])
    assert load_module(text)["run"]() == eval(expression)
