"""Extends the parser of `mlx_lm.lora`, and reads its YAML configuration files."""

import argparse
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import typer

from optdsl.cli.options import parse_assignment
from optdsl.diagnostics.errors import Error
from optdsl.integrations.lora.upstream import lm_command, yaml

DEFAULTS: dict[str, Any] = lm_command.CONFIG_DEFAULTS | {
    # mlx-lm's data code reads these, though its table of defaults omits them.
    "hf_dataset": None,
    "text_feature": "text",
    "prompt_feature": "prompt",
    "completion_feature": "completion",
    "chat_feature": "messages",
    # The remaining settings are optdsl's.
    "set": {},
    "max_grad_norm": 0.0,
    "skip_nonfinite": True,
    "max_skipped_updates": 10,
    "shard_state": True,
    "resume": False,
    "overwrite": False,
    "plot": None,
}
MLX_OPTIMIZER_NAMES = tuple(lm_command.CONFIG_DEFAULTS["optimizer_config"])


class _SingleValueNamespace(argparse.Namespace):
    """Rejects a repeated option, of which the parser would otherwise keep only the last value."""

    def __setattr__(self, name: str, value: object) -> None:
        if type(getattr(self, name, None)) in (str, int, float):
            raise argparse.ArgumentError(get_flag_actions()[name], "expected it only once")
        super().__setattr__(name, value)


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the settings that `arguments` give."""
    flags = vars(_build_parser().parse_args(arguments, _SingleValueNamespace()))
    flags["set"] = dict(flags["set"]) if flags["set"] else None
    return {key: value for key, value in flags.items() if value is not None}


def get_flag_actions() -> dict[str, argparse.Action]:
    return {action.dest: action for action in _build_parser()._actions if action.dest != "help"}


def read_config(path: str) -> dict[str, Any]:
    """Return the settings that a YAML file gives."""
    try:
        # From bytes, PyYAML detects the encoding. mlx-lm's loader reads 1e-5 as a number.
        with Path(path).open("rb") as file:
            config = yaml.load(file, lm_command.yaml_loader)
        # Checkpoints store the settings as JSON.
        config = json.loads(json.dumps(config, default=str))
    except OSError as error:
        raise Error(f"cannot read `{path}`: {str(error.strerror).lower()}") from None
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"`{path}` is not valid YAML: {error}") from None
    if not isinstance(config, dict | None):
        raise Error(f"`{path}` contains {config!r:.100}; expected lines such as `iters: 100`")
    return {key: value for key, value in (config or {}).items() if value is not None}


def parse_size(text: str) -> int:
    try:
        return int(lm_command._parse_size(text))
    except (ArithmeticError, KeyError):
        message = f"expected a size such as 500MB or 2GB, got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_assignment(text: str) -> tuple[str, str]:
    try:
        assignment = parse_assignment(text)
    except typer.BadParameter as error:
        raise argparse.ArgumentTypeError(error.message) from None
    return assignment.name, assignment.text


@cache
def _build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = lm_command.build_parser()
    parser.prog, parser.usage = "optdsl lora", "%(prog)s [options]"
    parser.description = "Fine-tune a language model as mlx_lm.lora does, with any rule."
    actions = {action.dest: action for action in parser._actions}
    optimizer = actions["optimizer"]
    optimizer.choices, optimizer.metavar = None, "RULE"
    optimizer.help = (
        f"One of MLX's {', '.join(MLX_OPTIMIZER_NAMES)}; or a rule file, a name from `optdsl list`,"
        " or a call such as 'ema(lion(lr=1e-5))'."
    )
    actions["learning_rate"].help = "The argument lr. The default is 1e-5, or a rule's own."
    actions["clear_cache_threshold"].type = parse_size
    # A default other than None would hide the value in the YAML file.
    parser.set_defaults(clear_cache_threshold=None, trust_remote_code=None)
    _add_own_options(parser)
    return parser


def _add_own_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument_group("options that mlx_lm.lora lacks").add_argument
    add_option(
        "--set",
        action="append",
        type=_parse_assignment,
        metavar="NAME=VALUE",
        help="Set an argument or an option of the optimizer: state_dtype=int8,"
        " 'lr=cosine(1e-4, 1000)'. May be repeated.",
    )
    add_option(
        "--max-grad-norm",
        type=float,
        metavar="NORM",
        help="Clip the gradients to this global L2 norm. The default, 0, does not clip.",
    )
    add_option(
        "--skip-nonfinite",
        action=argparse.BooleanOptionalAction,
        help="Skip an update whose loss or gradients are not finite. With gradient release,"
        " such a gradient of a finite loss is replaced by 0. On by default.",
    )
    add_option(
        "--max-skipped-updates",
        type=int,
        metavar="N",
        help="Stop with an error after more than N consecutive skipped updates. Default:"
        f" {DEFAULTS['max_skipped_updates']}.",
    )
    add_option(
        "--resume",
        action="store_true",
        default=None,
        help="Continue the run in --adapter-path, with its settings, to --iters in total.",
    )
    add_option(
        "--overwrite",
        action="store_true",
        default=None,
        help="Start a new run although --adapter-path has a checkpoint.",
    )
    add_option(
        "--shard-state",
        action=argparse.BooleanOptionalAction,
        help="Partition the optimizer's state among the ranks of mlx.launch. On by default.",
    )
    add_option("--plot", type=str, metavar="FILE", help="Save the losses as .png or .svg.")
