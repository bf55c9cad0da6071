"""A run of every optimizer that could save format 1, and of the matrix rules in each layout.

`../state/fixtures/format1/release.npz` is the output of this file with that format's release.
"""

import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

import optdsl
from optdsl import std

SAVED_STEP_COUNT, CONTINUED_STEP_COUNT = 7, 6
"""The continuation includes a refresh of SOAP's bases and the end of each wrapper's window."""
RULES = """adabelief adadelta adafactor adagrad adam adamw adamax adamp adan ademamix adopt asgd
cautious_adamw dadapt_adam diffgrad dog dowg fromage lamb laprop lars lion madgrad mars momo mps_sgd
mps_rmsprop mps_adam muon muon_adamw nadam novograd polyak prodigy qhadam radam rmsprop rprop
schedule_free_sgd schedule_free_adamw sgd sgld shampoo sign_sgd signum sm3 soap sophia stable_adamw
yogi""".split()  # noqa: SIM905
WRAPPERS = ["accumulate", "clipped", "ema", "lookahead", "skip_nonfinite"]
MATRIX_RULES = ["adafactor", "adamp", "muon", "muon_adamw", "shampoo", "soap", "custom"]
CUSTOM_RULE = """
optimizer custom(lr = 0.1):
    u = grad |> centralize() |> clip_adaptively(0.5) |> momentum() |> orthogonalize()
    param -= lr * fan_out / fan_in * u
"""
SCENARIOS = [
    *(f"{rule}-arrays-mlx" for rule in (*RULES, *WRAPPERS, "custom")),
    *(f"{rule}-arrays-{layout}" for rule in MATRIX_RULES for layout in ("torch", "jax")),
    *(f"{rule}-modules-mlx" for rule in MATRIX_RULES),
]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.weight = 3, mx.zeros((3, 2, 2))


def create_optimizer(scenario):
    rule, _, layout = scenario.split("-")
    options = {"backend": "numpy", "layout": layout}
    if rule in WRAPPERS:
        return std[rule](std.adam(**options))
    return (optdsl.loads(CUSTOM_RULE).custom if rule == "custom" else std[rule])(**options)


def create_model(scenario):
    """Return float64 arrays, or an MLX module."""
    (rule, kind, _), random = scenario.split("-"), np.random.default_rng(0)
    if kind == "arrays":
        shapes = {"matrix": (3, 2), "stack": (3, 2, 2), "kernel": (2, 3, 1, 2), "bias": (2,)}
        names = shapes if rule in MATRIX_RULES else ("stack", "bias")
        is_rejected = rule in ("muon", "custom")
        return {
            n: random.normal(size=shapes[n]) for n in names if not (is_rejected and n == "bias")
        }
    model = nn.Module()
    model.wte, model.output = nn.Embedding(3, 3), nn.Linear(3, 3, bias=False)
    model.experts = Experts()
    if rule in ("shampoo", "soap"):
        # In float32, their results are reproducible only if every Gram matrix has full rank.
        model.experts.weight = mx.zeros((3, 3, 1))
    model.update(tree_map(lambda x: mx.array(random.normal(size=x.shape)), model.parameters()))
    return model


def read_weights(model):
    weights = model.parameters() if isinstance(model, nn.Module) else model
    return {name: np.array(x) for name, x in tree_flatten(weights)}


def run_steps(scenario, optimizer, model, steps):
    rule, is_module = scenario.split("-")[0], isinstance(model, nn.Module)
    for step in steps:
        random = np.random.default_rng(step + 1)
        weights, convert = (model.parameters(), mx.array) if is_module else (model, np.asarray)
        grads = tree_map(lambda x, r=random, f=convert: f(r.normal(size=x.shape)), weights)
        inputs = {"loss": 1.0} if rule in ("momo", "polyak") else {}
        if rule == "sophia":
            inputs["hessian"] = tree_map(abs, grads)
        optimizer.update(model, grads, **inputs)
    return read_weights(model)


def record_scenario(scenario, path):
    """Return the bytes of the saved file, and the flattened weights at that step and at the end."""
    optimizer, model = create_optimizer(scenario), create_model(scenario)
    steps = range(SAVED_STEP_COUNT + CONTINUED_STEP_COUNT)
    saved = run_steps(scenario, optimizer, model, steps[:SAVED_STEP_COUNT])
    optimizer.save_state(path)
    final = run_steps(scenario, optimizer, model, steps[SAVED_STEP_COUNT:])
    weights = [np.concatenate([x.ravel() for x in tree.values()]) for tree in (saved, final)]
    return {f"{scenario} file": np.fromfile(path, np.uint8), f"{scenario} weights": weights}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        records = [record_scenario(name, Path(directory, "state")) for name in SCENARIOS]
    np.savez_compressed(sys.argv[1], **{k: x for record in records for k, x in record.items()})
