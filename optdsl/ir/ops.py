"""The table of IR operations: the kind, type signature, folding function and cost of each."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any

import numpy as np

from optdsl.ir import special


class OpKind(Enum):
    LEAF = auto()
    ELEMENTWISE = auto()
    INDEXED = auto()
    """Elementwise and dependent on the element's index, as random samples are."""
    REDUCTION = auto()
    GLOBAL = auto()
    """Takes a value from each parameter of the model: a reduction or an evaluation."""
    EXTERN = auto()
    """Delegated to the array library."""


class BindingTime(IntEnum):
    """When a value is known. A node has the latest binding time of its operation and operands."""

    CONSTANT = auto()
    ARGUMENT = auto()
    ATTRIBUTE = auto()
    """Values up to this binding time are static: known before any update."""
    SCHEDULED = auto()
    STEP = auto()
    """Values up to this binding time are known to the host, except inside `mx.compile`."""
    DATA = auto()


@dataclass(frozen=True, eq=False)
class OpInfo:
    kind: OpKind
    signature: str
    """`operands>result`, where `r` is real, `b` boolean, `c` a counter and `t` real or boolean."""
    binding_time: BindingTime = BindingTime.CONSTANT
    fold: Callable[..., Any] | None = None
    """Evaluates the operation on host scalars."""
    cost: int = 1
    """Approximate instructions per element, to choose between storing and recomputing a value."""


def _define_leaf(binding_time: BindingTime) -> OpInfo:
    return OpInfo(OpKind.LEAF, ">t", binding_time, cost=0)


def _define_elementwise(signature: str, fold: Callable[..., Any], cost: int = 1) -> OpInfo:
    return OpInfo(OpKind.ELEMENTWISE, signature, fold=fold, cost=cost)


def _define_data_op(kind: OpKind, signature: str = "r>r", cost: int = 0) -> OpInfo:
    return OpInfo(kind, signature, BindingTime.DATA, cost=cost)


