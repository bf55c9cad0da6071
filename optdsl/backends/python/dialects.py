"""The source template of each operation in each array library, for which `xp` stands."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from optdsl.ir import special
from optdsl.ir.ops import UPDATE_OPS, Op
from optdsl.ir.storage_format import Storage, StorageFormat, get_rounding_family
from optdsl.ir.types import DType

CONDITIONAL, COMPARISON, SUM, PRODUCT, UNARY, POWER, ATOM = range(7)
"""Python's operator precedence levels, lowest first."""

COMPUTE_DTYPE = "compute_dtype"
"""The name of a generated module's alias for the dtype of tensor arithmetic."""

OPERATORS = {
    Op.ADD: ("+", SUM),
    Op.SUBTRACT: ("-", SUM),
    Op.MULTIPLY: ("*", PRODUCT),
    Op.DIVIDE: ("/", PRODUCT),
    Op.MODULO: ("%", PRODUCT),
    Op.MATMUL: ("@", PRODUCT),
    Op.POWER: ("**", POWER),
    Op.NEGATE: ("-", UNARY),
    Op.LESS: ("<", COMPARISON),
    Op.LESS_EQUAL: ("<=", COMPARISON),
    Op.GREATER: (">", COMPARISON),
    Op.GREATER_EQUAL: (">=", COMPARISON),
    Op.EQUAL: ("==", COMPARISON),
    Op.NOT_EQUAL: ("!=", COMPARISON),
}

_SAME_NAME_OPS = (Op.ABS, Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SIN, Op.COS, Op.TANH)
_COMMON_TEMPLATES = {
    **{op: f"xp.{op}({{0}})" for op in (*_SAME_NAME_OPS, Op.FLOOR, Op.CEIL, Op.ROUND, Op.ISFINITE)},
    Op.AND: "xp.logical_and({0}, {1})",
    Op.OR: "xp.logical_or({0}, {1})",
    Op.NOT: "xp.logical_not({0})",
    Op.SELECT: "xp.where({0}, {1}, {2})",
    Op.NUMBER: "xp.array({0}, {dtype})",
    Op.BROADCAST: "xp.broadcast_to(xp.array({0}, {dtype}), {shape})",
    Op.COUNT_HIGH: "split_count({0})[0].astype({dtype})",
    Op.COUNT_LOW: "split_count({0})[1].astype({dtype})",
    Op.ATAN2: "xp.arctan2({0}, {1})",
    Op.MINIMUM: "xp.minimum({0}, {1})",
    Op.MAXIMUM: "xp.maximum({0}, {1})",
    Op.POSITION: "make_indices({shape}).astype(compute_dtype)",
    Op.UNIFORM: "sample_uniform(random_key, {site}, {0}, {shape}).astype(compute_dtype)",
    Op.NORMAL: "sample_normal(random_key, {site}, {0}, {shape}, compute_dtype)",
    Op.STOCHASTIC_ROUND: (
        "{rounding}({0}, {generator}(random_key, {site}, {1}, make_indices({shape})))"
    ),
    Op.SYMMETRIC_MATMUL: "xp.matmul({0}, {1})",
    Op.ADD_MATMUL: "({coefficients[0]} * ({0}) @ ({1}) + {coefficients[1]} * ({2}))",
    Op.RESHAPE: "xp.reshape({0}, {shape})",
    Op.TRANSPOSE: "xp.swapaxes({0}, -1, -2)",
    Op.SWAP_AXES: "xp.swapaxes({0}, {axis}, {axis} + 1)",
    Op.EYE: "xp.eye(*{shape}[-2:], dtype=compute_dtype)",
    Op.QR: "compute_qr({0})",
    Op.EIGH: "compute_eigh({0})",
    Op.SVD: "compute_svd({0})",
    Op.CHOLESKY: "compute_cholesky({0})",
    Op.SOLVE_LOWER: "solve_triangular_system({0}, {1}, False)",
    Op.SOLVE_UPPER: "solve_triangular_system({0}, {1}, True)",
    Op.SORT_RANK: "compute_sort_rank({0}, {axis})",
    Op.SORT: "xp.sort({0}, {axis})",
    Op.ARGSORT: "compute_argsort({0}, {axis})",
    Op.CONCATENATE: "xp.concatenate([{operands}], {axis})",
    Op.SLICE: "read_slice({0}, {axis}, {start}, {stride}, {shape})",
    Op.UPDATE_SLICE: "write_slice(xp.array({0}), {1}, {axis}, {start}, {stride})",
    Op.TAKE: "read_indices({0}, {1}, {axis})",
    Op.PUT: "write_index(xp.array({0}), {1}, {2}, {axis})",
}


