import json

import numpy as np
import pytest

from optdsl import std


def test_table_matches_optimizer_explain(run_cli):
    expected = std.lion().explain({"weight": np.zeros((768, 768), np.float32)})
    assert run_cli("explain", "lion").out == f"{expected}\n"


@pytest.mark.parametrize(("arrays", "backend"), [("numpy", "native"), ("mlx", "metal")])
def test_json_covers_several_parameters(run_cli, arrays, backend):
    options = f"--shape 50000x4000 --shape head.bias=10 --dtype bfloat16 --arrays {arrays} --json"
    report = json.loads(
        run_cli("explain", "adamw", *options.split(), f"--set=backend={backend}").out
    )
    assert (report["backend"], report["elements"]) == (backend, 200_000_010)
    # Two float32 states are read and written; so is the parameter, and the gradient is read.
    assert report["bytes_per_element"] == pytest.approx(2 * 8 + 3 * 2)


def test_duplicate_parameter_names_are_rejected(run_cli):
    assert "same name" in run_cli("explain", "sgd", "--shape=w=2", "--shape=w=3", status=2).err
