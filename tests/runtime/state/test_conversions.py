"""A state converts between all storage formats, and resumes exactly in its own.

`python -m tests.runtime.state.test_conversions DIRECTORY` writes the fixtures of a new format.
"""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx import optimizers
from mlx.utils import tree_flatten, tree_unflatten

import optdsl
from optdsl import std
from optdsl.backends.registry import load_codec
from optdsl.ir.storage_format import STORAGE_FORMATS
from optdsl.runtime.state.descriptors import read_block_layouts
from tests.support.assertions import assert_rejected, snapshot_bytes
from tests.support.backend_configs import BackendConfig, to_mlx, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:.*saved with other settings")
FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
RULE = optdsl.load(FIXTURE_DIRECTORY / "codes.opt").codes
NUMPY, COMPILED = BackendConfig("numpy", "numpy"), BackendConfig("auto", "mlx", compiled=True)
# The largest relative root mean square error of one rounding.
TOLERANCES = {"float32": 1e-7, "bfloat16": 2**-8, "int8": 2**-4, "int4": 2**-2}
# `a` and `b` share a pack. Only the `row_total` of `tall` is large enough to be quantized.
SHAPES = {"a": (3, 50), "b": (2, 66), "tall": (4096, 2)}
GRADS = {
    name: np.sin(np.arange(1, 1 + np.prod(shape), dtype=np.float32)).reshape(shape)
    for name, shape in SHAPES.items()
}
FIRST_STATES = {
    f"{name}:{label}": value
    for name, grad in GRADS.items()
    for label, value in {
        "signed": grad,
        "unsigned": np.abs(grad),
        "positive": grad**2,
        "total": grad,
        "row_total": grad.sum(-1, keepdims=True),
    }.items()
}


def run_first_update(state_dtype):
    optimizer = RULE(state_dtype=state_dtype, backend="numpy", rounding="nearest")
    NUMPY.make_step_function(optimizer)(GRADS, GRADS)
    return optimizer


def decode_states(optimizer):
    state_dict, states = to_numpy(optimizer.state_dict()), {}
    for name in SHAPES:
        entry = {x.partition(":")[2]: state_dict[x] for x in state_dict if x.startswith(f"{name}:")}
        for label, (storage_format, shape) in read_block_layouts(entry).items():
            entry[label] = load_codec(storage_format, "numpy").decode(entry[label], shape)
        states |= {f"{name}:{label}": x.astype(np.float32) for label, x in entry.items() if x.size}
    return states


def assert_states_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert np.linalg.norm(actual[key] - array) <= tolerance * np.linalg.norm(array), key


def describe_arrays(optimizer):
    return {name: value[:2] for name, value in snapshot_bytes(optimizer.state_dict()).items()}


@pytest.mark.parametrize("is_packed", [False, True], ids=["unpacked", "packed"])
@pytest.mark.parametrize("loaded", TOLERANCES)
@pytest.mark.parametrize("saved", TOLERANCES)
def test_state_converts_between_all_formats(saved, loaded, is_packed, tmp_path):
    source, target = RULE(state_dtype=saved), RULE(state_dtype=loaded)
    params = to_mlx(GRADS) if is_packed else GRADS
    source.load_state_dict(run_first_update(saved).state_dict())
    source.init(params)
    if is_packed:
        assert source.state["packs"]
        target.state = source.state
    else:
        source.save_state(tmp_path / "state")
        target.load_state(tmp_path / "state")
    target.init(params)
    assert describe_arrays(target) == describe_arrays(run_first_update(loaded))
    tolerance = 0 if saved == loaded else TOLERANCES[loaded]
    assert_states_close(decode_states(target), decode_states(source), tolerance)


