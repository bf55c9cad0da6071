"""The MLX primitive: results, donation, lifetime, and the fallback to the `mlx` backend."""

import gc
import signal
import textwrap
import threading
import weakref

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.backends.native import primitive
from optdsl.backends.native.batches import batch_runner
from optdsl.diagnostics import errors
from tests.emulator import graph
from tests.fault_injection import processes
from tests.support.aliases import ALIAS_FACTORIES
from tests.support.assertions import assert_allclose, run_reference_adamw, snapshot_bytes
from tests.support.backend_configs import to_mlx
from tests.support.training import MODES, cpu_device, make_random_tree, make_step_function  # noqa: F401

pytestmark = pytest.mark.usefixtures("cpu_device")
parametrize_modes = pytest.mark.parametrize("mode", MODES)

SHAPES = {"large": (600, 500), "a": (7, 5), "b": (5, 7), "bias": (5,), "scalar": ()}
# Three segments, with packs in each.
DEEP_SHAPES = {f"w{index}": (240, 250) if index % 3 else (520, 520) for index in range(50)}
RULES = {
    "adamw": lambda **options: std.adamw(0.1, **options),
    "int8": lambda **options: std.clipped(std.lion(0.1), state_dtype="int8", **options),
    "adafactor": lambda **options: std.adafactor(**options),
    "accumulated": lambda **options: std.accumulate(std.lamb(0.1), k=2, **options),
    "muon": lambda **options: std.muon_adamw(0.1, **options),
}


def get_address(array):
    return np.asarray(array).ctypes.data


def assert_matches_numpy(make_optimizer, shapes, mode, dtype=np.float32):
    """The same kernels run on NumPy arrays, so the bits are equal."""
    expected, reference = make_random_tree(shapes, 0, dtype), make_optimizer()
    actual, optimizer = to_mlx(expected), make_optimizer()
    run_step = make_step_function(optimizer, actual, mode)
    for seed in range(1, 5):
        reference.update(expected, grads := make_random_tree(shapes, seed, dtype))
        run_step(to_mlx(grads))
    assert optimizer.last_backend == "native"
    assert snapshot_bytes([actual, optimizer.state_dict()]) == snapshot_bytes(
        [expected, reference.state_dict()]
    )


@parametrize_modes
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_results_match_numpy_arrays_bitwise(rule, dtype, mode):
    assert_matches_numpy(RULES[rule], SHAPES, mode, dtype)


@parametrize_modes
@pytest.mark.parametrize("rule", ["accumulated", "int8"])
def test_segments_share_counters_and_reductions(rule, mode):
    assert_matches_numpy(RULES[rule], DEEP_SHAPES, mode)


@pytest.mark.parametrize(("is_clipped", "node_count"), [(False, 3), (True, 1)])
def test_graph_has_one_node_for_each_segment(is_clipped, node_count):
    optimizer = std.clipped(std.adamw()) if is_clipped else std.adamw()
    params = to_mlx(make_random_tree(DEEP_SHAPES, 0))
    nodes = graph.list_fused_primitives(
        optimizer.apply, params, params, optimizer.init_state(params)
    )
    names = [node.name for node in nodes if node.name != "ExtractResults"]
    assert names.count("FusedUpdate") == node_count
    assert len(names) == node_count + 1, "the only other node counts the step"


@parametrize_modes
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_buffers_are_donated(rule, mode):
    params, optimizer = to_mlx(make_random_tree(SHAPES, 0)), RULES[rule]()
    run_step, grads = (
        make_step_function(optimizer, params, mode),
        to_mlx(make_random_tree(SHAPES, 1)),
    )
    run_step(grads)
    run_step(grads)
    address, resident_bytes = get_address(params["large"]), mx.get_active_memory()
    mx.reset_peak_memory()
    run_step(grads)
    assert get_address(params["large"]) == address
    assert mx.get_peak_memory() - resident_bytes < 4096


def test_parameters_are_donated_after_the_backward_pass():
    model, optimizer = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))), std.sgd(0.01)
    state = [model.state, optimizer.state]

    def train_step(x):
        optimizer.update(model, nn.value_and_grad(model, lambda: model(x).mean())()[1])

    train_step, addresses = mx.compile(train_step, inputs=state, outputs=state), []
    for _ in range(5):
        train_step(mx.ones((64, 512)))
        mx.eval(state)
        addresses.append([get_address(layer.weight) for layer in model.layers])
    assert addresses[2] == addresses[3] == addresses[4]


@pytest.mark.parametrize("alias_kind", ALIAS_FACTORIES)
def test_compiled_step_leaves_referenced_arrays_unchanged(alias_kind):
    initial, create_alias = make_random_tree(SHAPES, 0), ALIAS_FACTORIES[alias_kind]
    params, optimizer = to_mlx(initial), std.adamw(0.1)
    run_step = make_step_function(optimizer, params)
    for _ in range(2):
        run_step(to_mlx(initial))
    expected, alias = (
        np.array(create_alias(mx.array(np.array(params["large"])))),
        create_alias(params["large"]),
    )
    run_step(to_mlx(initial))
    assert snapshot_bytes(np.array(alias)) == snapshot_bytes(expected)
    assert_allclose(
        params["large"], run_reference_adamw(initial["large"], [initial["large"]] * 3, 0.1)
    )


