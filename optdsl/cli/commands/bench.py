"""`optdsl bench`: times a rule against its equivalents in other libraries."""

import json
import math
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, Any

import typer

from optdsl.api.optimizer import Optimizer
from optdsl.cli import output, timing_report
from optdsl.cli.options import (
    JsonOption,
    NamedShape,
    RuleArgument,
    SetOption,
    build_shape_dict,
    parse_shape,
)
from optdsl.cli.rule_call import parse_rule_call
from optdsl.cli.rule_reference import find_rule, instantiate_rule
from optdsl.diagnostics.errors import Error
from optdsl.experiments.timing.benchmark_case import (
    BenchmarkCase,
    TimedRule,
    get_call_modes,
    select_supported_tensors,
    time_case,
    uses_linear_algebra,
)
from optdsl.experiments.timing.harness import OPTDSL
from optdsl.experiments.timing.machine import collect_machine_info
from optdsl.experiments.timing.optimizer_mappings import get_standard_name
from optdsl.experiments.timing.optimizers import GPU_STREAM
from optdsl.experiments.timing.task import DEFAULT_BASELINES, Baseline, CallMode, is_installed
from optdsl.experiments.timing.workloads import WORKLOADS, Workload
from optdsl.ir.types import DType


class WorkloadName(StrEnum):
    MLP = "mlp"
    LORA = "lora"
    GPT = "gpt"


