"""Compares the held-out loss after training with each `state_dtype`.

    python -m benchmarks.narrow_state [--rule NAME ...] [--state-dtype NAME ...] [--fine-tune MODEL]

It trains the character-level transformer of `optdsl train --text`, or all weights of a Hugging Face
model. The default text is the language reference that ships with Python, as `help()` shows it.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from optdsl import Optimizer, std
from optdsl.experiments.problems.corpus import read_corpus
from optdsl.experiments.problems.text import TextTask
from optdsl.experiments.training import create_model, list_parameter_sizes, train_model

LEARNING_RATES = {
    "adamw": {"lr": 3e-3},
    "lion": {"lr": 5e-4},
    "muon_adamw": {"lr": 2e-2, "adam_lr": 3e-3},
}
STATE_DTYPES = ("float32", "bfloat16", "int8", "int4")
_TRAINING_DEFAULTS = {"rule": list(LEARNING_RATES), "steps": 400, "seeds": 3, "lr_scale": 1}
_FINE_TUNING_DEFAULTS = {"rule": ["adamw"], "steps": 40, "seeds": 1, "lr_scale": 0.03}
_WINDOW_TOKENS, _HELD_OUT_WINDOWS = 64, 16

type Measurement = Callable[[Optimizer, int, int], tuple[float, float]]
"""Maps an optimizer, a step count and a seed to the held-out loss and state bytes per weight."""


def measure_training(
    problem: TextTask, optimizer: Optimizer, step_count: int, seed: int
) -> tuple[float, float]:
    outcome = train_model(problem, create_model(problem, seed), optimizer, step_count, seed)
    weight_count = sum(list_parameter_sizes(outcome.model))
    return outcome.held_out_loss, optimizer.explain(outcome.model).state_bytes / weight_count


def measure_fine_tuning(
    model_name: str, text: str, optimizer: Optimizer, step_count: int, seed: int
) -> tuple[float, float]:
    """PyTorch computes the gradients, because its products are much faster than MLX's on a CPU."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model_name)(text, verbose=False).input_ids)
    windows = tokens[: len(tokens) // _WINDOW_TOKENS * _WINDOW_TOKENS].view(-1, 1, _WINDOW_TOKENS)
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])
    params = {name: x.detach().numpy() for name, x in model.named_parameters()}
    for index in np.random.default_rng(seed).integers(len(training), size=step_count):
        model(training[index], labels=training[index]).loss.backward()
        optimizer.update(params, {name: x.grad.numpy() for name, x in model.named_parameters()})
        model.zero_grad()
    sample = held_out[:: max(len(held_out) // _HELD_OUT_WINDOWS, 1)]
    with torch.no_grad():
        loss = statistics.mean(model(x, labels=x).loss.item() for x in sample)
    explanation = optimizer.explain(params)
    return loss, explanation.state_bytes / explanation.elements


def print_table(measure_run: Measurement, options: argparse.Namespace) -> None:
    print("| Rule | `state_dtype` | Bytes per weight | Held-out losses | Mean against float32 |")
    print("|---|---|---|---|---|")
    for rule in options.rule:
        means = {}
        schedules = {
            name: std.cosine(lr * options.lr_scale, options.steps)
            for name, lr in LEARNING_RATES[rule].items()
        }
        for dtype in dict.fromkeys(["float32", *options.state_dtype]):
            runs = [
                measure_run(
                    std[rule](**schedules, state_dtype=dtype, seed=seed), options.steps, seed
                )
                for seed in range(options.seeds)
            ]
            means[dtype] = statistics.mean(loss for loss, _ in runs)
            losses = ", ".join(f"{loss:.3f}" for loss, _ in runs)
            change = means[dtype] / means["float32"] - 1
            print(f"| {rule} | {dtype} | {runs[0][1]:.2f} | {losses} | {change:+.2%} |", flush=True)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rule", nargs="+", choices=LEARNING_RATES)
    parser.add_argument("--state-dtype", nargs="+", choices=STATE_DTYPES, default=STATE_DTYPES)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, help="the number of seeds")
    parser.add_argument("--lr-scale", type=float, help="multiplies each learning rate")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--fine-tune", metavar="MODEL", help="such as HuggingFaceTB/SmolLM2-135M")
    is_fine_tuning = parser.parse_args(arguments).fine_tune
    parser.set_defaults(**(_FINE_TUNING_DEFAULTS if is_fine_tuning else _TRAINING_DEFAULTS))
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    text = options.text.read_text(encoding="utf-8") if options.text else "".join(topics.values())
    if options.fine_tune:
        print_table(functools.partial(measure_fine_tuning, options.fine_tune, text), options)
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "text.txt"
        path.write_text(text, encoding="utf-8")
        problem = TextTask(read_corpus(path))
    print_table(functools.partial(measure_training, problem), options)


if __name__ == "__main__":
    main()
