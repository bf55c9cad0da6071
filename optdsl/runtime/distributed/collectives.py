"""The collectives of a sharded optimizer. All use `all_gather`, which every MLX backend has.

Each rank combines what it has gathered in the same order, so all ranks get the same bits.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.registry import make_conditional
from optdsl.diagnostics.errors import Error, UnavailableError
from optdsl.runtime.distributed.signature import (
    Field,
    Signature,
    Status,
    describe_call,
    describe_difference,
    list_header_words,
)
from optdsl.runtime.distributed.trace_order import TRACE_ORDER
from optdsl.runtime.step_errors import MessagePart, StepFailure

# MLX's shapes have 32 bits.
_MAX_MESSAGE_BYTES = 1 << 26
_MAX_BUCKET_ELEMENTS = 1 << 30
_EAGER_OR_COMPILED = "whether the call is inside mx.compile"


class Communicator:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._previous_results: list[Array] = []
        self.traced_inputs: list[Array] = []
        self.is_header_due = False
        """The other ranks expect a header as this rank's next message."""
        self.has_failed: Array = None
        """In a trace, whether any of `failures` holds, which skips the remaining collectives."""
        self.failures: list[StepFailure] = []
        """Each has the same value on all ranks."""

    @property
    def is_traced(self) -> bool:
        return bool(self.traced_inputs)

    def check_ranks_match(
        self, call: str | None, description: str, signature: Signature | None = None
    ) -> None:
        """Raise on every rank unless all pass the same `call` and `signature`.

        A rank that has failed passes None as `call`, and then raises its own error.
        """
        self.is_header_due = False
        signature = {**(signature or {}), Field.CALL: describe_call(call or "")}
        header = list_header_words(Status.FAILED if call is None else Status.EAGER, signature)
        rows = self._all_gather_on_host(np.array(header, np.int32))
        if call is None:
            return
        for rank in np.flatnonzero(rows[:, 0] == Status.FAILED):
            raise Error(f"{description} failed on rank {rank}")
        # Every rank selects the same difference, so all take part in `all_gather_bytes`.
        for column, rank in np.argwhere((rows != rows[0]).T):
            difference = _EAGER_OR_COMPILED
            if column:
                field = list(Field)[column - 1]
                message = json.dumps(signature[field].values if field in signature else {})
                values = list(map(json.loads, self.all_gather_bytes(message.encode())))
                difference = f"{description}: {describe_difference((0, int(rank)), values)}"
            raise Error(f"ranks 0 and {rank} disagree in {difference}")

    def compare_in_graph(self, signature: Signature, words: Mapping[Field, Array]) -> None:
        """The traced `check_ranks_match`. `words` replace fields that change between calls."""
        constants = zip([None, *Field], list_header_words(Status.COMPILED, signature), strict=True)
        header = [words[key] if key and key in words else mx.array(x) for key, x in constants]
        rows = self.all_gather(mx.stack(header).astype(mx.int32))
        has_raised = (rows[:, :1] == int(Status.FAILED)).any(axis=0)
        conditions = mx.concatenate([has_raised, (rows != rows[0]).any(axis=0)])
        reasons = [f"the ranks disagree in {subject}" for subject in (_EAGER_OR_COMPILED, *Field)]
        reason = MessagePart(["it failed on another rank", *reasons], conditions.argmax())
        self.add_failure(conditions.any(), reason)

    def share_failure(self, has_failed: Array | None, reason: str) -> None:
        """Skip the rest of a traced step on all ranks if `has_failed` is true on any."""
        flags = self.all_gather(mx.array(has_failed is not None and has_failed).reshape(1))
        self.add_failure(flags.any(), MessagePart([reason]))

    def add_failure(self, has_failed: Array, reason: MessagePart) -> None:
        """Skip the rest of a traced step if `has_failed`, which must be the same on all ranks."""
        message = [MessagePart(["the update was skipped, because "]), reason]
        self.failures.append(StepFailure(has_failed, message))
        self.has_failed = has_failed if len(self.failures) == 1 else self.has_failed | has_failed

    def begin_step(self, traced_inputs: list[Array]) -> None:
        """Make the step's collectives depend on `traced_inputs`, which is empty outside a trace.

        Any collectives that produce those then run first on every rank.
        """
        self.traced_inputs, self.failures = traced_inputs, []
        self.has_failed = mx.array(False) if traced_inputs else None
        self._previous_results = []
        if traced_inputs:
            dependencies = [*traced_inputs, *TRACE_ORDER.list_dependencies()]
            self._previous_results = [mx.depends(traced_inputs[0], dependencies)]

    def end_step(self) -> None:
        """Release the step's arrays."""
        self.begin_step([])
        self.is_header_due = False

    def order_after_collectives(self, array: Array) -> Array:
        """Return `array` with a dependency on the step's collectives so far."""
        return mx.depends(array, self._previous_results) if self._previous_results else array

    def all_reduce(self, local_value: Any, is_sum: bool, is_lazy: bool) -> Any:
        """Return the sum or the maximum over all ranks. A lazy one stays in MLX's graph."""
        if is_lazy:
            values = self.all_gather(mx.array(local_value, mx.float32).reshape(1))
            return values.sum() if is_sum else values.max()
        values = self.all_gather_floats([float(local_value)])
        total = values.sum() if is_sum else values.max()
        return mx.array(total, local_value.dtype) if isinstance(local_value, mx.array) else total

    def all_reduce_max(self, counts: Sequence[Array], is_lazy: bool) -> Array:
        """Return the maximum over all ranks of each of these integers."""
        if is_lazy:
            # A skipped collective gives zeros, and then the counts must not decrease.
            local_counts = mx.stack(list(counts))
            return mx.maximum(self.all_gather(local_counts).max(axis=0), local_counts)
        return self._all_gather_on_host(np.array(list(map(int, counts)), np.int32)).max(axis=0)

    def all_gather_parameters(
        self, arrays: list[Array], indices_by_rank: Sequence[Sequence[int]]
    ) -> None:
        """Replace each of `arrays` by that of the rank which owns its index."""
        dtypes = {arrays[index].dtype for indices in indices_by_rank for index in indices}
        for dtype in sorted(dtypes, key=str):
            queues = [
                [i for i in indices if arrays[i].dtype == dtype] for indices in indices_by_rank
            ]
            while any(queues):
                buckets = [self._pop_bucket(arrays, queue) for queue in queues]
                self._all_gather_buckets(arrays, buckets, dtype)

    def all_gather_floats(self, values: Sequence[float]) -> np.ndarray:
        """Return a row from each rank. A GPU has no float64, so the values are sent as bytes."""
        message = np.array(values, np.float64).view(np.uint8)
        return self._all_gather_on_host(message).view(np.float64)

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's `message`."""
        lengths = self._all_gather_on_host(np.array([len(message)], np.int64)).ravel().tolist()
        buffers = [bytearray() for _ in lengths]
        for start in range(0, max(lengths), _MAX_MESSAGE_BYTES):
            chunk_size = min(_MAX_MESSAGE_BYTES, max(lengths) - start)
            chunk = message[start : start + chunk_size].ljust(chunk_size)
            rows = self._all_gather_on_host(np.frombuffer(chunk, np.uint8))
            for buffer, row in zip(buffers, rows, strict=True):
                buffer += row.tobytes()
        pairs = zip(buffers, lengths, strict=True)
        return [bytes(memoryview(buffer)[:length]) for buffer, length in pairs]

    def all_gather(self, vector: Array) -> Array:
        """Return a row from each rank."""
        # A lazy graph could run collectives in another order on each rank, so each one depends on
        # the one before.
        gathered = mx.distributed.all_gather(self.order_after_collectives(vector), group=self.group)
        if self.is_traced:
            gathered = _make_conditional(gathered, ~self.has_failed)
        else:
            # The collective runs on the CPU stream. A GPU consumer in the same graph would wait
            # for the network inside a command buffer, which Metal aborts after about 5 seconds.
            mx.eval(gathered)
        self._previous_results = [gathered]
        return gathered.reshape(self.size, -1)

    def _all_gather_on_host(self, vector: np.ndarray) -> np.ndarray:
        gathered = mx.distributed.all_gather(mx.array(vector), group=self.group)
        return np.array(gathered).reshape(self.size, -1)

    def _pop_bucket(self, arrays: list[Array], queue: list[int]) -> list[int]:
        """Remove from `queue` as many indices as fit in one message, and at least one."""
        ends = np.cumsum([arrays[index].size for index in queue])
        count = max(int(np.searchsorted(ends, _MAX_BUCKET_ELEMENTS // self.size)), 1)
        bucket, queue[:count] = queue[:count], []
        return bucket

    def _all_gather_buckets(
        self, arrays: list[Array], buckets: list[list[int]], dtype: mx.Dtype
    ) -> None:
        sizes = [sum(arrays[index].size for index in bucket) for bucket in buckets]
        local_vectors = [arrays[index].reshape(-1) for index in buckets[self.rank]]
        padding = mx.zeros(max(sizes) - sizes[self.rank], dtype)
        rows = self.all_gather(mx.concatenate([*local_vectors, padding]))
        for rank, bucket in enumerate(buckets):
            row, start = rows[rank], 0
            for index in bucket:
                end = start + arrays[index].size
                arrays[index], start = row[start:end].reshape(arrays[index].shape), end


def _make_conditional(collective: Array, condition: Array) -> Array:
    """Return `collective` as a node that sends nothing and gives zeros unless `condition`."""
    try:
        return make_conditional(collective, condition)
    except UnavailableError as error:
        raise UnavailableError(
            f"a sharded update must be called outside mx.compile here, because {error}"
        ) from None