@dataclass(frozen=True, eq=False)
class PythonDialect:
    library: str
    alias: str
    import_line: str
    array_type: str
    call_templates: Mapping[Op, str]
    axis_reduction_templates: Mapping[Op, str]
    prelude_paths: tuple[Path, ...]
    is_eager: bool
    """Whether scalars are float64 on the host, arrays are mutable, and a branch is an `if`."""
    stops_gradients: bool = False
    """Whether to stop derivatives at step functions, through which MLX would propagate zeros."""
    rounding_prefix: str = "stochastic_round"
    """The prefix of the prelude functions that round to a 16-bit dtype."""
    substitutions: tuple[tuple[str, str], ...] = ()
    """Regular expressions and replacements for the NumPy names that the library lacks."""

    def translate_source(self, source: str) -> str:
        for pattern, replacement in self.substitutions:
            source = re.sub(pattern, replacement, source)
        return source

    def format_dtype(self, dtype: DType) -> str:
        return "ml_dtypes.bfloat16" if self.is_eager and dtype is DType.BFLOAT16 else f"xp.{dtype}"

    def format_encoding(self, code: str, dtype: Storage) -> str:
        if isinstance(dtype, StorageFormat):
            return f"{dtype.encoder}({code})"
        return f"{code}.astype({self.format_dtype(dtype)})"

    def get_rounding_function(self, target: Storage) -> str:
        """Return the name of the prelude function that rounds stochastically to `target`."""
        prefix = "stochastic_round" if isinstance(target, StorageFormat) else self.rounding_prefix
        return f"{prefix}_{get_rounding_family(target)}"


_AXIS_EXTREMUM_TEMPLATES = {
    Op.AMAX: "xp.max({0}, {axis}, keepdims=True)",
    Op.AMIN: "xp.min({0}, {axis}, keepdims=True)",
}
_PRELUDE_DIRECTORY = Path(__file__).with_name("prelude")
_COMMON_PRELUDE = tuple(
    _PRELUDE_DIRECTORY / name
    for name in (
        "any_arrays.py",
        "linear_algebra.py",
        "int8_arrays.py",
        "int4_arrays.py",
        "slices.py",
        "checks.py",
    )
)

NUMPY = PythonDialect(
    library="NumPy",
    alias="np",
    import_line="import numpy as np",
    array_type="np.ndarray",
    call_templates=_COMMON_TEMPLATES
    | {
        Op.SIGN: "xp.sign({0})",
        Op.SYMMETRIC_MATMUL: "multiply_symmetric({0}, {1})",
        Op.RSQRT: "xp.reciprocal(xp.sqrt({0}))",
        Op.ERF: "erf({0})",
        Op.ERFINV: "erfinv({0})",
        Op.SUM: "xp.sum({0}, dtype=xp.float64)",
        Op.AMAX: "xp.float64(xp.max({0}))",
        Op.AMIN: "xp.float64(xp.min({0}))",
        Op.GLOBAL_SUM: "xp.sum",
        Op.GLOBAL_MAX: "xp.max",
    },
    axis_reduction_templates=_AXIS_EXTREMUM_TEMPLATES
    | {Op.SUM: "xp.sum({0}, {axis}, xp.float64, keepdims=True).astype(compute_dtype)"},
    prelude_paths=(
        Path(special.__file__),
        _PRELUDE_DIRECTORY / "numpy_arrays.py",
        *_COMMON_PRELUDE,
    ),
    is_eager=True,
)

