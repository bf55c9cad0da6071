"""Reads what a run has written."""

import re

import mlx.core as mx
import numpy as np


def read_adapters(directory="adapters", filename="adapters.safetensors"):
    arrays = mx.load(f"{directory}/{filename}")
    return {name: np.array(array.astype(mx.float32)) for name, array in arrays.items()}


def read_checkpoint_section(directory, section):
    arrays = mx.load(f"{directory}/checkpoint.safetensors")
    mx.eval(arrays)
    prefix = f"{section}/"
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def list_losses(result, kind):
    return [float(loss) for loss in re.findall(rf"{kind} loss (\S+)", result.out)]


def assert_close(actual, expected, tolerance=1e-5):
    """With a `tolerance` of 0, the arrays must be equal."""
    assert expected
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(
            actual[name], array, rtol=0, atol=tolerance, equal_nan=False, err_msg=name
        )


def assert_same_run(directory, expected_directory):
    assert_close(read_adapters(directory), read_adapters(expected_directory), tolerance=0)
    for section in ("weights", "optimizer"):
        actual = read_checkpoint_section(directory, section)
        assert_close(actual, read_checkpoint_section(expected_directory, section), tolerance=0)
