"""One rank of a data-parallel run. Saves its parameters in the directory `sys.argv[1]`."""

import sys

import mlx.core as mx
import mlx.nn as nn

from optdsl import std
from tests.runtime.distributed.launch import join_group


def run_training(rank, compiled):
    optimizer, params = std.adamw(0.1), {"a": mx.ones(3), "b": mx.ones(3)}

    def run_step(grads):
        # The averages are slices of one buffer, so `b` is not aligned.
        optimizer.update(params, nn.average_gradients(grads))

    state = [params, optimizer.state]
    run_step = mx.compile(run_step, inputs=state, outputs=state) if compiled else run_step
    for step_index in range(3):
        run_step(
            {"a": mx.full(3, 3.0 * rank - step_index), "b": mx.full(3, 1.0 - 4 * rank * step_index)}
        )
        mx.eval(state)
    return mx.stack([params["a"], params["b"]])


if __name__ == "__main__":
    process_rank = join_group().rank()
    mx.save(
        f"{sys.argv[1]}/rank{process_rank}.npy",
        mx.stack([run_training(process_rank, False), run_training(process_rank, True)]),
    )
