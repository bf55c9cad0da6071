"""Runs the updates of many parameters as generators, so that they share each collective.

The only collective is an all-gather. A reduction gathers the partial results and combines them on
every rank, so sums and maxima share a call, and a NaN propagates on every communication backend.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from optdsl.arrays.protocol import Array
from optdsl.backends.torch.sharding import Sharding
from optdsl.ir.ops import Op

_GLOBAL_REDUCERS: Mapping[Op, Callable[[Array], Array]] = {
    Op.GLOBAL_SUM: torch.sum,
    Op.GLOBAL_MAX: torch.amax,
}


class GatherRequest(NamedTuple):
    """Asks for `tensor` of every rank in `process_group`, stacked along a new first axis."""

    process_group: Any
    tensor: Array


class Contribution(NamedTuple):
    """Asks for the result of the global reduction at `site`."""

    site: str
    scalar: Array


type Task[T] = Generator[GatherRequest | Contribution, Array, T]


def gather_shards(shard: Array, sharding: Sharding) -> Task[Array]:
    """Return the whole tensor."""
    for split in reversed(sharding.splits):
        if missing_length := split.chunk_length - split.local_length:
            padding = [0, 0] * (shard.ndim - split.axis - 1) + [0, missing_length]
            shard = torch.nn.functional.pad(shard, padding)
        chunks = yield GatherRequest(sharding.mesh.get_group(split.mesh_dimension), shard)
        shard = torch.cat(chunks.unbind(), split.axis).narrow(split.axis, 0, split.length)
    return shard


def run_tasks[T](batches: Sequence[Sequence[Task[T]]], sites: Mapping[str, Op]) -> list[T]:
    """Return the result of each task. `sites` has the global reductions in execution order.

    The tasks of one batch share their collectives. They run until they finish or reach a global
    reduction before the next batch starts, which bounds the memory of their temporaries.
    """
    results: dict[Task[T], T] = {}
    waiting: dict[Task[T], Contribution] = {}

    def resume_tasks(replies: Mapping[Task[T], Array]) -> None:
        while replies:
            requests = {}
            for task, reply in replies.items():
                try:
                    request = task.send(reply)
                except StopIteration as stop:
                    results[task] = stop.value
                    continue
                if isinstance(request, Contribution):
                    waiting[task] = request
                else:
                    requests[task] = request
            replies = _run_all_gathers(requests)

    for batch in batches:
        resume_tasks(dict.fromkeys(batch))
    for site, op in sites.items():
        scalars = {
            task: request.scalar for task, request in waiting.items() if request.site == site
        }
        total = _GLOBAL_REDUCERS[op](stack_scalars(list(scalars.values())))
        for batch in batches:
            resume_tasks({task: total for task in batch if task in scalars})
    return [results[task] for batch in batches for task in batch]


def stack_scalars(scalars: Sequence[Array]) -> Array:
    """Return a vector on the device of the first of `scalars`."""
    device = scalars[0].device
    return torch.stack([scalar.to(device) for scalar in scalars])


def _run_all_gathers[Key](requests: Mapping[Key, GatherRequest]) -> dict[Key, Array]:
    """Run one collective for each process group and dtype."""
    buckets: dict[tuple[Any, torch.dtype], dict[Key, Array]] = {}
    for key, (process_group, tensor) in requests.items():
        buckets.setdefault((process_group, tensor.dtype), {})[key] = tensor
    replies = {}
    for (process_group, _), tensors in buckets.items():
        local = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
        gathered = local.new_empty(process_group.size(), len(local))
        torch.distributed.all_gather(list(gathered), local, process_group)
        parts = gathered.split([tensor.numel() for tensor in tensors.values()], 1)
        for (key, tensor), part in zip(tensors.items(), parts, strict=True):
            replies[key] = part.reshape(len(part), *tensor.shape)
    return replies
