"""Escapes text and formats numbers for LaTeX math mode, so that user input cannot run commands."""

import itertools
import math
import unicodedata

_LOWERCASE_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
    " upsilon phi chi psi omega"
)
_UPPERCASE_NAMES = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
GREEK_NAMES = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ",
        f"{_LOWERCASE_NAMES} {_UPPERCASE_NAMES}".split(),
        strict=True,
    )
)

# MathJax expands no commands inside \text, so these are set in math mode, between runs of text.
# The braces also keep `<` from opening a tag where the equation is pasted into HTML.
_MATH_MODE_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "<>|"},
    **{letter: f"{{\\{name}}}" for letter, name in GREEK_NAMES.items()},
    "\\": r"{\backslash}",
    "^": r"{}^{\wedge}",
    "~": r"{\sim}",
    "`": r"{}^{\backprime}",
}


def format_text(text: str, font: str = "text") -> str:
    escaped = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
    runs = itertools.groupby(escaped, _MATH_MODE_ESCAPES.__contains__)
    return "".join(
        "".join(_MATH_MODE_ESCAPES[character] for character in run)
        if is_special
        else f"\\{font}{{{''.join(run)}}}"
        for is_special, run in runs
    )


def format_string(value: str) -> str:
    return format_text(f'"{value}"', "texttt")


def format_number(value: float) -> str:
    """Format all significant digits, in scientific notation for very small or large values."""
    if math.isinf(value):
        return "-" * (value < 0) + r"\infty"
    digits, _, exponent = repr(float(value)).partition("e")
    if not exponent and 0 < abs(value) < 0.01:
        significant = len(digits.lstrip("-0."))
        digits, _, exponent = f"{value:.{significant - 1}e}".partition("e")
    digits = digits.removesuffix(".0")
    if not exponent:
        return digits
    power = f"10^{{{int(exponent)}}}"
    return digits[:-1] + power if digits in ("1", "-1") else rf"{digits} \times {power}"


def find_unsupported_characters(latex: str) -> list[str]:
    """List the characters that pdflatex's default fonts may lack.

    Only ASCII, accented Latin letters and common punctuation are assumed to be available.
    """

    def is_supported(character: str) -> bool:
        is_latin = character < "Ā" and unicodedata.normalize("NFD", character)[0].isascii()
        return is_latin or character in "“”‘’–—"

    return sorted(character for character in set(latex) if not is_supported(character))
