"""Orders the sharded steps of one `mx.compile` trace, such as those of two optimizers.

MLX evaluates independent parts of a graph in an order that depends on the graph, which differs
between ranks. So each traced step depends on the one before it, but only within the same trace.
MLX has no identifier for a trace. It does drop the Python objects of a trace's inputs and outputs
when the trace ends, so a weak reference to one of them shows whether the trace is still running.
"""

import threading
import weakref

from optdsl.arrays.protocol import Array


class _TraceOrder(threading.local):
    def __init__(self) -> None:
        self._last_step: tuple[weakref.ref[Array], Array] | None = None

    def record_step(self, final_node: Array, traced_array: Array) -> None:
        """`traced_array` is an input or an output of the running trace."""
        self._last_step = (weakref.ref(traced_array), final_node)

    def list_dependencies(self) -> list[Array]:
        """Return the final node of the running trace's latest step, if it has had one."""
        if self._last_step and self._last_step[0]() is None:
            self.clear_steps()
        return [self._last_step[1]] if self._last_step else []

    def clear_steps(self) -> None:
        self._last_step = None


TRACE_ORDER = _TraceOrder()
