"""One rank that runs the data-parallel closure of docs/interface.md."""

import re
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

import optdsl
from tests.runtime.distributed.launch import join_group

INPUTS = np.array([[1, 2], [3, -1], [0, 4], [2, 2]], np.float32)
RULE = "optimizer add_product():\n    param += hessian_product(grad)\n"


def compute_loss(model, x, y):
    return nn.losses.mse_loss(model(x), y)


if __name__ == "__main__":
    group, results = join_group(), []
    code = re.search(r"```py\n(.*sum_gradients[^`]*)```", Path("docs/interface.md").read_text())[1]
    for shard in (None, group):
        model, x = nn.Linear(2, 1, bias=False), mx.array(INPUTS[group.rank() :: group.size()])
        model.weight = mx.zeros((1, 2))
        scope = {"mx": mx, "nn": nn, "tree_map": tree_map, "compute_loss": compute_loss}
        exec(code, scope := scope | {"model": model, "x": x, "y": mx.ones((len(x), 1))})
        optimizer = optdsl.loads(RULE).add_product(backend="mlx", shard=shard)
        gradients = {"weight": mx.array([[1.0, -2.0]])}
        optimizer.update(model, gradients, closure=scope["evaluate_on_all_ranks"])
        results.append(np.array(model.weight[0]))
    np.save(Path(sys.argv[1], f"rank{group.rank()}.npy"), results)
