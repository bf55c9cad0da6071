"""List arguments on the command line."""

from optdsl.cli.rule_call import parse_rule_call

RULE = """
optimizer rule(terms, lr = 1):
    for scale, power in terms[:len(terms)]:
        param -= lr * scale * terms[0][0] * grad^power
"""


def test_list_reaches_the_rule(run_cli, write_file):
    arguments = write_file(RULE), "--set", "terms=[[1, 2], (-37.5, 1)]"
    assert "37.5" in run_cli("emit", *arguments, "--target", "numpy").out
    assert "rule on" in run_cli("explain", *arguments).out


def test_call_takes_a_positional_list(write_file, tmp_path):
    call = parse_rule_call(f"{tmp_path / write_file(RULE)}:rule([[1, 2], [-37.5, 1]])", [])
    assert call.build_instance().hyper["terms"] == ((1, 2), (-37.5, 1))


def test_check_accepts_a_required_list(run_cli, write_file):
    assert "error" not in run_cli("check", write_file(RULE)).out
