"""Runs of library rules whose states have changed since format 1.

`fixtures/format1/library.npz` is the output of this file with the release of format 1 installed,
for the names of `SCENARIOS`. `fixtures/format2/library.npz` also has `FORMAT2_SCENARIOS`.
"""

import sys

import numpy as np

import optdsl
from optdsl import std

SAVED_STEP_COUNT, TOTAL_STEP_COUNT = 5, 9
CALLER = """
optimizer every(inner):
    if step % 2 == 1:
        inner()

optimizer caller():
    if ndim == 2:
        every(prodigy(estim_lr0 = 0.1))
    else:
        lookahead(sgd(0.1), 3)
"""
SCENARIOS = {
    "accumulate": lambda **options: std.accumulate(std.adam(0.1, **options), k=3),
    "lookahead": lambda **options: std.lookahead(std.sgd(0.1, **options), k=3),
    "nested": lambda **options: std.skip_nonfinite(
        std.accumulate(std.lookahead(std.prodigy(estim_lr0=0.1, **options), k=3), k=2)
    ),
    "dadapt_adam": lambda **options: std.dadapt_adam(estim_lr0=0.01, **options),
    "dog": lambda **options: std.dog(init_step=0.05, **options),
    "dowg": lambda **options: std.dowg(eps=0.01, **options),
    "momo": lambda **options: std.momo(lr=0.3, adapt_lower_bound=True, **options),
    "caller": lambda **options: optdsl.loads(CALLER).caller(**options),
}
FORMAT2_SCENARIOS = {
    "adaptive": lambda **options: std.autoclip(
        std.hypergradient(std.sgd(0.1, **options), 0.01), history_size=4
    ),
}


def run_steps(name, update, params, step_count):
    """Minimize half the squared weights. `update(params, grads, **inputs)` returns new weights."""
    for _ in range(step_count):
        loss = np.float32(sum((x**2).sum() for x in params.values()) / 2)
        params = update(params, dict(params), **({"loss": loss} if name == "momo" else {}))
    return params


def record_scenario(name):
    optimizer = (SCENARIOS | FORMAT2_SCENARIOS)[name](backend="numpy")

    def update(params, grads, **inputs):
        return optimizer.apply_gradients(grads, params, **inputs)

    initial = {"b": np.float32([1, -2]), "w": np.float32([[3, 1], [-1, 2]])}
    saved = run_steps(name, update, initial, SAVED_STEP_COUNT)
    sections = {"state": optimizer.state_dict(), "saved": saved}
    sections["final"] = run_steps(name, update, saved, TOTAL_STEP_COUNT - SAVED_STEP_COUNT)
    return {f"{name} {part} {key}": x for part, tree in sections.items() for key, x in tree.items()}


if __name__ == "__main__":
    np.savez_compressed(
        sys.argv[1], **{key: x for name in sys.argv[2:] for key, x in record_scenario(name).items()}
    )
