"""The `native` backend: C kernels, built by the host's compiler and run on a thread pool."""

from pathlib import Path

PRELUDE_DIRECTORY = Path(__file__).with_name("prelude")
