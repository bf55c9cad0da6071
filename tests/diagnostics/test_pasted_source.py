"""Subscript digits and a common indentation do not change the meaning of a rule."""

import json
import re
import textwrap

import numpy as np
import pytest
from pygments.token import Name

import optdsl
from optdsl.cli.rule_call import parse_rule_call
from optdsl.editor.pygments_lexer import OptdslLexer
from optdsl.grammar import GRAMMAR_PATH
from optdsl.inspection.rule_source import extract_rule_source

SOURCE = '''\
# A comment.
transform smooth₂(g, rate₁₀):
    state m₁ = 0
    m₁ = lerp(g, m₁, rate₁₀)
    return m₁

optimizer rule₁(β₁ = 0.5, β₂ = β₁ / 2):
    """A docstring
    of two lines."""
    require 0 <= β₁ < 1
    if step > 0:
        step₁ = smooth₂(grad, β1)
        param -= (β₂
            * step₁)

def unused(x):
    return x
'''
PLAIN_SOURCE = SOURCE.translate(str.maketrans("₀₁₂", "012"))
MARGINS = ["    ", "\t", "\xa0\xa0"]


@pytest.mark.parametrize("margin", ["", *MARGINS])
def test_pasted_rule_updates_parameters(margin):
    rule, param = optdsl.loads(textwrap.indent(SOURCE, margin))["rule₁"], np.zeros(1)
    rule(β1=0.75, backend="numpy").update(param, np.ones(1))
    assert param[0] == -0.375 * 0.25


@pytest.mark.parametrize("margin", MARGINS)
def test_extracted_source_has_no_margin(margin):
    rule = optdsl.loads(textwrap.indent(SOURCE, margin)).rule1
    assert extract_rule_source(rule.definition) == SOURCE.partition("\ndef unused")[0]


def test_latex_equals_that_of_plain_digits():
    actual = optdsl.loads(textwrap.indent(SOURCE, "  ")).rule1._repr_latex_()
    assert actual == optdsl.loads(PLAIN_SOURCE).rule1._repr_latex_()
    assert r"\beta_{1}" in actual


def test_errors_in_indented_source_keep_their_columns():
    source = (
        "  def f(x):\n      x = 1\n        y = 2\n  def g(x):\n    return x\ndef h(x): return x"
    )
    with pytest.raises(optdsl.RuleError) as error_info:
        optdsl.loads(source)
    locations = [(error.code, error.line, error.column) for error in error_info.value.diagnostics]
    assert locations == [("E004", 3, 9), ("E004", 6, 1)]


@pytest.mark.parametrize(("name", "character"), [("₁x", "₁"), ("β₁²", "²"), ("m₋₁", "₋")])
def test_other_subscripts_and_superscripts_are_rejected(name, character):
    with pytest.raises(optdsl.RuleError) as error_info:
        optdsl.loads(f"def f(x):\n    return {name}\n")
    (diagnostic,) = error_info.value.diagnostics
    assert (diagnostic.code, diagnostic.span.text) == ("E002", character)


def test_command_line_call_accepts_subscripts(tmp_path):
    (path := tmp_path / "rule.opt").write_text(SOURCE, encoding="utf-8")
    assert parse_rule_call(f"{path}:rule₁(β₁=0.25)", None).build_instance().hyper["β1"] == 0.25


@pytest.mark.parametrize("name", ["β₁", "step₁", "state₂₀", "m₁_hat"])
def test_highlighters_read_one_name(name):
    assert next(OptdslLexer().get_tokens(name)) == (Name, name)
    path = GRAMMAR_PATH.parents[2] / "editors" / "vscode" / "optdsl.tmLanguage.json"
    patterns = json.loads(path.read_text(encoding="utf-8"))["patterns"]
    # As in Oniguruma, `\w` excludes subscript digits under `re.ASCII`. The first match wins.
    text = name.replace("β", "b")
    matches = (re.match(p["match"], text, re.ASCII) for p in patterns if "match" in p)
    assert next(filter(None, matches))[0] == text
