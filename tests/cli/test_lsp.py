"""`optdsl lsp` without its extra. tests/editor has the server's tests."""

import sys


def test_missing_pygls_names_the_extra(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    result = run_cli("lsp", status=1)
    assert 'pip install "optdsl[editor]"' in result.err and not result.out
