"""When the result of a collective is evaluated, with `all_gather` mocked."""

import io
from types import SimpleNamespace

import mlx.core as mx
import pytest

from optdsl.runtime.distributed.collectives import Communicator
from optdsl.runtime.step_errors import MessagePart


@pytest.fixture
def ranks(monkeypatch):
    """Rank 0 of 2. The other rank sends the same data, through a `Concatenate` node."""
    monkeypatch.setattr(mx.distributed, "all_gather", lambda x, group: mx.concatenate([x, x]))
    return Communicator(SimpleNamespace(rank=lambda: 0, size=lambda: 2))


def has_pending_collective(array):
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "Concatenate" in graph.getvalue()


def test_eager_collective_is_evaluated_before_its_consumer(ranks):
    ranks.begin_step([])
    total = ranks.all_reduce(mx.array(3.0), is_sum=True, is_lazy=True)
    arrays = [mx.ones(2), mx.zeros(2)]
    ranks.all_gather_parameters(arrays, [[0], [1]])
    assert not any(map(has_pending_collective, [total, *arrays]))
    assert total.item() == 6 and arrays[1].tolist() == [1, 1]


def test_traced_collective_stays_in_graph(ranks):
    @mx.compile
    def sum_over_ranks(value):
        ranks.begin_step([value])
        total = ranks.all_reduce(value, is_sum=True, is_lazy=True)
        assert has_pending_collective(total)
        return total

    assert sum_over_ranks(mx.array(3.0)).item() == 6


@pytest.mark.parametrize(("has_failed", "expected"), [(False, 6), (True, 0)])
def test_traced_collective_is_skipped_after_failure(ranks, has_failed, expected):
    @mx.compile
    def sum_over_ranks(value, has_failed):
        ranks.begin_step([value])
        ranks.add_failure(has_failed, MessagePart(["reason"]))
        return ranks.all_reduce(value, is_sum=True, is_lazy=True)

    assert sum_over_ranks(mx.array(3.0), mx.array(has_failed)).item() == expected
