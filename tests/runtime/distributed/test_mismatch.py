"""A step that the ranks cannot all take raises on each, and changes no weight and no state."""

import pickle

import numpy as np
import pytest

from tests.runtime.distributed import mismatched_rank
from tests.runtime.distributed.launch import launch_ranks

# Keeps these tests on one worker, so that the ranks are launched once.
pytestmark = pytest.mark.xdist_group("mismatch")
parametrize_compiled = pytest.mark.parametrize("is_compiled", [False, True])

TREES, ARGUMENTS = "names, shapes or dtypes", "the rule's arguments"
# The expected part of the message of an eager step, and of a compiled one.
MESSAGES = {
    "first lr": ("`lr` is 0.5 on rank 0 and 0.25 on rank 1", ARGUMENTS),
    "first schedule": ("`lr` is 0.5 on rank 0 and cosine(", ARGUMENTS),
    "first group": ("`param_groups` is [] on rank 0 and ['b'] on rank 1", ARGUMENTS),
    "first option": ("`rounding` is 'stochastic' on rank 0 and 'nearest'", "the options"),
    "first code": ("the rule's code", "the rule's code"),
    "first tree": ("`b` is float32 (4,) on rank 0 and absent on rank 1", TREES),
    "cached tree": ("`b` is float32 (4,) on rank 0 and absent on rank 1", TREES),
    "new tree": ("`a` is float32 (4,) on rank 0 and absent on rank 1", TREES),
    "empty tree": ("an update without gradients on rank 1", "the call"),
    "assigned lr": ("`lr` is 0.5 on rank 0 and 0.25 on rank 1", ARGUMENTS),
    "schedule value": ("`lr` is 0.5 on rank 0 and 1.5 on rank 1", "the value of a schedule"),
    "step count": ("`step` is 8 on rank 0 and 9 on rank 1", "disagree in `step`"),
    "compilation": ("inside mx.compile", "inside mx.compile"),
    "invalid schedule": ("`lr` returned NaN", "schedule"),
    "infinite gradient": ("NonFiniteError", "a NaN or an infinity"),
}


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    files = launch_ranks(mismatched_rank.__name__, 3, tmp_path_factory.mktemp("mismatch"))
    return [pickle.loads(file.read_bytes()) for file in files]


def assert_step_rejected(outcome, expected_message):
    message, before, after = outcome
    assert expected_message in str(message)
    np.testing.assert_equal(after, before)


@parametrize_compiled
@pytest.mark.parametrize("case", MESSAGES)
def test_step_is_rejected_on_every_rank(rank_results, case, is_compiled):
    for results in rank_results:
        assert_step_rejected(results[is_compiled][case], MESSAGES[case][is_compiled])


@parametrize_compiled
def test_training_continues_after_rejected_steps(rank_results, is_compiled):
    velocities, expected = dict.fromkeys("abc", 0), dict.fromkeys("abc", 1.0)
    for names in ("abc", "a", "abc", "a", "abc", "abc", "abc"):
        for name in names:
            velocities[name] += 1
            expected[name] -= 0.5 * velocities[name] / (4 * len(names))
    for results in rank_results:
        for name, weight in results[is_compiled]["final weights"].items():
            np.testing.assert_allclose(weight, expected[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("case", "own_message", "other_message"),
    [
        ("failing step", "has dtype int32", "failed on rank 1"),
        ("rejected trace", "a gradient for `z`", "failed on another rank"),
        ("evaluation", TREES, TREES),
    ],
)
def test_error_on_one_rank_stops_all(rank_results, case, own_message, other_message):
    for rank, results in enumerate(rank_results):
        assert_step_rejected(results[case], own_message if rank == 1 else other_message)


@pytest.mark.parametrize("is_shapeless", [False, True])
def test_optimizers_in_one_compiled_step_do_not_interleave(rank_results, is_shapeless):
    for results in rank_results:
        local_model, _, global_model = results["several optimizers"][is_shapeless]
        np.testing.assert_equal(local_model, dict.fromkeys("abc", 1 - 0.5 * (1 + 2 + 3)))
        np.testing.assert_equal(global_model["a"], 1 - 0.5 * (1 + 2 + 3) / 4)


def test_functional_step_can_be_traced_repeatedly(rank_results):
    for results in rank_results:
        expected = [dict.fromkeys("abc", 1 - 0.5 * (1 + 2 + 3)), 3]
        np.testing.assert_equal(results["functional"], expected)


def test_state_with_conflicting_owners_is_not_saved(rank_results):
    for results in rank_results:
        assert_step_rejected(results["conflicting owners"], "`b` is both rank 1 and rank 0")