MLX = PythonDialect(
    library="MLX",
    alias="mx",
    import_line="import mlx.core as mx",
    array_type="mx.array",
    call_templates=_COMMON_TEMPLATES
    | {
        Op.SIGN: "compute_sign({0})",
        Op.ADD_MATMUL: "xp.addmm({2}, {0}, {1}, {coefficients[0]}, {coefficients[1]})",
        Op.RSQRT: "xp.rsqrt({0})",
        Op.ERF: "xp.erf({0})",
        Op.ERFINV: "xp.erfinv({0})",
        Op.SUM: "sum_accurately({0})",
        Op.AMAX: "xp.max({0})",
        Op.AMIN: "xp.min({0})",
        # The lambda is needed because a helper is included only if the source calls it.
        Op.GLOBAL_SUM: "lambda contributions: sum_contributions(contributions)",
        Op.GLOBAL_MAX: "lambda contributions: xp.max(xp.stack(contributions))",
    },
    axis_reduction_templates=_AXIS_EXTREMUM_TEMPLATES | {Op.SUM: "sum_accurately({0}, {axis})"},
    prelude_paths=(_PRELUDE_DIRECTORY / "mlx_arrays.py", *_COMMON_PRELUDE),
    is_eager=False,
    rounding_prefix="round_straight_through",
)

TORCH = PythonDialect(
    library="PyTorch",
    alias="torch",
    import_line="import torch",
    array_type="torch.Tensor",
    # An indexed operation is given its `indices`, because a shard's do not start at 0. NumPy
    # computes the scalars that depend only on counters.
    call_templates={
        op: template.replace("make_indices({shape})", "indices")
        for op, template in _COMMON_TEMPLATES.items()
        if op not in (Op.COUNT_HIGH, Op.COUNT_LOW)
    }
    | {op: f"torch.{op}({{0}})" for op in (Op.RSQRT, Op.ERF, Op.ERFINV, Op.SUM, Op.AMAX, Op.AMIN)}
    | {op: f"torch.{op}({{0}}, {{1}})" for op in (Op.MINIMUM, Op.MAXIMUM)}
    | {
        Op.SIGN: "compute_sign({0})",
        Op.UNIFORM: "sample_uniform_at(random_key, {site}, {0}, indices).to(compute_dtype)",
        Op.NORMAL: "sample_normal_at(random_key, {site}, {0}, indices, compute_dtype)",
        Op.ADD_MATMUL: "add_product({2}, {0}, {1}, {coefficients[0]}, {coefficients[1]})",
        Op.SORT: "torch.sort({0}, {axis}).values",
        Op.UPDATE_SLICE: "write_slice(torch.clone({0}), {1}, {axis}, {start}, {stride})",
        Op.PUT: "write_index({0}, {1}, {2}, {axis})",
    },
    axis_reduction_templates=_AXIS_EXTREMUM_TEMPLATES
    | {Op.SUM: "xp.sum({0}, {axis}, keepdims=True)"},
    prelude_paths=(*_COMMON_PRELUDE, _PRELUDE_DIRECTORY / "torch_arrays.py"),
    is_eager=False,
    substitutions=(
        (r"\.astype\(", ".to("),
        (r"\.size\b(?!\()", ".numel()"),
        (r"\.(max|min)\(", r".a\1("),
        (r"\bxp\.(max|min)imum\(", r"compute_\1imum("),
        (r"\bxp\.array\(", "convert_to_tensor("),
        (r"\bxp\.bool_\b", "xp.bool"),
        (r"\bxp\.expand_dims\(", "xp.unsqueeze("),
        (r"\bxp\.pad\(", "xp.nn.functional.pad("),
        (r"\bxp\.take_along_axis\(", "xp.take_along_dim("),
        (r"\bxp\.uint32\b", "xp.int32"),
        (r"\baxis1=-2, axis2=-1", "dim1=-2, dim2=-1"),
    ),
)
"""Its functions create tensors on the default device, which `with device:` sets."""

IN_PLACE_NUMPY = replace(
    NUMPY,
    call_templates={
        op: template.replace("xp.array({0})", "{0}") if op in UPDATE_OPS else template
        for op, template in NUMPY.call_templates.items()
    },
)
"""Its updates overwrite their first operand instead of a copy."""

DIFFERENTIABLE_MLX = replace(MLX, stops_gradients=True)

DIALECTS = {"numpy": NUMPY, "mlx": MLX, "torch": TORCH}
"""The dialect of each array library."""
