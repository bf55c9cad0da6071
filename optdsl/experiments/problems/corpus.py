"""Read a text file and tokenize it by character."""

import codecs
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from optdsl.diagnostics.errors import Error

MAX_BYTES = 4_000_000
MIN_CHARACTERS = 20
# The output layer grows with the alphabet, and would otherwise dominate the training time.
MAX_ALPHABET_SIZE = 1024
_UNKNOWN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Corpus:
    description: str
    alphabet: str
    tokens: np.ndarray
    """Each character's index in `alphabet`."""


def read_corpus(path: Path) -> Corpus:
    text, is_complete = _read_text(path)
    if len(text) < MIN_CHARACTERS:
        reason = f"has only {len(text)}" if text else "is empty"
        raise Error(f"training needs at least {MIN_CHARACTERS} characters, but `{path}` {reason}")
    counts = Counter(text)
    alphabet = "".join(character for character, _ in counts.most_common(MAX_ALPHABET_SIZE))
    description = f"{'' if is_complete else 'the first '}{len(text):,} characters of {path}"
    description += f", {len(counts):,} distinct"
    if len(counts) > MAX_ALPHABET_SIZE:
        alphabet = alphabet[:-1] + _UNKNOWN_CHARACTER
        description += f" (the rarest {len(counts) - MAX_ALPHABET_SIZE + 1:,} count as one)"
    token_ids = {character: index for index, character in enumerate(alphabet)}
    tokens = (token_ids.get(character, MAX_ALPHABET_SIZE - 1) for character in text)
    return Corpus(description, alphabet, np.fromiter(tokens, np.int32, len(text)))


def _read_text(path: Path) -> tuple[str, bool]:
    """Return up to `MAX_BYTES` of text with normalized newlines, and whether that is the file."""
    try:
        with path.open("rb") as file:
            content, is_complete = file.read(MAX_BYTES), not file.read(1)
    except OSError as error:
        raise Error(f"cannot read `{path}`: {str(error.strerror).lower()}") from None
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        # Truncation may split a character. An incremental decoder buffers the partial sequence.
        decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")()
        text = decoder.decode(content, final=is_complete)
    except UnicodeDecodeError:
        raise Error(f"`{path}` is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n"), is_complete
