"""The functions and values of array libraries, and how the rule language writes them."""

FUNCTION_IDIOMS = {
    **dict.fromkeys(("pow", "power"), "a^b"),
    "square": "x^2",
    "reciprocal": "1 / x",
    "where": "a if condition else b",
    "maximum": "max(a, b)",
    "minimum": "min(a, b)",
    "clip": "clamp(x, min, max)",
    **dict.fromkeys(("absolute", "fabs"), "abs(x)"),
    "sgn": "sign(x)",
    "ln": "log(x)",
    "log2": "log(x) / log(2)",
    "log10": "log(x) / log(10)",
    "exp2": "2^x",
    "tan": "sin(x) / cos(x)",
    **dict.fromkeys(("atan", "arctan"), "atan2(x, 1)"),
    "arctan2": "atan2(a, b)",
    "relu": "max(x, 0)",
    "isnan": "x != x",
    "isinf": "abs(x) == inf",
    "var": "variance(x)",
    "std": "rms(x - mean(x))",
    "mm": "a @ b",
    "transpose": "x.T",
    "vdot": "sum(a * b)",
    "outer": "as_matrix(a) @ as_matrix(b).T",
    "trace": "sum(x * eye(rows(x), cols(x)))",
}
"""An expression that computes the same value as the function."""

FUNCTION_HINTS = {
    "dot": "write `sum(a * b)` for vectors, or `a @ b` for matrices",
    **dict.fromkeys(("inv", "inverse"), "write `u, s, vt = svd(x)`, then `(vt.T / s) @ u.T`"),
    "eig": "for a symmetric matrix, write `w, q = eigh(x)`",
    "cumsum": "along the rows of a matrix, write `x @ triu(full(1, cols(x), cols(x)))`",
    "swapaxes": "write `swap_axes(x, axis1, axis2)`",
    "tri": "write `tril(full(1, rows, cols))`",
    **dict.fromkeys(("cat", "concat"), "write `concatenate([a, b], axis)`"),
    "zeros": "write `full(0, rows, cols)`",
    "ones": "write `full(1, rows, cols)`",
    "asmatrix": "`as_matrix(x)` reshapes `x` to a matrix, and a vector to a column",
    **dict.fromkeys(
        ("enumerate", "zip"), "write `for i in range(len(values)):`, and index the lists"
    ),
    "reversed": "write `values[::-1]`",
    "append": "write `values += [x]`",
    "zeros_like": "write `0`: a state takes its shape from what is assigned to it",
    "ones_like": "write `1`: a state takes its shape from what is assigned to it",
    "randn_like": "`normal()` has the parameter's shape",
    "rand_like": "`uniform()` has the parameter's shape",
}

FUNCTIONS_WITHOUT_EQUIVALENT = """
    acos asin cond eig solve pinv det expm logm sqrtm erfc signbit quantize short
"""
"""These are never treated as misspellings of a built-in function or a standard rule."""

VALUE_HINTS: dict[str, tuple[str, str | None]] = {
    "True": ("write `true`", None),
    "False": ("write `false`", None),
    "None": ("there is no `None`; use a number such as 0 or `inf`, or `false`", None),
    "e": ("write `exp(1)`", None),
    "π": ("write `pi`", "pi"),
    "t": ("the number of this update is `step`", "step"),
    **dict.fromkeys(("g", "grads", "gradient"), ("the gradient is `grad`", "grad")),
    **dict.fromkeys(("params", "parameter"), ("the parameter is `param`", "param")),
}
"""A hint, and the name that must be readable for it to apply."""