VIEWS = {
    "transposed": lambda x: mx.contiguous(x.transpose(2, 0, 1)).transpose(1, 2, 0),
    "reversed": lambda x: mx.contiguous(x[::-1, :, ::-1])[::-1, :, ::-1],
    "sliced": lambda x: mx.concatenate([x, x], axis=1)[:, : x.shape[1]],
    "broadcast": lambda x: mx.broadcast_to(x[:1, :, :1], x.shape),
    "misaligned": lambda x: (
        mx.pad(x.reshape(-1).view(mx.uint8), (1, 0))[1:].view(x.dtype).reshape(x.shape)
    ),
}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_operands_match_contiguous_ones(view, dtype, mode):
    weights, grad = (
        VIEWS[view](to_mlx(make_random_tree({"w": (3, 45, 70)}, seed, dtype))["w"])
        for seed in (0, 1)
    )
    expected, params = {"w": np.array(weights, order="C")}, {"w": weights}
    reference, run_step = std.sgd(0.25), make_step_function(std.sgd(0.25), params, mode)
    del weights
    for _ in range(4):
        reference.update(expected, {"w": np.array(grad)})
        run_step({"w": grad})
    assert snapshot_bytes(params) == snapshot_bytes(expected)


@pytest.mark.parametrize("shapeless", [False, True])
def test_functional_api_and_transforms_use_the_primitive(shapeless):
    optimizer, clip = std.adamw(0.1), std.clip_by_global_norm(1.0)
    initial = make_random_tree(SHAPES, 0)

    def run_two_steps(grads, params, state):
        grads, _ = clip.transform(grads)
        for _ in range(2):
            params, state = optimizer.apply(grads, params, state)
        return params

    params = to_mlx(initial)
    arguments = (params, params, optimizer.init_state(params))
    names = [node.name for node in graph.list_fused_primitives(run_two_steps, *arguments)]
    assert names.count("FusedUpdate") == 3
    actual = mx.compile(run_two_steps, shapeless=shapeless)(*arguments)
    norm = np.sqrt(sum(np.sum(x.astype(np.float64) ** 2) for x in initial.values()))
    for name, x in initial.items():
        assert_allclose(actual[name], run_reference_adamw(x, [x / norm] * 2, 0.1))
    assert snapshot_bytes(params) == snapshot_bytes(initial)


def test_compiled_initializer_keeps_its_random_keys():
    initializer = optdsl.loads("initializer jitter():\n    return param + uniform()").jitter(seed=1)
    first, second = (mx.compile(lambda x, name=name: initializer(x, name)) for name in "ab")
    actual = [function(mx.zeros(9)) for function in (first, second, first)]
    assert snapshot_bytes(actual) == snapshot_bytes(
        [initializer(np.zeros(9, "f"), name) for name in "aba"]
    )


def test_shapeless_step_uses_changed_hyperparameters():
    params, optimizer = {"w": mx.zeros(3), "b": mx.zeros(2)}, std.sgd(1)
    run_step, total = make_step_function(optimizer, params, "shapeless"), 0
    # More changes than one digit of the trace counter holds.
    for index in range(12):
        optimizer.maximize = index % 2 == 1
        optimizer.learning_rate = (lambda step, rate=float(index): rate) if index % 3 else index
        for _ in range(2):
            run_step({"w": mx.ones(3), "b": mx.ones(2)})
        total += 2 * index * (1 if index % 2 else -1)
        assert_allclose(params["w"], total)


def test_graph_outlives_its_optimizer_and_then_frees_it():
    optimizer = std.muon(0.1)
    params = to_mlx(make_random_tree({"w": (4, 3)}, 0))
    expected = std.muon(0.1).apply_gradients(params, params)
    actual, _ = mx.compile(optimizer.apply)(params, params, optimizer.init_state(params))
    step = weakref.ref(optimizer._engine.last_executable.runner._bindings[0].step)
    del optimizer, _
    gc.collect()
    assert step() is not None
    assert snapshot_bytes(actual) == snapshot_bytes(expected)
    mx.synchronize()
    std.sgd().update(params, expected)
    gc.collect()
    assert step() is None


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("warm_up_count", [0, 3])
def test_interrupt_during_extern_call_updates_every_parameter(mode, warm_up_count, monkeypatch):
    expected, reference = make_random_tree(SHAPES, 0), RULES["muon"]()
    actual, grads = to_mlx(expected), make_random_tree(SHAPES, 1)
    run_step, run_extern_call = (
        make_step_function(RULES["muon"](), actual, mode),
        batch_runner.BatchRunner._run_extern_call,
    )
    interrupts = []

    def run_with_interrupt(*arguments):
        if interrupts:
            signal.raise_signal(interrupts.pop())
        run_extern_call(*arguments)

    monkeypatch.setattr(batch_runner.BatchRunner, "_run_extern_call", run_with_interrupt)
    for _ in range(warm_up_count):
        run_step(to_mlx(grads))
    interrupts.append(signal.SIGINT)
    # A finalizer that the collector runs would swallow the exception.
    gc.collect()
    with pytest.raises(KeyboardInterrupt):
        run_step(to_mlx(grads))
    for _ in range(warm_up_count + 1):
        reference.update(expected, grads)
    assert snapshot_bytes(actual) == snapshot_bytes(expected)


