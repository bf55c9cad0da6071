"""Global states in a sharded run in which some ranks update no parameter, or own none."""

import pickle
import sys
from pathlib import Path

import numpy as np

import optdsl
from tests.runtime.distributed.launch import join_group
from tests.support.backend_configs import BackendConfig

RULE = optdsl.loads("""
optimizer counted(start = 5):
    global state total = start
    global state history = 0 * eye(2)
    state m = 0
    m += grad
    total += global_step
    history += eye(2)
    param = m + 10 * total + 1000 * sum(history)
""").counted
CONFIGS = [BackendConfig("numpy", "numpy"), BackendConfig("auto", "mlx", compiled=True)]
SCHEDULE = ["a", "a", "ab", "b", "ab", "a"]
RESUMED_SCHEDULE = ["b", "c", "abc"]


def run_schedules(config, **options):
    """Return the weights after each step. The second schedule resumes the first's checkpoint."""
    params, history, state_dict = {name: np.zeros(3, np.float32) for name in "abc"}, [], None
    for schedule in (SCHEDULE, RESUMED_SCHEDULE):
        optimizer = RULE(backend=config.backend, **options)
        if state_dict:
            optimizer.load_state_dict(state_dict)
        step = config.make_step_function(optimizer)
        for names in schedule:
            params = step(params, {name: np.ones(3, np.float32) for name in names})
            history.append({name: float(params[name][0]) for name in names})
        state_dict = optimizer.state_dict()
    return history


if __name__ == "__main__":
    world = join_group()
    outputs = [run_schedules(config, shard=world) for config in CONFIGS]
    (Path(sys.argv[1]) / f"rank{world.rank()}").write_bytes(pickle.dumps(outputs))
