import pytest

from optdsl.runtime.engine import Engine


@pytest.fixture
def engine_calls(monkeypatch):
    """A list with one element for each update that the engine runs."""
    calls, apply = [], Engine.run_step
    monkeypatch.setattr(
        Engine, "run_step", lambda *args, **kwargs: calls.append(1) or apply(*args, **kwargs)
    )
    return calls
