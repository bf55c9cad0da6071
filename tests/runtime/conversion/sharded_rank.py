"""One rank of `test_sharding.py`."""

import sys
from pathlib import Path

import mlx.core as mx
from mlx import optimizers

from optdsl import std
from tests.runtime.distributed.launch import join_group

SCHEDULE = optimizers.linear_schedule(0.1, 0, 10)


def run_steps(optimizer, params=None, count=2):
    params = params or {"a": mx.array([1.0, -2.0]), "b": mx.array([3.0, 0.5])}
    for _ in range(count):
        params = optimizer.apply_gradients({n: mx.sin(x) for n, x in params.items()}, params)
    return params


def create_source():
    return optimizers.Adam(SCHEDULE, bias_correction=True)


if __name__ == "__main__":
    options = {"backend": "numpy", "shard": (world := join_group())}
    params = run_steps(source := create_source())
    guarded, plain = (
        std.skip_nonfinite(std.adam(SCHEDULE), **options),
        std.adam(SCHEDULE, **options),
    )
    guarded.import_state(source, params)
    params = run_steps(guarded, params)
    plain.load_state_dict(guarded.state_dict())
    with Path(sys.argv[1], f"rank{world.rank()}").open("wb") as file:
        mx.savez(file, **run_steps(plain, params))
