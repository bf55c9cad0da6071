"""Corrupt data is rejected, and edited state dicts load."""

import pickle

import numpy as np
import pytest

import optdsl
from tests.runtime.state.scenarios import RULES, make_tree
from tests.runtime.state.test_invalid_state import apply_step, assert_action_rejected


def create_trained_optimizer():
    return apply_step(RULES.descend(0.1, backend="numpy"))


def test_bit_flip_in_any_data_byte_of_file_is_rejected(tmp_path):
    optimizer, path = create_trained_optimizer(), tmp_path / "state"
    optimizer.save_state(path)
    content = path.read_bytes()
    data_offset = 8 + int.from_bytes(content[:8], "little")
    for index in range(data_offset, len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        assert_action_rejected(optimizer, str(path), lambda: optimizer.load_state(path))


def test_changed_name_in_file_header_is_rejected(tmp_path):
    create_trained_optimizer().save_state(path := tmp_path / "state")
    path.write_bytes(path.read_bytes().replace(b'"a:m"', b'"a:n"'))
    with pytest.raises(optdsl.Error, match="`a:n` has no checksum"):
        RULES.descend(0.1).load_state(path)


def test_changed_values_load_only_without_verification():
    optimizer = create_trained_optimizer()
    flat = optimizer.state_dict()
    flat["b:m"][0] = 0
    assert_action_rejected(
        optimizer, "`b:m` is corrupt.*verify=False", lambda: optimizer.load_state_dict(flat)
    )
    optimizer.load_state_dict(flat, verify=False)
    np.testing.assert_array_equal(optimizer.state_dict()["b:m"], flat["b:m"])


def test_removed_and_renamed_parameters_load():
    flat = create_trained_optimizer().state_dict()
    edited = {
        "z" + name[1:] if name[0] == "a" else name: array
        for name, array in flat.items()
        if name[0] != "b"
    }
    optimizer = RULES.descend(0.1, backend="numpy")
    optimizer.load_state_dict(edited | {"count": np.int32(1)})
    assert apply_step(optimizer, make_tree(0, "z")).state_dict()["z@step"] == 2


def test_corrupt_pickle_is_rejected():
    optimizer = create_trained_optimizer()
    data = optimizer.state_dict()["a:m"].tobytes()
    with pytest.raises(optdsl.Error, match="corrupt"):
        pickle.loads(pickle.dumps(optimizer).replace(data, bytes(len(data))))
