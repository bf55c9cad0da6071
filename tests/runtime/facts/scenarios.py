"""Runs whose facts or states differ between format 1 and today.

Each `../state/fixtures/*/facts.npz` is the output of this file with that format's release.
"""

import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from optdsl import std

SAVED_STEP_COUNT, TOTAL_STEP_COUNT = 2, 4
SCENARIOS = {
    "muon_adamw": {"lr": 0.1, "ns_steps": 1},
    "shampoo": {"lr": 0.1, "eps": 0.1},
    "adamw": {"lr": 0.1, "beta1": 0},
    "adafactor": {"lr": 0.1},
}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.weight = 2, mx.zeros((2, 3, 2))


def create_model():
    model, random = nn.Module(), np.random.default_rng(0)
    model.wte, model.embed, model.experts = nn.Embedding(3, 2), nn.Embedding(3, 2), Experts()
    model.pointwise = nn.Conv2d(2, 3, 1, bias=False)
    model.update(tree_map(lambda x: mx.array(random.normal(size=x.shape)), model.parameters()))
    return model


def run_steps(name, optimizer, model, steps):
    for step in steps:
        if name == "adamw" and step == TOTAL_STEP_COUNT - 1:
            optimizer.beta1 = 0.9
        optimizer.update(model, tree_map(lambda x: mx.sin(3 * x), model.parameters()))
    return dict(tree_flatten(model.parameters()))


def record_scenario(name):
    optimizer, model = std[name](**SCENARIOS[name], backend="numpy"), create_model()
    sections = {"saved": run_steps(name, optimizer, model, range(SAVED_STEP_COUNT))}
    sections["state"] = optimizer.state_dict()
    sections["final"] = run_steps(name, optimizer, model, range(SAVED_STEP_COUNT, TOTAL_STEP_COUNT))
    return {f"{name} {part} {key}": x for part, tree in sections.items() for key, x in tree.items()}


if __name__ == "__main__":
    arrays = {key: np.array(x) for name in SCENARIOS for key, x in record_scenario(name).items()}
    np.savez_compressed(sys.argv[1], **arrays)
