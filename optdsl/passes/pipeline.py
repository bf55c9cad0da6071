"""The order of the passes, and the options that enable them."""

from collections.abc import Callable
from dataclasses import dataclass

from optdsl.ir.nodes import Program
from optdsl.passes.bias_corrections import avoid_cancellation, invert_bias_corrections
from optdsl.passes.common_subexpressions import eliminate_common_subexpressions
from optdsl.passes.constant_folding import fold_constants
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.passes.flatten import flatten_program
from optdsl.passes.out_of_place import store_parameter_out_of_place
from optdsl.passes.powers import expand_powers
from optdsl.passes.products.accumulation import accumulate_products, factor_products
from optdsl.passes.products.precision import remove_product_dtypes
from optdsl.passes.products.symmetry import use_symmetric_products
from optdsl.passes.products.transposes import orient_products, sink_transposes
from optdsl.passes.reshapes import fuse_reshapes
from optdsl.passes.rounding import insert_stochastic_rounding
from optdsl.passes.scalar_names import name_hoisted_scalars
from optdsl.passes.wide_counters import widen_counters

type Pass = Callable[[Program], Program]


@dataclass(frozen=True)
class PassOptions:
    optimize: bool = True
    """False runs only the passes that the program's semantics require."""
    float32_scalars: bool = False
    """The target computes the prologue in float32."""
    mlx_products: bool = False
    """Like MLX, the target's library has 16-bit and fused products but no symmetric ones."""
    stochastic_rounding: bool = False
    fused_kernels: bool = False
    """The target runs the plan's kernels, which load and store a tensor in any shape."""
    out_of_place: bool = False
    """The target writes in place, but the input parameters must not be modified."""


def select_passes(options: PassOptions) -> list[Pass]:
    optimize = options.optimize
    pipeline: list[tuple[Pass, bool]] = [
        (eliminate_dead_code, True),
        (fold_constants, optimize),
        (invert_bias_corrections, optimize),
        (name_hoisted_scalars, True),
        (avoid_cancellation, options.float32_scalars),
        (expand_powers, optimize),
        (remove_product_dtypes, not options.mlx_products),
        (factor_products, optimize),
        (orient_products, optimize),
        (sink_transposes, optimize),
        (eliminate_common_subexpressions, optimize),
        (fold_constants, optimize),
        (use_symmetric_products, optimize and not options.mlx_products),
        (accumulate_products, optimize and options.mlx_products),
        (widen_counters, options.float32_scalars),
        (name_hoisted_scalars, options.float32_scalars),
        (insert_stochastic_rounding, options.stochastic_rounding),
        (eliminate_dead_code, True),
        (fuse_reshapes, optimize and options.fused_kernels),
        (flatten_program, optimize),
        (store_parameter_out_of_place, options.out_of_place),
    ]
    return [run_pass for run_pass, is_enabled in pipeline if is_enabled]


def run_passes(program: Program, options: PassOptions) -> Program:
    for run_pass in select_passes(options):
        program = run_pass(program)
    return program
