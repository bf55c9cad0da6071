"""DTensors, DDP and FSDP2 on local ranks. One launch runs all default scenarios."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.torch.rules import BODIES

pytest.importorskip("torch")
pytestmark = pytest.mark.xdist_group("torch_ranks")

SCENARIOS = [
    *(f"training:{wrapper}:{rule}" for wrapper in ("ddp", "fsdp") for rule in ("clipped", "muon")),
    *(f"operations:{name}:0" for name in ("reductions", "samples", "products")),
    "identical_replicas",
    "low_precision:int8",
    "factored_state",
    "state_is_never_whole",
    "collective_counts",
    "partial_gradient",
    "non_finite_shard",
    "resume:state_dict:muon",
    "resume:sharded:int8",
]
FURTHER_SCENARIOS = {
    2: [
        *(f"operations:{name}:{index}" for name in BODIES for index in range(3)),
        *(f"low_precision:{dtype}" for dtype in ("bfloat16", "int4")),
        *(f"closure:{name}" for name in ("sam", "adahessian")),
        *(f"rule:{name}" for name in ("shampoo", "galore", "adammini", "schedule_free_sgd")),
        "small_batches",
        "converted_state",
        "siblings",
        "resume:full:clipped",
        "resume:unsharded:prodigy",
    ],
    4: [f"two_dimensional_mesh:{name}" for name in BODIES],
}
"""By the number of ranks."""


def launch_ranks(directory, rank_count, names):
    """Return each scenario's tracebacks from all ranks."""
    command = [sys.executable, "-m", "tests.backends.torch.ranks", directory, str(rank_count)]
    root = Path(__file__).parents[3]
    process = subprocess.run(
        [*command, *names], cwd=root, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    reports = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(rank_count)]
    return {name: "".join(report[name] for report in reports) for name in names}


@pytest.fixture(scope="module")
def tracebacks(tmp_path_factory):
    return launch_ranks(tmp_path_factory.mktemp("ranks"), 2, SCENARIOS)


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(name, tracebacks):
    assert not tracebacks[name], tracebacks[name]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rank_count", "names"), FURTHER_SCENARIOS.items())
def test_further_scenarios(rank_count, names, tmp_path):
    failures = "\n".join(filter(None, launch_ranks(tmp_path, rank_count, names).values()))
    assert not failures, failures
