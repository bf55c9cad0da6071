"""Sharded scenarios, run as one rank or in a single process. A rank pickles its results."""

import copy
import pickle
import sys
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import optdsl
from optdsl import std
from tests import emulator
from tests.runtime.distributed.launch import join_group
from tests.support.backend_configs import GPU, BackendConfig, to_mlx, to_numpy

SHAPES = {
    "embed": (24, 16),
    "a": (16, 16),
    "b": (16, 16),
    "c": (8, 32),
    "d": (32, 8),
    "e": (3, 4, 20),
}
SHAPES |= {"f": (250,), "bias": (16,), "scale": (), "empty": (0, 3)}

# Ranks own different kinds of parameter, so they run different reductions.
UNEVEN_RULE = optdsl.loads("""
optimizer uneven(lr = 0.1):
    if ndim == 0:
        param -= lr * global_max(grad)
    elif ndim == 1:
        state total = 0
        total += global_norm(grad)
        param -= lr * grad / global_sum(abs(grad) / total)
    else:
        param -= lr * grad / global_max(abs(grad))
    param += global_sum(grad) / 1000
""").uneven

OPTIMIZER_FACTORIES = {
    "adamw": lambda **options: std.adamw(0.01, **options),
    "lamb": lambda **options: std.lamb(0.01, **options),
    "prodigy": lambda **options: std.prodigy(estim_lr0=1e-3, **options),
    "muon": lambda **options: std.muon_adamw(batch_axes=0, **options),
    "clipped": lambda **options: std.clipped(std.adamw(0.01), **options),
    "averaged int8": lambda **options: std.ema(std.adamw(0.01), 0.5, state_dtype="int8", **options),
    "bfloat16": lambda **options: std.adamw(0.01, state_dtype="bfloat16", **options),
    "int4": lambda **options: std.adamw(0.01, amsgrad=True, state_dtype="int4", **options),
    "uneven": UNEVEN_RULE,
}
EAGER_CONFIGS = [
    BackendConfig("auto", "mlx"),
    BackendConfig("auto", "numpy"),
    BackendConfig("numpy", "numpy"),
    BackendConfig("mlx", "mlx"),
]
CASES = [(rule, config) for rule in OPTIMIZER_FACTORIES for config in EAGER_CONFIGS]
CASES += [(rule, GPU) for rule in ("clipped", "uneven")]
CASES += [(rule, BackendConfig("auto", "mlx", compiled=True)) for rule in ("clipped", "uneven")]


def sample_tree(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: np.array(random.standard_normal(s), np.float32) for name, s in shapes.items()}


def run_training(optimizer, config, params, steps):
    step = config.make_step_function(optimizer)
    for step_index in steps:
        grads = sample_tree(step_index + 1, {name: x.shape for name, x in params.items()})
        if step_index < 2:
            grads.pop("b", None)
        params = step(params, grads)
    return params


def run_all_rules(**options):
    results = {}
    for rule, config in CASES:
        optimizer = OPTIMIZER_FACTORIES[rule](backend=config.backend, **options)
        params = run_training(optimizer, config, sample_tree(0), range(4))
        results[rule, str(config)] = (
            params,
            to_numpy(optimizer.evaluation_parameters(config.copy_arrays(params))),
        )
    return results


def resume_all_rules(source_directory, target_directory, first_step, **options):
    """For each rule, load a checkpoint, run three steps and save a checkpoint."""
    results = {}
    for rule, make_optimizer in OPTIMIZER_FACTORIES.items():
        optimizer = make_optimizer(**options)
        if first_step:
            optimizer.load_state(source_directory / rule)
        start = (
            pickle.loads((source_directory / "weights").read_bytes())[rule]
            if first_step
            else sample_tree(0)
        )
        results[rule] = run_training(
            optimizer, EAGER_CONFIGS[0], start, range(first_step, first_step + 3)
        )
        optimizer.save_state(target_directory / rule)
    return results


def run_late_schedule(config, **options):
    """The rank that owns `late` has run the inner rule less often. A third rank owns nothing."""
    optimizer = std.accumulate(std.sgd(std.cosine(0.1, 5)), k=2, backend=config.backend, **options)
    step = config.make_step_function(optimizer)
    params = sample_tree(0, {"early": (4,), "late": (4,)})
    for step_index in range(6):
        names = ["early", "late"][: 1 + (step_index > 1)]
        params = step(params, sample_tree(step_index + 1, dict.fromkeys(names, (4,))))
    return params | {"rate": np.float32(optimizer.learning_rate.item())}


def run_deep_copy(**options):
    """`b` gets its first gradient late, so the copy could not recompute the same partition."""
    optimizer = OPTIMIZER_FACTORIES["adamw"](**options)
    params = run_training(optimizer, EAGER_CONFIGS[0], sample_tree(0), range(3))
    return run_training(copy.deepcopy(optimizer), EAGER_CONFIGS[0], params, range(3, 5))


