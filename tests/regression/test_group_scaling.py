"""The work for `param_groups` is linear in the number of groups."""

import sys
from fnmatch import fnmatchcase
from itertools import product

import numpy as np

from optdsl import std
from optdsl.trees.glob_index import GlobIndex


def count_calls(function):
    """Return the result of `function`, and the number of Python and C calls that it has made."""
    call_count = 0

    def record_event(frame, event, argument):
        nonlocal call_count
        call_count += event in ("call", "c_call")

    sys.setprofile(record_event)
    try:
        return function(), call_count
    finally:
        sys.setprofile(None)


def count_calls_by_phase(group_count):
    groups = {f"*layers.{index}.*": {"lr": 2} for index in range(group_count)}
    model = {"layers": [{"w": np.zeros(2, np.float32)} for _ in range(group_count)]}
    gradients = {"layers": [{"w": np.ones(2, np.float32)} for _ in range(group_count)]}
    # The default applies to this parameter, so assigning it has an effect.
    model["output"] = np.zeros(2, np.float32)
    optimizer, call_count = count_calls(lambda: std.sgd(param_groups=groups, backend="numpy"))
    phases = [
        lambda: optimizer.param_groups["*layers.0.*"].update(lr=3),
        lambda: optimizer.update(model, gradients),
        lambda: optimizer.param_groups["*layers.1.*"].update(lr=4),
        lambda: optimizer.hyper.update(lr=5),
        lambda: optimizer.update(model, gradients),
    ]
    call_counts = [call_count, *(count_calls(phase)[1] for phase in phases)]
    assert [layer["w"][0] for layer in model["layers"]] == [-6, -6] + [-4] * (group_count - 2)
    return np.array(call_counts)


def test_call_counts_are_linear_in_group_count():
    count_calls_by_phase(150)  # Fills the caches of lowered rules and of compiled globs.
    assert (count_calls_by_phase(150) <= 11 * count_calls_by_phase(15)).all()


def test_glob_index_agrees_with_fnmatch():
    globs = [
        "".join(parts) for parts in product(["", "a", "b.", "*", "?", "[", "]", "[!a]"], repeat=3)
    ]
    index = GlobIndex(globs)
    for name in map("".join, product(["", "a", "b.", "[", "]"], repeat=3)):
        assert index.match_name(name) == tuple(glob for glob in globs if fnmatchcase(name, glob))
