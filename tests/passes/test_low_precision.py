"""A wrapper that restores `param` in a branch does not change the storage of its inner states."""

import numpy as np
import pytest

import optdsl
from optdsl import std

OPTIONS = {"state_dtype": "int8", "backend": "numpy"}
RULES = optdsl.loads("""
optimizer reject_step(inner):
    previous = param
    inner()
    if global_max(abs(param)) > 10:
        param = previous

optimizer restore_after(inner):
    input loss
    state best = param
    if loss < 1:
        inner()
        best = param
    else:
        param = best

optimizer restore_before(inner):
    input loss
    state best = param
    if loss < 1:
        best = param
    else:
        param = best
    inner()

optimizer restore_initial(inner):
    state initial = param
    inner()
    if step % 10 == 0:
        param = initial
    param *= 0.99

optimizer restore_previous(inner):
    input loss
    state previous = param
    if loss > 1:
        param = previous
    else:
        previous = param
        inner()

optimizer dual_averaging():
    state total = 0
    total += grad
    param = -0.1 * total

optimizer anchored_dual_averaging():
    state start = param
    state total = 0
    total += grad
    param = start
    param -= 0.1 * total
""")


def count_int8_states(optimizer):
    states = optimizer.explain({"w": np.zeros((8, 16), np.float32)}).states
    return sum(state.dtype == "int8" for state in states)


@pytest.mark.parametrize("wrapper", [name for name in RULES if name.startswith("re")])
@pytest.mark.parametrize(
    ("inner", "expected_count"),
    [
        (std.adamw, 2),
        (std.adagrad, 1),
        (std.madgrad, 0),
        (RULES.dual_averaging, 0),
        (RULES.anchored_dual_averaging, 0),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_inner_states_keep_their_storage(wrapper, inner, expected_count):
    assert count_int8_states(inner(**OPTIONS)) == expected_count
    assert count_int8_states(RULES[wrapper](inner(), **OPTIONS)) == expected_count
