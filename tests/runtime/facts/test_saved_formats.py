"""Saved states resume with the facts and the states that they were saved with."""

import warnings
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx

import optdsl
from optdsl import std
from tests.runtime.facts import scenarios

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "state" / "fixtures"


def read_section(format_name, name, section):
    prefix = f"{name} {section} "
    with np.load(FIXTURE_DIRECTORY / format_name / "facts.npz") as file:
        return {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}


def test_argument_that_saved_file_lacks_warns_only_if_set(tmp_path):
    old_rule, new_rule = (
        optdsl.loads(f"optimizer rule({arguments}):\n    param -= {expression} * grad").rule
        for arguments, expression in [("lr = 1", "lr"), ("lr = 1, gain = 1", "lr * gain")]
    )
    old_rule().save_state(path := tmp_path / "state")
    with warnings.catch_warnings(action="error"):
        new_rule().load_state(path)
    with pytest.warns(optdsl.OptdslWarning, match=r"gain is 2.0 \(was not set\)"):
        new_rule(gain=2).load_state(path)


@pytest.mark.parametrize("is_initialized", [False, True])
@pytest.mark.parametrize("format_name", ["format1", "format2"])
@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_saved_run_continues(name, format_name, is_initialized):
    optimizer = std[name](**scenarios.SCENARIOS[name], backend="numpy")
    model, saved = scenarios.create_model(), read_section(format_name, name, "saved")
    model.load_weights([(key, mx.array(x)) for key, x in saved.items()])
    if is_initialized:
        optimizer.init(model)
    optimizer.load_state_dict(read_section(format_name, name, "state"))
    steps = range(scenarios.SAVED_STEP_COUNT, scenarios.TOTAL_STEP_COUNT)
    actual = scenarios.run_steps(name, optimizer, model, steps)
    for key, expected in read_section(format_name, name, "final").items():
        np.testing.assert_allclose(np.array(actual[key]), expected, atol=2e-5, err_msg=key)
