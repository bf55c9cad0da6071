import pytest

from optdsl.backends.native import primitive
from optdsl.backends.registry import BACKENDS
from optdsl.cli.commands import doctor
from optdsl.experiments import backend_check
from tests.support.backend_configs import GPU_BACKENDS


@pytest.fixture
def only_native(monkeypatch):
    monkeypatch.setattr(doctor, "BACKENDS", {"native": BACKENDS["native"]})


def test_all_backends_match_reference(run_cli, monkeypatch):
    monkeypatch.setenv("OPTDSL_NUM_THREADS", "3")
    result = run_cli("doctor")
    assert result.get_row("threads") == "3"
    assert result.get_row("MLX primitive").startswith("yes")
    gpu_labels = [f"{config.backend} (MLX" for config in GPU_BACKENDS]
    for label in ("native (NumPy", "native (MLX", "mlx (MLX", *gpu_labels):
        assert result.get_row(f"{label} arrays)") == "ok: all 7 checks agree"


@pytest.mark.usefixtures("only_native")
def test_missing_compiler_is_reported_with_status_0(run_cli, write_file, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("OPTDSL_CACHE_DIR", write_file("", "a-file"))
    monkeypatch.setattr(primitive, "_try_load_primitive", primitive._try_load_primitive.__wrapped__)
    result = run_cli("doctor")
    assert result.get_row("MLX primitive").startswith("no: ")
    assert "no-such-compiler" in result.get_row("MLX primitive")
    assert result.get_row("native (NumPy arrays)").startswith(
        "unavailable: CC is `no-such-compiler`"
    )
    assert "cannot be written" in result.get_row("cache")


@pytest.mark.usefixtures("only_native")
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_mismatch_exits_with_status_1(run_cli, monkeypatch, factor):
    compute_reference = backend_check._compute_reference_weights
    monkeypatch.setattr(
        backend_check,
        "_compute_reference_weights",
        lambda check: compute_reference(check) * (factor if check.topic == "branches" else 1),
    )
    status_text = run_cli("doctor", status=1).get_row("native (NumPy arrays)")
    assert status_text.startswith("MISMATCH: branches is off by")
    assert ";" not in status_text
