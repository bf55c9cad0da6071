"""`optdsl explain`."""

# Only `--model` needs these.
__lazy_modules__ = [
    "optdsl.cli.memory_report",
    "optdsl.inspection.memory",
    "optdsl.inspection.model_files",
]

import json
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from optdsl.arrays.lookup import load_adapter
from optdsl.cli import output
from optdsl.cli.memory_report import print_memory_report
from optdsl.cli.options import (
    DtypeChoice,
    JsonOption,
    NamedShape,
    RuleArgument,
    SetOption,
    build_shape_dict,
    parse_shape,
)
from optdsl.cli.rule_reference import build_optimizer
from optdsl.inspection.memory import estimate_memory
from optdsl.inspection.model_files import read_model
from optdsl.ir.types import DType

_DEFAULT_RANK_COUNTS = (2, 4, 8)
_MAX_RANK_COUNT = 4096


class ArrayLibraryChoice(StrEnum):
    NUMPY = "numpy"
    MLX = "mlx"


def run_explain(
    reference: RuleArgument,
    named_shapes: Annotated[
        list[NamedShape] | None,
        typer.Option(
            "--shape",
            parser=parse_shape,
            metavar="[NAME=]SHAPE",
            help="A parameter: 768x768 by default. May be repeated.",
        ),
    ] = None,
    model_path: Annotated[
        Path | None,
        typer.Option(
            "--model",
            metavar="PATH",
            help="Take the parameters from a safetensors file or a model's directory, and show"
            " the memory of each state_dtype, of gradient release and of sharding.",
        ),
    ] = None,
    rank_counts: Annotated[
        list[int] | None,
        typer.Option(
            "--ranks",
            min=2,
            max=_MAX_RANK_COUNT,
            metavar="N",
            help="With --model, a number of machines to shard over: 2, 4 and 8 by default."
            " May be repeated.",
        ),
    ] = None,
    dtype: Annotated[
        DtypeChoice | None,
        typer.Option(help="The dtype of parameters and gradients: float32, or that of --model."),
    ] = None,
    array_library: Annotated[
        ArrayLibraryChoice,
        typer.Option("--arrays", help="The parameters' array library, which `auto` depends on."),
    ] = ArrayLibraryChoice.NUMPY,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an optimizer's stages, launches, memory traffic and state."""
    if model_path and named_shapes:
        raise typer.BadParameter("it cannot be combined with --model", param_hint="--shape")
    if rank_counts and not model_path:
        raise typer.BadParameter("it needs --model", param_hint="--ranks")
    model = read_model(model_path) if model_path else None
    if model:
        tensors = {name: (x.shape, x.dtype) for name, x in model.parameters.items()}
    else:
        shapes = build_shape_dict(named_shapes or [NamedShape((768, 768), "weight")])
        tensors = {name: (shape, DType.FLOAT32) for name, shape in shapes.items()}
    optimizer, adapter = build_optimizer(reference, assignments), load_adapter(array_library.value)
    # Broadcasting a scalar avoids allocating the parameters.
    parameters = {
        name: adapter.module.broadcast_to(
            adapter.module.zeros((), adapter.get_dtype(DType(dtype or saved_dtype))), shape
        )
        for name, (shape, saved_dtype) in tensors.items()
    }
    explanation = optimizer.explain(parameters)
    estimate = model and estimate_memory(
        optimizer.hyperparameters,
        optimizer.options,
        parameters,
        model.frozen_bytes,
        rank_counts or _DEFAULT_RANK_COUNTS,
    )
    if estimate:
        # Frozen tensors are not in `parameters`, and they widen the window of gradient release.
        explanation = replace(explanation, live_gradient_bytes=estimate.live_gradient_bytes)
    if as_json:
        memory = {"memory": asdict(estimate), "notes": model.notes} if model and estimate else {}
        output.write_text(json.dumps(explanation.to_dict() | memory, indent=2) + "\n", "json")
        return
    output.print_line(str(explanation).rstrip("\n"))
    if model and estimate:
        output.print_line()
        print_memory_report(estimate, model.notes)