@pytest.mark.parametrize(("mode", "error"), [("eager", MemoryError), ("compiled", RuntimeError)])
def test_failed_extern_call_is_raised_and_not_repeated(mode, error, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(batch_runner.BatchRunner, "_run_extern_call", raise_memory_error)
    params = to_mlx(make_random_tree(SHAPES, 0))
    with pytest.raises(error, match="out of memory"):
        make_step_function(RULES["muon"](), params, mode)(to_mlx(make_random_tree(SHAPES, 1)))
    if mode == "compiled":
        with pytest.raises(RuntimeError, match="cannot be repeated"):
            mx.eval(params)


SCENARIOS = {
    "subinterpreter": "import _interpreters as api; api.destroy(api.create()); run_steps()",
    "fork": """
        run_steps()
        if not (child := os.fork()):
            signal.alarm(30), run_steps(), os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """,
    "reader thread": """
        thread = threading.Thread(target=lambda: [np.array(params[0]) for _ in range(3000)])
        thread.start(), run_steps(100), thread.join()
    """,
}


@pytest.mark.skipif(mx.is_available(mx.gpu), reason="a GPU's context does not survive fork")
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_extern_calls_run_with_forks_threads_and_subinterpreters(scenario):
    script = """
        import signal, threading, mlx.core as mx
        params, grads = ([mx.array(np.eye(30, 4000, dtype="f"))] for _ in range(2))
        optimizer = std.muon()
        def run_steps(step_count=4):
            for _ in range(step_count):
                optimizer.update(params, grads)
    """
    parts = (script, SCENARIOS[scenario], "print(optimizer.last_backend)")
    output = processes.run_script("\n".join(map(textwrap.dedent, parts)), OPENBLAS_NUM_THREADS=1)
    assert output.splitlines()[-1] == "native"


def test_fast_path_retains_no_buffer_of_model_size():
    optimizer, params, sizes = std.sgd(), [mx.zeros(1 << 20)], []
    for _ in range(5):
        params = optimizer.apply_gradients([params[0] + 1], params)
        mx.synchronize()
        sizes.append(mx.get_active_memory())
    assert max(sizes) - sizes[0] < 1 << 20


def test_array_read_by_another_thread_does_not_change():
    params, optimizer = {"w": mx.zeros(1 << 16)}, std.sgd(1)
    grads, finished, outcomes = {"w": mx.ones(1 << 16)}, threading.Event(), []
    mx.eval(params, grads)

    def compare_reads():
        while not finished.is_set():
            alias = params["w"]
            before = np.array(alias)
            finished.wait(1e-4)
            outcomes.append(np.ptp(before) == 0 and np.array_equal(before, alias))
            del alias
            finished.wait(1e-4)

    reader = threading.Thread(target=compare_reads)
    reader.start()
    while len(outcomes) < 50 and reader.is_alive():
        optimizer.update(params, grads)
    finished.set()
    reader.join()
    assert len(outcomes) >= 50 and all(outcomes)


INJECTED_FAULTS = {
    "failed its self-test": ("prelude", "return array.is_donatable() &&", "return"),
    "C\\+\\+20 compiler": ("prelude", "#include <algorithm>", "#error no such API"),
    "unknown layout": ("layout", "", ""),
}


@pytest.mark.parametrize("reason", INJECTED_FAULTS)
def test_unavailable_primitive_falls_back_to_mlx_backend(reason, monkeypatch):
    (kind, old, new), read_prelude = INJECTED_FAULTS[reason], primitive.read_prelude
    if kind == "layout":
        monkeypatch.setattr(primitive, "_describe_array_layout", str)
    monkeypatch.setattr(primitive, "read_prelude", lambda *n: read_prelude(*n).replace(old, new))
    outcome = primitive._try_load_primitive.__wrapped__()
    monkeypatch.setattr(primitive, "_try_load_primitive", lambda: outcome)
    monkeypatch.setattr(errors, "_warned", set())
    initial = make_random_tree({"a": (7, 5), "b": (5, 7)}, 0)
    params, optimizer = to_mlx(initial), std.adamw(0.1)
    optimizer.init(params)
    run_step = make_step_function(optimizer, params)
    with pytest.warns(optdsl.OptdslWarning, match=reason):
        for _ in range(3):
            run_step(to_mlx(initial))
    assert optimizer.last_backend == "mlx"
    for name, x in initial.items():
        assert_allclose(params[name], run_reference_adamw(x, [x] * 3, 0.1))
    with pytest.raises(optdsl.Error, match=reason):
        std.adamw(backend="native").update(params, to_mlx(initial))
