"""Steps in which rank 1 differs from the others. A rank pickles what each step has changed."""

import ctypes
import gc
import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx

import optdsl
from optdsl import std
from tests.runtime.distributed.launch import join_group
from tests.support.backend_configs import to_numpy
from tests.support.programs import build_optimizer

SHAPES = {"a": (4,), "b": (4,), "c": (4,)}
LOCAL_BODY = "state v = 0\nv = v + grad\nparam -= lr * v"
GLOBAL_BODY = f"{LOCAL_BODY} / global_sum(grad)"


@dataclass
class Run:
    """One rank's optimizer and weights."""

    optimizer: optdsl.Optimizer
    is_compiled: bool
    params: dict = field(default_factory=lambda: {k: mx.ones(s) for k, s in SHAPES.items()})

    def __post_init__(self):
        self.optimizer.init(self.params)
        self.captured = [self.params, self.optimizer.state]
        self.compiled_update = mx.compile(self.update, inputs=self.captured, outputs=self.captured)

    def update(self, grads, _batch):
        self.optimizer.update(self.params, grads)

    def run_step(self, names="abc", batch_size=1, gradient=1.0):
        """Another `batch_size` makes a compiled step trace again."""
        update = self.compiled_update if self.is_compiled else self.update
        update({name: mx.full(4, gradient) for name in names}, mx.zeros(batch_size))
        mx.eval(self.captured)

    def copy_values(self):
        state = {key: self.optimizer.state.get(key, {}) for key in ("step", "parameters", "packs")}
        return pickle.loads(pickle.dumps(to_numpy([self.params, state])))

    def try_step(self, names="abc", **keywords):
        """Return the step's error message, the weights and state before it, and those after it."""
        before, message = self.copy_values(), None
        try:
            self.run_step(names, **keywords)
        except (optdsl.Error, RuntimeError) as error:
            message = f"{type(error).__name__}: {error}"
        return message, before, self.copy_values()


def create_run(group, is_compiled, body=LOCAL_BODY, **keywords):
    return Run(build_optimizer(body, shard=group, **keywords), is_compiled)


def run_first_steps(group, is_compiled):
    differences = {
        "lr": {"lr": 0.25},
        "schedule": {"lr": std.cosine(0.5, 10)},
        "group": {"param_groups": {"b": {"lr": 0.25}}},
        "option": {"rounding": "nearest"},
        "code": {"body": GLOBAL_BODY},
    }
    is_different, results = group.rank() == 1, {}
    for name, keywords in differences.items():
        run = create_run(group, is_compiled, **(keywords if is_different else {}))
        results[f"first {name}"] = run.try_step()
    results["first tree"] = create_run(group, is_compiled).try_step("a" if is_different else "abc")
    return results


def run_later_steps(run, rank):
    """Every structure has a cached trace, so a compiled step runs no Python."""
    is_different, optimizer, results = rank == 1, run.optimizer, {}
    for names in ("abc", "a", "", "abc", "a", "", "abc"):
        run.run_step(names)
    results["cached tree"] = run.try_step("a" if is_different else "abc")
    results["new tree"] = run.try_step("bc" if is_different else "abc")
    results["empty tree"] = run.try_step("" if is_different else "abc")
    optimizer.lr = 0.25 if is_different else 0.5
    results["assigned lr"] = run.try_step()
    optimizer.lr = lambda step: 0.5 + is_different * (step > 7)
    run.run_step()
    results["schedule value"] = run.try_step()
    optimizer.lr = 0.5
    optimizer.state["step"] += is_different
    results["step count"] = run.try_step()
    optimizer.state["step"] -= is_different
    run.is_compiled ^= is_different
    results["compilation"] = run.try_step()
    run.is_compiled ^= is_different
    # Ranks that agree may trace at different steps.
    run.run_step(batch_size=1 + rank)
    return results


def run_failing_step(group):
    """The input of `b` is invalid on all ranks, but only its owner reads it."""
    optimizer = build_optimizer(f"input scale like param\n{LOCAL_BODY} * scale", shard=group)
    run, scale = Run(optimizer, is_compiled=False), {name: mx.ones(4) for name in SHAPES}
    run.update = lambda grads, _: optimizer.update(run.params, grads, scale=scale)
    run.run_step()
    scale["b"] = mx.ones(4, mx.int32)
    return run.try_step()


