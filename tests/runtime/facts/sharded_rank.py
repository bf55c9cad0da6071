"""One rank of `test_sharding.py`."""

import pickle
import sys
from pathlib import Path

from optdsl import std
from tests.runtime.distributed.launch import join_group
from tests.runtime.facts.models import create_gradients, create_model, flatten_arrays


def run_training(**options):
    """Start on modules with no momentum, then resume on a plain tree with momentum."""

    def create_optimizer():
        groups = {(lambda name, x: x.ndim < 2): {"adam_lr": 0.3}}
        inner = std.muon_adamw(0.1, momentum=0, ns_steps=1, param_groups=groups)
        return std.layerwise_decay(inner, backend="numpy", **options)

    model, optimizer = create_model(), create_optimizer()
    optimizer.init(model.trainable_parameters())
    optimizer.update(model, create_gradients(model))
    resumed, params = create_optimizer(), model.parameters()
    resumed.load_state_dict(optimizer.state_dict())
    for momentum in (0, 0.9, 0.9):
        resumed.momentum = momentum
        params = resumed.apply_gradients(create_gradients(model, seed=2), params)
    return flatten_arrays(params)


if __name__ == "__main__":
    world = join_group()
    Path(sys.argv[1], f"rank{world.rank()}").write_bytes(pickle.dumps(run_training(shard=world)))
