"""Makes `std` importable as a module, for `from optdsl.std import adamw`."""

import sys

from optdsl.api.rules import std

sys.modules[__name__] = std  # type: ignore[assignment]
