"""Resource limits for untrusted rule source, far above what real rules need."""

# Totals over a file and all the files that it imports with `use`.
MAX_SOURCE_BYTES = 1 << 20
MAX_TOKENS = 100_000
MAX_USED_FILES = 64
MAX_USE_DEPTH = 16

MAX_NAME_LENGTH = 200
MAX_NESTING_DEPTH = 50
"""Of blocks and expressions. It bounds the recursion depth of walks over one declaration."""
MAX_DIAGNOSTICS = 100
"""Errors reported in one run. Warnings have the same limit, counted separately."""

# Enforced while inlining.
MAX_REPEAT_COUNT = 1000
MAX_LIST_LENGTH = MAX_REPEAT_COUNT
MAX_LIST_SIZE = 10_000
"""The number of elements of a list and of all the lists nested in it."""
MAX_LIST_DEPTH = 8
MAX_MODEL_EVALUATIONS = 100
MAX_INLINED_SIZE = 50_000
"""The number of expressions evaluated."""
MAX_INLINED_DEPTH = 150
"""The nesting depth of expressions, blocks and calls."""
MAX_MATRIX_SIDE = 1 << 15
MAX_TENSOR_ELEMENTS = 1 << 32
"""Of a tensor that a rule creates or joins. Random samples have 32-bit element indices."""
MAX_INDEXED_LENGTH = 1 << 24
"""Of an axis with run-time indices, which must be exact in float32."""
MAX_SIZE = (1 << 31) - 1
"""Of a computed axis length. MLX stores a length in 32 bits."""
MAX_RANK = 16
