"""What a specialized program assumes, for generated code that runs without the runtime's checks."""

from collections.abc import Mapping
from dataclasses import dataclass

from optdsl.ir.nodes import Node
from optdsl.ir.types import DType


@dataclass(frozen=True)
class Preconditions:
    arguments: Mapping[str, float]
    """The values that the program was specialized for."""
    guards: Mapping[Node, float]
    """The required value of each scalar that depends on arguments or on axis lengths."""
    glob_matches: Mapping[str, bool]
    """For each pattern, whether a parameter's name must match it or must not."""
    dtype: DType
    shape: tuple[int, ...] | None
    """A valid parameter shape, or None if the program is the same for every rank."""
