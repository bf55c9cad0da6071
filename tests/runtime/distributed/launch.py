"""Runs a script as several local ranks of MLX's ring backend."""

import json
import os
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import mlx.core as mx

from optdsl.backends.native.primitive import load_primitive

_TIMEOUT_SECONDS = 300
_SOCKET_TIMEOUT = struct.pack("ll", 0, 1000)
"""A `timeval` of 1 ms."""


def list_free_addresses(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def launch_ranks(module, rank_count, output_directory, *arguments):
    """Run `module` and return each rank's output file. `mlx.launch` would poll on a whole core."""
    load_primitive()  # Otherwise each rank would compile it.
    host_file, log_file = output_directory / "hosts.json", output_directory / "log"
    host_file.write_text(json.dumps([[address] for address in list_free_addresses(rank_count)]))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with ExitStack() as stack:
        log, processes = stack.enter_context(log_file.open("w")), []
        for rank in range(rank_count):
            process = subprocess.Popen(
                [sys.executable, "-m", module, output_directory, *arguments],
                cwd=Path(__file__).parents[3],
                env=os.environ | {"MLX_HOSTFILE": str(host_file), "MLX_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        statuses = [process.wait(deadline - time.monotonic()) for process in processes]
    assert not any(statuses), log_file.read_text()
    return sorted(output_directory.glob("rank*"))


def join_group():
    """Return the group of all ranks, with its sockets made blocking.

    The ring backend polls non-blocking sockets, so a waiting rank would occupy a core.
    A call that times out gives EAGAIN, as a non-blocking one does.
    """
    inherited_descriptors = _list_socket_descriptors()
    group = mx.distributed.init(strict=True)
    for descriptor in _list_socket_descriptors() - inherited_descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connection.setsockopt(socket.SOL_SOCKET, option, _SOCKET_TIMEOUT)
            connection.setblocking(True)
    return group


def _list_socket_descriptors():
    return {int(path.name) for path in Path("/dev/fd").iterdir() if path.is_socket()}
