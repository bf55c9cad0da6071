"""The built-in names and function signatures of the rule language."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    results: tuple[str, ...] = ("value",)
    is_variadic: bool = False
    is_positional_only: bool = False
    returns_list: bool = False
    keywords: tuple[str, ...] = ()
    """Optional parameters that can be passed only by keyword."""
    needs_parameter: bool = False
    """Whether it is invalid in a schedule, which is not associated with a parameter."""


RESERVED = ("param", "grad", "step")
GLOBAL_STEP = "global_step"
CONSTANTS = ("pi", "inf")
PARAMETER_ATTRIBUTES = (
    *("ndim", "size", "fan_in", "fan_out", "in_axis", "out_axis", "batch_axes", "is_matrix"),
    *("matrix_axes", "fan_in_axes", "fan_out_axes", "role", "layer_index", "layer_count"),
)

_UNARY = "abs sign sqrt rsqrt exp expm1 log log1p sin cos tanh erf erfinv floor ceil round isfinite"
ELEMENTWISE = {
    **dict.fromkeys(_UNARY.split(), Signature(("x",))),
    **dict.fromkeys(("min", "max"), Signature(("a", "b"), is_variadic=True)),
    "atan2": Signature(("y", "x")),
    "clamp": Signature(("x", "min", "max")),
    "lerp": Signature(("a", "b", "t")),
}
REDUCTIONS = dict.fromkeys(
    ("sum", "mean", "amax", "amin", "norm", "rms", "variance"), Signature(("x",), ("axis",))
)
GLOBAL_REDUCTIONS = dict.fromkeys(
    ("global_sum", "global_mean", "global_max", "global_min", "global_norm"),
    Signature(("x",), needs_parameter=True),
)
MODEL_EVALUATIONS = {
    **dict.fromkeys(("gradient_at", "loss_at"), Signature(("point",), needs_parameter=True)),
    "hessian_product": Signature(("v",), needs_parameter=True),
}
SIBLING_FUNCTIONS = dict.fromkeys(
    ("sibling", "has_sibling"), Signature(("name",), needs_parameter=True)
)
TENSOR_FUNCTIONS = {
    **dict.fromkeys(
        ("uniform", "normal"),
        Signature((), ("shape",), is_variadic=True, keywords=("key",), needs_parameter=True),
    ),
    **dict.fromkeys(("sort", "argsort"), Signature(("x", "axis"))),
    "full": Signature(("value", "shape"), is_variadic=True),
    "concatenate": Signature(("values", "axis")),
    "pad": Signature(("x", "axis", "length")),
    "take": Signature(("x", "indices", "axis")),
    "quantile": Signature(("x", "q"), ("axis",)),
}
FUNCTIONS = {
    **ELEMENTWISE,
    **TENSOR_FUNCTIONS,
    **REDUCTIONS,
    **GLOBAL_REDUCTIONS,
    **MODEL_EVALUATIONS,
    **SIBLING_FUNCTIONS,
    **dict.fromkeys(("rows", "cols"), Signature(("x",))),
    **dict.fromkeys(("length", "position"), Signature(("x", "axis"))),
    "as_matrix": Signature(("x",), ("axis",)),
    "matches": Signature(("glob",), needs_parameter=True),
    "as_matrices": Signature(("x",), ("blocks",), needs_parameter=True),
    "from_matrices": Signature(("x",), needs_parameter=True),
    "as_param": Signature(("x",), needs_parameter=True),
    "shape": Signature(("x",), returns_list=True),
    "reshape": Signature(("x", "shape"), is_variadic=True),
    "swap_axes": Signature(("x", "axis1", "axis2")),
    "cholesky": Signature(("x",)),
    "matmul": Signature(("a", "b"), ("dtype",)),
    "solve_triangular": Signature(("a", "b", "upper")),
    "eye": Signature(("rows",), ("cols",)),
    "qr": Signature(("x",), results=("q", "r")),
    "eigh": Signature(("x",), results=("w", "q")),
    "svd": Signature(("x",), results=("u", "s", "vt")),
    "len": Signature(("values",)),
    "range": Signature(("start",), ("stop", "step"), is_positional_only=True, returns_list=True),
    "sort_rank": Signature(("x", "axis")),
}
