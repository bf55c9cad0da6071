"""Fuzzes the parser and checker with corrupted rules, and the compiler with those that load.

Any exception other than `optdsl.Error` is a bug. Run it from the repository root:

    python -m tests.frontend.fuzz --seconds 60 --seed 0
"""

import argparse
import random
import re
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.render import render_diagnostics
from optdsl.frontend.semantic.builtins import FUNCTIONS
from optdsl.frontend.semantic.modules import load_text
from tests.frontend import fuzz_compiler

TOUR = Path(__file__).with_name("tour.opt").read_text(encoding="utf-8")
_TOKEN_PATTERN = re.compile(r"\w+|\|>|[-+*/<>=!]=| +|.", re.DOTALL)
_NAMES = [*re.findall(r"[^\W\d]\w*", TOUR), *FUNCTIONS, "_", "seed", "True", "for", "np"]
_EDGE_CASE_TOKENS = [
    *"()[]{}:,.;=+-*/%@^<>!&|~?\\#'\"\n\t\r\f\v\0\x1b\x85\xa0\u2028\u200b\u202e\ufeff\ud800",
    *("²", "⁻¹", "ᵀ", "−", "“", "名", "ｉｆ", "\u0301", "٣", "🙂", '"""', "'''", "\n    ", "\n\n"),
    *("1e999", "1.", ".5", "0x1", "1_", "|>", ".T", "&&", "**", 'use ""\n', "()", " = "),
]


def generate_corrupted_source(seed: int) -> str:
    """Apply random edits to `tour.opt` or to one of its declarations."""
    generator = random.Random(seed)
    text = TOUR if generator.random() < 0.4 else generator.choice(TOUR.split("\n\n"))
    # Swapping names keeps the syntax valid, which is how most inputs reach the checker.
    edits = generator.choice(
        [[_replace_name], [_replace_name, _edit_lines], [_edit_tokens, _edit_lines]]
    )
    for _ in range(generator.choice([1, 1, 2, 3, 5, 20])):
        text = generator.choice(edits)(text, generator) or TOUR
    return text


def _replace_name(text: str, generator: random.Random) -> str:
    tokens = _TOKEN_PATTERN.findall(text)
    names = [index for index, token in enumerate(tokens) if token.isidentifier()]
    tokens[generator.choice(names or [0])] = generator.choice(_NAMES)
    return "".join(tokens)


def _edit_lines(text: str, generator: random.Random) -> str:
    lines = text.split("\n")
    index = generator.randrange(len(lines))
    line, other_line = lines[index], generator.choice(TOUR.split("\n"))
    lines[index : index + 1] = generator.choice(
        [[], [line, line], [other_line], [line, other_line]]
    )
    return "\n".join(lines)


def _edit_tokens(text: str, generator: random.Random) -> str:
    tokens = _TOKEN_PATTERN.findall(text)
    start = generator.randrange(len(tokens))
    end = start + generator.choice([0, 0, 1, 1, 3, 1000])
    tokens[start:end] = generator.choice(
        [
            [],
            [generator.choice(_EDGE_CASE_TOKENS)],
            generator.choices(tokens + _EDGE_CASE_TOKENS, k=3),
            tokens[start : start + generator.randint(1, 6)] * generator.choice([2, 70, 300]),
        ]
    )
    return "".join(tokens)[:20_000]


def collect_load_codes(text: str) -> list[str]:
    """Return the diagnostic codes of `text`, after checking that they render safely."""
    try:
        diagnostics = load_text(text).warnings
    except RuleError as error:
        diagnostics = error.diagnostics
        assert diagnostics
    for span in (diagnostic.span for diagnostic in diagnostics):
        assert 0 <= span.start <= span.end <= len(span.source.text)
    assert render_diagnostics(diagnostics).replace("\n", "").isprintable()
    return [diagnostic.code.value for diagnostic in diagnostics]


def generate_source(seed: int) -> str:
    return (
        fuzz_compiler.generate_mutated_source(seed) if seed % 2 else generate_corrupted_source(seed)
    )


def collect_compile_codes(seed: int) -> list[str]:
    codes = collect_load_codes(text := generate_source(seed))
    if any(code.startswith("E") for code in codes):
        return codes
    codes += fuzz_compiler.compile_module(load_text(text), seed)
    fuzz_compiler.run_optimizers(text, seed)
    return codes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the first input's seed")
    options = parser.parse_args()
    deadline, seed = time.monotonic() + options.seconds, options.seed
    codes: Counter[str] = Counter()
    failures: set[tuple[str, int | None]] = set()
    while time.monotonic() < deadline:
        try:
            codes.update(collect_compile_codes(seed) or ["clean"])
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (frame.filename, frame.lineno) not in failures:
                failures.add((frame.filename, frame.lineno))
                print(
                    f"seed {seed}: {generate_source(seed)!a}\n{traceback.format_exc()}", flush=True
                )
        seed += 1
    print(f"{seed - options.seed} inputs, {len(failures)} failures: {sorted(codes.items())}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
