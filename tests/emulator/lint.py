"""Checks the rules of the Metal language that no C++ compiler enforces."""

import re
from collections.abc import Iterator

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_NUMBER = re.compile(r"(?<![\w.])\.?\d(?:[eEpP][+-]|[\w.])*")
_ADDRESS_SPACES = {"device", "constant", "thread", "threadgroup"}
_QUALIFIER = r"(?:const|volatile|unsigned|signed|device|constant|thread|threadgroup)\b"
_TYPES = (
    r"(?:packed_)?(?:float|half|bfloat|bool|u?char|u?short|u?int|u?long)[234]?"
    r"|(?:u?int\d+|b?float16|size)_t|void|auto|unsigned"
)
_HAS_FAST_FORM = (
    "r?sqrt|exp|exp2|exp10|log|log2|log10|a?sinh?|a?cosh?|a?tanh?|atan2|powr?|fmod|divide"
)
_PRAGMAS = r"METAL fp (?:contract\((?:off|on|fast)\)|math_mode\(safe\))|unroll|clang loop"

_RULES = [
    (r"\bdouble\b", "Metal has no double"),
    (r"\blong\s+long\b", "Metal has no long long"),
    (r"\b(?:goto|try|catch|throw|new|delete|virtual|register)\b", "Metal lacks this keyword"),
    (r"\b(?:struct|class)\s+\w+\s*:", "Metal has no inheritance"),
    (r"(?:[=(,;{?:]|\breturn)\s*\[(?!\[)", "Metal before 3.2 has no lambdas"),
    (r"\b(?:kernel|vertex|fragment|main)\b(?!\]\])", "this name is reserved"),
    (r"\b(?:erf|erfinv|expm1)\s*\(", "Metal has no such function"),
    (rf"(?<!precise::)\b(?:{_HAS_FAST_FORM})\s*\(", "this may be the fast form; use precise::"),
    (r"\b(?:std|fast|emulator)::|\b__builtin_\w+", "this is not the precise Metal library"),
    (r"\(\s*\w[\w\s]*[*&]\s*\)\s*[\w(&*]", "a C-style cast can cross address spaces unnoticed"),
    (r"#\s*include", "MLX's preamble already includes Metal's library"),
    (rf"#\s*pragma(?!\s+(?:{_PRAGMAS}))[^\n]*", "unknown pragma"),
]


def strip_comments(text: str) -> str:
    """Replace comments with whitespace, preserving line numbers."""
    return _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)


def find_errors(source: str) -> Iterator[tuple[int, str]]:
    """Yield a line number and a message for each violation."""
    for number, line in enumerate(source.split("\n"), 1):
        if not line.isascii():
            yield number, "MLX passes source to Metal as ASCII, comments included"
    code = strip_comments(source)
    for match, message in _match_rules(code):
        yield code.count("\n", 0, match.end()) + 1, f"'{match[0].strip()}': {message}"


def _match_rules(code: str) -> Iterator[tuple[re.Match[str], str]]:
    for pattern, message in _RULES:
        for match in re.finditer(pattern, code):
            yield match, message
    for match in _NUMBER.finditer(code):
        literal = match[0].lower()
        is_floating = re.search("p" if literal.startswith("0x") else "[.e]", literal)
        if is_floating and not re.search(r"[\d.]f$", literal):
            yield match, "a floating literal needs the suffix f"
        elif "ll" in literal:
            yield match, "Metal has no long long"
    # Metal requires an explicit address space even on `T*` in a template; a bare `T` deduces it.
    declared = re.findall(r"\b(?:typename|class|struct|using)\s+(\w+)", code)
    types = "|".join([_TYPES, *set(declared)])
    for match in re.finditer(
        rf"\b(?:{_QUALIFIER}\s+)*(?:{types})\b(?:\s+{_QUALIFIER})*\s*[*&]", code
    ):
        if _ADDRESS_SPACES.isdisjoint(re.findall(r"\w+", match[0])):
            yield match, "a pointer or reference needs an address space"