def run_functional_api(**options):
    optimizer = OPTIMIZER_FACTORIES["clipped"](
        tied=[("a", "b")], param_groups={"bias": {"lr": 1}}, **options
    )
    params = sample_tree(0)
    params["b"] = params["a"]
    state = optimizer.init_state(params)
    for step_index in range(3):
        params, state = optimizer.apply(sample_tree(step_index + 1), params, state)
    return params


def run_trace(**options):
    """No rank waits for another, and each traces every parameter."""
    trace = optdsl.trace(
        OPTIMIZER_FACTORIES["clipped"](**options), sample_tree(0), sample_tree(1), steps=2
    )
    return {name: np.float32(trace.steps("param", name)[1].rms) for name in trace.rows}


def run_compiled_module(**options):
    """Each rank has its own batch, or one process has the mean of the ranks' losses."""
    mx.random.seed(0)
    model, optimizer = nn.Linear(4, 3), OPTIMIZER_FACTORIES["clipped"](**options)
    batches = to_mlx(sample_tree(0, {"x": (6, 4)}))["x"]
    if group := options.get("shard"):
        batches = batches[group.rank() :: group.size()]

    def step(x):
        _, grads = nn.value_and_grad(model, lambda: (model(x) ** 2).mean())()
        optimizer.update(model, nn.average_gradients(grads))

    state = [model.state, optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state)
    for _ in range(3):
        step(batches)
        mx.eval(state)
    return to_numpy(model.parameters())


SCENARIOS = {
    "late schedule": lambda **options: run_late_schedule(EAGER_CONFIGS[1], **options),
    "compiled late schedule": lambda **options: run_late_schedule(
        BackendConfig("auto", "mlx", True), **options
    ),
    "copied": run_deep_copy,
    "functional": run_functional_api,
    "traced": run_trace,
    "compiled module": run_compiled_module,
}


def capture_error(action):
    try:
        action()
    except optdsl.Error as error:
        return str(error)
    return None


def collect_errors(group):
    rank, results = group.rank(), {}
    optimizer, params = std.adamw(shard=group), sample_tree(0)
    incomplete_grads = {name: x for name, x in sample_tree(1).items() if name != "a" or rank != 1}
    results["first trees differ"] = capture_error(
        lambda: optimizer.update(params, incomplete_grads)
    )
    optimizer.update(params, sample_tree(1))
    results["empty tree"] = capture_error(
        lambda: optimizer.update(params, {} if rank else sample_tree(1))
    )
    unknown_grads = {"stray": np.zeros(3, np.float32)} if rank == 1 else sample_tree(1)
    results["unknown name"] = capture_error(lambda: optimizer.update(params, unknown_grads))
    results["pickled"] = capture_error(lambda: pickle.dumps(optimizer))
    results["shard applied"] = capture_error(
        lambda: std.adamw().apply(params, params, optimizer.state)
    )
    descent = std.sgd(shard=group)
    derivative = mx.grad(lambda x: descent.apply(x, x, None)[0].sum())
    results["differentiated"] = capture_error(lambda: derivative(mx.ones(3)))
    results["trees differ"] = capture_error(lambda: optimizer.update(params, incomplete_grads))
    invalid_grads = sample_tree(1) | ({"a": np.zeros(3, np.float32)} if rank == 1 else {})
    results["invalid shape"] = capture_error(lambda: optimizer.update(params, invalid_grads))
    mismatched_call = (
        optimizer.state_dict if rank == 0 else lambda: optimizer.update(params, sample_tree(1))
    )
    results["one rank saves"] = capture_error(mismatched_call)
    results["shard loaded"] = capture_error(lambda: setattr(std.adamw(), "state", optimizer.state))
    optimizer.update(params, sample_tree(2))
    results["step"] = int(optimizer.step)
    results["bytes"] = sum(
        x.nbytes for entry in optimizer.state["parameters"].values() for x in entry.values()
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shapes = {"huge": (100, 10), "tiny": (2,)}
        results["dominant tensor"] = run_training(
            std.clipped(std.adamw(0.01), shard=group), EAGER_CONFIGS[0], sample_tree(0, shapes), [2]
        )
    results["warnings"] = [str(warning.message) for warning in caught]
    return results


if __name__ == "__main__":
    directory, source_directory, first_step = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    world = join_group()
    with emulator.install_hooks():
        outputs = {
            "rules": run_all_rules(shard=world),
            "resumed": resume_all_rules(source_directory, directory, first_step, shard=world),
            "errors": collect_errors(world),
        }
    outputs["scenarios"] = {name: run(shard=world) for name, run in SCENARIOS.items()}
    (directory / f"rank{world.rank()}").write_bytes(pickle.dumps(outputs))
