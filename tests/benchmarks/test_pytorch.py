"""The benchmark of `optdsl.torch.Optimizer` runs, and finds that both sides agree."""

import pytest


def test_benchmark_prints_a_checked_comparison(capsys):
    pytest.importorskip("torch")
    from benchmarks.pytorch import main

    main(["--rules", "adamw", "--workloads", "mlp", "--dtypes", "float32", "--seconds", "0.001"])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| `")]
    assert [(row[0], row[3].split()[-1], row[-1]) for row in rows] == [
        ("| `adamw`", "native", " |"),
        ("| `clipped(adamw)`", "native", " |"),
    ]
    assert lines[-1].startswith("Against torch in 2 cases")
