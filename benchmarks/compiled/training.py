"""A whole compiled training step of a residual MLP: forward pass, backward pass and update."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.baselines import mlx as mlx_baseline
from optdsl.experiments.timing.harness import OPTDSL, Candidate, CandidateSpec
from optdsl.experiments.timing.optimizers import build_result_checker
from optdsl.experiments.timing.task import Baseline, CallMode, UpdateTask
from optdsl.trees.tree_spec import Tree

_BATCH_SIZE = 8
_BATCH_COUNT = 3


def _compute_loss(parameters: Tree, batch: mx.array) -> mx.array:
    activations = batch
    for layer in parameters["layers"]:
        activations = activations + mx.tanh(activations @ layer["weight"].T + layer["bias"])
    return mx.square(activations).sum()


def _build_candidate(task: UpdateTask, is_baseline: bool) -> Candidate:
    optimizer = mlx_baseline.build_optimizer(task) if is_baseline else task.copy_optimizer()
    shape = (_BATCH_SIZE, task.workload.shapes[0][1])
    batches = [mx.random.normal(shape, key=mx.random.key(seed)) for seed in range(_BATCH_COUNT)]
    mx.eval(batches)

    def train_on_batch(model: nn.Module, batch: mx.array) -> None:
        optimizer.update(model, mx.grad(_compute_loss)(model.parameters(), batch))

    candidate = mlx_workloads.build_step_candidate(
        task.workload, optimizer, train_on_batch, batches, {}, compiled=True
    )
    return (
        candidate if is_baseline else replace(candidate, get_backend=lambda: optimizer.last_backend)
    )


def build_training_specs(task: UpdateTask) -> list[CandidateSpec]:
    checker = build_result_checker(task.workload)
    return [
        CandidateSpec(
            OPTDSL, CallMode.COMPILE, partial(_build_candidate, task, is_baseline=False), checker
        ),
        CandidateSpec(
            Baseline.MLX, "compiled", partial(_build_candidate, task, is_baseline=True), checker
        ),
    ]
