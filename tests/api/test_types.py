"""What `inspect`, `help`, imports and type checkers see of the standard rules."""

import importlib
import inspect
import pydoc
from pathlib import Path

import pytest
from mypy import api as mypy_api

import optdsl
from optdsl import std


def test_rules_import_from_std():
    from optdsl.std import adamw

    assert adamw.definition is std.adamw.definition
    assert importlib.import_module("optdsl.std") is optdsl.std is std
    with pytest.raises(ImportError, match="adamww"):
        from optdsl.std import adamww  # noqa: F401


def test_signature_has_arguments_defaults_and_options():
    rule = optdsl.loads(
        "optimizer rule(inner, lr = 0.5, rate = 2 * lr, k = 3, on = true, mode = 'a'):\n"
        "    param -= lr * rate * k * on * (mode == 'a')\n"
        "    inner()\n"
    ).rule
    expected = "(inner, lr=0.5, rate=2 * lr, k=3, on=True, mode='a', **options)"
    assert str(inspect.signature(rule)) == expected


def test_signature_of_unusual_arguments_is_valid():
    rules = optdsl.loads("schedule ramp(t, lambda = 1, peak = 2):\n    return lambda * peak * t\n")
    assert str(inspect.signature(rules.ramp)) == "(*, peak=2, **options)"
    rules = optdsl.loads("schedule ramp(t, peak = 2, steps):\n    return peak * t / steps\n")
    assert str(inspect.signature(rules.ramp)) == "(peak=2, *, steps)"


def test_help_shows_signature_and_docstring():
    text = pydoc.plain(pydoc.render_doc(std.adamw))
    assert "weight_decay=0.01" in text
    assert std.adamw.__doc__.split()[0] in text


def test_mypy_checks_calls_of_standard_rules(tmp_path, monkeypatch):
    lines = {
        "from optdsl import std": None,
        "from optdsl.std import adamw, lion": None,
        "std.adamw(lr=std.warmup_cosine(1e-3, 10, 100), state_dtype='int8').update({}, {})": None,
        "std.clipped(lion(), 1.0, lr=0.1).step": None,
        "[std[name].kind for name in std]": None,
        "std.adamw(weight_decai=0.1)": 'did you mean "weight_decay"',
        "adamw(weight_decai=0.1)": 'did you mean "weight_decay"',
        "adamw(backend='nativ')": '"backend"',
        "count: int = lion()": 'expression has type "Optimizer"',
        "std.adamww()": 'has no attribute "adamww"',
    }
    (path := tmp_path / "program.py").write_text("\n".join(lines))
    monkeypatch.chdir(Path(optdsl.__file__).parents[1])
    # Reading the optional libraries would take minutes, and no line above uses their types.
    config = tmp_path / "mypy.ini"
    config.write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        "[mypy-torch.*,optuna.*,matplotlib.*,jax.*]\nfollow_imports = skip\n"
    )
    cache_option = f"--cache-dir={Path('.mypy_cache', 'user_program')}"
    report, _, _ = mypy_api.run([f"--config-file={config}", cache_option, str(path)])
    errors = [line for line in report.splitlines() if ": error:" in line]
    expected = [(number, text) for number, text in enumerate(lines.values(), 1) if text]
    assert len(errors) == len(expected), report
    for error, (number, text) in zip(errors, expected, strict=True):
        assert f"program.py:{number}:" in error and text in error
