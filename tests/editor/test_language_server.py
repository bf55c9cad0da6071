"""`optdsl lsp`, through pygls's client over standard input and output."""

import re
from pathlib import Path
from urllib.parse import unquote

import pytest

pytest.importorskip("pygls")

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from benchmarks.editor.client import EditorClient
from optdsl.editor.lsp.hover import PENDING_NOTE

# The server prints in each formatting request, which must not corrupt the protocol.
SERVER_SCRIPT = """
import optdsl.editor.lsp.documents as documents
from optdsl.__main__ import main
format_source = documents.format_source
documents.format_source = lambda *parts: print("stray output", flush=True) or format_source(*parts)
main()
"""
HELPERS = '''\
transform smooth(g, rate = 0.1):
    """Averages `g_t` over <time>."""
    state average = 0
    average = lerp(average, (g), rate)
    return average
'''
RULES = """\
use "helpers.opt"

def row_norm(x):
    return norm(x, axis = -1)

optimizer mine(lr = 0.1, 𝛽 = 0.9):
    u = smooth(grad, rate = 𝛽)
    scale = row_norm(u) + 𝛽
    param -= lr * u / scale

optimizer other(lr = 0.1):
    mine(lr = lr)
    adamw(lr)
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    client = EditorClient(tmp_path_factory.mktemp("workspace"), ["-c", SERVER_SCRIPT])
    yield client
    error_output = client.stop_server()
    assert client.process.returncode == 0
    assert client.error_messages == []
    assert "never retrieved" not in error_output


@pytest.fixture
def directory(client, request):
    path = client.root / re.sub(r"\W", "_", request.node.name)[:100] / "é x"
    path.mkdir(parents=True)
    (path / "helpers.opt").write_text(HELPERS, encoding="utf-8")
    yield path
    for uri in list(client.texts):
        client.close_document(uri)


@pytest.fixture
def uri(client, directory):
    """An open document with `RULES`, which has never been saved."""
    uri = (directory / "rules.opt").as_uri()
    assert not client.set_text(uri, RULES)
    return uri


def split_units(text):
    return [line.encode("utf-16-le") for line in text.split("\n")]


def get_range_text(text, range):
    line = split_units(text)[range.start.line]
    return line[2 * range.start.character : 2 * range.end.character].decode("utf-16-le")


def apply_edits(text, edits):
    """Apply edits that are each within one line."""
    lines = split_units(text)
    for edit in reversed(edits):
        start, end = edit.range.start, edit.range.end
        line, new_text = lines[start.line], edit.new_text.encode("utf-16-le")
        lines[start.line] = line[: 2 * start.character] + new_text + line[2 * end.character :]
    return "\n".join(line.decode("utf-16-le") for line in lines)


def wait_for_marked_texts(client, uri, expected):
    def list_marked_texts():
        diagnostics = client.diagnostics[uri].diagnostics
        return sorted(get_range_text(client.texts[uri], x.range) for x in diagnostics)

    client.wait_until(lambda: list_marked_texts() == expected)
    return client.diagnostics[uri].diagnostics


def get_hover_text(client, uri, marker):
    for _ in range(1000):
        text = client.request_at(types.TEXT_DOCUMENT_HOVER, uri, marker).contents.value
        if PENDING_NOTE not in text:
            return text
    raise TimeoutError(marker)


def list_labels(client, uri, marker):
    return [x.label for x in client.request_at(types.TEXT_DOCUMENT_COMPLETION, uri, marker).items]


def rename_at(client, uri, marker, new_name):
    return client.request_at(types.TEXT_DOCUMENT_RENAME, uri, marker, new_name=new_name).changes


@pytest.mark.parametrize(("prefix", "newline"), [("", "\n"), ("\ufeff# \f\u2028\n", "\r\n")])
def test_diagnostic_positions_are_utf16(client, uri, prefix, newline):
    text = prefix + RULES.replace("+ 𝛽", "+ 𝛽 + gard").replace("\n", newline)
    (diagnostic,) = client.set_text(uri, text)
    assert get_range_text(text, diagnostic.range) == "gard"
    assert "did you mean `grad`" in diagnostic.message
    assert diagnostic.severity == types.DiagnosticSeverity.Error
    assert not client.set_text(uri, RULES)


@pytest.mark.parametrize(
    "line", ["    y = sqrt(x +", '    """Half', "    if x >", "optim", "def f("]
)
def test_half_written_declaration_leaves_others_working(client, uri, line):
    text = RULES.replace("-1)\n", f"-1)\n{line}\n").replace("mine(lr = lr)", "mine(rl = lr)")
    text += "optimizer last(unused = 1):\n    state m = 0\n    m += grad\n    param -= m\n"
    diagnostics = client.set_text(uri, text)
    marked = [get_range_text(text, x.range) for x in diagnostics if x.range.start.line != 4]
    assert marked == ["rl", "unused"] and len(diagnostics) > 2
    assert "shape `(768, 512)`" in get_hover_text(client, uri, "param -= |m")
    assert {"m", "unused", "row_norm"} <= set(list_labels(client, uri, "param -= |m"))


