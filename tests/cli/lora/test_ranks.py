"""Two local ranks, started by `mlx.launch`."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytest.importorskip("mlx_lm")

from optdsl.backends.native.primitive import load_primitive
from tests.cli.lora.results import assert_close, read_adapters, read_checkpoint_section
from tests.cli.lora.test_rules import SECOND_ORDER_RULE, compute_expected_adapters

# This is `mlx.launch`, with a delay in its polling loops, which would otherwise occupy a core.
LAUNCHER = """
import select, time
from mlx._distributed_utils import launch
launch.select = lambda *arguments: time.sleep(0.05) or select.select(*arguments)
launch.main()
"""


def find_free_port_pair():
    """Return the first of two consecutive ports."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server, suppress(OSError, OverflowError):
            port = server.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def launch_commands(commands):
    """Return the output of both ranks, each of which has its own copy of the inputs."""
    load_primitive()  # Otherwise each rank would compile it.
    for rank in range(2):
        shutil.copytree(".", f"rank{rank}", ignore=shutil.ignore_patterns("rank*"))
    options = f"--backend ring --hosts 127.0.0.1 -n 2 --starting-port {find_free_port_pair()}"
    program = [sys.executable, "-m", "tests.cli.lora.rank", *commands]
    result = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *options.split(), "--", *program],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])},
        input="",
        capture_output=True,
        text=True,
        timeout=300,
    )
    return result.stdout + result.stderr


def test_two_ranks_train_resume_and_evaluate_closures(run_lora, write_file):
    write_file(SECOND_ORDER_RULE)
    expected = compute_expected_adapters(run_lora, 2)
    adam = "--train --iters 6 --grad-accumulation-steps 2 --learning-rate 0.01 --adapter-path"
    run_lora(f"{adam} single")
    output = launch_commands(
        [
            f"{adam} sharded",
            f"{adam} interrupted",
            f"{adam} interrupted --resume",
            f"{adam} sharded",
            "--train --batch-size 3",
            "--train --iters 6 --grad-accumulation-steps 3 --optimizer rule.opt",
        ]
    )
    for rank in range(2):
        statuses = Path(f"rank{rank}/statuses").read_text().split()
        assert statuses == ["0", "130", "0", "1", "1", "0"], output
    assert "expected a multiple of the 2 ranks" in output
    # Half of the 1,024 bytes of moments, and of the counters.
    assert re.search(r"optimizer state 5\d\d bytes", output)
    assert output.count("from iteration 2") == 1
    assert not Path("rank1/sharded").exists()
    assert_close(read_adapters("rank0/sharded"), read_adapters("single"))
    for section in ("weights", "optimizer"):
        actual = read_checkpoint_section("rank0/interrupted", section)
        assert_close(actual, read_checkpoint_section("rank0/sharded", section), tolerance=0)
    assert_close(read_adapters("rank0/adapters"), expected, tolerance=1e-6)
    # One rank continues the checkpoint of two.
    for directory in ("single", "rank0/sharded"):
        run_lora(f"--resume --iters 8 --adapter-path {directory}")
    assert_close(read_adapters("rank0/sharded"), read_adapters("single"))