class Op(Enum):
    """An IR operation. The lowercase names of leaves are the prefixes of `Node.key`."""

    CONSTANT = _define_leaf(BindingTime.CONSTANT)
    ARGUMENT = _define_leaf(BindingTime.ARGUMENT)
    LENGTH = _define_leaf(BindingTime.ATTRIBUTE)
    ATTRIBUTE = _define_leaf(BindingTime.ATTRIBUTE)
    """A parameter attribute whose value is fixed for the program, such as `ndim`."""
    LAYER = _define_leaf(BindingTime.ATTRIBUTE)
    """`layer_index` or `layer_count`. Like a length, it is read from a table for each parameter."""
    SCHEDULED = _define_leaf(BindingTime.SCHEDULED)
    COUNT = _define_leaf(BindingTime.STEP)
    """The number of times that a call has run before this update."""
    INPUT = _define_leaf(BindingTime.DATA)
    STATE = _define_leaf(BindingTime.DATA)
    PARAM = _define_leaf(BindingTime.DATA)
    GRAD = _define_leaf(BindingTime.DATA)
    RESULT = _define_leaf(BindingTime.DATA)
    """A write-only leaf for the result of an initializer, schedule, transform or `evaluate`."""

    ADD = _define_elementwise("rr>r", np.add)
    SUBTRACT = _define_elementwise("rr>r", np.subtract)
    MULTIPLY = _define_elementwise("rr>r", np.multiply)
    DIVIDE = _define_elementwise("rr>r", np.divide, 2)
    MODULO = _define_elementwise("rr>r", np.mod, 12)
    POWER = _define_elementwise("rr>r", np.power, 24)
    NEGATE = _define_elementwise("r>r", np.negative)
    LESS = _define_elementwise("rr>b", np.less)
    LESS_EQUAL = _define_elementwise("rr>b", np.less_equal)
    GREATER = _define_elementwise("rr>b", np.greater)
    GREATER_EQUAL = _define_elementwise("rr>b", np.greater_equal)
    EQUAL = _define_elementwise("rr>b", np.equal)
    NOT_EQUAL = _define_elementwise("rr>b", np.not_equal)
    AND = _define_elementwise("bb>b", np.logical_and)
    OR = _define_elementwise("bb>b", np.logical_or)
    NOT = _define_elementwise("b>b", np.logical_not)
    SELECT = _define_elementwise("btt>t", np.where)
    NUMBER = _define_elementwise("b>r", np.float64)
    """Converts a boolean to 0 or 1."""
    BROADCAST = _define_elementwise("t>t", np.asarray, 0)
    ABS = _define_elementwise("r>r", np.abs)
    SIGN = _define_elementwise("r>r", np.sign)
    SQRT = _define_elementwise("r>r", np.sqrt, 2)
    RSQRT = _define_elementwise("r>r", lambda x: 1 / np.sqrt(x), 4)
    EXP = _define_elementwise("r>r", np.exp, 12)
    EXPM1 = _define_elementwise("r>r", np.expm1, 12)
    LOG = _define_elementwise("r>r", np.log, 12)
    LOG1P = _define_elementwise("r>r", np.log1p, 12)
    SIN = _define_elementwise("r>r", np.sin, 12)
    COS = _define_elementwise("r>r", np.cos, 12)
    TANH = _define_elementwise("r>r", np.tanh, 12)
    ATAN2 = _define_elementwise("rr>r", np.arctan2, 24)
    ERF = _define_elementwise("r>r", special.erf, 24)
    ERFINV = _define_elementwise("r>r", special.erfinv, 24)
    FLOOR = _define_elementwise("r>r", np.floor)
    CEIL = _define_elementwise("r>r", np.ceil)
    ROUND = _define_elementwise("r>r", np.rint)
    MINIMUM = _define_elementwise("rr>r", np.minimum)
    MAXIMUM = _define_elementwise("rr>r", np.maximum)
    ISFINITE = _define_elementwise("r>b", np.isfinite)
    COUNT_HIGH = _define_elementwise("c>r", lambda count: count - count % 128)
    COUNT_LOW = _define_elementwise("c>r", lambda count: count % 128)
    """Two parts of a counter, each of which is exact in float32."""

    POSITION = _define_data_op(OpKind.INDEXED, ">r", 1)
    """The element's row-major index in the node's own shape."""
    UNIFORM = _define_data_op(OpKind.INDEXED, "c>r", 32)
    NORMAL = _define_data_op(OpKind.INDEXED, "c>r", 48)
    STOCHASTIC_ROUND = _define_data_op(OpKind.INDEXED, "rc>r", 8)
    """Rounds stochastically to a value that `Node.rounding_target` represents exactly."""

    SUM = _define_data_op(OpKind.REDUCTION)
    AMAX = _define_data_op(OpKind.REDUCTION)
    AMIN = _define_data_op(OpKind.REDUCTION)
    GLOBAL_SUM = _define_data_op(OpKind.GLOBAL)
    GLOBAL_MAX = _define_data_op(OpKind.GLOBAL)
    LOSS_AT = _define_data_op(OpKind.GLOBAL, "rb>r")
    GRADIENT_AT = _define_data_op(OpKind.GLOBAL, "rb>r")
    HESSIAN_PRODUCT = _define_data_op(OpKind.GLOBAL, "rb>r")
    """These three take a tensor, and whether the parameter reaches the call."""

    RESHAPE = _define_data_op(OpKind.EXTERN)
    TRANSPOSE = _define_data_op(OpKind.EXTERN)
    """Exchanges the last two axes, which are the ones that all matrix operations act on."""
    SWAP_AXES = _define_data_op(OpKind.EXTERN)
    """Exchanges `Node.axis` and the next axis, which is not the last."""
    MATMUL = _define_data_op(OpKind.EXTERN, "rr>r")
    SYMMETRIC_MATMUL = _define_data_op(OpKind.EXTERN, "rr>r")
    """A product whose result is known to be symmetric."""
    ADD_MATMUL = _define_data_op(OpKind.EXTERN, "rrr>r")
    """A linear combination of the product of the first two operands, and the third."""
    """The operands have equal ranks, and their leading axes of length 1 broadcast."""
    SOLVE_LOWER = _define_data_op(OpKind.EXTERN, "rr>r")
    SOLVE_UPPER = _define_data_op(OpKind.EXTERN, "rr>r")
    CHOLESKY = _define_data_op(OpKind.EXTERN)
    EYE = _define_data_op(OpKind.EXTERN, ">r")
    QR = _define_data_op(OpKind.EXTERN)
    EIGH = _define_data_op(OpKind.EXTERN)
    SVD = _define_data_op(OpKind.EXTERN)
    SORT_RANK = _define_data_op(OpKind.EXTERN)
    SORT = _define_data_op(OpKind.EXTERN)
    ARGSORT = _define_data_op(OpKind.EXTERN)
    CONCATENATE = _define_data_op(OpKind.EXTERN)
    """Takes any positive number of operands."""
    SLICE = _define_data_op(OpKind.EXTERN)
    """Reads along `Node.axis` from `Node.start`, at intervals of `Node.stride`."""
    UPDATE_SLICE = _define_data_op(OpKind.EXTERN, "rr>r")
    """The first operand, with the part that `SLICE` would read replaced by the second."""
    TAKE = _define_data_op(OpKind.EXTERN, "rr>r")
    """Reads along `Node.axis` at the indices in the second operand, which broadcasts along the
    other axes. A negative index counts from the end, and an invalid one selects any element."""
    PUT = _define_data_op(OpKind.EXTERN, "rrr>r")
    """The first operand, with the second written at the single index in the third."""

    def __init__(self, info: OpInfo) -> None:
        self.info = info
        self.kind = info.kind
        self.operand_types, self.result_type = info.signature.split(">")

    def __str__(self) -> str:
        return self.name.lower()


