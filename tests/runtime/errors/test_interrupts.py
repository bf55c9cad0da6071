"""Signals and other threads see a whole step or none of it."""

import faulthandler
import io
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from optdsl.runtime import engine, progress
from optdsl.trees.flattened_tree import FlattenedTree
from tests.support.assertions import snapshot_bytes
from tests.support.backend_configs import BackendConfig
from tests.support.training import cpu_device  # noqa: F401

pytestmark = pytest.mark.usefixtures("cpu_device")
# An eager step donates its inputs only above 256 KiB.
SHAPES = {"weight": (8, 6), "bias": (30_000,)}


def make_tree(config, seed):
    random = np.random.default_rng(seed)
    return config.copy_arrays({k: random.standard_normal(s, np.float32) for k, s in SHAPES.items()})


def interrupt_at_call(call_index, function):
    """Run `function`, raising SIGINT at its `call_index`-th call or return. Says if it was."""
    remaining = call_index

    def count_event(frame, event, argument):
        nonlocal remaining
        if (remaining := remaining - 1) == 0:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count_event)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("library", ["numpy", "mlx"])
@pytest.mark.parametrize("rule", [std.muon_adamw, std.adamw], ids=lambda rule: rule.name)
def test_interrupted_run_equals_unbroken_run(library, rule):
    config, handler = BackendConfig("native", library), signal.getsignal(signal.SIGINT)
    gradients, (model, expected_model) = make_tree(config, 1), (make_tree(config, 0) for _ in "ab")
    optimizer, reference = rule(), rule()
    # A rule that reads `role` is specialized again in its second step, with thousands of calls.
    warm_up_count = 2 if rule.name == "muon_adamw" else 1
    for _ in range(warm_up_count):
        optimizer.update(model, gradients)
    for call_index in range(1, 700, 7):
        interrupt_at_call(call_index, lambda: optimizer.update(model, gradients))
        while reference.step < optimizer.step:
            reference.update(expected_model, gradients)
        assert snapshot_bytes(model) == snapshot_bytes(expected_model), call_index
        assert signal.getsignal(signal.SIGINT) is handler
    assert optimizer.step > warm_up_count + 2
    assert snapshot_bytes(optimizer.state_dict()) == snapshot_bytes(reference.state_dict())


def test_signal_during_step_is_delivered_after_it(monkeypatch):
    config, steps = BackendConfig("native", "mlx"), []
    optimizer, assign_parameters = std.adamw(), FlattenedTree.assign_parameters

    def assign_with_signal(flattened):
        signal.raise_signal(signal.SIGUSR1)
        assign_parameters(flattened)

    monkeypatch.setattr(FlattenedTree, "assign_parameters", assign_with_signal)
    previous = signal.signal(signal.SIGUSR1, lambda *_: steps.append(optimizer.step.item()))
    try:
        optimizer.update(make_tree(config, 0), make_tree(config, 1))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert set(steps) == {1}


@pytest.mark.parametrize("rule", [std.muon_adamw, std.adamw], ids=lambda rule: rule.name)
def test_array_read_by_another_thread_during_update_never_changes(rule, monkeypatch):
    config, readings = BackendConfig("native", "mlx"), []
    model, expected, gradients = make_tree(config, 0), make_tree(config, 0), make_tree(config, 1)
    rule().update(expected, gradients)
    assign_parameters = FlattenedTree.assign_parameters

    def read_weight():
        readings.append((model["weight"], np.array(model["weight"])))

    with ThreadPoolExecutor(1) as pool:

        def assign_then_read(flattened):
            assign_parameters(flattened)
            pool.submit(read_weight).result()

        monkeypatch.setattr(FlattenedTree, "assign_parameters", assign_then_read)
        rule().update(model, gradients)
    for array, values in readings:
        np.testing.assert_array_equal(array, values)
    assert snapshot_bytes(model) == snapshot_bytes(expected)


def test_idle_thread_does_not_prevent_donation():
    config, optimizer = BackendConfig("native", "mlx"), std.adamw()
    model, gradients = make_tree(config, 0), make_tree(config, 1)
    address = np.asarray(model["weight"]).ctypes.data
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        optimizer.update(model, gradients)
    assert np.asarray(model["weight"]).ctypes.data == address


@pytest.mark.parametrize("library", ["numpy", "mlx"])
def test_threads_share_one_optimizer_in_functional_api(library):
    config, optimizer = BackendConfig("native", library), std.lamb()

    def train_model(seed):
        with mx.stream(mx.new_stream(mx.cpu)):
            model, gradients = make_tree(config, seed), make_tree(config, seed + 1)
            state = optimizer.init_state(model)
            for _ in range(30):
                model, state = optimizer.apply(gradients, model, state)
            return snapshot_bytes(model)

    expected = list(map(train_model, range(3)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train_model, range(3))) == expected


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_compilation_is_announced_on_terminal(is_terminal, monkeypatch):
    stream, is_written = io.StringIO(), threading.Event()
    write_text, create_executable = stream.write, engine.Executable
    stream.isatty = lambda: is_terminal
    stream.write = lambda text: (write_text(text), is_written.set())

    def compile_slowly(*arguments):
        is_written.wait(10 * is_terminal)
        return create_executable(*arguments)

    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_NOTICE_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(engine, "Executable", compile_slowly)
    std.sgd(backend="numpy").update([np.zeros(2)], [np.ones(2)])
    assert ("compiling `sgd`" in stream.getvalue()) == is_terminal


def test_step_keeps_c_level_signal_handler(tmp_path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (path := tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            std.sgd(backend="numpy").update([np.zeros(2)], [np.ones(2)])
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, previous)
    assert "test_step_keeps_c_level_signal_handler" in path.read_text()
