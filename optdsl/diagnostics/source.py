"""Source text and source locations."""

from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Source:
    """A file's display name and its text, with line endings normalized to LF."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The half-open range of character offsets `[start, end)` in a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def extend_to(self, other: "Span") -> "Span":
        return Span(self.source, self.start, other.end)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"