VIEW_OPS = (Op.RESHAPE, Op.TRANSPOSE, Op.SWAP_AXES)
"""Operations whose results may alias their operands."""

UPDATE_OPS = {Op.UPDATE_SLICE: Op.SLICE, Op.PUT: Op.TAKE}
"""The operations that replace a part of a tensor, each with the one that reads that part."""

MODEL_EVALUATION_OPS = (Op.LOSS_AT, Op.GRADIENT_AT, Op.HESSIAN_PRODUCT)
"""They call the update's closure. `compiler.substeps` removes them before the passes run."""

PRODUCT_OPS = (Op.MATMUL, Op.SYMMETRIC_MATMUL, Op.ADD_MATMUL)

COMPARISON_OPS = (Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.EQUAL, Op.NOT_EQUAL)

STEP_FUNCTION_OPS = (
    *COMPARISON_OPS,
    Op.ISFINITE,
    Op.SIGN,
    Op.FLOOR,
    Op.CEIL,
    Op.ROUND,
    Op.SORT_RANK,
    Op.ARGSORT,
)
"""The piecewise constant operations on real operands."""

SAMPLE_OPS = (Op.UNIFORM, Op.NORMAL)

RESULT_COUNT = {Op.QR: 2, Op.EIGH: 2, Op.SVD: 3}
"""Operations with several results. Each result is a separate node with its `result_index`."""

LAPACK_OPS = (*RESULT_COUNT, Op.CHOLESKY, Op.SOLVE_LOWER, Op.SOLVE_UPPER)

REDUCTION_COMBINERS = {
    Op.SUM: (Op.ADD, 0.0),
    Op.AMAX: (Op.MAXIMUM, -np.inf),
    Op.AMIN: (Op.MINIMUM, np.inf),
    Op.GLOBAL_SUM: (Op.ADD, 0.0),
    Op.GLOBAL_MAX: (Op.MAXIMUM, -np.inf),
}
"""The binary operation of each reduction, and its identity element."""
