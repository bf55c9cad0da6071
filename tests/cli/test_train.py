from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from optdsl.experiments.problems import classification, corpus

EXAMPLE = Path(__file__).parents[2] / "examples" / "cautious.opt"
PANGRAM = "the quick brown fox jumps over the lazy dog\n"


def get_accuracy(result):
    return float(result.get_row("held-out accuracy").removesuffix("%"))


def test_example_rule_learns_digits(run_cli):
    result = run_cli("train", EXAMPLE, "--steps", 300, "--set", "backend=native")
    assert 85 < get_accuracy(result) < 99
    assert result.get_row("backend") == "native"
    assert float(result.get_row("optimizer time").split()[0]) > 0


def test_seed_determines_result(run_cli):
    losses = [
        run_cli("train", "sgd", "--steps=1", "--seed", seed).get_row("held-out loss")
        for seed in (1, 1, 2)
    ]
    assert losses[0] == losses[1] != losses[2]


def test_held_out_loss_uses_evaluation_parameters(run_cli, write_file):
    rule = write_file("optimizer blank():\n    param -= 0.1 * grad\n    evaluate 0 * param\n")
    assert run_cli("train", rule, "--steps", 20).get_row("held-out loss") == f"{np.log(10):.4g}"


def test_inputs_are_supplied_to_nested_rules(run_cli, write_file):
    rule = write_file(
        "transform newton(g):\n    input hessian like param\n    return g / (hessian + 0.05)\n"
        "optimizer both():\n    input loss\n    param -= 0.01 * min(loss, 1) * newton(grad)\n"
    )
    result = run_cli("train", rule, "--steps", 150)
    assert "Gauss-Newton-Bartlett" in result.get_row("input hessian")
    assert get_accuracy(result) > 60


def test_hessian_estimate_is_unbiased():
    mx.random.seed(0)
    model, x = nn.Linear(3, 4), mx.random.normal((16, 3))
    p = mx.softmax(model(x), axis=-1)
    expected = (p * (1 - p)).T @ x**2 / len(x)
    mean = np.mean(
        [classification.estimate_hessian_diagonal(model, x)["weight"] for _ in range(1000)], axis=0
    )
    np.testing.assert_allclose(mean, expected, rtol=0.2)


def test_unknown_input_is_rejected(run_cli, write_file):
    rule = write_file("optimizer odd():\n    input heat\n    param -= heat * grad\n")
    assert "declares the input `heat`" in run_cli("train", rule, status=1).err


@pytest.mark.parametrize("steps", [3, 100])
def test_divergence_is_reported_including_last_step(run_cli, write_file, steps):
    rule = write_file("optimizer bad():\n    param -= grad / (3 - step)\n")
    result = run_cli("train", rule, "--steps", steps, status=1)
    assert "diverged: update 3 was skipped" in result.err
    assert ":2: `param -= grad / (3 - step)`" in result.err
    assert "accuracy" not in result.out


def test_rising_loss_prints_warning(run_cli, write_file):
    rule = write_file("optimizer uphill():\n    param += 0.003 * sign(grad)\n")
    assert "is diverging" in run_cli("train", rule, "--steps", 40).err


def test_transformer_learns_text(run_cli, write_file):
    text = write_file(PANGRAM * 30, "text")
    result = run_cli("train", "adamw", "--set", "lr=0.01", "--steps", 60, "--text", text)
    assert get_accuracy(result) > 85
    assert "quick brown" in result.out.partition("\nsample\n")[2]


@pytest.mark.parametrize("text", ["a" * 20, "日本語の[bold]:smile:\x1b[31m 🙂 é"])
def test_short_and_non_ascii_texts_train(run_cli, write_file, text):
    result = run_cli("train", "adamw", "--steps", 2, "--text", write_file(text, "[red]text"))
    assert result.get_row("data").startswith(f"{len(text)} characters of [red]text")
    assert "\x1b" not in result.out
    assert set(result.out.partition("\nsample\n")[2]) <= set(text + "\\x1b\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"too short", "at least 20 characters"),
        ("déjà vu, all over again".encode("latin-1"), "not UTF-8"),
        (None, "cannot read `text`"),
    ],
)
def test_invalid_texts_are_rejected(run_cli, write_file, content, message):
    if content is not None:
        write_file(content, "text")
    assert message in run_cli("train", "sgd", "--text", "text", status=1).err


def decode_corpus(text_corpus):
    return "".join(text_corpus.alphabet[token] for token in text_corpus.tokens)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_corpus_strips_bom_and_normalizes_newlines(write_file, tmp_path, encoding):
    name = write_file((PANGRAM * 2).replace("\n", "\r\n").encode(encoding))
    assert decode_corpus(corpus.read_corpus(tmp_path / name)) == PANGRAM * 2


def test_corpus_truncates_at_character_boundary(write_file, tmp_path):
    text_corpus = corpus.read_corpus(tmp_path / write_file("語" * corpus.MAX_BYTES))
    assert (text_corpus.alphabet, len(text_corpus.tokens)) == ("語", corpus.MAX_BYTES // 3)
    assert text_corpus.description.startswith("the first ")


def test_corpus_merges_rarest_characters(write_file, tmp_path):
    characters = "".join(map(chr, range(0x4E00, 0x4E00 + 2000)))
    text_corpus = corpus.read_corpus(tmp_path / write_file(characters + "zz"))
    assert (
        decode_corpus(text_corpus) == characters[:1022] + "\N{REPLACEMENT CHARACTER}" * 978 + "zz"
    )
    assert "the rarest 978" in text_corpus.description
