"""Runs of PyTorch's optimizers. This file prints `torch_runs.json`, and needs `torch` to do so."""

import json
import sys

import numpy as np

SAVED_STEP_COUNT, TOTAL_STEP_COUNT = 6, 9
BETAS = {"beta1": 0.8, "beta2": 0.9}
SHAPES = {"weight": (2, 3), "bias": (2,)}
SCENARIOS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    "Adam": {**BETAS, "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.1, "maximize": True},
    "Adamax": BETAS,
    "NAdam": BETAS,
    "RAdam": BETAS,
    "SparseAdam": BETAS,
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {},
    "RMSprop": {"centered": True, "momentum": 0.5, "alpha": 0.8},
    "Rprop": {},
    "ASGD": {"t0": 2, "lambd": 0.5},
    "Adafactor": {},
    "Muon": {"ns_steps": 1, "lr": 0.01},
}
"""The arguments of the rule, whose name is the class's in lower case."""


def create_arrays(class_name, seed):
    """Return the initial weights for seed 0, and otherwise the gradients of that step."""
    random, names = np.random.default_rng(seed), ["weight"] if class_name == "Muon" else SHAPES
    return {name: random.normal(size=SHAPES[name]) for name in names}


def encode_tensor(tensor):
    return {"tensor": tensor.tolist()}


def decode_object(members):
    if "tensor" in members:
        return np.array(members["tensor"])
    return {int(key) if key.isdecimal() else key: value for key, value in members.items()}


def record_scenario(torch, class_name):
    arguments = dict(SCENARIOS[class_name])
    if "beta1" in arguments:
        arguments["betas"] = arguments.pop("beta1"), arguments.pop("beta2")
    params = {name: torch.tensor(x) for name, x in create_arrays(class_name, 0).items()}
    optimizer, record = getattr(torch.optim, class_name)(params.values(), **arguments), {}
    for step in range(1, TOTAL_STEP_COUNT + 1):
        for name, array in create_arrays(class_name, step).items():
            grad = torch.tensor(array)
            params[name].grad = grad.to_sparse() if class_name == "SparseAdam" else grad
        optimizer.step()
        if step in (SAVED_STEP_COUNT, TOTAL_STEP_COUNT):
            section = {"params": params, "optimizer": optimizer.state_dict()}
            text = json.dumps(section, default=encode_tensor)
            record["saved" if step == SAVED_STEP_COUNT else "final"] = json.loads(text)
    return {"saved": record["saved"], "final": record["final"]["params"]}


if __name__ == "__main__":
    import torch

    torch.set_default_dtype(torch.float64)
    lines = [f'"{name}": {json.dumps(record_scenario(torch, name))}' for name in SCENARIOS]
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
