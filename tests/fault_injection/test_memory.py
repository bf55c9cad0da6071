"""Memory use stays constant over 4,000 steps."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from tests.support.backend_configs import CONFIGS, GPU

STEP_COUNT, WARM_UP_COUNT = 4_000, 1_000


def measure_memory():
    """Return Python's blocks, MLX's bytes, and Linux's resident pages (which include graphs)."""
    gc.collect()
    statm = Path("/proc/self/statm")
    pages = int(statm.read_text().split()[1]) if statm.exists() else 0
    return np.array([sys.getallocatedblocks(), mx.get_active_memory(), pages])


def measure_growth(config):
    optimizer = std.adamw(1e-3, weight_decay=std.cosine(0.1, STEP_COUNT), backend=config.backend)
    params, grads = (config.copy_arrays({"w": np.ones(300, np.float32)}) for _ in range(2))
    run_step = optimizer.apply_gradients
    if config.compiled:
        run_step = mx.compile(run_step, inputs=optimizer.state, outputs=optimizer.state)
    for step in range(WARM_UP_COUNT + STEP_COUNT):
        if step == WARM_UP_COUNT:
            baseline = measure_memory()
        optimizer.learning_rate = 1e-3 / (1 + step)
        params = run_step(grads, params)
        mx.eval(params, optimizer.state)
    return (measure_memory() - baseline).tolist()


# The emulator records each launch, so its memory use grows.
@pytest.mark.parametrize("config", [config for config in CONFIGS if config != GPU], ids=str)
def test_memory_is_constant_with_schedule_and_changing_learning_rate(config):
    # The threads and the fragmented heap that other tests leave would change the resident pages.
    code = (
        "from tests.fault_injection.test_memory import CONFIGS, measure_growth;"
        f" print(measure_growth(CONFIGS[{CONFIGS.index(config)}]))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    # The limits are far below a leak of one Python object, scalar or graph node per step.
    assert (
        np.array(json.loads(output)) < [STEP_COUNT // 10, STEP_COUNT, STEP_COUNT * 100 // 4096]
    ).all()
