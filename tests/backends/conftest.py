import pytest

from optdsl.arrays.mlx_adapter import MlxAdapter
from optdsl.backends.gpu import self_check
from optdsl.diagnostics import errors


@pytest.fixture
def select_gpu(monkeypatch):
    """Return a function that makes `auto` choose a GPU backend, with no kernel checked yet."""
    monkeypatch.setattr(self_check, "_check_results", {})
    monkeypatch.setattr(errors, "_warned", set())
    return lambda backend: monkeypatch.setattr(MlxAdapter, "get_device", lambda self: backend)
