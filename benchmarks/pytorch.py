"""Times `optdsl.torch.Optimizer.step` against the fastest mode of PyTorch's own optimizer.

    python -m benchmarks.pytorch [--device cuda] [--compile] [--rules CALL...] [--workloads NAME...]

It needs no MLX. `--compile` adds `torch.compile`, which takes up to minutes for each case.
"""

import argparse
import secrets
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch

import optdsl.torch
from benchmarks.jobs import DTYPES, build_rule, list_torch_rules
from optdsl.experiments.timing.baselines import torch as torch_baseline
from optdsl.experiments.timing.benchmark_case import select_supported_tensors, uses_linear_algebra
from optdsl.experiments.timing.harness import (
    OPTDSL,
    Candidate,
    CandidateSpec,
    Timing,
    run_benchmarks,
)
from optdsl.experiments.timing.optimizers import build_result_checker, list_baseline_specs
from optdsl.experiments.timing.task import Baseline, UpdateTask
from optdsl.experiments.timing.workloads import WORKLOADS, Workload
from optdsl.ir.types import DType

MIN_SPEEDUP = 0.95
MIN_MEAN_SPEEDUPS = {"cpu": 4, "cuda": 2}
MAX_FIRST_STEP_SECONDS = 2
CLIPPED_RULES = ("adamw",)
# The literal is new in each run, so no cache has the kernel.
NEW_RULE = """
optimizer new_rule(lr = 1e-3, beta1 = 0.9, beta2 = 0.999):
    state m = 0
    state v = 0
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad * grad
    param -= lr * m / (sqrt(v) + 0.001{digits})
"""


def build_optdsl_candidate(task: UpdateTask, device: str) -> Candidate:
    workload, rule = task.workload, task.copy_optimizer()
    if device == "cuda" and "ns_dtype" in rule.hyper:
        # PyTorch's Muon iterates in bfloat16, which only a GPU multiplies faster.
        rule.hyper["ns_dtype"] = "bfloat16"
    params = [tensor.requires_grad_() for tensor in torch_baseline.copy_weights(workload, device)]
    optimizer = optdsl.torch.Optimizer(zip(workload.names, params, strict=True), rule)
    return Candidate(
        lambda _: optimizer.step(),
        lambda: params,
        torch_baseline.export_array,
        torch_baseline.build_gradient_setter(workload, params, False, device),
        lambda: optimizer.last_backend,
    )


def build_synchronous_candidate(spec: CandidateSpec) -> Candidate:
    """Time all of a step's work on the GPU, and none of its preparation."""
    candidate = spec.build_candidate()
    return replace(
        candidate,
        run_step=lambda index: (candidate.run_step(index), torch.cuda.synchronize()),
        prepare_step=lambda index: (candidate.prepare_step(index), torch.cuda.synchronize()),
    )


def build_specs(task: UpdateTask, device: str, baselines: list[Baseline]) -> list[CandidateSpec]:
    checker = build_result_checker(task.workload)
    specs = [CandidateSpec(OPTDSL, "step", partial(build_optdsl_candidate, task, device), checker)]
    for baseline in baselines:
        specs += list_baseline_specs(baseline, task, checker, device)
    if device == "cpu":
        return specs
    return [replace(x, build_candidate=partial(build_synchronous_candidate, x)) for x in specs]


def time_first_step(workload: Workload, device: str) -> float:
    """Return the seconds from a new rule's text to the end of its first step."""
    source = NEW_RULE.format(digits=secrets.randbelow(10**4))
    torch.zeros(1, device=device).item()
    start = time.perf_counter()
    task = UpdateTask(optdsl.loads(source).new_rule(), workload)
    parse_seconds = time.perf_counter() - start
    candidate = build_specs(task, device, [])[0].build_candidate()
    candidate.prepare_step(0)
    start = time.perf_counter()
    candidate.run_step(0)
    return parse_seconds + time.perf_counter() - start


def list_tasks(options: argparse.Namespace) -> Iterator[tuple[str, UpdateTask]]:
    for name, dtype in product(options.workloads, options.dtypes):
        workload = Workload(name, WORKLOADS[name], DType(dtype))
        for call in options.rules:
            rule = build_rule(call)
            # One step of PyTorch's Muon on `gpt` can take minutes on a CPU.
            if (name, options.device) == ("gpt", "cpu") and uses_linear_algebra(rule):
                continue
            task = UpdateTask(rule, select_supported_tensors(rule, workload))
            yield call, task
            if call in CLIPPED_RULES:
                yield f"clipped({call})", replace(task, clip=True)


def format_timing(timing: Timing) -> str:
    return f"{1000 * (timing.seconds or 0):.3f} ms, {timing.backend or timing.mode}"


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=MIN_MEAN_SPEEDUPS, default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--rules", nargs="+", default=list_torch_rules())
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each candidate")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    baselines = [Baseline.TORCH, *[Baseline.TORCH_COMPILE] * options.compile]
    workload = Workload(options.workloads[-1], WORKLOADS[options.workloads[-1]], DType.FLOAT32)
    seconds = time_first_step(workload, options.device)
    target = f" (target: under {MAX_FIRST_STEP_SECONDS} s)" * (options.device == "cuda")
    print(f"A new rule's first step on `{workload.name}`: {seconds:.2f} s{target}\n")
    print("| Rule | Workload | Dtype | optdsl | PyTorch's fastest mode | Speed-up | Notes |")
    print("|---|---|---|---|---|---|---|")
    speedups = []
    for call, task in list_tasks(options):
        timings = run_benchmarks(build_specs(task, options.device, baselines), options.seconds)
        cells = [f"`{call}`", task.workload.name, task.workload.dtype, format_timing(timings[0])]
        if completed := [timing for timing in timings[1:] if timing.seconds]:
            fastest = min(completed, key=lambda timing: timing.seconds)
            speedups.append(fastest.seconds / timings[0].seconds)
            cells += [format_timing(fastest), f"{speedups[-1]:.2f}x"]
        else:
            cells += ["", ""]
        notes = "; ".join(f"{timing.mode}: {timing.note}" for timing in timings if timing.note)
        print(f"| {' | '.join(cells)} | {notes} |", flush=True)
    if speedups:
        print(
            f"\nAgainst {' and '.join(baselines)} in {len(speedups)} cases:"
            f" minimum {min(speedups):.2f}x (target: {MIN_SPEEDUP}x), geometric mean"
            f" {statistics.geometric_mean(speedups):.2f}x"
            f" (target: {MIN_MEAN_SPEEDUPS[options.device]}x)"
        )


if __name__ == "__main__":
    main()