class WeightDType(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def _define_repeatable_option(flag: str, description: str, **keywords: Any) -> Any:
    return typer.Option(flag, help=f"{description} May be repeated.", **keywords)


def _validate_duration(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter(f"expected a positive finite number, not {seconds}")
    return seconds


_WORKLOAD = _define_repeatable_option("--workload", "The model shapes: all three by default.")
_SHAPE = _define_repeatable_option(
    "--shape", "A parameter of your own model.", parser=parse_shape, metavar="[NAME=]SHAPE"
)
_DTYPE = _define_repeatable_option("--dtype", "The dtype of the weights: float32 by default.")
_CALL_MODE = _define_repeatable_option("--way", "How optdsl is called: all modes by default.")
_BASELINE = _define_repeatable_option(
    "--peer", "A baseline to compare with: all but torch.compile and optax by default."
)
_CLIP = typer.Option("--clip", help="Clip the global norm of the gradients first.")
_AGAINST = typer.Option(metavar="NAME", help="Run this standard rule in the baselines instead.")
_SECONDS = typer.Option(callback=_validate_duration, help="About how long to time each candidate.")


def run_bench(
    reference: RuleArgument,
    workload_names: Annotated[list[WorkloadName] | None, _WORKLOAD] = None,
    shapes: Annotated[list[NamedShape] | None, _SHAPE] = None,
    dtypes: Annotated[list[WeightDType] | None, _DTYPE] = None,
    call_modes: Annotated[list[CallMode] | None, _CALL_MODE] = None,
    baselines: Annotated[list[Baseline] | None, _BASELINE] = None,
    clip: Annotated[bool, _CLIP] = False,
    against: Annotated[str | None, _AGAINST] = None,
    seconds: Annotated[float, _SECONDS] = 0.4,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time an optimizer or an initializer against the baselines that are installed."""
    custom_layouts = {"shapes": build_shape_dict(shapes)} if shapes else {}
    rule, machine = _build_rule(reference, assignments, clip), collect_machine_info()
    baseline_rule = None if against is None else _build_baseline_rule(against, rule)
    call_modes = _select_call_modes(rule, call_modes, has_mlx=machine["mlx_device"] is not None)
    layouts = {str(name): WORKLOADS[name] for name in workload_names or ()} | custom_layouts
    if not as_json:
        output.print_columns(_list_header_rows(rule, baseline_rule, clip, machine))
    serialized_cases, selected_baselines = [], baselines or DEFAULT_BASELINES
    for name, layout in (layouts or _select_default_layouts(rule)).items():
        for dtype in dict.fromkeys(dtypes or [WeightDType.FLOAT32]):
            workload = full_workload = Workload(name, layout, DType(dtype))
            if name not in custom_layouts:
                for timed_rule in filter(None, [rule, baseline_rule]):
                    workload = select_supported_tensors(timed_rule, workload)
            case = time_case(
                rule, workload, call_modes, selected_baselines, seconds, clip, baseline_rule
            )
            serialized_cases.append(timing_report.serialize_case(case))
            if not as_json:
                timing_report.print_case(case, matrices_only=workload is not full_workload)
    if as_json:
        report = {
            "rule": repr(rule),
            "clip": clip,
            "against": baseline_rule and repr(baseline_rule),
            "machine": machine,
            "cells": serialized_cases,
        }
        output.write_text(json.dumps(report, indent=2) + "\n", "json")
    _warn_about_unused_baselines(case, baselines, rule, baseline_rule)


def _warn_about_unused_baselines(
    case: BenchmarkCase,
    requested: list[Baseline] | None,
    rule: TimedRule,
    baseline_rule: TimedRule | None,
) -> None:
    names = {timing.implementation for timing in case.timings}
    used = {Baseline.STREAM if name == GPU_STREAM else name for name in names}
    rule_name = (baseline_rule or rule).hyperparameters.name
    equivalent = f"equivalent of `{rule_name}` for these call modes"
    for baseline in dict.fromkeys(requested or ()):
        if baseline not in used:
            reason = f"has no {equivalent}" if is_installed(baseline) else "is not installed"
            output.print_warning(f"the baseline `{baseline}` {reason}")
    if baseline_rule and not requested and used <= {OPTDSL, Baseline.STREAM}:
        output.print_warning(f"no default baseline has an {equivalent}; `--peer` selects others")


def _build_rule(reference: str, assignments: SetOption, clip: bool) -> TimedRule:
    rule = find_rule(reference)
    if rule.kind not in ("optimizer", "initializer"):
        raise Error(f"`{rule.name}` is a {rule.kind}; expected an optimizer or an initializer")
    if clip and rule.kind != "optimizer":
        raise Error(f"`--clip` needs an optimizer: the initializer `{rule.name}` has no gradients")
    instance: TimedRule = instantiate_rule(rule, assignments)
    return instance


def _build_baseline_rule(call_text: str, rule: TimedRule) -> TimedRule:
    instance: TimedRule = parse_rule_call(call_text, None).build_instance()
    if type(instance) is not type(rule) or not get_standard_name(instance.hyperparameters):
        kind = type(rule).__name__.lower()
        raise Error(f"`--against` needs a standard {kind}, and `{call_text}` is not one")
    return instance


def _select_call_modes(
    rule: TimedRule, requested: list[CallMode] | None, has_mlx: bool
) -> list[CallMode]:
    supported = get_call_modes(rule)
    for call_mode in requested or ():
        if call_mode not in supported:
            raise Error(
                f"`--way {call_mode}` does not apply to `{rule.hyperparameters.name}`;"
                f" expected one of {', '.join(supported)}"
            )
    return list(dict.fromkeys(requested or (supported if has_mlx else [CallMode.NUMPY])))


def _select_default_layouts(rule: TimedRule) -> dict[str, Any]:
    is_slow = isinstance(rule, Optimizer) and uses_linear_algebra(rule)
    return {"mlp": WORKLOADS["mlp"]} if is_slow else WORKLOADS


def _list_header_rows(
    rule: TimedRule, baseline_rule: TimedRule | None, clip: bool, machine: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    yield "rule", f"{rule!r}{', after clipping' * clip}"
    if baseline_rule:
        yield "baselines", f"run {baseline_rule!r}: different work, so results are not checked"
    elif not get_standard_name(rule.hyperparameters):
        yield "baselines", "none has this rule; `--against NAME` makes them run a standard one"
    threads = output.format_count(machine["threads"], "thread") + " for optdsl"
    yield "machine", ", ".join(filter(None, [machine["processor"], machine["system"], threads]))
    device = machine["mlx_device"]
    gpu_name = f" ({machine['gpu']})" if machine["gpu"] else ""
    yield "MLX", f"on the {device.upper()}{gpu_name}" if device else "is not installed"
    yield "versions", ", ".join(map(" ".join, machine["versions"].items()))
