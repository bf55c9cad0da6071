"""Measures the peak memory and the time of a whole bfloat16 training step, at batch size 1.

    python -m benchmarks.release [--model NAME...] [--seconds SECONDS]

The peak is that of MLX's allocator over the first three steps, divided by the number of weights.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten

from benchmarks.compiled.measurements import measure_peak_bytes
from benchmarks.tables import format_ratio, format_table
from optdsl import std
from optdsl.experiments.timing.benchmark_case import raise_mlx_cache_limit
from optdsl.experiments.timing.harness import OPTDSL, Candidate, CandidateSpec, run_benchmarks

_LEARNING_RATE = 1e-4
_TOKEN_COUNT = 4


class ResidualStack(nn.Module):
    def __init__(self, layer_count: int, width: int) -> None:
        super().__init__()
        self.layers = [nn.Linear(width, width, bias=False) for _ in range(layer_count)]

    def __call__(self, tokens: mx.array) -> mx.array:
        x = mx.full((1, self.layers[0].weight.shape[1]), tokens[0, 0], mx.bfloat16)
        for layer in self.layers:
            x = x + mx.tanh(layer(x))
        return mx.square(x).mean()


class Transformer(nn.Module):
    """Has norms and biases, and an embedding that is also its head."""

    def __init__(self, layer_count: int, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.encoder = nn.TransformerEncoder(layer_count, width, num_heads=4)

    def __call__(self, tokens: mx.array) -> mx.array:
        logits = self.embedding.as_linear(self.encoder(self.embedding(tokens), None))
        return nn.losses.cross_entropy(logits, tokens[:, ::-1], reduction="mean")


MODELS: dict[str, Callable[[], nn.Module]] = {
    "24x256": partial(ResidualStack, 24, 256),
    "160x256": partial(ResidualStack, 160, 256),
    "24x512": partial(ResidualStack, 24, 512),
    "transformer": partial(Transformer, 12, 256, 2048),
}
# For each column: the optimizer, and whether the step calls `minimize`. The baseline is last.
OPTIMIZERS: dict[str, tuple[Callable[[], Any], bool]] = {
    "int4, `minimize`": (partial(std.adamw, _LEARNING_RATE, state_dtype="int4"), True),
    "int4, `update`": (partial(std.adamw, _LEARNING_RATE, state_dtype="int4"), False),
    "MLX": (partial(optim.AdamW, _LEARNING_RATE), False),
}


def build_candidate(model_name: str, optimizer_name: str, is_compiled: bool) -> Candidate:
    mx.random.seed(0)
    model, (create_optimizer, uses_minimize) = MODELS[model_name](), OPTIMIZERS[optimizer_name]
    model.set_dtype(mx.bfloat16)
    optimizer = create_optimizer()
    optimizer.init(model.trainable_parameters())
    tokens, state = mx.arange(1, 1 + _TOKEN_COUNT)[None], [model.state, optimizer.state]
    mx.eval(tokens, state)

    def train_model(tokens: mx.array) -> Any:
        if uses_minimize:
            return optimizer.minimize(model, type(model).__call__, tokens)
        loss, gradients = nn.value_and_grad(model, model)(tokens)
        optimizer.update(model, gradients)
        return loss

    run_step = mx.compile(train_model, state, state) if is_compiled else train_model
    return Candidate(lambda _: mx.eval(run_step(tokens), state), list)


def measure_row(model_name: str, mode: str, seconds: float) -> list[str]:
    weight_count = sum(x.size for _, x in tree_flatten(MODELS[model_name]().parameters()))
    specs = [
        CandidateSpec(
            name if name == "MLX" else OPTDSL,
            mode,
            partial(build_candidate, model_name, name, mode == "compiled"),
        )
        for name in OPTIMIZERS
    ]
    peaks = [measure_peak_bytes(spec).seconds for spec in specs]
    with raise_mlx_cache_limit(16 * weight_count):
        *times, baseline_time = (timing.seconds for timing in run_benchmarks(specs, seconds))
    return [
        f"`{model_name}`",
        mode,
        *(f"{peak / weight_count:.2f}" if peak else "-" for peak in peaks),
        *(format_ratio(baseline_time / x) if x and baseline_time else "-" for x in times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=1, help="to time each candidate")
    options = parser.parse_args()
    headings = ["Model", "Step", *(f"Bytes a weight: {name}" for name in OPTIMIZERS)]
    headings += [f"Speed-up over MLX: {name}" for name in list(OPTIMIZERS)[:-1]]
    cases = itertools.product(options.model, ("eager", "compiled"))
    print(format_table(headings, (measure_row(*case, options.seconds) for case in cases)), end="")


if __name__ == "__main__":
    main()
