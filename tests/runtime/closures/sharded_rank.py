"""One rank of a sharded run with evaluations. It writes its weights and call counts."""

import pickle
import sys
from pathlib import Path

import optdsl
from tests.runtime.closures.problem import Run, make_weights
from tests.runtime.distributed.launch import join_group
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer

# Only the rank that owns the matrix reaches the second evaluation.
BODY = """
state m = 0
state v = 0
m = 0.5 * m + grad
v = 0.5 * v + grad^2
d = m / sqrt(v) / global_norm(grad)
t = 1 if loss_at(param - d) < 1 else 0.1
if ndim == 2 and step % 2 == 0:
    d += gradient_at(param - t * d)
param -= lr * t * d
"""
CONFIGS = [
    BackendConfig("numpy", "numpy"),
    BackendConfig("native", "mlx"),
    BackendConfig("auto", "mlx", compiled=True),
]


def run_config(config, group=None):
    run = Run(build_optimizer(BODY, backend=config.backend, shard=group), config)
    return run.run_steps(3), run.call_count


def run_failing_closure(group):
    """Return the error that this rank gets from a closure that fails on rank 0, and the weights."""
    run = Run(build_optimizer(BODY, backend="numpy", shard=group), CONFIGS[0])

    def closure():
        return run.call_closure() if group.rank() else None

    try:
        run.optimizer.update(run.params, make_weights(), closure=closure)
    except optdsl.Error as error:
        return str(error), run.run_steps(3)


if __name__ == "__main__":
    group = join_group()
    results = (
        [run_config(config, group) for config in CONFIGS[: int(sys.argv[2])]],
        run_failing_closure(group),
    )
    (Path(sys.argv[1]) / f"rank{group.rank()}").write_bytes(pickle.dumps(results))