def test_every_prefix_of_a_file_gets_answers(client, uri):
    for length in range(1, len(RULES), 7):
        client.set_text(uri, RULES[:length])
        for method in (types.TEXT_DOCUMENT_HOVER, types.TEXT_DOCUMENT_COMPLETION):
            client.request_at(method, uri, RULES[:length] + "|")
    assert client.error_messages == []


def test_docstring_line_is_not_a_declaration(client, uri):
    assert not client.set_text(uri, 'def f(x):\n    """One.\ndef g(y):\n"""\n    return x\n')


def test_shape_errors_follow_and_move_with_their_declaration(client, uri):
    text = RULES.replace("lr * u / scale", "lr * (u @ lr) / scale").replace(
        "    mine(lr = lr)\n", ""
    )
    client.set_text(uri, text)
    client.wait_until(lambda: client.diagnostics[uri].diagnostics)
    assert get_range_text(text, client.diagnostics[uri].diagnostics[0].range) in "(u @ lr)"
    assert client.diagnostics[uri].diagnostics[0].range.start.line == 8
    assert client.set_text(uri, "\n\n" + text)[0].range.start.line == 10


def test_unsaved_import_counts_until_it_is_closed(client, uri, directory):
    helpers_uri = (directory / "helpers.opt").as_uri()
    client.set_text(helpers_uri, HELPERS.replace("rate", "speed"))
    (diagnostic,) = wait_for_marked_texts(client, uri, ["rate"])
    assert diagnostic.related_information[0].location.uri == helpers_uri
    client.set_text(helpers_uri, HELPERS.replace("return average", "return +"))
    (diagnostic,) = wait_for_marked_texts(client, uri, ['use "helpers.opt"'])
    assert diagnostic.message.startswith("in `helpers.opt`: ")
    client.close_document(helpers_uri)
    wait_for_marked_texts(client, uri, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('use "absent.opt"', "cannot read"),
        ('use "rules.opt"', "circular"),
        ('use "."', "is a directory"),
        pytest.param("#" * (1 << 20) + "\n", "larger than", id="large"),
        pytest.param("def f(): return " + "(" * 60 + ")" * 60, "nest more", id="deep"),
        pytest.param("def f(): return x\n" * 150, "stopped here", id="many"),
    ],
)
def test_load_errors(client, uri, text, message):
    assert any(message in diagnostic.message for diagnostic in client.set_text(uri, text))


def test_hover(client, uri):
    assert "a tensor of shape `(768, 1)`" in get_hover_text(client, uri, "/ sc|ale")
    assert "a tensor of shape `(768, 512)`" in get_hover_text(client, uri, "row_norm(|x)")
    assert "lr = 0.1\n```\n\n`lr` is a scalar" in get_hover_text(client, uri, "|lr * u")
    assert "norm(x, [axis])" in get_hover_text(client, uri, " |norm(x")
    text = get_hover_text(client, uri, "|smooth(")
    assert "transform smooth(g, rate = 0.1)" in text and "Averages `g_t` over \\<time>." in text
    assert "State: 4 bytes per weight" in text
    assert "State: 8 bytes per weight" in get_hover_text(client, uri, "|adamw")
    assert "State: 12 bytes per weight" in get_hover_text(client, uri, "|other")
    assert client.request_at(types.TEXT_DOCUMENT_HOVER, uri, "opt|imizer") is None


def test_hover_reaches_branches_for_other_shapes(client):
    text = "optimizer o():\n  if ndim == 1:\n    v = grad\n    param -= v\n"
    client.set_text("untitled:Untitled-1", text)
    assert "`v` is a tensor of shape `(768,)`" in get_hover_text(
        client, "untitled:Untitled-1", "|v"
    )


def test_completion(client, uri, directory):
    client.set_text(uri, RULES.replace("row_norm(u) + 𝛽", "smooth(u, ra"))
    labels = list_labels(client, uri, "smooth(u, ra|")
    assert labels[0] == "rate = " and "g = " not in labels and "scale" not in labels
    assert {"u", "lr", "grad", "fan_in", "sqrt", "adamw", "smooth", "row_norm"} <= set(labels)
    assert "grad" not in list_labels(client, uri, "return |norm")
    assert list_labels(client, uri, "norm(x, |axis")[0] == "axis = "
    assert list_labels(client, uri, "opt|imizer other")[0] == "optimizer"
    (item,) = client.request_at(types.TEXT_DOCUMENT_COMPLETION, uri, '"hel|pers').items
    assert (item.label, get_range_text(RULES, item.text_edit.range)) == ("helpers.opt", "hel")
    item = types.CompletionItem("adamw", kind=types.CompletionItemKind.Function)
    resolved = client.send_request(types.COMPLETION_ITEM_RESOLVE, item)
    assert "optimizer adamw(lr" in resolved.documentation.value
    client.set_text(uri, 'def f(x):\n    "A text"\n    return x  # A comment\n')
    assert list_labels(client, uri, "A te|xt") == list_labels(client, uri, "A com|ment") == []