@pytest.mark.parametrize(
    "config",
    [NUMPY, COMPILED, pytest.param(BackendConfig("mlx", "mlx"), marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_int4_resumes_bit_for_bit(config, tmp_path):
    def run_updates(optimizer, params):
        run_step = config.make_step_function(optimizer)
        return run_step(run_step(params, GRADS), {name: -0.7 * x for name, x in GRADS.items()})

    first, second = (std.adamw(state_dtype="int4", backend=config.backend) for _ in range(2))
    midpoint = run_updates(first, GRADS)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    actual, expected = ([run_updates(x, midpoint), x.state_dict()] for x in (second, first))
    assert snapshot_bytes(actual) == snapshot_bytes(expected)


@pytest.mark.parametrize(
    "config", [NUMPY, pytest.param(COMPILED, marks=pytest.mark.exhaustive)], ids=str
)
def test_changed_argument_converts_state(config):
    optimizer = std.sgd(1, momentum=0.9, state_dtype="int4", backend=config.backend)
    run_step = config.make_step_function(optimizer)
    zeros = {name: 0 * grad for name, grad in GRADS.items()}
    run_step(zeros, GRADS)
    optimizer.momentum = 0.999
    assert_states_close(run_step(zeros, zeros), {x: -0.999 * GRADS[x] for x in GRADS}, 0.25)
    assert optimizer.state_dict()["a:momentum/velocity"].shape == (2, 130)


def test_imported_state_is_quantized():
    peer, params = optimizers.Adam(0.1), to_mlx(GRADS)
    peer.apply_gradients(params, params)
    optimizer = std.adam(0.1, bias_correction=False, state_dtype="int4", backend="numpy")
    optimizer.import_state(peer, params)
    expected = {f"{name}:scale_by_adam/m": 0.1 * grad for name, grad in GRADS.items()}
    expected |= {f"{name}:scale_by_adam/v": 0.001 * grad**2 for name, grad in GRADS.items()}
    assert optimizer.state_dict()["a:scale_by_adam/v"].shape == (2, 68)
    assert_states_close(decode_states(optimizer), expected, TOLERANCES["int4"])


def test_added_wrapper_keeps_int4_state():
    source = run_first_update("int4")
    target = std.clipped(RULE(), state_dtype="int4", backend="numpy")
    target.load_state_dict(source.state_dict())
    renamed = {key.replace(":", ":inner/"): x for key, x in decode_states(source).items()}
    assert_states_close(decode_states(target), renamed, 0)


@pytest.mark.parametrize("name", ["int4.safetensors", "mlx_int4.safetensors"])
def test_saved_int4_state_loads(name):
    optimizer, path = RULE(backend="numpy"), FIXTURE_DIRECTORY / "format2" / name
    if name.startswith("mlx"):
        optimizer.state = tree_unflatten(list(mx.load(str(path)).items()))
    else:
        optimizer.load_state(path)
    descriptors = [x for x in optimizer.state_dict() if x.startswith("tall:(")]
    assert sorted(descriptors) == [
        "tall:(blocks-int4_positive)/positive",
        "tall:(blocks-int4_signed)/signed",
        "tall:(blocks-int4_unsigned)/unsigned",
        "tall:(blocks-int8)/total",
    ]
    optimizer.init(GRADS)
    assert_states_close(decode_states(optimizer), FIRST_STATES, TOLERANCES["int4"])


@pytest.mark.parametrize(
    ("new_label", "message"),
    [
        ("(blocks-int2)/signed", f"one of the formats {', '.join(STORAGE_FORMATS)}"),
        ("(blocks-int4_signed)/other", "describes no quantized state"),
    ],
)
def test_invalid_descriptor_is_rejected(new_label, message):
    optimizer = run_first_update("int4")
    state = RULE(state_dtype="int4").init_state(GRADS)
    entry = state["parameters"]["/a"]
    entry[new_label] = entry.pop("(blocks-int4_signed)/signed")
    with assert_rejected(message, optimizer):
        optimizer.state = state


def test_state_without_descriptor_is_not_read_as_int8():
    state = RULE(state_dtype="int4").init_state(GRADS)
    del state["parameters"]["/a"]["(blocks-int4_signed)/signed"]
    with assert_rejected(r"`a` has the state .*`signed` \(2, 68\)"):
        RULE(state_dtype="int4", backend="numpy").apply(GRADS, GRADS, state)


def write_fixtures(directory):
    optimizer = run_first_update("int4")
    optimizer.save_state(directory / "int4.safetensors")
    packed = RULE(state_dtype="int4")
    packed.load_state_dict(optimizer.state_dict())
    packed.init(to_mlx(GRADS))
    mx.save_safetensors(directory / "mlx_int4.safetensors", dict(tree_flatten(packed.state)))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
