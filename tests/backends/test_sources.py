"""Operation coverage, literals and golden files of the generated source."""

import re

import numpy as np
import pytest

from optdsl.backends.c_family.operators import OP_TEMPLATES, format_literal
from optdsl.backends.python.dialects import MLX, NUMPY, OPERATORS
from optdsl.backends.python.prelude import any_arrays
from optdsl.ir.ops import MODEL_EVALUATION_OPS, REDUCTION_COMBINERS, Op, OpKind
from optdsl.ir.types import DType
from tests.support.programs import emit_optimizer_source, load_conformance_rule


@pytest.mark.parametrize(
    "op",
    [op for op in Op if op.kind is not OpKind.LEAF and op not in MODEL_EVALUATION_OPS],
    ids=str,
)
def test_every_backend_has_template_for_operation(op):
    for dialect in (NUMPY, MLX):
        assert op in OPERATORS or op in dialect.call_templates
    if op.kind in (OpKind.REDUCTION, OpKind.GLOBAL):
        op = REDUCTION_COMBINERS[op][0]
    for table in OP_TEMPLATES.values():
        assert op in table or op.kind is OpKind.EXTERN


@pytest.mark.parametrize("value", [1 / 3, 0.1, 1e-8, 16777216.0, -2.5, 1e-45, 3e38, 0.0, -0.0])
def test_literals_round_trip_exactly(value):
    def parse_literal(float_type):
        return float(format_literal(value, float_type).strip("()").removesuffix("f"))

    assert np.float32(parse_literal("float")).tobytes() == np.float32(value).tobytes()
    assert np.float64(parse_literal("double")).tobytes() == np.float64(value).tobytes()


@pytest.mark.parametrize(
    ("round_count", "key", "counter", "expected"),
    [
        # The known-answer vectors of Random123 for threefry2x32.
        (13, (0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        (13, (0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0xFD36D048, 0x2D17272C)),
        (13, (0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xBA3E4725, 0xF27D669E)),
        (20, (0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        (20, (0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
        (20, (0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_matches_known_answer_vectors(round_count, key, counter, expected):
    words = (np.array([word], np.uint32) for word in (*key, *counter))
    actual = any_arrays.hash_threefry(*words, round_count)
    assert tuple(int(word[0]) for word in actual) == expected


@pytest.mark.parametrize("target", ["c", "metal", "cuda"])
def test_kernel_source_is_independent_of_shape(target):
    texts = {
        emit_optimizer_source(load_conformance_rule("adafactor"), target, shape)
        for shape in [(4, 3), (768, 3072)]
    }
    assert len(texts) == 1


@pytest.mark.parametrize("target", ["numpy", "mlx"])
def test_python_source_keeps_variable_names(target):
    text = emit_optimizer_source(load_conformance_rule("nadam"), target)
    assert re.search(r"^    m = β1 \* m \+ one_minus_β1 \* grad$", text, re.MULTILINE)


def test_cuda_source_matches_golden(golden):
    """The dialects differ only in the prelude and the entry point, so one rule shows CUDA's."""
    golden(
        "sources/polyak.cuda.txt",
        emit_optimizer_source(load_conformance_rule("polyak"), "cuda", dtype=DType.BFLOAT16),
    )


@pytest.mark.parametrize("target", ["ir", "numpy", "mlx", "c", "metal"])
@pytest.mark.parametrize("name", ["nadam", "adafactor", "accumulate", "shampoo", "polyak"])
def test_source_matches_golden(name, target, golden):
    dtype = DType.BFLOAT16 if name == "polyak" else DType.FLOAT32
    golden(
        f"sources/{name}.{target}.txt",
        emit_optimizer_source(load_conformance_rule(name), target, dtype=dtype),
    )
