"""The macOS code paths, run on any system with the platform's interfaces mocked."""

import ctypes
import errno
import fcntl
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import optdsl
from optdsl.backends.native import macos, thread_pool, toolchain
from optdsl.diagnostics.errors import UnavailableError

# Tasks on a worker outlast the caller's spin, so the caller blocks on the condition variable.
POOL_DRIVER = """
static pthread_t caller;
static atomic_long finished_count;

static void run_task(const void *argument, int64_t index) {
    const long nanoseconds = pthread_equal(pthread_self(), caller) ? 100000 : 2000000;
    nanosleep(&(struct timespec){0, nanoseconds}, NULL);
    finished_count++;
}

int count_complete_batches(int batch_count) {
    const Task tasks[] = {{run_task}, {run_task}, {run_task}, {run_task}};
    const TaskBatch batch = {tasks, 4, 3};
    int complete_count = 0;
    caller = pthread_self();
    while (batch_count--) {
        finished_count = 0;
        od_run_batches(&batch, 1);
        complete_count += finished_count == 4;
    }
    return complete_count;
}
"""


@pytest.fixture
def sysctl_values(monkeypatch):
    """Mock macOS, and return a dict of the kernel variables that `sysctlbyname` reads."""
    values = {}

    def sysctlbyname(name, buffer, size_reference, *_):
        if (value := values.get(name.decode())) is None:
            return -1
        data = bytes(ctypes.c_int(value)) if isinstance(value, int) else value.encode() + b"\0"
        buffer.raw, size_reference._obj.value = data, len(data)
        return 0

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    for name in ("count_performance_cores", "_has_developer_tools"):
        monkeypatch.setattr(macos, name, getattr(macos, name).__wrapped__)
    return values


@pytest.mark.parametrize(
    ("levels", "process_count", "expected"),
    [
        ({"Performance": 8, "Efficiency": 4}, 12, 8),
        ({"Super": 6, "Performance": 12}, 18, 18),
        ({"Performance": 8, "Efficiency": 4}, 2, 2),
        ({}, 12, 12),
    ],
)
def test_efficiency_cores_get_no_thread(
    sysctl_values, monkeypatch, levels, process_count, expected
):
    monkeypatch.delenv("OPTDSL_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: process_count, raising=False)
    for index, (name, core_count) in enumerate(levels.items()):
        sysctl_values["hw.nperflevels"] = index + 1
        sysctl_values[f"hw.perflevel{index}.name"] = name
        sysctl_values[f"hw.perflevel{index}.logicalcpu"] = core_count
    assert thread_pool.get_thread_count() == expected


def test_threads_are_counted_without_process_cpu_count(sysctl_values, monkeypatch):
    monkeypatch.delenv("OPTDSL_NUM_THREADS", raising=False)
    monkeypatch.delattr(os, "process_cpu_count", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    assert thread_pool.get_thread_count() == 3


def test_cache_key_depends_on_processor_and_not_hostname(sysctl_values, monkeypatch):
    def get_key(brand, hostname):
        sysctl_values["machdep.cpu.brand_string"] = brand
        monkeypatch.setattr("platform.node", lambda: hostname)
        return toolchain._identify_processor.__wrapped__()

    assert get_key("M3", "home") == get_key("M3", "office") != get_key("M4", "home")


@pytest.mark.parametrize(
    ("script", "compiler_path", "is_accepted"),
    [
        ("echo /", "/usr/bin/cc", True),
        ("exit 2", "/usr/bin/cc", False),
        ("echo /deleted/Xcode.app", "/usr/bin/cc", False),
        ("exit 2", "/opt/homebrew/bin/cc", True),
    ],
)
def test_system_compiler_needs_developer_tools(
    sysctl_values, monkeypatch, tmp_path, script, compiler_path, is_accepted
):
    (command := tmp_path / "xcode-select").write_text(f"#!/bin/sh\n{script}\n")
    command.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("shutil.which", lambda _: compiler_path)
    if is_accepted:
        assert toolchain.find_compiler() == [compiler_path]
    else:
        with pytest.raises(UnavailableError, match="xcode-select --install"):
            toolchain.find_compiler()


def test_thread_pool_finishes_each_batch_without_sched_yield():
    source = toolchain.read_prelude("operands.h", "thread_pool.c").replace(
        "#ifdef __APPLE__", "#pragma GCC poison sched_yield\n#if 1"
    )
    assert "poison" in source
    (library,) = toolchain.compile_libraries([source + POOL_DRIVER])
    assert library.count_complete_batches(100) == 100


@pytest.mark.parametrize("is_supported", [True, False])
def test_save_state_requests_full_fsync(monkeypatch, tmp_path, is_supported):
    optimizer, path, requests = optdsl.std.adam(), tmp_path / "state.safetensors", []
    optimizer.update([np.ones(3, np.float32)], [np.ones(3, np.float32)])

    def record_request(descriptor, command):
        requests.append((os.fstat(descriptor).st_ino, command))
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_request)
    optimizer.save_state(path)
    assert requests == [(path.stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]