@pytest.mark.parametrize(
    ("marker", "file_name", "line", "name"),
    [
        ("/ |scale", "rules.opt", "    scale = row_norm(u) + 𝛽", "scale"),
        ("+ 𝛽|", "rules.opt", "optimizer mine(lr = 0.1, 𝛽 = 0.9):", "𝛽"),
        ("mine(|lr = lr)", "rules.opt", "optimizer mine(", "lr"),
        ("mine(lr = |lr)", "rules.opt", "optimizer other(", "lr"),
        ("|smooth", "helpers.opt", "transform smooth(", "smooth"),
        ("|rate", "helpers.opt", "transform smooth(", "rate"),
        ('"|helpers', "helpers.opt", "transform smooth(", ""),
        ("|adamw", "adam.opt", "optimizer adamw(", "adamw"),
    ],
)
def test_definition(client, uri, marker, file_name, line, name):
    location = client.request_at(types.TEXT_DOCUMENT_DEFINITION, uri, marker)
    path = Path(unquote(location.uri.removeprefix("file://")))
    text = RULES if location.uri == uri else path.read_text(encoding="utf-8")
    assert (path.name, get_range_text(text, location.range)) == (file_name, name)
    assert text.split("\n")[location.range.start.line].startswith(line)


def test_rename_is_scoped_and_includes_keywords(client, uri):
    expected = RULES.replace("mine(lr", "mine(η").replace("lr * u", "η * u")
    assert apply_edits(RULES, rename_at(client, uri, "|lr * u", "η")[uri]) == expected
    assert apply_edits(RULES, rename_at(client, uri, "+ |𝛽", "b")[uri]) == RULES.replace("𝛽", "b")
    text = "optimizer o(inner, size = size):\n  x = inner.lr\n  x += size\n  inner(lr = (x))\n"
    client.set_text(uri, text)
    for marker, expected in {
        "|inner": text.replace("inner", "new"),
        "|x": text.replace("x", "new"),
        "|size": text.replace("size =", "new =").replace("+= size", "+= new"),
    }.items():
        assert apply_edits(text, rename_at(client, uri, marker, "new")[uri]) == expected


@pytest.mark.parametrize("name", ["smooth", "rate"])
def test_rename_reaches_closed_importers(client, uri, directory, name):
    importer = 'use "rules.opt"\ntransform t(g):\n    return g |> smooth(rate = 1)\n'
    (directory / "importer.opt").write_text(importer)
    (directory / "unrelated.opt").write_text(HELPERS)
    texts = {"rules.opt": RULES, "helpers.opt": HELPERS, "importer.opt": importer}
    changes = rename_at(client, uri, f"|{name}", "renamed")
    assert sorted(changes) == sorted((directory / file_name).as_uri() for file_name in texts)
    for file_name, text in texts.items():
        edits = changes[(directory / file_name).as_uri()]
        assert apply_edits(text, edits) == text.replace(name, "renamed")


@pytest.mark.parametrize(
    ("suffix", "marker", "new_name", "message"),
    [
        ("", "|scale", "u", "already has"),
        ("", "|scale", "β", "already has"),
        ("", "|scale", "fan_in", "built-in value"),
        ("", "|scale", "1x", "not a valid name"),
        ("", "|scale", "state", "not a valid name"),
        ("", "|scale", "grad", "not a valid name"),
        ("", "|lr * u", "seed", "is an option"),
        ("", "|row_norm", "smooth", "already declared in helpers.opt"),
        ("", "|row_norm", "sqrt", "built-in function or a library rule"),
        ("", "|row_norm", "lion", "built-in function or a library rule"),
        ("", "|adamw", "x", "standard library"),
        ("", "|grad", "x", "built-in"),
        ("def f():\n  return row_norm(", "|row_norm", "x", "syntax errors"),
        ("def f():\n  size += 1\n  return size", "|size", "x", "on some paths"),
        ("def f():\n  if ndim: size = 1\n  return size", "|size", "x", "on some paths"),
        ("optimizer w(o): o(lr = 1)\noptimizer v(): w(mine())", "|lr * u", "x", "`w` accesses"),
    ],
)
def test_rename_refusals(client, uri, suffix, marker, new_name, message):
    client.set_text(uri, RULES + suffix)
    with pytest.raises(JsonRpcException, match=message):
        rename_at(client, uri, marker, new_name)


def test_prepare_rename_excludes_parentheses(client, directory):
    uri = (directory / "helpers.opt").as_uri()
    client.set_text(uri, HELPERS)
    range = client.request_at(types.TEXT_DOCUMENT_PREPARE_RENAME, uri, "(|g)")
    assert get_range_text(HELPERS, range) == "g"


def test_formatting(client, uri):
    assert not client.request_formatting(uri)
    client.set_text(uri, RULES.replace(" = ", "=") + "# 𝛽")
    (edit,) = client.request_formatting(uri)
    assert edit.new_text == RULES + "\n# 𝛽\n"
    assert edit.range == types.Range(types.Position(0, 0), types.Position(13, 4))
    client.set_text(uri, RULES + "def f(")
    assert client.request_formatting(uri) is None
