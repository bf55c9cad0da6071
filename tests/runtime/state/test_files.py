"""Checkpoint files: corruption, permissions, settings and termination while saving."""

import json
import os
import signal
import stat
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import optdsl
from tests.runtime.state.scenarios import RULES, snapshot_arrays
from tests.runtime.state.test_invalid_state import apply_step, assert_action_rejected


@pytest.fixture
def path(tmp_path):
    apply_step(RULES.descend(0.1)).save_state(tmp_path / "state")
    return tmp_path / "state"


def rewrite_checkpoint(path, entries=(), **metadata):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    state_dict = safetensors.numpy.load_file(path) | dict(entries)
    safetensors.numpy.save_file(state_dict, path, metadata)


def test_file_contains_state_dict_and_metadata(path):
    state_dict = apply_step(RULES.descend(0.1)).state_dict()
    assert snapshot_arrays(safetensors.numpy.load_file(path)) == snapshot_arrays(state_dict)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert json.loads(metadata.pop("settings")) == {"lr": "0.1", "beta": "0.9"}
    assert metadata == {"format": "2", "rule": "descend"}


def test_truncated_file_is_rejected_at_every_length(path):
    content, optimizer = path.read_bytes(), apply_step(apply_step(RULES.descend(0.1)))
    for length in range(len(content)):
        path.write_bytes(content[:length])
        assert_action_rejected(optimizer, str(path), lambda: optimizer.load_state(path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "3"}, "format 3.*upgrade"),
        ({"settings": "[1"}, "cannot read"),
        ({"settings": "3"}, "cannot read"),
        ({"entries": {"a:m": np.ones((2, 3), ml_dtypes.float8_e4m3fn)}}, "state"),
    ],
)
def test_invalid_metadata_and_dtype_are_rejected(path, change, message):
    rewrite_checkpoint(path, **change)
    optimizer = RULES.descend(0.1)
    assert_action_rejected(optimizer, message, lambda: optimizer.load_state(path))


def test_model_weights_file_is_rejected(path):
    safetensors.numpy.save_file({"a": np.ones(1)}, path, {"format": "mlx"})
    with pytest.raises(optdsl.Error, match="not written by `save_state`"):
        RULES.descend(0.1).load_state(path)


def test_invalid_paths_are_rejected(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    directory, optimizer = path.parent, RULES.descend(0.1)
    for invalid_path in (
        directory,
        pipe,
        path / "below",
        directory / "no" / "a",
        directory / ("a" * 300),
        3,
        "\0",
    ):
        for action in (optimizer.save_state, optimizer.load_state):
            with pytest.raises(optdsl.Error):
                action(invalid_path)
    assert sorted(directory.iterdir()) == [pipe, path]


def test_unencodable_parameter_name_is_rejected(path):
    with pytest.raises(optdsl.Error, match="cannot write"):
        apply_step(RULES.descend(0.1), {"\ud800": np.ones(1)}).save_state(path)


def test_save_preserves_permissions_and_symbolic_links(path):
    path.with_name("plain").write_text("")
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    apply_step(apply_step(RULES.descend(0.1))).save_state(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert safetensors.numpy.load_file(path)["step"] == 2


def test_one_warning_lists_changed_settings(path):
    optimizer = RULES.descend(0.2, beta=0.5, seed=3, backend="numpy")
    with pytest.warns(optdsl.OptdslWarning) as caught:
        optimizer.load_state(path)
    (warning,) = caught
    differences = "lr is 0.2 (was 0.1), beta is 0.5 (was 0.9), seed is 3 (was not set)"
    assert str(warning.message).endswith(differences)
    assert warning.filename == __file__
    assert (optimizer.hyper["lr"], int(optimizer.step)) == (0.2, 1)


def test_bfloat16_entries_load_in_new_process(path):
    rewrite_checkpoint(path, {"a:m": np.full((2, 3), 1.5, ml_dtypes.bfloat16)})
    script = (
        "import sys; from optdsl.runtime.state.safetensors_io import load_checkpoint;"
        " print(load_checkpoint(sys.argv[1])[0]['a:m'])"
    )
    assert "1.5" in subprocess.check_output([sys.executable, "-c", script, path], text=True)


# When a file exceeds RLIMIT_FSIZE, the kernel terminates the process or fails the write.
_SAVE_SCRIPT = """
import resource, signal, sys
import numpy as np, optdsl
optimizer = optdsl.std.adam()
optimizer.init(np.ones(100_000, np.float32))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
try:
    optimizer.save_state(sys.argv[1])
except optdsl.Error:
    sys.exit(7)
"""


@pytest.mark.parametrize(("handler", "status"), [("SIG_DFL", -signal.SIGXFSZ), ("SIG_IGN", 7)])
def test_termination_or_write_error_preserves_previous_file(path, handler, status):
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", _SAVE_SCRIPT, path, handler]).returncode == status
    assert path.read_bytes() == before
    assert status < 0 or list(path.parent.iterdir()) == [path]
