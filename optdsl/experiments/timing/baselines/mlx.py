"""MLX's optimizers and random-number functions as candidates, on MLX's default device."""

from collections.abc import Callable
from typing import Any

from optdsl.api.initializer import Initializer
from optdsl.arrays.lookup import load_adapter
from optdsl.experiments.timing.distributions import find_distribution
from optdsl.experiments.timing.harness import Candidate, SkipCandidate
from optdsl.experiments.timing.mlx_workloads import build_step_candidate, get_gradients, import_mlx
from optdsl.experiments.timing.optimizer_mappings import MLX_OPTIMIZERS
from optdsl.experiments.timing.samplers import Samplers, bind_samplers, build_sampling_candidate
from optdsl.experiments.timing.task import UpdateTask
from optdsl.experiments.timing.workloads import Shape, Workload
from optdsl.trees.tree_spec import Tree


def build_optimizer(task: UpdateTask) -> Any:
    optimizer_class, keywords = task.resolve_baseline(MLX_OPTIMIZERS, import_mlx("optimizers"))
    return optimizer_class(**keywords)


def build_optimizer_candidate(task: UpdateTask) -> Candidate:
    optimizer, workload = build_optimizer(task), task.workload
    clip_grad_norm = import_mlx("optimizers").clip_grad_norm

    def update_model(model: Any, grads: Tree) -> None:
        if task.clip:
            grads, _ = clip_grad_norm(grads, workload.max_norm)
        optimizer.update(model, grads)

    return build_step_candidate(
        workload, optimizer, update_model, get_gradients(workload), {}, compiled=True
    )


def _bind_mlx_samplers(initializer: Initializer, workload: Workload) -> Callable[[], list[Any]]:
    mx, nn, dtype = import_mlx(), import_mlx("nn"), load_adapter("mlx").get_dtype(workload.dtype)

    def sample_truncated(shape: Shape, mean: float, std: float, low: float, high: float) -> Any:
        values = mx.random.truncated_normal((low - mean) / std, (high - mean) / std, shape, dtype)
        return values if (mean, std) == (0, 1) else mean + std * values

    def sample_sparse(shape: Shape, sparsity: float, std: float) -> Any:
        return nn.init.sparse(sparsity, std=std, dtype=dtype)(mx.zeros(shape))

    # MLX's `orthogonal` is omitted: it factorizes a square matrix of the longer side.
    samplers: Samplers = {
        "normal": lambda shape, mean, std: mx.random.normal(shape, dtype, mean, std),
        "uniform": lambda shape, low, high: mx.random.uniform(low, high, shape, dtype),
        "truncated": sample_truncated,
        # The result of `mx.full` alone may be one broadcast element.
        "constant": lambda shape, value: mx.contiguous(mx.full(shape, value, dtype)),
        "identity": lambda shape, gain: gain * mx.eye(*shape, dtype=dtype),
        "sparse": sample_sparse,
    }
    return bind_samplers(samplers, initializer, workload.shapes, workload.shapes)


def build_initializer_candidate(initializer: Initializer, workload: Workload) -> Candidate:
    return build_sampling_candidate(_bind_mlx_samplers(initializer, workload), "mlx")


def build_compiled_initializer_candidate(initializer: Initializer, workload: Workload) -> Candidate:
    mx, sample_arrays = import_mlx(), _bind_mlx_samplers(initializer, workload)
    distribution = find_distribution(initializer, workload.shapes[0])
    # A compiled function that samples no random numbers would return the same arrays again.
    if distribution and distribution.kind in ("constant", "identity"):
        raise SkipCandidate("it has nothing to compute at each call")
    # Raise any error eagerly: inside the trace, it would leave MLX's random state without values.
    sample_arrays()
    compiled = mx.compile(sample_arrays, inputs=mx.random.state, outputs=mx.random.state)
    return build_sampling_candidate(compiled, "mlx")