def run_rejected_trace(group):
    """Rank 1 raises while it traces, and the others run a cached trace."""
    run = create_run(group, is_compiled=True)
    for _ in range(2):
        run.run_step()
    if group.rank() != 1:
        return run.try_step()
    try:
        run.run_step("z")
    except optdsl.Error as error:
        return str(error), None, None
    return None, None, None


def run_skipped_steps(group, is_compiled):
    """The ranks agree, but only the owner of `a` can see that the step is invalid."""
    groups = {"a": {"lr": lambda step: mx.sqrt(0.5 - step)}}
    scheduled = create_run(group, is_compiled, param_groups=groups)
    checked = create_run(group, is_compiled, check_finite=True)
    scheduled.run_step(), checked.run_step("a")
    return {
        "invalid schedule": scheduled.try_step(),
        "infinite gradient": checked.try_step("a", gradient=float("inf")),
    }


def run_compiled_evaluation(group):
    run = create_run(group, False, f"{LOCAL_BODY}\nevaluate v")
    run.run_step()
    evaluate = mx.compile(run.optimizer.evaluation_parameters, inputs=run.optimizer.state)
    run.update = lambda grads, _: mx.eval(evaluate(grads))
    return run.try_step("a" if group.rank() == 1 else "abc")


def run_several_optimizers(group, is_shapeless):
    """The ranks' graphs differ, so MLX would order independent collectives differently in each."""
    models = [{name: mx.ones(4) for name in names} for names in ("abc", "", "a")]
    bodies = (LOCAL_BODY, LOCAL_BODY, GLOBAL_BODY)
    optimizers = [build_optimizer(body, shard=group) for body in bodies]
    captured = [models, [optimizer.state for optimizer in optimizers]]

    def update_models(gradients):
        for optimizer, model, grads in zip(optimizers, models, gradients, strict=True):
            optimizer.update(model, grads)

    update_models = mx.compile(update_models, captured, captured, is_shapeless)
    for _ in range(3):
        update_models([{name: mx.ones(4) for name in model} for model in models])
        mx.eval(captured)
    return to_numpy(models)


def run_functional_traces(group):
    """No trace may depend on an earlier one, even while the garbage collector is disabled."""
    optimizer = build_optimizer(f"{LOCAL_BODY}\nevaluate v", shard=group)
    params, state = {name: mx.ones(4) for name in SHAPES}, None

    @mx.compile
    def run_step(params, state, batch):
        params, state = optimizer.apply(dict.fromkeys(params, batch[:4]), params, state)
        return params, state, optimizer.evaluation_parameters(params, state)["a"] + 0

    gc.disable()
    for batch_size in (4, 5, 6):
        mx.eval(results := run_step(params, state, mx.ones(batch_size)))
        params, state, velocity = results
    gc.enable()
    return to_numpy([params, velocity])


def save_with_conflicting_owners(group):
    """Without `init`, the first traces assign `b` to rank 0 on rank 1, and to rank 1 elsewhere."""
    run = create_run(group, is_compiled=True)
    run.optimizer = build_optimizer(LOCAL_BODY, shard=group)
    run.captured[1] = run.optimizer.state
    with suppress(RuntimeError):
        run.run_step("bc" if group.rank() == 1 else "ab")
    run.is_compiled, run.update = False, lambda *_: run.optimizer.state_dict()
    return run.try_step()


def collect_mismatches(group):
    results = {"failing step": run_failing_step(group), "rejected trace": run_rejected_trace(group)}
    results["several optimizers"] = [run_several_optimizers(group, flag) for flag in (False, True)]
    results["functional"] = run_functional_traces(group)
    results["conflicting owners"] = save_with_conflicting_owners(group)
    results["evaluation"] = run_compiled_evaluation(group)
    for is_compiled in (False, True):
        run = create_run(group, is_compiled, GLOBAL_BODY)
        steps = run_first_steps(group, is_compiled) | run_later_steps(run, group.rank())
        steps |= run_skipped_steps(group, is_compiled)
        results[is_compiled] = steps | {"final weights": to_numpy(run.params)}
    return results


def disable_fusion():
    """Call `set_compile_mode(CompileMode::no_fuse)`. Each fused kernel would cost a run of g++."""
    library = ctypes.CDLL(next(Path(mx.__file__).parent.glob("lib/libmlx.*")))
    library["_ZN3mlx4core16set_compile_modeENS0_11CompileModeE"](2)


if __name__ == "__main__":
    disable_fusion()
    world = join_group()
    Path(sys.argv[1], f"rank{world.rank()}").write_bytes(pickle.dumps(collect_mismatches(world)))
