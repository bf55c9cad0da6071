"""Sharded runs on 2 and 3 ranks match one process. Checkpoints pass from 1 to 2 to 3 to 1 ranks."""

import math
import pickle

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests import emulator
from tests.runtime.distributed import sharded_rank
from tests.runtime.distributed.launch import launch_ranks

# Keeps these tests on one worker, so that the ranks are launched once.
pytestmark = pytest.mark.xdist_group("shard")
parametrize_rank_counts = pytest.mark.parametrize("rank_count", [2, 3])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directories = {
        rank_count: tmp_path_factory.mktemp(f"ranks{rank_count}-") for rank_count in (1, 2, 3)
    }
    with emulator.install_hooks():
        results = {"single process": sharded_rank.run_all_rules()}
    weights = sharded_rank.resume_all_rules(None, directories[1], 0)
    for rank_count in (2, 3):
        source = directories[rank_count - 1]
        (source / "weights").write_bytes(pickle.dumps(weights))
        files = launch_ranks(
            sharded_rank.__name__,
            rank_count,
            directories[rank_count],
            source,
            str(3 * rank_count - 3),
        )
        results[rank_count] = [pickle.loads(file.read_bytes()) for file in files]
        weights = results[rank_count][0]["resumed"]
    (directories[3] / "weights").write_bytes(pickle.dumps(weights))
    results["resumed"] = sharded_rank.resume_all_rules(directories[3], directories[1], 9)
    return results


def list_errors(rank_outputs):
    return [outputs["errors"] for outputs in rank_outputs]


def assert_trees_close(actual, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=0, atol=5e-6, err_msg=name, strict=True
        )


@parametrize_rank_counts
@pytest.mark.parametrize(("rule", "config"), sharded_rank.CASES, ids=str)
def test_every_rank_matches_single_process(results, rank_count, rule, config):
    first, *others = (rank["rules"][rule, str(config)] for rank in results[rank_count])
    for weights, expected in zip(first, results["single process"][rule, str(config)], strict=True):
        assert_trees_close(weights, expected)
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize("scenario", sharded_rank.SCENARIOS)
def test_scenario_matches_single_process(results, scenario):
    expected = sharded_rank.SCENARIOS[scenario]()
    for rank in results[2] + results[3]:
        assert_trees_close(rank["scenarios"][scenario], expected)


@pytest.mark.parametrize("rule", sharded_rank.OPTIMIZER_FACTORIES)
def test_checkpoint_resumes_at_any_rank_count(results, rule):
    uninterrupted = sharded_rank.run_training(
        sharded_rank.OPTIMIZER_FACTORIES[rule](),
        sharded_rank.EAGER_CONFIGS[0],
        sharded_rank.sample_tree(0),
        range(12),
    )
    assert_trees_close(results["resumed"][rule], uninterrupted)


@parametrize_rank_counts
def test_state_is_partitioned_evenly(results, rank_count):
    total_bytes = 8 * sum(map(math.prod, sharded_rank.SHAPES.values()))
    shard_bytes = [rank["errors"]["bytes"] for rank in results[rank_count]]
    assert sum(shard_bytes) == total_bytes
    assert max(shard_bytes) < 1.2 * total_bytes / rank_count


@parametrize_rank_counts
def test_warning_names_tensor_that_prevents_even_partition(results, rank_count):
    start = sharded_rank.sample_tree(0, {"huge": (100, 10), "tiny": (2,)})
    expected = sharded_rank.run_training(
        std.clipped(std.adamw(0.01)), sharded_rank.EAGER_CONFIGS[0], start, [2]
    )
    for errors in list_errors(results[rank_count]):
        assert ["`huge` is 100%" in message for message in errors["warnings"]] == [True]
        assert_trees_close(errors["dominant tensor"], expected)


@parametrize_rank_counts
def test_rank_mismatch_raises_recoverable_error(results, rank_count):
    for rank, errors in enumerate(list_errors(results[rank_count])):
        for case in ("first trees differ", "trees differ", "empty tree"):
            assert "disagree" in errors[case]
        assert ("`stray`" if rank == 1 else "failed on rank 1") in errors["unknown name"]
        assert ("has shape (3,)" if rank == 1 else "failed on rank 1") in errors["invalid shape"]
        assert "disagree" in errors["one rank saves"]
        assert "one rank's shard" in errors["shard loaded"]
        assert errors["step"] == 2


@parametrize_rank_counts
def test_unsupported_operations_on_shard_are_rejected(results, rank_count):
    for errors in list_errors(results[rank_count]):
        assert "cannot be pickled" in errors["pickled"]
        assert "one rank's shard" in errors["shard applied"]
        assert "no derivative" in errors["differentiated"]


def test_shard_option_requires_group():
    with pytest.raises(optdsl.Error, match="`shard` must be a group"):
        std.adamw(shard=2)
