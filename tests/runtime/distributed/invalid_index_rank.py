"""A sharded run in which only one rank's parameter has a run-time index, which turns invalid."""

import pickle
import sys
from pathlib import Path

import numpy as np

import optdsl
from tests.runtime.distributed.launch import join_group

RULE = optdsl.loads("""
optimizer indexed():
    input index
    state total = 0
    total += grad
    param = total * (grad[index] if matches("a") else 1)
""").indexed


def run_updates(**options):
    """Return the weights after each update, and whether it has raised."""
    optimizer, history = RULE(backend="numpy", **options), []
    params = {name: np.zeros(3, np.float32) for name in "ab"}
    for index in (0, 3, 1):
        has_raised = False
        try:
            optimizer.update(params, {name: np.ones(3, np.float32) for name in params}, index=index)
        except optdsl.Error:
            has_raised = True
        history.append((float(params["a"][0]), float(params["b"][0]), has_raised))
    return history


if __name__ == "__main__":
    world = join_group()
    output_path = Path(sys.argv[1]) / f"rank{world.rank()}"
    output_path.write_bytes(pickle.dumps(run_updates(shard=world)))
