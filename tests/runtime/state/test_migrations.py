"""States of format 1 resume under today's library as they did under their release."""

import functools

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.runtime.state.library_scenarios import (
    FORMAT2_SCENARIOS,
    SAVED_STEP_COUNT,
    SCENARIOS,
    TOTAL_STEP_COUNT,
    run_steps,
)
from tests.runtime.state.test_fixtures import FIXTURE_DIRECTORY
from tests.support.backend_configs import BackendConfig

NUMPY, COMPILED = BackendConfig("numpy", "numpy"), BackendConfig("auto", "mlx", compiled=True)


@functools.cache
def load_fixture(format_name):
    with np.load(FIXTURE_DIRECTORY / format_name / "library.npz") as file:
        return dict(file)


def read_section(name, section, format_name="format1"):
    prefix, arrays = f"{name} {section} ", load_fixture(format_name)
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def assert_resumes(name, update, format_name="format1"):
    params = read_section(name, "saved", format_name)
    actual = run_steps(name, update, params, TOTAL_STEP_COUNT - SAVED_STEP_COUNT)
    for key, expected in read_section(
        name, "final", "format1" if name in SCENARIOS else format_name
    ).items():
        np.testing.assert_allclose(actual[key], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("format_name", ["format1", "format2"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_saved_state_resumes(name, format_name):
    optimizer = SCENARIOS[name](backend="numpy")
    optimizer.load_state_dict(read_section(name, "state", format_name))
    assert_resumes(name, NUMPY.make_step_function(optimizer), format_name)
    assert optimizer.state_dict().keys() == read_section(name, "state", "format2").keys()


@pytest.mark.parametrize("name", SCENARIOS)
def test_state_is_migrated_when_loaded_into_a_running_optimizer(name):
    optimizer = SCENARIOS[name](backend="numpy")
    optimizer.init(read_section(name, "saved"))
    optimizer.load_state_dict(read_section(name, "state"))
    assert optimizer.state_dict().keys() == read_section(name, "state", "format2").keys()
    assert_resumes(name, NUMPY.make_step_function(optimizer))


def test_global_tensor_and_overridden_rate_resume():
    optimizer = FORMAT2_SCENARIOS["adaptive"](backend="numpy")
    optimizer.load_state_dict(state := read_section("adaptive", "state", "format2"))
    assert optimizer.learning_rate == state["w@(override)/inner/inner/lr"] > 0.1
    assert_resumes("adaptive", NUMPY.make_step_function(optimizer), "format2")


def test_state_is_migrated_inside_compile():
    optimizer = SCENARIOS["accumulate"]()
    optimizer.load_state_dict(COMPILED.copy_arrays(read_section("accumulate", "state")))
    assert_resumes("accumulate", COMPILED.make_step_function(optimizer))


def test_global_state_takes_the_value_of_the_most_updated_parameter():
    state = read_section("dog", "state") | {"b@step": np.int32(2), "b@squares": np.float32(1)}
    optimizer = SCENARIOS["dog"](backend="numpy")
    optimizer.load_state_dict({key: np.asarray(x) for key, x in state.items()})
    optimizer.init(read_section("dog", "saved"))
    assert optimizer.state_dict()["b@(global)/squares"] == state["w@squares"]


def test_state_that_no_migration_repairs_is_unchanged():
    optimizer = std.accumulate(std.adam(0.1, amsgrad=True, backend="numpy"), k=3)
    optimizer.load_state_dict(state := read_section("accumulate", "state"))
    with pytest.raises(optdsl.Error, match="v_max"):
        optimizer.init(read_section("accumulate", "saved"))
    assert optimizer.state_dict()["w@count"] == state["w@count"]
